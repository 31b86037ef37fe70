"""Detecting, aligning and describing the faces in one image."""

import io
import json
import pickle
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from image_files import encode_heic, encode_image, encode_with_orientation
from onnx_networks import save_network
from PIL import Image, ImageDraw, ImageOps

import bigface as bf
from bigface.photos.alignment import TEMPLATE, fit_alignment_transform
from bigface.photos.drawing import draw_labeled_boxes
from bigface.photos.lazy_image import LazyImage, SimilarityTransform
from bigface.photos.multiscale_detection import detect_multiscale
from bigface.photos.openvino_session import OpenVinoSession
from bigface.photos.reader import CROP_SHAPE, FaceReader
from bigface.photos.weights import SFACE, WeightsError

READER = FaceReader()


@pytest.fixture(scope="module")
def gallery_images(lfw):
    """Images of twelve identities, each with one face of about 100 pixels."""
    images = (Image.open(min(directory.iterdir())).convert("RGB") for directory in sorted(lfw.iterdir())[:40])
    return [image for image in images if len(READER.detect_faces(image)) == 1][:12]


@pytest.fixture(scope="module")
def identify_faces(gallery_images):
    """A function that returns, for each face of an image, the index of the matching gallery image, or None."""
    gallery = np.array([READER.faces(image)[0].descriptor for image in gallery_images])

    def identify_image(image):
        scores = [gallery @ face.descriptor for face in READER.faces(image)]
        return [int(face_scores.argmax()) if face_scores.max() > 0.6 else None for face_scores in scores]

    return identify_image


