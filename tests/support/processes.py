"""The peak memory of a command, including all the processes that it starts."""

import resource
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import psutil

# The command reports its own peak, since ru_maxrss would include the size of the test process from before exec.
_PEAK_REPORTING_SCRIPT = """
import sys
from bigface.__main__ import run
exit_code = run()
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0], file=sys.stderr)
sys.exit(exit_code)
"""


def measure_command_peak(*arguments, rss_limit=None):
    """Run a bigface command, assert that it succeeds, and return the peak resident bytes of its process tree.

    ``rss_limit`` sets its ``ulimit -m`` in bytes. The default memory budget is half of that.
    """
    command = [sys.executable, "-c", _PEAK_REPORTING_SCRIPT, *map(str, arguments)]
    sampled_peak_bytes = 0
    with tempfile.TemporaryFile("w+") as stderr_file:
        process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=stderr_file)
        if rss_limit:
            process.rlimit(resource.RLIMIT_RSS, (rss_limit, rss_limit))
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                sampled_peak_bytes = max(sampled_peak_bytes, _measure_tree_bytes(process))
            time.sleep(0.02)
        stderr_file.seek(0)
        stderr = stderr_file.read()
    assert not process.returncode, stderr
    reported_peak_bytes = 1024 * int(stderr.split()[-1])
    return max(sampled_peak_bytes, reported_peak_bytes)


def _measure_tree_bytes(process):
    """Return the resident bytes of ``process`` and its descendants, counting shared libraries once."""
    child_usages = [child.memory_info() for child in process.children(recursive=True)]
    return process.memory_info().rss + sum(usage.rss - usage.shared for usage in child_usages)
