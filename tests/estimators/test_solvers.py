"""SRDA's three solvers, and the memory budget."""

import numpy as np
import oracles
import pytest
from helpers import make_blobs, measure_peak_bytes
from hypothesis import given
from hypothesis import strategies as st
from oracles import assert_same_distances
from scipy import sparse
from scipy.sparse.linalg import lsqr
from sklearn.exceptions import ConvergenceWarning
from sources import SOURCES

import bigface as bf
from bigface.estimators.solvers.lsqr_iteration import iter_block_lsqr
from bigface.execution.executor import Executor
from bigface.execution.labeled_matrix import LabeledMatrix
from bigface.execution.labels import EncodedLabels
from bigface.execution.lazy_matrix import as_lazy_matrix

TOLERANCES = {"normal": 1e-4, "dual": 1e-4, "lsqr": 2e-3}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("solver", TOLERANCES)
def test_solver_matches_the_oracle_for_every_source(solver, source, tmp_path, small_files):
    for shape_index, shape in enumerate([(300, 60, 7), (60, 130, 7), (200, 12, 30)]):
        X, y = make_blobs(*shape)
        samples = SOURCES[source](X, y, tmp_path / str(shape_index))
        for alpha, whiten in [(1.0, False), (2000.0, True)]:
            method = bf.SRDA(alpha, solver=solver, whiten=whiten).fit(samples, y)
            assert method.solver_ == solver
            assert_same_distances(method.transform(X), oracles.fit_srda(X, y, alpha, whiten)(X), TOLERANCES[solver])


@given(
    row_count=st.integers(12, 90),
    feature_count=st.integers(1, 70),
    class_count=st.integers(2, 12),
    dtype=st.sampled_from([np.uint8, np.int16, np.float32, np.float64]),
    alpha=st.sampled_from([1.0, 1e3, 1e6]),
    solver=st.sampled_from(list(TOLERANCES)),
)
def test_solver_matches_the_oracle_for_any_shape_and_dtype(row_count, feature_count, class_count, dtype, alpha, solver):
    X, y = make_blobs(row_count, feature_count, class_count, dtype=dtype)
    method = bf.SRDA(alpha, solver=solver).fit(X, y)
    assert method.n_components_ <= min(class_count - 1, feature_count)
    assert_same_distances(method.transform(X), oracles.fit_srda(X, y, alpha)(X), TOLERANCES[solver])


def test_single_column_iterates_match_scipy_lsqr():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(80, 30)) * np.linspace(1, 3, 30)
    y = rng.normal(size=80)
    alpha = 2.0
    iterates = iter_block_lsqr(lambda V: X.T @ (X @ V) + alpha * V, (X.T @ y)[:, None], lambda V: V, history_length=2)
    for step, iterate in zip(range(1, 11), iterates, strict=False):
        expected = lsqr(X, y, damp=np.sqrt(alpha), iter_lim=step, atol=0, btol=0, conlim=0)[0]
        np.testing.assert_allclose(iterate.solution[:, 0], expected, atol=1e-10)


def test_lsqr_matches_scipy_on_sparse_data():
    X = sparse.random_array((400, 900), density=0.03, rng=0, format="csr")
    y = np.arange(400) % 6
    centered = X.toarray() - X.mean(axis=0)
    weights = [
        lsqr(centered, column, damp=np.sqrt(0.5), atol=1e-12, btol=1e-12)[0] for column in oracles.build_responses(y).T
    ]
    assert_same_distances(
        bf.SRDA(0.5, solver="lsqr", tol=1e-8).fit(X, y).transform(X), centered @ np.transpose(weights), 1e-6
    )


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("alpha", [0.01, 1.0, 1e5])
def test_uniformly_sparse_rows_are_solved_in_the_dual(alpha, whiten):
    X = sparse.random_array((330, 2000), density=0.02, rng=0, format="csr")
    probes = X[290:].toarray()
    X = sparse.vstack([X[:290], X[:10]])
    y = np.arange(300) % 7
    method = bf.SRDA(alpha, solver="lsqr", whiten=whiten).fit(X, y)
    assert method.n_passes_ == 1
    assert_same_distances(method.transform(probes), oracles.fit_srda(X.toarray(), y, alpha, whiten)(probes), 3e-3)


def make_histograms(row_count, feature_count):
    """Return sparse counts with power-law column frequencies, and labels. A repeated draw is a duplicate entry."""
    y = np.arange(row_count) % 6
    bins = (feature_count ** np.random.default_rng(0).random((row_count, 60))).astype(int) - 1
    bins[:, :6] = (bins[:, :6] + 37 * y[:, None]) % feature_count
    return sparse.csr_array(
        (np.ones(bins.size), bins.ravel(), np.arange(0, bins.size + 1, 60)), (row_count, feature_count)
    ), y


@pytest.mark.parametrize("shape", [(4000, 500), (300, 1500)])
@pytest.mark.parametrize("alpha", [1.0, "auto"])
def test_lsqr_converges_quickly_on_sparse_columns_of_unequal_norms(shape, alpha):
    X, y = make_histograms(*shape)
    dense_X = X.toarray()
    method = bf.SRDA(alpha, solver="lsqr").fit(X, y)
    assert method.n_passes_ <= 30
    if alpha == "auto":
        assert method.alpha_ == pytest.approx(0.1 * len(y) * dense_X.var(axis=0).mean())
    assert_same_distances(
        method.transform(dense_X[:60]), oracles.fit_srda(dense_X, y, method.alpha_)(dense_X[:60]), 2e-3
    )


