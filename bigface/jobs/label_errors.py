"""The probability that a row is mislabeled, from its scores and from the other rows of its batch.

A row's claimed score compares it with the reference rows of its label, and its impostor score with those of the most
similar other identity, its nearest impostor. Trusted rows give the distributions of both for a correct label. That
hypothesis has heavy tails and the hypothesis of a wrong label has light ones, so that a hard image that resembles no
other identity is not classified as an error.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.special import expit, gammaln, logit

from bigface.linalg.blocks import Array

_DEGREES_OF_FREEDOM = 4
# The prior error rate of a batch, and its weight as a pseudocount of rows.
_BASE_ERROR_RATE = 0.02
_BASE_ROW_COUNT = 5
_QUARANTINED_ERROR_RATE = 0.95
# One image cannot outweigh a batch that is almost entirely mislabeled.
_MIN_LOG_RATIO = -np.log(50)
_ITERATION_COUNT = 20
# The weight of the batch's error rate in the error rate of a label, as a pseudocount of rows.
_BATCH_ROW_COUNT = 3
# Above these rates a batch counts as shuffled. A new identity has no trusted rows that define it.
_SHUFFLED_RATE = 0.85
_SHUFFLED_NEW_IDENTITY_RATE = 0.5
# In a shuffled batch, all rows of a label are suspects if at least this fraction of them is.
_SHUFFLED_LABEL_RATE = 0.25
# An embedding separates unseen identities less well than those that it was fitted to, which the controls cannot show.
# So non-mated scores get a minimum median and deviation, and a new identity's impostor score has less weight.
_MIN_NON_MATED_MEDIAN = 0.0
_MIN_NON_MATED_DEVIATION = 0.1
_DUPLICATE_IDENTITY_WEIGHT = 0.1


class Distribution(NamedTuple):
    """The location and the scale of a distribution of scores."""

    median: float
    deviation: float

    @classmethod
    def from_scores(cls, scores: Array, prior_scores: tuple[float, ...]) -> Self:
        """Estimate by the median and the median absolute deviation of the finite ``scores``.

        ``prior_scores`` are added to the sample, and have an effect only if it is very small.
        """
        scores = np.append(scores[np.isfinite(scores)], prior_scores)
        median = float(np.median(scores))
        variance = (1.48 * np.median(np.abs(scores - median))) ** 2
        prior_weight = len(prior_scores) / len(scores)
        return cls(median, float(np.sqrt((1 - prior_weight) * variance + prior_weight * np.var(prior_scores))))

    def compute_normal_log_density(self, scores: Array) -> Array:
        z_scores = (scores - self.median) / self.deviation
        return -(z_scores**2) / 2 - np.log(self.deviation * np.sqrt(2 * np.pi))

    def compute_student_log_density(self, scores: Array) -> Array:
        dof = _DEGREES_OF_FREEDOM
        constant = gammaln((dof + 1) / 2) - gammaln(dof / 2) - np.log(self.deviation * np.sqrt(dof * np.pi))
        z_scores = (scores - self.median) / self.deviation
        return constant - (dof + 1) / 2 * np.log1p(z_scores**2 / dof)


@dataclass(frozen=True)
class ScoreModel:
    """The distributions of the cosine scores of correctly labeled rows."""

    mated: Distribution
    non_mated: Distribution
    """Against a random other identity."""
    impostor: Distribution
    """Against the most similar other identity."""

    @classmethod
    def from_scores(cls, mated: Array, non_mated: Array, impostor: Array) -> Self:
        median, deviation = Distribution.from_scores(non_mated, (-0.2, 0.0, 0.2))
        return cls(
            Distribution.from_scores(mated, (0.3, 0.6, 0.9)),
            Distribution(max(median, _MIN_NON_MATED_MEDIAN), max(deviation, _MIN_NON_MATED_DEVIATION)),
            Distribution.from_scores(impostor, (-0.1, 0.15, 0.4)),
        )

    def compute_mismatch_evidence(self, claimed_scores: Array) -> Array:
        """Return the log likelihood ratio that rows are not of their label's identity; NaN for a NaN score."""
        scores = np.clip(claimed_scores, self.non_mated.median, max(self.non_mated.median, self.mated.median))
        return self.non_mated.compute_normal_log_density(scores) - self.mated.compute_student_log_density(scores)

    def compute_impostor_evidence(self, impostor_scores: Array) -> Array:
        """Return the log likelihood ratio that rows are of their nearest impostor's identity; -inf for a NaN score."""
        scores = np.clip(impostor_scores, self.impostor.median, max(self.impostor.median, self.mated.median))
        evidence = self.mated.compute_normal_log_density(scores) - self.impostor.compute_student_log_density(scores)
        return np.where(np.isnan(evidence), -np.inf, evidence)

    def compute_log_ratios(
        self, claimed_scores: Array, impostor_scores: Array, label_indices: Array, new_identity_mask: Array
    ) -> Array:
        """Return each row's log likelihood ratio of a wrong label. All arrays have shape (n_rows,).

        A mislabeled row is of an unknown identity or of its nearest impostor, with equal prior probability. Or its
        label duplicates the impostor's identity: then the label's rows are, on average, as similar to their impostors
        as to each other. ``new_identity_mask`` marks the rows whose label has no trusted rows.
        """
        mismatch_evidence = np.where(np.isnan(claimed_scores), -np.inf, self.compute_mismatch_evidence(claimed_scores))
        impostor_evidence = np.where(new_identity_mask, 0, self.compute_impostor_evidence(impostor_scores))
        mislabeled_evidence = mismatch_evidence + np.logaddexp(0, impostor_evidence) - np.log(2)

        mean_claimed_scores = _compute_label_means(claimed_scores, label_indices)
        mean_impostor_scores = _compute_label_means(impostor_scores, label_indices)
        distinct_mask = ~new_identity_mask | (mean_claimed_scores - mean_impostor_scores > self.mated.deviation)
        duplicate_evidence = self.compute_impostor_evidence(mean_impostor_scores) + np.log(_DUPLICATE_IDENTITY_WEIGHT)
        return np.logaddexp(mislabeled_evidence, np.where(distinct_mask, -np.inf, duplicate_evidence))


