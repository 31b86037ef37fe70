"""The pass that computes the moments of a labeled matrix, and cost estimates for it and for fits to its result."""

from functools import partial

import numpy as np

from bigface.execution.budget import MemoryRequirement
from bigface.execution.class_sums import select_class_sum_strategy
from bigface.execution.costs import DOUBLE_RATE, PIXEL_RATE, SPARSE_RATE, SQUARE_RATE, CostEstimate, SolverComplexity
from bigface.execution.labeled_matrix import LabeledMatrix
from bigface.linalg.accumulators import AccumulatorPair, RowCollector
from bigface.linalg.blocks import TILE_BYTES, Array, Block
from bigface.linalg.moments import Moments, MomentsAccumulator
from bigface.linalg.products import BLOCK_ROWS, estimate_scratch_bytes
from bigface.linalg.scatter import Scatter


def gather_moments(problem: LabeledMatrix) -> Moments:
    """Return the class statistics and the d x d scatter matrix of ``problem``, from one pass."""
    moments, _ = _run_moment_pass(problem, np.zeros(0, int))
    return moments


def gather_moments_and_rows(problem: LabeledMatrix, row_indices: Array) -> tuple[Moments, Block]:
    """Return the moments of ``problem``, and its rows at the ascending ``row_indices``, from one pass."""
    moments, collector = _run_moment_pass(problem, row_indices)
    if len(row_indices):
        return moments, collector.get_rows()
    return moments, problem.executor.load_array(problem.matrix.take_rows(row_indices), "Reading")


def _run_moment_pass(problem: LabeledMatrix, row_indices: Array) -> tuple[Moments, RowCollector]:
    """Return the moments of ``problem``, and a collector that holds its rows at ``row_indices``."""
    matrix = problem.matrix
    sum_strategy = select_class_sum_strategy(problem, needs_between=True)
    use_float32 = matrix.dtype.kind == "f" and matrix.dtype.itemsize <= 4 and problem.is_large
    scatter_factory = partial(Scatter.create_empty, matrix.feature_count, np.float32 if use_float32 else np.float64)
    moments_factory = partial(MomentsAccumulator.from_factories, sum_strategy.accumulator_factory, scatter_factory)
    accumulator_factory = partial(AccumulatorPair.from_factories, moments_factory, partial(RowCollector, row_indices))
    requirement = _estimate_pass_requirement(problem, len(row_indices))
    accumulators = sum_strategy.executor.reduce_blocks(
        matrix, accumulator_factory, requirement, "Gathering statistics", problem.label_indices
    )
    resident_bytes = _estimate_resident_bytes(problem, len(row_indices))
    class_statistics = sum_strategy.finalize_sums(accumulators.first.classes, resident_bytes)
    return Moments(class_statistics, accumulators.first.scatter), accumulators.second


def _estimate_pass_requirement(problem: LabeledMatrix, collected_row_count: int) -> MemoryRequirement:
    """Return the memory requirement of a moment pass that also collects ``collected_row_count`` rows."""
    matrix = problem.matrix
    sums_requirement = select_class_sum_strategy(problem, needs_between=True).requirement
    scatter_bytes = 8 * matrix.feature_count**2
    scratch_bytes = estimate_scratch_bytes(matrix.feature_count, matrix.is_dense_uint8) * (3 if matrix.sparse else 1)
    # Each thread holds the running total, and the products of one block.
    product_bytes = scatter_bytes + scratch_bytes + min(TILE_BYTES, scatter_bytes)
    converted_row_bytes = (2 if matrix.sparse else 1) * matrix.row_bytes
    # The collected rows are copied once, when their blocks are concatenated.
    collected_bytes = 2 * collected_row_count * matrix.row_bytes
    return MemoryRequirement(
        sums_requirement.thread_bytes + product_bytes,
        sums_requirement.row_bytes + converted_row_bytes,
        collected_bytes,
        BLOCK_ROWS,
    )


def _estimate_resident_bytes(problem: LabeledMatrix, collected_row_count: int) -> float:
    """Return the size of the scatter matrix and the collected rows, which are resident while the sums are finalized."""
    return 8 * problem.matrix.feature_count**2 + collected_row_count * problem.matrix.row_bytes


def estimate_moments_cost(problem: LabeledMatrix, collected_row_count: int = 0) -> CostEstimate:
    """Return the cost of computing the moments of ``problem`` while collecting ``collected_row_count`` rows."""
    matrix = problem.matrix
    if matrix.sparse:
        seconds = len(matrix) * (matrix.row_bytes / 8) ** 2 * 10 / SPARSE_RATE
    else:
        product_rate = PIXEL_RATE if matrix.is_dense_uint8 else DOUBLE_RATE
        seconds = len(matrix) * matrix.feature_count**2 / 2 / product_rate
    pass_cost = problem.estimate_pass_cost(_estimate_pass_requirement(problem, collected_row_count), seconds)
    finalize_cost = select_class_sum_strategy(problem, needs_between=True).finalize_cost
    resident_bytes = _estimate_resident_bytes(problem, collected_row_count)
    return pass_cost.add_stage(finalize_cost.with_resident_bytes(resident_bytes))


def estimate_moments_bytes(problem: LabeledMatrix) -> float:
    """Return the resident size of the moments of ``problem``."""
    return select_class_sum_strategy(problem, needs_between=True).resident_bytes + 8 * problem.matrix.feature_count**2


def estimate_solve_cost(problem: LabeledMatrix, complexity: SolverComplexity) -> CostEstimate:
    """Return the cost of fitting a method to the moments of ``problem``, including the memory of the moments."""
    feature_count = problem.matrix.feature_count
    response_count = problem.response_count
    # The centered scatter matrix and the factor of Sb are needed in addition to the method's arrays.
    column_count = (1 + complexity.square_matrix_count) * feature_count + (
        1 + complexity.thin_matrix_count
    ) * response_count
    tile_bytes = min(TILE_BYTES, 8 * feature_count * max(feature_count, problem.class_count))
    solve_bytes = 8 * feature_count * column_count + 2 * tile_bytes
    operation_count = complexity.cubic_coefficient * feature_count**3 + feature_count**2 * response_count
    seconds = feature_count**2 / SQUARE_RATE + operation_count / DOUBLE_RATE
    return CostEstimate(estimate_moments_bytes(problem) + solve_bytes, 0, seconds)


def estimate_downdate_cost(
    problem: LabeledMatrix, complexity: SolverComplexity, affected_class_count: int
) -> CostEstimate:
    """Return the cost of subtracting rows of ``affected_class_count`` classes from the moments, and of a fit to them.

    The memory of the subtracted rows is not included.
    """
    feature_count = problem.matrix.feature_count
    # The downdated moments hold a scatter matrix, the sums of the affected classes and the counts of all classes.
    downdated_bytes = 8 * (feature_count * (feature_count + affected_class_count) + problem.class_count)
    scratch_bytes = 8 * feature_count * (2 * feature_count + 3 * affected_class_count + BLOCK_ROWS // 2)
    downdate_cost = CostEstimate(estimate_moments_bytes(problem) + scratch_bytes)
    return downdate_cost.add_stage(estimate_solve_cost(problem, complexity)).with_resident_bytes(downdated_bytes)
