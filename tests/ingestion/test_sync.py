"""Synchronizing a face set with changes in its source."""

import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from helpers import read_all_files
from PIL import Image
from source_directory import SourceDirectory, count_calls, read_rows, run_until_write

import bigface as bf
from bigface.dataset.faceset import FACE_SET_KIND
from bigface.execution.executor import Executor
from bigface.ingestion.options import IngestOptions
from bigface.ingestion.pipeline import IngestPipeline
from bigface.jobs.error_formatting import format_job_key
from bigface.photos.crop_resizer import CropResizer
from bigface.storage.addresses import resolve_location
from bigface.storage.local import LocalLocation
from bigface.storage.store import VersionedStore


@pytest.fixture
def source(tmp_path):
    return SourceDirectory(tmp_path / "photos")


@pytest.fixture
def store(tmp_path):
    return tmp_path / "faces"


@pytest.fixture
def sync(source, store):
    bf.ingest(source.path, store)
    return lambda **options: bf.ingest(source.path, store, sync=True, **options)


@pytest.fixture
def decode_calls(sync, monkeypatch):
    return count_calls(monkeypatch, CropResizer, "resize_image")


def assert_equals_fresh_ingest(faces, source_path, tmp_path):
    fresh = bf.ingest(source_path, tmp_path / "fresh", overwrite=True)
    assert read_rows(faces) == read_rows(fresh)
    assert sorted(faces.read_row_hashes().tolist()) == sorted(fresh.read_row_hashes().tolist())