def crop_head(gallery_image, side):
    """Crop tightly around the face, and resize so that it is about ``side`` pixels high."""
    return gallery_image.resize((side * 7 // 6,) * 2, Image.Resampling.BICUBIC, (55, 55, 195, 195))


@given(st.complex_numbers(min_magnitude=0.01, max_magnitude=100), st.complex_numbers(max_magnitude=5000))
def test_alignment_recovers_any_similarity_transform(step, origin):
    np.testing.assert_allclose(fit_alignment_transform(origin + step * TEMPLATE), (origin, step), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_views_of_an_exif_oriented_file_equal_upright_views(orientation, monkeypatch):
    monkeypatch.setattr("bigface.photos.pixels._STRIP_PIXELS", 500)
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (83, 61, 3), np.uint8))
    oriented = LazyImage(encode_with_orientation(image.convert("RGBA"), orientation, "PNG"))
    upright = LazyImage(image)
    assert (oriented.get_reduced_image(4).tobytes(), oriented.size) == (
        upright.get_reduced_image(4).tobytes(),
        61 + 83j,
    )
    for transform in (SimilarityTransform(5 + 3j, 0.5 + 0.1j), SimilarityTransform(70 - 9j, 3.2j)):
        np.testing.assert_array_equal(oriented.warp_region(transform, 24), upright.warp_region(transform, 24))


def test_every_input_type_gives_the_same_face(gallery_images):
    (expected,) = READER.faces(gallery_images[0])
    assert expected.box.left < 125 < expected.box.right
    assert (expected.crop.shape, expected.descriptor.dtype) == (CROP_SHAPE, np.float32)
    for image in (
        np.asarray(gallery_images[0]),
        encode_image(gallery_images[0]),
        encode_with_orientation(gallery_images[0], 6, "PNG"),
    ):
        (face,) = READER.faces(image)
        assert face.box == expected.box
        np.testing.assert_array_equal(face.descriptor, expected.descriptor)


TRANSFORMS = {
    "gray": lambda image: image.convert("L"),
    "HEIC": encode_heic,
    "tilted": lambda image: image.rotate(35, Image.Resampling.BILINEAR),
    "tight crop": lambda image: image.crop((80, 75, 170, 185)),
    "thumbnail": lambda image: image.resize((80, 80)),
    **{
        f"rotated {angle}": lambda image, angle=angle: image.crop((0, 30, 250, 220)).rotate(angle, expand=True)
        for angle in (90, 180, 270)
    },
}


@pytest.mark.parametrize("transform_name", TRANSFORMS)
def test_transformed_images_keep_their_identity(transform_name, gallery_images, identify_faces):
    assert [identify_faces(TRANSFORMS[transform_name](image)) for image in gallery_images] == [
        [index] for index in range(12)
    ]


@pytest.mark.parametrize(
    "name", ["403/profile/01", "431/profile/01", "431/profile/04", "465/profile/03", "418/profile/02"]
)
def test_profiles_that_score_higher_when_rotated_are_aligned_upright(name, data, networks):
    with zipfile.ZipFile(data / "profiles.zip") as archive:
        (member,) = (member for member in archive.namelist() if member.endswith(f"{name}.jpg"))
        image = archive.read(member)
    step = fit_alignment_transform(detect_multiscale(LazyImage(image))[0].landmarks).step
    assert abs(np.angle(step, deg=True)) < 45


def test_face_of_2400_pixels_is_identified(gallery_images, identify_faces):
    assert [identify_faces(encode_image(crop_head(image, 2400), "JPEG")) for image in gallery_images[:3]] == [
        [0],
        [1],
        [2],
    ]


@pytest.mark.parametrize("encoding", ["array", "JPEG", "JPEG with EXIF", "rotated 90"])
def test_large_and_small_faces_are_found_in_12_megapixels(encoding, gallery_images, identify_faces):
    image = Image.new("RGB", (4000, 3000), "gray")
    position_by_side = {1500: (1000, 600), 400: (3000, 1300), 100: (300, 2500)}
    for gallery_image, (side, position) in zip(gallery_images, position_by_side.items(), strict=False):
        image.paste(crop_head(gallery_image, side), position)
    encoders = {
        "array": np.asarray,
        "JPEG": lambda image: encode_image(image, "JPEG"),
        "JPEG with EXIF": lambda image: encode_with_orientation(image, 6, "JPEG"),
        "rotated 90": lambda image: encode_image(image.rotate(90, expand=True), "JPEG"),
    }
    source = encoders[encoding](image)
    assert identify_faces(source) == [0, 1, 2]
    left, top, right, bottom = READER.detect_faces(source)[2].box
    x, y = (2558, 4000 - 358) if encoding == "rotated 90" else (358, 2558)
    assert x - 80 < left < x < right < x + 80
    assert y - 80 < top < y < bottom < y + 80


def test_faces_that_are_tiny_in_the_pyramid_are_found(gallery_images, identify_faces):
    image = Image.new("RGB", (4000, 3000), "gray")
    for index, gallery_image in enumerate(gallery_images):
        image.paste(crop_head(gallery_image, 80), (200 + 301 * index, 200 + 203 * index))
    assert sorted(identify_faces(encode_image(image, "JPEG"))) == list(range(12))


def test_overlapping_faces_are_both_found(gallery_images, identify_faces):
    image = Image.new("RGB", (320, 250), "gray")
    image.paste(gallery_images[0], (70, 0))
    image.paste(gallery_images[1].crop((0, 0, 168, 250)), (-5, 0))
    assert set(identify_faces(image)) == {0, 1}


def redact_face(image, box):
    image = image.convert("RGB")
    ImageDraw.Draw(image).ellipse(box, "gray")
    return encode_image(image, "JPEG")


def generate_noise(size):
    return np.random.default_rng(0).integers(0, 256, size[::-1], np.uint8)


def test_redacted_blank_and_noise_images_have_no_face(gallery_images):
    images = [redact_face(image, READER.detect_faces(image)[0].box) for image in gallery_images]
    images += [Image.new("RGB", size, "white") for size in ((1, 1), (640, 480), (3, 40_000))]
    assert not any(map(READER.faces, [*images, generate_noise((250, 250))]))


def read_zip_members(archive, step):
    """Return the contents of every ``step``-th member of a zip archive."""
    with zipfile.ZipFile(archive) as files:
        return [files.read(name) for name in files.namelist()[::step]]


@pytest.mark.parametrize(("name", "step"), [("pie.zip", 23), ("hard-light.zip", 1)])
def test_fixed_landmarks_find_every_registered_crop_and_no_blank(name, step, data, gallery_images):
    crops = read_zip_members(data / name, step)
    reader = READER.fit_to_images([b"damaged", *crops[::8]])
    assert reader.registration.is_rigid
    assert not all(map(READER.detect_faces, crops))
    assert all(len(reader.detect_faces(crop)) == 1 for crop in crops)
    redacted = redact_face(Image.open(io.BytesIO(crops[0])), (0, 0, *reader.size))
    assert not any(map(reader.detect_faces, [redacted, Image.new("L", reader.size), generate_noise(reader.size)]))
    assert reader.detect_faces(gallery_images[0])[0].box == READER.detect_faces(gallery_images[0])[0].box
    assert reader.signature == READER.signature
    assert FaceReader.from_json(json.loads(json.dumps(reader.to_json()))) == reader
    assert pickle.loads(pickle.dumps(reader)) == reader


def test_fixed_landmarks_of_dark_crops_come_from_their_mean(data, networks):
    dark_crops = [crop for crop in read_zip_members(data / "hard-light.zip", 4) if not READER.detect_faces(crop)]
    assert all(map(READER.fit_to_images(dark_crops).detect_faces, dark_crops))


def test_fixed_landmarks_apply_only_to_tight_registered_crops(data, gallery_images):
    crops = [path.read_bytes() for path in sorted(data.glob("orl/*/[12].pgm"))]
    reader = READER.fit_to_images(crops)
    assert not reader.registration.is_rigid
    np.testing.assert_array_equal(reader.detect_faces(crops[0])[0].crop, READER.detect_faces(crops[0])[0].crop)
    assert READER.fit_to_images(gallery_images) is READER
    assert READER.fit_to_images([generate_noise((32, 32))] * 12).registration is None
    assert READER.fit_to_images([image.resize((150, 150)) for image in gallery_images]).registration is None


def test_int8_descriptors_match_the_float_network(gallery_images, monkeypatch):
    crops = [READER.detect_faces(image)[0].crop for image in gallery_images]
    descriptors = READER.compute_descriptors(crops, unmodified=True)
    monkeypatch.setenv("BIGFACE_BFLOAT16", "0")
    float_descriptors = np.concatenate(OpenVinoSession(SFACE.resolve_path, (112, 112)).run_batch(crops))
    assert np.min((descriptors * float_descriptors).sum(axis=1) / np.linalg.norm(float_descriptors, axis=1)) > 0.995


def test_brightening_reduces_the_error_of_dark_faces(gallery_images):
    bright_crops = np.array([READER.detect_faces(image)[0].crop for image in gallery_images])
    expected = READER.compute_descriptors(bright_crops)
    brightened_similarities = (READER.compute_descriptors(bright_crops // 10) * expected).sum(axis=1)
    baseline_similarities = (READER.compute_descriptors(bright_crops // 10, unmodified=True) * expected).sum(axis=1)
    assert 1 - brightened_similarities.mean() < (1 - baseline_similarities.mean()) * 0.75
    np.testing.assert_array_equal(expected, READER.compute_descriptors(bright_crops, unmodified=True))


def test_concurrent_threads_get_identical_descriptors(gallery_images):
    def compute_descriptor(image):
        return READER.faces(image)[0].descriptor.tolist()

    with ThreadPoolExecutor(3) as pool:
        assert (
            list(pool.map(compute_descriptor, gallery_images * 2)) == list(map(compute_descriptor, gallery_images)) * 2
        )


@pytest.mark.parametrize("network_options", [{}, {"first_step": "Sub"}, {"shape": (1, 112, 112, 3)}])
def test_custom_network_receives_centered_rgb(network_options, tmp_path):
    reader = FaceReader.from_network(save_network(tmp_path / "custom.onnx", **network_options))
    assert (reader.width, reader.signature != READER.signature) == (3, True)
    expected = np.array([255, 0, 191]) - 127.5
    (descriptor,) = reader.compute_descriptors(np.full((1, *CROP_SHAPE), [255, 0, 191], np.uint8))
    np.testing.assert_allclose(descriptor, expected / np.linalg.norm(expected), atol=0.01)


def test_invalid_changed_or_missing_custom_network_is_rejected(networks, tmp_path):
    path = save_network(tmp_path / "custom.onnx")
    reader = FaceReader.from_network(path)
    path.write_bytes(b"another")
    with pytest.raises(WeightsError, match=r"custom\.onnx has changed"):
        reader.fetch_weights()
    for invalid_path in (path, next(networks.glob("*yunet*.onnx"))):
        with pytest.raises(bf.InputError, match="cannot describe faces"):
            FaceReader.from_network(invalid_path)
    path.unlink()
    with pytest.raises(WeightsError, match=r"custom\.onnx is missing"):
        reader.fetch_weights()


def test_openvino_is_imported_lazily_without_telemetry(networks):
    script = """
import sys, numpy
from bigface.photos.reader import FaceReader
assert "openvino" not in sys.modules
FaceReader().detect_faces(numpy.zeros((9, 9)))
assert "openvino" in sys.modules and not [name for name in sys.modules if "telemetry" in name or "ovc" in name]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    "label", [None, "", "Zo\u00eb", "\u674e\u5a1c \U0001f600", "a\nb\0\udc80", pytest.param("x" * 10**6, id="long"), 7]
)
def test_drawing_accepts_any_label_and_modifies_only_a_copy(label):
    image = Image.new("RGB", (200, 100), "white")
    drawing = draw_labeled_boxes(image, [((50, 40, 90, 80), label), ((0, 0, 0, 0), label)])
    assert drawing.getpixel((50, 60)) != drawing.getpixel((70, 60)) == (255, 255, 255)
    assert not ImageOps.invert(image).getbbox()
