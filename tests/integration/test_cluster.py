"""Ingest, fit and search on a real Dask cluster of two worker processes."""

import os
import shutil
from contextlib import nullcontext

import cloudpickle
import dask.array as da
import numpy as np
import oracles
import psutil
import pytest
import zarr
from distributed import get_task_stream
from helpers import (
    assert_same_answers,
    force_spilled_galleries,
    force_spilled_sums,
    list_chunk_files,
    make_blobs,
    write_images,
)
from obstore.store import S3Store
from oracles import ORACLES, assert_same_distances
from s3_server import BUCKET, SECRET
from source_directory import count_calls
from sources import SOURCES

import bigface as bf
from bigface import progress
from bigface.estimators.catalog import METHODS, get_method_class
from bigface.execution.executor import Executor
from bigface.recognition.persistence import checkpoint, gallery_segments
from bigface.search.metrics import EUCLIDEAN
from bigface.search.shards import IndexShard, search_shards
from bigface.storage.segments import SegmentRef
from bigface.storage.store import Transaction

pytestmark = pytest.mark.usefixtures("client", "small_files")


def get_used_workers(stream):
    """Return the addresses of the workers that ran a bigface task in a task stream."""
    return {task["worker"] for task in stream.data if "bigface" in str(task["key"])}


@pytest.mark.parametrize("source", SOURCES)
def test_every_solver_matches_the_oracle_on_every_source(source, tmp_path):
    X, y = make_blobs(200, 60, 7)
    samples = SOURCES[source](X, y, tmp_path)
    for solver, tolerance in {"normal": 1e-4, "dual": 1e-4, "lsqr": 2e-3}.items():
        embeddings = bf.SRDA(solver=solver).fit(samples, y).transform(samples)
        assert_same_distances(embeddings, oracles.fit_srda(X, y)(X), tolerance)
    assert_same_distances(bf.DLDAQR().fit(samples, y).transform(samples), oracles.fit_dlda(X, y)(X))


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("shape", [(150, 100, 7), (60, 300, 7)], ids=["tall", "wide"])
def test_every_method_matches_its_oracle(name, shape, tmp_path):
    X, y = make_blobs(*shape)
    faces = bf.FaceSet.from_arrays(X, y, tmp_path)
    assert_same_distances(get_method_class(name)().fit(faces).transform(faces).compute(), ORACLES[name](X, y)(X))


def test_workers_read_the_store_and_the_driver_does_not(tmp_path, chunk_read_counts):
    X, y = make_blobs(3000, 100, 7)
    faces = bf.FaceSet.from_arrays(X, y, tmp_path)
    with get_task_stream() as stream:
        estimator = bf.SRDA().fit(faces)
    assert get_used_workers(stream)
    assert not chunk_read_counts
    assert_same_distances(estimator.transform(X[:50]), oracles.fit_srda(X, y)(X[:50]), 1e-9)


def test_workers_spill_class_sums_and_the_driver_reads_none(tmp_path, monkeypatch, chunk_read_counts):
    force_spilled_sums(monkeypatch)
    monkeypatch.setattr("bigface.execution.executor._MAX_LABEL_BYTES_PER_GRAPH", 1500)
    monkeypatch.setattr("bigface.execution.spill_partitions.SpilledClassStatistics.get_sums", None)
    X, y = make_blobs(900, 12, 150, dtype=np.float32)
    faces = bf.FaceSet.from_arrays(X, y, tmp_path)
    for estimator, oracle in [(bf.SRDA(), oracles.fit_srda), (bf.DLDAQR(), oracles.fit_dlda)]:
        assert_same_distances(estimator.fit(faces).transform(X[:80]), oracle(X, y)(X[:80]))
    assert not chunk_read_counts


def test_driver_computes_class_sums_if_workers_cannot_spill(client, monkeypatch):
    force_spilled_sums(monkeypatch)
    monkeypatch.setattr(client, "run", lambda *_: {"remote-worker": False})
    X, y = make_blobs(900, 12, 150)
    with get_task_stream() as stream, pytest.warns(UserWarning, match="DASK_TEMPORARY_DIRECTORY"):
        estimator = bf.SRDA().fit(X, y)
    assert not get_used_workers(stream)
    assert_same_distances(estimator.transform(X[:80]), oracles.fit_srda(X, y)(X[:80]))


@pytest.fixture
def large_dataset(tmp_path, monkeypatch):
    """A face set whose class sums and gallery exceed the budget, probes, and a log of segment writes."""
    X, y = make_blobs(2400, 12, 600, dtype=np.float32)
    faces = bf.FaceSet.from_arrays(X, y, tmp_path / "faces")
    force_spilled_sums(monkeypatch)
    force_spilled_galleries(monkeypatch)
    monkeypatch.setattr("bigface.execution.budget.MemoryBudget.spill_partition_bytes", 20_000)
    monkeypatch.setattr("bigface.execution.budget.MemoryBudget.cache_bytes", 1000)
    return faces, X[::50], count_calls(monkeypatch, Transaction, "write_segment")


def count_gallery_writes(calls):
    return sum("images" in arrays for _, arrays, *_ in calls)


