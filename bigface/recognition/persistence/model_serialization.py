"""The mapping between a `Model` and its manifest entry and arrays. See docs/formats.md.

Every stored key is a literal here, so renaming a field does not change the format. The order of a segment's arrays is
part of its content key. `format1` converts older entries to this layout.
"""

from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np

from bigface.estimators.serialization import ArrayBundle, SerializedEstimator
from bigface.linalg.accumulators import add_key_prefix, strip_key_prefix
from bigface.linalg.blocks import Array
from bigface.photos.crop_resizer import CropResizer
from bigface.photos.reader import FaceReader
from bigface.recognition.calibration import Calibration
from bigface.recognition.calibration_folds import CalibrationFold
from bigface.recognition.encoder import Encoder, FeatureProjection
from bigface.recognition.gallery import Gallery
from bigface.recognition.input_spec import InputSpec
from bigface.recognition.lineage import Lineage
from bigface.recognition.match_config import MatchConfig
from bigface.recognition.matcher import Matcher
from bigface.recognition.model import Model, RefitPolicy
from bigface.recognition.persistence.format2 import Format2Calibration
from bigface.recognition.results import Evidence
from bigface.recognition.score_distribution import Prior
from bigface.search.metrics import METRICS, Metric

JsonObject = dict[str, Any]


class ProjectionEntry(TypedDict):
    """A stored `FeatureProjection`, with the estimator that it came from."""

    columns: int
    weight: float
    scale: float
    norm: NotRequired[float | None]
    projection: JsonObject | None
    method: JsonObject | None


class RecognizerEntry(TypedDict):
    """The value of ``recognizer`` in a manifest's body."""

    settings: JsonObject
    intake: JsonObject
    views: list[ProjectionEntry]
    scoring: JsonObject
    calibration: JsonObject | None
    relearning: JsonObject | None
    evidence: JsonObject | None
    people: int | None
    training: str
    states: list[str]
    edited_keys: list[int] | None
    quality_limits: list[float] | None
    keys: list[str]
    """The content key of each segment. Segments with equal keys have equal contents."""


class ModelArrays(NamedTuple):
    """A model's arrays by name, without its gallery. The groups change at different rates, so each is a segment."""

    projections: dict[str, Array]
    folds: dict[str, Array]
    scores: dict[str, Array]


def serialize_model(model: Model, settings: JsonObject) -> tuple[RecognizerEntry, ModelArrays]:
    """Return the manifest entry of ``model``, with empty ``keys``, and its arrays."""
    matcher = model.matcher
    projection_entries = []
    projection_arrays: dict[str, Array] = {}
    for index, (projection, method) in enumerate(zip(matcher.encoder.projections, model.methods, strict=True)):
        bundle = ArrayBundle(dict(method.bundle.arrays) if method else {})
        projection_entries.append(_serialize_projection(projection, method, bundle, "projection"))
        projection_arrays |= add_key_prefix(f"view-{index}", bundle.arrays)

    calibration_entry = None
    fold_bundle = ArrayBundle()
    score_arrays: dict[str, Array] = {}
    if matcher.calibration:
        calibration_entry, score_arrays = _serialize_calibration(matcher.calibration, fold_bundle)

    lineage_entry = model.lineage.to_json()
    entry = RecognizerEntry(
        settings=settings,
        intake=_serialize_input_spec(matcher.input_spec),
        views=projection_entries,
        scoring=_serialize_match_config(matcher.match_config),
        calibration=calibration_entry,
        relearning=_serialize_refit_policy(model.refit_policy) if model.refit_policy else None,
        evidence=_serialize_evidence(model.evidence) if model.evidence else None,
        people=matcher.gallery.identity_count,
        training=lineage_entry["training"],
        states=lineage_entry["states"],
        edited_keys=lineage_entry["edited_keys"],
        quality_limits=list(model.quality_limits) if model.quality_limits else None,
        keys=[],
    )
    return entry, ModelArrays(projection_arrays, fold_bundle.arrays, score_arrays)


