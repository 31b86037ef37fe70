"""Directories and files that storage devices, cameras and editors leave among images."""

import shutil

import pytest
from helpers import write_images

import bigface as bf
from bigface.ingestion.readers.file_tree import is_ignored_file, is_text_file

MP4_HEADER = b"\0\0\0\x18ftypmp42\0\0\0\0mp42isom" + bytes(100)


def test_system_directories_and_videos_are_ignored(tmp_path):
    root = tmp_path / "images"
    first_path, *_ = write_images(root, *bf.synthetic_faces(3, 3, size=(14, 16)))
    shutil.copytree(first_path.parent, root / "None")
    expected_labels = sorted(path.name for path in root.iterdir())
    for name in ("#recycle", "#snapshot", "@Recycle", "@Recently-Snapshot", "~snapshot", "lost+found", "None/@eaDir"):
        shutil.copytree(first_path.parent, root / name / "ann")
    for name in ("a.m4v", "a.3GP", "PXL_1.MP", "a.webm", "00001.MTS", "a.LRV", "a.THM", "no suffix", "a.unknown"):
        (root / "None" / name).write_bytes(MP4_HEADER)
    faces = bf.ingest(root, tmp_path / "faces", size=(14, 16))
    assert faces.people.tolist() == expected_labels
    assert len(faces) == 12
    assert faces.report.passed_over == 30
    assert len(bf.Recognizer(false_accept=None).fit(faces).identify(root)) == 12


@pytest.mark.parametrize("name", ["@ann/1.jpg", "#7/1.jpg", "None/1.jpg", "snapshot/1.jpg", "ann/PXL_1.MP.jpg"])
def test_similar_names_are_not_ignored(name):
    assert not is_ignored_file(name)


def test_corrupt_images_are_not_classified_as_videos():
    assert not is_text_file("a.jpg", MP4_HEADER)
    assert not is_text_file("a", MP4_HEADER.replace(b"mp42", b"heic"))
