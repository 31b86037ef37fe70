"""Overlapping reads and computation with threads."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import TypeVar

from bigface.linalg.threads import create_thread_pool

T = TypeVar("T")

# For faster reads, from the page cache or a fast disk, the thread handoff costs more than the latency that it hides.
_SLOW_READ_SECONDS = 0.01


def iter_buffered(items: Iterable[T], buffer_size: int) -> Iterator[T]:
    """Yield each item after ``buffer_size`` more have been consumed. For futures, that keeps as many in flight."""
    pending: deque[T] = deque()
    for item in items:
        pending.append(item)
        if len(pending) > buffer_size:
            yield pending.popleft()
    while pending:
        yield pending.popleft()


def prefetch_reads(loaders: Iterator[Callable[[], T]], prefetch_count: int) -> Iterator[T]:
    """Yield each loader's result in order. After the first slow read, run the next ``prefetch_count`` on threads."""
    for loader in loaders:
        start_time = time.perf_counter()
        result = loader()
        if prefetch_count and time.perf_counter() - start_time > _SLOW_READ_SECONDS:
            yield from _prefetch_on_threads(result, loaders, prefetch_count)
            return
        yield result


def _prefetch_on_threads(first_result: T, loaders: Iterator[Callable[[], T]], prefetch_count: int) -> Iterator[T]:
    """Yield ``first_result`` and then the results of ``loaders``, with ``prefetch_count`` reads in flight."""
    pool = ThreadPoolExecutor(prefetch_count, "bigface-read")
    result_getters = chain([lambda: first_result], (pool.submit(loader).result for loader in loaders))
    try:
        yield from (get_result() for get_result in iter_buffered(result_getters, prefetch_count))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def run_on_threads(function: Callable[[T], object], items: Iterable[T], max_threads: int) -> None:
    """Call ``function`` on each item, starting in order, on up to ``max_threads`` threads including the caller's."""
    pending = deque(items)

    def drain_queue() -> None:
        try:
            while pending:
                try:
                    item = pending.popleft()
                except IndexError:  # Another thread took the last item.
                    return
                function(item)
        finally:
            pending.clear()

    pool_size = min(max_threads, len(pending)) - 1
    if pool_size < 1:
        drain_queue()
        return
    with create_thread_pool(pool_size) as pool:
        futures = [pool.submit(drain_queue) for _ in range(pool_size)]
        drain_queue()
        for future in futures:
            future.result()
