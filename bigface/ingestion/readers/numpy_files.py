"""NumPy's .npy and .npz files, and SciPy's sparse .npz files."""

import math
import shutil
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy_format

from bigface.execution.block_sources import BlockSource
from bigface.execution.lazy_matrix import LazyMatrix, as_lazy_matrix
from bigface.ingestion.readers.array_dataset import (
    ArrayDataset,
    collect_file_column,
    collect_labels,
)
from bigface.ingestion.readers.array_reader import ArrayReader
from bigface.ingestion.readers.roles import Field, assign_variable_roles, get_dtype_kind
from bigface.linalg.blocks import Array, iter_slices
from bigface.storage.addresses import Location

_TEXT_READ_BYTES = 16 << 20


class NpyReader(ArrayReader):
    """Reads a local .npy file in place, and a remote one from a temporary copy."""

    description = "a .npy file"
    suffixes = (".npy",)

    def read_shard(self, shard: Location) -> ArrayDataset:
        if shard.is_remote:
            with shard.parent.open(shard.name) as stream:
                path = _copy_to_file(stream, self.options.temporary_directory)
        else:
            path = Path(str(shard))
        return ArrayDataset(_open_npy_matrix(path), None, {})


class NpzReader(ArrayReader):
    """Unpacks the dense samples of an .npz file to a temporary file, or loads a sparse matrix into memory."""

    description = "an .npz file"
    suffixes = (".npz",)

    def read_shard(self, shard: Location) -> ArrayDataset:
        with shard.parent.open(shard.name) as stream, zipfile.ZipFile(stream) as archive:
            names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
            roles = assign_variable_roles(self.options, [_describe_member(archive, name) for name in names])
            labels = collect_labels(_iter_member_values(archive, roles.labels)) if roles.labels else None
            if "format" in names and "shape" in names:
                from scipy.sparse import load_npz

                stream.seek(0)
                return ArrayDataset(as_lazy_matrix(load_npz(stream)), labels, {})
            columns = {}
            with suppress(ValueError):  # Pickled file names are never loaded, and the rows are usable without them.
                columns = collect_file_column(_iter_member_values(archive, roles.files)) if roles.files else {}
            with archive.open(f"{roles.samples}.npy") as member:
                path = _copy_to_file(member, self.options.temporary_directory)
            return ArrayDataset(_open_npy_matrix(path), labels, columns)


def _read_header(member: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    """Return the shape and dtype of a .npy stream, and leave it at the first value."""
    is_version_1 = npy_format.read_magic(member) == (1, 0)
    read_array_header = npy_format.read_array_header_1_0 if is_version_1 else npy_format.read_array_header_2_0
    shape, _, dtype = read_array_header(member)
    return shape, dtype


def _describe_member(archive: zipfile.ZipFile, name: str) -> Field:
    with archive.open(f"{name}.npy") as member:
        shape, dtype = _read_header(member)
    return Field(name, shape, get_dtype_kind(dtype.kind))


def _iter_member_values(archive: zipfile.ZipFile, name: str) -> Iterator[Array]:
    """Yield the array ``name``. A vector is read in batches, since padded text can be larger than the samples."""
    with archive.open(f"{name}.npy") as member:
        shape, dtype = _read_header(member)
        if dtype.hasobject or len(shape) != 1:
            member.seek(0)
            yield npy_format.read_array(member)
            return
        for batch in iter_slices(shape[0], max(1, _TEXT_READ_BYTES // max(8, dtype.itemsize))):
            value_count = batch.stop - batch.start
            yield np.frombuffer(member.read(value_count * dtype.itemsize), dtype, value_count)


def wrap_memory_map(memory_map: np.memmap) -> LazyMatrix:
    """Return the rows of ``memory_map``. If it is C-contiguous, they are read from its file and not through the map."""
    matrix = as_lazy_matrix(memory_map)
    return replace(matrix, sources=(_RawFileSource(memory_map),)) if memory_map.flags.c_contiguous else matrix


def _open_npy_matrix(path: Path) -> LazyMatrix:
    return wrap_memory_map(np.load(path, mmap_mode="r"))


def _copy_to_file(stream: IO[bytes], directory: Path) -> Path:
    """Copy a .npy ``stream`` to a file in ``directory``, and return its path."""
    path = directory / "samples.npy"
    with path.open("wb") as file:
        shutil.copyfileobj(stream, file)
    return path


class _RawFileSource(BlockSource):
    """Reads the file of a memory map with `numpy.fromfile`, since mapped pages would stay in the resident set."""

    driver_only = True

    def __init__(self, memory_map: np.memmap) -> None:
        self.path = str(memory_map.filename)
        self.offset = memory_map.offset
        self.dtype = memory_map.dtype
        self.row_count = len(memory_map)
        self.feature_count = math.prod(memory_map.shape[1:])
        self.row_bytes = self.feature_count * self.dtype.itemsize

    def make_loader(self, row_slice: slice) -> Callable[[], Array]:
        value_count = (row_slice.stop - row_slice.start) * self.feature_count
        offset = self.offset + row_slice.start * int(self.row_bytes)
        return lambda: np.fromfile(self.path, self.dtype, value_count, offset=offset).reshape(-1, self.feature_count)
