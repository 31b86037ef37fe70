"""One version of a face set, with the hashes by which a job recognizes its rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest, xxh3_128

from bigface.caching import cached_property
from bigface.dataset.faceset import FaceSet
from bigface.dataset.row_metadata import CONTENT_HASH, ROW_HASH
from bigface.execution.labels import EncodedLabels
from bigface.jobs.config import Job
from bigface.linalg.blocks import Array
from bigface.recognition.feature_dataset import FeatureDataset
from bigface.version import __version__

# An identity has one held-out row for each of these row counts that it reaches.
_HOLDOUT_THRESHOLDS = 5 * 2 ** np.arange(28) - 2
_TIE_BREAK_MASK = np.uint64(0xFFFF)


def select_holdout_mask(labels: EncodedLabels, row_hashes: Array) -> Array:
    """Return a mask of the rows that test a model instead of training it: 1 of an identity's 3, 2 of 8, 3 of 18...

    They are those with the lowest content hashes in ``row_hashes``, of shape (n_rows, 2). So neither reordering rows
    nor renaming an identity changes the selection, and adding a row rarely does.
    """
    sort_keys = (row_hashes[:, CONTENT_HASH] & ~_TIE_BREAK_MASK) | (row_hashes[:, ROW_HASH] & _TIE_BREAK_MASK)
    holdout_counts = np.searchsorted(_HOLDOUT_THRESHOLDS, labels.count_rows_per_class(), side="right").astype(np.uint8)
    return labels.rank_within_class(np.argsort(sort_keys)) < holdout_counts[labels.indices]


def compute_digest(hashes: Array, *settings: Any) -> str:
    """Return a hexadecimal digest of ``hashes`` in their order, the repr of ``settings``, and bigface's version."""
    digest = xxh3_128(repr((settings, __version__)).encode())
    digest.update(np.ascontiguousarray(hashes).data)
    return digest.hexdigest()


def find_indices(values: Array, table: Array, order: Array | None = None) -> Array:
    """Return an index of each of ``values`` in ``table``, or -1. ``order`` is the argsort of ``table``, if known."""
    if not len(table):
        return np.full(values.shape, -1)
    order = np.argsort(table) if order is None else order
    indices = order.take(np.searchsorted(table, values, sorter=order), mode="clip")
    return np.where(table[indices] == values, indices, -1)


@dataclass(frozen=True)
class DatasetSnapshot:
    """The version of the face set that one attempt of ``job`` reads."""

    job: Job
    faces: FaceSet

    @property
    def labels(self) -> EncodedLabels:
        return self.faces.get_encoded_labels()

    @cached_property
    def samples(self) -> FeatureDataset:
        return FeatureDataset.from_input(self.faces)

    @cached_property
    def row_hashes(self) -> Array:
        """Shape (n_rows, 2), with the columns `CONTENT_HASH` and `ROW_HASH`."""
        return self.faces.read_row_hashes()

    @cached_property
    def key(self) -> str:
        """A digest of the images, labels, paths and settings. It does not depend on the order of rows or segments."""
        # A model stores the full paths of its images, and a row hash covers only their last part.
        file_names = self.samples.file_names
        path_hash_sum = 0 if file_names is None else sum(xxh3_64_intdigest(name.encode()) for name in file_names)
        sorted_hashes = np.sort(self.row_hashes[:, ROW_HASH])
        return compute_digest(sorted_hashes, path_hash_sum, self.job.settings, self.faces.schema.to_json())

    @property
    def row_keys(self) -> Array:
        """The label key of each row."""
        return self.label_keys[self.labels.indices]

    @cached_property
    def label_keys(self) -> Array:
        """The 64-bit hash of each distinct label."""
        return self.labels.hash_classes()

    def find_label_indices(self, keys: Array) -> Array:
        """Return the label index of each key, or -1."""
        return find_indices(keys, self.label_keys, self._label_order)

    @cached_property
    def _label_order(self) -> Array:
        return np.argsort(self.label_keys)

    def take_rows(self, row_indices: Array) -> tuple[FeatureDataset, EncodedLabels]:
        return self.samples.take_rows(row_indices), self.labels.take_rows(row_indices)
