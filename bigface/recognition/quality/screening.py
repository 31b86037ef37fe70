"""Excluding degraded faces from the gallery.

Heavily blurred, noisy or compressed faces have similar features, whatever their identities. One such gallery
image therefore matches degraded non-mated probes, at a rate that calibration on good images cannot predict.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from bigface.dataset.ingest_report import logger
from bigface.errors import InputError, Parameter, format_flag_and_keyword
from bigface.execution.executor import Executor
from bigface.execution.labels import EncodedLabels
from bigface.execution.lazy_matrix import LazyMatrix
from bigface.linalg.blocks import Array
from bigface.photos.features import supports_gradients
from bigface.photos.features.gradients import resample_images
from bigface.photos.quality import DEFECTS, WORKING_BYTES, compute_luma, measure_defects, measure_regions
from bigface.photos.reader import CROP_SHAPE
from bigface.recognition.feature_dataset import FeatureDataset
from bigface.recognition.model import Model
from bigface.recognition.quality.degraded_batches import mask_degraded_images
from bigface.recognition.results import LowQualityImage

LabeledSamples = tuple[FeatureDataset, EncodedLabels]

# In the order of DEFECTS: the levels from which the false match rate between degraded faces rises.
_ALIGNED_LIMITS = (24.0, 0.4, 0.18)
# Crops without a detector are measured at the size of their gradient features, where compression does not show.
_CROP_LIMITS = (25.0, 0.45, 1.0)
_CROP_SIDE = 32
# A larger gallery has only each identity's centroid, and is not worth another pass over its pixels.
_MAX_MEASURED_CROP_COUNT = 50_000
# Calibration accounts for a defect that even the best quarter of a set has, so only outliers of it are excluded.
_REFERENCE_QUANTILE = 0.25
_OUTLIER_RATIO = 2
_MIN_SHARP_IMAGE_SIDE = 48
_MAX_LOGGED_COUNT = 20

_DEFECT_DESCRIPTIONS = {"blur": "blurred or too small", "noise": "too noisy", "compression": "too heavily compressed"}
_KEEP_LOW_QUALITY = Parameter("keep_low_quality", True)


@dataclass(frozen=True)
class QualityReport:
    """What quality screening excluded."""

    images: list[LowQualityImage] = field(default_factory=list)
    """The excluded images."""
    identities: list[Any] = field(default_factory=list)
    """The identities that are not in the gallery as a result."""

    def to_json(self) -> dict[str, Any]:
        images = [{"image": image, "person": label, "defect": defect} for image, label, defect in self.images]
        return {"low_quality": images, "people_left_out": self.identities}

    def log_warnings(self) -> None:
        """Log a warning for each of the first excluded images, and one for the excluded identities."""
        for image, label, defect in self.images[:_MAX_LOGGED_COUNT]:
            logger.warning("Left out %s, of %s: the face is %s.", image, label, _DEFECT_DESCRIPTIONS[defect])
        if len(self.images) > _MAX_LOGGED_COUNT:
            logger.warning("Left out %d images in all. --json (low_quality_ in Python) lists them.", len(self.images))
        if self.identities:
            logger.warning(
                "Not enrolled, as all their images are of low quality: %s. "
                "Use better images, or %s to accept more false matches.",
                _format_list(self.identities),
                format_flag_and_keyword(_KEEP_LOW_QUALITY),
            )


@dataclass(frozen=True)
class ScreeningResult:
    """The images of a set that are within the quality limits."""

    keep_mask: Array
    limits: tuple[float, ...] | None
    """The value for `Model.quality_limits`. None if the samples cannot be measured."""
    report: QualityReport

    def select_samples(self, samples: FeatureDataset, labels: EncodedLabels) -> LabeledSamples:
        """Return the rows of the screened ``samples`` and ``labels`` that are in ``keep_mask``."""
        if not self.report.images:
            return samples, labels
        row_indices = np.flatnonzero(self.keep_mask)
        return samples.take_rows(row_indices), labels.take_rows(row_indices)


def screen_training_set(
    samples: FeatureDataset, labels: EncodedLabels, executor: Executor, keep_all: bool = False
) -> ScreeningResult:
    """Derive quality limits from a training set and, unless ``keep_all``, apply them to it. Nothing is logged."""
    is_aligned = samples.has_aligned_faces
    is_cheap = len(samples) <= _MAX_MEASURED_CROP_COUNT and (samples.matrix.in_memory or samples.matrix.immutable)
    defect_matrix = _get_defect_matrix(samples, is_aligned) if len(labels) and (is_aligned or is_cheap) else None
    if defect_matrix is None:
        return ScreeningResult(np.broadcast_to(True, len(labels)), None, QualityReport())
    defects = _load_defects(defect_matrix, executor)
    weights = 1 / labels.count_rows_per_class()[labels.indices]
    reference_defects = np.quantile(defects, _REFERENCE_QUANTILE, axis=0, weights=weights, method="inverted_cdf")
    default_limits = _ALIGNED_LIMITS if is_aligned else _CROP_LIMITS
    limits = tuple(np.maximum(default_limits, _OUTLIER_RATIO * reference_defects).tolist())
    if keep_all:
        return ScreeningResult(np.broadcast_to(True, len(labels)), limits, QualityReport())
    return _apply_limits(samples, labels, defects, limits, executor)


def screen_enrollment(
    model: Model, batches: Sequence[LabeledSamples], executor: Executor, keep_all: bool = False
) -> tuple[list[LabeledSamples], QualityReport]:
    """Return ``batches`` without the images that exceed the model's limits, and log those.

    Raises `InputError` if no image remains.
    """
    limits = _get_limits(model)
    if keep_all or limits is None:
        return list(batches), QualityReport()
    input_spec = model.matcher.input_spec
    remaining_batches = []
    excluded_images = []
    for samples, labels in batches:
        defect_matrix = _get_defect_matrix(input_spec.validate_samples(samples), input_spec.uses_descriptors)
        if defect_matrix is not None:
            screening = _apply_limits(samples, labels, _load_defects(defect_matrix, executor), limits, executor)
            samples, labels = screening.select_samples(samples, labels)
            excluded_images += screening.report.images
        if len(labels):
            remaining_batches.append((samples, labels))
    if not excluded_images:
        return list(batches), QualityReport()
    if not remaining_batches:
        problems = _format_list([f"{image} is {_DEFECT_DESCRIPTIONS[defect]}" for image, _, defect in excluded_images])
        raise InputError(
            f"Nothing was enrolled, as every face is of low quality: {problems}. Use better images, or ",
            _KEEP_LOW_QUALITY,
            " to accept more false matches.",
        )
    identities = list(dict.fromkeys(image.person for image in excluded_images))
    enrolled_labels = (model.matcher.gallery.labels, *(labels for _, labels in remaining_batches))
    missing_mask = np.all([labels.find_class_indices(identities) < 0 for labels in enrolled_labels], axis=0)
    report = QualityReport(excluded_images, [identities[index] for index in np.flatnonzero(missing_mask)])
    report.log_warnings()
    return remaining_batches, report


def _get_limits(model: Model) -> tuple[float, ...] | None:
    """Return the stored limits. A model of aligned faces without any gets the defaults, unless its images were tiny."""
    input_spec = model.matcher.input_spec
    if model.quality_limits or not input_spec.uses_descriptors:
        return model.quality_limits
    image_size = input_spec.require_preprocessor().fitted_image_size
    return None if image_size and min(image_size) < _MIN_SHARP_IMAGE_SIDE else _ALIGNED_LIMITS


def _get_defect_matrix(samples: FeatureDataset, is_aligned: bool) -> LazyMatrix | None:
    """Return the stored defects, or else those of the pixels, or else None. The shape is (n_images, len(DEFECTS))."""
    matrix = samples.matrix
    if is_aligned and "defects" in samples.precomputed_features:
        return samples.precomputed_features["defects"]
    has_measurable_shape = matrix.shape == CROP_SHAPE if is_aligned else supports_gradients(matrix.shape)
    if not (matrix.is_dense_uint8 and has_measurable_shape):
        return None
    measure_block = measure_defects if is_aligned else partial(_measure_crop_defects, matrix.shape)
    return matrix.map_blocks(measure_block, len(DEFECTS), np.float32, temporary_bytes=WORKING_BYTES)


def _measure_crop_defects(crop_shape: tuple[int, ...], block: Array) -> Array:
    crops = block.reshape(-1, *crop_shape)
    return measure_regions(crops, lambda images: resample_images(compute_luma(images), _CROP_SIDE))


def _load_defects(defect_matrix: LazyMatrix, executor: Executor) -> Array:
    return executor.select_for_data(defect_matrix).load_array(defect_matrix, "Measuring face quality")


def _apply_limits(
    samples: FeatureDataset, labels: EncodedLabels, defects: Array, limits: tuple[float, ...], executor: Executor
) -> ScreeningResult:
    """Screen ``samples``, whose ``defects`` have the shape (n_images, len(DEFECTS)), against ``limits``."""
    defect_ratios = defects / np.array(limits, np.float32)
    descriptors = samples.precomputed_features.get("network")
    keep_mask = ~mask_degraded_images(defect_ratios.max(axis=1), labels.indices, descriptors, executor)

    row_indices = np.flatnonzero(~keep_mask)
    file_names = [""] * len(row_indices) if samples.file_names is None else samples.file_names[row_indices].tolist()
    image_names = [name or f"row {index}" for name, index in zip(file_names, row_indices.tolist(), strict=True)]
    image_labels = labels.classes[labels.indices[row_indices]].tolist()
    worst_defects = [DEFECTS[column] for column in defect_ratios[row_indices].argmax(axis=1)]
    images = list(map(LowQualityImage, image_names, image_labels, worst_defects))
    remaining_counts = np.bincount(labels.indices[keep_mask], minlength=len(labels.classes))
    return ScreeningResult(keep_mask, limits, QualityReport(images, labels.classes[remaining_counts == 0].tolist()))


def _format_list(values: Sequence[Any]) -> str:
    """Join the first `_MAX_LOGGED_COUNT` values with commas, and count the rest."""
    text = ", ".join(map(str, values[:_MAX_LOGGED_COUNT]))
    return text if len(values) <= _MAX_LOGGED_COUNT else f"{text} and {len(values) - _MAX_LOGGED_COUNT:,} more"
