"""The first step of an erasure: deciding which rows are the identity's, and replacing them with tombstones."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from bigface.dataset.editing import RowEdit, commit_edit, plan_removal
from bigface.dataset.label_overrides import LabelOverrides, hash_label
from bigface.dataset.relabeling import ContentIndex, format_labels, require_no_other_labels
from bigface.dataset.row_metadata import RowStatus, create_row_metadata
from bigface.dataset.snapshot import DataSegment, Snapshot, iter_segment_slices
from bigface.errors import InputError
from bigface.execution.label_text import normalize_label
from bigface.execution.labels import EncodedLabels, make_unknown_label_error
from bigface.linalg.blocks import Array
from bigface.storage.store import Manifest, VersionedStore

logger = logging.getLogger("bigface")


class UnknownIdentityError(InputError):
    """The face set has no row and no history for the label that is to be erased."""


def block_identity(store: VersionedStore, identity: Any, missing_ok: bool) -> Manifest:
    """Soft-delete the rows of ``identity``, and block them and the label from later ingests. Compaction deletes them.

    Raise InputError if the identity would stay in the face set under another label, and UnknownIdentityError if it is
    unknown and not ``missing_ok``.
    """

    def plan_edit(snapshot: Snapshot, overrides: LabelOverrides) -> RowEdit:
        labels = snapshot.read_labels()
        row_mask = labels.mask_classes(identity)[labels.indices]
        records = _read_records(snapshot, row_mask)
        live_mask = records["status"] == RowStatus.LIVE
        content_index = ContentIndex.from_snapshot(snapshot)
        if live_mask.any():
            duplicate_labels = _find_duplicate_labels(identity, records["content_hash"][live_mask], content_index)
            row_mask |= labels.mask_classes(duplicate_labels)[labels.indices]
        else:
            _require_not_relabeled(identity, records, content_index, overrides)
            if not (row_mask.any() or missing_ok or overrides.has_history(identity)):
                raise UnknownIdentityError(make_unknown_label_error(identity, labels.classes))
        return _plan_erasure(snapshot, row_mask, overrides.with_erased(identity))

    # The vacuum deletes the earlier manifests, and makes writers that started before the block retry.
    return commit_edit(store, plan_edit, vacuum=True)


def block_labels(store: VersionedStore, blocked_labels: Sequence[Any], as_spellings: bool = False) -> Manifest:
    """Like `block_identity`, for exactly the ``blocked_labels`` and without checks.

    With ``as_spellings``, they are recorded by `LabelOverrides.with_spelling`.
    """

    def plan_edit(snapshot: Snapshot, overrides: LabelOverrides) -> RowEdit:
        for label in blocked_labels:
            overrides = overrides.with_spelling(label) if as_spellings else overrides.with_erased(label)
        labels = snapshot.read_labels()
        return _plan_erasure(snapshot, labels.mask_classes(blocked_labels)[labels.indices], overrides)

    return commit_edit(store, plan_edit, vacuum=True)


def _require_not_relabeled(
    identity: Any, deleted_records: Array, content_index: ContentIndex, overrides: LabelOverrides
) -> None:
    """Raise InputError if ``identity``, which has only ``deleted_records``, has live rows under another label."""
    new_label = overrides.renamed.get(hash_label(identity))
    if new_label and not overrides.is_erased(identity):
        raise InputError(f"{identity!r} was renamed to {new_label!r}. Erase that name.")
    if successor_keys := overrides.relabeled.get(hash_label(identity)):
        successors = [label for label in content_index.labels.classes.tolist() if hash_label(label) in successor_keys]
    else:
        content_hashes = deleted_records["content_hash"][deleted_records["status"] != RowStatus.DISCARDED]
        successors = [overlap.label for overlap in content_index.find_successors(content_hashes)]
    require_no_other_labels(identity, successors)


def _find_duplicate_labels(identity: Any, content_hashes: Array, content_index: ContentIndex) -> list[Any]:
    """Return the other labels that have most of the ``content_hashes`` of ``identity``, and no other image.

    An append leaves such a label after a directory is renamed. Raise InputError if a label has all of those images,
    and others too.
    """
    image_count = len(np.unique(content_hashes))
    duplicate_labels = []
    superset_labels = []
    overlapping_labels = []
    for overlap in content_index.find_overlaps(content_hashes):
        if normalize_label(overlap.label) == normalize_label(identity):
            continue
        if overlap.shared_count == overlap.image_count and 2 * overlap.shared_count > max(2, image_count):
            duplicate_labels.append(overlap.label)
        elif overlap.shared_count >= max(2, image_count):
            superset_labels.append(overlap.label)
        else:
            overlapping_labels.append(overlap.label)
    require_no_other_labels(identity, superset_labels)
    if duplicate_labels:
        label_list = format_labels(duplicate_labels)
        logger.warning("The images are also stored under %s. Those rows are erased too.", label_list)
    if overlapping_labels:
        label_list = format_labels(overlapping_labels)
        logger.warning("Some of the images are also stored under %s. Those rows stay.", label_list)
    return duplicate_labels


def _read_records(snapshot: Snapshot, row_mask: Array) -> Array:
    """Return the metadata records of the rows in ``row_mask``."""
    return snapshot.gather_arrays(DataSegment.read_row_metadata, create_row_metadata(0), np.flatnonzero(row_mask))


def _plan_erasure(snapshot: Snapshot, row_mask: Array, overrides: LabelOverrides) -> RowEdit:
    """Return an edit that discards the rows in ``row_mask``, and adds tombstones that keep their content hashes."""
    removal = plan_removal(snapshot, row_mask, overrides)
    tombstone_arrays = [create_row_metadata(0)]
    for segment, row_slice in iter_segment_slices(snapshot.data_segments):
        if row_mask[row_slice].any():
            _, records = removal.build_metadata(segment, row_slice)
            tombstone_arrays.append(records[row_mask[row_slice] & (records["status"] == RowStatus.REMOVED)])

    def discard_rows(segment: DataSegment, row_slice: slice) -> tuple[EncodedLabels, Array]:
        records = segment.read_row_metadata()
        records["status"][row_mask[row_slice]] = RowStatus.DISCARDED
        return segment.read_labels(), records

    return RowEdit(row_mask, discard_rows, overrides, np.concatenate(tombstone_arrays))