def deserialize_model(entry: RecognizerEntry, arrays: dict[str, Array], gallery: Gallery) -> Model:
    """Return the model of a manifest ``entry``. ``arrays`` is the union of its `ModelArrays`."""
    projections = []
    methods = []
    for index, projection_entry in enumerate(entry["views"]):
        bundle = ArrayBundle(strip_key_prefix(f"view-{index}", arrays))
        projections.append(_deserialize_projection(projection_entry, bundle))
        method_entry = projection_entry["method"]
        methods.append(SerializedEstimator(method_entry, bundle) if method_entry else None)

    match_config = _deserialize_match_config(entry["scoring"])
    calibration = None
    if entry["calibration"]:
        calibration = _deserialize_calibration(entry["calibration"], arrays, match_config.metric)
    refit_policy = _deserialize_refit_policy(entry["relearning"]) if entry["relearning"] else None
    matcher = Matcher(
        input_spec=_deserialize_input_spec(entry["intake"]),
        encoder=Encoder(tuple(projections)),
        match_config=match_config,
        gallery=gallery,
        calibration=calibration,
        keeps_features=refit_policy is not None,
    )
    quality_limits = entry.get("quality_limits")
    return Model(
        matcher=matcher,
        methods=tuple(methods),
        refit_policy=refit_policy,
        evidence=_deserialize_evidence(entry["evidence"]) if entry["evidence"] else None,
        lineage=Lineage.from_json(entry),
        quality_limits=tuple(quality_limits) if quality_limits else None,
    )


def _serialize_input_spec(input_spec: InputSpec) -> JsonObject:
    preprocessor = input_spec.preprocessor
    preprocessor_entries = preprocessor.to_manifest_entries() if preprocessor else {"loader": None, "reader": None}
    return {
        "shape": input_spec.shape,
        "features": input_spec.feature_names,
        "pixels": input_spec.is_uint8,
        "peaks": input_spec.peak_range,
        "pictures": input_spec.has_image_structure,
        "columns": input_spec.column_names,
        **preprocessor_entries,
    }


def _deserialize_input_spec(entry: JsonObject) -> InputSpec:
    return InputSpec(
        shape=tuple(entry["shape"]),
        feature_names=tuple(entry["features"]),
        preprocessor=FaceReader.from_json(entry["reader"]) or CropResizer.from_json(entry["loader"]),
        is_uint8=entry["pixels"],
        peak_range=tuple(entry["peaks"]) if entry["peaks"] else None,
        has_image_structure=entry["pictures"],
        column_names=tuple(entry["columns"]) if entry["columns"] else None,
    )


def _serialize_projection(
    projection: FeatureProjection, method: SerializedEstimator | None, bundle: ArrayBundle, array_prefix: str
) -> ProjectionEntry:
    """Return the entry of ``projection``, and add its arrays to ``bundle`` under ``array_prefix``."""
    return ProjectionEntry(
        columns=projection.feature_count,
        weight=projection.weight,
        scale=projection.scale,
        norm=projection.norm,
        projection=bundle.put_projection(array_prefix, projection.projection),
        method=method.entry if method else None,
    )


def _deserialize_projection(entry: ProjectionEntry, bundle: ArrayBundle) -> FeatureProjection:
    return FeatureProjection(
        feature_count=entry["columns"],
        projection=bundle.get_projection(entry["projection"]),
        weight=entry["weight"],
        scale=entry["scale"],
        norm=entry.get("norm"),
    )


def _serialize_match_config(config: MatchConfig) -> JsonObject:
    return {"metric": config.metric.name, "by_centre": config.uses_centroids, "voters": config.neighbor_count}


def _deserialize_match_config(entry: JsonObject) -> MatchConfig:
    return MatchConfig(METRICS[entry["metric"]], uses_centroids=entry["by_centre"], neighbor_count=entry["voters"])


def _serialize_refit_policy(policy: RefitPolicy) -> JsonObject:
    return {"settings": policy.whitening_parameters, "changed": policy.changed_fraction}


def _deserialize_refit_policy(entry: JsonObject) -> RefitPolicy:
    return RefitPolicy(tuple(entry["settings"]), entry["changed"])


