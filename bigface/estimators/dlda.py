"""Direct LDA: whiten Sb within its range, and then diagonalize Sw there."""

from typing import Any, ClassVar

import numpy as np

from bigface.estimators.incremental import IncrementalSubspaceTransformer
from bigface.estimators.solvers.centroid import CentroidSolver
from bigface.estimators.solvers.normal import NormalSolver
from bigface.estimators.solvers.solver import Solver
from bigface.execution.budget import Memory
from bigface.execution.class_sums import can_sum_in_memory
from bigface.execution.labeled_matrix import LabeledMatrix
from bigface.linalg.blocks import Array
from bigface.linalg.projection import Projection
from bigface.linalg.rank import compute_rank_tolerance
from bigface.linalg.reduced_problems import CentroidProblem, DenseProblem, WithinSpectrum


def solve_dlda(spectrum: WithinSpectrum, eta: float) -> Array:
    """Return the axes of ``spectrum`` by ascending eigenvalue of Sw, each scaled by (eta + eigenvalue)^(-1/2).

    An eigenvalue of zero is raised to the level of rounding error, so that the result for ``eta=0`` is finite.
    """
    order = np.argsort(spectrum.values, kind="stable")
    min_eigenvalue = compute_rank_tolerance(np.append(spectrum.values, 1.0))
    return spectrum.axes[:, order] / np.sqrt(eta + np.maximum(spectrum.values[order], min_eigenvalue))


class DirectLDAMixin:
    """The projection of direct LDA, for linear and kernel feature spaces."""

    eta: float
    n_components: Any

    def _compute_projection(self, problem: CentroidProblem | DenseProblem) -> Projection:
        coefficients = solve_dlda(problem.compute_within_spectrum(), self.eta)
        return problem.build_projection(coefficients[:, : self.n_components])


class DLDA(DirectLDAMixin, IncrementalSubspaceTransformer):
    """Direct LDA (Yu and Yang, 2001), with the regularization of R-LDA (Lu and others, 2005).

    Whitens Sb within its range, diagonalizes Sw there, and scales each vector by (eta + its eigenvalue of
    Sw)^(-1/2). It takes two passes and c x d memory. If that exceeds the budget and c > d, it takes one pass and
    d x d memory.

    Parameters
    ----------
    eta : float
        The regularization. 0 is Yu and Yang's method, and 1 scales by St. The small default tolerates a singular Sw.
    n_components : int, optional
        The maximum number of output columns. Those with the smallest within-class scatter are kept.
    memory : str or int, optional
        The memory budget of each process, such as ``"1GB"``. By default half of its available memory.

    Examples
    --------
    >>> import bigface as bf
    >>> X, y = bf.synthetic_faces(people=20, each=10)
    >>> bf.DLDA().fit(X, y).transform(X).shape
    (200, 19)
    """

    budget_remedy = "use smaller images, features of fixed length, or fewer people"
    _uses_qr: ClassVar[bool] = False

    def __init__(self, eta: float = 1e-3, *, n_components: int | None = None, memory: Memory = None) -> None:
        self.eta = eta
        self.n_components = n_components
        self.memory = memory

    def _list_solvers(self, problem: LabeledMatrix) -> list[Solver]:
        # The second pass needs all class means in memory. If they do not fit, Sw is computed as St - Sb.
        if problem.class_count > problem.matrix.feature_count and not can_sum_in_memory(problem):
            return [NormalSolver(problem, self.complexity)]
        return [CentroidSolver(problem, use_qr=self._uses_qr)]


class DLDAQR(DLDA):
    """`DLDA` by QR decomposition (Yang and Zheng, 2007). It gives the same distances.

    Both steps use a rank-revealing tall-skinny QR instead of a Gram matrix, so the condition number is never
    squared. The paper states the formula for ``eta=1``, but its table of results comes from a small eta.

    Parameters
    ----------
    eta : float
        The regularization. 0 is Yu and Yang's method, and 1 scales by St. The small default tolerates a singular Sw.
    n_components : int, optional
        The maximum number of output columns. Those with the smallest within-class scatter are kept.
    memory : str or int, optional
        The memory budget of each process, such as ``"1GB"``. By default half of its available memory.

    Examples
    --------
    >>> import bigface as bf
    >>> X, y = bf.synthetic_faces(people=20, each=10)
    >>> bf.DLDAQR().fit(X, y).transform(X).shape
    (200, 19)
    """

    _uses_qr = True
