"""Selecting the identities and images that training holds out, for tuning and for calibration."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bigface.execution.label_text import hash_labels
from bigface.execution.labels import EncodedLabels
from bigface.linalg.blocks import Array

FOLD_COUNT = 5

# Folds are added until they hold out this many identities in total.
_TARGET_NON_MATED_IDENTITIES = 100
_MAX_NON_MATED_IDENTITIES_PER_FOLD = 400
_MAX_NON_MATED_PROBES = 2500
_MAX_MATED_PROBES = 1000
_MAX_SAMPLE_ROWS = 8000
_MAX_REFERENCE_ROWS = 64
_MAX_CENTERING_ROWS = 1024
_MAX_CENTERING_IDENTITIES = 256
# The mean of all rows is replaced if it represents less than this fraction of the identities that a sample can.
_MIN_EFFECTIVE_FRACTION = 0.9
# Near-duplicates can be detected only among several rows of one identity.
_MIN_ROWS_PER_MATED_IDENTITY = 16
_MIN_TUNING_ROWS_PER_IDENTITY = 8


class Holdout(NamedTuple):
    """The identities and rows that one fold is fitted without. Row indices are ascending."""

    fold_index: int
    non_mated_classes: Array
    """The label indices of the identities that are held out entirely."""
    non_mated_rows: Array
    """The rows of those identities that are used as probes."""
    mated_rows: Array = np.zeros(0, int)
    """Held-out rows of the other identities, which are used as mated probes."""
    excluded_rows: Array = np.zeros(0, int)
    """``mated_rows`` and their near-duplicates in the sample."""
    sample_only_classes: Array = np.zeros(0, int)
    """Label indices whose rows outside the sample may be near-duplicates too, and so are excluded from the gallery."""
    unsampled_rows: Array = np.zeros(0, int)
    """The rows of ``sample_only_classes`` that are outside the sample."""
    is_mostly_duplicates: bool = False
    """Whether most sampled rows repeat another, so that ``unsampled_rows`` would leak the probes into the fit too."""


@dataclass(frozen=True)
class Holdouts:
    """The holdout of each fold, and the sample of rows that is loaded into memory for them."""

    folds: tuple[Holdout, ...]
    sample_rows: Array
    """The probes, as many other rows of their identities as fit, and ``reference_rows``, ascending."""
    reference_rows: Array
    """Up to a fixed number of rows of each of some identities, ascending."""
    recenters: bool
    """Whether class sizes are so unequal that ``reference_rows`` estimate the identities' mean better than all rows."""
    mated_candidate_rows: Array
    """The candidates for `Holdout.mated_rows`, by identity and then in order of preference."""
    mated_probes_per_identity: int

    def without_folds(self) -> "Holdouts":
        """Keep only the reference rows, from which the scale and the center of the data are estimated."""
        return replace(self, folds=(), sample_rows=self.reference_rows)

    def locate_in_sample(self, row_indices: Array) -> Array:
        """Return the index in ``sample_rows`` of each of ``row_indices``, which must all be in it."""
        return np.searchsorted(self.sample_rows, row_indices)

    def with_mated_probes(self, labels: EncodedLabels, sample_groups: Array) -> "Holdouts":
        """Assign mated probes to the folds, so that no group of near-duplicates is on both sides of a split.

        ``sample_groups`` has the group index of each of ``sample_rows``. A group supplies at most one probe.
        """
        candidate_groups = sample_groups[self.locate_in_sample(self.mated_candidate_rows)]
        distinct_indices, ranks = select_distinct_rows(labels.take_rows(self.mated_candidate_rows), candidate_groups)
        probe_mask = ranks < self.mated_probes_per_identity
        probe_rows = self.mated_candidate_rows[distinct_indices[probe_mask]]
        probe_groups = candidate_groups[distinct_indices[probe_mask]]
        probe_classes = labels.indices[probe_rows]
        probe_folds = assign_folds(probe_classes, ranks[probe_mask])
        is_mostly_duplicates = 2 * len(np.unique(candidate_groups)) < len(candidate_groups)

        duplicate_mask = np.bincount(sample_groups)[sample_groups] > 1
        duplicated_classes = labels.indices[self.sample_rows][duplicate_mask]
        unsampled_rows = np.zeros(0, int)
        if len(duplicated_classes):
            duplicated_class_rows = np.flatnonzero(np.isin(labels.indices, duplicated_classes))
            unsampled_rows = np.setdiff1d(duplicated_class_rows, self.sample_rows)

        folds = []
        for holdout in self.folds:
            fold_mask = (probe_folds == holdout.fold_index) & ~np.isin(probe_classes, holdout.non_mated_classes)
            sample_only_classes = np.intersect1d(duplicated_classes, probe_classes[fold_mask])
            holdout = holdout._replace(
                mated_rows=np.sort(probe_rows[fold_mask]),
                excluded_rows=self.sample_rows[np.isin(sample_groups, probe_groups[fold_mask])],
                sample_only_classes=sample_only_classes,
                unsampled_rows=unsampled_rows[np.isin(labels.indices[unsampled_rows], sample_only_classes)],
                is_mostly_duplicates=is_mostly_duplicates,
            )
            if len(holdout.non_mated_classes) or len(holdout.mated_rows):
                folds.append(holdout)
        return replace(self, folds=tuple(folds))


