"""Detection of mislabeled images and of duplicate identities.

The score of an image against an identity is its mean cosine to that identity's other images. The score of two
identities is the mean cosine between their images. The expected score does not depend on the image counts, so one
normalization serves both: 0 for two typical identities, and 1 for two typical images of one. Findings report this
normalized score as the likeness.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bigface.execution.executor import Executor
from bigface.execution.labels import EncodedLabels
from bigface.execution.lazy_matrix import LazyMatrix
from bigface.linalg.blocks import Array
from bigface.linalg.norms import compute_squared_norms
from bigface.search.ivf import find_nearest_identities

# The mated cosine that is assumed if no identity has two images.
_DEFAULT_MATED_COSINE = 0.6
# Only an image whose mated score is below this is examined.
_MAX_SUSPECT_SCORE = 0.6
# The thresholds are estimated from the data. These bounds apply because the estimates are noisy in a small dataset.
_MAX_UNMATCHED_OUTLIER_SCORE = 0.35
_MIN_CANDIDATE_MARGIN = 0.3
_SIGNIFICANCE_THRESHOLD_BOUNDS = (0.6, 0.9)
# The sample sizes for the null model, and for the non-mated cosine.
_CONTROL_ROW_COUNT = 500
_NORMALIZER_IDENTITY_COUNT = 1000
# Converts a median absolute deviation to the standard deviation of a normal distribution.
_MAD_TO_STD = 1.48


class ScoreNormalizer(NamedTuple):
    """The affine map from cosines to scores, which takes ``non_mated_cosine`` to 0 and ``mated_cosine`` to 1."""

    non_mated_cosine: float
    """The median cosine between the images of two identities."""
    mated_cosine: float
    """The median cosine of an image to the other images of its identity."""
    mated_score_std: float
    """A robust estimate of the standard deviation of the mated scores."""

    def normalize_scores(self, cosines: Array) -> Array:
        return (cosines - self.non_mated_cosine) / max(self.mated_cosine - self.non_mated_cosine, 1e-6)

    @property
    def is_discriminative(self) -> bool:
        """Whether mated and non-mated scores are separated enough for labels to be checked."""
        return self.mated_cosine > self.non_mated_cosine + 0.01 and self.mated_score_std < 1


class LabelOutliers(NamedTuple):
    """The rows that do not match their label. Every field has shape (n_outliers,)."""

    row_indices: Array
    mated_scores: Array
    candidate_indices: Array
    """The class index of the best other identity, or -1 if its score is not significant."""
    candidate_scores: Array
    undecided_mask: Array
    """The row is one of only two images of its identity, and either could be the mislabeled one."""


@dataclass
class IdentitySums:
    """The sum, of shape (n_identities, n_dimensions), and the count of each identity's unit embeddings."""

    sums: Array
    counts: Array

    def compute_mated_cosines(self, block: Array, label_indices: Array) -> Array:
        """Return the mean cosine of each row of ``block`` to the other rows of its identity, or NaN without any."""
        mate_counts = np.where(self.counts[label_indices] > 1, self.counts[label_indices] - 1, np.nan)
        return np.einsum("ij,ij->i", block, self.sums[label_indices] - block) / mate_counts

    def compute_means(self) -> Array:
        return self.sums / self.counts[:, None].astype(np.float32)

    def compute_mean_norms(self) -> Array:
        """Return the norm of each mean. A mean of few images retains their noise, so its chance scores are higher."""
        return np.sqrt(compute_squared_norms(self.sums)) / self.counts + 1e-6

    def add(self, block: Array, label_indices: Array, sign: int = 1) -> None:
        """Add the rows of ``block`` to the identities ``label_indices``, or subtract them if ``sign`` is -1."""
        from scipy import sparse

        row_count = len(label_indices)
        class_indices, inverse, row_counts = np.unique(label_indices, return_inverse=True, return_counts=True)
        csc_arrays = np.full(row_count, sign, np.float32), inverse, np.arange(row_count + 1)
        indicator = sparse.csc_array(csc_arrays, (len(class_indices), row_count))
        self.sums[class_indices] += indicator @ block
        self.counts[class_indices] += sign * row_counts

    def fit_normalizer(self, mated_cosines: Array) -> ScoreNormalizer:
        """Estimate the normalizer from the first identities' means and from `compute_mated_cosines` of all rows."""
        means = self.sums[:_NORMALIZER_IDENTITY_COUNT] / self.counts[:_NORMALIZER_IDENTITY_COUNT, None]
        non_mated_cosines = (means @ means.T)[np.triu_indices(len(means), 1)]
        non_mated_cosine = float(np.median(non_mated_cosines)) if len(non_mated_cosines) else 0.0
        defined_cosines = mated_cosines[~np.isnan(mated_cosines)]
        if not len(defined_cosines):
            return ScoreNormalizer(non_mated_cosine, _DEFAULT_MATED_COSINE, 0)
        normalizer = ScoreNormalizer(non_mated_cosine, float(np.median(defined_cosines)), 0)
        median_deviation = float(np.median(np.abs(normalizer.normalize_scores(defined_cosines) - 1)))
        return normalizer._replace(mated_score_std=_MAD_TO_STD * median_deviation)


