"""Preconditioned block LSQR for ridge regression. docs/methods.md derives the recurrence, and names its symbols."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from bigface.linalg.blocks import Array, Block
from bigface.linalg.products import build_sparse_gram_operator
from bigface.linalg.rank import compute_range_eigenpairs, compute_whitening_matrix, is_well_conditioned
from bigface.linalg.reduced_problems import RidgeSolution

Operator = Callable[[Array], Array]
"""A linear operator on blocks of column vectors."""


class LsqrIterate(NamedTuple):
    """The state of the recurrence after one iteration, for a d x k ``target``."""

    solution: Array
    """The d x k solution. Later iterations update it in place."""
    explained: Array
    """The k x k matrix ``target.T @ solution``."""
    error_bound: Array
    """An upper estimate of E'(X'X + alpha I)E, where E is the error of ``solution``."""
    residual_gram: Array
    """R'R, where R is the preconditioned residual."""

    def estimate_relative_error(self, whiten: bool) -> float:
        """Return the estimated error of the fitted values relative to their norm, after whitening if ``whiten``."""
        if not whiten:
            return float(np.sqrt(np.trace(self.error_bound) / np.trace(self.explained)))
        # Whitening gives all components equal weight, and divides each by its unexplained fraction.
        explained, eigenvectors = compute_range_eigenpairs(self.explained)
        errors = np.einsum("ij,ij->j", eigenvectors, self.error_bound @ eigenvectors)
        unexplained = np.maximum(1 - explained, np.finfo(float).eps)
        return float(np.sqrt(np.mean(errors / explained + (errors / unexplained) ** 2)))


class LsqrStep(NamedTuple):
    """The result of one primal or dual iteration."""

    get_solution: Callable[[], RidgeSolution]
    """Returns the current solution. It must be called before the iterator advances."""
    relative_error: float


def iter_block_lsqr(
    normal_operator: Operator, target: Array, preconditioner: Operator, history_length: int
) -> Iterator[LsqrIterate]:
    """Yield successive approximations of W in (X'X + alpha I) W = ``target``, one per call of ``normal_operator``.

    ``normal_operator`` multiplies by X'X + alpha I, and ``preconditioner`` by a symmetric approximation of its
    inverse square root. All columns share one Krylov space. Its last ``history_length`` blocks, and at least two,
    are kept for reorthogonalization. The iteration ends when the space stops growing.
    """
    basis, residual = _orthonormalize_block(preconditioner(target), None)
    recent_bases: deque[Array] = deque(maxlen=max(2, history_length))
    solution = np.zeros_like(target)
    explained = np.zeros((target.shape[1],) * 2)
    direction = np.zeros((len(target), 0))
    theta = np.zeros((0, basis.shape[1]))
    direction_gram = np.zeros((0, 0))
    inverse_norm = 0.0
    while basis.shape[1]:
        recent_bases.append(basis)
        preconditioned_basis = preconditioner(basis)
        product = preconditioner(normal_operator(preconditioned_basis))
        inverse_rho = compute_whitening_matrix(basis.T @ product - theta.T @ theta)
        direction = (preconditioned_basis - direction @ theta) @ inverse_rho
        phi = inverse_rho.T @ residual
        solution += direction @ phi
        explained = explained + phi.T @ phi
        # As in LSQR's estimate of the condition number, the directions' norms bound that of the inverse.
        direction_gram = inverse_rho.T @ (np.eye(len(inverse_rho)) + theta.T @ direction_gram @ theta) @ inverse_rho
        inverse_norm += float(np.linalg.eigvalsh(direction_gram).max(initial=0))

        product_norm = float(np.linalg.norm(product))
        # The last two blocks are the three-term recurrence. The sweep over all blocks removes its rounding error.
        for previous_basis in (*list(recent_bases)[-2:], *recent_bases):
            product -= previous_basis @ (previous_basis.T @ product)
        basis, coupling = _orthonormalize_block(product, product_norm)
        theta = inverse_rho.T @ coupling.T
        residual = -theta.T @ phi
        residual_gram = residual.T @ residual
        yield LsqrIterate(solution, explained, inverse_norm * residual_gram, residual_gram)


def iter_primal_steps(
    scatter_operator: Operator, target: Array, alpha: float, preconditioner: Operator, history_length: int, whiten: bool
) -> Iterator[LsqrStep]:
    """Iterate on the d x k feature weights. ``scatter_operator`` multiplies by St, and ``target`` is X'Y."""

    def apply_normal_operator(vectors: Array) -> Array:
        return scatter_operator(vectors) + alpha * vectors

    for iterate in iter_block_lsqr(apply_normal_operator, target, preconditioner, history_length):
        get_solution = partial(RidgeSolution, iterate.solution, iterate.explained)
        yield LsqrStep(get_solution, iterate.estimate_relative_error(whiten))


