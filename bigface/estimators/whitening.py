"""Within-class whitening, the default method of a `Recognizer`.

It shrinks the directions in which the samples of one identity vary, and keeps all the others.
"""

from typing import ClassVar

import numpy as np
from scipy import linalg
from sklearn.base import clone

from bigface.estimators.incremental import IncrementalSubspaceTransformer
from bigface.estimators.parameters import BOOLEAN, POSITIVE_NUMBER, ParameterRule
from bigface.estimators.solvers.dual import DualSolver
from bigface.estimators.solvers.normal import NormalSolver
from bigface.estimators.solvers.solver import Solver
from bigface.execution.budget import Memory
from bigface.execution.costs import EIGENVECTORS, SolverComplexity
from bigface.execution.labeled_matrix import LabeledMatrix
from bigface.linalg.blocks import Array
from bigface.linalg.low_rank_projection import LowRankProjection
from bigface.linalg.projection import Projection
from bigface.linalg.rank import compute_range_eigenpairs
from bigface.linalg.reduced_problems import DenseProblem

# Sw is computed as St - Sb, so a tr(Sw) / tr(St) below this is rounding error: no class has two distinct samples.
_MIN_WITHIN_FRACTION = 1e-6
# The minimum penalty, relative to tr(St). It exceeds the negative eigenvalues that float32 products leave in Sw.
_MIN_PENALTY_FRACTION = 1e-7
# In this range float32 can represent the mean square of the data, and therefore its products with float32 weights.
_MIN_FLOAT32_VARIANCE = 1e-12
_MAX_FLOAT32_VARIANCE = 1e18
# With at most this many identities, focus has no effect.
_MAX_IDENTITIES_WITHOUT_FOCUS = 7
# The minimum weight of the complement of the between-class directions, relative to their median weight.
_MIN_COMPLEMENT_WEIGHT = 0.15


def solve_whitening(problem: DenseProblem, shrinkage: float, focus_identity_count: int) -> Projection:
    """Return the map x -> (x - mean) (I + Sw / penalty)^(-1/2), up to a rotation. ``problem.square`` is overwritten.

    The penalty is ``shrinkage`` times the mean eigenvalue of Sw. The between-class directions are then amplified,
    with the strength for ``focus_identity_count`` identities. A count of 0 disables that step.
    """
    within_scatter = _compute_within_scatter(problem)
    within_trace = float(np.trace(within_scatter))
    # Without within-class variation the penalty is infinite, and whitening is the identity map.
    has_variation = within_trace > _MIN_WITHIN_FRACTION * problem.trace
    penalty = shrinkage * within_trace / problem.feature_count if has_variation else np.inf
    penalty = max(penalty, _MIN_PENALTY_FRACTION * problem.trace)
    total_variance = problem.trace / problem.row_count
    dtype = np.float32 if _MIN_FLOAT32_VARIANCE < total_variance < _MAX_FLOAT32_VARIANCE else np.float64
    between_variance = (problem.trace - within_trace) / problem.row_count

    if not problem.is_dual:
        # The result is stored as dtype, so every step but the factorization can use it too.
        inverse_root = _compute_inverse_cholesky(within_scatter, penalty, dtype)
        between_factor = (inverse_root.T @ problem.right_hand_side.astype(dtype)).astype(float)
        focus_factors = _compute_focus_factors(between_factor, penalty, focus_identity_count).astype(dtype)
        projection = problem.build_projection(
            inverse_root + inverse_root @ focus_factors @ focus_factors.T if focus_factors.size else inverse_root
        )
        return Projection(shrink_mean(projection.mean, between_variance, problem.class_count), projection.weights)

    eigenvalues, eigenvectors = compute_range_eigenpairs(within_scatter)
    # Rounding leaves components of the class means in the eigenvectors, which a small penalty would amplify.
    eigenvectors = eigenvectors - problem.right_hand_side @ (problem.right_hand_side.T @ eigenvectors)
    scale = np.sqrt((1 - np.sqrt(compute_retained_fraction(eigenvalues, penalty))) / eigenvalues)
    # Both sets of coefficients are projected in one call, because each call may be a pass over the data.
    projection = problem.build_projection(np.hstack([eigenvectors * scale, problem.right_hand_side]))
    weights, between_factor = np.hsplit(projection.weights, [len(eigenvalues)])
    focus_factors = _compute_focus_factors(
        between_factor - weights @ (weights.T @ between_factor), penalty, focus_identity_count
    )
    mean = shrink_mean(projection.mean, between_variance, problem.class_count)
    return LowRankProjection(mean, weights.astype(dtype), between_class_factors=focus_factors.astype(dtype))


def _compute_focus_factors(between_factor: Array, penalty: float, identity_count: int) -> Array:
    """Return B such that I + BB' amplifies the between-class directions, with the weights of ``SRDA(whiten=0.5)``.

    ``between_factor`` is a d x k factor of the whitened Sb. The complement of its range changes the norm of a sample
    with the lighting, and so all of its cosine similarities. But only the complement separates non-mated probes from
    a small gallery, so its weight rises as ``identity_count`` falls. With an infinite ``penalty`` there is no
    within-class variation to distinguish identity from lighting, and B has no columns.
    """
    if identity_count <= _MAX_IDENTITIES_WITHOUT_FOCUS or np.isinf(penalty):
        return between_factor[:, :0]
    complement_weight = max(_MIN_COMPLEMENT_WEIGHT, _MAX_IDENTITIES_WITHOUT_FOCUS / identity_count)
    eigenvalues, eigenvectors = compute_range_eigenpairs(between_factor.T @ between_factor, 1e-8)
    weights = eigenvalues**0.25 * np.sqrt(compute_retained_fraction(eigenvalues, penalty))
    median_weight = np.median(weights if len(weights) else 1)
    gains = np.maximum(weights / (complement_weight * median_weight), 1)
    return between_factor @ (eigenvectors * np.sqrt((gains - 1) / eigenvalues))


