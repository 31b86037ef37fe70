"""The solver interface, and the selection of a solver by its estimated cost."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from bigface.execution.costs import CostEstimate
from bigface.execution.labeled_matrix import LabeledMatrix
from bigface.linalg.projection import Projection
from bigface.linalg.reduced_problems import ReducedProblem

ProjectionFunction = Callable[[Any], Projection]
"""The mathematics of a method: it maps a `ReducedProblem` to a projection."""


@dataclass(frozen=True)
class Solver(ABC):
    """An algorithm that reads a labeled matrix and builds a `ReducedProblem`. Constructing one reads no data."""

    needs_only_moments: ClassVar[bool] = False
    """Whether the same fit can be made from moments that were computed separately, merged or downdated."""
    problem: LabeledMatrix

    @property
    @abstractmethod
    def name(self) -> str:
        """The value of the estimator's ``solver_`` attribute."""

    @property
    @abstractmethod
    def cost(self) -> CostEstimate:
        """The estimated cost of the whole fit, including the method's computation on the reduced problem."""

    @property
    def max_dimension(self) -> int:
        """An upper bound on the rank of the reduced problem."""
        return min(len(self.problem.matrix), self.problem.matrix.feature_count)

    @property
    def approximated_row_count(self) -> int:
        """The number of samples that are represented only approximately."""
        return 0

    @abstractmethod
    def build_reduced_problem(self) -> ReducedProblem:
        """Read the matrix, and return the problem that a method solves."""

    def solve_with(self, compute_projection: ProjectionFunction) -> Projection:
        """Build the reduced problem, and return the result of ``compute_projection`` for it."""
        return compute_projection(self.build_reduced_problem())


def select_solver(solvers: Sequence[Solver], operation_name: str, remedy: str) -> Solver:
    """Return the most exact of the ``solvers`` that fit in the memory budget, and of those the fastest.

    If none fits, raise a BudgetError whose message includes ``operation_name`` and ``remedy``.
    """
    problem = solvers[0].problem
    budget = problem.executor.budget
    costs = [solver.cost for solver in solvers]
    budget.require_bytes(
        min(cost.memory_bytes for cost in costs), f"{operation_name} on {problem.format_size()}", remedy
    )
    feasible_indices = [index for index, cost in enumerate(costs) if budget.can_fit(cost.memory_bytes)]
    best_index = min(feasible_indices, key=lambda index: (solvers[index].approximated_row_count, costs[index].seconds))
    return solvers[best_index]
