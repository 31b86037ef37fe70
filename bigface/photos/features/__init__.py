"""Hand-crafted feature extractors. They are stateless, so a model stores only their names."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from bigface.errors import InputError
from bigface.execution.lazy_matrix import LazyMatrix
from bigface.linalg.blocks import Array, Block, iter_tile_slices, to_dense
from bigface.photos.features import gradients, photometric, screening


class FeatureExtractor(NamedTuple):
    """A function of a batch of samples, with the type and size of its output."""

    compute_features: Callable[[Array], Array]
    """Takes gray images of shape (n, height, width) or, unless ``needs_images``, samples of any shape."""
    dtype: type
    needs_images: bool = True
    feature_count: int | None = None
    """None if there is one feature for each pixel."""


_EXTRACTORS = {
    "normalised": FeatureExtractor(photometric.normalize_samples, np.float32, needs_images=False),
    "equalised": FeatureExtractor(photometric.normalize_histograms, np.uint8),
    "tan-triggs": FeatureExtractor(photometric.apply_tan_triggs, np.float32),
    "gradients": FeatureExtractor(gradients.compute_gradient_features, np.uint8, feature_count=gradients.FEATURE_COUNT),
    "shadows": FeatureExtractor(gradients.compute_shadow_features, np.uint8, feature_count=gradients.FEATURE_COUNT),
    "inner": FeatureExtractor(gradients.compute_inner_features, np.uint8, feature_count=gradients.FEATURE_COUNT),
}
FEATURES = ("pixels", *_EXTRACTORS)

_MIN_GRADIENT_IMAGE_SIDE = 16
_WORKING_BYTES = 12_000_000
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)


def is_image_shape(shape: tuple[int, ...]) -> bool:
    """Return whether the sample ``shape`` is (height, width), with an optional axis of 1 or 3 channels."""
    return len(shape) == 2 or shape[2:] in ((1,), (3,))


def supports_gradients(shape: tuple[int, ...]) -> bool:
    """Return whether samples of ``shape`` are images that are large enough for gradient features."""
    return is_image_shape(shape) and min(shape[:2]) >= _MIN_GRADIENT_IMAGE_SIDE


def extract_features(matrix: LazyMatrix, feature_name: str) -> LazyMatrix:
    """Return the lazy features of ``matrix``. ``feature_name`` is one of `FEATURES`."""
    if feature_name == "pixels":
        return matrix
    extractor = _EXTRACTORS[feature_name]
    if extractor.needs_images and not is_image_shape(matrix.shape):
        raise InputError(
            f"{feature_name} features need images, and the samples have shape {matrix.shape}. "
            "Give an array of shape (n, height, width), or use pixels as the features."
        )
    return _map_extractor(matrix, extractor)


def mask_faceless_rows(matrix: LazyMatrix, check_structure: bool) -> LazyMatrix:
    """Return a lazy Boolean column that marks constant rows or, with ``check_structure``, blank and noise images."""
    if check_structure:
        return _map_extractor(matrix, FeatureExtractor(screening.mask_structureless_images, bool, feature_count=1))
    extractor = FeatureExtractor(screening.mask_constant_rows, bool, needs_images=False, feature_count=1)
    return _map_extractor(replace(matrix, shape=(matrix.feature_count,)), extractor)


def _map_extractor(matrix: LazyMatrix, extractor: FeatureExtractor) -> LazyMatrix:
    input_shape = matrix.shape[:2] if extractor.needs_images else matrix.shape
    feature_count = extractor.feature_count or math.prod(input_shape)
    extract_block = partial(_extract_block_features, extractor, matrix.shape, feature_count)
    return matrix.map_blocks(extract_block, feature_count, extractor.dtype, temporary_bytes=_WORKING_BYTES)


def _extract_block_features(
    extractor: FeatureExtractor, sample_shape: tuple[int, ...], feature_count: int, block: Block
) -> Array:
    """Return the features of a block of flattened samples, with shape (n_rows, feature_count)."""
    features: Array = np.empty((block.shape[0], feature_count), extractor.dtype)
    for row_slice in iter_tile_slices(len(features), 2 * block.shape[1]):
        samples = to_dense(block[row_slice]).reshape(-1, *sample_shape)
        if extractor.needs_images and len(sample_shape) == 3:
            samples = samples @ _LUMA_WEIGHTS if sample_shape[2] == 3 else samples[..., 0]
        features[row_slice] = extractor.compute_features(samples).reshape(-1, feature_count)
    return features
