"""Block products and accumulators, against NumPy."""

import os
import pickle
import threading

import numpy as np
import pytest
from helpers import make_blobs
from hypothesis import given
from hypothesis import strategies as st
from oracles import compute_scatters
from scipy import sparse
from scipy.spatial.distance import cdist

from bigface.linalg import products
from bigface.linalg.accumulators import RFactorAccumulator
from bigface.linalg.blocks import mirror_upper_triangle, resize_blocks
from bigface.linalg.class_statistics import ClassSums, build_responses
from bigface.linalg.moments import Moments, MomentsAccumulator
from bigface.linalg.products import add_row_products, compute_cross_products
from bigface.linalg.projection import Projection
from bigface.linalg.scatter import Scatter
from bigface.linalg.threads import create_thread_pool
from bigface.search.metrics import METRICS
from bigface.search.top_k import TopKAccumulator

SPLIT_INDICES = st.lists(st.integers(1, 59), max_size=5, unique=True).map(sorted)
DTYPES = st.sampled_from([np.uint8, np.float32, np.float64])


def reduce_partitions(create_accumulator, X, label_indices, split_indices):
    """Accumulate each partition of ``X`` separately and merge read-only copies of the states, as on a cluster."""
    total = create_accumulator()
    for row_indices in np.split(np.arange(len(X)), split_indices):
        accumulator = create_accumulator()
        accumulator.add(X[row_indices], label_indices[row_indices], row_indices)
        state = pickle.loads(pickle.dumps(accumulator.get_state()))
        for array in state.values():
            array.flags.writeable = False
        total = total.merge(state)
    return total


def compute_moments(X, y, split_indices):
    def create_accumulator():
        feature_count = X.shape[1]
        class_sums = ClassSums.create_empty(y.max() + 1, feature_count)
        return MomentsAccumulator(class_sums, Scatter.create_empty(feature_count))

    accumulator = reduce_partitions(create_accumulator, X, y, split_indices)
    return Moments(accumulator.classes, accumulator.scatter)


