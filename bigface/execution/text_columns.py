"""Columns of text, such as file names, that may be larger than memory."""

import copy
import json
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from bigface.execution.label_text import estimate_array_bytes
from bigface.linalg.blocks import Array, iter_slices

_STRING_DTYPE = np.dtypes.StringDType()
_BLOCK_SIZE = 1024
_READ_BATCH_SIZE = 1 << 16
_MAX_RESIDENT_BYTES = 16 << 20


class TextSpillFile:
    """Blocks of text in an unnamed temporary file, which disappears even if the process is killed."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(1 << 20, prefix="bigface-")  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def write_block(self, texts: list[str]) -> tuple[int, int]:
        """Append ``texts`` as one block, and return its offset and size in bytes."""
        with self._lock:
            offset = self._file.seek(0, os.SEEK_END)
            size = self._file.write(json.dumps(texts).encode())
        return offset, size

    def read_block(self, offset: int, size: int) -> list[str]:
        """Return the texts of the block for which `write_block` returned ``offset`` and ``size``."""
        with self._lock:
            self._file.seek(offset)
            return json.loads(self._file.read(size))


class SpilledTextColumn(Sequence[Any]):
    """A column on disk, indexed like a NumPy array. A slice or an index array is loaded; `take` returns a lazy view."""

    dtype = _STRING_DTYPE

    def __init__(self, file: TextSpillFile) -> None:
        self._file = file
        self._block_extents: list[tuple[int, int]] = []
        self._block_starts = [0]
        self._indices: Array | None = None

    def extend(self, texts: list[str]) -> None:
        """Append ``texts`` to the column."""
        for block in iter_slices(len(texts), _BLOCK_SIZE):
            self._block_extents.append(self._file.write_block(texts[block]))
            self._block_starts.append(self._block_starts[-1] + block.stop - block.start)

    def __len__(self) -> int:
        return self._block_starts[-1] if self._indices is None else len(self._indices)

    @property
    def shape(self) -> tuple[int]:
        return (len(self),)

    @property
    def nbytes(self) -> int:
        """The approximate size of the column if it were loaded."""
        mean_length = sum(size for _, size in self._block_extents) / max(1, self._block_starts[-1])
        return int(len(self) * (_STRING_DTYPE.itemsize + mean_length))

    def take(self, indices: Array) -> "SpilledTextColumn":
        """Return a view of the rows at ``indices``, without reading them."""
        view = copy.copy(self)
        view._indices = indices if self._indices is None else self._indices[indices]
        return view

    def __getitem__(self, key: Any) -> Any:
        indices = np.arange(*key.indices(len(self))) if isinstance(key, slice) else np.asarray(key)
        if indices.dtype == bool:
            indices = np.flatnonzero(indices)
        if not indices.ndim:
            return self._read_rows(np.array([range(len(self))[key]]))[0]
        return self._read_rows(indices)

    def __iter__(self) -> Iterator[str]:
        for batch in iter_slices(len(self), _READ_BATCH_SIZE):
            yield from self[batch].tolist()

    def tolist(self) -> list[str]:
        return list(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)

    def _read_rows(self, indices: Array) -> Array:
        """Return the texts at ``indices``, reading each block that contains one of them once."""
        row_indices = indices if self._indices is None else self._indices[indices]
        block_indices = np.searchsorted(self._block_starts, row_indices, side="right") - 1
        order = np.argsort(block_indices, kind="stable")
        requested_blocks, group_starts = np.unique(block_indices[order], return_index=True)
        texts = np.empty(len(row_indices), object)
        for block_index, group in zip(requested_blocks.tolist(), np.split(order, group_starts[1:]), strict=False):
            block = np.array(self._file.read_block(*self._block_extents[block_index]), object)
            texts[group] = block[row_indices[group] - self._block_starts[block_index]]
        return texts.astype(_STRING_DTYPE)


def collect_text_column(read_rows: Callable[[slice], Array], row_count: int) -> Any:
    """Read a column in batches. Return a StringDType array if it is small, and otherwise a `SpilledTextColumn`."""
    batches = (read_rows(batch).astype(_STRING_DTYPE, copy=False) for batch in iter_slices(row_count, _READ_BATCH_SIZE))
    resident_batches: list[Array] = [np.empty(0, _STRING_DTYPE)]
    resident_bytes = 0
    for texts in batches:
        resident_batches.append(texts)
        resident_bytes += estimate_array_bytes(texts)
        if resident_bytes > _MAX_RESIDENT_BYTES:
            break
    else:
        return np.concatenate(resident_batches)
    column = SpilledTextColumn(TextSpillFile())
    while resident_batches:
        column.extend(resident_batches.pop(0).tolist())
    for texts in batches:
        column.extend(texts.tolist())
    return column
