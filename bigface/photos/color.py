"""Distinguishing color images from gray ones by their content, since gray images are often stored as RGB."""

import numpy as np
from PIL import Image

from bigface.photos.decoding import ImageDecodeError, ImageInput, open_image, translate_decode_errors
from bigface.photos.pixels import convert_to_8_bit

_MIN_CHROMA = 4
"""The threshold on the mean of |R - G| + |B - G|. Lossy codecs leave up to 2 in a gray image; skin has about 50."""


def is_color(image: ImageInput) -> bool:
    """Return whether a small image has chroma. An unreadable image has none, and a gray file is not decoded."""
    try:
        with translate_decode_errors():
            pil_image = open_image(image)
            if Image.getmodebase(pil_image.mode) == "L":
                return False
            pixels = np.asarray(convert_to_8_bit(pil_image, "RGB"))[::2, ::2].astype(np.int16)
    except ImageDecodeError:
        return False
    chroma = 2 * np.abs(pixels[..., ::2] - pixels[..., 1:2]).mean()
    return bool(chroma > _MIN_CHROMA)
