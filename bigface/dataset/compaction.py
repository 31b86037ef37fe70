"""Rewriting a face set so that it contains only its live rows and tombstones."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from bigface import progress
from bigface.dataset.batches import RowBatch, compute_segment_rows
from bigface.dataset.label_overrides import LabelOverrides
from bigface.dataset.metadata_editor import to_tombstones, write_tombstones
from bigface.dataset.schema import Schema
from bigface.dataset.snapshot import DataSegment, Snapshot
from bigface.dataset.writing import STAGING_DIRECTORY, list_appended_segments
from bigface.storage.segments import SegmentRef
from bigface.storage.store import Manifest, Transaction, VersionedStore


def compact(store: VersionedStore) -> Manifest:
    """Compact the latest version of ``store``, and return the resulting manifest. See `FaceSet.compact`."""
    return store.retry_on_conflict(partial(_compact_version, store), store.open)


def _compact_version(store: VersionedStore, base: Manifest) -> Manifest:
    """Compact the version ``base``, or return it if there is nothing to rewrite or delete."""
    snapshot = Snapshot.open(store, base)
    overrides = LabelOverrides.from_manifest(base)
    groups = list(_iter_merge_groups(snapshot))
    unchanged_flags = [len(group) == 1 and _is_compacted(group[0], overrides) for group in groups]
    if all(unchanged_flags) and not _has_unreferenced_files(store, base):
        return base
    refs = []
    tombstone_arrays = [snapshot.read_tombstones()]
    with (
        store.start_transaction(base) as transaction,
        progress.track_progress("Compacting", len(snapshot.data_segments)) as advance,
    ):
        for group, is_unchanged in zip(groups, unchanged_flags, strict=True):
            if is_unchanged:
                refs += group[0].refs
            else:
                # Without tombstones, the next ingest of their source would add the removed images again.
                tombstone_arrays += [to_tombstones(segment.read_row_metadata()) for segment in group]
                refs += _merge_segments(transaction, group, snapshot.schema, overrides)
            advance(len(group))
        refs = write_tombstones(transaction, np.concatenate(tombstone_arrays)) + refs
        manifest = transaction.commit(
            lambda current: ([*refs, *list_appended_segments(base, current)], current.body), vacuum=True
        )
    store.location.delete_recursive(STAGING_DIRECTORY)
    return manifest


def _merge_segments(
    transaction: Transaction, segments: list[DataSegment], schema: Schema, overrides: LabelOverrides
) -> list[SegmentRef]:
    """Write the live rows of ``segments``, if any, as one segment with redacted columns. Return its manifest entry."""
    live_batches = [
        segment.read_batch(schema).select_rows(segment.read_live_mask()) for segment in segments if segment.live_count
    ]
    if not live_batches:
        return []
    batch = RowBatch.from_batches(live_batches)
    batch = replace(batch, columns=overrides.redact_columns(batch.columns, batch.labels))
    return [batch.write(transaction, schema)]


def _iter_merge_groups(snapshot: Snapshot) -> Iterator[list[DataSegment]]:
    """Yield runs of consecutive data segments whose live rows fit in one segment, so that rows keep their order."""
    group: list[DataSegment] = []
    group_fraction = 0.0
    for segment in snapshot.data_segments:
        max_row_count = compute_segment_rows(segment.to_block_source(snapshot.schema).row_bytes)
        segment_fraction = segment.live_count / max_row_count
        if group and group_fraction + segment_fraction > 1:
            yield group
            group = []
            group_fraction = 0.0
        group.append(segment)
        group_fraction += segment_fraction
    if group:
        yield group


def _is_compacted(segment: DataSegment, overrides: LabelOverrides) -> bool:
    """Return whether ``segment`` has no metadata delta, no soft-deleted row and no erased label in its columns."""
    if segment.metadata_delta or segment.live_count < segment.row_count:
        return False
    if not overrides.erased:
        return True
    columns = {name: segment.read_column(name) for name in segment.column_names}
    redacted_columns = overrides.redact_columns(columns, segment.read_labels())
    return all(np.array_equal(columns[name], redacted_columns[name]) for name in columns)


def _has_unreferenced_files(store: VersionedStore, manifest: Manifest) -> bool:
    """Return whether ``store`` has staged files, or files of segments that ``manifest`` does not list."""
    segment_directories = [f"segments/{name}" for name in store.list_unreferenced_segments(manifest)]
    # Some S3 servers keep listing a prefix after it was emptied, so only files count.
    for directory in (STAGING_DIRECTORY, *segment_directories):
        with suppress(FileNotFoundError):  # A concurrent compaction is deleting it.
            if any((store.location / directory).iter_keys()):
                return True
    return False
