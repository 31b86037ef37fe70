"""CSV and TSV tables of embeddings: a column for each value, or a column of vectors such as ``[0.1, 0.2]``."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby, islice

import numpy as np

from bigface.dataset.ingest_report import logger
from bigface.errors import InputError, Parameter
from bigface.execution.vector_columns import count_vector_values, parse_vector, split_vector
from bigface.ingestion.options import IngestOptions
from bigface.ingestion.readers import csv_manifest
from bigface.ingestion.readers.array_dataset import ArrayDataset, ArrayReadOptions
from bigface.ingestion.readers.array_reader import ArrayReader
from bigface.ingestion.readers.dataset_reader import SourceSpec, TargetSchema
from bigface.ingestion.readers.file_tree import IMAGE_SUFFIX
from bigface.ingestion.readers.roles import MAX_ANNOTATION_WIDTH, Field, Kind
from bigface.ingestion.readers.table import (
    TableBatch,
    TableRoles,
    assign_column_roles,
    find_embedding_candidates,
    require_labels,
    unpack_table,
)
from bigface.linalg.blocks import Array
from bigface.storage.addresses import Location

_MAX_LINE_LENGTH = 2_000_000
_HEAD_ROW_COUNT = 100
_HEAD_CHARACTER_COUNT = 1 << 17
_BATCH_VALUE_COUNT = 1 << 17
_NUMBER = re.compile(r"[-+\u2212]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
_MISSING_VALUES = ("", "nan", "na", "n/a", "#n/a", "null", "none", "inf", "-inf")
_INDEX_NAME = re.compile(r"Unnamed: \d+(\.\d+)?")


@dataclass(frozen=True)
class DelimitedTable:
    """The layout of a text table, inferred from its first rows."""

    location: Location
    encoding: str
    separator: str
    header: list[str]
    first_row_index: int
    """The rows before this one are the title and the header."""
    columns: list[Field]
    """A column without a heading is named by its 1-based position."""
    head_rows: list[list[str]]
    """The first data rows."""

    @classmethod
    def detect_layout(cls, location: Location, encoding: str) -> "DelimitedTable | None":
        """Infer the separator, the header and the columns. Return None if the first rows have no numbers."""
        rows_by_separator = {
            separator: _read_head(location, encoding, separator) for separator in csv_manifest.SEPARATORS
        }
        separator = _choose_separator(rows_by_separator)
        rows = rows_by_separator[separator]
        number_counts = list(map(_count_numbers, rows))
        max_count = max(number_counts, default=0)
        if max_count < 2:
            return None
        first_index = next(index for index, count in enumerate(number_counts) if count > max_count / 2)
        header, first_index = _find_header(rows, first_index)
        head_rows = [row for row in rows[first_index:] if _is_data_row(row, header)]
        if not head_rows:
            return None
        column_count = len(header) or len(head_rows[0])
        # R writes no heading above its row names.
        padding = [""] if header and all(len(row) == column_count + 1 for row in head_rows) else []
        names = _name_columns(padding + header, column_count + len(padding))
        head_rows = [row + [""] * (len(names) - len(row)) for row in head_rows]
        columns = [_describe_column(name, [row[index] for row in head_rows]) for index, name in enumerate(names)]
        return cls(location, encoding, separator, header, first_index, columns, head_rows)

    @property
    def has_paths(self) -> bool:
        return any(column.kind == "path" for column in self.columns)

    def has_embeddings(self) -> bool:
        """Return whether its numbers are embeddings, and not the annotations of a list of images."""
        float_count = sum(column.value_count for column in self.columns if column.kind == "float")
        if not self.has_paths:
            return float_count > 1 or _count_numbers(self.head_rows[0]) > MAX_ANNOTATION_WIDTH
        if not self.header:
            return float_count > MAX_ANNOTATION_WIDTH
        candidates = find_embedding_candidates(self.columns)
        return any(column.value_count > MAX_ANNOTATION_WIDTH or column.is_named_embedding for column in candidates)

    def has_existing_images(self) -> bool:
        """Return whether a cell of the first rows is the path of an existing file."""
        indices = [index for index, column in enumerate(self.columns) if column.kind in ("path", "text")]
        return any(
            csv_manifest.is_existing_image(self.location, row[index]) for row in self.head_rows for index in indices
        )

    def assign_roles(self, options: ArrayReadOptions) -> TableRoles:
        """Assign the roles by column name or, for the columns without a heading, by their position and values."""
        is_positional = not self.header and options.embedding_column is None
        embedding = self._find_unnamed_embedding(options) if is_positional else None
        roles = assign_column_roles(options, self.columns, embedding)
        text_columns = dict(roles.text_columns)
        path_names = [name for name, column in text_columns.items() if column.kind == "path"]
        if "file" not in text_columns and path_names:
            text_columns["file"] = text_columns.pop(path_names[0])
        unnamed_columns = [
            column for name, column in text_columns.items() if name != "file" and self._is_unnamed(column)
        ]
        label = roles.label
        if label is None and options.needs_labels:
            label = self._choose_unnamed_label(unnamed_columns)
        # The index that pandas writes changes whenever a row is inserted, so it is not kept.
        dropped_columns = [label, *filter(self._is_index, unnamed_columns)]
        require_labels(options, TableRoles(roles.embedding, label, text_columns))
        text_columns = {name: column for name, column in text_columns.items() if column not in dropped_columns}
        return TableRoles(roles.embedding, label, text_columns)

    def _get_cells(self, column: Field) -> list[str]:
        index = self.columns.index(column)
        return [row[index] for row in self.head_rows]

    def _is_unnamed(self, column: Field) -> bool:
        return column.name not in self.header or bool(_INDEX_NAME.fullmatch(column.name))

    def _is_index(self, column: Field) -> bool:
        """Return whether an unnamed ``column`` holds row numbers, such as the index of a pandas DataFrame."""
        if column.kind != "integer" or column.has_repeats:
            return False
        return bool(self.header) or (column is self.columns[0] and _is_sequence(self._get_cells(column)))

    def _choose_unnamed_label(self, unnamed_columns: Sequence[Field]) -> Field | None:
        """Return the only text column or, without a header and any text, the only integer column that is no index."""
        candidates = [column for column in unnamed_columns if column.kind == "text"]
        if not self.header and not candidates:
            candidates = [
                column for column in unnamed_columns if column.kind == "integer" and not self._is_index(column)
            ]
        return candidates[0] if len(candidates) == 1 else None

    def _find_unnamed_embedding(self, options: ArrayReadOptions) -> list[Field] | None:
        """Return the longest run of numeric columns, without the index and the labels at its ends."""
        if any(column.value_count > 1 for column in self.columns):
            widest_column = max(self.columns, key=lambda column: column.value_count)
            return (
                [widest_column]
                if sum(column.value_count == widest_column.value_count for column in self.columns) == 1
                else None
            )
        # An empty column does not end a run, so that it is reported.
        runs = groupby(
            self.columns, lambda column: column.kind not in ("text", "path") and column.name != options.label
        )
        run = max((list(columns) for is_numeric, columns in runs if is_numeric), key=len, default=[])
        float_indices = [index for index, column in enumerate(run) if column.kind == "float"]
        if len(run) == options.feature_count or not float_indices:
            return run
        start = float_indices[0]
        stop = float_indices[-1] + 1
        has_other_labels = len(run) < len(self.columns) or not options.needs_labels
        for column in (*run[:start], *run[stop:]):
            is_zero = not any(map(_parse_number, self._get_cells(column)))
            if column.is_numeric and is_zero and has_other_labels and stop - start != options.feature_count:
                raise InputError(
                    f"{self.location} has no header, and it is unclear whether column {column.name} belongs to the "
                    "embedding. Select its columns by position, as in ",
                    Parameter("embedding_column", f"{run[0].name}:{run[-1].name}"),
                    ".",
                )
        return run[start:stop]

    def iter_batches(self, roles: TableRoles) -> Iterator[TableBatch]:
        """Parse the whole file, in batches of about `_BATCH_VALUE_COUNT` values."""
        index_by_name = {column.name: index for index, column in enumerate(self.columns)}
        embedding_indices = [index_by_name[column.name] for column in roles.embedding]
        feature_count = sum(column.value_count for column in roles.embedding)
        batch_size = max(1, _BATCH_VALUE_COUNT // (feature_count + len(self.columns)))
        rows = self._iter_data_rows()
        while batch := list(islice(rows, batch_size)):
            embeddings = [self._parse_embedding(row, embedding_indices, feature_count, line) for line, row in batch]
            labels = []
            if roles.label:
                label_index = index_by_name[roles.label.name]
                labels = [_parse_label(row[label_index], roles.label, line) for line, row in batch]
            texts = {
                name: [row[index_by_name[column.name]] for _, row in batch]
                for name, column in roles.text_columns.items()
            }
            yield TableBatch(np.stack(embeddings), labels, texts)

    def _iter_data_rows(self) -> Iterator[tuple[str, list[str]]]:
        """Yield a description of each data row's line for error messages, and its cells, padded to all columns."""
        rows = _iter_rows(self.location, self.encoding, self.separator)
        for line_number, row in islice(rows, self.first_row_index, None):
            if not _is_data_row(row, self.header):
                continue
            line_description = f"Line {line_number} of {self.location}"
            if len(row) > len(self.columns):
                raise InputError(
                    f"{line_description} has {len(row)} cells, and the table has {len(self.columns)} columns. "
                    f"Put quotes around a value that contains {self.separator!r}."
                )
            yield line_description, row + [""] * (len(self.columns) - len(row))

    def _parse_embedding(self, row: list[str], indices: list[int], feature_count: int, line_description: str) -> Array:
        """Parse the cells of ``row`` at ``indices`` into a finite vector of shape (feature_count,)."""
        with np.errstate(over="ignore"):
            if len(indices) == 1:
                vector = parse_vector(row[indices[0]], line_description)
            else:
                vector = _parse_numbers([row[index] for index in indices])
        if len(vector) != feature_count:
            raise InputError(
                f"{line_description} has an embedding of {len(vector)} values, and other rows have {feature_count}."
            )
        if not np.isfinite(vector).all():
            index = indices[min(len(indices) - 1, int(np.argmin(np.isfinite(vector))))]
            raise InputError(
                f"{line_description} has a missing or invalid number in column {self.columns[index].name}: "
                f"{row[index][:40]!r}. Correct it, or delete the line."
            )
        return vector


