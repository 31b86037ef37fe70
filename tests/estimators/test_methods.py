"""The contract of every method in the registry `METHODS`."""

import pickle

import dask.array as da
import numpy as np
import oracles
import pytest
from helpers import make_blobs
from oracles import IN_KERNEL_SPACE, ORACLES, assert_same_distances
from scipy import sparse
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator
from sources import SOURCES

import bigface as bf
from bigface.estimators.catalog import METHODS, get_method_class

SHAPES = {"tall": (150, 30, 7), "wide": (60, 130, 7), "crowded": (200, 12, 30)}
INCREMENTAL_METHODS = [name for name in METHODS if hasattr(get_method_class(name), "partial_fit")]

parametrize_methods = pytest.mark.parametrize("name", METHODS)


def make_probes(X):
    """Return 15 of the training samples ``X``, followed by 15 unseen ones."""
    return np.vstack([X[:15], make_blobs(15, X.shape[1], 3, seed=9)[0]])


def test_every_method_has_an_oracle():
    assert ORACLES.keys() == METHODS.keys()


@parametrize_methods
@pytest.mark.parametrize("shape", SHAPES)
def test_fit_matches_the_oracle_for_every_source(name, shape, tmp_path, small_files):
    X, y = make_blobs(*SHAPES[shape])
    expected = ORACLES[name](X, y)(make_probes(X))
    for source_name, create_source in SOURCES.items():
        source_directory = tmp_path / source_name
        source_directory.mkdir()
        method = get_method_class(name)().fit(create_source(X, y, source_directory), y)
        assert_same_distances(method.transform(make_probes(X)), expected)


@pytest.mark.parametrize("name", [name for name in METHODS if "solver" in get_method_class(name)().get_params()])
@pytest.mark.parametrize("shape", SHAPES)
def test_normal_and_dual_solvers_give_the_same_components(name, shape):
    X, y = make_blobs(*SHAPES[shape])
    normal = get_method_class(name)(solver="normal").fit(X, y)
    dual = get_method_class(name)(solver="dual").fit(X, y)
    assert (normal.solver_, dual.solver_) == ("normal", "dual")
    assert_same_distances(normal.transform(X), dual.transform(X), 1e-6)
    if shape == "tall":
        np.testing.assert_allclose(normal.components_, dual.components_, atol=1e-7 * abs(dual.components_).max())


@pytest.mark.parametrize("name", IN_KERNEL_SPACE)
def test_nystrom_matches_explicit_features(name):
    X, y = make_blobs(300, 30, 7)
    method = get_method_class(name)(n_landmarks=50).fit(X, y)
    assert method.landmarks_.shape == (50, 30)
    expected = oracles.fit_in_kernel_space(IN_KERNEL_SPACE[name], X, y, landmarks=method.landmarks_)
    assert_same_distances(method.transform(make_probes(X)), expected(make_probes(X)))


@parametrize_methods
@pytest.mark.parametrize("shape", ["tall", "wide"])
def test_defaults_do_not_depend_on_scale_or_offset(name, shape):
    X, y = make_blobs(*SHAPES[shape], dtype=float)
    expected = get_method_class(name)().fit(X, y).transform(X)
    for transformed in (X * 1e-6, X * 1e6, X + 1e7):
        actual = get_method_class(name)().fit(transformed, y).transform(transformed)
        assert_same_distances(actual / actual.std(), expected / expected.std())


@parametrize_methods
@pytest.mark.parametrize("shape", ["tall", "wide"])
def test_fit_handles_duplicates_constant_features_and_singleton_classes(name, shape):
    X, y = make_blobs(*SHAPES[shape])
    X[:, :3] = 77
    X[:, 4] = X[:, 5]
    X = np.vstack([X, X[:6], make_probes(X)[-2:]])
    y = np.r_[y, y[:6], 100, 101]
    assert_same_distances(get_method_class(name)().fit(X, y).transform(X), ORACLES[name](X, y)(X))


@parametrize_methods
def test_save_and_pickle_round_trips_preserve_the_fit(name, tmp_path):
    X, y = make_blobs(*SHAPES["tall"])
    for samples in (X.reshape(-1, 5, 6), sparse.csr_array(X)):
        method = get_method_class(name)().fit(samples, y)
        bf.save(method, tmp_path / "model")
        for restored in (bf.load(tmp_path / "model"), pickle.loads(pickle.dumps(method))):
            assert type(restored) is type(method)
            assert (restored.get_params(), restored.solver_) == (method.get_params(), method.solver_)
            np.testing.assert_array_equal(restored.transform(samples), method.transform(samples))


@parametrize_methods
def test_transform_is_lazy_for_lazy_input(name, tmp_path, chunk_read_counts):
    X, y = make_blobs(*SHAPES["tall"])
    method = get_method_class(name)().fit(X, y)
    embeddings = method.transform(bf.FaceSet.from_arrays(X, y, tmp_path / "faces"))
    assert isinstance(embeddings, da.Array)
    assert not chunk_read_counts
    np.testing.assert_allclose(embeddings.compute(), method.transform(X), atol=1e-9)


@parametrize_methods
def test_n_passes_equals_the_read_count_of_each_chunk(name, tmp_path, chunk_read_counts, small_files):
    faces = bf.FaceSet.from_arrays(*make_blobs(2500, 30, 7), tmp_path / "faces")
    method = get_method_class(name)()
    if name in IN_KERNEL_SPACE:
        method.set_params(n_landmarks=100)
    method.fit(faces)
    expected = 1 + (name in IN_KERNEL_SPACE) + (name in ("dlda", "dlda-qr", "npe", "npde", "konpde"))
    assert max(chunk_read_counts.values()) == method.n_passes_ == expected


