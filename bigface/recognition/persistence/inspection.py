"""Summaries and integrity checks of face sets, models and the model directories of jobs."""

import math
from typing import Any

from bigface.dataset.faceset import FACE_SET_KIND, FaceSet
from bigface.errors import BigfaceError, DamagedStoreError
from bigface.estimators.serialization import SerializedEstimator
from bigface.recognition.model import Model
from bigface.recognition.options import ThresholdConfig
from bigface.recognition.persistence.model_store import REGISTRY_KIND, get_version_key, open_checkpoint
from bigface.storage.addresses import Location, PathLike
from bigface.storage.store import VersionedStore


def check(path: PathLike) -> list[str]:
    """Read every file of a store, and report those that are missing or fail their checksum.

    Parameters
    ----------
    path : path or s3:// address
        A face set, a model, or a job's model directory, all of whose versions are checked.

    Returns
    -------
    list of str
        A message for each damaged file. The list is empty if the store is intact.
    """
    store = VersionedStore.from_path(path)
    try:
        manifest = store.open()
    except DamagedStoreError as error:
        return [str(error)]
    if manifest.kind != REGISTRY_KIND:
        return store.find_damage(manifest)
    problems = []
    for entry in manifest.body["versions"]:
        version_location = store.location / get_version_key(entry)
        problems += _check_nested_store(version_location)
        problems += _check_nested_store(version_location / "trained")
    return problems


def _check_nested_store(location: Location) -> list[str]:
    """Return the result of `check`, in which a store that cannot be opened is one more problem."""
    try:
        return check(str(location))
    except BigfaceError as error:
        return [str(error)]


def describe_store(path: PathLike) -> dict[str, Any]:
    """Return the summary of a store that ``bigface info`` prints.

    Parameters
    ----------
    path : path or s3:// address
        A face set, a model, or a job's model directory.

    Returns
    -------
    dict
        ``kind`` is ``"face set"``, ``"model"`` or ``"model folder"``. A face set has the keys of `FaceSet.info`. A
        recognizer has ``method``, ``features``, ``dimensions``, ``people``, ``images``, ``threshold`` and others. A
        model directory has those of its current model, and ``current`` and ``versions``.
    """
    store = VersionedStore.from_path(path)
    manifest = store.open()
    if manifest.kind == FACE_SET_KIND:
        return FaceSet.open(path).info()
    checkpoint = open_checkpoint(path)
    summary = {"kind": manifest.kind, "path": str(store.location), "written": manifest.commit_time}
    if checkpoint.model:
        summary |= summarize_model(checkpoint.model, checkpoint.threshold_config)
    else:
        summary |= _summarize_estimator(checkpoint.estimator)
    if manifest.kind == REGISTRY_KIND:
        summary |= manifest.body
    return summary


def summarize_model(model: Model, threshold_config: ThresholdConfig) -> dict[str, Any]:
    """Return the JSON summary of ``model``, with the threshold that ``threshold_config`` selects."""
    matcher = model.matcher
    threshold = matcher.get_threshold(threshold_config)
    needs_threshold = threshold == math.inf
    if needs_threshold:
        threshold = None  # JSON has no infinity.
    is_calibrated_threshold = threshold is not None and threshold_config.threshold is None
    summary = _summarize_estimator(model.methods[0]) | {
        "people": matcher.gallery.identity_count,
        "images": matcher.gallery.image_count,
        "shape": list(matcher.input_spec.shape),
        "features": " + ".join(matcher.input_spec.feature_names),
        "dimensions": matcher.encoder.dimension,
        "metric": matcher.match_config.metric.name,
        "match": matcher.match_config.match,
        "false_accept": threshold_config.false_accept if is_calibrated_threshold else None,
        "threshold": threshold,
    }
    if needs_threshold:
        summary["needs_threshold"] = True
    if evidence := model.evidence:
        summary |= {
            "held_out_images": evidence.held_out,
            "accuracy": evidence.accuracy,
            "members_named": evidence.named,
        }
    return summary


def _summarize_estimator(estimator: SerializedEstimator | None) -> dict[str, Any]:
    """Return the JSON summary of a fitted estimator. None stands for the method ``"none"``."""
    if estimator is None:
        return {"method": "none", "solver": None}
    fitted_attributes = estimator.entry["values"]
    return {
        "method": estimator.entry["class"],
        "parameters": estimator.entry["parameters"],
        "solver": fitted_attributes["solver_"],
        "shape": fitted_attributes["sample_shape_"],
        "dimensions": estimator.projection.dimension,
    }
