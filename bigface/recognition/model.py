"""A trained recognizer's state, and the edits that can be applied to it. Each edit returns a new model."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bigface.dataset.file_matching import find_rows_by_path, list_images
from bigface.errors import InputError
from bigface.estimators.serialization import SerializedEstimator
from bigface.execution.executor import Executor
from bigface.execution.labels import EncodedLabels, require_same_label_type
from bigface.execution.lazy_matrix import LazyMatrix
from bigface.linalg.blocks import Array
from bigface.recognition.feature_dataset import FeatureDataset
from bigface.recognition.gallery import Gallery, mask_rows_by_key
from bigface.recognition.gallery_shards import GalleryShard
from bigface.recognition.lineage import Lineage
from bigface.recognition.matcher import Matcher
from bigface.recognition.results import Evidence

# Refitting takes time proportional to the gallery size, so waiting for a fixed fraction keeps the total time linear.
_REFIT_FRACTION = 0.05
# `Whitening(focus=True)` is less accurate on identities that it was not fitted to, so it is refitted sooner.
_FOCUSED_REFIT_FRACTION = 0.01


@dataclass(frozen=True)
class RefitPolicy:
    """When and how a model whose gallery holds features is refitted to that gallery."""

    whitening_parameters: tuple[dict[str, Any], ...]
    """The constructor arguments of each feature's `Whitening`."""
    changed_fraction: float = 0
    """The fraction of the images, or of the identities, that were added, removed or merged since the last fit."""

    @property
    def is_due(self) -> bool:
        """Whether the gallery has changed enough to refit."""
        is_focused = any(parameters["focus"] for parameters in self.whitening_parameters)
        return self.changed_fraction >= (_FOCUSED_REFIT_FRACTION if is_focused else _REFIT_FRACTION)