# Each change, with the expected numbers of decoded, added, moved and missing images.
CHANGES = {
    "image deleted": (lambda source: source.delete_paths("ann/1.pgm"), (0, 0, 0, 1)),
    "identity deleted": (lambda source: source.delete_paths("bob"), (0, 0, 0, 4)),
    "image moved": (lambda source: source.move_path("ann/1.pgm", "bob/9.pgm"), (0, 0, 1, 0)),
    "image moved deeper": (lambda source: source.move_path("ann/1.pgm", "ann/old/1.pgm"), (0, 0, 1, 0)),
    "image copied": (lambda source: source.copy_path("ann/1.pgm", "ann/old/1.pgm"), (0, 1, 0, 0)),
    "directory renamed": (lambda source: source.move_path("ann", "anne"), (0, 0, 4, 0)),
    "all renamed": (
        lambda source: [source.move_path(label, label.upper()) for label in ("ann", "bob", "cy", "di")],
        (0, 0, 16, 0),
    ),
    "image corrected": (lambda source: source.overwrite_keeping_stat("cy/0.pgm"), (1, 1, 0, 1)),
    "all corrected": (lambda source: list(map(source.overwrite_keeping_stat, source.list_files())), (16, 16, 0, 16)),
    "chmod": (SourceDirectory.change_modes, (0, 0, 0, 0)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_sync_applies_each_change_with_minimal_decoding(change, source, sync, decode_calls, tmp_path, monkeypatch):
    apply_change, expected = CHANGES[change]
    apply_change(source)
    faces = sync()
    assert (len(decode_calls), faces.report.added, faces.report.moved, faces.report.vanished) == expected
    assert read_rows(faces) == source.read_expected_rows()
    reads = count_calls(monkeypatch, LocalLocation, "read")
    assert sync().version == faces.version
    assert not [key for _, key in reads if key.endswith(".pgm")]
    assert_equals_fresh_ingest(faces, source.path, tmp_path)


def test_append_rereads_files_once_after_chmod_and_deletes_nothing(source, store, decode_calls, monkeypatch):
    before = source.read_expected_rows()
    source.change_modes()
    source.delete_paths("ann")
    bf.ingest(source.path, store, append=True)
    reads = count_calls(monkeypatch, LocalLocation, "read")
    assert read_rows(bf.ingest(source.path, store, append=True)) == before
    assert not decode_calls
    assert not [key for _, key in reads if key.endswith(".pgm")]


def apply_random_change(source, rng):
    """Add, overwrite, move, copy or delete a file, change all modes, or move a label's directory."""
    files = source.list_files()
    file = rng.choice(files)
    label = rng.choice(["ann", "bob", "cy", "di", "ed", "flo"])
    subdirectory = rng.choice(["", "old/"])
    new_file = f"{label}/{subdirectory}{rng.randrange(6)}.pgm"
    label_directory = file.split("/")[0]
    outside_path = source.path.with_name("away")
    changes = [lambda: source.add_image(new_file), lambda: source.overwrite_keeping_stat(file), source.change_modes]
    if new_file != file:
        changes += [lambda: source.move_path(file, new_file), lambda: source.copy_path(file, new_file)]
    if not (source.path / label).exists():
        changes.append(lambda: source.move_path(label_directory, label))
        if outside_path.exists():
            changes.append(lambda: outside_path.rename(source.path / label))
    if not outside_path.exists():
        changes.append(lambda: source.move_path(label_directory, outside_path))
    changes.append(lambda: source.delete_paths(file))
    if len({name.split("/")[0] for name in files}) <= 2:
        changes = changes[:1]
    apply_change = rng.choice(changes)
    apply_change()


@pytest.mark.parametrize("seed", range(5))
def test_sync_after_random_changes_equals_a_fresh_ingest(seed, source, sync, decode_calls, tmp_path, monkeypatch):
    monkeypatch.setattr("bigface.ingestion.image_ingester._MAX_BATCH_SIZE", 5)
    rng = random.Random(seed)
    stored_pixels = {pixels for *_, pixels in source.read_expected_rows()}
    for _ in range(12):
        for _ in range(rng.randint(1, 3)):
            apply_random_change(source, rng)
        decode_calls.clear()
        faces = sync(max_vanished=1)
        rows = source.read_expected_rows()
        assert len(decode_calls) == sum(pixels not in stored_pixels for *_, pixels in rows)
        assert read_rows(faces) == rows
        stored_pixels |= {pixels for *_, pixels in rows}
        if rng.random() < 0.2:
            assert read_rows(faces.compact()) == rows
            stored_pixels = {pixels for *_, pixels in rows}
    assert_equals_fresh_ingest(faces, source.path, tmp_path)


def test_repeated_syncs_on_s3_follow_the_source(source, s3, tmp_path):
    bucket = resolve_location(f"{s3}/photos")
    rng = random.Random(0)
    for _ in range(7):
        files = {name: (source.path / name).read_bytes() for name in source.list_files()}
        bucket.map_concurrent(bucket.delete_recursive, [key for key in bucket.iter_keys() if key not in files])
        bucket.write_new(files)
        faces = bf.ingest(str(bucket), f"{s3}/faces", sync=True, max_vanished=1)
        assert read_rows(faces) == source.read_expected_rows()
        apply_random_change(source, rng)
        apply_random_change(source, rng)


def make_archive_writer(archive_format):
    """Return a function that packs a source directory into an archive, and returns its path."""
    return lambda source: shutil.make_archive(source.path.with_name("a"), archive_format, source.path.parent, "photos")


def write_csv_list(source):
    lines = [f"photos/{name},{name.split('/')[0]},{len(source.list_files()) % 2}\n" for name in source.list_files()]
    path = source.path.with_name("list.csv")
    path.write_text("".join(["path,person,batch\n", *lines, lines[0]]))
    return path


def write_npz(source):
    names = source.list_files() + source.list_files()[:1]
    images = [np.asarray(Image.open(source.path / name)) for name in names]
    path = source.path.with_name("a.npz")
    np.savez(path, X=images, y=[name.split("/")[0] for name in names])
    return path


def write_face_set(source):
    return bf.ingest(source.path, source.path.with_name("other"), overwrite=True).path


@pytest.mark.parametrize(
    "package_source",
    [make_archive_writer("zip"), make_archive_writer("gztar"), write_csv_list, write_npz, write_face_set],
)
def test_sync_supports_every_source_kind(package_source, source, store, tmp_path):
    bf.ingest(package_source(source), store, sync=True)
    for change in ("image moved deeper", "identity deleted", "directory renamed", "image corrected", "chmod"):
        apply_change, _ = CHANGES[change]
        apply_change(source)
        packaged_path = package_source(source)
        faces = bf.ingest(packaged_path, store, sync=True)
        assert_equals_fresh_ingest(faces, packaged_path, tmp_path)
        fresh = bf.FaceSet.open(tmp_path / "fresh")
        assert all(sorted(faces.column(name)) == sorted(fresh.column(name)) for name in fresh.columns)
        assert bf.ingest(packaged_path, store, sync=True).version == faces.version


def test_missing_row_is_restored_without_decoding_until_compaction(source, store, sync, decode_calls):
    rows = source.read_expected_rows()
    source.move_path("ann", "../away")
    assert "ann" not in sync().people
    source.move_path("../away", "ann")
    faces = sync()
    assert (read_rows(faces), faces.report.added, len(decode_calls)) == (rows, 4, 0)
    source.move_path("ann", "../away")
    sync().compact()
    assert rows[0][2] not in b"".join(read_all_files(store).values())
    source.move_path("../away", "ann")
    assert read_rows(sync()) == rows


def test_sync_keeps_the_rows_of_other_sources(source, store, sync, tmp_path):
    other_source = SourceDirectory(tmp_path / "other", labels=("ann", "zed"), images_per_label=1, seed=100)
    bf.ingest(other_source.path, store, append=True).append(np.zeros((1, 8, 8), np.uint8), ["bob"])
    source.delete_paths("ann/0.pgm")
    assert read_rows(sync()) == sorted(
        [*source.read_expected_rows(), *other_source.read_expected_rows(), ("", "bob", bytes(64))]
    )


def test_sync_follows_a_relocated_source(source, store, sync, decode_calls, tmp_path):
    source.path = source.path.rename(tmp_path / "mounted elsewhere")
    source.delete_paths("ann/0.pgm")
    source.move_path("bob", "rob")
    assert read_rows(sync()) == source.read_expected_rows()
    source.delete_paths("cy/1.pgm")
    assert read_rows(sync()) == source.read_expected_rows()
    assert not decode_calls


@pytest.mark.parametrize("deleted_paths", [("ann", "bob"), ("ann", "bob", "cy", "di"), ("",)])
def test_sync_fails_without_changes_if_too_many_files_are_missing(deleted_paths, source, store, sync, cli):
    before = read_all_files(store)
    source.delete_paths(*deleted_paths)
    result = cli("ingest", source.path, store, "--sync")
    missing_count = 16 if deleted_paths == ("",) else 4 * len(deleted_paths)
    result.assert_fails(f"{missing_count} of the 16", "mounted", "--max-vanished 1", "--append")
    with pytest.raises(bf.InputError) as failure:
        sync()
    assert read_all_files(store) == before
    job_message = failure.value.format_message(format_job_key)
    assert "--" not in job_message
    assert "[ingest] max_vanished = 1 " in job_message
    assert read_rows(sync(max_vanished=1)) == source.read_expected_rows()


def test_only_an_append_accepts_an_empty_existing_directory(store, sync, tmp_path):
    (tmp_path / "inbox").mkdir()
    assert bf.ingest(tmp_path / "inbox", store, append=True).version == 1
    for name, mode in (("inbx", "append"), ("inbx", "sync"), ("inbox", "sync")):
        with pytest.raises(bf.InputError, match=r"No photos were found .* Check the path"):
            bf.ingest(tmp_path / name, store, **{mode: True})


def test_sync_rejects_a_source_whose_files_were_all_replaced(source, sync):
    for name in source.list_files():
        source.delete_paths(name)
        source.add_image(name.replace(".", "-new."))
    with pytest.raises(bf.InputError, match="inbox"):
        sync()


def test_skip_bad_few_tolerates_few_unreadable_files_only(source, store, sync):
    (source.path / "ann/upload.jpg").write_bytes(b"\xff\xd8\xff")
    (source.path / "bob/self.jpg").symlink_to("self.jpg")
    source.add_image("ed/0.pgm")
    with pytest.raises(bf.InputError, match="--skip-bad") as failure:
        sync()
    assert failure.value.format_message(format_job_key).endswith("use [ingest] skip_bad = true.")
    faces = sync(skip_bad="few")
    assert [skipped["file"] for skipped in faces.report.skipped] == ["ann/upload.jpg", "bob/self.jpg"]
    assert "ed" in faces.people
    for index in range(10):
        (source.path / f"cy/{index}.jpg").write_bytes(b"")
    with pytest.raises(bf.InputError, match="12 of 29 files"):
        sync(skip_bad="few")


def test_preview_decodes_and_writes_nothing(source, store, decode_calls):
    source.delete_paths("ann")
    source.add_image("ed/0.pgm")
    before = read_all_files(store)
    preview = IngestPipeline(
        resolve_location(source.path),
        VersionedStore.from_path(store, FACE_SET_KIND),
        IngestOptions(sync=True),
        Executor.from_memory_limit(),
    ).preview_changes()
    assert (preview.new_count, preview.missing_count, preview.schema.shape) == (1, 4, (8, 8))
    assert sorted(preview.labels.to_array()) == [label for _, label, _ in source.read_expected_rows()]
    assert (read_all_files(store), decode_calls) == (before, [])


def test_concurrent_syncs_and_compactions_are_consistent(source, store, sync):
    source.move_path("ann", "anne")
    source.delete_paths("bob/1.pgm")
    source.add_image("ed/0.pgm")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda task_index: sync() if task_index % 2 else bf.FaceSet.open(store).compact(), range(12)))
    assert read_rows(store) == source.read_expected_rows()
    assert bf.check(store) == []


