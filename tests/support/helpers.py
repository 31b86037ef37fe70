"""Synthetic data and utilities that several test files use."""

import json
import subprocess
import sys
import tracemalloc
from collections import Counter
from typing import NamedTuple

import numpy as np
from PIL import Image

BIGFACE = [sys.executable, "-m", "bigface"]


def make_blobs(row_count, feature_count, class_count, seed=0, dtype=np.uint8):
    """Return synthetic ``X, y``: correlated samples from 0 to 255, in shuffled classes of unequal size."""
    rng = np.random.default_rng(seed)
    y = rng.permutation(np.append(np.arange(class_count), rng.integers(0, class_count, row_count - class_count)))
    correlated_noise = rng.normal(size=(row_count, 4)) @ rng.normal(size=(4, feature_count))
    class_means = 128 + 12 * rng.normal(size=(class_count, feature_count))
    X = class_means[y] + 8 * correlated_noise + 10 * rng.normal(size=(row_count, feature_count))
    return X.clip(0, 255).astype(dtype), y


def measure_peak_bytes(operation):
    """Call ``operation``, and return the peak of the memory that it allocates, according to tracemalloc."""
    tracemalloc.start()
    try:
        operation()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def force_spilled_sums(monkeypatch):
    """Make even a few class sums exceed the budget, and spill them to many partitions."""
    monkeypatch.setattr("bigface.execution.class_sums._MIN_SPILL_BYTES", 0)
    monkeypatch.setattr("bigface.execution.budget.MemoryBudget.class_sum_bytes", 0)
    monkeypatch.setattr("bigface.execution.budget.MemoryBudget.spill_partition_bytes", 2000)


def force_spilled_galleries(monkeypatch):
    """Make even a small gallery exceed the budget, and split it into several shards."""
    monkeypatch.setattr("bigface.execution.budget.MemoryBudget.gallery_bytes", 1000)
    monkeypatch.setattr("bigface.recognition.gallery._MAX_SHARD_ROWS", 200)
    monkeypatch.setattr("bigface.execution.block_sources.READ_BYTES", 4000)


def assert_same_answers(actual_recognizer, expected_recognizer, probes):
    """Assert that two recognizers return the same candidates and scores for ``probes``."""
    actual = [match for result in actual_recognizer.identify(probes) for match in result.matches]
    expected = [match for result in expected_recognizer.identify(probes) for match in result.matches]
    assert [match.person for match in actual] == [match.person for match in expected]
    np.testing.assert_allclose([match.score for match in actual], [match.score for match in expected], atol=1e-5)


def select_train_mask(labels, rows_per_class, seed):
    """Return a mask that selects ``rows_per_class`` random rows of each class."""
    rng = np.random.default_rng(seed)
    train_mask = np.zeros(len(labels), bool)
    for label in np.unique(labels):
        train_mask[rng.choice(np.flatnonzero(labels == label), rows_per_class, replace=False)] = True
    return train_mask


def write_images(directory, images, labels, prefix=""):
    """Write each image to ``directory/<label>/<prefix><number>.png``, and return the paths."""
    image_counts = Counter()
    paths = []
    for image, label in zip(images, labels, strict=True):
        image_counts[label] += 1
        path = directory / str(label) / f"{prefix}{image_counts[label]}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
        paths.append(path)
    return paths


def read_all_files(directory):
    """Return the bytes of every file under ``directory``, by path."""
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def list_chunk_files(store_directory, array_name="images"):
    """Return the sorted chunk files of one array, across all segments of a store."""
    return sorted(path for path in store_directory.glob(f"segments/*/{array_name}/c/**/*") if path.is_file())


class CommandResult(NamedTuple):
    """The exit code, stdout and stderr of a command."""

    code: int
    out: str
    err: str

    @property
    def lines(self):
        """The JSON value on each line of stdout. The exit code must be 0, or 3 for a rejected model."""
        assert self.code in (0, 3), self.err
        return [json.loads(line) for line in self.out.splitlines()]

    @property
    def json(self):
        """The only JSON value on stdout."""
        (value,) = self.lines
        return value

    def assert_fails(self, *phrases, code=1):
        """Assert the exit code ``code``, and a one-line error message that contains all ``phrases``."""
        assert self.code == code
        assert len(self.err.splitlines()) == 1, self.err
        assert all(str(phrase) in self.err for phrase in phrases), self.err


def run_process(*arguments, **options):
    """Run a bigface command in a subprocess. ``options`` are passed to `subprocess.run`."""
    result = subprocess.run([*BIGFACE, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)
    return CommandResult(result.returncode, result.stdout, result.stderr)
