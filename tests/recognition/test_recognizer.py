"""Identification, verification, the rejection of non-mated probes, and edits of the gallery."""

import io
import shutil
from functools import partial

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from helpers import make_blobs, read_all_files, write_images
from PIL import Image
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.utils.estimator_checks import parametrize_with_checks

import bigface as bf
from bigface.estimators.catalog import METHODS
from bigface.photos.features import FEATURES
from bigface.photos.features.gradients import compute_gradient_features

X, y = make_blobs(900, 20, 30, dtype=float)
X += np.random.default_rng(1).normal(0, 20, X.shape)  # With this noise, nearest neighbors often have different labels.


def generate_embeddings(identity_count, images_per_identity, seed, feature_count=48):
    """Return synthetic embeddings and their labels. Each seed gives different identities."""
    rng = np.random.default_rng(seed)
    labels = np.repeat(np.arange(identity_count), images_per_identity)
    centers = rng.normal(size=(identity_count, feature_count))
    samples = centers[labels] + 0.6 * rng.normal(size=(len(labels), feature_count))
    return samples, labels + 1000 * seed


def compute_acceptance_rate(recognizer, images):
    return np.mean([result.person is not None for result in recognizer.identify(images, top=1)])


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
def test_matches_are_the_nearest_distinct_identities(metric):
    recognizer = bf.Recognizer(bf.DLDAQR(), metric=metric).fit(X[:600], y[:600])
    method = bf.DLDAQR().fit(X[:600], y[:600])
    scores = (metric == "cosine") - cdist(method.transform(X[600:]), method.transform(X[:600]), metric)
    scores_by_identity = np.array([scores[:, y[:600] == label].max(axis=1) for label in range(30)]).T
    results = recognizer.identify(X[600:], top=4)
    assert [[match.person for match in result.matches] for result in results] == np.argsort(-scores_by_identity)[
        :, :4
    ].tolist()
    np.testing.assert_allclose(
        [result.matches[3].score for result in results], np.sort(scores_by_identity)[:, -4], rtol=1e-4
    )
    assert recognizer.predict(X[600:]).tolist() == scores_by_identity.argmax(axis=1).tolist()
    assert len(recognizer.identify(X[0], top=99)[0].matches) == 30


def test_a_vote_agrees_with_scikit_learn_and_breaks_ties_by_distance():
    predictions = (
        bf.Recognizer("none", metric="euclidean", match="vote", n_neighbors=5).fit(X[:600], y[:600]).predict(X[600:])
    )
    reference = KNeighborsClassifier(5).fit(X[:600], y[:600])
    votes = reference.predict_proba(X[600:])
    neighbor_labels = y[reference.kneighbors(X[600:], return_distance=False)]
    expected = [row[np.argmax(fractions[row])] for row, fractions in zip(neighbor_labels, votes, strict=True)]
    assert predictions.tolist() == expected


def test_centroids_equal_the_class_means_after_enrollment():
    recognizer = bf.Recognizer("none", metric="euclidean", match="centre").fit(X[:300], y[:300])
    recognizer.enroll(X[300:600], y[300:600])
    means = [X[:600][y[:600] == label].mean(axis=0) for label in range(30)]
    assert recognizer.predict(X[600:]).tolist() == cdist(X[600:], means).argmin(axis=1).tolist()


@pytest.mark.parametrize("method", METHODS)
def test_every_method_is_accurate_and_round_trips_through_a_store(method, synthetic_dataset, tmp_path):
    images, labels = synthetic_dataset
    recognizer = bf.Recognizer(method).fit(images[::2], labels[::2])
    assert recognizer.score(images[1::2], labels[1::2]) > 0.9
    bf.save(recognizer, tmp_path)
    assert bf.load(tmp_path).identify(images[1::2]) == recognizer.identify(images[1::2])


@pytest.mark.parametrize("features", FEATURES)
@pytest.mark.parametrize("is_color", [False, True])
def test_every_feature_is_accurate(features, is_color, synthetic_dataset):
    images, labels = synthetic_dataset
    images = np.stack([images] * 3, axis=-1) if is_color else images
    recognizer = bf.Recognizer(features=features, false_accept=None).fit(images[::2], labels[::2])
    assert recognizer.score(images[1::2], labels[1::2]) > 0.9
    assert np.isfinite(recognizer.transform(np.zeros_like(images[:1]))).all()


def test_vectors_are_unchanged_without_a_method():
    np.testing.assert_array_equal(bf.Recognizer("none").fit(X, y).transform(X), X.astype(np.float32))
    with pytest.raises(bf.InputError, match="need images"):
        bf.Recognizer(features="gradients").fit(X, y)


def test_sparse_and_lazy_input_match_dense_input():
    expected = bf.Recognizer().fit(X, y)
    predictions = bf.Recognizer().fit(sparse.csr_array(X), y).predict(sparse.csr_array(X))
    assert predictions.tolist() == expected.predict(X).tolist()
    lazy = expected.transform(da.from_array(X, chunks=100))
    assert isinstance(lazy, da.Array)
    np.testing.assert_allclose(lazy.compute(), expected.transform(X), atol=1e-6 * X.std())


