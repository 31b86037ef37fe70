"""Columns that hold one vector in each cell, as arrays, lists or text such as ``[0.1, 0.2]``."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bigface.errors import InputError
from bigface.linalg.blocks import Array

# Python, JSON, NumPy, PyTorch and PostgreSQL: [...], (...), {...}, array([...], dtype=float32), tensor([...]).
_BRACKETED = re.compile(r"(?:array|tensor)\(\[+([^][]*)\]+[^][]*\)|[\[({]+([^][{}]*)[\])}]+")
_NUMPY_SCALAR = re.compile(r"np\.\w+\(|\)")
_NUMBER_LIST = re.compile(r"[-+.,\d eE]+")
_INSPECTED_CELL_COUNT = 16


def split_vector(text: str) -> list[str] | None:
    """Return the unparsed values of a vector in text, or None if ``text`` is not a list."""
    text = text.strip().replace("\u2212", "-")
    if match := _BRACKETED.fullmatch(text):
        text = _NUMPY_SCALAR.sub("", match[1] or match[2] or "")
    elif not _NUMBER_LIST.fullmatch(text):
        return None
    return text.replace(",", " ").replace(";", " ").split()


def count_vector_values(text: str) -> int:
    """Return the length of the vector in ``text``, or 0 unless it has at least 2 numbers."""
    values = split_vector(text) or []
    try:
        np.array([value for value in values if value != "..."], float)
    except ValueError:
        return 0
    return len(values) if len(values) > 1 else 0


def parse_vector(text: str, location: str) -> Array:
    """Return the float32 vector in ``text``. ``location``, such as "Row 3", starts an error's message."""
    values = split_vector(text)
    if not values:
        raise InputError(f"{location} has no embedding: found {text[:40]!r}. Fill it in, or delete the row.")
    if "..." in values:
        raise InputError(
            f"{location} has an embedding that was abbreviated with '...' when it was saved, so values are lost. "
            "Convert each array with .tolist() before saving, or save as Parquet."
        )
    try:
        return np.array(values, np.float32)
    except ValueError as error:
        raise InputError(f"{location} has an embedding with an invalid number ({error}). Correct it.") from None


def stack_vectors(cells: Sequence[Any], describe_row: Callable[[int], str] = "Row {}".format) -> Array:
    """Stack cells into an array of shape (len(cells), ...). ``describe_row`` names a cell's index in errors."""
    vectors = []
    for index, cell in enumerate(cells):
        vector = parse_vector(cell, describe_row(index)) if isinstance(cell, str) else np.asarray(cell)
        if not (vector.ndim and vector.size):
            raise InputError(f"{describe_row(index)} has no embedding: found {cell!r}. Fill it in, or delete the row.")
        vectors.append(vector)
        if vector.shape != vectors[0].shape:
            raise InputError(
                f"{describe_row(index)} has an embedding of shape {vector.shape}, and the rows before it have "
                f"{vectors[0].shape}. All samples must have one shape."
            )
    return np.stack(vectors)


def is_text_vector(cell: Any) -> bool:
    """Return whether ``cell`` is a string that lists at least 2 numbers."""
    return isinstance(cell, str) and count_vector_values(cell) > 0


def is_vector_column(array: Array) -> bool:
    """Return whether ``array``, of shape (n,) or (n, 1), has a vector in each cell, judging by its first cells."""
    if array.dtype.kind not in "OUT" or not array.ndim or array.shape[1:] not in ((), (1,)):
        return False
    cells = array[:_INSPECTED_CELL_COUNT].reshape(-1).tolist()
    return any(is_text_vector(cell) or np.ndim(cell) > 0 for cell in cells)
