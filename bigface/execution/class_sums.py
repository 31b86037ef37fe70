"""The pass that sums the rows of each class: in memory if every thread can hold all sums, and otherwise on disk."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bigface.caching import cached_property
from bigface.execution.block_sources import BlockSource
from bigface.execution.budget import MemoryRequirement
from bigface.execution.costs import DOUBLE_RATE, READ_RATE, SPARSE_RATE, CostEstimate
from bigface.execution.executor import Executor, RowCounter
from bigface.execution.labeled_matrix import LabeledMatrix
from bigface.execution.lazy_matrix import LazyMatrix, as_work_items
from bigface.execution.machine import is_larger_than_page_cache, release_freed_memory
from bigface.execution.spill_directory import SpillDirectory
from bigface.execution.spill_partitions import SpilledClassStatistics, SpillPartitions, SpillWriter
from bigface.linalg.accumulators import SumAccumulator
from bigface.linalg.blocks import TILE_BYTES, Array
from bigface.linalg.class_statistics import ClassStatistics, ClassSums

# For smaller sums, the buffers for spilling would be as large as the sums themselves.
_MIN_SPILL_BYTES = 32 << 20


class ClassSumStrategy(ABC):
    """A way to sum the rows of each class. It creates no file until `executor` or `accumulator_factory` is used."""

    def __init__(self, problem: LabeledMatrix) -> None:
        self.problem = problem
        fits_uint32 = problem.matrix.is_dense_uint8 and problem.class_sizes.max() < 2**32 // 255
        self.dtype = np.dtype(np.uint32 if fits_uint32 else np.float64)
        self.bytes_per_class = problem.matrix.feature_count * self.dtype.itemsize

    @property
    @abstractmethod
    def resident_bytes(self) -> float:
        """The memory that the result retains."""

    @property
    @abstractmethod
    def requirement(self) -> MemoryRequirement:
        """The memory that the pass uses, excluding reads."""

    @property
    def executor(self) -> Executor:
        """The executor that must run the pass."""
        return self.problem.executor

    @property
    @abstractmethod
    def accumulator_factory(self) -> Callable[[], Any]:
        """A function that creates an empty accumulator for the pass."""

    @abstractmethod
    def finalize_sums(self, accumulator: Any, reserved_bytes: float = 0) -> ClassStatistics:
        """Return the class sums from the pass's ``accumulator``, while the caller holds ``reserved_bytes`` more."""

    @property
    def finalize_cost(self) -> CostEstimate:
        """The cost of `finalize_sums`."""
        return CostEstimate(self.resident_bytes)


class InMemoryClassSums(ClassSumStrategy):
    """Each thread accumulates the sums of all classes."""

    @property
    def resident_bytes(self) -> float:
        return self.problem.class_count * (self.bytes_per_class + 8)

    @property
    def requirement(self) -> MemoryRequirement:
        matrix = self.problem.matrix
        # A block is converted to the sum dtype. Its sums are as large again if every row has a different class.
        converted_row_bytes = 2 * matrix.row_bytes if matrix.sparse else self.bytes_per_class
        thread_bytes = self.resident_bytes + 2 * min(self.problem.class_count, 4096) * self.bytes_per_class
        return MemoryRequirement(thread_bytes, converted_row_bytes, batch_size=self.problem.light_batch_size)

    @property
    def accumulator_factory(self) -> Callable[[], ClassSums]:
        return partial(ClassSums.create_empty, self.problem.class_count, self.problem.matrix.feature_count, self.dtype)

    def finalize_sums(self, accumulator: ClassSums, reserved_bytes: float = 0) -> ClassSums:
        return ClassSums(self.problem.class_sizes, accumulator.sums)


