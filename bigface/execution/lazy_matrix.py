"""A lazy, row-blocked matrix over any block sources, with row selection and map stages."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from bigface.errors import InputError
from bigface.execution.block_sources import READ_BYTES, BlockSource, DaskSource, MemorySource, ZarrSource
from bigface.execution.partitions import Partition, ReadRequest
from bigface.execution.vector_columns import is_vector_column, stack_vectors
from bigface.linalg.blocks import Array, Block, is_sparse, stack_blocks

# The smallest reads of an in-memory array that are worth a thread, with stages and without.
_MIN_MAPPED_READ_ROWS = 128
_MIN_READ_BYTES = 1 << 20


@dataclass(frozen=True)
class LazyMatrix:
    """Samples that can be read in blocks, selected and mapped. Nothing is read until an executor runs a pass."""

    sources: tuple[BlockSource, ...]
    shape: tuple[int, ...]
    """The shape of one sample. Blocks are always flattened to (n_rows, n_features)."""
    dtype: np.dtype
    sparse: bool
    row_indices: Array | None = None
    """The ascending indices of the selected rows in the concatenated sources, or None for all rows."""
    stages: tuple[Callable[[Block], Block], ...] = ()
    stage_row_bytes: float = 0
    """The memory of the stages' outputs, per row of a block."""
    stage_bytes: float = 0
    """The memory of the stages' operands, per process."""
    stage_thread_bytes: float = 0
    """The memory of the stages' temporaries, per thread."""

    def __len__(self) -> int:
        return self._source_row_count if self.row_indices is None else len(self.row_indices)

    @property
    def feature_count(self) -> int:
        return math.prod(self.shape)

    @property
    def is_dense_uint8(self) -> bool:
        return self.dtype == np.uint8 and not self.sparse

    @property
    def row_bytes(self) -> float:
        """The mean size of a row after the stages."""
        return self._source_row_bytes if self.sparse else self.feature_count * self.dtype.itemsize

    @property
    def nbytes(self) -> float:
        return len(self) * self.row_bytes

    @property
    def source_bytes(self) -> float:
        """The size of the selected rows before the stages."""
        return len(self) * self._source_row_bytes

    @property
    def block_row_bytes(self) -> float:
        """The memory that each row of a block uses between its read and the accumulator."""
        # A block that is assembled from several reads is a copy of them.
        copy_count = 1 if self.in_memory else 2
        return copy_count * self._source_row_bytes + self.stage_row_bytes

    @property
    def _source_row_count(self) -> int:
        return sum(source.row_count for source in self.sources)

    @property
    def _source_row_bytes(self) -> float:
        total_bytes = sum(source.row_count * source.row_bytes for source in self.sources)
        return total_bytes / max(1, self._source_row_count)

    @property
    def in_memory(self) -> bool:
        return all(source.in_memory for source in self.sources)

    @property
    def immutable(self) -> bool:
        """Whether all rows are stored, and will be identical on every read."""
        return all(source.immutable for source in self.sources)

    @property
    def driver_only(self) -> bool:
        """Whether other processes are unable to read some source."""
        return any(source.driver_only for source in self.sources)

    @property
    def is_dask_backed(self) -> bool:
        """Whether Dask has to compute some source."""
        return any(source.is_dask_backed for source in self.sources)

    @property
    def array(self) -> Array | None:
        """The data as (n_rows, n_features) if it is one dense in-memory array with no selection or stage, else None."""
        source, *other_sources = self.sources
        is_transformed = self.stages or self.row_indices is not None
        if other_sources or is_transformed or self.sparse or not isinstance(source, MemorySource):
            return None
        return source.array.reshape(source.row_count, self.feature_count)

    @classmethod
    def from_parts(cls, parts: Sequence["LazyMatrix"]) -> "LazyMatrix":
        """Concatenate the rows of ``parts``, which must have the same shape, dtype and stages."""
        sources = tuple(source for part in parts for source in part.sources)
        row_indices = None
        if any(part.row_indices is not None for part in parts):
            offsets = np.cumsum([0, *(part._source_row_count for part in parts[:-1])])
            part_indices = (np.arange(len(part)) if part.row_indices is None else part.row_indices for part in parts)
            row_indices = np.concatenate(
                [offset + indices for offset, indices in zip(offsets, part_indices, strict=True)]
            )
        return replace(parts[0], sources=sources, row_indices=row_indices)

    def map_blocks(
        self,
        stage: Callable[[Block], Array],
        feature_count: int,
        dtype: DTypeLike,
        operand_bytes: float = 0,
        temporary_bytes: float = 0,
    ) -> "LazyMatrix":
        """Return a matrix that applies ``stage`` to each block as it is read.

        ``stage`` returns a dense block of shape (n_rows, ``feature_count``) and type ``dtype``. ``operand_bytes`` is
        the size of the arrays that it references, and ``temporary_bytes`` that of its temporaries in each thread.
        """
        return replace(
            self,
            shape=(feature_count,),
            dtype=np.dtype(dtype),
            sparse=False,
            stages=(*self.stages, stage),
            stage_row_bytes=self.stage_row_bytes + 2 * feature_count * np.dtype(dtype).itemsize,
            stage_bytes=self.stage_bytes + operand_bytes,
            stage_thread_bytes=max(self.stage_thread_bytes, temporary_bytes),
        )

    def without_stages(self) -> "LazyMatrix":
        """Return the selected rows without stages, only for streaming: its shape and dtype describe just their size."""
        return LazyMatrix(
            self.sources, (math.ceil(self._source_row_bytes),), np.dtype(np.uint8), False, self.row_indices
        )

    def take_rows(self, row_indices: Array) -> "LazyMatrix":
        """Return the rows at ``row_indices``, in that order."""
        source_indices = row_indices if self.row_indices is None else self.row_indices[row_indices]
        if np.all(source_indices[1:] >= source_indices[:-1]):
            return replace(self, row_indices=source_indices)
        return replace(
            self, sources=(_ReorderedSource(replace(self, row_indices=None), source_indices),), row_indices=None
        )

    def plan_reads(self, max_bytes: float, thread_count: int = 1) -> Iterator[ReadRequest]:
        """Yield the reads of one pass, each of at most ``max_bytes`` where the source allows it."""
        if self.in_memory:
            max_bytes = min(max_bytes, self._compute_balanced_read_bytes(max_bytes, thread_count))
        for source, source_slice, selected_rows, row_slice in self._iter_selected_slices(max_bytes):
            loader = source.make_loader(source_slice)
            yield ReadRequest(loader, selected_rows, row_slice, source.compute_prefetch_count(max_bytes))

    def _compute_balanced_read_bytes(self, max_bytes: float, thread_count: int) -> float:
        """Return the read size that divides in-memory rows evenly among the threads, unless there are too few."""
        row_count = self._source_row_count
        row_bytes = self._source_row_bytes
        min_read_count = row_count * row_bytes / max(1, min(max_bytes, READ_BYTES))
        read_count = thread_count * math.ceil(min_read_count / thread_count or 1)
        min_rows_per_read = _MIN_MAPPED_READ_ROWS if self.stages else _MIN_READ_BYTES / max(1, row_bytes)
        return row_bytes * (max(min_rows_per_read, row_count / read_count) + 1)

    def count_loaded_rows(self, max_bytes: float) -> int:
        """Return how many rows one pass loads. For stored rows, that includes the unselected rows of each read."""
        if self.row_indices is None or self.in_memory:
            return len(self)
        source_slices = (source_slice for _, source_slice, _, _ in self._iter_selected_slices(max_bytes))
        return sum(source_slice.stop - source_slice.start for source_slice in source_slices)

    def _iter_selected_slices(self, max_bytes: float) -> Iterator[tuple[BlockSource, slice, Array | None, slice]]:
        """Yield ``(source, source_slice, selected_rows, row_slice)`` for each read that contains a selected row.

        ``selected_rows`` indexes into the read, or is None for all its rows. ``row_slice`` is their slice of ``self``.
        """
        offset = 0
        for source in self.sources:
            for source_slice in source.iter_read_slices(max_bytes):
                row_slice = slice(offset + source_slice.start, offset + source_slice.stop)
                selected_rows = None
                if self.row_indices is not None:
                    selected_rows, row_slice = _intersect_selection(self.row_indices, row_slice)
                if row_slice.start < row_slice.stop:
                    yield source, source_slice, selected_rows, row_slice
            offset += source.row_count

    def estimate_read_bytes(self, max_bytes: float) -> float:
        """Return one thread's peak memory for reading, with reads of at most ``max_bytes``."""
        return max((source.estimate_read_bytes(max_bytes) for source in self.sources), default=0)


