"""The mode that ``faces="auto"`` selects for small images, and image arrays of types other than uint8."""

import numpy as np
import pytest
from helpers import write_images
from image_files import encode_image
from PIL import Image

import bigface as bf
from bigface.photos.color import is_color
from bigface.photos.reader import FaceReader
from bigface.photos.weights import WeightsError

LABELS = np.repeat([0, 1, 2, 3], 3)
CONVERSIONS = {
    "uint16": lambda image: image * np.uint16(257),
    "int32": lambda image: image.astype(np.int32),
    "float32 in 0..1": lambda image: image / np.float32(255),
    "float64 in 0..255": lambda image: image.astype(float),
}


@pytest.fixture(scope="module")
def images(lfw):
    """Four identities with four uncropped images each: 4 x 4 x 250 x 250 x 3."""
    directories = [directory for directory in sorted(lfw.iterdir()) if len(list(directory.iterdir())) == 10][:4]
    return np.array([[Image.open(path) for path in sorted(directory.iterdir())[:4]] for directory in directories])


@pytest.fixture(scope="module")
def aligned_crops(images):
    return np.array([FaceReader().detect_faces(image)[0].crop for image in np.concatenate(images[:, :3])])


@pytest.fixture(scope="module")
def recognizer(images):
    return bf.Recognizer().fit(images[:, 0], range(4))


@pytest.fixture
def no_weights(monkeypatch, tmp_path):
    monkeypatch.setenv("BIGFACE_MODELS", str(tmp_path / "no-weights"))


def to_gray_rgb(images):
    return np.repeat(images[..., 1:2], 3, axis=-1)


def generate_noise(shape):
    return np.random.default_rng(0).integers(0, 256, (len(LABELS), *shape), np.uint8)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "AVIF", "GIF"])
def test_color_is_detected_from_pixel_values(image_format):
    gray = Image.fromarray(bf.synthetic_faces(1, 1, size=(48, 48))[0][0])
    color = Image.merge("RGB", [gray, gray.point(lambda value: 0.8 * value), gray.point(lambda value: 0.7 * value)])
    files = [encode_image(image, image_format) for image in (gray, gray.convert("RGB"), color)]
    assert [is_color(file) for file in [*files, b"damaged"]] == [False, False, True, False]


@pytest.mark.parametrize("source", ["directory", "thumbnails", "array file", "float stack", "list", "files"])
def test_small_color_faces_give_a_model_for_uncropped_images(source, images, aligned_crops, tmp_path):
    thumbnails = [np.asarray(Image.fromarray(image).resize((150, 150))) for image in np.concatenate(images[:, :3])]
    paths = write_images(tmp_path / "images", thumbnails if source == "thumbnails" else aligned_crops, LABELS)
    np.savez(tmp_path / "images.npz", X=aligned_crops, y=LABELS)
    in_memory = {"float stack": aligned_crops / 255, "list": list(aligned_crops), "files": paths}
    if source in in_memory:
        model = bf.Recognizer().fit(in_memory[source], LABELS)
    else:
        path = tmp_path / ("images.npz" if source == "array file" else "images")
        model = bf.Recognizer().fit(bf.ingest(path, tmp_path / "faces"))
    expected = list("0123") if source in ("directory", "thumbnails") else [0, 1, 2, 3]
    assert [result.person for result in model.identify(images[:, 3])] == expected


def test_array_files_are_synced_and_identified(images, tmp_path, cli):
    thumbnails = images[:, :, ::2, ::2]
    np.savez(tmp_path / "probes.npz", X=thumbnails[:, 3])
    for image_count in (2, 3):
        X = np.concatenate(thumbnails[:, :image_count]) * np.uint16(257)
        np.savez(tmp_path / "train.npz", X=X, y=np.repeat(range(4), image_count))
        faces = bf.ingest(tmp_path / "train.npz", tmp_path / "faces", sync=True)
    assert (faces.report.faces, sorted(faces.labels.tolist())) == ("detect", LABELS.tolist())
    bf.save(bf.Recognizer().fit(faces), tmp_path / "model")
    results = cli("identify", tmp_path / "model", tmp_path / "probes.npz", "--json").lines
    assert [result["person"] for result in results] == [0, 1, 2, 3]


@pytest.mark.parametrize("color_index", [0, 11])
def test_one_color_image_selects_the_network_in_any_position(color_index, aligned_crops, tmp_path, monkeypatch):
    monkeypatch.setattr("bigface.ingestion.preprocessor_selection._SIZE_SAMPLE_COUNT", 2)
    mixed = to_gray_rgb(aligned_crops)
    mixed[color_index] = aligned_crops[color_index]
    paths = write_images(tmp_path / "images", mixed, LABELS)
    assert bf.ingest(tmp_path / "images", tmp_path / "faces").report.faces == "detect"
    assert bf.Recognizer(false_accept=None).fit(paths, LABELS).model_.matcher.input_spec.uses_detector


