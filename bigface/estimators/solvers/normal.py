"""The normal-equations solver, which computes the d x d scatter matrix and the class sums in one pass."""

from dataclasses import dataclass

from bigface.estimators.solvers.moment_pass import estimate_moments_cost, estimate_solve_cost, gather_moments
from bigface.estimators.solvers.solver import ProjectionFunction, Solver
from bigface.execution.costs import CostEstimate, SolverComplexity
from bigface.linalg.moments import Moments
from bigface.linalg.projection import Projection
from bigface.linalg.reduced_problems import DenseProblem
from bigface.linalg.threads import limit_threads_for_work


@dataclass(frozen=True)
class NormalSolver(Solver):
    """Builds the primal problem from the moments of the samples."""

    name = "normal"
    needs_only_moments = True
    complexity: SolverComplexity

    @property
    def cost(self) -> CostEstimate:
        return estimate_moments_cost(self.problem).add_stage(estimate_solve_cost(self.problem, self.complexity))

    def build_reduced_problem(self) -> DenseProblem:
        return gather_moments(self.problem).to_reduced_problem()

    def solve_with(self, compute_projection: ProjectionFunction) -> Projection:
        return solve_from_moments(gather_moments(self.problem), compute_projection, self.complexity)


def solve_from_moments(
    moments: Moments, compute_projection: ProjectionFunction, complexity: SolverComplexity
) -> Projection:
    """Apply ``compute_projection`` to the primal problem of ``moments``, with BLAS threads to suit ``complexity``."""
    feature_count = moments.classes.feature_count
    operation_count = (
        2 * feature_count**2 * (complexity.cubic_coefficient * feature_count + moments.classes.class_count)
    )
    with limit_threads_for_work(operation_count):
        return compute_projection(moments.to_reduced_problem())
