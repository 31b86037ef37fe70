"""External aggregation of class sums, for more classes than the memory budget can hold sums for.

The classes are range-partitioned by index. One pass appends each row to its partition's files, and then each partition
is reduced separately. The time is therefore linear in the rows, in any row order.
"""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from bigface.execution.spill_directory import SpillDirectory, translate_spill_errors
from bigface.linalg.accumulators import AccumulatorState
from bigface.linalg.blocks import Array, Block, iter_slices, iter_tile_slices, to_dense
from bigface.linalg.class_statistics import ClassStatistics, ClassSums
from bigface.linalg.products import sum_groups
from bigface.storage.local import drop_from_page_cache


@dataclass(frozen=True)
class SpillPartitions:
    """The file layout of one aggregation. It is small, and is sent to the workers."""

    directory: Path
    class_count: int
    classes_per_partition: int
    feature_count: int
    sum_dtype: np.dtype
    fits_page_cache: bool
    """Whether the records fit in the page cache. If not, they are evicted as they are written."""

    def __len__(self) -> int:
        return -(-self.class_count // self.classes_per_partition)

    def get_record_dtype(self, value_dtype: Any) -> np.dtype:
        """Return the structured dtype of a spilled record: a class index, and one row or sum of rows."""
        return np.dtype([("label_index", np.int32), ("values", value_dtype, (self.feature_count,))], align=True)

    def append_records(self, partition_index: int, writer_id: int, records: Array) -> None:
        """Append ``records`` to the file ``<partition_index>/<writer_id>.<value dtype>``."""
        partition_directory = self.directory / str(partition_index)
        file_name = f"{writer_id}.{records['values'].dtype.name}"
        with translate_spill_errors(self.directory):
            partition_directory.mkdir(exist_ok=True)
            with (partition_directory / file_name).open("ab") as file:
                file.write(records.view(np.uint8).data)
                if not self.fits_page_cache:
                    drop_from_page_cache(file)

    def reduce_partition(self, partition_index: int, writer_ids: Array, expected_record_count: int) -> Array:
        """Replace a partition's records with its class sums, and return them as (n_partition_classes, n_features).

        The call is idempotent, since a cluster may run a task again.
        """
        sums_path = self._get_sums_path(partition_index)
        with translate_spill_errors(self.directory):
            if sums_path.exists():
                return np.load(sums_path)
            first_class_index = partition_index * self.classes_per_partition
            class_count = min(self.classes_per_partition, self.class_count - first_class_index)
            class_sums = ClassSums.create_empty(class_count, self.feature_count, self.sum_dtype)
            # A lost task may have left files too. Its writer is not in `writer_ids`, so they are ignored.
            record_paths = [
                path
                for writer_id in writer_ids.tolist()
                for path in sorted(self.directory.glob(f"{partition_index}/{writer_id}.*"))
            ]
            record_count = 0
            for path in record_paths:
                for records in self._iter_record_batches(path):
                    class_sums.add(records["values"], records["label_index"] - first_class_index)
                    record_count += len(records)
            if record_count != expected_record_count:
                raise FileNotFoundError("some were deleted while they were in use")
            temporary_path = self.directory / f"{secrets.token_hex(8)}.npy"
            np.save(temporary_path, class_sums.sums)
            temporary_path.replace(sums_path)
            for path in record_paths:
                path.unlink(missing_ok=True)
        return class_sums.sums

    def _iter_record_batches(self, path: Path) -> Iterator[Array]:
        record_dtype = self.get_record_dtype(path.suffix[1:])
        with path.open("rb") as file:
            record_count = path.stat().st_size // record_dtype.itemsize
            for batch in iter_tile_slices(record_count, 2 * self.feature_count):
                yield np.fromfile(file, record_dtype, batch.stop - batch.start)

    def get_sums(self, class_indices: Array) -> Array:
        """Read the sums of ``class_indices`` from reduced partitions, as (len(class_indices), n_features)."""
        partition_indices, offsets = np.divmod(class_indices, self.classes_per_partition)
        sums = np.empty((len(class_indices), self.feature_count), self.sum_dtype)
        with translate_spill_errors(self.directory):
            for partition_index in np.unique(partition_indices).tolist():
                partition_mask = partition_indices == partition_index
                sums_path = self._get_sums_path(partition_index)
                sums[partition_mask] = np.load(sums_path, mmap_mode="r")[offsets[partition_mask]]
        return sums

    def _get_sums_path(self, partition_index: int) -> Path:
        return self.directory / f"sums-{partition_index}.npy"


class SpillWriter:
    """An accumulator that appends rows to their spill partitions. Its state has the writers and counts, not rows."""

    def __init__(self, partitions: SpillPartitions, write_buffer_bytes: int) -> None:
        self.partitions = partitions
        self.write_buffer_bytes = write_buffer_bytes
        self.writer_id = secrets.randbits(63)
        self.writer_ids = np.zeros(0, np.int64)
        """The writers that have files, among this one and those merged into it."""
        self.record_counts = np.zeros(len(partitions), np.int64)
        """The number of records written to each partition."""
        self.row_count = 0
        self.row_sum = np.zeros(partitions.feature_count)
        self._buffers: dict[np.dtype, tuple[Array, int]] = {}
        """For each record dtype, the write buffer and the number of records in it."""

    def add(self, block: Block, label_indices: Array, _row_indices: Array) -> None:
        """Buffer the rows of ``block`` as records, writing out each buffer that fills up."""
        sum_dtype = self.partitions.sum_dtype
        self.row_count += len(label_indices)
        run_start_mask = np.append(True, label_indices[1:] != label_indices[:-1])
        # Where the rows of a class are consecutive, the sums of these runs may be smaller than the rows.
        if np.count_nonzero(run_start_mask) * sum_dtype.itemsize < len(label_indices) * block.dtype.itemsize:
            label_indices = label_indices[run_start_mask]
            block = sum_groups(block, np.cumsum(run_start_mask) - 1, len(label_indices), sum_dtype)
        block = to_dense(block)
        self.row_sum += block.sum(axis=0, dtype=np.float64)
        record_dtype = self.partitions.get_record_dtype(block.dtype.name)
        capacity = max(1, self.write_buffer_bytes // record_dtype.itemsize)
        for row_slice in iter_slices(len(block), capacity):
            buffer, buffered_count = self._buffers.get(record_dtype) or (np.empty(capacity, record_dtype), 0)
            new_count = row_slice.stop - row_slice.start
            if buffered_count + new_count > capacity:
                self._write_records(buffer[:buffered_count])
                buffered_count = 0
            new_records = buffer[buffered_count : buffered_count + new_count]
            new_records["label_index"] = label_indices[row_slice]
            new_records["values"] = block[row_slice]
            self._buffers[record_dtype] = (buffer, buffered_count + new_count)

    def _write_records(self, records: Array) -> None:
        """Append each of ``records`` to the file of its partition."""
        partitions = self.partitions
        index_dtype = np.min_scalar_type(len(partitions))
        partition_indices = (records["label_index"] // partitions.classes_per_partition).astype(index_dtype)
        order = np.argsort(partition_indices, kind="stable")
        record_counts = np.bincount(partition_indices, minlength=len(partitions))
        for partition_index, record_indices in enumerate(np.split(order, np.cumsum(record_counts)[:-1])):
            for batch in iter_tile_slices(len(record_indices), partitions.feature_count):
                partitions.append_records(partition_index, self.writer_id, records.take(record_indices[batch]))
        self.record_counts += record_counts
        if self.writer_id not in self.writer_ids:
            self.writer_ids = np.append(self.writer_ids, self.writer_id)

    def flush_buffers(self) -> None:
        """Write all buffered records, and release the buffers."""
        while self._buffers:
            _, (buffer, buffered_count) = self._buffers.popitem()
            self._write_records(buffer[:buffered_count])

    def compute_mean(self) -> Array:
        return self.row_sum / self.row_count

    def get_state(self) -> AccumulatorState:
        self.flush_buffers()
        return {
            "writers": self.writer_ids,
            "records": self.record_counts,
            "count": np.array([self.row_count]),
            "total": self.row_sum,
        }

    def merge(self, state: AccumulatorState) -> Self:
        self.flush_buffers()
        self.writer_ids = np.append(self.writer_ids, state["writers"])
        self.record_counts += state["records"]
        self.row_count += int(state["count"][0])
        self.row_sum += state["total"]
        return self


@dataclass(eq=False)
class SpilledClassStatistics(ClassStatistics):
    """Class sums in temporary files, which have the lifetime of this object."""

    counts: Array
    partitions: SpillPartitions
    spill_directory: SpillDirectory
    overall_mean: Array
    precomputed_between_scatter: Array | None
    is_readable_by_workers: bool
    """Whether a cluster's workers wrote the files, and can therefore read them."""

    def __post_init__(self) -> None:
        self.feature_count = self.partitions.feature_count

    def get_sums(self, class_indices: Array) -> Array:
        return self.partitions.get_sums(class_indices)

    def compute_mean(self) -> Array:
        return self.overall_mean

    def compute_between_scatter(self) -> Array:
        if self.precomputed_between_scatter is None:
            return super().compute_between_scatter()
        return self.precomputed_between_scatter.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled estimator may outlive the files, so the pickle contains the sums.
        return ClassSums, (self.counts, self.get_sums(np.arange(len(self.counts))))
