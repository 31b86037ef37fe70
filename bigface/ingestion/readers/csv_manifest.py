"""CSV lists of image paths and labels, as spreadsheets and editors save them."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from typing import Any, NamedTuple, Self

import webencodings

from bigface import progress
from bigface.dataset.ingest_report import logger
from bigface.errors import InputError, Parameter
from bigface.ingestion.readers.dataset_reader import ImageReader, SourceSpec
from bigface.ingestion.readers.file_tree import IMAGE_SUFFIX, FileEntry, is_ignored_file, make_stored_entry
from bigface.ingestion.readers.source_item import SourceItem
from bigface.storage.addresses import Location, resolve_location

LIST_SUFFIX = re.compile(r"\.(csv|tsv|tab|txt|lst|list|ext)$", re.IGNORECASE)

SEPARATORS = "\t;|, "
_HEAD_LINE_COUNT = 100
_MAX_LINE_LENGTH = 100_000
_PATH_NAMES = ("path", "filepath", "imagepath", "file", "filename", "image", "img", "photo")
_LABEL_NAMES = ("person", "label", "identity", "subject", "personid", "subjectid", "name", "class")
_LINE_ENDS = re.compile(r"(?<=\n)|(?<=\r)(?=[^\n])")


def iter_text_lines(location: Location, encoding: str, max_length: int = _MAX_LINE_LENGTH) -> Iterator[str]:
    """Yield the lines of a text file, with their line endings. A byte order mark overrides ``encoding``.

    Raises `InputError` for a line of more than ``max_length`` characters, before all of it is in memory.
    """
    with location.parent.open(location.name) as stream:
        try:
            byte_chunks = iter(partial(stream.read, 1 << 16), b"")
            text_chunks, _ = webencodings.iter_decode(byte_chunks, encoding, "strict")
            incomplete_line = ""
            line_count = 0
            for chunk in text_chunks:
                *lines, incomplete_line = _LINE_ENDS.split(incomplete_line + chunk)
                if "\0" in chunk:
                    raise UnicodeError
                line_count += len(lines)
                if len(incomplete_line) > max_length:
                    raise InputError(
                        f"Line {line_count + 1} of {location} has more than {max_length:,} characters. "
                        "Check that this is the right file, with one entry per line."
                    )
                yield from lines
            yield incomplete_line
        except UnicodeError:
            raise InputError(
                f"{location} is not {encoding} text, or contains a NUL. Save it as UTF-8, "
                "or specify its encoding, as in ",
                Parameter("encoding", "windows-1252"),
                ".",
            ) from None
        except LookupError:
            raise InputError(f"The encoding {encoding!r} is unknown. Try utf-8, utf-16 or windows-1252.") from None


@dataclass(frozen=True)
class CsvManifestReader(ImageReader[Location]):
    """Reads the images that a CSV file lists, as one shard. The layout is detected from its first lines."""

    kind = "list"
    description = "a list of images saved as CSV or TSV"
    option_names = ("label",)

    location: Location
    encoding: str
    separator: str
    first_row_index: int
    """The rows before this one are the title and the header."""
    column_names: list[str]
    """A column without a heading is named by its 1-based position."""
    path_column: int
    label_column: int

    @classmethod
    def can_read(cls, location: Location) -> bool:
        return bool(LIST_SUFFIX.search(location.name)) and location.is_file()

    @classmethod
    def from_source(cls, source: SourceSpec, cleanup: ExitStack) -> Self:
        location = source.location
        encoding = source.options.encoding
        head_lines = list(islice(iter_text_lines(location, encoding), _HEAD_LINE_COUNT))
        separator, rows, image_row_index, is_image_path = _find_first_image(location, head_lines)
        image_row = rows[image_row_index]
        image_columns = [index for index, cell in enumerate(image_row) if is_image_path(cell)]
        header, first_row_index = _find_header(rows, image_row_index, image_columns[0])
        column_names = _name_columns(header, max(len(header), len(image_row)))
        path_columns = _find_named_columns(column_names, _PATH_NAMES, image_columns) or image_columns
        path_column = path_columns[0]
        nonempty_columns = {
            index
            for row in (header, *rows[first_row_index:])
            for index, cell in enumerate(row[: len(column_names)])
            if cell
        }
        label_candidates = sorted(nonempty_columns - {path_column})
        label_column = _choose_label_column(location, column_names, label_candidates, source.options.label)
        return cls(location, encoding, separator, first_row_index, column_names, path_column, label_column)

    def list_shards(self) -> list[Location]:
        return [self.location]

    def read_shard(self, shard: Location) -> Iterator[SourceItem]:
        csv_reader = create_csv_reader(iter_text_lines(shard, self.encoding), self.separator)
        extra_columns = {
            name: index
            for index, name in enumerate(self.column_names)
            if index not in (self.path_column, self.label_column)
        }
        try:
            for row in map(clean_row, islice(csv_reader, self.first_row_index, None)):
                is_comment = row and row[0].startswith("#") and not _has_path(row, self.path_column)
                if not row or is_comment or row == self.column_names:
                    continue
                line_description = f"line {csv_reader.line_num} of {shard}"
                row = self._validate_row(row, line_description)
                file = _make_listed_entry(shard, row[self.path_column])
                columns = {name: row[index] for name, index in extra_columns.items()}
                label = normalize_spaces(row[self.label_column])
                yield SourceItem(file, label, columns, f"has no label on {line_description}", is_explicit=True)
        except csv.Error as error:
            raise InputError(
                f"Line {csv_reader.line_num} of {shard} cannot be read: {error}. Check its quotes."
            ) from None

    def get_progress_total(self) -> progress.Total:
        return self._count_items

    def _count_items(self) -> int:
        return sum(1 for _ in self.iter_items())

    def _validate_row(self, row: list[str], line_description: str) -> list[str]:
        """Return ``row`` padded to the number of columns, or raise `InputError`."""
        column_count = len(self.column_names)
        if len(row) > column_count:
            raise InputError(
                f"There are {len(row)} cells on {line_description} and {column_count} columns. "
                f"Put quotes around a value that contains {self.separator!r}."
            )
        row = row + [""] * (column_count - len(row))
        if not row[self.path_column]:
            raise InputError(f"There is no path on {line_description}. Fill it in, or delete the line.")
        if "\n" in row[self.label_column] or "\r" in row[self.label_column]:
            raise InputError(
                f"The label that ends on {line_description} spans lines. Check for a quote that is not closed."
            )
        return row


def normalize_spaces(label: str) -> str:
    """Replace each run of whitespace with one space, so that a no-break space cannot split an identity."""
    return " ".join(label.split())


def create_csv_reader(lines: Iterable[str], separator: str) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _iter_parsable_rows(lines: list[str], separator: str) -> Iterator[list[str]]:
    """Yield rows until a cell exceeds the csv module's limit, as after a wrong separator or an unclosed quote."""
    with suppress(csv.Error):
        yield from map(clean_row, create_csv_reader(lines, separator))


