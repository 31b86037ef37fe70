"""Fitting the projection of one feature, and a copy of it for each calibration fold."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.base import clone

from bigface.estimators.base import BaseSubspaceTransformer
from bigface.estimators.incremental import IncrementalSubspaceTransformer
from bigface.estimators.solvers import moment_pass
from bigface.estimators.solvers.solver import Solver
from bigface.estimators.sufficient_statistics import SufficientStatistics
from bigface.estimators.whitening import Whitening
from bigface.execution.costs import CostEstimate
from bigface.execution.executor import Executor
from bigface.execution.labeled_matrix import LabeledMatrix
from bigface.execution.labels import EncodedLabels
from bigface.execution.lazy_matrix import LazyMatrix
from bigface.linalg.blocks import Array, Block, to_dense
from bigface.linalg.low_rank_projection import LowRankProjection
from bigface.linalg.moments import Moments
from bigface.linalg.norms import compute_unit_scale
from bigface.linalg.projection import Projection
from bigface.recognition.encoder import FeatureProjection, estimate_norm, rescale_rows
from bigface.recognition.training.centering import center_on_identities
from bigface.recognition.training.holdouts import Holdout, Holdouts

# With a larger ratio of the mean to the spread, float32 has too few digits left to distinguish samples.
_MAX_OFFSET_RATIO = 100
_MAX_SCALE_SAMPLE_ROWS = 64


@dataclass(frozen=True)
class FitPlan:
    """The solver and the cost of fitting a method to one feature. Creating a plan reads no data."""

    method: BaseSubspaceTransformer | None
    """None if the features are matched without a projection."""
    features: LazyMatrix
    labels: EncodedLabels
    holdouts: Holdouts
    problem: LabeledMatrix
    solver: Solver | None

    @classmethod
    def from_method(
        cls,
        method: BaseSubspaceTransformer | None,
        features: LazyMatrix,
        labels: EncodedLabels,
        holdouts: Holdouts,
        executor: Executor,
    ) -> "FitPlan":
        """Select the solver, or raise `BudgetError` if none fits. A single row gets no projection."""
        problem = LabeledMatrix.from_labels(features, labels, executor)
        if len(features) <= 1:
            method = None
        solver = method.select_solver(problem) if method else None
        return cls(method, features, labels, holdouts, problem, solver)

    @property
    def solves_from_moments(self) -> bool:
        """Whether the solver needs only the first and second moments of the features."""
        return self.solver is not None and self.solver.needs_only_moments

    @property
    def gathers_moments(self) -> bool:
        """Whether `execute_fit` computes the moments, so that each fold is a downdate instead of a refit."""
        if self.solves_from_moments:
            return True
        # For tall data in a store, one more pass for the moments is cheaper than a fit for each fold.
        features = self.features
        is_tall_and_stored = len(features) > 4 * features.feature_count and not (features.sparse or features.in_memory)
        if not (self.holdouts.folds and is_tall_and_stored and isinstance(self.method, IncrementalSubspaceTransformer)):
            return False
        cost = self._moments_cost.add_stage(self._downdate_cost)
        return self.problem.executor.budget.can_fit(cost.memory_bytes / 0.9)

    @property
    def max_dimension(self) -> int:
        """An upper bound of the embedding dimension."""
        if not (self.method and self.solver):
            return self.features.feature_count
        input_dimension = max(self.features.feature_count, self.solver.max_dimension)
        return min(self.method.get_max_components(self.problem), input_dimension)

    @property
    def projection_bytes(self) -> float:
        """An upper bound of the memory of one projection, in float64 and float32."""
        if self.solver is None:
            return 0
        input_dimension = max(self.features.feature_count, self.solver.max_dimension)
        return 12 * input_dimension * min(self.max_dimension, self.solver.max_dimension)

    @property
    def resident_bytes(self) -> float:
        """The memory of the result of `execute_fit`."""
        moments_bytes = moment_pass.estimate_moments_bytes(self.problem) if self.gathers_moments else 0
        return moments_bytes + self.projection_bytes + self._sample_bytes

    @property
    def class_indices(self) -> Array:
        """The method's classes. They are label indices, so that no label remains after its removal from the gallery."""
        return np.arange(self.problem.class_count, dtype=np.int32)

    def estimate_cost(self) -> CostEstimate:
        """Return the cost of `execute_fit`."""
        if self.solves_from_moments:
            assert self.method
            solve_cost = moment_pass.estimate_solve_cost(self.problem, self.method.complexity)
            return self._moments_cost.add_stage(solve_cost.with_resident_bytes(self._sample_bytes))
        sampling_cost = self._moments_cost if self.gathers_moments else CostEstimate(self.resident_bytes, pass_count=1)
        return self._solver_cost.add_stage(sampling_cost.with_resident_bytes(self.projection_bytes))

    def estimate_fold_cost(self) -> CostEstimate:
        """Return the cost of one `FitResult.refit_without`, in addition to `resident_bytes`."""
        if self.gathers_moments:
            return self._downdate_cost.with_resident_bytes(-moment_pass.estimate_moments_bytes(self.problem))
        return self._solver_cost

    @property
    def _sample_bytes(self) -> float:
        return len(self.holdouts.sample_rows) * self.features.row_bytes

    @property
    def _solver_cost(self) -> CostEstimate:
        return self.solver.cost if self.solver else CostEstimate()

    @property
    def _moments_cost(self) -> CostEstimate:
        return moment_pass.estimate_moments_cost(self.problem, len(self.holdouts.sample_rows))

    @property
    def _downdate_cost(self) -> CostEstimate:
        assert self.method
        class_counts = [len(holdout.non_mated_classes) + len(holdout.mated_rows) for holdout in self.holdouts.folds]
        changed_class_count = min(max(class_counts, default=0), self.problem.class_count)
        return moment_pass.estimate_downdate_cost(self.problem, self.method.complexity, changed_class_count)

    def execute_fit(self, moments: Moments | None = None, normalizes: bool = False) -> "FitResult":
        """Fit the method, and load the holdouts' sample.

        ``moments``, if the plan `solves_from_moments`, may be those of all the features, which saves a pass.
        ``normalizes`` sets `FeatureProjection.norm`.
        """
        method = clone(self.method) if self.method else None
        sample_rows = self.holdouts.sample_rows
        if method and self.solver and not self.solves_from_moments:
            method.fit_with_solver(self.solver, self.class_indices)
        if moments is None and self.gathers_moments:
            moments, sample_block = moment_pass.gather_moments_and_rows(self.problem, sample_rows)
        else:
            sample_block = self.problem.executor.load_array(self.features.take_rows(sample_rows), "Reading samples")
        if self.solves_from_moments:
            assert isinstance(method, IncrementalSubspaceTransformer) and moments
            method.fit_statistics(SufficientStatistics(self.features.shape, self.class_indices, moments))

        reference_rows = self.holdouts.reference_rows
        reference_block = sample_block[self.holdouts.locate_in_sample(reference_rows)]
        norm = estimate_norm(reference_block) if normalizes else None
        if method:
            method.projection_ = self.center_projection(method.projection_, sample_block, reference_rows, norm)
        projection = _build_feature_projection(method.projection_ if method else None, reference_block, norm)
        return FitResult(self, method, projection, sample_block, moments)

    def center_projection(
        self, projection: Projection, sample_block: Block, row_indices: Array, norm: float | None
    ) -> Projection:
        """Weight the identities of ``row_indices`` equally in the projection's mean, if `Holdouts.recenters`."""
        if not (self.holdouts.recenters and len(row_indices)):
            return projection
        block = rescale_rows(sample_block[self.holdouts.locate_in_sample(row_indices)], norm)
        shrinks = isinstance(self.method, Whitening)
        return center_on_identities(projection, block, self.labels.indices[row_indices], shrinks)


