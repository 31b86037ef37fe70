"""Embeddings in Parquet, HDF5 and MATLAB 7.3 files."""

import sys

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from array_writers import save_hdf5, save_matlab
from processes import measure_command_peak
from scipy import sparse

import bigface as bf
from bigface.ingestion.readers.array_dataset import ArrayReadOptions
from bigface.ingestion.readers.array_files import open_arrays
from bigface.ingestion.readers.parquet import write_parquet
from bigface.storage.addresses import resolve_location

X = np.random.default_rng(0).normal(size=(2500, 6)).astype(np.float32)
LABELS = [("Zo\u00eb", "007", "Ann Lee")[row % 3] for row in range(len(X))]
FILE_NAMES = [f"{row}.jpg" for row in range(len(X))]
EMBEDDING_COLUMN = pa.FixedSizeListArray.from_arrays(X.ravel(), 6)


def save_table(path, /, **columns):
    pq.write_table(pa.table(columns), path, row_group_size=700)


def save_with_write_parquet(path):
    with path.open("wb") as file:
        row_slices = (slice(0, 900), slice(900, None))
        write_parquet(
            file,
            (
                (X[row_slice], {"person": np.array(LABELS[row_slice]), "file": np.array(FILE_NAMES[row_slice])})
                for row_slice in row_slices
            ),
        )


def save_parts(path):
    path.mkdir()
    (path / "_SUCCESS").touch()
    for index, row_slice in enumerate((slice(0, 0), slice(0, 1100), slice(1100, None))):
        save_table(
            path / f"part-{index}.parquet",
            vectors=EMBEDDING_COLUMN[row_slice],
            person=LABELS[row_slice],
            file=FILE_NAMES[row_slice],
        )


SAVERS = {
    "exported.parquet": save_with_write_parquet,
    "parts.parquet": save_parts,
    "pandas.PARQUET": lambda path: pd.DataFrame(
        {"Path": FILE_NAMES, "Label": pd.Categorical(LABELS), "emb": list(X)}, index=np.arange(len(X)) ** 2
    ).to_parquet(path),
    "wide.pq": lambda path: (
        pd.DataFrame(X).rename(columns=str).assign(name=LABELS, filename=FILE_NAMES).to_parquet(path)
    ),
    "tensor.parquet": lambda path: save_table(
        path, embedding=pa.FixedShapeTensorArray.from_numpy_ndarray(X), box=[[1, 2]] * len(X), y=LABELS, file=FILE_NAMES
    ),
    "plain.h5": lambda path: save_hdf5(path, embeddings=X, labels=LABELS, files=FILE_NAMES),
    "grouped.hdf5": lambda path: save_hdf5(
        path, **{"a/feats": X.astype(">f4"), "a/names": np.char.encode(LABELS), "a/paths": np.char.encode(FILE_NAMES)}
    ),
    "rows.mat": lambda path: save_matlab(path, fea=X, gnd=LABELS, files=np.array(FILE_NAMES)),
    "columns.mat": lambda path: save_matlab(path, X=X.T, y=np.array(LABELS), files=np.array(FILE_NAMES)),
}


@pytest.mark.parametrize("name", SAVERS)
def test_all_formats_give_the_same_face_set(name, tmp_path, small_files):
    SAVERS[name](tmp_path / name)
    faces = bf.ingest(tmp_path / name, tmp_path / "faces")
    np.testing.assert_array_equal(faces.images.compute(), X)
    assert faces.labels.tolist() == LABELS
    assert faces.column("file").tolist() == FILE_NAMES


def test_matlab_images_are_transposed_and_sparse_rows_stay_sparse(tmp_path):
    images, _ = bf.synthetic_faces(3, 4, size=(14, 16))
    labels = np.arange(12.0) // 4
    flat_rows = images.transpose(0, 2, 1).reshape(12, -1).astype(float)
    for index, samples in enumerate([flat_rows, flat_rows.T, images.transpose(1, 2, 0)]):
        save_matlab(tmp_path / "a.mat", fea=samples, gnd=labels)
        faces = bf.ingest(tmp_path / "a.mat", tmp_path / str(index), size=(14, 16))
        np.testing.assert_array_equal(faces.images.compute(), images, strict=True)
        assert faces.labels.tolist() == [0] * 4 + [1] * 4 + [2] * 4
    save_matlab(tmp_path / "a.mat", fea=sparse.csc_array(flat_rows), gnd=labels)
    np.testing.assert_array_equal(bf.ingest(tmp_path / "a.mat", tmp_path / "s").images.compute().toarray(), flat_rows)


