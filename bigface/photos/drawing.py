"""Drawing a box and a label on each face of an image."""

import math
from collections.abc import Iterable, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from bigface.photos.decoding import ImageInput
from bigface.photos.lazy_image import LazyImage

_IDENTIFIED_COLOR = "#00753a"
_UNKNOWN_COLOR = "#b3261e"
_MAX_LABEL_LENGTH = 40
_MAX_FULL_SIZE_PIXELS = 25_000_000
_MAX_REDUCED_PIXELS = 7_000_000
"""A larger image than ``_MAX_FULL_SIZE_PIXELS`` is halved until it has at most this many, to bound memory."""


def draw_labeled_boxes(image: ImageInput, labeled_boxes: Iterable[tuple[Sequence[int], str | None]]) -> Image.Image:
    """Return an upright RGB copy of ``image``, without its metadata, on which ``labeled_boxes`` are drawn.

    Each item is a box (left, top, right, bottom) and its label, which is None for an unknown face.
    """
    lazy_image = LazyImage(image)
    reduction = 1
    if lazy_image.pixel_count > _MAX_FULL_SIZE_PIXELS:
        reduction = 2 ** math.ceil(math.log(lazy_image.pixel_count / _MAX_REDUCED_PIXELS, 4))
    output = lazy_image.get_reduced_image(reduction)
    if output is image:
        output = output.copy()
    output.info = {}
    canvas = ImageDraw.Draw(output)
    font = _load_font(max(11, max(output.size) // 60))
    line_width = max(2, max(output.size) // 400)
    for box, label in labeled_boxes:
        left, top, right, bottom = (edge // reduction for edge in box)
        color = _UNKNOWN_COLOR if label is None else _IDENTIFIED_COLOR
        text = "stranger" if label is None else _format_label(label)
        canvas.rectangle((left, top, right, bottom), outline=color, width=line_width)
        text_width = font.getlength(text) + 2 * line_width
        text_height = sum(font.getmetrics()) + line_width
        text_left = max(0, min(left, output.width - text_width))
        text_top = max(0, top - text_height)
        canvas.rectangle((text_left, text_top, text_left + text_width, text_top + text_height), color)
        canvas.text((text_left + line_width, text_top), text, "white", font)
    return output


def _format_label(label: object) -> str:
    """Return ``label`` as one printable line of at most ``_MAX_LABEL_LENGTH`` characters."""
    prefix = str(label)[: _MAX_LABEL_LENGTH + 1]
    text = "".join(character if character.isprintable() else " " for character in prefix)
    return text if len(text) <= _MAX_LABEL_LENGTH else text[: _MAX_LABEL_LENGTH - 1] + "\N{HORIZONTAL ELLIPSIS}"


@cache
def _load_font(size: int) -> ImageFont.FreeTypeFont:
    """Load Matplotlib's DejaVu Sans, which covers far more scripts than Pillow's font, without the slow import."""
    matplotlib_spec = find_spec("matplotlib")
    assert matplotlib_spec and matplotlib_spec.origin
    return ImageFont.truetype(Path(matplotlib_spec.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf", size)
