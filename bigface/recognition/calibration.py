"""The acceptance thresholds, estimated from the scores of identities that were held out in training."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from bigface.caching import cached_property
from bigface.execution.executor import Executor
from bigface.execution.lazy_matrix import LazyMatrix
from bigface.linalg.blocks import Array
from bigface.recognition.calibration_folds import CANDIDATE_COUNT, CalibrationFold, search_folds
from bigface.recognition.score_distribution import Prior, ScoreSample
from bigface.search.metrics import Metric
from bigface.search.top_k import TopKAccumulator

NO_IDENTITY_KEY = np.iinfo(np.int64).min
"""The label key of an identity that is missing or was removed."""

# A score is attributed to a label error if it is this many times as far above the median of the second-best scores as
# their 90th percentile is, and nearer to a mated score than to a non-mated one. One label error affects only the best.
_OUTLIER_FACTOR = 3.5
_MIN_PROBE_COUNT = 50


@dataclass(frozen=True)
class Calibration:
    """The scores of non-mated probes, from which a threshold follows for any target rate and gallery size."""

    metric: Metric
    probe_keys: Array
    """The label key of each probe's true identity, of shape (n_probes,)."""
    candidate_keys: Array
    """The label keys of each probe's best identities, best first, of shape (n_probes, CANDIDATE_COUNT)."""
    candidate_scores: Array
    """The scores of those candidates. A list that has too few candidates is padded with -inf."""
    probe_weights: Array
    """The weight of each probe. The weights of one identity sum to 1."""
    pair_scores: Array
    """The scores of non-mated pairs of images."""
    identity_count: int = 0
    """The number of enrolled identities when the scores were computed. 0 if calibration was skipped."""
    held_out_identity_count: float = 0
    """The mean number of those identities that a fold held out."""
    median_mated_score: float | None = None
    """If None, no score is treated as an outlier."""
    identity_pair_count: int = 0
    """The number of pairs of identities among ``pair_scores``."""
    prior: Prior | None = None
    """The prior for identification. None if no threshold can be estimated."""
    pair_prior: Prior | None = None
    """The prior for verification. None if no threshold can be estimated."""
    folds: tuple[CalibrationFold, ...] = ()
    """Kept if the encoder is specific to its training identities, to score the probes against later enrollments."""
    _threshold_cache: dict[tuple[float, int], float] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    @classmethod
    def without_scores(cls, metric: Metric) -> "Calibration":
        """Return the calibration of a model that was trained with ``false_accept=None``."""
        candidate_keys = np.zeros((0, CANDIDATE_COUNT), np.int64)
        return cls(
            metric,
            probe_keys=candidate_keys[:, 0],
            candidate_keys=candidate_keys,
            candidate_scores=np.zeros(candidate_keys.shape),
            probe_weights=np.zeros(0),
            pair_scores=np.zeros(0),
        )

    def compute_threshold(self, fpir: float, gallery_size: int) -> float:
        """Return the score that a fraction ``fpir`` of non-mated probes exceed among ``gallery_size`` identities.

        The result is inf if it cannot be estimated.
        """
        # Only probes that are kept with their folds have been compared with the identities enrolled since training.
        compared_count = gallery_size if self.folds else self.identity_count
        sample_gallery_size = max(1, compared_count / 2, compared_count - self.held_out_identity_count)
        cache_key = fpir, gallery_size
        if cache_key not in self._threshold_cache:
            self._threshold_cache[cache_key] = self._estimate_threshold(
                self._best_score_sample, self.prior, fpir, sample_gallery_size, max(gallery_size, compared_count)
            )
        return self._threshold_cache[cache_key]

    def compute_verification_threshold(self, fmr: float) -> float | None:
        """Return the score that a fraction ``fmr`` of non-mated pairs exceed, or inf if it cannot be estimated."""
        return self._estimate_threshold(self._pair_score_sample, self.pair_prior, fmr, 1, 1)

    def _estimate_threshold(
        self, sample: ScoreSample, prior: Prior | None, rate: float, sample_gallery_size: float, gallery_size: int
    ) -> float:
        """Convert `ScoreSample.estimate_quantile` to a score, limited to one that a probe can exceed."""
        if prior is None:
            return math.inf
        quantile = sample.estimate_quantile(rate, prior, sample_gallery_size, gallery_size)
        if not math.isfinite(quantile):
            return math.inf
        median = sample.values[len(sample.values) // 2] if len(sample.values) else prior.min_location or 0
        max_threshold = self.metric.compute_max_threshold(np.array([self.metric.from_normal_scale(median)]))
        return min(self.metric.from_normal_scale(quantile), max_threshold)

    @cached_property
    def outlier_score_cutoff(self) -> float:
        """The highest plausible non-mated score. Above it, the probe or its match is assumed to be mislabeled."""
        second_scores = self.candidate_scores[:, 1]
        second_scores = second_scores[np.isfinite(second_scores)]
        if self.median_mated_score is None or not len(second_scores):
            return math.inf
        median, upper_decile = np.quantile(second_scores, [0.5, 0.9])
        upper_fence = median + _OUTLIER_FACTOR * (upper_decile - median)
        mated_midpoint = (self.median_mated_score + np.median(self.candidate_scores[:, 0])) / 2
        return float(max(upper_fence, mated_midpoint))

    def with_enrolled(self, features: LazyMatrix, row_keys: Array, executor: Executor) -> "Calibration":
        """Return the calibration after the enrollment of ``features``, whose rows have the label keys ``row_keys``."""
        if not self.folds:
            return self
        scores = self.candidate_scores
        top_k = TopKAccumulator(scores, self.metric, CANDIDATE_COUNT)
        top_k.merge({"codes": self.candidate_keys, "scores": scores, "rows": np.where(np.isfinite(scores), 0, -1)})
        top_k.merge(search_folds(self.folds, features, row_keys, self.metric, executor))
        return replace(self, candidate_keys=top_k.label_keys, candidate_scores=top_k.scores)

    def with_removed(self, removed_keys: Array, remaining_identity_count: int) -> "Calibration":
        """Return the calibration without the probes of the identities ``removed_keys``, or any score against them."""
        filtered = self._drop_candidates(np.isin(self.candidate_keys, removed_keys))
        has_candidate_mask = np.isfinite(filtered.candidate_scores[:, 0])
        keep_mask = ~np.isin(self.probe_keys, removed_keys) & has_candidate_mask
        if keep_mask.all():
            return filtered
        if keep_mask.sum() >= min(_MIN_PROBE_COUNT, len(keep_mask) / 2):
            return filtered._select_probes(keep_mask)
        # The threshold must survive the removal of the training identities, so their scores stay, without keys.
        calibration = self._with_final_counts(remaining_identity_count, float(keep_mask.mean())) if self.folds else self
        return replace(
            calibration,
            probe_keys=np.full_like(self.probe_keys, NO_IDENTITY_KEY),
            candidate_keys=np.full_like(self.candidate_keys, NO_IDENTITY_KEY),
            candidate_scores=np.where(has_candidate_mask[:, None], filtered.candidate_scores, self.candidate_scores),
            folds=(),
        )

    def _with_final_counts(self, identity_count: int, kept_fraction: float) -> "Calibration":
        """Record the gallery size that the scores represent, when the folds that kept them current are dropped."""
        held_out_count = self.held_out_identity_count * kept_fraction
        return replace(self, identity_count=identity_count, held_out_identity_count=held_out_count)

    def with_renamed(self, old_key: int, new_key: int) -> "Calibration":
        """Replace a label key. If that merges two identities, the scores between them were mated, and are dropped."""

        def replace_key(label_keys: Array) -> Array:
            return np.where(label_keys == old_key, new_key, label_keys)

        probe_keys = replace_key(self.probe_keys)
        candidate_keys = replace_key(self.candidate_keys)
        folds = tuple(replace(fold, non_mated_keys=replace_key(fold.non_mated_keys)) for fold in self.folds)
        renamed = replace(self, probe_keys=probe_keys, candidate_keys=candidate_keys, folds=folds)
        return renamed._drop_candidates((candidate_keys == new_key) & (probe_keys == new_key)[:, None])

    def _drop_candidates(self, drop_mask: Array) -> "Calibration":
        """Remove the candidates in ``drop_mask``, of shape (n_probes, CANDIDATE_COUNT), and sort each list again."""
        keys = np.where(drop_mask, NO_IDENTITY_KEY, self.candidate_keys)
        scores = self.candidate_scores.copy()
        # Keep the last score: it is an upper bound for the next candidate, which is not stored.
        scores[:, :-1][drop_mask[:, :-1]] = -np.inf
        order = np.argsort(-scores, axis=1, kind="stable")
        return replace(
            self,
            candidate_keys=np.take_along_axis(keys, order, axis=1),
            candidate_scores=np.take_along_axis(scores, order, axis=1),
        )

    def _select_probes(self, keep_mask: Array) -> "Calibration":
        """Return the calibration with only the probes in ``keep_mask``, of shape (n_probes,)."""
        folds = []
        start = 0
        for fold in self.folds:
            probe_slice = slice(start, start + len(fold.probes))
            start = probe_slice.stop
            fold_mask = keep_mask[probe_slice]
            if fold_mask.any():
                non_mated_keys = np.unique(self.probe_keys[probe_slice][fold_mask])
                folds.append(CalibrationFold(fold.encoder, fold.probes[fold_mask], non_mated_keys))
        return replace(
            self,
            probe_keys=self.probe_keys[keep_mask],
            candidate_keys=self.candidate_keys[keep_mask],
            candidate_scores=self.candidate_scores[keep_mask],
            probe_weights=self.probe_weights[keep_mask],
            folds=tuple(folds),
        )

    @cached_property
    def best_scores(self) -> Array:
        """Each probe's best score that is not an outlier, or -inf."""
        inlier_mask = self.candidate_scores <= self.outlier_score_cutoff
        return np.where(inlier_mask, self.candidate_scores, -np.inf).max(axis=1)

    @cached_property
    def _best_score_sample(self) -> ScoreSample:
        finite_mask = np.isfinite(self.best_scores)
        values = self.metric.to_normal_scale(self.best_scores[finite_mask])
        return ScoreSample.from_values(values, self.probe_weights[finite_mask])

    @cached_property
    def _pair_score_sample(self) -> ScoreSample:
        values = self.metric.to_normal_scale(self.pair_scores[self.pair_scores <= self.outlier_score_cutoff])
        weight = self.identity_pair_count / max(1, len(values))
        return ScoreSample.from_values(values, np.full(len(values), weight))