def test_label_option_selects_a_column_and_keeps_the_others(tmp_path):
    save_table(tmp_path / "a.parquet", embedding=EMBEDDING_COLUMN, who=np.arange(len(X)) % 5, split=LABELS)
    faces = bf.ingest(tmp_path / "a.parquet", tmp_path / "faces", label="Who")
    assert faces.labels[:6].tolist() == [0, 1, 2, 3, 4, 0]
    assert faces.column("split").tolist() == LABELS


def test_probes_need_no_labels(tmp_path):
    save_table(tmp_path / "a.parquet", embedding=EMBEDDING_COLUMN, path=FILE_NAMES)
    matrix, labels, columns = open_arrays(ArrayReadOptions(resolve_location(tmp_path / "a.parquet"), tmp_path))
    assert len(matrix) == len(X)
    assert labels is None
    assert columns["file"].tolist() == FILE_NAMES

    save_matlab(tmp_path / "a.mat", X=X.T)
    dataset = open_arrays(ArrayReadOptions(resolve_location(tmp_path / "a.mat"), tmp_path, feature_count=6))
    assert len(dataset.matrix) == len(X)


def save_external(path):
    (path.parent / "other").write_bytes(X.tobytes())
    with h5py.File(path, "w") as root:
        root.create_dataset("X", X.shape, X.dtype, external=str(path.parent / "other"))


INVALID_FILES = {
    "ragged.parquet": (lambda path: save_table(path, x=[[1.0, 2.0], [1.0]], y=["a", "b"]), "Row 1 .* another length"),
    "null.parquet": (lambda path: save_table(path, x=[[1.0], None], y=["a", "b"]), "Row 1 .* no embedding"),
    "nameless.parquet": (lambda path: save_table(path, x=[[1.0], [2.0]], y=["a", None]), "Row 1 .* no label"),
    "words.parquet": (lambda path: save_table(path, x=[["a"]], y=["a"]), "lists of numbers"),
    "list.parquet": (lambda path: save_table(path, file=FILE_NAMES, y=LABELS), "no embeddings"),
    "empty.parquet": (lambda path: save_table(path, x=EMBEDDING_COLUMN[:0]), "no rows"),
    "junk.parquet": (lambda path: path.write_bytes(b"junk" * 99), "cannot be read"),
    "junk.h5": (lambda path: path.write_bytes(b"junk" * 99), "cannot be read"),
    "two.h5": (lambda path: save_hdf5(path, **{"train/X": X, "test/X": X}), "holds test/X, train/X"),
    "external.h5": (save_external, "in other files"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_invalid_file_error_names_the_cause(name, tmp_path):
    save, message = INVALID_FILES[name]
    save(tmp_path / name)
    with pytest.raises(bf.InputError, match=message):
        bf.ingest(tmp_path / name, tmp_path / "faces")


@pytest.mark.parametrize(("name", "module", "extra"), [("a.h5", "h5py", "hdf5"), ("a.parquet", "pyarrow", "parquet")])
def test_missing_library_error_names_its_extra(name, module, extra, tmp_path, monkeypatch):
    (tmp_path / name).touch()
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(bf.InputError, match=rf"pip install 'bigface\[{extra}\]'"):
        bf.ingest(tmp_path / name, tmp_path / "faces")


@pytest.mark.parametrize("name", ["a.parquet", "a.h5", "a.mat"])
def test_file_larger_than_the_budget_is_streamed(name, tmp_path):
    samples = np.random.default_rng(0).random((200_000, 512), np.float32)
    labels = np.arange(200_000) % 100
    if name == "a.parquet":  # In one row group.
        table = pa.table({"x": pa.FixedSizeListArray.from_arrays(samples.ravel(), 512), "y": labels})
        pq.write_table(table, tmp_path / name, use_dictionary=False, compression="none")
    elif name == "a.h5":
        with h5py.File(tmp_path / name, "w") as root:
            root.update(x=samples, y=labels)
    else:
        save_matlab(tmp_path / name, x=samples, y=labels)
    peak_bytes = measure_command_peak("ingest", tmp_path / name, tmp_path / "faces", "--memory", "400MB")
    assert peak_bytes < 400e6 < samples.nbytes
