"""A parser for lists of pairs in the format of LFW's ``pairs.txt``, as text editors and spreadsheets save them."""

import csv
import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np

from bigface.errors import InputError
from bigface.evaluation.labeled_dataset import LabeledDataset
from bigface.execution.label_text import normalize_label
from bigface.ingestion.readers.csv_manifest import iter_text_lines
from bigface.linalg.blocks import Array
from bigface.storage.addresses import Location

_DEFAULT_FOLD_COUNT = 10
_INTEGER_PATTERN = re.compile(r"([0-9]{1,9})([.,]0*)?")
# Row indices for an image reference that matches no file, or several.
_MISSING = -1
_AMBIGUOUS = -2

ImageReference = tuple[str, int]
"""A label, and the last number in the image's file name."""

_PairsByLine = dict[int, tuple[ImageReference, ImageReference]]


class PairList(NamedTuple):
    row_indices: Array
    """The rows of the dataset, of shape (n_pairs, 2)."""
    mated_mask: Array
    fold_indices: Array


def read_pairs(location: Location, dataset: LabeledDataset, encoding: str) -> PairList:
    """Read a list of pairs, and resolve it to rows of ``dataset``.

    ``name 1 2`` is a mated pair, and ``name 1 other 2`` a non-mated pair. An optional header such as ``10 300`` gives
    the number of folds, and the number of pairs of each kind in a fold.
    """
    header, pairs_by_line = _parse_pairs(location, encoding)
    row_indices = _resolve_row_indices(pairs_by_line, dataset, location)
    pair_count = len(row_indices)
    mated_mask = dataset.labels.indices[row_indices[:, 0]] == dataset.labels.indices[row_indices[:, 1]]
    minority_count = min(mated_mask.sum(), (~mated_mask).sum())
    if minority_count < 2:
        raise InputError(
            f"{location} must list two pairs or more of one person ('name 1 2'), and of two ('name 1 other 2')."
        )
    if header and pair_count != 2 * np.prod(header):
        raise InputError(
            f"The first line of {location} declares {2 * np.prod(header):,} pairs, but the file has {pair_count:,}. "
            "Copy the file again, or correct or delete that line."
        )
    if len(header) == 2 and header[0] > 1:
        return PairList(row_indices, mated_mask, np.arange(pair_count) // (2 * header[1]))
    # Each kind of pair is divided into consecutive runs, which reproduces LFW's folds if only the header is missing.
    fold_count = min(_DEFAULT_FOLD_COUNT, minority_count)
    fold_indices = np.empty(pair_count, int)
    for kind_mask in (mated_mask, ~mated_mask):
        fold_indices[kind_mask] = np.arange(kind_mask.sum()) * fold_count // kind_mask.sum()
    return PairList(row_indices, mated_mask, fold_indices)


def _parse_pairs(location: Location, encoding: str) -> tuple[list[int], _PairsByLine]:
    """Return the numbers of the header, which may be absent, and the pair on each line."""
    header: list[int] = []
    pairs_by_line: _PairsByLine = {}
    for line_number, cells in _iter_line_cells(location, encoding):
        numbers = list(map(_parse_integer, cells))
        if len(cells) == 3 and min(numbers[1:]) >= 0:
            pairs_by_line[line_number] = (cells[0], numbers[1]), (cells[0], numbers[2])
        elif len(cells) == 4 and min(numbers[1::2]) >= 0:
            pairs_by_line[line_number] = (cells[0], numbers[1]), (cells[2], numbers[3])
        elif not pairs_by_line and len(cells) <= 2 and min(numbers) > 0:
            header = numbers
        elif pairs_by_line and max(numbers) >= 0:  # Any other line is a title or a comment.
            raise InputError(f"Line {line_number} of {location} is not a pair. Write 'name 1 2', or 'name 1 other 2'.")
    return header, pairs_by_line


def _parse_integer(cell: str) -> int:
    """Return the non-negative integer in ``cell``, which may be written as ``1.0``, or -1 if it is not one."""
    match = _INTEGER_PATTERN.fullmatch(cell)
    return int(match[1]) if match else -1


def _iter_line_cells(location: Location, encoding: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the 1-based number and the non-empty cells of each line, except blank lines and ``#`` comments."""
    for line_number, raw_line in enumerate(iter_text_lines(location, encoding), start=1):
        line = re.sub("[\ufeff\u200b]", "", raw_line).strip()
        if line.startswith("#"):
            continue
        delimiter = next((character for character in "\t;|," if character in line), " ")
        try:
            raw_cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        except csv.Error as error:
            raise InputError(f"Line {line_number} of {location} cannot be read: {error}.") from None
        if cells := [cell.strip() for cell in raw_cells if cell.strip()]:
            yield line_number, cells


def _resolve_row_indices(pairs_by_line: _PairsByLine, dataset: LabeledDataset, location: Location) -> Array:
    """Return the rows of the pairs, of shape (n_pairs, 2). Each reference must match exactly one file."""
    rows_by_reference = _index_image_references(dataset)
    references = [(line_number, *reference) for line_number, pair in pairs_by_line.items() for reference in pair]
    row_indices = np.array(
        [rows_by_reference.get((_normalize_pair_label(label), number), _MISSING) for _, label, number in references],
        int,
    )
    if (row_indices < 0).any():
        first_index = np.argmax(row_indices < 0)
        line_number, label, number = references[first_index]
        reference_text = f"photo {number} of {label!r}, on line {line_number} of {location}"
        if row_indices[first_index] == _AMBIGUOUS:
            raise InputError(f"Several files match {reference_text}. Give each of a person's photos a unique number.")
        missing_count = len({references[index][1:] for index in np.flatnonzero(row_indices == _MISSING)})
        raise InputError(
            f"The face set lacks {missing_count:,} of the photos in the pairs, such as {reference_text}. "
            "Ingest all of them, and check which files the ingest skipped."
        )
    return row_indices.reshape(-1, 2)


def _index_image_references(dataset: LabeledDataset) -> dict[ImageReference, int]:
    """Map the normalized label and the file number of each image to its row, or to ``_AMBIGUOUS``."""
    file_names = dataset.samples.file_names
    if file_names is None:
        raise InputError("Pairs refer to photos by the numbers in their file names, but the samples have no files.")
    rows_by_reference: dict[ImageReference, int] = {}
    for row_index, (label, file_name) in enumerate(zip(dataset.labels.to_array().tolist(), file_names, strict=True)):
        if match := re.search(r"([0-9]{1,9})\D*$", PurePosixPath(file_name).stem):
            reference = _normalize_pair_label(label), int(match[1])
            rows_by_reference[reference] = _AMBIGUOUS if reference in rows_by_reference else row_index
    return rows_by_reference


def _normalize_pair_label(label: object) -> str:
    """Return ``label`` as normalized text, with each run of underscores and spaces replaced by one space."""
    return " ".join(normalize_label(label).replace("_", " ").split())
