"""Identification and verification metrics. Pair scores are accumulated in histograms, and never stored."""

from typing import NamedTuple, Self

import numpy as np

from bigface.linalg.accumulators import AccumulatorState
from bigface.linalg.blocks import TILE_VALUES, Array, iter_tile_slices
from bigface.search.metrics import Metric

FALSE_POSITIVE_RATES = np.logspace(-4, 0, 81)
"""The grid on which curves are sampled, so that the curves of different splits can be averaged."""

_BIN_COUNT = 1 << 18
_Z95 = 1.96


class PairScoreHistogram:
    """An accumulator of the scores of all probe-gallery pairs.

    ``counts`` has shape (2, bin count): non-mated pairs are in row 0, and mated pairs in row 1. ``probes`` has shape
    (n_probes, n_dimensions), and ``probe_keys`` holds their label keys. ``distance_scale`` is a typical distance, and
    must be equal in histograms that are merged.
    """

    def __init__(self, probes: Array, probe_keys: Array, metric: Metric, distance_scale: float) -> None:
        self.probes = probes
        self.probe_keys = probe_keys
        self.metric = metric
        self.distance_scale = distance_scale
        self.counts = np.zeros((2, _BIN_COUNT), np.int64)

    @staticmethod
    def estimate_working_bytes(probe_count: int, gallery_row_count: int) -> int:
        """Return the peak memory of one histogram during `add`."""
        return 48 * _BIN_COUNT + 32 * min(TILE_VALUES, probe_count * gallery_row_count)

    def add(self, block: Array, label_keys: Array, _row_indices: Array) -> None:
        """Count the pairs of every probe with the gallery rows ``block``, whose labels are ``label_keys``."""
        for probe_slice in iter_tile_slices(len(self.probe_keys), len(block)):
            unit_scores = self.metric.normalize_scores(
                self.metric.score_all_pairs(self.probes[probe_slice], block), self.distance_scale
            )
            bin_indices = np.clip(unit_scores * _BIN_COUNT, 0, _BIN_COUNT - 1).astype(np.intp)
            mated_mask = self.probe_keys[probe_slice, None] == label_keys
            mated_counts = np.bincount(bin_indices[mated_mask], minlength=_BIN_COUNT)
            self.counts[0] += np.bincount(bin_indices.ravel(), minlength=_BIN_COUNT) - mated_counts
            self.counts[1] += mated_counts

    def get_state(self) -> AccumulatorState:
        return {"counts": self.counts}

    def merge(self, state: AccumulatorState) -> Self:
        self.counts += state["counts"]
        return self


class RocCurve(NamedTuple):
    """The true positive rate against the false positive rate, in order of decreasing threshold."""

    false_positive_rates: Array
    true_positive_rates: Array

    def get_true_positive_rate(self, max_false_positive_rate: float | Array) -> Array:
        """Return the highest true positive rate that is reached within each ``max_false_positive_rate``."""
        point_indices = np.searchsorted(self.false_positive_rates, max_false_positive_rate, side="right") - 1
        return self.true_positive_rates[point_indices]

    def compute_equal_error_rate(self) -> float:
        false_negative_rates = 1 - self.true_positive_rates
        return float(np.interp(0, self.false_positive_rates - false_negative_rates, self.false_positive_rates))

    def compute_area(self) -> float:
        return float(np.trapezoid(self.true_positive_rates, self.false_positive_rates))


def compute_roc(pair_counts: Array) -> RocCurve | None:
    """Return the verification ROC of `PairScoreHistogram.counts`, or None if it lacks mated or non-mated pairs."""
    if not pair_counts.sum(axis=1).all():
        return None
    occupied_bins = pair_counts[:, pair_counts.any(axis=0)]
    accepted_counts = np.cumsum(occupied_bins[:, ::-1], axis=1)
    accepted_rates = accepted_counts / accepted_counts[:, -1:]
    return RocCurve(*np.pad(accepted_rates, ((0, 0), (1, 0))))


def compute_open_set_curve(scores: Array, non_mated_mask: Array, correct_mask: Array) -> RocCurve:
    """Return TPIR against FPIR, from each probe's best score and whether its best candidate is correct."""
    order = np.argsort(-scores, kind="stable")
    # A threshold accepts equal scores together, so only the last of each run is a point of the curve.
    run_end_mask = np.append(np.diff(scores[order]) != 0, True)
    false_positive_counts = np.append(0, np.cumsum(non_mated_mask[order])[run_end_mask])
    true_positive_counts = np.append(0, np.cumsum(correct_mask[order])[run_end_mask])
    return RocCurve(false_positive_counts / non_mated_mask.sum(), true_positive_counts / (~non_mated_mask).sum())


def find_best_threshold(scores: Array, mated_mask: Array) -> float:
    """Return the threshold that maximizes the accuracy of ``scores > threshold`` as a prediction of ``mated_mask``.

    It is the midpoint of two adjacent scores. Among equally accurate thresholds, it is the median.
    """
    unique_scores, inverse = np.unique(scores, return_inverse=True)
    # Element i is the change in correct decisions when the i lowest unique scores are rejected.
    gains = np.append(0, np.cumsum(np.bincount(inverse, np.where(mated_mask, -1, 1))))
    edges = np.concatenate([unique_scores[:1] - 1, unique_scores, unique_scores[-1:] + 1])
    best_indices = np.flatnonzero(gains == gains.max())
    edge_index = best_indices[len(best_indices) // 2]
    return float(edges[edge_index : edge_index + 2].mean())


def compute_wilson_interval(
    rate: float, success_mask: Array, label_indices: Array, group_indices: Array
) -> tuple[float, float]:
    """Return the 95% Wilson score interval of ``rate``, at the effective sample size of correlated trials.

    The three arrays have one element for each trial. The sample size is at most the number of distinct
    ``group_indices``, because an image that is tested in several splits is one observation. It is reduced further by
    the cluster-robust variance over ``label_indices``, because the images of one identity tend to fail together.
    """
    effective_size = float(len(np.unique(group_indices)))
    pooled_rate = success_mask.mean()
    trial_counts = np.bincount(label_indices)
    residuals = np.bincount(label_indices, success_mask) - pooled_rate * trial_counts
    identity_count = np.count_nonzero(trial_counts)
    if identity_count > 1 and residuals.any():
        scaled_variance = pooled_rate * (1 - pooled_rate) * len(success_mask) ** 2
        clustered_size = scaled_variance * (identity_count - 1) / identity_count / np.sum(residuals**2)
        effective_size = min(effective_size, clustered_size)
    correction = _Z95**2 / effective_size
    center = rate + correction / 2
    half_width = np.sqrt(correction * rate * (1 - rate) + correction**2 / 4)
    lower_bound = float((center - half_width) / (1 + correction))
    upper_bound = float((center + half_width) / (1 + correction))
    return max(0.0, lower_bound), min(1.0, upper_bound)
