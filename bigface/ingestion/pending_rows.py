"""The state of a source's image between being listed and being written as a row."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bigface.dataset.batches import RowBatch, to_text_column
from bigface.dataset.row_metadata import ROW_METADATA_DTYPE, RowStatus, hash_texts_32
from bigface.ingestion.face_selection import FaceProminence, classify_prominence
from bigface.ingestion.parallel_decoding import DecodeResult
from bigface.ingestion.readers.file_tree import escape_file_name
from bigface.ingestion.readers.source_item import SourceItem
from bigface.ingestion.transaction import IngestTransaction
from bigface.linalg.blocks import Array, iter_slices
from bigface.photos.quality import DEFECTS, measure_defects
from bigface.photos.reader import Face

_DEFECT_BATCH_SIZE = 32


@dataclass(slots=True)
class PendingRow:
    """An image that may become a row or a tombstone. Its hashes are the fields of `ROW_METADATA_DTYPE`."""

    label: str
    """The label after any renaming."""
    columns: dict[str, str]
    label_error: str
    """Why the image has no label, or an empty string."""
    stat_hash: int
    source_hash: int
    path_hash: int
    basename_hash: int
    file_hash: int = 0
    erased_content_hash: int = 0
    """The content hash of the erased row of which this image is a copy."""
    identity_images_hash: int = 0
    prominence: int = FaceProminence.ALONE
    is_missing: bool = False
    """Whether the file does not exist, as opposed to being unreadable."""
    pixels: Array | None = None
    face: Face | None = None
    stored_row_index: int | None = None
    """The stored row from which to copy the values, instead of ``pixels`` or ``face``."""

    @classmethod
    def from_source_item(cls, item: SourceItem, stat_hash: int, transaction: IngestTransaction) -> "PendingRow":
        path = item.file.name
        columns = {"file": escape_file_name(path)}
        for column_name, text in item.columns.items():
            columns["file_" if column_name == "file" else column_name] = escape_file_name(text)
        path_hash = hash_texts_32(path, item.label, *item.columns.values())
        basename_hash = hash_texts_32(path.rpartition("/")[2])
        label = transaction.overrides.resolve_label(item.label)
        source_hash = transaction.source_index.source_hash
        return cls(label, columns, item.label_error, stat_hash, source_hash, path_hash, basename_hash)

    @property
    def file_name(self) -> str:
        return self.columns["file"]

    def copy_stored_metadata(self, record: Any, stored_row_index: int | None) -> None:
        """Reuse the results in ``record``, which an earlier ingest computed from the same bytes."""
        self.file_hash = int(record["file_hash"])
        self.identity_images_hash = int(record["identity_images_hash"])
        self.prominence = int(record["prominence"])
        self.stored_row_index = stored_row_index

    def apply_decode_result(self, result: DecodeResult) -> None:
        """Take the file hash of ``result``, and its pixels or its most prominent face."""
        self.file_hash = result.file_hash
        self.identity_images_hash = 0
        self.pixels = result.pixels
        if result.faces:
            self.face = result.faces[0]
            self.prominence = classify_prominence(result.faces)

    def to_row_metadata(self, status: int = RowStatus.LIVE) -> tuple[int, ...]:
        """Return the fields of `ROW_METADATA_DTYPE`. `RowBatch.fill_row_hashes` sets the first two for a row."""
        return (
            self.erased_content_hash,
            0,
            self.stat_hash,
            self.file_hash,
            self.source_hash,
            self.path_hash,
            self.basename_hash,
            self.identity_images_hash,
            self.prominence,
            status,
        )


def build_row_batch(pending_rows: Sequence[PendingRow], transaction: IngestTransaction) -> RowBatch:
    """Stack ``pending_rows`` into a batch in the schema of ``transaction``, and release their pixels and faces."""
    snapshot = transaction.metadata_editor.snapshot
    schema = transaction.writer.schema
    row_count = len(pending_rows)
    arrays = {"images": np.empty((row_count, *schema.shape), schema.dtype)}
    if schema.reader:
        arrays["boxes"] = np.empty((row_count, 4), np.int32)
        arrays["descriptors"] = np.empty((row_count, schema.reader.descriptor_dimension), np.float32)
    if snapshot.has_defects:
        arrays["defects"] = np.empty((row_count, len(DEFECTS)), np.float32)
        _fill_defects(pending_rows, arrays["defects"])
    stored_indices = {}
    for row_index, pending_row in enumerate(pending_rows):
        if face := pending_row.face:
            arrays["images"][row_index] = face.crop if schema.has_pixels else face.descriptor
            arrays["boxes"][row_index] = face.box
            arrays["descriptors"][row_index] = face.descriptor
        elif pending_row.pixels is not None:
            arrays["images"][row_index] = pending_row.pixels
        pending_row.face = None
        pending_row.pixels = None
        if pending_row.stored_row_index is not None:
            stored_indices[row_index] = pending_row.stored_row_index
    if stored_indices:
        for name in ("images", *snapshot.auxiliary_names):
            arrays[name][list(stored_indices)] = snapshot.read_rows(name, np.array(list(stored_indices.values())))

    labels = schema.parse_labels([row.label for row in pending_rows])
    records = np.array([row.to_row_metadata() for row in pending_rows], ROW_METADATA_DTYPE)
    columns = {name: to_text_column([row.columns[name] for row in pending_rows]) for name in pending_rows[0].columns}
    auxiliary_arrays = {name: arrays[name] for name in snapshot.auxiliary_names}
    batch = RowBatch(arrays["images"].reshape(row_count, -1), labels, records, columns, auxiliary_arrays)
    return batch.fill_row_hashes()


def _fill_defects(pending_rows: Sequence[PendingRow], defects: Array) -> None:
    """Set the rows of ``defects`` whose pending rows have a face. The crops are copied in small batches."""
    crops = {row_index: row.face.crop for row_index, row in enumerate(pending_rows) if row.face}
    row_indices = list(crops)
    for batch_slice in iter_slices(len(row_indices), _DEFECT_BATCH_SIZE):
        batch_indices = row_indices[batch_slice]
        defects[batch_indices] = measure_defects(np.array([crops[row_index] for row_index in batch_indices]))