def _intersect_selection(row_indices: Array, read_slice: slice) -> tuple[Array | None, slice]:
    """Return the sorted ``row_indices`` within ``read_slice``, relative to its start, and their slice of the array.

    The first value is None if they are exactly the rows of ``read_slice``.
    """
    read_size = read_slice.stop - read_slice.start
    bounds = np.array([read_slice.start, read_slice.stop], row_indices.dtype)
    start, stop = np.searchsorted(row_indices, bounds).tolist()
    selected_rows = (row_indices[start:stop] - read_slice.start).astype(np.min_scalar_type(read_size))
    is_complete = len(selected_rows) == read_size and np.array_equal(selected_rows, np.arange(read_size))
    return None if is_complete else selected_rows, slice(start, stop)


class SupportsLazyMatrix(ABC):
    """An object of a higher layer, such as a face set, that can be read as a `LazyMatrix`."""

    @abstractmethod
    def to_lazy_matrix(self) -> LazyMatrix:
        """Return the samples as a lazy matrix, without reading them."""


class _ReorderedSource(BlockSource):
    """Rows in another order than they are stored. Each read loads every chunk that it touches, so reads are large."""

    def __init__(self, matrix: LazyMatrix, row_indices: Array) -> None:
        assert not matrix.is_dask_backed, "Rows of a Dask array are only selected in ascending order"
        self.matrix = matrix
        self.row_indices = row_indices
        self.row_count = len(row_indices)
        self.chunk_rows = len(row_indices)
        self.row_bytes = matrix._source_row_bytes
        self.overhead_bytes = matrix.estimate_read_bytes(math.inf)
        self.driver_only = matrix.driver_only
        self.immutable = matrix.immutable

    def make_loader(self, row_slice: slice) -> Callable[[], Block]:
        sorted_indices, inverse = np.unique(self.row_indices[row_slice], return_inverse=True)
        reads = list(self.matrix.take_rows(sorted_indices).plan_reads(math.inf))
        return partial(_gather_rows, Partition(reads), inverse)


