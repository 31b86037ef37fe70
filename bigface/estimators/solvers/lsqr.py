"""The iterative solver, for data where neither an n x n nor a d x d matrix fits in memory.

k denotes the number of response columns, which is c - 1.
"""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from bigface.estimators.solvers.lsqr_iteration import (
    DiagonalApproximation,
    LsqrStep,
    NystromApproximation,
    build_sketching_matrix,
    iter_dual_steps,
    iter_primal_steps,
)
from bigface.estimators.solvers.solver import ProjectionFunction, Solver
from bigface.execution.budget import MemoryRequirement
from bigface.execution.class_sums import InMemoryClassSums
from bigface.execution.costs import DOUBLE_RATE, READ_RATE, SINGLE_RATE, SPARSE_RATE, CostEstimate
from bigface.execution.machine import get_cpu_limit
from bigface.linalg.accumulators import AccumulatorPair, S, SumAccumulator
from bigface.linalg.blocks import TILE_VALUES, Array, Block, is_sparse, subtract_shift
from bigface.linalg.class_statistics import ClassSums, build_responses
from bigface.linalg.moments import MomentsAccumulator
from bigface.linalg.norms import is_float32_safe
from bigface.linalg.projection import Projection
from bigface.linalg.reduced_problems import RidgeProblem, RidgeSolution
from bigface.linalg.scatter import ScatterSketch
from bigface.linalg.threads import limit_threads_for_work

_MAX_SKETCH_RANK = 1024
_MAX_HISTORY_BYTES = 128 << 20
_TYPICAL_ITERATION_COUNT = 10
_PASS_OVERHEAD_SECONDS = 0.02
# A sparse product with fewer multiplications than this takes no longer than the overhead of a pass.
_SMALL_PRODUCT_OPERATION_COUNT = 2e7
# Each block of sparse rows costs a dense d x k product regardless of its entry count, so blocks are large.
_SPARSE_BATCH_SIZE = 65536
_FLOAT32_EPSILON = float(np.finfo(np.float32).eps)


