"""The hand-crafted feature extractors."""

import numpy as np
from scipy.stats import rankdata

import bigface as bf
from bigface.photos.features import gradients, photometric

IMAGES = bf.synthetic_faces(5, 4, size=(46, 56))[0]


def test_gradient_features_are_invariant_to_size_scale_and_batch():
    features = gradients.compute_gradient_features(IMAGES).astype(int)
    assert features.shape == (20, 2600)
    np.testing.assert_array_equal(gradients.compute_gradient_features(IMAGES[17:18]), features[17:18])
    for rescaled in (IMAGES / 255, IMAGES * 1e200):
        assert abs(gradients.compute_gradient_features(rescaled) - features).max() <= 1
    assert abs(gradients.compute_gradient_features(IMAGES.repeat(3, axis=1).repeat(3, axis=2)) - features).mean() < 3
    assert not gradients.compute_gradient_features(np.full((1, 3, 500), 9, np.uint8)).any()


def test_histogram_equalization_equals_pixel_ranks():
    rows = IMAGES.reshape(20, -1)
    expected = 255 * rankdata(rows, "max", axis=1) / rows.shape[1]
    assert abs(photometric.normalize_histograms(IMAGES) - expected).max() <= 0.5


def test_normalization_removes_gain_and_offset():
    expected = photometric.normalize_samples(IMAGES)
    np.testing.assert_allclose(photometric.normalize_samples(3.0 * IMAGES + 7), expected, atol=1e-5)
    np.testing.assert_allclose(expected.std(axis=1), 1, atol=1e-5)


def test_tan_triggs_halves_the_decorrelation_by_a_shadow():
    shaded = IMAGES * np.linspace(0.1, 1, 46)
    raw_correlation, normalized_correlation = (
        np.corrcoef(normalize(shaded).ravel(), normalize(IMAGES).ravel())[0, 1]
        for normalize in (np.asarray, photometric.apply_tan_triggs)
    )
    assert 1 - normalized_correlation < (1 - raw_correlation) / 2
