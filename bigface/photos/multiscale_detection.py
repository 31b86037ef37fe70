"""Face detection at any face size and in any of the four rotations of the image.

The detector first scans an image pyramid. It then refines each candidate: it runs again on a view in which the face
is upright and has the optimal size. That rejects false positives, and gives more accurate landmarks.
"""

import cmath
import math
from typing import NamedTuple

import numpy as np

from bigface.linalg.blocks import Array
from bigface.photos.alignment import FACE_CENTER, fit_alignment_transform
from bigface.photos.detection import Detection, detect_faces, suppress_duplicates
from bigface.photos.lazy_image import LazyImage, SimilarityTransform

# In news images, the refined confidence of the subject is 0.92 to 0.94, and up to 0.91 if it is upside down.
# Below 0.75 a detection is mostly a hand, an ear or a blur, but it may be a dark face if there is no better one.
_MIN_TINY_FACE_CONFIDENCE = 0.25
_MIN_CANDIDATE_CONFIDENCE = 0.55
_MIN_FALLBACK_CONFIDENCE = 0.6
HIGH_CONFIDENCE = 0.75
_UPRIGHT_CONFIDENCE = 0.91
_MIN_CONFIDENCE_GAIN = 0.02
_MIN_SCORE_GAIN = 0.03
_TILT_PENALTY = 0.05
"""Confidence for each radian between a face's final tilt and the rotation in which it was detected."""

_MAX_SCAN_PIXELS = 1_600_000
_MAX_TINY_FACE_HEIGHT = 28
_MAX_DETECTABLE_FACE_SIDE = 320
_REFINEMENT_SIDE = 96
_REFINEMENT_STEP_FACTOR = 1.5
_MAX_UPSAMPLING = 1.5
"""A JPEG is decoded again at a higher resolution only if a crop would otherwise be upsampled by more than this."""
_MAX_REFINEMENT_ITERATIONS = 6
_TILT_TOLERANCE = math.radians(4)

ScaledView = tuple[Array, SimilarityTransform]
"""RGB pixels, and the transform from their coordinates to the image's."""


class _RotationResult(NamedTuple):
    """The detections in one rotation of the image, and the evidence that the best of them is upright there."""

    detections: list[Detection]
    scan_confidence: float = 0
    refined_confidence: float = 0
    tilt: float = 0

    @classmethod
    def from_candidates(cls, image: LazyImage, candidates: list[Detection], quarter_turns: int) -> "_RotationResult":
        detections = _verify_candidates(image, candidates)
        if not detections:
            return cls(detections)
        best = detections[0]
        scan_confidences = (candidate.confidence for candidate in candidates if candidate.is_same_face(best))
        scan_confidence = max(scan_confidences, default=_MIN_CANDIDATE_CONFIDENCE)
        tilt = abs(cmath.phase(fit_alignment_transform(best.landmarks).step / 1j**quarter_turns))
        return cls(detections, scan_confidence, best.confidence, tilt)

    @property
    def score(self) -> float:
        """The refinement alone can rate a profile higher on its side than upright, but the scan rarely agrees."""
        return (self.scan_confidence + self.refined_confidence) / 2 - _TILT_PENALTY * self.tilt

    def is_better_than(self, other: "_RotationResult") -> bool:
        """Return whether this beats ``other`` by a margin, since most images are upright."""
        if self.refined_confidence < max(HIGH_CONFIDENCE, other.refined_confidence):
            return False
        # A small face has a low scan confidence in any rotation, so a conclusive refinement suffices.
        is_conclusive = self.refined_confidence - _TILT_PENALTY * self.tilt >= _UPRIGHT_CONFIDENCE
        if is_conclusive and self.refined_confidence >= other.refined_confidence + _MIN_CONFIDENCE_GAIN:
            return True
        return self.score >= other.score + _MIN_SCORE_GAIN


def detect_multiscale(image: LazyImage, thread_count: int = 1, try_rotations: bool = True) -> list[Detection]:
    """Return the faces of ``image`` in its coordinates, by descending confidence.

    With ``try_rotations``, an image that has no clearly upright face is also scanned at 90, 270 and 180 degrees.
    """
    pyramid = _build_pyramid(image)
    candidates = _scan_views(image, pyramid, thread_count)
    detections = _verify_candidates(image, candidates)
    if _get_top_confidence(detections) >= _UPRIGHT_CONFIDENCE:
        return detections
    padded_view = _build_padded_view(image)
    candidates += _scan_views(image, [padded_view], thread_count)
    upright = _RotationResult.from_candidates(image, candidates, 0)
    if upright.refined_confidence >= _UPRIGHT_CONFIDENCE or not try_rotations:
        return upright.detections
    better_rotations = []
    for quarter_turns in (1, 3, 2):
        views = [_rotate_view(view, quarter_turns) for view in (*pyramid, padded_view)]
        rotated = _RotationResult.from_candidates(image, _scan_views(image, views, thread_count), quarter_turns)
        if rotated.is_better_than(upright):
            if rotated.refined_confidence >= _UPRIGHT_CONFIDENCE:
                return rotated.detections
            better_rotations.append(rotated)
    return max(better_rotations, key=lambda rotation: rotation.score, default=upright).detections


