"""Converting user input, which may be images or arrays, to a `FeatureDataset`."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from bigface.dataset.faceset import FaceSet, resolve_labeled_input
from bigface.errors import InputError
from bigface.execution.executor import Executor
from bigface.execution.labels import EncodedLabels
from bigface.execution.lazy_matrix import as_lazy_matrix, is_lazy
from bigface.execution.vector_columns import is_text_vector, is_vector_column
from bigface.ingestion.image_reading import read_images, read_labeled_images
from bigface.ingestion.options import IngestOptions
from bigface.ingestion.preprocessor_selection import MIN_IMAGE_SIDE, are_color_faces
from bigface.linalg.blocks import Array
from bigface.photos.pixels import has_pixel_values, has_sample_scale
from bigface.photos.preprocessor import Preprocessor
from bigface.photos.reader import CROP_SHAPE, MAX_CROP_SIDE, Box
from bigface.recognition.feature_dataset import FeatureDataset
from bigface.recognition.gallery_shards import STRING_DTYPE
from bigface.recognition.input_spec import InputSpec

_BATCH_BYTES = 16 << 20
# The minimum that an image counts toward `_BATCH_BYTES`: about the size of one aligned crop.
_MIN_IMAGE_BYTES = 40_000
_INSPECTED_ITEM_COUNT = 16
_IMAGE_OBJECT_TYPES = str, os.PathLike, bytes, bytearray, memoryview, Image.Image


class ProbeBatch(NamedTuple):
    """The faces in a batch of images."""

    samples: FeatureDataset
    """A row for each face, ordered by image, with each image's main face first."""
    face_counts: Array
    """The number of faces in each image, of shape (n_images,)."""
    boxes: Sequence[Box] | None = None
    """The box of each face, if the faces were detected."""
    file_names: Sequence[str] | None = None
    """The name of each image, if it has one."""

    def select_main_faces(self) -> FeatureDataset:
        """Return the main face of each image that has a face."""
        if np.all(self.face_counts == 1):
            return self.samples
        first_rows = np.cumsum(self.face_counts) - self.face_counts
        return self.samples.take_rows(first_rows[self.face_counts > 0])


def read_training_samples(
    X: Any, y: Any, options: IngestOptions, feature_name: str, executor: Executor
) -> tuple[FeatureDataset, EncodedLabels]:
    """Convert the arguments of `Recognizer.fit`. ``options`` has the recognizer's ``faces`` and network settings."""
    if options.preprocessing_mode == "auto" and feature_name == "network":
        options = replace(options, faces="detect")
    mode = options.preprocessing_mode
    is_image_stack = isinstance(X, np.ndarray) and X.ndim > 2
    images: Sequence[Any] | None
    if is_image_stack and mode == "detect":
        images = list(X)
    elif is_image_stack and (mode == "cropped" or feature_name != "auto"):
        images = None
    else:
        images = as_image_list(X, None)
        pixel_arrays = [] if images else _list_pixel_arrays(X, None)
        is_automatic = mode == "auto" and feature_name == "auto"
        if pixel_arrays and (mode == "detect" or (is_automatic and _should_detect_faces(pixel_arrays))):
            images = pixel_arrays
            options = replace(options, faces="detect")
    if images is not None and y is None:
        raise InputError("Photos need labels. Pass one for each as y, or ingest their directory as a face set.")
    return read_labeled_samples(X, y, images, None, executor, options=options)


def _should_detect_faces(pixel_arrays: Sequence[Array]) -> bool:
    return are_color_faces(len(pixel_arrays), lambda indices: [pixel_arrays[index] for index in indices])


def read_labeled_samples(
    X: Any,
    y: Any,
    images: Sequence[Any] | None,
    preprocessor: Preprocessor | None,
    executor: Executor,
    **read_options: Any,
) -> tuple[FeatureDataset, EncodedLabels]:
    """Return the samples and labels of ``X``. ``y`` may be one label for all of them.

    ``images`` is the result of `as_image_list` for ``X``. If it is not None, those images are decoded by
    `read_labeled_images`, which takes ``preprocessor`` and ``read_options``.
    """
    if images is None:
        samples = FeatureDataset.from_input(X)
        _, labels = resolve_labeled_input(X, _broadcast_label(y, len(samples)))
        return samples, labels
    decoded = read_labeled_images(images, _broadcast_label(y, len(images)), preprocessor, executor, **read_options)
    decoded.report.log_warnings()
    if decoded.descriptors is not None:
        samples = FeatureDataset.from_detections(decoded.preprocessor, decoded.pixels, decoded.descriptors)
    else:
        samples = FeatureDataset(as_lazy_matrix(decoded.pixels), decoded.preprocessor)
    return replace(samples, file_names=np.array(decoded.file_names, STRING_DTYPE)), decoded.labels


