"""Neighborhood-preserving embeddings: NPE, NPDE and KONPDE.

Each sample is reconstructed from its nearest neighbors, and Sm is the scatter matrix of the residuals. The functions
work in p principal coordinates, where ``residual_scatter`` is the p x p matrix Sm.
"""

from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np

from bigface.dataset.faceset import FaceSet
from bigface.estimators.base import BaseSubspaceTransformer
from bigface.estimators.kernel import KernelSubspaceTransformer
from bigface.estimators.pca import select_principal_components
from bigface.estimators.solvers.kernel_features import RandomState
from bigface.estimators.solvers.neighborhood_graph import NeighborhoodSolver
from bigface.estimators.solvers.solver import Solver
from bigface.estimators.srda import compute_default_alpha
from bigface.estimators.ulda import compute_discriminants
from bigface.execution.budget import Memory
from bigface.execution.costs import REPEATED_EIGENVECTORS, SolverComplexity
from bigface.execution.labeled_matrix import LabeledMatrix
from bigface.linalg.blocks import Array
from bigface.linalg.projection import Projection
from bigface.linalg.rank import compute_eigenpairs, compute_range_eigenpairs
from bigface.linalg.reduced_problems import NeighborhoodProblem, PrincipalComponents

_DEFAULT_UNLABELED_COMPONENT_COUNT = 50


def solve_npe(components: PrincipalComponents, residual_scatter: Array, alpha: float) -> Array:
    """Return the unit column vectors that minimize Sm + alpha I against St, best first."""
    scale = 1 / np.sqrt(components.variances)
    whitened_scatter = (residual_scatter + alpha * np.eye(len(residual_scatter))) * np.outer(scale, scale)
    return _normalize_columns(compute_eigenpairs(whitened_scatter)[1][:, ::-1] * scale[:, None])


def solve_npde(components: PrincipalComponents, residual_scatter: Array, alpha: float) -> Array:
    """Return the unit column vectors that maximize Sb against Sm + alpha I, best first.

    They are computed against Sb + Sm + alpha I, which gives the same vectors and also works if Sm is singular.
    """
    between_factor = components.between_factor
    variances, rotation = compute_range_eigenpairs(
        between_factor.T @ between_factor + residual_scatter + alpha * np.eye(len(residual_scatter))
    )
    _, vectors = compute_discriminants(variances, between_factor @ rotation)
    return _normalize_columns(rotation @ vectors)


def compute_schur_vectors(eigenvectors: Array) -> Array:
    """Return an orthonormal basis whose first k columns span the first k ``eigenvectors``, for every k."""
    return np.linalg.qr(eigenvectors).Q


def _normalize_columns(vectors: Array) -> Array:
    return vectors / np.linalg.norm(vectors, axis=0)


class NeighborhoodSubspaceTransformer(BaseSubspaceTransformer):
    """Base class of the methods that use Sm.

    One pass computes the principal coordinates. Another loads the samples by class, and is repeated for as many
    batches of classes as the memory budget requires. The samples of one class must fit in the budget.
    """

    complexity: ClassVar[SolverComplexity] = REPEATED_EIGENVECTORS
    budget_remedy = "use SRDA or DLDAQR, or smaller images, or fewer images of each person"
    alpha: Any
    n_neighbors: int
    local_ridge: float
    n_pca: Any

    def get_max_components(self, problem: LabeledMatrix) -> int:
        """Return an upper bound on the column count of every projection that the fit computes.

        Parameters
        ----------
        problem : LabeledMatrix
            The n x d training matrix, with its labels.

        Returns
        -------
        int
            n, which bounds the number of principal coordinates.
        """
        return len(problem.matrix)

    def _list_solvers(self, problem: LabeledMatrix) -> list[Solver]:
        return [NeighborhoodSolver(problem, inner_solver) for inner_solver in super()._list_solvers(problem)]

    def _compute_projection(self, problem: NeighborhoodProblem) -> Projection:
        dense_problem = problem.release_dense_problem()
        components = select_principal_components(dense_problem, self.n_pca)
        pca_projection = problem.build_projection(components.axes)
        self.alpha_ = compute_default_alpha(dense_problem) if self.alpha == "auto" else float(self.alpha)
        del dense_problem
        if not pca_projection.dimension:
            return pca_projection
        residual_scatter = problem.residual_scatter(pca_projection, self.n_neighbors, self.local_ridge)
        vector_count = self.n_components or problem.class_count - 1 or _DEFAULT_UNLABELED_COMPONENT_COUNT
        return pca_projection.compose_linear(self._compute_vectors(components, residual_scatter, vector_count))

    @abstractmethod
    def _compute_vectors(self, components: PrincipalComponents, residual_scatter: Array, max_count: int) -> Array:
        """Return at most ``max_count`` projection vectors in principal coordinates, as columns."""


