"""The default method: its mathematics, its tuning, and its threshold on imperfect data."""

import numpy as np
import pytest
from helpers import make_blobs
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg
from scipy.spatial.distance import cdist, pdist

import bigface as bf
from bigface.recognition.training.tuning import _TuningFold


def generate_embeddings(identity_count, images_per_identity, seed, feature_count=64, noise=0.6):
    """Return synthetic embeddings and their labels. Each seed gives different identities."""
    rng = np.random.default_rng(seed)
    labels = np.repeat(np.arange(identity_count), images_per_identity)
    centers = rng.normal(size=(identity_count, feature_count))
    samples = centers[labels] + noise * rng.normal(size=(len(labels), feature_count))
    return samples, labels + 10_000 * seed


def identify_labels(recognizer, samples):
    return np.array([result.person for result in recognizer.identify(samples, top=1)])


def compute_acceptance_rate(recognizer, samples):
    return np.mean([label is not None for label in identify_labels(recognizer, samples)])


def fit_reference_whitening(X, y, shrinkage):
    """Return the transform of `Whitening`, computed directly from its definition."""
    class_blocks = [X[y == label] for label in np.unique(y)]
    within = sum((block - block.mean(0)).T @ (block - block.mean(0)) for block in class_blocks)
    regularized = within / (shrinkage * np.trace(within) / len(within)) + np.eye(len(within))
    inverse_root = linalg.fractional_matrix_power(regularized, -0.5)
    mean = X.mean(0)
    identity_count = len(class_blocks)
    between = sum(len(block) * np.sum((block.mean(0) - mean) ** 2) for block in class_blocks) / len(X)
    mean_factor = max(0, 1 - between / (identity_count - 1) / (mean @ mean)) if identity_count > 1 else 0
    return lambda Z: (Z - mean_factor * mean) @ inverse_root.real


@given(
    st.integers(1, 8),
    st.integers(3, 40),
    st.sampled_from(["normal", "dual"]),
    st.sampled_from([0.05, 1.0, 30.0]),
    st.booleans(),
)
def test_whitening_matches_its_definition(identity_count, feature_count, solver, shrinkage, is_centered):
    X, y = make_blobs(3 * identity_count + 4, feature_count, identity_count, seed=feature_count, dtype=float)
    offset = 125 if is_centered else 0
    X = X - offset
    probes = make_blobs(10, feature_count, 2, dtype=float)[0] - offset
    actual = bf.Whitening(shrinkage, solver=solver).fit(X, y).transform(probes)
    expected = fit_reference_whitening(X, y, shrinkage)(probes)
    np.testing.assert_allclose(
        actual @ actual.T, expected @ expected.T, rtol=1e-4, atol=1e-5 * np.square(expected).sum()
    )


@pytest.mark.parametrize("solver", ["normal", "dual"])
def test_focus_scales_the_subspace_of_the_whitened_class_means(solver):
    X, y = generate_embeddings(20, 3, seed=0, feature_count=50)
    embed = fit_reference_whitening(X + 9, y, 1.0)
    means = embed(X + 9).reshape(20, 3, -1).mean(axis=1)
    _, singular_values, basis = (factor[:19] for factor in np.linalg.svd(means - means.mean(axis=0)))
    class_blocks = X.reshape(20, 3, -1)
    within_trace = np.sum((class_blocks - class_blocks.mean(axis=1, keepdims=True)) ** 2)
    ratios = 3 * singular_values**2 / within_trace * 50
    weights = (ratios / (1 + ratios) ** 2) ** 0.25
    scaling = np.eye(50) + basis.T * (np.maximum(weights / np.median(weights) * 20 / 7, 1) - 1) @ basis
    actual = bf.Whitening(focus=True, solver=solver).fit(X + 9, y).transform(X + 9)
    np.testing.assert_allclose(pdist(actual), pdist(embed(X + 9) @ scaling), rtol=1e-4)


