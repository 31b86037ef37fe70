"""Embeddings in CSV files, Parquet tables and pandas columns, and the choice of their columns. All are synthetic."""

import json

import numpy as np
import pandas as pd
import pytest
import scipy.io
import zarr
from array_writers import save_hdf5, save_matlab
from helpers import write_images

import bigface as bf

RNG = np.random.default_rng(0)
LABEL_INDICES = np.repeat(range(12), 3)
X = (RNG.normal(size=(12, 20))[LABEL_INDICES] + 0.1 * RNG.normal(size=(36, 20))).astype(np.float32)
LABELS = [f"Zo\u00eb {label_index}" for label_index in LABEL_INDICES]
NUMERIC_LABELS = list(map(str, LABEL_INDICES))
FILE_NAMES = [f"{row}.jpg" for row in range(len(X))]
NOISE = RNG.random(len(X)) * 4000
BOX_COLUMNS = dict.fromkeys("xywh", NOISE.astype(int))
WIDE_FRAME = pd.DataFrame(X).add_prefix("e")


def make_frame(**columns):
    return pd.DataFrame({"person": LABELS, **columns})


def assert_ingested(path, labels=LABELS, **options):
    faces = bf.ingest(path, path.with_name("faces"), overwrite=True, **options)
    np.testing.assert_allclose(faces.images.compute(), X, atol=1e-6)
    assert faces.labels.tolist() == labels
    return faces


def write_lines(path, template, separator):
    rows = zip(LABELS, X.tolist(), strict=True)
    path.write_text("".join(template.format(name, separator.join(map(str, row))) for name, row in rows), "utf-8")


CSV_WRITERS = {
    "named columns": lambda path: WIDE_FRAME.assign(person=LABELS, score=NOISE, **BOX_COLUMNS).to_csv(
        path, index=False
    ),
    "default header and index": lambda path: pd.DataFrame(X).assign(label=LABELS).to_csv(path),
    "labels as index": lambda path: pd.DataFrame(X, index=LABELS).to_csv(path),
    "no header": lambda path: WIDE_FRAME.assign(a=LABELS, b=FILE_NAMES).to_csv(path, header=False),
    "decimal commas": lambda path: WIDE_FRAME.assign(name=LABELS).to_csv(
        path, sep=";", decimal=",", encoding="utf-8-sig"
    ),
    "utf-16 tabs": lambda path: WIDE_FRAME.assign(name=LABELS).to_csv(path, sep="\t", encoding="utf-16"),
    "title": lambda path: path.write_text(
        "Export, v2\n\n" + WIDE_FRAME.assign(name=LABELS).to_csv() + "\n,,\n", "utf-8"
    ),
    "R row names": lambda path: WIDE_FRAME.assign(name=LABELS).to_csv(path, index_label=False),
    "lists": lambda path: make_frame(vector=X.tolist(), box=[[1, 2, 3, 4]] * len(X)).to_csv(path),
    "multi-line arrays": lambda path: make_frame(embedding=list(X)).to_csv(path),
    "NumPy scalars": lambda path: make_frame(embedding=list(map(list, X))).to_csv(path, index=False, header=False),
    "series": lambda path: pd.Series(X.tolist(), index=LABELS).to_csv(path),
    "unquoted lists": lambda path: write_lines(path, "{},[{}]\n", ", "),
    "semicolon in a cell": lambda path: (
        pd.DataFrame(X, index=LABELS).assign(file=[*FILE_NAMES[1:], "a;1.jpg"]).to_csv(path)
    ),
    "bare vectors": lambda path: write_lines(path, "{}\t{}\n", " "),
}


@pytest.mark.parametrize("name", CSV_WRITERS)
def test_csv_layouts_give_the_same_face_set(name, tmp_path):
    CSV_WRITERS[name](tmp_path / "a.csv")
    assert_ingested(tmp_path / "a.csv")


@pytest.mark.parametrize("values", [np.c_[LABEL_INDICES, X], np.c_[X, LABEL_INDICES]])
@pytest.mark.parametrize("delimiter", [" ", ","])
def test_savetxt_output_with_integer_labels_is_read(values, delimiter, tmp_path):
    np.savetxt(tmp_path / "a.txt", values, delimiter=delimiter, header="embeddings")
    assert_ingested(tmp_path / "a.txt", NUMERIC_LABELS)


def test_csv_is_read_in_batches_with_separate_labels(tmp_path, monkeypatch):
    monkeypatch.setattr("bigface.ingestion.readers.delimited._BATCH_VALUE_COUNT", 200)
    WIDE_FRAME.assign(image_name=FILE_NAMES).to_csv(tmp_path / "a.csv")
    faces = bf.ingest(tmp_path / "a.csv", tmp_path / "faces", labels=LABELS)
    np.testing.assert_array_equal(faces.images.compute(), X, strict=True)
    assert faces.columns == ["file"]
    assert faces.files().tolist() == FILE_NAMES