@given(st.integers(1, 300), st.sampled_from([1, 2, 63, 64, 65, 1000, 4097, 70_000]))
def test_uint8_products_are_exact(max_row_count, feature_count):
    shape = min(max_row_count, 10**6 // feature_count), feature_count
    X = np.random.default_rng(max_row_count).integers(200, 256, shape, dtype=np.uint8)
    expected = X.astype(float) @ X.astype(float).T
    total = np.zeros_like(expected)
    add_row_products(total, X)
    np.testing.assert_array_equal(mirror_upper_triangle(total), expected)
    np.testing.assert_array_equal(compute_cross_products(X[::2], np.asfortranarray(X)), expected[::2])


@given(SPLIT_INDICES, DTYPES)
def test_merged_moments_equal_the_scatters_of_all_rows(split_indices, dtype):
    X, y = make_blobs(60, 9, 5, dtype=dtype)
    moments = compute_moments(X, y, split_indices)
    between_scatter, _, total_scatter = compute_scatters(X, y)
    factor = moments.classes.compute_between_factor()
    np.testing.assert_allclose(moments.compute_total_scatter(), total_scatter, atol=1e-6)
    np.testing.assert_allclose(factor.T @ factor, between_scatter, atol=1e-6)


@given(DTYPES, st.booleans())
def test_downdate_removes_whole_classes(dtype, has_all_rows):
    X, y = make_blobs(60, 9, 5, dtype=dtype)
    removed_mask = np.isin(y, [1, 3])
    supplied_mask = removed_mask & (has_all_rows | (np.arange(60) < 30))
    omitted_mask = removed_mask & ~supplied_mask
    moments = compute_moments(X, y, [20]).downdate_rows(np.array([1, 3]), X[supplied_mask], y[supplied_mask])
    between_scatter, _, total_scatter = compute_scatters(X[~removed_mask], y[~removed_mask])
    omitted_within_scatter = 0 if has_all_rows else compute_scatters(X[omitted_mask], y[omitted_mask])[1]
    np.testing.assert_allclose(moments.compute_total_scatter(), total_scatter + omitted_within_scatter, atol=1e-6)
    factor = moments.classes.compute_between_factor()
    np.testing.assert_allclose(factor.T @ factor, between_scatter, atol=1e-6)


@given(DTYPES, st.sampled_from([5, 25]))
def test_downdate_removes_rows_of_remaining_classes(dtype, class_count):
    X, y = make_blobs(60, 9, class_count, dtype=dtype)
    removed_mask = (y == 1) | (np.arange(60) % 4 == 0)
    moments = compute_moments(X, y, [20]).downdate_rows(np.array([1]), X[removed_mask], y[removed_mask])
    between_scatter, _, total_scatter = compute_scatters(X[~removed_mask], y[~removed_mask])
    np.testing.assert_allclose(moments.compute_total_scatter(), total_scatter, atol=1e-6)
    np.testing.assert_allclose(moments.classes.compute_between_scatter(), between_scatter, atol=1e-6)
    remaining_labels = np.unique(y[~removed_mask])
    expected_means = [X[~removed_mask & (y == label)].mean(axis=0, dtype=float) for label in remaining_labels]
    np.testing.assert_allclose(moments.classes.compute_class_means(remaining_labels), expected_means)


def test_state_of_mostly_empty_class_sums_omits_empty_classes():
    class_sums = ClassSums.create_empty(50_000, 64)
    class_sums.add(np.ones((10, 64)), np.arange(10))
    assert len(pickle.dumps(class_sums.get_state())) < 10_000


@given(SPLIT_INDICES, st.integers(1, 80))
def test_merged_r_factor_preserves_singular_values_for_any_block_shape(split_indices, feature_count):
    def create_accumulator():
        return RFactorAccumulator(lambda block, _: block, feature_count)

    X = np.random.default_rng(0).normal(size=(60, feature_count))
    factor = reduce_partitions(create_accumulator, X, np.arange(60), split_indices).factor
    np.testing.assert_allclose(np.linalg.svd(factor, compute_uv=False), np.linalg.svd(X, compute_uv=False), atol=1e-10)


def test_responses_are_orthonormal_and_constant_in_each_class():
    _, y = make_blobs(50, 1, 6)
    responses = build_responses(y)
    np.testing.assert_allclose(responses.T @ responses, np.eye(5), atol=1e-12)
    np.testing.assert_allclose(responses.sum(axis=0), 0, atol=1e-12)
    assert len(np.unique(responses, axis=0)) == 6


@given(
    split_indices=SPLIT_INDICES,
    top=st.integers(1, 12),
    identity_count=st.sampled_from([1, 3, 30, 1000]),
    metric_name=st.sampled_from(["cosine", "euclidean"]),
    distinct=st.booleans(),
)
def test_merged_top_k_equals_brute_force(split_indices, top, identity_count, metric_name, distinct):
    def create_accumulator():
        return TopKAccumulator(probes, METRICS[metric_name], top, distinct)

    random = np.random.default_rng(top)
    gallery = random.normal(size=(60, 5))
    probes = random.normal(size=(70, 5))
    label_keys = random.integers(0, identity_count, 60)
    matches = reduce_partitions(create_accumulator, gallery, label_keys, split_indices)
    distances = cdist(probes, gallery, metric_name)
    all_scores = 1 - distances if metric_name == "cosine" else -distances
    for probe_index, scores in enumerate(all_scores):
        order = np.argsort(-scores)
        if distinct:
            _, first_ranks = np.unique(label_keys[order], return_index=True)
            order = order[np.sort(first_ranks)]
        expected_rows = order[:top]
        match_count = len(expected_rows)
        padded_rows = np.pad(expected_rows, (0, top - match_count), constant_values=-1)
        np.testing.assert_array_equal(matches.label_keys[probe_index, :match_count], label_keys[expected_rows])
        np.testing.assert_array_equal(matches.row_indices[probe_index], padded_rows)
        np.testing.assert_allclose(matches.scores[probe_index, :match_count], scores[expected_rows])


@given(SPLIT_INDICES, st.integers(1, 70))
def test_resize_blocks_keeps_every_row_in_order(split_indices, batch_size):
    blocks = list(resize_blocks(np.split(np.arange(60), split_indices), batch_size))
    assert all(len(block) == batch_size for block in blocks[:-1])
    assert np.concatenate(blocks).tolist() == list(range(60))


@given(DTYPES, st.sampled_from([1, 2]))
def test_banded_products_equal_the_full_product(dtype, thread_count):
    X = np.random.default_rng(0).integers(0, 256, (2900, 7)).astype(dtype)
    total = np.zeros((2900, 2900))
    add_row_products(total, X, thread_count)
    np.testing.assert_array_equal(mirror_upper_triangle(total), X.astype(float) @ X.astype(float).T)
    np.testing.assert_array_equal(compute_cross_products(X, X[:100]), total[:, :100])


@given(DTYPES)
def test_class_sums_and_projection_support_very_many_features(dtype):
    random = np.random.default_rng(0)
    X = random.integers(0, 256, (300, 17_000)).astype(dtype)
    label_indices = random.integers(0, 3, 300)
    class_sums = ClassSums.create_empty(4, X.shape[1], np.uint32 if dtype == np.uint8 else float)
    class_sums.add(X, label_indices)
    np.testing.assert_array_equal(class_sums.sums, np.eye(4)[label_indices].T @ X)
    assert class_sums.counts.tolist() == np.bincount(label_indices, minlength=4).tolist()
    mean = class_sums.compute_mean()
    weights = random.normal(size=(X.shape[1], 3))
    np.testing.assert_allclose(Projection(mean, weights)(X), (X - mean) @ weights, atol=1e-8)


@pytest.mark.parametrize("thread_count", [1, 3, 50])
def test_sparse_gram_product_does_not_depend_on_thread_count(thread_count, monkeypatch):
    monkeypatch.setattr(products, "_MIN_NONZEROS_PER_THREAD", 1)
    block = sparse.random_array((31, 17), density=0.2, rng=0, format="csr")
    vectors = np.arange(34.0).reshape(17, 2)
    multiply_by_gram = products.build_sparse_gram_operator(block, thread_count)
    np.testing.assert_allclose(multiply_by_gram(vectors), block.toarray().T @ block.toarray() @ vectors)


def test_pool_threads_start_on_distinct_cores_and_restore_their_affinity(monkeypatch):
    allowed_cores = os.sched_getaffinity(0)
    thread_count = len(allowed_cores)
    barrier = threading.Barrier(thread_count, timeout=20)
    requested_affinities = []
    set_affinity = os.sched_setaffinity

    def record_affinity(pid, cores):
        requested_affinities.append(cores)
        set_affinity(pid, cores)

    def get_thread_affinity(_):
        barrier.wait()
        return os.sched_getaffinity(0)

    monkeypatch.setattr(os, "sched_setaffinity", record_affinity)
    with create_thread_pool(thread_count) as pool:
        final_affinities = list(pool.map(get_thread_affinity, allowed_cores))
    assert final_affinities == [allowed_cores] * thread_count
    assert all({core} in requested_affinities for core in allowed_cores)