class GumbelNullModel(NamedTuple):
    """The Gumbel distribution of the best score against unrelated identities, for means of unit norm."""

    median: float
    scale: float

    @classmethod
    def from_scores(cls, best_scores: Array, mean_norms: Array) -> "GumbelNullModel":
        """Fit to the lower half of ``best_scores / mean_norms``, because the upper half contains the true matches."""
        lower_quartile, median = np.quantile(best_scores / mean_norms, [0.25, 0.5])
        return cls(median, (median - lower_quartile) / np.log(2))

    def is_significant(self, best_scores: Array, mean_norms: Array, return_period: float) -> Array:
        """Return a mask of the ``best_scores`` above the level that chance exceeds once in ``return_period`` trials."""
        return_level = self.median + self.scale * np.log(return_period * np.log(2))
        return best_scores > np.clip(return_level * mean_norms, *_SIGNIFICANCE_THRESHOLD_BOUNDS)


@dataclass(frozen=True)
class LabelAuditor:
    """Finds label errors among unit ``embeddings``.

    Call `find_label_outliers` first: it subtracts the outliers from ``identity_sums``, so that they do not affect
    `find_duplicate_identities`.
    """

    embeddings: LazyMatrix
    labels: EncodedLabels
    identity_sums: IdentitySums
    normalizer: ScoreNormalizer
    is_label_corroborated: Callable[[int], bool]
    """Whether other evidence supports a row's label. Such a row is kept where the scores cannot decide between rows."""
    executor: Executor

    def find_label_outliers(self, mated_cosines: Array) -> LabelOutliers:
        """Return the rows that do not match their label, given `IdentitySums.compute_mated_cosines` of all rows."""
        label_indices = self.labels.indices
        control_rows = np.unique(np.random.default_rng(0).integers(len(label_indices), size=_CONTROL_ROW_COUNT))
        _, control_scores, control_norms = self._find_best_candidates(
            self._read_embeddings(control_rows), label_indices[control_rows]
        )
        null_model = GumbelNullModel.from_scores(control_scores, control_norms)
        suspect_rows = np.flatnonzero(self.normalizer.normalize_scores(mated_cosines) < _MAX_SUSPECT_SCORE)
        # Use as few batches as the budget allows, with all the suspect rows of an identity in one batch.
        row_bytes = 8 * self.embeddings.feature_count + 500
        batch_count = 1 + int(len(suspect_rows) * row_bytes // self.executor.budget.cache_bytes)
        batch_indices = label_indices[suspect_rows] % batch_count
        batch_outliers = [
            self._remove_outliers(suspect_rows[batch_indices == batch_index], null_model)
            for batch_index in range(batch_count)
        ]
        return LabelOutliers(*map(np.concatenate, zip(*batch_outliers, strict=True)))

    def find_duplicate_identities(self) -> tuple[Array, Array]:
        """Return the pairs of class indices that are probably one identity, of shape (n_pairs, 2), and their scores."""
        class_indices = np.arange(len(self.identity_sums.counts))
        candidate_indices, scores, candidate_norms = self._find_best_candidates(None, class_indices)
        norm_products = candidate_norms * self.identity_sums.compute_mean_norms()
        null_model = GumbelNullModel.from_scores(scores, norm_products)
        match_mask = null_model.is_significant(scores, norm_products, return_period=len(class_indices))
        pairs = np.sort([class_indices[match_mask], candidate_indices[match_mask]], axis=0).T
        unique_pairs, first_indices = np.unique(pairs, axis=0, return_index=True)
        return unique_pairs, scores[match_mask][first_indices]

    def _remove_outliers(self, suspect_rows: Array, null_model: GumbelNullModel) -> LabelOutliers:
        """Return the outliers among ``suspect_rows``, and subtract them from ``identity_sums``."""
        identity_sums = self.identity_sums
        score_std = self.normalizer.mated_score_std
        block = self._read_embeddings(suspect_rows)
        label_indices = self.labels.indices[suspect_rows]
        candidate_indices, candidate_scores, candidate_norms = self._find_best_candidates(block, label_indices)
        match_mask = null_model.is_significant(candidate_scores, candidate_norms, return_period=5)
        strong_match_mask = null_model.is_significant(candidate_scores, candidate_norms, return_period=100)

        # A row is an outlier if another identity beats its mated score by a margin, or if that score is very low.
        candidate_margin = max(_MIN_CANDIDATE_MARGIN, 1.5 * score_std)
        candidate_thresholds = np.where(match_mask, candidate_scores - candidate_margin, -np.inf)
        thresholds = np.maximum(candidate_thresholds, min(_MAX_UNMATCHED_OUTLIER_SCORE, 1 - 4 * score_std))
        corroborated_mask = np.fromiter(map(self.is_label_corroborated, suspect_rows), bool) & ~strong_match_mask
        corroborated_counts = np.bincount(label_indices[corroborated_mask], minlength=len(identity_sums.counts))
        ambiguous_mask = ~strong_match_mask & (corroborated_counts[label_indices] != 1)
        penalties = np.where(match_mask, candidate_scores, 0) - corroborated_mask

        mated_scores = np.zeros(len(suspect_rows))
        outlier_mask = np.zeros(len(suspect_rows), bool)
        undecided_mask = np.zeros(len(suspect_rows), bool)
        # A mislabeled row lowers the scores of its identity's correct rows. Each round therefore removes only the worst
        # rows of each identity, one plus 5% of its count, and then scores the others again.
        pending = np.arange(len(suspect_rows))
        while len(pending):
            mated_cosines = identity_sums.compute_mated_cosines(block[pending], label_indices[pending])
            mated_scores[pending] = self.normalizer.normalize_scores(mated_cosines)
            pending = pending[mated_scores[pending] < thresholds[pending]]
            pending = pending[np.lexsort((mated_scores[pending] - penalties[pending], label_indices[pending]))]
            pending_labels = label_indices[pending]
            ranks_within_class = np.arange(len(pending)) - np.searchsorted(pending_labels, pending_labels)
            removal_mask = ranks_within_class <= identity_sums.counts[pending_labels] // 20
            removed = pending[removal_mask]
            pending = pending[~removal_mask]
            outlier_mask[removed] = True
            undecided_mask[removed] = ambiguous_mask[removed] & (identity_sums.counts[label_indices[removed]] == 2)
            identity_sums.add(block[removed], label_indices[removed], sign=-1)
        return LabelOutliers(
            row_indices=suspect_rows[outlier_mask],
            mated_scores=mated_scores[outlier_mask],
            candidate_indices=np.where(match_mask, candidate_indices, -1)[outlier_mask],
            candidate_scores=candidate_scores[outlier_mask],
            undecided_mask=undecided_mask[outlier_mask],
        )

    def _read_embeddings(self, row_indices: Array) -> Array:
        return self.executor.load_array(self.embeddings.take_rows(row_indices), "Reading doubtful photos")

    def _find_best_candidates(self, queries: Array | None, label_indices: Array) -> tuple[Array, Array, Array]:
        """Return the class index, score and mean norm of the best identity for each query, other than its label.

        If ``queries`` is None, they are the means of all identities.
        """
        means = self.identity_sums.compute_means()
        candidate_indices, cosines = find_nearest_identities(
            means if queries is None else queries, label_indices, means
        )
        scores = self.normalizer.normalize_scores(cosines)
        return candidate_indices, scores, self.identity_sums.compute_mean_norms()[candidate_indices]
