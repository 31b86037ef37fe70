"""Embeddings written as an ordinary zarr array."""

import json
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import zarr
from helpers import make_blobs

import bigface as bf
from bigface.errors import StoreError, StoreExistsError
from bigface.storage import plain_zarr
from bigface.storage.addresses import resolve_location


@pytest.fixture(params=["disk", "mount point", "s3"])
def location(request, tmp_path, monkeypatch):
    monkeypatch.setattr(plain_zarr, "READ_BYTES", 160)
    monkeypatch.setattr(plain_zarr, "_MAX_TEXT_CHUNK_ROWS", 16)
    if request.param == "mount point":
        monkeypatch.setattr(os.path, "ismount", lambda path: True)
    root = request.getfixturevalue("s3") if request.param == "s3" else tmp_path
    return resolve_location(root) / "out.zarr"


def write_output(location, value, row_count=35, between_blocks=lambda: None, **options):
    """Write an array that is filled with ``value``. ``between_blocks`` is called after its first block."""

    def iter_blocks():
        yield np.full((20, 4), value, np.float32)
        between_blocks()
        yield np.full((row_count - 20, 4), value, np.float32)

    text_columns = {"people": np.array([f"é{value}"] * row_count).__getitem__}
    plain_zarr.write_array(location, iter_blocks(), (row_count, 4), np.float32, text_columns, **options)


def read_output(location):
    """Return the array's only value and row count. Assert that its labels match and no temporary file remains."""
    array = zarr.open(location.to_zarr_store(), mode="r")[:]
    labels = zarr.open((location / "people").to_zarr_store(), mode="r")[:]
    (value,) = np.unique(array)
    assert labels.tolist() == [f"é{value:.0f}"] * len(array)
    assert not [file.key for file in location.parent.iter_files() if re.search("draft|replacing|new|old", file.key)]
    return value, len(array)


def test_existing_output_is_replaced_only_by_a_complete_overwrite(location):
    write_output(location, 1, row_count=60)
    with pytest.raises(StoreExistsError, match="--overwrite"):
        write_output(location, 2)
    with pytest.raises(ZeroDivisionError):
        write_output(location, 2, between_blocks=lambda: 1 / 0, overwrite=True)
    assert read_output(location) == (1, 60)
    write_output(location, 2, overwrite=True)
    assert read_output(location) == (2, 35)
    assert "4" not in [file.key[0] for file in (location / "c").iter_files()]


@pytest.mark.parametrize("key", ["c/0/0", "c/notes.txt", "zarr.json"])
def test_overwrite_rejects_foreign_files(key, location):
    location.write_new({key: b"user data"})
    with pytest.raises(StoreExistsError, match="not an array that bigface wrote"):
        write_output(location, 1, overwrite=True)
    assert location.read(key) == b"user data"


@pytest.mark.parametrize("subdirectory", ["", "extra"])
def test_overwrite_rejects_a_foreign_uncompressed_array(subdirectory, tmp_path):
    if subdirectory:
        write_output(resolve_location(tmp_path), 1)
    zarr.create_array(tmp_path / subdirectory, data=np.full((35, 4), 7, np.float32), compressors=None)
    with pytest.raises(StoreExistsError, match="not an array that bigface wrote"):
        write_output(resolve_location(tmp_path), 2, overwrite=True)
    assert (zarr.open(tmp_path / subdirectory, mode="r")[:] == 7).all()


def test_overwrite_accepts_an_unmarked_output_of_format_2(tmp_path):
    write_output(resolve_location(tmp_path / "out"), 1)
    for path in tmp_path.rglob("zarr.json"):
        metadata = json.loads(path.read_text())
        del metadata["attributes"]
        path.write_text(json.dumps(metadata))
    write_output(resolve_location(tmp_path / "out"), 2, overwrite=True)
    assert read_output(resolve_location(tmp_path / "out")) == (2, 35)


