"""Prefetching of slow reads."""

import threading
import time
from functools import partial

import pytest

from bigface.execution.prefetch import prefetch_reads


def load_slowly(value):
    time.sleep(0.02)
    return value


def test_reads_after_a_slow_read_are_concurrent_and_ordered():
    barrier = threading.Barrier(3, timeout=30)

    def load_at_barrier(value):
        barrier.wait()
        return value

    loaders = [partial(load_slowly, 0), *(partial(load_at_barrier, value) for value in range(1, 7))]
    assert list(prefetch_reads(iter(loaders), 3)) == list(range(7))


def test_prefetch_count_bounds_the_reads_in_flight():
    requested_values = []

    def iter_loaders():
        for value in range(12):
            requested_values.append(value)
            yield partial(load_slowly, value)

    assert max(requested_values[-1] - value for value in prefetch_reads(iter_loaders(), 2)) == 2


def test_prefetch_raises_read_errors_in_order():
    loaders = [partial(load_slowly, 0), partial(load_slowly, 1), partial(int, "damaged")]
    results = prefetch_reads(iter(loaders), 2)
    assert [next(results), next(results)] == [0, 1]
    with pytest.raises(ValueError, match="damaged"):
        next(results)
