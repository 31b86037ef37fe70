"""Labels of any scalar type, encoded as int32 indices into their sorted classes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from bigface.errors import InputError
from bigface.execution.label_text import (
    compact_string_array,
    estimate_array_bytes,
    find_closest_labels,
    hash_labels,
    hash_labels_as_text,
    normalize_label,
    to_string_array,
)
from bigface.execution.machine import release_freed_memory
from bigface.linalg.blocks import Array, iter_slices

_LABEL_TYPE_BY_DTYPE_KIND = {
    "U": "text",
    "O": "text",
    "T": "text",
    "S": "bytes",
    "f": "floats",
    "b": "booleans",
    "i": "integers",
    "u": "integers",
}
# NumPy copies int32 indices to int64, so a long index array is processed in batches of this size.
_INDEX_BATCH_SIZE = 1 << 21


@dataclass(frozen=True)
class EncodedLabels:
    """Labels in categorical form: row i has the label ``classes[indices[i]]``."""

    classes: Array
    """The sorted distinct labels, each with at least one row. Long strings are objects: see `to_string_array`."""
    indices: Array
    """The class index of each row, of shape (n_rows,)."""

    @classmethod
    def from_values(cls, y: Any, sample_count: int | None = None) -> "EncodedLabels":
        """Validate and encode the labels ``y``. If ``sample_count`` is given, there must be that many."""
        labels = y if isinstance(y, EncodedLabels) else cls._encode_array(_to_label_array(y))
        if sample_count is not None and len(labels) != sample_count:
            raise InputError(
                f"There are {sample_count:,} samples and {len(labels):,} labels. Give one label for each sample."
            )
        return labels

    @classmethod
    def _encode_array(cls, values: Array) -> "EncodedLabels":
        if not len(values):
            return cls(compact_string_array(values), np.zeros(0, np.int32))
        encoder = _IncrementalLabelEncoder()
        for row_slice in iter_slices(len(values), _INDEX_BATCH_SIZE // 8):
            encoder.add_labels(values[row_slice])
        return encoder.finalize_labels()

    @classmethod
    def from_classes(cls, classes: Array) -> "EncodedLabels":
        """Return labels with one row for each of the sorted ``classes``."""
        return cls(classes, np.arange(len(classes), dtype=np.int32))

    @classmethod
    def from_parts(cls, parts: Iterable["EncodedLabels"]) -> "EncodedLabels":
        """Concatenate ``parts``. They are consumed one at a time, so a generator never has to hold them all."""
        encoder = _IncrementalLabelEncoder()
        first_empty_part = None
        for part in parts:
            if len(part):
                encoder.add_labels(part.classes, part.indices)
            elif first_empty_part is None:
                first_empty_part = part
        if encoder.class_batches:
            return encoder.finalize_labels()
        return cls.from_values(np.zeros(0, str)) if first_empty_part is None else first_empty_part

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def nbytes(self) -> int:
        return self.indices.nbytes + estimate_array_bytes(self.classes)

    def to_array(self) -> Array:
        """Return the label of each row, of shape (n_rows,)."""
        return self.classes[self.indices]

    def hash_classes(self) -> Array:
        """Return an int64 key per class, which is the same for that label in any other `EncodedLabels`."""
        return hash_labels(self.classes)

    def count_rows_per_class(self) -> Array:
        """Return the row count of each class, of shape (n_classes,)."""
        return _count_indices(self.indices, len(self.classes))

    def take_rows(self, row_indices: Array | slice) -> "EncodedLabels":
        """Return the labels of the selected rows, re-encoded without the classes that have no row left."""
        label_indices = self.indices[row_indices]
        if 16 * len(label_indices) < len(self.classes):
            present_indices, inverse = np.unique(label_indices, return_inverse=True)
            return EncodedLabels(self.classes[present_indices], inverse.astype(np.int32))
        present_mask = _count_indices(label_indices, len(self.classes)) > 0
        if present_mask.all():
            return EncodedLabels(self.classes, label_indices)
        new_class_indices = np.cumsum(present_mask, dtype=np.int32) - 1
        return EncodedLabels(self.classes[present_mask], new_class_indices[label_indices])

    def rank_within_class(self, order: Array | None = None) -> Array:
        """Return each row's 0-based rank among the rows of its class, when the rows are visited in ``order``."""
        class_count = len(self.classes)
        sort_dtype = np.min_scalar_type(class_count)
        ranks = np.empty(len(self), np.int32)
        visited_counts = np.zeros(class_count, np.int32)
        for batch in iter_slices(len(self), _INDEX_BATCH_SIZE // 2):
            row_indices = np.arange(batch.start, batch.stop) if order is None else order[batch]
            row_indices = row_indices[np.argsort(self.indices[row_indices].astype(sort_dtype), kind="stable")]
            label_indices = self.indices[row_indices]
            batch_counts = np.bincount(label_indices, minlength=class_count)
            # A rank is the position in the sorted batch, minus the start of its class, plus that class's earlier rows.
            ranks[row_indices] = (
                np.arange(len(row_indices)) + (visited_counts + batch_counts - np.cumsum(batch_counts))[label_indices]
            )
            visited_counts += batch_counts
        return ranks

    def sample_per_class(self, max_count: int, seed: int = 0) -> Array:
        """Return the ascending indices of a random sample of at most ``max_count`` rows per class."""
        order = np.arange(len(self), dtype=np.int32)
        np.random.default_rng(seed).shuffle(order)
        return np.flatnonzero(self.rank_within_class(order) < max_count)

    def find_class_indices(self, labels: Any) -> Array:
        """Return the class index of each of ``labels``, or -1. Labels are compared as strings, so "14" matches 14."""
        queries = [normalize_label(label) for label in _to_list(labels)]
        if not (len(self.classes) and queries):
            return np.full(len(queries), -1)
        class_keys = hash_labels_as_text(self.classes)
        query_keys = hash_labels_as_text(to_string_array(queries))
        matched_indices = np.flatnonzero(np.isin(class_keys, query_keys))
        index_by_key = dict(zip(class_keys[matched_indices].tolist(), matched_indices.tolist(), strict=True))
        return np.array([index_by_key.get(key, -1) for key in query_keys.tolist()])

    def mask_classes(self, labels: Any) -> Array:
        """Return a mask, of shape (n_classes,), of the classes that are among ``labels``."""
        return np.isin(np.arange(len(self.classes)), self.find_class_indices(labels))

    def require_class_indices(self, labels: Any) -> Array:
        """Return the class index of each of ``labels``. Raise `InputError` if one is unknown."""
        label_list = _to_list(labels)
        class_indices = self.find_class_indices(label_list)
        unknown_mask = class_indices < 0
        if unknown_mask.any():
            raise make_unknown_label_error(label_list[np.argmax(unknown_mask)], self.classes)
        return class_indices

    def mask_rows(self, labels: Any) -> Array:
        """Return a mask, of shape (n_rows,), of the rows that have one of ``labels``, which must all be known."""
        return np.isin(np.arange(len(self.classes)), self.require_class_indices(labels))[self.indices]


def make_unknown_label_error(label: Any, known_labels: Array) -> InputError:
    """Return the error for an unknown ``label``, with the closest of ``known_labels`` or else some examples."""
    value = label.item() if isinstance(label, np.generic) else label
    if suggestions := find_closest_labels(value, known_labels):
        advice = f"Did you mean {' or '.join(map(repr, suggestions))}?"
    elif len(known_labels):
        advice = f"Check the spelling: names look like {', '.join(map(repr, known_labels[:3].tolist()))}."
    else:
        advice = "There are no labels."
    return InputError(f"Unknown person {value!r}. {advice}")


def require_same_label_type(existing_dtype: np.dtype, new_dtype: np.dtype) -> None:
    """Raise `InputError` unless both dtypes hold the same type of label, such as text or integers."""
    existing_type = _LABEL_TYPE_BY_DTYPE_KIND[existing_dtype.kind]
    new_type = _LABEL_TYPE_BY_DTYPE_KIND[new_dtype.kind]
    if existing_type != new_type:
        raise InputError(
            f"The new labels are {new_type} and the existing ones are {existing_type}. "
            f"Convert the new ones to {existing_type}."
        )


class _IncrementalLabelEncoder:
    """Assigns class IDs in order of first appearance. It looks labels up by key, which is much faster than by string.

    Labels that differ only in their Unicode normal form have the same key, and take the form that appeared first.
    """

    def __init__(self) -> None:
        self.sorted_keys = np.zeros(0, np.int64)
        self.class_ids = np.zeros(0, np.int32)
        """The class ID of each of ``sorted_keys``."""
        self.class_batches: list[Array] = []
        """The distinct labels, in the order of their IDs."""
        self.row_id_buffer = bytearray()
        """The int32 class ID of each row. It grows in place, whereas concatenating arrays would double the memory."""

    def add_labels(self, values: Array, indices: Array | slice = slice(None)) -> None:
        """Append rows with the labels ``values[indices]``."""
        if values.dtype.kind != "O":
            values = compact_string_array(values)
        if self.class_batches:
            require_same_label_type(self.class_batches[0].dtype, values.dtype)
        keys, first_indices, inverse = np.unique(hash_labels(values), return_index=True, return_inverse=True)
        key_positions = np.searchsorted(self.sorted_keys, keys)
        if len(self.sorted_keys):
            new_mask = self.sorted_keys.take(key_positions, mode="clip") != keys
        else:
            new_mask = np.ones(len(keys), bool)
        class_ids = np.empty(len(keys), np.int32)
        class_ids[~new_mask] = self.class_ids[key_positions[~new_mask]]
        if new_mask.any():
            # Keep the new labels in input order, which is often sorted already.
            new_indices = np.flatnonzero(new_mask)[np.argsort(first_indices[new_mask])]
            class_ids[new_indices] = len(self.sorted_keys) + np.arange(len(new_indices))
            self.class_batches.append(compact_string_array(values[first_indices[new_indices]]))
            self.sorted_keys = np.insert(self.sorted_keys, key_positions[new_mask], keys[new_mask])
            self.class_ids = np.insert(self.class_ids, key_positions[new_mask], class_ids[new_mask])
        self.row_id_buffer += class_ids[inverse][indices].data

    def finalize_labels(self) -> EncodedLabels:
        """Sort the classes and return the encoded labels. The encoder cannot be used afterwards."""
        dtypes = {batch.dtype for batch in self.class_batches}
        # NumPy would promote a mix of uint64 and int64 to float64.
        has_mixed_signs = np.result_type(*dtypes).kind == "f" and self.class_batches[0].dtype.kind != "f"
        classes = np.concatenate(self.class_batches, dtype=np.int64 if has_mixed_signs else None, casting="unsafe")
        self.class_batches.clear()
        del self.sorted_keys, self.class_ids
        if len(self.row_id_buffer) > 4 * _INDEX_BATCH_SIZE:
            release_freed_memory()
        order = np.argsort(classes, kind="stable")
        class_index_by_id = np.empty(len(order), np.int32)
        class_index_by_id[order] = np.arange(len(order))
        label_indices = np.frombuffer(self.row_id_buffer, np.int32)
        for batch in _iter_index_batches(label_indices):
            batch[:] = class_index_by_id[batch]
        return EncodedLabels(classes[order], label_indices)


def _iter_index_batches(label_indices: Array) -> Iterator[Array]:
    return (label_indices[batch] for batch in iter_slices(len(label_indices), _INDEX_BATCH_SIZE))


def _count_indices(label_indices: Array, class_count: int) -> Array:
    """Return ``np.bincount(label_indices, minlength=class_count)``, without copying the whole input to int64."""
    counts = np.zeros(class_count, np.int64)
    for batch in _iter_index_batches(label_indices):
        counts += np.bincount(batch, minlength=class_count)
    return counts


def _to_list(labels: Any) -> list[Any]:
    return [labels] if np.isscalar(labels) else list(labels)


def _to_label_array(y: Any) -> Array:
    """Return ``y`` as a 1-D array of one label type. Reject mixed types, which NumPy would silently make strings."""
    array = np.array(y, dtype=object) if isinstance(y, list | tuple) else np.asarray(y)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1:
        raise InputError(f"The labels have shape {array.shape}, and y should be a 1d array with one for each sample.")
    if array.dtype.kind == "O":
        values = array.tolist()
        python_types = set(map(type, values))
        label_types = set(map(_get_label_type, python_types))
        if len(label_types) > 1:
            type_names = " and ".join(sorted(python_type.__name__ for python_type in python_types))
            raise InputError(f"The labels mix {type_names}. Give every sample a label, all of one type.")
        if label_types == {"text"}:
            return array
        array = np.array(values)
    if array.dtype.kind not in _LABEL_TYPE_BY_DTYPE_KIND.keys() - {"O"} or array.ndim != 1:
        raise InputError(f"Unknown label type {array.dtype}: labels must be text or numbers of up to 64 bits.")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise InputError(f"Label {np.argmin(np.isfinite(array))} is NaN or infinity. Give every sample a label.")
    return array


def _get_label_type(python_type: type) -> str:
    """Return the label type of ``python_type``, such as "text" or "integers", or "other" if it is unsupported."""
    if issubclass(python_type, str):
        return "text"
    dtype_kind = np.dtype(python_type).kind
    return "other" if dtype_kind == "O" else _LABEL_TYPE_BY_DTYPE_KIND.get(dtype_kind, "other")
