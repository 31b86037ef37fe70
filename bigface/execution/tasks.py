"""Building the Dask graph of a pass, and running it on threads or on a cluster."""

import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import cycle, groupby
from typing import TYPE_CHECKING, Any, TypeVar

from bigface import progress
from bigface.errors import ClusterError
from bigface.execution.cluster import guard_task_submission, list_workers, translate_cluster_errors, wait_for_result
from bigface.execution.partitions import Partition, ReadRequest, list_dask_loads
from bigface.linalg.blocks import Array
from bigface.linalg.threads import create_thread_pool, limit_blas_threads
from bigface.version import __version__

if TYPE_CHECKING:
    from distributed import Client

T = TypeVar("T")


def split_reads(reads: list[ReadRequest], max_group_count: int) -> list[list[ReadRequest]]:
    """Split ``reads`` into at most ``max_group_count`` consecutive groups with similar row counts."""
    row_count = reads[-1].row_slice.stop if reads else 0

    def compute_group_index(read: ReadRequest) -> int:
        """Return the index of the group that contains the middle row of ``read``."""
        return (read.row_slice.start + read.row_slice.stop - 1) * max_group_count // (2 * row_count)

    return [list(group) for _, group in groupby(reads, compute_group_index)]


def build_tasks(
    shared_function: Any,
    read_groups: list[list[ReadRequest]],
    label_indices: Array | None = None,
    client: "Client | None" = None,
) -> list[Any]:
    """Return one task per group, which calls ``shared_function(partition, label_indices, *dask_blocks)``.

    ``shared_function`` comes from `wrap_shared_operand`. Every key is unique, so Dask never reuses a stale result.
    """
    from dask import annotate, delayed

    worker_addresses = cycle([worker.address for worker in list_workers(client)] if client else ())
    tasks = []
    for reads in read_groups:
        partition = Partition(reads)
        partition_labels = None if label_indices is None else label_indices[partition.row_slice]
        dask_loads = list_dask_loads(reads)
        arguments = (__version__, shared_function, partition, partition_labels, *dask_loads)
        address = next(worker_addresses, None)
        # Without a preferred worker, Dask would schedule every task on the worker that holds `shared_function`.
        with annotate(workers=[address], allow_other_workers=True) if address and not dask_loads else nullcontext():
            tasks.append(delayed(call_if_same_version, pure=False)(*arguments, dask_key_name=_generate_key("read")))
    return tasks


def build_merge_tree(partial_tasks: list[Any], merge: Any) -> Any:
    """Return the root of a binary tree that merges adjacent results, preserving the row order.

    ``merge`` is a function of two results, or a task that returns one.
    """
    from dask import delayed

    if len(partial_tasks) == 1:
        return partial_tasks[0]
    middle = len(partial_tasks) // 2
    left = build_merge_tree(partial_tasks[:middle], merge)
    right = build_merge_tree(partial_tasks[middle:], merge)
    key = _generate_key("merge")
    return delayed(call_if_same_version, pure=False)(__version__, merge, left, right, dask_key_name=key)


def wrap_shared_operand(operand: Any) -> Any:
    """Return a task that returns ``operand``, so that a graph holds one copy of it for all the tasks that use it."""
    from dask import delayed

    return delayed(partial(_return_operand, operand), pure=False)(dask_key_name=_generate_key("operands"))


def _return_operand(operand: T) -> T:
    return operand


def _generate_key(task_kind: str) -> str:
    return f"bigface-{task_kind}-{uuid.uuid4().hex}"


def call_if_same_version(driver_version: str, function: Callable[..., T], *arguments: Any) -> T:
    """Call ``function`` if this process has ``driver_version``. A worker may join after the others were checked."""
    if driver_version != __version__:
        raise ClusterError(
            f"A worker has bigface {__version__} and the driver has {driver_version}. "
            "Install the same version on all hosts."
        )
    return function(*arguments)


def compute_locally(tasks: list[Any], thread_count: int, core_count: int) -> list[Any]:
    """Return the results of ``tasks``, run on ``thread_count`` threads that share ``core_count`` cores for BLAS."""
    # dask.compute would import distributed to look for a client, which takes as long as a small fit.
    from dask.highlevelgraph import HighLevelGraph
    from dask.threaded import get

    graph = dict(HighLevelGraph.merge(*(task.dask for task in tasks)))
    pool = create_thread_pool(thread_count)
    try:
        with limit_blas_threads(max(1, core_count // thread_count)) if thread_count > 1 else nullcontext():
            return list(get(graph, [task.key for task in tasks], pool=pool))
    finally:
        # After a failure, the other threads stop only once the pass has exited: see `_report_from_thread`.
        pool.shutdown(wait=False)


def compute_on_cluster(tasks: list[Any], client: "Client") -> list[Any]:
    """Return the results of ``tasks``, run on the cluster of ``client``."""
    with guard_task_submission(client):
        futures = client.compute(tasks, optimize_graph=False)
    try:
        return [wait_for_result(future) for future in futures]
    finally:
        for future in futures:
            future.release()


class _PassCancelledError(Exception):
    """Stops a thread whose pass has already failed or been interrupted."""


@contextmanager
def make_progress_reporter(
    description: str | None, row_count: int, client: "Client | None"
) -> Iterator[progress.Advance]:
    """Yield the callback with which a task reports its completed rows, from a local thread or a worker."""
    tracker = progress.track_progress(description, row_count) if description else nullcontext(progress.discard_progress)
    with tracker as advance:
        if client is None:
            stop_event = threading.Event()
            try:
                yield partial(_report_from_thread, advance, stop_event)
            finally:
                stop_event.set()
        elif advance is progress.discard_progress:
            yield advance
        else:
            topic = f"bigface-progress-{uuid.uuid4().hex}"
            with translate_cluster_errors(client):
                client.subscribe_topic(topic, lambda event: advance(event[1]))
            yield partial(_report_from_worker, topic)
            with translate_cluster_errors(client):
                client.unsubscribe_topic(topic)


def _report_from_thread(advance: progress.Advance, stop_event: threading.Event, row_count: int) -> None:
    if stop_event.is_set():
        raise _PassCancelledError
    advance(row_count)


def _report_from_worker(topic: str, row_count: int) -> None:
    from distributed import get_worker

    get_worker().log_event(topic, row_count)
