"""The definition of numerical rank, and the small factorizations that depend on it."""

import numpy as np

from bigface.linalg.blocks import Array, mirror_upper_triangle
from bigface.linalg.threads import limit_threads_for_work

_EPSILON = float(np.finfo(np.float64).eps)
# This covers the rounding error of centering, which grows with the offset of the data and not with its size.
_RELATIVE_TOLERANCE = 1e-12


def compute_rank_tolerance(values: Array, relative_tolerance: float = _RELATIVE_TOLERANCE) -> float:
    """Return the level up to which the eigenvalues or singular values in ``values`` are rounding error."""
    return float(values.max(initial=0.0)) * max(len(values) * _EPSILON, relative_tolerance)


def compute_rank(values: Array, relative_tolerance: float = _RELATIVE_TOLERANCE) -> int:
    """Return the number of eigenvalues or singular values in ``values`` that exceed the rank tolerance."""
    return int(np.count_nonzero(values > compute_rank_tolerance(values, relative_tolerance)))


def compute_eigenpairs(symmetric: Array) -> tuple[Array, Array]:
    """Return all eigenvalues of a ``symmetric`` matrix, in descending order, and the eigenvectors as columns."""
    eigenvalues, eigenvectors = np.linalg.eigh(symmetric)
    return eigenvalues[::-1], np.ascontiguousarray(eigenvectors[:, ::-1])


def compute_range_eigenpairs(
    semidefinite: Array, relative_tolerance: float = _RELATIVE_TOLERANCE, max_count: int | None = None
) -> tuple[Array, Array]:
    """Return the eigenvalues above the rank tolerance, in descending order, and their eigenvectors as columns.

    ``max_count`` is the number that the caller needs. More are returned if a full decomposition is faster.
    """
    size = len(semidefinite)
    if max_count and size > max(512, 4 * max_count):
        from scipy import linalg

        index_range = [size - max_count, size - 1]
        with limit_threads_for_work(size**3):
            eigenvalues, eigenvectors = linalg.eigh(semidefinite, subset_by_index=index_range, check_finite=False)
        eigenvalues = eigenvalues[::-1]
        eigenvectors = eigenvectors[:, ::-1]
    else:
        eigenvalues, eigenvectors = compute_eigenpairs(semidefinite)
    rank = compute_rank(eigenvalues, relative_tolerance)
    return eigenvalues[:rank], eigenvectors[:, :rank]


def compute_range_factor(semidefinite: Array) -> Array:
    """Return F, of shape (rank, d), such that F'F equals ``semidefinite``, which is overwritten.

    Pivoted Cholesky is ten times as fast as an eigendecomposition, in a quarter of the memory.
    """
    from scipy import linalg

    tolerance = compute_rank_tolerance(semidefinite.diagonal())
    with limit_threads_for_work(len(semidefinite) ** 3 / 6):
        factor, pivots, rank, _ = linalg.lapack.dpstrf(semidefinite.T, tolerance, lower=True, overwrite_a=True)
    for column_index in range(1, rank):
        factor[:column_index, column_index] = 0
    return factor.T[:rank].take(np.argsort(pivots), axis=1)


def compute_whitening_matrix(semidefinite: Array, relative_tolerance: float = _RELATIVE_TOLERANCE) -> Array:
    """Return T, of shape (d, rank), such that T'ST = I for the ``semidefinite`` matrix S."""
    eigenvalues, eigenvectors = compute_range_eigenpairs(semidefinite, relative_tolerance)
    return eigenvectors / np.sqrt(eigenvalues)


def is_well_conditioned(gram: Array, min_eigenvalue: float) -> bool:
    """Return whether all eigenvalues of ``gram``, scaled to a unit diagonal, exceed ``min_eigenvalue``.

    The test costs one Cholesky factorization.
    """
    shifted_gram = gram.astype(np.float64)
    np.fill_diagonal(shifted_gram, (1 - min_eigenvalue) * gram.diagonal())
    try:
        np.linalg.cholesky(shifted_gram)
    except np.linalg.LinAlgError:
        return False
    return True


def compute_r_factor(*blocks: Array) -> Array:
    """Return R of the QR factorization of the vertically stacked ``blocks``.

    Cholesky factorization of their Gram matrix is five times as fast as Householder QR, and is used if the columns
    are well enough conditioned for it to keep ten digits.
    """
    from scipy import linalg

    row_count = sum(map(len, blocks))
    column_count = blocks[0].shape[1]
    if row_count >= 2 * column_count:
        gram = np.sum([block.T @ block for block in blocks], axis=0)
        if is_well_conditioned(gram, 1e-5):
            return np.linalg.cholesky(gram, upper=True)
    stacked = np.concatenate(blocks, out=np.empty((row_count, column_count), order="F"))
    # geqrf is the only QR routine of SciPy that releases the GIL.
    with limit_threads_for_work(stacked.size * column_count):
        packed_qr = linalg.lapack.dgeqrf(stacked, lwork=64 * column_count, overwrite_a=True)[0]
        return np.triu(packed_qr[:column_count])


def solve_regularized(semidefinite: Array, alpha: float, right_hand_side: Array) -> Array:
    """Solve (S + alpha I) x = ``right_hand_side`` for the ``semidefinite`` matrix S.

    If ``alpha`` is too small to make the system invertible, the minimum-norm solution is returned. The Cholesky factor
    temporarily overwrites the lower triangle of S, so no second matrix is allocated.
    """
    from scipy import linalg

    size = len(semidefinite)
    diagonal = semidefinite.diagonal().copy()
    np.fill_diagonal(semidefinite, diagonal + alpha)
    try:
        with limit_threads_for_work(size**2 * (size / 6 + right_hand_side.shape[1])):
            # The transpose is the same matrix in Fortran order, which LAPACK overwrites without a copy.
            factor, error_code = linalg.lapack.dpotrf(semidefinite.T, overwrite_a=True, clean=False)
            # A pivot below the rounding error of its column indicates a linearly dependent column.
            if not error_code and np.all(factor.diagonal() ** 2 > 1e-11 * diagonal):
                return linalg.cho_solve((factor, False), right_hand_side, check_finite=False)
    finally:
        np.fill_diagonal(semidefinite, diagonal)
        mirror_upper_triangle(semidefinite)
    eigenvalues, eigenvectors = compute_range_eigenpairs(semidefinite)
    return eigenvectors @ (eigenvectors.T @ right_hand_side / (eigenvalues + alpha)[:, None])
