"""File names and labels that are too large for several copies in memory. All data is synthetic."""

import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from processes import measure_command_peak

import bigface as bf
from bigface.execution import text_columns
from bigface.execution.label_text import hash_labels, to_string_array
from bigface.execution.labels import EncodedLabels
from bigface.recognition.feature_dataset import FeatureDataset


@pytest.fixture
def always_spill(monkeypatch):
    monkeypatch.setattr(text_columns, "_MAX_RESIDENT_BYTES", 0)
    monkeypatch.setattr(text_columns, "_READ_BATCH_SIZE", 50)
    monkeypatch.setattr(text_columns, "_BLOCK_SIZE", 16)


def test_spilled_column_is_indexed_like_an_array(always_spill):
    rng = np.random.default_rng(0)
    texts = np.array([f'"\u00e9{row_index}\n' * (row_index % 9) for row_index in range(300)], np.dtypes.StringDType())
    column = text_columns.collect_text_column(texts.__getitem__, len(texts))
    for _ in range(3):
        indices = rng.integers(len(texts), size=200)
        for key in (indices, slice(7, 90), slice(0, 0), rng.random(len(texts)) < 0.5):
            assert column[key].tolist() == texts[key].tolist()
        assert column[-1] == texts[-1]
        assert list(column) == texts.tolist()
        np.testing.assert_array_equal(hash_labels(column), hash_labels(to_string_array(texts.tolist())))
        column = column.take(indices)
        texts = texts[indices]


def test_matches_keep_spilled_file_names(always_spill, tmp_path):
    labels = np.arange(120) % 20
    class_means = np.random.default_rng(0).normal(size=(20, 16))
    samples = class_means[labels] + np.random.default_rng(1).normal(size=(120, 16)) / 4
    file_names = [f"images/{row_index}.jpg" for row_index in range(120)]
    faces = bf.FaceSet.from_arrays(samples, labels, tmp_path / "faces", columns={"file": file_names})
    assert isinstance(FeatureDataset.from_input(faces).file_names, text_columns.SpilledTextColumn)
    recognizer = bf.Recognizer("none", match="nearest").fit(faces)
    assert [result.matches[0].photo for result in recognizer.identify(faces)] == file_names
    assert bf.ingest(tmp_path / "faces", tmp_path / "copy").files().tolist() == file_names


def test_file_names_over_the_budget_raise_only_with_nearest_matching(always_spill, tmp_path):
    samples = np.random.default_rng(0).normal(size=(400, 4))
    labels = np.arange(400) % 20
    faces = bf.FaceSet.from_arrays(samples, labels, tmp_path / "faces", columns={"file": ["x" * 50_000] * 400})
    with pytest.raises(bf.BudgetError, match="--memory"):
        bf.Recognizer("srda", match="nearest", false_accept=None, memory="30MB").fit(faces)
    assert len(bf.Recognizer("srda", match="centre", false_accept=None, memory="30MB").fit(faces).classes_) == 20


def test_open_face_set_does_not_retain_the_text_that_it_has_read(tmp_path):
    bf.FaceSet.from_arrays(np.eye(2), [1, 2], tmp_path / "faces", columns={"file": ["x" * 2_000_000] * 2}).files()
    faces = bf.FaceSet.open(tmp_path / "faces")
    tracemalloc.start()
    faces.files()
    retained_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert retained_bytes < 1_000_000


def test_label_size_includes_long_strings():
    assert EncodedLabels.from_values([f"{number:0500}" for number in range(3000)]).nbytes > 3000 * 500


def test_long_paths_and_labels_are_ingested_within_the_budget(tmp_path):
    row_count = 100_000
    columns = {
        "embedding": pa.FixedSizeListArray.from_arrays(np.arange(4 * row_count, dtype=np.float32), 4),
        "person": [f"{row_index % 5000:0500}" for row_index in range(row_count)],
        "path": [f"{row_index:01000}.jpg" for row_index in range(row_count)],
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    assert measure_command_peak("ingest", tmp_path / "a.parquet", tmp_path / "faces", "--memory", "400MB") < 400e6