class DelimitedTableReader(ArrayReader):
    """Reads the embeddings of a text table as float32, and its labels as text."""

    description = "a CSV or TSV table of embeddings"

    @classmethod
    def can_read(cls, location: Location) -> bool:
        return csv_manifest.CsvManifestReader.can_read(location)

    @classmethod
    def accepts_source(cls, source: SourceSpec) -> bool:
        """Reject a list of images, which has the same suffixes."""
        return cls.can_read(source.location) and is_embedding_table(
            source.location, source.target_schema, source.options
        )

    def read_shard(self, shard: Location) -> ArrayDataset:
        table = DelimitedTable.detect_layout(shard, self.options.encoding)
        if table is None:
            raise InputError(
                f"{shard} has no embeddings in its first rows. Save a column for each value, or a column of vectors "
                "such as [0.1, 0.2], with commas, semicolons or tabs between the columns."
            )
        roles = table.assign_roles(self.options)
        return unpack_table(self.options, roles, table.iter_batches(roles))


def is_embedding_table(location: Location, target_schema: TargetSchema | None, options: IngestOptions) -> bool:
    """Return whether to read a text file as embeddings. If it also lists images, those take precedence."""
    if options.embedding_column is not None:
        return True
    table = DelimitedTable.detect_layout(location, options.encoding)
    if table is None or not table.has_embeddings():
        return False
    if target_schema is not None:
        return target_schema.preprocessor is None or not (table.has_paths or table.has_existing_images())
    if not table.has_existing_images():
        return True
    logger.warning(
        "%s has images and embeddings. Reading the images: --embedding-column selects the embeddings.", location
    )
    return False