def iter_dual_steps(
    block: Block, responses: Array, alpha: float, history_length: int, thread_count: int
) -> Iterator[LsqrStep]:
    """Iterate on the n x k sample weights of a sparse n x d ``block``, which is cheaper if n < d.

    This solves (XX' + alpha I) A = Y, so that W = X'A. The error of the fitted values is then at most the residual,
    and Y'XW is I - alpha Y'A.
    """
    gram_operator = build_sparse_gram_operator(block.T.tocsr(), thread_count)

    def center_columns(vectors: Array) -> Array:
        return vectors - vectors.mean(axis=0)

    def apply_normal_operator(vectors: Array) -> Array:
        return center_columns(gram_operator(center_columns(vectors))) + alpha * vectors

    def to_primal_solution(dual_solution: Array, explained: Array) -> RidgeSolution:
        return RidgeSolution(block.T @ center_columns(dual_solution), explained)

    for iterate in iter_block_lsqr(apply_normal_operator, responses, lambda vectors: vectors, history_length):
        explained = np.eye(len(iterate.explained)) - alpha * iterate.explained
        fitted_squared_norm = max(float(np.square(explained).sum()), np.finfo(float).tiny ** 0.5)
        fitted_error = float(np.sqrt(np.trace(iterate.residual_gram) / fitted_squared_norm))
        relative_error = max(fitted_error, iterate.estimate_relative_error(whiten=False))
        yield LsqrStep(partial(to_primal_solution, iterate.solution, explained), relative_error)


def _orthonormalize_block(block: Array, reference_norm: float | None) -> tuple[Array, Array]:
    """Return an orthonormal basis and coefficients whose product is ``block``.

    Directions that are rounding error relative to ``reference_norm``, by default the norm of ``block``, are dropped.
    """
    gram = block.T @ block
    if is_well_conditioned(gram, 1e-4):
        # Householder QR would be several times slower than Cholesky QR, and here no more accurate.
        r_factor = np.linalg.cholesky(gram, upper=True)
        basis = block
        basis_transform = np.linalg.inv(r_factor)
    else:
        basis, r_factor = np.linalg.qr(block)
        basis_transform = np.eye(len(r_factor))
    left_vectors, singular_values, right_vectors = np.linalg.svd(r_factor, full_matrices=False)
    keep_mask = singular_values > 1e-12 * (reference_norm or singular_values.max(initial=0))
    coefficients = singular_values[keep_mask, None] * right_vectors[keep_mask]
    return basis @ (basis_transform @ left_vectors[:, keep_mask]), coefficients


def build_sketching_matrix(feature_count: int, rank: int) -> Block:
    """Return a sparse d x ``rank`` CountSketch matrix with orthonormal columns.

    It sums the features into ``rank`` buckets, with random signs.
    """
    rng = np.random.default_rng(0)
    bucket_indices = rng.permutation(feature_count) % rank
    entries = rng.choice([-1.0, 1.0], feature_count) / np.sqrt(np.bincount(bucket_indices)[bucket_indices])
    return sparse.csr_array((entries, bucket_indices, np.arange(feature_count + 1)), shape=(feature_count, rank))


@dataclass(frozen=True)
class NystromApproximation:
    """A low-rank approximation of St, as eigenpairs (Frangella, Tropp and Udell, 2023)."""

    eigenvalues: Array
    eigenvectors: Array

    @classmethod
    def from_sketch(cls, sketch: Array, sketching_matrix: Block, precision: float) -> "NystromApproximation":
        """Build the approximation from ``sketch``, which is St @ ``sketching_matrix`` to a relative ``precision``."""
        core_matrix = sketching_matrix.T @ sketch
        factor = sketch @ compute_whitening_matrix((core_matrix + core_matrix.T) / 2, precision)
        eigenvalues, right_vectors = compute_range_eigenpairs(factor.T @ factor)
        return cls(eigenvalues, factor @ (right_vectors / np.sqrt(eigenvalues)))

    @property
    def nbytes(self) -> int:
        return self.eigenvectors.nbytes

    def build_preconditioner(self, alpha: float) -> Operator:
        """Return an operator that scales the known eigenvalues of St + ``alpha`` I down to the smallest of them."""
        damping = np.sqrt((self.eigenvalues.min(initial=np.inf) + alpha) / (self.eigenvalues + alpha)) - 1
        # If the spectrum is already nearly flat, preconditioning would cost more than it saves.
        if damping.min(initial=0) >= -0.3:
            return lambda vectors: vectors
        return lambda vectors: vectors + self.eigenvectors @ (damping[:, None] * (self.eigenvectors.T @ vectors))


@dataclass(frozen=True)
class DiagonalApproximation:
    """The diagonal of St as its approximation. Sparse columns differ widely in norm, and are nearly orthogonal."""

    diagonal: Array

    @classmethod
    def from_diagonal(cls, diagonal: Array, row_count: int) -> "DiagonalApproximation":
        """Build the approximation from the (d,) ``diagonal`` of the scatter matrix of ``row_count`` samples."""
        # Rare columns share rows, so along them St is about the squared norm of one row, however small they are.
        mean_squared_norm = max(diagonal.sum() / row_count, 0)
        return cls(np.maximum(diagonal, mean_squared_norm))

    @property
    def nbytes(self) -> int:
        return self.diagonal.nbytes

    def is_flat(self, alpha: float) -> bool:
        """Return whether the diagonal plus ``alpha`` is so uniform that preconditioning would have little effect."""
        return self.diagonal.max() + alpha < 4 * (self.diagonal.min() + alpha)

    def build_preconditioner(self, alpha: float) -> Operator:
        """Return the Jacobi preconditioner of St + ``alpha`` I."""
        return partial(np.multiply, 1 / np.sqrt(self.diagonal[:, None] + alpha))
