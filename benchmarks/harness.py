"""Runs each contender in a separate process, and checks the results against the targets of the case."""

import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

# These variables pin OpenBLAS to an older kernel or to fewer threads, which would slow every contender.
_BLAS_OVERRIDE_VARIABLES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS")
_MAX_RUN_COUNT = 7
_MIN_TOTAL_SECONDS = 2.5
_LONG_RUN_SECONDS = 9.0

BACKGROUND_SERVICES = ExitStack()
"""Servers and clusters that must keep running until the measurement of this process has finished."""


class Workload(NamedTuple):
    """One contender's work. Only ``run`` is timed."""

    run: Callable
    compute_metrics: Callable = lambda output: {}
    """Maps the return value of ``run`` to additional result entries, such as "passes" and "accuracy"."""
    setup: Callable = lambda: None
    """Called before each run."""
    time_scale: float = 1
    """Multiplies the measured time, for a contender that is timed on a fraction or a multiple of the work."""


@dataclass
class Case:
    """A comparison of contenders on the same data. The speedup targets apply to the first contender.

    A contender whose name starts with "bigface" runs this library, one that starts with "floor" does only part of the
    work to give a lower bound, and any other is a peer.
    """

    name: str
    title: str
    prepare_data: Callable[[], None]
    contenders: Mapping[str, Callable[[], Workload]]
    """The workload factory of each contender, by name."""
    speedups: dict[str, float] = field(default_factory=dict)
    """The minimum speedup of the first contender over each of these. Any other peer gets ``default_speedup``."""
    default_speedup: float | None = 2
    max_peak_bytes: float | None = None
    """The limit on the peak resident size of every bigface contender."""
    bottleneck: tuple[str, float] | None = None
    """The name of the rate in `benchmarks.limits` that bounds the speed, and the operation count in its unit."""
    is_long: bool = False
    """Whether the case runs only when it is named on the command line."""


@contextmanager
def start_local_cluster(worker_count: int):
    """Start and activate a cluster of ``worker_count`` single-threaded workers, and yield its client."""
    from distributed import default_client

    from bigface.jobs.cluster_connection import connect_cluster
    from bigface.jobs.sections import ClusterSection

    with connect_cluster(ClusterSection(workers=worker_count)):
        yield default_client()


def is_peer(result: dict) -> bool:
    """Return whether ``result`` is that of another library, rather than of bigface or of a lower bound."""
    return not result["contender"].startswith(("bigface", "floor"))


def measure_workload(workload: Workload) -> dict:
    """Return the best time of two to seven runs in this process, the peak memory and the workload's metrics.

    A workload whose first run takes `_LONG_RUN_SECONDS` or more is run only once.
    """
    durations: list[float] = []
    while _needs_another_run(durations):
        output = None  # Release the previous output, so that it does not add to the peak memory.
        workload.setup()
        time.sleep(0.2)  # Let the BLAS threads of the previous run stop spinning.
        start_time = time.perf_counter()
        output = workload.run()
        durations.append(time.perf_counter() - start_time)
    return {
        "seconds": min(durations) * workload.time_scale,
        "spent": sum(durations),
        "peak_bytes": get_peak_bytes(),
        **workload.compute_metrics(output),
    }


def _needs_another_run(durations: list[float]) -> bool:
    time_limit = _LONG_RUN_SECONDS if len(durations) == 1 else _MIN_TOTAL_SECONDS
    return len(durations) < _MAX_RUN_COUNT and sum(durations) < time_limit


def get_peak_bytes() -> int:
    """Return the peak resident size of this process or of its largest finished child, whichever is greater.

    This process's peak is read from /proc, because ru_maxrss would include the parent's peak from before exec.
    """
    process_status = Path("/proc/self/status").read_text()
    process_peak_kib = int(process_status.split("VmHWM:")[1].split()[0])
    child_peak_kib = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    return 1024 * max(process_peak_kib, child_peak_kib)


def run_child_process(*arguments: str) -> dict:
    """Run `benchmarks.child` with ``arguments``. Return its result, or ``{"error": message}`` if it fails."""
    environment = {name: value for name, value in os.environ.items() if name not in _BLAS_OVERRIDE_VARIABLES}
    # Every contender may cache its bytecode, as an installed package does.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [sys.executable, "-m", "benchmarks.child", *arguments]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    if process.returncode:
        error_lines = process.stderr.strip().splitlines() or [f"exit code {process.returncode}"]
        return {"error": error_lines[-1][:300]}
    return json.loads(process.stdout.splitlines()[-1])


def _measure_contenders(case: Case, contender_names: list[str], round_count: int) -> list[dict]:
    """Return the fastest result of each contender in ``round_count`` rounds. Slow or failed ones run only once.

    The contenders run round-robin, so that a temporary slowdown of the machine affects all of them equally.
    """
    results_by_contender: dict[str, list[dict]] = {name: [] for name in contender_names}
    for _ in range(round_count):
        for name, results in results_by_contender.items():
            if not results or results[0].get("spent", _LONG_RUN_SECONDS) < _LONG_RUN_SECONDS:
                results.append(run_child_process(case.name, name))
    return [
        {"contender": name, **min(results, key=lambda result: result.get("seconds", 0))}
        for name, results in results_by_contender.items()
    ]


def run_case(case: Case, peak_rates: dict, name_filter: str, round_count: int) -> list[dict]:
    """Measure the contenders whose names contain ``name_filter``, and return one result per contender.

    ``peak_rates`` is the result of `benchmarks.limits.measure_peak_rates`. A result that has a target includes the
    keys "target", its description, and "met".
    """
    preparation_result = run_child_process(case.name)
    if "error" in preparation_result:
        return [{"contender": "data", **preparation_result}]
    contender_names = [name for name in case.contenders if name_filter in name]
    results = _measure_contenders(case, contender_names, round_count)
    reference_seconds = results[0].get("seconds")
    for result in results:
        if "error" in result or not reference_seconds:
            continue
        if result is not results[0]:
            _check_speedup_target(case, result, reference_seconds)
        elif case.bottleneck:
            rate_name, operation_count = case.bottleneck
            result["share_of_limit"] = operation_count / peak_rates[rate_name] / reference_seconds
        if result["contender"].startswith("bigface") and case.max_peak_bytes:
            _check_memory_target(result, case.max_peak_bytes)
    return results


def _check_speedup_target(case: Case, result: dict, reference_seconds: float) -> None:
    """Add to ``result`` its time ratio to the first contender, and the speedup target if it has one."""
    result["ratio"] = result["seconds"] / reference_seconds
    default_speedup = case.default_speedup if is_peer(result) else None
    min_speedup = case.speedups.get(result["contender"], default_speedup)
    if min_speedup:
        result["target"] = (
            f"{min_speedup:.3g}x" if min_speedup >= 1 else f"the first at most {1 / min_speedup:.3g}x this"
        )
        result["met"] = result["ratio"] >= min_speedup


def _check_memory_target(result: dict, max_peak_bytes: float) -> None:
    """Add the memory target to ``result``, in addition to any speedup target."""
    descriptions = [result.get("target"), f"under {max_peak_bytes / 1e9:g} GB"]
    result["target"] = ", ".join(filter(None, descriptions))
    result["met"] = result.get("met", True) and result["peak_bytes"] < max_peak_bytes