def choose_holdouts(
    labels: EncodedLabels,
    file_names: Array | None,
    *,
    holds_out_identities: bool,
    uses_all_folds: bool,
    max_rows: float,
    max_probes: float,
) -> Holdouts:
    """Choose the folds. Each holds out a fifth of the identities and of the others' images, so is near the full fit.

    No row is read, so the result assumes that none is a near-duplicate. `Holdouts.with_mated_probes` can only make
    its folds smaller.

    Parameters
    ----------
    labels : EncodedLabels of length n_samples
    file_names : ndarray of shape (n_samples,), optional
        They make the selection independent of the row order.
    holds_out_identities : bool
        If False, the folds have only mated probes.
    uses_all_folds : bool
        If True, there are `FOLD_COUNT` folds. Otherwise there are only as many as give enough non-mated identities.
    max_rows : float
        The approximate maximum size of the sample.
    max_probes : float
        The approximate maximum number of probes in one fold.
    """
    identity_count = len(labels.classes)
    class_sizes = labels.count_rows_per_class()
    class_order = np.random.default_rng(0).permutation(identity_count).astype(np.int32)
    fold_count = FOLD_COUNT
    if not uses_all_folds:
        fold_count = min(FOLD_COUNT, math.ceil(FOLD_COUNT * _TARGET_NON_MATED_IDENTITIES / identity_count))
    max_probes = min(max_rows / fold_count, max_probes)
    max_rows = min(_MAX_SAMPLE_ROWS, max_rows)

    # Non-mated identities get 70% of the rows and of the probes, and mated identities 30%.
    max_classes_per_fold = max(1, min(_MAX_NON_MATED_IDENTITIES_PER_FOLD, int(max_probes / 2)))
    max_non_mated_classes = FOLD_COUNT * max_classes_per_fold if holds_out_identities else 0
    classes_by_fold = np.array_split(class_order[:max_non_mated_classes], FOLD_COUNT)[:fold_count]
    non_mated_classes = np.concatenate(classes_by_fold)
    mated_probe_count = max(1, int(FOLD_COUNT * min(_MAX_MATED_PROBES / fold_count, 0.3 * max_probes)))
    mated_classes, rows_per_mated_class = _choose_mated_classes(
        class_sizes, class_order[::-1], mated_probe_count, 0.3 * max_rows
    )
    reference_classes, rows_per_reference_class, recenters = _choose_reference_classes(
        class_sizes, class_order, max_rows / 8 + 1
    )

    selected_classes = np.concatenate([non_mated_classes, mated_classes, reference_classes])
    row_indices, ranks = shuffle_class_rows(labels, selected_classes, file_names)
    label_indices = labels.indices[row_indices]

    def select_rows(class_indices: Array, rows_per_class: int) -> Array:
        """Return the indices into ``row_indices`` of the first ``rows_per_class`` rows of each of the classes."""
        indices = np.flatnonzero(ranks < rows_per_class)
        return indices[np.isin(label_indices[indices], class_indices)]

    non_mated_count = max(1, len(non_mated_classes))
    probes_per_class = max(1, int(min(_MAX_NON_MATED_PROBES, 0.7 * fold_count * max_probes) // non_mated_count))
    rows_per_non_mated_class = probes_per_class
    # If most rows of these identities cannot be in the sample anyway, only their probes are read.
    if class_sizes[non_mated_classes].sum() <= 4 * max_rows:
        rows_per_non_mated_class = max(probes_per_class, int(0.7 * max_rows // non_mated_count))

    non_mated_indices = select_rows(non_mated_classes, rows_per_non_mated_class)
    mated_indices = select_rows(mated_classes, rows_per_mated_class)
    reference_indices = select_rows(reference_classes, rows_per_reference_class)
    mated_order = np.lexsort((ranks[mated_indices], label_indices[mated_indices]))
    holdouts = Holdouts(
        folds=tuple(
            Holdout(fold_index, np.sort(class_indices), row_indices[select_rows(class_indices, probes_per_class)])
            for fold_index, class_indices in enumerate(classes_by_fold)
        ),
        sample_rows=row_indices[np.unique(np.concatenate([non_mated_indices, mated_indices, reference_indices]))],
        reference_rows=row_indices[reference_indices],
        recenters=recenters,
        mated_candidate_rows=row_indices[mated_indices[mated_order]],
        mated_probes_per_identity=max(1, mated_probe_count // max(1, len(mated_classes))),
    )
    return holdouts.with_mated_probes(labels, np.arange(len(holdouts.sample_rows)))


def _choose_mated_classes(
    class_sizes: Array, class_order: Array, probe_count: int, max_rows: float
) -> tuple[Array, int]:
    """Return the label indices of classes that have more than one row, and the maximum rows to read of each."""
    class_indices = class_order[class_sizes[class_order] > 1][: max(1, probe_count // 2)]
    max_rows = max(2, int(max_rows))
    rows_per_class = max(min(_MIN_ROWS_PER_MATED_IDENTITY, max_rows), max_rows // max(1, len(class_indices)))
    cumulative_rows = np.cumsum(np.minimum(class_sizes[class_indices], rows_per_class))
    return class_indices[cumulative_rows <= max_rows], rows_per_class


def _choose_reference_classes(class_sizes: Array, class_order: Array, max_rows: float) -> tuple[Array, int, bool]:
    """Return label indices, the maximum number of rows to read of each, and `Holdouts.recenters`."""
    # Kish's effective sample size: the number of equally weighted identities that the mean of all rows is worth.
    effective_count = float(class_sizes.sum()) ** 2 / np.square(class_sizes, dtype=float).sum()
    max_sampled_count = min(len(class_order), _MAX_CENTERING_IDENTITIES, int(max_rows))
    recenters = bool(effective_count < _MIN_EFFECTIVE_FRACTION * max_sampled_count)
    max_rows = max(2, int(min(max_rows, _MAX_CENTERING_ROWS if recenters else _MAX_REFERENCE_ROWS)))
    class_indices = class_order[: min(_MAX_CENTERING_IDENTITIES, max_rows)]
    return class_indices, max_rows // len(class_indices), recenters


def select_distinct_rows(labels: EncodedLabels, group_indices: Array) -> tuple[Array, Array]:
    """Return the index of the first row of each near-duplicate group, and its rank within its identity.

    An identity with a single group is omitted, since it cannot be in both the probes and the gallery.
    """
    row_indices = np.sort(np.unique(group_indices, return_index=True)[1])
    label_indices = labels.indices[row_indices]
    row_indices = row_indices[np.bincount(label_indices)[label_indices] > 1]
    return row_indices, labels.take_rows(row_indices).rank_within_class()


def assign_folds(label_indices: Array, ranks: Array) -> Array:
    """Return the fold index of each row, given its rank within its class."""
    # Each class starts in a different fold, so that small classes are not all in the first folds.
    return (label_indices + ranks) % FOLD_COUNT


def choose_tuning_rows(labels: EncodedLabels, file_names: Array | None, max_rows: int) -> Array:
    """Return at most ``max_rows`` row indices, grouped by class, of as many classes with several rows as fit."""
    class_sizes = labels.count_rows_per_class()
    class_indices = np.random.default_rng(1).permutation(len(labels.classes))
    class_indices = class_indices[class_sizes[class_indices] > 1][:max_rows]
    rows_per_class = max(_MIN_TUNING_ROWS_PER_IDENTITY, max_rows // max(1, len(class_indices)))
    cumulative_rows = np.cumsum(np.minimum(class_sizes[class_indices], rows_per_class))
    row_indices, ranks = shuffle_class_rows(labels, class_indices[cumulative_rows <= max_rows], file_names)
    keep_mask = ranks < rows_per_class
    row_indices = row_indices[keep_mask]
    return row_indices[np.lexsort((ranks[keep_mask], labels.indices[row_indices]))]


def shuffle_class_rows(labels: EncodedLabels, class_indices: Array, file_names: Array | None) -> tuple[Array, Array]:
    """Return the ascending rows of ``class_indices``, and a pseudo-random rank of each within its class.

    The hashes of ``file_names``, if given, determine the ranks, so that the row order does not change a model.
    """
    class_mask = np.zeros(len(labels.classes), bool)
    class_mask[class_indices] = True
    row_indices = np.flatnonzero(class_mask[labels.indices])
    order = np.random.default_rng(0).permutation(len(row_indices))
    if file_names is not None and len(row_indices):
        order = order[np.argsort(hash_labels(file_names.take(row_indices))[order], kind="stable")]
    return row_indices, labels.take_rows(row_indices).rank_within_class(order)
