"""The protocols that split a labeled dataset into training rows, enrolled rows and probes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from bigface.caching import cached_property
from bigface.errors import InputError, Parameter
from bigface.evaluation.labeled_dataset import LabeledDataset
from bigface.evaluation.options import ProtocolOptions
from bigface.execution.executor import Executor
from bigface.execution.labels import EncodedLabels
from bigface.linalg.blocks import Array
from bigface.recognition.feature_dataset import FeatureDataset
from bigface.recognition.near_duplicates import find_near_duplicates

_DEFAULT_REPEAT_COUNT = 10
# Above this number of rows, one split is as precise as ten splits of a small dataset.
_MAX_REPEATED_ROW_COUNT = 25_000

_UNUSED, _TRAIN, _TEST = range(3)
_ROLES_BY_VALUE = {
    "": _UNUSED,
    **dict.fromkeys(("train", "training", "gallery"), _TRAIN),
    **dict.fromkeys(("test", "testing", "probe", "query", "val", "valid", "validation"), _TEST),
}


class Split(NamedTuple):
    """Ascending row indices. A probe is non-mated if its identity is in neither the training nor the enrolled rows."""

    train_rows: Array
    enroll_rows: Array
    """The rows that are added to the gallery after training."""
    probe_rows: Array
    available_probe_count: int
    """The number of probes before sampling down to ``max_probes``."""


@dataclass(frozen=True)
class Splitter:
    """An iterable of the splits of ``dataset`` under the protocol ``options``.

    The eligible rows are those that ``min_photos`` keeps. The masks and permutations in this class index them.
    """

    options: ProtocolOptions
    dataset: LabeledDataset
    probe_dataset: LabeledDataset | None = None
    """The source of the probes, if it is not ``dataset``."""
    representatives: Array | None = None
    """For each eligible row, the index of the first eligible row of its near-duplicate group.

    None if there are no near-duplicates.
    """

    def __post_init__(self) -> None:
        self.options.require_one_protocol(probes=self.probe_dataset)
        if not len(self._eligible_rows):
            max_image_count = self.dataset.labels.count_rows_per_class().max()
            raise InputError(
                f"min_photos={self.options.min_photos} excludes every person: the maximum is {max_image_count} images."
            )

    def __len__(self) -> int:
        group_count = len(self._group_labels.classes) if self._group_labels else 1
        return self._repeat_count * (self.options.folds or group_count)

    def __str__(self) -> str:
        options = self.options
        clauses = [self._describe_partition()]
        if options.min_photos > 1:
            clauses.append(f"the {len(self._labels.classes):,} people with {options.min_photos} images or more")
        if options.strangers:
            clauses.append(f"{options.strangers:.0%} of people strangers")
        if options.unseen:
            clauses.append(f"{options.unseen:.0%} of people enrolled after training")
        if self.near_duplicate_count:
            noun = "near-duplicates" if self.near_duplicate_count > 1 else "near-duplicate"
            clauses.append(f"{self.near_duplicate_count:,} {noun} never split between training and test")
        return ", ".join(clauses)

    def __iter__(self) -> Iterator[Split]:
        """Yield the splits. They depend on the seed and not on the recognizer, so that results are comparable."""
        for repeat_index in range(self._repeat_count):
            yield from self._iter_repeat_splits(np.random.default_rng([self.options.seed, repeat_index]))

    def with_near_duplicates(self, samples: FeatureDataset, executor: Executor) -> "Splitter":
        """Return this splitter with the near-duplicate groups of ``samples``, which no split divides."""
        if self.probe_dataset:
            return self
        first_rows = find_near_duplicates(samples, self.dataset.labels, executor, self._eligible_rows)
        if np.array_equal(first_rows, self._eligible_rows):
            return self
        return replace(self, representatives=np.searchsorted(self._eligible_rows, first_rows))

    def get_group_indices(self, probe_rows: Array) -> Array:
        """Return an integer for each of ``probe_rows``, which is equal for near-duplicates."""
        if self.representatives is None:
            return probe_rows
        return self.representatives[np.searchsorted(self._eligible_rows, probe_rows)]

    @cached_property
    def near_duplicate_count(self) -> int:
        """The number of images beyond the first of each near-duplicate group."""
        if self.representatives is None:
            return 0
        return int(np.count_nonzero(self.representatives != np.arange(len(self._eligible_rows))))

    @property
    def is_by_count(self) -> bool:
        """Whether the protocol is the default one, ``train_per_person``."""
        other_protocols = (self.options.folds, self.options.group, self.options.split, self.probe_dataset)
        return all(protocol is None for protocol in other_protocols)

    @property
    def train_count_per_identity(self) -> int:
        """``train_per_person``, or by default half of the median image count."""
        return self.options.train_per_person or max(1, int(np.median(self._labels.count_rows_per_class())) // 2)

    def _describe_partition(self) -> str:
        if self.is_by_count:
            noun = "images" if self.train_count_per_identity > 1 else "image"
            return f"{self.train_count_per_identity} training {noun} a person"
        if self.options.folds:
            return f"{self.options.folds}-fold"
        if self._group_labels:
            return "leave one group out"
        return "a separate probe set" if self.probe_dataset else "a fixed split"

    def _iter_repeat_splits(self, rng: np.random.Generator) -> Iterator[Split]:
        """Yield the splits of one repetition: one for each fold or group, and otherwise one."""
        options = self.options
        label_indices = self._labels.indices
        identity_count = len(self._labels.classes)
        row_order = rng.permutation(len(label_indices))
        identity_ranks = rng.permutation(identity_count)[label_indices]
        non_mated_mask = identity_ranks < round(options.strangers * identity_count)
        unseen_mask = identity_ranks >= identity_count - round(options.unseen * identity_count)

        split_count = 0
        for train_mask, test_mask in self._iter_partitions(row_order, identity_ranks):
            gallery_mask = train_mask & ~non_mated_mask
            probe_mask = (test_mask | (train_mask & non_mated_mask)) & ~self._expand_to_groups(gallery_mask)
            if self.near_duplicate_count and not np.isin(label_indices[probe_mask], label_indices[gallery_mask]).any():
                continue  # There can be fewer near-duplicate groups than folds.
            if self.probe_dataset:
                probe_rows = np.arange(len(self.probe_dataset.labels))
            else:
                probe_rows = self._eligible_rows[probe_mask]
            train_rows = self._eligible_rows[gallery_mask & ~unseen_mask]
            enroll_rows = self._eligible_rows[gallery_mask & unseen_mask]
            if not len(probe_rows):
                raise InputError(f"With {self}, no image is left to test. Train on fewer images.")
            if not len(train_rows):
                raise InputError(f"With {self}, no image is left to train on. Exclude fewer people or images.")
            split_count += 1
            sampled_probe_rows = np.sort(rng.permutation(probe_rows)[: options.max_probes])
            yield Split(train_rows, enroll_rows, sampled_probe_rows, len(probe_rows))
        if not split_count:
            raise InputError(
                f"With {self}, no image is left to test. A burst, a video or a set of copies counts as one image. "
                "Train on fewer images, add images from other occasions, or give a test set with ",
                Parameter("probes"),
                ".",
            )

    def _iter_partitions(self, row_order: Array, identity_ranks: Array) -> Iterator[tuple[Array, Array]]:
        """Yield the training mask and the test mask of each split, before any identity is excluded.

        ``row_order`` is a random permutation of the rows. ``identity_ranks`` holds, for each row, the position of its
        identity in a random permutation of the identities.
        """
        if self.options.split is not None:
            yield self._roles == _TRAIN, self._roles == _TEST
            return
        train_masks: Iterable[Array]
        if fold_count := self.options.folds:
            # Each identity starts at a different fold, so that those with few images are not all in the first folds.
            fold_indices = (self._rank_groups(row_order) + identity_ranks) % fold_count
            train_masks = (fold_indices != fold_index for fold_index in range(fold_count))
        elif group_labels := self._group_labels:
            train_masks = (group_labels.indices != group_index for group_index in range(len(group_labels.classes)))
        elif self.probe_dataset:
            train_masks = [np.ones(len(row_order), bool)]
        else:
            train_masks = [self._select_by_count(row_order)]
        for train_mask in train_masks:
            yield train_mask, ~train_mask

    def _rank_groups(self, row_order: Array) -> Array:
        """Return the rank of each row's near-duplicate group among the groups of its identity, in ``row_order``."""
        if self.representatives is None:
            return self._labels.rank_within_class(row_order)
        representative_mask = self.representatives[row_order] == row_order
        representatives_first = np.concatenate([row_order[representative_mask], row_order[~representative_mask]])
        return self._labels.rank_within_class(representatives_first)[self.representatives]

    def _select_by_count(self, row_order: Array) -> Array:
        """Return the mask of each identity's training rows, which are taken one near-duplicate group after another."""
        labels = self._labels
        train_count = self.train_count_per_identity
        group_ranks = self._rank_groups(row_order)
        if self.representatives is None:
            return group_ranks < train_count
        grouped_order = row_order[np.argsort(group_ranks[row_order], kind="stable")]
        train_mask = labels.rank_within_class(grouped_order) < train_count
        last_ranks = np.zeros(len(labels.classes), group_ranks.dtype)
        np.maximum.at(last_ranks, labels.indices, group_ranks)
        # An identity with more than train_count images reserves its last group for testing, even if it then trains on
        # fewer than train_count.
        testable_mask = (last_ranks > 0) & (labels.count_rows_per_class() > train_count)
        reserved_mask = testable_mask[labels.indices] & (group_ranks == last_ranks[labels.indices])
        return train_mask & ~reserved_mask

    def _expand_to_groups(self, row_mask: Array) -> Array:
        """Return the mask of the rows in ``row_mask`` and their near-duplicates."""
        if self.representatives is None:
            return row_mask
        group_mask = np.zeros(len(row_mask), bool)
        group_mask[self.representatives[row_mask]] = True
        return group_mask[self.representatives]

    def _encode_column(self, option_name: str, column: Any) -> EncodedLabels:
        """Encode the option ``group`` or ``split`` for the eligible rows. ``column`` is a name or the values."""
        if isinstance(column, str):
            if self.dataset.faces is None:
                raise InputError(
                    f"{option_name}={column!r} names a column, which only a FaceSet has. Give a value for each sample."
                )
            column = self.dataset.faces.column(column)
        return EncodedLabels.from_values(column, len(self.dataset.labels)).take_rows(self._eligible_rows)

    @property
    def _repeat_count(self) -> int:
        if self.options.repeats:
            return self.options.repeats
        return _DEFAULT_REPEAT_COUNT if self.is_by_count and len(self._eligible_rows) <= _MAX_REPEATED_ROW_COUNT else 1

    @cached_property
    def _eligible_rows(self) -> Array:
        labels = self.dataset.labels
        return np.flatnonzero((labels.count_rows_per_class() >= self.options.min_photos)[labels.indices])

    @cached_property
    def _labels(self) -> EncodedLabels:
        return self.dataset.labels.take_rows(self._eligible_rows)

    @cached_property
    def _group_labels(self) -> EncodedLabels | None:
        return None if self.options.group is None else self._encode_column("group", self.options.group)

    @cached_property
    def _roles(self) -> Array:
        """``_UNUSED``, ``_TRAIN`` or ``_TEST`` for each eligible row, from the option ``split``."""
        split_labels = self._encode_column("split", self.options.split)
        values = [str(value).strip().lower() for value in split_labels.classes.tolist()]
        if unknown_values := [value for value in values if value not in _ROLES_BY_VALUE]:
            raise InputError(
                f"split has the value {unknown_values[0]!r}. Use train or test, or an empty value to exclude an image."
            )
        return np.array([_ROLES_BY_VALUE[value] for value in values])[split_labels.indices]
