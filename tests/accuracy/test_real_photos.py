"""End-to-end tests of the recognizer on uncropped images from LFW."""

import csv
import io
import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw

import bigface as bf
from bigface.cli import main


@pytest.fixture(scope="module")
def paths_by_label(lfw):
    """The 10 image paths of each of 158 identities, shuffled."""
    rng = np.random.default_rng(2027)
    all_paths = {directory.name: sorted(directory.iterdir()) for directory in sorted(lfw.iterdir())}
    return {label: [paths[i] for i in rng.permutation(10)] for label, paths in all_paths.items() if len(paths) == 10}


@pytest.fixture(scope="module")
def non_mated_paths(lfw):
    """The image path of each identity that has only one."""
    path_lists = (list(directory.iterdir()) for directory in sorted(lfw.iterdir()))
    return [paths[0] for paths in path_lists if len(paths) == 1]


@pytest.fixture(scope="module")
def workspace(paths_by_label, networks, tmp_path_factory):
    """A directory with 5 training images and 5 probes of each identity, the face set and the model."""
    directory = tmp_path_factory.mktemp("workspace")
    for label, paths in paths_by_label.items():
        for part, files in (("photos", paths[:5]), ("new", paths[5:])):
            (directory / part / label).mkdir(parents=True)
            for file in files:
                shutil.copy(file, directory / part / label)
    assert main(["ingest", str(directory / "photos"), str(directory / "faces")]) == 0
    assert main(["train", str(directory / "faces"), str(directory / "model")]) == 0
    return directory


@pytest.fixture(scope="module")
def recognizer(workspace):
    return bf.load(workspace / "model")


@pytest.fixture(scope="module")
def single_face_probes(paths_by_label, recognizer):
    """The label and path of two mated probes, of different identities, that each show exactly one face."""
    candidates = (
        (label, paths[5]) for label, paths in paths_by_label.items() if len(recognizer.identify(paths[5])[0].faces) == 1
    )
    return next(candidates), next(candidates)


def read_image(path):
    return Image.open(io.BytesIO(path.read_bytes())).convert("RGB")


def test_ingest_train_and_identify_meet_accuracy_bounds(workspace, cli):
    results = cli("identify", workspace / "model", workspace / "new", "--json").lines
    true_labels = np.array([result["image"].split("/")[-2] for result in results])
    assert len(results) == 790
    assert np.mean([result["matches"][0]["person"] for result in results] != true_labels) <= 0.005
    assert np.mean([result["person"] for result in results] == true_labels) >= 0.99
    assert all(result["matches"][0]["photo"].startswith(result["matches"][0]["person"]) for result in results)


def test_every_image_input_type_gives_the_same_result(recognizer, single_face_probes):
    (label, path), _ = single_face_probes
    (expected,) = recognizer.identify(path)
    assert expected.person == label
    with path.open("rb") as file:
        input_variants = [str(path), path.read_bytes(), file, read_image(path), np.asarray(read_image(path))]
        assert [recognizer.identify(variant) for variant in input_variants] == [[expected]] * 5
    assert recognizer.identify(np.stack([input_variants[-1]] * 2))[1].faces[0].box == expected.faces[0].box
    assert recognizer.predict(np.asarray(read_image(path).convert("L"))).tolist() == [label]


