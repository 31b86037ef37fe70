"""The flat and inverted-file indexes, through the `SearchIndex` interface, against brute force in float64."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from bigface.search import ivf
from bigface.search.flat import FlatIndex, search_single_probe
from bigface.search.ivf import InvertedFileIndex
from bigface.search.metrics import COSINE, EUCLIDEAN, INNER_PRODUCT
from bigface.search.top_k import TopKAccumulator

INDEX_CLASSES = [FlatIndex, InvertedFileIndex]


def make_embeddings(identity_count, rows_per_identity, dimension=64):
    """Return float32 rows that are clustered by identity, and their label indices."""
    random = np.random.default_rng(0)
    label_indices = np.repeat(np.arange(identity_count), rows_per_identity)
    centers = random.normal(size=(identity_count, dimension))
    noise = random.normal(0, 0.6, (len(label_indices), dimension))
    return (centers[label_indices] + noise).astype(np.float32), label_indices


def make_gallery_and_probes(identity_count, rows_per_identity, probe_count=40):
    """Return gallery rows in random order, their label keys, mated probes, and the label keys of the probes."""
    rows, label_indices = make_embeddings(identity_count, rows_per_identity, dimension=16)
    label_keys = label_indices * 7919 - 50_000
    probe_indices, gallery_indices = np.split(np.random.default_rng(1).permutation(len(rows)), [probe_count])
    return rows[gallery_indices], label_keys[gallery_indices], rows[probe_indices], label_keys[probe_indices]


def build_exhaustive_ivf(block, label_keys, metric):
    """Return an inverted-file index with so small a list count that every probe visits every list."""
    return InvertedFileIndex.build_index(block, label_keys, metric, list_count=20)


def compute_all_scores(probes, gallery, metric):
    if metric is INNER_PRODUCT:
        return probes.astype(float) @ gallery.astype(float).T
    distances = cdist(probes, gallery, metric.name)
    return 1 - distances if metric is COSINE else -distances


def search_brute_force(all_scores, label_keys, top, distinct, excluded_keys=None):
    """Return the row indices of each probe's best matches, padded with -1."""
    expected_rows = np.full((len(all_scores), top), -1)
    for probe_index, scores in enumerate(all_scores):
        order = np.argsort(-scores, kind="stable")
        if excluded_keys is not None:
            order = order[label_keys[order] != excluded_keys[probe_index]]
        if distinct:
            _, first_ranks = np.unique(label_keys[order], return_index=True)
            order = order[np.sort(first_ranks)]
        expected_rows[probe_index, : len(order)] = order[:top]
    return expected_rows


def assert_consistent_result(result, all_scores, label_keys):
    """Assert that matches have their rows' labels and scores, in descending order, and that empty ranks are marked."""
    filled_mask = result.row_indices >= 0
    expected_scores = np.where(filled_mask, np.take_along_axis(all_scores, result.row_indices, axis=1), -np.inf)
    np.testing.assert_allclose(result.scores, expected_scores, atol=2e-5)
    np.testing.assert_array_equal(result.label_keys, np.where(filled_mask, label_keys[result.row_indices], -1))
    assert (result.scores[:, :-1] >= result.scores[:, 1:]).all()


@pytest.mark.parametrize("excludes_mate", [False, True])
@pytest.mark.parametrize(("top", "distinct"), [(1, True), (4, True), (4, False)])
@pytest.mark.parametrize(
    ("build_index", "metric", "min_recall"),
    [
        pytest.param(FlatIndex.build_index, COSINE, 1, id="flat-cosine"),
        pytest.param(FlatIndex.build_index, EUCLIDEAN, 1, id="flat-euclidean"),
        pytest.param(build_exhaustive_ivf, COSINE, 1, id="exhaustive-ivf-cosine"),
        pytest.param(build_exhaustive_ivf, EUCLIDEAN, 1, id="exhaustive-ivf-euclidean"),
        pytest.param(build_exhaustive_ivf, INNER_PRODUCT, 1, id="exhaustive-ivf-inner-product"),
        pytest.param(InvertedFileIndex.build_index, COSINE, 0.97, id="ivf-cosine"),
        pytest.param(InvertedFileIndex.build_index, EUCLIDEAN, 0.93, id="ivf-euclidean"),
        pytest.param(InvertedFileIndex.build_index, INNER_PRODUCT, 0.93, id="ivf-inner-product"),
    ],
)
def test_search_agrees_with_brute_force(build_index, metric, min_recall, top, distinct, excludes_mate):
    gallery, label_keys, probes, probe_keys = make_gallery_and_probes(400, 4)
    excluded_keys = probe_keys if excludes_mate else None
    result = build_index(gallery, label_keys, metric).search(probes, top, distinct, excluded_keys)
    all_scores = compute_all_scores(probes, gallery, metric)
    assert_consistent_result(result, all_scores, label_keys)
    expected_rows = search_brute_force(all_scores, label_keys, top, distinct, excluded_keys)
    retrieved_mask = (expected_rows[:, :, None] == result.row_indices[:, None, :]).any(axis=2)
    assert retrieved_mask.mean() >= min_recall
    if excludes_mate:
        assert (result.label_keys != probe_keys[:, None]).all()


