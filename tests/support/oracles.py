"""Dense float64 reference implementations of every method. Each ``fit_`` function returns a transform function."""

from functools import partial

import numpy as np
from scipy import linalg
from scipy.spatial.distance import cdist, pdist


def assert_same_distances(actual, expected, tolerance=1e-4):
    """Assert that two embeddings have the same pairwise distances, and so differ only by an isometry."""
    actual_distances = pdist(np.asarray(actual, float))
    expected_distances = pdist(expected)
    absolute_tolerance = tolerance * np.median(expected_distances)
    np.testing.assert_allclose(actual_distances, expected_distances, rtol=tolerance, atol=absolute_tolerance)


def flatten_samples(X):
    return np.asarray(X, float).reshape(len(X), -1)


def center_samples(X):
    X = flatten_samples(X)
    return X - X.mean(axis=0)


def compute_scatters(X, y):
    """Return the between-class, within-class and total scatter matrices Sb, Sw and St, as sums over the rows."""
    X = flatten_samples(X)
    class_means = np.array([X[y == label].mean(axis=0) for label in y])
    between_deviations = class_means - X.mean(axis=0)
    within_deviations = X - class_means
    between = between_deviations.T @ between_deviations
    within = within_deviations.T @ within_deviations
    return between, within, between + within


def make_linear_map(X, weights):
    """Return a function that subtracts the mean of ``X`` from its samples, and multiplies them by ``weights``."""
    return lambda samples: (flatten_samples(samples) - flatten_samples(X).mean(axis=0)) @ weights


def normalize_columns(vectors):
    return vectors / np.linalg.norm(vectors, axis=0)


def compute_leading_eigenvectors(matrix, metric=None, count=None):
    """Solve ``matrix v = value * metric v``, and return ``count`` eigenvectors, by default all with nonzero values."""
    values, vectors = linalg.eigh(matrix, metric)
    if count is None:
        count = np.sum(values > 1e-9 * values.max())
    return vectors[:, ::-1][:, :count]


def compute_auto_alpha(X):
    return 0.1 * len(X) * flatten_samples(X).var(axis=0).mean()


def build_responses(y):
    """Return SRDA's responses: Gram-Schmidt on the ones vector and the class indicators, without the ones vector."""
    indicators = np.column_stack([np.ones(len(y)), *(y == label for label in np.unique(y)[:-1])])
    return np.linalg.qr(indicators)[0][:, 1:]


def fit_srda(X, y, alpha=None, whiten=False):
    alpha = compute_auto_alpha(X) if alpha is None else alpha
    centered = center_samples(X)
    ridge = alpha * np.eye(centered.shape[1])
    weights = np.linalg.solve(centered.T @ centered + ridge, centered.T @ build_responses(y))
    if whiten:
        _, within, _ = compute_scatters(X, y)
        values, vectors = np.linalg.eigh(weights.T @ (within + ridge) @ weights)
        keep_mask = values > 1e-11 * values.max()
        weights = weights @ vectors[:, keep_mask] / np.sqrt(values[keep_mask])
    return make_linear_map(X, weights)


def fit_rda(X, y, alpha=None):
    alpha = compute_auto_alpha(X) if alpha is None else alpha
    between, within, _ = compute_scatters(X, y)
    return make_linear_map(X, compute_leading_eigenvectors(between, within + alpha * np.eye(len(within))))


def fit_dlda(X, y, eta=1e-3, count=None):
    between, within, _ = compute_scatters(X, y)
    basis = compute_leading_eigenvectors(between)
    basis = basis / np.sqrt(np.diag(basis.T @ between @ basis))
    values, vectors = np.linalg.eigh(basis.T @ within @ basis)
    return make_linear_map(X, (basis @ vectors / np.sqrt(eta + values))[:, :count])


def compute_principal_axes(X):
    """Return the principal axes as columns, and the scatter along each."""
    _, singular_values, axes = np.linalg.svd(center_samples(X), full_matrices=False)
    keep_mask = singular_values > 1e-6 * singular_values[0]
    return axes[keep_mask].T, singular_values[keep_mask] ** 2


def fit_eigenfaces(X, y=None, energy=0.9):
    axes, variances = compute_principal_axes(X)
    component_count = np.argmax(np.cumsum(variances) / variances.sum() >= energy) + 1
    return make_linear_map(X, axes[:, :component_count])


def fit_after_pca(X, y, solve, count=None):
    """Fit the weights that ``solve(Sb, Sw, St)`` returns, in the first ``count`` principal coordinates."""
    axes = compute_principal_axes(X)[0][:, :count]
    return make_linear_map(X, axes @ solve(*compute_scatters(flatten_samples(X) @ axes, y)))


