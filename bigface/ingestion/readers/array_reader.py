"""The base class of the formats that store arrays of samples: MATLAB, NumPy, HDF5, zarr, Parquet and CSV."""

import math
import os
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np

from bigface.dataset.batches import WritableDataset
from bigface.dataset.faceset import to_writable_dataset
from bigface.errors import InputError, Parameter
from bigface.execution.labels import EncodedLabels
from bigface.ingestion.readers.array_dataset import ArrayDataset, ArrayReadOptions, is_zarr, translate_read_errors
from bigface.ingestion.readers.csv_manifest import iter_text_lines
from bigface.ingestion.readers.dataset_reader import MatrixReader, SourceSpec
from bigface.photos.crop_resizer import parse_size
from bigface.storage.addresses import Location, resolve_location
from bigface.storage.temporary import create_temporary_directory


class ArrayReader(MatrixReader[ArrayDataset]):
    """A reader of a file of arrays. A subclass sets `suffixes` and `description`, and implements `read_shard`.

    ``labels`` replaces the file's own labels. It is an array, or the path of a .npy file, a zarr array or a text file
    with one label per line.
    """

    kind = "array file"
    option_names = ("label", "labels", "embedding_column")
    suffixes: ClassVar[tuple[str, ...]] = ()
    """In lower case, with the dot."""

    def __init__(self, options: ArrayReadOptions, labels: Any = None) -> None:
        super().__init__(options.location)
        self.options = options
        self.labels = labels

    @classmethod
    def can_read(cls, location: Location) -> bool:
        return location.name.lower().endswith(cls.suffixes) and location.is_file()

    @classmethod
    def from_source(cls, source: SourceSpec, cleanup: ExitStack) -> Self:
        preprocessor = source.target_schema.preprocessor if source.target_schema else None
        size = preprocessor.target_size if preprocessor else None
        if size is None and source.options.size is not None:
            size = parse_size(source.options.size)
        options = ArrayReadOptions(
            source.location,
            cleanup.enter_context(create_temporary_directory()),
            size,
            source.options.label,
            embedding_column=source.options.embedding_column,
            encoding=source.options.encoding,
        )
        return cls(options, source.options.labels)

    def read_dataset(self) -> ArrayDataset:
        """Open the samples, without loading them if the format allows.

        Flat rows with as many values as ``options.size`` get the shape (height, width). A column that does not have one
        value per row is dropped.
        """
        (shard,) = self.list_shards()
        with translate_read_errors(shard):
            matrix, labels, columns = self.read_shard(shard)
        size = self.options.size
        if size and len(matrix.shape) == 1 and not matrix.sparse and math.prod(size) == matrix.feature_count:
            matrix = replace(matrix, shape=size[::-1])
        columns = {name: values for name, values in columns.items() if np.shape(values) == (len(matrix),)}
        return ArrayDataset(matrix, labels, columns)

    def read_labeled_dataset(self) -> ArrayDataset:
        """Return `read_dataset` with `EncodedLabels`. Raise `InputError` if there are no labels."""
        labels = self.labels
        if isinstance(labels, str | os.PathLike):
            labels = _read_label_file(resolve_location(labels), self.options.encoding)
        if labels is None:
            options = replace(self.options, needs_labels=True)
        else:
            labels = EncodedLabels.from_values(labels)
            options = replace(self.options, row_count=len(labels))
        matrix, stored_labels, columns = type(self)(options).read_dataset()
        if labels is None:
            labels = stored_labels
        if labels is None:
            raise InputError(
                f"{self.location} has no labels. Pass a .npy file, or a text file with one label per line, as ",
                Parameter("labels"),
                ", or name their column with ",
                Parameter("label"),
                ".",
            )
        return ArrayDataset(matrix, EncodedLabels.from_values(labels, len(matrix)), columns)

    def read_samples(self) -> WritableDataset:
        return to_writable_dataset(*self.read_labeled_dataset())


def _read_label_file(location: Location, encoding: str) -> Any:
    """Load a .npy file, a zarr array, or the non-empty lines of a text file."""
    with translate_read_errors(location):
        if location.name.lower().endswith(".npy"):
            with location.parent.open(location.name) as stream:
                return np.load(stream)
        if is_zarr(location):
            import zarr

            return zarr.open_array(location.to_zarr_store(), mode="r")[:]
        return [label for line in iter_text_lines(location, encoding) if (label := line.strip())]