@pytest.mark.parametrize("match", ["centre", "nearest"])
@pytest.mark.parametrize("access_problem", [None, "another disk", "another user"])
def test_workers_write_gallery_shards_if_they_have_access(
    match, access_problem, large_dataset, cli, tmp_path, monkeypatch
):
    faces, probes, write_calls = large_dataset
    if access_problem == "another user":
        monkeypatch.setattr(gallery_segments, "get_user_id", lambda: 12345)
    if access_problem == "another disk":
        missing_segment = SegmentRef("0-0123456789abcdef", "")

        def write_with_missing_sentinel(transaction, shards, executor, *_arguments, **_options):
            return gallery_segments.write_shards(transaction, shards, executor, missing_segment)

        monkeypatch.setattr(checkpoint, "write_shards", write_with_missing_sentinel)
    assert not cli("train", tmp_path / "faces", tmp_path / "model", "--method", "srda", "--match", match).code
    recognizer = bf.load(tmp_path / "model")
    shard_count = len(recognizer.model_.matcher.gallery.shards)
    assert shard_count > 2
    assert count_gallery_writes(write_calls) == (shard_count if access_problem else 0)
    assert len(list((tmp_path / "model/segments").iterdir())) == 3 + shard_count
    assert_same_answers(recognizer, bf.Recognizer("srda", match=match).fit(faces), probes)


def test_workers_write_the_gallery_of_a_job(large_dataset, tmp_path, monkeypatch):
    def publish_model(models_directory):
        job = tmp_path / "job.toml"
        recognizer_table = '[recognizer]\nmethod = "srda"\nmatch = "centre"'
        job.write_text(f'store = "faces"\nmodels = "{models_directory}"\n{recognizer_table}')
        return bf.run_job(job)["metrics"], bf.load(tmp_path / models_directory)

    _, probes, write_calls = large_dataset
    metrics, model = publish_model("by-workers")
    assert not count_gallery_writes(write_calls)
    monkeypatch.setattr("bigface.execution.executor.get_active_client", lambda: None)
    expected_metrics, expected = publish_model("by-driver")
    assert count_gallery_writes(write_calls)
    assert metrics == expected_metrics
    assert_same_answers(model, expected, probes)


def test_rewritten_store_never_gives_stale_results(tmp_path):
    persisted_arrays = []
    for seed in range(3):
        X, y = make_blobs(200, 30, 5, seed)
        if seed == 2:
            shutil.rmtree(tmp_path / "faces")
        faces = bf.FaceSet.from_arrays(X, y, tmp_path / "faces", overwrite=True)
        array = zarr.create_array(tmp_path / "z", data=X, overwrite=True)
        persisted_arrays.append(faces.images.persist())
        np.testing.assert_array_equal(persisted_arrays[-1].compute(), X)
        for source in (faces, array):
            persisted_arrays.append(bf.SRDA().fit(source, y).transform(source).persist())
            assert_same_distances(persisted_arrays[-1].compute(), oracles.fit_srda(X, y)(X))


def test_fit_on_a_persisted_dask_array_matches_the_oracle(client):
    X, y = make_blobs(200, 30, 5)
    estimator = bf.SRDA().fit(da.from_array(X, chunks=50).persist(), y)
    assert_same_distances(estimator.transform(X), oracles.fit_srda(X, y)(X))


def test_workers_decode_images_for_ingest(tmp_path, synthetic_dataset):
    write_images(tmp_path / "photos", *synthetic_dataset)
    with get_task_stream() as stream:
        faces = bf.ingest(tmp_path / "photos", tmp_path / "faces")
    assert stream.data
    np.testing.assert_array_equal(faces.images.compute(), synthetic_dataset[0])
    assert bf.Recognizer().fit(faces[::2]).score(faces[1::2]) > 0.95


def test_workers_search_a_stored_gallery(tmp_path):
    X, y = make_blobs(3000, 16, 50, dtype=np.float32)
    gallery = IndexShard(bf.FaceSet.from_arrays(X, y, tmp_path).to_lazy_matrix(), y)
    with get_task_stream() as stream:
        result = search_shards([gallery], X[::97], EUCLIDEAN, 2, Executor.from_memory_limit())
    assert get_used_workers(stream)
    assert result.row_indices[:, 0].tolist() == list(range(0, 3000, 97))


def test_missing_chunk_error_from_a_worker_names_the_file(tmp_path):
    faces = bf.FaceSet.from_arrays(*make_blobs(300, 100, 5), tmp_path)
    chunk_path = list_chunk_files(tmp_path)[1]
    chunk_path.unlink()
    with pytest.raises(bf.DamagedStoreError, match=str(chunk_path)):
        bf.SRDA().fit(faces)


def test_workers_report_progress(tmp_path):
    faces = bf.FaceSet.from_arrays(*make_blobs(3000, 100, 5), tmp_path)
    reported_counts = []
    with progress.install_listener(lambda description, total: nullcontext(reported_counts.append)):
        bf.SRDA(solver="lsqr").fit(faces)
    assert sum(reported_counts) >= 3000


def test_s3_secrets_are_not_serialized_into_graphs_or_models(s3, tmp_path):
    X, y = make_blobs(100, 20, 4)
    faces = bf.FaceSet.from_arrays(X, y, s3)
    assert SECRET.encode() not in cloudpickle.dumps((faces, dict(faces.images.__dask_graph__())))
    credentialed_store = S3Store(
        BUCKET, prefix=f"{s3.rpartition('/')[2]}-zarr", secret_access_key=SECRET, client_options={"allow_http": True}
    )
    array = zarr.create_array(zarr.storage.ObjectStore(credentialed_store), data=X)
    with get_task_stream() as stream, pytest.warns(UserWarning, match="explicit credentials"):
        bf.SRDA().fit(array, y)
    assert not get_used_workers(stream)


def test_cluster_listens_only_on_loopback(client):
    processes = [psutil.Process(), *map(psutil.Process, client.run(os.getpid).values())]
    connections = [connection for process in processes for connection in process.net_connections()]
    assert {connection.laddr.ip for connection in connections if connection.status == "LISTEN"} == {"127.0.0.1"}