def test_sync_killed_at_any_write_resumes_after_more_changes(source, store, sync, tmp_path, monkeypatch):
    monkeypatch.setattr("bigface.ingestion.image_ingester._MAX_BATCH_SIZE", 2)
    source.move_path("ann", "anne")
    source.delete_paths("bob/1.pgm")
    for write_count in range(100):
        copy = shutil.copytree(store, tmp_path / str(write_count))
        source.add_image("anne/00.pgm")
        if run_until_write(write_count, partial(bf.ingest, source.path, copy, sync=True)):
            break
        assert read_rows(copy) in (read_rows(store), source.read_expected_rows())
        source.delete_paths("anne/00.pgm")
        assert read_rows(bf.ingest(source.path, copy, sync=True)) == source.read_expected_rows()
    assert 6 < write_count < 99


def test_format_1_store_keeps_its_rows_and_then_follows_its_source(tmp_path, store):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1/faces", store)
    source_path = tmp_path / "photos"
    source_path.mkdir()
    for index, (image, name) in enumerate(zip(*bf.synthetic_faces(12, 3, size=(16, 16)), strict=True)):
        Image.fromarray(image).save(source_path / f"{name}_{index}.png")
    before = read_rows(store)
    (source_path / "synthetic-002_6.png").unlink()
    faces = bf.ingest(source_path, store, sync=True)
    assert (read_rows(faces), faces.report.removed_earlier) == (before, 6)
    (source_path / "synthetic-003_9.png").unlink()
    after = read_rows(bf.ingest(source_path, store, sync=True).compact())
    assert after == [row for row in before if row[0] != "synthetic-003_9.png"]
