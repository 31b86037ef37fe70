"""Opening a file of arrays outside an ingest, such as the probes of ``bigface identify``."""

from typing import Any

from bigface.ingestion.readers.array_dataset import ArrayDataset, ArrayReadOptions
from bigface.ingestion.readers.array_reader import ArrayReader
from bigface.ingestion.readers.delimited import DelimitedTableReader
from bigface.ingestion.readers.reader_registry import READER_CLASSES
from bigface.storage.addresses import Location


def is_array_source(location: Location) -> bool:
    """Return whether ``location`` is an array file, a text table, a zarr node or a directory of Parquet parts."""
    return _find_reader_class(location) is not None


def open_arrays(options: ArrayReadOptions) -> ArrayDataset:
    """Open the samples at ``options.location``, which need no labels. See `ArrayReader.read_dataset`."""
    return _create_reader(options).read_dataset()


def read_arrays(options: ArrayReadOptions, labels: Any = None) -> ArrayDataset:
    """Open the samples at ``options.location`` with their labels. See `ArrayReader.read_labeled_dataset`."""
    return _create_reader(options, labels).read_labeled_dataset()


def _create_reader(options: ArrayReadOptions, labels: Any = None) -> ArrayReader:
    """Create the reader for ``options.location``. A file with an unknown suffix is read as a text table."""
    reader_class = _find_reader_class(options.location) or DelimitedTableReader
    return reader_class(options, labels)


def _find_reader_class(location: Location) -> type[ArrayReader] | None:
    for reader_class in READER_CLASSES:
        if issubclass(reader_class, ArrayReader) and reader_class.can_read(location):
            return reader_class
    return None
