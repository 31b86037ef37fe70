"""The solver of direct LDA: one pass for the class means, and one for Sw within their span."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np

from bigface.estimators.solvers.solver import Solver
from bigface.execution.budget import MemoryRequirement
from bigface.execution.class_sums import InMemoryClassSums
from bigface.execution.costs import DOUBLE_RATE, CostEstimate
from bigface.execution.lazy_matrix import as_lazy_matrix
from bigface.linalg.accumulators import RFactorAccumulator, S, SumAccumulator, TermFunction
from bigface.linalg.blocks import TILE_VALUES, Array, Block, subtract_shift, to_dense
from bigface.linalg.class_statistics import ClassSums
from bigface.linalg.projection import Projection
from bigface.linalg.rank import compute_eigenpairs, compute_range_eigenpairs, compute_rank
from bigface.linalg.reduced_problems import CentroidProblem, WithinSpectrum


@dataclass(frozen=True)
class CentroidSolver(Solver):
    """Whitens Sb within its range, and diagonalizes Sw there."""

    name = "centroids"
    use_qr: bool
    """Whether both steps use a tall-skinny QR instead of the eigendecomposition of a Gram matrix."""

    @property
    def _has_more_classes_than_features(self) -> bool:
        """Whether c > d. The class means then span the feature space, so projecting the rows would save nothing."""
        return self.problem.class_count > self.problem.matrix.feature_count

    def _estimate_within_requirement(self) -> MemoryRequirement:
        """Return the memory requirement of the pass that computes Sw."""
        problem = self.problem
        matrix = problem.matrix
        response_count = problem.response_count
        if self._has_more_classes_than_features:
            class_mean_bytes = InMemoryClassSums(problem).resident_bytes
        else:
            class_mean_bytes = 8 * problem.class_count * response_count
        converted_row_bytes = 2 * matrix.row_bytes if matrix.sparse else 0
        tile_bytes = 0 if matrix.sparse else 16 * TILE_VALUES
        thread_bytes = 32 * response_count**2 + tile_bytes
        row_bytes = converted_row_bytes + 32 * response_count
        resident_bytes = class_mean_bytes + 8 * matrix.feature_count * response_count
        batch_size = max(problem.light_batch_size, 4 * response_count)
        return MemoryRequirement(thread_bytes, row_bytes, resident_bytes, batch_size)

    @property
    def cost(self) -> CostEstimate:
        problem = self.problem
        sum_strategy = InMemoryClassSums(problem)
        feature_count = problem.matrix.feature_count
        response_count = problem.response_count
        basis_bytes = sum_strategy.resident_bytes + 8 * (3 * feature_count * response_count + 7 * response_count**2)
        basis_seconds = (problem.class_count * feature_count + 10 * response_count**2) * response_count / DOUBLE_RATE
        within_seconds = len(problem.matrix) * feature_count * response_count / DOUBLE_RATE
        sums_cost = problem.estimate_pass_cost(sum_strategy.requirement)
        within_cost = problem.estimate_pass_cost(self._estimate_within_requirement(), within_seconds)
        return sums_cost.add_stage(CostEstimate(basis_bytes, 0, basis_seconds)).add_stage(within_cost)

    def build_reduced_problem(self) -> CentroidProblem:
        problem = self.problem
        sum_strategy = InMemoryClassSums(problem)
        class_sums = self._run_pass(sum_strategy.accumulator_factory, sum_strategy.requirement, "Summing classes")
        projection = Projection(class_sums.compute_mean(), self._compute_between_basis(class_sums))
        if self._has_more_classes_than_features:
            compute_residuals = partial(_subtract_class_means, class_sums)
        else:
            centroids = np.zeros((problem.class_count, projection.dimension))
            for class_indices in class_sums.iter_nonempty_class_tiles():
                centroids[class_indices] = projection(class_sums.compute_class_means(class_indices))
            dtype = self._choose_dtype(projection.weights)
            compute_residuals = partial(_compute_projected_residuals, projection, centroids, dtype)
        del class_sums
        if projection.dimension:
            eigenvalues, eigenvectors = self._compute_within_eigenpairs(compute_residuals, projection.weights)
        else:
            eigenvalues, eigenvectors = compute_eigenpairs(np.eye(0))
        spectrum = WithinSpectrum(projection.weights @ eigenvectors, eigenvalues)
        project = partial(Projection, projection.mean)
        return CentroidProblem(
            len(problem.matrix), problem.class_count, problem.matrix.feature_count, project, spectrum
        )

    def _run_pass(self, accumulator_factory: Callable[[], S], requirement: MemoryRequirement, description: str) -> S:
        """Return an accumulator from ``accumulator_factory`` to which all labeled rows have been added."""
        problem = self.problem
        return problem.executor.reduce_blocks(
            problem.matrix, accumulator_factory, requirement, description, problem.label_indices
        )

    def _choose_dtype(self, basis: Array) -> type:
        """Return float32 if projecting pixels onto ``basis`` in it adds negligible error to each eigenvalue of Sw."""
        matrix = self.problem.matrix
        max_squared_norm = np.square(basis).sum(axis=0).max(initial=0)
        rounding_error = len(matrix) * (255 * np.finfo(np.float32).eps) ** 2 * max_squared_norm
        return np.float32 if matrix.is_dense_uint8 and self.problem.is_large and rounding_error < 1e-8 else np.float64

    def _compute_within_eigenpairs(self, compute_residuals: TermFunction, basis: Array) -> tuple[Array, Array]:
        """Return the eigenpairs of Z'SwZ for the d x k ``basis`` Z, from one pass.

        ``compute_residuals`` subtracts the class means from a block: in the feature space if c > d, and otherwise
        after the projection onto Z.
        """
        is_in_feature_space = self._has_more_classes_than_features
        dimension = basis.shape[0] if is_in_feature_space else basis.shape[1]
        requirement = self._estimate_within_requirement()
        description = "Computing within-class scatter"
        if self.use_qr:
            r_factor_factory = partial(RFactorAccumulator, compute_residuals, dimension)
            r_factor = self._run_pass(r_factor_factory, requirement, description).factor
            singular_values, vectors = _compute_right_svd(r_factor @ basis if is_in_feature_space else r_factor)
            return singular_values**2, vectors
        gram_factory = partial(SumAccumulator, partial(_compute_gram, compute_residuals), (dimension, dimension))
        within_scatter = self._run_pass(gram_factory, requirement, description).total
        return compute_eigenpairs(basis.T @ within_scatter @ basis if is_in_feature_space else within_scatter)

    def _compute_between_basis(self, class_sums: ClassSums) -> Array:
        """Return a d x k basis Z of the range of Sb, with Z'SbZ = I."""
        if self._has_more_classes_than_features:
            deviation_blocks = class_sums.iter_weighted_deviations(class_sums.compute_mean())
            eigenvalues, eigenvectors = self._compute_gram_eigenpairs(deviation_blocks, class_sums.sums.shape[1])
            return eigenvectors / np.sqrt(eigenvalues)
        between_factor = class_sums.compute_between_factor().T
        column_count = between_factor.shape[1]
        if self.use_qr:
            resident_bytes = between_factor.nbytes + class_sums.sums.nbytes
            batch_size = max(2048, 4 * column_count)
            requirement = MemoryRequirement(32 * column_count**2, 16 * column_count, resident_bytes, batch_size)
            accumulator_factory = partial(RFactorAccumulator, _get_block, column_count)
            executor = self.problem.executor.to_driver_only()
            accumulator = executor.reduce_blocks(
                as_lazy_matrix(between_factor), accumulator_factory, requirement, "Factoring"
            )
            eigenvalues, eigenvectors = self._compute_gram_eigenpairs([accumulator.factor], column_count)
        else:
            eigenvalues, eigenvectors = self._compute_gram_eigenpairs([between_factor], column_count)
        return between_factor @ (eigenvectors / eigenvalues)

    def _compute_gram_eigenpairs(self, blocks: Iterable[Array], column_count: int) -> tuple[Array, Array]:
        """Return the nonzero eigenpairs of A'A, where A is the vertical stack of ``blocks``."""
        accumulator: RFactorAccumulator | SumAccumulator
        if self.use_qr:
            accumulator = RFactorAccumulator(_get_block, column_count)
        else:
            accumulator = SumAccumulator(partial(_compute_gram, _get_block), (column_count, column_count))
        for block in blocks:
            accumulator.add(block, np.zeros(0), np.zeros(0))
        if isinstance(accumulator, SumAccumulator):
            return compute_range_eigenpairs(accumulator.total)
        singular_values, vectors = _compute_right_svd(accumulator.factor)
        rank = compute_rank(singular_values)
        return singular_values[:rank] ** 2, vectors[:, :rank]


def _compute_right_svd(factor: Array) -> tuple[Array, Array]:
    """Return the singular values of ``factor``, and its right singular vectors as columns."""
    _, singular_values, right_vectors = np.linalg.svd(factor, full_matrices=False)
    return singular_values, right_vectors.T


def _get_block(block: Block, _label_indices: Array) -> Array:
    """Return ``block`` unchanged, as the term of an accumulator."""
    return block


def _compute_gram(map_block: TermFunction, block: Block, label_indices: Array) -> Array:
    """Return A'A, where A is the result of ``map_block`` for ``block``."""
    mapped_block = map_block(block, label_indices)
    return mapped_block.T @ mapped_block


def _subtract_class_means(class_sums: ClassSums, block: Block, label_indices: Array) -> Array:
    """Return each row of ``block`` minus the mean of its class, as dense float64."""
    return subtract_shift(to_dense(block), class_sums.compute_class_means(label_indices), float)


def _compute_projected_residuals(
    projection: Projection, centroids: Array, dtype: type, block: Block, label_indices: Array
) -> Array:
    """Return each projected row of ``block`` minus its projected class mean, which is a row of ``centroids``."""
    return projection(block, dtype) - centroids[label_indices]
