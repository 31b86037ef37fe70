"""Exact nearest-neighbor search of a gallery that consists of shards, and may be larger than memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np

from bigface.execution.budget import MemoryRequirement
from bigface.execution.executor import Executor
from bigface.execution.lazy_matrix import LazyMatrix
from bigface.execution.prefetch import run_on_threads
from bigface.linalg.blocks import Array
from bigface.linalg.threads import limit_blas_threads
from bigface.search.flat import PROBE_BATCH_SIZE, FlatIndex, IndexedTopKAccumulator, search_single_probe
from bigface.search.index import SearchStep
from bigface.search.metrics import Metric
from bigface.search.top_k import TILE_SIDE, SearchResult, TopKAccumulator

RESIDENT_SIZE_FACTOR = 1.3
"""The maximum ratio of the memory of an indexed shard to that of its rows."""

# With at least this many probes, indexing rows costs less than it saves in a single search.
_MIN_PROBES_FOR_INDEXING = 1000
# A smaller search finishes before another thread has started. Reading one value counts as six multiply-adds.
_MIN_PARALLEL_MULTIPLY_ADDS = 4e7
_ROWS_PER_PASS = 1 << 22


@dataclass(frozen=True, eq=False)
class IndexShard:
    """Immutable rows of a gallery. If they are an array in memory, their first search indexes them."""

    matrix: LazyMatrix
    label_keys: Array
    """An integer for each row, equal for one identity in every shard, as from `EncodedLabels.hash_classes`."""
    reused: bool = True
    """Whether the shard will be searched again. If not, a small number of probes is faster without an index."""
    _indexes: dict[Metric, FlatIndex] = field(default_factory=dict, repr=False)

    def get_index(self, metric: Metric) -> FlatIndex:
        """Return the index for ``metric``, building it on first use. The rows must be in memory."""
        if metric not in self._indexes:
            block = self.matrix.array
            assert block is not None
            self._indexes[metric] = FlatIndex.build_index(block, self.label_keys, metric)
        return self._indexes[metric]


class _OffsetShard(NamedTuple):
    shard: IndexShard
    row_offset: int
    """The index of the shard's first row within the gallery."""


def search_shards(
    shards: Sequence[IndexShard], probes: Array, metric: Metric, top: int, executor: Executor, distinct: bool = True
) -> SearchResult:
    """Return the ``top`` best identities for each of ``probes``, or its ``top`` best rows if ``distinct`` is false.

    Row indices refer to the concatenation of ``shards``. Shards in memory are searched through their indexes, on the
    driver, and the others are streamed by ``executor``.
    """
    matches = TopKAccumulator(probes, metric, top, distinct)
    resident_shards: list[_OffsetShard] = []
    streamed_shards: list[_OffsetShard] = []
    row_offsets = accumulate((len(shard.label_keys) for shard in shards), initial=0)
    for shard, row_offset in zip(shards, row_offsets, strict=False):
        if not len(shard.label_keys) or not len(probes):
            continue
        if shard.matrix.array is not None and (shard.reused or len(probes) >= _MIN_PROBES_FOR_INDEXING):
            resident_shards.append(_OffsetShard(shard, row_offset))
        else:
            streamed_shards.append(_OffsetShard(shard, row_offset))
    if resident_shards:
        _search_resident_shards(resident_shards, matches, metric, executor.to_driver_only())
    for adjacent_shards in _group_into_passes(streamed_shards):
        _search_streamed_shards(adjacent_shards, matches, executor)
    return matches.get_result()


def estimate_probe_bytes(dimension: int, top: int) -> int:
    """Return the memory that a search needs for each probe, in each thread."""
    return 16 * dimension + 256 * top


