"""A linear map that keeps every dimension, and differs from the identity by two low-rank terms."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import DTypeLike

from bigface.linalg.blocks import Array, Block, iter_tile_slices, subtract_shift, to_dense
from bigface.linalg.projection import Projection


@dataclass(frozen=True)
class LowRankProjection(Projection):
    """The map x -> (x - mean) (I - WW') (I + BB'), where W is ``weights`` and B is ``between_class_factors``.

    Both have d rows. With few columns they are far smaller than the equivalent matrix of shape (d, d).
    """

    between_class_factors: Array = field(kw_only=True)

    @classmethod
    def from_mean(cls, mean: Array) -> "LowRankProjection":
        """Return the map that only subtracts ``mean``."""
        empty_factor = np.zeros((len(mean), 0))
        return cls(mean, empty_factor, between_class_factors=empty_factor)

    @property
    def nbytes(self) -> int:
        return self.weights.nbytes + self.between_class_factors.nbytes

    @property
    def dimension(self) -> int:
        return len(self.mean)

    def __call__(self, block: Block, dtype: DTypeLike = np.float64) -> Array:
        """Return the mapped rows of ``block`` as ``dtype``, of shape (n, d)."""
        result = np.empty(block.shape, dtype)
        weights = self.weights.astype(dtype, copy=False)
        between_class_factors = self.between_class_factors.astype(dtype, copy=False)
        for row_slice in iter_tile_slices(*block.shape):
            tile = result[row_slice]
            tile[:] = subtract_shift(to_dense(block[row_slice]), self.mean, np.result_type(block.dtype, dtype))
            tile -= tile @ weights @ weights.T
            tile += tile @ between_class_factors @ between_class_factors.T
        return result
