"""SRDA and RDA: discriminant analysis by ridge regression on class responses.

The two methods span the same subspace, and differ only in the scaling of its axes.
"""

from typing import Any, ClassVar

import numpy as np

from bigface.estimators.incremental import IncrementalSubspaceTransformer
from bigface.estimators.parameters import ParameterRule, make_choice_rule
from bigface.estimators.solvers.lsqr import LsqrSolver
from bigface.estimators.solvers.solver import Solver
from bigface.execution.budget import Memory
from bigface.execution.costs import CHOLESKY, SolverComplexity
from bigface.execution.labeled_matrix import LabeledMatrix
from bigface.linalg.blocks import Array
from bigface.linalg.projection import Projection
from bigface.linalg.rank import compute_range_eigenpairs, compute_rank_tolerance
from bigface.linalg.reduced_problems import RidgeProblem, RidgeSolution

# For sparse data, "auto" considers a direct solver only if its Gram matrix is no larger than this or than the data.
_MAX_SPARSE_GRAM_BYTES = 128 << 20


def compute_default_alpha(problem: RidgeProblem) -> float:
    """Return 0.1 tr(St) / d, which makes the fit independent of the scale of the data."""
    return 0.1 * problem.trace / problem.feature_count


def solve_srda(solution: RidgeSolution, whiten: float, max_components: int | None) -> Array:
    """Return the ridge coefficients, rotated so that the most discriminant column is first.

    With M = Y'XW, the projected data has W'(St + alpha I)W = M and W'SbW = M^2. So an eigenvector of M with
    eigenvalue m has the regularized within-class scatter m (1 - m), and whitening needs no further pass. Each column
    is divided by that scatter to the power ``whiten / 2``.
    """
    eigenvalues, rotation = compute_range_eigenpairs(solution.explained, max_count=max_components)
    if whiten:
        within_scatters = eigenvalues * np.maximum(1 - eigenvalues, compute_rank_tolerance(eigenvalues))
        rotation = rotation / within_scatters ** (whiten / 2)
    return solution.coefficients @ rotation[:, :max_components]


class RidgeMixin:
    """The projection of SRDA and RDA, for linear and kernel feature spaces."""

    complexity: ClassVar[SolverComplexity] = CHOLESKY
    alpha: Any
    whiten: bool | float
    n_components: Any

    def _compute_projection(self, problem: RidgeProblem) -> Projection:
        self.alpha_ = compute_default_alpha(problem) if self.alpha == "auto" else float(self.alpha)
        coefficients = solve_srda(problem.solve_ridge(self.alpha_, bool(self.whiten)), self.whiten, self.n_components)
        self.n_iter_ = getattr(problem, "iteration_count", 1)
        return problem.build_projection(coefficients)


class _LinearRidgeTransformer(RidgeMixin, IncrementalSubspaceTransformer):
    """Base class of `SRDA` and `RDA`, which adds the LSQR solver."""

    parameter_rules: ClassVar[dict[str, ParameterRule]] = {"solver": make_choice_rule("auto", "normal", "dual", "lsqr")}
    budget_remedy = "use smaller images, features of fixed length, or fewer people"
    solver: str
    tol: float
    max_iter: int

    def _list_solvers(self, problem: LabeledMatrix) -> list[Solver]:
        matrix = problem.matrix
        direct_solvers = super()._list_solvers(problem)
        if matrix.sparse and self.solver == "auto":
            gram_bytes = {"normal": 8 * matrix.feature_count**2, "dual": 8 * len(matrix) ** 2}
            max_gram_bytes = max(_MAX_SPARSE_GRAM_BYTES, matrix.nbytes)
            direct_solvers = [solver for solver in direct_solvers if gram_bytes[solver.name] <= max_gram_bytes]
        return [*direct_solvers, LsqrSolver(problem, tol=self.tol, max_iter=self.max_iter)]


