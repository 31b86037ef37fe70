"""Search of sharded galleries, and the int8 prefilter, against brute force in float64."""

import numpy as np
import pytest
import zarr
from helpers import measure_peak_bytes
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from bigface.execution.executor import Executor
from bigface.execution.lazy_matrix import as_lazy_matrix
from bigface.search.metrics import COSINE, EUCLIDEAN, METRICS
from bigface.search.prefilter import Int8Prefilter, QuantizedQueries
from bigface.search.shards import RESIDENT_SIZE_FACTOR, IndexShard, search_shards

DISTRIBUTIONS = {
    "isotropic": lambda X: X,
    "huge": lambda X: X * 1e30,
    "tiny": lambda X: X * 1e-25,
    "offset": lambda X: X + 3e3,
    "decaying": lambda X: X * np.geomspace(1, 1e-3, X.shape[1]),
    "heavy tails": lambda X: X**5,
    "one outlier": lambda X: np.where(np.arange(len(X))[:, None] == 700, X * 1e20, X),
    "zero rows": lambda X: X * (np.arange(len(X))[:, None] % 7 > 0),
    "duplicates": lambda X: X[np.arange(len(X)) % 40],
    "integers": np.rint,
}


def make_samples(distribution, row_count, dimension, identity_count, seed=0):
    """Return float32 rows that are clustered by identity, and their label keys."""
    random = np.random.default_rng(seed)
    label_indices = random.integers(0, identity_count, row_count)
    centers = random.normal(size=(identity_count, dimension))
    X = centers[label_indices] + 0.5 * random.normal(size=(row_count, dimension))
    return DISTRIBUTIONS[distribution](X).astype(np.float32), label_indices * 7919 - 50_000


def to_zarr_matrix(X):
    return as_lazy_matrix(zarr.create_array({}, data=X))


def to_zarr_selection(X):
    """Return ``X`` as every second row of a larger zarr array."""
    return to_zarr_matrix(X.repeat(2, axis=0)).take_rows(np.arange(len(X)) * 2)


def assert_matches_brute_force(result, gallery, label_keys, probes, metric, distinct):
    distances = np.nan_to_num(cdist(probes, gallery, metric.name), nan=1)
    all_scores = 1 - distances if metric is COSINE else -distances
    top = result.row_indices.shape[1]
    score_tolerance = 1e-14 if metric.is_scale_invariant else 0
    distance_tolerance = 1e-6 * distances.mean() if metric.is_scale_invariant else 0
    for probe_index, scores in enumerate(all_scores):
        order = np.argsort(-scores)
        if distinct:
            _, first_ranks = np.unique(label_keys[order], return_index=True)
            order = order[np.sort(first_ranks)]
        expected_rows = order[:top]
        match_count = len(expected_rows)
        rows, empty_ranks = np.split(result.row_indices[probe_index], [match_count])
        assert (empty_ranks == -1).all()
        assert len(np.unique(label_keys[rows] if distinct else rows)) == match_count
        np.testing.assert_array_equal(result.label_keys[probe_index, :match_count], label_keys[rows])
        np.testing.assert_allclose(
            result.scores[probe_index, :match_count], scores[rows], rtol=1e-12, atol=score_tolerance
        )
        # Rows may be swapped only if float32 cannot distinguish their distances.
        np.testing.assert_allclose(
            distances[probe_index, rows], distances[probe_index, expected_rows], rtol=2e-5, atol=distance_tolerance
        )


