"""The input and the output of an `ArrayReader`, and the functions that its subclasses share."""

import errno
import importlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from bigface.dataset.batches import to_text_column
from bigface.errors import BigfaceError, InputError, StoreError
from bigface.execution.labels import EncodedLabels
from bigface.execution.lazy_matrix import LazyMatrix
from bigface.execution.text_columns import SpilledTextColumn, TextSpillFile
from bigface.linalg.blocks import Array, iter_slices
from bigface.photos.decoding import Size
from bigface.storage.addresses import Location

VALUE_BATCH_SIZE = 1 << 15
"""The number of labels or file names that are read at a time."""


class ArrayDataset(NamedTuple):
    """The content of an array file."""

    matrix: LazyMatrix
    labels: Any
    """None if the file has none."""
    columns: dict[str, Any]
    """Other values, one per row. The column "file" has the name of the image that a row was computed from."""


@dataclass(frozen=True)
class ArrayReadOptions:
    """The location of an array file, and what the caller knows about its content."""

    location: Location
    temporary_directory: Path
    """Holds unpacked arrays. The rows are readable for as long as it exists."""
    size: Size | None = None
    """The width and height of the images, if the rows are flattened images."""
    label: str | None = None
    """The variable or column with the labels, if it has no conventional name."""
    row_count: int | None = None
    """The number of samples, if their labels are passed separately."""
    feature_count: int | None = None
    """The number of values in a sample, if a model determines it."""
    embedding_column: str | None = None
    """The variable or column with the samples, if it cannot be inferred."""
    encoding: str = "utf-8"
    needs_labels: bool = False
    """If False and ``label`` is None, the labels are not read, so they may be missing or ambiguous."""


def is_zarr(location: Location) -> bool:
    """Return whether ``location`` is a zarr array or group, of format 2 or 3."""
    return not location.is_file() and any((location / name).is_file() for name in ("zarr.json", ".zarray", ".zgroup"))


def iter_value_batches(array: Any) -> Iterator[Array]:
    """Read a NumPy, HDF5 or zarr array in batches along its first axis."""
    return (array[batch] for batch in iter_slices(array.shape[0], VALUE_BATCH_SIZE))


def collect_labels(batches: Iterable[Any]) -> EncodedLabels:
    """Encode batches of labels, with only one batch of raw values in memory at a time."""
    return EncodedLabels.from_parts(map(EncodedLabels.from_values, batches))


def collect_file_column(batches: Iterable[Array]) -> dict[str, Any]:
    """Return `ArrayDataset.columns` with only the column "file", which is spilled to disk."""
    column = SpilledTextColumn(TextSpillFile())
    for batch in batches:
        column.extend(to_text_column(batch.reshape(-1)).tolist())
    return {"file": column}


@contextmanager
def translate_read_errors(location: Location) -> Iterator[None]:
    """Convert a library's error about the file at ``location`` to `InputError`, or to `StoreError` for a full disk."""
    try:
        yield
    except (BigfaceError, MemoryError):
        raise
    except Exception as error:  # Each library has its own exception types for a corrupt file.
        if getattr(error, "errno", None) == errno.ENOSPC:
            raise StoreError(
                f"There is not enough disk space to unpack {location}. Set TMPDIR to a directory on a larger disk."
            ) from None
        reason = "it holds Python objects, which are never loaded" if "pickle" in str(error) else error
        raise InputError(f"{location} cannot be read: {reason}. Save it again as plain arrays.") from None


def import_optional(module_name: str, extra: str, requester: object) -> ModuleType:
    """Import a module, or raise an `InputError` saying that ``requester`` (a file or an operation) needs ``extra``."""
    try:
        return importlib.import_module(module_name)
    except ImportError:
        package_name = module_name.partition(".")[0]
        raise InputError(f"{requester} needs {package_name}: pip install 'bigface[{extra}]'.") from None
