"""Degraded faces are excluded from the gallery, and reported."""

import copy
import io
import shutil

import numpy as np
import pytest
from PIL import Image, ImageFilter

import bigface as bf
from bigface.execution.executor import Executor
from bigface.execution.labels import EncodedLabels
from bigface.execution.lazy_matrix import as_lazy_matrix
from bigface.photos.quality import DEFECTS, measure_defects
from bigface.photos.reader import FaceReader
from bigface.recognition.feature_dataset import FeatureDataset
from bigface.recognition.quality.degraded_batches import mask_degraded_images
from bigface.recognition.quality.screening import screen_training_set

IDENTITY_COUNT = 4


def blur_image(image, radius=6):
    return image.filter(ImageFilter.GaussianBlur(radius))


def add_noise(image):
    noise = np.random.default_rng(0).normal(0, 45, np.shape(image))
    return Image.fromarray(np.clip(image + noise, 0, 255).astype(np.uint8))


def compress_image(image):
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=2)
    return Image.open(buffer).convert("RGB")


def add_motion_blur(image):
    return Image.fromarray(np.mean([np.roll(image, shift, 1) for shift in range(-10, 11)], axis=0).astype(np.uint8))


def reduce_resolution(image):
    return image.resize((12, 12), Image.Resampling.BOX).resize(image.size, Image.Resampling.BICUBIC)


@pytest.fixture(scope="module")
def lfw_images(lfw):
    """Four images of each of six identities."""
    directories = [path for path in sorted(lfw.iterdir()) if len(list(path.iterdir())) == 10][20:26]
    return [[Image.open(path).convert("RGB") for path in sorted(directory.iterdir())[:4]] for directory in directories]


@pytest.fixture(scope="module")
def source(lfw_images, tmp_path_factory):
    """Sharp identities, of which p0 also has a blurred image, and one that has only blurred images."""
    directory = tmp_path_factory.mktemp("quality")
    images = {
        f"p{label}/{index}.png": lfw_images[label][index] for label in range(IDENTITY_COUNT) for index in range(3)
    }
    images["p0/soft.png"] = blur_image(lfw_images[0][3])
    images |= {f"vague/{index}.png": blur_image(lfw_images[4][index]) for index in range(2)}
    for name, image in images.items():
        (directory / name).parent.mkdir(exist_ok=True)
        image.save(directory / name)
    return directory


@pytest.fixture(scope="module")
def faces(source, tmp_path_factory):
    return bf.ingest(source, tmp_path_factory.mktemp("faces"))


@pytest.fixture(scope="module")
def recognizer(faces):
    return bf.Recognizer().fit(faces)


def assert_reports_source(result):
    assert [(entry["image"], entry["person"], entry["defect"]) for entry in result["low_quality"]] == [
        ("p0/soft.png", "p0", "blur"),
        ("vague/0.png", "vague", "blur"),
        ("vague/1.png", "vague", "blur"),
    ]
    assert result["people_left_out"] == ["vague"]


