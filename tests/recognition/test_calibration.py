"""The threshold on small, imbalanced and near-duplicate galleries. All embeddings here are synthetic."""

from pathlib import Path

import numpy as np
import pytest
from scipy import sparse, stats

import bigface as bf
from bigface.recognition.options import ThresholdConfig
from bigface.recognition.score_distribution import Prior, ScoreSample
from bigface.search.metrics import COSINE, EUCLIDEAN

FEATURE_COUNT = 128
CENTERS = np.random.default_rng(0).normal(size=(3000, FEATURE_COUNT))
OFFSET = np.random.default_rng(1).normal(size=FEATURE_COUNT)
NON_MATED_LABELS = np.arange(2500, 3000)


def generate_embeddings(labels, seed, noise=0.7, offset=0.5):
    residuals = np.random.default_rng([2, seed]).normal(size=(len(labels), FEATURE_COUNT))
    return CENTERS[labels] + noise * residuals + offset * OFFSET


def compute_fpir(recognizer):
    results = recognizer.identify(generate_embeddings(NON_MATED_LABELS, 99), top=1)
    return np.mean([result.person is not None for result in results])


def compute_tpir(recognizer, labels):
    results = recognizer.identify(generate_embeddings(labels, 98), top=1)
    return np.mean([result.person == label for result, label in zip(results, labels, strict=True)])


@pytest.mark.parametrize("gallery_size", [1, 30, 5000])
@pytest.mark.parametrize("rate", [0.05, 0.01, 0.001])
def test_estimate_converges_to_the_quantile_of_the_model(gallery_size, rate):
    sample_size = 100_000
    values = 0.3 + 0.05 * stats.t.ppf(((np.arange(sample_size) + 0.5) / sample_size) ** (1 / 30), 25)
    sample = ScoreSample.from_values(values, np.ones(sample_size))
    expected = 0.3 + 0.05 * stats.t.ppf((1 - rate) ** (1 / gallery_size), 25)
    assert sample.estimate_quantile(rate, Prior(0.12, 0.0), 30, gallery_size) == pytest.approx(expected, abs=0.012)


@pytest.mark.parametrize("metric", [COSINE, EUCLIDEAN], ids=lambda metric: metric.name)
def test_normal_scale_is_invertible(metric):
    scores = np.array([-0.9, -0.5, -0.001])
    assert [metric.from_normal_scale(value) for value in metric.to_normal_scale(scores)] == pytest.approx(scores)


@pytest.mark.parametrize(("identity_count", "image_count"), [(3, 1), (7, 1), (12, 1), (12, 2), (25, 2)])
def test_small_galleries_meet_the_target_fpir(identity_count, image_count):
    rates = []
    for seed in range(8):
        identities = np.arange(identity_count) + 50 * seed
        labels = np.repeat(identities, image_count)
        recognizer = bf.Recognizer().fit(generate_embeddings(labels, seed), labels)
        rates.append((compute_fpir(recognizer), compute_tpir(recognizer, np.repeat(identities, 5))))
    fpir, tpir = np.mean(rates, axis=0)
    assert fpir <= 0.015
    assert tpir >= 0.97


@pytest.mark.parametrize(("identity_count", "image_count"), [(3, 1), (7, 3), (25, 1)])
def test_small_galleries_meet_the_target_fmr(identity_count, image_count):
    first, second = (generate_embeddings(NON_MATED_LABELS - shift, shift, offset=1) for shift in (50, 51))
    rates = []
    for seed in range(8):
        labels = np.repeat(np.arange(identity_count) + 50 * seed, image_count)
        recognizer = bf.Recognizer().fit(generate_embeddings(labels, seed, offset=1), labels)
        rates.append(np.mean([result.same for result in recognizer.verify(first, second)]))
    assert np.mean(rates) <= 0.02


def test_threshold_is_monotonic_in_the_rate():
    labels = np.repeat(np.arange(300), 2)
    recognizer = bf.Recognizer().fit(generate_embeddings(labels, 0), labels)
    thresholds = [recognizer.set_params(false_accept=rate).threshold_ for rate in np.geomspace(1e-9, 0.99, 60)]
    assert np.all(np.diff(thresholds) < 0)


@pytest.mark.parametrize(
    ("method", "image_counts"),
    [
        ("auto", [200, 5, 5, 5]),
        ("auto", [40, 1, 1]),
        ("auto", [60_000] + [5] * 11),
        ("eigenfaces", [400] + [5] * 29),
        ("srda", [400] + [5] * 29),
    ],
    ids=["in memory", "single images", "streamed", "eigenfaces", "srda"],
)
def test_dominant_identity_is_identified(method, image_counts):
    labels = np.repeat(np.arange(len(image_counts)), image_counts)
    recognizer = bf.Recognizer(method).fit(generate_embeddings(labels, 0).astype(np.float32), labels)
    assert compute_fpir(recognizer) <= 0.03
    assert compute_tpir(recognizer, np.zeros(100, int)) >= 0.9


def test_dominant_identity_is_identified_after_enrollment():
    labels = np.repeat(np.arange(4), 5)
    recognizer = bf.Recognizer().fit(generate_embeddings(labels, 0), labels)
    recognizer.enroll(generate_embeddings(np.full(300, 4), 1), 4)
    assert compute_fpir(recognizer) <= 0.03
    assert compute_tpir(recognizer, np.repeat(np.arange(5), 20)) >= 0.97


