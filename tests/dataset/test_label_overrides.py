"""Renaming, removing and erasing, which every later ingest applies."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from helpers import read_all_files
from source_directory import SourceDirectory, read_rows, run_until_write

import bigface as bf

PRIVATE_LABEL = "Zo\u00eb Private"
INGEST_OPTIONS = [{"sync": True}, {"append": True}, {"overwrite": True}]


@pytest.fixture
def source(tmp_path):
    return SourceDirectory(tmp_path / "photos", ("ann", "bob", PRIVATE_LABEL))


@pytest.fixture
def faces(source, tmp_path, monkeypatch):
    monkeypatch.setattr("bigface.ingestion.image_ingester._MAX_BATCH_SIZE", 5)
    return bf.ingest(source.path, tmp_path / "faces")


def read_store_bytes(faces):
    """Return the concatenated contents and paths of all files in the store of ``faces``."""
    files = read_all_files(Path(faces.path))
    return b"".join([*files.values(), *(bytes(path) for path in files)])


def assert_rows_survive_ingests(faces, source, expected):
    """Assert that every mode of ingest gives the ``expected`` rows, also after a compaction."""
    for options in (*INGEST_OPTIONS, INGEST_OPTIONS[0]):
        source.change_modes()
        assert read_rows(bf.ingest(source.path, faces.path, **options)) == expected
        if "sync" in options:
            bf.FaceSet.open(faces.path).compact()


@pytest.mark.parametrize("new_label", ["anne", "bob"])
def test_rename_and_merge_keep_the_row_order_and_survive_ingests(faces, source, new_label):
    labels = faces.labels.tolist()
    images = faces.images.compute()
    assert faces.rename("ann", new_label).labels.tolist() == [
        new_label if label == "ann" else label for label in labels
    ]
    np.testing.assert_array_equal(faces.images.compute(), images)
    assert bf.ingest(source.path, faces.path, sync=True).version == faces.version
    source.add_image("ann/9.pgm")
    source_rows = source.read_expected_rows()
    expected = [(file, new_label if label == "ann" else label, pixels) for file, label, pixels in source_rows]
    assert_rows_survive_ingests(faces, source, expected)


def test_renames_can_be_chained_swapped_and_reverted(faces, source):
    faces.rename("ann", "spare").rename("bob", "ann").rename("spare", "bob").rename(PRIVATE_LABEL, "x").rename(
        "x", PRIVATE_LABEL
    )
    new_labels = {"ann": "bob", "bob": "ann", PRIVATE_LABEL: PRIVATE_LABEL}
    assert_rows_survive_ingests(
        faces, source, [(file, new_labels[label], pixels) for file, label, pixels in source.read_expected_rows()]
    )


def test_rename_preserves_the_label_type(tmp_path):
    np.savez(tmp_path / "a.npz", X=np.eye(4), y=[1, 2, 2, 3])
    faces = bf.ingest(tmp_path / "a.npz", tmp_path / "faces").rename("2", "300").remove(photos=2)
    for options in INGEST_OPTIONS:
        assert bf.ingest(tmp_path / "a.npz", faces.path, **options).labels.tolist() == [1, 300, 3]
    with pytest.raises(bf.InputError, match="have type int, such as 1, so 'ann'"):
        faces.rename(1, "ann")
    with pytest.raises(bf.InputError, match="Unknown person 2"):
        faces.rename(2, 5)


def test_removed_image_is_skipped_after_a_move_until_restored(faces, source):
    faces.remove(photos=["ann/1.pgm", source.path / "bob/2.pgm"])
    source.move_path("ann", "anne")
    bf.ingest(source.path, faces.path, sync=True)
    assert_rows_survive_ingests(
        faces, source, [row for row in source.read_expected_rows() if row[0] not in ("anne/1.pgm", "bob/2.pgm")]
    )
    assert bf.ingest(source.path, faces.path, overwrite=True, size=4).report.removed_earlier == 2
    bf.ingest(source.path, faces.path, overwrite=True, restore=True)
    assert_rows_survive_ingests(faces, source, source.read_expected_rows())


def test_removing_an_image_keeps_its_duplicate(faces, source):
    source.copy_path("ann/1.pgm", "bob/7.pgm")
    bf.ingest(source.path, faces.path, sync=True).remove(photos="7.pgm")
    source.move_path("ann", "anne")
    source.move_path("bob", "rob")
    assert_rows_survive_ingests(faces, source, [row for row in source.read_expected_rows() if row[0] != "rob/7.pgm"])


def test_moved_image_is_not_removed_with_its_former_identity(faces, source):
    source.move_path("ann/1.pgm", "cy/1.pgm")
    bf.ingest(source.path, faces.path, sync=True).remove("ann")
    source.move_path("cy", "cyd")
    assert_rows_survive_ingests(faces, source, [row for row in source.read_expected_rows() if row[1] != "ann"])


@pytest.mark.parametrize(
    ("image", "message"),
    [("ann/9.pgm", "No stored photo matches"), ("1.pgm", "3 photos match"), (99, "No stored photo matches")],
)
def test_unknown_or_ambiguous_image_removes_nothing(faces, image, message):
    with pytest.raises(bf.InputError, match=message):
        faces.remove("bob", photos=[image])
    assert bf.FaceSet.open(faces.path).version == 1


def test_erased_identity_is_absent_from_all_files_and_later_ingests(faces, source, tmp_path):
    source.add_image(f"bob/{PRIVATE_LABEL}_1.pgm")
    source.add_image("Zee/0.pgm")
    source.move_path(f"{PRIVATE_LABEL}/0.pgm", "../away.pgm")
    bf.ingest(source.path, faces.path, sync=True).rename("Zee", PRIVATE_LABEL)
    (source.path / "bob/bad.jpg").write_bytes(b"")
    source.add_image(f"{PRIVATE_LABEL}/unfinished.pgm")
    with pytest.raises(bf.InputError):
        bf.ingest(source.path, faces.path, overwrite=True)
    source.delete_paths("bob/bad.jpg")
    erased_images = [pixels for _, label, pixels in source.read_expected_rows() if label in (PRIVATE_LABEL, "Zee")]
    expected_rows = [
        (file.replace(PRIVATE_LABEL, "~"), label, pixels)
        for file, label, pixels in source.read_expected_rows()
        if label in ("ann", "bob")
    ]

    assert read_rows(faces.erase(PRIVATE_LABEL).erase(PRIVATE_LABEL)) == sorted(expected_rows)
    assert not any(part in read_store_bytes(faces) for part in (b"Private", b"Zee", *erased_images))
    assert (faces.is_erased(PRIVATE_LABEL), faces.is_erased("ann")) == (True, False)
    source.add_image(f"{PRIVATE_LABEL}/new.pgm")
    source.add_image("Zee/new.pgm")
    assert_rows_survive_ingests(faces, source, sorted(expected_rows))
    assert b"Private" not in read_store_bytes(faces)
    for write in (lambda: faces.append(faces.images[:1], [PRIVATE_LABEL]), lambda: faces.rename("ann", PRIVATE_LABEL)):
        with pytest.raises(bf.InputError, match="was erased"):
            write()
    restored = bf.ingest(source.path, faces.path, sync=True, restore=True)
    assert (len(restored), restored.is_erased(PRIVATE_LABEL)) == (len(source.list_files()), False)


def test_restoring_one_identity_restores_no_other(faces, source):
    faces.rename("ann", "anne").erase("anne").erase(PRIVATE_LABEL).remove(photos="bob/0.pgm")
    expected = [
        (file, label.replace("ann", "anne"), pixels)
        for file, label, pixels in source.read_expected_rows()
        if label != PRIVATE_LABEL
    ]
    bf.ingest(source.path, faces.path, sync=True, restore=["anne"])
    assert_rows_survive_ingests(faces, source, [row for row in expected if row[0] != "bob/0.pgm"])


def test_erase_rejects_an_unknown_or_renamed_label(faces):
    with pytest.raises(bf.InputError, match="Did you mean 'ann'"):
        faces.erase("Ann")
    with pytest.raises(bf.InputError, match="renamed to 'rob'"):
        faces.rename("bob", "rob").erase("bob")
    assert faces.erase("nobody", missing_ok=True).is_erased("nobody")


def test_erase_completes_after_a_kill_at_any_write(faces, tmp_path):
    expected = [row for row in read_rows(faces) if row[1] != PRIVATE_LABEL]
    for write_count in range(100):
        copied_faces = bf.FaceSet.open(shutil.copytree(faces.path, tmp_path / str(write_count)))
        if run_until_write(write_count, partial(copied_faces.erase, PRIVATE_LABEL)):
            break
        assert read_rows(bf.FaceSet.open(copied_faces.path).erase(PRIVATE_LABEL)) == expected
        assert b"Private" not in read_store_bytes(copied_faces)
    assert 8 < write_count < 99
