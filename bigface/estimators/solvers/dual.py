"""The dual solver, which computes the n x n Gram matrix. It suits data with fewer samples than features."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from bigface.estimators.solvers.solver import Solver
from bigface.execution.budget import MemoryRequirement
from bigface.execution.costs import (
    DOUBLE_RATE,
    PIXEL_RATE,
    READ_RATE,
    SPARSE_RATE,
    SQUARE_RATE,
    CostEstimate,
    SolverComplexity,
)
from bigface.execution.executor import Executor
from bigface.execution.lazy_matrix import LazyMatrix
from bigface.linalg.accumulators import AccumulatorState
from bigface.linalg.blocks import (
    TILE_BYTES,
    TILE_VALUES,
    Array,
    Block,
    is_sparse,
    iter_slices,
    mirror_upper_triangle,
    subtract_shift,
)
from bigface.linalg.class_statistics import build_responses
from bigface.linalg.products import add_row_products, compute_cross_products, is_dense_uint8
from bigface.linalg.projection import Projection
from bigface.linalg.reduced_problems import DenseProblem, build_dual_problem
from bigface.linalg.threads import limit_threads_for_work

_MIN_PANEL_ROWS = 64
_MIN_TILE_COLUMNS = 512


@dataclass(frozen=True)
class DualSolver(Solver):
    """Loads a panel of as many rows as fit, and multiplies it by all later rows. If all fit, it takes one pass."""

    name = "dual"
    complexity: SolverComplexity
    max_components: int
    """An upper bound on the column count of the projections that the method requests."""

    def _estimate_fixed_bytes(self) -> float:
        """Return the peak memory without the panel: of solving the dual problem, or of computing feature weights."""
        problem = self.problem
        row_count = len(problem.matrix)
        solve_bytes = 8 * (
            (1 + self.complexity.square_matrix_count) * row_count**2 + 4 * row_count * problem.response_count
        )
        weight_bytes = (
            8 * row_count * (row_count + 3 * self.max_components + 2 * _MIN_TILE_COLUMNS)
            + _estimate_weights_requirement(problem.matrix, self.max_components).thread_bytes
        )
        # Tiles of the current block and of the panel are converted for the product.
        tile_requirement = MemoryRequirement(3 * TILE_BYTES, 8 * (row_count + _MIN_TILE_COLUMNS))
        read_bytes = problem.executor.add_read_requirement(problem.matrix, tile_requirement).estimate_min_bytes()
        return max(solve_bytes, weight_bytes) + read_bytes

    def _choose_panel_size(self) -> int:
        """Return the number of rows that are kept in memory at a time."""
        matrix = self.problem.matrix
        available_bytes = self.problem.executor.budget.get_remaining_bytes(self._estimate_fixed_bytes()) * 0.7
        # Sparse rows are converted and transposed for the product.
        row_bytes = matrix.row_bytes * (5 if matrix.sparse else 1)
        return int(min(len(matrix), max(_MIN_PANEL_ROWS, available_bytes // max(1, row_bytes))))

    @property
    def cost(self) -> CostEstimate:
        matrix = self.problem.matrix
        row_count = len(matrix)
        panel_size = self._choose_panel_size()
        panel_count = math.ceil(row_count / panel_size)
        if panel_count == 1:
            pass_count = 1
        else:
            # Each panel is read with all later rows. One more pass then computes the feature weights.
            pass_count = 1 + math.ceil(panel_count - panel_size * panel_count * (panel_count - 1) / 2 / row_count)
        if matrix.sparse:
            product_seconds = (matrix.nbytes / 8) ** 2 / matrix.feature_count * 10 / SPARSE_RATE
        else:
            product_rate = PIXEL_RATE if matrix.is_dense_uint8 else DOUBLE_RATE
            product_seconds = row_count**2 * matrix.feature_count / 2 / product_rate
        solve_operation_count = (
            self.complexity.cubic_coefficient * row_count**3
            + row_count * (3 * row_count + matrix.feature_count) * self.problem.response_count
        )
        read_seconds = pass_count * matrix.source_bytes / READ_RATE
        seconds = read_seconds + product_seconds + row_count**2 / SQUARE_RATE + solve_operation_count / DOUBLE_RATE
        peak_bytes = self._estimate_fixed_bytes() + 2 * min(_MIN_PANEL_ROWS, row_count) * matrix.row_bytes
        return CostEstimate(peak_bytes, pass_count, seconds)

    def build_reduced_problem(self) -> DenseProblem:
        matrix = self.problem.matrix
        row_count = len(matrix)
        gram = np.zeros((row_count, row_count))
        executor = self.problem.executor.with_reserved_bytes(gram.nbytes)
        shift = None
        for row_slice in iter_slices(row_count, self._choose_panel_size()):
            panel_matrix = matrix.take_rows(np.arange(row_slice.start, row_slice.stop))
            panel = executor.with_reserved_bytes(panel_matrix.nbytes).load_array(panel_matrix, "Reading samples")
            if shift is None:
                shift = _choose_shift(panel)
            thread_count = executor.to_driver_only().budget.thread_count
            _add_panel_gram(gram[row_slice, row_slice], panel, shift, thread_count)
            if row_slice.stop < row_count:
                multiply_by_panel = partial(_multiply_by_panel, panel, shift)
                later_rows = matrix.take_rows(np.arange(row_slice.stop, row_count))
                products = later_rows.map_blocks(
                    multiply_by_panel, len(panel_matrix), float, panel_matrix.nbytes, 2 * TILE_BYTES
                )
                start = row_slice.stop
                for block in executor.iter_blocks(products, "Comparing samples"):
                    stop = start + len(block)
                    gram[row_slice, start:stop] = block.T
                    start = stop
                del panel, multiply_by_panel, products
        if len(panel_matrix) == row_count:
            compute_weights = partial(_compute_weights_in_memory, panel)
        else:
            compute_weights = partial(_compute_weights_in_pass, matrix, executor)
        return build_dual_problem(
            mirror_upper_triangle(gram),
            build_responses(self.problem.label_indices),
            matrix.feature_count,
            partial(_to_primal_projection, compute_weights),
        )


def _choose_shift(panel: Block) -> Array:
    """Return the (d,) vector to subtract from all rows for numerical stability, or an empty array for none."""
    # Products of pixels are exact without a shift, and sparse rows must stay sparse.
    if is_dense_uint8(panel) or is_sparse(panel):
        return np.zeros(0)
    return panel.mean(axis=0, dtype=float)


def _iter_column_slices(column_count: int, row_count: int) -> Iterator[slice]:
    """Yield column slices that are small enough to convert at once, and large enough for a fast product."""
    return iter_slices(column_count, max(_MIN_TILE_COLUMNS, TILE_VALUES // row_count))


def _add_panel_gram(gram: Array, panel: Block, shift: Array, thread_count: int) -> None:
    """Add the dot products between the rows of ``panel - shift`` to ``gram``, in place."""
    if not len(shift):
        add_row_products(gram, panel.astype(float) if is_sparse(panel) else panel, thread_count)
        return
    for column_slice in _iter_column_slices(len(shift), len(panel)):
        add_row_products(gram, subtract_shift(panel[:, column_slice], shift[column_slice], float))


def _multiply_by_panel(panel: Block, shift: Array, block: Block) -> Array:
    """Return ``(block - shift) @ (panel - shift).T``."""
    if not len(shift):
        return compute_cross_products(block, panel)
    products = np.zeros((len(block), len(panel)))
    for column_slice in _iter_column_slices(len(shift), max(len(block), len(panel))):
        products += (
            subtract_shift(block[:, column_slice], shift[column_slice], float)
            @ subtract_shift(panel[:, column_slice], shift[column_slice], float).T
        )
    return products


class _WeightAccumulator:
    """Accumulates the d x k weights X'A for n x k ``coefficients`` A, and the column sums of X.

    Both are updated in place, because they are large.
    """

    def __init__(self, coefficients: Array, feature_count: int) -> None:
        self.coefficients = coefficients
        self.weights = np.zeros((feature_count, coefficients.shape[1]))
        self.column_sums = np.zeros(feature_count)

    def add(self, block: Block, _label_indices: Array, row_indices: Array) -> None:
        """Add ``block``, which holds the rows ``row_indices`` of X."""
        coefficients = self.coefficients[row_indices]
        ones = np.ones(len(row_indices))
        column_slices = [slice(None)] if is_sparse(block) else iter_slices(block.shape[1], _MIN_TILE_COLUMNS)
        for column_slice in column_slices:
            columns = (block if is_sparse(block) else block[:, column_slice]).astype(float, copy=False).T
            self.weights[column_slice] += columns @ coefficients
            self.column_sums[column_slice] += columns @ ones

    def get_state(self) -> AccumulatorState:
        return {"weights": self.weights, "sums": self.column_sums}

    def merge(self, state: AccumulatorState) -> Self:
        self.weights += state["weights"]
        self.column_sums += state["sums"]
        return self


def _to_primal_projection(compute_weights: Callable[[Array], _WeightAccumulator], coefficients: Array) -> Projection:
    """Convert n x k ``coefficients`` of the centered samples to a projection with d x k feature weights."""
    accumulator = compute_weights(coefficients - coefficients.mean(axis=0))
    return Projection(accumulator.column_sums / len(coefficients), accumulator.weights)


def _estimate_weights_requirement(matrix: LazyMatrix, component_count: int) -> MemoryRequirement:
    """Return the memory requirement of a pass with a `_WeightAccumulator` of ``component_count`` columns."""
    weight_bytes = 8 * matrix.feature_count * (component_count + 1)
    product_bytes = weight_bytes if matrix.sparse else 8 * _MIN_TILE_COLUMNS * component_count
    row_bytes = 8 * (2 * _MIN_TILE_COLUMNS + 2 * component_count)
    return MemoryRequirement(weight_bytes + product_bytes, row_bytes, batch_size=1024)


def _compute_weights_in_memory(panel: Block, coefficients: Array) -> _WeightAccumulator:
    """Return the feature weights for ``coefficients``, where ``panel`` holds all n samples."""
    accumulator = _WeightAccumulator(coefficients, panel.shape[1])
    row_indices = np.arange(len(coefficients))
    with limit_threads_for_work(coefficients.size * panel.shape[1]):
        accumulator.add(panel, row_indices, row_indices)
    return accumulator


def _compute_weights_in_pass(matrix: LazyMatrix, executor: Executor, coefficients: Array) -> _WeightAccumulator:
    """Return the feature weights for ``coefficients``, from one pass over ``matrix``."""
    accumulator_factory = partial(_WeightAccumulator, coefficients, matrix.feature_count)
    requirement = _estimate_weights_requirement(matrix, coefficients.shape[1])
    executor = executor.with_reserved_bytes(2 * coefficients.nbytes)
    return executor.reduce_blocks(matrix, accumulator_factory, requirement, "Forming directions")