def test_cross_val_score_accepts_a_face_set(synthetic_dataset, tmp_path):
    faces = bf.FaceSet.from_arrays(*synthetic_dataset, tmp_path)
    assert cross_val_score(bf.Recognizer(false_accept=None), faces, faces.labels, cv=2, error_score="raise").min() > 0.9


def test_every_image_input_type_gives_the_same_results(synthetic_dataset, tmp_path):
    paths = write_images(tmp_path, *(array[:3] for array in synthetic_dataset))
    recognizer = bf.Recognizer().fit(*synthetic_dataset)
    assert recognizer.identify(paths) == recognizer.identify(tmp_path) == recognizer.identify(synthetic_dataset[0][:3])
    rgb_images = [np.asarray(Image.open(io.BytesIO(path.read_bytes())).convert("RGB")) for path in paths]
    for probes in (
        [path.read_bytes() for path in paths],
        list(map(Image.fromarray, rgb_images)),
        rgb_images,
        np.stack(rgb_images),
    ):
        assert recognizer.identify(probes) == recognizer.identify(paths)
    assert recognizer.predict(synthetic_dataset[0][:0]).tolist() == []


def test_a_probe_on_another_scale_is_an_error(synthetic_dataset):
    images, labels = synthetic_dataset
    for training_images, probes in [(images, images / 255), (images, images * np.uint16(257)), (images / 255, images)]:
        recognizer = bf.Recognizer(false_accept=None).fit(training_images, labels)
        with pytest.raises(bf.InputError, match="another scale"):
            recognizer.predict(probes)
    recognizer.fit(images, labels)
    assert recognizer.score(images.astype(float), labels) == 1
    assert len(recognizer.predict(images // 30)) == len(images)  # Dark uint8 images are accepted.


def test_two_imbalanced_identities_are_separated():
    samples, labels = generate_embeddings(2, 60, seed=0, feature_count=8)
    assert bf.Recognizer().fit(samples[:66], labels[:66]).score(samples[66:], labels[66:]) > 0.9
    with pytest.warns(UserWarning, match="2 people are too few for this method"):
        recognizer = bf.Recognizer("srda").fit(samples[:66], labels[:66])
    assert recognizer.threshold_ == np.inf
    recognizer.set_params(false_accept=None)
    assert [result.person for result in recognizer.identify(samples[66:])].count(1) > 48


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"method": "srda"},
        {"method": "srda", "metric": "euclidean"},
        {"metric": "euclidean"},
        {"match": "nearest"},
        {"method": "srda", "match": "centre"},
        {"method": "dlda-qr"},
        {"method": "none"},
    ],
    ids=str,
)
def test_the_false_accept_rate_holds_as_the_gallery_grows(settings):
    mated_samples, labels = generate_embeddings(120, 8, seed=1)
    non_mated_probes = generate_embeddings(1500, 2, seed=2)[0]
    recognizer = bf.Recognizer(false_accept=0.05, **settings).fit(mated_samples[::2], labels[::2])
    assert 0.01 < compute_acceptance_rate(recognizer, non_mated_probes) < 0.1
    assert np.mean([result.person for result in recognizer.identify(mated_samples[1::2])] == labels[1::2]) > 0.85
    initial_threshold = recognizer.threshold_
    recognizer.enroll(*generate_embeddings(1000, 4, seed=3))
    assert recognizer.threshold_ > initial_threshold
    assert 0.01 < compute_acceptance_rate(recognizer, non_mated_probes) < 0.1
    assert compute_acceptance_rate(recognizer.set_params(false_accept=0.001), non_mated_probes) < 0.01
    assert compute_acceptance_rate(recognizer.set_params(false_accept=None), non_mated_probes) == 1


def test_verification_meets_the_target_fmr():
    recognizer = bf.Recognizer(false_accept=0.05).fit(*generate_embeddings(120, 8, seed=1))
    pairs = generate_embeddings(1000, 2, seed=2)[0]
    assert np.mean([result.same for result in recognizer.verify(pairs[::2], pairs[1::2])]) > 0.95
    assert 0.02 < np.mean([result.same for result in recognizer.verify(pairs[:-2], pairs[2:])]) < 0.1


@pytest.mark.parametrize("method", ["auto", "srda"])
def test_enroll_and_remove_need_no_old_images(method, synthetic_dataset, tmp_path):
    images, labels = synthetic_dataset
    bf.save(bf.Recognizer(method).fit(images[:180], labels[:180]), tmp_path)
    recognizer = bf.load(tmp_path).enroll(images[180:185], "a newcomer with a long name")
    assert set(recognizer.predict(images[185:190])) == {"a newcomer with a long name"}
    embedding = (compute_gradient_features(images) if method == "auto" else recognizer.transform(images[:180]))[3]
    assert embedding.tobytes() in b"".join(read_all_files(tmp_path).values())
    bf.save(recognizer.remove(labels[0]), tmp_path)
    assert labels[0] not in bf.load(tmp_path).predict(images)
    stored_bytes = b"".join(read_all_files(tmp_path).values())
    assert embedding.tobytes() not in stored_bytes
    assert labels[0].encode() not in stored_bytes
    for update, message in [
        (lambda: recognizer.remove("nobody"), "Unknown person"),
        (lambda: recognizer.enroll(images[:1], [7]), "are integers"),
        (lambda: recognizer.remove(recognizer.classes_), "everyone"),
    ]:
        with pytest.raises(bf.InputError, match=message):
            update()
    assert len(recognizer.classes_) == 18


