"""Block sources for in-memory, zarr and Dask arrays. Other packages add sources for segments and files."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np

from bigface.caching import cached_property
from bigface.errors import ClusterError
from bigface.execution.cluster import get_active_client
from bigface.execution.machine import get_memory_limit
from bigface.execution.zarr_access import ArrayFingerprint, ZarrAccess, find_zarr_arrays, verify_fingerprints
from bigface.linalg.blocks import Array, Block, get_block_bytes, is_sparse, iter_slices
from bigface.storage.segments import READ_BYTES

DISK_PREFETCH_COUNT = 2
NETWORK_PREFETCH_COUNT = 8
_ZARR_CONCURRENT_CHUNK_COUNT = 10


class BlockSource(ABC):
    """Rows that can be read one slice at a time. In its methods, ``max_bytes`` is the budget for one read."""

    row_count: int
    row_bytes: float
    """The mean size of a loaded row."""
    chunk_rows: int = 1
    """Reads are most efficient when aligned to multiples of this row count."""
    overhead_bytes: float = 0
    """The bytes that a read uses in addition to the rows that it returns."""
    max_prefetch_count: int = 0
    """The number of reads in flight that hides the latency of one."""
    in_memory: bool = False
    driver_only: bool = False
    """Whether other processes are unable to read it."""
    immutable: bool = False
    is_dask_backed: bool = False
    """Whether its loaders are Dask ``Delayed`` objects."""

    @abstractmethod
    def make_loader(self, row_slice: slice) -> Any:
        """Return a small picklable function that loads the rows in ``row_slice``."""

    def compute_rows_per_read(self, max_bytes: float) -> int:
        """Return the row count of one read: whole chunks, unless a large chunk exceeds ``max_bytes``."""
        chunk_bytes = self.chunk_rows * self.row_bytes
        if chunk_bytes > max(max_bytes, READ_BYTES * 2):
            return max(1, int(max_bytes // self.row_bytes))
        chunks_per_read = max(1, int(min(READ_BYTES, max_bytes) // max(1, chunk_bytes)))
        return self.chunk_rows * chunks_per_read

    def iter_read_slices(self, max_bytes: float) -> Iterator[slice]:
        """Yield the row slice of each read of a full pass."""
        return iter_slices(self.row_count, self.compute_rows_per_read(max_bytes))

    def compute_prefetch_count(self, max_bytes: float) -> int:
        """Return how many reads may be prefetched within ``max_bytes``."""
        in_flight_bytes = self._estimate_block_bytes(max_bytes) + self.overhead_bytes
        return int(min(self.max_prefetch_count, max_bytes / max(1, in_flight_bytes)))

    def estimate_read_bytes(self, max_bytes: float) -> float:
        """Return the peak memory of reading: the block in use, plus the reads in flight."""
        block_bytes = self._estimate_block_bytes(max_bytes)
        in_flight_count = 1 + self.compute_prefetch_count(max_bytes)
        return block_bytes + in_flight_count * (block_bytes + self.overhead_bytes)

    def _estimate_block_bytes(self, max_bytes: float) -> float:
        return min(self.row_count, self.compute_rows_per_read(max_bytes)) * self.row_bytes


class MemorySource(BlockSource):
    """A dense or sparse array in this process."""

    in_memory = True

    def __init__(self, array: Block, max_rows_per_read: int = 1 << 16) -> None:
        self.array = array
        self.max_rows_per_read = max_rows_per_read
        self.row_count = array.shape[0]
        self.row_bytes = max(1, get_block_bytes(array) / max(1, self.row_count))

    def compute_rows_per_read(self, max_bytes: float) -> int:
        return min(self.max_rows_per_read, super().compute_rows_per_read(max_bytes))

    def make_loader(self, row_slice: slice) -> Callable[[], Block]:
        return _MemoryLoader(self.array, row_slice)


class _MemoryLoader:
    """Loads a row slice of an in-memory array. Its pickle contains only those rows."""

    def __init__(self, array: Block, row_slice: slice = slice(None)) -> None:
        self.array = array
        self.row_slice = row_slice

    def __call__(self) -> Block:
        return self.array[self.row_slice]

    def __reduce__(self) -> tuple[Any, ...]:
        return _MemoryLoader, (self(),)


class ZarrSource(BlockSource):
    """A user's zarr array, with any chunk layout."""

    def __init__(self, array: Any) -> None:
        from zarr.storage import LocalStore, MemoryStore

        self.array = array
        self.row_count = array.shape[0]
        self.row_bytes = math.prod(array.shape[1:]) * array.dtype.itemsize
        self.chunk_rows = array.chunks[0]
        sample_axes = zip(array.shape[1:], array.chunks[1:], strict=True)
        chunks_per_row = math.prod(math.ceil(length / chunk_length) for length, chunk_length in sample_axes)
        chunk_bytes = math.prod(array.chunks) * array.dtype.itemsize
        # zarr decodes several chunks concurrently, and holds each in both encoded and decoded form.
        self.overhead_bytes = 2 * chunk_bytes * min(chunks_per_row, _ZARR_CONCURRENT_CHUNK_COUNT)
        is_local = isinstance(array.store, LocalStore | MemoryStore)
        self.max_prefetch_count = DISK_PREFETCH_COUNT if is_local else NETWORK_PREFETCH_COUNT
        self.access = ZarrAccess([array])

    @property
    def driver_only(self) -> bool:  # type: ignore[override]
        client = get_active_client()
        return not (self.access.is_readable_by(client) if client else self.access.is_shareable)

    def make_loader(self, row_slice: slice) -> Callable[[], Block]:
        return _ZarrLoader(self, row_slice)


