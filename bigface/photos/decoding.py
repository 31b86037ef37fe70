"""Opening an image from any supported input type, and reading its header."""

import io
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from bigface.photos.pixels import ImageDecodeError as ImageDecodeError
from bigface.photos.pixels import convert_array_to_image

MAX_PIXELS = 120_000_000
MAX_FILE_BYTES = 1 << 30

# Pillow supports dozens more formats, and runs external programs for some of them.
_ALLOWED_FORMATS = ("JPEG", "PNG", "PPM", "BMP", "GIF", "TIFF", "WEBP", "JPEG2000", "AVIF")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs", b"mif1", b"msf1")
_METADATA_KEYS = frozenset({"exif", "xmp", "Raw profile type exif", "XML:com.adobe.xmp"})
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_warning_filter_lock = threading.Lock()

Size = tuple[int, int]
"""Width and height in pixels."""
ImageInput = bytes | Image.Image | np.ndarray
"""The contents of an image file, a PIL image, or an array of gray, RGB or RGBA pixels."""


def as_photo(source: Any) -> ImageInput:
    """Convert a path or an open file to an input of `FaceReader.faces`, without decoding it.

    Parameters
    ----------
    source : path, binary file, bytes-like, PIL.Image.Image or ndarray
        An array has shape (height, width), or (height, width, n_channels) with 1, 3 or 4 channels.

    Returns
    -------
    bytes, PIL.Image.Image or ndarray
        The contents of the file, also for a PIL image that is opened but not loaded. Bytes, arrays and other PIL
        images are returned unchanged.

    Raises
    ------
    InputError
        If ``source`` has another type, is a closed or text file, or is larger than 1 GiB.
    """
    if isinstance(source, str | os.PathLike):
        with Path(source).open("rb") as file:
            return _read_file(file)
    if _is_unloaded_image_file(source):
        # Decoding the file is faster than loading the PIL image, and gives exactly the pixels that its path gives.
        return _read_file(source.fp)
    if isinstance(source, ImageInput):
        return source
    if isinstance(source, bytearray | memoryview):
        return bytes(source)
    if hasattr(source, "read"):
        return _read_file(source)
    raise ImageDecodeError(f"is of type {type(source).__name__}: give a path, bytes, a file, a PIL image or an array")


def require_file_size_limit(file_bytes: int) -> None:
    """Raise `ImageDecodeError` if ``file_bytes`` exceeds `MAX_FILE_BYTES`."""
    if file_bytes > MAX_FILE_BYTES:
        raise ImageDecodeError(f"is larger than {MAX_FILE_BYTES >> 30} GiB: scale it down")


@contextmanager
def translate_decode_errors() -> Iterator[None]:
    """Convert every exception except `MemoryError` to `ImageDecodeError`. Decoders raise many types for bad data."""
    try:
        yield
    except (ImageDecodeError, MemoryError):
        raise
    except Exception as error:
        raise ImageDecodeError(f"is truncated or damaged ({error})") from None


def open_image(image: ImageInput) -> Image.Image:
    """Return ``image`` as a PIL image, and validate its size. For encoded bytes, only the header is parsed."""
    if isinstance(image, np.ndarray):
        return convert_array_to_image(image)
    too_large_message = f"has more than {MAX_PIXELS // 10**6} megapixels: scale it down"
    try:
        pil_image = image if isinstance(image, Image.Image) else _parse_header(image)
    except Image.DecompressionBombError:
        raise ImageDecodeError(too_large_message) from None
    if not 0 < pil_image.width * pil_image.height <= MAX_PIXELS:
        raise ImageDecodeError(too_large_message if all(pil_image.size) else "is empty")
    return pil_image


def can_draft_jpeg(pil_image: Image.Image, source: ImageInput) -> bool:
    """Return whether ``pil_image``, opened from ``source``, may be decoded at a reduced size with ``draft``.

    The caller's own PIL image must not be modified, and the draft of a HEIC file is only its thumbnail.
    """
    return pil_image is not source and pil_image.format in ("JPEG", "MPO")


