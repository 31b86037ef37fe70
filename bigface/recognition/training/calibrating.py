"""Building a model's `Calibration` and `Evidence` from the scores of its folds."""

import math

import numpy as np

from bigface.execution.labels import EncodedLabels
from bigface.linalg.blocks import Array
from bigface.photos import features
from bigface.recognition.calibration import Calibration
from bigface.recognition.results import Evidence, LabelIssue
from bigface.recognition.score_distribution import Prior
from bigface.recognition.training.fold_scores import FoldScores
from bigface.recognition.training.plan import TrainingPlan, has_builtin_network
from bigface.search.metrics import Metric

# Prior scales of non-mated scores. The built-in network's is about 0.09 on LFW, and larger on small crops.
_BUILTIN_SCALE = 0.11
_EMBEDDING_SCALE = 0.12
_SMALL_CROP_SCALE = 0.135
_IMAGE_SCALE = 0.115
# Features of images add these, divided by the images of an identity and by the pairs of identities: shared lighting
# and pose average out over the former, and the error of the mean over the latter.
_SINGLE_IMAGE_SCALE = 0.075
_SINGLE_PAIR_SCALE = 0.025
# Beside an identity with many images, the lighting of one with few is most of that error.
_IMBALANCE_SCALE = 0.07
# The mean cosine between the built-in network's descriptors of different identities, before centering.
_BUILTIN_LOCATION = 0.1
# An embedding's median mated cosine, up to `_MAX_MATED_COSINE`, is assumed to be at most this many scales above 0.
_MAX_SEPARATION = 7.5
_MAX_MATED_COSINE = 0.9
# In fewer dimensions of a truncating projection, non-mated probes are as close to an identity as its own images are.
MIN_PROJECTED_DIMENSION = 4
# Such a projection draws unknown identities together by an amount that only held-out pairs of them can show.
_MIN_PROJECTED_PAIRS = 5
_MAX_PAIR_SHIFT = 0.2


def build_calibration(fold_scores: FoldScores, plan: TrainingPlan, metric: Metric, dimension: int) -> Calibration:
    """Combine the non-mated scores with a prior. ``dimension`` is that of the model's embeddings."""
    if not plan.calibrates:
        return Calibration.without_scores(metric)
    non_mated_mask = fold_scores.non_mated_mask
    identity_count = len(plan.labels.classes)
    class_counts = [len(holdout.non_mated_classes) for holdout in plan.holdouts.folds]
    held_out_counts = [count for count in class_counts if count]
    mated_score = _compute_median_mated_score(fold_scores)
    perfect_score = float(metric.score_pairs(np.ones((1, 1)), np.ones((1, 1)))[0])
    prior = _choose_prior(fold_scores, plan, metric, dimension, mated_score)
    return Calibration(
        metric,
        probe_keys=fold_scores.probe_keys[non_mated_mask],
        candidate_keys=fold_scores.candidate_keys[non_mated_mask],
        candidate_scores=fold_scores.candidate_scores[non_mated_mask],
        probe_weights=_compute_probe_weights(fold_scores.probe_keys[non_mated_mask]),
        pair_scores=fold_scores.pairs.scores,
        identity_count=identity_count,
        held_out_identity_count=float(np.mean(held_out_counts or [0])),
        median_mated_score=perfect_score if mated_score is None else mated_score,
        identity_pair_count=min(fold_scores.pairs.identity_pair_count, math.comb(identity_count, 2)),
        prior=prior,
        pair_prior=_choose_pair_prior(prior, fold_scores, plan, metric),
        folds=fold_scores.retained_folds,
    )


def _compute_probe_weights(probe_keys: Array) -> Array:
    """Return a weight for each probe, such that those of one identity sum to 1."""
    _, inverse, counts = np.unique(probe_keys, return_inverse=True, return_counts=True)
    return 1 / counts[inverse]


def _compute_median_mated_score(fold_scores: FoldScores) -> float | None:
    """Return the median with equal weight for each identity, or None if it is undefined or infinite."""
    mated_mask = ~fold_scores.non_mated_mask
    scores = fold_scores.true_identity_scores[mated_mask]
    if not len(scores):
        return None
    weights = _compute_probe_weights(fold_scores.probe_keys[mated_mask])
    median = np.quantile(scores, 0.5, weights=weights, method="inverted_cdf")
    return float(median) if np.isfinite(median) else None


def _choose_prior(
    fold_scores: FoldScores, plan: TrainingPlan, metric: Metric, dimension: int, mated_score: float | None
) -> Prior | None:
    """Return the prior for identification, or None if the model's non-mated scores cannot be predicted."""
    config = plan.config
    has_non_mated_probes = fold_scores.non_mated_mask.any()
    if not config.is_full_rank and (fold_scores.min_dimension < MIN_PROJECTED_DIMENSION or not has_non_mated_probes):
        return None

    matrix = plan.samples.matrix
    is_builtin = _uses_builtin_network(plan)
    is_image = config.feature_names[0] != "network" and (features.is_image_shape(matrix.shape) or matrix.is_dense_uint8)
    mated_cosine = mated_score if metric.is_scale_invariant and config.is_full_rank else None
    scale = _compute_image_scale(plan.labels) if is_image else _compute_embedding_scale(plan, is_builtin, mated_cosine)
    scale = max(scale, dimension**-0.5)

    if metric.is_scale_invariant:
        if _is_mean_subtracted(plan):
            return Prior(scale, 0.0, is_centered=not is_image)
        if is_builtin:
            return Prior(scale, _BUILTIN_LOCATION)
        if has_non_mated_probes:
            return Prior(scale, 0.0)  # The mean cosine of independent vectors is not negative.
    if has_non_mated_probes:
        return Prior(scale, None)
    if not len(fold_scores.pairs.scores):
        return None
    # One pair of identities gives the location, with a standard error of one scale.
    location = float(np.median(metric.to_normal_scale(fold_scores.pairs.scores)))
    if metric.is_scale_invariant:
        location = max(location, 0)
    return Prior(scale, location + scale)