@parametrize_methods
def test_budget_error_is_raised_before_any_read(name):
    def fail_on_read(block):
        raise AssertionError("read")

    X = da.zeros((200_000, 60_000), dtype=np.uint8, chunks=(50, -1)).map_blocks(
        fail_on_read, meta=np.zeros((0, 0), np.uint8)
    )
    parameters = {"n_landmarks": 5000} if name in IN_KERNEL_SPACE else {}
    with pytest.raises(bf.BudgetError, match=r"needs about [\d.,]+ [MGT]B and the memory budget is 500 MB.*, or use "):
        get_method_class(name)(memory="500MB", **parameters).fit(X, np.arange(200_000) // 2)


@parametrize_methods
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_estimator_passes_scikit_learn_checks(name):
    check_estimator(get_method_class(name)())


@parametrize_methods
def test_estimator_works_in_a_pipeline_and_grid_search(name):
    X, y = make_blobs(*SHAPES["tall"])
    pipeline = make_pipeline(get_method_class(name)(), KNeighborsClassifier(1))
    parameter_grid = {f"{pipeline.steps[0][0]}__n_components": [1, 6]}
    search = GridSearchCV(pipeline, parameter_grid, cv=3, error_score="raise").fit(X, y)
    assert list(search.best_params_.values()) == [6]
    assert search.best_score_ > 0.6


@pytest.mark.parametrize("name", INCREMENTAL_METHODS)
@pytest.mark.parametrize("shape", SHAPES)
def test_partial_fit_equals_a_single_fit(name, shape, tmp_path):
    X, y = make_blobs(*SHAPES[shape])
    order = np.argsort(-y)  # Later batches then add labels that sort before the earlier ones.
    X = X[order]
    y = np.char.add("p", y[order].astype(str))
    method = get_method_class(name)()
    for batch_index, row_indices in enumerate(np.split(np.arange(len(X)), [1, 25, 40])):
        method.partial_fit(X[row_indices].astype(float) if batch_index == 2 else X[row_indices], y[row_indices])
        if batch_index == 1:
            bf.save(method, tmp_path / "model")
            method = bf.load(tmp_path / "model")
    assert_same_distances(method.transform(make_probes(X)), ORACLES[name](X, y)(make_probes(X)))


@pytest.mark.parametrize("name", INCREMENTAL_METHODS)
@pytest.mark.parametrize("shape", ["tall", "wide"])
def test_partial_fit_continues_a_fit_whose_array_was_overwritten(name, shape):
    X, y = make_blobs(*SHAPES[shape])
    buffer = X[:45].copy()
    method = get_method_class(name)().fit(buffer, y[:45])
    buffer[:] = 0
    assert_same_distances(method.partial_fit(X[45:], y[45:]).transform(X), ORACLES[name](X, y)(X))


def test_pickled_fit_contains_no_samples_and_rejects_partial_fit():
    X, y = make_blobs(*SHAPES["wide"])
    pickled = pickle.dumps(bf.SRDA().fit(X, y))
    assert X[0].tobytes() not in pickled
    with pytest.raises(bf.InputError, match="from its first batch"):
        pickle.loads(pickled).partial_fit(X, y)


@pytest.mark.parametrize(
    "method",
    [bf.SRDA(), bf.SRDA(solver="lsqr"), bf.DLDAQR(), bf.KDA(), bf.Recognizer("srda", false_accept=None)],
    ids=repr,
)
def test_invalid_input_raises_a_specific_error(method):
    X, y = make_blobs(40, 12, 4, dtype=float)
    X_with_nan = X.copy()
    X_with_nan[17, 3] = np.nan
    cases = [
        (X_with_nan, y, "Row 17 holds NaN"),
        (sparse.csr_array(X_with_nan), y, "Row 17 holds NaN"),
        (X, np.zeros(40), "at least two people"),
        (X, y[:-1], "40 samples and 39 labels"),
        (X[:0], y[:0], "empty"),
        (X, None, "Give labels"),
        (X, [1, "a"] * 20, "mix int and str"),
        (X, np.where(y, y, np.nan), "is NaN"),
        ([np.zeros((2, 2)), np.zeros((3, 2))], [0, 1], "different shapes"),
        (np.ones((40, 12)), y, "nothing to learn"),
    ]
    if not isinstance(method, bf.Recognizer):  # A recognizer treats a path as an image file.
        cases.append(("faces.zarr", y, "FaceSet.open"))
    for samples, labels, message in cases:
        with pytest.raises(bf.InputError, match=message):
            method.fit(samples, labels)
    method.fit(X.reshape(40, 3, 4), y)
    for misshapen_samples in (X[:, :11], X.reshape(40, 4, 3)):
        with pytest.raises(bf.InputError, match=r"trained on \(3, 4\)"):
            method.transform(misshapen_samples)


@pytest.mark.parametrize(
    "parameters",
    [{"alpha": -1}, {"alpha": "best"}, {"solver": "svd"}, {"n_components": 0}, {"memory": "lots"}, {"memory": "4"}],
)
def test_invalid_parameter_is_named_in_the_error(parameters):
    with pytest.raises(bf.InputError, match=f"{next(iter(parameters))}="):
        bf.SRDA(**parameters).fit(*make_blobs(40, 12, 4))
