"""The same fit through each interface and from each type of store."""

import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import psutil

import bigface as bf
from benchmarks import peers
from benchmarks.cases.fitting import ALPHA, TALL, make_bigface_contender, make_peer_contender
from benchmarks.commands import OUTPUT_DIRECTORY, clear_output, make_cli_contender, make_train_contender, run_cli
from benchmarks.datasets import SCRATCH_DIRECTORY, SyntheticDataset, evict_page_cache
from benchmarks.harness import BACKGROUND_SERVICES, Case, Workload, start_local_cluster
from benchmarks.latency import run_latency_proxy

MILLION_ROWS = SyntheticDataset(1_000_000, (32, 32), 200)
_FRAGMENTED_STORE_PATH = TALL.directory / "fragments"
_SMALL_MODEL_DIRECTORY = SCRATCH_DIRECTORY / "one-photo"
_JOB_DIRECTORY = MILLION_ROWS.directory / "job"


def make_srda_contender(dataset, **options):
    return make_bigface_contender(dataset, "SRDA", alpha=ALPHA, **options)


def prepare_cluster_data():
    MILLION_ROWS.write_face_set()
    TALL.write_all_formats()


def build_cluster_workload(worker_count, dataset):
    """Time SRDA on ``worker_count`` workers, and report the network traffic of one additional fit."""
    client = BACKGROUND_SERVICES.enter_context(start_local_cluster(worker_count))
    fit_workload = make_srda_contender(dataset)()

    def read_traffic_counters():
        """Return the number of transfers from workers and the megabytes sent over loopback, both cumulative."""
        transfer_counts = client.run(lambda dask_worker: dask_worker.transfer_outgoing_count_total)
        loopback_bytes = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
        return np.array([sum(transfer_counts.values()), loopback_bytes / 1e6])

    def compute_metrics(_output):
        initial_counters = read_traffic_counters()
        fit_workload.run()
        transfer_count, megabytes = read_traffic_counters() - initial_counters
        return {"note": f"{transfer_count:.0f} transfers from workers; {megabytes:.0f} MB in all, labels included"}

    fit_workload.run()  # Warm up the workers, which import bigface on their first task.
    return Workload(fit_workload.run, compute_metrics)


def prepare_fragmented_store():
    """Write the rows of `TALL` to a face set in 1,000 appends of 200 rows, unless it exists."""
    TALL.write_all_formats()
    if not _FRAGMENTED_STORE_PATH.exists():
        X, y = TALL.open_zarr_array()
        faces = bf.FaceSet.from_arrays(X[:200], y[:200], _FRAGMENTED_STORE_PATH)
        for block, labels in zip(np.split(X[200:], 999), np.split(y[200:], 999), strict=True):
            faces.append(block, labels)


def upload_to_local_s3(directory, latency_seconds):
    """Start SeaweedFS, upload ``directory`` and return its location. Later requests get ``latency_seconds`` added."""
    sys.path.append(str(Path(__file__).parents[2] / "tests/support"))
    from s3_server import BUCKET, run_seaweedfs

    from bigface.storage.addresses import resolve_location

    clear_output()
    OUTPUT_DIRECTORY.mkdir()
    os.environ.update(BACKGROUND_SERVICES.enter_context(run_seaweedfs(OUTPUT_DIRECTORY)))
    location = resolve_location(f"s3://{BUCKET}/data")
    for path in filter(Path.is_file, directory.rglob("*")):
        location.write_new({str(path.relative_to(directory)): path.read_bytes()})
    os.sync()
    if latency_seconds:
        proxy = run_latency_proxy(os.environ["AWS_ENDPOINT_URL"], latency_seconds)
        os.environ["AWS_ENDPOINT_URL"] = BACKGROUND_SERVICES.enter_context(proxy)
    return location


def build_s3_bigface_workload(latency_seconds):
    location = upload_to_local_s3(TALL.store_path, latency_seconds)
    return make_srda_contender(TALL, open_faces=partial(bf.FaceSet.open, str(location)))()


def build_s3_dask_workload(latency_seconds):
    import zarr

    location = upload_to_local_s3(TALL.directory / "plain", latency_seconds)
    return Workload(
        lambda: peers.fit_dask_srda(zarr.open(location.to_zarr_store(), mode="r"), TALL.labels, ALPHA),
        lambda transform: {"accuracy": TALL.compute_accuracy(transform)},
    )


def build_s3_download_workload(latency_seconds):
    location = upload_to_local_s3(TALL.directory / "plain", latency_seconds)
    keys = list(location.iter_keys())
    pool = BACKGROUND_SERVICES.enter_context(ThreadPoolExecutor(8))
    return Workload(lambda: sum(pool.map(lambda key: len(location.read(key)), keys)))


def make_s3_case(name, server_description, latency_seconds):
    contenders = {
        "bigface": partial(build_s3_bigface_workload, latency_seconds),
        "Dask script": partial(build_s3_dask_workload, latency_seconds),
        "floor: the download alone": partial(build_s3_download_workload, latency_seconds),
    }
    return Case(name, f"SRDA from SeaweedFS {server_description}: {TALL}", TALL.write_all_formats, contenders)


