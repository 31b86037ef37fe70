"""Fixed-length face features: pooled responses of steerable edge and ridge filters, quantized to uint8.

Stored models depend on every constant here. A changed definition needs a new feature name.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from bigface.linalg.blocks import Array, iter_slices
from bigface.photos.features.photometric import apply_tan_triggs, to_intensity

_SIDE = 32
"""Every image is resampled to a square of this side. All filter widths are in its pixels."""
_TAN_TRIGGS_SIDE = 96
"""Shadows are corrected at this resolution, before downsampling removes their detail."""
_BATCH_SIZE = 128
"""A larger batch exceeds the CPU cache. With a smaller one, threads contend for the GIL."""
_OUTPUT_RMS = 48
"""The root mean square of the features. It gives fine quantization, and headroom for peaks of five times the RMS."""
_EPSILON = 1e-12


@cache
def _get_smoothing_matrix(input_size: int, output_size: int, width: float, *, is_triangular: bool = False) -> Array:
    """Return the (output_size, input_size) matrix of normalized Gaussian or triangular kernels, evenly spaced."""
    centers = (np.arange(output_size) + 0.5) * input_size / output_size - 0.5
    distances = (np.arange(input_size) - centers[:, None]) / width
    weights = 1 - np.abs(distances) if is_triangular else np.exp(-0.5 * distances**2)
    weights[weights < 1e-6] = 0  # The Gaussian's tails would produce denormal numbers, which are slow.
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


class _FilterBank(NamedTuple):
    """One family of steerable filters. Each 2-D operation is separable, and computed as ``left @ image @ right``."""

    basis_left: Array
    basis_right: Array
    steering: Array
    """Maps the basis responses and their magnitude to one channel for each direction."""
    pooling_left: Array
    pooling_right: Array
    surround_left: Array
    surround_right: Array


def _build_filter_bank(
    order: int, sigma: float, response_side: int, direction_count: int, cutoff: float, grid_side: int, pool_sigma: float
) -> _FilterBank:
    """Build the Gaussian derivative filters of ``order`` 1 (edges) or 2 (ridges).

    They are sampled at ``response_side`` points on each axis, and pooled to ``grid_side`` points.
    """
    smoothing = _get_smoothing_matrix(_SIDE, response_side, sigma).astype(np.float64)
    first_derivative = np.gradient(smoothing, axis=0)
    angles = np.arange(direction_count) * 2 * np.pi / direction_count
    if order == 1:
        factors = [(smoothing, first_derivative), (first_derivative, smoothing)]
        steering = np.c_[np.cos(angles), np.sin(angles)]
    else:
        second_derivative = np.pad(np.diff(smoothing, 2, axis=0), ((1, 1), (0, 0)))
        factors = [(smoothing, second_derivative), (second_derivative, smoothing), (first_derivative, first_derivative)]
        # Curvature has a period of 180 degrees, so the second half of the channels take its negative.
        angles = angles[: direction_count // 2]
        steering = np.c_[np.cos(angles) ** 2, np.sin(angles) ** 2, np.sin(2 * angles)]
        steering = np.r_[steering, -steering]
    pooling = _get_smoothing_matrix(response_side, grid_side, pool_sigma * response_side / _SIDE)
    surround = _get_smoothing_matrix(grid_side, grid_side, 4 * grid_side / _SIDE)
    return _FilterBank(
        basis_left=np.array([vertical for vertical, _ in factors], np.float32, order="C"),
        basis_right=np.array([horizontal.T for _, horizontal in factors], np.float32, order="C"),
        # The last column subtracts the fraction `cutoff` of the magnitude before rectification. That narrows each
        # channel's angular response, which discriminates identities better than a cosine.
        steering=np.c_[steering, np.full(direction_count, -cutoff)].astype(np.float32),
        pooling_left=pooling,
        pooling_right=pooling.T.copy(),
        surround_left=surround,
        surround_right=surround.T.copy(),
    )


_FILTER_BANKS = (
    # Fine edges.
    _build_filter_bank(1, sigma=0.3, response_side=32, direction_count=10, cutoff=0.65, grid_side=12, pool_sigma=1.6),
    # Coarse edges.
    _build_filter_bank(1, sigma=0.8, response_side=16, direction_count=8, cutoff=0.65, grid_side=8, pool_sigma=2.0),
    # Ridges and valleys.
    _build_filter_bank(2, sigma=0.7, response_side=32, direction_count=8, cutoff=0.5, grid_side=9, pool_sigma=1.7),
)
FEATURE_COUNT = sum(len(bank.steering) * len(bank.pooling_left) ** 2 for bank in _FILTER_BANKS)


def compute_gradient_features(images: Array) -> Array:
    """Return uint8 features of shape (n, FEATURE_COUNT) for gray ``images`` of shape (n, height, width).

    The images may have any size and value range. A constant image gives zeros.
    """
    return _compute_features(images, _preprocess_with_gamma)


def compute_shadow_features(images: Array) -> Array:
    """Return gradient features after Tan-Triggs normalization, which amplifies detail in shadows, but also noise."""
    return _compute_features(images, _preprocess_with_tan_triggs)


def compute_inner_features(images: Array) -> Array:
    """Return the gradient features of aligned crops from the brows to the chin, without hair and background."""
    height, width = images.shape[1:]
    rows = slice(round(0.29 * height), round(0.96 * height))
    columns = slice(round(0.2 * width), round(0.8 * width))
    return compute_gradient_features(images[:, rows, columns])


def resample_images(images: Array, side: int) -> Array:
    """Resample ``images`` of shape (n, height, width) to (n, side, side).

    The matrix products are stacked, one for each image, so the rounding does not depend on the batch.
    """
    if images.shape[1:] == (side, side):
        return images
    left, _ = _get_resampling_matrices(images.shape[1], side)
    _, right = _get_resampling_matrices(images.shape[2], side)
    return left @ images @ right


@cache
def _get_resampling_matrices(input_size: int, output_size: int) -> tuple[Array, Array]:
    """Return the resampling matrix of one axis, and its contiguous transpose."""
    # The triangular kernel widens with the reduction, which prevents aliasing.
    weights = _get_smoothing_matrix(input_size, output_size, max(1, input_size / output_size), is_triangular=True)
    return weights, weights.T.copy()


def _preprocess_with_gamma(images: Array) -> Array:
    """Resample to ``_SIDE``, normalize the brightness, and brighten shadows with a gamma of 0.5."""
    resampled = resample_images(images, _SIDE)
    return np.sqrt(resampled / (_compute_image_means(resampled) + _EPSILON))


def _preprocess_with_tan_triggs(images: Array) -> Array:
    """Apply Tan-Triggs normalization at ``_TAN_TRIGGS_SIDE``, and resample to ``_SIDE``."""
    batches = []
    for row_slice in iter_slices(len(images), _BATCH_SIZE // 8):  # At that side, fewer images fit in the CPU cache.
        normalized = apply_tan_triggs(resample_images(images[row_slice], _TAN_TRIGGS_SIDE), _apply_matrix_blur)
        batches.append(resample_images(normalized, _SIDE))
    return np.concatenate(batches)


def _apply_matrix_blur(images: Array, sigma: float) -> Array:
    """Blur images of ``_TAN_TRIGGS_SIDE`` with two matrix products, which is faster than a convolution."""
    # A finer band than the paper's survives the downsampling.
    smoothing = _get_smoothing_matrix(_TAN_TRIGGS_SIDE, _TAN_TRIGGS_SIDE, 0.7 * sigma)
    return smoothing @ images @ smoothing.T


def _compute_features(images: Array, preprocess: Callable[[Array], Array]) -> Array:
    """Apply every filter bank. ``preprocess`` maps intensities to float32 of shape (n, _SIDE, _SIDE)."""
    features = np.empty((len(images), FEATURE_COUNT), np.uint8)
    for row_slice in iter_slices(len(images), _BATCH_SIZE):
        batch = preprocess(to_intensity(images[row_slice]))
        features[row_slice] = np.hstack([_quantize_features(_apply_filter_bank(batch, bank)) for bank in _FILTER_BANKS])
    return features


def _quantize_features(features: Array) -> Array:
    """Round and clip nonnegative ``features`` in place, and return them as uint8."""
    np.rint(features, out=features)
    np.minimum(features, _get_constant_row(255, features.shape[1]), out=features)
    return features.astype(np.uint8)


@cache
def _get_constant_row(value: float, length: int) -> Array:
    """Return a row of ``value``. NumPy's minimum and maximum are three times as fast with a row as with a scalar."""
    return np.full(length, value, np.float32)


