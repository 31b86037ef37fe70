"""Converting a recognizer that was stored in format 1, so that it gives the results that it gave then."""

import math
from typing import Any

import numpy as np

from bigface.execution.labels import EncodedLabels
from bigface.linalg.accumulators import add_key_prefix
from bigface.linalg.blocks import Array
from bigface.photos.features import supports_gradients
from bigface.recognition.calibration import NO_IDENTITY_KEY
from bigface.recognition.calibration_folds import CANDIDATE_COUNT
from bigface.search.metrics import METRICS
from bigface.storage.store import Manifest

_FOLD_COUNT = 5


def upgrade_format_1(manifest: Manifest, arrays: dict[str, Array], shard_arrays: list[dict[str, Any]]) -> Any:
    """Return the current `RecognizerEntry` for a format 1 ``manifest``.

    ``arrays``, of its first segment, and ``shard_arrays``, of the others, are updated in place to match.
    """
    old_entry = manifest.body["recognizer"]
    method_entry = manifest.body["method"]
    method_arrays = {name: array for name, array in arrays.items() if not name.startswith(("trial-", "gallery-"))}
    arrays |= add_key_prefix("view-0", method_arrays)

    # In a gallery of centroids, "photos" names one array with the image counts of all shards.
    image_counts_name = old_entry["photos"]
    if image_counts_name:
        shard_stops = np.cumsum([shard["person"].shape[0] for shard in shard_arrays])
        shard_counts = np.split(arrays[image_counts_name], shard_stops[:-1])
        for shard, image_counts in zip(shard_arrays, shard_counts, strict=True):
            shard["counts"] = image_counts

    projection_entry = {
        "columns": math.prod(method_entry["values"]["sample_shape_"]) if method_entry else old_entry["width"],
        "weight": 1.0,
        "scale": 1.0,
        "projection": method_entry and method_entry["projection"],
        "method": method_entry,
    }
    input_entry = old_entry["intake"] | {
        "reader": None,
        "columns": None,
        "pictures": supports_gradients(tuple(old_entry["intake"]["shape"])),
        "features": [old_entry["intake"]["features"]],
    }
    calibration_entry = None
    if old_entry["trials"]:
        calibration_entry = _upgrade_calibration(old_entry["trials"], projection_entry, old_entry["metric"], arrays)
    return {
        "settings": {**old_entry["settings"], "method": old_entry["settings"]["method"] or "srda"},
        "intake": input_entry,
        "views": [projection_entry],
        "scoring": {"metric": old_entry["metric"], "by_centre": bool(image_counts_name), "voters": old_entry["voters"]},
        "calibration": calibration_entry,
        "relearning": None,
        "evidence": None,
        "people": None,
        "training": manifest.id,
        "states": [manifest.id],
        "keys": [ref.id for ref in manifest.segments],
    }


def _upgrade_calibration(
    old_folds: list[dict[str, Any]], projection_entry: dict[str, Any], metric_name: str, arrays: dict[str, Array]
) -> dict[str, Any]:
    """Return the entry of a `Format2Calibration`, and add its arrays to ``arrays``."""
    fold_entries = []
    probe_keys = []
    pair_scores = []
    for fold in old_folds:
        labels = EncodedLabels(arrays[fold["people"]], arrays[fold["person"]])
        label_keys = labels.hash_classes()
        probes = arrays[fold["probes"]]
        arrays[fold["people"]] = label_keys
        probe_keys.append(label_keys[labels.indices])
        non_mated_mask = labels.indices[:, None] < labels.indices
        pair_scores.append(METRICS[metric_name].score_all_pairs(probes, probes)[non_mated_mask])
        fold_projection = projection_entry | {"projection": fold["projection"], "method": None}
        fold_entries.append({"view": fold_projection, "probes": fold["probes"], "strangers": fold["people"]})

    # Format 1 stored each probe's best score, without the identity that it matched.
    best_scores = np.concatenate([arrays[fold["best"]] for fold in old_folds])
    candidate_scores = np.column_stack([best_scores, np.full((len(best_scores), CANDIDATE_COUNT - 1), -np.inf)])
    arrays["owners"] = np.concatenate(probe_keys)
    arrays["rivals"] = np.full(candidate_scores.shape, NO_IDENTITY_KEY)
    arrays["scores"] = candidate_scores
    arrays["pairs"] = np.concatenate(pair_scores)
    held_out_count = float(np.mean([len(arrays[fold["people"]]) for fold in old_folds]))
    return {
        "people": round(_FOLD_COUNT * held_out_count),
        "absent": held_out_count,
        "genuine": None,
        "floor": None,
        "of_network": False,
        "trials": fold_entries,
    }
