"""`remove(photos=...)` removes the intended image, and repeating it removes no other."""

import time
from pathlib import Path

import numpy as np
import pytest
from source_directory import SourceDirectory

import bigface as bf
from bigface.dataset.file_matching import find_rows_by_path
from bigface.execution.labels import EncodedLabels


@pytest.fixture
def faces(tmp_path, monkeypatch):
    """ann/0.pgm and ann/old/1.pgm from a directory, and carol's 0.pgm and old/1.pgm from a list."""
    monkeypatch.chdir(tmp_path)
    SourceDirectory(tmp_path / "photos", ["ann"], images_per_label=1).add_image("ann/old/1.pgm")
    listed_source = SourceDirectory(tmp_path / "extra", [], seed=100)
    listed_source.add_image("0.pgm")
    listed_source.add_image("old/1.pgm")
    Path("extra/list.csv").write_text("0.pgm,carol\nold/1.pgm,carol\n")
    bf.ingest("photos", "faces")
    return bf.ingest("extra/list.csv", "faces", append=True)


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize(
    ("path", "removed_file"),
    [
        ("ann/0.pgm", "ann/0.pgm"),
        ("photos/ann/0.pgm", "ann/0.pgm"),
        ("/mounted/elsewhere/ann/old/1.pgm", "ann/old/1.pgm"),
        ("0.pgm", "0.pgm"),
        ("old/1.pgm", "old/1.pgm"),
        ("extra/0.pgm", "0.pgm"),
        ("carol/0.pgm", "0.pgm"),
    ],
)
def test_repeated_removal_matches_no_other_image(faces, path, removed_file, compact):
    expected_files = set(faces.files().tolist()) - {removed_file}
    faces.remove(photos=path)
    if compact:
        faces.compact()
    with pytest.raises(bf.InputError, match="No stored photo matches"):
        faces.remove(photos=path)
    assert set(bf.FaceSet.open("faces").files().tolist()) == expected_files


@pytest.mark.parametrize(
    "images",
    [np.array([0, 2]), np.array(["ann/0.pgm", "0.pgm"]), np.array([b"ann/0.pgm", b"0.pgm"]), np.arange(4) % 2 == 0],
)
def test_remove_accepts_arrays(faces, images):
    assert faces.remove(photos=images).files().tolist() == ["ann/old/1.pgm", "old/1.pgm"]


def test_remove_rejects_a_mask_of_the_wrong_length(faces):
    with pytest.raises(bf.InputError, match="mask of length 2"):
        faces.remove(photos=[True, False])


def test_matching_without_provenance_needs_a_directory_or_the_label():
    files = np.array(["1.pgm", "Ann_Lee_2.pgm", "bob/3.pgm", "/data/bob/cy/4.pgm", "cy/5.pgm"])
    labels = EncodedLabels.from_values(["1", "Ann Lee", "renamed", "bob", "cy"])
    paths = ["1/1.pgm", "/data/Ann_Lee_2.pgm", "/data/bob/3.pgm", "4.pgm"]
    assert find_rows_by_path(files, paths, labels).tolist() == [0, 1, 2, 3]
    for path in ("s1/1.pgm", "cy/4.pgm", "bob/cy/5.pgm"):
        with pytest.raises(bf.InputError, match="similar name"):
            find_rows_by_path(files, path, labels)


@pytest.mark.parametrize("stored_name", ["{}/1.jpg", "1.jpg", "/data/{}/1.jpg"])
def test_matching_time_is_linear_when_all_base_names_are_equal(stored_name):
    def measure_cpu_seconds(row_count):
        names = [f"s{index}" for index in range(row_count)]
        files = np.array([stored_name.format(name) for name in names])
        labels = EncodedLabels.from_values(names)
        start_time = time.process_time()
        assert find_rows_by_path(files, [f"{name}/1.jpg" for name in names], labels).tolist() == list(range(row_count))
        return time.process_time() - start_time

    assert measure_cpu_seconds(10_000) < 50 * measure_cpu_seconds(1_000) + 0.5
