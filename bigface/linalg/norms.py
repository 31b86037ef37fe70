"""Row norms and scaling, for values of any magnitude that their dtype can represent."""

import numpy as np

from bigface.linalg.blocks import Array, Block, is_sparse

# In float32, a sum of squares between these bounds neither overflows nor loses digits to underflow.
_MIN_FLOAT32_SQUARED_NORM = 1e-24
_MAX_FLOAT32_SQUARED_NORM = 1e30


def compute_squared_norms(block: Block) -> Array:
    """Return the squared Euclidean norm of each row in float64, of shape (n,)."""
    if is_sparse(block):
        return np.asarray(block.astype(np.float64).power(2).sum(axis=1)).ravel()
    return np.einsum("ij,ij->i", block, block, dtype=np.float64)


def replace_zero_norms(norms: Array) -> Array:
    """Return ``norms`` with 1 in place of 0, so that dividing by them leaves a zero vector unchanged."""
    return np.where(norms > 0, norms, 1)


def is_float32_safe(squared_norms: Array) -> Array:
    """Return the mask of the ``squared_norms`` that float32 computes without overflow or underflow."""
    return (squared_norms > _MIN_FLOAT32_SQUARED_NORM) & (squared_norms < _MAX_FLOAT32_SQUARED_NORM)


def normalize_rows(rows: Array) -> Array:
    """Return a copy of the floating-point ``rows``, each scaled to unit norm. A zero row stays zero."""
    squared_norms = np.einsum("ij,ij->i", rows, rows)
    safe_mask = is_float32_safe(squared_norms)
    unit_rows = rows / np.sqrt(np.where(safe_mask, squared_norms, 1))[:, None]
    if not safe_mask.all():
        extreme_rows = rows[~safe_mask]
        extreme_rows /= replace_zero_norms(np.abs(extreme_rows).max(axis=1))[:, None]
        unit_rows[~safe_mask] = extreme_rows / replace_zero_norms(np.linalg.norm(extreme_rows, axis=1))[:, None]
    return unit_rows


def compute_unit_scale(block: Block) -> float:
    """Return a power of two that scales the largest value of ``block`` near 1, or 1 if float32 can already square it.

    Multiplication by a power of two is exact, so scores and distances scale without rounding.
    """
    values = block.data if is_sparse(block) else block
    max_magnitude = max(float(values.max(initial=0)), -float(values.min(initial=0)))
    if not max_magnitude or 1e-6 < max_magnitude < 1e9:
        return 1.0
    _, exponent = np.frexp(max_magnitude)
    return 2.0 ** -int(np.clip(exponent, -1000, 1000))
