"""Data of any scale and offset gives the same embedding, up to its scale."""

import numpy as np
import pytest
from helpers import make_blobs
from oracles import assert_same_distances
from scipy import sparse

import bigface as bf
from bigface.estimators.catalog import METHODS, get_method_class
from bigface.linalg.norms import compute_unit_scale

CONVERSIONS = {
    "float32 x 1e20": lambda X: X.astype(np.float32) * np.float32(1e20),
    "float32 x 1e35": lambda X: X.astype(np.float32) * np.float32(1e35),
    "float32 x 1e-25": lambda X: X.astype(np.float32) * np.float32(1e-25),
    "float32 + 1e5": lambda X: X.astype(np.float32) + np.float32(1e5),
    "float16": lambda X: X.astype(np.float16) * np.float16(128),
    "float64 + 1e9": lambda X: X + 1e9,
    "int64 + 1e9": lambda X: X.astype(np.int64) + 10**9,
    "float64 x 1e50": lambda X: X * 1e50,
    "float64 x 1e57": lambda X: X * 1e57,
    "float64 x 1e-61": lambda X: X * 1e-61,
    "sparse float32 x 1e20": lambda X: sparse.csr_array(X.astype(np.float32) * np.float32(1e20)),
    "sparse float64 x 1e-50": lambda X: sparse.csr_array(X * 1e-50),
}
ESTIMATORS = [get_method_class(name)() for name in METHODS]
ESTIMATORS += [bf.SRDA(solver="lsqr", tol=1e-6), bf.RDA(solver="lsqr", tol=1e-6), bf.KDA(n_landmarks=40)]
ESTIMATORS += [bf.DiscriminantVectors(criterion, "orthogonal") for criterion in ("fisher", "margin", "trace-ratio")]


def normalize_scale(embedding):
    embedding = np.asarray(embedding, float)
    return embedding / np.linalg.norm(embedding - embedding.mean(axis=0))


@pytest.mark.parametrize("is_large", [False, True], ids=["small", "treated as large"])
@pytest.mark.parametrize("shape", [(150, 30, 7), (60, 130, 7)], ids=["tall", "wide"])
@pytest.mark.parametrize("method", ESTIMATORS, ids=repr)
def test_embedding_is_invariant_to_scale_offset_and_dtype(method, shape, is_large, monkeypatch):
    monkeypatch.setattr("bigface.execution.labeled_matrix.LabeledMatrix.is_large", is_large)
    X, y = make_blobs(*shape)
    probes = make_blobs(30, shape[1], 5, seed=1)[0]
    expected = normalize_scale(method.fit(X.astype(float), y).transform(probes))
    for name, convert in CONVERSIONS.items():
        actual = normalize_scale(method.fit(convert(X), y).transform(convert(probes)))
        try:
            assert_same_distances(actual, expected, 1e-3)
        except AssertionError as error:
            raise AssertionError(name) from error


@pytest.mark.parametrize("factor", [1e50, 1e-50])
def test_float64_of_any_scale_can_be_projected_to_float32(factor):
    X, y = make_blobs(150, 30, 7)
    for method in (bf.SRDA(), bf.Eigenfaces()):
        projection = method.fit(X * factor, y).projection_
        scaled_projection = projection.compose_linear(
            compute_unit_scale(projection(X * factor)) * np.eye(projection.dimension)
        )
        assert_same_distances(
            normalize_scale(scaled_projection(X * factor, np.float32)),
            normalize_scale(method.fit(X, y).transform(X)),
            1e-3,
        )


@pytest.mark.parametrize("kernel", ["polynomial", "linear", "cosine"])
@pytest.mark.parametrize("factor", [1e50, 1e-50])
def test_kernel_embedding_is_invariant_to_scale(kernel, factor):
    X, y = make_blobs(150, 30, 7)
    expected = bf.KDA(kernel=kernel).fit(X, y).transform(X)
    actual = bf.KDA(kernel=kernel).fit(X * factor, y).transform(X * factor)
    assert_same_distances(normalize_scale(actual), normalize_scale(expected), 1e-3)


@pytest.mark.parametrize("method", [bf.SRDA(), bf.SRDA(solver="lsqr"), bf.DLDAQR(), bf.KDA()], ids=repr)
@pytest.mark.parametrize(("factor", "direction"), [(1e200, "large"), (1e-200, "small")])
def test_values_whose_squares_overflow_or_underflow_are_rejected(method, factor, direction):
    X, y = make_blobs(150, 30, 7)
    with pytest.raises(bf.InputError, match=f"too {direction}.*Scale"):
        method.fit(X * factor, y)
