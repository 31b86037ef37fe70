"""The transaction of an ingest: the rows that it adds, restores and soft-deletes, committed as one version."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from bigface.dataset import erasing
from bigface.dataset.batches import RowBatch
from bigface.dataset.ingest_report import IngestReport
from bigface.dataset.label_overrides import LabelOverrides
from bigface.dataset.metadata_editor import RowMetadataEditor
from bigface.dataset.relabeling import ContentIndex, find_relabelings
from bigface.dataset.row_metadata import ROW_METADATA_DTYPE, RowStatus, hash_texts, hash_texts_32, is_in_sorted
from bigface.dataset.snapshot import Snapshot
from bigface.dataset.tombstones import add_content_hashes
from bigface.dataset.writing import SegmentWriter, build_manifest_body, list_appended_segments, read_surviving_metadata
from bigface.errors import DamagedStoreError
from bigface.execution.label_text import normalize_label
from bigface.ingestion.duplicates import find_duplicate_rows
from bigface.ingestion.missing_rows import mark_missing_rows
from bigface.ingestion.options import IngestOptions
from bigface.ingestion.readers.source_item import SourceItem
from bigface.ingestion.source_index import SourceIndex
from bigface.ingestion.staging import StagingArea
from bigface.ingestion.unreadable_files import find_unreadable_rows
from bigface.linalg.blocks import Array
from bigface.storage.segments import SegmentRef
from bigface.storage.store import CommitConflictError, Manifest


class IngestTransaction:
    """The changes of one ingest, which are invisible to readers until `commit_version`.

    An ingester calls `add_new_rows` for each batch of its source, and then `finish_listing`.
    """

    def __init__(self, writer: SegmentWriter, source: str, options: IngestOptions, overrides: LabelOverrides) -> None:
        self.writer = writer
        self.options = options
        self.overrides = overrides
        self._source = source
        self._store = writer.store
        restored_labels = () if isinstance(options.restore, bool) else np.ravel(options.restore)
        self._restored_labels = set(map(normalize_label, restored_labels))
        for label in self._restored_labels:
            self.overrides = self.overrides.with_restored(label, with_aliases=True)
        preprocessor = writer.schema.preprocessor
        self.report = IngestReport(preprocessor.mode if preprocessor else None)
        self.tombstones: list[tuple[int, ...]] = []
        """The new records of images that give no row."""
        self.unreadable_paths: dict[str, int] = {}
        """The ``path_hash`` of each file or directory that is in the source but cannot be read."""
        if writer.is_appending:
            self.metadata_editor = RowMetadataEditor(Snapshot.open(self._store, writer.base))
        else:
            empty_snapshot = Snapshot(self._store.location, writer.schema)
            self.metadata_editor = RowMetadataEditor(empty_snapshot, read_surviving_metadata(self._store, writer.base))
        settings_hash = hash_texts(repr(build_manifest_body(writer.schema, self.overrides)), source)
        self._staging_area = StagingArea(self._store.location, f"{settings_hash:016x}")
        # The rows of an interrupted run start as missing from the source, so each becomes live if its file is seen.
        self._staged_segments = self._staging_area.list_segments(writer.base)
        staged_records = self.metadata_editor.add_segments(self._staged_segments)
        staged_records["status"] = RowStatus.MISSING_FROM_SOURCE
        self.source_index = SourceIndex(self.metadata_editor, hash_texts_32(source), options.sync)
        self._stat_hash_seed = hash_texts(source)
        self._registered_segment_count = 0

    def compute_stat_hash(self, item: SourceItem, etag: str) -> int:
        """Return a hash of the source and of the item's path, label, ``etag`` and columns."""
        return hash_texts(item.file.name, item.label, etag, *item.columns.values(), seed=self._stat_hash_seed)

    def is_label_allowed(self, label: Any) -> bool:
        """Return whether images of ``label`` may be added. With ``restore=True``, a blocked label is unblocked."""
        if self.options.restore is True and self.overrides.is_blocked(label):
            self.overrides = self.overrides.with_restored(label)
        return not self.overrides.is_blocked(label)

    def should_restore(self, label: Any) -> bool:
        """Return whether the option ``restore`` covers the removed images of ``label``."""
        if self.options.restore is True:
            return True
        return bool(self._restored_labels) and normalize_label(label) in self._restored_labels

    def mark_seen_rows(self, batch: RowBatch) -> Array:
        """Return the mask of the new rows of ``batch``. The present and the removed rows are counted in the report."""
        present_mask, removed_mask = self.source_index.mark_seen_rows(batch.records)
        removed_mask |= self.source_index.tombstones.mask_erased_rows(
            batch, ~(present_mask | removed_mask), self.overrides
        )
        if removed_mask.any():
            restored_class_mask = np.array(list(map(self.should_restore, batch.labels.classes.tolist())))
            removed_mask &= ~restored_class_mask[batch.labels.indices]
        self.report.already_present += int(present_mask.sum())
        self.report.removed_earlier += int(removed_mask.sum())
        return ~(present_mask | removed_mask)

    def exclude_erased_rows(self, batch: RowBatch) -> None:
        """Count rows whose label is erased, and add their content hashes to the matching tombstones."""
        self.report.removed_earlier += len(batch)
        add_content_hashes(self.metadata_editor.records[: self.metadata_editor.tombstone_count], batch.records)

    def retain_unreadable_rows(self) -> None:
        """Mark the rows of `unreadable_paths` as seen, so that a sync does not mark them as missing."""
        if self.unreadable_paths and self.options.sync:
            source_index = self.source_index
            record_indices = find_unreadable_rows(source_index, self.unreadable_paths, self.overrides)
            source_index.seen_mask[record_indices] = True
            source_mask = source_index.initial_source_hashes[record_indices] == source_index.source_hash
            self.report.retained = int(source_mask.sum())

    def add_new_rows(self, batch: RowBatch) -> None:
        """Write the rows of ``batch`` that are neither present in the store nor removed from it."""
        self.write_rows(batch.select_rows(self.mark_seen_rows(batch)))

    def write_rows(self, batch: RowBatch) -> None:
        """Write all rows of ``batch``, with erased labels redacted from their columns."""
        if len(batch):
            self.report.added += len(batch)
            batch = replace(batch, columns=self.overrides.redact_columns(batch.columns, batch.labels))
            self.writer.write_batch(batch, self._staging_area.add_entry)

    def discard_row(self, row_index: int) -> None:
        """Discard a row that has the wrong face of a multi-face image, and correct the report's counts."""
        record_index = self.metadata_editor.tombstone_count + row_index
        initial_statuses = self.source_index.initial_statuses
        if record_index < len(initial_statuses) and initial_statuses[record_index] == RowStatus.LIVE:
            self.report.already_present -= 1
        else:
            self.report.added = max(0, self.report.added - 1)
        self.metadata_editor.row_records["status"][row_index] = RowStatus.DISCARDED

    def register_written_segments(self) -> None:
        """Wait for the pending writes, and add their rows to `metadata_editor`, so that they can be edited too."""
        written_refs = self.writer.wait_for_segments()
        self.metadata_editor.add_segments(self._store.open_segments(written_refs[self._registered_segment_count :]))
        self._registered_segment_count = len(written_refs)

    def finish_listing(self) -> None:
        """Restore the rows whose files have reappeared and, in a sync, mark those whose files are missing."""
        if not len(self.source_index.records):
            return
        self.register_written_segments()
        self._block_erased_spellings()
        self.retain_unreadable_rows()
        reappeared_count = self.source_index.restore_reappeared_rows()
        self.report.added += reappeared_count
        self.report.already_present -= reappeared_count
        if self.options.sync:
            added_records = self.metadata_editor.records[self._mask_added_records()]
            missing_count, moved_count = mark_missing_rows(
                self.source_index, added_records, self._source, self.options.max_vanished
            )
            self.report.moved = min(moved_count, self.report.added)
            self.report.added -= self.report.moved
            self.report.vanished = missing_count - self.report.moved
        if self.options.restore:
            self._discard_restored_tombstones()

    def commit_version(self) -> Manifest:
        """Commit the changes, and return the new manifest. If nothing has changed, return the base manifest."""
        self._record_relabelings()
        writer = self.writer
        base = writer.base
        editor = self.metadata_editor
        staged_ids = {segment.ref.id for segment in self._staged_segments}
        live_mask = editor.row_records["status"] == RowStatus.LIVE
        live_ids = {segment.id for segment, row_slice in editor.iter_segment_slices() if live_mask[row_slice].any()}
        tombstones = np.array(self.tombstones, ROW_METADATA_DTYPE)
        segment_refs = editor.write(writer.transaction, tombstones, without=staged_ids - live_ids)
        segment_refs += writer.wait_for_segments()[self._registered_segment_count :]
        body = build_manifest_body(writer.schema, self.overrides)
        has_same_segments = writer.is_appending and tuple(segment_refs) == base.segments
        if has_same_segments and self.overrides == LabelOverrides.from_manifest(base):
            return base

        def rebase_changes(current: Manifest) -> tuple[list[SegmentRef], dict[str, Any]]:
            if current is not base and not writer.is_appending:
                raise CommitConflictError
            concurrent_refs = list_appended_segments(base, current)
            self._require_no_concurrent_duplicates(concurrent_refs)
            return [*segment_refs, *concurrent_refs], body

        manifest = writer.transaction.commit(rebase_changes, vacuum=self.options.overwrite)
        self._staging_area.delete_entries()
        # The rows are committed. A compaction that deletes their segments now must not cause a retry of the ingest.
        with suppress(DamagedStoreError):
            added_ids = staged_ids | {segment_ref.id for segment_ref in writer.wait_for_segments()}
            if added_ids:
                self.report.duplicates = find_duplicate_rows(Snapshot.open(self._store, manifest), added_ids)
        return manifest

    def _block_erased_spellings(self) -> None:
        """Block each new label that is another spelling of an erased one, and most of whose images were erased."""
        match_counts = self.source_index.tombstones.match_counts
        candidates = [label for label in match_counts if self.overrides.is_erased_spelling(label)]
        if not candidates or self.options.restore is True:
            return
        base_snapshot = Snapshot.open(self._store, self.writer.base)
        base_labels = base_snapshot.read_labels().take_rows(base_snapshot.read_live_mask())
        labels = self.metadata_editor.snapshot.read_labels()
        row_counts = {label: labels.count_rows_per_class()[labels.mask_classes(label)].sum() for label in candidates}
        spellings = [
            label
            for label in candidates
            if row_counts[label] <= match_counts[label] and not base_labels.mask_classes(label).any()
        ]
        if any(row_counts[label] for label in spellings):
            # The label's new images are already written. Blocking it deletes them, and the retry skips them.
            erasing.block_labels(self._store, spellings, as_spellings=True)
            raise CommitConflictError
        for label in spellings:
            self.overrides = self.overrides.with_spelling(label)

    def _record_relabelings(self) -> None:
        """Store in `overrides` which labels have changed. After a compaction, no row links to a former label."""
        base = self.writer.base
        may_relabel = bool(self.report.moved if self.writer.is_appending else base.body)
        if not (may_relabel or (self.report.added and self.overrides.relabeled)):
            return
        self.register_written_segments()
        editor = self.metadata_editor
        live_mask = editor.row_records["status"] == RowStatus.LIVE
        live_labels = editor.snapshot.read_labels().take_rows(live_mask)
        new_index = ContentIndex(live_labels, editor.row_records["content_hash"][live_mask])
        relabelings = {}
        if may_relabel:
            with suppress(DamagedStoreError):  # An overwrite also replaces a damaged face set.
                relabelings = find_relabelings(ContentIndex.from_snapshot(Snapshot.open(self._store, base)), new_index)
        self.overrides = self.overrides.with_relabelings(relabelings, new_index.labels.classes)

    def _mask_added_records(self) -> Array:
        """Return the mask of the records that are live now, and were not when the ingest began."""
        added_mask = self.metadata_editor.records["status"] == RowStatus.LIVE
        added_mask[: len(self.source_index.records)] &= self.source_index.initial_statuses != RowStatus.LIVE
        return added_mask

    def _discard_restored_tombstones(self) -> None:
        """Discard each removed record that shares a hash with an added row."""
        records = self.metadata_editor.records
        added_records = records[self._mask_added_records()]
        restored_mask = np.zeros(len(records), bool)
        for field_name in ("content_hash", "row_hash", "stat_hash", "file_hash"):
            hashes = records[field_name]
            restored_mask |= is_in_sorted(hashes, np.sort(added_records[field_name])) & (hashes != 0)
        records["status"][restored_mask & (records["status"] == RowStatus.REMOVED)] = RowStatus.DISCARDED

    def _require_no_concurrent_duplicates(self, concurrent_refs: tuple[SegmentRef, ...]) -> None:
        """Raise `CommitConflictError`, which causes a retry, if a concurrent ingest has added any of the same rows."""
        if not concurrent_refs:
            return
        self.register_written_segments()
        empty_snapshot = Snapshot(self._store.location, self.writer.schema)
        concurrent_snapshot = empty_snapshot.with_segments(self._store.open_segments(concurrent_refs))
        concurrent_row_hashes = RowMetadataEditor(concurrent_snapshot).records["row_hash"]
        added_row_hashes = np.sort(self.metadata_editor.records["row_hash"][self._mask_added_records()])
        if is_in_sorted(concurrent_row_hashes, added_row_hashes).any():
            raise CommitConflictError
