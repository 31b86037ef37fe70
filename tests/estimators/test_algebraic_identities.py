"""Algebraic identities between the methods, and the options that are specific to each."""

import numpy as np
import oracles
import pytest
from helpers import make_blobs
from oracles import assert_same_distances, compute_scatters
from scipy.linalg import null_space, subspace_angles
from sklearn.decomposition import PCA, KernelPCA
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import pairwise_kernels

import bigface as bf

TALL = make_blobs(150, 30, 7)
WIDE = make_blobs(60, 130, 7)
# Here Sw is singular within the range of St, but has fewer than c - 1 null directions.
PARTLY_SINGULAR = make_blobs(40, 36, 7)
CRITERIA = ["fisher", "ratio-trace", "margin", "trace-ratio"]

parametrize_shapes = pytest.mark.parametrize("data", [TALL, WIDE], ids=["tall", "wide"])


def compute_max_angle(first_method, second_method):
    """Return the largest principal angle between the subspaces of two fitted methods."""
    return subspace_angles(first_method.components_.T, second_method.components_.T).max()


@parametrize_shapes
def test_srda_matches_scikit_learn_ridge_with_the_same_alpha(data):
    X, y = data
    expected = Ridge(alpha=500.0).fit(X.astype(float), oracles.build_responses(y)).predict(X.astype(float))
    assert_same_distances(bf.SRDA(500.0).fit(X, y).transform(X), expected, 1e-8)


@parametrize_shapes
def test_srda_and_rda_span_the_same_subspace(data):
    assert compute_max_angle(bf.SRDA(300.0).fit(*data), bf.RDA(300.0).fit(*data)) < 1e-7


@parametrize_shapes
def test_srda_converges_to_ulda_as_alpha_approaches_zero(data):
    ulda = bf.ULDA().fit(*data)
    angles = [compute_max_angle(bf.SRDA(alpha).fit(*data), ulda) for alpha in (1e4, 1e2, 1.0, 0.0)]
    assert angles == sorted(angles, reverse=True)
    assert angles[-1] < 1e-7


@parametrize_shapes
def test_components_whiten_the_documented_scatter_matrix(data):
    _, within, total = compute_scatters(*data)
    for method, scatter in [
        (bf.ULDA(), total),
        (bf.RDA(50.0), within + 50 * np.eye(len(within))),
        (bf.DLDAQR(1.0), total),
    ]:
        weights = method.fit(*data).components_
        np.testing.assert_allclose(weights @ scatter @ weights.T, np.eye(6), atol=1e-7)


def test_n_components_keeps_the_leading_vectors():
    between, _, total = compute_scatters(*TALL)
    expected = oracles.compute_leading_eigenvectors(between, total + 10 * np.eye(30), 2)
    assert subspace_angles(bf.SRDA(10.0, n_components=2).fit(*TALL).components_.T, expected).max() < 1e-7
    assert_same_distances(
        bf.DLDAQR(n_components=2).fit(*TALL).transform(TALL[0]), oracles.fit_dlda(*TALL, 1e-3, 2)(TALL[0])
    )


@parametrize_shapes
@pytest.mark.parametrize("eta", [0.0, 0.3, 1.0])
def test_dlda_and_dlda_qr_match_the_oracle(data, eta):
    for method in (bf.DLDA(eta), bf.DLDAQR(eta)):
        assert_same_distances(method.fit(*data).transform(data[0]), oracles.fit_dlda(*data, eta)(data[0]), 1e-8)


def test_dlda_qr_reveals_the_rank_of_collinear_means():
    X, y = make_blobs(120, 20, 6, dtype=float)
    X -= np.array([X[y == label].mean(axis=0) for label in y])
    X[:, 0] += y
    X[:, 1] += y % 2
    assert bf.DLDAQR().fit(X, y).n_components_ == 2


def test_dlda_qr_is_accurate_on_ill_conditioned_features():
    X, y = make_blobs(200, 6, 20, dtype=float)
    ill_conditioned = X * np.logspace(0, -8, 6)
    assert_same_distances(
        bf.DLDAQR(0.0).fit(ill_conditioned, y).transform(ill_conditioned), oracles.fit_dlda(X, y, 0.0)(X)
    )


def test_dlda_is_finite_with_one_sample_per_class():
    X, y = make_blobs(10, 30, 10)
    assert np.isfinite(bf.DLDAQR(0.0).fit(X, y).transform(X)).all()


def test_eigenfaces_matches_scikit_learn_and_reconstructs_samples():
    X = WIDE[0].reshape(-1, 10, 13)
    eigenfaces = bf.Eigenfaces(8).fit(X)
    reference = PCA(8, svd_solver="full").fit(WIDE[0])
    np.testing.assert_allclose(eigenfaces.explained_variance_, reference.explained_variance_)
    np.testing.assert_allclose(eigenfaces.explained_variance_ratio_, reference.explained_variance_ratio_)
    full_rank = bf.Eigenfaces(None).fit(X)
    np.testing.assert_allclose(full_rank.inverse_transform(full_rank.transform(X)), X, atol=1e-8)


def test_classic_fisherfaces_matches_the_oracle():
    X, y = WIDE
    assert_same_distances(bf.Fisherfaces(n_pca="classic").fit(X, y).transform(X), oracles.fit_fisherfaces(X, y, 53)(X))


