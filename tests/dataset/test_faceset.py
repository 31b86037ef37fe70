"""FaceSet: round trips, subsets, concurrent writes and damaged stores."""

import errno
import json
import shutil
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import dask.array as da
import numpy as np
import pytest
import zarr
from helpers import list_chunk_files, make_blobs, read_all_files
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import bigface as bf
from bigface.storage import local
from bigface.storage.store import Transaction

X, y = make_blobs(300, 100, 6)
IMAGES = X.reshape(-1, 10, 10)
LABELS = np.array(["ann", "bob", "cy", "di", "ed", "flo"])[y]


@pytest.fixture(params=["disk", "s3"])
def store_path(request, tmp_path):
    return str(tmp_path / "faces") if request.param == "disk" else request.getfixturevalue("s3")


@pytest.fixture
def faces(tmp_path, small_files):
    return bf.FaceSet.from_arrays(IMAGES, LABELS, tmp_path / "faces", columns={"camera": np.arange(300) % 3})


def assert_rows_equal(faces, images, labels):
    assert len(faces) == len(images)
    np.testing.assert_array_equal(faces.images.compute(), images, strict=True)
    assert faces.labels.tolist() == list(labels)


def test_append_remove_and_compact_create_isolated_versions(store_path, small_files):
    faces = bf.FaceSet.from_arrays(IMAGES[:200], LABELS[:200], store_path)
    old_version = bf.FaceSet.open(store_path)
    faces.append(IMAGES[200:], LABELS[200:]).remove("bob")
    assert_rows_equal(old_version, IMAGES[:200], LABELS[:200])
    assert_rows_equal(bf.FaceSet.open(store_path, version=2), IMAGES, LABELS)
    keep_mask = LABELS != "bob"
    assert_rows_equal(faces, IMAGES[keep_mask], LABELS[keep_mask])
    faces.append(IMAGES[:1], ["bob"]).compact()
    assert_rows_equal(bf.FaceSet.open(store_path), np.r_[IMAGES[keep_mask], IMAGES[:1]], [*LABELS[keep_mask], "bob"])
    assert faces.compact().version == 5
    assert bf.check(store_path) == []
    with pytest.raises(bf.DamagedStoreError, match="compacted or replaced"):
        old_version.images.compute()


@pytest.mark.parametrize(
    "labels",
    [
        np.array([7, -1, 7], np.int8),
        np.array([2**63 + 1, 2**63, 0], np.uint64),
        np.array([0.5, 2.0, 0.5], np.float32),
        np.array([True, False, True]),
        np.array(["007", "7", "\u738b\u82b3"]),
        np.array([b"\xff", b"a", b"bc"]),
    ],
    ids=lambda labels: labels.dtype.kind,
)
def test_labels_round_trip_with_their_dtype(labels, tmp_path):
    bf.FaceSet.from_arrays(IMAGES[:3], labels, tmp_path).append(IMAGES[:3], labels)
    np.testing.assert_array_equal(bf.FaceSet.open(tmp_path).labels, np.tile(labels, 2), strict=True)


def test_appended_labels_are_not_truncated(tmp_path):
    faces = bf.FaceSet.from_arrays(X[:1], ["al"], tmp_path / "a").append(X[:1], ["alice"])
    assert faces.people.tolist() == ["al", "alice"]
    faces = bf.FaceSet.from_arrays(X[:1], np.uint8([3]), tmp_path / "b").append(X[:1], [259])
    assert faces.people.tolist() == [3, 259]


def test_unicode_normal_forms_of_a_label_are_one_identity(tmp_path):
    composed = unicodedata.normalize("NFC", "Zo\u00eb")
    decomposed = unicodedata.normalize("NFD", "Zo\u00eb")
    faces = bf.FaceSet.from_arrays(X[:2], [decomposed, "al"], tmp_path).append(X[:1], [composed])
    assert faces.labels.tolist() == [decomposed, "al", decomposed]
    assert len(faces.remove(composed)) == 1


@pytest.mark.parametrize(
    "samples",
    [X.astype(np.float32), X.astype(">f8"), X.astype(np.float16), X > 128, X[:, :99].reshape(-1, 3, 11, 3)],
    ids=lambda samples: f"{samples.dtype}{samples.shape}",
)
def test_samples_keep_their_dtype(samples, tmp_path, small_files):
    faces = bf.FaceSet.from_arrays(da.from_array(samples, chunks=37), y, tmp_path)
    assert_rows_equal(faces, samples.astype(samples.dtype.name), y)


def test_sparse_samples_stay_sparse(tmp_path, small_files):
    samples = sparse.random_array((300, 5000), density=0.01, rng=0, format="csr")
    faces = bf.FaceSet.from_arrays(samples, y, tmp_path).append(sparse.csr_array((2, 5000)), [0, 1]).remove(3).compact()
    assert (faces.images.compute()[:-2] != samples[y != 3]).nnz == 0
    assert sum(map(len, read_all_files(tmp_path).values())) < 500_000


