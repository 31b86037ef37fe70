"""A sync keeps and reports the rows of files that are in the source but cannot be read."""

import errno
import os
from pathlib import Path

import pytest
from helpers import write_images
from job_directories import IMAGES, NAMES, write_job_file
from source_directory import SourceDirectory, read_rows

import bigface as bf
from bigface.jobs.config import read_job
from bigface.jobs.job_plan import plan_job
from bigface.storage.local import LocalLocation


@pytest.fixture
def source(tmp_path):
    source = SourceDirectory(tmp_path / "photos", ("ann", "anna", "bob", "cy"))
    source.add_image("ann/old/0.pgm")
    return source


def inject_error(monkeypatch, operation, error_number, label="ann"):
    """Make ``operation`` fail for the paths of one label. File modes would not restrict root."""
    owner = os if operation == "scandir" else LocalLocation
    original = getattr(owner, operation)

    def call_with_fault(*arguments):
        if label in Path(*map(str, arguments)).parts:
            raise OSError(error_number, os.strerror(error_number))
        return original(*arguments)

    monkeypatch.setattr(owner, operation, call_with_fault)


def write_csv_list(source, batch):
    lines = [f"{name},{name.split('/')[0]},{batch}\n" for name in source.list_files()]
    path = source.path / "list.csv"
    path.write_text("".join(["path,person,batch\n", *lines]))
    return path


@pytest.mark.parametrize("error_number", [errno.EACCES, errno.EIO])
@pytest.mark.parametrize("operation", ["read", "stat_file", "scandir"])
def test_sync_retains_unreadable_files_and_applies_deletions(source, tmp_path, operation, error_number):
    def sync_source():
        return bf.ingest(source.path, tmp_path / "faces", sync=True, skip_bad=True)

    sync_source()
    source.change_modes()
    source.delete_paths("anna/0.pgm")
    with pytest.MonkeyPatch.context() as patch:
        inject_error(patch, operation, error_number)
        for _ in range(2):
            faces = sync_source()
            assert (faces.report.retained, faces.report.skipped[0]["file"][:4]) == (5, "ann/")
            assert os.strerror(error_number) in faces.report.skipped[0]["problem"]
            retained_rows = read_rows(faces.compact())
    assert retained_rows == source.read_expected_rows()
    source.delete_paths("ann/1.pgm")
    faces = sync_source()
    assert (read_rows(faces), faces.report.retained, faces.report.added) == (source.read_expected_rows(), 0, 0)


@pytest.mark.parametrize("size_bytes", [0, 5, 40])
def test_row_is_retained_until_its_replacement_file_is_complete(source, tmp_path, size_bytes):
    expected_rows = read_rows(bf.ingest(source.path, tmp_path / "faces"))
    source.add_image("ann/0.pgm")
    path = source.path / "ann/0.pgm"
    data = path.read_bytes()
    path.write_bytes(data[:size_bytes])
    assert read_rows(bf.ingest(source.path, tmp_path / "faces", sync=True, skip_bad="few")) == expected_rows
    path.write_bytes(data)
    assert read_rows(bf.ingest(source.path, tmp_path / "faces", sync=True)) == source.read_expected_rows()


def test_csv_listed_file_is_retained_if_unreadable_but_not_if_deleted(source, tmp_path, monkeypatch):
    expected_rows = [row for row in source.read_expected_rows() if row[0] != "bob/0.pgm"]
    bf.ingest(write_csv_list(source, 1), tmp_path / "faces")
    (source.path / "list.csv").unlink()
    list_path = write_csv_list(source, 2)
    source.delete_paths("bob/0.pgm")
    inject_error(monkeypatch, "stat_file", errno.EACCES)
    assert read_rows(bf.ingest(list_path, tmp_path / "faces", sync=True, skip_bad=True)) == expected_rows


def test_rows_with_redacted_file_names_are_retained(source, tmp_path, monkeypatch):
    source.add_image("bob/with cy/0.pgm")
    expected_rows = read_rows(bf.ingest(source.path, tmp_path / "faces").erase("cy"))
    inject_error(monkeypatch, "scandir", errno.EACCES, "with cy")
    assert read_rows(bf.ingest(source.path, tmp_path / "faces", sync=True, skip_bad=True)) == expected_rows


def test_job_keeps_an_identity_whose_directory_cannot_be_listed(tmp_path, monkeypatch):
    write_images(tmp_path / "photos", IMAGES[:30], NAMES[:30])
    job = write_job_file(tmp_path)
    bf.run_job(job)
    inject_error(monkeypatch, "scandir", errno.EACCES, NAMES[0])
    assert plan_job(read_job(job))["gone_images"] == 0
    outcome = bf.run_job(job)
    assert (outcome["status"], outcome["people"], outcome["skipped"]) == ("unchanged", 3, 1)
