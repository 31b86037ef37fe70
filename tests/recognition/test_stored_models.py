"""Stored models, and the fixtures of each released format."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import make_blobs, read_all_files
from sklearn.decomposition import PCA

import bigface as bf
from bigface.storage.local import LocalLocation
from bigface.storage.manifests import FORMAT
from bigface.storage.segments import checksum

X, y = make_blobs(200, 20, 12)
FIXTURES = Path(__file__).parents[1] / "fixtures"


def rewrite_manifest(directory, edit_content):
    """Apply ``edit_content`` to the first manifest's content in place, and store it with a valid checksum."""
    path = directory / "manifests/000000001.json"
    content = json.loads(path.read_text())
    del content["checksum"]
    edit_content(content)
    path.write_text(json.dumps({**content, "checksum": checksum(json.dumps(content, sort_keys=True).encode())}))


def test_recognizer_round_trips_through_s3(s3):
    recognizer = bf.Recognizer(bf.DLDAQR(eta=np.float32(0.5))).fit(X, y)
    for _ in range(2):
        bf.save(recognizer, s3)
    assert bf.load(s3).identify(X) == recognizer.identify(X)
    assert bf.load(s3).method.eta == 0.5
    assert bf.check(s3) == []


def test_a_failed_save_leaves_the_old_model(tmp_path, monkeypatch):
    original = bf.SRDA().fit(X, y)
    bf.save(original, tmp_path)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(LocalLocation, "create_exclusive", lambda *_: 1 / 0)
        bf.save(bf.DLDA().fit(X, y), tmp_path)
    np.testing.assert_array_equal(bf.load(tmp_path).components_, original.components_)


def test_load_is_consistent_during_concurrent_saves(tmp_path):
    models = [bf.SRDA(alpha).fit(X, y) for alpha in (0.0, 1.0, 2.0)]
    bf.save(models[0], tmp_path)

    def save_or_load(index):
        if index % 2:
            return bf.save(models[index % 3], tmp_path)
        loaded = bf.load(tmp_path)
        return np.testing.assert_array_equal(loaded.components_, models[int(loaded.alpha)].components_)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(save_or_load, range(40)))
    bf.save(models[0], tmp_path)
    assert len(list((tmp_path / "segments").iterdir())) == 1


def test_every_damaged_file_is_reported_by_path(tmp_path):
    bf.save(bf.Recognizer().fit(X, y), tmp_path)
    for path, data in read_all_files(tmp_path / "segments").items():
        path.write_bytes(data[:-1])
        assert str(path) in bf.check(tmp_path)[0]
        if "c" in path.parts:
            with pytest.raises(bf.DamagedStoreError, match=str(path)):
                bf.load(tmp_path)
        path.write_bytes(data)


def test_load_rejects_an_unknown_class(tmp_path):
    bf.save(bf.SRDA().fit(X, y), tmp_path)
    rewrite_manifest(tmp_path, lambda content: content["body"]["method"].update({"class": "os.system"}))
    with pytest.raises(bf.InputError, match="unknown"):
        bf.load(tmp_path)


def test_load_rejects_a_newer_format(tmp_path):
    bf.save(bf.SRDA().fit(X, y), tmp_path)
    rewrite_manifest(tmp_path, lambda content: content.update(format=FORMAT + 1))
    with pytest.raises(bf.StoreError, match="Upgrade"):
        bf.load(tmp_path)


@pytest.mark.parametrize(
    ("model", "message"),
    [(bf.SRDA(), "not been fitted"), (bf.Recognizer(), "not been fitted"), (PCA(), "cannot be saved")],
)
def test_save_rejects_unfitted_and_foreign_models(model, message, tmp_path):
    with pytest.raises(bf.InputError, match=message):
        bf.save(model, tmp_path / "model")
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize("fixture_directory", sorted(FIXTURES.glob("format-*")), ids=lambda path: path.name)
def test_every_released_format_loads_with_the_expected_results(fixture_directory):
    expected = json.loads((fixture_directory / "expected.json").read_text())
    store_count = len(list(fixture_directory.iterdir())) - 1
    assert [bf.check(store) for store in fixture_directory.iterdir() if store.is_dir()] == [[]] * store_count
    faces = bf.FaceSet.open(fixture_directory / "faces")
    assert (faces.labels.tolist(), faces.column("file").tolist()) == (expected["labels"], expected["files"])
    assert checksum(faces.images.compute().tobytes()) == expected["pixels"]
    sparse_faces = bf.FaceSet.open(fixture_directory / "sparse")
    for name in ("kernel", "batched"):
        np.testing.assert_allclose(
            bf.load(fixture_directory / name).transform(sparse_faces).compute(), expected[name], atol=1e-8
        )
    assert bf.load(fixture_directory / "batched").partial_fit(sparse_faces).n_components_ == 2
    for name in sorted(expected.keys() & {"recognizer", "default", "models"}):
        recognizer = bf.load(fixture_directory / name)
        assert recognizer.threshold_ == pytest.approx(expected[name]["threshold"])
        np.testing.assert_allclose(recognizer.transform(faces).compute(), expected[name]["embeddings"], atol=2e-3)
        assert recognizer.predict(faces).tolist() == expected[name]["people"]
    if "network" in expected:
        detected = bf.FaceSet.open(fixture_directory / "detected")
        recognizer = bf.load(fixture_directory / "network")
        assert detected.boxes.tolist() == expected["network"]["boxes"]
        assert recognizer.threshold_ == pytest.approx(expected["network"]["threshold"])
        assert recognizer.predict(detected).tolist() == detected.labels.tolist()


@pytest.mark.parametrize("fixture_directory", sorted(FIXTURES.glob("format-*")), ids=lambda path: path.name)
def test_model_of_every_released_format_can_be_edited(fixture_directory, tmp_path, cli):
    faces = bf.FaceSet.open(fixture_directory / "faces")
    model = shutil.copytree(fixture_directory / "recognizer", tmp_path / "model")
    original = bf.load(model)
    bf.save(bf.load(model).enroll(faces[:1], "newcomer"), model)
    assert cli("remove", model, "newcomer").code == 0
    assert bf.load(model).threshold_ == pytest.approx(original.threshold_)
    assert bf.load(model).identify(faces) == original.identify(faces)
    assert bf.load(model).verify(faces[:9], faces[1:10]) == original.verify(faces[:9], faces[1:10])
