"""Kernel values against a fixed set of landmark samples."""

from dataclasses import dataclass

import numpy as np

from bigface.caching import cached_property
from bigface.linalg.blocks import Array, Block, get_block_bytes, is_sparse
from bigface.linalg.norms import compute_squared_norms, replace_zero_norms
from bigface.linalg.products import compute_cross_products

KERNELS = ("gaussian", "polynomial", "linear", "cosine")


@dataclass(frozen=True)
class KernelMap:
    """The map from a row x to k(x, landmark) for each of m landmarks."""

    landmarks: Block
    """Of shape (m, d)."""
    kind: str
    """One of `KERNELS`."""
    gamma: float
    degree: int
    coef0: float

    @property
    def nbytes(self) -> int:
        # Landmarks that are not uint8 also have a float64 copy.
        return get_block_bytes(self.landmarks) * 3

    def __call__(self, block: Block) -> Array:
        """Return the kernel values, of shape (n, m), for a ``block`` of shape (n, d)."""
        rows = self._subtract_origin(block)
        landmarks, landmark_squared_norms = self._shifted_landmarks
        values = compute_cross_products(rows, landmarks)
        if self.kind == "gaussian":
            values *= 2 * self.gamma
            values -= self.gamma * compute_squared_norms(rows)[:, None]
            values -= self.gamma * landmark_squared_norms
            np.exp(values, out=values)
        elif self.kind == "polynomial":
            values = (self.gamma * values + self.coef0) ** self.degree
        elif self.kind == "cosine":
            values /= replace_zero_norms(np.sqrt(compute_squared_norms(rows)))[:, None]
            values /= replace_zero_norms(np.sqrt(landmark_squared_norms))
        return values

    @cached_property
    def _origin(self) -> Array | None:
        """The mean landmark, or None if rows are not shifted.

        Distances do not depend on the origin, and suffer less cancellation when it lies within the data.
        """
        if self.kind != "gaussian" or self.landmarks.dtype == np.uint8 or is_sparse(self.landmarks):
            return None
        return self.landmarks.mean(axis=0, dtype=np.float64)

    @cached_property
    def _shifted_landmarks(self) -> tuple[Block, Array]:
        """The landmarks relative to the origin, and their squared norms."""
        landmarks = self._subtract_origin(self.landmarks)
        return landmarks, compute_squared_norms(landmarks)

    def _subtract_origin(self, block: Block) -> Block:
        return block if self._origin is None else block - self._origin