def clean_row(row: list[str]) -> list[str]:
    """Strip whitespace and zero-width characters from each cell, and drop the trailing empty cells."""
    cells = [cell.strip().strip("\ufeff\u200b") for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _make_listed_entry(list_location: Location, path: str) -> FileEntry:
    """Return the entry for a path or URL in a list. A relative path starts at the directory of ``list_location``."""
    path = path.replace("\\", "/")
    if "://" in path:
        remote_location = resolve_location(path)
        return make_stored_entry(remote_location.parent, remote_location.name, path)
    return make_stored_entry(list_location.parent, path)


def is_existing_image(list_location: Location, cell: str) -> bool:
    """Return whether ``cell`` is the path of an existing file that is not ignored. A URL is never requested."""
    if "://" in cell or is_ignored_file(cell.rpartition("/")[2]):
        return False
    try:
        _make_listed_entry(list_location, cell).stat()
    except (OSError, ValueError):
        return False
    return True


class _FirstImage(NamedTuple):
    """The first row of a list that has an image path."""

    separator: str
    rows: list[list[str]]
    """The first lines of the list, split at ``separator``."""
    row_index: int
    is_image_path: Callable[[str], Any]
    """The predicate that recognized the path."""


def _find_first_image(location: Location, head_lines: list[str]) -> _FirstImage:
    """Find the separator that isolates a path: of a file that exists or, failing that, with an image suffix."""
    rows_by_separator = {separator: list(_iter_parsable_rows(head_lines, separator)) for separator in SEPARATORS}
    predicates: tuple[Callable[[str], Any], ...] = (cache(partial(is_existing_image, location)), IMAGE_SUFFIX.search)
    for is_image_path in predicates:
        for separator, rows in rows_by_separator.items():
            for row_index, row in enumerate(rows):
                if _has_several_values(row) and any(map(is_image_path, row)):
                    return _FirstImage(separator, rows, row_index, is_image_path)
    raise InputError(
        f"None of the first {_HEAD_LINE_COUNT} lines of {location} has both the path of an image and a label. "
        "Separate them with a comma, semicolon or tab. Relative paths start at the directory of the list."
    )


def _has_several_values(row: list[str]) -> bool:
    return sum(map(bool, row)) > 1


def _get_cell(row: list[str], column: int) -> str:
    """Return the cell of ``row`` at index ``column``, or an empty string if the row is shorter."""
    return row[column] if column < len(row) else ""


def _has_path(row: list[str], column: int) -> bool:
    """Return whether the cell at index ``column`` has the syntax of a path."""
    cell = _get_cell(row, column)
    return bool(IMAGE_SUFFIX.search(cell) or (len(row) > 1 and re.fullmatch(r"\S+[/\\]\S+", cell)))


def _find_header(rows: list[list[str]], image_row_index: int, path_column: int) -> tuple[list[str], int]:
    """Return the header, which is empty if there is none, and the index of the first data row.

    Data rows whose files are missing may precede ``image_row_index``, the first row with a recognized image.
    """
    first_row_index = next(
        index for index, row in enumerate(rows) if index == image_row_index or _has_path(row, path_column)
    )
    candidates = [
        index
        for index in reversed(range(image_row_index))
        if _has_several_values(rows[index]) and _get_cell(rows[index], path_column)
    ]
    known_names = {*_PATH_NAMES, *_LABEL_NAMES}
    named_candidates = [index for index in candidates if known_names & set(map(_normalize_column_name, rows[index]))]
    for index in named_candidates or [index for index in candidates if index < first_row_index]:
        if not IMAGE_SUFFIX.search(rows[index][path_column]):
            return rows[index], index + 1
    return [], first_row_index


def _name_columns(header: list[str], column_count: int) -> list[str]:
    """Return a name for each column. An empty or repeated heading gets the column's 1-based position appended."""
    names: list[str] = []
    for position, name in enumerate(header + [""] * (column_count - len(header)), start=1):
        names.append(f"{name} {position}".strip() if not name or name in names else name)
    return names


def _normalize_column_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


def _find_named_columns(column_names: list[str], requested_names: Iterable[str], candidates: list[int]) -> list[int]:
    """Return the column indices in ``candidates`` that have one of ``requested_names``, in the order of those."""
    return [
        index
        for name in requested_names
        for index in candidates
        if _normalize_column_name(column_names[index]) == _normalize_column_name(name)
    ]


def _choose_label_column(
    location: Location, column_names: list[str], candidates: list[int], label_name: str | None
) -> int:
    """Return the index of the column ``label_name``, or else of one with a conventional name, or the only one."""
    matches = _find_named_columns(column_names, [label_name] if label_name else _LABEL_NAMES, candidates)
    if matches:
        return matches[0]
    candidate_names = [column_names[index] for index in candidates]
    if len(candidates) == 1 and not label_name:
        if not candidate_names[0].isdigit():
            logger.warning("%s has no person column, so %r is taken as the label.", location, candidate_names[0])
        return candidates[0]
    if label_name:
        problem = f"{location} has no column {label_name!r}"
    else:
        problem = f"It is unclear which column of {location} has the labels"
    raise InputError(f"{problem}. Set ", Parameter("label"), f" to one of: {', '.join(candidate_names)}.")
