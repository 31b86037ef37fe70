"""A cluster that cannot run the tasks causes a specific error, without hanging."""

import logging
import subprocess
import sys
import threading
from contextlib import contextmanager

import dask
import numpy as np
import pytest
from distributed import Client, LocalCluster
from helpers import make_blobs

import bigface as bf
from bigface.cli.common_options import ResourceOptions
from bigface.execution.cluster import WORKER_TIMEOUT_KEY, get_worker_timeout, wait_for_result
from bigface.execution.executor import Executor
from bigface.jobs.cluster_connection import connect_cluster
from bigface.jobs.sections import ClusterSection

LOOPBACK_OPTIONS = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
CLUSTER_SCRIPT = """
import asyncio, distributed

async def main():
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    async with distributed.Scheduler(**loopback) as scheduler, distributed.Worker(scheduler.address, **loopback):
        print(scheduler.address, flush=True)
        await asyncio.sleep(120)

asyncio.run(main())
"""


@contextmanager
def start_cluster(worker_count, **settings):
    """Yield the client of a cluster whose workers are threads of this process, and communicate over TCP."""
    options = {"threads_per_worker": 1, "processes": False, "protocol": "tcp", "silence_logs": logging.CRITICAL}
    with (
        LocalCluster(n_workers=worker_count, **options, **LOOPBACK_OPTIONS, **settings) as cluster,
        Client(cluster) as client,
    ):
        yield client


def test_worker_memory_limit_below_the_interpreter_size_raises_budget_error():
    with (
        start_cluster(2, memory_limit="200MB"),
        pytest.raises(bf.BudgetError, match=r"limit of 200 MB.*600 MB or more"),
    ):
        bf.SRDA().fit(*make_blobs(200, 20, 5))


def test_wait_for_paused_workers_times_out():
    settings = {"distributed.worker.memory.pause": 1e-6, WORKER_TIMEOUT_KEY: 1}
    with dask.config.set(settings), start_cluster(1, memory_limit="8GB") as client:
        while client.scheduler_info()["workers"].popitem()[1]["status"] != "paused":
            pass
        with pytest.raises(bf.ClusterError, match="paused at their memory limit for 1 s"):
            bf.SRDA().fit(*make_blobs(200, 20, 5))


@pytest.mark.parametrize("error_class", [OSError, TimeoutError, RuntimeError])
def test_task_error_is_not_translated_to_cluster_error(error_class):
    def raise_error():
        raise error_class("raised by the task")

    with start_cluster(1) as client, pytest.raises(error_class, match="raised by the task"):
        wait_for_result(client.submit(raise_error))


@pytest.mark.parametrize("delay", [0, 0.3, 0.41, 0.57])
def test_lost_scheduler_raises_cluster_error_at_any_time(delay, tmp_path):
    faces = bf.FaceSet.from_arrays(*make_blobs(2000, 20, 5), tmp_path)
    command = [sys.executable, "-c", CLUSTER_SCRIPT]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process,
        connect_cluster(ClusterSection(scheduler=process.stdout.readline().strip(), wait=2)),
    ):
        executor = Executor.from_memory_limit()
        threading.Timer(delay, process.kill).start()
        for _ in range(2):  # Once while the scheduler dies, and once afterwards.
            with pytest.raises(bf.ClusterError, match="scheduler was lost"):
                while True:
                    assert np.any(executor.load_array(faces.to_lazy_matrix(), "Reading"))


def test_adaptive_cluster_with_no_workers_starts_one():
    with start_cluster(0) as client:
        client.cluster.adapt(minimum=0, maximum=1, interval="100ms", wait_count=100)
        with connect_cluster(ClusterSection(scheduler=client.cluster.scheduler_address, wait=60)):
            assert client.nthreads()
            assert bf.SRDA().fit(*make_blobs(200, 20, 5)).transform(np.ones((1, 20))).shape == (1, 4)


@pytest.mark.parametrize(("setting", "expected"), [({}, 600), ({WORKER_TIMEOUT_KEY: "20m"}, 1200)])
def test_command_keeps_the_configured_worker_timeout(setting, expected):
    with dask.config.set(setting), start_cluster(1) as client:
        with ResourceOptions(scheduler=client.cluster.scheduler_address).connect_cluster():
            assert get_worker_timeout() == expected
        assert ClusterSection().wait == (expected if setting else 120)
        assert ClusterSection(wait=5).wait == 5


def test_command_waits_the_configured_time_for_its_first_worker():
    with dask.config.set({WORKER_TIMEOUT_KEY: 2}), start_cluster(0) as client:
        resources = ResourceOptions(scheduler=client.cluster.scheduler_address)
        with pytest.raises(bf.ClusterError, match="no workers for 2 s"), resources.connect_cluster():
            pass


@pytest.mark.parametrize("setting", ["soon", 0, None])
def test_invalid_worker_timeout_error_names_the_setting(setting):
    with dask.config.set({WORKER_TIMEOUT_KEY: setting}), pytest.raises(bf.InputError, match=WORKER_TIMEOUT_KEY):
        get_worker_timeout()


def test_imported_worker_version_is_checked_for_a_user_created_client(monkeypatch):
    # These workers share this process, whose package metadata and earlier imports keep the real version.
    monkeypatch.setattr("bigface.version.__version__", "0.0.1")
    with start_cluster(1):
        with pytest.raises(bf.ClusterError, match=r"worker tcp:.* has bigface 0\.0\.1"):
            bf.SRDA().fit(*make_blobs(200, 20, 5))
        with pytest.raises(bf.ClusterError, match=r"worker tcp:.* has bigface 0\.0\.1"):
            list(Executor.from_memory_limit().map_partitions(abs, [1]))


def test_each_mapped_task_checks_the_version(monkeypatch):
    monkeypatch.setattr("bigface.execution.tasks.__version__", "0.0.1")
    with start_cluster(1), pytest.raises(bf.ClusterError, match=r"A worker has bigface 0\.0\.1"):
        list(Executor.from_memory_limit().map_partitions(abs, [1]))
