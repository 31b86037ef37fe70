"""The callables that a task applies to its partition.

Each takes the partition, the label indices of its rows or None, and the blocks of its Dask-backed reads.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic

import numpy as np

from bigface import progress
from bigface.execution.partitions import Partition
from bigface.linalg.accumulators import AccumulatorState, S
from bigface.linalg.blocks import Array, Block, stack_blocks

_CHUNK_BATCH_SIZE = 2048


@dataclass(eq=False, repr=False)
class PartitionReducer(Generic[S]):
    """Adds the mapped rows of a partition to a new accumulator."""

    accumulator_factory: Callable[[], S]
    stages: Sequence[Callable]
    batch_size: int
    advance: progress.Advance
    row_offset: int = 0
    """The index of the first row in the whole pass, if the pass is split into several graphs."""

    def __call__(self, partition: Partition, label_indices: Array | None, *dask_blocks: Block) -> S:
        accumulator = self.accumulator_factory()
        first_row_index = self.row_offset + partition.row_slice.start
        for block, row_slice in partition.iter_blocks(dask_blocks, self.stages, self.batch_size):
            row_indices = np.arange(row_slice.start, row_slice.stop) + first_row_index
            accumulator.add(block, row_indices if label_indices is None else label_indices[row_slice], row_indices)
            self.advance(row_slice.stop - row_slice.start)
            del block
        return accumulator

    def compute_state(self, partition: Partition, label_indices: Array | None, *dask_blocks: Block) -> AccumulatorState:
        """Reduce ``partition``, and return the accumulator's state for transfer between workers."""
        return self(partition, label_indices, *dask_blocks).get_state()

    def merge_states(self, first: AccumulatorState, second: AccumulatorState) -> AccumulatorState:
        """Return the merged state without modifying either input, since a cluster may run a task again."""
        return self.accumulator_factory().merge(first).merge(second).get_state()


@dataclass(eq=False, repr=False)
class PartitionReader:
    """Returns the mapped rows of a partition as a list of blocks."""

    stages: Sequence[Callable]
    batch_size: int
    advance: progress.Advance

    def __call__(self, partition: Partition, _label_indices: None, *dask_blocks: Block) -> list[Block]:
        mapped_blocks = (block for block, _ in partition.iter_blocks(dask_blocks, self.stages, self.batch_size))
        blocks = []
        for block in mapped_blocks if self.stages else partition.load_blocks(dask_blocks):
            blocks.append(block)
            self.advance(block.shape[0])
        return blocks


class ChunkReader:
    """Returns the mapped rows of a partition as one chunk of a Dask array, of shape (n_rows, *sample_shape)."""

    def __init__(self, stages: Sequence[Callable], sample_shape: tuple[int, ...]) -> None:
        self.read_partition = PartitionReader(stages, _CHUNK_BATCH_SIZE, progress.discard_progress)
        self.sample_shape = sample_shape

    def __call__(self, partition: Partition, _label_indices: None, *dask_blocks: Block) -> Block:
        block = stack_blocks(self.read_partition(partition, None, *dask_blocks))
        if isinstance(block, np.ndarray):
            # Stored chunks are read-only, but users expect a computed array to be writable.
            return np.require(block, requirements="W").reshape(-1, *self.sample_shape)
        return block
