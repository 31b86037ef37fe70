"""Optimal sets of unit discriminant vectors that are mutually orthogonal or uncorrelated.

The functions work in principal coordinates, where St is diagonal and lengths equal those in the feature space.
``variances`` is the (p,) diagonal of St, and ``between_factor`` is a (k, p) matrix G with Sb = G'G.
"""

from collections.abc import Callable
from typing import ClassVar

import numpy as np
from scipy import linalg

from bigface.estimators.incremental import IncrementalSubspaceTransformer
from bigface.estimators.parameters import ParameterRule, make_choice_rule
from bigface.estimators.pca import select_principal_components
from bigface.estimators.ulda import compute_discriminants
from bigface.execution.budget import Memory
from bigface.execution.costs import REPEATED_EIGENVECTORS
from bigface.execution.labeled_matrix import LabeledMatrix
from bigface.linalg.blocks import Array
from bigface.linalg.projection import Projection
from bigface.linalg.rank import compute_eigenpairs
from bigface.linalg.reduced_problems import DenseProblem, PrincipalComponents
from bigface.linalg.threads import limit_threads_for_work

# The ratio w'Sb w / w'St w is this close to 1 only in the null space of Sw.
_NULL_SPACE_TOLERANCE = 1e-8
_MAX_TRACE_RATIO_ITERATIONS = 100

VectorSolver = Callable[[Array, Array, int], Array]
"""Maps ``variances``, ``between_factor`` and ``max_count`` to at most ``max_count`` column vectors."""


def solve_discriminant_vectors(
    components: PrincipalComponents, criterion: str, constraint: str, vector_count: int
) -> Array:
    """Return the coefficients of ``vector_count`` discriminant vectors, or of as many as there are ``components``.

    If a solver returns too few vectors, the search continues in their orthogonal complement.
    """
    solvers: list[VectorSolver]
    if constraint == "uncorrelated":
        solvers = [_solve_uncorrelated]
    else:
        solvers = [_solve_null_space, _ORTHOGONAL_SOLVERS[criterion]]
    vector_count = min(vector_count, len(components.variances))
    vectors = np.zeros((len(components.variances), 0))
    # The first iteration uses the principal basis itself.
    basis = None
    variances = components.variances
    between_factor = components.between_factor
    while vectors.shape[1] < vector_count:
        solver = solvers.pop(0) if len(solvers) > 1 else solvers[0]
        remaining_count = vector_count - vectors.shape[1]
        new_vectors = solver(variances, between_factor, remaining_count)
        if not new_vectors.shape[1] and solver is not _solve_null_space:
            if not vectors.shape[1]:
                break
            # Sb is zero in the complement, so all of its directions are equivalent.
            new_vectors = np.eye(len(variances), remaining_count)
        vectors = np.hstack([vectors, new_vectors if basis is None else basis @ new_vectors])
        if new_vectors.shape[1] and vectors.shape[1] < vector_count:
            complement = np.linalg.qr(vectors, mode="complete").Q[:, vectors.shape[1] :]
            variances, rotation = compute_eigenpairs(complement.T * components.variances @ complement)
            basis = complement @ rotation
            between_factor = components.between_factor @ basis
    return components.axes @ vectors


def _solve_uncorrelated(variances: Array, between_factor: Array, max_count: int) -> Array:
    """Return unit eigenvectors of Sb against St. Those in the null space of Sw tie, and are ordered by w'Sb w."""
    ratios, vectors = compute_discriminants(variances, between_factor)
    null_count = np.count_nonzero(ratios > 1 - _NULL_SPACE_TOLERANCE)
    vectors[:, :null_count] = _diagonalize_between_scatter(vectors[:, :null_count], between_factor)
    return (vectors / np.linalg.norm(vectors, axis=0))[:, :max_count]


def _solve_null_space(variances: Array, between_factor: Array, max_count: int) -> Array:
    """Return orthonormal vectors in the null space of Sw, by descending w'Sb w."""
    ratios, vectors = compute_discriminants(variances, between_factor)
    null_mask = ratios > 1 - _NULL_SPACE_TOLERANCE
    return _diagonalize_between_scatter(vectors[:, null_mask], between_factor)[:, :max_count]


def _diagonalize_between_scatter(vectors: Array, between_factor: Array) -> Array:
    """Return the orthonormal basis of the span of ``vectors`` in which Sb is diagonal and descending."""
    basis = np.linalg.qr(vectors).Q
    projected_factor = between_factor @ basis
    _, rotation = compute_eigenpairs(projected_factor.T @ projected_factor)
    return basis @ rotation


def _solve_foley_sammon(variances: Array, between_factor: Array, max_count: int) -> Array:
    """Return vectors of which each has the highest Fisher ratio among those orthogonal to its predecessors.

    With St whitened, each orthogonality constraint projects one direction out of the factor G. So each step needs
    the leading eigenvector of GG', which changes by a rank-one update.
    """
    scale = 1 / np.sqrt(variances)
    whitened_factor = between_factor * scale
    gram = whitened_factor @ whitened_factor.T
    min_ratio = 1e-12 * np.trace(gram)
    vectors, constraints = np.zeros((2, max_count, len(variances)))
    for index in range(max_count):
        with limit_threads_for_work(len(gram) ** 3):
            ratios, left_vectors = linalg.eigh(gram, subset_by_index=[len(gram) - 1] * 2, check_finite=False)
        if ratios[0] <= min_ratio:
            return vectors[:index].T
        whitened_vector = _orthonormalize_vector(left_vectors[:, 0] @ whitened_factor, constraints[:index])
        vectors[index] = _orthonormalize_vector(whitened_vector * scale, vectors[:index])
        constraints[index] = _orthonormalize_vector(vectors[index] * scale, constraints[:index])
        downdate = whitened_factor @ constraints[index]
        gram -= np.outer(downdate, downdate)
    return vectors.T


