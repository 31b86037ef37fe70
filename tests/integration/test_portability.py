"""The package works without the POSIX modules and functions that Windows lacks. This does not run Windows."""

import subprocess
import sys

from helpers import write_images

SCRIPT = """
import builtins, ctypes, importlib, os, pkgutil, signal, sys, types

HIDDEN_MODULES = {"fcntl", "grp", "pwd", "resource", "termios"}
HIDDEN_ATTRIBUTES = {
    "os": "fchmod fdatasync fork getuid geteuid getgid killpg posix_fadvise pread preadv pwrite sched_getaffinity "
    "sched_setaffinity setsid statvfs sysconf uname O_DIRECTORY O_NONBLOCK",
    "signal": "alarm pthread_kill pthread_sigmask setitimer SIGALRM SIGHUP SIGKILL SIGPIPE SIGQUIT",
    "ctypes": "",
}


def load_library(name):
    if name is None:
        raise TypeError("argument of type 'NoneType' is not iterable")
    return ctypes.CDLL(name)


class RestrictedModule(types.ModuleType):
    def __getattr__(self, name):
        if name in HIDDEN_ATTRIBUTES[self.__name__].split():
            raise AttributeError(name)
        return load_library if name == "CDLL" else getattr(sys.modules[self.__name__], name)


def import_restricted(name, scope=None, *arguments, real_import=builtins.__import__, **options):
    # Only for bigface: the installed builds of its dependencies are for this platform.
    if (scope or {}).get("__name__", "").startswith("bigface"):
        if name in HIDDEN_MODULES:
            raise ModuleNotFoundError(name)
        if name in HIDDEN_ATTRIBUTES:
            return RestrictedModule(name)
    return real_import(name, scope, *arguments, **options)


builtins.__import__ = import_restricted

import numpy as np
import bigface
from bigface.cli import main

for module in pkgutil.walk_packages(bigface.__path__, "bigface."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)
for command in ("run job.toml", "identify models photos", "transform models faces embeddings.zarr"):
    assert main(command.split()) == 0, command

from bigface.execution.executor import Executor
from bigface.execution.machine import release_freed_memory
from bigface.execution.spill_directory import SpillDirectory
from bigface.recognition.gallery_shards import SpillAllocator

release_freed_memory()
assert SpillDirectory().path.name
executor = Executor.from_memory_limit()
allocator = SpillAllocator(1e15, executor)
for start in (0, 12):
    values = np.arange(start, start + 12.0).reshape(4, 3)
    assert (executor.load_array(allocator.store_rows(values), "Reading") == values).all()
"""


def test_commands_and_spill_files_need_no_posix_only_features(synthetic_dataset, tmp_path):
    images, labels = synthetic_dataset
    write_images(tmp_path / "photos", images[:40], labels[:40])
    (tmp_path / "job.toml").write_text('source = "photos"\nstore = "faces"\nmodels = "models"\n')
    result = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