def _apply_filter_bank(images: Array, bank: _FilterBank) -> Array:
    """Return the float32 features of one bank, with a root mean square of ``_OUTPUT_RMS`` for each image."""
    image_count = len(images)
    basis_count, side, _ = bank.basis_left.shape
    grid_side = len(bank.pooling_left)
    responses = np.empty((image_count, basis_count + 1, side, side), np.float32)
    filtered = np.matmul(bank.basis_left, images[:, None] @ bank.basis_right, out=responses[:, :basis_count])
    # The lower bound on the magnitude keeps the cutoff above rounding noise, so flat regions give exactly zero.
    np.sqrt(np.einsum("mkij,mkij->mij", filtered, filtered) + 1e-10, out=responses[:, basis_count])
    steered = (bank.steering @ responses.reshape(image_count, basis_count + 1, -1)).reshape(image_count, -1)
    np.maximum(steered, _get_constant_row(0, steered.shape[1]), out=steered)
    pooled = (bank.pooling_left @ steered.reshape(-1, side, side)).reshape(image_count, -1, side) @ bank.pooling_right
    pooled = pooled.reshape(image_count, -1, grid_side, grid_side)

    # Division by the local energy normalizes the illumination. The mean term limits the gain of noise in shadows.
    energy = np.sqrt(bank.surround_left @ np.einsum("mkij,mkij->mij", pooled, pooled) @ bank.surround_right)
    gain = 1 / (energy + (0.3 * _compute_image_means(energy) + _EPSILON))
    mean_responses = _compute_image_means(np.einsum("mkij->mij", pooled) * gain) / len(bank.steering)
    gain *= _OUTPUT_RMS**2 / (mean_responses + _EPSILON)
    pooled *= gain[:, None]
    return np.sqrt(pooled, out=pooled).reshape(image_count, -1)


def _compute_image_means(images: Array) -> Array:
    """Return each image's mean, with shape (n, 1, 1). On images this small, `np.mean` is several times slower."""
    return np.einsum("mij->m", images)[:, None, None] / images[0].size
