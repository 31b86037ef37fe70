"""The threshold rule of recognizers that were calibrated in format 1 or 2, which they keep until they are refitted.

Training never produces this class.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from bigface.caching import cached_property
from bigface.linalg.blocks import Array
from bigface.recognition.calibration import Calibration

_MARGIN_FACTOR = 2.5
_MIN_SCORES_FOR_TAIL = 30
_FOLD_COUNT = 5
# With the built-in network, 1% of LFW's non-mated probes exceed these against a few identities and against one image.
_NETWORK_MIN_THRESHOLD = 0.36
_NETWORK_MIN_PAIR_THRESHOLD = 0.31
# The increase of those for each tenfold reduction of the rate, and for each tenfold increase of the gallery size.
_INCREASE_PER_RATE_DECADE = 0.08
_INCREASE_PER_SIZE_DECADE = 0.02
_MAX_COUNTED_GALLERY_SIZE = 50


@dataclass(frozen=True)
class Format2Calibration(Calibration):
    """An empirical quantile of the non-mated scores, with a margin and lower bounds."""

    min_threshold: float | None = None
    """A lower bound, if there were too few identities for a reliable quantile."""
    uses_builtin_network: bool = False
    """Whether the scores are cosines of the built-in network's descriptors, which have known lower bounds."""

    def compute_threshold(self, fpir: float, gallery_size: int) -> float:
        """Return the score that a fraction ``fpir`` of non-mated probes exceed among ``gallery_size`` identities."""
        # Each identity is a chance of a false match, so the rate is converted to the size of the folds' galleries.
        if self.folds:
            size_ratio = max(0.5, 1 - self.held_out_identity_count / gallery_size)
        else:
            size_ratio = (self.identity_count - self.held_out_identity_count) / max(gallery_size, self.identity_count)
        sample_rate = 1 - (1 - fpir) ** size_ratio
        threshold = self._estimate_quantile(self._sorted_best_scores, sample_rate, self._threshold_margin)
        size_term = _INCREASE_PER_SIZE_DECADE * math.log10(min(gallery_size, _MAX_COUNTED_GALLERY_SIZE))
        return self._apply_lower_bounds(threshold, _NETWORK_MIN_THRESHOLD + size_term, fpir)

    def compute_verification_threshold(self, fmr: float) -> float | None:
        """Return the score that a fraction ``fmr`` of non-mated pairs exceed, or None if it is unknown."""
        threshold = self._estimate_quantile(self._sorted_pair_scores, fmr)
        threshold = self._apply_lower_bounds(threshold, _NETWORK_MIN_PAIR_THRESHOLD, fmr)
        return threshold if math.isfinite(threshold) else None

    def _with_final_counts(self, identity_count: int, kept_fraction: float) -> Calibration:
        return replace(self, identity_count=max(identity_count, math.ceil(2 * self.held_out_identity_count)))

    @cached_property
    def _sorted_best_scores(self) -> Array:
        return _sort_finite_descending(self.best_scores)

    @cached_property
    def _sorted_pair_scores(self) -> Array:
        return _sort_finite_descending(self.pair_scores[self.pair_scores <= self.outlier_score_cutoff])

    @cached_property
    def _threshold_margin(self) -> float:
        """A margin for the similar identities that a sample of few identities misses, however many images it has.

        A calibration that keeps its folds uses the plain quantile.
        """
        scores = self._sorted_best_scores
        if self.folds or self.median_mated_score is None or len(scores) < _MIN_SCORES_FOR_TAIL:
            return 0
        median, upper_decile = np.quantile(scores, [0.5, 0.9])
        sample_size = min(self.identity_count, len(scores), _FOLD_COUNT * self.held_out_identity_count)
        margin = _MARGIN_FACTOR * (upper_decile - median) / math.sqrt(sample_size)
        # A threshold near the median mated score would reject too many mated probes.
        max_margin = max(0, self.median_mated_score - upper_decile) / 4
        return float(min(margin, max_margin))

    def _estimate_quantile(self, sorted_scores: Array, rate: float, margin: float = 0) -> float:
        """Return ``margin`` plus the value that a fraction ``rate`` of the descending ``sorted_scores`` exceed."""
        score_count = len(sorted_scores)
        if not score_count:
            return -math.inf
        # A new score exceeds the k-th highest of m with probability k / (m + 1).
        rank = rate * (score_count + 1)
        if rank >= 1 or (self.min_threshold is not None and score_count < _MIN_SCORES_FOR_TAIL):
            threshold = sorted_scores[np.clip(int(rank), 1, score_count) - 1]
        else:
            # The rate is below the sample's resolution, so its top tenth is extrapolated as an exponential tail.
            tail = sorted_scores[: max(3, score_count // 10)]
            threshold = sorted_scores[0] - (tail.mean() - tail[-1]) * math.log(rank)
        return float(min(threshold + margin, self.metric.compute_max_threshold(sorted_scores)))

    def _apply_lower_bounds(self, threshold: float, network_min_threshold: float, rate: float) -> float:
        """Raise ``threshold`` to the bounds that apply. ``network_min_threshold`` is the bound at a rate of 1%."""
        if self.uses_builtin_network:
            threshold = max(threshold, network_min_threshold + _INCREASE_PER_RATE_DECADE * math.log10(0.01 / rate))
        if self.min_threshold is not None:
            threshold = max(threshold, self.min_threshold)
        return threshold


def _sort_finite_descending(scores: Array) -> Array:
    return -np.sort(-scores[np.isfinite(scores)].astype(float))
