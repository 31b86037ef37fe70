"""Workers read a user's zarr array only if they can access it, and no credential reaches a task graph."""

import os
import shutil
import warnings

import cloudpickle
import dask.array as da
import fsspec
import numpy as np
import oracles
import pytest
import zarr
from distributed import get_task_stream
from fsspec.asyn import AsyncFileSystem
from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper
from helpers import make_blobs
from obstore.store import HTTPStore, LocalStore, S3Store
from oracles import assert_same_distances
from zarr.storage import FsspecStore, LoggingStore, ObjectStore, WrapperStore

import bigface as bf
from bigface.execution.lazy_matrix import as_lazy_matrix
from bigface.execution.zarr_access import ZarrAccess
from bigface.execution.zarr_stores import is_shareable

SECRET = "secret-5be1"
URL = "http://127.0.0.1:1/array"  # Never requested.
X, Y = make_blobs(200, 12, 5)
VIEWS = {
    "zarr": lambda array: array,
    "dask": lambda array: da.from_zarr(array) * 1,
    "inlined dask": lambda array: da.from_zarr(array, inline_array=True)[:, :],
}


def make_fsspec_store(class_name, path="bucket/array", **options):
    """Return a store on a mock of an optional fsspec class, which records its options as the real one does."""
    module, _, name = class_name.rpartition(".")
    mock_class = type(name, (AsyncFileSystem,), {"__module__": module})
    return FsspecStore(mock_class(asynchronous=True, **options), path=path)


S3FS = "s3fs.core.S3FileSystem"
ADLFS = "adlfs.spec.AzureBlobFileSystem"
HTTPFS = "fsspec.implementations.http.HTTPFileSystem"
AUTH_HEADERS = {"Authorization": f"Bearer {SECRET}"}
PRIVATE_STORES = {
    "key": lambda: make_fsspec_store(S3FS, key="id", secret=SECRET),
    "SAS token": lambda: make_fsspec_store(ADLFS, account_name="account", credential=SECRET),
    "connection string": lambda: make_fsspec_store(ADLFS, connection_string=SECRET),
    "header": lambda: make_fsspec_store(HTTPFS, client_kwargs={"headers": AUTH_HEADERS}),
    "signed path": lambda: make_fsspec_store(HTTPFS, f"{URL}?sig={SECRET}"),
    "unknown file system": lambda: make_fsspec_store("site.FileSystem"),
    "obstore header": lambda: ObjectStore(HTTPStore(URL, client_options={"default_headers": AUTH_HEADERS})),
    "obstore query": lambda: ObjectStore(HTTPStore(f"{URL}?sig={SECRET}")),
    "obstore password": lambda: ObjectStore(HTTPStore(URL.replace("//", f"//user:{SECRET}@"))),
    "obstore provider": lambda: ObjectStore(S3Store("bucket", endpoint=URL, credential_provider=lambda: SECRET)),
    "wrapped": lambda: LoggingStore(make_fsspec_store(S3FS, key="id", secret=SECRET)),
    "memory": zarr.storage.MemoryStore,
}
SHAREABLE_STORES = {
    "anonymous": lambda: make_fsspec_store(S3FS, anon=True, client_kwargs={"endpoint_url": URL}),
    "obstore": lambda: ObjectStore(S3Store("bucket", prefix="array", endpoint=URL, skip_signature=True)),
    "obstore directory": lambda: ObjectStore(LocalStore()),
    "fsspec directory": lambda: FsspecStore(AsyncFileSystemWrapper(fsspec.filesystem("file"), asynchronous=True)),
}


class KeyedStore(WrapperStore):
    def __init__(self, store):
        super().__init__(store)
        self.key = SECRET


@pytest.mark.parametrize("name", [*PRIVATE_STORES, *SHAREABLE_STORES])
def test_only_known_stores_with_known_options_are_shareable(name):
    assert is_shareable((PRIVATE_STORES | SHAREABLE_STORES)[name]()) == (name in SHAREABLE_STORES)


def write_array(store, values=X):
    return zarr.create_array(store, data=values, chunks=(20, 12))


def fit_and_count_reads(samples):
    """Check a fit against the oracle, and return the number of read tasks that workers ran."""
    with get_task_stream() as stream:
        estimator = bf.SRDA().fit(samples, Y)
    assert_same_distances(estimator.transform(X), oracles.fit_srda(X, Y)(X))
    return sum("bigface-read" in str(task["key"]) for task in stream.data)