def prepare_cli_data():
    """Write a face set of 400 images, a model trained on it, one probe image, and `TALL`."""
    from PIL import Image

    shutil.rmtree(_SMALL_MODEL_DIRECTORY, ignore_errors=True)
    images, labels = bf.synthetic_faces(40, 10, size=(92, 112))
    faces = bf.FaceSet.from_arrays(images, labels, _SMALL_MODEL_DIRECTORY / "faces")
    bf.save(bf.Recognizer().fit(faces), _SMALL_MODEL_DIRECTORY / "model")
    Image.fromarray(images[0]).save(_SMALL_MODEL_DIRECTORY / "photo.jpg")
    TALL.write_all_formats()


def prepare_job():
    """Run a default job on a copy of `MILLION_ROWS`, and then append 1% more rows to that copy."""
    MILLION_ROWS.write_face_set()
    if not _JOB_DIRECTORY.exists():
        shutil.copytree(MILLION_ROWS.store_path, _JOB_DIRECTORY / "faces", copy_function=os.link)
        (_JOB_DIRECTORY / "job.toml").write_text('store = "faces"\nmodels = "models"')
        bf.run_job(_JOB_DIRECTORY / "job.toml")
        labels = MILLION_ROWS.labels[:10_000]
        images = MILLION_ROWS.generate_rows(labels, 10**7).reshape(-1, *MILLION_ROWS.sample_shape)
        bf.FaceSet.open(_JOB_DIRECTORY / "faces").append(images, labels)


def build_job_workload(is_incremental):
    """Time the job of `prepare_job`: from the state of its previous run if ``is_incremental``, else from no state."""

    def reset_models():
        shutil.rmtree(OUTPUT_DIRECTORY / "models", ignore_errors=True)
        if is_incremental:
            shutil.copytree(_JOB_DIRECTORY / "models", OUTPUT_DIRECTORY / "models")

    def compute_metrics(stdout):
        return {"note": f"read {json.loads(stdout)['rows_read_for_statistics']:,} rows"}

    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    job_path = OUTPUT_DIRECTORY / "job.toml"
    job_path.write_text(f'store = "{_JOB_DIRECTORY}/faces"\nmodels = "models"')
    return Workload(partial(run_cli, "run", job_path, "--json"), compute_metrics, reset_models)


def evict_tall_dataset():
    evict_page_cache(TALL.directory)


CASES = [
    Case(
        "cluster",
        f"SRDA on one-thread workers: {MILLION_ROWS}",
        prepare_cluster_data,
        {
            "bigface, 2 workers": partial(build_cluster_workload, 2, MILLION_ROWS),
            "bigface, 1 worker": partial(build_cluster_workload, 1, MILLION_ROWS),
            "bigface, local threads": make_srda_contender(MILLION_ROWS),
            "bigface, 2 workers, a fifth of the rows": partial(build_cluster_workload, 2, TALL),
        },
        speedups={"bigface, 1 worker": 1.8, "bigface, local threads": 1 / 1.25},
    ),
    Case(
        "fragments",
        f"SRDA on 1,000 appends: {TALL}",
        prepare_fragmented_store,
        {
            "bigface": make_srda_contender(TALL, open_faces=lambda: bf.FaceSet.open(_FRAGMENTED_STORE_PATH)),
            "Dask script, on whole chunks": make_peer_contender(TALL, peers.fit_dask_srda, ALPHA),
        },
    ),
    Case(
        "cold",
        f"SRDA with a cold cache: {TALL}",
        TALL.write_all_formats,
        {
            "bigface": make_srda_contender(TALL, setup=evict_tall_dataset),
            "Dask script": make_peer_contender(TALL, peers.fit_dask_srda, ALPHA, setup=evict_tall_dataset),
        },
        bottleneck=("cold read", TALL.row_count * TALL.feature_count),
    ),
    make_s3_case("s3", "on the same cores", latency_seconds=0),
    make_s3_case("s3-far", "with 50 ms added to each request", latency_seconds=0.05),
    Case(
        "cli",
        "Whole commands, start-up included",
        prepare_cli_data,
        {
            "bigface --help": make_cli_contender("--help"),
            "bigface identify, one photo": make_cli_contender(
                "identify", _SMALL_MODEL_DIRECTORY / "model", _SMALL_MODEL_DIRECTORY / "photo.jpg"
            ),
            "bigface train, 400 images": make_train_contender(_SMALL_MODEL_DIRECTORY / "faces"),
            "bigface train, 200,000 images": make_train_contender(TALL.store_path),
            "bigface train, 200,000 images, pixels": make_train_contender(TALL.store_path, "--features", "pixels"),
        },
    ),
    Case(
        "rerun",
        f"A default job after 1% is added to {MILLION_ROWS}",
        prepare_job,
        {
            "bigface rerun": partial(build_job_workload, is_incremental=True),
            "bigface full retrain": partial(build_job_workload, is_incremental=False),
        },
        speedups={"bigface full retrain": 10},
    ),
]