@pytest.mark.parametrize("feature_count", [10, 200])
@pytest.mark.parametrize("nearest", [False, True])
def test_tuning_fold_cosines_match_a_refit(feature_count, nearest):
    X, y = generate_embeddings(12, 5, seed=0, feature_count=feature_count)
    X = X + 0.5
    probe_mask = np.arange(60) % 5 == 0
    embed = fit_reference_whitening(X[~probe_mask], y[~probe_mask], 0.3)
    gallery = X[~probe_mask] if nearest else X[~probe_mask].reshape(12, 4, -1).mean(axis=1)
    expected = 1 - cdist(embed(X[probe_mask]), embed(gallery), "cosine")
    actual = _TuningFold.from_split(X, y, probe_mask).compute_cosines(0.3, nearest)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_bimodal_identities_select_nearest_matching():
    X, cluster_indices = generate_embeddings(120, 4, seed=0, feature_count=24, noise=0.3)
    assert bf.Recognizer().fit(X, cluster_indices // 2).model_.matcher.match_config.match == "nearest"
    assert (
        bf.Recognizer().fit(*generate_embeddings(60, 8, seed=0, noise=1.2)).model_.matcher.match_config.match
        == "centre"
    )


def test_low_rank_within_class_noise_selects_lower_shrinkage():
    X, y = generate_embeddings(60, 8, seed=0, noise=1.0)
    rng = np.random.default_rng(1)
    X += 4 * rng.normal(size=(len(X), 6)) @ rng.normal(size=(6, 64))
    recognizer = bf.Recognizer().fit(X[::2], y[::2])
    assert recognizer.method_.shrinkage < 1
    assert recognizer.score(X[1::2], y[1::2]) > 0.95 > bf.Recognizer("none").fit(X[::2], y[::2]).score(X[1::2], y[1::2])


def test_unseen_identities_are_verified_and_identified_after_enrollment():
    X, y = generate_embeddings(42, 8, seed=1)
    pairs, _ = generate_embeddings(500, 2, seed=2)
    recognizer = bf.Recognizer().fit(X[:96:2], y[:96:2])
    assert np.mean([result.same for result in recognizer.verify(pairs[::2], pairs[1::2])]) > 0.98
    # Twelve training identities give only 66 pairs to calibrate with.
    assert np.mean([result.same for result in recognizer.verify(pairs[1:-1:2], pairs[2::2])]) < 0.04
    for start in range(96, len(X), 8):
        recognizer.enroll(X[start : start + 8 : 2], y[start])
    assert np.mean(identify_labels(recognizer, X[97::2]) == y[97::2]) > 0.98
    assert compute_acceptance_rate(recognizer, pairs) < 0.02


@pytest.mark.parametrize("method", ["auto", "srda", "none"])
@pytest.mark.parametrize("fault", ["wrong labels", "split identity", "copy", "blanks"])
def test_threshold_is_robust_to_a_few_corrupt_rows(method, fault):
    X, y = generate_embeddings(60, 6, seed=1)
    clean_threshold = bf.Recognizer(method).fit(X, y).threshold_
    if fault == "wrong labels":
        y[[3, 100, 200, 301]] = y[[50, 150, 250, 350]]
    elif fault == "split identity":
        y[:3] = 7
    else:
        X[[0, 100]] = X[0] * (fault == "copy")
    recognizer = bf.Recognizer(method).fit(X, y)
    assert recognizer.threshold_ == pytest.approx(clean_threshold, abs=0.07)
    if fault == "wrong labels" and method == "auto":
        # A fold that holds out both identities cannot detect the error.
        suspects = {(issue.image, issue.looks_like) for issue in recognizer.evidence_.suspects}
        assert len(suspects) >= 3
        assert suspects <= {(f"row {row}", 10_000 + row // 6) for row in (3, 100, 200, 301)}


@pytest.mark.parametrize("method", ["auto", "srda"])
@pytest.mark.parametrize("image_count", [1, 6, 30])
def test_enrolling_and_removing_an_identity_restores_the_threshold(method, image_count):
    X, y = generate_embeddings(25, 6, seed=1)
    recognizer = bf.Recognizer(method).fit(X, y)
    initial_threshold = recognizer.threshold_
    assert recognizer.enroll(X[np.arange(image_count) % 6], 7).threshold_ < initial_threshold + 0.1
    assert recognizer.remove(7).threshold_ == pytest.approx(initial_threshold, abs=1e-6)


@pytest.mark.parametrize(("method", "min_tpir"), [("auto", 0.95), ("srda", 0.75)])
def test_fpir_holds_after_all_training_identities_are_removed(method, min_tpir):
    X, y = generate_embeddings(30, 4, seed=1)
    new_samples, new_labels = generate_embeddings(6, 8, seed=2)
    recognizer = bf.Recognizer(method).fit(X, y).enroll(new_samples[::2], new_labels[::2]).remove(np.unique(y))
    assert compute_acceptance_rate(recognizer, generate_embeddings(500, 1, seed=3)[0]) < 0.02
    assert np.mean(identify_labels(recognizer, new_samples[1::2]) == new_labels[1::2]) > min_tpir


@pytest.mark.parametrize("images_per_identity", [1, 4])
@pytest.mark.parametrize("identity_count", [2, 3, 6, 9])
def test_small_galleries_have_a_usable_threshold(identity_count, images_per_identity):
    X, y = generate_embeddings(identity_count, 20, seed=identity_count, noise=0.5)
    train_mask = np.arange(len(X)) % 20 < images_per_identity
    recognizer = bf.Recognizer().fit(X[train_mask], y[train_mask])
    assert compute_acceptance_rate(recognizer, generate_embeddings(500, 1, seed=20)[0]) < 0.02
    assert np.mean(identify_labels(recognizer, X[~train_mask]) == y[~train_mask]) > 0.9


def test_explicit_threshold_is_stored_and_can_be_overridden(tmp_path, cli):
    X, y = generate_embeddings(20, 4, seed=1)
    faces = bf.FaceSet.from_arrays(X, y, tmp_path / "faces")
    assert cli("train", faces.path, tmp_path / "model", "--threshold", 0.999, "--json").json["members_named"] == 0
    assert bf.load(tmp_path / "model").threshold_ == 0.999
    assert compute_acceptance_rate(bf.load(tmp_path / "model"), X) == 0
    lines = cli("identify", tmp_path / "model", faces.path, "--threshold", 0, "--json").lines
    assert all(line["person"] for line in lines)


@pytest.mark.parametrize("method", ["auto", "srda"])
def test_constant_and_noise_images_have_no_face(method, synthetic_dataset):
    recognizer = bf.Recognizer(method).fit(*synthetic_dataset)
    non_faces = np.random.default_rng(0).integers(0, 256, (4, *synthetic_dataset[0].shape[1:]), np.uint8)
    non_faces[0] = 0
    non_faces[1] = 255
    assert [(result.same, result.no_face) for result in recognizer.verify(non_faces[::2], non_faces[1::2])] == [
        (False, True)
    ] * 2
    results = recognizer.identify(np.concatenate([non_faces, synthetic_dataset[0][:1]]))
    assert [(result.person, len(result.faces)) for result in results] == [(None, 0)] * 4 + [
        (synthetic_dataset[1][0], 1)
    ]


@pytest.mark.parametrize("method", ["auto", "none", "eigenfaces", "srda"])
@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
@pytest.mark.parametrize(
    ("scale", "offset", "dtype"),
    [
        (1e20, 0, np.float32),
        (1e-25, 0, np.float32),
        (1e50, 0, float),
        (1e-50, 0, float),
        (1, 1e5, np.float32),
        (1, 1e9, float),
    ],
)
def test_error_rates_hold_at_extreme_scales_and_offsets(method, metric, scale, offset, dtype, tmp_path):
    X, y = generate_embeddings(40, 8, seed=1, noise=0.4)
    non_mated_probes, _ = generate_embeddings(300, 1, seed=2)
    X = (X * scale + offset).astype(dtype)
    non_mated_probes = (non_mated_probes * scale + offset).astype(dtype)
    bf.save(bf.Recognizer(method, metric=metric).fit(X[::2], y[::2]), tmp_path)
    assert np.mean(identify_labels(bf.load(tmp_path), X[1::2]) == y[1::2]) > 0.9
    assert compute_acceptance_rate(bf.load(tmp_path), non_mated_probes) < 0.06


@pytest.mark.parametrize("noise", [0, 1e-5, 1e-3, 2e-3, 1e-2])
@pytest.mark.parametrize(("images_per_identity", "feature_count"), [(5, 600), (200, 300)], ids=["dual", "normal"])
def test_identities_with_tiny_within_class_variance_are_separated(images_per_identity, feature_count, noise):
    """The within-class scatter is then below the rounding error of the total, as for a model's training embeddings."""
    rng = np.random.default_rng(0)
    y = np.repeat(np.arange(15), images_per_identity)
    nuisance = rng.normal(size=(len(y), 20)) @ rng.normal(size=(20, feature_count)) / 4
    X = (3 + rng.normal(size=(15, feature_count))[y] + noise * nuisance).astype(np.float32)
    for recognizer in (bf.Recognizer(), bf.Recognizer(bf.Whitening(shrinkage=0.01))):
        results = recognizer.fit(X, y).identify(X[::images_per_identity], top=2)
        assert [result.person for result in results] == list(range(15))
        assert max(result.matches[1].score for result in results) < 0.5
