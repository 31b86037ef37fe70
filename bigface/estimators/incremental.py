"""`partial_fit`, and the state that it keeps between batches.

The state is the sufficient statistics of all batches or, while those would be larger, the samples themselves.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

from bigface.errors import InputError
from bigface.estimators.base import BaseSubspaceTransformer
from bigface.estimators.parameters import validate_parameters
from bigface.estimators.solvers.moment_pass import gather_moments
from bigface.estimators.solvers.normal import NormalSolver, solve_from_moments
from bigface.estimators.solvers.solver import Solver, select_solver
from bigface.estimators.sufficient_statistics import SufficientStatistics
from bigface.execution.costs import SolverComplexity
from bigface.execution.executor import Executor
from bigface.execution.labeled_matrix import LabeledMatrix
from bigface.execution.labels import EncodedLabels
from bigface.execution.lazy_matrix import LazyMatrix, as_lazy_matrix, require_shape
from bigface.linalg.blocks import Array, stack_blocks, to_dense

# fit copies an array of up to this size in case partial_fit follows, because the caller may overwrite the original.
_MAX_COPY_BYTES = 16 << 20
_BUDGET_REMEDY = "use fit on all the data at once"


@dataclass(frozen=True)
class BufferedSamples:
    """Labeled samples that have not been reduced to sufficient statistics."""

    matrix: LazyMatrix
    labels: EncodedLabels

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one sample."""
        return self.matrix.shape

    @property
    def classes(self) -> Array:
        return self.labels.classes


PartialFitState = SufficientStatistics | BufferedSamples


