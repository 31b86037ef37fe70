"""Decoding and resizing images with `CropResizer`."""

import io
import struct

import numpy as np
import pytest
from image_files import encode_heic, encode_image, encode_with_orientation
from PIL import Image
from processes import measure_command_peak

import bigface as bf
from bigface.photos.crop_resizer import CropResizer, choose_crop_size, parse_size
from bigface.photos.decoding import ImageDecodeError, as_photo, read_upright_size


def encode_tiff(size, data, bit_depth, photometric=1):
    """Return an uncompressed TIFF, for bit depths and photometric interpretations that Pillow does not write."""
    tags = {256: size[0], 257: size[1], 258: bit_depth, 262: photometric, 273: 8, 278: size[1], 279: len(data)}
    tags = dict(sorted({**tags, 277: 3 if photometric == 2 else 1}.items()))
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 8 + len(data)) + data + struct.pack("<H", len(tags)) + entries + bytes(4)


def encode_in_all_formats(face):
    """Return files, by description, that should all decode to the gray image ``face``."""
    pixels = np.asarray(face)
    (width, height) = face.size
    palette_image = Image.frombytes("P", face.size, (255 - pixels).tobytes())
    palette_image.putpalette([255 - index for index in range(256) for _ in "rgb"])
    wide_image = Image.new("L", (2 * width, height))
    wide_image.paste(face, (width // 2, 0))
    image_16_bit = Image.fromarray(pixels.astype(np.uint16) * 257)
    pixels_12_bit = np.rint(pixels * (4095 / 255)).astype(np.uint16)
    packed_12_bit = np.packbits(np.unpackbits(pixels_12_bit.astype(">u2").view(np.uint8)).reshape(-1, 16)[:, 4:])
    return {
        "HEIC": encode_heic(face.convert("RGB")),
        "12-bit": encode_tiff(face.size, packed_12_bit.tobytes(), 12),
        "12 bits of 16": encode_image(Image.fromarray(pixels_12_bit)),
        "white is zero": encode_tiff(face.size, (~np.asarray(image_16_bit)).tobytes(), 16, photometric=0),
        "uint32": encode_tiff(face.size, (pixels.astype("<u4") * 0x01010101).tobytes(), 32),
        **{
            f"int32 x {factor}": encode_image(Image.fromarray(pixels.astype(np.int32) * factor), "TIFF")
            for factor in (1, 257, 8421504)
        },
        "LAB": encode_image(face.convert("RGB").convert("LAB"), "TIFF"),
        **{
            f"malformed EXIF {number} {image_format}": encode_image(
                face, image_format, quality=95, exif=b"Exif\0\0" + exif_block
            )
            for number, exif_block in enumerate([b"junk" * 9, b"II*\0\x08\0\0\0\xff\xff\x12\x01", b"MM"])
            for image_format in ("JPEG", "PNG", "WEBP")
        },
        **{
            image_format: encode_image(face, image_format)
            for image_format in ("PNG", "BMP", "GIF", "TIFF", "PPM", "JPEG2000")
        },
        **{
            image_format: encode_image(face.convert("RGB"), image_format, quality=95)
            for image_format in ("JPEG", "WEBP", "AVIF")
        },
        **{
            f"16-bit {image_format}": encode_image(image_16_bit, image_format)
            for image_format in ("PNG", "TIFF", "PPM")
        },
        **{
            f"{image_format} orientation {orientation}": encode_with_orientation(face, orientation, image_format)
            for orientation in range(2, 9)
            for image_format in ("JPEG", "PNG", "TIFF", "WEBP")
        },
        "float 0..1": encode_image(Image.fromarray(pixels / np.float32(255)), "TIFF"),
        "float 0..255": encode_image(face.convert("F"), "TIFF"),
        "palette": encode_image(palette_image),
        "alpha": encode_image(face.convert("RGBA")),
        "gray and alpha": encode_image(face.convert("LA")),
        "CMYK": encode_image(face.convert("RGB").convert("CMYK"), "JPEG", quality=95),
        "progressive": encode_image(face, "JPEG", quality=95, progressive=True),
        "large": encode_image(face.resize((9 * width, 9 * height), Image.Resampling.LANCZOS), "JPEG", quality=95),
        "large with orientation": encode_with_orientation(
            face.resize((5 * width, 5 * height), Image.Resampling.LANCZOS), 6, "JPEG"
        ),
        "wider": encode_image(wide_image),
    }


def measure_max_decoding_error(face, directory):
    """Ingest every encoding of ``face``, and return the largest mean absolute error with its file name."""
    (directory / "photos/a").mkdir(parents=True)
    for number, (name, data) in enumerate(encode_in_all_formats(face).items()):
        suffix = ("", ".JPG", ".Png")[number % 3]
        (directory / "photos/a" / (name.replace(".", "") + suffix)).write_bytes(data)
    faces = bf.ingest(directory / "photos", directory / "faces", size=face.size)
    assert len(faces) == len(encode_in_all_formats(face))
    errors = abs(faces.images.compute() - np.asarray(face, float)).mean(axis=(1, 2))
    return max(zip(errors, faces.column("file"), strict=True))


@pytest.mark.filterwarnings("error::UserWarning")
def test_every_encoding_of_a_synthetic_face_decodes_alike(tmp_path):
    error, name = measure_max_decoding_error(Image.fromarray(bf.synthetic_faces(1, 1, size=(92, 112))[0][0]), tmp_path)
    assert error < 3, name


def test_every_encoding_of_a_real_face_decodes_alike(data, tmp_path):
    with Image.open(data / "orl/s1/1.pgm") as face:
        error, name = measure_max_decoding_error(face.copy(), tmp_path)
    print(f"worst: {name}, {error:.2f} gray levels")
    assert error < 3, name


def test_every_input_type_gives_the_same_pixels(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (30, 20, 3), np.uint8)
    data = encode_with_orientation(Image.fromarray(pixels), 6, "PNG")
    path = tmp_path / "a.png"
    path.write_bytes(data)
    loaded = Image.open(path)
    loaded.load()
    arrays = [pixels, pixels / 255, pixels.astype(int), pixels.astype(np.uint16) * 257, pixels[::-1].copy()[::-1]]
    resizer = CropResizer((8, 8), colour=True)
    with path.open("rb") as file:
        for source in [path, str(path), bytearray(data), file, file, Image.open(path), loaded, *arrays]:
            assert read_upright_size(as_photo(source)) == (20, 30)
            # A file's orientation is applied after resizing, which changes the rounding.
            np.testing.assert_allclose(
                resizer.decode_image(as_photo(source)), resizer.decode_image(data).astype(int), atol=1
            )


def test_unloaded_pil_jpeg_is_read_from_its_file_and_not_modified():
    data = encode_image(Image.effect_noise((400, 400), 50).convert("RGB"), "JPEG")
    image = Image.open(io.BytesIO(data))
    resizer = CropResizer((32, 32))
    np.testing.assert_array_equal(resizer.decode_image(as_photo(image)), resizer.decode_image(data))
    assert np.asarray(image).shape == (400, 400, 3)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (np.zeros((3, 20, 20), np.uint8), "height x width x 3"),
        (np.full((4, 4), np.nan), "values from nan"),
        (np.full((4, 4), -200.0), "values from -200"),
        (io.StringIO("text"), '"rb"'),
        (b"", "is empty"),
        (b"\0\0\0\x18ftypheic" + bytes(40), "damaged"),
        (7, "of type int"),
    ],
)
def test_invalid_input_raises_a_specific_decode_error(source, message):
    with pytest.raises(ImageDecodeError, match=message):
        CropResizer((8, 8)).decode_image(as_photo(source))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("image_format", ["JPEG", "TIFF"])
