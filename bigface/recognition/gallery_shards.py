"""The shards of a gallery, and the memory or temporary file that holds their rows."""

import os
import tempfile
import threading
import uuid
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from bigface.caching import cached_property
from bigface.execution.block_sources import BlockSource
from bigface.execution.executor import Executor
from bigface.execution.label_text import compact_string_array
from bigface.execution.labels import EncodedLabels
from bigface.execution.lazy_matrix import LazyMatrix, as_lazy_matrix
from bigface.execution.spill_directory import get_spill_directory
from bigface.linalg.blocks import Array
from bigface.search.shards import RESIDENT_SIZE_FACTOR, IndexShard
from bigface.storage.segments import StoredArray

STRING_DTYPE = np.dtypes.StringDType()

# The names of a shard's metadata arrays. They are part of the stored format.
CLASSES_ARRAY = "people"
LABEL_INDICES_ARRAY = "person"
FILE_NAMES_ARRAY = "photos"
IMAGE_COUNTS_ARRAY = "counts"


@dataclass(frozen=True, eq=False)
class GalleryShard:
    """Consecutive rows of a gallery, with their metadata. A shard is immutable, so it is stored only once."""

    matrix: LazyMatrix
    metadata: Mapping[str, Array | StoredArray]
    """The classes and label indices and, optionally, file names and image counts. Stored arrays are read on use."""
    key: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Identifies the shard's content among the segments of a store."""

    @classmethod
    def from_matrix(
        cls, matrix: LazyMatrix, labels: EncodedLabels, file_names: Array | None, image_counts: Array | None
    ) -> "GalleryShard":
        metadata = {
            CLASSES_ARRAY: labels.classes,
            LABEL_INDICES_ARRAY: labels.indices,
            FILE_NAMES_ARRAY: file_names,
            IMAGE_COUNTS_ARRAY: image_counts,
        }
        return cls(matrix, {name: array for name, array in metadata.items() if array is not None})

    def get_metadata_array(self, name: str) -> Array | None:
        """Return the metadata array ``name``, reading it if it is stored, or None if the shard has none."""
        array = self.metadata.get(name)
        return array.read() if isinstance(array, StoredArray) else array

    def load_metadata(self) -> dict[str, Array]:
        """Return all metadata arrays in memory, by name."""
        return {
            name: array.read() if isinstance(array, StoredArray) else array for name, array in self.metadata.items()
        }

    @cached_property
    def labels(self) -> EncodedLabels:
        classes = self.get_metadata_array(CLASSES_ARRAY)
        label_indices = self.get_metadata_array(LABEL_INDICES_ARRAY)
        assert classes is not None and label_indices is not None
        return EncodedLabels(compact_string_array(classes), label_indices)

    @cached_property
    def file_names(self) -> Array:
        """The name of the file that each row came from, or an empty string."""
        file_names = self.get_metadata_array(FILE_NAMES_ARRAY)
        return np.zeros(len(self.matrix), STRING_DTYPE) if file_names is None else file_names

    @cached_property
    def image_counts(self) -> Array:
        """The number of images that each row represents."""
        image_counts = self.get_metadata_array(IMAGE_COUNTS_ARRAY)
        return np.broadcast_to(1, len(self.matrix)) if image_counts is None else image_counts

    @cached_property
    def label_keys(self) -> Array:
        """The 64-bit hash of each class, which is the same in every shard."""
        return self.labels.hash_classes()

    @cached_property
    def index_shard(self) -> IndexShard:
        return IndexShard(self.matrix, self.label_keys[self.labels.indices])

    def get_labels(self, row_indices: Array) -> Array:
        return self.labels.classes[self.labels.indices[row_indices]]

    def get_file_names(self, row_indices: Array) -> Array:
        return self.file_names[row_indices]

    def load_array(self, executor: Executor) -> Array:
        """Return the rows as an array of shape (n_rows, n_columns), without a copy if they are in memory."""
        array = self.matrix.array
        return executor.to_driver_only().load_array(self.matrix, "Reading the gallery") if array is None else array


class SpillAllocator:
    """Stores private copies of rows: in memory if ``total_bytes`` fit, and otherwise in an unlinked temporary file.

    The file's space is released when no matrix refers to it, even if the process is killed.
    """

    def __init__(self, total_bytes: float, executor: Executor) -> None:
        self.spill_file = None if can_fit_in_memory(total_bytes, executor) else _SpillFile()

    def store_rows(self, block: Array) -> LazyMatrix:
        """Return a matrix of the rows of ``block``. An array that owns its data may be used without a copy."""
        if self.spill_file is None:
            # A view may alias the caller's array, or keep removed rows alive.
            return as_lazy_matrix(block if block.flags.owndata else block.copy())
        return LazyMatrix((_SpillFileSource(self.spill_file, block),), block.shape[1:], block.dtype, sparse=False)


def can_fit_in_memory(gallery_bytes: float, executor: Executor) -> bool:
    """Return whether rows of ``gallery_bytes``, with their search index, fit in the gallery's part of the budget."""
    return RESIDENT_SIZE_FACTOR * gallery_bytes <= executor.budget.gallery_bytes


class _SpillFile:
    """An append-only, unlinked temporary file. It is thread-safe."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile(prefix="bigface-", dir=get_spill_directory())  # noqa: SIM115
        self.position_lock = threading.Lock()
        weakref.finalize(self, self.file.close)

    def append(self, block: Array) -> int:
        """Write ``block`` at the end of the file, and return its byte offset."""
        with self.position_lock:
            offset = self.file.seek(0, os.SEEK_END)
            self.file.write(np.ascontiguousarray(block).data)
            self.file.flush()
        return offset

    def read_block(self, offset: int, shape: tuple[int, int], dtype: np.dtype) -> Array:
        # The pages of a memory map would count toward the process's resident size.
        block = np.empty(shape, dtype)
        if hasattr(os, "preadv"):  # It needs no lock, and is safe in forked processes, which share the file position.
            os.preadv(self.file.fileno(), [block.data], offset)
        else:
            with self.position_lock:
                self.file.seek(offset)
                self.file.readinto(block.data)
        return block


class _SpillFileSource(BlockSource):
    """The rows of one block, which the constructor appends to a spill file."""

    driver_only = True

    def __init__(self, spill_file: _SpillFile, block: Array) -> None:
        self.spill_file = spill_file
        self.offset = spill_file.append(block)
        self.dtype = block.dtype
        self.row_count, self.column_count = block.shape
        self.row_bytes = self.column_count * self.dtype.itemsize

    def make_loader(self, row_slice: slice) -> Callable[[], Array]:
        offset = self.offset + row_slice.start * int(self.row_bytes)
        shape = row_slice.stop - row_slice.start, self.column_count
        return partial(self.spill_file.read_block, offset, shape, self.dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the rows themselves, since a pickle outlives the file."""
        load_rows = self.make_loader(slice(0, self.row_count))
        return _make_in_memory_source, (load_rows(),)


def _make_in_memory_source(block: Array) -> BlockSource:
    return as_lazy_matrix(block).sources[0]