def test_only_an_unmodified_parquet_output_is_replaced(cli, tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    faces = bf.FaceSet.from_arrays(*make_blobs(40, 8, 4), tmp_path / "faces")
    bf.save(bf.SRDA().fit(faces), tmp_path / "model")
    output = tmp_path / "out.parquet"
    command = "transform", tmp_path / "model", tmp_path / "faces", output
    assert cli(*command).code == 0
    assert cli(*command, "--overwrite").code == 0
    cli(*command).assert_fails("--overwrite")
    table = parquet.read_table(output)
    for edited in (table.replace_schema_metadata(), table[:5], table.append_column("notes", table["person"]), None):
        if edited is None:
            output.write_text("not Parquet")
        else:
            parquet.write_table(edited, output)
        content = output.read_bytes()
        cli(*command, "--overwrite").assert_fails("not marked as an output")
        assert output.read_bytes() == content


def test_overwrite_rejects_foreign_files_added_during_the_write(location):
    write_output(location, 1)
    with pytest.raises(StoreExistsError):
        write_output(
            location, 2, between_blocks=lambda: location.write_new({"c/notes.txt": b"user data"}), overwrite=True
        )
    assert read_output(location) == (1, 35)


def test_write_fails_if_a_concurrent_write_finishes_first(location):
    with pytest.raises(StoreError, match="Another process"):
        write_output(location, 1, between_blocks=lambda: write_output(location, 2), overwrite=True)
    assert read_output(location) == (2, 35)


def test_concurrent_writes_leave_one_consistent_array(location):
    def try_write(value):
        try:
            write_output(location, value, between_blocks=barrier.wait, overwrite=True)
        except StoreError:
            return None
        return value

    barrier = threading.Barrier(3, timeout=20)
    for _ in range(3 if location.is_remote else 20):
        with ThreadPoolExecutor(3) as pool:
            written_values = list(pool.map(try_write, (1, 2, 3)))
        assert read_output(location)[0] in written_values


def test_write_fails_if_a_concurrent_write_finishes_between_its_renames(tmp_path, monkeypatch):
    location = resolve_location(tmp_path / "out")
    rename = Path.rename
    concurrent_values = [3]

    def rename_with_concurrent_write(path, target):
        if path.suffix == ".new" and concurrent_values:
            write_output(location, concurrent_values.pop())
        return rename(path, target)

    write_output(location, 1)
    monkeypatch.setattr(Path, "rename", rename_with_concurrent_write)
    with pytest.raises(StoreError, match="Another process"):
        write_output(location, 2, overwrite=True)
    assert read_output(location) == (3, 35)


@pytest.mark.parametrize("is_superseded", [False, True])
def test_old_array_is_deleted_even_if_a_later_writer_has_moved_the_new_one(is_superseded, tmp_path, monkeypatch):
    location = resolve_location(tmp_path / "out")
    rename = Path.rename
    has_interrupted = False

    def rename_with_concurrent_write(path, target):
        nonlocal has_interrupted
        if path.suffix != ".new" or has_interrupted:
            return rename(path, target)
        has_interrupted = True
        if is_superseded:
            write_output(location, 3)
        try:
            return rename(path, target)
        finally:
            rename(target, tmp_path / "moved")

    write_output(location, 1)
    monkeypatch.setattr(Path, "rename", rename_with_concurrent_write)
    with pytest.raises(StoreError, match="Another process") if is_superseded else nullcontext():
        write_output(location, 2, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["moved"]


@pytest.mark.parametrize("error_type", [PermissionError, KeyboardInterrupt])
def test_old_array_is_restored_if_the_final_rename_fails(error_type, tmp_path, monkeypatch):
    location = resolve_location(tmp_path / "out")
    rename = Path.rename

    def rename_or_fail(path, target):
        if path.suffix == ".new":
            raise error_type
        return rename(path, target)

    write_output(location, 1)
    monkeypatch.setattr(Path, "rename", rename_or_fail)
    with pytest.raises(error_type):
        write_output(location, 2, overwrite=True)
    assert read_output(location) == (1, 35)


def test_overwrite_through_a_symlink_replaces_its_target(tmp_path):
    write_output(resolve_location(tmp_path / "real"), 1)
    os.symlink("real", tmp_path / "link")  # noqa: PTH211
    write_output(resolve_location(tmp_path / "link"), 2, overwrite=True)
    assert read_output(resolve_location(tmp_path / "real")) == (2, 35)
