"""Samples that are about to be written to a face set, in batches of one segment."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from bigface.dataset.row_metadata import compute_row_hashes, create_row_metadata, to_stored_arrays
from bigface.dataset.schema import Schema
from bigface.execution.executor import Executor
from bigface.execution.label_text import estimate_array_bytes
from bigface.execution.labels import EncodedLabels
from bigface.execution.lazy_matrix import LazyMatrix
from bigface.linalg.blocks import Array, Block, is_sparse, iter_slices, resize_blocks, stack_blocks
from bigface.photos.crop_resizer import CropResizer
from bigface.photos.reader import FaceReader
from bigface.storage.segments import SegmentRef
from bigface.storage.store import Transaction

SEGMENT_BYTES = 32 << 20
_MAX_SEGMENT_ROWS = 1 << 17


def compute_segment_rows(row_bytes: float) -> int:
    """Return the row count of a full segment, for rows of ``row_bytes`` each."""
    return int(np.clip(SEGMENT_BYTES // max(1, row_bytes), 1, _MAX_SEGMENT_ROWS))


def to_text_column(values: Any) -> Array:
    """Convert ``values`` to a StringDType array, in which one long string does not pad all the others."""
    array = np.asarray(values, object if isinstance(values, list | tuple) else None)
    return array.astype(np.dtypes.StringDType(), copy=False)


@dataclass(frozen=True)
class RowBatch:
    """n rows in memory, with everything that a data segment stores about them."""

    block: Block
    """The flattened samples, of shape (n, d)."""
    labels: EncodedLabels
    records: Array
    """The (n,) row metadata, of `ROW_METADATA_DTYPE`."""
    columns: dict[str, Array] = field(default_factory=dict)
    auxiliary_arrays: dict[str, Array] = field(default_factory=dict)
    """The arrays in `Schema.auxiliary_array_names`, and ``defects`` if those were measured."""

    def __len__(self) -> int:
        return len(self.labels)

    @classmethod
    def from_batches(cls, batches: Sequence["RowBatch"]) -> "RowBatch":
        """Concatenate ``batches``. The result has the union of their columns, and their common auxiliary arrays."""

        def concatenate_column(name: str) -> Array:
            return np.concatenate([batch.columns.get(name, to_text_column([""] * len(batch))) for batch in batches])

        column_names = dict.fromkeys(name for batch in batches for name in batch.columns)
        auxiliary_names = [
            name for name in batches[0].auxiliary_arrays if all(name in batch.auxiliary_arrays for batch in batches)
        ]
        return cls(
            stack_blocks([batch.block for batch in batches]),
            EncodedLabels.from_parts([batch.labels for batch in batches]),
            np.concatenate([batch.records for batch in batches]),
            {name: concatenate_column(name) for name in column_names},
            {name: np.concatenate([batch.auxiliary_arrays[name] for batch in batches]) for name in auxiliary_names},
        )

    def select_rows(self, keep_mask: Array) -> "RowBatch":
        """Return the rows in ``keep_mask``. If those are all the rows, return this batch without copying it."""
        if keep_mask.all():
            return self
        row_indices = np.flatnonzero(keep_mask)
        return RowBatch(
            self.block[row_indices],
            self.labels.take_rows(row_indices),
            self.records[row_indices],
            {name: column[row_indices] for name, column in self.columns.items()},
            {name: array[row_indices] for name, array in self.auxiliary_arrays.items()},
        )

    def fill_row_hashes(self) -> "RowBatch":
        """Set ``content_hash`` and ``row_hash`` in ``records``, in place, and return this batch."""
        self.records["content_hash"] = _compute_content_hashes(self.block)
        files = self.columns.get("file")
        self.records["row_hash"] = compute_row_hashes(self.records["content_hash"], self.labels, files)
        return self

    def write(self, transaction: Transaction, schema: Schema) -> SegmentRef:
        """Write the batch as a data segment with the dtype and shape of ``schema``, and return its manifest entry."""
        block = self.block.astype(schema.dtype, copy=False)
        if is_sparse(block):
            arrays = {"data": block.data, "indices": block.indices, "indptr": block.indptr}
        else:
            arrays = {"images": block.reshape(len(self), *schema.shape)}
        arrays |= self.auxiliary_arrays | build_metadata_arrays(self.labels, self.records)
        arrays |= {f"column-{index}": column for index, column in enumerate(self.columns.values())}
        return transaction.write_segment(arrays, len(self), columns=list(self.columns))


def build_metadata_arrays(labels: EncodedLabels, records: Array) -> dict[str, Array]:
    """Return the small arrays of a segment, which a metadata delta can replace without copying the samples."""
    classes = to_text_column(labels.classes) if labels.classes.dtype.kind == "O" else labels.classes
    return {"people": classes, "person": labels.indices, **to_stored_arrays(records)}


def _compute_content_hashes(block: Block) -> list[int]:
    """Return the 64-bit hash of each row of ``block``. That of a sparse row is seeded with the hash of its indices."""
    if not is_sparse(block):
        return list(map(xxh3_64_intdigest, np.ascontiguousarray(block).view(np.uint8)))
    column_indices = block.indices.astype(np.int64)
    return [
        xxh3_64_intdigest(block.data[start:stop], xxh3_64_intdigest(column_indices[start:stop]))
        for start, stop in pairwise(block.indptr.tolist())
    ]


@dataclass(frozen=True)
class WritableDataset:
    """Any number of labeled rows that have not been read yet, with everything that a face set stores about them."""

    matrix: LazyMatrix
    labels: EncodedLabels
    columns: dict[str, Array]
    loader: CropResizer | None
    reader: FaceReader | None = None
    auxiliary_arrays: dict[str, LazyMatrix] = field(default_factory=dict)

    @property
    def schema(self) -> Schema:
        """The schema of a new face set with these rows. Floats wider than 64 bits are stored as float64."""
        dtype_name = "float64" if self.matrix.dtype.itemsize > 8 else self.matrix.dtype.name
        label_dtype = np.dtype(str) if self.labels.classes.dtype.kind == "O" else self.labels.classes.dtype
        return Schema(self.matrix.shape, dtype_name, self.matrix.sparse, label_dtype.str, self.loader, self.reader)

    def without_pixels(self) -> "WritableDataset":
        """Return the dataset with its descriptors as the samples, or unchanged if it has no separate descriptors."""
        if "descriptors" not in self.auxiliary_arrays:
            return self
        auxiliary_arrays = dict(self.auxiliary_arrays)
        descriptors = auxiliary_arrays.pop("descriptors")
        return replace(self, matrix=descriptors, loader=None, auxiliary_arrays=auxiliary_arrays)

    def iter_batches(self, executor: Executor, progress_description: str) -> Iterator[RowBatch]:
        """Read the rows, and yield them in batches of one segment, with their content hashes and row hashes."""
        # Text is copied several times before it is written, so it is limited to a quarter of the segment size.
        text_bytes_per_row = sum(map(estimate_array_bytes, self.columns.values())) / max(1, len(self.matrix))
        text_bytes_per_row += estimate_array_bytes(self.labels.classes) / max(1, len(self.labels.classes))
        batch_size = compute_segment_rows(max(self.matrix.row_bytes, 4 * text_bytes_per_row))
        executor = executor.with_reserved_bytes(2 * min(self.matrix.nbytes, SEGMENT_BYTES))
        block_iterators = [
            resize_blocks(executor.iter_blocks(matrix, progress_description), batch_size)
            for matrix in (self.matrix, *self.auxiliary_arrays.values())
        ]
        row_slices = iter_slices(len(self.matrix), batch_size)
        for row_slice, block, *auxiliary_blocks in zip(row_slices, *block_iterators, strict=True):
            labels = self.labels.take_rows(row_slice)
            columns = {name: column[row_slice] for name, column in self.columns.items()}
            auxiliary_arrays = dict(zip(self.auxiliary_arrays, auxiliary_blocks, strict=True))
            yield RowBatch(block, labels, create_row_metadata(len(labels)), columns, auxiliary_arrays).fill_row_hashes()
