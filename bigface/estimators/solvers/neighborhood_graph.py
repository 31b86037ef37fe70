"""The solver of the neighborhood methods, which loads the samples by class regardless of their stored order."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from bigface import progress
from bigface.estimators.solvers.reconstruction import compute_residual_scatter
from bigface.estimators.solvers.solver import Solver
from bigface.execution.budget import MemoryRequirement
from bigface.execution.costs import DOUBLE_RATE, READ_RATE, CostEstimate
from bigface.execution.lazy_matrix import as_work_items
from bigface.linalg.accumulators import SumAccumulator
from bigface.linalg.blocks import TILE_VALUES, Array, Block
from bigface.linalg.projection import Projection
from bigface.linalg.reduced_problems import DenseProblem, NeighborhoodProblem

_BLOCK_ROWS = 1024
_PROGRESS_DESCRIPTION = "Finding neighbors"


@dataclass(frozen=True)
class NeighborhoodSolver(Solver):
    """Computes Sm from batches of whole classes, in the coordinates that ``inner_solver`` provides."""

    inner_solver: Solver

    @property
    def name(self) -> str:
        return self.inner_solver.name

    @property
    def max_dimension(self) -> int:
        return self.inner_solver.max_dimension

    @property
    def approximated_row_count(self) -> int:
        return self.inner_solver.approximated_row_count

    @property
    def cost(self) -> CostEstimate:
        matrix = self.problem.matrix
        budget = self.problem.executor.budget
        min_bytes = self._estimate_min_bytes()
        # A batch loads every chunk that contains one of its rows. If the solver cannot fit, there are no batches.
        class_batches = self._iter_class_batches() if budget.can_fit(min_bytes) else ()
        loaded_row_count = sum(
            matrix.take_rows(np.sort(row_indices)).count_loaded_rows(budget.read_bytes) for row_indices in class_batches
        )
        pass_count = math.ceil(loaded_row_count / matrix.count_loaded_rows(budget.read_bytes))
        pair_count = float(np.square(self.problem.class_sizes).sum())
        operation_count = self.max_dimension * (len(matrix) * (matrix.feature_count + self.max_dimension) + pair_count)
        seconds = pass_count * matrix.source_bytes / READ_RATE + operation_count / DOUBLE_RATE
        return self.inner_solver.cost.add_stage(CostEstimate(min_bytes, pass_count, seconds))

    def build_reduced_problem(self) -> NeighborhoodProblem:
        dense_problem = self.inner_solver.build_reduced_problem()
        assert isinstance(dense_problem, DenseProblem)
        return NeighborhoodProblem(
            dense_problem.row_count,
            dense_problem.class_count,
            dense_problem.feature_count,
            dense_problem.build_projection,
            dense_problem,
            self._compute_residual_scatter,
        )

    def _estimate_requirement(self, class_size: int) -> MemoryRequirement:
        """Return the memory requirement for blocks of classes that have ``class_size`` samples each."""
        matrix = self.problem.matrix
        scratch_bytes = 16 * self.max_dimension**2 + 8 * (8 * TILE_VALUES + 128 * class_size)
        thread_bytes = min(scratch_bytes, 64 * len(matrix) * (self.max_dimension + class_size))
        class_bytes = class_size * (8 * self.max_dimension + matrix.row_bytes)
        return MemoryRequirement(thread_bytes, class_bytes, batch_size=max(1, _BLOCK_ROWS // class_size))

    def _estimate_min_bytes(self) -> float:
        """Return the smallest memory budget in which the largest class can be processed."""
        matrix = self.problem.matrix
        max_class_size = int(self.problem.class_sizes.max())
        scratch_bytes = self._estimate_requirement(max_class_size).estimate_min_bytes()
        class_bytes = 2 * max_class_size * matrix.row_bytes
        read_bytes = self.problem.executor.add_read_requirement(matrix, MemoryRequirement()).estimate_min_bytes()
        projection_bytes = 8 * self.max_dimension * (2 * matrix.feature_count + 3 * self.max_dimension)
        return scratch_bytes + class_bytes + read_bytes + projection_bytes

    def _iter_class_batches(self) -> Iterator[Array]:
        """Yield the row indices of as many whole classes as fit in memory, sorted by class size and then by class."""
        problem = self.problem
        row_class_sizes = problem.class_sizes[problem.label_indices]
        # Classes of equal size are processed together. A class of one sample has no neighbors, and is skipped.
        singleton_count = np.count_nonzero(row_class_sizes == 1)
        row_indices = np.lexsort((problem.label_indices, row_class_sizes))[singleton_count:]
        available_bytes = problem.executor.budget.get_remaining_bytes(self._estimate_min_bytes()) / 2
        max_row_count = int(available_bytes / problem.matrix.row_bytes)
        return _split_at_class_boundaries(row_indices, problem.label_indices, max_row_count)

    def _compute_residual_scatter(self, projection: Projection, neighbor_count: int, ridge: float) -> Array:
        """Return Sm in the output coordinates of ``projection``. See `compute_residual_scatter` for the parameters."""
        problem = self.problem
        matrix = problem.matrix
        row_class_sizes = problem.class_sizes[problem.label_indices]
        scatter = np.zeros((projection.dimension,) * 2)
        with (
            progress.track_progress(_PROGRESS_DESCRIPTION, int(np.count_nonzero(row_class_sizes > 1))) as advance,
            progress.install_listener(None),
        ):
            for row_indices in self._iter_class_batches():
                sorted_indices = np.sort(row_indices)
                executor = problem.executor.with_reserved_bytes(len(row_indices) * matrix.row_bytes)
                block = executor.load_array(matrix.take_rows(sorted_indices), "Loading classes")
                compute_term = partial(_compute_class_residual_scatter, block, projection, neighbor_count, ridge)
                accumulator_factory = partial(SumAccumulator, compute_term, scatter.shape)
                local_executor = executor.to_driver_only()
                size_boundaries = np.flatnonzero(np.diff(row_class_sizes[row_indices])) + 1
                for equal_size_indices in np.split(row_indices, size_boundaries):
                    class_size = int(row_class_sizes[equal_size_indices[0]])
                    classes = as_work_items(np.searchsorted(sorted_indices, equal_size_indices).reshape(-1, class_size))
                    requirement = self._estimate_requirement(class_size)
                    scatter += local_executor.reduce_blocks(
                        classes, accumulator_factory, requirement, _PROGRESS_DESCRIPTION
                    ).total
                advance(len(row_indices))
                del block, compute_term, accumulator_factory
        return scatter


def _split_at_class_boundaries(row_indices: Array, label_indices: Array, max_row_count: int) -> Iterator[Array]:
    """Split ``row_indices``, which are grouped by class, into parts of at most ``max_row_count`` rows or one class."""
    class_ends = np.append(np.flatnonzero(np.diff(label_indices[row_indices])) + 1, len(row_indices))
    start = 0
    while start < len(row_indices):
        first_class, stop_class = np.searchsorted(class_ends, [start, start + max_row_count], side="right")
        stop = int(class_ends[max(first_class, stop_class - 1)])
        yield row_indices[start:stop]
        start = stop


def _compute_class_residual_scatter(
    block: Block, projection: Projection, neighbor_count: int, ridge: float, class_rows: Array, _label_indices: Array
) -> Array:
    """Return the term of Sm for g classes of m samples. ``class_rows`` holds their (g, m) row indices in ``block``."""
    groups = projection(block[class_rows.ravel()]).reshape(*class_rows.shape, -1)
    return compute_residual_scatter(groups, neighbor_count, ridge)