@pytest.mark.parametrize("metric", METRICS.values(), ids=METRICS)
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_search_is_exact_over_resident_and_streamed_shards(distribution, metric):
    X, label_keys = make_samples(distribution, 6060, 24, 1500)
    gallery = X[:6000]
    label_keys = label_keys[:6000]
    shard_specs = [
        (slice(0, 3000), as_lazy_matrix),
        (slice(3000, 3000), as_lazy_matrix),
        (slice(3000, 3100), as_lazy_matrix),
        (slice(3100, 3900), to_zarr_matrix),
        (slice(3900, 4500), to_zarr_matrix),
        (slice(4500, 5000), as_lazy_matrix),
        (slice(5000, 6000), to_zarr_selection),
    ]
    shards = [IndexShard(to_matrix(gallery[row_slice]), label_keys[row_slice]) for row_slice, to_matrix in shard_specs]
    for probes in (X[-1:], X[-60:], gallery[[0, 700, 5999]]):
        result = search_shards(shards, probes, metric, 5, Executor.from_memory_limit())
        assert_matches_brute_force(result, gallery, label_keys, probes, metric, distinct=True)


@given(
    row_count=st.integers(1, 2500),
    dimension=st.sampled_from([2, 3, 17, 130]),
    identity_count=st.sampled_from([1, 3, 60, 5000]),
    top=st.sampled_from([1, 4, 30]),
    metric=st.sampled_from(list(METRICS.values())),
    distinct=st.booleans(),
)
def test_search_is_exact_for_any_gallery_shape(row_count, dimension, identity_count, top, metric, distinct):
    X, label_keys = make_samples("isotropic", row_count + 9, dimension, identity_count, seed=row_count)
    boundary = 9 + row_count // 9
    row_slices = slice(9, boundary), slice(boundary, None)
    shards = [IndexShard(as_lazy_matrix(X[row_slice]), label_keys[row_slice]) for row_slice in row_slices]
    for probes in (X[:9], X[:1]):
        result = search_shards(shards, probes, metric, top, Executor.from_memory_limit(), distinct)
        assert_matches_brute_force(result, X[9:], label_keys[9:], probes, metric, distinct)


@pytest.mark.parametrize("to_matrix", [as_lazy_matrix, to_zarr_matrix])
def test_search_is_exact_for_over_a_thousand_probes(to_matrix):
    X, label_keys = make_samples("isotropic", 3100, 16, 600)
    probes, gallery = np.split(X, [1100])
    shard = IndexShard(to_matrix(gallery), label_keys[1100:])
    result = search_shards([shard], probes, COSINE, 3, Executor.from_memory_limit())
    assert_matches_brute_force(result, gallery, shard.label_keys, probes, COSINE, distinct=True)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_prefilter_passes_every_pair_up_to_and_including_the_radius(distribution):
    X, _ = make_samples(distribution, 1500, 16, 300)
    prefilter = Int8Prefilter(X[:1400])
    probes = X[1380:].astype(float)
    squared_distances = cdist(X[:1400][prefilter.order], probes, "sqeuclidean")
    probe_indices = np.arange(len(probes))
    squared_radii = np.sort(squared_distances, axis=0)[probe_indices**2 // 12, probe_indices]
    tiles = QuantizedQueries(prefilter, probes).iter_candidate_masks(squared_radii, slice(0, 1400))
    candidate_mask = np.concatenate([mask for _, mask in tiles])
    assert candidate_mask[squared_distances <= squared_radii].all()


def test_prefilter_rejects_nearly_all_pairs_within_its_memory_bound():
    X = np.random.default_rng(0).standard_normal((40_020, 128), np.float32)
    probes, gallery = np.split(X, [20])
    shard = IndexShard(as_lazy_matrix(gallery), np.arange(40_000))
    assert measure_peak_bytes(lambda: shard.get_index(EUCLIDEAN)) < (RESIDENT_SIZE_FACTOR - 0.9) * X.nbytes
    result = search_shards([shard], probes, EUCLIDEAN, 5, Executor.from_memory_limit())
    queries = QuantizedQueries(shard.get_index(EUCLIDEAN).prefilter, probes)
    tiles = queries.iter_candidate_masks(result.scores[:, -1] ** 2, slice(0, 40_000))
    assert sum(mask.sum() for _, mask in tiles) < 20 * 40
