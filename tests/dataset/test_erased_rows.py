"""An erasure covers an identity's images across labels, spellings and file edits, and affects no other identity."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import read_all_files, write_images
from image_files import combine_side_by_side, save_images
from job_directories import IMAGES, MINIMAL_JOB_TEXT, NAMES, write_job_file
from PIL import ExifTags, Image
from source_directory import SourceDirectory, count_calls, read_rows

import bigface as bf
from bigface.dataset.faceset import FACE_SET_KIND
from bigface.dataset.label_overrides import LabelOverrides, hash_label
from bigface.dataset.snapshot import Snapshot
from bigface.photos.crop_resizer import CropResizer
from bigface.storage.local import LocalLocation
from bigface.storage.store import VersionedStore

MODES = ["sync", "append", "overwrite"]


@pytest.fixture
def source(tmp_path):
    return SourceDirectory(tmp_path / "photos", ("ann", "bob", "cy"))


@pytest.fixture
def ingest(source, tmp_path):
    def run_ingest(mode="sync", **options):
        return bf.ingest(source.path, tmp_path / "faces", **{mode: True}, **options)

    run_ingest()
    return run_ingest


@pytest.fixture
def job(tmp_path):
    write_images(tmp_path / "photos", IMAGES[:50], NAMES[:50])
    job_path = write_job_file(tmp_path)
    bf.run_job(job_path)
    return job_path


def read_store_bytes(faces):
    return b"".join(read_all_files(Path(faces.path)).values())


def edit_metadata(directory):
    """Add a comment to each PGM header."""
    for path in directory.iterdir():
        path.write_bytes(path.read_bytes().replace(b"P5\n", b"P5\n# edited\n", 1))


def list_rows_except(source, *labels):
    return [row for row in source.read_expected_rows() if row[1] not in labels]


@pytest.mark.parametrize(("mode", "compact"), [("sync", False), ("sync", True), ("overwrite", False)])
def test_erasing_a_former_directory_name_fails_with_the_current_label(source, ingest, mode, compact):
    for old_label, new_label in [("ann", "second"), ("second", "third")]:
        source.move_path(old_label, new_label)
        faces = ingest(mode).compact() if compact else ingest(mode)
    faces.rename("third", "fourth")
    for label in ("ann", "second", "third"):
        with pytest.raises(bf.InputError, match="'fourth'"):
            faces.erase(label, missing_ok=True)
    assert read_rows(faces.erase("fourth").erase("ann")) == list_rows_except(source, "third")


def test_relabeling_is_found_from_hidden_rows_if_it_was_not_recorded(source, ingest, monkeypatch):
    monkeypatch.setattr("bigface.dataset.relabeling._MAX_RECORDED_RELABELINGS", 0)
    source.move_path("ann", "anne")
    with pytest.raises(bf.InputError, match="stored under 'anne'"):
        ingest().erase("ann")


def test_reused_label_and_misfiled_image_do_not_link_identities(source, ingest):
    source.move_path("ann", "anne")
    source.move_path("bob/0.pgm", "cy/9.pgm")
    source.delete_paths("bob")
    ingest()
    source.add_image("ann/0.pgm")
    ingest()
    source.delete_paths("ann")
    assert read_rows(ingest().erase("bob").erase("ann", missing_ok=True)) == source.read_expected_rows()


@pytest.mark.parametrize("label", ["ann", "anne"])
def test_directory_renamed_between_appends_is_erased_under_both_labels(source, ingest, label):
    source.move_path("ann", "anne")
    ingest("append").erase(label)
    assert read_rows(ingest("append")) == list_rows_except(source, "anne")


def test_erasing_the_smaller_of_two_appended_labels_fails_with_the_larger(source, ingest):
    source.move_path("ann", "anne")
    source.add_image("anne/9.pgm")
    faces = ingest("append")
    with pytest.raises(bf.InputError, match="stored under 'anne'"):
        faces.erase("ann")
    assert faces.erase("anne").people.tolist() == ["bob", "cy"]


def test_job_erase_names_the_stored_label_before_and_after_a_sync(job, cli):
    old_label = str(NAMES[0])
    directory = job.parent
    (directory / "photos" / old_label).rename(directory / "photos/renamed")
    initial_files = read_all_files(directory)
    result = cli("erase", job, "renamed")
    assert result.code == 1
    assert f"stored under '{old_label}'" in result.err
    assert read_all_files(directory) == initial_files
    shutil.rmtree(directory / "faces.zarr")
    bf.ingest(directory / "photos", directory / "faces.zarr")
    with pytest.raises(bf.InputError, match="stored under 'renamed'"):
        bf.erase(job, old_label)
    assert bf.erase(job, "renamed")["people"] == 4


def test_job_erase_names_the_stored_label_of_a_relabeled_array(tmp_path):
    np.savez(tmp_path / "source.npz", X=IMAGES[:30], y=np.repeat(["ann", "bob", "cy"], 10))
    job = write_job_file(tmp_path, MINIMAL_JOB_TEXT.replace("photos", "source.npz"))
    bf.run_job(job)
    np.savez(tmp_path / "source.npz", X=IMAGES[:30], y=np.repeat(["anne", "bob", "cy"], 10))
    with pytest.raises(bf.InputError, match="stored under 'ann'"):
        bf.erase(job, "anne")


@pytest.mark.parametrize("mode", MODES)
def test_erased_images_are_skipped_after_relabeling_and_metadata_edits(source, ingest, mode, monkeypatch):
    ingest().erase("ann")
    source.move_path("ann", "other")
    edit_metadata(source.path / "other")
    faces = ingest(mode)
    assert (read_rows(faces), faces.report.removed_earlier) == (list_rows_except(source, "other"), 4)
    decode_calls = count_calls(monkeypatch, CropResizer, "resize_image")
    assert (ingest().version, decode_calls) == (faces.version, [])
    assert read_rows(ingest(restore=["other"])) == source.read_expected_rows()
    edit_metadata(source.path / "other")
    assert read_rows(ingest("overwrite")) == source.read_expected_rows()


@pytest.mark.parametrize(("mode", "pixels"), [("sync", True), ("overwrite", False)])
def test_erased_faces_are_skipped_after_exif_edits_and_a_shared_image_keeps_its_other_face(lfw, tmp_path, mode, pixels):
    directories = [directory for directory in sorted(lfw.iterdir()) if len(list(directory.iterdir())) == 10]
    ann, bob = ([Image.open(path) for path in sorted(directory.iterdir())[:3]] for directory in directories[:2])
    images = {"ann/0.png": ann[0], "ann/1.png": ann[1], "bob/0.png": bob[0], "bob/1.png": bob[1]}
    images |= dict.fromkeys(["ann/group.png", "bob/group.png"], combine_side_by_side(bob[2], ann[2]))
    images["ann/behind.png"] = combine_side_by_side(ann[2], Image.open(next(directories[2].iterdir())))
    source_path = save_images(tmp_path / "photos", images)
    faces = bf.ingest(source_path, tmp_path / "faces", pixels=pixels)
    assert len(faces) == len(images)
    expected_rows = read_rows(faces.erase("ann"))
    (source_path / "ann").rename(source_path / "other")
    exif = Image.Exif()
    exif[ExifTags.Base.Artist] = "edited"
    for name, image in images.items():
        image.save(source_path / name.replace("ann", "other"), exif=exif)
    faces = bf.ingest(source_path, tmp_path / "faces", pixels=pixels, **{mode: True})
    assert (read_rows(faces), faces.report.removed_earlier) == (expected_rows, 4)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", ["array", "face set"])
def test_erased_rows_are_skipped_and_a_shared_row_stays_with_the_other_identity(tmp_path, kind, mode):
    X = np.random.default_rng(0).normal(size=(9, 8))
    X[3] = X[0]

    def ingest_as(labels, **options):
        if kind == "array":
            path = tmp_path / "source.npz"
            np.savez(path, X=X, y=np.repeat(labels, 3))
        else:
            path = tmp_path / "source"
            bf.FaceSet.from_arrays(X, np.repeat(labels, 3), path, overwrite=True)
        return bf.ingest(path, tmp_path / "faces", **options)

    ingest_as(["ann", "bob", "cy"]).erase("ann")
    for label in ("Ann", "other"):
        assert ingest_as([label, "bob", "cy"], **{mode: True}).labels.tolist() == ["bob"] * 3 + ["cy"] * 3
    assert sorted(ingest_as(["other", "rob", "cy"], sync=True).labels) == ["cy"] * 3 + ["rob"] * 3


def test_append_and_from_arrays_reject_erased_rows_but_not_removed_ones(tmp_path):
    X = np.eye(6)
    y = ["ann", "ann", "bob", "bob", "cy", "cy"]
    faces = bf.FaceSet.from_arrays(X, y, tmp_path).remove("bob").erase("ann")
    assert faces.append(X[2:4], ["rob", "rob"]).people.tolist() == ["cy", "rob"]
    for _ in range(2):
        with pytest.raises(bf.InputError, match="labeled 'other' were erased"):
            faces.append(X[:1], ["other"])
        with pytest.raises(bf.InputError, match="labeled 'other' were erased"):
            bf.FaceSet.from_arrays(X[:1], ["other"], tmp_path, overwrite=True)
        faces = bf.FaceSet.from_arrays(X[4:], y[4:], tmp_path, overwrite=True)


@pytest.mark.parametrize("mode", MODES)
def test_respelled_directory_is_skipped_with_its_new_images_until_restored(source, ingest, mode):
    ingest().erase("ann")
    source.move_path("ann", "ANN")
    source.add_image("ANN/9.pgm")
    faces = ingest(mode)
    assert read_rows(faces) == list_rows_except(source, "ANN")
    assert Image.open(source.path / "ANN/9.pgm").tobytes() not in read_store_bytes(faces)
    assert ingest(restore=["ann"]).labels.tolist().count("ann") == 5


@pytest.mark.parametrize("mode", MODES)
def test_other_identities_with_similar_labels_keep_their_rows_and_file_names(source, ingest, mode):
    source.add_image("Ann/Ann_1.pgm")
    source.add_image("Ann Marie/AnnMarie.pgm")
    source.copy_path("ann/0.pgm", "bob/9.pgm")
    ingest().erase("ann")
    source.add_image("ANN/0.pgm")
    edit_metadata(source.path / "bob")
    assert read_rows(ingest(mode)) == list_rows_except(source, "ann")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("bob/Zoe_Lee_1.jpg", "bob/~_1.jpg"),
        ("zoe-lee and ZO\u00cb LEE", "~ and ~"),
        ("withZoeLee01.jpg", "with~01.jpg"),
        ("IMG2zoe\u0308lee", "IMG2~"),
        ("\uff3a\uff4f\uff45%20Lee", "~"),
        ("\u548c\u5f20\u4e09.jpg", "\u548c~.jpg"),
        ("zoe/lee.jpg, Zoe Leeds, s10, 7", "zoe/lee.jpg, Zoe Leeds, s10, 7"),
    ],
)
def test_scrubbing_replaces_every_spelling_and_only_whole_tokens(text, expected):
    overrides = (
        LabelOverrides().with_erased("Zo\u00eb Lee").with_erased("\u5f20\u4e09").with_erased("s1").with_erased(7)
    )
    assert overrides.redact_text(text, "bob") == expected


def test_spellings_of_current_and_former_labels_are_redacted_from_file_names(source, ingest):
    source.add_image("bob/with ANN.pgm")
    source.add_image("bob/zed_quux.pgm")
    source.add_image("cy/Final-Name.pgm")
    source.move_path("ann", "Zed Quux")
    ingest().rename("Zed Quux", "FinalName").erase("FinalName")
    for mode in ("sync", "overwrite"):
        faces = ingest(mode)
        scrubbed_files = sorted(file for file in faces.files().tolist() if "~" in file)
        assert scrubbed_files == ["bob/with ~.pgm", "bob/~.pgm", "cy/~.pgm"]
        assert b"quux" not in read_store_bytes(faces).lower()


def test_tombstones_without_content_hashes_match_spellings_and_are_completed(tmp_path):
    def ingest_as(label):
        np.savez(tmp_path / "source.npz", X=np.eye(4), y=[label, label, "bob", "bob"])
        return bf.ingest(tmp_path / "source.npz", tmp_path / "faces", sync=True)

    # Build the state that format 2 stored for an erasure.
    ingest_as("ann_lee").remove("ann_lee").compact()
    store = VersionedStore.from_path(tmp_path / "faces", FACE_SET_KIND)
    store.commit_metadata(store.open(), lambda base: (base.segments, base.body | {"erased": [hash_label("ann_lee")]}))
    for label in ("Ann Lee", "AnnLee", "ann_lee", "other"):
        assert ingest_as(label).people.tolist() == ["bob"]


def test_concurrent_job_erasures_all_succeed(job):
    labels = [str(NAMES[index]) for index in (0, 0, 10, 20)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda label: bf.erase(job, label), labels))
    assert [result["status"] for result in results] == ["erased"] * 4
    assert bf.load(job.parent / "models").classes_.tolist() == [NAMES[30], NAMES[40]]
    assert bf.check(job.parent / "faces.zarr") == []


@pytest.mark.parametrize("call_index", range(5))
def test_job_erase_survives_another_erasure_at_each_label_read(job, monkeypatch, call_index):
    read_labels = Snapshot.read_labels
    calls = []

    def erase_then_read(snapshot):
        calls.append(snapshot)
        if len(calls) == call_index + 1:
            bf.FaceSet.open(job.parent / "faces.zarr").erase(NAMES[10])
        return read_labels(snapshot)

    monkeypatch.setattr(Snapshot, "read_labels", erase_then_read)
    assert bf.erase(job, NAMES[0])["status"] == "erased"
    assert NAMES[0] not in bf.load(job.parent / "models").classes_
    assert len(calls) > call_index


@pytest.mark.parametrize(
    ("operation", "directory"),
    [("purge_old_versions", "faces.zarr"), ("purge_old_versions", "models"), ("delete_recursive", "versions")],
)
def test_erase_raises_if_data_remains_and_succeeds_when_repeated(job, monkeypatch, operation, directory):
    original_operation = getattr(LocalLocation, operation)

    def deny_access(location, *arguments):
        if location.name == directory:
            raise bf.StoreError("AccessDenied")
        return original_operation(location, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(LocalLocation, operation, deny_access)
        for _ in range(2):
            with pytest.raises(bf.StoreError, match="AccessDenied"):
                bf.erase(job, NAMES[0])
    assert bf.erase(job, NAMES[0])["version"] == 2
    assert len(list(job.parent.glob("models/versions/*"))) == 1