class SRDA(_LinearRidgeTransformer):
    """Spectral regression discriminant analysis (Cai, He and Han, 2008).

    Minimizes ``|XW - Y|^2 + alpha |W|^2`` for centered X, where Y holds c - 1 orthonormal responses that are
    constant within each class. The output has at most min(c - 1, d) columns, most discriminant first.

    Parameters
    ----------
    alpha : float or "auto"
        The ridge penalty, in the units of the data as in scikit-learn's ``Ridge``. ``"auto"`` is 0.1 tr(St) / d.
    solver : {"auto", "normal", "dual", "lsqr"}
        All give the same solution. ``"normal"`` takes one pass and d x d memory. ``"dual"`` takes n x n memory, and
        one pass if X fits. ``"lsqr"`` takes d x c memory and one pass per iteration. ``"auto"`` selects the fastest
        that fits.
    whiten : bool or float
        Also whiten the regularized within-class scatter of the output. False is the published method, and a number
        between 0 and 1 whitens partially.
    n_components : int, optional
        The maximum number of output columns. By default c - 1.
    tol : float
        LSQR stops when the estimated relative error of the fitted values is below this.
    max_iter : int
        LSQR stops with a ``ConvergenceWarning`` after this many iterations.
    memory : str or int, optional
        The memory budget of each process, such as ``"1GB"``. By default half of its available memory.

    Attributes
    ----------
    alpha_ : float
        The penalty that the fit used.
    n_iter_ : int
        The number of LSQR iterations, or 1 for a direct solver. `BaseSubspaceTransformer` lists the other attributes.

    Examples
    --------
    >>> import bigface as bf
    >>> X, y = bf.synthetic_faces(people=20, each=10)
    >>> bf.SRDA().fit(X, y).transform(X).shape
    (200, 19)
    """

    def __init__(
        self,
        alpha: float | str = "auto",
        *,
        solver: str = "auto",
        whiten: bool | float = False,
        n_components: int | None = None,
        tol: float = 1e-3,
        max_iter: int = 200,
        memory: Memory = None,
    ) -> None:
        self.alpha = alpha
        self.solver = solver
        self.whiten = whiten
        self.n_components = n_components
        self.tol = tol
        self.max_iter = max_iter
        self.memory = memory


class RDA(_LinearRidgeTransformer):
    """Regularized discriminant analysis: the generalized eigenvectors of Sb against Sw + alpha I.

    They are scaled so that W'(Sw + alpha I)W = I. This equals ``SRDA(whiten=True)``, and has the same cost.

    Parameters
    ----------
    alpha : float or "auto"
        The ridge penalty, in the units of the data as in scikit-learn's ``Ridge``. ``"auto"`` is 0.1 tr(St) / d.
    solver : {"auto", "normal", "dual", "lsqr"}
        All give the same solution. ``"normal"`` takes one pass and d x d memory. ``"dual"`` takes n x n memory, and
        one pass if X fits. ``"lsqr"`` takes d x c memory and one pass per iteration. ``"auto"`` selects the fastest
        that fits.
    n_components : int, optional
        The maximum number of output columns. By default c - 1.
    tol : float
        LSQR stops when the estimated relative error of the fitted values is below this.
    max_iter : int
        LSQR stops with a ``ConvergenceWarning`` after this many iterations.
    memory : str or int, optional
        The memory budget of each process, such as ``"1GB"``. By default half of its available memory.

    Attributes
    ----------
    alpha_ : float
        The penalty that the fit used.
    n_iter_ : int
        The number of LSQR iterations, or 1 for a direct solver. `BaseSubspaceTransformer` lists the other attributes.

    Examples
    --------
    >>> import bigface as bf
    >>> X, y = bf.synthetic_faces(people=20, each=10)
    >>> bf.RDA().fit(X, y).transform(X).shape
    (200, 19)
    """

    whiten = True

    def __init__(
        self,
        alpha: float | str = "auto",
        *,
        solver: str = "auto",
        n_components: int | None = None,
        tol: float = 1e-3,
        max_iter: int = 200,
        memory: Memory = None,
    ) -> None:
        self.alpha = alpha
        self.solver = solver
        self.n_components = n_components
        self.tol = tol
        self.max_iter = max_iter
        self.memory = memory
