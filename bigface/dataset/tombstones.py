"""Recognizing erased rows by their values, regardless of their label and of the bytes of their file.

This uses the tombstones with the status REMOVED. That of an erased row keeps the row's content hash. That of a row that
was only removed does not, so that the row can be added under a corrected label. Nor do those of formats 1 and 2.
"""

from collections import Counter
from typing import Any

import numpy as np

from bigface.caching import cached_property
from bigface.dataset.batches import RowBatch
from bigface.dataset.label_overrides import LabelOverrides
from bigface.dataset.row_metadata import RowStatus, compute_row_hashes, is_in_sorted
from bigface.execution.labels import EncodedLabels
from bigface.linalg.blocks import Array


def get_erased_hashes(tombstones: Array) -> Array:
    """Return the sorted, distinct content hashes of the erased rows in ``tombstones``."""
    erased_mask = (tombstones["status"] == RowStatus.REMOVED) & (tombstones["content_hash"] != 0)
    return np.unique(tombstones["content_hash"][erased_mask])


class Tombstones:
    """Matches the rows of one write against the erased rows. An image that another identity also has stays with it.

    The first ``tombstone_count`` of ``records`` are the tombstones, and the rest belong to the stored rows.
    """

    def __init__(self, records: Array, tombstone_count: int) -> None:
        tombstones = records[:tombstone_count]
        self.erased_hashes = get_erased_hashes(tombstones)
        self.match_counts: Counter[Any] = Counter()
        """For each label, the number of erased images that the write contained under it."""
        self._row_hashes_without_content = np.sort(tombstones["row_hash"][_mask_missing_content_hashes(tombstones)])
        kept_selection: Array | slice = slice(0)
        if len(self.erased_hashes):
            kept_selection = np.isin(records["status"], (RowStatus.LIVE, RowStatus.MISSING_FROM_SOURCE))
        self._kept_content_hashes = records["content_hash"][kept_selection]
        # A shared image was erased with one identity, and is kept for another.
        shared_mask = is_in_sorted(self._kept_content_hashes, self.erased_hashes)
        self._shared_content_hashes = np.sort(self._kept_content_hashes[shared_mask])
        self._shared_row_hashes = np.sort(records["row_hash"][kept_selection][shared_mask] if shared_mask.any() else [])

    def mask_erased_hashes(self, content_hashes: Array) -> Array:
        """Return the mask of the ``content_hashes`` that are erased, and that no other identity has."""
        erased_mask = is_in_sorted(content_hashes, self.erased_hashes)
        return erased_mask & ~is_in_sorted(content_hashes, self._shared_content_hashes)

    def mask_kept_hashes(self, content_hashes: Array) -> Array:
        """Return the mask of the ``content_hashes`` that a kept record has. It is all False if nothing is erased."""
        return is_in_sorted(content_hashes, self._sorted_kept_content_hashes)

    def mask_erased_rows(self, batch: RowBatch, candidate_mask: Array, overrides: LabelOverrides) -> Array:
        """Return the mask of the erased rows of ``batch``, among those in ``candidate_mask``."""
        if len(self.erased_hashes):
            erased_mask = self._match_content_hashes(batch, candidate_mask)
        else:
            erased_mask = np.zeros_like(candidate_mask)
        if len(self._row_hashes_without_content) and overrides.erased:
            erased_mask |= self._match_spellings(batch, candidate_mask, overrides)
        return erased_mask

    def _match_content_hashes(self, batch: RowBatch, candidate_mask: Array) -> Array:
        """Return the mask of the candidates that have an erased content hash, and update ``match_counts``."""
        content_hashes = batch.records["content_hash"]
        labels = batch.labels
        erased_mask = candidate_mask & self.mask_erased_hashes(content_hashes)
        self.match_counts.update(labels.take_rows(erased_mask).to_array().tolist())
        shared_mask = candidate_mask & is_in_sorted(content_hashes, self._shared_content_hashes)
        shared_mask &= ~is_in_sorted(batch.records["row_hash"], self._shared_row_hashes)
        if shared_mask.any():
            # Either identity may have been relabeled. The majority of the label's other rows decides which.
            erased_counts = np.array([self.match_counts[label] for label in labels.classes.tolist()])
            other_counts = np.bincount(labels.indices[~erased_mask & ~shared_mask], minlength=len(labels.classes))
            erased_mask |= shared_mask & (erased_counts > other_counts)[labels.indices]
        return erased_mask

    def _match_spellings(self, batch: RowBatch, candidate_mask: Array, overrides: LabelOverrides) -> Array:
        """Return the mask of the candidates that match a tombstone without a content hash.

        Such a row is recognized by its row hash, so only if its former label is a spelling of the new one.
        """
        erased_mask = np.zeros(len(batch), bool)
        files = batch.columns.get("file")
        label_indices = np.unique(batch.labels.indices[candidate_mask])
        for label_index, label in zip(label_indices, batch.labels.classes[label_indices].tolist(), strict=True):
            for former_label in overrides.find_erased_spellings(label):
                row_indices = np.flatnonzero(candidate_mask & (batch.labels.indices == label_index))
                former_row_hashes = compute_row_hashes(
                    batch.records["content_hash"][row_indices],
                    EncodedLabels.from_values([former_label] * len(row_indices)),
                    None if files is None else files[row_indices],
                )
                erased_mask[row_indices] |= is_in_sorted(former_row_hashes, self._row_hashes_without_content)
        return erased_mask

    @cached_property
    def _sorted_kept_content_hashes(self) -> Array:
        self._kept_content_hashes.sort()
        return self._kept_content_hashes


def add_content_hashes(tombstones: Array, erased_records: Array) -> None:
    """Set the missing content hashes of ``tombstones`` in place, from the ``erased_records`` with the same row hash.

    ``erased_records`` belong to rows that the source still has under an erased label.
    """
    records = erased_records[np.argsort(erased_records["row_hash"])]
    match_mask = _mask_missing_content_hashes(tombstones) & is_in_sorted(tombstones["row_hash"], records["row_hash"])
    record_indices = np.searchsorted(records["row_hash"], tombstones["row_hash"][match_mask])
    tombstones["content_hash"][match_mask] = records["content_hash"][record_indices]


def _mask_missing_content_hashes(tombstones: Array) -> Array:
    """Return the mask of the ``tombstones`` that have the status REMOVED and no content hash."""
    return (tombstones["status"] == RowStatus.REMOVED) & (tombstones["content_hash"] == 0)
