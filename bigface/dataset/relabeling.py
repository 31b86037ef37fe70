"""Tracking an identity across labels by the content hashes of its images, as after a directory is renamed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from bigface.caching import cached_property
from bigface.dataset.row_metadata import CONTENT_HASH, is_in_sorted
from bigface.dataset.snapshot import Snapshot
from bigface.errors import InputError
from bigface.execution.labels import EncodedLabels
from bigface.linalg.blocks import Array

# Each relabeling adds to every later manifest. A larger number in one ingest is a new labeling scheme.
_MAX_RECORDED_RELABELINGS = 1000
_MAX_LISTED_LABELS = 5


class Overlap(NamedTuple):
    """A label that has some of the queried images."""

    label: Any
    shared_count: int
    """The number of the label's rows that have a queried content hash."""
    image_count: int
    """The number of all the label's rows."""


@dataclass(frozen=True)
class ContentIndex:
    """The label and content hash of each live row."""

    labels: EncodedLabels
    content_hashes: Array

    @classmethod
    def from_snapshot(cls, snapshot: Snapshot) -> Self:
        """Read the index of the live rows of ``snapshot``."""
        content_hashes = snapshot.gather_arrays(
            lambda segment: segment.read_row_hashes()[segment.read_live_mask(), CONTENT_HASH], np.empty(0, np.uint64)
        )
        return cls(snapshot.read_labels().take_rows(snapshot.read_live_mask()), content_hashes)

    def find_overlaps(self, content_hashes: Array) -> list[Overlap]:
        """Return each label that has a row with one of ``content_hashes``."""
        order = self._hash_order
        queries = np.unique(content_hashes)
        starts = np.searchsorted(self._sorted_hashes, queries, "left")
        stops = np.searchsorted(self._sorted_hashes, queries, "right")
        matches = (order[start:stop] for start, stop in zip(starts, stops, strict=True))
        row_indices = np.concatenate([order[:0], *matches])
        label_indices, shared_counts = np.unique(self.labels.indices[row_indices], return_counts=True)
        labels = self.labels.classes[label_indices].tolist()
        image_counts = self._image_counts[label_indices].tolist()
        return list(map(Overlap, labels, shared_counts.tolist(), image_counts))

    def find_successors(self, content_hashes: Array) -> list[Overlap]:
        """Return the labels that have most of ``content_hashes``, or that consist mostly of several of them.

        A single misfiled or shared image does not make two labels one identity.
        """
        queried_count = len(np.unique(content_hashes))
        return [
            overlap
            for overlap in self.find_overlaps(content_hashes)
            if 2 * overlap.shared_count > min(queried_count, max(2, overlap.image_count))
        ]

    @cached_property
    def _hash_order(self) -> Array:
        return np.argsort(self.content_hashes)

    @cached_property
    def _sorted_hashes(self) -> Array:
        return self.content_hashes[self._hash_order]

    @cached_property
    def _image_counts(self) -> Array:
        return self.labels.count_rows_per_class()


def find_relabelings(old_index: ContentIndex, new_index: ContentIndex) -> dict[Any, list[Any]]:
    """Map each label that has no rows in ``new_index`` to the labels that gained its images, if there are any.

    The result is empty if the images of more than `_MAX_RECORDED_RELABELINGS` labels moved.
    """
    old_labels = old_index.labels
    missing_class_mask = ~np.isin(old_labels.hash_classes(), new_index.labels.hash_classes())
    missing_rows = np.flatnonzero(missing_class_mask[old_labels.indices])
    if not len(missing_rows):
        return {}
    moved_mask = is_in_sorted(old_index.content_hashes[missing_rows], np.sort(new_index.content_hashes))
    missing_label_indices = old_labels.indices[missing_rows]
    moved_label_indices = np.unique(missing_label_indices[moved_mask])
    if len(moved_label_indices) > _MAX_RECORDED_RELABELINGS:
        return {}
    relabelings = {}
    for label_index, label in zip(moved_label_indices, old_labels.classes[moved_label_indices].tolist(), strict=True):
        content_hashes = old_index.content_hashes[missing_rows[missing_label_indices == label_index]]
        old_counts = {overlap.label: overlap.shared_count for overlap in old_index.find_overlaps(content_hashes)}
        new_labels = [
            overlap.label
            for overlap in new_index.find_successors(content_hashes)
            if overlap.shared_count > old_counts.get(overlap.label, 0)
        ]
        if new_labels:
            relabelings[label] = new_labels
    return relabelings


def format_labels(labels: Sequence[Any]) -> str:
    """Return the first `_MAX_LISTED_LABELS` of ``labels`` as a list for a message."""
    text = ", ".join(map(repr, labels[:_MAX_LISTED_LABELS]))
    return f"{text}, ..." if len(labels) > _MAX_LISTED_LABELS else text


def require_no_other_labels(identity: Any, labels: Sequence[Any]) -> None:
    """Raise if there are ``labels`` that have the images of ``identity``. They may also denote another identity."""
    if labels:
        raise InputError(
            f"Nothing was erased: the images of {identity!r} are stored under {format_labels(labels)}, as after a "
            f"directory is renamed. If that is the same identity, erase that label first, and then {identity!r}. "
            f"If the images are misfiled, keep them only under {identity!r}, sync the face set, and erase again."
        )