@dataclass(frozen=True)
class LsqrSolver(Solver):
    """Takes one pass for the class sums and a preconditioner, and then one fused pass per iteration."""

    name = "lsqr"
    tol: float
    max_iter: int

    @property
    def block_bytes(self) -> int:
        """The size of one d x k float64 block of the Krylov basis."""
        return 8 * self.problem.matrix.feature_count * self.problem.response_count

    @property
    def recurrence_bytes(self) -> int:
        """The size of the d x k and k x k arrays of the recurrence, with temporaries and two blocks of history."""
        return 9 * self.block_bytes + 12 * 8 * self.problem.response_count**2

    @property
    def can_use_float32(self) -> bool:
        """Whether the matrix is dense, large and exactly representable in float32."""
        matrix = self.problem.matrix
        return not matrix.sparse and np.can_cast(matrix.dtype, np.float32) and self.problem.is_large

    @property
    def is_small_sparse(self) -> bool:
        """Whether the matrix is sparse, in memory, and so small that a pass would be mostly overhead."""
        matrix = self.problem.matrix
        if not (matrix.sparse and matrix.in_memory):
            return False
        entry_count = matrix.nbytes / 12
        return entry_count * self.problem.response_count < _SMALL_PRODUCT_OPERATION_COUNT

    @property
    def _batch_size(self) -> int:
        """The rows per block. A converted dense block is used twice, so it should stay in the CPU cache."""
        matrix = self.problem.matrix
        if matrix.sparse:
            return _SPARSE_BATCH_SIZE
        return int(np.clip(4 * TILE_VALUES // matrix.feature_count, 256, 2048))

    def _estimate_sketch_requirement(self, sketch_rank: int) -> MemoryRequirement:
        """Return the memory requirement of the first pass."""
        matrix = self.problem.matrix
        sums_requirement = InMemoryClassSums(self.problem).requirement
        converted_row_bytes = 3 * matrix.row_bytes if matrix.sparse else 16 * matrix.feature_count
        return MemoryRequirement(
            sums_requirement.thread_bytes + 16 * matrix.feature_count * (sketch_rank + 1),
            sums_requirement.row_bytes + converted_row_bytes + 12 * sketch_rank,
            batch_size=self._batch_size,
        )

    def _estimate_product_requirement(self) -> MemoryRequirement:
        """Return the memory requirement of the pass in `multiply_by_scatter`."""
        matrix = self.problem.matrix
        converted_row_bytes = 2 * matrix.row_bytes if matrix.sparse else 8 * matrix.feature_count
        row_bytes = converted_row_bytes + 8 * self.problem.response_count
        return MemoryRequirement(2 * self.block_bytes, row_bytes, batch_size=self._batch_size)

    def estimate_min_bytes(self) -> float:
        """Return the smallest memory budget in which the solver can run."""
        problem = self.problem
        add_read_requirement = partial(problem.executor.add_read_requirement, problem.matrix)
        sketch_bytes = add_read_requirement(self._estimate_sketch_requirement(1)).estimate_min_bytes()
        factor_bytes = InMemoryClassSums(problem).resident_bytes + 2 * self.block_bytes + 32 * problem.response_count**2
        product_bytes = add_read_requirement(self._estimate_product_requirement()).estimate_min_bytes()
        return max(sketch_bytes, factor_bytes, product_bytes + self.recurrence_bytes) + 8 * problem.matrix.feature_count

    def _choose_sketch_rank(self) -> int:
        """Return the largest useful rank of the Nystrom preconditioner that fits, or 0 for a sparse matrix."""
        matrix = self.problem.matrix
        if matrix.sparse:
            return 0
        available_bytes = self.problem.executor.budget.get_remaining_bytes(self.estimate_min_bytes())
        max_rank_in_budget = available_bytes // (32 * matrix.feature_count)
        return int(max(1, min(_MAX_SKETCH_RANK, 3 * matrix.feature_count // 4, len(matrix), max_rank_in_budget)))

    @property
    def cost(self) -> CostEstimate:
        matrix = self.problem.matrix
        response_count = self.problem.response_count
        sketch_rank = self._choose_sketch_rank()
        if matrix.sparse:
            seconds_per_column = matrix.nbytes / 8 / SPARSE_RATE
        else:
            seconds_per_column = len(matrix) * matrix.feature_count / SINGLE_RATE
        # With few columns the recurrence is bound by memory bandwidth, and not by its products.
        operations_per_weight = max(1500, 20 * response_count) + 4 * sketch_rank
        recurrence_seconds = matrix.feature_count * response_count * operations_per_weight / DOUBLE_RATE
        overhead_seconds = _PASS_OVERHEAD_SECONDS / (10 if self.is_small_sparse else 1)
        read_seconds = 2 * matrix.nbytes / READ_RATE
        product_seconds = 2 * response_count * seconds_per_column
        iteration_seconds = overhead_seconds + read_seconds + product_seconds + recurrence_seconds
        iteration_count = min(_TYPICAL_ITERATION_COUNT, self.max_iter)
        total_seconds = iteration_count * iteration_seconds + sketch_rank * seconds_per_column
        return CostEstimate(self.estimate_min_bytes(), 1 + iteration_count, total_seconds)

    def solve_with(self, compute_projection: ProjectionFunction) -> Projection:
        matrix = self.problem.matrix
        if not matrix.sparse:
            return super().solve_with(compute_projection)
        # BLAS runs only the recurrence here, and its idle threads would slow the sparse products.
        with limit_threads_for_work(4 * matrix.feature_count * self.problem.response_count**2):
            return super().solve_with(compute_projection)

    def build_reduced_problem(self) -> "LsqrProblem":
        matrix = self.problem.matrix
        approximate_scatter = self._approximate_by_diagonal if matrix.sparse else self._approximate_by_sketch
        class_sums, diagonal, approximation = approximate_scatter()
        mean = class_sums.compute_mean()
        return LsqrProblem(
            row_count=len(matrix),
            class_count=class_sums.class_count,
            feature_count=matrix.feature_count,
            trace=max(float(diagonal.sum()), 0),
            build_projection=partial(Projection, mean),
            solver=self,
            mean=mean,
            target=class_sums.compute_between_factor().T,
            approximation=approximation,
        )

    def _approximate_by_diagonal(self) -> tuple[ClassSums, Array, DiagonalApproximation]:
        """Return the class sums, the diagonal of St and a diagonal approximation of St, from one pass."""
        squares_factory = partial(SumAccumulator, _sum_column_squares, (self.problem.matrix.feature_count,))
        sums_factory = InMemoryClassSums(self.problem).accumulator_factory
        accumulators = self._run_first_pass(partial(AccumulatorPair.from_factories, sums_factory, squares_factory), 0)
        class_sums = accumulators.first
        diagonal = accumulators.second.total - class_sums.row_count * class_sums.compute_mean() ** 2
        return class_sums, diagonal, DiagonalApproximation.from_diagonal(diagonal, class_sums.row_count)

    def _approximate_by_sketch(self) -> tuple[ClassSums, Array, NystromApproximation]:
        """Return the class sums, the diagonal of St and a Nystrom approximation of St, from one pass."""
        sketch_rank = self._choose_sketch_rank()
        sketching_matrix = build_sketching_matrix(self.problem.matrix.feature_count, sketch_rank)
        # A preconditioner need not be exact, so data that float32 can represent is sketched in float32.
        dtype = np.float32 if self.can_use_float32 else np.float64
        precision = 1e-7 if self.can_use_float32 else 1e-12
        sketch_factory = partial(ScatterSketch, sketching_matrix, dtype)
        sums_factory = InMemoryClassSums(self.problem).accumulator_factory
        moments = self._run_first_pass(
            partial(MomentsAccumulator.from_factories, sums_factory, sketch_factory), sketch_rank
        )
        assert isinstance(moments.scatter, ScatterSketch)
        sketch, diagonal = moments.scatter.finalize_sketch(moments.classes.row_count, moments.classes.compute_mean())
        return moments.classes, diagonal, NystromApproximation.from_sketch(sketch, sketching_matrix, precision)

    def _run_first_pass(self, accumulator_factory: Callable[[], S], sketch_rank: int) -> S:
        """Return an accumulator from ``accumulator_factory`` to which all rows have been added."""
        problem = self.problem
        requirement = self._estimate_sketch_requirement(sketch_rank)
        return problem.executor.reduce_blocks(
            problem.matrix, accumulator_factory, requirement, "Preconditioning", problem.label_indices
        )

    def multiply_by_scatter(self, mean: Array, dtype: type, resident_bytes: float, vectors: Array) -> Array:
        """Return St @ ``vectors``, of shape (d, k), from one pass that computes in ``dtype``.

        Each block is multiplied twice while it is in the CPU cache. ``resident_bytes`` of the budget are in use.
        """
        matrix = self.problem.matrix
        shift = np.zeros_like(mean) if matrix.sparse else mean.astype(dtype).astype(float)
        multiply_block = partial(_multiply_by_block_scatter, shift, np.ascontiguousarray(vectors, dtype))
        accumulator_factory = partial(SumAccumulator, multiply_block, vectors.shape)
        executor = self.problem.executor.with_reserved_bytes(resident_bytes)
        requirement = self._estimate_product_requirement()
        product = executor.reduce_blocks(matrix, accumulator_factory, requirement, "LSQR").total
        product -= np.outer(len(matrix) * (mean - shift), (mean - shift) @ vectors)
        return product


def _sum_column_squares(block: Block, _label_indices: Array) -> Array:
    """Return the (d,) sums of squares of the columns of a sparse ``block``."""
    # Squaring block.data would be wrong for a matrix with duplicate entries.
    float_block = block.astype(np.float64, copy=False)
    return float_block.multiply(float_block).sum(axis=0)


def _multiply_by_block_scatter(shift: Array, vectors: Array, block: Block, _label_indices: Array) -> Array:
    """Return B'B @ ``vectors``, where B is ``block - shift``. A sparse block is not shifted."""
    if is_sparse(block):
        shifted_block = block.astype(vectors.dtype, copy=False)
    else:
        shifted_block = subtract_shift(block, shift, vectors.dtype)
    return shifted_block.T @ (shifted_block @ vectors)


def _multiply_by_scatter_in_memory(block: Block, vectors: Array) -> Array:
    """Return St @ ``vectors``, where ``block`` holds all n samples."""
    projected = block @ vectors
    return block.T @ (projected - projected.mean(axis=0))


@dataclass
class LsqrProblem(RidgeProblem):
    """A ridge problem that is solved iteratively, by reading the matrix again."""

    solver: LsqrSolver
    mean: Array
    target: Array
    """X'Y for centered X, of shape (d, k)."""
    approximation: NystromApproximation | DiagonalApproximation
    """The approximation of St that gives the preconditioner."""
    iteration_count: int = 0

    def solve_ridge(self, alpha: float, whiten: bool) -> RidgeSolution:
        solver = self.solver
        step = None
        for step in self._iter_steps(alpha, whiten):
            self.iteration_count += 1
            if step.relative_error <= solver.tol:
                break
            if self.iteration_count >= solver.max_iter:
                warnings.warn(
                    f"LSQR did not converge in {solver.max_iter} iterations: its error is about "
                    f"{step.relative_error:.1e} and tol is {solver.tol:g}. Raise max_iter, alpha or the memory budget.",
                    ConvergenceWarning,
                    stacklevel=2,
                )
                break
        if step is None:
            response_count = self.target.shape[1]
            return RidgeSolution(np.zeros_like(self.target), np.zeros((response_count, response_count)))
        return step.get_solution()

    def _iter_steps(self, alpha: float, whiten: bool) -> Iterator[LsqrStep]:
        """Return the iterations of primal or dual LSQR, whichever suits the matrix and the memory budget."""
        solver = self.solver
        problem = solver.problem
        matrix = problem.matrix
        used_bytes = solver.estimate_min_bytes() + self.approximation.nbytes
        available_bytes = problem.executor.budget.get_remaining_bytes(used_bytes)
        can_load_matrix = 3 * matrix.nbytes < available_bytes
        if can_load_matrix and self._should_use_dual(alpha):
            thread_count = int(min(get_cpu_limit(), 1 + (available_bytes - 3 * matrix.nbytes) // solver.block_bytes))
            block = self._load_matrix()
            responses = build_responses(problem.label_indices)
            return iter_dual_steps(block, responses, alpha, history_length=2, thread_count=thread_count)

        # Reorthogonalizing against a history as large as the data would cost more than the passes that it saves.
        max_history_bytes = min(_MAX_HISTORY_BYTES, matrix.nbytes / 4) if matrix.sparse else _MAX_HISTORY_BYTES
        extra_block_count = int(min(available_bytes / 2, max_history_bytes) // solver.block_bytes)
        if can_load_matrix and solver.is_small_sparse:
            scatter_operator = partial(_multiply_by_scatter_in_memory, self._load_matrix())
        else:
            resident_bytes = (
                self.approximation.nbytes + solver.recurrence_bytes + extra_block_count * solver.block_bytes
            )
            scatter_operator = partial(solver.multiply_by_scatter, self.mean, self._choose_dtype(alpha), resident_bytes)
        preconditioner = self.approximation.build_preconditioner(alpha)
        return iter_primal_steps(scatter_operator, self.target, alpha, preconditioner, 2 + extra_block_count, whiten)

    def _load_matrix(self) -> Block:
        """Return all n samples as one float64 block."""
        matrix = self.solver.problem.matrix
        executor = self.solver.problem.executor.select_for_data(matrix)
        return executor.load_array(matrix, "Reading samples").astype(float, copy=False)

    def _choose_dtype(self, alpha: float) -> type:
        """Return float32 for the products if its rounding error stays below ``tol``, and otherwise float64."""
        # The error of the fit is that of the products, multiplied by the square root of the condition number.
        is_within_tolerance = _FLOAT32_EPSILON**2 * self.trace < self.solver.tol**2 * alpha
        is_float32_sufficient = is_within_tolerance and is_float32_safe(np.array(self.trace))
        return np.float32 if self.solver.can_use_float32 and is_float32_sufficient else np.float64

    def _should_use_dual(self, alpha: float) -> bool:
        """Return whether n <= d, and XX' + alpha I is well conditioned. The dual iteration has no preconditioner."""
        has_flat_diagonal = isinstance(self.approximation, DiagonalApproximation) and self.approximation.is_flat(alpha)
        is_regularized = alpha > 1e-4 * self.trace / self.row_count and bool(self.target.any())
        return has_flat_diagonal and is_regularized and self.row_count <= self.feature_count
