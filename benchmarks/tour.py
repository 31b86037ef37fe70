"""Time every operation in Python, on the command line and on a cluster, for small and large crops and embeddings."""

import argparse
import os
import shutil
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import bigface as bf
from benchmarks.datasets import SCRATCH_DIRECTORY
from benchmarks.harness import start_local_cluster
from benchmarks.tables import format_number, print_header, print_row

TOUR_DIRECTORY = SCRATCH_DIRECTORY / "tour"
PROBE_COUNT = 200


def generate_embeddings(identity_count, rows_per_identity, dimension):
    """Return shuffled Gaussian embeddings around one random center per identity, and their string labels."""
    rng = np.random.default_rng(0)
    label_indices = rng.permutation(identity_count * rows_per_identity) % identity_count
    embeddings = rng.standard_normal((len(label_indices), dimension), np.float32)
    embeddings += rng.standard_normal((identity_count, dimension), np.float32)[label_indices]
    return embeddings, np.char.add("person-", label_indices.astype(str))


# No other benchmark uses these shapes.
DATASET_GENERATORS = {
    "small-crops": lambda: bf.synthetic_faces(37, 9, size=(46, 56)),
    "large-crops": lambda: bf.synthetic_faces(3001, 23, size=(29, 37)),
    "small-embeddings": lambda: generate_embeddings(150, 19, 384),
    "large-embeddings": lambda: generate_embeddings(90_001, 12, 192),
}


class Step(NamedTuple):
    """One operation, as the arguments of a ``bigface`` command and as the equivalent Python call."""

    name: str
    command: str
    call_api: Callable
    supports_cluster: bool = True


def build_steps(removed_label, erased_label):
    """Return the steps in the order of a typical workflow. Their paths are relative to one working directory."""

    def open_faces():
        return bf.FaceSet.open("faces")

    def open_probes():
        return bf.FaceSet.open("../probes")

    def transform_faces():
        bf.load("model").transform(open_faces()).to_zarr("out.zarr")

    def enroll_probes():
        bf.save(bf.load("model").enroll(open_probes()), "model")

    def rename_identity():
        bf.save(bf.load("model").rename(removed_label, "new"), "model")

    def remove_from_model():
        bf.save(bf.load("model").remove("new"), "model")

    def remove_from_face_set():
        open_faces().remove(removed_label)

    return [
        Step("ingest", "ingest ../source.npz faces", lambda: bf.ingest("../source.npz", "faces")),
        Step("train", "train faces model", lambda: bf.save(bf.Recognizer().fit(open_faces()), "model")),
        Step("identify", "identify model ../probes", lambda: bf.load("model").identify(open_probes())),
        Step("transform", "transform model faces out.zarr", transform_faces),
        Step("evaluate", "evaluate faces", lambda: bf.evaluate(open_faces())),
        Step("audit", "audit faces", lambda: bf.audit(open_faces())),
        Step("enroll", "enroll model ../probes", enroll_probes, supports_cluster=False),
        Step("rename", f"rename model {removed_label} new", rename_identity, supports_cluster=False),
        Step("remove", "remove model new", remove_from_model, supports_cluster=False),
        Step("run", "run job.toml", lambda: bf.run_job("job.toml")),
        Step("run, nothing new", "run job.toml", lambda: bf.run_job("job.toml")),
        Step("erase", f"erase job.toml {erased_label}", lambda: bf.erase("job.toml", erased_label)),
        Step("remove from the set", f"remove faces {removed_label}", remove_from_face_set, supports_cluster=False),
        Step("compact", "compact faces", lambda: open_faces().compact(), supports_cluster=False),
        Step("check", "check faces", lambda: bf.check("faces"), supports_cluster=False),
    ]


def prepare_dataset(dataset_name):
    """Write the source file and the probes of ``dataset_name`` unless they exist, and return their directory."""
    directory = TOUR_DIRECTORY / dataset_name
    if not directory.exists():
        directory.mkdir(parents=True)
        X, y = DATASET_GENERATORS[dataset_name]()
        np.savez(directory / "source.npz", X=X[PROBE_COUNT // 10 :], y=y[PROBE_COUNT // 10 :])
        bf.FaceSet.from_arrays(X[:PROBE_COUNT], y[:PROBE_COUNT], directory / "probes")
    return directory


def run_command(step, scheduler_address=None):
    """Run the command of ``step``, on the cluster at ``scheduler_address`` if there is one and the step supports it."""
    command = [sys.executable, "-m", "bigface", *step.command.split()]
    if scheduler_address and step.supports_cluster:
        command += ["--scheduler", scheduler_address]
    subprocess.run(command, check=True, capture_output=True)


def time_steps(dataset_directory, run_step):
    """Call ``run_step`` for every step, starting in an empty working directory. Return the seconds by step name."""
    working_directory = dataset_directory / "work"
    shutil.rmtree(working_directory, ignore_errors=True)
    working_directory.mkdir()
    (working_directory / "job.toml").write_text('store = "faces"\nmodels = "models"')
    os.chdir(working_directory)
    removed_label, erased_label = bf.FaceSet.open(dataset_directory / "probes").people[-2:].tolist()
    seconds_by_step = {}
    for step in build_steps(removed_label, erased_label):
        start_time = time.perf_counter()
        run_step(step)
        seconds_by_step[step.name] = time.perf_counter() - start_time
    return seconds_by_step


def time_interface(dataset_directory, interface):
    """Return the seconds by step name through ``interface``, which is "python", "cli" or "cluster"."""
    if interface == "python":
        # Trigger the lazy imports, so that they are not timed.
        _ = bf.Recognizer(), bf.evaluate, bf.audit, bf.run_job
        return time_steps(dataset_directory, lambda step: step.call_api())
    if interface == "cli":
        return time_steps(dataset_directory, run_command)
    with start_local_cluster(2) as client:
        scheduler_address = client.scheduler.address
        seconds_by_step = time_steps(dataset_directory, lambda step: run_command(step, scheduler_address))
    return {step.name: seconds_by_step[step.name] for step in build_steps("", "") if step.supports_cluster}


def main():
    dataset_names = list(DATASET_GENERATORS)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=dataset_names, help=f"Any of: {', '.join(dataset_names)}.")
    parser.add_argument("--interfaces", nargs="+", default=["python", "cli", "cluster"])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    for dataset_name in arguments.sets:
        columns = [time_interface(prepare_dataset(dataset_name), interface) for interface in arguments.interfaces]
        print()
        print_header(dataset_name, *arguments.interfaces)
        for step_name in columns[0]:
            cells = [format_number(column[step_name]) if step_name in column else "" for column in columns]
            print_row(step_name, *cells)


if __name__ == "__main__":
    main()
