"""Default training, against the first release on the same store. These cases require a git clone."""

import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.commands import OUTPUT_DIRECTORY, clear_output, make_train_contender
from benchmarks.datasets import SCRATCH_DIRECTORY, SyntheticDataset
from benchmarks.harness import Case, Workload

_RELEASE_COMMIT = "9b29747"
_RELEASE_DIRECTORY = SCRATCH_DIRECTORY / f"release-{_RELEASE_COMMIT}"


def extract_release():
    """Extract the source of `_RELEASE_COMMIT` to `_RELEASE_DIRECTORY`, unless it exists."""
    if not _RELEASE_DIRECTORY.exists():
        SCRATCH_DIRECTORY.mkdir(parents=True, exist_ok=True)
        archive_path = _RELEASE_DIRECTORY.with_suffix(".zip")
        repository_root = Path(__file__).parents[2]
        subprocess.run(["git", "archive", "-o", archive_path, _RELEASE_COMMIT], cwd=repository_root, check=True)
        shutil.unpack_archive(archive_path, _RELEASE_DIRECTORY)


def run_release_cli(*arguments):
    """Run the release's command line. ``python -m`` imports the package from the working directory first."""
    command = [sys.executable, "-m", "bigface", *arguments]
    subprocess.run(command, cwd=_RELEASE_DIRECTORY, check=True, capture_output=True)


def make_release_case(name, dataset):
    """Return a case in which both versions train on ``dataset``, in a store that the release has written."""
    store_path = dataset.directory / "format-1"

    def prepare_data():
        extract_release()
        if not store_path.exists():
            dataset.directory.mkdir(exist_ok=True)
            source_path = dataset.directory / "source.npz"
            np.savez(source_path, X=dataset.to_dask_array().compute(), y=dataset.labels)
            run_release_cli("ingest", source_path, store_path)
            source_path.unlink()

    def build_release_workload():
        return Workload(partial(run_release_cli, "train", store_path, OUTPUT_DIRECTORY), setup=clear_output)

    contenders = {"bigface": make_train_contender(store_path), f"release {_RELEASE_COMMIT}": build_release_workload}
    return Case(name, f"bigface train with default settings: {dataset}", prepare_data, contenders, is_long=True)


CASES = [
    make_release_case("train", SyntheticDataset(200_000, (32, 32), 200)),
    make_release_case("train-few", SyntheticDataset(200_000, (40, 36), 90)),
    make_release_case("train-many", SyntheticDataset(200_000, (48, 44), 1_700)),
]