def replace_cell(frame, row, column, value):
    frame = frame.astype(object)
    frame.loc[row, column] = value
    return frame


INVALID_TABLES = {
    "Line 2 .* column e3": replace_cell(WIDE_FRAME.assign(person=LABELS), 0, "e3", None),
    "Line 7 .* column e0: 'oops'": replace_cell(WIDE_FRAME.assign(person=LABELS), 5, "e0", "oops"),
    "Line 2 .* column e7": WIDE_FRAME.assign(person=LABELS, e7=None),
    "Line 7 .* no label": replace_cell(WIDE_FRAME.assign(person=LABELS), 5, "person", None),
    "Line 2 .* no embedding": make_frame(embedding=[None, *X[1:].tolist()]),
    "Line 3 .* 2 values": make_frame(embedding=[X[0].tolist(), [1, 2], *X[2:].tolist()]),
    "abbreviated": make_frame(embedding=list(np.tile(X, 60))),
    "--embedding-column .* one of: a, b": make_frame(a=X.tolist(), b=X.tolist()),
    "no labels. Set --label .* one of: who": WIDE_FRAME.assign(who=LABELS),
    "not in numeric order": WIDE_FRAME.sort_index(axis=1).assign(person=LABELS),
}


@pytest.mark.parametrize("message", INVALID_TABLES)
def test_csv_errors_name_the_cause(message, tmp_path):
    INVALID_TABLES[message].to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(bf.InputError, match=message):
        bf.ingest(tmp_path / "a.csv", tmp_path / "faces")


def test_list_with_existing_images_and_embeddings_stays_a_list(tmp_path):
    paths = write_images(tmp_path / "images", *bf.synthetic_faces(12, 3, size=(14, 16)))
    make_frame(path=list(map(str, paths)), embedding=X.tolist()).to_csv(tmp_path / "a.csv")
    assert bf.ingest(tmp_path / "a.csv", tmp_path / "crops", size=(14, 16)).shape == (36, 16, 14)
    assert_ingested(tmp_path / "a.csv", embedding_column="embedding")


UNAMBIGUOUS_TABLES = {
    "box": pd.DataFrame({"embedding": list(X), **BOX_COLUMNS, "name": LABELS}),
    "target": pd.DataFrame({"embedding": list(X), "target": LABEL_INDICES % 2, "name": LABELS}),
    "name is a file": pd.DataFrame({"embedding": list(X), "name": FILE_NAMES, "target": LABELS}),
    "stray floats": WIDE_FRAME.assign(person=LABELS, x1=NOISE, y1=NOISE, x2=NOISE, y2=NOISE, score=NOISE),
    "list of a box": WIDE_FRAME.assign(person=LABELS, bbox=[[1.0, 2, 3, 4]] * len(X)),
    "landmarks": make_frame(arcface=list(X), landmarks=[np.ones(136)] * len(X), gaze=[[1.0, 2]] * len(X)),
    "text vectors": make_frame(embedding=list(map(json.dumps, X.tolist())), score=NOISE, quality=NOISE),
}


@pytest.mark.parametrize("name", UNAMBIGUOUS_TABLES)
def test_unambiguous_parquet_columns_are_inferred(name, tmp_path):
    UNAMBIGUOUS_TABLES[name].to_parquet(tmp_path / "a.parquet")
    assert_ingested(tmp_path / "a.parquet")


AMBIGUOUS_TABLES = {
    "no labels.*x, y, w, h, who": (
        pd.DataFrame({"embedding": list(X), **BOX_COLUMNS, "who": LABELS}),
        {"label": "who"},
    ),
    "--label .* one of: target, who": (WIDE_FRAME.assign(target=LABEL_INDICES % 2, who=LABELS), {"label": "who"}),
    "one of: a, b": (make_frame(a=list(-X), b=list(X)), {"embedding_column": "b"}),
    r"one of: e\*, f\*": (
        WIDE_FRAME.join(-WIDE_FRAME.rename(columns=lambda name: f"f{name[1:]}")).assign(person=LABELS),
        {"embedding_column": "e"},
    ),
    "numeric order": (WIDE_FRAME.sort_index(axis=1).assign(person=LABELS), {"embedding_column": "e*"}),
    "FIRST:LAST": (
        WIDE_FRAME.set_axis(list("abcdefghijklmnopqrst"), axis=1).assign(z=NOISE, person=LABELS),
        {"embedding_column": "a:t"},
    ),
    "bytes": (make_frame(embedding=[row.tobytes() for row in X], b=list(X)), {"embedding_column": "b"}),
}


