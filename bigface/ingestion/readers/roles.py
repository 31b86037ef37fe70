"""Which variables of an array file, or columns of a table, hold the samples, the labels and the file names.

Each choice is either unambiguous or an error that names the candidates.
"""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from bigface.errors import InputError, Parameter
from bigface.ingestion.readers.array_dataset import ArrayReadOptions

Kind = Literal["float", "integer", "text", "path", "scalar", "binary", "other"]
"""The kind "scalar" is any other single value, such as a date or a boolean."""

MAX_ANNOTATION_WIDTH = 16
"""Boxes, poses and five-point landmarks have no more values than this, and face embeddings have more."""

_MATRIX_NAMES = ("fea", "x")
_EMBEDDING_NAMES = ("embedding", "embeddings", "descriptor", "descriptors")
_SAMPLE_NAMES = (*_MATRIX_NAMES, *_EMBEDDING_NAMES, "images", "faces", "features", "vectors", "data", "arr0")
_ANNOTATION = re.compile(
    r"box|^(face)?rect|landmark|keypoint|attr|^(kps|lmk?s?|pts|points?|pose|scores?|conf(idence)?|quality|yaw|pitch|roll)\d*d?$"
)
_FILE_NAMES = ("file", "files", "path", "paths", "filename", "filenames", "file_name", "image_path", "image", "photo")
_METADATA_NAMES = ("split", "set", "fold", "camera", "source", "dataset", "model", "url", "date", "time", "timestamp")

_IDENTITY_NAMES = ("identity", "identities", "subject", "subjects", "personid", "subjectid", "identityid")
# In order of precedence. A generic name counts only where nothing else could be the label.
_LABEL_COLUMNS = ("gnd", "person", "labels", "label", *_IDENTITY_NAMES, "people", "names", "name", "class")
_GENERIC_LABEL_COLUMNS = ("y", "target", "targets")
_LABEL_VARIABLES = ("gnd", "person", *_IDENTITY_NAMES, "y", "labels", "label", "people")
_GENERIC_LABEL_VARIABLES = ("names", "name", "target", "targets", "arr1")


@dataclass(frozen=True)
class Field:
    """A variable of an array file, or a column of a table, whose ``shape`` starts with the number of rows."""

    name: str
    shape: tuple[int, ...]
    kind: Kind
    has_repeats: bool = False
    """Whether a value occurs more than once in the inspected rows."""

    @property
    def normalized_name(self) -> str:
        """The name without its HDF5 group, case or punctuation."""
        return re.sub(r"[\W_]", "", self.name.rpartition("/")[2]).casefold()

    @property
    def group(self) -> str:
        """The path of its HDF5 group, or an empty string."""
        return self.name.rpartition("/")[0]

    @property
    def value_count(self) -> int:
        """The number of values in each row."""
        return math.prod(self.shape[1:])

    @property
    def is_numeric(self) -> bool:
        return self.kind in ("float", "integer")

    @property
    def is_matrix(self) -> bool:
        """Whether more than one axis is longer than 1."""
        return sum(size > 1 for size in self.shape) > 1

    @property
    def is_named_embedding(self) -> bool:
        return self.normalized_name in _EMBEDDING_NAMES


class VariableRoles(NamedTuple):
    """The names of the variables that hold the samples, the labels and the file names."""

    samples: str
    labels: str | None
    files: str | None


def get_dtype_kind(kind_code: str) -> Kind:
    """Convert a NumPy ``dtype.kind``."""
    return "float" if kind_code == "f" else "integer" if kind_code in "biu" else "text"


def assign_variable_roles(
    options: ArrayReadOptions, fields: Sequence[Field], allow_any_name: bool = False
) -> VariableRoles:
    """Assign the roles in an array file. With ``allow_any_name``, its only matrix needs no conventional name."""
    if options.embedding_column is not None:
        samples = require_field(options, fields, options.embedding_column, "embedding_column")
    else:
        eligible_fields = [
            field
            for field in fields
            if field.normalized_name in _SAMPLE_NAMES or (allow_any_name and field.is_numeric and field.is_matrix)
        ]
        candidates = find_sample_candidates(eligible_fields, fields, options.feature_count)
        if len(candidates) != 1:
            raise InputError(
                f"{options.location} holds {format_names(candidates or fields)}, and it is unclear which has "
                "the samples. Name it with ",
                Parameter("embedding_column"),
                ", or call the samples X and the labels y.",
            )
        (samples,) = candidates
    other_fields = [field for field in fields if field is not samples]
    vector_fields = [field for field in other_fields if field.shape and (field.kind == "text" or not field.is_matrix)]
    per_row_fields = [
        field for field in vector_fields if set(field.shape) & set(samples.shape) - {1} or 1 in samples.shape
    ]
    # Labels of the wrong length or shape are still chosen last, so that the error is about them.
    label = None
    if options.needs_labels or options.label:
        sibling_fields = [field for field in per_row_fields if field.group == samples.group]
        for candidates in (sibling_fields, per_row_fields, other_fields):
            label = label or _choose_label(
                options, candidates, other_fields, _LABEL_VARIABLES, _GENERIC_LABEL_VARIABLES, ()
            )
    files = choose_file_field(_filter_preferred(per_row_fields, lambda field: field.group == samples.group))
    return VariableRoles(samples.name, label.name if label else None, files.name if files else None)