@pytest.mark.parametrize("method", ["srda", "fisherfaces", "dlda-qr", "kda"])
@pytest.mark.parametrize("identity_count", [2, 3, 5])
def test_unknown_threshold_accepts_no_probe(method, identity_count, tmp_path):
    labels = np.repeat(np.arange(identity_count), 6)
    X = generate_embeddings(labels, 0)
    with pytest.warns(UserWarning, match=r"threshold= \(--threshold\)"):
        bf.save(bf.Recognizer(method).fit(X, labels), tmp_path)
    recognizer = bf.load(tmp_path)
    with pytest.warns(UserWarning, match="--threshold"):
        assert {result.person for result in recognizer.identify(X)} == {None}
    with pytest.warns(UserWarning, match="--threshold"):
        assert {result.same for result in recognizer.verify(X, X)} == {False}
    assert [result.person for result in recognizer.set_params(threshold=-1e9).identify(X)] == labels.tolist()


def test_unknown_threshold_warning_names_n_components():
    labels = np.repeat(np.arange(12), 6)
    with pytest.warns(UserWarning, match="n_components is below 4"):
        bf.Recognizer(bf.SRDA(n_components=2)).fit(generate_embeddings(labels, 0), labels)


def test_rate_set_after_uncalibrated_training_accepts_no_probe():
    labels = np.repeat(np.arange(20), 3)
    recognizer = bf.Recognizer(false_accept=None).fit(generate_embeddings(labels, 0), labels)
    assert compute_fpir(recognizer) == 1
    with pytest.warns(UserWarning, match="--threshold"):
        assert compute_fpir(recognizer.set_params(false_accept=0.01)) == 0


def test_srda_has_a_threshold_with_nine_identities():
    labels = np.repeat(np.arange(9), 6)
    recognizer = bf.Recognizer("srda").fit(generate_embeddings(labels, 0), labels)
    assert compute_fpir(recognizer) <= 0.03
    assert compute_tpir(recognizer, labels) >= 0.5


def test_auto_keeps_every_dimension_of_high_dimensional_features_with_few_identities():
    labels = np.repeat(np.arange(4), 5)
    recognizer = bf.Recognizer().fit(np.tile(generate_embeddings(labels, 0), 40), labels)
    assert isinstance(recognizer.method_, bf.Whitening)
    assert np.isfinite(recognizer.threshold_)


@pytest.mark.parametrize("method", ["auto", "srda", "kda"])
def test_cosine_scores_ignore_the_norm(method, tmp_path):
    labels = np.repeat(np.arange(30), 4)
    bf.save(bf.Recognizer(method).fit(generate_embeddings(labels, 0), labels), tmp_path)
    recognizer = bf.load(tmp_path)
    first = generate_embeddings(labels, 1)
    second = generate_embeddings(labels + 100, 2)
    factors = np.random.default_rng(0).uniform(0.2, 5, (len(labels), 1))
    expected_pairs = [result.score for result in recognizer.verify(first, second)]
    actual_pairs = [result.score for result in recognizer.verify(first * factors, second / 5)]
    np.testing.assert_allclose(actual_pairs, expected_pairs, atol=1e-4)
    expected = [result.matches[0].score for result in recognizer.identify(first)]
    for probes in (first * factors, sparse.csr_array(first * factors)):
        np.testing.assert_allclose(
            [result.matches[0].score for result in recognizer.identify(probes)], expected, atol=1e-4
        )
    with pytest.raises(bf.InputError, match="median norm"):
        recognizer.verify(first / 10, second / 10)


@pytest.mark.parametrize(
    ("settings", "identity_count", "burst_length"),
    [({}, 30, 5), ({"match": "nearest"}, 30, 5), ({"method": "srda"}, 30, 5), ({"match": "nearest"}, 200, 25)],
    ids=["default", "nearest", "srda", "sampled"],
)
def test_evidence_is_not_inflated_by_near_duplicates(settings, identity_count, burst_length):
    shot_labels = np.repeat(np.arange(identity_count), 3)
    labels = np.repeat(shot_labels, burst_length)
    X = np.repeat(generate_embeddings(shot_labels, 0, noise=2.5), burst_length, axis=0)
    X += 0.2 * np.random.default_rng(0).normal(size=X.shape)
    recognizer = bf.Recognizer(**settings).fit(X, labels)
    new_labels = np.tile(np.arange(identity_count), 10)
    accuracy = recognizer.score(generate_embeddings(new_labels, 1, noise=2.5), new_labels)
    assert accuracy < 0.8
    assert accuracy - 0.3 < recognizer.evidence_.accuracy < accuracy + 0.1


def test_single_bursts_give_no_evidence():
    labels = np.repeat(np.arange(12), 6)
    recognizer = bf.Recognizer().fit(np.repeat(generate_embeddings(np.arange(12), 0), 6, axis=0), labels)
    assert recognizer.evidence_ is None
    assert compute_fpir(recognizer) <= 0.03
    assert compute_tpir(recognizer, labels) >= 0.97


@pytest.mark.parametrize(
    ("format_name", "expected_before", "expected_after"),
    [("format-1", (0.99963, 0.5476), (0.99998, 0.5476)), ("format-2", (0.9934, 0.93655), (0.99613, 0.93655))],
)
def test_stored_models_keep_their_thresholds(format_name, expected_before, expected_after, tmp_path):
    """The expected values are those of the release that wrote format 2, at a rate of 20%."""

    def get_thresholds(recognizer):
        matcher = recognizer.model_.matcher
        return matcher.get_threshold(ThresholdConfig(0.2)), matcher.get_verification_threshold(ThresholdConfig(0.2))

    recognizer = bf.load(Path(__file__).parents[1] / "fixtures" / format_name / "recognizer")
    assert get_thresholds(recognizer) == pytest.approx(expected_before, abs=1e-5)
    labels = list(recognizer.classes_)
    bf.save(recognizer.rename(labels[0], labels[1]).remove(labels[2]).remove(labels[3:-1]), tmp_path)
    assert get_thresholds(bf.load(tmp_path)) == pytest.approx(expected_after, abs=1e-5)
