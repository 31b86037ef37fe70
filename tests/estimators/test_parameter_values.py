"""Parameter values as command-line text and as NumPy types."""

from fractions import Fraction

import numpy as np
import pytest

import bigface as bf
from bigface.recognition.options import _parse_settings

Y = np.repeat(range(12), 4)
X = np.random.default_rng(0).normal(size=(12, 8))[Y] + np.random.default_rng(1).normal(size=(48, 8)) / 9


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *[(".5", 0.5), ("5.", 5.0), ("+1", 1), ("010", 10), ("1E-3", 0.001), ("1e3", 1000), ("2_048", 2048)],
        *[("1.0", 1.0), (" True", True), ("None", None), ("null", None), ("'lsqr'", "lsqr"), ("auto", "auto")],
    ],
)
def test_setting_values_are_parsed(text, expected):
    value = _parse_settings([f"max-iter ={text}"])["max_iter"]
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize("create_state", [np.random.RandomState, np.random.default_rng, np.int64])
@pytest.mark.parametrize("in_recognizer", [False, True])
def test_random_states_and_numpy_scalars_are_saved(create_state, in_recognizer, tmp_path):
    model = bf.KPCA(
        np.int32(5), gamma=np.float32(0.1), coef0=Fraction(1, 2), n_landmarks=20, random_state=create_state(1)
    )
    if in_recognizer:
        model = bf.Recognizer(model, n_neighbors=np.uint8(2), threshold=np.float32(0.5))
    bf.save(model.fit(X, Y), tmp_path / "model")
    loaded_model = bf.load(tmp_path / "model")
    np.testing.assert_allclose(loaded_model.transform(X), model.transform(X), atol=1e-6)
    assert loaded_model.fit(X, Y).transform(X).shape == (len(X), 5)


def test_saving_does_not_advance_a_random_state(tmp_path):
    model = bf.KPCA(5, n_landmarks=20, random_state=np.random.RandomState(1)).fit(X)
    bf.save(model, tmp_path / "model")
    np.testing.assert_array_equal(bf.load(tmp_path / "model").fit(X).landmarks_, model.fit(X).landmarks_)
