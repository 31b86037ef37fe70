"""Illumination normalizations. Each gives one value for each pixel."""

from collections.abc import Callable

import numpy as np

from bigface.linalg.blocks import Array
from bigface.linalg.norms import replace_zero_norms

# The default parameters of Tan and Triggs (2010).
_GAMMA = 0.2
_INNER_SIGMA = 1.0
_OUTER_SIGMA = 2.0
_ALPHA = 0.1
_TAU = 10.0


def to_intensity(images: Array) -> Array:
    """Convert ``images`` of shape (n, height, width) to nonnegative float32.

    Each float or signed image is divided by its maximum, so any value range is accepted.
    """
    if images.dtype.kind in "bu":
        return images.astype(np.float32, order="C")
    values = images.astype(np.result_type(images.dtype, np.float32), order="C")
    values -= np.minimum(values.min(axis=(1, 2), keepdims=True), 0)
    values /= replace_zero_norms(values.max(axis=(1, 2), keepdims=True))
    return values.astype(np.float32, copy=False)


def normalize_samples(samples: Array) -> Array:
    """Flatten each sample, and standardize it to zero mean and unit variance."""
    rows = samples.reshape(len(samples), -1).astype(np.result_type(samples.dtype, np.float32))
    rows -= rows.mean(axis=1, keepdims=True)
    return rows / replace_zero_norms(rows.std(axis=1, keepdims=True))


def normalize_histograms(images: Array) -> Array:
    """Equalize each image: map each pixel to 255 times its empirical CDF. Return uint8 of shape (n, n_pixels)."""
    levels = images if images.dtype == np.uint8 else np.rint(255 * to_intensity(images.astype(float))).astype(np.uint8)
    bin_indices = levels.reshape(len(levels), -1) + 256 * np.arange(len(levels))[:, None]
    cumulative_counts = np.bincount(bin_indices.ravel(), minlength=256 * len(levels)).reshape(-1, 256).cumsum(axis=1)
    lookup_tables = np.rint(cumulative_counts * (255 / bin_indices.shape[1])).astype(np.uint8)
    return lookup_tables.ravel()[bin_indices]


def _apply_gaussian_blur(images: Array, sigma: float) -> Array:
    from scipy.ndimage import gaussian_filter

    return gaussian_filter(images, sigma, axes=(1, 2))


def apply_tan_triggs(images: Array, apply_blur: Callable[[Array, float], Array] = _apply_gaussian_blur) -> Array:
    """Apply gamma correction, a difference of Gaussians and robust contrast equalization (Tan and Triggs, 2010).

    ``images`` and the float32 result have shape (n, height, width). ``apply_blur`` takes images and a sigma.
    """
    values = to_intensity(images) ** _GAMMA
    values -= values.mean(axis=(1, 2), keepdims=True)
    values = apply_blur(values, _INNER_SIGMA) - apply_blur(values, _OUTER_SIGMA)
    for limit in (np.inf, _TAU):
        contrast = np.mean(np.minimum(np.abs(values), limit) ** _ALPHA, axis=(1, 2), keepdims=True) ** (1 / _ALPHA)
        values /= replace_zero_norms(contrast)
    return _TAU * np.tanh(values / _TAU)
