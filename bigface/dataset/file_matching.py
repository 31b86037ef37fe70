"""Resolving the paths and row indices that users pass to ``remove``.

A path may equal a stored file name, be a suffix of it, or have it as a suffix. Base names such as ``1.jpg`` recur
between identities, so an inexact match needs evidence. Otherwise repeating a removal would remove the next best match.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from bigface.dataset.label_matching import contains_tokens, fold_text
from bigface.dataset.row_metadata import hash_texts_32
from bigface.errors import InputError
from bigface.execution.label_text import normalize_label
from bigface.execution.labels import EncodedLabels
from bigface.linalg.blocks import Array
from bigface.storage.addresses import resolve_location

PathParts = tuple[str, ...]

_MAX_LISTED_ROWS = 5


@dataclass
class Provenance:
    """The metadata of a face set that is evidence for an inexact match, in addition to file names and labels."""

    source_hashes: Array
    """The ``source_hash`` of each row."""
    removed_basename_hashes: set[int]
    """The ``basename_hash`` of each removed image."""
    _hashes_by_directory: dict[PathParts, set[int]] = field(default_factory=dict)

    def is_source_root(self, directory: PathParts, row_index: int) -> bool:
        """Return whether ``directory`` is the row's source, or contains the list or archive that is."""
        if directory not in self._hashes_by_directory:
            self._hashes_by_directory[directory] = set(self._iter_source_hashes(directory))
        return int(self.source_hashes[row_index]) in self._hashes_by_directory[directory]

    @cached_property
    def _distinct_source_hashes(self) -> set[int]:
        return set(np.unique(self.source_hashes).tolist())

    def _iter_source_hashes(self, directory: PathParts) -> Iterator[int]:
        """Yield the source hash of ``directory``, and of each file in it that is the source of a row."""
        location = resolve_location("/".join(directory) + "/")
        yield hash_texts_32(str(location))
        with suppress(PermissionError):
            for name in location.list_children():
                source_hash = hash_texts_32(str(location / name))
                if source_hash in self._distinct_source_hashes and (location / name).is_file():
                    yield source_hash


def find_rows_by_path(files: Array, images: Any, labels: EncodedLabels, provenance: Provenance | None = None) -> Array:
    """Return the index of the row that each of ``images`` denotes, in time linear in their number and the row count.

    Parameters
    ----------
    files : ndarray of shape (n,)
        The stored file name of each row.
    images : path or int, or array-like of them, or boolean mask of shape (n,)
        The ``photos`` argument of ``remove``. A row index may also be written as ``"row 12"``.
    labels : EncodedLabels
        The label of each row.
    provenance : Provenance, optional
        Additional evidence, which only a face set has.

    Returns
    -------
    ndarray of int64
        The row indices that were passed as such, followed by those of the distinct paths.
    """
    row_indices = []
    paths_by_argument = {}
    for argument in _format_arguments(list_images(images), len(files)):
        match = re.fullmatch(r"row ([0-9]+)", argument)
        if match and int(match[1]) < len(files):
            row_indices.append(int(match[1]))
        else:
            paths_by_argument[argument] = _split_path(argument)
    if paths_by_argument:
        file_index = _FileIndex(files, paths_by_argument.values(), labels, provenance)
        row_indices += [file_index.find_row(argument, path) for argument, path in paths_by_argument.items()]
    return np.array(row_indices, np.int64)


def list_images(images: Any) -> list[Any]:
    """Return the ``photos`` argument of ``remove``, which may be a scalar, an array or an iterable, as a list."""
    if isinstance(images, np.ndarray):
        return images.ravel().tolist()
    return [images] if np.isscalar(images) or isinstance(images, os.PathLike) else list(images)


def _format_arguments(values: list[Any], row_count: int) -> list[str]:
    """Convert paths, row indices or a mask of ``row_count`` booleans to strings. An index becomes ``"row 12"``."""
    if values and all(isinstance(value, bool | np.bool_) for value in values):
        if len(values) != row_count:
            raise InputError(f"photos is a mask of length {len(values):,}, but there are {row_count:,} rows.")
        values = np.flatnonzero(values).tolist()
    values = [os.fsdecode(value) if isinstance(value, bytes | os.PathLike) else value for value in values]
    return [f"row {value}" if isinstance(value, int | np.integer) else str(value) for value in values]


def _split_path(path: str) -> PathParts:
    """Return the normalized components of ``path``, split at slashes and backslashes."""
    return tuple(normalize_label(path).replace("\\", "/").split("/"))


