"""The implementation of `Executor.map_partitions`: an ordered parallel map with bounded work in flight."""

import multiprocessing
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor as WorkerPool
from concurrent.futures import Future
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, TypeVar

from bigface.execution.budget import MemoryBudget
from bigface.execution.cluster import guard_task_submission, require_workers, wait_for_result
from bigface.execution.tasks import call_if_same_version
from bigface.linalg.threads import create_thread_pool, limit_blas_threads
from bigface.version import __version__

if TYPE_CHECKING:
    from distributed import Client

T = TypeVar("T")
R = TypeVar("R")

# Threads start immediately but contend for the GIL. After this many partitions, the map switches to processes.
_MAX_PARTITIONS_ON_THREADS = 36


def map_in_order(
    function: Callable[[T], R],
    partitions: Iterable[T],
    client: "Client | None",
    budget: MemoryBudget,
    get_partition_bytes: Callable[[T], int] | None,
    process_count: int,
    max_threads: int | None,
) -> Iterator[R]:
    """Yield ``function(partition)`` for each partition, in order. See `Executor.map_partitions`."""
    max_pending_count = _compute_max_pending_count(client, budget.thread_count, max_threads)
    get_result: Callable[[Any], R] = wait_for_result if client else Future.result
    may_use_processes = process_count > 1 and not client
    futures: deque[Any] = deque()
    pending_bytes: deque[int] = deque()
    with ExitStack() as cleanup:
        pool: WorkerPool = cleanup.enter_context(create_thread_pool(budget.thread_count))
        cleanup.callback(_cancel_local_futures, futures)
        if max_threads and not client:
            cleanup.enter_context(limit_blas_threads(budget.thread_count // (max_pending_count + 1)))
        for index, partition in enumerate(partitions):
            if index == _MAX_PARTITIONS_ON_THREADS and may_use_processes and _can_start_processes():
                pool = cleanup.enter_context(_create_process_pool(process_count))
            if client:
                with guard_task_submission(client):
                    futures.append(client.submit(call_if_same_version, __version__, function, partition, pure=False))
            else:
                futures.append(pool.submit(function, partition))
            pending_bytes.append(get_partition_bytes(partition) if get_partition_bytes else 0)
            while len(futures) > max_pending_count or sum(pending_bytes) > budget.queue_bytes:
                pending_bytes.popleft()
                yield get_result(futures.popleft())
        while futures:
            yield get_result(futures.popleft())


def _compute_max_pending_count(client: "Client | None", thread_count: int, max_threads: int | None) -> int:
    """Return how many tasks may be pending in addition to the one whose result is awaited."""
    worker_thread_counts = [worker.thread_count for worker in require_workers(client)] if client else []
    if max_threads is None:
        return 2 * (sum(worker_thread_counts) or thread_count) + 2
    calls_per_process = max(1, min(thread_count, max_threads))
    return calls_per_process * max(1, len(worker_thread_counts)) - 1


def _cancel_local_futures(futures: Iterable[Any]) -> None:
    for future in futures:
        if isinstance(future, Future):  # Dask releases a task once no future refers to it.
            future.cancel()


def _can_start_processes() -> bool:
    return not multiprocessing.current_process().daemon


def _create_process_pool(process_count: int) -> WorkerPool:
    # Unlike multiprocessing, loky does not re-execute the caller's script, which therefore needs no __main__ guard.
    from loky import ProcessPoolExecutor

    # The idle timeout also terminates the worker processes if this process is killed.
    return ProcessPoolExecutor(process_count, timeout=10, env={"OPENBLAS_NUM_THREADS": "1"})
