"""The split of a face set into the training rows and the held-out probes of a job's model."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bigface.dataset.row_metadata import CONTENT_HASH, is_in_sorted
from bigface.execution.executor import Executor
from bigface.jobs.dataset_snapshot import DatasetSnapshot, select_holdout_mask
from bigface.linalg.blocks import Array
from bigface.recognition.near_duplicates import find_near_duplicates

# Grouping near-duplicates reads the rows, so only a sample of a large set's identities is grouped.
_MAX_GROUPED_ROWS = 10_000
_MAX_GROUPED_ROWS_PER_IDENTITY = 2_000
_NEGLIGIBLE_DUPLICATE_RATE = 0.01
_MAX_PROBE_COUNT = 3000


@dataclass(frozen=True)
class HoldoutSplit:
    """A split that keeps near-duplicates on one side. Masks have shape (n_rows,), and indices refer to rows."""

    included_mask: Array
    """The rows that are not quarantined."""
    holdout_mask: Array
    probe_indices: Array
    """Ascending held-out rows: one for each group of near-duplicates, none of which is trained on."""
    grouped_indices: Array
    """The rows that were searched for near-duplicates."""
    representative_indices: Array
    """For each of ``grouped_indices``, the row that represents its group."""

    @classmethod
    def from_mask(cls, snapshot: DatasetSnapshot, included_mask: Array, executor: Executor) -> Self:
        """Split the rows in ``included_mask``. If the job's gate is disabled, none is held out."""
        holdout_mask = np.zeros_like(included_mask)
        if not snapshot.job.gate.enabled:
            return cls(included_mask, holdout_mask, *np.zeros((3, 0), int))
        content_hashes = snapshot.row_hashes[:, CONTENT_HASH]
        row_indices = _select_rows_to_group(snapshot, included_mask)
        representative_indices = find_group_representatives(snapshot, row_indices, executor)
        distinct_mask = included_mask.copy()
        distinct_mask[row_indices] = row_indices == representative_indices
        holdout_mask[distinct_mask] = select_holdout_mask(
            snapshot.labels.take_rows(distinct_mask), snapshot.row_hashes[distinct_mask]
        )
        # Identities outside the sample give probes only if the sample shows that near-duplicates are rare.
        has_duplicates = np.count_nonzero(row_indices != representative_indices) > _NEGLIGIBLE_DUPLICATE_RATE * len(
            row_indices
        )
        probe_indices = row_indices[holdout_mask[row_indices]] if has_duplicates else np.flatnonzero(holdout_mask)
        holdout_mask[row_indices] = holdout_mask[representative_indices]
        # A copy that is not in the probe's group would favor a model that was trained on it.
        training_hashes = np.sort(content_hashes[included_mask & ~holdout_mask])
        probe_indices = probe_indices[~is_in_sorted(content_hashes[probe_indices], training_hashes)]
        del training_hashes
        # Sample by the low bytes: the high ones selected the held-out rows, and favor identities that have many.
        probe_indices = probe_indices[np.argsort(content_hashes[probe_indices].byteswap())[:_MAX_PROBE_COUNT]]
        return cls(included_mask, holdout_mask, np.sort(probe_indices), row_indices, representative_indices)

    @property
    def training_mask(self) -> Array:
        return self.included_mask & ~self.holdout_mask

    def find_unseen_probes(self, trained_mask: Array) -> Array:
        """Return a mask of the probes that have no near-duplicate in another model's ``trained_mask``."""
        seen_indices = self.representative_indices[trained_mask[self.grouped_indices]]
        return ~trained_mask[self.probe_indices] & ~np.isin(self.probe_indices, seen_indices)


def find_group_representatives(snapshot: DatasetSnapshot, row_indices: Array, executor: Executor) -> Array:
    """Return, for each of the ascending ``row_indices``, its near-duplicate with the highest content hash.

    The lowest hashes are held out, so a large group, whose absence would cost the model most, is rarely held out.
    """
    group_ids = find_near_duplicates(snapshot.samples, snapshot.labels, executor, row_indices)
    _, group_indices = np.unique(group_ids, return_inverse=True)
    descending_order = np.argsort(~snapshot.row_hashes[row_indices, CONTENT_HASH], kind="stable")
    _, first_positions = np.unique(group_indices[descending_order], return_index=True)
    representative_by_group = row_indices[descending_order[first_positions]]
    return representative_by_group[group_indices]


def limit_rows_per_identity(snapshot: DatasetSnapshot, row_indices: Array, max_count: int) -> Array:
    """Return each identity's ``max_count`` rows with the lowest content hashes, so that row order has no effect."""
    labels = snapshot.labels.take_rows(row_indices)
    if labels.count_rows_per_class().max(initial=0) <= max_count:
        return row_indices
    ranks = labels.rank_within_class(np.argsort(snapshot.row_hashes[row_indices, CONTENT_HASH]))
    return row_indices[ranks < max_count]


def sample_whole_identities(snapshot: DatasetSnapshot, row_indices: Array, max_row_count: int, seed: int = 0) -> Array:
    """Return all ``row_indices`` of randomly chosen identities, at most ``max_row_count`` in total, in their order.

    The choice depends on the content hashes and on ``seed``, and not on the labels.
    """
    labels = snapshot.labels.take_rows(row_indices)
    min_hashes = np.full(len(labels.classes), np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(min_hashes, labels.indices, snapshot.row_hashes[row_indices, CONTENT_HASH])
    odd_multiplier = np.random.PCG64(seed).random_raw() | 1
    order = np.argsort(min_hashes * odd_multiplier)
    selected_mask = np.zeros(len(order), bool)
    selected_mask[order] = np.cumsum(labels.count_rows_per_class()[order]) <= max_row_count
    return row_indices[selected_mask[labels.indices]]


def _select_rows_to_group(snapshot: DatasetSnapshot, included_mask: Array) -> Array:
    """Return the rows to search for near-duplicates. An identity with under 3 has none held out, and is skipped."""
    row_indices = np.flatnonzero(included_mask & (snapshot.labels.count_rows_per_class() >= 3)[snapshot.labels.indices])
    if len(row_indices) <= _MAX_GROUPED_ROWS:
        return row_indices
    row_indices = limit_rows_per_identity(snapshot, row_indices, _MAX_GROUPED_ROWS_PER_IDENTITY)
    return sample_whole_identities(snapshot, row_indices, _MAX_GROUPED_ROWS)