class _ZarrLoader:
    """Loads a row slice of a zarr array. Its pickle has no credentials, and never reads a missing array as zeros."""

    def __init__(self, source: ZarrSource, row_slice: slice) -> None:
        self.source = source
        self.row_slice = row_slice

    def __call__(self) -> Block:
        return self.source.array[self.row_slice]

    def __reduce__(self) -> tuple[Any, ...]:
        source = self.source
        # Dask pickles a graph while it holds a lock that the client's event loop needs, so calling the client here,
        # as `source.driver_only` may, could deadlock.
        if source.access.may_send_to_workers:
            # A worker may join after the others were checked, so each task verifies the array too.
            return partial, (_read_verified, source.access.fingerprints, source.array, self.row_slice)
        # No pass sends a driver-only source to workers, but a user may compute a lazy result on a cluster.
        if source.row_count * source.row_bytes > get_memory_limit() / 8:
            raise ClusterError(
                "Workers cannot read this zarr array, and it is too large to send to them. "
                "Compute the result on the driver, with scheduler='threads'."
            )
        return _MemoryLoader, (self(),)


def _read_verified(fingerprints: list[ArrayFingerprint], array: Any, row_slice: slice) -> Array:
    verify_fingerprints(fingerprints)
    return array[row_slice]


class DaskSource(BlockSource):
    """A Dask array, dense or sparse. Its reads are aligned to its row chunks."""

    is_dask_backed = True

    def __init__(self, array: Any) -> None:
        self.array = array
        if math.isnan(array.size):
            with self._select_scheduler():
                self.array = array.copy().compute_chunk_sizes()
        self.row_count = self.array.shape[0]
        self.row_bytes = math.prod(self.array.shape[1:]) * array.dtype.itemsize
        self.chunk_offsets = np.cumsum([0, *self.array.chunks[0]])
        self.chunk_rows = max(1, *self.array.chunks[0])
        if is_sparse(array._meta):
            with self._select_scheduler():
                first_block = self.array.blocks[0].compute().tocsr()
            self.row_bytes = get_block_bytes(first_block) / max(1, first_block.shape[0])

    @cached_property
    def _access(self) -> ZarrAccess:
        return ZarrAccess(find_zarr_arrays(self.array))

    @cached_property
    def _delayed_chunks(self) -> Array:
        return self.array.to_delayed()

    @property
    def driver_only(self) -> bool:  # type: ignore[override]
        client = get_active_client()
        return client is not None and not self._access.is_readable_by(client)

    def _select_scheduler(self) -> AbstractContextManager:
        """Return a context in which Dask computes on local threads if the workers cannot read the array."""
        import dask

        return dask.config.set(scheduler="threads") if self.driver_only else nullcontext()

    def compute_rows_per_read(self, max_bytes: float) -> int:
        # Dask computes whole chunks, so reading part of one would save no memory.
        return max(self.chunk_rows, super().compute_rows_per_read(max_bytes))

    def iter_read_slices(self, max_bytes: float) -> Iterator[slice]:
        max_row_count = self.compute_rows_per_read(max_bytes)
        start = 0
        while start < self.row_count:
            stop_chunk = np.searchsorted(self.chunk_offsets, start + max_row_count, side="right") - 1
            stop = int(self.chunk_offsets[stop_chunk])
            yield slice(start, stop)
            start = stop

    def make_loader(self, row_slice: slice) -> Any:
        from dask import delayed

        start_chunk, stop_chunk = np.searchsorted(self.chunk_offsets, [row_slice.start, row_slice.stop])
        fingerprints = self._access.fingerprints if get_active_client() and not self.driver_only else []
        # A partial is opaque to Dask, which would otherwise traverse the fingerprints for every task.
        assemble_block = delayed(partial(_assemble_block, fingerprints), pure=False)
        return assemble_block(self._delayed_chunks[start_chunk:stop_chunk].tolist(), is_sparse(self.array._meta))


def _assemble_block(fingerprints: list[ArrayFingerprint], chunk_grid: list[Any], sparse: bool) -> Block:
    """Verify the zarr arrays behind the nested list ``chunk_grid``, and join its chunks into one block."""
    from scipy.sparse import block_array

    verify_fingerprints(fingerprints)
    return block_array(chunk_grid, format="csr") if sparse else np.block(chunk_grid)