@pytest.mark.parametrize("index_class", INDEX_CLASSES)
@pytest.mark.parametrize(("identity_count", "top"), [(1, 1), (3, 5)])
def test_ranks_beyond_the_eligible_identities_are_empty(index_class, identity_count, top):
    gallery, label_keys, probes, probe_keys = make_gallery_and_probes(identity_count, 12, probe_count=6)
    result = index_class.build_index(gallery, label_keys, COSINE).search(probes, top, excluded_keys=probe_keys)
    all_scores = compute_all_scores(probes, gallery, COSINE)
    assert_consistent_result(result, all_scores, label_keys)
    np.testing.assert_array_equal(result.row_indices, search_brute_force(all_scores, label_keys, top, True, probe_keys))
    assert (result.row_indices[:, identity_count - 1 :] == -1).all()


@pytest.mark.parametrize("index_class", INDEX_CLASSES)
def test_search_accepts_an_empty_gallery_and_no_probes(index_class):
    gallery, label_keys, probes, _ = make_gallery_and_probes(100, 4)
    assert index_class.build_index(gallery, label_keys, COSINE).search(probes[:0], 3).row_indices.shape == (0, 3)
    assert (index_class.build_index(gallery[:0], label_keys[:0], COSINE).search(probes, 3).row_indices == -1).all()


@pytest.mark.parametrize("top", [1, 3])
def test_steps_of_different_indexes_run_concurrently_against_one_accumulator(top):
    gallery, label_keys, probes, _ = make_gallery_and_probes(400, 4)
    flat_index = FlatIndex.build_index(gallery[:900], label_keys[:900], COSINE)
    exhaustive_index = build_exhaustive_ivf(gallery[900:], label_keys[900:], COSINE)
    matches = TopKAccumulator(probes, COSINE, top)
    steps = [*flat_index.iter_search_steps(matches), *exhaustive_index.iter_search_steps(matches, row_offset=900)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda run_step: run_step(), steps))
    expected_rows = search_brute_force(compute_all_scores(probes, gallery, COSINE), label_keys, top, True)
    np.testing.assert_array_equal(matches.row_indices, expected_rows)


def test_single_probe_search_omits_the_excluded_identity():
    gallery, label_keys, probes, probe_keys = make_gallery_and_probes(400, 4, probe_count=1)
    indexes = [FlatIndex.build_index(gallery, label_keys, COSINE)]
    matches = TopKAccumulator(probes, COSINE, 3, excluded_keys=probe_keys)
    assert search_single_probe(indexes, [0], matches, lambda function, items: list(map(function, items)))
    expected_rows = search_brute_force(compute_all_scores(probes, gallery, COSINE), label_keys, 3, True, probe_keys)
    np.testing.assert_array_equal(matches.row_indices, expected_rows)


@pytest.mark.parametrize("is_exhaustive", [True, False])
def test_nearest_identities_agree_with_brute_force(is_exhaustive, monkeypatch):
    monkeypatch.setattr(ivf, "MAX_EXHAUSTIVE_PAIR_COUNT", 10**9 if is_exhaustive else 0)
    monkeypatch.setattr(ivf, "_MAX_BATCH_SIZE", 1500)
    means, _ = make_embeddings(2000, 2)
    means /= np.linalg.norm(means, axis=1, keepdims=True)
    nearest_indices, scores = ivf.find_nearest_identities(means, np.arange(4000), means)
    products = means @ means.T - 9 * np.eye(4000, dtype=np.float32)
    assert np.mean(nearest_indices == products.argmax(axis=1)) >= (1 if is_exhaustive else 0.97)
    np.testing.assert_allclose(scores, products[np.arange(4000), nearest_indices], atol=1e-5)
