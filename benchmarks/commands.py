"""Runs the bigface command line as a workload, and provides the output directory that the cases share."""

import shutil
import subprocess
import sys
from functools import partial

from benchmarks.datasets import SCRATCH_DIRECTORY
from benchmarks.harness import Workload

OUTPUT_DIRECTORY = SCRATCH_DIRECTORY / "output"


def clear_output():
    shutil.rmtree(OUTPUT_DIRECTORY, ignore_errors=True)


def run_cli(*arguments):
    """Run ``bigface`` with ``arguments`` in a subprocess, and return its stdout. Raise RuntimeError if it fails."""
    process = subprocess.run([sys.executable, "-m", "bigface", *map(str, arguments)], capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(process.stderr.strip().splitlines()[-1])
    return process.stdout


def make_cli_contender(*arguments, setup=lambda: None):
    """Return a contender that times the command ``bigface`` with ``arguments``, including its startup."""
    return lambda: Workload(partial(run_cli, *arguments), setup=setup)


def make_train_contender(store_path, *options):
    """Return a contender that times ``bigface train`` from ``store_path`` into an empty `OUTPUT_DIRECTORY`."""
    return make_cli_contender("train", store_path, OUTPUT_DIRECTORY, *options, setup=clear_output)