def _orthonormalize_vector(vector: Array, orthonormal_rows: Array) -> Array:
    """Return the normalized component of ``vector`` orthogonal to ``orthonormal_rows``, by two Gram-Schmidt passes."""
    for _ in range(2):
        vector = vector - (orthonormal_rows @ vector) @ orthonormal_rows
    return vector / np.linalg.norm(vector)


def _solve_ratio_trace(variances: Array, between_factor: Array, max_count: int) -> Array:
    """Return an orthonormal basis of the uncorrelated set. The ratio trace depends only on the span."""
    return np.linalg.qr(_solve_uncorrelated(variances, between_factor, max_count)).Q


def _solve_margin(variances: Array, between_factor: Array, max_count: int) -> Array:
    """Return the leading eigenvectors of Sb - Sw, which equals 2 Sb - St."""
    _, vectors = compute_eigenpairs(2 * between_factor.T @ between_factor - np.diag(variances))
    return vectors[:, :max_count]


def _solve_trace_ratio(variances: Array, between_factor: Array, max_count: int) -> Array:
    """Maximize tr(W'SbW) / tr(W'StW) by Newton's method. It is monotonic in tr(W'SbW) / tr(W'SwW)."""
    between_scatter = between_factor.T @ between_factor
    ratio = 0.0
    for _ in range(_MAX_TRACE_RATIO_ITERATIONS):
        vectors = compute_eigenpairs(between_scatter - np.diag(ratio * variances))[1][:, :max_count]
        previous_ratio = ratio
        ratio = float(np.square(between_factor @ vectors).sum() / (variances @ np.square(vectors)).sum())
        if ratio - previous_ratio <= 1e-13:
            break
    return vectors


_ORTHOGONAL_SOLVERS: dict[str, VectorSolver] = {
    "fisher": _solve_foley_sammon,
    "ratio-trace": _solve_ratio_trace,
    "margin": _solve_margin,
    "trace-ratio": _solve_trace_ratio,
}


class DiscriminantVectors(IncrementalSubspaceTransformer):
    """An optimal set of unit vectors that are mutually orthogonal, or uncorrelated (w_i'St w_j = 0).

    If Sw is singular, the first vectors come from its null space, by descending w'Sb w.

    Parameters
    ----------
    criterion : {"fisher", "ratio-trace", "margin", "trace-ratio"}
        The objective of an orthogonal set: w'Sb w / w'Sw w for one vector at a time (Foley and Sammon),
        tr((W'SwW)^-1 W'SbW), tr(W'(Sb - Sw)W), or tr(W'SbW) / tr(W'SwW). The uncorrelated set is the same for all.
    constraint : {"uncorrelated", "orthogonal"}
        The relation between the vectors.
    n_components : int, optional
        The number of vectors, by default c - 1. It may be larger, up to the number of principal components.
    n_pca : int, float, "auto", "classic" or None
        The principal components to keep first, as for `Fisherfaces`. By default all.
    solver : {"auto", "normal", "dual"}
        ``"normal"`` computes a d x d matrix, and ``"dual"`` an n x n one. ``"auto"`` selects the fastest that fits.
    memory : str or int, optional
        The memory budget of each process, such as ``"1GB"``. By default half of its available memory.

    Examples
    --------
    >>> import bigface as bf
    >>> X, y = bf.synthetic_faces(people=20, each=10)
    >>> bf.DiscriminantVectors("margin", "orthogonal").fit(X, y).transform(X).shape
    (200, 19)
    """

    complexity = REPEATED_EIGENVECTORS
    parameter_rules: ClassVar[dict[str, ParameterRule]] = {
        "constraint": make_choice_rule("uncorrelated", "orthogonal"),
        "criterion": make_choice_rule(*_ORTHOGONAL_SOLVERS),
    }

    def __init__(
        self,
        criterion: str = "fisher",
        constraint: str = "uncorrelated",
        n_components: int | None = None,
        *,
        n_pca: int | float | str | None = None,
        solver: str = "auto",
        memory: Memory = None,
    ) -> None:
        self.criterion = criterion
        self.constraint = constraint
        self.n_components = n_components
        self.n_pca = n_pca
        self.solver = solver
        self.memory = memory

    def get_max_components(self, problem: LabeledMatrix) -> int:
        """Return an upper bound on the column count of every projection that the fit computes.

        Parameters
        ----------
        problem : LabeledMatrix
            The n x d training matrix, with its labels.

        Returns
        -------
        int
            ``n_components``, or by default c - 1.
        """
        return self.n_components or problem.response_count

    def _compute_projection(self, problem: DenseProblem) -> Projection:
        vector_count = self.n_components or problem.class_count - 1
        components = select_principal_components(problem, self.n_pca)
        coefficients = solve_discriminant_vectors(components, self.criterion, self.constraint, vector_count)
        del components
        return problem.build_projection(coefficients)
