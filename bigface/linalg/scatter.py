"""Accumulation of the total scatter St, in full or multiplied by a sketching matrix."""

import numpy as np
from numpy.typing import DTypeLike

from bigface.linalg.blocks import Array, Block, is_sparse, iter_slices, iter_tile_slices, subtract_shift
from bigface.linalg.norms import is_float32_safe
from bigface.linalg.products import add_column_products, is_dense_uint8
from bigface.linalg.rank import is_well_conditioned


class Scatter:
    """The float64 sum of (x - shift)(x - shift)' over rows x. Only the upper triangle of ``products`` is defined.

    uint8 rows are not shifted: their sums are exact integers, so the result does not depend on their order. Other
    dense rows are shifted by the mean of the first block, so that a large offset does not cancel their variance.
    With ``precision=float32``, the products of each block are computed in float32 if that is accurate enough.
    """

    def __init__(self, products: Array, shift: Array | None = None, precision: DTypeLike = np.float64) -> None:
        self.products = products
        self.shift = shift
        self.precision = np.dtype(precision)

    @classmethod
    def create_empty(cls, feature_count: int, precision: DTypeLike = np.float64) -> "Scatter":
        return Scatter(np.zeros((feature_count, feature_count)), None, precision)

    def add(self, block: Block) -> None:
        if self.shift is None:
            self._choose_shift_and_precision(block)
        add_column_products(self.products, block if is_dense_uint8(block) else self._prepare_block(block))

    def merge_products(self, products: Array, shift: Array, row_count: int, mean: Array) -> None:
        """Add ``products``, the scatter about ``shift`` of ``row_count`` other rows whose mean is ``mean``."""
        if self.shift is None:
            self.shift = shift
        self.products += products
        if not np.array_equal(shift, self.shift):
            self._move_origin(self.products, row_count, mean - shift, mean - self.shift)

    def compute_centered(self, row_count: int, mean: Array) -> Array:
        """Return the scatter of the ``row_count`` accumulated rows about their ``mean``, as a new array."""
        assert self.shift is not None
        centered = self.products.copy()
        self._move_origin(centered, row_count, mean - self.shift, np.zeros_like(mean))
        return centered

    def _choose_shift_and_precision(self, first_block: Block) -> None:
        if is_dense_uint8(first_block) or is_sparse(first_block):
            self.shift = np.zeros(first_block.shape[1])
            return
        self.shift = _compute_rounded_mean(first_block)
        if self.precision == np.float32 and not _is_float32_accurate(self._prepare_block(first_block)):
            self.precision = np.dtype(np.float64)

    def _prepare_block(self, block: Block) -> Block:
        """Return ``block`` minus the shift, in the dtype of its products. A sparse block is only converted."""
        assert self.shift is not None
        if is_sparse(block):
            return block.astype(np.float64, copy=False)
        if self.precision == np.float32:
            with np.errstate(over="ignore"):
                rows = subtract_shift(block, self.shift, np.float32)
                sum_and_mean_of_squares = np.vdot(rows, rows) / np.array([1, rows.size])
                if is_float32_safe(sum_and_mean_of_squares).all():
                    return rows
        return subtract_shift(block, self.shift, np.float64)

    def _move_origin(self, products: Array, row_count: int, old_mean: Array, new_mean: Array) -> None:
        """Change the origin of ``row_count`` rows in ``products``, given their mean relative to each origin."""
        _add_rank_two(products, row_count * np.stack([new_mean, -old_mean]), np.stack([new_mean, old_mean]))


class ScatterSketch(Scatter):
    """The scatter of dense rows times a sparse ``sketching_matrix`` of shape (d, k), for LSQR's preconditioner.

    ``products`` has shape (d, k + 1). Its last column is the diagonal of the scatter.
    """

    def __init__(self, sketching_matrix: Block, precision: DTypeLike) -> None:
        feature_count, sketch_size = sketching_matrix.shape
        super().__init__(np.zeros((feature_count, sketch_size + 1)), None, precision)
        self.sketching_matrix = sketching_matrix

    def add(self, block: Block) -> None:
        if self.shift is None:
            self.shift = _compute_rounded_mean(block)
        rows = self._prepare_block(block)
        sketching_matrix = self.sketching_matrix.astype(rows.dtype)
        # SciPy transposes the dense operand, which is fast only for a small number of rows.
        sketches = np.concatenate([rows[row_slice] @ sketching_matrix for row_slice in iter_slices(len(rows), 16)])
        for feature_slice in iter_tile_slices(*self.products.shape):
            self.products[feature_slice, :-1] += rows[:, feature_slice].T @ sketches
        self.products[:, -1] += np.einsum("ij,ij->j", rows, rows)

    def finalize_sketch(self, row_count: int, mean: Array) -> tuple[Array, Array]:
        """Return St times the sketching matrix, of shape (d, k), and the diagonal of St.

        The products are centered on ``mean`` in place, so no block may be added afterwards.
        """
        assert self.shift is not None
        self._move_origin(self.products, row_count, mean - self.shift, np.zeros_like(mean))
        return self.products[:, :-1], self.products[:, -1].copy()

    def _move_origin(self, products: Array, row_count: int, old_mean: Array, new_mean: Array) -> None:
        sketched_means = np.stack([new_mean, old_mean]) @ self.sketching_matrix
        _add_rank_two(products[:, :-1], row_count * np.stack([new_mean, -old_mean]), sketched_means)
        products[:, -1] += row_count * (new_mean**2 - old_mean**2)


def _add_rank_two(products: Array, left: Array, right: Array) -> None:
    """Add ``left.T @ right`` to ``products`` one tile at a time. ``left`` and ``right`` have two rows each."""
    for row_slice in iter_tile_slices(*products.shape):
        products[row_slice] += left[:, row_slice].T @ right


def _compute_rounded_mean(block: Array) -> Array:
    """Return the mean row of ``block`` in float64, rounded to values that the working precision represents exactly."""
    mean = block.mean(axis=0, dtype=np.float64)
    return mean.astype(np.result_type(block.dtype, np.float32)).astype(np.float64)


def _is_float32_accurate(rows: Array) -> bool:
    """Return whether float32 rounding, 1e-6 of a typical variance, is negligible in every direction that varies."""
    scatter = rows.T @ rows
    varying_indices = np.flatnonzero(scatter.diagonal())
    return is_well_conditioned(scatter[np.ix_(varying_indices, varying_indices)], 0.01)
