"""HDF5 files, whose samples are read one slice of rows at a time."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from bigface.errors import InputError
from bigface.execution.block_sources import BlockSource
from bigface.execution.lazy_matrix import LazyMatrix
from bigface.ingestion.readers.array_dataset import (
    ArrayDataset,
    collect_file_column,
    collect_labels,
    import_optional,
    iter_value_batches,
    translate_read_errors,
)
from bigface.ingestion.readers.array_reader import ArrayReader
from bigface.ingestion.readers.roles import Field, assign_variable_roles, get_dtype_kind
from bigface.linalg.blocks import Array
from bigface.storage.addresses import Location


class Hdf5Reader(ArrayReader):
    """Reads the datasets of an HDF5 file, in any group."""

    description = "an .h5 file"
    suffixes = (".h5", ".hdf5", ".hdf")

    def read_shard(self, shard: Location) -> ArrayDataset:
        with open_hdf5(shard) as root:
            datasets = _collect_datasets(root)
            fields = [Field(name, node.shape or (), get_dtype_kind(node.dtype.kind)) for name, node in datasets.items()]
            roles = assign_variable_roles(self.options, fields, allow_any_name=True)
            samples = datasets[roles.samples]
            labels = collect_labels(_iter_values(shard, datasets[roles.labels])) if roles.labels else None
            columns = collect_file_column(_iter_values(shard, datasets[roles.files])) if roles.files else {}
            return ArrayDataset(to_lazy_matrix(shard, samples, tuple(range(samples.ndim))), labels, columns)


def _collect_datasets(root: Any) -> dict[str, Any]:
    """Return every dataset under ``root`` by its path. Links are not followed, since they can point to other files."""
    datasets = {}

    def add_dataset(name: str, node: Any) -> None:
        if hasattr(node, "dtype"):
            datasets[name] = node

    root.visititems(add_dataset)
    return datasets


@contextmanager
def open_hdf5(location: Location) -> Iterator[Any]:
    """Yield the root group of the file at ``location``."""
    h5py = import_optional("h5py", "hdf5", location)
    with location.parent.open(location.name) as stream, h5py.File(stream) as root:
        yield root


def require_internal_dataset(location: Location, dataset: Any) -> Any:
    """Return ``dataset``, or raise `InputError` if its values are stored in other files."""
    if dataset.is_virtual or dataset.external:
        raise InputError(f"{location} stores {dataset.name} in other files, which are not read. Copy it into this one.")
    return dataset


def to_lazy_matrix(location: Location, dataset: Any, axes: tuple[int, ...]) -> LazyMatrix:
    """Return the rows of ``dataset.transpose(axes)``. Each read reopens the file at ``location``."""
    if dataset.ndim < 2 or dataset.dtype.kind not in "buif" or not all(dataset.shape):
        raise InputError(
            f"In {location}, {dataset.name} is {dataset.dtype} of shape {dataset.shape}. "
            "Save numbers, one sample per row."
        )
    shape = tuple(dataset.shape[axis] for axis in axes[1:])
    source = _Hdf5Source(location, require_internal_dataset(location, dataset), axes)
    return LazyMatrix((source,), shape, dataset.dtype.newbyteorder("="), sparse=False)


def _iter_values(location: Location, dataset: Any) -> Iterator[Array]:
    """Return the values of ``dataset`` in flat batches, with bytes decoded as UTF-8."""
    dataset = require_internal_dataset(location, dataset)
    values = dataset.asstr("utf-8") if dataset.dtype.kind in "SO" else dataset
    return (batch.reshape(-1) for batch in iter_value_batches(values))


class _Hdf5Source(BlockSource):
    """The rows of a dataset along the axis ``axes[0]``."""

    driver_only = True

    def __init__(self, location: Location, dataset: Any, axes: tuple[int, ...]) -> None:
        self._read_rows = partial(_read_rows, location, dataset.name, axes)
        self.row_count = dataset.shape[axes[0]]
        self.row_bytes = dataset.nbytes // self.row_count
        if dataset.chunks:
            self.chunk_rows = dataset.chunks[axes[0]]
            self.overhead_bytes = 2 * math.prod(dataset.chunks) * dataset.dtype.itemsize

    def make_loader(self, row_slice: slice) -> Callable[[], Array]:
        return partial(self._read_rows, row_slice)


def _read_rows(location: Location, dataset_name: str, axes: tuple[int, ...], row_slice: slice) -> Array:
    """Return ``dataset.transpose(axes)[row_slice]``, contiguous and in native byte order."""
    selection = (slice(None),) * axes[0] + (row_slice,)
    with translate_read_errors(location), open_hdf5(location) as root:
        block = root[dataset_name][selection]
    return np.ascontiguousarray(block.transpose(axes), block.dtype.newbyteorder("="))
