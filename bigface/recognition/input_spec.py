"""The input that a model was trained on, and the validation of later input against it."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bigface.errors import InputError, Parameter
from bigface.execution.executor import Executor
from bigface.execution.lazy_matrix import LazyMatrix, require_shape
from bigface.linalg.blocks import Array, Block
from bigface.photos import features
from bigface.photos.preprocessor import Preprocessor
from bigface.recognition.feature_dataset import FeatureDataset

# The peaks of images and embeddings vary by far less than this factor. 0..1 against 0..255, or 8 bits against 16,
# differ by far more.
_SCALE_TOLERANCE = 16
_MAX_INSPECTED_ROWS = 256


@dataclass(frozen=True)
class InputSpec:
    """The format of a model's samples, and how they are computed from images."""

    shape: tuple[int, ...]
    """The shape of one sample."""
    feature_names: tuple[str, ...]
    """The name of each feature that is extracted from a sample."""
    preprocessor: Preprocessor | None
    """None if the training samples were not images."""
    is_uint8: bool
    """Whether the training samples were dense uint8."""
    peak_range: tuple[float, float] | None
    """The minimum and maximum of the training samples' largest absolute values. None disables the scale check."""
    has_image_structure: bool
    """Whether the training samples had the spatial structure of images, so that noise can be rejected."""
    column_names: tuple[str, ...] | None = None
    """The column names, if the training input was a data frame."""

    @classmethod
    def from_samples(cls, samples: FeatureDataset, feature_names: tuple[str, ...], executor: Executor) -> "InputSpec":
        """Infer the specification from at most the first `_MAX_INSPECTED_ROWS` training samples."""
        matrix = samples.matrix
        peak_range: tuple[float, float] | None = None
        has_image_structure = False
        if not (matrix.sparse or samples.has_aligned_faces):
            max_row_count = max(1, int(executor.budget.inspection_bytes / matrix.row_bytes))
            head = matrix.take_rows(np.arange(min(len(matrix), _MAX_INSPECTED_ROWS, max_row_count)))
            peak_range = _measure_peak_range(head, executor)
            if features.supports_gradients(matrix.shape):
                has_image_structure = bool(_compute_faceless_mask(head, True, executor).mean() < 0.5)
        return cls(
            matrix.shape, feature_names, samples.preprocessor, matrix.is_dense_uint8, peak_range, has_image_structure
        )

    @property
    def uses_detector(self) -> bool:
        """Whether the preprocessor detects any number of faces in an image."""
        return self.preprocessor is not None and self.preprocessor.detects_faces

    @property
    def uses_descriptors(self) -> bool:
        """Whether the preprocessor has a descriptor network."""
        return self.preprocessor is not None and self.preprocessor.computes_descriptors

    @property
    def needs_crops(self) -> bool:
        """Whether any feature is computed from pixels."""
        return self.feature_names != ("network",)

    @property
    def vector_shape(self) -> tuple[int, ...]:
        """The shape of one input that needs no preprocessing: a descriptor or, without a network, a sample."""
        return self.preprocessor.get_vector_shape(self.shape) if self.preprocessor else self.shape

    def require_preprocessor(self) -> Preprocessor:
        """Return the preprocessor. Raise `InputError` if the model was not trained on images."""
        if self.preprocessor is None:
            raise InputError(
                f"This model was trained on arrays of shape {self.shape}, not on images, so it cannot read photos. "
                "Pass such arrays, or a face set of them."
            )
        return self.preprocessor

    def validate_samples(self, samples: FeatureDataset) -> FeatureDataset:
        """Return ``samples`` in the model's shape. Samples on another scale raise `InputError` when they are read."""
        if self.uses_descriptors:
            return self._ensure_descriptors(samples)
        require_shape(samples.matrix.shape, self.shape, "Recognizer")
        matrix = replace(samples.matrix, shape=self.shape)
        if self.peak_range and not (self.is_uint8 and matrix.is_dense_uint8) and not matrix.sparse:
            matrix = replace(matrix, stages=(*matrix.stages, partial(_check_scale, self.peak_range)))
        return replace(samples, matrix=matrix)

    def extract_features(self, samples: FeatureDataset) -> list[LazyMatrix]:
        """Return a lazy matrix for each of the model's features."""
        return [samples.get_features(name) for name in self.feature_names]

    def mask_faceless_rows(self, samples: FeatureDataset, executor: Executor) -> Array:
        """Return a mask of the validated samples that are constant or noise. Detected faces are not checked."""
        if samples.matrix.sparse or self.uses_detector:
            return np.zeros(len(samples), bool)
        return _compute_faceless_mask(samples.matrix, self.has_image_structure, executor)

    def _ensure_descriptors(self, samples: FeatureDataset) -> FeatureDataset:
        """Return ``samples`` with the ``network`` feature. An array is descriptors or aligned crops, by its shape."""
        preprocessor = self.require_preprocessor()
        matrix = samples.matrix
        if samples.preprocessor is not None and samples.preprocessor.computes_descriptors:
            if samples.preprocessor.signature != preprocessor.signature:
                raise InputError(
                    "These faces were described by another network than the model's, so they cannot be compared. "
                    "Pass the photos themselves, or ingest them with the model's ",
                    Parameter("network"),
                    ".",
                )
        elif matrix.shape == self.vector_shape:
            samples = replace(samples, precomputed_features={"network": matrix})
        elif matrix.shape == self.shape and matrix.is_dense_uint8:
            describe_block = partial(_compute_descriptors, preprocessor, self.shape)
            descriptors = matrix.map_blocks(describe_block, self.vector_shape[0], np.float32)
            samples = replace(samples, precomputed_features={"network": descriptors})
        else:
            raise InputError(
                f"This model finds faces in photos, and these are samples of {matrix.shape} {matrix.dtype} that were "
                "not detected. Pass the photos themselves, or ingest them with ",
                Parameter("faces", "detect"),
                ".",
            )
        if self.needs_crops and matrix.shape != self.shape:
            raise InputError(
                "This model also uses each face's pixels, and these samples have only descriptors. Pass the photos."
            )
        return samples


