"""Landmarks for data sets of small, tight crops of one size, such as the laboratory sets PIE and ORL.

The detector misses many such faces, because they are dark or have no context. But their position is constant.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bigface.linalg.blocks import Array
from bigface.photos.alignment import CROP_SIDE, FACE_CENTER, FACE_SIZE, fit_alignment_transform
from bigface.photos.detection import Detection
from bigface.photos.lazy_image import LazyImage
from bigface.photos.multiscale_detection import HIGH_CONFIDENCE, detect_multiscale

_MIN_CROP_COVERAGE = 0.6
"""In a tight crop, the side of the aligned crop is at least this fraction of the image's longer side."""
# Landmark errors, in pixels of the aligned crop. On registered sets the detector's is 2 or 3, and rarely 8.
_MAX_MEDIAN_ERROR = 5
_MAX_DETECTOR_ERROR = 8
_MIN_RIGID_IMAGE_COUNT = 10
_MIN_NOISE_ROUGHNESS = 0.9
"""The mean difference of adjacent pixels, in standard deviations. White noise has 1.1; 16 x 16 faces up to 0.7."""


@dataclass(frozen=True)
class FixedLandmarks:
    """The median landmarks of a set of tight crops."""

    landmarks: tuple[tuple[float, float], ...]
    """Five points (x, y), in pixels of the image."""
    is_rigid: bool
    """Whether the set is already registered, more accurately than the detector can do it."""

    @classmethod
    def from_images(cls, images: Sequence[LazyImage]) -> "FixedLandmarks | None":
        """Estimate the landmarks from ``images`` of one size. Return None unless they are tight crops of faces."""
        landmark_sets = [
            detection.landmarks
            for image in images
            for detection in _detect_upright_faces(image)[:1]
            if detection.confidence >= HIGH_CONFIDENCE
        ]
        if len(landmark_sets) < len(images) / 2:
            # If most images are too dark for the detector, their mean is still a well-lit face.
            mean_image = _compute_mean_image(images)
            landmark_sets = [detection.landmarks for detection in _detect_upright_faces(mean_image)[:1]]
        if not landmark_sets:
            return None
        median_landmarks = np.median(np.real(landmark_sets), axis=0) + 1j * np.median(np.imag(landmark_sets), axis=0)
        image_size = images[0].size
        crop_side = abs(fit_alignment_transform(median_landmarks).step) * CROP_SIDE
        if crop_side < _MIN_CROP_COVERAGE * max(image_size.real, image_size.imag):
            return None
        errors = [_compute_landmark_error(landmarks, median_landmarks) for landmarks in landmark_sets]
        is_rigid = len(images) >= _MIN_RIGID_IMAGE_COUNT and np.median(errors) < _MAX_MEDIAN_ERROR
        points = tuple((round(point.real, 3), round(point.imag, 3)) for point in median_landmarks.tolist())
        return cls(points, bool(is_rigid))

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> "FixedLandmarks":
        return cls(tuple(map(tuple, entry["landmarks"])), entry["rigid"])

    def to_json(self) -> dict[str, Any]:
        return {"landmarks": self.landmarks, "rigid": self.is_rigid}

    def detect_faces(self, image: LazyImage) -> list[Detection]:
        """Detect the faces in ``image``, using the fixed landmarks unless the detector's are known to be better."""
        fixed_landmarks = np.array([complex(*point) for point in self.landmarks])
        origin, step = fit_alignment_transform(fixed_landmarks)
        fixed_detection = Detection(0.0, origin + step * FACE_CENTER, abs(step) * FACE_SIZE, fixed_landmarks)
        detections = _detect_upright_faces(image)
        if not detections:
            return [] if _is_noise(image) else [fixed_detection]
        best = detections[0]
        if self.is_rigid and (
            best.confidence < HIGH_CONFIDENCE
            or _compute_landmark_error(best.landmarks, fixed_landmarks) < _MAX_DETECTOR_ERROR
        ):
            return [fixed_detection._replace(confidence=best.confidence)]
        return detections


def _detect_upright_faces(image: LazyImage) -> list[Detection]:
    return detect_multiscale(image, try_rotations=False)


def _compute_landmark_error(landmarks: Array, reference_landmarks: Array) -> float:
    """Return the mean distance between two sets of landmarks, in pixels of the reference's aligned crop."""
    mean_distance = np.abs(landmarks - reference_landmarks).mean()
    return float(mean_distance / abs(fit_alignment_transform(reference_landmarks).step))


def _to_gray_array(image: LazyImage) -> Array:
    return np.asarray(image.get_reduced_image(1).convert("L"), np.float32)


def _compute_mean_image(images: Sequence[LazyImage]) -> LazyImage:
    """Return the gray mean of ``images``, each normalized by its own brightness."""
    total = np.sum([gray / (1 + gray.mean()) for gray in map(_to_gray_array, images)], axis=0)
    return LazyImage(total / max(1, total.max()))


def _is_noise(image: LazyImage) -> bool:
    gray = _to_gray_array(image)
    return bool(np.abs(np.diff(gray, axis=0)).mean() > _MIN_NOISE_ROUGHNESS * gray.std())