def test_plain_zarr_reads_any_segment(faces, tmp_path):
    manifest = json.loads((tmp_path / "faces/manifests/000000001.json").read_text())
    groups = [zarr.open(tmp_path / "faces/segments" / entry["id"], mode="r") for entry in manifest["segments"]]
    assert len(groups) > 1
    np.testing.assert_array_equal(np.concatenate([group["images"][:] for group in groups]), IMAGES)
    assert [name for group in groups for name in group["people"][:][group["person"][:]]] == LABELS.tolist()


@given(st.lists(st.integers(-300, 299), max_size=40))
def test_subsets_are_lazy_and_in_the_requested_order(faces, chunk_read_counts, row_indices):
    chunk_read_counts.clear()
    subset = faces[np.array(row_indices, int)]
    assert subset.labels.tolist() == LABELS[row_indices].tolist()
    assert not chunk_read_counts
    assert_rows_equal(subset[::-1], IMAGES[row_indices][::-1], LABELS[row_indices][::-1])


def test_select_filters_by_label_and_column(faces):
    faces.remove("ann")
    expected_mask = np.isin(LABELS, ["bob", "cy"]) & (np.arange(300) % 3 == 1)
    assert_rows_equal(faces.select(["bob", "cy"], camera=1), IMAGES[expected_mask], LABELS[expected_mask])
    relabeled = faces.labelled_by("camera")
    assert relabeled.people.tolist() == ["0", "1", "2"]
    assert relabeled.column("person").tolist() == faces.labels.tolist()
    with pytest.raises(bf.InputError, match="larger than memory"):
        np.asarray(faces)
    with pytest.raises(bf.InputError, match="subset"):
        faces[:5].append(IMAGES[:1], ["ann"])
    with pytest.raises(bf.InputError, match="Unknown person 'ann'"):
        faces.remove(["bob", "ann"])


def test_append_succeeds_after_all_rows_are_removed(faces):
    faces.remove(faces.people).compact()
    assert (len(faces), faces.info()["people"], faces.images.shape) == (0, 0, (0, 10, 10))
    assert_rows_equal(faces.append(IMAGES[:2], LABELS[:2]), IMAGES[:2], LABELS[:2])


@pytest.mark.parametrize(
    ("samples", "labels", "message"),
    [
        (IMAGES[:2, :5], ["a", "b"], "holds 10 x 10 uint8 samples"),
        (IMAGES[:2] / 255, ["a", "b"], "new ones are 10 x 10 float64"),
        (IMAGES[:2], [1, 2], "are integers and the existing ones are text"),
        (IMAGES[:2], ["a"], "2 samples and 1 labels"),
    ],
)
def test_invalid_append_changes_no_file(faces, tmp_path, samples, labels, message):
    initial_files = read_all_files(tmp_path)
    with pytest.raises(bf.InputError, match=message):
        faces.append(samples, labels)
    assert read_all_files(tmp_path) == initial_files


def test_existing_store_is_replaced_only_with_overwrite(store_path):
    bf.FaceSet.from_arrays(IMAGES, LABELS, store_path)
    with pytest.raises(FileExistsError, match="--overwrite"):
        bf.FaceSet.from_arrays(X, y, store_path)
    with pytest.raises(bf.StoreError, match="is a face set, not a model"):
        bf.save(bf.SRDA().fit(X, y), store_path)
    assert_rows_equal(
        bf.FaceSet.from_arrays(bf.FaceSet.open(store_path)[:9], None, store_path, overwrite=True),
        IMAGES[:9],
        LABELS[:9],
    )


def test_overwrite_rejects_a_path_that_is_not_a_store(tmp_path):
    (tmp_path / "thesis.tex").write_text("years of work")
    for path in (tmp_path, tmp_path / "thesis.tex"):
        with pytest.raises(FileExistsError, match="is not a face set"):
            bf.FaceSet.from_arrays(X, y, path, overwrite=True)
    assert list(read_all_files(tmp_path).values()) == [b"years of work"]


def test_compact_deletes_removed_images_and_labels_from_uncommitted_segments(faces, tmp_path):
    segment_directory = tmp_path / "faces/segments"
    shutil.copytree(next(segment_directory.iterdir()), segment_directory / "1-0123456789abcdef")
    faces.append(IMAGES[:1] // 2, ["a-very-private-name"]).remove(["bob", "a-very-private-name"]).compact()
    store_bytes = b"".join(read_all_files(tmp_path).values())
    assert not any(image.tobytes() in store_bytes for image in IMAGES[LABELS == "bob"])
    assert b"a-very-private-name" not in store_bytes
    assert IMAGES[LABELS == "ann"][0].tobytes() in store_bytes


def test_compact_merges_small_segments(tmp_path):
    faces = bf.FaceSet.from_arrays(X[:1], y[:1], tmp_path)
    for row in range(1, 12):
        faces.append(X[row : row + 1], y[row : row + 1], columns={"day": [row]})
    assert faces.compact().info()["segments"] == 1
    assert_rows_equal(faces, X[:12], y[:12])
    assert faces.column("day").tolist() == ["", *map(str, range(1, 12))]


def test_append_retries_after_a_compaction_vacuums_its_segments(faces, monkeypatch):
    commit = Transaction.commit

    def compact_then_commit(transaction, *arguments, **options):
        monkeypatch.setattr(Transaction, "commit", commit)
        bf.FaceSet.open(faces.path).remove("bob").compact()
        return commit(transaction, *arguments, **options)

    monkeypatch.setattr(Transaction, "commit", compact_then_commit)
    faces.append(IMAGES[:2], ["new", "new"])
    assert_rows_equal(faces.select("new"), IMAGES[:2], ["new", "new"])
    assert "bob" not in faces.people
    assert bf.check(faces.path) == []


def test_concurrent_appends_and_compactions_lose_no_rows(store_path):
    bf.FaceSet.from_arrays(X[:1], [0], store_path)

    def append_or_compact(index):
        faces = bf.FaceSet.open(store_path)
        return faces.compact() if index % 7 == 0 else faces.append(X[index : index + 1], [index])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(append_or_compact, range(1, 30)))
    faces = bf.FaceSet.open(store_path)
    assert sorted(faces.labels) == [index for index in range(30) if index % 7 or not index]
    assert_rows_equal(faces, X[faces.labels], faces.labels)


