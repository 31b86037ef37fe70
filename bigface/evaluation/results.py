"""The results of an identification evaluation, for each probe, for each split and in aggregate."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from bigface.caching import cached_property
from bigface.errors import BudgetError, InputError
from bigface.evaluation.labeled_dataset import LabeledDataset
from bigface.evaluation.metrics import FALSE_POSITIVE_RATES, compute_wilson_interval
from bigface.evaluation.splitter import Splitter
from bigface.execution.budget import Memory
from bigface.linalg.blocks import Array
from bigface.recognition.options import RecognizerOptions

METRIC_DESCRIPTIONS = {
    "rank1": "Rank-1 accuracy",
    "rank5": "Rank-5 accuracy",
    "rank10": "Rank-10 accuracy",
    "members_named": "Members named by the calibrated threshold",
    "strangers_admitted": "Strangers admitted by the calibrated threshold",
    "detected_at_far_0.05": "Members named at 5% false alarms",
    "detected_at_far_0.01": "Members named at 1% false alarms",
    "eer": "Equal error rate of pairs",
    "auc": "Area under the ROC curve",
    "tar_at_far_0.01": "True accepts at 1% false accepts",
    "tar_at_far_0.001": "True accepts at 0.1% false accepts",
}
# The metrics in a comparison table, with short column headings.
METRIC_HEADINGS = {
    "rank1": "Rank-1",
    "rank5": "Rank-5",
    "members_named": "Named",
    "strangers_admitted": "Admitted",
    "eer": "EER",
    "tar_at_far_0.001": "TAR@0.1%",
}
_INTERVAL_METRICS = ("rank1", "members_named", "strangers_admitted")


class ProbeResults(NamedTuple):
    """The result of each probe's search. Every field has shape (n_probes,)."""

    row_indices: Array
    """The probe's row in its dataset."""
    mated_mask: Array
    """The probe's identity is in the gallery."""
    correct_mask: Array
    """The best candidate is the probe's identity."""
    accepted_mask: Array
    """The best score is above the threshold."""
    predicted_keys: Array
    """The label key of the best candidate, as from `EncodedLabels.hash_classes`."""
    scores: Array
    """The score of the best candidate."""

    @property
    def error_mask(self) -> Array:
        """The mated probes whose best candidate is another identity."""
        return self.mated_mask & ~self.correct_mask

    def get_metric_masks(self, metric: str) -> tuple[Array, Array]:
        """Return two masks over all probes, such that the rate ``metric`` is ``success_mask[trial_mask].mean()``."""
        trial_mask, success_mask = {
            "rank1": (self.mated_mask, self.correct_mask),
            "members_named": (self.mated_mask, self.correct_mask & self.accepted_mask),
            "strangers_admitted": (~self.mated_mask, self.accepted_mask),
        }[metric]
        return trial_mask, success_mask


@dataclass
class SplitResult:
    """The metrics and curves of one split."""

    metrics: dict[str, float]
    probe_results: ProbeResults
    cmc: Array
    """The identification rate at ranks 1, 2, ..."""
    by_dimension: dict[int, float]
    """The rank-1 accuracy for each number of leading dimensions."""
    scatter_points: dict[Any, Array]
    """For up to 10 labels, the first two embedding dimensions of their probes."""
    roc: Array | None = None
    """The true accept rate of pairs, at each of ``FALSE_POSITIVE_RATES``."""
    open_set: Array | None = None
    """The TPIR at each FPIR of ``FALSE_POSITIVE_RATES``. None without non-mated probes."""


class IdentityErrors(NamedTuple):
    """The rank-1 errors of one identity, over all splits."""

    person: Any
    wrong: int
    """The number of errors."""
    tested: int
    """The number of mated probes."""
    taken_for: Any
    """The most frequent incorrect prediction."""