def fit_fisherfaces(X, y, count=None):
    class_count = len(set(y))
    count = count or max(class_count - 1, (len(X) - class_count) // 3)
    return fit_after_pca(X, y, compute_uncorrelated_set, count)


def fit_ulda(X, y):
    return fit_after_pca(X, y, lambda between, _, total: compute_leading_eigenvectors(between, total))


def fit_gsvd_lda(X, y):
    """Fit Howland and Park's algorithm: a complete orthogonal decomposition of [Hb; Hw], then an SVD."""
    X = flatten_samples(X)
    classes = np.unique(y)
    between_factor = np.array(
        [np.sqrt(np.sum(y == label)) * (X[y == label].mean(axis=0) - X.mean(axis=0)) for label in classes]
    )
    within_factor = X - np.array([X[y == label].mean(axis=0) for label in y])
    U, singular_values, Vt = np.linalg.svd(np.vstack([between_factor, within_factor]), full_matrices=False)
    keep_mask = singular_values > 1e-9 * singular_values[0]
    _, cosines, rotation = np.linalg.svd(U[: len(classes), keep_mask], full_matrices=False)
    return make_linear_map(X, (Vt[keep_mask].T / singular_values[keep_mask]) @ rotation[cosines > 1e-7].T)


def compute_null_vectors(between, within):
    """Return the eigenvectors of Sb within the null space of Sw."""
    basis = linalg.null_space(within, rcond=1e-11)
    return basis @ compute_leading_eigenvectors(basis.T @ between @ basis) if basis.size else basis


def compute_uncorrelated_set(between, within, total):
    """Return the null-space vectors, followed by the remaining unit eigenvectors of (Sb, St)."""
    null_vectors = compute_null_vectors(between, within)
    eigenvectors = normalize_columns(compute_leading_eigenvectors(between, total))
    return np.hstack([null_vectors, eigenvectors[:, null_vectors.shape[1] :]])


def fit_discriminant_vectors(X, y):
    return fit_after_pca(X, y, compute_uncorrelated_set)


def compute_foley_sammon(between, within, total, count):
    """Return ``count`` orthonormal vectors, each maximizing Fisher's ratio in the complement of the earlier ones."""
    vectors = compute_null_vectors(between, within)[:, :count]
    while vectors.shape[1] < count:
        complement = linalg.null_space(vectors.T) if vectors.size else np.eye(len(total))
        reduced_between = complement.T @ between @ complement
        reduced_total = complement.T @ total @ complement
        next_vector = complement @ compute_leading_eigenvectors(reduced_between, reduced_total, 1)
        vectors = np.hstack([vectors, normalize_columns(next_vector)])
    return vectors


def compute_residual_scatter(X, y, neighbor_count=3, ridge=1e-3):
    """Return the scatter of the errors of reconstructing each sample from its nearest neighbors in its class."""
    X = flatten_samples(X)
    residuals = []
    for row_index, sample in enumerate(X):
        candidates = X[(y == y[row_index]) & (np.arange(len(X)) != row_index)]
        if len(candidates):
            neighbors = candidates[np.argsort(np.linalg.norm(candidates - sample, axis=1))[:neighbor_count]]
            local_gram = (neighbors - sample) @ (neighbors - sample).T
            regularizer = (ridge * np.trace(local_gram) or 1) * np.eye(len(neighbors))
            weights = np.linalg.solve(local_gram + regularizer, np.ones(len(neighbors)))
            residuals.append(sample - weights / weights.sum() @ neighbors)
    return np.array(residuals).T @ np.array(residuals)


def _fit_neighborhood_method(X, y, solve):
    """Fit the weights that ``solve(Sb, St, regularized residual scatter)`` returns, in principal coordinates."""
    axes, _ = compute_principal_axes(X)
    coordinates = flatten_samples(X) @ axes
    residual = compute_residual_scatter(coordinates, y) + compute_auto_alpha(X) * np.eye(axes.shape[1])
    between, _, total = compute_scatters(coordinates, y)
    return make_linear_map(X, axes @ solve(between, total, residual))


def fit_npe(X, y, count=None):
    count = count or len(set(y)) - 1
    return _fit_neighborhood_method(
        X, y, lambda _, total, residual: normalize_columns(compute_leading_eigenvectors(total, residual, count))
    )


def fit_npde(X, y):
    return _fit_neighborhood_method(
        X, y, lambda between, _, residual: normalize_columns(compute_leading_eigenvectors(between, residual))
    )


def fit_orthogonal_npde(X, y):
    return _fit_neighborhood_method(
        X, y, lambda between, _, residual: np.linalg.qr(compute_leading_eigenvectors(between, residual))[0]
    )


def make_gaussian_kernel(X):
    gamma = 1 / (4 * cdist(flatten_samples(X), flatten_samples(X), "sqeuclidean").mean())
    return lambda A, B: np.exp(-gamma * cdist(flatten_samples(A), flatten_samples(B), "sqeuclidean"))


def fit_in_kernel_space(fit_linear, X, y, kernel=None, landmarks=None):
    """Run ``fit_linear`` on explicit Nystrom features. They are exact with the default ``landmarks``, all of ``X``."""
    landmarks = X if landmarks is None else landmarks
    kernel = kernel or make_gaussian_kernel(landmarks)
    values, vectors = np.linalg.eigh(kernel(landmarks, landmarks))
    keep_mask = values > 1e-11 * values.max()

    def compute_features(samples):
        return kernel(samples, landmarks) @ (vectors / np.sqrt(np.where(keep_mask, values, np.inf)))

    transform = fit_linear(compute_features(X), y)
    return lambda samples: transform(compute_features(samples))


# For each kernel method, the linear method that it applies to the kernel features.
IN_KERNEL_SPACE = {
    "kpca": partial(fit_eigenfaces, energy=0.95),
    "kda": fit_rda,
    "kdda": fit_dlda,
    "kernel-srda": fit_srda,
    "konpde": fit_orthogonal_npde,
}

# Each method with its default parameters, by command-line name.
ORACLES = {
    "srda": fit_srda,
    "rda": fit_rda,
    "dlda": fit_dlda,
    "dlda-qr": fit_dlda,
    "eigenfaces": fit_eigenfaces,
    "fisherfaces": fit_fisherfaces,
    "ulda": fit_ulda,
    "gsvd-lda": fit_gsvd_lda,
    "discriminant-vectors": fit_discriminant_vectors,
    "npe": fit_npe,
    "npde": fit_npde,
    **{name: partial(fit_in_kernel_space, fit_linear) for name, fit_linear in IN_KERNEL_SPACE.items()},
}