@pytest.mark.parametrize("view", VIEWS)
def test_workers_read_a_visible_array_with_unwritten_chunks(view, client, tmp_path):
    array = write_array(tmp_path)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert fit_and_count_reads(VIEWS[view](array))
        array[:40] = 0
        assert not (tmp_path / "c/0/0").exists()
        estimator = bf.SRDA().fit(VIEWS[view](array), Y)
    assert_same_distances(estimator.transform(X), oracles.fit_srda(array[:], Y)(X))


@pytest.mark.parametrize("view", VIEWS)
def test_driver_reads_a_wrapped_store(view, client, tmp_path):
    array = write_array(KeyedStore(zarr.storage.LocalStore(tmp_path)))
    with pytest.warns(UserWarning, match="explicit credentials"):
        assert not fit_and_count_reads(VIEWS[view](array))


def test_lazy_result_is_pickled_without_credentials(tmp_path, monkeypatch):
    array = write_array(KeyedStore(zarr.storage.LocalStore(tmp_path)))
    estimator = bf.SRDA().fit(X, Y)
    pickled = cloudpickle.dumps(estimator.transform(array))
    assert SECRET.encode() not in pickled
    np.testing.assert_allclose(cloudpickle.loads(pickled).compute(), estimator.transform(X))
    monkeypatch.setattr("bigface.execution.block_sources.get_memory_limit", lambda: X.nbytes)
    with pytest.raises(bf.ClusterError, match="scheduler='threads'"):
        cloudpickle.dumps(estimator.transform(array))


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("is_built_before_client", [False, True])
def test_pickling_a_lazy_result_does_not_call_the_client(view, is_built_before_client, client, tmp_path, monkeypatch):
    """Dask pickles a graph while it holds a lock that the client's event loop needs, so a call could deadlock."""
    estimator = bf.SRDA().fit(X, Y)
    with monkeypatch.context() as patch:
        if is_built_before_client:
            patch.setattr("bigface.execution.block_sources.get_active_client", lambda: None)
        embeddings = estimator.transform(VIEWS[view](write_array(tmp_path)))
    with monkeypatch.context() as patch:
        for method_name in ("sync", "run"):
            patch.setattr(client, method_name, lambda *_, **__: pytest.fail("Pickling called the client"))
        pickled = cloudpickle.dumps(embeddings)
    np.testing.assert_allclose(cloudpickle.loads(pickled).compute(), estimator.transform(X))


@pytest.fixture
def worker_directory(client, tmp_path, monkeypatch):
    """The workers' working directory. It differs from the driver's, so a relative path simulates another host."""
    for name in ("driver", "workers"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "driver")
    original_directory = next(iter(client.run(os.getcwd).values()))
    client.run(os.chdir, tmp_path / "workers")
    yield tmp_path / "workers"
    client.run(os.chdir, original_directory)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("worker_copy", ["missing", "stale", "partial"])
def test_driver_reads_an_array_that_workers_cannot_access(view, worker_copy, worker_directory):
    array = write_array("x.zarr")
    if worker_copy != "missing":
        write_array(worker_directory / "x.zarr", X + 1 if worker_copy == "stale" else X)
    if worker_copy == "partial":
        shutil.rmtree(worker_directory / "x.zarr/c/3")
    with pytest.warns(UserWarning, match=r"cannot see the zarr array .*x\.zarr"):
        assert not fit_and_count_reads(VIEWS[view](array))


@pytest.mark.parametrize("view", VIEWS)
def test_worker_that_joins_after_the_check_fails_its_task(view, worker_directory, monkeypatch):
    monkeypatch.setattr(ZarrAccess, "is_readable_by", lambda *_: True)
    with pytest.raises(bf.ClusterError, match="cannot see the zarr array"):
        bf.SRDA().fit(VIEWS[view](write_array("x.zarr")), Y)


def test_lazy_result_of_a_driver_only_array_is_correct(worker_directory):
    estimator = bf.SRDA().fit(X, Y)
    array = write_array("x.zarr")
    with pytest.warns(UserWarning, match="cannot see"):
        assert as_lazy_matrix(array).driver_only
        np.testing.assert_allclose(estimator.transform(array).compute(), estimator.transform(X))
