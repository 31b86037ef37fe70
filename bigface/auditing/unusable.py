"""Detection of blank, noisy and blurred samples."""

from functools import partial

import numpy as np

from bigface.execution.executor import Executor
from bigface.execution.lazy_matrix import LazyMatrix
from bigface.linalg.blocks import Array, Block, iter_tile_slices, to_dense
from bigface.photos.features import is_image_shape

# These are relative to the dataset's median, so that they do not depend on the camera or the network.
_MIN_RELATIVE_CONTRAST = 0.08
_MIN_RELATIVE_SHARPNESS = 0.2
_MAX_RELATIVE_SHARPNESS = 1.5
# An image counts as noise only if its sharpness also exceeds this.
_MIN_NOISE_SHARPNESS = 0.85


def find_unusable_rows(matrix: LazyMatrix, executor: Executor) -> dict[int, str]:
    """Map the index of each unusable row to its reason, ordered by reason and then by severity."""
    measurements = matrix.map_blocks(partial(_measure_contrast_and_sharpness, matrix.shape), 2, np.float64)
    contrast, sharpness = executor.load_array(measurements, "Looking for unusable samples").T
    masks_by_reason = {"blank": contrast == 0, "almost blank": contrast < _MIN_RELATIVE_CONTRAST * np.median(contrast)}
    if is_image_shape(matrix.shape):
        median_sharpness = np.median(sharpness)
        masks_by_reason["noise"] = sharpness > max(_MIN_NOISE_SHARPNESS, _MAX_RELATIVE_SHARPNESS * median_sharpness)
        masks_by_reason["blurred"] = sharpness < _MIN_RELATIVE_SHARPNESS * median_sharpness
    reasons_by_row: dict[int, str] = {}
    for reason, mask in masks_by_reason.items():
        row_indices = np.flatnonzero(mask)
        sort_keys = sharpness if reason == "blurred" else contrast
        for row_index in row_indices[np.argsort(sort_keys[row_indices], kind="stable")].tolist():
            reasons_by_row.setdefault(row_index, reason)
    return reasons_by_row


def _measure_contrast_and_sharpness(sample_shape: tuple[int, ...], block: Block) -> Array:
    """Return the contrast and sharpness of each row of ``block``, of shape (n_rows, 2).

    The contrast is the standard deviation. The sharpness is that of the second differences relative to the contrast,
    scaled to 1 for white noise. It is 0 for samples that are not images of at least 8 x 8 pixels.
    """
    measurements = np.zeros((block.shape[0], 2))
    for row_slice in iter_tile_slices(*block.shape):
        values = to_dense(block[row_slice])
        if not is_image_shape(sample_shape):
            measurements[row_slice, 0] = values.std(axis=1, dtype=float) if values.shape[1] > 2 else 1
            continue
        # The green channel approximates the luminance.
        images = values.reshape(len(values), *sample_shape[:2], -1)
        images = images[..., images.shape[3] // 2].astype(np.float32 if values.itemsize < 4 else float)
        contrast = np.where(np.ptp(images, axis=(1, 2)), images.std(axis=(1, 2)), 0)
        measurements[row_slice, 0] = contrast
        if min(sample_shape[:2]) >= 8:
            detail_std = np.sqrt(sum(np.diff(images, 2, axis).var(axis=(1, 2)) for axis in (1, 2)) / 12)
            measurements[row_slice, 1] = detail_std / np.where(contrast, contrast, 1)
    return measurements