def compute_scan_step(pixel_count: int) -> int:
    """Return the power of two by which an image is reduced for the finest level of its pyramid."""
    return 2 ** max(0, math.ceil(math.log(pixel_count / _MAX_SCAN_PIXELS, 4)))


def _get_top_confidence(sorted_detections: list[Detection]) -> float:
    return sorted_detections[0].confidence if sorted_detections else 0


def _build_pyramid(image: LazyImage) -> list[ScaledView]:
    """Return views from ``_MAX_SCAN_PIXELS`` down, each reduced by 4, until no face is too large for the detector."""
    step = compute_scan_step(image.pixel_count)
    level = image.get_reduced_image(step)
    pyramid = [(np.asarray(level), SimilarityTransform(0, step))]
    while min(level.size) > _MAX_DETECTABLE_FACE_SIDE:
        level = level.reduce(4)
        step *= 4
        pyramid.append((np.asarray(level), SimilarityTransform(0, step)))
    return pyramid


def _build_padded_view(image: LazyImage) -> ScaledView:
    """Return the whole image with a border, without which the detector misses a face that fills the image."""
    step = _REFINEMENT_STEP_FACTOR * max(image.size.real, image.size.imag) / _REFINEMENT_SIDE
    transform = SimilarityTransform.from_center(image.size / 2, step, _REFINEMENT_SIDE)
    return image.warp_region(transform, _REFINEMENT_SIDE), transform


def _rotate_view(view: ScaledView, quarter_turns: int) -> ScaledView:
    """Rotate ``view`` counterclockwise, and update its transform."""
    pixels, (origin, step) = view
    for _ in range(quarter_turns):
        origin = origin + step * pixels.shape[1]
        step = step * 1j
        pixels = np.rot90(pixels)
    return pixels, SimilarityTransform(origin, step)


def _scan_views(image: LazyImage, views: list[ScaledView], thread_count: int) -> list[Detection]:
    """Return the candidate faces in ``views``, in the coordinates of ``image``.

    A face that is tiny in a reduced view has a low confidence. It is refined here, at the current resolution, so that
    a false positive does not cause the image to be decoded again.
    """
    candidates = []
    for pixels, transform in views:
        min_confidence = _MIN_TINY_FACE_CONFIDENCE if abs(transform.step) > 1 else _MIN_CANDIDATE_CONFIDENCE
        for detection in detect_faces(pixels, min_confidence, thread_count):
            if detection.confidence >= _MIN_CANDIDATE_CONFIDENCE:
                candidates.append(detection.to_image_coordinates(transform))
            elif detection.size.imag < _MAX_TINY_FACE_HEIGHT:
                refined = _refine_detection(image, detection.to_image_coordinates(transform))
                if refined.confidence >= HIGH_CONFIDENCE:
                    candidates.append(refined)
    return candidates


def _verify_candidates(image: LazyImage, candidates: list[Detection]) -> list[Detection]:
    """Refine ``candidates``, and return the distinct ones that remain confident, by descending confidence."""
    candidates = suppress_duplicates(candidates)
    if candidates:
        min_crop_step = min(abs(fit_alignment_transform(candidate.landmarks).step) for candidate in candidates)
        image.decode_at_scale(_MAX_UPSAMPLING * min_crop_step)
    detections = suppress_duplicates(_refine_detection(image, candidate) for candidate in candidates)
    has_confident_detection = _get_top_confidence(detections) >= HIGH_CONFIDENCE
    min_confidence = HIGH_CONFIDENCE if has_confident_detection else _MIN_FALLBACK_CONFIDENCE
    return [detection for detection in detections if detection.confidence >= min_confidence]


def _refine_detection(image: LazyImage, detection: Detection) -> Detection:
    """Detect the face again in an aligned view until its tilt converges, since the detector underestimates tilt."""
    origin, step = fit_alignment_transform(detection.landmarks)
    for _ in range(_MAX_REFINEMENT_ITERATIONS):
        center = origin + step * FACE_CENTER
        transform = SimilarityTransform.from_center(center, step * _REFINEMENT_STEP_FACTOR, _REFINEMENT_SIDE)
        detection = _detect_with_mirror(image, transform, detection)
        origin, step = fit_alignment_transform(detection.landmarks)
        if abs(cmath.phase(step / transform.step)) < _TILT_TOLERANCE:
            break
    return detection


def _detect_with_mirror(image: LazyImage, transform: SimilarityTransform, target: Detection) -> Detection:
    """Return the mean detection of ``target`` in the view of ``transform`` and in its mirror image.

    One inference covers both, side by side. If neither matches, return ``target`` with zero confidence.
    """
    pixels = image.warp_region(transform, _REFINEMENT_SIDE, approximate=True)
    matches = []
    for detection in detect_faces(np.concatenate([pixels, pixels[:, ::-1]], axis=1), _MIN_CANDIDATE_CONFIDENCE):
        is_in_original = detection.center.real < _REFINEMENT_SIDE
        view_detection = detection if is_in_original else detection.mirror_horizontally(2 * _REFINEMENT_SIDE)
        image_detection = view_detection.to_image_coordinates(transform)
        if image_detection.is_same_face(target):
            matches.append(image_detection)
    if not matches:
        return target._replace(confidence=0)
    best_matches = matches[:2]
    return best_matches[0].merge_with(best_matches[-1])
