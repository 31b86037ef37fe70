"""The preprocessor for images that are already cropped to the face.

Ingest and identification share it, so an image gives the same pixels in both.
"""

import math
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from PIL import Image, ImageOps

from bigface.errors import InputError, require_choice
from bigface.linalg.blocks import Array
from bigface.photos.color import is_color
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
from bigface.photos.memory import DecodingPlan, plan_decoding
from bigface.photos.pixels import convert_to_8_bit
from bigface.photos.preprocessor import Preprocessor, ProcessedImage, ProcessingOptions, SampleFormat

MAX_SIDE = 2048
FIT_MODES = ("crop", "pad", "stretch")

_MAX_NATIVE_SIZE_PIXELS = 320 * 320
_MAX_DEFAULT_SIDE = 128
_MAX_SMALL_IMAGE_PIXELS = 1 << 19
"""An image of at most this many pixels is decoded without a memory reservation."""


@dataclass(frozen=True)
class CropResizer(Preprocessor):
    """Decodes each image to upright uint8 pixels of one size."""

    mode: ClassVar[str] = "cropped"

    size: Size
    """The width and height of the output."""
    colour: bool = False
    """Whether the output is RGB. Otherwise it is gray."""
    fit: str = "crop"
    """One of `FIT_MODES`: how an image of another aspect ratio is resized."""

    def __post_init__(self) -> None:
        require_choice("fit", self.fit, FIT_MODES)

    @classmethod
    def from_shape(cls, shape: Sequence[int]) -> "CropResizer | None":
        """Return the resizer whose output has ``shape``, or None if that is not the shape of an image."""
        is_image_shape = len(shape) == 2 or tuple(shape[2:]) == (3,)
        return cls((shape[1], shape[0]), len(shape) == 3) if is_image_shape else None

    @classmethod
    def from_json(cls, entry: dict[str, Any] | None) -> "CropResizer | None":
        return cls(tuple(entry["size"]), entry["colour"], entry["fit"]) if entry else None

    def to_json(self) -> dict[str, Any]:
        return {"size": self.size, "colour": self.colour, "fit": self.fit}

    def to_manifest_entries(self) -> dict[str, Any]:
        return {"loader": self.to_json(), "reader": None}

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the output array."""
        width, height = self.size
        return (height, width, 3) if self.colour else (height, width)

    @property
    def target_size(self) -> Size:
        return self.size

    def get_sample_format(self, keep_pixels: bool = True) -> SampleFormat:
        return SampleFormat(self.shape, "uint8", self, None)

    def plan_decoding(self, image: ImageInput, max_bytes: float) -> DecodingPlan:
        return plan_decoding(image, max_bytes, self.get_max_reduction, converts_to_rgb=self.colour)

    def get_max_reduction(self, image_size: Size) -> int:
        """Return the largest factor by which an image of ``image_size`` can be reduced as it is decoded."""
        return max(1, min(image_size) // max(self.size))

    def decode_image(self, image: ImageInput) -> Array:
        """Decode and resize ``image`` to a uint8 array of `shape`."""
        with translate_decode_errors():
            pixels, _ = self._decode_opened_image(open_image(image), image)
        return pixels

    def resize_image(self, image: Image.Image, orientation: int = 1, extent: Sequence[float] | None = None) -> Array:
        """Resize a decoded image to a uint8 array of `shape`, and apply its EXIF ``orientation``.

        ``extent`` is the width and height of the image's content. It is fractional for a reduced JPEG, whose size is
        rounded up to whole pixels.
        """
        image = convert_to_8_bit(image, self._pil_mode)
        size = orient_size(self.size, orientation)
        width, height = extent or image.size
        if (width, height) != size and self.fit == "pad":
            image = ImageOps.pad(image, size)
        elif (width, height) != size:
            scale = min(width / size[0], height / size[1])
            margins = max(0, width - scale * size[0]) / 2, max(0, height - scale * size[1]) / 2
            left, top = margins if self.fit == "crop" else (0, 0)
            # For downsampling, the Hamming filter is about as sharp as the bicubic one, and has half its support.
            resampling = Image.Resampling.HAMMING if scale > 1 else Image.Resampling.BICUBIC
            image = image.resize(size, resampling, (left, top, width - left, height - top), reducing_gap=3.0)
        # The orientation is applied last, when the image is smallest.
        return np.frombuffer(apply_orientation(image, orientation).tobytes(), np.uint8).reshape(self.shape)

    @property
    def _pil_mode(self) -> str:
        return "RGB" if self.colour else "L"

    def _extract_samples(self, image: ImageInput, options: ProcessingOptions) -> ProcessedImage:
        if small_image := self._decode_if_small(image):
            small_image.is_color = options.check_color and is_color(image)
            return small_image
        with options.reserve_memory(image):
            return ProcessedImage(self.decode_image(image))

    def _decode_if_small(self, image: ImageInput) -> ProcessedImage | None:
        """Decode a small image, parsing its header only once. Return None for a large one."""
        with translate_decode_errors():
            pil_image = open_image(image)
            if pil_image.width * pil_image.height > _MAX_SMALL_IMAGE_PIXELS:
                return None
            pixels, upright_size = self._decode_opened_image(pil_image, image)
        return ProcessedImage(pixels, size=upright_size)

    def _decode_opened_image(self, pil_image: Image.Image, source: ImageInput) -> tuple[Array, Size]:
        """Return the resized pixels and the original upright size of ``pil_image``, opened from ``source``."""
        stored_size = pil_image.size
        # Decoding a JPEG directly to gray and to a fraction of its size accounts for most of the speed.
        draft = can_draft_jpeg(pil_image, source) and pil_image.draft(self._pil_mode, (max(self.size),) * 2)
        orientation = load_pixels(pil_image)
        extent = draft[1][2:] if draft else pil_image.size
        return self.resize_image(pil_image, orientation, extent), orient_size(stored_size, orientation)


def parse_size(size: Any) -> Size:
    """Parse ``(width, height)``, a string such as ``"92x112"``, or one number for a square."""
    try:
        sides = re.split(r"\s*[xX\u00d7,]\s*", size.strip()) if isinstance(size, str) else np.atleast_1d(size).tolist()
        width, height = (int(str(side)) for side in (sides * 2 if len(sides) == 1 else sides))
    except ValueError:
        width = height = 0
    if not (0 < width <= MAX_SIDE and 0 < height <= MAX_SIDE):
        raise InputError(f"size={size!r} is invalid: give a width and height of 1 to {MAX_SIDE}, as in 92x112.")
    return width, height


def choose_crop_size(image_sizes: Sequence[Size]) -> Size:
    """Return the common size of small images, or else the median aspect ratio with a longer side of at most 128."""
    if len(set(image_sizes)) == 1 and math.prod(image_sizes[0]) <= _MAX_NATIVE_SIZE_PIXELS:
        return image_sizes[0]
    sizes_by_aspect_ratio = sorted(image_sizes, key=lambda size: size[0] / size[1])
    width, height = sizes_by_aspect_ratio[(len(image_sizes) - 1) // 2]
    longer_side = min(_MAX_DEFAULT_SIDE, statistics.median_low(map(max, image_sizes)))
    scale = longer_side / max(width, height)
    return max(1, round(width * scale)), max(1, round(height * scale))