def _serialize_evidence(evidence: Evidence) -> JsonObject:
    # The label issues contain labels and file names, which must not remain in the store after their removal.
    return {"held_out": evidence.held_out, "accuracy": evidence.accuracy, "named": evidence.named, "suspects": ()}


def _deserialize_evidence(entry: JsonObject) -> Evidence:
    return Evidence(held_out=entry["held_out"], accuracy=entry["accuracy"], named=entry["named"])


def _serialize_calibration(calibration: Calibration, fold_bundle: ArrayBundle) -> tuple[JsonObject, dict[str, Array]]:
    """Return the entry and `ModelArrays.scores`, and add the pair scores and the folds to ``fold_bundle``."""
    fold_bundle.put("pairs", calibration.pair_scores)
    score_arrays = {
        "owners": calibration.probe_keys,
        "rivals": calibration.candidate_keys,
        "scores": calibration.candidate_scores,
    }
    entry: JsonObject = {
        "people": calibration.identity_count,
        "absent": calibration.held_out_identity_count,
        "genuine": calibration.median_mated_score,
    }
    if isinstance(calibration, Format2Calibration):
        entry["floor"] = calibration.min_threshold
        entry["of_network"] = calibration.uses_builtin_network
    else:
        score_arrays["probe-weights"] = calibration.probe_weights
        entry["identity_pair_count"] = calibration.identity_pair_count
        entry["prior"] = _serialize_prior(calibration.prior)
        entry["pair_prior"] = _serialize_prior(calibration.pair_prior)
    entry["trials"] = [
        _serialize_fold(fold, fold_bundle, f"trial-{index}") for index, fold in enumerate(calibration.folds)
    ]
    return entry, score_arrays


def _deserialize_calibration(entry: JsonObject, arrays: dict[str, Array], metric: Metric) -> Calibration:
    common_fields: dict[str, Any] = {
        "metric": metric,
        "probe_keys": arrays["owners"],
        "candidate_keys": arrays["rivals"],
        "candidate_scores": arrays["scores"],
        "pair_scores": arrays["pairs"],
        "identity_count": entry["people"],
        "held_out_identity_count": entry["absent"],
        "median_mated_score": entry["genuine"],
        "folds": tuple(_deserialize_fold(fold_entry, arrays) for fold_entry in entry["trials"]),
    }
    if "prior" not in entry:
        return Format2Calibration(
            **common_fields,
            probe_weights=np.ones(len(arrays["owners"])),
            min_threshold=entry["floor"],
            uses_builtin_network=entry["of_network"],
        )
    return Calibration(
        **common_fields,
        probe_weights=arrays["probe-weights"],
        identity_pair_count=entry["identity_pair_count"],
        prior=_deserialize_prior(entry["prior"]),
        pair_prior=_deserialize_prior(entry["pair_prior"]),
    )


def _serialize_fold(fold: CalibrationFold, bundle: ArrayBundle, array_prefix: str) -> JsonObject:
    """Return the entry of ``fold``, which has one feature, and add its arrays to ``bundle`` under ``array_prefix``."""
    return {
        "view": _serialize_projection(fold.encoder.projections[0], None, bundle, array_prefix),
        "probes": bundle.put(f"{array_prefix}-probes", fold.probes),
        "strangers": bundle.put(f"{array_prefix}-strangers", fold.non_mated_keys),
    }


def _deserialize_fold(entry: JsonObject, arrays: dict[str, Array]) -> CalibrationFold:
    projection = _deserialize_projection(entry["view"], ArrayBundle(arrays))
    return CalibrationFold(Encoder((projection,)), arrays[entry["probes"]], arrays[entry["strangers"]])


def _serialize_prior(prior: Prior | None) -> JsonObject | None:
    if prior is None:
        return None
    return {"scale": prior.scale, "min_location": prior.min_location, "is_centered": prior.is_centered}


def _deserialize_prior(entry: JsonObject | None) -> Prior | None:
    if entry is None:
        return None
    return Prior(scale=entry["scale"], min_location=entry["min_location"], is_centered=entry["is_centered"])
