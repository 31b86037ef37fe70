"""Uncorrelated LDA and LDA/GSVD: the generalized eigenvectors of Sb against St, within the range of St."""

import numpy as np

from bigface.estimators.incremental import IncrementalSubspaceTransformer
from bigface.execution.budget import Memory
from bigface.linalg.blocks import Array
from bigface.linalg.projection import Projection
from bigface.linalg.rank import compute_range_eigenpairs
from bigface.linalg.reduced_problems import DenseProblem, PrincipalComponents


def compute_discriminants(variances: Array, between_factor: Array) -> tuple[Array, Array]:
    """Return the nonzero generalized eigenpairs of Sb against a diagonal St, largest first, with W'StW = I.

    ``variances`` is the (p,) diagonal of St, and ``between_factor`` is a (k, p) matrix G with Sb = G'G.
    """
    scale = 1 / np.sqrt(variances)
    whitened_factor = between_factor * scale
    # The smaller of the two Gram matrices gives the same right singular vectors.
    if len(whitened_factor) >= len(variances):
        eigenvalues, vectors = compute_range_eigenpairs(whitened_factor.T @ whitened_factor)
    else:
        eigenvalues, left_vectors = compute_range_eigenpairs(whitened_factor @ whitened_factor.T)
        vectors = whitened_factor.T @ (left_vectors / np.sqrt(eigenvalues))
    return eigenvalues, vectors * scale[:, None]


def solve_ulda(components: PrincipalComponents) -> Array:
    """Return the coefficients of the ULDA vectors, one in each column, most discriminant first."""
    _, vectors = compute_discriminants(components.variances, components.between_factor)
    return components.axes @ vectors


class ULDA(IncrementalSubspaceTransformer):
    """Uncorrelated LDA (Ye, 2005): LDA within the range of St, with W'StW = I.

    Parameters
    ----------
    n_components : int, optional
        The maximum number of output columns. By default c - 1.
    solver : {"auto", "normal", "dual"}
        ``"normal"`` computes a d x d matrix, and ``"dual"`` an n x n one. ``"auto"`` selects the fastest that fits.
    memory : str or int, optional
        The memory budget of each process, such as ``"1GB"``. By default half of its available memory.

    Examples
    --------
    >>> import bigface as bf
    >>> X, y = bf.synthetic_faces(people=20, each=10)
    >>> bf.ULDA().fit(X, y).transform(X).shape
    (200, 19)
    """

    def __init__(self, n_components: int | None = None, *, solver: str = "auto", memory: Memory = None) -> None:
        self.n_components = n_components
        self.solver = solver
        self.memory = memory

    def _compute_projection(self, problem: DenseProblem) -> Projection:
        coefficients = solve_ulda(problem.compute_principal_components())
        return problem.build_projection(coefficients[:, : self.n_components])


class GSVDLDA(ULDA):
    """LDA by the generalized SVD (Howland and Park, 2004). It has the vectors of `ULDA`, and shares its code.

    Parameters
    ----------
    n_components : int, optional
        The maximum number of output columns. By default c - 1.
    solver : {"auto", "normal", "dual"}
        ``"normal"`` computes a d x d matrix, and ``"dual"`` an n x n one. ``"auto"`` selects the fastest that fits.
    memory : str or int, optional
        The memory budget of each process, such as ``"1GB"``. By default half of its available memory.

    Examples
    --------
    >>> import bigface as bf
    >>> X, y = bf.synthetic_faces(people=20, each=10)
    >>> bf.GSVDLDA().fit(X, y).transform(X).shape
    (200, 19)
    """
