"""Checking that a stored model can be replaced by one of another training without the loss of its edits."""

from typing import NamedTuple, Self

import numpy as np

from bigface.errors import Parameter, StoreExistsError
from bigface.execution.labels import EncodedLabels
from bigface.linalg.blocks import Array
from bigface.recognition.lineage import Lineage
from bigface.recognition.model import Model

_MAX_LISTED_COUNT = 5


class GallerySummary(NamedTuple):
    """The identities of a model. Each array has the shape (n_identities,)."""

    classes: Array
    label_keys: Array
    image_counts: Array
    lineage: Lineage

    @classmethod
    def from_model(cls, model: Model) -> Self:
        gallery = model.matcher.gallery
        image_counts = np.bincount(gallery.labels.indices, gallery.concatenate_image_counts())
        return cls(gallery.labels.classes, gallery.labels.hash_classes(), image_counts, model.lineage)

    @classmethod
    def from_labels(cls, labels: EncodedLabels) -> Self:
        """Return the summary of a model that is yet to be trained on ``labels``."""
        return cls(labels.classes, labels.hash_classes(), labels.count_rows_per_class(), Lineage.create_initial())


def require_edits_kept(stored: GallerySummary, new: GallerySummary, location: str) -> None:
    """Raise `StoreExistsError` unless ``new`` keeps the edit of each identity that was edited in ``stored``.

    It does if neither has the identity, or if it repeats the edit, as a script that runs twice does: the identity was
    edited there too, and has at least as many images.
    """
    _, stored_indices, new_indices = np.intersect1d(stored.label_keys, new.label_keys, return_indices=True)
    # If the stored model does not record which identities were edited, any edit of the new one may be the same.
    may_repeat_any_edit = new.lineage.is_edited and stored.lineage.edited_keys is None
    repeated_mask = new.lineage.mask_edited_keys(new.label_keys) | may_repeat_any_edit
    enough_images_mask = new.image_counts[new_indices] >= stored.image_counts[stored_indices]
    kept_mask = np.zeros(len(stored.label_keys), bool)
    kept_mask[stored_indices] = repeated_mask[new_indices] & enough_images_mask
    lost_mask = stored.lineage.mask_edited_keys(stored.label_keys) & ~kept_mask
    restored_mask = stored.lineage.mask_edited_keys(new.label_keys) & ~np.isin(new.label_keys, stored.label_keys)
    if not (lost_mask.any() or restored_mask.any()):
        return

    dropped_mask = lost_mask & ~np.isin(stored.label_keys, new.label_keys)
    labels_by_effect = {"lose": stored.classes[dropped_mask], "add": new.classes[restored_mask]}
    if stored.lineage.edited_keys is not None:
        labels_by_effect["replace the images of"] = stored.classes[lost_mask & ~dropped_mask]
    effects = [f"{effect} {_format_labels(labels)}" for effect, labels in labels_by_effect.items() if len(labels)]
    details = f": it would {'; '.join(effects)}" if effects else ""
    raise StoreExistsError(
        f"{location} was edited with enroll, remove or rename, and a new model would discard those edits{details}. "
        "Use another path, or make the same edits in the face set and pass ",
        Parameter("overwrite", True),
        ".",
    )


def _format_labels(labels: Array) -> str:
    """Join the first `_MAX_LISTED_COUNT` labels with commas, and count the rest."""
    text = ", ".join(map(repr, labels[:_MAX_LISTED_COUNT].tolist()))
    return text if len(labels) <= _MAX_LISTED_COUNT else f"{text} and {len(labels) - _MAX_LISTED_COUNT:,} more"