def find_sample_candidates(
    eligible_fields: Sequence[Field], fields: Sequence[Field], feature_count: int | None
) -> list[Field]:
    """Return the ``eligible_fields`` that are most likely to be samples of ``feature_count`` values.

    ``fields`` are all fields of the file, among which an x and a y of the same shape are coordinates.
    """
    y_shapes = {field.shape for field in fields if field.normalized_name == "y"}

    def is_annotation(field: Field) -> bool:
        is_coordinate = field.normalized_name in ("x", "y") and field.shape in y_shapes and len(eligible_fields) > 1
        return is_coordinate or bool(_ANNOTATION.search(field.normalized_name))

    candidates = [field for field in eligible_fields if not is_annotation(field)]
    preferences: list[Callable[[Field], bool]] = [
        lambda field: field.value_count == feature_count,
        lambda field: (field.is_numeric and field.is_matrix) or field.is_named_embedding,
        lambda field: field.name.rpartition("/")[2].casefold() in _MATRIX_NAMES,
        lambda field: field.value_count > MAX_ANNOTATION_WIDTH or field.is_named_embedding,
        lambda field: field.normalized_name in _SAMPLE_NAMES and field.normalized_name != "x",
        lambda field: not field.group,
    ]
    for preference in preferences:
        candidates = _filter_preferred(candidates, preference)
    return candidates


def choose_label_column(options: ArrayReadOptions, columns: Sequence[Field]) -> Field | None:
    """Return the label column, or None. ``columns`` are a table's scalar columns, apart from the embedding."""
    candidates = [column for column in columns if column.kind != "path"]
    competitors = [
        column
        for column in candidates
        if column.normalized_name not in _METADATA_NAMES
        and column.name.lower() not in _FILE_NAMES
        and (column.kind == "text" or (column.normalized_name.endswith("id") and column.has_repeats))
    ]
    return _choose_label(options, candidates, columns, _LABEL_COLUMNS, _GENERIC_LABEL_COLUMNS, competitors)


def _choose_label(
    options: ArrayReadOptions,
    candidates: Sequence[Field],
    fields: Sequence[Field],
    label_names: Sequence[str],
    generic_names: Sequence[str],
    competitors: Sequence[Field],
) -> Field | None:
    """Return the field that ``options.label`` names, or else the candidate with the first of ``label_names``.

    Failing that, a candidate with one of ``generic_names`` is returned, provided that none of ``competitors``, the
    other fields that could hold labels, makes the choice ambiguous.
    """
    if options.label is not None:
        return require_field(options, fields, options.label, "label")
    # If there is an x of the same shape, y is a coordinate.
    x_shapes = {field.shape for field in fields if field.normalized_name == "x" and field.is_numeric}
    candidates = [
        field
        for field in candidates
        if not (field.normalized_name == "y" and field.is_numeric and field.shape in x_shapes)
    ]
    for name in label_names:
        matches = [field for field in candidates if field.normalized_name == name]
        if matches:
            break
    else:
        generic_matches = [field for field in candidates if field.normalized_name in generic_names]
        if not generic_matches:
            return None
        matches = list(dict.fromkeys([*generic_matches, *competitors]))
    if len(matches) > 1:
        raise InputError(
            f"It is unclear what holds the labels in {options.location}. Set ",
            Parameter("label"),
            f" to one of: {format_names(matches)}.",
        )
    return matches[0]


def choose_file_field(fields: Sequence[Field]) -> Field | None:
    """Return the field with the first of `_FILE_NAMES` that matches exactly one, or None."""
    for name in _FILE_NAMES:
        matches = _find_by_name(fields, name)
        if len(matches) == 1:
            return matches[0]
    return None


def require_field(options: ArrayReadOptions, fields: Sequence[Field], name: str, parameter_name: str) -> Field:
    """Return the one field called ``name``, the value of the option ``parameter_name``, or raise `InputError`."""
    matches = _find_by_name(fields, name)
    if len(matches) != 1:
        raise InputError(
            f"{options.location} has no {name!r}. Set ",
            Parameter(parameter_name),
            f" to one of: {format_names(matches or fields)}.",
        )
    return matches[0]


def _find_by_name(fields: Sequence[Field], name: str) -> list[Field]:
    """Return the fields that match ``name`` exactly, or else without case, or else without their HDF5 group."""
    return (
        [field for field in fields if field.name == name]
        or [field for field in fields if field.name.casefold() == name.casefold()]
        or [field for field in fields if field.name.rpartition("/")[2].casefold() == name.casefold()]
    )


def _filter_preferred(fields: Sequence[Field], predicate: Callable[[Field], bool]) -> list[Field]:
    """Return the ``fields`` that satisfy ``predicate``, or all of them if none does."""
    return list(filter(predicate, fields)) or list(fields)


def format_names(fields: Iterable[Field], max_count: int = 12) -> str:
    """Join the names of ``fields`` with commas, eliding the middle of a list longer than ``max_count``."""
    names = [field.name for field in fields]
    if len(names) > max_count:
        names[max_count // 2 : -max_count // 2] = ["..."]
    return ", ".join(names) or "nothing"