def test_every_matching_face_of_a_collage_gets_the_label(recognizer, single_face_probes, non_mated_paths):
    (first_label, first_path), (second_label, second_path) = single_face_probes
    collage = Image.new("RGB", (1000, 250))
    for tile_index, path in enumerate([first_path, second_path, first_path, non_mated_paths[0]]):
        collage.paste(read_image(path), (250 * tile_index, 0))
    faces = recognizer.identify(collage)[0].faces
    faces_by_tile = {(face.box.left + face.box.right) // 500: face for face in reversed(faces)}
    assert (faces_by_tile[1].person, faces_by_tile[3].person) == (second_label, None)
    assert [faces_by_tile[0].person, faces_by_tile[2].person] == [first_label, first_label]
    assert faces_by_tile[0].matches[0].person == faces_by_tile[2].matches[0].person == first_label


def test_image_without_a_face_has_a_distinct_result(workspace, recognizer, single_face_probes, cli, tmp_path):
    (label, path), _ = single_face_probes
    occluded_image = read_image(path)
    ImageDraw.Draw(occluded_image).rectangle(recognizer.identify(path)[0].faces[0].box, fill="grey")
    assert recognizer.identify(occluded_image)[0].person is None
    blank_path = tmp_path / "blank.png"
    Image.new("RGB", (300, 200), "white").save(blank_path)
    assert recognizer.identify([blank_path, path])[0] == (None, [], [])
    assert recognizer.predict([blank_path, path]).tolist() == [None, label]
    assert np.isnan(recognizer.transform([blank_path, path])).all(axis=1).tolist() == [True, False]
    verifications = recognizer.verify([blank_path, path], [blank_path, path])
    assert [(result.same, result.no_face) for result in verifications] == [(False, True), (True, False)]
    assert "no face" in cli("identify", workspace / "model", blank_path).out
    verification = cli("verify", workspace / "model", blank_path, path, "--json").json
    assert verification == {"same": False, "score": None, "no_face": True}
    csv_text = cli("identify", workspace / "model", blank_path, path, "--csv", "--top", 1).out
    header, no_face_row, face_row = csv.reader(io.StringIO(csv_text))
    assert header[-4:] == ["left", "top", "right", "bottom"]
    assert (no_face_row[1:], face_row[1]) == ([""] * 7, label)


def test_drawings_never_overwrite_source_images(workspace, single_face_probes, cli, tmp_path):
    (label, path), _ = single_face_probes
    for _ in range(2):
        assert cli("identify", workspace / "model", workspace / "new" / label, path, "--draw", tmp_path).code == 0
    assert len(list(tmp_path.iterdir())) == 6
    assert np.abs(np.asarray(read_image(tmp_path / path.name), int) - np.asarray(read_image(path))).max() > 100
    source_path = workspace / "new" / label / path.name
    cli("identify", workspace / "model", source_path, "--draw", source_path.parent).assert_fails("is not a drawing")
    nested_directory = source_path.parent / "drawn"
    cli("identify", workspace / "model", source_path.parent, "--draw", nested_directory).assert_fails("is inside")
    assert source_path.read_bytes() == path.read_bytes()


@pytest.mark.parametrize(("identity_count", "train_count"), [(1, 1), (1, 5), (2, 5), (5, 5)])
def test_small_gallery_accepts_mated_and_rejects_non_mated_probes(
    identity_count, train_count, paths_by_label, workspace
):
    labels = list(paths_by_label)[20 : 20 + identity_count]
    images = [read_image(path) for label in labels for path in paths_by_label[label][:train_count]]
    recognizer = bf.Recognizer().fit(images, np.repeat(labels, train_count))
    results = recognizer.identify([file for label in labels for file in paths_by_label[label][5:]])
    assert [result.person for result in results] == np.repeat(labels, 5).tolist()
    faces = bf.FaceSet.open(workspace / "faces")
    non_mated_results = recognizer.identify(faces[~np.isin(faces.labels, labels)])
    assert np.mean([result.person is not None for result in non_mated_results]) <= 0.02


def test_enroll_selects_the_matching_face_over_a_larger_one(workspace, single_face_probes, non_mated_paths):
    (label, path), _ = single_face_probes
    image = Image.new("RGB", (700, 500))
    image.paste(read_image(non_mated_paths[0]).resize((500, 500)), (100, 0))
    image.paste(read_image(path).crop((60, 50, 190, 210)), (0, 0))
    recognizer = bf.load(workspace / "model").enroll(image, label)
    assert recognizer.identify(path)[0].matches[0].photo == "photo 0"


def test_enroll_command_adds_new_identities(workspace, non_mated_paths, cli, tmp_path):
    shutil.copytree(workspace / "model", tmp_path / "model")
    shutil.copytree(non_mated_paths[1].parent, tmp_path / "more" / "bob")
    assert cli("enroll", tmp_path / "model", non_mated_paths[0], "--person", "carol").code == 0
    assert cli("enroll", tmp_path / "model", tmp_path / "more", "--json").json == {"added": 1, "people": 160}
    results = cli("identify", tmp_path / "model", *non_mated_paths[:2], "--json").lines
    assert [result["person"] for result in results] == ["carol", "bob"]


def test_stored_descriptors_are_not_recomputed(workspace, monkeypatch):
    monkeypatch.setattr("bigface.photos.reader.FaceReader.compute_descriptors", None)
    faces = bf.FaceSet.open(workspace / "faces")[:100]
    assert bf.Recognizer().fit(faces[::2]).score(faces[1::2]) > 0.95
    for method, features in [("dlda-qr", "auto"), ("srda", "gradients"), ("eigenfaces", "pixels")]:
        assert bf.Recognizer(method, features=features, false_accept=None).fit(faces).score(faces) == 1


def test_network_features_reject_undetected_samples(recognizer, synthetic_dataset, tmp_path):
    with pytest.raises(bf.InputError, match="--faces detect"):
        recognizer.identify(bf.FaceSet.from_arrays(*synthetic_dataset, tmp_path))
    with pytest.raises(bf.InputError, match="--faces detect"):
        bf.Recognizer(features="network", faces="cropped").fit(*synthetic_dataset)
