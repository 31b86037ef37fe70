"""The selection of a reader for a source, and the registration of a new format."""

import json
from dataclasses import dataclass

import numpy as np
import pytest

import bigface as bf
from bigface.execution.lazy_matrix import as_lazy_matrix
from bigface.ingestion.options import IngestOptions
from bigface.ingestion.readers.array_dataset import ArrayDataset
from bigface.ingestion.readers.array_reader import ArrayReader
from bigface.ingestion.readers.dataset_reader import ImageReader, SourceSpec
from bigface.ingestion.readers.file_tree import make_memory_entry
from bigface.ingestion.readers.reader_registry import READER_CLASSES, select_reader_class
from bigface.ingestion.readers.source_item import SourceItem
from bigface.storage.addresses import resolve_location

IMAGES, LABELS = bf.synthetic_faces(4, 3, size=(14, 16))


@dataclass
class RangeReader(ImageReader):
    """Reads a JSON list of [start, stop] ranges of `IMAGES`. Each range is a shard."""

    kind = "range file"
    description = "a .ranges file"

    ranges: list

    @classmethod
    def can_read(cls, location):
        return location.name.endswith(".ranges") and location.is_file()

    @classmethod
    def from_source(cls, source, cleanup):
        return cls(json.loads(bytes(source.location.parent.read(source.location.name))))

    def list_shards(self):
        return self.ranges

    def read_shard(self, shard):
        for index in range(*shard):
            yield SourceItem(make_memory_entry(f"{index}.png", IMAGES[index]), str(LABELS[index]), {})


class JsonReader(ArrayReader):
    """Reads a JSON object that maps each label to one embedding."""

    description = "a .json file"
    suffixes = (".json",)

    def read_shard(self, shard):
        embeddings = json.loads(bytes(shard.parent.read(shard.name)))
        return ArrayDataset(as_lazy_matrix(np.array(list(embeddings.values()))), list(embeddings), {})


@pytest.fixture
def extra_readers():
    READER_CLASSES[:0] = [RangeReader, JsonReader]
    yield
    del READER_CLASSES[:2]


def test_registered_image_reader_is_ingested_in_shard_order(tmp_path, extra_readers):
    source = tmp_path / "a.ranges"
    source.write_text("[[6, 9], [0, 0], [0, 6]]")
    expected_indices = [6, 7, 8, 0, 1, 2, 3, 4, 5]
    faces = bf.ingest(source, tmp_path / "faces", faces="cropped")
    np.testing.assert_array_equal(faces.images.compute(), IMAGES[expected_indices])
    assert faces.labels.tolist() == LABELS[expected_indices].tolist()

    source.write_text("[[0, 12]]")
    assert bf.ingest(source, tmp_path / "faces", append=True).report.added == 3


def test_registered_array_reader_serves_ingest_and_identify(tmp_path, extra_readers, cli):
    source = tmp_path / "a.json"
    source.write_text('{"ann": [1.0, 0.0], "bob": [0.0, 1.0]}')
    faces = bf.ingest(source, tmp_path / "faces")
    np.testing.assert_array_equal(faces.images.compute(), np.eye(2))
    bf.save(bf.Recognizer("none", false_accept=None).fit(faces), tmp_path / "model")
    results = cli("identify", tmp_path / "model", source, "--json").lines
    assert [result["person"] for result in results] == ["ann", "bob"]


def test_unsupported_file_error_lists_registered_formats(tmp_path, extra_readers):
    (tmp_path / "a.unknown").touch()
    with pytest.raises(bf.InputError, match=r"not a supported source.*a \.ranges file.*a zip or tar archive"):
        bf.ingest(tmp_path / "a.unknown", tmp_path / "faces")


def test_option_of_another_format_is_rejected(tmp_path, extra_readers):
    (tmp_path / "a.ranges").write_text("[[0, 12]]")
    with pytest.raises(bf.InputError, match=r"--pattern.* archive or directory, .* range file"):
        bf.ingest(tmp_path / "a.ranges", tmp_path / "faces", pattern="(.)")


@pytest.mark.parametrize(
    ("source_name", "file_path", "content", "expected_name"),
    [
        ("a.TAR.GZ", "a.TAR.GZ", "", "ArchiveReader"),
        ("a.csv", "a.csv", "a/1.jpg,ann\n", "CsvManifestReader"),
        ("a.csv", "a.csv", "ann,0.1,0.2\n", "DelimitedTableReader"),
        ("a.pq", "a.pq", "", "ParquetReader"),
        ("a.parquet", "a.parquet/part-0.parquet", "", "ParquetReader"),
        ("a.parquet", "a.parquet/.zgroup", "", "ZarrReader"),
        ("a.parquet", "a.parquet/ann/1.jpg", "", "DirectoryReader"),
        ("a.zip", "a.zip/ann/1.jpg", "", "DirectoryReader"),
    ],
)
def test_reader_is_selected_by_suffix_and_content(tmp_path, source_name, file_path, content, expected_name):
    path = tmp_path / file_path
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)
    source = SourceSpec(resolve_location(tmp_path / source_name), IngestOptions(), resolve_location(tmp_path / "faces"))
    assert select_reader_class(source).__name__ == expected_name
