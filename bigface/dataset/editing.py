"""Renaming and removing rows with metadata deltas. No sample is copied, and rows keep their order."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from bigface.dataset.file_matching import Provenance, find_rows_by_path, list_images
from bigface.dataset.label_overrides import LabelOverrides
from bigface.dataset.metadata_editor import write_tombstones
from bigface.dataset.row_metadata import RowStatus, compute_row_hashes, create_row_metadata
from bigface.dataset.snapshot import DataSegment, Snapshot, iter_segment_slices
from bigface.dataset.writing import build_manifest_body
from bigface.errors import InputError
from bigface.execution.label_text import normalize_label
from bigface.execution.labels import EncodedLabels
from bigface.linalg.blocks import Array
from bigface.storage.segments import SegmentRef
from bigface.storage.store import Manifest, VersionedStore


class RowEdit(NamedTuple):
    """A planned change to the row metadata of a snapshot."""

    row_mask: Array
    """The mask of the changed rows, among all rows of the snapshot, including soft-deleted ones."""
    build_metadata: Callable[[DataSegment, slice], tuple[EncodedLabels, Array]]
    """Returns the new labels and records of a segment that has a changed row, given its slice of ``row_mask``."""
    overrides: LabelOverrides
    """The label overrides of the new version."""
    tombstones: Array = create_row_metadata(0)
    """The tombstones to add."""


def commit_edit(
    store: VersionedStore, plan_edit: Callable[[Snapshot, LabelOverrides], RowEdit], vacuum: bool = False
) -> Manifest:
    """Commit the edit that ``plan_edit`` returns for the latest version, and return the new manifest.

    The records of only one segment are in memory at a time. ``vacuum`` also deletes the earlier versions.
    """

    def attempt_commit(base: Manifest) -> Manifest:
        def build_next_version(current: Manifest) -> tuple[list[SegmentRef], dict[str, Any]]:
            snapshot = Snapshot.open(store, current)
            edit = plan_edit(snapshot, LabelOverrides.from_manifest(current))
            refs = [segment.ref for segment in snapshot.tombstone_segments]
            refs += write_tombstones(transaction, edit.tombstones)
            for segment, row_slice in iter_segment_slices(snapshot.data_segments):
                if edit.row_mask[row_slice].any():
                    refs += segment.write_metadata_delta(transaction, *edit.build_metadata(segment, row_slice))
                else:
                    refs += segment.refs
            return refs, build_manifest_body(snapshot.schema, edit.overrides)

        with store.start_transaction(base) as transaction:
            return transaction.commit(build_next_version, vacuum)

    return store.retry_on_conflict(attempt_commit, store.open)


def rename_identity(store: VersionedStore, old_label: Any, new_label: Any) -> Manifest:
    """Change ``old_label`` to ``new_label`` in the stored rows and in later ingests, and return the new manifest."""

    def plan_rename(snapshot: Snapshot, overrides: LabelOverrides) -> RowEdit:
        if not normalize_label(new_label).strip():
            raise InputError("A person's name cannot be empty.")
        overrides.require_not_erased([new_label])
        old_labels = snapshot.read_labels()
        row_mask = _mask_identity_rows(snapshot, old_labels, old_label)
        new_labels = LabelOverrides().with_renamed(old_label, new_label).apply_renames(old_labels)

        def build_metadata(segment: DataSegment, row_slice: slice) -> tuple[EncodedLabels, Array]:
            labels = new_labels.take_rows(row_slice)
            records = segment.read_row_metadata()
            row_indices = np.flatnonzero(row_mask[row_slice])
            files = segment.read_column("file")[row_indices]
            content_hashes = records["content_hash"][row_indices]
            records["row_hash"][row_indices] = compute_row_hashes(content_hashes, labels.take_rows(row_indices), files)
            return labels, records

        stored_label = new_labels.classes[new_labels.indices[row_mask.argmax()]]
        return RowEdit(row_mask, build_metadata, overrides.with_renamed(old_label, stored_label))

    return commit_edit(store, plan_rename)


def remove_rows(store: VersionedStore, identities: Any, images: Any) -> Manifest:
    """Soft-delete ``identities`` and ``images``, as `FaceSet.remove` takes them, and return the new manifest."""
    images = list_images(images)

    def plan_edit(snapshot: Snapshot, overrides: LabelOverrides) -> RowEdit:
        labels = snapshot.read_labels()
        row_mask = _mask_identity_rows(snapshot, labels, identities)
        if images:
            row_mask[_find_image_rows(snapshot, labels, images)] = True
        return plan_removal(snapshot, row_mask, overrides)

    return commit_edit(store, plan_edit)


def plan_removal(snapshot: Snapshot, row_mask: Array, overrides: LabelOverrides) -> RowEdit:
    """Return the edit that gives the rows in ``row_mask`` the status REMOVED.

    This includes rows that are missing from their source, which must be skipped if they reappear. But if such an image
    has moved to a live row outside ``row_mask``, it belongs to that row, and its former record is discarded.
    """

    def iter_content_hashes(status: RowStatus, candidate_mask: Array) -> Iterator[Array]:
        for segment, row_slice in iter_segment_slices(snapshot.data_segments):
            if candidate_mask[row_slice].any():
                records = segment.read_row_metadata()
                yield records["content_hash"][candidate_mask[row_slice] & (records["status"] == status)]

    no_hashes = np.zeros(0, np.uint64)
    missing_hashes = np.concatenate([no_hashes, *iter_content_hashes(RowStatus.MISSING_FROM_SOURCE, row_mask)])
    moved_hashes = no_hashes
    if len(missing_hashes):
        live_hashes = iter_content_hashes(RowStatus.LIVE, ~row_mask)
        moved_hashes = np.concatenate([no_hashes, *(hashes[np.isin(hashes, missing_hashes)] for hashes in live_hashes)])

    def build_metadata(segment: DataSegment, row_slice: slice) -> tuple[EncodedLabels, Array]:
        records = segment.read_row_metadata()
        statuses = records["status"]
        moved_mask = (statuses == RowStatus.MISSING_FROM_SOURCE) & np.isin(records["content_hash"], moved_hashes)
        statuses[row_mask[row_slice] & moved_mask] = RowStatus.DISCARDED
        statuses[row_mask[row_slice] & (statuses != RowStatus.DISCARDED)] = RowStatus.REMOVED
        return segment.read_labels(), records

    return RowEdit(row_mask, build_metadata, overrides)


def _mask_identity_rows(snapshot: Snapshot, labels: EncodedLabels, identities: Any) -> Array:
    """Return the mask of the rows of ``identities``, including soft-deleted rows. Each must have a live row."""
    live_labels = labels.take_rows(snapshot.read_live_mask())
    requested_classes = live_labels.classes[live_labels.require_class_indices(identities)]
    return labels.mask_classes(requested_classes)[labels.indices]


def _find_image_rows(snapshot: Snapshot, labels: EncodedLabels, images: list[Any]) -> Array:
    """Return the index in ``snapshot`` of the live row that each of ``images`` denotes."""

    def get_removed_basename_hashes(records: Array) -> Array:
        return records["basename_hash"][records["status"] == RowStatus.REMOVED]

    live_indices = np.flatnonzero(snapshot.read_live_mask())
    source_hashes = snapshot.gather_arrays(
        lambda segment: segment.read_row_metadata()["source_hash"].copy(), np.empty(0, np.uint32), live_indices
    )
    hashes_in_rows = snapshot.gather_arrays(
        lambda segment: get_removed_basename_hashes(segment.read_row_metadata()), np.empty(0, np.uint32)
    )
    hashes_in_tombstones = get_removed_basename_hashes(snapshot.read_tombstones())
    provenance = Provenance(source_hashes, {*hashes_in_rows.tolist(), *hashes_in_tombstones.tolist()})
    # Identities without live rows stay among the classes, since a path may name them.
    live_labels = EncodedLabels(labels.classes, labels.indices[live_indices])
    files = snapshot.read_column("file", live_indices)
    return live_indices[find_rows_by_path(files, images, live_labels, provenance)]
