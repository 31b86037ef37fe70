"""`Encoder`: the map from features to the embeddings that are compared."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from bigface.execution.executor import Executor
from bigface.execution.lazy_matrix import LazyMatrix
from bigface.linalg.blocks import TILE_VALUES, Array, Block, is_sparse, resize_blocks, to_dense
from bigface.linalg.norms import compute_squared_norms, normalize_rows, replace_zero_norms
from bigface.linalg.projection import Projection


@dataclass(frozen=True)
class FeatureProjection:
    """Maps one feature, of shape (n_rows, feature_count), to float32 embeddings of shape (n_rows, dimension)."""

    feature_count: int
    projection: Projection | None
    """None is the identity map."""
    weight: float = 1.0
    """The feature's fraction of the score, if several are fused."""
    scale: float = 1.0
    """A power of two that brings extreme values within the range of float32."""
    norm: float | None = None
    """Rows are rescaled to this norm first, so that subtracting the mean does not make scores depend on their norm."""

    @property
    def dimension(self) -> int:
        return self.projection.dimension if self.projection else self.feature_count

    @property
    def nbytes(self) -> float:
        """The memory of the projection and of its float32 copy."""
        return 1.5 * self.projection.nbytes if self.projection else 0

    def __call__(self, block: Block) -> Array:
        dtype = np.float32 if self.scale == 1 else np.float64
        block = rescale_rows(block, self.norm)
        embeddings: Array = (
            self.projection(block, dtype) if self.projection else to_dense(block).astype(dtype, copy=False)
        )
        return embeddings if self.scale == 1 else (embeddings * self.scale).astype(np.float32)


@dataclass(frozen=True)
class Encoder:
    """Maps horizontally concatenated features to float32 embeddings.

    Several features are fused so that the cosine of two embeddings is the weighted mean of the features' cosines.
    """

    projections: tuple[FeatureProjection, ...]

    @property
    def dimension(self) -> int:
        return sum(projection.dimension for projection in self.projections)

    @property
    def nbytes(self) -> float:
        return sum(projection.nbytes for projection in self.projections)

    def __call__(self, block: Block) -> Array:
        if len(self.projections) == 1:
            return self.projections[0](block)
        column_slices = compute_column_slices(projection.feature_count for projection in self.projections)
        return np.hstack(
            [
                _project_for_fusion(projection, block[:, column_slice])
                for projection, column_slice in zip(self.projections, column_slices, strict=True)
            ]
        )

    def encode_matrix(self, features: LazyMatrix) -> LazyMatrix:
        """Return the lazy embeddings of concatenated ``features``."""
        return features.map_blocks(self, self.dimension, np.float32, self.nbytes)

    def encode_separately(self, features: Sequence[LazyMatrix]) -> list[LazyMatrix]:
        """Map a matrix for each feature to a matrix of that feature's columns of the embeddings."""
        if len(self.projections) == 1:
            return [self.encode_matrix(features[0])]
        return [
            matrix.map_blocks(
                partial(_project_for_fusion, projection), projection.dimension, np.float32, projection.nbytes
            )
            for projection, matrix in zip(self.projections, features, strict=True)
        ]


def _project_for_fusion(projection: FeatureProjection, block: Block) -> Array:
    """Project ``block``, and scale each row so that its squared norm is the projection's weight."""
    return normalize_rows(projection(block)) * np.float32(projection.weight**0.5)


def estimate_norm(block: Block) -> float | None:
    """Return the median Euclidean norm of the nonzero rows, or None if there are none."""
    squared_norms = compute_squared_norms(block)
    squared_norms = squared_norms[(squared_norms > 0) & np.isfinite(squared_norms)]
    return float(np.sqrt(np.median(squared_norms))) if len(squared_norms) else None


def rescale_rows(block: Block, norm: float | None) -> Block:
    """Return the rows scaled to the Euclidean norm ``norm``, or unchanged if it is None. A zero row stays zero."""
    if norm is None:
        return block
    factors = (norm / replace_zero_norms(np.sqrt(compute_squared_norms(block))))[:, None]
    if is_sparse(block):
        return block.multiply(factors).tocsr()
    return block * factors.astype(np.result_type(block.dtype, np.float32))


def compute_column_slices(column_counts: Iterable[int]) -> list[slice]:
    """Return the columns that each of several matrices has in their horizontal concatenation."""
    boundaries = np.cumsum([0, *column_counts]).tolist()
    return list(map(slice, boundaries[:-1], boundaries[1:]))


def iter_concatenated_blocks(
    matrices: Sequence[LazyMatrix], executor: Executor, progress_description: str
) -> Iterator[Array]:
    """Return the dense row blocks of the horizontal concatenation of ``matrices``, in order."""
    if len(matrices) == 1:
        return map(to_dense, executor.iter_blocks(matrices[0], progress_description))
    batch_size = max(1, TILE_VALUES // sum(matrix.feature_count for matrix in matrices))
    streams = [resize_blocks(executor.iter_blocks(matrix, progress_description), batch_size) for matrix in matrices]
    return map(np.hstack, zip(*streams, strict=True))
