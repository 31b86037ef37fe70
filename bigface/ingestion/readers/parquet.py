"""Parquet tables of embeddings: one file, or a directory of parts."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from itertools import chain
from typing import IO, Any

import numpy as np

from bigface.errors import InputError
from bigface.execution.vector_columns import count_vector_values, stack_vectors
from bigface.ingestion.readers.array_dataset import ArrayDataset, import_optional
from bigface.ingestion.readers.array_reader import ArrayReader
from bigface.ingestion.readers.file_tree import IMAGE_SUFFIX
from bigface.ingestion.readers.roles import Field, Kind
from bigface.ingestion.readers.table import TableBatch, TableRoles, assign_column_roles, require_labels, unpack_table
from bigface.linalg.blocks import Array
from bigface.storage.addresses import Location

_INSPECTED_ROW_COUNT = 64
_BATCH_ROW_COUNT = 1024


class ParquetReader(ArrayReader):
    """Reads a column of vectors, or numbered columns, as the embedding. Other scalar columns are kept as text."""

    description = "a .parquet table of embeddings"
    suffixes = (".parquet", ".pq")

    @classmethod
    def can_read(cls, location: Location) -> bool:
        return location.name.lower().endswith(cls.suffixes) and (location.is_file() or bool(_list_parts(location)))

    def read_shard(self, shard: Location) -> ArrayDataset:
        arrow = import_optional("pyarrow", "parquet", shard)
        record_batches = _iter_record_batches(shard)
        first_batch = next(record_batches, None)
        if first_batch is None:
            raise InputError(f"{shard} has no rows.")
        # pandas stores its index under a name that starts with two underscores.
        names = [name for name in first_batch.schema.names if not name.startswith("__")]
        roles = assign_column_roles(self.options, [_describe_column(arrow, name, first_batch[name]) for name in names])
        require_labels(self.options, roles)
        table_batches = _convert_batches(arrow, chain([first_batch], record_batches), roles, shard)
        return unpack_table(self.options, roles, table_batches)


def _list_parts(directory: Location) -> list[str]:
    """Return the sorted names of the Parquet files in ``directory``, except hidden and metadata files."""
    names = directory.list_children()
    return sorted(name for name in names if name.lower().endswith(".parquet") and name[0] not in "._")


def write_parquet(
    output: IO[bytes], batches: Iterable[tuple[Array, Mapping[str, Array]]], metadata: Mapping[str, str] | None = None
) -> None:
    """Write each batch as a row group.

    A batch is a block of shape (n_rows, n_features) for the column "embedding", and the other columns by name.
    """
    arrow = import_optional("pyarrow", "parquet", "Writing Parquet")
    parquet = import_optional("pyarrow.parquet", "parquet", "Writing Parquet")
    with ExitStack() as stack:
        writer = None
        for block, columns in batches:
            embedding = arrow.FixedSizeListArray.from_arrays(block.reshape(-1), block.shape[1])
            other_columns = {name: values.tolist() for name, values in columns.items()}
            table = arrow.table({"embedding": embedding, **other_columns}, metadata=metadata)
            if writer is None:
                writer = stack.enter_context(
                    parquet.ParquetWriter(output, table.schema, use_dictionary=[*other_columns])
                )
            writer.write_table(table)


def _iter_record_batches(location: Location) -> Iterator[Any]:
    """Yield the non-empty Arrow record batches of a file, or of each part in a directory."""
    parquet = import_optional("pyarrow.parquet", "parquet", location)
    parts = [location] if location.is_file() else [location / name for name in _list_parts(location)]
    for part in parts:
        with part.parent.open(part.name) as stream:
            # With a buffer, a row group is read a page at a time and not whole.
            table = parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            yield from filter(len, table.iter_batches(_BATCH_ROW_COUNT, use_threads=False))


def _describe_column(arrow: Any, name: str, column: Any) -> Field:
    """Infer the shape and the kind of a column from its first batch, the Arrow array ``column``."""
    column = getattr(column, "storage", column)
    if _is_list(column):
        feature_count = int(column.value_lengths().fill_null(0).to_numpy().max())
        return Field(name, (_BATCH_ROW_COUNT, feature_count), _get_type_kind(arrow, column.type.value_type))
    kind = _get_type_kind(arrow, column.type)
    if kind not in ("integer", "text"):
        return Field(name, (_BATCH_ROW_COUNT,), kind)
    values = [str(value) for value in column.drop_null()[:_INSPECTED_ROW_COUNT].to_pylist()]
    if kind == "text" and values and all(map(count_vector_values, values)):
        return Field(name, (_BATCH_ROW_COUNT, count_vector_values(values[0])), "float")
    kind = "path" if values and all(map(IMAGE_SUFFIX.search, values)) else kind
    return Field(name, (_BATCH_ROW_COUNT,), kind, has_repeats=len(set(values)) < len(values))


def _is_list(column: Any) -> bool:
    return "list" in str(column.type).partition("<")[0]


def _get_type_kind(arrow: Any, data_type: Any) -> Kind:
    """Return the `Kind` of an Arrow ``data_type``."""
    if arrow.types.is_dictionary(data_type):
        data_type = data_type.value_type
    if data_type.num_fields:
        return "other"
    if "binary" in str(data_type):
        return "binary"
    if "string" in str(data_type):
        return "text"
    if arrow.types.is_floating(data_type):
        return "float"
    return "integer" if arrow.types.is_integer(data_type) else "scalar"


def _convert_batches(arrow: Any, batches: Iterable[Any], roles: TableRoles, location: Location) -> Iterator[TableBatch]:
    """Convert Arrow record batches to NumPy embeddings and Python values."""
    start = 0
    feature_count = None
    for batch in batches:
        embeddings = _extract_embeddings(
            arrow, batch.select([column.name for column in roles.embedding]), location, start
        )
        feature_count = feature_count or embeddings.shape[1]
        if embeddings.shape[1] != feature_count:
            raise _make_length_error(location, start)
        texts = {
            name: batch[column.name].cast(arrow.string()).fill_null("").to_pylist()
            for name, column in roles.text_columns.items()
        }
        labels = _extract_labels(batch[roles.label.name], location, start) if roles.label else []
        yield TableBatch(embeddings, labels, texts)
        start += len(batch)


def _extract_embeddings(arrow: Any, columns: Any, location: Location, start: int) -> Array:
    """Return the record batch ``columns`` as an array of shape (n_rows, n_features).

    ``start`` is the index of its first row in the table. A null becomes NaN, which is rejected as in any other samples.
    """
    if columns.num_columns > 1:
        for field in columns.schema:
            if _get_type_kind(arrow, field.type) not in ("float", "integer"):
                raise InputError(f"The column {field.name} of {location} has type {field.type}. Convert it to numbers.")
        return np.column_stack([column.to_numpy(zero_copy_only=False) for column in columns.columns])
    vector_column = getattr(columns[0], "storage", columns[0])
    if not _is_list(vector_column):
        return stack_vectors(vector_column.to_pylist(), lambda index: f"Row {start + index} of {location}")
    lengths = vector_column.value_lengths().fill_null(0).to_numpy()
    invalid_indices = np.flatnonzero((lengths != lengths[0]) | (lengths == 0))
    if invalid_indices.size:
        raise _make_length_error(location, start + invalid_indices[0])
    values = vector_column.flatten()
    if not (arrow.types.is_floating(values.type) or (arrow.types.is_integer(values.type) and not values.null_count)):
        raise InputError(
            f"The column {columns.schema.names[0]} of {location} must hold flat lists of numbers, without nulls."
        )
    return values.to_numpy(zero_copy_only=False).reshape(len(vector_column), -1)


def _make_length_error(location: Location, row_index: int) -> InputError:
    return InputError(f"Row {row_index} of {location} has no embedding, or one of another length. Remove such rows.")


def _extract_labels(column: Any, location: Location, start: int) -> list[Any]:
    """Return the values of ``column``, or raise `InputError` for a null. ``start`` is the index of its first row."""
    values = column.to_pylist()
    if column.null_count:
        raise InputError(f"Row {start + values.index(None)} of {location} has no label. Fill it in, or remove the row.")
    return values