def _gather_rows(partition: Partition, row_indices: Array) -> Block:
    return stack_blocks(list(partition.load_blocks(())))[row_indices]


def is_lazy(X: Any) -> bool:
    """Return whether ``X`` is a face set, zarr array or Dask array, which must never be loaded whole."""
    return isinstance(X, LazyMatrix | SupportsLazyMatrix) or _get_array_library(X) in ("zarr", "dask")


def _get_array_library(X: Any) -> str:
    """Return the top-level package of a chunked array's class, or "" if ``X`` is not chunked."""
    return type(X).__module__.partition(".")[0] if hasattr(X, "chunks") else ""


def as_lazy_matrix(X: Any) -> LazyMatrix:
    """Validate any supported input and wrap it in a `LazyMatrix`. No other function dispatches on the input type."""
    if isinstance(X, LazyMatrix):
        return X
    if isinstance(X, SupportsLazyMatrix):
        return X.to_lazy_matrix()
    library = _get_array_library(X)
    array = X if library in ("zarr", "dask") else _to_memory_array(X)
    if len(array.shape) < 2:
        raise InputError(
            f"Expected one sample a row (n x d or n x h x w), got shape {array.shape}. "
            "Reshape your data: X[None] makes a batch of one sample."
        )
    if array.dtype.kind not in "buif":
        prefix = "Complex data not supported: expected" if array.dtype.kind == "c" else "Expected"
        raise InputError(f"{prefix} real numbers, got values of type {array.dtype}.")
    if 0 in array.shape[1:]:
        raise InputError(f"Found 0 feature(s) (shape={array.shape}) while a minimum of 1 is required.")
    if library == "dask":
        source = DaskSource(array)
        return LazyMatrix((source,), source.array.shape[1:], array.dtype, is_sparse(array._meta))
    source_class = ZarrSource if library == "zarr" else MemorySource
    return LazyMatrix((source_class(array),), tuple(array.shape[1:]), np.dtype(array.dtype), is_sparse(array))


def _to_memory_array(X: Any) -> Block:
    """Convert an array-like to a NumPy or CSR array. A column with a vector in each cell is stacked."""
    if is_sparse(X):
        from scipy import sparse

        return sparse.csr_array(X)
    if isinstance(X, str) or hasattr(X, "__fspath__"):
        raise InputError(f"Expected an array or a FaceSet, got the path {X}. Open it with FaceSet.open.")
    if isinstance(X, list | tuple):
        shapes = {np.shape(sample) for sample in X}
        if len(shapes) > 1:
            raise InputError(f"The samples have different shapes: {sorted(shapes)[:3]}. Resize them to one shape.")
    array = np.asarray(X)
    if is_vector_column(array):
        array = stack_vectors(array.reshape(-1).tolist())
    return array.astype(np.float64) if array.dtype == object else array


def as_work_items(array: Array) -> LazyMatrix:
    """Wrap small rows that each represent much work, in up to 256 reads, so that even a few use all the threads."""
    source = MemorySource(array, max_rows_per_read=math.ceil(len(array) / 256))
    return LazyMatrix((source,), array.shape[1:], array.dtype, sparse=False)


def require_shape(sample_shape: tuple[int, ...], trained_shape: tuple[int, ...], model_name: str) -> None:
    """Raise `InputError` unless ``sample_shape`` matches ``trained_shape``. Either one may be flattened."""
    feature_count = math.prod(sample_shape)
    expected_count = math.prod(trained_shape)
    if feature_count != expected_count:
        problem = f"X has {feature_count} features, but {model_name} is expecting {expected_count} features as input"
    elif sample_shape != trained_shape and min(len(sample_shape), len(trained_shape)) > 1:
        problem = f"X has its axes in another order than {model_name} is expecting"
    else:
        return
    raise InputError(
        f"{problem}: the samples have shape {sample_shape} and it was trained on {trained_shape}. Resize them to match."
    )
