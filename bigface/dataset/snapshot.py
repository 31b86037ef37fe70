"""Reading the segments of one version of a face set.

A *data segment* holds samples, with their labels and row metadata. A *metadata delta* is a small segment that replaces
the labels and row metadata of a data segment. A *tombstone segment* holds metadata records that have no row: those of
images that were erased or skipped.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np

from bigface.dataset.batches import RowBatch, build_metadata_arrays, to_text_column
from bigface.dataset.row_metadata import CONTENT_HASH, ROW_HASH, RowStatus, create_row_metadata, read_row_metadata
from bigface.dataset.schema import Schema
from bigface.execution.block_sources import DISK_PREFETCH_COUNT, NETWORK_PREFETCH_COUNT, BlockSource
from bigface.execution.cluster import get_active_client
from bigface.execution.label_text import compact_string_array
from bigface.execution.labels import EncodedLabels
from bigface.execution.lazy_matrix import LazyMatrix
from bigface.execution.machine import is_larger_than_page_cache
from bigface.linalg.blocks import Array, Block, is_sparse, iter_slices
from bigface.photos.quality import DEFECTS
from bigface.storage.addresses import Location
from bigface.storage.segments import Segment, SegmentRef, StoredArray
from bigface.storage.store import Manifest, Transaction, VersionedStore

# The arrays that a metadata delta replaces.
_METADATA_ARRAY_NAMES = ("people", "person", "fingerprints", "origins")
# Labels are read concurrently from at most this many segments, which have at most about this many distinct labels.
_MAX_CONCURRENT_SEGMENTS = 16
_MAX_CONCURRENT_LABELS = 1 << 17


class DataSegment:
    """One segment of samples, including soft-deleted rows, with its metadata delta applied."""

    def __init__(self, segment: Segment, metadata_delta: Segment | None = None) -> None:
        self.segment = segment
        self.metadata_delta = metadata_delta
        self.arrays = segment.arrays
        if metadata_delta:
            data_arrays = {name: array for name, array in segment.arrays.items() if name not in _METADATA_ARRAY_NAMES}
            self.arrays = data_arrays | metadata_delta.arrays
        self.id = segment.ref.id
        self.row_count = self.arrays["person"].shape[0]

    @property
    def refs(self) -> list[SegmentRef]:
        """The manifest entries of the segment and its delta."""
        # With the delta first, the segment list of an edit is never an extension of the previous list, as an append is.
        return [segment.ref for segment in (self.metadata_delta, self.segment) if segment]

    @property
    def live_count(self) -> int:
        """The number of rows that are not soft-deleted."""
        return self.segment.ref.row_count

    @property
    def column_names(self) -> list[str]:
        return self.segment.attributes["columns"]

    def read_labels(self) -> EncodedLabels:
        return EncodedLabels(compact_string_array(self.arrays["people"].read()), self.arrays["person"].read())

    def read_row_hashes(self) -> Array:
        """Return the (n, 2) content hashes and row hashes."""
        return self.arrays["fingerprints"].read()[:, [CONTENT_HASH, ROW_HASH]]

    def read_row_metadata(self) -> Array:
        """Return a writable `ROW_METADATA_DTYPE` record for each row."""
        records = read_row_metadata(self.arrays)
        # Format 1 lists the removed classes in the manifest.
        if removed_label_indices := self.segment.ref.removed_label_indices:
            records["status"][np.isin(self.arrays["person"].read(), removed_label_indices)] = RowStatus.REMOVED
        return records

    def read_live_mask(self) -> Array:
        """Return the mask of the rows that are not soft-deleted."""
        if self.live_count == self.row_count:
            return np.ones(self.row_count, bool)
        return self.read_row_metadata()["status"] == RowStatus.LIVE

    def read_column(self, name: str) -> Array:
        """Return the text column ``name``, or empty strings if the segment does not have it."""
        if name not in self.column_names:
            return to_text_column([""] * self.row_count)
        return to_text_column(self.arrays[f"column-{self.column_names.index(name)}"].read())

    def to_block_source(self, schema: Schema, use_page_cache: bool = True) -> BlockSource:
        """Return a lazy source of the samples. ``use_page_cache`` applies only to dense ones."""
        if schema.sparse:
            return _SparseSource(self, schema.shape[0])
        array = self.arrays["images"]
        if not use_page_cache:
            array = replace(array, location=array.location.without_page_cache())
        return DenseSource(array)

    def read_batch(self, schema: Schema) -> RowBatch:
        """Load all rows, including soft-deleted ones, with their metadata."""
        load_block = self.to_block_source(schema).make_loader(slice(0, self.row_count))
        block = load_block()
        auxiliary_names = [name for name in (*schema.auxiliary_array_names, "defects") if name in self.arrays]
        return RowBatch(
            block if is_sparse(block) else block.reshape(self.row_count, -1),
            self.read_labels(),
            self.read_row_metadata(),
            {name: self.read_column(name) for name in self.column_names},
            {name: self.arrays[name].read() for name in auxiliary_names},
        )

    def write_metadata_delta(self, transaction: Transaction, labels: EncodedLabels, records: Array) -> list[SegmentRef]:
        """Write a delta with new ``labels`` and ``records``, and return the manifest entries that replace `refs`."""
        live_count = int(np.sum(records["status"] == RowStatus.LIVE))
        segment_ref = replace(self.segment.ref, row_count=live_count, removed_label_indices=())
        delta_ref = transaction.write_segment(build_metadata_arrays(labels, records), amends=segment_ref.id)
        return [delta_ref, segment_ref]


def iter_segment_slices(segments: Sequence[DataSegment]) -> Iterator[tuple[DataSegment, slice]]:
    """Yield each of ``segments`` with the slice of its rows in their concatenation."""
    start = 0
    for segment in segments:
        stop = start + segment.row_count
        yield segment, slice(start, stop)
        start = stop


@dataclass(frozen=True)
class Snapshot:
    """The segments of one version. Row indices run through all data segments, and include soft-deleted rows."""

    location: Location
    schema: Schema
    data_segments: Sequence[DataSegment] = ()
    tombstone_segments: Sequence[Segment] = ()

    @classmethod
    def open(cls, store: VersionedStore, manifest: Manifest) -> "Snapshot":
        """Open the segments that ``manifest`` lists, without reading their arrays."""
        empty_snapshot = cls(store.location, Schema.from_json(manifest.body["layout"]))
        return empty_snapshot.with_segments(store.open_segments(manifest.segments))

    def with_segments(self, segments: Sequence[Segment]) -> "Snapshot":
        """Return a snapshot with ``segments`` appended. They may be data segments, their deltas and tombstones."""
        deltas_by_id = {segment.attributes["amends"]: segment for segment in segments if "amends" in segment.attributes}
        data_segments = [
            DataSegment(segment, deltas_by_id.get(segment.ref.id))
            for segment in segments
            if "columns" in segment.attributes
        ]
        tombstone_segments = [segment for segment in segments if "person" not in segment.arrays]
        return replace(
            self,
            data_segments=[*self.data_segments, *data_segments],
            tombstone_segments=[*self.tombstone_segments, *tombstone_segments],
        )

    def gather_arrays(
        self, read_array: Callable[[DataSegment], Array], empty_result: Array, row_indices: Array | None = None
    ) -> Array:
        """Concatenate the results of ``read_array`` for all data segments, or only their rows at ``row_indices``.

        ``empty_result`` is the result if no segment is read.
        """
        if row_indices is None:
            return np.concatenate(self.location.map_concurrent(read_array, self.data_segments) or [empty_result])
        return self._gather_rows(lambda segment, indices: read_array(segment)[indices], empty_result, row_indices)

    def read_rows(self, array_name: str, row_indices: Array) -> Array:
        """Return the rows ``row_indices`` of a dense array. Each chunk that contains one of them is read once."""

        def read_segment_rows(segment: DataSegment, local_indices: Array) -> Array:
            array = segment.arrays[array_name]
            chunk_indices, offsets = np.divmod(local_indices, array.chunk_rows)
            return np.concatenate(
                [array.read_chunk(index)[offsets[chunk_indices == index]] for index in np.unique(chunk_indices)]
            )

        return self._gather_rows(read_segment_rows, np.empty(0), row_indices)

    def _gather_rows(
        self, read_segment_rows: Callable[[DataSegment, Array], Array], empty_result: Array, row_indices: Array
    ) -> Array:
        """Return values in the order of ``row_indices``.

        ``read_segment_rows`` is called for each segment that has one of the rows, with ascending local indices.
        """
        is_sorted = np.all(row_indices[1:] >= row_indices[:-1])
        order = None if is_sorted else np.argsort(row_indices)
        sorted_indices = row_indices if order is None else row_indices[order]
        starts = np.cumsum([0, *(segment.row_count for segment in self.data_segments)])
        indices_by_segment = np.split(sorted_indices, np.searchsorted(sorted_indices, starts[1:]))
        requests = [
            (segment, indices - start)
            for segment, start, indices in zip(self.data_segments, starts, indices_by_segment, strict=False)
            if len(indices)
        ]
        values = np.concatenate(
            self.location.map_concurrent(lambda request: read_segment_rows(*request), requests) or [empty_result]
        )
        return values if order is None else values[np.argsort(order)]

    def read_labels(self) -> EncodedLabels:
        """Return the label of every row."""
        # In a shuffled set a segment has about as many distinct labels as rows, so segments are read in groups.
        max_class_count = max((segment.arrays["people"].shape[0] for segment in self.data_segments), default=1)
        group_size = int(np.clip(_MAX_CONCURRENT_LABELS // max(1, max_class_count), 1, _MAX_CONCURRENT_SEGMENTS))
        label_groups = (
            self.location.map_concurrent(DataSegment.read_labels, self.data_segments[group_slice])
            for group_slice in iter_slices(len(self.data_segments), group_size)
        )
        empty_labels = EncodedLabels.from_values(np.empty(0, self.schema.label_dtype))
        return EncodedLabels.from_parts(chain([empty_labels], chain.from_iterable(label_groups)))

    def read_column(self, name: str, row_indices: Array | None = None) -> Array:
        """Return the text column ``name`` for ``row_indices``, by default for all rows."""
        return self.gather_arrays(lambda segment: segment.read_column(name), to_text_column([]), row_indices)

    def read_live_mask(self) -> Array:
        """Return the mask of the rows that are not soft-deleted."""
        return self.gather_arrays(DataSegment.read_live_mask, np.empty(0, bool))

    def read_tombstones(self) -> Array:
        """Return the metadata records that have no row."""
        record_arrays = [read_row_metadata(segment.arrays) for segment in self.tombstone_segments]
        return np.concatenate([create_row_metadata(0), *record_arrays])

    def to_lazy_matrix(self) -> LazyMatrix:
        """Return the samples of all rows. Reads bypass the page cache if the samples are larger than it."""
        schema = self.schema
        dtype = np.dtype(schema.dtype)
        row_count = sum(segment.row_count for segment in self.data_segments)
        total_bytes = row_count * math.prod(schema.shape) * dtype.itemsize
        # Each host of a cluster reads only a fraction of the samples.
        use_page_cache = not is_larger_than_page_cache(total_bytes) or get_active_client() is not None
        sources = tuple(segment.to_block_source(schema, use_page_cache) for segment in self.data_segments)
        return LazyMatrix(sources, schema.shape, dtype, schema.sparse)

    @property
    def has_defects(self) -> bool:
        """Whether every segment stores the `measure_defects` of its faces. Those of format 2 do not."""
        return self.schema.reader is not None and all("defects" in segment.arrays for segment in self.data_segments)

    @property
    def auxiliary_names(self) -> tuple[str, ...]:
        """The names of the auxiliary arrays that all data segments store."""
        names = self.schema.auxiliary_array_names
        return (*names, "defects") if self.has_defects else names

    def get_auxiliary_matrices(self) -> dict[str, LazyMatrix]:
        """Return the ``boxes`` and ``descriptors`` of detected faces, and their ``defects`` if those are stored."""
        reader = self.schema.reader
        if reader is None:
            return {}
        matrices = {"boxes": self._get_dense_matrix("boxes", 4, np.int32)}
        if self.schema.has_pixels:
            matrices["descriptors"] = self._get_dense_matrix("descriptors", reader.descriptor_dimension, np.float32)
        else:
            matrices["descriptors"] = self.to_lazy_matrix()
        if self.has_defects:
            matrices["defects"] = self._get_dense_matrix("defects", len(DEFECTS), np.float32)
        return matrices

    def _get_dense_matrix(self, array_name: str, column_count: int, dtype: type) -> LazyMatrix:
        """Return the lazy concatenation of the array ``array_name`` of all data segments."""
        sources = tuple(DenseSource(segment.arrays[array_name]) for segment in self.data_segments)
        return LazyMatrix(sources, (column_count,), np.dtype(dtype), sparse=False)


class _StoredSource(BlockSource):
    """Base class of the block sources that read stored arrays."""

    immutable = True

    def __init__(self, array: StoredArray) -> None:
        self.max_prefetch_count = NETWORK_PREFETCH_COUNT if array.location.is_remote else DISK_PREFETCH_COUNT

    def compute_rows_per_read(self, max_bytes: float) -> int:
        # A checksum covers a whole chunk, so reading a part of it would save nothing.
        return self.chunk_rows


class DenseSource(_StoredSource):
    """The rows of one stored dense array."""

    def __init__(self, array: StoredArray) -> None:
        super().__init__(array)
        self.array = array
        self.row_count = array.shape[0]
        self.chunk_rows = array.chunk_rows
        self.row_bytes = math.prod(array.shape[1:]) * array.dtype.itemsize

    def make_loader(self, row_slice: slice) -> Callable[[], Block]:
        return partial(self.array.read, row_slice)


class _SparseSource(_StoredSource):
    """The CSR rows of one data segment, which are read as a single chunk."""

    def __init__(self, segment: DataSegment, feature_count: int) -> None:
        data = segment.arrays["data"]
        super().__init__(data)
        self.csr_arrays = [data, segment.arrays["indices"], segment.arrays["indptr"]]
        self.feature_count = feature_count
        self.row_count = segment.row_count
        self.chunk_rows = segment.row_count
        self.row_bytes = max(1, data.shape[0] * (data.dtype.itemsize + 4) / self.row_count)

    def make_loader(self, row_slice: slice) -> Callable[[], Block]:
        return partial(_read_csr, self.csr_arrays, self.feature_count)


def _read_csr(csr_arrays: Iterable[StoredArray], column_count: int) -> Block:
    return build_validated_csr([array.read() for array in csr_arrays], column_count)


def build_validated_csr(csr_arrays: Iterable[Array], column_count: int) -> Block:
    """Return a CSR array from its stored data, indices and indptr.

    The indices are validated, because SciPy would access memory out of bounds for an invalid one.
    """
    from scipy import sparse

    # The arrays are copied because SciPy sorts indices in place, and stored chunks are read-only.
    data, indices, indptr = map(np.array, csr_arrays)
    block = sparse.csr_array((data, indices, indptr), shape=(len(indptr) - 1, column_count))
    block.check_format()
    return block
