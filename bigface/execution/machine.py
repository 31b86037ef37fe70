"""The memory and CPU limits of this process.

Dask reads the same limits, but it misses the memory limit of a nested cgroup, and importing it would add a quarter
of a second to every command.
"""

import getpass
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from bigface.libc import find_libc_function

_CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


@cache
def get_memory_limit() -> int:
    """Return the minimum of the physical memory, ``ulimit -m`` and the cgroup memory limits, in bytes."""
    limits = [psutil.virtual_memory().total]
    with suppress(ImportError):  # Windows has no resource limits.
        import resource

        limits += resource.getrlimit(resource.RLIMIT_RSS)
    for file_name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
        limits += [limit for (limit,) in _read_cgroup_settings("memory", file_name)]
    return min(limit for limit in limits if limit > 0)


@cache
def get_cpu_limit() -> int:
    """Return the minimum of the cores in this process's affinity mask and the cgroup CPU quotas."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [
        *_read_cgroup_settings("cpu", "cpu.max"),
        *_read_cgroup_settings("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    ]
    return min([core_count, *(math.ceil(quota / period) for quota, period in quotas if quota > 0)])


def is_larger_than_page_cache(total_bytes: float) -> bool:
    """Return whether files of ``total_bytes`` would evict each other from the page cache before being read again.

    Caching them gains nothing, and allocating pages for them can take longer than the disk I/O.
    """
    return total_bytes > 0.75 * get_memory_limit()


def get_user_id() -> int | str:
    """Return the UID or, on Windows, the user name."""
    return os.getuid() if hasattr(os, "getuid") else getpass.getuser()


def get_resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def release_freed_memory() -> None:
    """Return to the system the freed memory that glibc retains, which can reach hundreds of megabytes."""
    if malloc_trim := find_libc_function("malloc_trim"):
        malloc_trim(0)


def _read_cgroup_settings(controller: str, *file_names: str) -> Iterator[list[int]]:
    """Yield the integers in ``file_names`` for each cgroup of this process, or ancestor of one, that sets them.

    Slurm and systemd set their limits on an ancestor.
    """
    lines = _CGROUP_MEMBERSHIP_FILE.read_text().splitlines() if _CGROUP_MEMBERSHIP_FILE.exists() else []
    entries = [line.split(":", 2) for line in lines]
    process_groups = [
        Path(path.lstrip("/"))
        for _, controllers, path in entries
        if not controllers or controller in controllers.split(",")
    ]
    ancestors = (parent for group in process_groups for parent in group.parents)
    for group in {Path(), *process_groups, *ancestors}:
        # cgroup v2 has one hierarchy, and v1 has one per controller.
        for directory in (_CGROUP_ROOT / group, _CGROUP_ROOT / controller / group):
            with suppress(OSError, ValueError):  # A file is missing, or contains "max".
                yield [int(token) for name in file_names for token in (directory / name).read_text().split()]