def test_lsqr_warns_at_max_iter():
    with pytest.warns(ConvergenceWarning, match="did not converge in 2 iterations"):
        method = bf.SRDA(1.0, solver="lsqr", max_iter=2, tol=1e-9).fit(*make_blobs(400, 200, 3))
    assert method.n_passes_ == 3


def test_each_lsqr_iteration_is_one_pass(tmp_path, chunk_read_counts, small_files):
    method = bf.SRDA(solver="lsqr").fit(bf.FaceSet.from_arrays(*make_blobs(900, 100, 5), tmp_path))
    assert set(chunk_read_counts.values()) == {method.n_passes_} == {1 + method.n_iter_}


def test_auto_solver_depends_on_shape_and_memory():
    assert bf.SRDA().fit(*make_blobs(2000, 50, 5)).solver_ == "normal"
    assert bf.SRDA().fit(*make_blobs(50, 2000, 5)).solver_ == "dual"
    assert bf.SRDA(memory="100MB").fit(*make_blobs(2500, 2500, 5)).solver_ == "lsqr"


@pytest.mark.parametrize("dtype", [np.uint8, np.float64])
def test_dual_reads_in_panels_when_the_rows_do_not_fit(dtype, tmp_path, monkeypatch):
    monkeypatch.setattr("bigface.estimators.solvers.dual.DualSolver._choose_panel_size", lambda self: 25)
    X, y = make_blobs(90, 200, 5, dtype=dtype)
    method = bf.SRDA(solver="dual").fit(X, y)
    assert method.n_passes_ == 4
    assert_same_distances(method.transform(X), oracles.fit_srda(X, y)(X))


def test_uint8_fit_is_bitwise_independent_of_row_order_and_block_size(tmp_path, small_files):
    X, y = make_blobs(70_000, 8, 3)  # With this many rows, a uint32 sum of products would overflow.
    X[:, 0] = 255 - X[:, 0] % 2
    reference = bf.SRDA().fit(X, y)
    order = np.random.default_rng(0).permutation(len(X))
    np.testing.assert_array_equal(bf.SRDA(memory="1MB").fit(X[order], y[order]).components_, reference.components_)
    centered = X - X.mean(axis=0)
    expected = np.linalg.solve(
        centered.T @ centered + reference.alpha_ * np.eye(8), centered.T @ oracles.build_responses(y)
    )
    assert_same_distances(reference.transform(X[:50]), centered[:50] @ expected, 1e-8)


@pytest.mark.parametrize("min_scale", [1.0, 1e-3])
def test_large_float32_fit_is_accurate_for_any_condition_number(min_scale):
    rng = np.random.default_rng(0)
    y = np.arange(40_000) % 5
    rotation = np.linalg.qr(rng.normal(size=(400, 400)))[0]
    X = (rng.normal(size=(len(y), 400)) + 0.1 * rng.normal(size=(5, 400))[y]) * np.geomspace(1, min_scale, 400)
    X = (100 + X @ rotation).astype(np.float32)
    expected = oracles.fit_srda(X, y, 1e-6)(X[:60])
    assert_same_distances(bf.SRDA(1e-6).fit(X, y).transform(X[:60].astype(float)), expected)


@pytest.mark.parametrize("method", [bf.SRDA(), bf.SRDA(solver="lsqr"), bf.DLDAQR()], ids=repr)
def test_fifty_thousand_classes_fit_in_100_megabytes(method):
    X, y = make_blobs(100_000, 32, 50_000)
    assert measure_peak_bytes(lambda: method.fit(X, y)) < 100e6
    assert method.n_components_ == 32


@pytest.mark.parametrize("class_count", [100, 1000])
def test_fisherfaces_on_wide_data_selects_one_dual_pass_within_a_gigabyte(class_count):
    matrix = as_lazy_matrix(np.broadcast_to(np.uint8(0), (2000, 49_152)))
    labels = EncodedLabels.from_values(np.arange(2000) % class_count)
    problem = LabeledMatrix.from_labels(matrix, labels, Executor.from_memory_limit("1GB"))
    solver = bf.Fisherfaces().select_solver(problem)
    assert (solver.name, solver.cost.pass_count) == ("dual", 1)


def test_sparse_data_is_never_densified():
    X = sparse.random_array((10_000, 40_000), density=1 / 400, rng=0, format="csr")
    method = bf.SRDA(1.0)
    assert measure_peak_bytes(lambda: method.fit(X, np.arange(10_000) % 20).transform(X)) < 500e6
    assert method.solver_ == "lsqr"


@pytest.mark.parametrize(
    "method",
    [
        bf.SRDA(),
        bf.SRDA(solver="lsqr"),
        bf.DLDAQR(),
        bf.DLDA(),
        bf.ULDA(),
        bf.KDA(),
        bf.NPDE(),
        bf.Recognizer(features="pixels"),
    ],
    ids=repr,
)
def test_peak_array_memory_stays_within_the_budget(method, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / "larger-than-budget"
    if not path.exists():
        X, y = make_blobs(25_000, 400, 100)
        bf.FaceSet.from_arrays(np.tile(X, (12, 1)), np.tile(y, 12) + 100 * (np.arange(300_000) // 10_000), path)
    faces = bf.FaceSet.open(path)
    # Half of a small budget is for arrays, and that is less than the 120 MB of pixels.
    assert measure_peak_bytes(lambda: method.set_params(memory="220MB").fit(faces)) < 110e6
