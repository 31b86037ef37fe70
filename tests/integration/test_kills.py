"""SIGKILL at random times, sent to appending processes, to workers and to a job's driver."""

import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import dask
import numpy as np
import pytest
from distributed import default_client
from helpers import BIGFACE, make_blobs, run_process
from oracles import assert_same_distances

import bigface as bf
from bigface.execution.cluster import WORKER_TIMEOUT_KEY
from bigface.jobs.cluster_connection import connect_cluster, require_worker_access
from bigface.jobs.sections import ClusterSection
from bigface.storage.addresses import resolve_location

# It prints each label once its append has been committed.
APPEND_SCRIPT = """
import sys, numpy as np, bigface as bf
for label in range(int(sys.argv[2]), int(sys.argv[2]) + 1000):
    rows = np.random.default_rng(label).integers(0, 256, (5, 64), np.uint8)
    bf.FaceSet.open(sys.argv[1]).append(rows, [label] * 5)
    print(label, flush=True)
"""


def generate_rows(label):
    """Return the rows that `APPEND_SCRIPT` appends under ``label``."""
    return np.random.default_rng(label).integers(0, 256, (5, 64), np.uint8)


@pytest.mark.parametrize(("backend", "kill_count"), [("disk", 100), ("s3", 20)])
def test_appends_are_atomic_and_durable_under_sigkill(backend, kill_count, tmp_path, request):
    store_path = str(tmp_path) if backend == "disk" else request.getfixturevalue("s3")
    bf.FaceSet.from_arrays(generate_rows(0), [0] * 5, store_path)

    def append_until_killed(process_number):
        """Return the labels that the process acknowledged before it was killed."""
        command = [sys.executable, "-c", APPEND_SCRIPT, store_path, str(1000 * process_number)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            first_label = int(process.stdout.readline())  # Wait for startup, so that the kill interrupts an append.
            time.sleep(random.Random(process_number).uniform(0, 0.3))
            process.kill()
            labels = [first_label, *(int(line) for line in process.stdout if line.endswith("\n"))]
        assert process.returncode == -signal.SIGKILL
        return labels

    with ThreadPoolExecutor(2) as pool:
        labels_by_process = pool.map(append_until_killed, range(1, kill_count + 1))
        acknowledged_labels = {label for labels in labels_by_process for label in labels}
    faces = bf.FaceSet.open(store_path)
    print(f"{len(acknowledged_labels)} acknowledged, {len(faces.people) - 1} present")
    assert acknowledged_labels <= set(faces.people)
    assert len(faces) == 5 * len(faces.people) <= 5 * (1 + len(acknowledged_labels) + kill_count)
    assert bf.check(store_path) == []
    stored_rows = faces.compact().images.compute()
    np.testing.assert_array_equal(stored_rows, np.vstack([generate_rows(label) for label in faces.labels[::5]]))


def test_killed_workers_do_not_change_the_fit(tmp_path):
    X, y = make_blobs(20_000, 256, 20)
    faces = bf.FaceSet.from_arrays(np.tile(X, (15, 1)), np.tile(y, 15), tmp_path)
    estimators = [bf.SRDA(), bf.SRDA(solver="lsqr"), bf.DLDAQR()]
    tolerances = [1e-12, 1e-4, 1e-9]
    rng = random.Random(0)
    # Dask would stop restarting a worker that is killed again just as its grace period ends.
    with dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}), connect_cluster(ClusterSection(workers=2)):
        client = default_client()
        expected_embeddings = [estimator.fit(faces).transform(X[:50]) for estimator in estimators]
        fit_seconds = []
        for estimator in estimators:  # Time a second fit, without the workers' warm-up.
            start_time = time.monotonic()
            estimator.fit(faces).transform(X[:50])
            fit_seconds.append(time.monotonic() - start_time)
        for round_index in range(20):
            index = round_index % len(estimators)
            client.wait_for_workers(2)
            worker_pid = rng.choice(list(client.run(os.getpid).values()))
            kill_timer = threading.Timer(
                rng.uniform(0, 0.8 * fit_seconds[index]), os.kill, (worker_pid, signal.SIGKILL)
            )
            kill_timer.start()
            actual = estimators[index].fit(faces).transform(X[:50])
            kill_timer.join()
            assert_same_distances(actual, expected_embeddings[index], tolerances[index])
            while worker_pid in client.run(os.getpid, on_error="ignore").values():
                time.sleep(0.1)


def test_killed_driver_leaves_a_valid_model_and_the_next_run_completes(tmp_path):
    X, y = make_blobs(60_000, 128, 40)
    initial_directory = tmp_path / "initial"
    initial_directory.mkdir()
    (initial_directory / "job.toml").write_text(
        'source = "../new.npz"\nstore = "faces"\nmodels = "models"\ncheckpoint_every = 0.01'
    )
    np.savez(tmp_path / "new.npz", X=X[y < 30], y=y[y < 30])
    bf.run_job(initial_directory / "job.toml")
    np.savez(tmp_path / "new.npz", X=X, y=y)
    reference_directory = shutil.copytree(initial_directory, tmp_path / "reference")
    run_seconds = run_process("run", reference_directory / "job.toml", "--json").json["seconds"]
    expected = bf.load(reference_directory / "models").identify(X[:20])
    statuses = []
    for round_index in range(20):
        job_directory = shutil.copytree(initial_directory, tmp_path / str(round_index))
        command = [*BIGFACE, "run", job_directory / "job.toml"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
            process.stderr.readline()  # Wait for startup.
            time.sleep(random.Random(round_index).uniform(0, run_seconds))
            process.kill()
        assert len(bf.load(job_directory / "models").classes_) in (30, 40)
        statuses.append(bf.run_job(job_directory / "job.toml")["status"])
        assert bf.load(job_directory / "models").identify(X[:20]) == expected
        shutil.rmtree(job_directory)
    print(statuses)
    assert statuses.count("published") >= 10


@pytest.fixture
def single_worker_client():
    with connect_cluster(ClusterSection(workers=1)):
        yield default_client()


def test_fit_times_out_after_the_last_worker_leaves(single_worker_client, tmp_path):
    faces = bf.FaceSet.from_arrays(*make_blobs(200, 20, 5), tmp_path)
    single_worker_client.cluster.scale(0)
    while single_worker_client.nthreads():
        time.sleep(0.1)
    with dask.config.set({WORKER_TIMEOUT_KEY: 1}), pytest.raises(bf.ClusterError, match="no workers for 1 s"):
        bf.SRDA().fit(faces)


def test_task_raises_on_a_worker_with_another_version(single_worker_client, tmp_path):
    single_worker_client.run(exec, "import bigface.execution.tasks as tasks; tasks.__version__ = '0.0.1'", {})
    with pytest.raises(bf.ClusterError, match=r"A worker has bigface 0\.0\.1"):
        bf.SRDA().fit(bf.FaceSet.from_arrays(*make_blobs(200, 20, 5), tmp_path))


def test_access_check_raises_for_a_worker_without_credentials(single_worker_client, s3):
    # The worker was started before the credentials were set.
    bf.FaceSet.from_arrays(*make_blobs(200, 20, 5), s3)
    with pytest.raises(bf.ClusterError, match=r"cannot see .* no credentials"):
        require_worker_access(resolve_location(s3))
