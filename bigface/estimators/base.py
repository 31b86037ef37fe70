"""The base class of the estimators: input validation, solver selection, `fit` and `transform`.

Notation, here and in the other estimator modules: n samples, d features and c classes. St, Sb and Sw are the total,
between-class and within-class scatter matrices, and W is the projection matrix.
"""

import math
from abc import ABC
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from bigface.dataset.faceset import resolve_labeled_input
from bigface.errors import InputError
from bigface.estimators.parameters import ParameterRule, validate_parameters
from bigface.estimators.solvers.dual import DualSolver
from bigface.estimators.solvers.normal import NormalSolver
from bigface.estimators.solvers.solver import Solver, select_solver
from bigface.execution.budget import Memory
from bigface.execution.costs import EIGENVECTORS, SolverComplexity
from bigface.execution.executor import Executor, to_dask
from bigface.execution.labeled_matrix import LabeledMatrix
from bigface.execution.labels import EncodedLabels
from bigface.execution.lazy_matrix import LazyMatrix, as_lazy_matrix, is_lazy, require_shape
from bigface.linalg.blocks import Array
from bigface.linalg.projection import Projection


class BaseSubspaceTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator, ABC):
    """Base class of the methods that learn a projection.

    A subclass implements `_compute_projection`, and may override `_list_solvers`.

    Attributes
    ----------
    components_ : ndarray of shape (n_components_, d)
        The projection vectors, best first. Those of a kernel method are weights of its landmarks.
    mean_ : ndarray of shape (d,)
        The vector that is subtracted before the projection.
    classes_ : ndarray of shape (c,)
        The distinct training labels.
    solver_ : str
        The name of the solver that ran.
    n_passes_ : int
        The number of passes over ``X`` in the fit.
    """

    supervised: ClassVar[bool] = True
    min_class_count: ClassVar[int] = 2
    """The minimum number of training classes of a supervised method."""
    parameter_rules: ClassVar[dict[str, ParameterRule]] = {}
    """Additions to, and overrides of, `COMMON_RULES`."""
    budget_remedy: ClassVar[str] = (
        "use SRDA, RDA, DLDA or DLDAQR, which need no d x d or n x n matrix, or use smaller images"
    )
    """The advice in the error message if no solver fits in the memory budget."""
    complexity: ClassVar[SolverComplexity] = EIGENVECTORS

    memory: Memory
    n_components: Any

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn the projection from training samples.

        Parameters
        ----------
        X : FaceSet, or NumPy, sparse, zarr or Dask array of shape (n, ...)
            The training samples, each of which is flattened to d features. They are read in blocks.
        y : array-like of shape (n,), optional
            The label of each sample. By default the labels of the face set ``X``.

        Returns
        -------
        self
            The fitted estimator.

        Raises
        ------
        BudgetError
            If no solver fits in ``memory``. No sample has been read by then.
        """
        matrix, labels = self._resolve_training_data(X, y, reset=True)
        # The labels of a face set count against the budget. Arrays that the caller passes do not.
        label_bytes = labels.nbytes if y is None and self.supervised else 0
        executor = Executor.from_memory_limit(self.memory).with_reserved_bytes(label_bytes)
        solver = self.select_solver(LabeledMatrix.from_labels(matrix, labels, executor))
        return self._run_fit(solver, labels)

    def transform(self, X: Any) -> Any:
        """Project samples onto the learned subspace.

        Parameters
        ----------
        X : FaceSet, or NumPy, sparse, zarr or Dask array of shape (n, ...)
            Samples with the shape of the training samples.

        Returns
        -------
        ndarray or Dask array of shape (n, n_components_)
            A lazy Dask array if ``X`` is a face set, or a zarr or Dask array. The dtype is float32 if that of ``X``
            is, and float64 otherwise.
        """
        check_is_fitted(self)
        matrix = as_lazy_matrix(X)
        self._validate_feature_names(X, reset=False)
        require_shape(matrix.shape, self.sample_shape_, type(self).__name__)
        dtype = np.float32 if matrix.dtype == np.float32 else np.float64
        projection = self.projection_
        projected = matrix.map_blocks(partial(projection, dtype=dtype), projection.dimension, dtype, projection.nbytes)
        if is_lazy(X):
            return to_dask(projected)
        return Executor.from_memory_limit(self.memory).load_array(projected, "Projecting")

    def select_solver(self, problem: LabeledMatrix) -> Solver:
        """Validate the parameters and return the solver for ``problem``, without reading any sample.

        Parameters
        ----------
        problem : LabeledMatrix
            The n x d training matrix, with its labels and executor.

        Returns
        -------
        Solver
            The solver that the ``solver`` parameter names or, for ``"auto"``, the best one that fits in the budget.

        Raises
        ------
        BudgetError
            If that solver, or every solver, exceeds the memory budget.
        """
        validate_parameters(self, self.parameter_rules)
        method_name = type(self).__name__
        if self.supervised and problem.class_count < self.min_class_count:
            raise InputError(f"{method_name} needs at least two people, and got one class. Add another person.")
        if len(problem.matrix) < 2:
            raise InputError(f"{method_name} cannot learn from 1 sample. Pass at least 2 samples in X.")
        solvers = self._list_solvers(problem)
        solver_name = getattr(self, "solver", "auto")
        if solver_name == "auto":
            return select_solver(solvers, method_name, self.budget_remedy)
        requested_solvers = [solver for solver in solvers if solver.name == solver_name]
        remedy = f"use solver='auto', or {self.budget_remedy}"
        return select_solver(requested_solvers, f"The {solver_name} solver", remedy)

    def fit_with_solver(self, solver: Solver, classes: Array) -> Self:
        """Fit the estimator to the training matrix of ``solver``.

        Parameters
        ----------
        solver : Solver
            A result of `select_solver`.
        classes : ndarray of shape (c,)
            The distinct labels, to be stored as ``classes_``.

        Returns
        -------
        self
            The fitted estimator.
        """
        matrix = solver.problem.matrix
        executor = solver.problem.executor
        initial_row_count = executor.row_counter.row_count
        projection = solver.solve_with(self._compute_projection)
        read_row_count = executor.row_counter.row_count - initial_row_count
        pass_count = math.ceil(read_row_count / matrix.count_loaded_rows(executor.budget.read_bytes))
        return self._set_fitted_attributes(projection, matrix.shape, classes, solver.name, pass_count)

    def get_max_components(self, problem: LabeledMatrix) -> int:
        """Return an upper bound on the column count of every projection that the fit computes.

        Parameters
        ----------
        problem : LabeledMatrix
            The n x d training matrix, with its labels.

        Returns
        -------
        int
            The bound, which also covers intermediate projections.
        """
        return min(self.n_components or problem.response_count, problem.response_count)

    def _run_fit(self, solver: Solver, labels: EncodedLabels) -> Self:
        """Complete `fit` with the selected ``solver``."""
        return self.fit_with_solver(solver, labels.classes)

    def _list_solvers(self, problem: LabeledMatrix) -> list[Solver]:
        """Return the solvers that this method supports for ``problem``, regardless of the memory budget."""
        max_components = min(self.get_max_components(problem), len(problem.matrix))
        return [NormalSolver(problem, self.complexity), DualSolver(problem, self.complexity, max_components)]

    def _compute_projection(self, problem: Any) -> Projection:
        """Return the method's projection for the `ReducedProblem` that a solver has built."""
        raise NotImplementedError

    def _set_fitted_attributes(
        self, projection: Projection, sample_shape: tuple[int, ...], classes: Array, solver_name: str, pass_count: int
    ) -> Self:
        """Store the result of a fit. Raise InputError if ``projection`` has no columns."""
        if not projection.dimension:
            cause = "every person has the same mean image" if self.supervised else "all samples are the same"
            raise InputError(f"{type(self).__name__} found nothing to learn: {cause}. Check the images and labels.")
        self.projection_ = projection.with_fixed_signs()
        self.sample_shape_ = sample_shape
        self.n_features_in_ = math.prod(sample_shape)
        self.classes_ = classes
        self.solver_ = solver_name
        self.n_passes_ = pass_count
        return self

    def _resolve_training_data(self, X: Any, y: Any, reset: bool) -> tuple[LazyMatrix, EncodedLabels]:
        """Return the training matrix and its labels. If labels are not used, all rows are in one class."""
        self._validate_feature_names(X, reset)
        if self.supervised or self._uses_labels(X, y):
            return resolve_labeled_input(X, y)
        matrix = as_lazy_matrix(X)
        return resolve_labeled_input(matrix, np.zeros(len(matrix), np.int8))

    def _uses_labels(self, X: Any, y: Any) -> bool:
        """Return whether an unsupervised method uses the labels of this input."""
        return False

    def _validate_feature_names(self, X: Any, reset: bool) -> None:
        """Store the column names of a data frame if ``reset``, and otherwise compare them with the stored names."""
        validate_data(self, None if is_lazy(X) else X, reset=reset, skip_check_array=True, ensure_2d=False)

    @property
    def components_(self) -> Array:
        """The projection vectors, of shape (n_components_, d)."""
        return self.projection_.weights.T

    @property
    def mean_(self) -> Array:
        """The vector that is subtracted before the projection, of shape (d,)."""
        return self.projection_.mean

    @property
    def n_components_(self) -> int:
        """The number of output columns."""
        return self.projection_.dimension

    _n_features_out = n_components_

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "projection_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.three_d_array = True
        tags.target_tags.required = self.supervised
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
