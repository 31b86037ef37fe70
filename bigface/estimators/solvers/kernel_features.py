"""The kernel solver, which builds a problem in the feature space of a kernel: exactly, or by the Nystrom method."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bigface.estimators.solvers.moment_pass import gather_moments
from bigface.estimators.solvers.normal import NormalSolver
from bigface.estimators.solvers.solver import Solver
from bigface.execution.budget import MemoryRequirement
from bigface.execution.costs import DOUBLE_RATE, PIXEL_RATE, CostEstimate, SolverComplexity
from bigface.linalg.blocks import Array, Block, is_sparse, iter_tile_slices
from bigface.linalg.class_statistics import build_responses
from bigface.linalg.kernel_map import KernelMap
from bigface.linalg.norms import compute_squared_norms
from bigface.linalg.projection import Projection
from bigface.linalg.rank import compute_whitening_matrix
from bigface.linalg.reduced_problems import DenseProblem, build_dual_problem, build_primal_problem

# Whitening by the landmarks' kernel matrix amplifies the scatter's rounding error by its condition number.
_LANDMARK_PRECISION = 1e-9

RandomState = int | np.random.RandomState | np.random.Generator | None


@dataclass(frozen=True)
class KernelSolver(Solver):
    """Exact if every sample is a landmark, and otherwise the Nystrom approximation."""

    name = "kernel"
    complexity: SolverComplexity
    landmark_count: int
    kernel_name: str
    gamma: float | None
    degree: int
    coef0: float
    random_state: RandomState

    @property
    def max_dimension(self) -> int:
        return min(self.landmark_count, len(self.problem.matrix))

    @property
    def approximated_row_count(self) -> int:
        return len(self.problem.matrix) - self.max_dimension

    def _build_feature_solver(self, kernel: KernelMap | None) -> NormalSolver:
        """Return a solver on the kernel values of the rows. With ``kernel=None``, only its cost is meaningful.

        Its budget excludes the matrix that whitens those values.
        """
        matrix = self.problem.matrix
        dimension = self.max_dimension
        converted_row_bytes = 0 if matrix.is_dense_uint8 or matrix.sparse else 8 * matrix.feature_count
        landmark_bytes = dimension * (matrix.row_bytes * 3 + converted_row_bytes)
        features = matrix.map_blocks(kernel or np.asarray, dimension, float, landmark_bytes)
        problem = replace(self.problem, matrix=features)
        return NormalSolver(problem.with_reserved_bytes(8 * dimension**2), self.complexity)

    @property
    def cost(self) -> CostEstimate:
        matrix = self.problem.matrix
        dimension = self.max_dimension
        feature_solver = self._build_feature_solver(None)
        product_rate = PIXEL_RATE if matrix.is_dense_uint8 else DOUBLE_RATE
        product_seconds = len(matrix) * dimension * matrix.feature_count / product_rate
        cost = self.problem.estimate_pass_cost(MemoryRequirement(), product_seconds)
        whitening_cost = CostEstimate()
        if self.approximated_row_count:
            # The Nystrom whitening is an eigendecomposition and two matrix products.
            whitening_cost = CostEstimate(8 * 5 * dimension**2, 0, 5 * dimension**3 / DOUBLE_RATE)
        solve_cost = replace(feature_solver.cost, pass_count=1 if self.approximated_row_count else 0)
        cost = cost.add_stage(whitening_cost).add_stage(solve_cost.with_resident_bytes(8 * dimension**2))
        return cost.with_resident_bytes(feature_solver.problem.matrix.stage_bytes)

    def build_reduced_problem(self) -> DenseProblem:
        problem = self.problem
        row_count = len(problem.matrix)
        rng = _to_generator(self.random_state)
        landmark_indices = np.sort(rng.choice(row_count, self.max_dimension, replace=False))
        landmarks = problem.executor.load_array(problem.matrix.take_rows(landmark_indices), "Choosing landmarks")
        gamma = self.gamma or self._compute_default_gamma(landmarks)
        kernel = KernelMap(landmarks, self.kernel_name, gamma, self.degree, self.coef0)
        gram = kernel(landmarks)
        if not self.approximated_row_count:
            project = partial(_build_exact_projection, kernel, gram.mean(axis=0))
            return build_dual_problem(gram, build_responses(problem.label_indices), row_count, project)

        # Whitening the statistics once costs far less than whitening every row.
        whitening_matrix = compute_whitening_matrix(gram, _LANDMARK_PRECISION)
        del gram
        moments = gather_moments(self._build_feature_solver(kernel).problem)
        class_statistics = moments.classes
        project = partial(_build_nystrom_projection, kernel, class_statistics.compute_mean(), whitening_matrix)
        scatter = whitening_matrix.T @ (moments.compute_total_scatter() @ whitening_matrix)
        del moments
        between_factor = class_statistics.compute_between_factor() @ whitening_matrix
        primal_problem = build_primal_problem(scatter, between_factor, row_count, class_statistics.class_count, project)
        return replace(primal_problem, feature_count=self.max_dimension)

    def _compute_default_gamma(self, landmarks: Block) -> float:
        """Return ``gamma`` for the scale of ``landmarks``.

        The Gaussian kernel gets twice the width of a typical distance, which suits faces. The other kernels are
        normalized by the mean squared norm.
        """
        if self.kernel_name != "gaussian":
            return 1 / (float(compute_squared_norms(landmarks).mean()) or 1)
        if is_sparse(landmarks):
            mean = landmarks.astype(float).mean(axis=0)
            variance = compute_squared_norms(landmarks).mean() - mean @ mean
        else:
            mean = landmarks.mean(axis=0, dtype=float)
            row_slices = iter_tile_slices(*landmarks.shape)
            sum_of_squares = sum(compute_squared_norms(landmarks[row_slice] - mean).sum() for row_slice in row_slices)
            variance = sum_of_squares / len(landmarks)
        return 1 / (8 * float(variance) if variance > 0 else 1)


def _to_generator(random_state: RandomState) -> np.random.Generator:
    """Return a generator. As in scikit-learn, each fit advances a generator argument, and a seed is reproducible."""
    if isinstance(random_state, np.random.RandomState):
        return np.random.default_rng(random_state.randint(2**31))
    return np.random.default_rng(random_state)


def _build_exact_projection(kernel: KernelMap, mean: Array, coefficients: Array) -> Projection:
    """Return the projection for n x k ``coefficients`` of the centered samples, all of which are landmarks."""
    return Projection(mean, coefficients - coefficients.mean(axis=0), kernel)


def _build_nystrom_projection(
    kernel: KernelMap, mean: Array, whitening_matrix: Array, coefficients: Array
) -> Projection:
    """Return the projection for ``coefficients`` of the whitened kernel values."""
    return Projection(mean, whitening_matrix @ coefficients, kernel)