def test_blur_measure_agrees_with_an_fft():
    crops = np.random.default_rng(0).normal(size=(5, 112, 112, 3)).cumsum(axis=1).cumsum(axis=2)
    crops = (128 + crops).clip(0, 255).astype(np.uint8)
    vertical, horizontal = np.meshgrid(*[np.fft.fftfreq(64, 1 / 64)] * 2, indexing="ij")
    radii = np.hypot(vertical, horizontal)
    angles = np.arctan2(vertical, horizontal)
    coarse, detail, noise = ((low <= radii) & (radii < high) for low, high in ((2, 5), (5, 10), (16, 28)))
    window = np.hanning(66)[1:-1]
    for crop, measured in zip(crops, measure_defects(crops)[:, 0], strict=True):
        luma = crop[38:102, 24:88] @ [0.299, 0.587, 0.114]
        power = abs(np.fft.fft2((luma - luma.mean()) * np.outer(window, window))) ** 2 + 1
        ratios = []
        for index, offset in enumerate([0, -1, -1, 1, 2, 1, -1, -1]):
            oriented = np.average(power, weights=detail * np.cos(angles - index * np.pi / 8) ** 8)
            denoised = max(oriented - power[noise].mean(), oriented / 10)
            ratios.append(10 * np.log10(power[coarse].mean() / denoised) + offset)
        expected = max(ratios)
        assert measured == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    ("degrade", "defect"),
    [
        (blur_image, "blur"),
        (add_motion_blur, "blur"),
        (reduce_resolution, "blur"),
        (add_noise, "noise"),
        (compress_image, "compression"),
    ],
)
def test_each_degradation_of_a_crop_exceeds_its_limit(degrade, defect, faces, recognizer):
    crops = np.array([degrade(Image.fromarray(crop)) for crop in faces.select(["p1", "p2", "p3"]).images.compute()])
    ratios = measure_defects(crops) / recognizer.model_.quality_limits
    assert np.mean(ratios[:, DEFECTS.index(defect)] > 1) > 0.75


def test_fit_excludes_and_reports_blurred_images(source, caplog):
    paths = sorted(source.glob("*/*"))
    labels = [path.parent.name for path in paths]
    fitted = bf.Recognizer().fit(paths, labels)
    expected = [str(source / name) for name in ("p0/soft.png", "vague/0.png", "vague/1.png")]
    assert [entry.image for entry in fitted.low_quality_] == expected
    assert "vague" not in fitted.classes_
    assert all(name in caplog.text for name in [*expected, "low quality: vague"])


@pytest.mark.parametrize("flags", [(), ("--no-pixels",)])
def test_train_reports_exclusions_without_reading_crops(flags, faces, cli, tmp_path, chunk_read_counts):
    cli("ingest", faces.path, tmp_path / "faces", *flags)
    chunk_read_counts.clear()
    result = cli("train", tmp_path / "faces", tmp_path / "model", "--method", "none", "--json").json
    assert_reports_source(result)
    assert (result["images"], result["people"]) == (3 * IDENTITY_COUNT, IDENTITY_COUNT)
    assert flags or not chunk_read_counts
    text = cli("train", tmp_path / "faces", tmp_path / "model")
    assert "p0/soft.png" in text.err and "Left out 3" in text.out and "vague" in text.out
    assert cli("train", tmp_path / "faces", tmp_path / "model", "--keep-low-quality", "--json").json["images"] == 15


def test_job_excludes_blurred_images(faces, tmp_path):
    shutil.copytree(faces.path, tmp_path / "faces")
    (tmp_path / "job.toml").write_text('store = "faces"\nmodels = "models"\n')
    assert_reports_source(bf.run_job(tmp_path / "job.toml"))
    assert "vague" not in bf.load(tmp_path / "models").classes_


def test_enroll_keeps_only_sharp_images(recognizer, lfw_images):
    sharp = lfw_images[5][0]
    blurred = blur_image(lfw_images[5][1])
    with pytest.raises(bf.InputError, match=r"photo 0 is blurred.*keep_low_quality"):
        copy.copy(recognizer).enroll([blurred], "new")
    enrolled = copy.copy(recognizer).enroll([sharp, blurred], "new")
    assert enrolled.low_quality_ == [("photo 1", "new", "blur")]
    assert enrolled.model_.matcher.gallery.image_count == 3 * IDENTITY_COUNT + 1
    assert enrolled.model_.quality_limits == recognizer.model_.quality_limits
    assert enrolled.remove("new").low_quality_ == []
    assert "new" in copy.copy(recognizer).set_params(keep_low_quality=True).enroll([blurred], "new").classes_


def test_enroll_command_reports_exclusions(recognizer, faces, source, cli, tmp_path):
    bf.save(recognizer, tmp_path)
    result = cli("enroll", tmp_path, faces.path, "--json").json
    assert_reports_source(result)
    assert result["added"] == 3 * IDENTITY_COUNT
    cli("enroll", tmp_path, source / "vague", "--person", "vague").assert_fails("vague/1.png", "--keep-low-quality")
    assert cli("enroll", tmp_path, source / "vague", "--person", "vague", "--keep-low-quality").code == 0


