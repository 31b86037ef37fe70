"""Changing the row metadata of a face set without copying its samples."""

from collections.abc import Container, Iterator, Sequence

import numpy as np

from bigface.dataset.row_metadata import TOMBSTONE_STATUSES, create_row_metadata, hash_array, to_stored_arrays
from bigface.dataset.snapshot import DataSegment, Snapshot, iter_segment_slices
from bigface.linalg.blocks import Array
from bigface.storage.segments import Segment, SegmentRef
from bigface.storage.store import Transaction


class RowMetadataEditor:
    """All metadata records of ``snapshot``, which the caller modifies in place. `write` stores the changes.

    ``extra_tombstones`` are additional records without rows, which are not stored yet.
    """

    def __init__(self, snapshot: Snapshot, extra_tombstones: Array | None = None) -> None:
        self.snapshot = snapshot
        tombstones = snapshot.read_tombstones()
        self._stored_tombstones_hash = _hash_tombstones(tombstones)
        self.records = tombstones if extra_tombstones is None else np.concatenate([tombstones, extra_tombstones])
        """The tombstones, followed by one record for each row."""
        self.tombstone_count = len(self.records)
        """The index in ``records`` of row 0, which equals the number of tombstones."""
        self._stored_segment_hashes: list[int] = []
        self._append_records(snapshot.data_segments)

    @property
    def row_records(self) -> Array:
        """A view of the records that have a row."""
        return self.records[self.tombstone_count :]

    def add_segments(self, segments: Sequence[Segment]) -> Array:
        """Append ``segments`` to the snapshot, and return a view of the records of their rows."""
        previous_segment_count = len(self.snapshot.data_segments)
        previous_record_count = len(self.records)
        self.snapshot = self.snapshot.with_segments(segments)
        self._append_records(self.snapshot.data_segments[previous_segment_count:])
        return self.records[previous_record_count:]

    def _append_records(self, segments: Sequence[DataSegment]) -> None:
        """Append the records of ``segments``, and store a hash for each segment to detect changes."""
        start = len(self.records)
        if segments:
            row_count = sum(segment.row_count for segment in segments)
            self.records = np.concatenate([self.records, create_row_metadata(row_count)])
        new_records = self.records[start:]

        def read_and_hash_records(segment_and_slice: tuple[DataSegment, slice]) -> int:
            segment, row_slice = segment_and_slice
            new_records[row_slice] = segment.read_row_metadata()
            return hash_array(new_records[row_slice])

        segment_slices = list(iter_segment_slices(segments))
        self._stored_segment_hashes += self.snapshot.location.map_concurrent(read_and_hash_records, segment_slices)

    def iter_segment_slices(self) -> Iterator[tuple[DataSegment, slice]]:
        """Yield each data segment with its slice of `rows`."""
        return iter_segment_slices(self.snapshot.data_segments)

    def write(
        self, transaction: Transaction, new_tombstones: Array | None = None, without: Container[str] = ()
    ) -> list[SegmentRef]:
        """Write the changed records and ``new_tombstones``, and return the segment list of the next manifest.

        The data segments whose ids are in ``without`` are omitted from the list.
        """
        tombstones = self.records[: self.tombstone_count]
        if new_tombstones is not None:
            tombstones = np.concatenate([tombstones, new_tombstones])
        tombstones = select_tombstones(tombstones)
        if _hash_tombstones(tombstones) == self._stored_tombstones_hash:
            refs = [segment.ref for segment in self.snapshot.tombstone_segments]
        else:
            refs = write_tombstones(transaction, tombstones)
        segment_slices = self.iter_segment_slices()
        for (segment, row_slice), stored_hash in zip(segment_slices, self._stored_segment_hashes, strict=True):
            if segment.id in without:
                continue
            if hash_array(self.row_records[row_slice]) == stored_hash:
                refs += segment.refs
            else:
                refs += segment.write_metadata_delta(transaction, segment.read_labels(), self.row_records[row_slice])
        return refs


def select_tombstones(records: Array) -> Array:
    """Return a copy of the ``records`` that are stored even without a row."""
    return records[np.isin(records["status"], TOMBSTONE_STATUSES)]


def to_tombstones(records: Array) -> Array:
    """Return the tombstones that remain when the rows of ``records`` are deleted.

    Their content hashes are cleared. Only an erasure keeps those.
    """
    tombstones = select_tombstones(records)
    tombstones["content_hash"] = 0
    return tombstones


def write_tombstones(transaction: Transaction, tombstones: Array) -> list[SegmentRef]:
    """Write ``tombstones`` as one segment, or as none if there are none, and return the manifest entries."""
    return [transaction.write_segment(to_stored_arrays(tombstones))] if len(tombstones) else []


def _hash_tombstones(tombstones: Array) -> int:
    """Return the hash of ``tombstones`` in the order of their ``stat_hash``."""
    return hash_array(tombstones[np.argsort(tombstones["stat_hash"], kind="stable")])