def test_concurrent_compactions_succeed(faces):
    for label in ("ann", "bob", "cy"):
        faces.remove(label)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: bf.FaceSet.open(faces.path).compact(), range(4)))
    keep_mask = np.isin(LABELS, ["di", "ed", "flo"])
    assert_rows_equal(bf.FaceSet.open(faces.path), IMAGES[keep_mask], LABELS[keep_mask])


@pytest.mark.parametrize("operation", ["append", "rename", "compact"])
def test_full_disk_leaves_no_partial_write(operation, faces, tmp_path, monkeypatch):
    faces.remove("bob")
    initial_files = read_all_files(tmp_path)
    write_file = local._write
    remaining_writes = iter(range(14))

    def write_until_full(path, data):
        write_file(path, data)
        if next(remaining_writes, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(local, "_write", write_until_full)
    arguments = {"append": (IMAGES, LABELS), "rename": ("ann", "anne"), "compact": ()}[operation]
    with pytest.raises(OSError, match="No space"):
        getattr(faces, operation)(*arguments)
    assert read_all_files(tmp_path) == initial_files


def flip_bit(path, _other_path=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def swap_files(path, other_path):
    data = path.read_bytes()
    path.write_bytes(other_path.read_bytes())
    other_path.write_bytes(data)


DAMAGE_FUNCTIONS = {
    "deleted": lambda path, _: path.unlink(),
    "emptied": lambda path, _: path.write_bytes(b""),
    "truncated": lambda path, _: path.write_bytes(path.read_bytes()[:-1]),
    "bit-flipped": flip_bit,
    "swapped": swap_files,
}


@pytest.mark.parametrize("damage", DAMAGE_FUNCTIONS)
@pytest.mark.parametrize("array", ["images", "person"])
def test_train_and_check_name_a_damaged_chunk(faces, tmp_path, cli, damage, array):
    chunk_path, other_path = list_chunk_files(tmp_path / "faces", array)[:2]
    DAMAGE_FUNCTIONS[damage](chunk_path, other_path)
    train_result = cli("train", faces.path, tmp_path / "model", "--false-accept", "off")
    train_result.assert_fails(other_path if str(other_path) in train_result.err and damage == "swapped" else chunk_path)
    assert not (tmp_path / "model").exists()
    check_result = cli("check", faces.path)
    assert check_result.code == 1
    assert str(chunk_path) in check_result.err


@pytest.mark.parametrize("damage", ["deleted", "truncated", "bit-flipped"])
def test_check_detects_damage_to_any_file(faces, tmp_path, damage):
    for path, data in read_all_files(tmp_path).items():
        DAMAGE_FUNCTIONS[damage](path, None)
        problems = bf.check(faces.path)
        # bigface.json is only a hint for the latest version, and the store is valid without it.
        assert not problems if path.name == "bigface.json" else str(path) in problems[0]
        path.write_bytes(data)


def test_open_raises_if_the_latest_manifest_is_missing(faces, tmp_path):
    faces.append(IMAGES[:2], LABELS[:2])
    (tmp_path / "faces/manifests/000000002.json").unlink()
    with pytest.raises(bf.DamagedStoreError, match=r"000000002\.json is missing"):
        bf.FaceSet.open(faces.path)
    assert len(bf.FaceSet.from_arrays(X, y, faces.path, overwrite=True)) == 300


def test_all_zero_chunks_round_trip(tmp_path, small_files):
    images = IMAGES * (np.arange(300) >= 150)[:, None, None].astype(np.uint8)
    assert_rows_equal(bf.FaceSet.from_arrays(images, LABELS, tmp_path), images, LABELS)
    assert bf.check(tmp_path) == []


def test_html_repr_escapes_labels(tmp_path):
    page = bf.FaceSet.from_arrays(IMAGES[:3], ["<script>", "b", "b"], tmp_path)._repr_html_()
    assert "<script>" not in page
    assert all(text in page for text in ("&lt;script&gt; (1), b (2)", "10 x 10 uint8", "300 B", "Version"))
