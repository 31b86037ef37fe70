"""Estimating from an image's header how much memory its decoding takes."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageMode

from bigface.photos.decoding import ImageInput, Size, can_draft_jpeg, open_image, translate_decode_errors

JPEG_REDUCTIONS = (1, 2, 4, 8)
"""A JPEG can be decoded directly to these fractions of its width and height."""

# Measured peaks. These decoders hold their own copies of the image beside Pillow's.
_BYTES_PER_PIXEL = {"AVIF": 12, "HEIF": 12, "JPEG2000": 20, "WEBP": 17}


class DecodingPlan(NamedTuple):
    """The resolution at which an image is decoded, and the memory that this takes."""

    peak_bytes: int
    """The peak memory, in addition to the encoded image."""
    min_reduction: int = 1
    """The smallest of `JPEG_REDUCTIONS` that stays within ``peak_bytes``."""


def plan_decoding(
    image: ImageInput, max_bytes: float, get_max_reduction: Callable[[Size], int], converts_to_rgb: bool = False
) -> DecodingPlan:
    """Return the finest decoding that fits in ``max_bytes`` or, if none does, the one with the lowest peak.

    ``get_max_reduction`` gives the coarsest reduction that the caller can use for an image of a given size.
    ``converts_to_rgb`` is for a caller that converts the whole image at once.
    """
    if isinstance(image, np.ndarray):
        return DecodingPlan(4 * math.prod(image.shape[:2]))
    with translate_decode_errors():
        pil_image = open_image(image)
    pixel_bytes = _estimate_bytes_per_pixel(pil_image)
    if converts_to_rgb and pil_image.mode != "RGB":
        pixel_bytes += 3
    image_bytes = pixel_bytes * pil_image.width * pil_image.height
    if not can_draft_jpeg(pil_image, image):
        return DecodingPlan(int(image_bytes))
    coefficient_bytes = _estimate_coefficient_bytes(pil_image)
    plans = [
        DecodingPlan(int(coefficient_bytes + image_bytes / reduction**2), reduction)
        for reduction in JPEG_REDUCTIONS
        if reduction <= get_max_reduction(pil_image.size)
    ]
    return next((plan for plan in plans if plan.peak_bytes <= max_bytes), plans[-1])


def _estimate_bytes_per_pixel(pil_image: Image.Image) -> float:
    if pil_image.format in _BYTES_PER_PIXEL:
        return _BYTES_PER_PIXEL[pil_image.format]
    mode = ImageMode.getmode(pil_image.mode)
    stored_bytes = 4 if len(mode.bands) > 1 else np.dtype(mode.typestr).itemsize
    if pil_image.format == "TIFF":
        # Pillow rotates a TIFF into a second copy, and libtiff may hold a whole compressed image as one strip.
        return stored_bytes * (2 if pil_image.info.get("compression") == "raw" else 2.5)
    return stored_bytes + 1  # For a gray or a reduced copy.


def _estimate_coefficient_bytes(pil_image: Image.Image) -> float:
    """Return the size of libjpeg's buffer for a progressive file: two bytes for each sample, at any reduction."""
    if not pil_image.info.get("progressive"):
        return 0
    sample_counts = [horizontal * vertical for _, horizontal, vertical, _ in pil_image.layer]  # type: ignore[attr-defined]
    return 2 * pil_image.width * pil_image.height * sum(sample_counts) / max(1, *sample_counts)
