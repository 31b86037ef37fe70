"""Passes over a lazy matrix, on local threads or on the active Dask cluster."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from bigface import progress
from bigface.execution import tasks
from bigface.execution.block_sources import MemorySource
from bigface.execution.budget import Memory, MemoryBudget, MemoryRequirement, require_worker_memory
from bigface.execution.checkpoints import CheckpointStore, compute_pass_key, reduce_with_checkpoints
from bigface.execution.cluster import get_active_client, list_workers, require_workers
from bigface.execution.lazy_matrix import LazyMatrix
from bigface.execution.machine import get_cpu_limit
from bigface.execution.parallel_map import map_in_order
from bigface.execution.partition_tasks import ChunkReader, PartitionReader, PartitionReducer
from bigface.execution.partitions import Partition, ReadRequest
from bigface.linalg.accumulators import S
from bigface.linalg.blocks import Array, Block, iter_slices, stack_blocks

if TYPE_CHECKING:
    from distributed import Client

T = TypeVar("T")
R = TypeVar("R")

_MAX_TASK_OUTPUT_BYTES = 32 << 20
_MAX_UNPLANNED_ROW_COUNT = 8
_MAX_LABEL_BYTES_PER_GRAPH = 8 << 20


@dataclass
class RowCounter:
    """The number of rows that an executor has loaded, from which estimators compute ``n_passes_``."""

    row_count: int = 0


@dataclass(frozen=True)
class Executor:
    """Runs passes over lazy matrices within a memory budget, and counts the rows that they load."""

    budget: MemoryBudget
    client: "Client | None" = None
    row_counter: RowCounter = field(default_factory=RowCounter)
    checkpoints: CheckpointStore | None = None

    @classmethod
    def from_memory_limit(cls, memory: Memory = None) -> "Executor":
        """Create an executor on the active Dask client, if any, with a budget of ``memory`` per process."""
        client = get_active_client()
        workers = list_workers(client) if client else []
        require_worker_memory(workers)
        return cls(MemoryBudget.from_limit(memory, workers), client)

    def to_driver_only(self) -> "Executor":
        """Return an executor on local threads, for arrays that this process holds. It has a separate row counter."""
        return Executor(replace(self.budget, thread_count=get_cpu_limit()))

    def select_for_data(self, matrix: LazyMatrix) -> "Executor":
        """Return the executor for a cheap pass over ``matrix``. An in-memory array is not worth sending to workers."""
        return self.to_driver_only() if matrix.in_memory else self

    def with_reserved_bytes(self, reserved_bytes: float) -> "Executor":
        """Return a copy whose budget excludes ``reserved_bytes`` more, which the caller holds."""
        return replace(self, budget=self.budget.with_reserved_bytes(reserved_bytes))

    def add_read_requirement(self, matrix: LazyMatrix, requirement: MemoryRequirement) -> MemoryRequirement:
        """Return ``requirement`` plus the memory for reading ``matrix`` and applying its stages."""
        read_bytes = self.budget.read_bytes
        thread_bytes = requirement.thread_bytes + matrix.stage_thread_bytes + matrix.estimate_read_bytes(read_bytes)
        if matrix.is_dask_backed:
            # A task receives all its blocks at once, so there are many tasks, whose partial results await merging.
            thread_bytes += requirement.thread_bytes * math.log2(self._compute_min_task_count(matrix)) + read_bytes
        return MemoryRequirement(
            thread_bytes=thread_bytes,
            row_bytes=requirement.row_bytes + matrix.block_row_bytes,
            shared_bytes=requirement.shared_bytes + matrix.stage_bytes,
            batch_size=max(1, min(requirement.batch_size, len(matrix))),
        )

    def reduce_blocks(
        self,
        matrix: LazyMatrix,
        accumulator_factory: Callable[[], S],
        requirement: MemoryRequirement,
        description: str,
        label_indices: Array | None = None,
    ) -> S:
        """Add every row of ``matrix`` to an accumulator, in one parallel pass.

        If the executor has ``checkpoints``, a pass over an immutable matrix is checkpointed, provided that the budget
        has room for the running total.

        Parameters
        ----------
        matrix : LazyMatrix
            The rows to accumulate.
        accumulator_factory : callable
            Creates an empty accumulator. Each task fills one, and they are merged in row order.
        requirement : MemoryRequirement
            The memory that an accumulator uses, excluding reads.
        description : str
            The name of the pass in the progress display and in a `BudgetError`.
        label_indices : ndarray of shape (n_rows,), optional
            The class index that is passed to the accumulator with each row. The default is the row's index.

        Returns
        -------
        Accumulator
            The merged accumulator.
        """
        self.budget.trim_heap()
        pass_requirement = self.add_read_requirement(matrix, requirement)
        total_bytes = requirement.thread_bytes
        can_hold_total = self.budget.can_fit(pass_requirement.estimate_min_bytes() + total_bytes)
        checkpoints = self.checkpoints if matrix.immutable and len(matrix) and can_hold_total else None
        budget = self.budget.with_reserved_bytes(total_bytes if checkpoints else 0)
        thread_count, batch_size = budget.plan_threads_and_batch_size(pass_requirement, description)
        with tasks.make_progress_reporter(description, len(matrix), self._select_client(matrix)) as advance:
            reducer = PartitionReducer(accumulator_factory, matrix.stages, batch_size, advance)

            def reduce_slice(row_slice: slice) -> S:
                submatrix = matrix.take_rows(np.arange(row_slice.start, row_slice.stop))
                slice_labels = None if label_indices is None else label_indices[row_slice]
                slice_reducer = replace(reducer, row_offset=row_slice.start)
                return self._run_reduction(slice_reducer, thread_count, submatrix, slice_labels)

            if checkpoints:
                source_sizes = [(source.row_count, source.row_bytes) for source in matrix.sources]
                operands = (source_sizes, matrix.stages, accumulator_factory)
                key = compute_pass_key(operands, matrix.row_indices, label_indices)
                return reduce_with_checkpoints(checkpoints, key, len(matrix), accumulator_factory, reduce_slice)
            if (
                label_indices is not None
                and label_indices.nbytes > _MAX_LABEL_BYTES_PER_GRAPH
                and self._select_client(matrix)
            ):
                # The labels are embedded in the graph, of which the driver holds several copies, so split the pass.
                row_slices = iter_slices(len(matrix), _MAX_LABEL_BYTES_PER_GRAPH // label_indices.itemsize)
                return reduce(_merge_into_first, map(reduce_slice, row_slices))
            return self._run_reduction(reducer, thread_count, matrix, label_indices)

    def _run_reduction(
        self, reducer: PartitionReducer[S], thread_count: int, matrix: LazyMatrix, label_indices: Array | None
    ) -> S:
        """Apply ``reducer`` to each partition of ``matrix`` in one task graph, and merge the results."""
        client = self._select_client(matrix)
        reads = list(matrix.plan_reads(self.budget.read_bytes, thread_count))
        # The number of partial results, and thus the network traffic, scales with the threads and not with the rows.
        task_count = max(thread_count * _count_workers(client), self._compute_min_task_count(matrix))
        read_groups = tasks.split_reads(reads, task_count)
        self.row_counter.row_count += matrix.count_loaded_rows(self.budget.read_bytes)
        if not reads:
            return reducer.accumulator_factory()
        if _can_run_inline(matrix, read_groups, client):
            return reducer(Partition(reads), label_indices)
        if client:
            compute_state = tasks.wrap_shared_operand(reducer.compute_state)
            state_tasks = tasks.build_tasks(compute_state, read_groups, label_indices, client)
            root_task = tasks.build_merge_tree(state_tasks, tasks.wrap_shared_operand(reducer.merge_states))
            return reducer.accumulator_factory().merge(tasks.compute_on_cluster([root_task], client)[0])
        accumulator_tasks = tasks.build_tasks(tasks.wrap_shared_operand(reducer), read_groups, label_indices)
        root_task = tasks.build_merge_tree(accumulator_tasks, _merge_into_first)
        return self._compute_tasks([root_task], None, min(thread_count, len(read_groups)))[0]

    def iter_blocks(self, matrix: LazyMatrix, description: str | None) -> Iterator[Block]:
        """Yield the rows of ``matrix`` in order, in blocks of any size. With no ``description``, show no progress."""
        if matrix.in_memory and 0 < len(matrix) <= _MAX_UNPLANNED_ROW_COUNT:
            # Planning a pass would take longer than identifying one image does.
            self.row_counter.row_count += len(matrix)
            reader = PartitionReader(matrix.stages, _MAX_UNPLANNED_ROW_COUNT, progress.discard_progress)
            yield from reader(Partition(list(matrix.plan_reads(math.inf))), None)
        elif self._has_oversized_map_output(matrix):
            yield from self._iter_blocks_mapped_locally(matrix, description)
        else:
            yield from self._iter_blocks_in_parallel(matrix, description)

    def _iter_blocks_mapped_locally(self, matrix: LazyMatrix, description: str | None) -> Iterator[Block]:
        """Read ``matrix`` without its stages, and apply them to each block in smaller batches on the driver."""
        unmapped_matrix = matrix.without_stages()
        reading_bytes = self.estimate_streaming_bytes(unmapped_matrix)
        read_executor = replace(self, budget=replace(self.budget, thread_count=1))
        map_executor = self.to_driver_only().with_reserved_bytes(reading_bytes)
        for block in read_executor.iter_blocks(unmapped_matrix, description):
            block_matrix = replace(matrix, sources=(MemorySource(block),), row_indices=None)
            yield from map_executor.iter_blocks(block_matrix, None)

    def _iter_blocks_in_parallel(self, matrix: LazyMatrix, description: str | None) -> Iterator[Block]:
        """Read and map ``matrix`` in batches of tasks, each batch small enough for its results to fit the budget."""
        self.budget.trim_heap()
        output_bytes = self._task_output_bytes
        requirement = self._compute_streaming_requirement(matrix)
        thread_count, batch_size = self.budget.plan_threads_and_batch_size(requirement, description or "Reading")
        # In-memory rows would only make a round trip to the cluster.
        client = None if matrix.in_memory else self._select_client(matrix)
        # Each task returns about `output_bytes`, however much the stages enlarge a row.
        input_fraction = min(1, matrix.source_bytes / max(1, matrix.nbytes))
        reads = list(matrix.plan_reads(output_bytes * input_fraction, thread_count))
        min_task_count = max(
            thread_count * _count_workers(client),
            math.ceil(matrix.nbytes / output_bytes),
            self._compute_min_task_count(matrix),
        )
        read_groups = tasks.split_reads(reads, math.ceil(min_task_count / thread_count) * thread_count)
        tasks_per_batch = max(thread_count, int(self.budget.result_bytes // output_bytes)) if client else thread_count
        self.row_counter.row_count += matrix.count_loaded_rows(self.budget.read_bytes)
        with tasks.make_progress_reporter(description, len(matrix), client) as advance:
            reader = PartitionReader(matrix.stages, batch_size, advance)
            for task_slice in iter_slices(len(read_groups), tasks_per_batch):
                if _can_run_inline(matrix, read_groups, client):
                    results = [reader(Partition(reads), None)]
                else:
                    shared_reader = tasks.wrap_shared_operand(reader)
                    task_batch = tasks.build_tasks(shared_reader, read_groups[task_slice], client=client)
                    results = self._compute_tasks(task_batch, client, min(thread_count, len(task_batch)))
                while results:
                    yield from results.pop(0)

    def estimate_streaming_bytes(self, matrix: LazyMatrix) -> float:
        """Return the minimum memory in which `iter_blocks` can stream ``matrix``."""
        if self._has_oversized_map_output(matrix):
            output_requirement = MemoryRequirement(thread_bytes=3 * self._task_output_bytes)
            mapping_bytes = self.add_read_requirement(matrix, output_requirement).estimate_min_bytes()
            return self.estimate_streaming_bytes(matrix.without_stages()) + mapping_bytes
        return self._compute_streaming_requirement(matrix).estimate_min_bytes()

    def load_array(self, matrix: LazyMatrix, description: str) -> Block:
        """Load all of ``matrix``, as shape (n_rows, n_features). The caller must have checked that it fits."""
        if matrix.sparse:
            from scipy import sparse

            blocks = list(self.iter_blocks(matrix, description))
            return stack_blocks(blocks or [sparse.csr_array((0, matrix.feature_count), dtype=matrix.dtype)])
        array = np.empty((len(matrix), matrix.feature_count), matrix.dtype)
        start = 0
        for block in self.iter_blocks(matrix, description):
            array[start : start + len(block)] = block
            start += len(block)
        return array

    def map_partitions(
        self,
        function: Callable[[T], R],
        partitions: Iterable[T],
        *,
        get_partition_bytes: Callable[[T], int] | None = None,
        process_count: int = 0,
        max_threads: int | None = None,
    ) -> Iterator[R]:
        """Run ``function`` on each partition, on threads or on the cluster, and yield the results in order.

        Only the results return to the driver, so ``function`` can write its output from the worker. The number and
        the total size of the partitions in flight are bounded, so ``partitions`` may be a stream of any length.

        Parameters
        ----------
        function : callable
            Maps a partition to its result. It must be picklable to run on a cluster or in processes.
        partitions : iterable
            The units of work, which are consumed lazily.
        get_partition_bytes : callable, optional
            Returns the bytes that a partition occupies on the driver. Their sum is limited to ``budget.queue_bytes``.
        process_count : int, default 0
            Without a cluster, a long stream switches from threads to this many processes, if it is above 1.
        max_threads : int, optional
            The maximum number of concurrent calls in one process, for a ``function`` that needs much memory.

        Returns
        -------
        iterator
            ``function(partition)`` for each partition.
        """
        return map_in_order(
            function, partitions, self.client, self.budget, get_partition_bytes, process_count, max_threads
        )

    @property
    def _task_output_bytes(self) -> float:
        return min(self.budget.read_bytes, _MAX_TASK_OUTPUT_BYTES)

    def _compute_streaming_requirement(self, matrix: LazyMatrix) -> MemoryRequirement:
        # A task returns about `_task_output_bytes`, but never less than the mapped output of one read.
        largest_output_bytes = max(self._task_output_bytes, _estimate_mapped_read_bytes(matrix))
        thread_bytes = 2 * self._task_output_bytes + largest_output_bytes
        return self.add_read_requirement(matrix, MemoryRequirement(thread_bytes=thread_bytes))

    def _has_oversized_map_output(self, matrix: LazyMatrix) -> bool:
        """Return whether the stages expand one read beyond twice the read budget, so that it is mapped in parts."""
        return _estimate_mapped_read_bytes(matrix) > 2 * self.budget.read_bytes

    def _compute_min_task_count(self, matrix: LazyMatrix) -> int:
        """Return the number of tasks that keeps the Dask-computed inputs of each within the read budget."""
        return max(1, math.ceil(matrix.source_bytes / self.budget.read_bytes)) if matrix.is_dask_backed else 1

    def _select_client(self, matrix: LazyMatrix) -> "Client | None":
        """Return the client if its workers can read ``matrix``, and otherwise None."""
        return self.client if self.client and not matrix.driver_only else None

    def _compute_tasks(self, task_batch: list[Any], client: "Client | None", thread_count: int) -> list[Any]:
        if client:
            return tasks.compute_on_cluster(task_batch, client)
        return tasks.compute_locally(task_batch, thread_count, self.budget.thread_count)


def to_dask(matrix: LazyMatrix) -> Any:
    """Return ``matrix`` as a lazy Dask array of shape (n_rows, *matrix.shape), with one chunk per read."""
    import dask.array as da

    reads = list(matrix.plan_reads(_MAX_TASK_OUTPUT_BYTES))
    if not reads:
        return da.empty((0, *matrix.shape), dtype=matrix.dtype)
    for source in matrix.sources:
        _ = source.driver_only  # Run the check of the workers' access now. A loader's pickle uses the cached result.
    meta: Block = np.empty((0,) * (1 + len(matrix.shape)), matrix.dtype)
    if matrix.sparse:
        from scipy import sparse

        meta = sparse.csr_array(meta)
    shared_reader = tasks.wrap_shared_operand(ChunkReader(matrix.stages, matrix.shape))
    chunk_tasks = tasks.build_tasks(shared_reader, [[read] for read in reads])
    chunk_shapes = [(read.row_slice.stop - read.row_slice.start, *matrix.shape) for read in reads]
    chunks = [da.from_delayed(task, shape, meta=meta) for task, shape in zip(chunk_tasks, chunk_shapes, strict=True)]
    return da.concatenate(chunks)


def _estimate_mapped_read_bytes(matrix: LazyMatrix) -> float:
    """Return the size of the smallest possible read after the stages. It is 0 without stages, or in memory."""
    if not matrix.stages or matrix.in_memory:
        return 0
    min_rows_per_read = max(source.compute_rows_per_read(1) for source in matrix.sources)
    return min(len(matrix), min_rows_per_read) * matrix.row_bytes


def _can_run_inline(matrix: LazyMatrix, read_groups: list[list[ReadRequest]], client: "Client | None") -> bool:
    """Return whether the pass is a single local call, which needs no task graph."""
    return not client and len(read_groups) == 1 and not matrix.is_dask_backed


def _count_workers(client: "Client | None") -> int:
    """Return the number of worker processes, after waiting for one and checking their memory. Without a client, 1."""
    if not client:
        return 1
    workers = require_workers(client)
    require_worker_memory(workers)  # An adaptive cluster may have had no workers when the executor was created.
    return len(workers)


def _merge_into_first(first: S, second: S) -> S:
    return first.merge(second.get_state())
