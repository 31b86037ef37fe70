"""Partitions of a mapped matrix that are computed on read, by the process that reads them."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from bigface.execution import tasks
from bigface.execution.block_sources import BlockSource
from bigface.execution.budget import MemoryRequirement
from bigface.execution.executor import Executor
from bigface.execution.lazy_matrix import LazyMatrix
from bigface.execution.partitions import Partition
from bigface.linalg.blocks import Array, to_dense


class LazyPartitionSource(BlockSource):
    """One partition of ``matrix``. Each read computes all of it, so it is valid only while its inputs exist."""

    def __init__(self, matrix: LazyMatrix, partition: Partition, requirement: MemoryRequirement) -> None:
        self.matrix = matrix
        self.partition = partition
        self.batch_size = requirement.batch_size
        self.row_count = partition.row_slice.stop - partition.row_slice.start
        self.row_bytes = matrix.feature_count * matrix.dtype.itemsize
        self.driver_only = matrix.driver_only
        block_bytes = requirement.row_bytes * requirement.batch_size
        self.overhead_bytes = requirement.shared_bytes + requirement.thread_bytes + block_bytes

    def compute_rows_per_read(self, max_bytes: float) -> int:
        return self.row_count

    def make_loader(self, row_slice: slice) -> Callable[[], Array]:
        matrix = self.matrix
        shape = (self.row_count, matrix.feature_count)
        return partial(_compute_rows, self.partition, matrix.stages, self.batch_size, shape, matrix.dtype, row_slice)


def _compute_rows(
    partition: Partition,
    stages: Sequence[Callable],
    batch_size: int,
    shape: tuple[int, int],
    dtype: np.dtype,
    row_slice: slice,
) -> Array:
    """Compute all of ``partition`` as a dense array of ``shape``, and return its rows in ``row_slice``."""
    values = np.empty(shape, dtype)
    for block, block_slice in partition.iter_blocks((), stages, batch_size):
        values[block_slice] = to_dense(block)
    return values[row_slice]


def split_into_lazy_partitions(matrix: LazyMatrix, max_row_count: int, executor: Executor) -> list[LazyMatrix] | None:
    """Split ``matrix`` into consecutive lazy parts of at most ``max_row_count`` rows.

    Return None if it is in memory or Dask-backed, or if a single read is too long for such a part.
    """
    if matrix.in_memory or matrix.is_dask_backed:
        return None
    input_fraction = min(1, matrix.source_bytes / matrix.nbytes)
    reads = list(matrix.plan_reads(executor.budget.read_bytes * input_fraction))
    max_read_rows = max(read.row_slice.stop - read.row_slice.start for read in reads)
    if max_read_rows >= max_row_count:
        return None
    requirement = executor.add_read_requirement(matrix, MemoryRequirement(batch_size=min(512, max_row_count)))
    # Reads are never split, so a group may exceed the mean size by one read.
    read_groups = tasks.split_reads(reads, math.ceil(len(matrix) / (max_row_count - max_read_rows)))
    sources = (LazyPartitionSource(matrix, Partition(group), requirement) for group in read_groups)
    return [LazyMatrix((source,), matrix.shape, matrix.dtype, sparse=False) for source in sources]