@dataclass(frozen=True)
class Model:
    """The immutable fitted state of a `Recognizer`."""

    matcher: Matcher
    methods: tuple[SerializedEstimator | None, ...]
    """The fitted estimator of each feature."""
    refit_policy: RefitPolicy | None
    """None unless the gallery holds features."""
    evidence: Evidence | None
    lineage: Lineage
    quality_limits: tuple[float, ...] | None = None
    """The maximum blur, noise and compression of a new gallery image, as derived from the training set."""

    def with_enrolled(self, samples: FeatureDataset, labels: EncodedLabels, executor: Executor) -> "Model":
        """Return the model with ``samples`` added to its gallery under ``labels``."""
        matcher = self.matcher
        gallery = matcher.gallery
        samples = matcher.input_spec.validate_samples(samples)
        require_same_label_type(gallery.shards[-1].labels.classes.dtype, labels.classes.dtype)
        executor = executor.with_reserved_bytes(min(gallery.resident_bytes, executor.budget.gallery_bytes))

        features = matcher.extract_features(samples)
        file_names = samples.file_names
        image_counts = None
        if gallery.has_centroids:
            features = [_compute_class_means(features[0], labels, executor)]
            file_names = None
            image_counts = labels.count_rows_per_class()
            labels = EncodedLabels.from_classes(labels.classes)
        matrices = features if matcher.keeps_features else matcher.encoder.encode_separately(features)
        gallery = gallery.merge_with(
            Gallery.from_matrices(matrices, labels, executor, file_names, image_counts), executor
        )

        label_keys = labels.hash_classes()
        calibration = matcher.calibration
        if calibration:
            calibration = calibration.with_enrolled(features[0], label_keys[labels.indices], executor)
        return self._record_edit(replace(matcher, gallery=gallery, calibration=calibration), label_keys)

    def with_removed(self, identities: Any, images: Any, executor: Executor) -> "Model":
        """Return the model without ``identities`` and the files ``images``. Each is one value or an iterable."""
        gallery = self.matcher.gallery
        label_keys = self._require_label_keys(identities)
        image_masks = self._mask_images_by_shard(images)
        remaining = gallery.filter_rows(
            lambda shard: ~(mask_rows_by_key(label_keys, shard) | image_masks[shard]), executor
        )
        if not remaining.shards:
            raise InputError("That would remove everyone from the gallery. Delete the model instead.")

        calibration = self.matcher.calibration
        if calibration:
            removed_keys = np.setdiff1d(gallery.concatenate_label_keys(), remaining.concatenate_label_keys())
            calibration = calibration.with_removed(removed_keys, remaining.identity_count)
        image_label_keys = [
            shard.label_keys[shard.labels.indices[mask]] for shard, mask in image_masks.items() if np.any(mask)
        ]
        matcher = replace(self.matcher, gallery=remaining, calibration=calibration)
        return self._record_edit(matcher, np.concatenate([label_keys, *image_label_keys]))

    def with_renamed(self, old_label: Any, new_label: Any, executor: Executor) -> "Model":
        """Return the model with ``old_label`` renamed. If ``new_label`` is enrolled, the two identities merge."""
        (old_key,) = self._require_label_keys([old_label]).tolist()
        new_labels = EncodedLabels.from_values([new_label])
        if new_label == "":
            raise InputError("A person's name cannot be empty.")
        new_keys = new_labels.hash_classes()
        gallery = self.matcher.gallery.with_renamed(old_key, new_labels, executor)
        calibration = self.matcher.calibration
        if calibration:
            calibration = calibration.with_renamed(old_key, int(new_keys[0]))
        matcher = replace(self.matcher, gallery=gallery, calibration=calibration)
        return self._record_edit(matcher, np.append(new_keys, old_key))

    def _record_edit(self, matcher: Matcher, edited_keys: Array) -> "Model":
        """Return the model with the edited ``matcher``, and with the edit in its refit policy and its lineage."""
        refit_policy = self.refit_policy
        if refit_policy:
            galleries = self.matcher.gallery, matcher.gallery
            sizes = np.array([(len(gallery), gallery.identity_count) for gallery in galleries])
            changed_fraction = float(np.max(np.ptp(sizes, axis=0) / sizes.min(axis=0)))
            refit_policy = RefitPolicy(
                refit_policy.whitening_parameters, refit_policy.changed_fraction + changed_fraction
            )
        return replace(self, matcher=matcher, refit_policy=refit_policy, lineage=self.lineage.with_edit(edited_keys))

    def _require_label_keys(self, identities: Any) -> Array:
        """Return the label keys of ``identities``. Raise `InputError` if one is not enrolled."""
        labels = self.matcher.gallery.labels
        classes = labels.classes[labels.require_class_indices(identities)]
        return EncodedLabels.from_classes(classes).hash_classes()

    def _mask_images_by_shard(self, images: Any) -> dict[GalleryShard, Array | bool]:
        """Map each shard to a mask of its rows that come from the files ``images``, or to False if none is given."""
        gallery = self.matcher.gallery
        images = list_images(images)
        if not images:
            return dict.fromkeys(gallery.shards, False)
        if gallery.file_names is None:
            raise InputError(
                "This model's gallery stores no file names, so a single photo cannot be removed from it. "
                "Remove the photo from the face set, and train again."
            )
        row_mask = np.zeros(len(gallery), bool)
        row_mask[find_rows_by_path(gallery.file_names, images, gallery.labels)] = True
        shard_stops = np.cumsum([len(shard.matrix) for shard in gallery.shards])
        return dict(zip(gallery.shards, np.split(row_mask, shard_stops[:-1]), strict=True))


def _compute_class_means(features: LazyMatrix, labels: EncodedLabels, executor: Executor) -> LazyMatrix:
    # These modules import SciPy, which `bigface identify` does not load.
    from bigface.execution.class_sums import compute_class_sums, get_class_mean_matrix
    from bigface.execution.labeled_matrix import LabeledMatrix

    return get_class_mean_matrix(compute_class_sums(LabeledMatrix.from_labels(features, labels, executor)))
