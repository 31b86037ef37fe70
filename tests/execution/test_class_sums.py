"""Class sums that exceed the memory budget, and are spilled to disk."""

import gc
import os
import pickle

import dask
import numpy as np
import oracles
import pytest
from helpers import assert_same_answers, force_spilled_galleries, force_spilled_sums, make_blobs, measure_peak_bytes
from oracles import assert_same_distances, compute_scatters
from scipy import sparse
from source_directory import count_calls

import bigface as bf
from bigface.estimators.solvers.moment_pass import gather_moments_and_rows
from bigface.estimators.sufficient_statistics import SufficientStatistics
from bigface.execution.budget import MemoryBudget
from bigface.execution.class_sums import compute_class_sums, get_class_mean_matrix
from bigface.execution.executor import Executor
from bigface.execution.labeled_matrix import LabeledMatrix
from bigface.execution.labels import EncodedLabels
from bigface.execution.lazy_matrix import as_lazy_matrix
from bigface.execution.spill_partitions import SpilledClassStatistics, SpillPartitions


@pytest.fixture(autouse=True)
def spill_root(tmp_path):
    with dask.config.set({"temporary-directory": str(tmp_path / "spill")}):
        yield tmp_path / "spill"


@pytest.fixture
def spilled_sums(monkeypatch):
    force_spilled_sums(monkeypatch)


def make_problem(X, y):
    return LabeledMatrix.from_labels(as_lazy_matrix(X), EncodedLabels.from_values(y), Executor.from_memory_limit())


def compute_class_means(X, y):
    return [X[y == label].mean(axis=0, dtype=float) for label in np.unique(y)]


def assert_scatters_match(moments, X, y):
    between, _, total = compute_scatters(X, y)
    np.testing.assert_allclose(moments.compute_total_scatter(), total, atol=1e-6)
    np.testing.assert_allclose(moments.classes.compute_between_scatter(), between, atol=1e-6)


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
@pytest.mark.parametrize(("estimator_class", "oracle"), [(bf.SRDA, oracles.fit_srda), (bf.DLDAQR, oracles.fit_dlda)])
def test_fit_with_spilled_sums_matches_the_oracle(estimator_class, oracle, dtype, is_sorted, spilled_sums, tmp_path):
    X, y = make_blobs(900, 12, 150, dtype=dtype)
    order = np.argsort(y) if is_sorted else np.arange(len(y))
    X = X[order]
    y = y[order]
    for samples in (bf.FaceSet.from_arrays(X, y, tmp_path / "faces"), sparse.csr_array(X)):
        estimator = estimator_class().fit(samples, y)
        assert isinstance(estimator._history.moments.classes, SpilledClassStatistics)
        assert estimator.n_passes_ == 1
        assert_same_distances(estimator.transform(X[:80]), oracle(X, y)(X[:80]))


def test_spilled_statistics_support_downdates_and_class_means(spilled_sums):
    X, y = make_blobs(900, 12, 150)
    removed_classes = np.array([1, 77])
    removed_mask = np.isin(y, removed_classes) | (np.arange(900) % 9 == 0)
    moments, removed_rows = gather_moments_and_rows(make_problem(X, y), np.flatnonzero(removed_mask))
    downdated = moments.downdate_rows(removed_classes, removed_rows, y[removed_mask])
    assert_scatters_match(downdated, X[~removed_mask], y[~removed_mask])
    class_means = Executor.from_memory_limit().load_array(get_class_mean_matrix(downdated.classes), "Reading")
    np.testing.assert_allclose(class_means, compute_class_means(X[~removed_mask], y[~removed_mask]))


def test_partial_fit_with_spilled_sums_survives_pickling_and_serialization(spilled_sums):
    X, y = make_blobs(900, 12, 150)
    estimator = bf.SRDA().partial_fit(X[:300], y[:300]).partial_fit(X[300:500], y[300:500])
    estimator = pickle.loads(pickle.dumps(estimator))
    statistics = estimator.partial_fit(X[500:], y[500:])._history
    executor = Executor.from_memory_limit()
    sums = as_lazy_matrix(executor.load_array(statistics.get_class_sum_matrix(), "Storing"))
    restored = SufficientStatistics.from_class_sum_matrix(
        statistics.shape, statistics.to_arrays(sums=False), sums, executor
    )
    for fitted in (estimator, bf.SRDA().fit_statistics(restored)):
        assert_same_distances(fitted.transform(X[:80]), oracles.fit_srda(X, y)(X[:80]))