def load_pixels(image: Image.Image) -> int:
    """Decode the pixels of ``image`` in place, and return the EXIF orientation that remains to be applied."""
    # Some decoders repeat Pillow's size check, which warns.
    exceeds_pillow_limit = image.width * image.height > (Image.MAX_IMAGE_PIXELS or MAX_PIXELS)
    with _suppress_warnings() if exceeds_pillow_limit else nullcontext():
        image.load()
    return _read_orientation(image)


def apply_orientation(image: Image.Image, orientation: int) -> Image.Image:
    """Return the upright version of an image that is stored with the EXIF ``orientation``."""
    return image.transpose(_TRANSPOSE_BY_ORIENTATION[orientation]) if orientation > 1 else image


def orient_size(size: Size, orientation: int) -> Size:
    """Convert between the stored and the upright size: EXIF orientations 5 to 8 swap width and height."""
    return size[::-1] if orientation > 4 else size


def read_upright_size(image: ImageInput) -> Size | None:
    """Return the size of ``image`` after its EXIF orientation is applied, or None if it is unreadable."""
    if isinstance(image, np.ndarray):
        return (image.shape[1], image.shape[0]) if image.ndim in (2, 3) else None
    try:
        pil_image = open_image(image)
        if pil_image.format == "TIFF":  # Pillow has already applied the orientation to its size.
            return pil_image.size
        return orient_size(pil_image.size, _read_orientation(pil_image))
    except Exception:
        return None


def _is_unloaded_image_file(source: Any) -> bool:
    """Return whether ``source`` is a PIL image at its first frame, which has been neither loaded nor drafted."""
    if not isinstance(source, ImageFile.ImageFile):
        return False
    is_unloaded = bool(source.tile and source.fp)
    return is_unloaded and source.format in _ALLOWED_FORMATS and not (source.tell() or source.decoderconfig)


def _read_file(file: Any) -> bytes:
    """Return the contents of an open binary file, from its start if it is seekable."""
    if isinstance(file, io.TextIOBase):
        raise ImageDecodeError('is open as text: open it with "rb"')
    if getattr(file, "closed", False):
        raise ImageDecodeError("is a closed file: pass it while it is open")
    if hasattr(file, "seekable") and file.seekable():
        require_file_size_limit(file.seek(0, os.SEEK_END) or 0)
        file.seek(0)
    return file.read()


class _ZeroCopyBytesIO(io.BytesIO):
    def getbuffer(self) -> memoryview:
        """Return a read-only view. Pillow needs only its length, and a writable view would copy the whole file."""
        return memoryview(self.getvalue())


def _parse_header(data: bytes) -> Image.Image:
    """Open the contents of an image file without decoding its pixels."""
    try:
        with _suppress_warnings():
            return Image.open(_ZeroCopyBytesIO(data), formats=_ALLOWED_FORMATS)
    except UnidentifiedImageError:
        if bytes(data[8:12]) not in _HEIF_BRANDS:
            message = "is damaged or in a format that cannot be read: convert it to JPEG or PNG"
            raise ImageDecodeError(message if len(data) else "is empty") from None
    from pillow_heif import HeifImageFile

    return HeifImageFile(_ZeroCopyBytesIO(data))


def _read_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, from 1 to 8. It is 1 if the tag is absent or invalid."""
    if image.format != "TIFF" and _METADATA_KEYS.isdisjoint(image.info):
        return 1
    try:
        with _suppress_warnings():
            # The PNG override of getexif would decode the whole file, in case its EXIF chunk comes last.
            orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except Exception:  # A malformed EXIF block does not invalidate the pixels.
        return 1
    return orientation if orientation in _TRANSPOSE_BY_ORIENTATION else 1


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    """Ignore Pillow's warnings about malformed EXIF and about sizes within `MAX_PIXELS`. Neither is actionable."""
    with _warning_filter_lock, warnings.catch_warnings(action="ignore"):
        yield
