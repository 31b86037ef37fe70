"""Conversion of pixels of any bit depth, color space and transparency to opaque 8-bit ones.

Large images are converted one strip at a time, which avoids a second full-size copy.
"""

from collections.abc import Callable, Iterator

import numpy as np
from PIL import ExifTags, Image

from bigface.errors import InputError
from bigface.linalg.blocks import Array

_STRIP_PIXELS = 1 << 19
_BIT_DEPTHS = (8, 10, 12, 16, 24, 31, 32)
_MAX_UNDERSHOOT = 0.15
"""Resampling a float image leaves negative values, of up to this fraction of its maximum."""
_TIFF_WHITE_IS_ZERO = 0
_TIFF_UNSIGNED_FORMAT = (1,)

Region = tuple[int, int, int, int]
"""Left, top, right and bottom."""


class ImageDecodeError(InputError):
    """An image cannot be decoded. The message is a predicate that follows the file's name, such as "is empty"."""


def iter_strips(region: Region, height_multiple: int = 1) -> Iterator[Region]:
    """Split ``region`` into horizontal strips. Each height but the last is a multiple of ``height_multiple``."""
    left, top, right, bottom = region
    strip_height = max(1, _STRIP_PIXELS // (right - left) // height_multiple) * height_multiple
    return ((left, row, right, min(row + strip_height, bottom)) for row in range(top, bottom, strip_height))


def convert_to_8_bit(image: Image.Image, mode: str) -> Image.Image:
    """Convert ``image`` to ``mode``, "L" or "RGB", on a white background.

    Pillow's ``convert`` alone would clip images of a higher bit depth, and ignore alpha.
    """
    if image.mode == mode and not image.has_transparency_data:
        return image
    convert_region = make_region_converter(image, mode)
    converted = Image.new(mode, image.size)
    for strip in iter_strips((0, 0, *image.size)):
        converted.paste(convert_region(strip), strip)
    return converted


def make_region_converter(image: Image.Image, mode: str) -> Callable[[Region], Image.Image]:
    """Return a function that computes any region of ``convert_to_8_bit(image, mode)``."""
    reduce_depth = _make_depth_converter(image) if image.mode[0] in "IF" else None

    def convert_region(region: Region) -> Image.Image:
        patch = image.crop(region)
        if reduce_depth:
            patch = Image.fromarray(reduce_depth(np.asarray(patch)))
        elif patch.has_transparency_data:
            patch = Image.alpha_composite(Image.new("RGBA", patch.size, "white"), patch.convert("RGBA"))
        elif patch.mode == "LAB":
            patch = patch.convert("RGB")
        return patch if patch.mode == mode else patch.convert(mode)

    return convert_region


def convert_array_to_image(array: Array) -> Image.Image:
    """Convert gray, RGB or RGBA pixels of any numeric dtype to an 8-bit image. The white level is inferred."""
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)) or not array.size or array.dtype.kind not in "uif":
        raise ImageDecodeError(
            f"is an array of {array.dtype} with shape {array.shape}: give numbers as height x width, "
            "or height x width x 3 for RGB"
        )
    if array.dtype == np.uint8:
        return Image.fromarray(array)
    white_level = _infer_white_level(float(array.min()), float(array.max()), is_float=array.dtype.kind == "f")
    pixels = np.empty(array.shape, np.uint8)
    for _, top, _, bottom in iter_strips((0, 0, array.shape[1], len(array))):
        pixels[top:bottom] = _scale_to_uint8(array[top:bottom], white_level)
    return Image.fromarray(pixels)


def has_pixel_values(array: Array) -> bool:
    """Return whether `convert_array_to_image` can scale ``array``. Centered values, as in embeddings, fail."""
    if array.dtype.kind == "u":
        return True
    min_value = float(array.min())
    max_value = float(array.max())
    return min_value >= -_MAX_UNDERSHOOT * max_value and (array.dtype.kind == "i" or max_value <= 1.5 * 255)


def has_sample_scale(array: Array) -> bool:
    """Return whether the white level of ``array`` is 255, so that `convert_array_to_image` would not scale it."""
    return array.dtype == np.uint8 or _infer_white_level(0, float(array.max()), is_float=array.dtype.kind == "f") == 255


def _make_depth_converter(image: Image.Image) -> Callable[[Array], Array]:
    """Return a function that scales any region of an image in mode I or F to uint8, with one white level."""
    tags = getattr(image, "tag_v2", {})
    bits_per_sample = tags.get(ExifTags.Base.BitsPerSample)
    sample_format = tags.get(ExifTags.Base.SampleFormat, _TIFF_UNSIGNED_FORMAT)
    # Pillow reads unsigned 32-bit samples as signed, and does not invert white-is-zero images of more than 8 bits.
    is_uint32 = bits_per_sample == (32,) and sample_format == _TIFF_UNSIGNED_FORMAT
    is_inverted = tags.get(ExifTags.Base.PhotometricInterpretation) == _TIFF_WHITE_IS_ZERO

    def restore_dtype(samples: Array) -> Array:
        return samples.view(np.uint32) if is_uint32 else samples

    strips = (restore_dtype(np.asarray(image.crop(region))) for region in iter_strips((0, 0, *image.size)))
    extrema = np.array([(strip.min(), strip.max()) for strip in strips], float)
    white_level = _infer_white_level(extrema.min(), extrema.max(), is_float=image.mode == "F")
    if bits_per_sample == (12,):
        white_level = 4095

    def reduce_depth(samples: Array) -> Array:
        pixels = _scale_to_uint8(restore_dtype(samples), white_level)
        return 255 - pixels if is_inverted else pixels

    return reduce_depth


def _infer_white_level(min_value: float, max_value: float, is_float: bool) -> int:
    """Return the value that represents white. Cameras store 10 or 12 bits in 16-bit files without declaring it."""
    if is_float:
        white_level = 1 if max_value <= 1.5 else 255
    else:
        white_level = next((2**bits - 1 for bits in _BIT_DEPTHS if max_value < 2**bits), 255)
    if not (min_value >= -0.5 * white_level and max_value <= 1.5 * white_level):
        raise ImageDecodeError(f"has values from {min_value:g} to {max_value:g}: save it with 8 or 16 bits")
    return white_level


def _scale_to_uint8(samples: Array, white_level: int) -> Array:
    return np.rint(samples.astype(np.float32) * (255 / white_level)).clip(0, 255).astype(np.uint8)
