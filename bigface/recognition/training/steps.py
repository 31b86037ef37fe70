"""Estimates of the memory and the passes of each training step. A dry run prints the steps' names."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bigface.execution.class_sums import estimate_class_sums_bytes, estimate_class_sums_cost
from bigface.execution.costs import CostEstimate
from bigface.execution.executor import Executor
from bigface.execution.labels import EncodedLabels
from bigface.execution.lazy_matrix import LazyMatrix, as_lazy_matrix
from bigface.recognition.calibration_folds import estimate_search_requirement
from bigface.recognition.feature_dataset import FeatureDataset
from bigface.recognition.gallery import get_shard_bytes
from bigface.recognition.gallery_shards import can_fit_in_memory
from bigface.recognition.training.fitting import FitPlan
from bigface.recognition.training.holdouts import Holdouts
from bigface.recognition.training.training_config import TrainingConfig
from bigface.recognition.training.tuning import estimate_tuning_bytes
from bigface.search.shards import RESIDENT_SIZE_FACTOR

# While a gallery is built, a shard exists as its input blocks, their concatenation and its private copy.
_SHARD_COPY_COUNT = 3


class StepEstimate(NamedTuple):
    name: str
    peak_bytes: float
    """The minimum memory in which the step can run, including what earlier steps retain."""
    pass_count: int
    """An upper bound of the number of passes over the samples."""


class FeatureCacheStep(NamedTuple):
    """A step that reads the features once, so that later steps need not read the samples."""

    step: StepEstimate
    resident_bytes: float
    """The memory that the step retains."""
    features: list[LazyMatrix]
    """Placeholders with the shape and dtype of the cached features."""


def estimate_metadata_bytes(samples: FeatureDataset, labels: EncodedLabels, config: TrainingConfig) -> float:
    """Return the memory of the labels and file names, the gallery's copy of them, and each class's key and size."""
    file_name_bytes = samples.estimate_file_name_bytes(in_gallery=config.keeps_features or not config.uses_centroids)
    return labels.nbytes + file_name_bytes + labels.classes.nbytes + 32 * len(labels.classes)


def estimate_tuning_step(features: Sequence[LazyMatrix], row_count: int, executor: Executor) -> StepEstimate:
    tuning_bytes = estimate_tuning_bytes(row_count, [matrix.feature_count for matrix in features])
    streaming_bytes = max(map(executor.estimate_streaming_bytes, features))
    return StepEstimate("Choose settings on a sample", tuning_bytes + streaming_bytes, pass_count=len(features))


def plan_feature_gallery(features: Sequence[LazyMatrix], executor: Executor) -> FeatureCacheStep:
    """Plan the step that copies ``features`` into the gallery, for a configuration that `keeps_features`."""
    row_count = len(features[0])
    feature_count = sum(matrix.feature_count for matrix in features)
    dtype = np.result_type(*(matrix.dtype for matrix in features))
    resident_bytes = _estimate_gallery_bytes(_make_placeholder(row_count, feature_count, dtype), executor)
    streaming_bytes = sum(map(executor.estimate_streaming_bytes, features))
    peak_bytes = resident_bytes + streaming_bytes + _SHARD_COPY_COUNT * get_shard_bytes(executor)
    step = StepEstimate("Keep each photo's features", peak_bytes, pass_count=len(features))
    placeholders = [_make_placeholder(row_count, matrix.feature_count, dtype) for matrix in features]
    return FeatureCacheStep(step, resident_bytes, placeholders)


def plan_feature_cache(features: LazyMatrix, executor: Executor) -> FeatureCacheStep:
    """Plan the step that loads ``features`` into memory for the duration of training."""
    peak_bytes = features.nbytes + executor.estimate_streaming_bytes(features)
    step = StepEstimate("Hold the features", peak_bytes, pass_count=1)
    if features.sparse:
        return FeatureCacheStep(step, features.nbytes, [features])
    placeholder = _make_placeholder(len(features), features.feature_count, features.dtype)
    return FeatureCacheStep(step, features.nbytes, [placeholder])


def estimate_training_steps(
    config: TrainingConfig,
    features: Sequence[LazyMatrix],
    labels: EncodedLabels,
    holdouts: Holdouts,
    executor: Executor,
) -> tuple[list[StepEstimate], FitPlan]:
    """Estimate fitting, calibration and embedding the gallery, with passes counted over ``features``.

    Returns the steps, and the `FitPlan` of the main feature.
    """
    fit_plans = []
    costs = {}
    resident_bytes = 0.0
    for feature_config, matrix in zip(config.feature_configs, features, strict=True):
        fit_executor = executor.with_reserved_bytes(resident_bytes)
        fit_plan = FitPlan.from_method(feature_config.method, matrix, labels, holdouts, fit_executor)
        fit_plans.append(fit_plan)
        method_name = type(fit_plan.method).__name__ if fit_plan.method else "nothing"
        step_name = f"Fit {method_name} to {feature_config.name}"
        costs[step_name] = fit_plan.estimate_cost().with_resident_bytes(resident_bytes)
        resident_bytes += fit_plan.resident_bytes
    main_plan = fit_plans[0]
    dimension = sum(fit_plan.max_dimension for fit_plan in fit_plans)
    encoder_bytes = sum(fit_plan.projection_bytes for fit_plan in fit_plans)

    # The folds search, and the gallery embeds, the features of each image or the mean of each class.
    gallery_features = features[0]
    passes_per_search = 1
    if config.uses_centroids:
        feature_count = sum(matrix.feature_count for matrix in features)
        gallery_features = _make_placeholder(len(labels.classes), feature_count, np.dtype(float))
        passes_per_search = 0
        if config.keeps_features:
            resident_bytes += gallery_features.nbytes
        elif not main_plan.gathers_moments:
            class_sums_cost = estimate_class_sums_cost(main_plan.problem)
            costs["Sum each person's features"] = class_sums_cost.with_resident_bytes(resident_bytes)
            resident_bytes += estimate_class_sums_bytes(main_plan.problem)

    if holdouts.folds:
        fold_count = len(holdouts.folds)
        concurrent_count = count_concurrent_folds(config, holdouts)
        max_fold_probes = max(len(holdout.non_mated_rows) + len(holdout.mated_rows) for holdout in holdouts.folds)
        probe_count = concurrent_count * max_fold_probes
        fold_encoder_bytes = concurrent_count * encoder_bytes
        requirement = estimate_search_requirement(gallery_features, probe_count, dimension, fold_encoder_bytes)
        search_bytes = executor.add_read_requirement(gallery_features, requirement).estimate_min_bytes()
        refit_costs = [fit_plan.estimate_fold_cost() for fit_plan in fit_plans]
        refit_bytes = max(cost.memory_bytes for cost in refit_costs) + fold_encoder_bytes
        refit_passes = fold_count * sum(cost.pass_count for cost in refit_costs)
        search_passes = passes_per_search * fold_count // concurrent_count
        peak_bytes = resident_bytes + max(search_bytes, refit_bytes)
        costs["Try on held-out photos"] = CostEstimate(peak_bytes, refit_passes + search_passes)
        if not config.is_full_rank:  # The calibration retains the folds.
            resident_bytes += fold_encoder_bytes + 4 * probe_count * dimension

    if not config.keeps_features:
        embeddings = gallery_features.map_blocks(np.asarray, dimension, np.float32, encoder_bytes)
        embedding_bytes = (
            _estimate_gallery_bytes(embeddings, executor)
            + executor.estimate_streaming_bytes(embeddings)
            + _SHARD_COPY_COUNT * get_shard_bytes(executor)
        )
        costs["Embed the gallery"] = CostEstimate(resident_bytes + embedding_bytes, passes_per_search)
    return [StepEstimate(name, cost.memory_bytes, cost.pass_count) for name, cost in costs.items()], main_plan


def count_concurrent_folds(config: TrainingConfig, holdouts: Holdouts) -> int:
    """Return how many folds share a search pass: all, unless each has a d x d matrix and a pass is cheap."""
    is_pass_cheap = config.keeps_features or config.uses_centroids
    return 1 if config.is_full_rank and is_pass_cheap else max(1, len(holdouts.folds))


def _make_placeholder(row_count: int, feature_count: int, dtype: np.dtype) -> LazyMatrix:
    """Return a matrix that is planned like one in memory, but allocates none."""
    return as_lazy_matrix(np.broadcast_to(np.zeros((), dtype), (row_count, feature_count)))


def _estimate_gallery_bytes(matrix: LazyMatrix, executor: Executor) -> float:
    """Return the resident memory of a gallery of ``matrix``, which is 0 if it is spilled to disk."""
    return RESIDENT_SIZE_FACTOR * matrix.nbytes if can_fit_in_memory(matrix.nbytes, executor) else 0
