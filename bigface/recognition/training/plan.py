"""`TrainingPlan`: the steps of a training with their memory and passes, computed before any sample is read."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from bigface.errors import BudgetError, InputError, Parameter
from bigface.execution.budget import INTERPRETER_BYTES, MemoryBudget
from bigface.execution.executor import Executor
from bigface.execution.labels import EncodedLabels
from bigface.execution.lazy_matrix import LazyMatrix
from bigface.linalg.blocks import Array
from bigface.recognition.calibration_folds import CANDIDATE_COUNT
from bigface.recognition.feature_dataset import FeatureDataset
from bigface.recognition.options import RecognizerOptions
from bigface.recognition.training.holdouts import Holdouts, choose_holdouts, choose_tuning_rows
from bigface.recognition.training.steps import (
    FeatureCacheStep,
    StepEstimate,
    estimate_metadata_bytes,
    estimate_training_steps,
    estimate_tuning_step,
    plan_feature_cache,
    plan_feature_gallery,
)
from bigface.recognition.training.training_config import TrainingConfig, list_candidate_configs
from bigface.recognition.training.tuning import MAX_TUNING_ROWS, estimate_tuning_bytes
from bigface.search.shards import estimate_probe_bytes

_CENTROID_MATCHING = Parameter("match", "centre")


@dataclass(frozen=True)
class TrainingPlan:
    """The input of `execute_plan`."""

    samples: FeatureDataset
    labels: EncodedLabels
    config: TrainingConfig
    """The configuration before tuning, which can only make the later steps cheaper."""
    calibrates: bool
    """Whether a threshold is estimated."""
    tuning_rows: Array
    """The row indices on which ``config.search_space`` is searched, grouped by class."""
    holdouts: Holdouts
    caches_features: bool
    """Whether the features are loaded into memory once, instead of being read by each step."""
    solver_name: str | None
    takes_moments: bool
    """Whether precomputed moments of the features can replace a pass."""
    steps: tuple[StepEstimate, ...]
    postpones_gallery: bool = False
    """Whether the model is about to be stored, so that a large gallery is computed only as it is written."""

    @property
    def peak_bytes(self) -> float:
        return max(step.peak_bytes for step in self.steps)

    @property
    def pass_count(self) -> int:
        return sum(step.pass_count for step in self.steps)

    def to_summary(self, budget: MemoryBudget) -> dict[str, Any]:
        """Return the output of a dry run. As in a budget, its sizes include the interpreter and reserved memory."""
        overhead_bytes = INTERPRETER_BYTES + budget.reserved_bytes
        steps = [
            {"step": step.name, "passes": step.pass_count, "memory_bytes": int(step.peak_bytes + overhead_bytes)}
            for step in self.steps
        ]
        return {
            "images": len(self.labels),
            "people": len(self.labels.classes),
            "features": " + ".join(self.config.feature_names),
            "match": self.config.match,
            "route": self.solver_name,
            "passes": self.pass_count,
            "memory_bytes": int(self.peak_bytes + overhead_bytes),
            "budget_bytes": budget.total_bytes,
            "steps": steps,
        }


def plan_training(
    options: RecognizerOptions,
    samples: FeatureDataset,
    labels: EncodedLabels,
    executor: Executor,
    evidence: bool = False,
) -> TrainingPlan:
    """Return the plan of the best configuration that fits the budget, or raise `BudgetError`. No sample is read.

    With ``evidence``, the folds are run to measure accuracy even if ``options.false_accept`` is None.
    """
    if len(labels.classes) < 2 and not has_builtin_network(samples) and options.threshold is None:
        raise InputError(
            f"All the samples are of one class, {labels.classes[0]}. A recognizer needs at least two people, "
            "unless it detects faces with the built-in network or is given ",
            Parameter("threshold"),
            ".",
        )
    *preferred_configs, cheapest_config = list_candidate_configs(options, samples, len(labels.classes))
    calibrates = options.false_accept is not None
    for config in preferred_configs:
        with suppress(BudgetError):
            return plan_config(config, samples, labels, executor, calibrates, evidence)
    return plan_config(cheapest_config, samples, labels, executor, calibrates, evidence)


def has_builtin_network(samples: FeatureDataset) -> bool:
    return samples.preprocessor is not None and samples.preprocessor.uses_builtin_network


def plan_config(
    config: TrainingConfig,
    samples: FeatureDataset,
    labels: EncodedLabels,
    executor: Executor,
    calibrates: bool,
    evidence: bool,
) -> TrainingPlan:
    """Return the plan for ``config``, or raise `BudgetError` if a step does not fit the budget."""
    budget = executor.budget
    metadata_bytes = estimate_metadata_bytes(samples, labels, config)
    operation = f"Holding the labels and file names of {len(labels):,} images"
    budget.require_bytes(metadata_bytes, operation, "use ", _CENTROID_MATCHING)
    executor = executor.with_reserved_bytes(metadata_bytes)
    features = [samples.get_features(name) for name in config.feature_names]
    holdouts = _plan_holdouts(config, features, labels, samples.file_names, executor, calibrates)
    if not (calibrates or evidence):
        holdouts = holdouts.without_folds()

    steps = []
    tuning_rows = np.zeros(0, int)
    if config.search_space:
        tuning_rows = _plan_tuning_rows(features, labels, samples.file_names, executor)
        steps.append(estimate_tuning_step(features, len(tuning_rows), executor))
    cache_step = _plan_cache_step(config, samples, labels, holdouts, executor)
    if cache_step:
        executor = executor.with_reserved_bytes(cache_step.resident_bytes)
        training_steps, fit_plan = estimate_training_steps(config, cache_step.features, labels, holdouts, executor)
        steps.append(cache_step.step)
        for step in training_steps:  # They read the cached features, and so make no pass over the samples.
            steps.append(StepEstimate(step.name, step.peak_bytes + cache_step.resident_bytes, pass_count=0))
    else:
        training_steps, fit_plan = estimate_training_steps(config, features, labels, holdouts, executor)
        steps += training_steps
    steps = [step._replace(peak_bytes=step.peak_bytes + metadata_bytes) for step in steps]

    largest_step = max(steps, key=lambda step: step.peak_bytes)
    operation = f"Training on {fit_plan.problem.format_size()} ({largest_step.name.lower()})"
    budget.require_bytes(largest_step.peak_bytes, operation, "use smaller images or features, or ", _CENTROID_MATCHING)
    return TrainingPlan(
        samples=samples,
        labels=labels,
        config=config,
        calibrates=calibrates,
        tuning_rows=tuning_rows,
        holdouts=holdouts,
        caches_features=cache_step is not None and not config.keeps_features,
        solver_name=fit_plan.solver.name if fit_plan.solver else None,
        takes_moments=fit_plan.solves_from_moments and not config.keeps_features,
        steps=tuple(steps),
    )


def _plan_holdouts(
    config: TrainingConfig,
    features: Sequence[LazyMatrix],
    labels: EncodedLabels,
    file_names: Array | None,
    executor: Executor,
    calibrates: bool,
) -> Holdouts:
    """Choose folds whose sample and probes fit the budget."""
    identity_count = len(labels.classes)
    feature_count = sum(matrix.feature_count for matrix in features)
    dimension = feature_count if config.is_full_rank else min(feature_count, identity_count)
    return choose_holdouts(
        labels,
        file_names,
        # Holding out one of two identities would leave a gallery of one, which is not representative.
        holds_out_identities=calibrates and identity_count > 2,
        uses_all_folds=config.keeps_features,
        max_rows=executor.budget.calibration_bytes / sum(matrix.row_bytes for matrix in features),
        max_probes=executor.budget.probe_bytes / estimate_probe_bytes(dimension, CANDIDATE_COUNT),
    )


def _plan_tuning_rows(
    features: Sequence[LazyMatrix], labels: EncodedLabels, file_names: Array | None, executor: Executor
) -> Array:
    """Choose as many rows for tuning as fit the budget."""
    feature_counts = [matrix.feature_count for matrix in features]
    max_rows = MAX_TUNING_ROWS
    while max_rows > 1 and estimate_tuning_bytes(max_rows, feature_counts) > executor.budget.cache_bytes:
        max_rows //= 2
    return choose_tuning_rows(labels, file_names, max_rows)


def _plan_cache_step(
    config: TrainingConfig, samples: FeatureDataset, labels: EncodedLabels, holdouts: Holdouts, executor: Executor
) -> FeatureCacheStep | None:
    """Return the step that stores the features for the later steps, or None if those read the samples."""
    features = [samples.get_features(name) for name in config.feature_names]
    if config.keeps_features:
        return plan_feature_gallery(features, executor)
    steps, _ = estimate_training_steps(config, features, labels, holdouts, executor)
    peak_bytes = max(step.peak_bytes for step in steps)
    pass_count = sum(step.pass_count for step in steps)
    if pass_count > 1 and samples.should_cache(config.feature_names[0], executor, working_bytes=peak_bytes):
        return plan_feature_cache(features[0], executor)
    return None