def _compute_descriptors(preprocessor: Preprocessor, crop_shape: tuple[int, ...], block: Array) -> Array:
    return preprocessor.compute_descriptors(block.reshape(-1, *crop_shape))


def _compute_faceless_mask(matrix: LazyMatrix, rejects_noise: bool, executor: Executor) -> Array:
    """Return a mask, of shape (n_rows,), of the rows that are constant or, with ``rejects_noise``, unstructured."""
    mask_column = features.mask_faceless_rows(matrix, rejects_noise)
    return executor.select_for_data(matrix).load_array(mask_column, "Detecting blank images")[:, 0]


def _measure_peak_range(matrix: LazyMatrix, executor: Executor) -> tuple[float, float] | None:
    """Return the minimum and maximum peak of the nonzero rows, or None if there are none."""
    if matrix.is_dense_uint8:
        return 255.0, 255.0
    peaks = _compute_row_peaks(executor.load_array(matrix, "Reading samples"))
    return (float(peaks[peaks > 0].min()), float(peaks.max())) if peaks.any() else None


def _check_scale(peak_range: tuple[float, float], block: Block) -> Block:
    """Return ``block``. Raise `InputError` if its peak is far outside the training samples' ``peak_range``."""
    min_peak, max_peak = peak_range
    peak = float(_compute_row_peaks(block).max())
    if peak and not min_peak / _SCALE_TOLERANCE <= peak <= max_peak * _SCALE_TOLERANCE:
        raise InputError(
            f"These samples are on another scale: they reach {peak:.3g} and the training samples reached "
            f"{max_peak:.3g}. Scale them as those were, such as 0..255 for pixels."
        )
    return block


def _compute_row_peaks(block: Array) -> Array:
    """Return the largest absolute value of each row, as float64."""
    return np.maximum(block.max(axis=1).astype(float), -block.min(axis=1).astype(float))