def compute_retained_fraction(eigenvalues: Array, penalty: float) -> Array:
    """Return the fraction of the variance that whitening retains, for each of the ``eigenvalues`` of Sw."""
    return 1 / (1 + np.maximum(eigenvalues, 0) / penalty)


def shrink_mean(mean: Array, between_variance: float, identity_count: int) -> Array:
    """Return the James-Stein estimate of the population mean, from the ``mean`` of ``identity_count`` identities.

    The mean of a few identities is mostly specific to them. Subtracting it would make all non-mated probes similar.
    """
    squared_norm = float(mean @ mean)
    if identity_count < 2 or not squared_norm:
        return np.zeros_like(mean)
    return mean * max(0.0, 1 - between_variance / (identity_count - 1) / squared_norm)


def _compute_within_scatter(problem: DenseProblem) -> Array:
    """Overwrite ``problem.square`` with Sw or, in the dual, with the Gram matrix of the class-centered samples."""
    scatter = problem.gram
    target = problem.right_hand_side
    if problem.is_dual:
        scatter -= target @ (target.T @ scatter)
        scatter -= (scatter @ target) @ target.T
    else:
        scatter -= target @ target.T
    return scatter


def _compute_inverse_cholesky(within_scatter: Array, penalty: float, dtype: type) -> Array:
    """Return the inverse Cholesky factor of I + Sw / ``penalty``. ``within_scatter`` is overwritten.

    This takes a tenth of the time of a symmetric inverse square root.
    """
    within_scatter /= penalty
    np.fill_diagonal(within_scatter, within_scatter.diagonal() + 1)
    factor = linalg.cholesky(within_scatter.T, overwrite_a=True, check_finite=False).astype(dtype, copy=False)
    invert_triangular = linalg.get_lapack_funcs("trtri", [factor])
    return invert_triangular(factor, overwrite_c=True)[0]


class Whitening(IncrementalSubspaceTransformer):
    """Within-class whitening: `RDA` without the truncation to c - 1 dimensions.

    Maps x to (x - mean) (I + Sw / penalty)^(-1/2), up to a rotation. The output has all d columns, so it keeps the
    directions that separate unseen identities. It takes one pass, with a d x d or an n x n matrix. One training
    identity is sufficient.

    Parameters
    ----------
    shrinkage : float
        The penalty, as a multiple of the mean eigenvalue of Sw. A larger value changes the data less.
    focus : bool
        Also amplify the directions in which the class means differ, by a factor that grows with the number of
        identities to about 7. It suits image features, of whose variance little is due to identity, but not deep
        embeddings. It has no effect with fewer than 8 identities, or if none has two distinct samples.
    solver : {"auto", "normal", "dual"}
        ``"normal"`` computes a d x d matrix, and ``"dual"`` an n x n one. ``"auto"`` selects the fastest that fits.
    memory : str or int, optional
        The memory budget of each process, such as ``"1GB"``. By default half of its available memory.

    Examples
    --------
    >>> import bigface as bf
    >>> X, y = bf.synthetic_faces(people=20, each=10)
    >>> bf.Whitening().fit(X, y).transform(X).shape
    (200, 1024)
    """

    min_class_count = 1
    parameter_rules: ClassVar[dict[str, ParameterRule]] = {"shrinkage": POSITIVE_NUMBER, "focus": BOOLEAN}
    complexity = SolverComplexity(square_matrix_count=1, cubic_coefficient=1 / 3)
    _full_identity_count: int | None = None

    def __init__(
        self, shrinkage: float = 1.0, *, focus: bool = False, solver: str = "auto", memory: Memory = None
    ) -> None:
        self.shrinkage = shrinkage
        self.focus = focus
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
            d, because whitening keeps all dimensions.
        """
        return problem.matrix.feature_count

    def clone_for_subset(self) -> "Whitening":
        """Return an unfitted copy that applies this fit's strength of ``focus`` to a subset of its identities.

        Returns
        -------
        Whitening
            The copy, with the same parameters.
        """
        estimator = clone(self)
        estimator._full_identity_count = len(self.classes_)
        return estimator

    @property
    def components_(self) -> Array:
        """The whitening matrix, of shape (d, d). It is computed on each access."""
        return self.projection_(np.eye(self.n_features_in_) + self.mean_).T

    def _list_solvers(self, problem: LabeledMatrix) -> list[Solver]:
        return [NormalSolver(problem, self.complexity), DualSolver(problem, EIGENVECTORS, len(problem.matrix))]

    def _compute_projection(self, problem: DenseProblem) -> Projection:
        identity_count = self._full_identity_count or problem.class_count
        return solve_whitening(problem, self.shrinkage, identity_count if self.focus else 0)