class _FileIndex:
    """An index of the rows whose file has the base name of one of ``paths``."""

    def __init__(
        self, files: Array, paths: Iterable[PathParts], labels: EncodedLabels, provenance: Provenance | None
    ) -> None:
        self._files = files
        self._labels = labels
        self._provenance = provenance
        self._label_names = list(map(normalize_label, labels.classes.tolist()))
        self._label_name_set = set(self._label_names)
        self._rows_by_path: dict[PathParts, list[int]] = defaultdict(list)
        self._rows_by_labeled_path: dict[PathParts, list[int]] = defaultdict(list)
        self._rows_by_suffix: dict[PathParts, list[int]] = defaultdict(list)
        requested_paths = set(paths)
        requested_basenames = {path[-1] for path in requested_paths}
        for row_index, file in enumerate(files):
            stored_path = _split_path(file)
            if not file or stored_path[-1] not in requested_basenames:
                continue
            self._rows_by_path[stored_path].append(row_index)
            self._rows_by_labeled_path[self._get_label(row_index), *stored_path].append(row_index)
            for start in range(1, len(stored_path)):
                if stored_path[start:] in requested_paths:
                    self._rows_by_suffix[stored_path[start:]].append(row_index)

    def find_row(self, argument: str, path: PathParts) -> int:
        """Return the index of the only best match of ``path``, or raise an InputError that quotes ``argument``."""
        row_indices = next(filter(None, self._iter_matches(path)), [])
        if len(row_indices) == 1:
            return row_indices[0]
        if row_indices:
            raise InputError(
                f"{len(row_indices):,} photos match {argument!r}. "
                f"Give more of the path, or one of: {self._format_rows(row_indices)}."
            )
        similar_indices = [index for start in range(1, len(path)) for index in self._rows_by_path.get(path[start:], ())]
        similar_indices = similar_indices or self._rows_by_suffix.get(path, [])
        if similar_indices:
            raise InputError(
                f"No stored photo matches {argument!r}. It may have been removed already. "
                f"To remove a photo with a similar name, give one of: {self._format_rows(similar_indices)}."
            )
        raise InputError(f"No stored photo matches {argument!r}. Give its path within the source, as in ann/1.jpg.")

    def _iter_matches(self, path: PathParts) -> Iterator[list[int]]:
        """Yield the indices of the rows that match ``path``, in groups with decreasing numbers of common components."""
        yield self._rows_by_path.get(path, [])
        yield [index for index in self._rows_by_suffix.get(path, ()) if self._accepts_shorter_path(index, path)]
        for start in range(1, len(path)):
            yield self._rows_by_labeled_path.get(path[start - 1 :], [])
            candidate_indices = self._rows_by_path.get(path[start:], ())
            yield [index for index in candidate_indices if self._accepts_longer_path(index, path, start)]

    def _accepts_shorter_path(self, row_index: int, path: PathParts) -> bool:
        """Return whether ``path``, a suffix of the row's file name, denotes the row.

        It does if it contains the row's label, or if it contains no label and no removed image has its base name.
        """
        if self._contains_label(path, row_index):
            return True
        if not self._label_name_set.isdisjoint(path[:-1]):
            return False
        return not (self._provenance and hash_texts_32(path[-1]) in self._provenance.removed_basename_hashes)

    def _accepts_longer_path(self, row_index: int, path: PathParts, start: int) -> bool:
        """Return whether ``path``, whose suffix ``path[start:]`` is the row's file name, denotes the row."""
        directory = path[:start]
        stored_path = path[start:]
        is_specific = len(stored_path) > 1 or self._contains_label(stored_path, row_index)
        if is_specific and directory[-1] not in self._label_name_set:
            return True
        return bool(self._provenance and self._provenance.is_source_root(directory, row_index))

    def _contains_label(self, path: PathParts, row_index: int) -> bool:
        """Return whether the row's label is a directory of ``path``, or a run of tokens in its base name."""
        label = self._get_label(row_index)
        folded_label = fold_text(label)
        # The 1 of 1.jpg is an image number, even if an identity has that label.
        is_image_number = folded_label.isdigit() and fold_text(path[-1].partition(".")[0]) == folded_label
        return label in path[:-1] or (not is_image_number and contains_tokens(path[-1], folded_label))

    def _get_label(self, row_index: int) -> str:
        return self._label_names[self._labels.indices[row_index]]

    def _format_rows(self, row_indices: list[int]) -> str:
        """Return the index, file name and label of the first `_MAX_LISTED_ROWS` rows, for a message."""
        return ", ".join(
            f"'row {index}' ({self._files[index]}, label {self._get_label(index)!r})"
            for index in row_indices[:_MAX_LISTED_ROWS]
        )
