"""Checkpoints from which an interrupted pass resumes."""

import time
from collections.abc import Callable
from typing import Protocol

import numpy as np
import xxhash

from bigface.linalg.accumulators import AccumulatorState, S, add_key_prefix, strip_key_prefix
from bigface.linalg.blocks import Array

_FIRST_STAGE_ROWS = 16384


class CheckpointStore(Protocol):
    """A key-value store of accumulator states. Its owner ties it to one data version and one set of settings."""

    interval: float
    """The seconds between checkpoints."""

    def get(self, key: str) -> AccumulatorState | None:
        """Return the arrays that were saved under ``key``, or None."""

    def put(self, key: str, arrays: AccumulatorState) -> None:
        """Save ``arrays`` under ``key``, replacing any earlier value."""


def compute_pass_key(operands: object, *arrays: Array | None) -> str:
    """Hash the inputs of a pass. Only an exact repeat, such as the same LSQR iteration of a rerun, has the same key."""
    import cloudpickle

    hasher = xxhash.xxh3_128(cloudpickle.dumps((operands, [array is None for array in arrays])))
    for array in arrays:
        hasher.update(b"" if array is None else np.ascontiguousarray(array).data)
    return hasher.hexdigest()


def reduce_with_checkpoints(
    checkpoints: CheckpointStore,
    key: str,
    row_count: int,
    accumulator_factory: Callable[[], S],
    reduce_slice: Callable[[slice], S],
) -> S:
    """Reduce ``row_count`` rows in stages of about ``checkpoints.interval`` seconds, saving the total after each.

    The pass resumes from the checkpoint under ``key``, if there is one. ``reduce_slice`` reduces one stage's rows.
    """
    total = None
    completed_count = 0
    if checkpoint := checkpoints.get(key):
        total = accumulator_factory().merge(strip_key_prefix("total", checkpoint))
        completed_count = int(checkpoint["done"][0])
    del checkpoint
    stage_size = max(_FIRST_STAGE_ROWS, row_count // 1000)
    start_time = time.monotonic()
    while total is None or completed_count < row_count:
        row_slice = slice(completed_count, min(completed_count + stage_size, row_count))
        stage_start_time = time.monotonic()
        total = reduce_slice(row_slice) if total is None else total.merge(reduce_slice(row_slice).get_state())
        completed_count = row_slice.stop
        stage_seconds = max(1e-3, time.monotonic() - stage_start_time)
        stage_size = max(_FIRST_STAGE_ROWS, int(stage_size * checkpoints.interval / stage_seconds))
        # Skip the checkpoint while recomputing the total would be about as fast as saving it.
        if time.monotonic() - start_time >= checkpoints.interval / 30:
            checkpoints.put(key, add_key_prefix("total", total.get_state()) | {"done": np.array([completed_count])})
    return total
