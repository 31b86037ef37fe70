"""Running the calibration folds, which give the mated and non-mated scores of held-out images."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from bigface.execution.executor import Executor
from bigface.execution.labels import EncodedLabels
from bigface.execution.lazy_matrix import LazyMatrix
from bigface.linalg.blocks import Array, Block, to_dense
from bigface.linalg.near_duplicates import group_near_duplicates
from bigface.photos.features.screening import mask_constant_rows
from bigface.recognition.calibration import NO_IDENTITY_KEY
from bigface.recognition.calibration_folds import (
    CANDIDATE_COUNT,
    CalibrationFold,
    CentroidExclusion,
    GalleryExclusion,
    search_folds,
)
from bigface.recognition.encoder import Encoder
from bigface.recognition.training.holdouts import Holdout, Holdouts
from bigface.recognition.training.plan import TrainingPlan
from bigface.recognition.training.steps import count_concurrent_folds
from bigface.search.metrics import Metric

_MAX_PAIRED_ROWS = 400


class PairScores(NamedTuple):
    """Scores between images of different identities."""

    scores: Array
    identity_pair_count: int


@dataclass(frozen=True)
class FoldScores:
    """The search results of the probes of all folds. Each array has a row for each probe."""

    probe_rows: Array
    """The probe's row index in the training set."""
    probe_keys: Array
    """The label key of its true identity."""
    non_mated_mask: Array
    candidate_keys: Array
    """The label keys of its best identities, best first, of shape (n_probes, CANDIDATE_COUNT)."""
    candidate_scores: Array
    pairs: PairScores
    retained_folds: tuple[CalibrationFold, ...]
    """The value for `Calibration.folds`."""
    min_dimension: int
    """The smallest embedding dimension of the model and of its folds."""

    @property
    def true_identity_scores(self) -> Array:
        """Each probe's score against its true identity, or -inf if that is not among its candidates."""
        true_identity_mask = self.candidate_keys == self.probe_keys[:, None]
        return np.where(true_identity_mask, self.candidate_scores, -np.inf).max(axis=1)


class _PreparedFold(NamedTuple):
    fold: CalibrationFold
    probe_rows: Array
    """The row index of each of the fold's probes, the non-mated ones first."""
    non_mated_count: int


def run_folds(
    plan: TrainingPlan,
    fit_fold_encoder: Callable[[Holdout], Encoder],
    encoder: Encoder,
    sample_block: Block,
    gallery_features: LazyMatrix,
    metric: Metric,
    executor: Executor,
) -> FoldScores:
    """Fit an encoder for each fold, and search the gallery for the fold's probes.

    Parameters
    ----------
    plan : TrainingPlan
    fit_fold_encoder : callable
        Returns the encoder that is fitted without a `Holdout`.
    encoder : Encoder
        The encoder that was fitted to all rows.
    sample_block : array of shape (n_sample_rows, n_features)
        The concatenated features of `Holdouts.sample_rows`.
    gallery_features : LazyMatrix of shape (n_samples, n_features) or (n_identities, n_features)
        The features of every image or, for centroid matching, every class mean.
    metric : Metric
    executor : Executor
    """
    config = plan.config
    labels = plan.labels
    label_keys = labels.hash_classes()
    holdouts = _separate_near_duplicates(plan, encoder, sample_block)

    def get_features(row_indices: Array) -> Block:
        return sample_block[holdouts.locate_in_sample(row_indices)]

    def drop_constant_rows(row_indices: Array) -> Array:
        if gallery_features.sparse:
            return row_indices
        return row_indices[~mask_constant_rows(to_dense(get_features(row_indices)))]

    def prepare_fold(holdout: Holdout) -> _PreparedFold:
        non_mated_rows = drop_constant_rows(holdout.non_mated_rows)
        fold_encoder = fit_fold_encoder(holdout)
        probe_rows = np.append(non_mated_rows, drop_constant_rows(holdout.mated_rows))
        if config.uses_centroids:
            exclusion = _build_centroid_exclusion(plan, holdout, get_features)
        else:
            exclusion = GalleryExclusion(np.append(holdout.excluded_rows, holdout.unsampled_rows))
        probes = fold_encoder(get_features(probe_rows))
        fold = CalibrationFold(fold_encoder, probes, label_keys[holdout.non_mated_classes], exclusion)
        return _PreparedFold(fold, probe_rows, len(non_mated_rows))

    row_keys = label_keys if config.uses_centroids else label_keys[labels.indices]
    retains_folds = not config.is_full_rank or not any(feature.method for feature in config.feature_configs)
    pending_folds = map(prepare_fold, holdouts.folds)
    key_blocks = [np.zeros((0, CANDIDATE_COUNT), np.int64)]
    score_blocks = [np.zeros((0, CANDIDATE_COUNT))]
    row_blocks = [np.zeros(0, int)]
    non_mated_masks = [np.zeros(0, bool)]
    fold_pairs = []
    retained_folds = []
    min_dimension = encoder.dimension
    while batch := list(islice(pending_folds, count_concurrent_folds(config, holdouts))):
        top_k = search_folds([prepared.fold for prepared in batch], gallery_features, row_keys, metric, executor)
        key_blocks.append(top_k["codes"])
        score_blocks.append(top_k["scores"])
        for fold, probe_rows, non_mated_count in batch:
            row_blocks.append(probe_rows)
            non_mated_masks.append(np.arange(len(probe_rows)) < non_mated_count)
            min_dimension = min(min_dimension, fold.encoder.dimension)
            # A projection to c - 1 dimensions scores its training identities differently from unseen ones.
            paired_count = len(probe_rows) if config.is_full_rank else non_mated_count
            paired_labels = labels.take_rows(probe_rows[:paired_count])
            fold_pairs.append(_score_non_mated_pairs(fold.probes[:paired_count], paired_labels, metric))
            if retains_folds and non_mated_count:
                non_mated_probes = fold.probes[:non_mated_count].copy()
                retained_folds.append(CalibrationFold(fold.encoder, non_mated_probes, fold.non_mated_keys))
        del batch, fold  # Release these encoders before the next ones are fitted.

    if plan.calibrates and config.is_full_rank and not any(len(pairs.scores) for pairs in fold_pairs):
        # No fold holds out two identities, so the pairs are taken from the training rows.
        row_indices = drop_constant_rows(holdouts.reference_rows)
        embeddings = encoder(get_features(row_indices))
        fold_pairs = [_score_non_mated_pairs(embeddings, labels.take_rows(row_indices), metric)]
    probe_rows = np.concatenate(row_blocks)
    candidate_scores = np.concatenate(score_blocks)
    return FoldScores(
        probe_rows=probe_rows,
        probe_keys=label_keys[labels.indices[probe_rows]],
        non_mated_mask=np.concatenate(non_mated_masks),
        candidate_keys=np.where(np.isfinite(candidate_scores), np.concatenate(key_blocks), NO_IDENTITY_KEY),
        candidate_scores=candidate_scores,
        pairs=_concatenate_pair_scores(fold_pairs),
        retained_folds=tuple(retained_folds),
        min_dimension=min_dimension,
    )


