"""The list of source formats, and the selection of a reader for a source."""

from dataclasses import fields
from typing import Any

from bigface.errors import InputError, Parameter
from bigface.ingestion.readers.csv_manifest import CsvManifestReader
from bigface.ingestion.readers.dataset_reader import DatasetReader, SourceSpec
from bigface.ingestion.readers.delimited import DelimitedTableReader
from bigface.ingestion.readers.face_set import FaceSetReader
from bigface.ingestion.readers.hdf5 import Hdf5Reader
from bigface.ingestion.readers.image_trees import ArchiveReader, DirectoryReader
from bigface.ingestion.readers.matlab import MatlabReader
from bigface.ingestion.readers.numpy_files import NpyReader, NpzReader
from bigface.ingestion.readers.parquet import ParquetReader
from bigface.ingestion.readers.zarr_arrays import ZarrReader

ReaderClass = type[DatasetReader[Any, Any]]

READER_CLASSES: list[ReaderClass] = [
    ArchiveReader,
    DelimitedTableReader,
    CsvManifestReader,
    Hdf5Reader,
    MatlabReader,
    NpyReader,
    NpzReader,
    FaceSetReader,
    ZarrReader,
    ParquetReader,
    DirectoryReader,
]
"""The first class that accepts a source reads it, so a special case precedes the general one: a face set is also a zarr
group, and both are directories.
"""


def select_reader_class(source: SourceSpec) -> ReaderClass:
    """Return the class that reads ``source``. Raise `InputError` if there is none, or if an option does not apply."""
    for reader_class in READER_CLASSES:
        if reader_class.accepts_source(source):
            _validate_options(reader_class, source)
            return reader_class
    if not source.location.is_file():
        raise InputError(f"No photos were found in {source.location}: it is empty or does not exist. Check the path.")
    descriptions = "; ".join(reader_class.description for reader_class in READER_CLASSES)
    raise InputError(f"{source.location} is not a supported source. Use one of: {descriptions}.")


def _validate_options(selected_class: ReaderClass, source: SourceSpec) -> None:
    """Raise `InputError` if an option is set that belongs only to readers other than ``selected_class``."""
    for field in fields(source.options):
        if field.name in selected_class.option_names or getattr(source.options, field.name) is None:
            continue
        kinds = {reader_class.kind for reader_class in READER_CLASSES if field.name in reader_class.option_names}
        if kinds:
            raise InputError(
                Parameter(field.name),
                f" applies only to a source of type {' or '.join(sorted(kinds))}, "
                f"and {source.location} is of type {selected_class.kind}. Omit it.",
            )