class IncrementalSubspaceTransformer(BaseSubspaceTransformer):
    """Base class of the methods that depend only on the moments of the samples, and so support `partial_fit`."""

    _history: PartialFitState | None = None
    _has_called_partial_fit = False

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Add a batch of training samples. The result equals that of one `fit` on all the batches.

        The estimator then holds a d x d scatter matrix or, while that would be larger, the samples themselves.

        Parameters
        ----------
        X : FaceSet, or NumPy, sparse, zarr or Dask array of shape (n, ...)
            The batch. Its samples have the shape of those in earlier batches.
        y : array-like of shape (n,), optional
            The label of each sample, which may be a new one. By default the labels of the face set ``X``.

        Returns
        -------
        self
            The estimator. It stays unfitted until the batches have enough samples and classes.
        """
        if self._history is None and self.__sklearn_is_fitted__():
            raise InputError(
                "This model did not keep the statistics that partial_fit continues from. "
                "Train it with partial_fit from its first batch."
            )
        validate_parameters(self, self.parameter_rules)
        matrix, labels = self._resolve_training_data(X, y, reset=self._history is None)
        if self._history:
            require_shape(matrix.shape, self._history.shape, type(self).__name__)
        executor = Executor.from_memory_limit(self.memory)
        state = _extend_state(self._history, BufferedSamples(matrix, labels), executor, self.complexity)

        row_count = state.moments.row_count if isinstance(state, SufficientStatistics) else len(state.matrix)
        has_enough_classes = len(state.classes) >= self.min_class_count or not self.supervised
        if row_count > 1 and has_enough_classes:
            if isinstance(state, SufficientStatistics):
                self.fit_statistics(state)
            else:
                solver = self.select_solver(LabeledMatrix.from_labels(state.matrix, state.labels, executor))
                self.fit_with_solver(solver, state.classes)
        self._history = state
        self._has_called_partial_fit = True
        return self

    def fit_statistics(self, statistics: SufficientStatistics) -> Self:
        """Fit the estimator to precomputed statistics, without reading any sample.

        Parameters
        ----------
        statistics : SufficientStatistics
            The class counts, class sums and d x d scatter matrix of the training samples.

        Returns
        -------
        self
            The fitted estimator.
        """
        validate_parameters(self, self.parameter_rules)
        projection = solve_from_moments(statistics.moments, self._compute_projection, self.complexity)
        return self._set_fitted_attributes(
            projection, statistics.shape, statistics.classes, NormalSolver.name, pass_count=1
        )

    def _run_fit(self, solver: Solver, labels: EncodedLabels) -> Self:
        """Complete `fit`, and keep the state for a later `partial_fit` if its cost is negligible."""
        problem = solver.problem
        self._history = None
        self._has_called_partial_fit = False
        if solver.needs_only_moments:
            statistics = SufficientStatistics(problem.matrix.shape, labels.classes, gather_moments(problem))
            self.fit_statistics(statistics)
            self._history = statistics
        else:
            samples = _buffer_samples(BufferedSamples(problem.matrix, labels), problem.executor)
            self.fit_with_solver(solver, labels.classes)
            self._history = samples
        return self

    def __getstate__(self) -> dict[str, Any]:
        # The state that fit keeps implicitly may contain training images, so it is neither pickled nor saved.
        attributes = super().__getstate__()
        return {name: value for name, value in attributes.items() if self._has_called_partial_fit or name != "_history"}


def _buffer_samples(samples: BufferedSamples, executor: Executor) -> BufferedSamples | None:
    """Return a copy of small in-memory ``samples``, a reference to immutable ones, and otherwise None."""
    if samples.matrix.in_memory and samples.matrix.nbytes <= _MAX_COPY_BYTES:
        return _load_samples([samples], executor)
    return samples if samples.matrix.immutable else None


def _extend_state(
    state: PartialFitState | None, batch: BufferedSamples, executor: Executor, complexity: SolverComplexity
) -> PartialFitState:
    """Return ``state`` with ``batch`` added. Samples are buffered while they are smaller than a d x d matrix."""
    parts = [batch] if state is None else [state, batch]
    buffered_parts = [part for part in parts if isinstance(part, BufferedSamples)]
    row_count = sum(len(part.matrix) for part in buffered_parts)
    sample_bytes = sum(part.matrix.nbytes for part in buffered_parts)
    feature_count = batch.matrix.feature_count
    is_smaller_than_scatter = sample_bytes < 8 * feature_count**2 if batch.matrix.sparse else row_count < feature_count
    if len(buffered_parts) == len(parts) and is_smaller_than_scatter:
        executor.budget.require_bytes(
            3 * sample_bytes, f"Holding {row_count:,} samples for partial_fit", _BUDGET_REMEDY
        )
        return _load_samples(buffered_parts, executor)
    statistics = [
        part if isinstance(part, SufficientStatistics) else _compute_statistics(part, executor, complexity)
        for part in parts
    ]
    return statistics[0] if state is None else statistics[0].merge_with(statistics[1], executor)


def _compute_statistics(
    samples: BufferedSamples, executor: Executor, complexity: SolverComplexity
) -> SufficientStatistics:
    """Return the statistics of ``samples``. Raise BudgetError first if a fit to them would exceed the budget."""
    solver = NormalSolver(LabeledMatrix.from_labels(samples.matrix, samples.labels, executor), complexity)
    select_solver([solver], "Merging the statistics of", _BUDGET_REMEDY)
    return SufficientStatistics.from_matrix(samples.matrix, samples.labels, executor)


def _load_samples(parts: list[BufferedSamples], executor: Executor) -> BufferedSamples:
    """Return the concatenation of ``parts`` as an in-memory copy, which is sparse only if all of them are."""
    labels = EncodedLabels.from_parts([part.labels for part in parts])
    blocks = [executor.load_array(part.matrix, "Reading samples") for part in parts]
    is_all_sparse = all(part.matrix.sparse for part in parts)
    stacked_block = stack_blocks(blocks if is_all_sparse else list(map(to_dense, blocks)))
    if parts[0].matrix.sparse:
        stacked_block = stacked_block.copy()
    return BufferedSamples(replace(as_lazy_matrix(stacked_block), shape=parts[0].shape), labels)