@pytest.mark.parametrize("message", AMBIGUOUS_TABLES)
def test_ambiguous_parquet_columns_must_be_named(message, tmp_path):
    frame, options = AMBIGUOUS_TABLES[message]
    frame.to_parquet(tmp_path / "a.parquet")
    with pytest.raises(bf.InputError, match=message):
        bf.ingest(tmp_path / "a.parquet", tmp_path / "faces")
    assert_ingested(tmp_path / "a.parquet", **options)


def save_zarr(path, **variables):
    group = zarr.open_group(path, mode="w")
    for name, values in variables.items():
        group.create_array(name, data=values)


VARIABLE_WRITERS = {
    "a.npz": np.savez,
    "a.h5": save_hdf5,
    "a.zarr": save_zarr,
    "a.mat": lambda path, **variables: scipy.io.savemat(path, variables),
    "v73.mat": save_matlab,
}


@pytest.mark.parametrize("name", VARIABLE_WRITERS)
def test_variables_are_chosen_like_columns(name, tmp_path):
    save = VARIABLE_WRITERS[name]
    path = tmp_path / name
    save(path, embeddings=X, faces=np.ones((len(X), 4)), target=LABEL_INDICES % 2, labels=LABEL_INDICES, **BOX_COLUMNS)
    assert_ingested(path, LABEL_INDICES.tolist())
    save(path, embeddings=X, features=-X, target=LABEL_INDICES, names=np.arange(12))
    with pytest.raises(bf.InputError, match=r"embeddings, features.*--embedding-column"):
        bf.ingest(path, tmp_path / "other")
    assert_ingested(path, LABEL_INDICES.tolist(), embedding_column="embeddings")
    save(path, embeddings=X, **BOX_COLUMNS)
    with pytest.raises(bf.InputError, match="no labels"):
        bf.ingest(path, tmp_path / "other")


@pytest.fixture(scope="module")
def recognizer():
    return bf.Recognizer().fit(X, LABELS)


@pytest.mark.parametrize("cells", [list(X), X.tolist(), list(map(str, X)), list(map(str, X.tolist()))], ids=type)
def test_series_of_vectors_is_an_array_of_samples(cells, recognizer, tmp_path):
    series = pd.Series(cells, index=range(len(X), 0, -1))
    assert [result.person for result in recognizer.identify(series[:20])] == LABELS[:20]
    assert bf.Recognizer().fit(series, LABELS).predict(X).tolist() == LABELS
    np.testing.assert_allclose(bf.Eigenfaces(3).fit(series.to_frame()).mean_, X.mean(axis=0), atol=1e-5)
    np.testing.assert_allclose(
        bf.FaceSet.from_arrays(series, LABELS, tmp_path / "faces").images.compute(), X, atol=1e-6
    )


def test_numeric_series_is_one_probe_and_invalid_vectors_are_rejected(recognizer):
    assert recognizer.identify(pd.DataFrame(X).iloc[4])[0].person == LABELS[4]
    with pytest.raises(bf.InputError, match="Row 1 has no embedding"):
        recognizer.identify(pd.Series([X[0], None]))
    with pytest.raises(bf.InputError, match=r"Row 1 .* shape \(3,\)"):
        recognizer.identify(pd.Series([X[0], X[1, :3]]))


def test_commands_read_tables_of_embeddings(recognizer, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bf.save(recognizer, "model")
    np.savetxt("one.csv", X[:1], delimiter=",")
    np.savetxt("other.tsv", X[1:2], delimiter="\t")
    pd.DataFrame({"file": FILE_NAMES, "a": X.tolist(), "b": (-X).tolist(), "who": NUMERIC_LABELS}).to_csv("both.csv")

    def run_identify(*arguments):
        return [json.loads(line) for line in cli("identify", "model", *arguments, "--json").out.splitlines()]

    assert [result["person"] for result in run_identify("one.csv", "other.tsv")] == LABELS[:2]
    assert json.loads(cli("verify", "model", "one.csv", "other.tsv", "--json").out)["same"]
    assert "--embedding-column to one of: a, b" in cli("identify", "model", "both.csv").err
    results = run_identify("both.csv", "--embedding-column", "a")
    assert [(result["image"], result["person"]) for result in results] == list(zip(FILE_NAMES, LABELS, strict=True))
    assert cli("enroll", "model", "both.csv", "--embedding-column", "b", "--label", "who").code == 0
    assert [result["person"] for result in run_identify("both.csv", "--embedding-column", "b")] == NUMERIC_LABELS
    assert cli("enroll", "model", "one.csv", "other.tsv", "--person", "new").code == 0
    assert "new" in bf.load("model").classes_
