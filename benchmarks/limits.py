"""The peak compute and read rates of this machine, on all its cores."""

import os
import timeit
from concurrent.futures import ThreadPoolExecutor

import numkong
import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.datasets import SCRATCH_DIRECTORY, evict_page_cache

_CORE_COUNT = len(os.sched_getaffinity(0))


def _measure_rate(operations_per_call, function, setup=lambda: None):
    """Return the operations per second of the best of ten runs of ``function(core_index)`` on every core at once."""
    with ThreadPoolExecutor(_CORE_COUNT) as pool, threadpool_limits(1):
        durations = timeit.repeat(lambda: list(pool.map(function, range(_CORE_COUNT))), setup, number=1, repeat=10)
    return _CORE_COUNT * operations_per_call / min(durations)


def measure_peak_rates():
    """Return the multiply-adds per second for each dtype, and the bytes per second of cached and of cold reads."""
    pixels = np.random.default_rng(0).integers(0, 256, (1024, 4096), np.uint8)
    float32_block = pixels.astype(np.float32)
    float64_block = pixels.astype(np.float64)

    directory = SCRATCH_DIRECTORY / "limits"
    directory.mkdir(parents=True, exist_ok=True)
    paths_by_core = [
        [directory / f"{core_index}-{file_index}" for file_index in range(64)] for core_index in range(_CORE_COUNT)
    ]
    for paths in paths_by_core:
        for path in paths:
            path.write_bytes(pixels.tobytes())
    packed_tile = numkong.dots_pack(pixels[:64])  # The integer kernel is fastest at this shape.

    def multiply_uint8(_core_index):
        return [numkong.dots_packed(pixels, packed_tile) for _ in range(100)]

    def multiply_float32(_core_index):
        return [float32_block @ float32_block.copy().T for _ in range(2)]

    def multiply_float64(_core_index):
        return float64_block @ float64_block.copy().T

    def read_files(core_index):
        return sum(len(path.read_bytes()) for path in paths_by_core[core_index])

    return {
        "uint8": _measure_rate(100 * 64 * pixels.size, multiply_uint8),
        "float32": _measure_rate(2048 * pixels.size, multiply_float32),
        "float64": _measure_rate(1024 * pixels.size, multiply_float64),
        "cached read": _measure_rate(64 * pixels.size, read_files),
        "cold read": _measure_rate(64 * pixels.size, read_files, lambda: evict_page_cache(directory)),
    }