def _iter_rows(location: Location, encoding: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each row with the number of its first line."""
    reader = csv_manifest.create_csv_reader(
        csv_manifest.iter_text_lines(location, encoding, _MAX_LINE_LENGTH), separator
    )
    line_number = 1
    try:
        for row in reader:
            yield line_number, _join_unquoted_vectors(csv_manifest.clean_row(row))
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise _CsvSyntaxError(f"Line {line_number} of {location} cannot be read: {error}. Check its quotes.") from None


class _CsvSyntaxError(InputError):
    """A row cannot be parsed. A wrong separator can cause this too, so layout detection ignores it."""


def _join_unquoted_vectors(row: list[str]) -> list[str]:
    """Rejoin a bracketed vector that was written without quotes, and so was split at its separators."""
    if "[" not in "".join(row):
        return row
    cells: list[str] = []
    start = None
    for cell in row:
        if cell.startswith("[") and start is None:
            start = len(cells)
        cells.append(cell)
        if start is not None and "]" in cell:
            cells[start:] = [" ".join(cells[start:])]
            start = None
    return cells


def _read_head(location: Location, encoding: str, separator: str) -> list[list[str]]:
    """Return up to `_HEAD_ROW_COUNT` rows, or fewer if they are long or one cannot be parsed."""
    rows: list[list[str]] = []
    character_count = 0
    with suppress(_CsvSyntaxError):
        for _, row in islice(_iter_rows(location, encoding, separator), _HEAD_ROW_COUNT):
            rows.append(row)
            character_count += sum(map(len, row))
            if character_count > _HEAD_CHARACTER_COUNT and len(rows) > _HEAD_ROW_COUNT // 10:
                break
    return rows


def _choose_separator(rows_by_separator: dict[str, list[list[str]]]) -> str:
    """Return the first separator that yields the most fractional numbers in a row, and then the most such rows.

    Integers have less weight, since an integer may be the end of a name.
    """
    scores = {}
    for separator, rows in rows_by_separator.items():
        numbers = list(map(_extract_numbers, rows))
        # Of equally long rows the last is taken, since the first may be a numbered header.
        longest_row = max(reversed(numbers), key=len, default=[])
        fraction_count = sum(not number.lstrip("+-").isdigit() for number in longest_row)
        scores[separator] = len(longest_row), fraction_count, sum(2 * len(row) > len(longest_row) for row in numbers)
    max_count = max(score[0] for score in scores.values())
    return max(scores, key=lambda separator: (3 * scores[separator][0] > max_count, *scores[separator][1:]))


def _extract_numbers(row: list[str]) -> list[str]:
    """Return the cells that are numbers, and the values of those that are vectors."""
    numbers = []
    for cell in row:
        # A whole line of bare numbers in one cell, or a tab inside a cell, is the sign of a wrong separator.
        is_delimited = "\t" not in cell and (len(row) > 1 or cell.endswith(("]", ")", "}")))
        if _NUMBER.fullmatch(cell):
            numbers.append(cell)
        elif is_delimited and count_vector_values(cell):
            numbers += split_vector(cell) or []
    return numbers


def _count_numbers(row: list[str]) -> int:
    return len(_extract_numbers(row))


def _find_header(rows: list[list[str]], first_index: int) -> tuple[list[str], int]:
    """Return the header, if any, and the index of the first data row. ``first_index`` is the first with numbers."""
    first_row = rows[first_index]
    # pandas numbers the columns of an array.
    if _is_sequence([cell for cell in first_row if _NUMBER.fullmatch(cell)]):
        return first_row, first_index + 1
    min_length = max(min(2, len(first_row)), len(first_row) - 1)
    candidates = [index for index in range(first_index) if len(rows[index]) >= min_length]
    # The rows between the header and `first_index` are incomplete data, which must be reported.
    incomplete_indices = [index for index in candidates if _has_missing_value(rows[index])]
    header_indices = [index for index in candidates if index not in incomplete_indices]
    if not header_indices:
        return [], min(incomplete_indices, default=first_index)
    header = rows[header_indices[-1]]
    # numpy.savetxt writes its header as a comment.
    is_marker_separate = header[0] == "#" and len(header) > len(first_row)
    header = header[1:] if is_marker_separate else [header[0].lstrip("# "), *header[1:]]
    return header, header_indices[-1] + 1


def _has_missing_value(row: list[str]) -> bool:
    return any(cell and cell.lower() in (*_MISSING_VALUES, "[]") for cell in row)


def _is_sequence(cells: Sequence[str]) -> bool:
    """Return whether the cells count up from 0 or 1."""
    return len(cells) > 1 and any(list(cells) == list(map(str, range(start, start + len(cells)))) for start in (0, 1))


def _is_data_row(row: list[str], header: list[str]) -> bool:
    """Return whether ``row`` is neither empty, a comment nor a repeated ``header``."""
    is_comment = bool(row) and row[0].startswith("#") and _count_numbers(row) < 2
    return bool(row) and not is_comment and row != header


def _name_columns(header: list[str], column_count: int) -> list[str]:
    """Return a unique name for each column. An empty or repeated heading gets the column's 1-based position.

    With a ``header`` the position is in parentheses, so that it is not mistaken for one of the numbered columns.
    """
    names: dict[str, None] = {}
    for position, name in enumerate(header + [""] * (column_count - len(header)), start=1):
        if not name or name in names:
            name = f"{name} ({position})".strip() if header else str(position)
        names[name] = None
    return list(names)


def _describe_column(name: str, cells: list[str]) -> Field:
    """Infer a column's kind from the majority of its ``cells``, so that an invalid cell does not make it text."""
    present_cells = [cell for cell in cells if cell.lower() not in _MISSING_VALUES]
    numbers = [_parse_number(cell) for cell in present_cells if _NUMBER.fullmatch(cell)]
    field = Field(name, (_HEAD_ROW_COUNT,), "text", has_repeats=len(set(cells)) < len(cells))
    if 2 * len(numbers) > len(present_cells) or not present_cells:
        kind: Kind = "integer" if all(number.is_integer() for number in numbers) else "float"
        return replace(field, kind=kind if present_cells or _has_missing_value(cells) else "other")
    value_counts = sorted(map(count_vector_values, present_cells))
    median_count = value_counts[len(value_counts) // 2]
    if median_count:
        return replace(field, shape=(_HEAD_ROW_COUNT, median_count), kind="float")
    return replace(field, kind="path") if all(map(IMAGE_SUFFIX.search, present_cells)) else field


def _parse_number(cell: str) -> float:
    """Parse ``cell``, which may have a decimal comma. Return NaN if it is not a number."""
    return float(cell.replace(",", ".").replace("\u2212", "-")) if _NUMBER.fullmatch(cell) else np.nan


def _parse_numbers(cells: Iterable[str]) -> Array:
    """Parse ``cells`` as float32 with NumPy, or with the slower `_parse_number` if that fails."""
    try:
        return np.array(cells, np.float32)
    except ValueError:
        return np.array(list(map(_parse_number, cells)), np.float32)


def _parse_label(cell: str, column: Field, line_description: str) -> str:
    """Return ``cell`` as a normalized label, or raise `InputError`."""
    if "\n" in cell or "\r" in cell:
        raise InputError(f"{line_description} has a label that spans lines. Check for a quote that is not closed.")
    if not cell:
        raise InputError(f"{line_description} has no label. Fill it in, or delete the line.")
    # numpy.savetxt writes 7 as 7.000e+00, and pandas may write 7.0.
    if column.kind == "integer" and "." in cell and _NUMBER.fullmatch(cell):
        number = _parse_number(cell)
        if not number.is_integer():
            raise InputError(
                f"{line_description} has {cell} in column {column.name}, which was taken for integer labels. "
                "Name the columns with ",
                Parameter("label"),
                " and ",
                Parameter("embedding_column"),
                ".",
            )
        return str(int(number))
    return csv_manifest.normalize_spaces(cell)