@dataclass(frozen=True)
class EvaluationResult:
    """The results of one recognizer on each split of a protocol. Every metric is a rate in [0, 1].

    Attributes
    ----------
    name : str
        The name of the recognizer.
    features : str
        The features that the trainings selected, joined by ``" + "``.
    splits : list of SplitResult
        The metrics and curves of each split.
    seconds : float
        The mean training time of a split, excluding the computation of cached features.
    untested_fraction : float
        The fraction of probes that ``max_probes`` excluded.
    """

    name: str
    features: str
    splits: list[SplitResult]
    seconds: float
    untested_fraction: float
    options: RecognizerOptions
    splitter: Splitter
    memory: Memory
    _evaluate_open_set: Callable[[], "EvaluationResult"]

    @cached_property
    def open_set_result(self) -> "EvaluationResult | None":
        """This result if it has non-mated probes; otherwise a new evaluation that has, or None if that fails."""
        if not self.probe_results.mated_mask.all():
            return self
        with suppress(InputError, BudgetError):  # Too few identities to hold any out, or no memory to calibrate.
            return self._evaluate_open_set()
        return None

    @property
    def protocol(self) -> str:
        """A description of the protocol, including any sampling of the probes."""
        if self.untested_fraction > 0:
            return f"{self.splitter}, tested on a random {1 - self.untested_fraction:.1%} of probes"
        return str(self.splitter)

    @property
    def dataset(self) -> LabeledDataset:
        """The dataset that holds the training and gallery rows."""
        return self.splitter.dataset

    @property
    def probe_dataset(self) -> LabeledDataset:
        """The dataset that holds the probes. It is `dataset` unless ``probes`` was given."""
        return self.splitter.probe_dataset or self.dataset

    @property
    def probe_results(self) -> ProbeResults:
        """The probe results of all splits, concatenated."""
        field_arrays = zip(*(split.probe_results for split in self.splits), strict=True)
        return ProbeResults(*map(np.concatenate, field_arrays))

    def values(self, metric: str) -> Array:
        """Return the value of a metric in each split.

        Parameters
        ----------
        metric : str
            A key of `mean`, such as ``"rank1"``.

        Returns
        -------
        ndarray of shape (n_splits,)
            The values. Splits that lack the metric are omitted.
        """
        return np.array([split.metrics[metric] for split in self.splits if metric in split.metrics])

    @property
    def mean(self) -> dict[str, float]:
        """The mean of each metric over the splits that have it."""
        values_by_metric = {metric: self.values(metric) for metric in METRIC_DESCRIPTIONS}
        return {metric: float(values.mean()) for metric, values in values_by_metric.items() if len(values)}

    @property
    def spread(self) -> dict[str, float]:
        """The sample standard deviation of each metric over the splits. It is 0 for one split."""
        values_by_metric = {metric: self.values(metric) for metric in self.mean}
        return {metric: float(values.std(ddof=min(1, len(values) - 1))) for metric, values in values_by_metric.items()}

    @property
    def interval(self) -> dict[str, tuple[float, float]]:
        """95% intervals of ``rank1``, ``members_named`` and ``strangers_admitted``, for the identities' population."""
        probe_results = self.probe_results
        intervals = {}
        for metric, rate in self.mean.items():
            if metric in _INTERVAL_METRICS:
                trial_mask, success_mask = probe_results.get_metric_masks(metric)
                row_indices = probe_results.row_indices[trial_mask]
                label_indices = self.probe_dataset.labels.indices[row_indices]
                group_indices = self.splitter.get_group_indices(row_indices)
                intervals[metric] = compute_wilson_interval(
                    rate, success_mask[trial_mask], label_indices, group_indices
                )
        return intervals

    def worst_people(self, count: int = 10) -> list[IdentityErrors]:
        """Return the enrolled identities with the highest rank-1 error rates, over all splits.

        Parameters
        ----------
        count : int, default=10
            The maximum number of identities. Those without an error are never listed.

        Returns
        -------
        list of IdentityErrors
            The ``person``, the counts ``wrong`` and ``tested``, and ``taken_for``, by decreasing error rate.
        """
        probe_results = self.probe_results
        labels = self.probe_dataset.labels
        label_indices = labels.indices[probe_results.row_indices]
        error_mask = probe_results.error_mask
        probe_counts = np.bincount(label_indices[probe_results.mated_mask], minlength=len(labels.classes))
        error_counts = np.bincount(label_indices[error_mask], minlength=len(labels.classes))
        # The + 1 ranks 10 errors in 10 probes above 1 error in 1.
        order = np.argsort(-error_counts / (probe_counts + 1), kind="stable")
        class_indices = order[: min(count, np.count_nonzero(error_counts))]
        confused_keys = []
        for class_index in class_indices:
            predicted_keys = probe_results.predicted_keys[error_mask & (label_indices == class_index)]
            confused_keys.append(Counter(predicted_keys.tolist()).most_common(1)[0][0])
        confused_labels = self.dataset.find_labels_by_key(confused_keys)
        return [
            IdentityErrors(labels.classes.item(index), int(error_counts[index]), int(probe_counts[index]), label)
            for index, label in zip(class_indices, confused_labels, strict=True)
        ]

    def curves(self) -> dict[str, tuple[Array, Array]]:
        """Return the curves of each split, on common x values.

        Returns
        -------
        dict
            For each of ``cmc``, ``roc``, ``open_set`` and ``by_dimension`` that was measured: x, of shape
            (n_points,), and y, of shape (n_splits, n_points).
        """
        ranks = np.arange(1, min(len(split.cmc) for split in self.splits) + 1)
        # The splits may differ in dimension, so each is interpolated at the dimensions of the first.
        dimensions = np.array(list(self.splits[0].by_dimension))
        accuracies_by_dimension = [
            np.interp(dimensions, list(split.by_dimension), list(split.by_dimension.values())) for split in self.splits
        ]
        curves = {
            "cmc": (ranks, [split.cmc[: len(ranks)] for split in self.splits]),
            "roc": (FALSE_POSITIVE_RATES, [split.roc for split in self.splits if split.roc is not None]),
            "open_set": (FALSE_POSITIVE_RATES, [split.open_set for split in self.splits if split.open_set is not None]),
            "by_dimension": (dimensions, accuracies_by_dimension),
        }
        return {name: (x, np.array(y_by_split)) for name, (x, y_by_split) in curves.items() if y_by_split}

    def to_json(self) -> dict[str, Any]:
        """Return the object that ``bigface evaluate --json`` prints.

        Returns
        -------
        dict
            The protocol, the mean of each metric, ``spread``, ``interval``, ``worst_people``, ``by_split`` and the
            mean ``curves``.
        """
        return {
            "name": self.name,
            "features": self.features,
            "protocol": self.protocol,
            "near_duplicates": self.splitter.near_duplicate_count,
            "splits": len(self.splits),
            "seconds": self.seconds,
            **self.mean,
            "spread": self.spread,
            "interval": self.interval,
            "worst_people": [
                {"person": errors.person, "wrong": errors.wrong, "tested": errors.tested, "taken_for": errors.taken_for}
                for errors in self.worst_people()
            ],
            "by_split": [split.metrics for split in self.splits],
            "curves": {name: {"x": x.tolist(), "y": y.mean(axis=0).tolist()} for name, (x, y) in self.curves().items()},
        }

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.name}; {self.protocol}; rank-1 {self.mean['rank1']:.2%} "
            f"+- {self.spread['rank1']:.2%} over {len(self.splits)} splits)"
        )


def list_compared_metrics(results: Sequence[EvaluationResult]) -> list[str]:
    """Return the keys of ``METRIC_HEADINGS`` that at least one of ``results`` has."""
    return [metric for metric in METRIC_HEADINGS if any(metric in result.mean for result in results)]
