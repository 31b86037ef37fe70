"""Commits, vacuums and listings, on disk and on S3."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from bigface.errors import DamagedStoreError, StoreError
from bigface.storage import local
from bigface.storage.addresses import resolve_location
from bigface.storage.segments import Segment, SegmentRef, write_segment
from bigface.storage.store import CommitConflictError, VersionedStore

ARRAYS = {"a": np.arange(5), "b": np.ones((2, 3))}


@pytest.fixture(params=["disk", "s3"])
def location(request, tmp_path):
    return resolve_location(tmp_path / "store" if request.param == "disk" else request.getfixturevalue("s3"))


def append_segment(store, base=None):
    with store.start_transaction(base or store.read_latest_manifest()) as transaction:
        ref = transaction.write_segment(ARRAYS)
        return transaction.commit(lambda current: ([*current.segments, ref], {"name": "Ann"}))


def clear_store(store):
    return store.commit_metadata(store.read_latest_manifest(), lambda _: ((), {}), vacuum=True)


def read_all_files(location):
    return {file.key: bytes(location.read(file.key)) for file in location.iter_files()}


def patch_failing_call(monkeypatch, owner, name, failing_call_index, error):
    """Patch ``owner.name`` to raise ``error`` in the call ``failing_call_index``, counted from 0."""
    original_function = getattr(owner, name)
    call_indices = iter(range(1000))

    def call_or_fail(*arguments):
        if next(call_indices) == failing_call_index:
            raise error
        return original_function(*arguments)

    monkeypatch.setattr(owner, name, call_or_fail)


@pytest.mark.parametrize("failing_call_index", range(12))
def test_commit_is_atomic_when_the_disk_fills_up(failing_call_index, tmp_path, monkeypatch):
    store = VersionedStore.from_path(tmp_path, "test")
    base = append_segment(store)
    original_files = read_all_files(store.location)
    patch_failing_call(
        monkeypatch, local, "_write", failing_call_index, OSError(errno.ENOSPC, "No space left on device")
    )
    try:
        with store.start_transaction(base) as transaction:
            refs = [transaction.write_segment(ARRAYS), transaction.write_segment(ARRAYS)]
            transaction.commit(lambda _: (refs, {}))
    except OSError:
        assert read_all_files(store.location) == original_files
    else:
        assert failing_call_index == 11  # This call writes the head file, which is only a hint.
        assert store.open().segments == tuple(refs)


def test_commit_that_times_out_after_succeeding_keeps_its_segments(location, monkeypatch):
    store = VersionedStore(location, "test")
    create_exclusive = type(location).create_exclusive
    append_segment(store)

    def create_and_time_out(*arguments):
        create_exclusive(*arguments)
        raise TimeoutError

    monkeypatch.setattr(type(location), "create_exclusive", create_and_time_out)
    with pytest.raises(TimeoutError):
        append_segment(store)
    assert len(store.open().segments) == 2
    assert store.find_damage(store.open()) == []


def test_next_writer_completes_an_interrupted_vacuum(location, monkeypatch):
    store = VersionedStore(location, "test")
    for _ in range(3):
        append_segment(store)
    location.replace_file("manifests/.000000003.json.0123.draft", b"Ann")
    patch_failing_call(monkeypatch, VersionedStore, "vacuum_segments", 0, KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        clear_store(store)
    store.retry_on_conflict(lambda base: None, store.open)
    assert {key for key, data in read_all_files(location).items() if data} == {
        "bigface.json",
        "manifests/000000004.json",
    }


def test_completing_a_vacuum_keeps_later_versions_readable(location):
    store = VersionedStore(location, "test")
    vacuum_manifest = store.commit_metadata(append_segment(store), lambda current: (current.segments, {}), vacuum=True)
    store.commit_metadata(vacuum_manifest, lambda _: ((), {}))
    store.retry_on_conflict(lambda base: None, store.open)
    assert store.find_damage(store.open(vacuum_manifest.version)) == []


def test_stale_writer_cannot_reuse_a_vacuumed_version(location):
    store = VersionedStore(location, "test")
    stale_base = append_segment(store)
    append_segment(store)
    latest = clear_store(store)
    with pytest.raises(CommitConflictError):
        append_segment(store, stale_base)
    assert store.open() == latest


def test_manifests_of_many_appends_stay_small(tmp_path):
    store = VersionedStore.from_path(tmp_path, "test")
    refs = [SegmentRef(f"0-{index:016x}", "0" * 16) for index in range(500)]
    manifest = store.read_latest_manifest()
    for ref in refs:
        manifest = store.commit_metadata(manifest, lambda current, ref=ref: ([*current.segments, ref], {}))
    assert all(store.open(version).segments == tuple(refs[:version]) for version in range(1, 501, 7))
    assert (
        sum(map(len, read_all_files(store.location).values())) < 600_000
    )  # Manifests that list every segment would take 11 MB.
    store.commit_metadata(manifest, lambda current: (current.segments, {}), vacuum=True)
    assert store.open().segments == tuple(refs)


def test_listing_has_the_same_sizes_and_etags_as_stat_file(location):
    location.write_new({"a/1.jpg": b"one", "b c/é%20.jpg": b"three"})
    assert {file.key: file.stat() for file in location.iter_files()} == {
        key: location.stat_file(key) for key in ("a/1.jpg", "b c/é%20.jpg")
    }


def test_symlink_loop_is_listed_as_an_unreadable_file(tmp_path):
    os.symlink("loop", tmp_path / "loop")  # noqa: PTH211
    (file,) = resolve_location(tmp_path).iter_files()
    with pytest.raises(OSError, match="symbolic links"):
        file.stat()


@pytest.mark.parametrize("text", ['{"kind": "test", "version": 1e999}', "[" * 100_000, "null"], ids=range(3))
def test_invalid_head_file_is_ignored_and_invalid_manifest_raises(text, tmp_path):
    store = VersionedStore.from_path(tmp_path, "test")
    manifest = append_segment(store)
    (tmp_path / "bigface.json").write_text(text)
    assert store.open() == manifest
    (tmp_path / "manifests/000000001.json").write_text(text)
    with pytest.raises(DamagedStoreError, match="is damaged"):
        store.open()


def test_manifest_records_its_format(tmp_path):
    assert VersionedStore.from_path(Path(__file__).parents[1] / "fixtures/format-1/faces").open().format == 1
    assert VersionedStore.from_path(Path(__file__).parents[1] / "fixtures/format-2/faces").open().format == 2
    assert append_segment(VersionedStore.from_path(tmp_path, "test")).format == 3


def test_successful_link_that_raises_file_exists_commits_once(tmp_path, monkeypatch):
    def link_twice(source, target, link=os.link):
        link(source, target)
        link(source, target)

    monkeypatch.setattr(os, "link", link_twice)
    store = VersionedStore.from_path(tmp_path, "test")
    append_segment(store)
    assert len(append_segment(store).segments) == 2
    assert store.open().version == 2


@pytest.mark.parametrize("error_number", [errno.EPERM, errno.EOPNOTSUPP])
def test_file_system_without_hard_links_is_rejected_and_left_empty(error_number, tmp_path, monkeypatch):
    patch_failing_call(monkeypatch, os, "link", 0, OSError(error_number, os.strerror(error_number)))
    with pytest.raises(StoreError, match="without hard links"):
        append_segment(VersionedStore.from_path(tmp_path, "test"))
    assert read_all_files(resolve_location(tmp_path)) == {}


def test_concurrent_vacuums_all_succeed_without_lost_updates(tmp_path):
    def increment_counter(base):
        segments = store.open_segments(base.segments)
        with store.start_transaction(base) as transaction:
            counter = sum((segment.arrays["n"].read() for segment in segments), np.ones(1))
            ref = transaction.write_segment({"n": counter})
            transaction.commit(lambda _: ([ref], {}), vacuum=True)

    store = VersionedStore.from_path(tmp_path, "test")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: store.retry_on_conflict(increment_counter, store.prepare_write), range(120)))
    assert store.open_segments(store.open().segments)[0].arrays["n"].read() == 120


@pytest.mark.parametrize("shape", [(3, 0), (0, 3)])
def test_empty_array_keeps_its_shape(shape, tmp_path):
    ref = write_segment(resolve_location(tmp_path), 0, {"empty": np.ones(shape)})
    assert Segment.open(resolve_location(tmp_path), ref).arrays["empty"].read().shape == shape


@pytest.mark.parametrize("texts", [["é" * 1000, "", "a\0"], []])
def test_variable_length_strings_keep_their_dtype_and_values(texts, tmp_path):
    ref = write_segment(resolve_location(tmp_path), 0, {"text": np.array(texts, "T")})
    array = Segment.open(resolve_location(tmp_path), ref).arrays["text"].read()
    assert array.dtype.kind == "T"
    assert array.tolist() == texts


def test_listing_reports_an_unreadable_directory_only_on_request(tmp_path, monkeypatch):
    def scan_unless_denied(path, scandir=os.scandir):
        if Path(path).name == "b":
            raise PermissionError(path)
        return scandir(path)

    location = resolve_location(tmp_path)
    location.write_new({"a/1": b"1", "b/2": b"2", "c/3": b"3"})
    monkeypatch.setattr(os, "scandir", scan_unless_denied)
    entries = list(location.iter_files(include_unreadable=True))
    assert [entry.key for entry in entries] == ["a/1", "b/", "c/3"]
    with pytest.raises(PermissionError):
        entries[1].stat()
    with pytest.raises(PermissionError):
        list(location.iter_files())
    with pytest.raises(PermissionError):
        list((location / "b").iter_files(include_unreadable=True))