def _broadcast_label(y: Any, count: int) -> Any:
    return [y] * count if np.isscalar(y) else y


def iter_probe_batches(
    X: Any, input_spec: InputSpec, executor: Executor, detect_blanks: bool, skip_bad: bool = False
) -> Iterator[ProbeBatch]:
    """Yield the faces in any input of a model. With ``detect_blanks``, a constant or noise crop has no face."""
    images = as_image_list(X, input_spec)
    batches: Iterable[ProbeBatch]
    if images is not None:
        batches = _preprocess_images(images, input_spec, executor, skip_bad)
    elif _is_stored_image_array(X, input_spec):
        batches = _preprocess_stored_images(FeatureDataset.from_input(X), input_spec, executor)
    else:
        batches = [_wrap_samples(X, input_spec)]
    for batch in batches:
        yield _drop_faceless_rows(batch, input_spec, executor) if detect_blanks else batch


def _wrap_samples(X: Any, input_spec: InputSpec) -> ProbeBatch:
    """Return an array or a face set, which needs no preprocessing, as a batch with one face for each row."""
    samples = input_spec.validate_samples(FeatureDataset.from_input(ensure_batch(X, input_spec)))
    stored_boxes = X.boxes if isinstance(X, FaceSet) else None
    boxes = None if stored_boxes is None else list(map(Box._make, stored_boxes.tolist()))
    return ProbeBatch(samples, np.ones(len(samples), int), boxes, samples.get_file_names())


def _drop_faceless_rows(batch: ProbeBatch, input_spec: InputSpec, executor: Executor) -> ProbeBatch:
    face_mask = ~input_spec.mask_faceless_rows(batch.samples, executor)
    if face_mask.all():
        return batch
    return batch._replace(samples=batch.samples.take_rows(np.flatnonzero(face_mask)), face_counts=face_mask.astype(int))


