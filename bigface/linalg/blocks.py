"""Slicing and concatenation of dense and sparse blocks of rows."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array: TypeAlias = NDArray[Any]
Block: TypeAlias = Any
"""A NumPy array or a SciPy CSR array, with one sample in each row."""

# A temporary array of this many values fits in the CPU cache.
TILE_VALUES = 1 << 20
TILE_BYTES = 8 * TILE_VALUES


def is_sparse(block: Block) -> bool:
    # scipy.sparse.issparse would import SciPy, which identifying an image does not otherwise need.
    return hasattr(block, "tocsr")


def to_dense(block: Block) -> Array:
    return block.toarray() if is_sparse(block) else block


def subtract_shift(block: Block, shift: Array, dtype: DTypeLike) -> Array:
    """Return ``block - shift`` as ``dtype`` for a dense block, converting and subtracting in one pass."""
    return np.subtract(block, shift.astype(dtype, copy=False), dtype=dtype)


def iter_slices(count: int, step: int) -> Iterator[slice]:
    """Yield consecutive slices of length ``step`` that cover ``range(count)``. The last may be shorter."""
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def iter_tile_slices(row_count: int, column_count: int) -> Iterator[slice]:
    """Yield row slices that divide a matrix of this shape into tiles of about ``TILE_VALUES`` values."""
    return iter_slices(row_count, max(1, TILE_VALUES // max(1, column_count)))


def stack_blocks(blocks: Sequence[Block]) -> Block:
    """Concatenate the rows of ``blocks``, which are all dense or all sparse. A single block is not copied."""
    if len(blocks) == 1:
        return blocks[0]
    if is_sparse(blocks[0]):
        from scipy import sparse

        return sparse.vstack(blocks, format="csr")
    return np.concatenate(blocks)


def resize_blocks(blocks: Iterable[Block], batch_size: int) -> Iterator[Block]:
    """Yield the rows of ``blocks`` in blocks of ``batch_size`` rows, copying only those that span several inputs."""
    pending_blocks: list[Block] = []
    missing_row_count = batch_size
    for block in blocks:
        row_count = block.shape[0]
        start = 0
        while start < row_count:
            stop = min(row_count, start + missing_row_count)
            pending_blocks.append(block if stop - start == row_count else block[start:stop])
            missing_row_count -= stop - start
            start = stop
            if not missing_row_count:
                missing_row_count = batch_size
                # Popping leaves no reference to the batch here, so it is freed as soon as the consumer releases it.
                pending_blocks = [stack_blocks(pending_blocks)]
                yield pending_blocks.pop()
    if pending_blocks:
        yield stack_blocks(pending_blocks)


def mirror_upper_triangle(matrix: Array) -> Array:
    """Copy the upper triangle of a square ``matrix`` onto its lower triangle, in place, and return the matrix."""
    for row_slice in iter_slices(len(matrix), 128):
        diagonal_tile = matrix[row_slice, row_slice]
        diagonal_tile[...] = np.triu(diagonal_tile) + np.triu(diagonal_tile, 1).T
        matrix[row_slice.stop :, row_slice] = matrix[row_slice, row_slice.stop :].T
    return matrix


def get_block_bytes(block: Block) -> int:
    """Return the size of the values of ``block``, plus that of its column indices if it is sparse."""
    return block.data.nbytes + block.indices.nbytes if is_sparse(block) else block.nbytes
