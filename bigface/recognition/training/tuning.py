"""Choosing the fusion weights, the shrinkage and the matching rule by cross-validation on a sample."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from sklearn.base import clone

from bigface.estimators.whitening import Whitening, compute_retained_fraction, shrink_mean
from bigface.execution.labels import EncodedLabels
from bigface.linalg.blocks import Array
from bigface.linalg.near_duplicates import group_near_duplicates
from bigface.linalg.norms import compute_squared_norms, replace_zero_norms
from bigface.linalg.rank import compute_range_eigenpairs
from bigface.linalg.threads import limit_blas_threads
from bigface.recognition.training.holdouts import FOLD_COUNT, assign_folds, select_distinct_rows
from bigface.recognition.training.training_config import FeatureConfig, TrainingConfig

MAX_TUNING_ROWS = 640

# Multiples of the default shrinkage. The last disables whitening in effect, which gives the plain cosine.
_SHRINKAGE_FACTORS = (0.01, 0.1, 0.3, 3.0, 1000.0)
# A candidate must reduce the mean loss by this many standard errors.
_MIN_Z_SCORE = 2.0
_MIN_IDENTITY_COUNT = 3
# Below this, the groups of an identity are unrelated clusters rather than bursts, and only rows can rank settings.
_MIN_GROUPED_ACCURACY = 0.2
_EIGENVALUE_TOLERANCE = 1e-5


class _Hyperparameters(NamedTuple):
    weights: tuple[float, ...]
    shrinkage_factor: float = 1.0
    uses_nearest: bool = False


def estimate_tuning_bytes(row_count: int, feature_counts: Sequence[int]) -> float:
    """Return the memory of the sample, of copies of its largest feature, and of each fold's square matrices."""
    square_matrix_count = 4 + FOLD_COUNT * len(feature_counts)
    return row_count * (4 * sum(feature_counts) + 32 * max(feature_counts) + 8 * row_count * square_matrix_count)


def tune_config(config: TrainingConfig, feature_blocks: Sequence[Array], labels: EncodedLabels) -> TrainingConfig:
    """Return ``config`` with its search space resolved. A feature whose weight becomes 0 is dropped.

    ``feature_blocks`` has an array of shape (n_rows, n_features) for each feature, with the rows grouped by class.
    A default is replaced only if the improvement is significant, since most samples are too small to show one.
    Identities have equal weight, and a group of near-duplicates is represented by its first row.
    """
    search_space = config.search_space
    assert search_space
    default_weights = tuple(feature_config.weight for feature_config in config.feature_configs)
    best = _Hyperparameters(default_weights, uses_nearest=not config.uses_centroids)
    if len(labels.classes) >= _MIN_IDENTITY_COUNT:
        with limit_blas_threads(1):
            validator = _create_cross_validator(config, feature_blocks, labels, best)
            if validator:
                factors = _SHRINKAGE_FACTORS if search_space.tunes_shrinkage else ()
                best = validator.select_best(best, [best._replace(weights=weights) for weights in search_space.weights])
                best = validator.select_best(best, [best._replace(shrinkage_factor=factor) for factor in factors])
                if search_space.allows_nearest:
                    best = validator.select_best(best, [best._replace(uses_nearest=True)])

    feature_configs = []
    for feature_config, weight in zip(config.feature_configs, best.weights, strict=True):
        if weight:
            shrinkage = _get_shrinkage(feature_config) * best.shrinkage_factor
            method = clone(feature_config.method).set_params(shrinkage=shrinkage)
            feature_configs.append(FeatureConfig(feature_config.name, method, weight))
    match = "nearest" if best.uses_nearest and search_space.allows_nearest else config.match
    return replace(config, feature_configs=tuple(feature_configs), match=match, search_space=None)


