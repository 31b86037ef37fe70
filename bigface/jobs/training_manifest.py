"""The rows that a model was trained and tested on, and how a face set has changed since.

Images are identified by their content hashes, and identities by their label keys.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bigface.dataset.row_metadata import CONTENT_HASH, ROW_HASH, is_in_sorted
from bigface.errors import StoreError
from bigface.jobs.dataset_snapshot import DatasetSnapshot
from bigface.jobs.holdout_split import HoldoutSplit
from bigface.jobs.workspace import get_arrays, put_arrays
from bigface.linalg.blocks import Array
from bigface.recognition.calibration import NO_IDENTITY_KEY
from bigface.storage.addresses import Location

_DIRECTORY_NAME = "trained"


@dataclass(frozen=True)
class TrainingManifest:
    """An entry for each row that was not quarantined, sorted by ``content_hashes``."""

    content_hashes: Array
    label_keys: Array
    holdout_mask: Array

    @classmethod
    def from_split(cls, snapshot: DatasetSnapshot, split: HoldoutSplit) -> Self:
        mask = split.included_mask
        content_hashes = snapshot.row_hashes[mask, CONTENT_HASH]
        return cls._from_unsorted(content_hashes, snapshot.row_keys[mask], split.holdout_mask[mask])

    @classmethod
    def _from_unsorted(cls, content_hashes: Array, label_keys: Array, holdout_mask: Array) -> Self:
        order = np.argsort(content_hashes)
        return cls(content_hashes[order], label_keys[order], holdout_mask[order])

    def write(self, model_location: Location) -> None:
        arrays = {"contents": self.content_hashes, "people": self.label_keys, "held": self.holdout_mask}
        put_arrays(model_location / _DIRECTORY_NAME, arrays)

    @classmethod
    def read(cls, model_location: Location, snapshot: DatasetSnapshot) -> Self:
        """Read the manifest of a model. ``snapshot`` supplies the label keys that format 1 does not store."""
        location = model_location / _DIRECTORY_NAME
        arrays = get_arrays(location)
        if arrays is None:
            raise StoreError(f"{location} is missing or damaged.")
        if "people" in arrays:
            return cls(arrays["contents"], arrays["people"], arrays["held"])
        # Format 1 stores row hashes as "identities", so the label of a row is known only if the row is unchanged.
        unchanged_mask = is_in_sorted(snapshot.row_hashes[:, ROW_HASH], arrays["identities"])
        unchanged_hashes = snapshot.row_hashes[unchanged_mask, CONTENT_HASH]
        other_hashes = np.setdiff1d(arrays["contents"], unchanged_hashes)
        content_hashes = np.append(unchanged_hashes, other_hashes)
        label_keys = np.append(snapshot.row_keys[unchanged_mask], np.full(len(other_hashes), NO_IDENTITY_KEY))
        return cls._from_unsorted(content_hashes, label_keys, np.zeros(len(label_keys), bool))


def read_content_hashes(model_location: Location, label_keys: Array) -> Array:
    """Return the content hashes of a model's rows with one of ``label_keys``: none for format 1 or a corrupt file."""
    arrays = get_arrays(model_location / _DIRECTORY_NAME)
    if arrays is None or "people" not in arrays:
        return np.empty(0, np.uint64)
    return arrays["contents"][np.isin(arrays["people"], label_keys)]