def test_crops_need_no_weights(no_weights, tmp_path):
    color_images = generate_noise((32, 32, 3))
    write_images(tmp_path / "color", color_images, LABELS)
    write_images(tmp_path / "gray", to_gray_rgb(color_images), LABELS)
    np.savez(tmp_path / "gray.npz", X=to_gray_rgb(color_images), y=LABELS)
    for source, options, expected_shape in [
        ("gray", {}, (32, 32)),
        ("gray.npz", {}, (32, 32, 3)),
        ("color", {"colour": True}, (32, 32, 3)),
        ("color", {"size": 16}, (16, 16)),
        ("color", {"faces": "cropped"}, (32, 32)),
    ]:
        assert bf.ingest(tmp_path / source, tmp_path / "faces", overwrite=True, **options).shape[1:] == expected_shape
    write_images(tmp_path / "color", color_images[:1] // 2, ["new"])
    assert bf.ingest(tmp_path / "color", tmp_path / "faces", sync=True).shape == (13, 32, 32)
    for X, options in [
        (to_gray_rgb(color_images), {}),
        (list(color_images), {"faces": "cropped"}),
        (color_images, {"features": "pixels"}),
    ]:
        assert bf.Recognizer(false_accept=None, **options).fit(X, LABELS).score(X, LABELS) == 1


def test_color_without_weights_suggests_cropped_mode(no_weights, tmp_path, cli):
    color_images = generate_noise((32, 32, 3))
    write_images(tmp_path / "images", color_images, LABELS)
    np.savez(tmp_path / "images.npz", X=color_images, y=LABELS)
    for source in ("images", "images.npz"):
        cli("ingest", tmp_path / source, tmp_path / "faces").assert_fails("--faces cropped")
    with pytest.raises(WeightsError, match="faces='cropped'"):
        bf.Recognizer().fit(color_images, LABELS)
    (tmp_path / "job.toml").write_text('source = "images"\nstore = "faces"\nmodels = "models"\n')
    with pytest.raises(WeightsError, match='faces = "cropped"'):
        bf.run_job(tmp_path / "job.toml")


def test_color_images_without_faces_select_cropped_mode(networks, tmp_path):
    color_images = generate_noise((32, 32, 3))
    write_images(tmp_path / "images", color_images, LABELS)
    assert bf.ingest(tmp_path / "images", tmp_path / "faces").report.faces == "cropped"
    assert bf.Recognizer(false_accept=None).fit(color_images, LABELS).score(color_images, LABELS) == 1


@pytest.mark.parametrize("conversion", CONVERSIONS)
def test_image_arrays_of_any_type_match_uint8(conversion, images, recognizer):
    convert = CONVERSIONS[conversion]
    probes = images[:2, 3]
    expected = recognizer.identify(probes)
    assert recognizer.identify(convert(probes)) == recognizer.identify(list(convert(probes))) == expected
    assert recognizer.identify(convert(probes[0])) == expected[:1]
    assert recognizer.verify(convert(probes[0, ..., 1]), convert(images[0, 0]))[0].same
    trained = bf.Recognizer().fit(convert(images[:1, 0]), [0]).enroll(convert(images[1, 0]), 1)
    assert trained.predict(probes).tolist() == [0, 1]


@pytest.mark.parametrize("conversion", CONVERSIONS)
def test_crop_models_scale_single_and_listed_arrays(conversion, synthetic_dataset):
    model = bf.Recognizer(false_accept=None).fit(*synthetic_dataset)
    probes = CONVERSIONS[conversion](synthetic_dataset[0][::70])
    assert model.predict(list(probes)).tolist() == synthetic_dataset[1][::70].tolist()
    assert model.identify(probes[0])[0].matches[0].person == synthetic_dataset[1][0]


def test_embedding_matrices_are_not_taken_for_gray_images(images, recognizer):
    embeddings = np.random.default_rng(0).normal(size=(40, 512)) / 512**0.5
    assert len(recognizer.identify(embeddings[:, :128])) == 40
    with pytest.raises(bf.InputError, match=r"\(512,\)"):
        recognizer.identify(embeddings)
    assert recognizer.predict(images[0, 3, 61:189, 61:189, 1] / 255).tolist() == [0]
    with pytest.raises(bf.InputError, match="values from -1"):
        recognizer.identify(images[0, 3] / 127.5 - 1)
