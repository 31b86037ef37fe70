"""Thread pools for arithmetic, and limits on the number of BLAS threads."""

import os
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from itertools import cycle

from threadpoolctl import LibController, ThreadpoolController

from bigface.libc import find_libc_function

_MIN_PARALLEL_MULTIPLY_ADDS = 3e9

_limits_lock = threading.Lock()
_active_limits: list[int] = []
_original_thread_counts: dict[str, int] = {}
"""The setting to restore for each BLAS library, by its path. It is empty while no limit is active."""


def create_thread_pool(thread_count: int) -> ThreadPoolExecutor:
    """Return a pool whose threads each start on a different core, and may migrate afterwards.

    In a virtual machine, Linux may leave a new thread on its parent's core for longer than a search takes.
    """
    get_current_core = find_libc_function("sched_getcpu")
    if not (get_current_core and hasattr(os, "sched_setaffinity")):
        return ThreadPoolExecutor(thread_count)
    allowed_cores = os.sched_getaffinity(0)
    parent_core = get_current_core()
    start_cores = cycle(sorted(allowed_cores, key=lambda core: (core <= parent_core, core)))

    def move_to_next_core() -> None:
        with suppress(OSError):  # A sandbox may forbid changing the affinity.
            os.sched_setaffinity(0, {next(start_cores)})
            os.sched_setaffinity(0, allowed_cores)

    return ThreadPoolExecutor(thread_count, initializer=move_to_next_core)


@contextmanager
def limit_blas_threads(thread_count: int) -> Iterator[None]:
    """Limit BLAS to ``thread_count`` threads within this context. The setting applies to the whole process.

    Contexts in different threads may exit in any order. The lowest active limit applies, and the last context to exit
    restores the original setting.
    """
    with _limits_lock:
        _active_limits.append(thread_count)
        _apply_limits()
    try:
        yield
    finally:
        with _limits_lock:
            _active_limits.remove(thread_count)
            _apply_limits()


def limit_threads_for_work(multiply_add_count: float) -> AbstractContextManager:
    """Return a context that limits BLAS to one thread if ``multiply_add_count`` is too small to gain from more.

    BLAS threads spin for some time after a call, and compete with the next pass or with SciPy's separate BLAS
    library. Without the limit, a fit of 200 faces is five times slower.
    """
    return limit_blas_threads(1) if multiply_add_count < _MIN_PARALLEL_MULTIPLY_ADDS else nullcontext()


def _apply_limits() -> None:
    """Set each BLAS library to the minimum of its original setting and the active limits. The caller holds the lock."""
    for library in _find_blas_libraries("scipy.linalg" in sys.modules):
        original_count = _original_thread_counts.setdefault(library.filepath, library.num_threads)
        library.set_num_threads(min([original_count, *_active_limits]))
    if not _active_limits:
        _original_thread_counts.clear()


@cache
def _find_blas_libraries(_is_scipy_loaded: bool) -> list[LibController]:
    """Return the loaded BLAS libraries. This takes milliseconds, so it is cached until SciPy loads its own."""
    return ThreadpoolController().select(user_api="blas").lib_controllers