@pytest.mark.parametrize("is_spilled", [False, True])
def test_subtracting_statistics_equals_omitting_their_rows(is_spilled, monkeypatch):
    if is_spilled:
        force_spilled_sums(monkeypatch)
    X, y = make_blobs(900, 12, 150, dtype=np.float32)
    removed_mask = EncodedLabels.from_values(y).rank_within_class() == 3
    executor = Executor.from_memory_limit()

    def compute_statistics(X, y):
        return SufficientStatistics.from_matrix(as_lazy_matrix(X), EncodedLabels.from_values(y), executor)

    full_statistics = compute_statistics(X, y)
    removed_statistics = compute_statistics(X[removed_mask], y[removed_mask])
    difference = full_statistics.subtract_statistics(removed_statistics, executor)
    assert_scatters_match(difference.moments, X[~removed_mask], y[~removed_mask])


def test_spill_files_are_private_and_deleted_with_the_statistics(spilled_sums, spill_root):
    statistics = compute_class_sums(make_problem(*make_blobs(900, 12, 150)))
    spill_path = statistics.spill_directory.path
    assert spill_path.stat().st_mode & 0o077 == 0
    assert {path.suffix for path in spill_path.rglob("*") if path.is_file()} == {".npy"}
    del statistics
    gc.collect()
    assert not list(spill_root.rglob("*.npy"))


def test_missing_spill_files_raise_store_error(spilled_sums, monkeypatch):
    append_records = SpillPartitions.append_records

    def drop_one_partition(self, partition_index, *arguments):
        if partition_index != 2:
            append_records(self, partition_index, *arguments)

    monkeypatch.setattr(SpillPartitions, "append_records", drop_one_partition)
    with pytest.raises(bf.StoreError, match=r"deleted while.*DASK_TEMPORARY_DIRECTORY"):
        bf.SRDA().fit(*make_blobs(900, 12, 150))


@pytest.mark.parametrize("estimator", [bf.SRDA(), bf.DLDAQR()], ids=repr)
def test_fit_stays_within_a_budget_smaller_than_the_class_sums(estimator):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((400_000, 64), np.float32)
    y = rng.permutation(400_000) // 2
    class_sum_bytes = 200_000 * 64 * 8
    labels = EncodedLabels.from_values(y)
    problem = LabeledMatrix.from_labels(as_lazy_matrix(X), labels, Executor(MemoryBudget(160_000_000, 2)))
    peak_bytes = measure_peak_bytes(lambda: estimator.fit_with_solver(estimator.select_solver(problem), labels.classes))
    assert peak_bytes < 80e6 < class_sum_bytes
    in_memory_estimator = type(estimator)(memory="4GB").fit(X, y)
    assert_same_distances(estimator.transform(X[:50]), in_memory_estimator.transform(X[:50]), 1e-5)


@pytest.mark.parametrize("match", ["centre", "nearest"])
def test_train_writes_a_large_gallery_without_a_temporary_copy(match, spilled_sums, cli, tmp_path, monkeypatch):
    X, y = make_blobs(2400, 12, 600, dtype=np.float32)
    monkeypatch.setattr("bigface.storage.segments.READ_BYTES", 4000)
    faces = bf.FaceSet.from_arrays(X, y, tmp_path / "faces")
    force_spilled_galleries(monkeypatch)
    monkeypatch.setattr(MemoryBudget, "cache_bytes", 1000)
    with monkeypatch.context() as patch:
        patch.setattr("bigface.recognition.gallery_shards._SpillFile.append", None)
        assert not cli("train", tmp_path / "faces", tmp_path / "model", "--method", "srda", "--match", match).code
    assert_same_answers(bf.load(tmp_path / "model"), bf.Recognizer("srda", match=match).fit(faces), X[::50])


def test_files_larger_than_the_page_cache_are_evicted(spilled_sums, tmp_path, monkeypatch):
    X, y = make_blobs(900, 12, 150)
    bf.FaceSet.from_arrays(X, y, tmp_path / "faces")
    eviction_calls = count_calls(monkeypatch, os, "posix_fadvise")
    for memory_limit, expects_eviction in [(10**9, False), (X.nbytes, True)]:
        monkeypatch.setattr("bigface.execution.machine.get_memory_limit", lambda limit=memory_limit: limit)
        estimator = bf.SRDA().fit(bf.FaceSet.open(tmp_path / "faces"))
        assert bool(eviction_calls) == expects_eviction
        assert_same_distances(estimator.transform(X[:80]), oracles.fit_srda(X, y)(X[:80]))