def test_108_megapixels_decode_without_a_warning(image_format):
    assert (
        CropResizer((8, 8)).decode_image(encode_image(Image.new("L", (12_000, 9_000), 128), image_format)) == 128
    ).all()


@pytest.mark.parametrize("image_format", ["RGBA PNG", "16-bit TIFF"])
def test_24_megapixel_images_are_ingested_within_600_megabytes(image_format, lfw, tmp_path):
    image = Image.new("RGBA", (6000, 4000))
    image.paste(Image.open(min(lfw.glob("*/*"))).resize((900, 900)), (2000, 900))
    if image_format == "RGBA PNG":
        data = encode_image(image, compress_level=0)
    else:
        data = encode_tiff(image.size, (np.asarray(image)[..., :3] * np.uint16(257)).tobytes(), 16, photometric=2)
    directory = tmp_path / "photos/ann"
    directory.mkdir(parents=True)
    (directory / "0").write_bytes(data)
    for number in (1, 2, 3):
        (directory / str(number)).hardlink_to(directory / "0")
    assert measure_command_peak("ingest", directory.parent, tmp_path / "faces", "--memory", "600MB") < 600e6
    assert len(bf.FaceSet.open(tmp_path / "faces")) == 4


def test_transparent_pixels_become_white():
    pixels = np.random.default_rng(0).integers(0, 256, (8, 8, 4), np.uint8) * np.uint8([1, 1, 1, 0])
    assert (CropResizer((8, 8)).decode_image(encode_image(Image.fromarray(pixels))) == 255).all()


def test_color_resizer_preserves_rgb_pixels():
    pixels = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
    np.testing.assert_array_equal(
        CropResizer((8, 6), colour=True).decode_image(encode_image(Image.fromarray(pixels))), pixels
    )


def test_fit_modes_crop_pad_and_stretch():
    stripes = encode_image(Image.fromarray(np.repeat(np.uint8([[50, 150, 250]]), 30, axis=1).repeat(30, axis=0)))
    crop, pad, stretch = (CropResizer((9, 9), fit=fit).decode_image(stripes) for fit in ("crop", "pad", "stretch"))
    assert abs(crop[:, 2:-2] - 150.0).max() < 2
    assert (pad[0] == 0).all()
    assert pad[4, [0, 8]].tolist() == stretch[0, [0, 8]].tolist() == [50, 250]


def test_crop_sizes_are_chosen_and_parsed():
    assert choose_crop_size([(92, 112)] * 3) == (92, 112)
    assert choose_crop_size([(3000, 4000)] * 3) == (96, 128)
    assert choose_crop_size([(40, 50), (80, 100), (90, 60)]) == (72, 90)
    assert [parse_size(size) for size in ("92X112", " 92 x 112", (92, 112), 64)] == [(92, 112)] * 3 + [(64, 64)]
    for size in ("big", "0x5", (1, 2, 3), 1.5, 10**5):
        with pytest.raises(bf.InputError, match="92x112"):
            parse_size(size)


@pytest.mark.parametrize("side", [11_500, 30_000])
def test_oversized_image_is_rejected_from_its_header(side):
    with pytest.raises(ImageDecodeError, match="more than 120 megapixels"):
        CropResizer((8, 8)).decode_image(f"P5 {side} {side} 255\n".encode())


def test_formats_that_run_external_programs_are_rejected():
    with pytest.raises(ImageDecodeError, match="format that cannot be read"):
        CropResizer((8, 8)).decode_image(encode_image(Image.new("L", (8, 8)), "EPS"))