def _search_resident_shards(
    shards: list[_OffsetShard], matches: TopKAccumulator, metric: Metric, executor: Executor
) -> None:
    """Search the indexes of ``shards``. All threads share ``matches``, so each prunes with the others' results."""
    indexes = _build_indexes([shard for shard, _ in shards], metric, executor)
    row_offsets = [row_offset for _, row_offset in shards]
    probe_count, dimension = matches.probes.shape
    row_count = sum(len(index.block) for index in indexes)
    thread_count = 1
    if row_count * dimension * (probe_count + 6) > _MIN_PARALLEL_MULTIPLY_ADDS:
        requirement = _estimate_memory_requirement(min(probe_count, PROBE_BATCH_SIZE), dimension, matches.top)
        thread_count, _ = executor.budget.plan_threads_and_batch_size(requirement, "Searching")

    def run_for_each(function: Callable, items: Sequence) -> None:
        run_on_threads(function, items, thread_count)

    if probe_count == 1 and search_single_probe(indexes, row_offsets, matches, run_for_each):
        return
    steps: list[SearchStep] = []
    searched_row_count = 0
    for index, row_offset in zip(indexes, row_offsets, strict=True):
        steps += index.iter_search_steps(matches, row_offset, searched_row_count)
        searched_row_count += len(index.block)
    # The first step runs alone, since no pair can be pruned until there are matches.
    run_first_step = steps.pop(0)
    run_first_step()
    with limit_blas_threads(1) if thread_count > 1 else nullcontext():
        run_for_each(lambda run_step: run_step(), steps)


def _build_indexes(shards: list[IndexShard], metric: Metric, executor: Executor) -> list[FlatIndex]:
    """Return the index of each shard, building the missing ones on as many threads as the memory budget allows."""
    unindexed_shards = [shard for shard in shards if metric not in shard._indexes]
    if unindexed_shards:
        # Building an index may temporarily copy the shard.
        max_copy_count = executor.budget.probe_bytes // max(shard.matrix.nbytes for shard in unindexed_shards)
        thread_count = int(min(executor.budget.thread_count, max_copy_count))
        run_on_threads(lambda shard: shard.get_index(metric), unindexed_shards, thread_count)
    return [shard.get_index(metric) for shard in shards]


def _group_into_passes(shards: list[_OffsetShard]) -> Iterator[list[_OffsetShard]]:
    """Yield runs of adjacent shards that one pass can read, since a pass is slow to start and to find good matches."""

    def get_pass_key(item: tuple[_OffsetShard, int]) -> tuple:
        (shard, row_offset), streamed_row_count = item
        matrix = shard.matrix
        # This count changes wherever a resident shard lies between two streamed ones.
        skipped_row_count = row_offset - streamed_row_count
        pass_index = row_offset // _ROWS_PER_PASS
        return skipped_row_count, pass_index, matrix.stages, matrix.dtype, matrix.in_memory, matrix.driver_only

    streamed_row_counts = accumulate((len(shard.label_keys) for shard, _ in shards), initial=0)
    for _, group in groupby(zip(shards, streamed_row_counts, strict=False), get_pass_key):
        yield [offset_shard for offset_shard, _ in group]


def _search_streamed_shards(shards: list[_OffsetShard], matches: TopKAccumulator, executor: Executor) -> None:
    """Search adjacent ``shards`` in one pass, and merge the result into ``matches``."""
    matrix = LazyMatrix.from_parts([shard.matrix for shard, _ in shards])
    label_keys = np.concatenate([shard.label_keys for shard, _ in shards])
    probe_count = len(matches.probes)
    accumulator_class = IndexedTopKAccumulator if probe_count >= _MIN_PROBES_FOR_INDEXING else TopKAccumulator
    create_accumulator = partial(accumulator_class, matches.probes, matches.metric, matches.top, matches.distinct)
    requirement = _estimate_memory_requirement(probe_count, matrix.feature_count, matches.top)
    # A search is fast to repeat, and the checkpoints belong to the training data and not to the gallery.
    executor = replace(executor.select_for_data(matrix), checkpoints=None)
    pass_matches = executor.reduce_blocks(matrix, create_accumulator, requirement, "Searching", label_keys)
    pass_matches.row_indices[pass_matches.row_indices >= 0] += shards[0].row_offset
    matches.merge(pass_matches.get_state())


def _estimate_memory_requirement(probe_count: int, dimension: int, top: int) -> MemoryRequirement:
    # A tile of products, a copy of its active rows, and a mask.
    tile_bytes = 9 * min(probe_count, TILE_SIDE) * TILE_SIDE
    thread_bytes = probe_count * estimate_probe_bytes(dimension, top) + tile_bytes + (2 << 20)
    # The block, and its sorted and scaled copies.
    row_bytes = 24 * dimension
    block_value_count = 1 << 21 if probe_count >= _MIN_PROBES_FOR_INDEXING else 1 << 19
    return MemoryRequirement(thread_bytes, row_bytes, batch_size=max(TILE_SIDE, block_value_count // dimension))
