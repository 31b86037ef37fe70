"""An image that is decoded on demand, at the lowest resolution that suffices.

A point is a complex number ``x + yj``, in pixels from the top left corner of the upright image.
"""

import math
from typing import NamedTuple

import numpy as np
from PIL import Image

from bigface.linalg.blocks import Array
from bigface.photos.decoding import (
    ImageInput,
    Size,
    apply_orientation,
    can_draft_jpeg,
    load_pixels,
    open_image,
    orient_size,
    translate_decode_errors,
)
from bigface.photos.memory import JPEG_REDUCTIONS
from bigface.photos.pixels import Region, iter_strips, make_region_converter


class SimilarityTransform(NamedTuple):
    """The map from a point ``z`` of a view to the point ``origin + step * z`` of the image.

    The modulus of ``step`` is the number of image pixels per view pixel, and its argument is the rotation.
    """

    origin: complex
    step: complex

    @classmethod
    def from_center(cls, center: complex, step: complex, side: int) -> "SimilarityTransform":
        """Return the transform of a square view of ``side`` pixels whose center maps to ``center``."""
        return cls(center - step * side * (0.5 + 0.5j), step)


class LazyImage:
    """Gives upright RGB views of ``image``. A JPEG is always reduced by ``min_reduction`` or more, to bound memory."""

    def __init__(self, image: ImageInput, min_reduction: int = 1) -> None:
        self._min_reduction = min_reduction
        with translate_decode_errors():
            self._image = open_image(image)
        self._stored_size = self._image.size
        self._jpeg_data = image if can_draft_jpeg(self._image, image) else None
        self._reduction = 0  # Zero until the first decoding.

    @property
    def pixel_count(self) -> int:
        return math.prod(self._stored_size)

    @property
    def size(self) -> complex:
        """The upright size at full resolution, as ``width + height j``. Available after the first decoding."""
        return complex(*orient_size(self._stored_size, self._orientation))

    def decode_at_scale(self, step: float) -> None:
        """Decode the image, if necessary again, at a resolution that suffices for ``step`` pixels per view pixel.

        A JPEG decodes several times faster at a fraction of its size.
        """
        step = max(step, self._min_reduction)
        reduction = max(factor for factor in JPEG_REDUCTIONS if factor <= step) if self._jpeg_data else 1
        if 0 < self._reduction <= reduction:
            return
        with translate_decode_errors():
            if self._jpeg_data:
                if self._reduction:
                    self._image = open_image(self._jpeg_data)
                width, height = self._stored_size
                draft = self._image.draft(None, (max(1, width // reduction), max(1, height // reduction)))
                reduction = round(width / draft[1][2]) if draft else 1
            self._orientation = load_pixels(self._image)
            self._convert_region = make_region_converter(self._image, "RGB")
        if not self._jpeg_data:
            self._stored_size = self._image.size
        self._reduction = reduction

    def get_reduced_image(self, reduction: int) -> Image.Image:
        """Return the whole image, downsampled by ``reduction``, which is a power of two."""
        self.decode_at_scale(reduction)
        return self._reduce_region((0, 0, *self._decoded_size), reduction // self._reduction)

    def warp_region(self, transform: SimilarityTransform, side: int, approximate: bool = False) -> Array:
        """Return the view of ``transform`` as uint8 of shape (side, side, 3). It is black outside the image.

        With ``approximate``, downsampling uses nearest-neighbor interpolation, which is faster.
        """
        origin = transform.origin / self._reduction
        step = transform.step / self._reduction
        # Bilinear interpolation reads only four pixels, so a larger region is first reduced with a box filter.
        factor = max(1, int(abs(step)))
        corners = [origin + step * side * corner for corner in (0, 1, 1j, 1 + 1j)]
        width, height = self._decoded_size
        left, right = _compute_padded_bounds([corner.real for corner in corners], factor, width)
        top, bottom = _compute_padded_bounds([corner.imag for corner in corners], factor, height)
        if left >= right or top >= bottom:
            return np.zeros((side, side, 3), np.uint8)
        reduced_region = self._reduce_region((left, top, right, bottom), factor)
        origin = (origin - complex(left, top)) / factor
        step = step / factor
        resampling = Image.Resampling.NEAREST if approximate and abs(step) >= 1 else Image.Resampling.BILINEAR
        matrix = (step.real, -step.imag, origin.real, step.imag, step.real, origin.imag)
        return np.asarray(reduced_region.transform((side, side), Image.Transform.AFFINE, matrix, resampling))

    @property
    def _decoded_size(self) -> Size:
        """The upright size at the current reduction."""
        return orient_size(self._image.size, self._orientation)

    def _reduce_region(self, region: Region, factor: int) -> Image.Image:
        """Return an upright ``region`` of the decoded image in RGB, downsampled by ``factor``."""
        if self._orientation == 1 and self._image.mode == "RGB" and not self._image.has_transparency_data:
            if factor > 1:
                return self._image.reduce(factor, region)
            return self._image if region == (0, 0, *self._image.size) else self._image.crop(region)
        left, top, right, bottom = region
        reduced = Image.new("RGB", (math.ceil((right - left) / factor), math.ceil((bottom - top) / factor)))
        for strip in iter_strips(region, factor):
            strip_image = apply_orientation(self._convert_region(self._to_stored_region(strip)), self._orientation)
            reduced.paste(strip_image.reduce(factor), (0, (strip[1] - top) // factor))
        return reduced

    def _to_stored_region(self, upright_region: Region) -> Region:
        """Map a region through the inverse of the EXIF orientation."""
        left, top, right, bottom = upright_region
        width, height = self._decoded_size
        if self._orientation in (2, 3, 6, 7):
            left, right = width - right, width - left
        if self._orientation in (3, 4, 7, 8):
            top, bottom = height - bottom, height - top
        return (top, left, bottom, right) if self._orientation > 4 else (left, top, right, bottom)


def _compute_padded_bounds(coordinates: list[float], margin: int, limit: int) -> tuple[int, int]:
    """Return the integer interval that contains ``coordinates`` plus ``margin``, clipped to 0..``limit``."""
    return max(0, math.floor(min(coordinates)) - margin), min(limit, math.ceil(max(coordinates)) + margin)
