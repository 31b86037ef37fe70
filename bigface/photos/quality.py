"""No-reference quality measures of face crops. They do not depend on the descriptor network."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from bigface.linalg.blocks import Array, iter_slices
from bigface.photos.alignment import CROP_SIDE

DEFECTS = ("blur", "noise", "compression")
"""The columns of `measure_defects`. Face sets store them, so a changed definition needs a new array name."""
WORKING_BYTES = 3_000_000
"""The temporaries of one call to `measure_defects`."""

_REGION_SIDE = 64
_FACE_REGION = np.s_[:, 38 : 38 + _REGION_SIDE, 24 : 24 + _REGION_SIDE]
"""From the brows to the mouth, without background."""
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
_BATCH_PIXEL_COUNT = 1 << 16

# In cycles across the region. The coarse band holds shading, the detail band the shapes of the eyes and the mouth.
_COARSE_BAND = (2, 5)
_DETAIL_BAND = (5, 10)
_NOISE_BAND = (16, 28)
# In decibels, from the horizontal frequency axis on. A sharp face has the most detail across its eyes and mouth.
_ORIENTATION_OFFSETS = np.array([0, -1, -1, 1, 2, 1, -1, -1], np.float32)
# Shadows and highlights outside this range of gray levels are flat in good images too.
_MIDTONES = (24, 232)


def measure_defects(crops: Array) -> Array:
    """Measure the blur, noise and compression of each crop. Higher is worse.

    Parameters
    ----------
    crops : uint8 array of shape (n, 112, 112, 3), or the same flattened to (n, 37632)

    Returns
    -------
    float32 array of shape (n, 3)
        ``blur`` is the ratio of coarse to detail power in decibels, in the worst orientation. Defocus, motion and
        the upsampling of a tiny face all raise it. ``noise`` is the lower quartile of the gradient magnitude, divided
        by the standard deviation. ``compression`` is the fraction of pixels that lie in flat midtone blocks.
    """
    return measure_regions(crops.reshape(-1, CROP_SIDE, CROP_SIDE, 3)[_FACE_REGION], compute_luma)


def measure_regions(images: Array, extract_regions: Callable[[Array], Array]) -> Array:
    """Return the measures of `measure_defects` for any ``images``, with shape (n, 3).

    ``extract_regions`` maps a batch of images to float32 gray squares with a side of 32 or more pixels.
    """
    defects = np.empty((len(images), len(DEFECTS)), np.float32)
    batch_size = max(1, _BATCH_PIXEL_COUNT // math.prod(images.shape[1:3]))
    for row_slice in iter_slices(len(images), batch_size):
        luma = extract_regions(images[row_slice])
        defects[row_slice] = np.column_stack([_measure_blur(luma), *_measure_gradients(luma)])
    return defects


def compute_luma(images: Array) -> Array:
    """Convert gray or RGB images to float32 of shape (n, h, w)."""
    if images.shape[3:] != (3,):
        return images.reshape(images.shape[:3]).astype(np.float32)
    # Unlike a matrix product, this rounds every pixel alike, so flat blocks stay flat.
    red, green, blue = (weight * images[..., channel] for channel, weight in enumerate(_LUMA_WEIGHTS))
    return red + green + blue


def _measure_gradients(luma: Array) -> tuple[Array, Array]:
    """Return the noise and the compression. Every second pixel is enough for a quantile and a fraction."""
    pixels, above, left = (
        luma[:, row::2, column::2].reshape(len(luma), -1) for row, column in ((1, 1), (0, 1), (1, 0))
    )
    squared_gradients = np.square(pixels - above) + np.square(pixels - left)
    lower_quartile = np.sort(squared_gradients)[:, pixels.shape[1] // 4]
    flat_mask = (squared_gradients == 0) & (pixels > _MIDTONES[0]) & (pixels < _MIDTONES[1])
    return np.sqrt(lower_quartile / np.maximum(pixels.var(axis=1), 1)), flat_mask.mean(axis=1)


def _measure_blur(luma: Array) -> Array:
    """Return the blur in decibels of each gray square of ``luma``, which has shape (n, side, side)."""
    side = luma.shape[1]
    basis = _get_fourier_basis(side)
    # At these sizes two real products are several times faster than an FFT.
    coefficients = basis.T @ (luma - luma.mean(axis=(1, 2), keepdims=True)) @ basis
    (cos_cos, cos_sin), (sin_cos, sin_sin) = (np.split(half, 2, axis=2) for half in np.split(coefficients, 2, axis=1))
    first_quadrant = np.square(cos_cos - sin_sin) + np.square(cos_sin + sin_cos)
    second_quadrant = np.square(cos_cos + sin_sin) + np.square(cos_sin - sin_cos)
    power = np.hstack([first_quadrant, second_quadrant]).reshape(len(luma), -1) + 1
    coarse_power = power @ _get_band_weights(_COARSE_BAND, side)
    detail_power = power @ _get_band_weights(_DETAIL_BAND, side, is_oriented=True)
    if side >= 2 * _NOISE_BAND[1]:
        # Sensor noise on a blurred face is not detail.
        noise_power = power @ _get_band_weights(_NOISE_BAND, side)
        detail_power = np.maximum(detail_power - noise_power, detail_power / 10)
    return np.max(10 * np.log10(coarse_power / detail_power) + _ORIENTATION_OFFSETS, axis=1)


@cache
def _get_fourier_basis(side: int) -> Array:
    """Return Hann-windowed cosines and then sines of 0 to ``side / 2 - 1`` cycles, as columns."""
    phases = 2 * np.pi * np.outer(np.arange(side), np.arange(side // 2)) / side
    window = np.hanning(side + 2)[1:-1, None]
    return (window * np.hstack([np.cos(phases), np.sin(phases)])).astype(np.float32)


@cache
def _get_band_weights(band: tuple[int, int], side: int, is_oriented: bool = False) -> Array:
    """Return the matrix that averages a flattened half spectrum over ``band``: in one column, or by orientation."""
    cycles = np.arange(side // 2)
    frequencies = (cycles + 1j * np.concatenate([cycles, -cycles])[:, None]).reshape(-1, 1)
    weights = ((band[0] <= abs(frequencies)) & (abs(frequencies) < band[1])).astype(float)
    weights[frequencies.real * frequencies.imag == 0] /= 2  # Each axis is in both quadrants.
    if is_oriented:
        orientations = np.linspace(0, np.pi, len(_ORIENTATION_OFFSETS), endpoint=False)
        weights = weights * np.cos(np.angle(frequencies) - orientations) ** 8
    return (weights / weights.sum(axis=0)).astype(np.float32)
