"""The public functions behind the commands, called from Python with paths and default arguments."""

import pytest
from helpers import write_images

import bigface as bf


@pytest.fixture
def model_path(tmp_path, synthetic_dataset):
    """A model of 15 identities, in a directory that also holds its face set ``faces``."""
    bf.FaceSet.from_arrays(synthetic_dataset[0][:150], synthetic_dataset[1][:150], tmp_path / "faces")
    bf.train_model(tmp_path / "faces", tmp_path / "model")
    return tmp_path / "model"


def test_train_model_matches_recognizer_fit(model_path):
    faces = bf.FaceSet.open(model_path.parent / "faces")
    expected = bf.Recognizer().fit(faces)
    assert bf.describe_store(model_path)["threshold"] == pytest.approx(expected.threshold_)
    assert bf.load(model_path).transform(faces[:5]).compute() == pytest.approx(
        expected.transform(faces[:5]).compute(), abs=1e-4
    )


def test_dry_run_writes_no_model(model_path):
    assert bf.train_model(model_path.parent / "faces", model_path.parent / "other", dry_run=True)
    with pytest.raises(bf.StoreError):
        bf.load(model_path.parent / "other")


def test_false_accept_defaults_to_the_stored_rate(model_path, synthetic_dataset, tmp_path):
    (non_mated_path,) = write_images(tmp_path / "new", synthetic_dataset[0][-1:], synthetic_dataset[1][-1:])
    results = bf.identify_files(model_path, non_mated_path, top=99)
    assert (results.match_count, results.has_boxes) == (15, False)
    assert [(name, result.person) for name, result in results] == [(str(non_mated_path), None)]
    _, result = next(bf.identify_files(model_path, [non_mated_path], false_accept=None))
    assert result.person is not None

    (verification,), threshold = bf.verify_files(model_path, non_mated_path, non_mated_path)
    assert verification.same
    assert verification.score > threshold
    assert bf.verify_files(model_path, non_mated_path, non_mated_path, false_accept=None)[1] is None


def test_enroll_files_and_write_embeddings_accept_path_objects(model_path, synthetic_dataset, tmp_path):
    write_images(tmp_path / "new", synthetic_dataset[0][150:160], synthetic_dataset[1][150:160])
    expected = {"added": 10, "people": 16, "low_quality": [], "people_left_out": []}
    assert bf.enroll_files(model_path, tmp_path / "new") == expected
    dimension = bf.describe_store(model_path)["dimensions"]
    assert bf.write_embeddings(model_path, tmp_path / "faces", tmp_path / "out.zarr") == (150, dimension)


@pytest.mark.parametrize(("store_name", "kind"), [("faces", "face set"), ("model", "model")])
def test_edits_apply_to_both_kinds_of_store(store_name, kind, model_path):
    path = model_path.parent / store_name
    assert bf.remove_faces(path, "synthetic-000")["people"] == 14
    assert bf.rename_person(path, "synthetic-001", "synthetic-002") == {"kind": kind, "people": 13}
    for summary in (bf.compact_store(path), bf.describe_store(path)):
        assert (summary["kind"], summary["people"]) == (kind, 13)