def _separate_near_duplicates(plan: TrainingPlan, encoder: Encoder, sample_block: Block) -> Holdouts:
    """Return the plan's holdouts with mated probes that have no near-duplicate of the main feature in their gallery."""
    holdouts = plan.holdouts
    if not any(len(holdout.mated_rows) for holdout in holdouts.folds):
        return holdouts
    if len(encoder.projections) > 1:
        sample_block = sample_block[:, : encoder.projections[0].feature_count]
    sample_groups = group_near_duplicates(sample_block, plan.labels.indices[holdouts.sample_rows])
    return holdouts.with_mated_probes(plan.labels, sample_groups)


def _build_centroid_exclusion(
    plan: TrainingPlan, holdout: Holdout, get_features: Callable[[Array], Block]
) -> GalleryExclusion:
    """Subtract the excluded rows from each centroid. For ``sample_only_classes``, average the other sampled rows."""
    label_indices = plan.labels.indices
    sample_rows = plan.holdouts.sample_rows
    excluded_mask = np.isin(sample_rows, holdout.excluded_rows)
    sample_only_mask = np.isin(label_indices[sample_rows], holdout.sample_only_classes)
    row_indices = sample_rows[excluded_mask != sample_only_mask]
    class_indices, inverse, row_counts = np.unique(label_indices[row_indices], return_inverse=True, return_counts=True)
    block = get_features(row_indices)
    sums = np.zeros((len(class_indices), block.shape[1]))
    np.add.at(sums, inverse, to_dense(block).astype(float))
    # With a class size of 0, (size * centroid - sum) / (size - count) is the mean of the summed rows.
    class_sizes = plan.labels.count_rows_per_class()[class_indices]
    class_sizes = np.where(np.isin(class_indices, holdout.sample_only_classes), 0, class_sizes)
    divisors = class_sizes - row_counts
    return CentroidExclusion(class_indices, factors=class_sizes / divisors, offsets=sums / divisors[:, None])


def _score_non_mated_pairs(embeddings: Array, labels: EncodedLabels, metric: Metric) -> PairScores:
    """Score the pairs of rows with different labels. No class contributes more rows than the median class size."""
    if len(labels.classes) < 2:
        return _concatenate_pair_scores([])
    ranks = labels.rank_within_class()
    row_count = min(_MAX_PAIRED_ROWS, np.sum(ranks < np.median(labels.count_rows_per_class())))
    row_indices = np.argsort(ranks, kind="stable")[:row_count]
    label_indices = labels.indices[row_indices]
    embeddings = embeddings[row_indices]
    identity_count = len(np.unique(label_indices))
    scores = metric.score_all_pairs(embeddings, embeddings)[label_indices[:, None] < label_indices]
    return PairScores(scores, identity_count * (identity_count - 1) // 2)


def _concatenate_pair_scores(fold_pairs: list[PairScores]) -> PairScores:
    scores = np.concatenate([np.zeros(0, np.float32), *(pairs.scores for pairs in fold_pairs)])
    return PairScores(scores, sum(pairs.identity_pair_count for pairs in fold_pairs))