def _build_feature_projection(
    projection: Projection | None, reference_block: Block, norm: float | None
) -> FeatureProjection:
    """Wrap ``projection`` with the origin and the scale at which float32 can represent its embeddings."""
    row_count, feature_count = reference_block.shape
    block = reference_block[:: math.ceil(row_count / _MAX_SCALE_SAMPLE_ROWS)]
    if projection is None and block.shape[0] > 1:
        mean = to_dense(block).mean(axis=0, dtype=float)
        spread = np.abs(to_dense(block) - mean).max()
        if 0 < _MAX_OFFSET_RATIO * spread < np.abs(mean).max():
            projection = LowRankProjection.from_mean(mean)
    scale = compute_unit_scale(projection(block) if projection else block)
    return FeatureProjection(feature_count, projection, scale=scale, norm=norm if projection else None)


@dataclass(frozen=True)
class FitResult:
    """A fitted projection, with the data from which each fold's projection is derived."""

    fit_plan: FitPlan
    method: BaseSubspaceTransformer | None
    projection: FeatureProjection
    sample_block: Block
    """The features of `Holdouts.sample_rows`."""
    moments: Moments | None

    def refit_without(self, holdout: Holdout, match_scale: bool) -> FeatureProjection:
        """Return the projection fitted without ``holdout``. ``match_scale`` scales its distances to the full fit's."""
        if self.method is None:
            return self.projection
        fit_plan = self.fit_plan
        # Only sampled rows can be subtracted from the moments. In a set larger than memory, the rest matter little.
        needs_refit = holdout.is_mostly_duplicates and len(holdout.unsampled_rows) and fit_plan.features.in_memory
        if self.moments and not needs_refit:
            projection: Projection | None = self._fit_downdated_moments(holdout, self.moments)
        else:
            projection = self._fit_remaining_rows(holdout)
        if projection:
            row_indices = np.setdiff1d(fit_plan.holdouts.reference_rows, holdout.excluded_rows)
            row_indices = row_indices[~np.isin(fit_plan.labels.indices[row_indices], holdout.non_mated_classes)]
            projection = fit_plan.center_projection(projection, self.sample_block, row_indices, self.projection.norm)
        if projection and match_scale and not isinstance(projection, LowRankProjection):
            # Distances depend on the number of rows that a projection was fitted to.
            sample_classes = fit_plan.labels.indices[fit_plan.holdouts.sample_rows]
            block = self.sample_block[np.flatnonzero(~np.isin(sample_classes, holdout.non_mated_classes))]
            full_norm = np.linalg.norm(self.method.projection_(block))
            fold_norm = np.linalg.norm(projection(block))
            projection = replace(projection, weights=projection.weights * (full_norm / fold_norm if fold_norm else 1))
        return replace(self.projection, projection=projection)

    def _fit_downdated_moments(self, holdout: Holdout, moments: Moments) -> Projection:
        """Fit a copy of the method to ``moments`` minus the rows of ``holdout``, without reading the features."""
        sample_rows = self.fit_plan.holdouts.sample_rows
        sample_classes = self.fit_plan.labels.indices[sample_rows]
        removed_mask = np.isin(sample_classes, holdout.non_mated_classes) | np.isin(sample_rows, holdout.excluded_rows)
        removed_indices = np.flatnonzero(removed_mask)
        fold_moments = moments.downdate_rows(
            holdout.non_mated_classes, self.sample_block[removed_indices], sample_classes[removed_indices]
        )
        statistics = SufficientStatistics(self.fit_plan.features.shape, self.fit_plan.class_indices, fold_moments)
        return self._clone_method().fit_statistics(statistics).projection_

    def _fit_remaining_rows(self, holdout: Holdout) -> Projection | None:
        """Fit a copy of the method to the rows outside ``holdout``. Return None if there are fewer than two."""
        fit_plan = self.fit_plan
        keep_mask = ~np.isin(fit_plan.class_indices, holdout.non_mated_classes)[fit_plan.labels.indices]
        keep_mask[holdout.excluded_rows] = False
        if holdout.is_mostly_duplicates:
            keep_mask[holdout.unsampled_rows] = False
        if keep_mask.sum() < 2:
            return None
        labels = fit_plan.labels.take_rows(keep_mask)
        features = fit_plan.features.take_rows(np.flatnonzero(keep_mask))
        problem = LabeledMatrix.from_labels(features, labels, fit_plan.problem.executor)
        method = self._clone_method()
        return method.fit_with_solver(method.select_solver(problem), labels.classes).projection_

    def _clone_method(self) -> Any:
        return self.method.clone_for_subset() if isinstance(self.method, Whitening) else clone(self.method)