def _create_cross_validator(
    config: TrainingConfig, feature_blocks: Sequence[Array], labels: EncodedLabels, defaults: _Hyperparameters
) -> "_CrossValidator | None":
    """Cross-validate on one row of each group of near-duplicates. Return None if too few identities have two groups."""
    row_indices, _ = select_distinct_rows(labels, group_near_duplicates(feature_blocks[0], labels.indices))
    if len(row_indices) < len(labels):
        distinct_labels = labels.take_rows(row_indices)
        if len(distinct_labels.classes) < _MIN_IDENTITY_COUNT:
            return None
        validator = _CrossValidator(config, [block[row_indices] for block in feature_blocks], distinct_labels)
        if validator.compute_accuracy(defaults) >= _MIN_GROUPED_ACCURACY:
            return validator
    return _CrossValidator(config, feature_blocks, labels)


def _get_shrinkage(feature_config: FeatureConfig) -> float:
    assert isinstance(feature_config.method, Whitening)
    return feature_config.method.shrinkage


class _CrossValidator:
    """Closed-set identification on `FOLD_COUNT` folds of a sample whose rows are grouped by class."""

    def __init__(self, config: TrainingConfig, feature_blocks: Sequence[Array], labels: EncodedLabels) -> None:
        label_indices = labels.indices
        fold_indices = assign_folds(label_indices, labels.rank_within_class())
        probe_masks = [fold_indices == fold_index for fold_index in np.unique(fold_indices)]
        self.default_shrinkages = [_get_shrinkage(feature_config) for feature_config in config.feature_configs]
        self.probe_classes = np.concatenate([label_indices[mask] for mask in probe_masks])
        self.probe_weights = 1 / np.bincount(label_indices)[self.probe_classes] / (label_indices.max() + 1)
        self.class_starts = [np.flatnonzero(np.diff(label_indices[~mask], prepend=-1)) for mask in probe_masks]
        self.folds = [
            [_TuningFold.from_split(block, label_indices, mask) for block in feature_blocks] for mask in probe_masks
        ]

    def select_best(self, current: _Hyperparameters, candidates: Iterable[_Hyperparameters]) -> _Hyperparameters:
        """Return the candidate with the lowest loss of those significantly better than ``current``, or ``current``."""
        current_losses = self._compute_losses(current)
        significant_gains = {}
        for candidate in candidates:
            gains = current_losses - self._compute_losses(candidate)
            mean_gain = self.probe_weights @ gains
            standard_error = np.linalg.norm(self.probe_weights * (gains - mean_gain))
            if mean_gain > _MIN_Z_SCORE * standard_error:
                significant_gains[candidate] = mean_gain
        return max(significant_gains, key=significant_gains.__getitem__, default=current)

    def compute_accuracy(self, hyperparameters: _Hyperparameters) -> float:
        """Return the rank-1 accuracy, with equal weight for each identity."""
        return float(self.probe_weights @ (self._compute_losses(hyperparameters) < 1))

    def _compute_losses(self, hyperparameters: _Hyperparameters) -> Array:
        """Return each probe's ramp loss: 0 for a large margin, 1 for a tie, and at most 2, as it may be mislabeled."""
        scores = np.concatenate(
            [self._score_fold(fold_index, hyperparameters) for fold_index in range(len(self.folds))]
        )
        mated_indices = np.arange(len(scores)), self.probe_classes
        margins = scores[mated_indices]
        scores[mated_indices] = -np.inf
        margins -= scores.max(axis=1)
        margin_unit = np.median(np.abs(margins)) / 2 or 1
        return np.clip(1 - margins / margin_unit, 0, 2)

    def _score_fold(self, fold_index: int, hyperparameters: _Hyperparameters) -> Array:
        """Return the fused scores of one fold, of shape (n_probes, n_classes)."""
        weights, shrinkage_factor, uses_nearest = hyperparameters
        weighted_cosines = [
            weight * fold.compute_cosines(shrinkage * shrinkage_factor, uses_nearest)
            for fold, shrinkage, weight in zip(self.folds[fold_index], self.default_shrinkages, weights, strict=True)
            if weight
        ]
        scores = np.sum(weighted_cosines, axis=0)
        return np.maximum.reduceat(scores, self.class_starts[fold_index], axis=1) if uses_nearest else scores


