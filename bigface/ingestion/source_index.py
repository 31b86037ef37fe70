"""Change detection: matching the items of a source against the metadata records of a face set.

An image is matched by the cheapest available key: its stat hash, which needs only the listing; then its file hash,
which needs a read; and finally its row hash, which needs decoding. A match marks the record as *seen*. A sync then
soft-deletes the source's unseen rows.
"""

from bisect import bisect_left, bisect_right

import numpy as np

from bigface.caching import cached_property
from bigface.dataset.metadata_editor import RowMetadataEditor
from bigface.dataset.row_metadata import TOMBSTONE_STATUSES, RowStatus, is_in_sorted
from bigface.dataset.tombstones import Tombstones
from bigface.linalg.blocks import Array

_MAX_DUPLICATE_COUNT = 100
"""A blank frame may occur a million times. Without this limit, each copy would be compared with all the others."""


class _SortedKeyIndex:
    """Finds the records in ``include_mask`` by key. Records with equal keys are ordered by status, then by index."""

    def __init__(self, keys: Array, statuses: Array, include_mask: Array) -> None:
        indices = np.flatnonzero(include_mask)
        # Nearly all keys are unique, and an unstable sort is several times faster. Only the ties are sorted again.
        indices = indices[np.argsort(keys[indices])]
        self.sorted_keys = keys[indices]
        tied_slots = np.flatnonzero(self.sorted_keys[1:] == self.sorted_keys[:-1])
        tied_slots = np.union1d(tied_slots, tied_slots + 1)
        tied_indices = indices[tied_slots]
        tie_order = np.lexsort((tied_indices, statuses[tied_indices], self.sorted_keys[tied_slots]))
        indices[tied_slots] = tied_indices[tie_order]
        self._record_indices = indices

    def find_indices(self, key: int, max_count: int | None = None) -> list[int]:
        """Return the indices of the first ``max_count`` records that have ``key``."""
        # For one key, bisect on a memoryview is several times faster than a NumPy call.
        key_view = self.sorted_keys.data
        start = bisect_left(key_view, key)
        stop = bisect_right(key_view, key, start)
        return self._record_indices.data[start:stop][:max_count].tolist()

    def match_unseen(self, keys: Array, seen_mask: Array) -> Array:
        """Return, for each of ``keys``, the index of a distinct unseen record, or -1. ``seen_mask`` is updated."""
        matches = np.full(len(keys), -1)
        if not len(self.sorted_keys):
            return matches
        pending = np.argsort(keys)
        # The n queries with one key start in consecutive slots, and each advances by n while its record is seen.
        unique_keys, run_starts, run_lengths = np.unique(keys[pending], return_index=True, return_counts=True)
        run_offsets = np.searchsorted(self.sorted_keys, unique_keys) - run_starts
        slots = np.repeat(run_offsets, run_lengths) + np.arange(len(keys))
        strides = np.repeat(run_lengths, run_lengths)
        while len(pending):
            key_mask = (slots < len(self.sorted_keys)) & (self.sorted_keys.take(slots, mode="clip") == keys[pending])
            record_indices = self._record_indices.take(slots, mode="clip")
            match_mask = key_mask & ~seen_mask[record_indices]
            matches[pending[match_mask]] = record_indices[match_mask]
            seen_mask[record_indices[match_mask]] = True
            retry_mask = key_mask & ~match_mask
            pending = pending[retry_mask]
            slots = (slots + strides)[retry_mask]
            strides = strides[retry_mask]
        return matches


