"""Synthetic image files for tests."""

import io

import pillow_heif
from PIL import Image

_EXIF_ORIENTATION_TAG = 0x0112
# For each EXIF orientation, the transposition that turns an upright image into the stored pixels.
_STORED_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def encode_image(image, image_format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def encode_heic(image):
    buffer = io.BytesIO()
    pillow_heif.from_pillow(image).save(buffer, quality=90)
    return buffer.getvalue()


def encode_with_orientation(image, orientation, image_format):
    """Encode ``image`` so that it is upright only once the EXIF ``orientation`` is applied."""
    exif = Image.Exif()
    exif[_EXIF_ORIENTATION_TAG] = orientation
    options = {} if image_format == "TIFF" else {"quality": 95}
    return encode_image(image.transpose(_STORED_TRANSPOSITIONS[orientation]), image_format, exif=exif, **options)


def combine_side_by_side(left_image, right_image, left_size=170):
    """Concatenate two 250 x 250 images horizontally. The right one stays larger, and is closer to the center."""
    combined = Image.new("RGB", (left_size + 250, 250))
    combined.paste(left_image.resize((left_size, left_size)), (0, (250 - left_size) // 2))
    combined.paste(right_image, (left_size, 0))
    return combined


def save_images(directory, images_by_path):
    """Save each image under its path relative to ``directory``, and return ``directory``."""
    for relative_path, image in images_by_path.items():
        (directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
        image.save(directory / relative_path)
    return directory
