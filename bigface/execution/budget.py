"""The memory budget of a process, and the thread count and batch size with which a pass fits in it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from bigface.errors import BudgetError, InputError, MessagePart, Parameter
from bigface.execution.cluster import WorkerInfo
from bigface.execution.machine import get_cpu_limit, get_memory_limit, get_resident_bytes, release_freed_memory

Memory = int | str | None

# Python with NumPy, SciPy, scikit-learn and Dask, their buffers, and the freed memory that the allocator retains.
INTERPRETER_BYTES = 300_000_000
_DEFAULT_BUDGET_FRACTION = 0.5
# Extra threads and larger batches use only this fraction of the available memory, since they add allocator overhead.
_MAX_UTILIZATION = 0.8
_MIN_EFFICIENT_BATCH_SIZE = 128
_MAX_READ_BYTES = 256 << 20
_MAX_SPILL_PARTITION_BYTES = 32 << 20
_MIN_BUDGET_BYTES = 100_000


class MemoryRequirement(NamedTuple):
    """The memory that a pass uses, and its preferred batch size. `Executor.add_read_requirement` adds the reads."""

    thread_bytes: float = 0
    """Per thread, independent of the batch size."""
    row_bytes: float = 0
    """Per row of a block."""
    shared_bytes: float = 0
    """Per process."""
    batch_size: int = 2048

    def estimate_min_bytes(self) -> float:
        """Return the bytes that the pass needs on one thread, with the smallest efficient batch size."""
        return self.shared_bytes + self.thread_bytes + self.row_bytes * min(self.batch_size, _MIN_EFFICIENT_BATCH_SIZE)


@dataclass(frozen=True)
class MemoryBudget:
    """The memory and threads that one process, the driver or a worker, may use."""

    total_bytes: int
    thread_count: int
    reserved_bytes: float = 0

    @classmethod
    def from_limit(cls, memory: Memory, workers: Sequence[WorkerInfo] = ()) -> "MemoryBudget":
        """Create a budget of ``memory``. None means half the lowest memory limit of the driver and ``workers``."""
        memory_limits = [get_memory_limit(), *(worker.memory_limit for worker in workers if worker.memory_limit)]
        total_bytes = int(_DEFAULT_BUDGET_FRACTION * min(memory_limits)) if memory is None else parse_size(memory)
        thread_count = min((worker.thread_count for worker in workers), default=get_cpu_limit())
        return cls(total_bytes, thread_count)

    @property
    def available_bytes(self) -> float:
        """The bytes left for arrays. They get at least half the total, so that a small budget allows small jobs."""
        return max(self.total_bytes - INTERPRETER_BYTES, self.total_bytes / 2) - self.reserved_bytes

    @property
    def cache_bytes(self) -> float:
        """The limit for rows that are cached for later passes."""
        return self.available_bytes / 3

    @property
    def gallery_bytes(self) -> float:
        """The limit for an in-memory gallery."""
        return self.available_bytes / 4

    @property
    def probe_bytes(self) -> float:
        """The limit for a batch of probes and its search."""
        return self.available_bytes / 4

    @property
    def result_bytes(self) -> float:
        """The limit for blocks that workers have returned and that the driver has not yet consumed."""
        return self.available_bytes / 4

    @property
    def inspection_bytes(self) -> float:
        """The limit for a small sample of rows that is only inspected."""
        return self.available_bytes / 8

    @property
    def calibration_bytes(self) -> float:
        """The limit for the sample of rows that calibration uses."""
        return self.available_bytes / 16

    @property
    def class_sum_bytes(self) -> float:
        """The limit for one thread's sums of all classes."""
        return self.available_bytes / 2 / max(2, self.thread_count)

    @property
    def spill_partition_bytes(self) -> float:
        """The limit for the class sums of one spill partition, and for one write buffer."""
        return min(self.available_bytes / 24, _MAX_SPILL_PARTITION_BYTES)

    @property
    def read_bytes(self) -> float:
        """The limit for one read from a source."""
        return max(1, min(self.available_bytes / 16, _MAX_READ_BYTES))

    @property
    def decoding_bytes(self) -> float:
        """The limit for all images that are being decoded, and for one member of an archive."""
        return self.available_bytes / 2

    @property
    def queue_bytes(self) -> float:
        """The limit for the inputs of submitted tasks whose results have not been consumed."""
        return self.available_bytes / 8

    def can_fit(self, required_bytes: float) -> bool:
        return required_bytes <= self.available_bytes

    def get_remaining_bytes(self, required_bytes: float) -> float:
        """Return the bytes available beyond an operation's minimum ``required_bytes``, which it may use for speed."""
        return max(0, self.available_bytes - required_bytes)

    def with_reserved_bytes(self, reserved_bytes: float) -> "MemoryBudget":
        """Return a copy with ``reserved_bytes`` fewer available bytes."""
        return replace(self, reserved_bytes=self.reserved_bytes + reserved_bytes)

    def require_bytes(self, required_bytes: float, operation: str, *remedy: MessagePart) -> None:
        """Raise `BudgetError` unless ``required_bytes`` fit.

        ``operation`` is the subject of the message. ``remedy`` holds the message parts of an alternative to a larger
        budget, such as ``"use ", Parameter("match", "centre")``.
        """
        if self.can_fit(required_bytes):
            return
        array_bytes = required_bytes + self.reserved_bytes
        min_budget_bytes = min(array_bytes + INTERPRETER_BYTES, 2 * array_bytes)
        alternative = (", or ", *remedy) if any(remedy) else ()
        raise BudgetError(
            f"{operation} needs about {format_size(min_budget_bytes * 1.01)} and the memory budget is "
            f"{format_size(self.total_bytes)}. Raise ",
            Parameter("memory"),
            *alternative,
            ".",
        )

    def trim_heap(self) -> None:
        """Return freed memory to the system if the process exceeds a third of the budget.

        The allocator otherwise retains it, and cannot reuse it for arrays of another size or thread.
        """
        if get_resident_bytes() > self.total_bytes / 3:
            release_freed_memory()

    def plan_threads_and_batch_size(self, requirement: MemoryRequirement, operation: str) -> tuple[int, int]:
        """Return the largest thread count per process that fits, and the batch size for it.

        Raise `BudgetError`, naming ``operation``, if not even one thread fits.
        """
        self.require_bytes(requirement.estimate_min_bytes(), operation)
        min_thread_bytes = requirement.estimate_min_bytes() - requirement.shared_bytes
        usable_bytes = max(min_thread_bytes, _MAX_UTILIZATION * (self.available_bytes - requirement.shared_bytes))
        thread_count = int(max(1, min(self.thread_count, usable_bytes // max(1, min_thread_bytes))))
        block_bytes = usable_bytes / thread_count - requirement.thread_bytes
        batch_size = int(max(1, min(requirement.batch_size, block_bytes // max(1, requirement.row_bytes))))
        return thread_count, batch_size


def require_worker_memory(workers: Sequence[WorkerInfo]) -> None:
    """Raise `BudgetError` if the libraries alone would fill a worker, which would pause or restart indefinitely."""
    for worker in workers:
        if 0 < worker.memory_limit < INTERPRETER_BYTES:
            raise BudgetError(
                f"The worker {worker.address} has a memory limit of {format_size(worker.memory_limit)}, and Python "
                f"with its libraries needs up to {format_size(INTERPRETER_BYTES)}. Give each worker "
                f"{format_size(2 * INTERPRETER_BYTES)} or more, or use no cluster."
            )


def parse_size(memory: int | str) -> int:
    """Return the bytes of a memory budget such as ``"4GB"``. Raise `InputError` if it is invalid or below 100 kB."""
    from dask.utils import parse_bytes

    try:
        byte_count = parse_bytes(memory)
    except (ValueError, TypeError, AttributeError):
        byte_count = 0
    if byte_count < _MIN_BUDGET_BYTES:
        raise InputError(f"memory={memory!r} is not a usable size: write it with a unit, as in '512MB' or '4GB'.")
    return byte_count


def format_size(byte_count: float) -> str:
    """Format a byte count with a decimal unit, such as ``1.31 GB``."""
    value = byte_count
    for unit in ("B", "kB", "MB", "GB"):
        if value < 999.5:
            return f"{value:.3g} {unit}"
        value /= 1000
    return f"{value:,.1f} TB"