class SpilledClassSums(ClassSumStrategy):
    """The pass spills the rows to partitions on disk, which `finalize_sums` reduces one at a time.

    With ``with_between_scatter``, Sb is accumulated while each partition is in memory, which saves reading them again.
    """

    def __init__(self, problem: LabeledMatrix, with_between_scatter: bool) -> None:
        super().__init__(problem)
        self.scatter_dimension = problem.matrix.feature_count if with_between_scatter else 0
        self.scatter_bytes = 8 * self.scatter_dimension**2
        self.partition_bytes = int(max(self.bytes_per_class, problem.executor.budget.spill_partition_bytes))

    @property
    def resident_bytes(self) -> float:
        return 8 * self.problem.class_count + self.scatter_bytes

    @property
    def requirement(self) -> MemoryRequirement:
        # There is one write buffer for rows, and one for sums of consecutive rows.
        return MemoryRequirement(
            thread_bytes=2 * self.partition_bytes + TILE_BYTES,
            row_bytes=8 * self.problem.matrix.feature_count,
            batch_size=self.problem.light_batch_size,
        )

    @property
    def _finalize_requirement(self) -> MemoryRequirement:
        return MemoryRequirement(
            thread_bytes=self.partition_bytes + 3 * (TILE_BYTES + self.scatter_bytes),
            shared_bytes=self.resident_bytes,
            batch_size=1,
        )

    @property
    def finalize_cost(self) -> CostEstimate:
        problem = self.problem
        io_bytes = 2 * (problem.matrix.nbytes + problem.class_count * self.bytes_per_class)
        seconds = io_bytes / READ_RATE + problem.class_count * self.scatter_dimension**2 / 2 / DOUBLE_RATE
        return CostEstimate(self._finalize_requirement.estimate_min_bytes() + (1 << 20), 0, seconds)

    @cached_property
    def _spill_directory(self) -> SpillDirectory:
        return SpillDirectory()

    @cached_property
    def executor(self) -> Executor:
        # The files are deleted when the process exits, so a checkpoint of this pass could not be resumed.
        return replace(self._spill_directory.select_executor(self.problem.executor), checkpoints=None)

    @property
    def accumulator_factory(self) -> Callable[[], SpillWriter]:
        matrix = self.problem.matrix
        class_count = self.problem.class_count
        file_bytes = matrix.source_bytes + matrix.nbytes + class_count * self.bytes_per_class
        partitions = SpillPartitions(
            directory=self._spill_directory.path,
            class_count=class_count,
            classes_per_partition=self.partition_bytes // self.bytes_per_class,
            feature_count=matrix.feature_count,
            sum_dtype=self.dtype,
            fits_page_cache=not is_larger_than_page_cache(file_bytes),
        )
        return partial(SpillWriter, partitions, self.partition_bytes)

    def finalize_sums(self, accumulator: SpillWriter, reserved_bytes: float = 0) -> SpilledClassStatistics:
        accumulator.flush_buffers()
        partitions = accumulator.partitions
        class_sizes = self.problem.class_sizes
        mean = accumulator.row_sum / class_sizes.sum()
        reduce_partition = partial(
            _reduce_partition,
            partitions,
            accumulator.writer_ids,
            accumulator.record_counts,
            class_sizes,
            mean if self.scatter_dimension else None,
        )
        work_items = as_work_items(np.arange(len(partitions))[:, None])
        scatter_factory = partial(SumAccumulator, reduce_partition, (self.scatter_dimension, self.scatter_dimension))
        executor = replace(self.executor.with_reserved_bytes(reserved_bytes), row_counter=RowCounter())
        scatter = executor.reduce_blocks(
            work_items, scatter_factory, self._finalize_requirement, "Summing people"
        ).total
        release_freed_memory()
        return SpilledClassStatistics(
            counts=class_sizes,
            partitions=partitions,
            spill_directory=self._spill_directory,
            overall_mean=mean,
            precomputed_between_scatter=scatter if len(scatter) else None,
            is_readable_by_workers=executor.client is not None,
        )


def _reduce_partition(
    partitions: SpillPartitions,
    writer_ids: Array,
    record_counts: Array,
    class_sizes: Array,
    mean: Array | None,
    _block: Array,
    partition_indices: Array,
) -> Array:
    """Reduce the one partition in ``partition_indices``. Return its term of Sb, or an empty array if no ``mean``."""
    (partition_index,) = partition_indices.tolist()
    sums = partitions.reduce_partition(partition_index, writer_ids, record_counts[partition_index])
    first_class_index = partition_index * partitions.classes_per_partition
    class_sums = ClassSums(class_sizes[first_class_index : first_class_index + len(sums)], sums)
    return np.zeros((0, 0)) if mean is None else class_sums.compute_between_scatter_about(mean)