def _choose_pair_prior(
    prior: Prior | None, fold_scores: FoldScores, plan: TrainingPlan, metric: Metric
) -> Prior | None:
    """Adapt the identification ``prior`` to verification, or return None if pair scores cannot be predicted."""
    if prior is None or not (plan.config.is_full_rank or fold_scores.pairs.identity_pair_count >= _MIN_PROJECTED_PAIRS):
        return None
    if not (metric.is_scale_invariant and _is_mean_subtracted(plan)):
        return prior
    # Two probes of unknown identities share the error of the mean, which raises their cosine by up to 1 / (N + 1).
    max_shift = _BUILTIN_LOCATION if _uses_builtin_network(plan) else _MAX_PAIR_SHIFT
    return prior._replace(min_location=min(1 / (len(plan.labels.classes) + 1), max_shift))


def _is_mean_subtracted(plan: TrainingPlan) -> bool:
    feature_configs = plan.config.feature_configs
    return len(plan.labels.classes) > 1 and all(feature_config.method for feature_config in feature_configs)


def _uses_builtin_network(plan: TrainingPlan) -> bool:
    return plan.config.feature_names[0] == "network" and has_builtin_network(plan.samples)


def _compute_embedding_scale(plan: TrainingPlan, is_builtin: bool, mated_cosine: float | None) -> float:
    """Return the prior scale for descriptors and other vectors."""
    scale = _BUILTIN_SCALE if is_builtin else _EMBEDDING_SCALE
    preprocessor = plan.samples.preprocessor
    if preprocessor is not None and preprocessor.fitted_image_size:
        scale = _SMALL_CROP_SCALE
    # Networks and cameras that give high mated scores give widely spread non-mated scores too.
    mated_scale = math.atanh(np.clip(mated_cosine or 0, 0, _MAX_MATED_COSINE)) / _MAX_SEPARATION
    multi_image_fraction = float(np.mean(plan.labels.count_rows_per_class() > 1))
    return scale + max(0, mated_scale - scale) * multi_image_fraction


def _compute_image_scale(labels: EncodedLabels) -> float:
    """Return the prior scale for features that are computed from pixels."""
    inverse_class_sizes = 1 / labels.count_rows_per_class()
    other_class_count = max(1, len(labels.classes) - 1)
    image_term = _SINGLE_IMAGE_SCALE * inverse_class_sizes.mean()
    pair_term = _SINGLE_PAIR_SCALE / math.comb(other_class_count + 1, 2)
    imbalance_term = _IMBALANCE_SCALE * np.ptp(inverse_class_sizes) / other_class_count
    return float(_IMAGE_SCALE + image_term + pair_term + imbalance_term)


def build_evidence(
    fold_scores: FoldScores, plan: TrainingPlan, calibration: Calibration, threshold: float | None
) -> Evidence | None:
    """Return the rank-1 accuracy and the TPIR at ``threshold`` of the mated probes, or None if there are none."""
    mated_mask = ~fold_scores.non_mated_mask
    if not mated_mask.any():
        return None
    correct_mask = (fold_scores.candidate_keys[:, 0] == fold_scores.probe_keys)[mated_mask]
    tpir = None
    if threshold is not None and math.isfinite(threshold):
        accepted_mask = fold_scores.candidate_scores[mated_mask, 0] > threshold
        tpir = float(np.mean(correct_mask & accepted_mask))
    label_issues = _find_label_issues(fold_scores, plan, calibration.outlier_score_cutoff)
    return Evidence(int(mated_mask.sum()), float(correct_mask.mean()), tpir, label_issues)


def _find_label_issues(fold_scores: FoldScores, plan: TrainingPlan, score_cutoff: float) -> tuple[LabelIssue, ...]:
    """Return the probes that match another identity with a score above ``score_cutoff``, highest score first."""
    probe_rows = fold_scores.probe_rows
    probe_keys = fold_scores.probe_keys
    best_keys = fold_scores.candidate_keys[:, 0]
    best_scores = fold_scores.candidate_scores[:, 0]
    eligible_mask = ~fold_scores.non_mated_mask
    # A non-mated probe may be matching a mislabeled gallery image, unless that is averaged into a centroid.
    if plan.config.uses_centroids:
        eligible_mask |= ~np.isin(probe_rows, probe_rows[eligible_mask])
    issue_indices = np.flatnonzero(eligible_mask & (best_keys != probe_keys) & (best_scores > score_cutoff))
    issue_indices = issue_indices[np.argsort(-best_scores[issue_indices], kind="stable")]

    label_keys = plan.labels.hash_classes()
    class_mask = np.isin(label_keys, [probe_keys[issue_indices], best_keys[issue_indices]])
    labels_by_key = dict(zip(label_keys[class_mask].tolist(), plan.labels.classes[class_mask].tolist(), strict=True))
    return tuple(
        LabelIssue(
            image=plan.samples.get_row_name(probe_rows[index]),
            person=labels_by_key[probe_keys[index]],
            looks_like=labels_by_key[best_keys[index]],
        )
        for index in issue_indices
    )
