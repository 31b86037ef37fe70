"""Recognizing samples that cannot be faces, for models that have no detector."""

import numpy as np

from bigface.linalg.blocks import Array
from bigface.photos.features.gradients import resample_images
from bigface.photos.features.photometric import to_intensity

_MIN_COARSE_VARIANCE_RATIO = 0.12
"""On a coarse grid, a face retains at least 0.18 of its variance, even in deep shadow. Noise retains under 0.06."""
_MIN_CELL_SIDE = 4
_MAX_GRID_SIDE = 8
_MIN_CONSTANT_ROW_LENGTH = 16
"""In fewer dimensions, a vector of equal values is an ordinary point."""


def mask_constant_rows(block: Array) -> Array:
    """Return the mask of the rows whose values are all equal, as those of a black frame or a failed embedding are."""
    return (block.min(axis=1) == block.max(axis=1)) & (block.shape[1] >= _MIN_CONSTANT_ROW_LENGTH)


def mask_structureless_images(images: Array) -> Array:
    """Return the mask of the gray ``images``, of shape (n, height, width), that are blank or noise."""
    intensities = to_intensity(images)
    grid_side = min(_MAX_GRID_SIDE, min(images.shape[1:]) // _MIN_CELL_SIDE)
    coarse_variances = resample_images(intensities, grid_side).var(axis=(1, 2))
    noise_mask = coarse_variances < _MIN_COARSE_VARIANCE_RATIO * intensities.var(axis=(1, 2))
    blank_mask = np.ptp(intensities, axis=(1, 2)) == 0
    return noise_mask | blank_mask
