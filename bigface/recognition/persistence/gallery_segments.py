"""Reading and writing gallery shards as the segments of a store."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from bigface import progress
from bigface.dataset.snapshot import DenseSource
from bigface.estimators.serialization import to_storable_array
from bigface.execution.executor import Executor
from bigface.execution.lazy_matrix import LazyMatrix
from bigface.execution.lazy_partitions import LazyPartitionSource
from bigface.execution.machine import get_user_id
from bigface.linalg.blocks import Array
from bigface.recognition.gallery_shards import GalleryShard
from bigface.storage.segments import SegmentRef
from bigface.storage.store import Transaction

# The name of the array that holds a shard's rows. It is part of the stored format.
_MATRIX_ARRAY = "images"


def open_stored_shard(arrays: dict[str, Any], key: str) -> GalleryShard:
    """Return a shard that reads a segment's ``arrays`` on use. It takes ownership of the dictionary."""
    stored_rows = arrays.pop(_MATRIX_ARRAY)
    matrix = LazyMatrix((DenseSource(stored_rows),), stored_rows.shape[1:], stored_rows.dtype, sparse=False)
    return GalleryShard(matrix, arrays, key)


def write_shards(
    transaction: Transaction, shards: Sequence[GalleryShard], executor: Executor, sentinel_segment: SegmentRef
) -> list[SegmentRef]:
    """Write each shard as a segment. A shard that is not yet computed is written by the worker that computes it.

    ``sentinel_segment`` is any segment that is in the store. A worker that can list it sees the same store.
    """
    sources = [shard.matrix.sources[0] for shard in shards]
    lazy_sources = [source for source in sources if isinstance(source, LazyPartitionSource)]
    if lazy_sources:
        pending_refs = _write_on_workers(transaction, shards, lazy_sources, executor, sentinel_segment)
    else:
        pending_refs = (
            _write_segment(transaction, shard.load_array(executor), _serialize_metadata(shard)) for shard in shards
        )
    refs = []
    row_count = sum(len(shard.matrix) for shard in shards)
    with progress.track_progress("Writing the gallery", row_count) as advance_progress:
        for ref in pending_refs:
            refs.append(ref)
            advance_progress(ref.row_count)
    return refs


def _write_on_workers(
    transaction: Transaction,
    shards: Sequence[GalleryShard],
    sources: Sequence[LazyPartitionSource],
    executor: Executor,
    sentinel_segment: SegmentRef,
) -> Iterator[SegmentRef]:
    """Compute the ``sources`` of ``shards`` in parallel, and yield their segments in order."""
    if sources[0].driver_only:
        executor = executor.to_driver_only()
    # No gallery is in memory, so its part of the budget is available to the tasks.
    task_bytes = max(source.row_count * source.row_bytes + source.overhead_bytes for source in sources)
    max_threads = int(executor.budget.gallery_bytes // task_bytes)
    tasks = (
        (source.make_loader(slice(None)), _serialize_metadata(shard))
        for source, shard in zip(sources, shards, strict=True)
    )
    run_task = partial(_compute_and_write_shard, transaction, sentinel_segment, get_user_id())
    results = executor.map_partitions(run_task, tasks, max_threads=max_threads)
    for result, shard in zip(results, shards, strict=True):
        if isinstance(result, SegmentRef):
            yield transaction.register_segment(result)
        else:
            yield _write_segment(transaction, result, _serialize_metadata(shard))


def _compute_and_write_shard(
    transaction: Transaction,
    sentinel_segment: SegmentRef,
    driver_user_id: int | str,
    task: tuple[Callable[[], Array], dict[str, Array]],
) -> SegmentRef | Array:
    """Return the written segment, or the rows if this worker cannot see the store or must not write to it."""
    compute_rows, metadata = task
    block = compute_rows()
    location = transaction.store.location
    # The model's owner could not delete local files that another user had written.
    may_write = location.is_remote or get_user_id() == driver_user_id
    with suppress(OSError):
        if may_write and location.list_children(f"segments/{sentinel_segment.id}"):
            return _write_segment(transaction, block, metadata)
    return block


def _write_segment(transaction: Transaction, block: Array, metadata: dict[str, Array]) -> SegmentRef:
    return transaction.write_segment({_MATRIX_ARRAY: block, **metadata}, len(block))


def _serialize_metadata(shard: GalleryShard) -> dict[str, Array]:
    return {name: to_storable_array(array) for name, array in shard.load_metadata().items()}