class SourceIndex:
    """Tracks which of a face set's records one ingest has seen in its source.

    A record index counts the tombstones, which come first, and then the rows.
    """

    def __init__(self, metadata_editor: RowMetadataEditor, source_hash: int, is_sync: bool) -> None:
        self.metadata_editor = metadata_editor
        self.source_hash = source_hash
        self._is_sync = is_sync
        records = metadata_editor.records
        self.initial_statuses = records["status"].astype(np.uint8)
        self.initial_source_hashes = records["source_hash"].copy()
        self.seen_mask = np.zeros(len(records), bool)
        self.tombstones = Tombstones(records, metadata_editor.tombstone_count)
        removed_records = records[self.initial_statuses == RowStatus.REMOVED]
        self._removed_row_hashes = np.sort(removed_records["row_hash"])
        self._removed_stat_hashes = np.sort(removed_records["stat_hash"])

    @property
    def records(self) -> Array:
        """A writable view of the records that existed when the ingest began."""
        return self.metadata_editor.records[: len(self.seen_mask)]

    @property
    def has_file_hashes(self) -> bool:
        return len(self._file_hash_index.sorted_keys) > 0

    def get_status(self, record_index: int) -> int:
        """Return the `RowStatus` that the record had when the ingest began."""
        return self.initial_statuses.item(record_index)

    def get_reusable_row_index(self, record_index: int) -> int | None:
        """Return the index of the record's row if a matching file can copy its values instead of being decoded."""
        return record_index - self.metadata_editor.tombstone_count if self._reusable_mask[record_index] else None

    def get_erased_content_hash(self, record_index: int) -> int:
        """Return the content hash if the record is the tombstone of an erased row, and otherwise 0."""
        is_tombstone = record_index < self.metadata_editor.tombstone_count and self._is_removed(record_index)
        return int(self.records["content_hash"][record_index]) if is_tombstone else 0

    def mark_seen_by_stat_hash(self, stat_hash: int, skip_removed: bool) -> int | None:
        """Mark the first unseen record that has ``stat_hash`` as seen. Return its index, or None if there is none."""
        for record_index in self._stat_hash_index.find_indices(stat_hash):
            if not (self.seen_mask[record_index] or (skip_removed and self._is_removed(record_index))):
                self.seen_mask[record_index] = True
                return record_index
        return None

    def find_by_file_hash(self, file_hash: int, path_hash: int, basename_hash: int, skip_removed: bool) -> int | None:
        """Return the index of the record that matches ``file_hash``, or None.

        Among duplicates, prefer the same ``path_hash``, then the same ``basename_hash``, then a removed record.
        """

        def get_match_priority(record_index: int) -> tuple[bool, ...]:
            record = self.records[record_index]
            is_removed = self._is_removed(record_index)
            return record["path_hash"] == path_hash, record["basename_hash"] == basename_hash, is_removed

        record_indices = self._file_hash_index.find_indices(file_hash, max_count=_MAX_DUPLICATE_COUNT)
        if skip_removed:
            record_indices = [index for index in record_indices if not self._is_removed(index)]
        return max(record_indices, key=get_match_priority, default=None)

    def mark_seen_rows(self, new_records: Array) -> tuple[Array, Array]:
        """Match the records of decoded rows by row hash, and update the source metadata of the matches.

        Returns
        -------
        present_mask, removed_mask : bool ndarray of shape (len(new_records),)
            The rows that the store already has, and those that were removed from it.
        """
        row_hashes = new_records["row_hash"]
        same_source_matches = self._same_source_index.match_unseen(
            row_hashes + new_records["path_hash"], self.seen_mask
        )
        unmatched_mask = same_source_matches < 0
        other_source_matches = np.full(len(new_records), -1)
        other_source_matches[unmatched_mask] = self._other_source_index.match_unseen(
            row_hashes[unmatched_mask], self.seen_mask
        )

        # A sync reassigns a matched row to this source. An append does so only if the row has no source.
        reassigned_mask = other_source_matches >= 0
        previous_sources = self.initial_source_hashes[other_source_matches[reassigned_mask]]
        reassigned_mask[reassigned_mask] = self._is_sync | (previous_sources == 0)
        record_indices = np.where(reassigned_mask, other_source_matches, same_source_matches)
        stale_mask = record_indices >= 0
        changed_mask = self.records["stat_hash"][record_indices[stale_mask]] != new_records["stat_hash"][stale_mask]
        stale_mask[stale_mask] = reassigned_mask[stale_mask] | changed_mask
        for field_name in ("stat_hash", "file_hash", "source_hash", "path_hash", "basename_hash"):
            self.records[field_name][record_indices[stale_mask]] = new_records[field_name][stale_mask]

        present_mask = (same_source_matches >= 0) | (other_source_matches >= 0)
        if not (self._is_sync or present_mask.all()):
            present_mask[~present_mask] = is_in_sorted(row_hashes[~present_mask], self._live_row_hashes)
        removed_mask = is_in_sorted(row_hashes, self._removed_row_hashes)
        removed_mask |= is_in_sorted(new_records["stat_hash"], self._removed_stat_hashes)
        return present_mask, removed_mask & ~present_mask

    def restore_reappeared_rows(self) -> int:
        """Make live the rows that were missing from the source and have been seen again. Return their number."""
        reappeared_mask = self.seen_mask & (self.initial_statuses == RowStatus.MISSING_FROM_SOURCE)
        self.records["status"][reappeared_mask] = RowStatus.LIVE
        return int(reappeared_mask.sum())

    def mask_unseen_rows(self) -> Array:
        """Return the mask of this source's records that have not been seen."""
        return ~self.seen_mask & (self.records["source_hash"] == self.source_hash)

    def _is_removed(self, record_index: int) -> bool:
        return self.get_status(record_index) == RowStatus.REMOVED

    @cached_property
    def _reusable_mask(self) -> Array:
        """The records of rows that are live, or that are missing from the source and were never removed."""
        statuses = self.initial_statuses
        missing_mask = statuses == RowStatus.MISSING_FROM_SOURCE
        missing_mask &= ~is_in_sorted(self.records["row_hash"], self._removed_row_hashes)
        row_mask = np.arange(len(statuses)) >= self.metadata_editor.tombstone_count
        return ((statuses == RowStatus.LIVE) | missing_mask) & row_mask

    @cached_property
    def _stat_hash_index(self) -> _SortedKeyIndex:
        include_mask = self._reusable_mask | np.isin(self.initial_statuses, TOMBSTONE_STATUSES)
        return _SortedKeyIndex(self.records["stat_hash"], self.initial_statuses, include_mask)

    @cached_property
    def _file_hash_index(self) -> _SortedKeyIndex:
        file_hashes = self.records["file_hash"]
        include_mask = (file_hashes != 0) & (self.initial_statuses != RowStatus.DISCARDED)
        return _SortedKeyIndex(file_hashes, self.initial_statuses, include_mask)

    @cached_property
    def _same_source_index(self) -> _SortedKeyIndex:
        """This source's rows, keyed by the sum of the row hash and the path hash."""
        keys = self.records["row_hash"] + self.records["path_hash"]
        include_mask = self._reusable_mask & (self.initial_source_hashes == self.source_hash)
        return _SortedKeyIndex(keys, self.initial_statuses, include_mask)

    @cached_property
    def _other_source_index(self) -> _SortedKeyIndex:
        """The rows of other sources, keyed by the row hash."""
        include_mask = self._reusable_mask & (self.initial_source_hashes != self.source_hash)
        return _SortedKeyIndex(self.records["row_hash"], self.initial_statuses, include_mask)

    @cached_property
    def _live_row_hashes(self) -> Array:
        return np.sort(self.records["row_hash"][self.initial_statuses == RowStatus.LIVE])