def _compute_label_means(scores: Array, label_indices: Array) -> Array:
    """Return, for each row, the mean of the finite ``scores`` of its label, or NaN."""
    finite_mask = np.isfinite(scores)
    sums = np.bincount(label_indices, np.where(finite_mask, scores, 0))
    counts = np.bincount(label_indices, finite_mask)
    return (sums / np.where(counts > 0, counts, np.nan))[label_indices]


def select_suspects(
    log_ratios: Array, label_indices: Array, new_identity_mask: Array, quarantined_mask: Array
) -> Array:
    """Return a mask of the rows whose probability of a wrong label exceeds 0.5.

    In a shuffled batch some rows match their label by chance. They are included with the label's other suspects until
    those are corrected.
    """
    suspect_mask = estimate_error_probabilities(log_ratios, label_indices, quarantined_mask) > 0.5
    for batch_mask, max_rate in (
        (quarantined_mask, 0),
        (~quarantined_mask & ~new_identity_mask, _SHUFFLED_RATE),
        (~quarantined_mask & new_identity_mask, _SHUFFLED_NEW_IDENTITY_RATE),
    ):
        batch_suspect_mask = suspect_mask[batch_mask]
        if np.count_nonzero(batch_suspect_mask) > max_rate * len(batch_suspect_mask):
            label_rates = _compute_label_means(batch_suspect_mask, label_indices[batch_mask])
            suspect_mask[batch_mask] |= label_rates >= _SHUFFLED_LABEL_RATE
    return suspect_mask


def estimate_error_probabilities(log_ratios: Array, label_indices: Array, quarantined_mask: Array) -> Array:
    """Return each row's posterior probability of a wrong label.

    Errors come in batches. So a new row's prior is the error rate of the other new rows of its label, shrunk toward
    that of all new rows. The rates are found by expectation maximization. A row in ``quarantined_mask`` has a fixed
    high prior: later batches cannot release it, and it does not count against them.
    """
    log_ratios = np.maximum(log_ratios, _MIN_LOG_RATIO)
    probabilities = expit(log_ratios + logit(_QUARANTINED_ERROR_RATE))
    _, inverse, row_counts = np.unique(label_indices[~quarantined_mask], return_inverse=True, return_counts=True)
    log_ratios = log_ratios[~quarantined_mask]
    posteriors = expit(log_ratios + logit(_BASE_ERROR_RATE))
    for _ in range(_ITERATION_COUNT):
        batch_error_counts = posteriors.sum() - posteriors
        batch_rate = (batch_error_counts + _BASE_ERROR_RATE * _BASE_ROW_COUNT) / (len(posteriors) - 1 + _BASE_ROW_COUNT)
        label_error_counts = np.bincount(inverse, posteriors)[inverse] - posteriors
        label_rate = (label_error_counts + _BATCH_ROW_COUNT * batch_rate) / (row_counts[inverse] - 1 + _BATCH_ROW_COUNT)
        posteriors = expit(log_ratios + logit(label_rate))
    probabilities[~quarantined_mask] = posteriors
    return probabilities
