"""Tables of embeddings in any format: the roles of their columns, and unpacking their rows."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from bigface.errors import InputError, MessagePart, Parameter
from bigface.execution.text_columns import SpilledTextColumn, TextSpillFile
from bigface.ingestion.readers.array_dataset import VALUE_BATCH_SIZE, ArrayDataset, ArrayReadOptions, collect_labels
from bigface.ingestion.readers.numpy_files import wrap_memory_map
from bigface.ingestion.readers.roles import (
    MAX_ANNOTATION_WIDTH,
    Field,
    choose_file_field,
    choose_label_column,
    find_sample_candidates,
    format_names,
    require_field,
)
from bigface.linalg.blocks import Array

_NUMBERED_NAME = re.compile(r"(.*?)([0-9]+)([^0-9]*)")
_EMBEDDING_PARAMETER = Parameter("embedding_column")


class TableRoles(NamedTuple):
    """The columns of a table that hold the embedding, the label and the other values."""

    embedding: list[Field]
    """One column of vectors, or a column for each value."""
    label: Field | None
    text_columns: dict[str, Field]
    """The columns that are kept as text, by their names in the face set."""


class TableBatch(NamedTuple):
    """Consecutive rows of a table: embeddings of shape (n_rows, n_features), labels, and text by column."""

    embeddings: Array
    labels: list[Any]
    texts: dict[str, list[str]]


@dataclass(frozen=True)
class ColumnGroup(Field):
    """Numbered columns, such as e0 to e127, that together hold one vector. Its name is their pattern: ``e*``."""

    members: tuple[Field, ...] = ()


def assign_column_roles(
    options: ArrayReadOptions, columns: Sequence[Field], embedding: list[Field] | None = None
) -> TableRoles:
    """Assign the roles in a table. Pass ``embedding`` if the format identifies its columns without names."""
    embedding = embedding or _choose_embedding(options, columns)
    if embedding[0].kind == "binary":
        raise InputError(
            f"The column {embedding[0].name} of {options.location} holds bytes of an unknown dtype. "
            "Save it as lists of numbers, as numpy.frombuffer(value, dtype) gives them."
        )
    embedding_names = {column.name for column in embedding}
    scalar_columns = [column for column in columns if _is_scalar(column) and column.name not in embedding_names]
    label = choose_label_column(options, scalar_columns) if options.needs_labels or options.label else None
    scalar_columns = [column for column in scalar_columns if column is not label]
    file_column = choose_file_field(scalar_columns)
    text_columns = {"file" if column is file_column else column.name: column for column in scalar_columns}
    return TableRoles(embedding, label, text_columns)


def find_embedding_candidates(columns: Sequence[Field], feature_count: int | None = None) -> list[Field]:
    """Return the columns of vectors and the `ColumnGroup` objects that are most likely to be the embedding."""
    groups = [
        group
        for group in _group_numbered_columns(columns)
        if group.kind == "float" or group.value_count > MAX_ANNOTATION_WIDTH or group.value_count == feature_count
    ]
    vector_columns = [
        column for column in columns if len(column.shape) > 1 or (column.kind == "binary" and column.is_named_embedding)
    ]
    return find_sample_candidates([*vector_columns, *groups], [*vector_columns, *groups], feature_count)


def _choose_embedding(options: ArrayReadOptions, columns: Sequence[Field]) -> list[Field]:
    """Return the columns that ``options.embedding_column`` selects, or else those of the only candidate."""
    label_name = (options.label or "").casefold()
    columns = [column for column in columns if column.name.casefold() != label_name]
    if options.embedding_column is not None:
        return _select_embedding(options, columns, options.embedding_column)
    candidates = find_embedding_candidates(columns, options.feature_count)
    if not candidates:
        raise InputError(
            f"{options.location} has no embeddings: none of its columns ({format_names(columns)}) holds vectors, and "
            "none are numbered like e0, e1, e2. Set ",
            _EMBEDDING_PARAMETER,
            " to a column NAME or a range FIRST:LAST.",
        )
    if len(candidates) > 1:
        raise InputError(
            f"It is unclear which column of {options.location} holds the embeddings. Set ",
            _EMBEDDING_PARAMETER,
            f" to one of: {format_names(candidates)}.",
        )
    (candidate,) = candidates
    if not isinstance(candidate, ColumnGroup):
        return candidates
    members = list(candidate.members)
    if members != sorted(members, key=_get_column_number):
        raise InputError(
            f"The columns {candidate.name} of {options.location} are not in numeric order. Set ",
            _EMBEDDING_PARAMETER,
            f" to '{candidate.name}' to read them in numeric order, or to '{members[0].name}:{members[-1].name}' "
            "to keep the order of the file.",
        )
    return members


def _select_embedding(options: ArrayReadOptions, columns: Sequence[Field], selector: str) -> list[Field]:
    """Return the columns of ``selector``: a name, the pattern or prefix of numbered columns, or an inclusive range."""
    groups = _group_numbered_columns(columns)
    if selector.casefold() not in (column.name.casefold() for column in columns):
        for group in groups:
            if selector == group.name or selector.rstrip("*_").casefold() == group.name.rstrip("*_").casefold():
                return sorted(group.members, key=_get_column_number)
        if ":" in selector:
            first_index, last_index = (
                columns.index(require_field(options, columns, name, _EMBEDDING_PARAMETER.name))
                for name in selector.split(":", 1)
            )
            selected_columns = list(filter(_is_scalar_number, columns[first_index : last_index + 1]))
            if selected_columns:
                return selected_columns
    grouped_names = {member.name for group in groups for member in group.members}
    choices = [*groups, *(column for column in columns if column.name not in grouped_names or column.name == selector)]
    column = require_field(options, choices, selector, _EMBEDDING_PARAMETER.name)
    if _is_scalar_number(column):
        raise InputError(
            f"The column {column.name} of {options.location} has one number in each row. Set ",
            _EMBEDDING_PARAMETER,
            " to a column of vectors, a pattern such as 'e*', or a range FIRST:LAST.",
        )
    return [column]


def _group_numbered_columns(columns: Sequence[Field]) -> list[ColumnGroup]:
    """Group the scalar columns whose names differ only in their last number, if at least two are numeric."""
    members_by_pattern = defaultdict(list)
    # A member that is not numeric stays in its group, so that it is reported and not left out of the vector.
    for column in columns:
        if len(column.shape) == 1 and (match := _NUMBERED_NAME.fullmatch(column.name)):
            members_by_pattern[f"{match[1]}*{match[3]}"].append(column)
    return [
        ColumnGroup(
            pattern,
            (members[0].shape[0], len(members)),
            "float" if any(member.kind == "float" for member in members) else "integer",
            members=tuple(members),
        )
        for pattern, members in members_by_pattern.items()
        if sum(member.is_numeric for member in members) > 1
    ]


def _get_column_number(column: Field) -> int:
    return int(re.findall("[0-9]+", column.name)[-1])


def _is_scalar(column: Field) -> bool:
    return len(column.shape) == 1 and column.kind not in ("binary", "other")


def _is_scalar_number(column: Field) -> bool:
    return len(column.shape) == 1 and column.is_numeric


def unpack_table(options: ArrayReadOptions, roles: TableRoles, batches: Iterator[TableBatch]) -> ArrayDataset:
    """Write the embeddings and the text of ``batches`` to temporary files, since a table has no random access."""
    first_batch = next(batches)
    dtype = first_batch.embeddings.dtype
    spill_file = TextSpillFile()
    columns = {name: SpilledTextColumn(spill_file) for name in roles.text_columns}
    path = options.temporary_directory / "embeddings"
    with path.open("wb") as output:

        def write_batch(batch: TableBatch) -> list[Any]:
            """Write the embeddings and the text of ``batch``, and return its labels."""
            output.write(np.ascontiguousarray(batch.embeddings, dtype).data)
            for name, texts in batch.texts.items():
                columns[name].extend(texts)
            return batch.labels

        label_batches = map(write_batch, chain([first_batch], batches))
        labels = collect_labels(_rebatch_values(label_batches))
    first_row = first_batch.embeddings[0]
    row_count = path.stat().st_size // first_row.nbytes
    memory_map = np.memmap(path, dtype, "r", shape=(row_count, len(first_row)))
    return ArrayDataset(wrap_memory_map(memory_map), labels if roles.label else None, columns)


def _rebatch_values(batches: Iterable[list[Any]]) -> Iterator[list[Any]]:
    """Regroup the values of ``batches`` into lists of `VALUE_BATCH_SIZE`."""
    values = chain.from_iterable(batches)
    return iter(lambda: list(islice(values, VALUE_BATCH_SIZE)), [])


def require_labels(options: ArrayReadOptions, roles: TableRoles) -> None:
    """Raise `InputError` if labels are needed and ``roles`` has none, so that the table is not unpacked in vain."""
    if not options.needs_labels or roles.label is not None:
        return
    remedy: tuple[MessagePart, ...] = ("Add a column named person, or",)
    if roles.text_columns:
        remedy = ("Set ", Parameter("label"), f" to one of: {format_names(roles.text_columns.values())}; or")
    raise InputError(
        f"{options.location} has no labels. ",
        *remedy,
        " pass a .npy file, or a text file with one label per line, as ",
        Parameter("labels"),
        ".",
    )