@pytest.mark.parametrize(
    ("kernel", "scikit_learn_kernel"), [("gaussian", "rbf"), ("polynomial", "poly"), ("linear",) * 2, ("cosine",) * 2]
)
def test_kernel_matches_scikit_learn(kernel, scikit_learn_kernel):
    X, y = make_blobs(80, 30, 5, dtype=float)
    parameters = {"gamma": 1e-5, "degree": 3, "coef0": 0.5}
    expected = KernelPCA(6, kernel=scikit_learn_kernel, **parameters).fit(X[:60]).transform(X)
    assert_same_distances(bf.KPCA(6, kernel=kernel, **parameters).fit(X[:60]).transform(X), expected)
    expected = oracles.fit_in_kernel_space(
        oracles.fit_dlda,
        X,
        y,
        lambda A, B: pairwise_kernels(A, B, scikit_learn_kernel, filter_params=True, **parameters),
    )
    assert_same_distances(bf.KDDA(kernel=kernel, **parameters).fit(X, y).transform(X), expected(X))


def test_gaussian_kernel_separates_concentric_circles():
    rng = np.random.default_rng(0)
    y = np.arange(400) % 2
    angles = rng.uniform(0, 2 * np.pi, 400)
    X = (1 + y + rng.normal(0, 0.1, 400))[:, None] * np.c_[np.cos(angles), np.sin(angles)]
    assert bf.Recognizer(bf.KDA(), false_accept=None).fit(X[:200], y[:200]).score(X[200:], y[200:]) > 0.98


def test_npe_without_labels_searches_all_samples_for_neighbors():
    X = TALL[0]
    assert_same_distances(bf.NPE(5).fit(X).transform(X), oracles.fit_npe(X, np.zeros(len(X)), 5)(X))


def fit_vectors(data, *arguments):
    """Return the vectors of ``DiscriminantVectors(*arguments)`` for ``data``, as columns."""
    return bf.DiscriminantVectors(*arguments).fit(*data).components_.T


@pytest.mark.parametrize("data", [TALL, PARTLY_SINGULAR, WIDE], ids=["tall", "partly singular", "wide"])
class TestDiscriminantVectors:
    @pytest.mark.parametrize("criterion", CRITERIA)
    @pytest.mark.parametrize("vector_count", [4, 6, 15])
    def test_orthogonal_sets_are_orthonormal_and_start_in_the_null_space(self, data, criterion, vector_count):
        vectors = fit_vectors(data, criterion, "orthogonal", vector_count)
        np.testing.assert_allclose(vectors.T @ vectors, np.eye(vector_count), atol=1e-9)
        axes = oracles.compute_principal_axes(data[0])[0]
        null_vectors = (axes @ oracles.compute_null_vectors(*compute_scatters(data[0] @ axes, data[1])[:2]))[
            :, :vector_count
        ]
        np.testing.assert_allclose(
            abs(null_vectors.T @ vectors[:, : null_vectors.shape[1]]), np.eye(null_vectors.shape[1]), atol=1e-6
        )

    @pytest.mark.parametrize("criterion", CRITERIA)
    def test_uncorrelated_set_is_independent_of_the_criterion(self, data, criterion):
        vectors = fit_vectors(data, criterion, "uncorrelated")
        covariance = vectors.T @ compute_scatters(*data)[2] @ vectors
        np.testing.assert_allclose(covariance, np.diag(covariance.diagonal()), atol=1e-7 * covariance.max())
        assert_same_distances(data[0] @ vectors, oracles.fit_discriminant_vectors(*data)(data[0]))

    def test_orthogonal_fisher_set_matches_foley_sammon(self, data):
        expected = oracles.fit_after_pca(*data, lambda *scatter: oracles.compute_foley_sammon(*scatter, 12))
        assert_same_distances(data[0] @ fit_vectors(data, "fisher", "orthogonal", 12), expected(data[0]))

    def test_extra_uncorrelated_vectors_come_from_the_orthogonal_complement(self, data):
        def solve_in_two_rounds(*scatters):
            first_vectors = oracles.compute_uncorrelated_set(*scatters)
            complement = null_space(first_vectors.T)
            extra_vectors = oracles.compute_uncorrelated_set(
                *(complement.T @ scatter @ complement for scatter in scatters)
            )
            return np.hstack([first_vectors, complement @ extra_vectors[:, :4]])

        assert_same_distances(
            data[0] @ fit_vectors(data, "fisher", "uncorrelated", 10),
            oracles.fit_after_pca(*data, solve_in_two_rounds)(data[0]),
        )


def test_each_orthogonal_set_maximizes_its_criterion():
    between, within, _ = compute_scatters(*TALL)
    criteria = {
        "ratio-trace": lambda Sb, Sw: np.trace(np.linalg.solve(Sw, Sb)),
        "margin": lambda Sb, Sw: np.trace(Sb - Sw),
        "trace-ratio": lambda Sb, Sw: np.trace(Sb) / np.trace(Sw),
    }
    vectors_by_criterion = {name: fit_vectors(TALL, name, "orthogonal", 4) for name in CRITERIA}
    values = {
        name: {set_name: objective(W.T @ between @ W, W.T @ within @ W) for set_name, W in vectors_by_criterion.items()}
        for name, objective in criteria.items()
    }
    assert all(max(row, key=row.get) == name for name, row in values.items())
    assert values["margin"]["margin"] == pytest.approx(np.linalg.eigvalsh(between - within)[-4:].sum())
    # At the best trace ratio, and only there, the leading eigenvalues of Sb - ratio Sw sum to zero.
    leading_eigenvalues = np.linalg.eigvalsh(between - values["trace-ratio"]["trace-ratio"] * within)[-4:]
    assert abs(leading_eigenvalues.sum()) < 1e-8 * abs(leading_eigenvalues).sum()
