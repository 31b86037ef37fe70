"""Reading the input of an enrollment, and applying an edit to a model with a refit when one is due."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bigface.dataset.ingest_report import logger
from bigface.errors import BudgetError
from bigface.execution.executor import Executor
from bigface.execution.labels import EncodedLabels
from bigface.linalg.blocks import Array
from bigface.recognition.feature_dataset import FeatureDataset
from bigface.recognition.inputs import as_image_list, ensure_batch, read_labeled_samples
from bigface.recognition.matcher import Matcher
from bigface.recognition.model import Model

ModelUpdate = Callable[[Model], Model]


def read_enrollment_samples(
    matcher: Matcher, X: Any, y: Any, executor: Executor
) -> tuple[FeatureDataset, EncodedLabels]:
    """Convert the arguments of `Recognizer.enroll`. This slow step is independent of concurrent enrollments."""
    input_spec = matcher.input_spec
    images = as_image_list(X, input_spec)
    preprocessor = input_spec.preprocessor if images is None else input_spec.require_preprocessor()
    load_descriptors = partial(_load_enrolled_descriptors, matcher, executor)
    return read_labeled_samples(ensure_batch(X, input_spec), y, images, preprocessor, executor, known=load_descriptors)


def _load_enrolled_descriptors(matcher: Matcher, executor: Executor, label: Any) -> Array | None:
    """Return the gallery's descriptors of ``label``, which select its face in an image of several, or None."""
    if not (matcher.keeps_features and matcher.input_spec.feature_names[0] == "network"):
        return None
    labels = matcher.gallery.labels
    label_index = labels.find_class_indices([label])[0]
    if label_index < 0:
        return None
    matrix = matcher.gallery.to_lazy_matrix().take_rows(np.flatnonzero(labels.indices == label_index))
    features = executor.to_driver_only().load_array(matrix, "Reading the gallery")
    return features[:, : matcher.encoder.projections[0].feature_count]


def apply_update(model: Model, update: ModelUpdate, executor: Executor) -> Model:
    """Return ``update(model)``, refitted to its gallery if its `RefitPolicy` is due and the budget allows."""
    updated = update(model)
    if not (updated.refit_policy and updated.refit_policy.is_due):
        return updated
    if updated.matcher.gallery.identity_count < 2 and updated.matcher.input_spec.feature_names != ("network",):
        return updated  # One identity gives no non-mated scores to calibrate with.
    # Training imports scikit-learn, which commands that need no refit do not load.
    from bigface.recognition.training.trainer import refit_model

    try:
        return replace(refit_model(updated, executor), quality_limits=updated.quality_limits)
    except BudgetError as error:
        logger.warning("The gallery was changed, but the model could not be refitted to it. %s", error)
        return updated
