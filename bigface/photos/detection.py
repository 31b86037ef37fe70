"""Single-scale face detection with YuNet, which detects upright faces of about 10 to 300 pixels."""

import math
import operator
from collections.abc import Iterable
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from bigface.linalg.blocks import Array
from bigface.photos.graph_rewriting import rewrite_detector_graph
from bigface.photos.inference import InferenceSession
from bigface.photos.lazy_image import SimilarityTransform
from bigface.photos.openvino_session import OpenVinoSession
from bigface.photos.weights import YUNET

_STRIDES = (8, 16, 32)
_STATIC_INPUT_SHAPES = ((96, 192), (256, 256), (768, 1024), (1024, 768))
"""The inputs for refinement, for public data sets and for phone images. A static shape is 20% faster."""
_MAX_RELATIVE_DISTANCE = 0.25
"""Two detections are duplicates if their centers are closer than this fraction of the smaller box's diagonal."""


class Detection(NamedTuple):
    """A detected face. Points are complex numbers, ``x + yj``."""

    confidence: float
    center: complex
    size: complex
    """The width and height of the box."""
    landmarks: Array
    """Five points, in the order of `alignment.TEMPLATE`."""

    def to_image_coordinates(self, transform: SimilarityTransform) -> "Detection":
        """Map this detection from a view to the image. ``transform`` is that of the view."""
        origin, step = transform
        swaps_axes = abs(step.imag) > abs(step.real)
        size = complex(self.size.imag, self.size.real) if swaps_axes else self.size
        return Detection(self.confidence, origin + step * self.center, abs(step) * size, origin + step * self.landmarks)

    def mirror_horizontally(self, width: int) -> "Detection":
        """Return this detection in the mirror image of a view that is ``width`` pixels wide."""
        landmarks = width - self.landmarks.conj()[[1, 0, 2, 4, 3]]
        return Detection(self.confidence, width - self.center.conjugate(), self.size, landmarks)

    def merge_with(self, other: "Detection") -> "Detection":
        """Return the mean of the two detections, field by field."""
        return Detection._make(total / 2 for total in map(operator.add, self, other))

    def is_same_face(self, other: "Detection") -> bool:
        return abs(self.center - other.center) < _MAX_RELATIVE_DISTANCE * min(abs(self.size), abs(other.size))


def detect_faces(pixels: Array, min_confidence: float, thread_count: int = 1) -> list[Detection]:
    """Return the detections in uint8 RGB ``pixels`` of shape (height, width, 3), by descending confidence."""
    height, width = pixels.shape[:2]
    input_shape = _round_up_side(height), _round_up_side(width)
    padded = np.zeros((*input_shape, 3), np.uint8)
    padded[:height, :width] = pixels
    session = _get_detector_session(input_shape if input_shape in _STATIC_INPUT_SHAPES else None)
    (output,) = session.run_batch([padded], thread_count)

    # Each grid cell has two scores, a center, the logarithm of a size, and landmarks, in strides from its corner.
    cells = output[0]
    confidences = np.sqrt(cells[:, 0] * cells[:, 1])
    cell_indices = (confidences >= min_confidence).nonzero()[0]
    corners, strides = (column[cell_indices] for column in _get_cell_grid(input_shape))
    confidences = confidences[cell_indices]
    cells = cells[cell_indices].astype(float)
    cells[:, 4:6] = np.exp(cells[:, 4:6])
    points = strides * cells.view(complex)
    return _merge_cells(confidences, corners[:, 0] + points[:, 1], points[:, 2], corners + points[:, 3:])


def suppress_duplicates(detections: Iterable[Detection]) -> list[Detection]:
    """Apply non-maximum suppression: keep the best detection of each face, and sort by descending confidence."""
    unique_detections: list[Detection] = []
    for detection in sorted(detections, key=lambda detection: -detection.confidence):
        if not any(map(detection.is_same_face, unique_detections)):
            unique_detections.append(detection)
    return unique_detections


def _merge_cells(confidences: Array, centers: Array, sizes: Array, landmarks: Array) -> list[Detection]:
    """Apply weighted non-maximum suppression to the predictions of the grid cells. ``confidences`` is overwritten."""
    detections = []
    while confidences.any():
        best = confidences.argmax()
        max_distances = _MAX_RELATIVE_DISTANCE * np.minimum(np.abs(sizes), abs(sizes[best]))
        same_face_mask = np.abs(centers - centers[best]) <= max_distances
        # Several cells predict each face. The mean over the confident ones aligns it better than any single cell.
        weights = confidences[same_face_mask, None] ** 8
        mean_landmarks = (weights * landmarks[same_face_mask]).sum(axis=0) / weights.sum()
        detection = Detection(float(confidences[best]), complex(centers[best]), complex(sizes[best]), mean_landmarks)
        detections.append(detection)
        confidences[same_face_mask] = 0
    return detections


@lru_cache(maxsize=16)
def _get_cell_grid(input_shape: tuple[int, int]) -> tuple[Array, Array]:
    """Return the complex corner and the stride of each output cell, both with shape (n_cells, 1)."""
    height, width = input_shape
    corners = [
        (np.arange(0, width, stride) + 1j * np.arange(0, height, stride)[:, None]).ravel() for stride in _STRIDES
    ]
    cell_counts = list(map(len, corners))
    return np.concatenate(corners)[:, None], np.repeat(_STRIDES, cell_counts)[:, None]


@cache
def _get_detector_session(input_shape: tuple[int, int] | None) -> InferenceSession:
    return OpenVinoSession(YUNET.resolve_path, input_shape, rewrite_detector_graph, scaling="0..255")


def _round_up_side(side: int) -> int:
    """Round ``side`` up to a multiple of 32, as YuNet requires.

    Each new input shape costs as much as an inference on a large image, so there are at most four sides per octave.
    """
    granularity = max(32, 1 << max(0, side.bit_length() - 3))
    return math.ceil(side / granularity) * granularity