def can_sum_in_memory(problem: LabeledMatrix) -> bool:
    """Return whether every thread can hold the sums of all classes."""
    max_bytes = max(problem.executor.budget.class_sum_bytes, _MIN_SPILL_BYTES)
    return InMemoryClassSums(problem).resident_bytes <= max_bytes


def select_class_sum_strategy(problem: LabeledMatrix, needs_between: bool = False) -> ClassSumStrategy:
    """Return the strategy that fits the budget. Set ``needs_between`` if the caller will need Sb."""
    if can_sum_in_memory(problem):
        return InMemoryClassSums(problem)
    return SpilledClassSums(problem, needs_between and problem.class_count > problem.matrix.feature_count)


def compute_class_sums(problem: LabeledMatrix, needs_between: bool = False) -> ClassStatistics:
    """Return the row count and sum of each class, in one pass. Set ``needs_between`` if the caller will need Sb."""
    strategy = select_class_sum_strategy(problem, needs_between)
    accumulator = strategy.executor.reduce_blocks(
        problem.matrix, strategy.accumulator_factory, strategy.requirement, "Summing classes", problem.label_indices
    )
    return strategy.finalize_sums(accumulator)


def estimate_class_sums_cost(problem: LabeledMatrix) -> CostEstimate:
    """Return the cost of `compute_class_sums`."""
    strategy = select_class_sum_strategy(problem)
    pass_cost = problem.estimate_pass_cost(strategy.requirement, problem.matrix.nbytes / 4 / SPARSE_RATE)
    return pass_cost.add_stage(strategy.finalize_cost)


def estimate_class_sums_bytes(problem: LabeledMatrix) -> float:
    """Return the memory that the result of `compute_class_sums` retains."""
    return select_class_sum_strategy(problem).resident_bytes


def get_class_mean_matrix(statistics: ClassStatistics) -> LazyMatrix:
    """Return the means of the non-empty classes in class order, as a float64 matrix that is computed on read."""
    return _build_class_matrix(statistics, divisors=statistics.counts)


def get_class_sum_matrix(statistics: ClassStatistics, sign: int = 1) -> LazyMatrix:
    """Return the sums of the non-empty classes times ``sign`` (1 or -1), like `get_class_mean_matrix`."""
    return _build_class_matrix(statistics, divisors=np.broadcast_to(sign, statistics.counts.shape))


def _build_class_matrix(statistics: ClassStatistics, divisors: Array) -> LazyMatrix:
    source = _ClassSumSource(statistics, divisors)
    return LazyMatrix((source,), (statistics.feature_count,), np.dtype(np.float64), sparse=False)


class _ClassSumSource(BlockSource):
    """One row per non-empty class: its sum, divided by its element of ``divisors``."""

    def __init__(self, statistics: ClassStatistics, divisors: Array) -> None:
        self.statistics = statistics  # This reference keeps spilled files alive.
        self.divisors = divisors
        self.class_indices = np.flatnonzero(statistics.counts).astype(np.int32)
        self.row_count = len(self.class_indices)
        self.row_bytes = 8 * statistics.feature_count
        # Workers read shared spill files themselves. In-memory sums are cheaper to use on the driver than to send.
        if isinstance(statistics, SpilledClassStatistics) and statistics.is_readable_by_workers:
            self.get_sums: Callable[[Array], Array] = statistics.partitions.get_sums
        else:
            self.get_sums = statistics.get_sums
            self.driver_only = True

    def make_loader(self, row_slice: slice) -> Callable[[], Array]:
        class_indices = self.class_indices[row_slice]
        return partial(_load_scaled_sums, self.get_sums, class_indices, self.divisors[class_indices].astype(np.int32))


def _load_scaled_sums(get_sums: Callable[[Array], Array], class_indices: Array, divisors: Array) -> Array:
    return get_sums(class_indices) / divisors[:, None]
