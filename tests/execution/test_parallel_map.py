"""`Executor.map_partitions`, on threads, in processes and on a cluster."""

import os
import threading

import pytest

from bigface.execution.budget import MemoryBudget
from bigface.execution.executor import Executor

EXECUTOR = Executor(MemoryBudget(total_bytes=10**9, thread_count=2))


def test_results_are_in_input_order_when_tasks_finish_out_of_order():
    second_task_done = threading.Event()

    def square_value(value):
        if value == 0:
            assert second_task_done.wait(30)
        second_task_done.set()
        return value**2

    assert list(EXECUTOR.map_partitions(square_value, range(20))) == [value**2 for value in range(20)]


@pytest.mark.parametrize(
    ("options", "expected_in_flight_count"),
    [
        ({}, 7),
        ({"max_threads": 1}, 1),
        ({"get_partition_bytes": lambda _: 0.4 * EXECUTOR.budget.queue_bytes}, 3),
    ],
)
def test_partitions_in_flight_are_bounded(options, expected_in_flight_count):
    submitted_indices = []

    def iter_partitions():
        for index in range(30):
            submitted_indices.append(index)
            yield index

    results = EXECUTOR.map_partitions(abs, iter_partitions(), **options)
    assert max(len(submitted_indices) - index for index in results) == expected_in_flight_count


def test_task_error_is_raised_after_the_earlier_results():
    results = EXECUTOR.map_partitions(int, ["1", "invalid", "3"])
    assert next(results) == 1
    with pytest.raises(ValueError, match="invalid"):
        next(results)


def test_long_stream_switches_from_threads_to_processes():
    pids = list(EXECUTOR.map_partitions(lambda _: os.getpid(), range(40), process_count=2))
    assert pids[0] == os.getpid()
    assert pids[-1] != os.getpid()


def test_workers_write_their_own_output(client, tmp_path):
    def write_partition(index):
        (tmp_path / f"part-{index}").write_text(str(os.getpid()))
        return index

    assert list(Executor.from_memory_limit().map_partitions(write_partition, range(12))) == list(range(12))
    writer_pids = {int((tmp_path / f"part-{index}").read_text()) for index in range(12)}
    assert writer_pids <= set(client.run(os.getpid).values())
