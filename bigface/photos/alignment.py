"""Face alignment to the ArcFace template, and brightness correction of the aligned crop."""

import numpy as np

from bigface.linalg.blocks import Array
from bigface.photos.lazy_image import SimilarityTransform

CROP_SIDE = 112
_ARCFACE = [38.2946 + 51.6963j, 73.5318 + 51.5014j, 56.0252 + 71.7366j, 41.5493 + 92.3655j, 70.7299 + 92.2041j]
TEMPLATE = np.array(_ARCFACE) + (0.5 + 0.5j)  # ArcFace's origin is the center of the first pixel.
"""The landmarks of an aligned crop: the eyes, the nose tip and the mouth corners, each pair from left to right."""
FACE_CENTER = 56 + 60j
"""The center of the detector's box in an aligned crop."""
FACE_SIZE = 84 + 110j
"""The width and height of the detector's box in an aligned crop."""

_TEMPLATE_CENTROID = complex(TEMPLATE.mean())
_DARK_MEAN_LEVEL = 30
"""A face whose mean gray level is at most this gets the full brightness correction."""
_BRIGHT_MEAN_LEVEL = 70
"""A face whose mean gray level is at least this is unchanged. Fewer than 1% of faces in news images are darker."""


def fit_alignment_transform(landmarks: Array) -> SimilarityTransform:
    """Return the least-squares transform from `TEMPLATE` to ``landmarks``, which are 5 complex image coordinates."""
    centroid = complex(landmarks.sum()) / len(landmarks)
    centered = landmarks - centroid
    step = complex(np.vdot(centered, centered) / np.vdot(centered, TEMPLATE))
    return SimilarityTransform(centroid - step * _TEMPLATE_CENTROID, step)


def is_blank(crop: Array) -> bool:
    """Return whether an aligned crop is uniform between the eyes and the mouth, as a redacted face is."""
    levels = np.sort(crop[46:98:2, 36:76:2, 1], axis=None).tolist()
    first_decile = levels[len(levels) // 10]
    last_decile = levels[-len(levels) // 10]
    # JPEG artifacts span one or two gray levels. The darkest real faces span three.
    return last_decile - first_decile <= 1 + last_decile // 64


def brighten_crop(crop: Array) -> Array:
    """Stretch the contrast of a dark aligned crop and correct its gamma, since networks are trained on lit faces."""
    mean_level = crop[32:108:2, 22:90:2].mean()
    strength = min(1, (_BRIGHT_MEAN_LEVEL - mean_level) / (_BRIGHT_MEAN_LEVEL - _DARK_MEAN_LEVEL))
    if strength <= 0:
        return crop
    levels = np.arange(256)
    corrected_levels = 255 * np.minimum(1, levels / max(1, crop.max())) ** 0.6
    lookup_table = np.rint(levels + strength * (corrected_levels - levels)).astype(np.uint8)
    return lookup_table[crop]