def test_uniformly_low_resolution_set_passes_fit_and_enroll(lfw_images, tmp_path):
    images = [image.resize((26, 26), Image.Resampling.BOX) for images in lfw_images[:4] for image in images[:3]]
    fitted = bf.Recognizer(faces="detect").fit(images[:9], np.repeat(list("abc"), 3))
    assert fitted.model_.quality_limits[0] > 35 and fitted.low_quality_ == []
    bf.save(fitted, tmp_path)
    assert bf.load(tmp_path).model_.quality_limits == fitted.model_.quality_limits
    assert bf.load(tmp_path).enroll(images[9:], "d").low_quality_ == []


def test_blurred_crops_do_not_attract_blurred_non_mated_probes(orl):
    images = orl.images.compute()[np.argsort(orl.labels, kind="stable")].reshape(40, 10, 112, 92)
    blurred = np.array([[blur_image(Image.fromarray(image), 8) for image in group[:4]] for group in images[10:30]])
    gallery = np.concatenate([*images[:10, :4], *blurred[:2]])
    fitted = bf.Recognizer().fit(gallery, np.repeat(range(12), 4))
    assert [entry.image for entry in fitted.low_quality_] == [f"row {index}" for index in range(40, 48)]
    assert np.mean([result.person is not None for result in fitted.identify(np.concatenate(blurred[2:]))]) <= 0.03
    with pytest.raises(bf.InputError, match="blurred"):
        fitted.enroll(blurred[2], 12)


def test_every_face_of_one_identity_in_a_collage_is_identified(recognizer, lfw_images):
    first = np.asarray(lfw_images[1][3])
    (result,) = recognizer.identify(np.hstack([first, first[:, ::-1], lfw_images[5][0]]))
    names = [face.person for face in sorted(result.faces, key=lambda face: face.box.left) if face.person]
    assert names == ["p1", "p1"] and result.person == "p1"


@pytest.mark.parametrize(
    ("blurs", "labels", "expected_mask"),
    [
        ([30, 28, 20, 12], "aaaa", [0, 0, 0, 1]),
        ([30, 28, 23, 20], "abcd", [0, 0, 0, 1]),
        ([25, 23, 23, 22], "aaaa", [0, 1, 1, 1]),
        ([23, 20, 12, 12], "aabb", [1, 1, 1, 1]),
    ],
)
def test_borderline_images_of_a_degraded_batch_are_excluded(blurs, labels, expected_mask):
    """The measures are synthetic. Twenty sharp images keep the limit at 24 dB."""
    defects = np.zeros((24, 3), np.float32)
    defects[:, 0] = [*blurs, *[10] * 20]
    samples = FeatureDataset(
        as_lazy_matrix(defects), FaceReader(), precomputed_features={"defects": as_lazy_matrix(defects)}
    )
    screening = screen_training_set(
        samples, EncodedLabels.from_values([*labels, *map(str, range(20))]), Executor.from_memory_limit()
    )
    assert screening.keep_mask.tolist() == [*map(bool, expected_mask), *[True] * 20]


def test_borderline_face_in_the_degraded_cluster_is_excluded():
    """The descriptors are synthetic: eight blurred faces and the first of two borderline ones share a direction."""
    descriptors = np.random.default_rng(0).normal(size=(40, 128))
    descriptors[:9] += 1
    descriptors /= np.linalg.norm(descriptors, axis=1, keepdims=True)
    ratios = np.repeat([1.3, 0.75, 0.5], [8, 2, 30])
    degraded_mask = mask_degraded_images(
        ratios, np.arange(40), as_lazy_matrix(descriptors), Executor.from_memory_limit()
    )
    assert np.flatnonzero(degraded_mask).tolist() == list(range(9))