@pytest.mark.parametrize("stored", [False, True], ids=["array", "face set"])
def test_gallery_larger_than_the_budget_is_spilled_and_independent_of_its_source(stored, tmp_path):
    samples, labels = make_blobs(150_000, 40, 50)
    probes = samples[::1999].copy()
    source = bf.FaceSet.from_arrays(samples, labels, tmp_path / "faces") if stored else samples
    recognizer = bf.Recognizer(match="nearest", memory="120MB", false_accept=None).fit(source, labels)
    samples[:] = 0
    shutil.rmtree(tmp_path / "faces", ignore_errors=True)
    assert recognizer.model_.matcher.gallery.resident_bytes == 0
    assert all(result.matches[0].score > 0.99999 for result in recognizer.identify(probes))
    for _ in range(2):
        bf.save(recognizer, tmp_path / "model")
    predictions = recognizer.remove(labels[0]).predict(probes[1:])
    expected = [
        result.matches[int(result.matches[0].person == labels[0])].person
        for result in bf.load(tmp_path / "model").identify(probes[1:])
    ]
    assert predictions.tolist() == expected


def test_downdated_folds_equal_refitted_folds(tmp_path, monkeypatch):
    monkeypatch.setattr("bigface.recognition.feature_dataset.FeatureDataset.should_cache", lambda *_, **__: False)
    stored = bf.Recognizer("dlda-qr").fit(bf.FaceSet.from_arrays(X, y, tmp_path))
    assert stored.threshold_ == pytest.approx(bf.Recognizer("dlda-qr").fit(X, y).threshold_, abs=1e-5)


@parametrize_with_checks([bf.Recognizer(), bf.Recognizer("srda", false_accept=None), bf.Whitening()])
def test_scikit_learn_estimator_checks_pass(estimator, check):
    check(estimator)


def test_data_frame_column_names_are_validated(tmp_path):
    frame = pd.DataFrame(X, columns=[f"f{index}" for index in range(20)])
    bf.save(bf.Recognizer().fit(frame, y), tmp_path)
    recognizer = bf.load(tmp_path)
    assert recognizer.score(frame, y) == bf.Recognizer().fit(X, y).score(X, y)
    reversed_frame = frame[frame.columns[::-1]]
    methods = [recognizer.predict, recognizer.identify, recognizer.transform, partial(recognizer.enroll, y=y)]
    for method in [*methods, partial(recognizer.verify, frame), partial(recognizer.verify, second=frame)]:
        with pytest.raises(ValueError, match="feature names"):
            method(reversed_frame)
    assert recognizer.set_output(transform="pandas").transform(frame).columns[0] == "recognizer0"


@pytest.mark.parametrize(("name", "method_class"), [("alpha", bf.SRDA), ("shrinkage", bf.Whitening)])
def test_grid_search_sets_parameters_of_the_default_method(name, method_class):
    search = GridSearchCV(bf.Recognizer(false_accept=None), {f"method__{name}": [0.5, 2.0]}, cv=2, error_score="raise")
    method = search.fit(X, y).best_estimator_.method_
    assert isinstance(method, method_class)
    assert getattr(method, name) == search.best_params_[f"method__{name}"]


def test_method_none_fits_no_estimator():
    assert bf.Recognizer(None).fit(X, y).method_ is None


@pytest.mark.parametrize("settings", [{}, {"match": "nearest"}, {"method": "srda"}], ids=str)
def test_match_has_the_file_name_by_which_its_image_can_be_removed(settings, synthetic_dataset, tmp_path, cli):
    paths = write_images(tmp_path / "photos", *synthetic_dataset)
    bf.save(bf.Recognizer(**settings).fit(bf.ingest(tmp_path / "photos", tmp_path / "faces")), tmp_path / "model")
    file_names = [f"{path.parent.name}/{path.name}" for path in paths]
    assert [result.matches[0].photo for result in bf.load(tmp_path / "model").identify(paths)] == file_names
    assert cli("remove", tmp_path / "model", "--photo", paths[3]).code == 0
    assert file_names[3].encode() not in b"".join(read_all_files(tmp_path / "model").values())
    assert (
        cli("rename", tmp_path / "model", synthetic_dataset[1][0], synthetic_dataset[1][10], "--json").json["people"]
        == 19
    )
    (match,) = bf.load(tmp_path / "model").identify(paths[3], top=1)[0].matches
    assert (match.person, match.photo != file_names[3]) == (synthetic_dataset[1][10], True)
    cli("remove", tmp_path / "model", "--photo", "1.png").assert_fails("1.png")