class NPDE(NeighborhoodSubspaceTransformer):
    """Neighborhood-preserving discriminant embedding: unit vectors that maximize Sb against Sm + alpha I.

    Sm is the scatter of the residuals when each sample is reconstructed from its nearest neighbors in its class.
    The samples of one class must fit in the memory budget.

    Parameters
    ----------
    n_components : int, optional
        The maximum number of output columns. By default c - 1.
    n_neighbors : int
        The number of neighbors of each sample. In a smaller class, all the other samples are used.
    alpha : float or "auto"
        The value added to the diagonal of Sm. ``"auto"`` is 0.1 tr(St) / d.
    local_ridge : float
        The value added to the diagonal of each local Gram matrix, as a fraction of its trace.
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
    >>> bf.NPDE().fit(X, y).transform(X).shape
    (200, 19)
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        n_neighbors: int = 3,
        alpha: float | str = "auto",
        local_ridge: float = 1e-3,
        n_pca: int | float | str | None = None,
        solver: str = "auto",
        memory: Memory = None,
    ) -> None:
        self.n_components = n_components
        self.n_neighbors = n_neighbors
        self.local_ridge = local_ridge
        self.alpha = alpha
        self.n_pca = n_pca
        self.solver = solver
        self.memory = memory

    def _compute_vectors(self, components: PrincipalComponents, residual_scatter: Array, max_count: int) -> Array:
        return solve_npde(components, residual_scatter, self.alpha_)[:, :max_count]


class NPE(NPDE):
    """Neighborhood-preserving embedding (He and others, 2005): unit vectors that minimize Sm + alpha I against St.

    Sm is the scatter of the residuals when each sample is reconstructed from its nearest neighbors. They are in its
    class or, without labels, among all samples. The samples of one class must fit in the memory budget.

    Parameters
    ----------
    n_components : int, optional
        The maximum number of output columns. By default c - 1, or 50 without labels.
    n_neighbors : int
        The number of neighbors of each sample. In a smaller class, all the other samples are used.
    alpha : float or "auto"
        The value added to the diagonal of Sm. ``"auto"`` is 0.1 tr(St) / d.
    local_ridge : float
        The value added to the diagonal of each local Gram matrix, as a fraction of its trace.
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
    >>> bf.NPE().fit(X, y).transform(X).shape
    (200, 19)
    """

    supervised = False

    def _uses_labels(self, X: Any, y: Any) -> bool:
        return y is not None or isinstance(X, FaceSet)

    def _compute_vectors(self, components: PrincipalComponents, residual_scatter: Array, max_count: int) -> Array:
        return solve_npe(components, residual_scatter, self.alpha_)[:, :max_count]


class KONPDE(NeighborhoodSubspaceTransformer, KernelSubspaceTransformer):
    """Kernel orthogonal NPDE: the vectors of `NPDE` in the feature space of a kernel, orthonormalized there.

    Parameters
    ----------
    n_components : int, optional
        The maximum number of output columns. By default c - 1.
    n_neighbors : int
        The number of neighbors of each sample. In a smaller class, all the other samples are used.
    alpha : float or "auto"
        The value added to the diagonal of Sm. ``"auto"`` is 0.1 tr(St) / d.
    local_ridge : float
        The value added to the diagonal of each local Gram matrix, as a fraction of its trace.
    n_pca : int, float, "auto", "classic" or None
        The principal components to keep first, as for `Fisherfaces`. By default all.
    kernel : {"gaussian", "polynomial", "linear", "cosine"}
        ``exp(-gamma |x - z|^2)``, ``(gamma x'z + coef0)^degree``, ``x'z``, or the cosine of x and z.
    gamma : float, optional
        By default 0.25 over the landmarks' mean squared distance (Gaussian), or 1 over their mean squared norm.
    degree : int
        The degree of the polynomial kernel.
    coef0 : float
        The constant term of the polynomial kernel.
    n_landmarks : int, optional
        The number of training samples that the model stores. If n is larger, the fit is a Nystrom approximation.
        By default 2,048, halved down to 256 as the memory budget requires.
    random_state : int, RandomState, Generator or None
        Selects the landmarks. A saved model stores a seed instead of a RandomState or a Generator.
    memory : str or int, optional
        The memory budget of each process, such as ``"1GB"``. By default half of its available memory.

    Examples
    --------
    >>> import bigface as bf
    >>> X, y = bf.synthetic_faces(people=20, each=10)
    >>> bf.KONPDE().fit(X, y).transform(X).shape
    (200, 19)
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        n_neighbors: int = 3,
        alpha: float | str = "auto",
        local_ridge: float = 1e-3,
        n_pca: int | float | str | None = None,
        kernel: str = "gaussian",
        gamma: float | None = None,
        degree: int = 2,
        coef0: float = 1.0,
        n_landmarks: int | None = None,
        random_state: RandomState = 0,
        memory: Memory = None,
    ) -> None:
        self._set_kernel_parameters(kernel, gamma, degree, coef0, n_landmarks, random_state, memory)
        self.n_components = n_components
        self.n_neighbors = n_neighbors
        self.local_ridge = local_ridge
        self.alpha = alpha
        self.n_pca = n_pca

    def _compute_vectors(self, components: PrincipalComponents, residual_scatter: Array, max_count: int) -> Array:
        return compute_schur_vectors(solve_npde(components, residual_scatter, self.alpha_)[:, :max_count])