@dataclass(frozen=True)
class DatasetDiff:
    """How a face set differs from a `TrainingManifest`. The masks have one element per row of the face set."""

    trusted_mask: Array
    """Rows that the manifest has under the same identity, which may have been renamed."""
    pending_mask: Array
    """The other usable rows: new, relabeled or quarantined."""
    relabeled_mask: Array
    """Images that the manifest has only under another identity."""
    trained_mask: Array
    """Images that the model was trained on, under any label."""
    renamed_keys: dict[int, int]
    """Maps the former label key of each renamed identity to its current one."""
    has_deletions: bool
    """Whether an image or an identity of the manifest is no longer in the face set."""

    @classmethod
    def from_manifest(cls, manifest: TrainingManifest, snapshot: DatasetSnapshot, usable_mask: Array) -> Self:
        """Compare ``snapshot`` with ``manifest``. Rows outside ``usable_mask`` are neither trusted nor pending."""
        content_hashes = snapshot.row_hashes[:, CONTENT_HASH]
        renamed_keys = _find_renames(manifest, content_hashes, snapshot.row_keys)
        manifest_keys = _replace_keys(manifest.label_keys, renamed_keys)
        trusted_mask = _mask_listed_rows(content_hashes, snapshot.row_keys, manifest.content_hashes, manifest_keys)
        trained_mask = is_in_sorted(content_hashes, manifest.content_hashes[~manifest.holdout_mask])
        has_all_images = is_in_sorted(manifest.content_hashes, np.sort(content_hashes)).all()
        has_deletions = not (has_all_images and (snapshot.find_label_indices(np.unique(manifest_keys)) >= 0).all())
        pending_mask = usable_mask & ~trusted_mask
        relabeled_mask = pending_mask & is_in_sorted(content_hashes, manifest.content_hashes)
        return cls(trusted_mask & usable_mask, pending_mask, relabeled_mask, trained_mask, renamed_keys, has_deletions)

    def apply_renames(self, keys: Array) -> Array:
        """Map the model's label ``keys`` to today's. One that another identity took becomes `NO_IDENTITY_KEY`."""
        return _replace_keys(keys, self.renamed_keys)

    def revert_renames(self, keys: Array) -> Array:
        """Map current label ``keys`` to the model's: the inverse of `apply_renames`."""
        return _replace_keys(keys, {current_key: former_key for former_key, current_key in self.renamed_keys.items()})


def hash_labeled_images(content_hashes: Array, label_keys: Array) -> Array:
    """Return a hash of each image with its label. Without the image, it does not reveal the label."""
    return content_hashes ^ label_keys.view(np.uint64)


def _mask_listed_rows(content_hashes: Array, label_keys: Array, listed_hashes: Array, listed_keys: Array) -> Array:
    """Return a mask of the rows whose content hash and label key also form a row of the ``listed_`` arrays."""
    listed_pair_hashes = np.sort(hash_labeled_images(listed_hashes, listed_keys))
    return is_in_sorted(hash_labeled_images(content_hashes, label_keys), listed_pair_hashes)


def _find_renames(manifest: TrainingManifest, content_hashes: Array, row_keys: Array) -> dict[int, int]:
    """Return the current label key of each renamed identity, by its former key.

    An identity is renamed if all its rows were relabeled, and most of them to one label that has no unchanged row. Of
    several that went to one label, the largest is renamed. The others are merged into it, so their rows are screened.
    """
    unchanged_mask = _mask_listed_rows(content_hashes, row_keys, manifest.content_hashes, manifest.label_keys)
    relabeled_indices = np.flatnonzero(~unchanged_mask & is_in_sorted(content_hashes, manifest.content_hashes))
    former_keys = manifest.label_keys[np.searchsorted(manifest.content_hashes, content_hashes[relabeled_indices])]
    # Each row of key_pairs is a former key and a current key.
    key_pairs, row_counts = np.unique(
        np.column_stack([former_keys, row_keys[relabeled_indices]]), axis=0, return_counts=True
    )
    _, former_indices = np.unique(key_pairs[:, 0], return_inverse=True)
    rename_mask = 2 * row_counts > np.bincount(former_indices, row_counts)[former_indices]
    excluded_keys = np.append(np.unique(row_keys[unchanged_mask]), NO_IDENTITY_KEY)
    rename_mask &= ~np.isin(key_pairs, excluded_keys).any(axis=1)
    key_pairs = key_pairs[rename_mask][np.argsort(-row_counts[rename_mask], kind="stable")]
    _, largest_indices = np.unique(key_pairs[:, 1], return_index=True)
    return dict(key_pairs[largest_indices].tolist())


def _replace_keys(keys: Array, replacements: dict[int, int]) -> Array:
    """Apply ``replacements`` to ``keys``. A key that is only the target of a replacement becomes `NO_IDENTITY_KEY`."""
    if not replacements:
        return keys
    replacements = dict.fromkeys(replacements.values(), NO_IDENTITY_KEY) | replacements
    unique_keys, inverse = np.unique(keys, return_inverse=True)
    return np.array([replacements.get(key, key) for key in unique_keys.tolist()], np.int64)[inverse]
