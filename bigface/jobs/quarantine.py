"""The rows that a job excludes from its models. Only hashes are stored, so the state contains no labels."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from bigface.dataset.row_metadata import CONTENT_HASH
from bigface.jobs.dataset_snapshot import DatasetSnapshot, find_indices
from bigface.jobs.training_manifest import hash_labeled_images
from bigface.jobs.workspace import get_arrays, put_arrays
from bigface.linalg.blocks import Array
from bigface.storage.addresses import Location

_MAX_LISTED_ROWS = 10_000


@dataclass(frozen=True)
class Quarantine:
    """Rows of a `DatasetSnapshot` that are probably mislabeled."""

    row_indices: Array = field(default_factory=lambda: np.zeros(0, int))
    """Ascending."""
    lookalike_indices: Array = field(default_factory=lambda: np.zeros(0, int))
    """For each row, the index of a row of the identity that it resembles, or -1."""

    @classmethod
    def read(cls, location: Location, snapshot: DatasetSnapshot, row_keys: Array) -> Self:
        """Find the stored rows that still have the same label. ``row_keys`` are the label keys at the time of writing.

        Missing or corrupt state is read as empty. Its rows are in no training manifest, so they are screened again.
        """
        arrays = get_arrays(location)
        if arrays is None:
            return cls()
        content_hashes = snapshot.row_hashes[:, CONTENT_HASH]
        indices = find_indices(hash_labeled_images(content_hashes, row_keys), arrays["pairs"])
        row_indices = np.flatnonzero(indices >= 0)
        return cls(row_indices, find_indices(arrays["lookalikes"][indices[row_indices]], content_hashes))

    def write(self, location: Location, snapshot: DatasetSnapshot) -> None:
        content_hashes = snapshot.row_hashes[:, CONTENT_HASH]
        label_keys = snapshot.label_keys[snapshot.labels.indices[self.row_indices]]
        pair_hashes = hash_labeled_images(content_hashes[self.row_indices], label_keys)
        lookalike_hashes = np.where(self.lookalike_indices >= 0, content_hashes[self.lookalike_indices], 0)
        put_arrays(location, {"pairs": pair_hashes, "lookalikes": lookalike_hashes})

    def __len__(self) -> int:
        return len(self.row_indices)

    def to_mask(self, row_count: int) -> Array:
        mask = np.zeros(row_count, bool)
        mask[self.row_indices] = True
        return mask

    def with_rows(self, mask: Array) -> Self:
        """Return a quarantine that also has the rows in ``mask``."""
        row_indices = np.union1d(self.row_indices, np.flatnonzero(mask))
        # An added row has the position -1, which selects the appended -1.
        positions = find_indices(row_indices, self.row_indices)
        return type(self)(row_indices, np.append(self.lookalike_indices, -1)[positions])

    def to_json(self, snapshot: DatasetSnapshot) -> dict[str, Any]:
        """Return the count and the first `_MAX_LISTED_ROWS` rows, under their keys in a run's outcome."""
        row_indices = self.row_indices[:_MAX_LISTED_ROWS]
        lookalike_indices = self.lookalike_indices[:_MAX_LISTED_ROWS]
        labels = snapshot.labels
        row_labels = labels.classes[labels.indices[row_indices]].tolist()
        lookalike_labels = labels.classes[labels.indices[lookalike_indices]].tolist()
        entries = [
            {
                "image": snapshot.samples.get_row_name(row_index),
                "person": label,
                "looks_like": lookalike_label if lookalike_index >= 0 else None,
            }
            for row_index, label, lookalike_index, lookalike_label in zip(
                row_indices, row_labels, lookalike_indices, lookalike_labels, strict=True
            )
        ]
        return {"quarantined": len(self), "quarantine": entries}