class _ProjectedRows(NamedTuple):
    squared_norms: Array
    coordinates: Array
    """The coordinates along the eigenvectors of the within-class scatter, which are all that whitening changes."""
    probe_products: Array
    """The inner products with the probes, of shape (n_probes, n_rows)."""

    def compute_whitened_norms(self, removed_fractions: Array) -> Array:
        """Return the norms after whitening removes these fractions of the squared coordinates. None is zero."""
        squared_norms = self.squared_norms - self.coordinates**2 @ removed_fractions
        return replace_zero_norms(np.sqrt(np.maximum(squared_norms, 0)))


@dataclass(frozen=True)
class _TuningFold:
    """One feature of one fold, in a form from which the scores at any shrinkage follow without another fit."""

    eigenvalues: Array
    """The nonzero eigenvalues of the within-class scatter."""
    mean_eigenvalue: float
    probes: _ProjectedRows
    gallery: _ProjectedRows
    centroids: _ProjectedRows

    @classmethod
    def from_split(cls, block: Array, label_indices: Array, probe_mask: Array) -> "_TuningFold":
        """Split ``block``, whose rows are grouped by class, into the probes in ``probe_mask`` and a gallery."""
        _, class_starts, class_sizes = np.unique(label_indices[~probe_mask], return_index=True, return_counts=True)
        mean = np.mean(np.add.reduceat(block[~probe_mask], class_starts, dtype=float) / class_sizes[:, None], axis=0)
        centered = block - mean
        scale = float(np.abs(centered).max()) or 1.0
        gallery = (centered[~probe_mask] / scale).astype(np.float32)
        probes = (centered[probe_mask] / scale).astype(np.float32)
        centroids = np.add.reduceat(gallery, class_starts) / class_sizes[:, None].astype(np.float32)
        residuals = gallery - np.repeat(centroids, class_sizes, axis=0)
        eigenvalues, eigenvectors = _compute_within_eigenpairs(residuals)
        between_variance = float(compute_squared_norms(centroids).mean())
        # `Whitening` subtracts the shrunk mean, so the difference from the full mean is added back.
        offset = (mean / scale - shrink_mean(mean / scale, between_variance, len(class_sizes))).astype(np.float32)

        def project_rows(rows: Array) -> _ProjectedRows:
            shifted = rows + offset
            return _ProjectedRows(compute_squared_norms(shifted), shifted @ eigenvectors, (probes + offset) @ shifted.T)

        mean_eigenvalue = float(eigenvalues.sum()) / block.shape[1]
        return cls(eigenvalues, mean_eigenvalue, project_rows(probes), project_rows(gallery), project_rows(centroids))

    def compute_cosines(self, shrinkage: float, uses_nearest: bool) -> Array:
        """Return the whitened cosines of the probes with each gallery row or, unless ``uses_nearest``, centroid."""
        retained_fractions = compute_retained_fraction(self.eigenvalues, shrinkage * self.mean_eigenvalue)
        removed_fractions = (1 - retained_fractions).astype(np.float32)
        targets = self.gallery if uses_nearest else self.centroids
        probe_norms = self.probes.compute_whitened_norms(removed_fractions)
        target_norms = targets.compute_whitened_norms(removed_fractions)
        products = targets.probe_products - self.probes.coordinates * removed_fractions @ targets.coordinates.T
        return products / probe_norms[:, None] / target_norms


def _compute_within_eigenpairs(residuals: Array) -> tuple[Array, Array]:
    """Return the nonzero eigenpairs of ``residuals.T @ residuals``, from the smaller of the two Gram matrices."""
    if len(residuals) >= residuals.shape[1]:
        return compute_range_eigenpairs(residuals.T @ residuals, _EIGENVALUE_TOLERANCE)
    eigenvalues, dual_vectors = compute_range_eigenpairs(residuals @ residuals.T, _EIGENVALUE_TOLERANCE)
    return eigenvalues, residuals.T @ (dual_vectors / np.sqrt(eigenvalues))
