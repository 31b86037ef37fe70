"""Matrix products of blocks, which are the inner loops of every pass. They are exact for uint8."""

from collections.abc import Callable
from functools import partial
from itertools import product

import numkong
import numpy as np
from numpy.typing import DTypeLike

from bigface.linalg.blocks import Array, Block, is_sparse, iter_slices, to_dense
from bigface.linalg.threads import create_thread_pool

BLOCK_ROWS = 4096
"""The number of rows in a block at which the products of this module are fastest."""

# NumKong sums uint8 products in uint32, which overflows beyond 66,051 terms. On tiles of this shape it is up to twice
# as fast as on whole matrices, and faster than its own symmetric product.
_TILE_DEPTH = BLOCK_ROWS
_TILE_ROW_COUNT = 1024
_TILE_COLUMN_COUNT = 64
# A larger floating-point product is computed in bands, since the allocator would map a new temporary for each call.
_MAX_UNBANDED_ROW_COUNT = 2800
_BAND_ROW_COUNT = 512
_MIN_NONZEROS_PER_THREAD = 200_000


def is_dense_uint8(block: Block) -> bool:
    return block.dtype == np.uint8 and not is_sparse(block)


def add_row_products(total: Array, block: Block, thread_count: int = 1) -> None:
    """Add ``block @ block.T`` to the upper triangle of ``total``, and leave its lower triangle undefined.

    ``thread_count`` applies only to dense uint8 blocks, since BLAS has its own threads.
    """
    row_count = block.shape[0]
    if not is_dense_uint8(block):
        for band_slice in iter_slices(row_count, _get_band_row_count(row_count)):
            _add_float_band(total, block, band_slice)
    elif thread_count == 1 or row_count <= _TILE_ROW_COUNT:
        _add_uint8_products(total, block, block, upper_only=True)
    else:
        with create_thread_pool(thread_count) as pool:
            list(pool.map(partial(_add_uint8_band, total, block), iter_slices(row_count, _BAND_ROW_COUNT)))


def estimate_scratch_bytes(row_count: int, is_uint8: bool) -> int:
    """Return the temporary memory that `add_row_products` needs for a block of ``row_count`` rows."""
    return 0 if is_uint8 else 8 * row_count * _get_band_row_count(row_count)


def add_column_products(total: Array, block: Block) -> None:
    """Add ``block.T @ block`` to the upper triangle of ``total``, and leave its lower triangle undefined."""
    columns: Block = _transpose_block(block) if is_dense_uint8(block) else block.T
    add_row_products(total, columns.tocsr() if is_sparse(block) else columns)


def compute_cross_products(left: Block, right: Block) -> Array:
    """Return ``left @ right.T`` in float64."""
    if not (is_dense_uint8(left) and is_dense_uint8(right)):
        return to_dense(left.astype(np.float64, copy=False) @ right.astype(np.float64, copy=False).T)
    total = np.zeros((len(left), len(right)))
    _add_uint8_products(total, np.ascontiguousarray(left), np.ascontiguousarray(right))
    return total


def sum_groups(block: Block, group_indices: Array, group_count: int, dtype: DTypeLike) -> Array:
    """Return the row sum of each group, of shape (group_count, d), using a sparse indicator matrix of ``dtype``."""
    from scipy import sparse

    row_count = len(group_indices)
    csc_arrays = np.ones(row_count, dtype), group_indices, np.arange(row_count + 1)
    indicator = sparse.csc_array(csc_arrays, shape=(group_count, row_count))
    return to_dense(indicator @ block)


def build_sparse_gram_operator(block: Block, thread_count: int) -> Callable[[Array], Array]:
    """Return a function that multiplies a matrix of shape (d, k) by ``block.T @ block``, for a sparse ``block``.

    SciPy's sparse product is single-threaded, so the rows are divided among up to ``thread_count`` threads.
    """
    thread_count = max(1, min(thread_count, block.nnz // _MIN_NONZEROS_PER_THREAD))
    partitions = [block]
    if thread_count > 1:
        rows_per_thread = -(-block.shape[0] // thread_count)
        partitions = [block[row_slice] for row_slice in iter_slices(block.shape[0], rows_per_thread)]

    def multiply_by_gram(vectors: Array) -> Array:
        def multiply_partition(partition: Block) -> Array:
            return partition.T @ (partition @ vectors)

        with create_thread_pool(thread_count) as pool:
            pool_products = pool.map(multiply_partition, partitions[1:])
            return sum(pool_products, start=multiply_partition(partitions[0]))

    return multiply_by_gram


def _get_band_row_count(row_count: int) -> int:
    return row_count if row_count <= _MAX_UNBANDED_ROW_COUNT else _BAND_ROW_COUNT


def _transpose_block(block: Array) -> Array:
    """Return a contiguous ``block.T``. Copying cache-sized strips is three times as fast as NumPy's copy."""
    transposed = np.empty(block.shape[::-1], block.dtype)
    for row_slice in iter_slices(len(block), 32):
        transposed[:, row_slice] = block[row_slice].T
    return transposed


def _add_float_band(total: Array, block: Block, band_slice: slice) -> None:
    """Add the columns ``band_slice`` of the upper triangle of ``block @ block.T`` to ``total``."""
    band = block[band_slice] if band_slice.stop - band_slice.start < block.shape[0] else block
    band_gram = to_dense(band @ band.T)
    for row_slice in iter_slices(len(band_gram), 128):
        total[band_slice, band_slice][row_slice, row_slice.start :] += band_gram[row_slice, row_slice.start :]
    if band_slice.start:
        total[: band_slice.start, band_slice] += to_dense(block[: band_slice.start] @ band.T)


def _add_uint8_band(total: Array, block: Array, band_slice: slice) -> None:
    """Add the rows ``band_slice`` of the upper triangle of ``block @ block.T`` to ``total``."""
    start = band_slice.start
    _add_uint8_products(total[band_slice, start:], block[band_slice], block[start:], upper_only=True)


def _add_uint8_products(total: Array, left: Array, right: Array, upper_only: bool = False) -> None:
    """Add ``left @ right.T`` to ``total`` exactly. With ``upper_only``, most entries below the diagonal are skipped."""
    depth_slices = iter_slices(left.shape[1], _TILE_DEPTH)
    tile_slices = iter_slices(len(left), _TILE_ROW_COUNT)
    for depth_slice, tile_slice in product(depth_slices, tile_slices):
        for column_slice in iter_slices(len(right), _TILE_COLUMN_COUNT):
            row_slice = slice(tile_slice.start, min(tile_slice.stop, column_slice.stop)) if upper_only else tile_slice
            if row_slice.start < row_slice.stop:
                packed = numkong.dots_pack(right[column_slice, depth_slice])
                total[row_slice, column_slice] += np.asarray(numkong.dots_packed(left[row_slice, depth_slice], packed))