def _preprocess_images(
    images: Sequence[Any], input_spec: InputSpec, executor: Executor, skip_bad: bool
) -> Iterator[ProbeBatch]:
    """Decode ``images`` with the model's preprocessor, and yield batches of about `_BATCH_BYTES`."""
    preprocessor = input_spec.require_preprocessor()
    named_outputs = read_images(images, preprocessor, executor, skip_bad)
    batch_size = max(1, _BATCH_BYTES // max(_MIN_IMAGE_BYTES, int(np.prod(input_spec.shape))))
    while batch := list(islice(named_outputs, batch_size)):
        file_names, outputs = zip(*batch, strict=True)
        if preprocessor.detects_faces:
            yield _stack_detected_faces(outputs, file_names, input_spec)
        else:
            yield _stack_crops(outputs, file_names, input_spec)


def _stack_crops(crops: Sequence[Array], file_names: Sequence[str], input_spec: InputSpec) -> ProbeBatch:
    samples = input_spec.validate_samples(FeatureDataset.from_input(np.stack(crops)))
    return ProbeBatch(samples, np.ones(len(file_names), int), None, file_names)


def _stack_detected_faces(
    faces_by_image: Sequence[Sequence[Any]], file_names: Sequence[str], input_spec: InputSpec
) -> ProbeBatch:
    faces = [face for image_faces in faces_by_image for face in image_faces]
    crops = None
    if input_spec.needs_crops:
        crops = np.array([face.crop for face in faces], np.uint8).reshape(-1, *input_spec.shape)
    descriptors = np.array([face.descriptor for face in faces], np.float32).reshape(-1, *input_spec.vector_shape)
    return ProbeBatch(
        samples=FeatureDataset.from_detections(input_spec.require_preprocessor(), crops, descriptors),
        face_counts=np.array([len(image_faces) for image_faces in faces_by_image]),
        boxes=[face.box for face in faces],
        file_names=file_names,
    )


def _is_stored_image_array(X: Any, input_spec: InputSpec) -> bool:
    """Return whether ``X`` is an array file or a lazy array in whose images the model must detect faces."""
    if not input_spec.uses_detector or isinstance(X, FaceSet):
        return False
    if not (isinstance(X, FeatureDataset) or is_lazy(X)):
        return False
    samples = FeatureDataset.from_input(X)
    if samples.has_aligned_faces or not _has_image_shape(samples.matrix.shape):
        return False
    # An array in the format of aligned crops is taken for those, unless the model's training images had that size.
    has_crop_format = samples.matrix.shape == CROP_SHAPE and samples.matrix.is_dense_uint8
    return not has_crop_format or input_spec.require_preprocessor().fitted_image_size == CROP_SHAPE[:2]


def _preprocess_stored_images(
    samples: FeatureDataset, input_spec: InputSpec, executor: Executor
) -> Iterator[ProbeBatch]:
    """Detect the faces in the rows of ``samples``, which are whole images."""
    file_names = samples.get_file_names()
    name_iterator = None if file_names is None else iter(file_names)
    for block in executor.iter_blocks(samples.matrix, None):
        images = list(block.reshape(-1, *samples.matrix.shape))
        for batch in _preprocess_images(images, input_spec, executor, skip_bad=False):
            batch_names = None if name_iterator is None else list(islice(name_iterator, len(batch.face_counts)))
            yield batch._replace(file_names=batch_names)


def as_image_list(X: Any, input_spec: InputSpec | None) -> Sequence[Any] | None:
    """Return ``X`` as a list of images to preprocess, or None if it already holds samples.

    ``input_spec`` is that of the fitted model, or None for training input.
    """
    if _is_image_object(X):
        return [X]
    if getattr(X, "ndim", None) == 1 and X.dtype.kind in "UOT":  # A column of paths.
        X = X.tolist()
    if isinstance(X, list | tuple):
        if any(map(is_text_vector, X[:_INSPECTED_ITEM_COUNT])):
            return None
        if any(map(_is_image_object, X)):
            return X
    pixel_arrays = _list_pixel_arrays(X, input_spec)
    has_several_shapes = len({array.shape for array in pixel_arrays}) > 1
    if has_several_shapes or any(_needs_preprocessing(array, input_spec) for array in pixel_arrays):
        return pixel_arrays
    return None


def _list_pixel_arrays(X: Any, input_spec: InputSpec | None) -> Sequence[Array]:
    """Return the images of ``X`` if it is one array of pixels, or a list or stack of them, and otherwise []."""
    if isinstance(X, list | tuple):
        return X if all(_is_pixel_array(item, input_spec) for item in X) else []
    if not isinstance(X, np.ndarray) or not X.size:
        return []
    uses_detector = input_spec is not None and input_spec.uses_detector
    if input_spec and not uses_detector and X.shape[1:] in (input_spec.shape, (math.prod(input_spec.shape),)):
        return []
    if input_spec and _is_pixel_array(X, input_spec):
        return [X]
    # A grayscale stack of the wrong shape is more likely an error than images, unless the model detects faces.
    if not ((X.ndim == 4 or uses_detector) and _is_pixel_array(X[0], input_spec)):
        return []
    return list(X) if uses_detector or has_pixel_values(X) else []


def _is_image_object(item: Any) -> bool:
    """Return whether ``item`` is a path, encoded bytes, an open file or a PIL image."""
    return isinstance(item, _IMAGE_OBJECT_TYPES) or hasattr(item, "read")


def _has_image_shape(shape: tuple[int, ...]) -> bool:
    return len(shape) >= 2 and shape[2:] in ((), (3,), (4,)) and min(shape[:2]) >= MIN_IMAGE_SIDE


def _is_pixel_array(item: Any, input_spec: InputSpec | None) -> bool:
    """Return whether ``item`` is one image. A dtype other than uint8 may also hold features, so its values decide."""
    if not (isinstance(item, np.ndarray) and item.dtype.kind in "uif" and _has_image_shape(item.shape)):
        return False
    if item.dtype == np.uint8:
        return True
    if input_spec is None:
        return has_pixel_values(item)
    if not input_spec.uses_descriptors:
        return input_spec.is_uint8 and has_pixel_values(item)
    if item.ndim == 3:
        return True  # Decoding reports values that are out of range.
    return has_pixel_values(item) and not _is_descriptor_matrix(item, input_spec)


def _is_descriptor_matrix(array: Array, input_spec: InputSpec) -> bool:
    """Return whether the 2-D ``array`` has float rows of the descriptors' length, with a negative value or norm 1."""
    if array.shape[1:] != input_spec.vector_shape or array.dtype.kind != "f":
        return False
    return bool(array.min() < 0 or np.allclose(np.linalg.norm(array, axis=1), 1, atol=0.01))


def _needs_preprocessing(pixel_array: Array, input_spec: InputSpec | None) -> bool:
    """Return whether an image must pass through a preprocessor before it is a sample."""
    if input_spec is None:
        return max(pixel_array.shape[:2]) > MAX_CROP_SIDE
    if input_spec.preprocessor is None:
        return False
    return input_spec.uses_detector or pixel_array.shape != input_spec.shape or not has_sample_scale(pixel_array)


def ensure_batch(X: Any, input_spec: InputSpec) -> Any:
    """Add a batch axis to ``X`` if it is a single image or vector, and otherwise return it unchanged."""
    is_in_memory_array = isinstance(X, np.ndarray) or hasattr(X, "iloc")
    if getattr(X, "shape", None) != input_spec.vector_shape or not is_in_memory_array:
        return X
    array = np.asarray(X)
    # A column of n vectors of length n also has the shape of one vector.
    return X if is_vector_column(array) else array[None]
