"""Accuracy on real faces. These splits were not used to choose any default."""

import numpy as np
import oracles
import pytest
from helpers import select_train_mask, write_images
from PIL import Image

import bigface as bf

ORL_MIN_ACCURACIES = {
    "dlda": 94.5,
    "dlda-qr": 94.5,
    "discriminant-vectors": 94.5,
    "kdda": 94,
    "rda": 93,
    "kda": 93,
    "fisherfaces": 92.9,
    "eigenfaces": 92,
    "kpca": 92,
    "kernel-srda": 92,
    "ulda": 90,
    "gsvd-lda": 90,
}
SMALL_ORL_MIN_ACCURACIES = {"npde": 95, "konpde": 95, "npe": 90}


def test_each_dataset_ingests_with_one_command(data, tmp_path, cli):
    expected_counts = {
        "orl": (400, 40),
        "pie.zip": (11_554, 68),
        "yale": (165, 15),
        "ORL_32x32.mat": (400, 40),
        "Yale_32x32.mat": (165, 15),
    }
    for name, counts in expected_counts.items():
        summary = cli("ingest", data / name, tmp_path / name, "--faces", "cropped", "--json").json
        assert (summary["images"], summary["people"]) == counts
        assert name != "yale" or len(summary["duplicates"]) == 9
        # An upright mean face is closer to its horizontal flip than to its vertical flip.
        mean = bf.FaceSet.open(tmp_path / name).images.mean(axis=0).compute()
        assert name == "yale" or abs(mean - mean[:, ::-1]).mean() < abs(mean - mean[::-1]).mean()
    for name, file in (("orl", "s17/3.pgm"), ("yale", "subject04.sad")):
        face = bf.FaceSet.open(tmp_path / name).select(file=file)
        with Image.open(data / name / file) as original:
            np.testing.assert_array_equal(face.images.compute()[0], original.convert("L"))
        assert file.startswith(face.labels[0])


@pytest.mark.parametrize("method", ["srda", "dlda-qr"])
def test_command_line_reaches_target_accuracy_on_orl_pixels(orl, method, tmp_path, cli):
    images = orl.images.compute()
    train_mask = select_train_mask(orl.labels, 5, seed=0)
    write_images(tmp_path / "known", images[train_mask], orl.labels[train_mask])
    write_images(tmp_path / "new", images[~train_mask], orl.labels[~train_mask])
    cli("ingest", tmp_path / "known", tmp_path / "faces")
    cli("train", tmp_path / "faces", tmp_path / "model", "--method", method, "--features", "pixels")
    results = cli("identify", tmp_path / "model", tmp_path / "new", "--json").lines
    accuracy = np.mean([result["matches"][0]["person"] == result["image"].split("/")[-2] for result in results])
    print(accuracy)
    assert accuracy >= 0.92


@pytest.mark.parametrize("method", ORL_MIN_ACCURACIES | SMALL_ORL_MIN_ACCURACIES)
def test_each_method_reaches_target_accuracy_on_orl(orl, data, method, tmp_path):
    faces = orl if method in ORL_MIN_ACCURACIES else bf.ingest(data / "ORL_32x32.mat", tmp_path)
    # The mean of 10 splits varies by 0.5 points with the seed, which is nearly DLDA's margin. Hence 50 repeats.
    recognizer = bf.Recognizer(method, features="pixels", metric="euclidean")
    accuracy = 100 * bf.evaluate(faces, recognizer, train_per_person=5, repeats=50).mean["rank1"]
    print(method, accuracy)
    assert accuracy >= (ORL_MIN_ACCURACIES | SMALL_ORL_MIN_ACCURACIES)[method]


@pytest.mark.parametrize("alpha", ["auto", 255.0**2, 1.0])
def test_lsqr_fits_all_of_pie_in_ten_passes(pie, alpha):
    images = pie.images.compute()
    method = bf.SRDA(alpha, solver="lsqr").fit(pie)
    print(alpha, method.n_passes_)
    assert method.n_passes_ <= 10
    oracles.assert_same_distances(
        method.transform(images[::40]), oracles.fit_srda(images, pie.labels, method.alpha_)(images[::40]), 2e-3
    )


@pytest.mark.parametrize(
    ("dataset_name", "train_count", "repeats", "max_error_rate"),
    [("pie", 10, 2, 0.04), ("pie", 30, 2, 0.01), ("pie", 60, 2, 0.006), ("orl", 5, 20, 0.01)],
)
def test_default_recognizer_meets_error_rate_bound(request, dataset_name, train_count, repeats, max_error_rate):
    result = bf.evaluate(request.getfixturevalue(dataset_name), train_per_person=train_count, repeats=repeats)
    assert 1 - result.mean["rank1"] <= max_error_rate


def test_fpir_and_tpir_meet_bounds_on_pie(pie):
    five_percent_result, one_percent_result = bf.compare(
        pie,
        [bf.Recognizer(false_accept=rate) for rate in (0.05, 0.01)],
        train_per_person=30,
        strangers=1 / 3,
        repeats=5,
    )
    assert five_percent_result.mean["strangers_admitted"] <= 0.10
    assert one_percent_result.mean["strangers_admitted"] <= 0.02
    assert five_percent_result.mean["members_named"] >= 0.95
