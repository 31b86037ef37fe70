"""The read requests of a pass, and the partitions that turn them into validated blocks."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from bigface.errors import InputError
from bigface.execution.prefetch import prefetch_reads
from bigface.linalg.blocks import Array, Block, is_sparse, resize_blocks

# Some solvers sum the fourth power of the data over many rows, which must not overflow float64.
_MAX_MAGNITUDE = 1e60


class ReadRequest(NamedTuple):
    """One read from a block source."""

    loader: Any
    """A function that returns the block, or a Dask ``Delayed`` that computes it."""
    selected_rows: Array | None
    """The indices of the rows to keep from the block, or None for all."""
    row_slice: slice
    """The position of the selected rows in the matrix."""
    prefetch_count: int
    """How many later reads may be in flight while this block is in use."""


class Partition:
    """The consecutive reads of one task. It is a plain object, so Dask does not traverse it."""

    def __init__(self, reads: Sequence[ReadRequest]) -> None:
        self.row_slice = slice(reads[0].row_slice.start, reads[-1].row_slice.stop)
        self.reads = [read._replace(loader=None) if _is_dask_delayed(read.loader) else read for read in reads]

    def load_blocks(self, dask_blocks: Sequence[Block]) -> Iterator[Block]:
        """Yield the selected rows of each read, flattened and validated.

        ``dask_blocks`` holds the results of the Dask-backed reads, in order.
        """
        get_next_dask_block = iter(dask_blocks).__next__
        prefetch_count = min(len(self.reads) - 1, *(read.prefetch_count for read in self.reads))
        blocks = prefetch_reads((read.loader or get_next_dask_block for read in self.reads), prefetch_count)
        for read, block in zip(self.reads, blocks, strict=True):
            if read.selected_rows is not None:
                block = block[read.selected_rows]
            if not is_sparse(block):
                block = block.reshape(len(block), -1)
            _require_valid_values(block, read.row_slice.start)
            yield block

    def iter_blocks(
        self, dask_blocks: Sequence[Block], stages: Sequence[Callable], batch_size: int
    ) -> Iterator[tuple[Block, slice]]:
        """Yield blocks of ``batch_size`` rows after ``stages``, each with its row slice within the partition."""
        start = 0
        for block in resize_blocks(self.load_blocks(dask_blocks), batch_size):
            for stage in stages:
                block = stage(block)
            stop = start + block.shape[0]
            yield block, slice(start, stop)
            start = stop
            del block  # Release it before the next block is assembled.


def list_dask_loads(reads: Sequence[ReadRequest]) -> list[Any]:
    """Return the loaders of ``reads`` that are Dask ``Delayed`` objects."""
    return [read.loader for read in reads if _is_dask_delayed(read.loader)]


def _is_dask_delayed(loader: Any) -> bool:
    return hasattr(type(loader), "__dask_graph__")


def _require_valid_values(block: Block, first_row_index: int) -> None:
    """Raise `InputError` if a float block has NaN or infinity, or a magnitude that would overflow or underflow."""
    values = block.data if is_sparse(block) else block
    if values.dtype.kind != "f" or not values.size:
        return
    max_magnitude = max(float(values.max()), -float(values.min()))
    if 0 < max_magnitude < 1 / _MAX_MAGNITUDE:
        raise InputError(
            f"The values from row {first_row_index} on are too small to compute with: {max_magnitude:.3g} at most. "
            "Scale them up."
        )
    if max_magnitude <= _MAX_MAGNITUDE:
        return
    flat_index = int(np.argmin(np.abs(values.astype(np.longdouble)) <= _MAX_MAGNITUDE))
    if is_sparse(block):
        row_index = first_row_index + int(np.searchsorted(block.indptr, flat_index, side="right")) - 1
    else:
        row_index = first_row_index + flat_index // block.shape[1]
    value = values.flat[flat_index]
    if np.isfinite(value):
        raise InputError(
            f"Row {row_index} holds {value:.3g}, which is too large to compute with. Scale the values down."
        )
    raise InputError(f"Row {row_index} holds NaN or infinity. Remove that row or fill in its values.")
