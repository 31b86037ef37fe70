"""The affine map that is the result of fitting any method."""

from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
from numpy.typing import DTypeLike

from bigface.caching import cached_property
from bigface.linalg.blocks import Array, Block, is_sparse, iter_slices, iter_tile_slices, subtract_shift
from bigface.linalg.kernel_map import KernelMap

# BLAS copies the weights for each product, so very long rows are tiled by columns instead of in smaller batches.
_MIN_BATCH_SIZE = 256
# NumPy has a fixed overhead for each row of a reduction, so this many short rows are reduced as one long row.
_FOLDED_ROW_COUNT = 32


@dataclass(frozen=True)
class Projection:
    """The map x -> (x - mean) @ weights. If there is a ``kernel``, x is first replaced by its kernel values."""

    mean: Array
    """Of shape (d,), where d is the number of features, or of the kernel's landmarks."""
    weights: Array
    """Of shape (d, dimension)."""
    kernel: KernelMap | None = None

    @property
    def dimension(self) -> int:
        return self.weights.shape[1]

    @property
    def nbytes(self) -> int:
        return self.weights.nbytes + (self.kernel.nbytes if self.kernel else 0)

    def __call__(self, block: Block, dtype: DTypeLike = np.float64) -> Array:
        """Return the projected rows of ``block`` as ``dtype``, of shape (n, dimension)."""
        result = np.empty((block.shape[0], self.dimension), dtype)
        weights = self._weights_for_float32 if np.dtype(dtype) == np.float32 else self.weights
        if is_sparse(block) and not self.kernel:
            return np.subtract(block @ self.weights, self._projected_mean, out=result)
        first_tile_slice = next(iter_tile_slices(len(result), len(weights)), slice(0))
        batch_size = max(_MIN_BATCH_SIZE, first_tile_slice.stop)
        for row_slice in iter_slices(len(result), batch_size):
            rows = self.kernel(block[row_slice]) if self.kernel else block[row_slice]
            partial_products = (
                self._center_columns(rows, column_slice, weights.dtype) @ weights[column_slice]
                for column_slice in iter_tile_slices(rows.shape[1], rows.shape[0])
            )
            result[row_slice] = reduce(np.add, partial_products)
        return result

    def compose_linear(self, matrix: Array) -> "Projection":
        """Return this projection followed by multiplication with ``matrix``, of shape (dimension, k)."""
        return replace(self, weights=self.weights @ matrix)

    def with_fixed_signs(self) -> "Projection":
        """Return this projection with each column's largest-magnitude weight positive, whichever solver computed it.

        The weights may take most of the memory budget, so they are modified in place if they are contiguous and
        writable.
        """
        weights = np.require(self.weights, requirements=["C", "W"])
        negative_mask = _reduce_columns(np.maximum, weights) < -_reduce_columns(np.minimum, weights)
        weights *= np.where(negative_mask, -1.0, 1.0)
        return replace(self, weights=weights)

    def _center_columns(self, rows: Array, column_slice: slice, dtype: np.dtype) -> Array:
        # Rows of higher precision than dtype are centered before the cast, so that an offset does not cost digits.
        working_dtype = np.result_type(rows.dtype, dtype)
        centered = subtract_shift(rows[:, column_slice], self.mean[column_slice], working_dtype)
        return centered.astype(dtype, copy=False)

    @cached_property
    def _weights_for_float32(self) -> Array:
        """The weights that compute a float32 result. They are float32 themselves if that is safe."""
        max_magnitude = max(self.weights.max(initial=0), -self.weights.min(initial=0))
        # Kernel weights are large and cancel each other. Extreme weights, or the data that they fit, exceed the range.
        if self.kernel or not 1e-18 < max_magnitude < 1e18:
            return self.weights
        return self.weights.astype(np.float32)

    @cached_property
    def _projected_mean(self) -> Array:
        return self.mean @ self.weights


def _reduce_columns(extremum: np.ufunc, matrix: Array) -> Array:
    """Return the ``extremum`` (``np.minimum`` or ``np.maximum``) of 0 and each column of ``matrix``."""
    column_count = matrix.shape[1]
    fold_count = len(matrix) // _FOLDED_ROW_COUNT
    remainder_start = fold_count * _FOLDED_ROW_COUNT
    long_rows = matrix[:remainder_start].reshape(fold_count, _FOLDED_ROW_COUNT * column_count)
    partial_extrema = extremum.reduce(long_rows, initial=0).reshape(_FOLDED_ROW_COUNT, column_count)
    return extremum.reduce(np.vstack([partial_extrema, matrix[remainder_start:]]))
