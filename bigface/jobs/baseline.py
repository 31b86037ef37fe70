"""The current model of a job, against which new rows and new models are tested."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import numpy as np

from bigface.caching import cached_property
from bigface.errors import InputError, Parameter, StoreError
from bigface.execution.executor import Executor
from bigface.jobs.config import options_from_json
from bigface.jobs.dataset_snapshot import DatasetSnapshot
from bigface.jobs.registry import VersionEntry
from bigface.jobs.training_manifest import DatasetDiff, TrainingManifest
from bigface.linalg.blocks import Array, iter_slices
from bigface.recognition.calibration import NO_IDENTITY_KEY
from bigface.recognition.matcher import Matcher
from bigface.recognition.options import RecognizerOptions
from bigface.recognition.persistence.model_store import open_checkpoint
from bigface.storage.addresses import Location

_IMPOSTOR_CANDIDATE_COUNT = 4
_IMPOSTOR_BATCH_SIZE = 1 << 16


@dataclass(frozen=True)
class Baseline:
    """The current model, and the difference between its training rows and ``snapshot``."""

    snapshot: DatasetSnapshot
    location: Location
    options: RecognizerOptions
    metrics: dict[str, float]
    diff: DatasetDiff

    @classmethod
    def open(cls, location: Location, entry: VersionEntry, snapshot: DatasetSnapshot, usable_mask: Array) -> Self:
        """Open the version ``entry`` at ``location``. Rows outside ``usable_mask`` are neither trusted nor pending."""
        with _translate_model_errors():
            options = options_from_json(entry["settings"]["recognizer"])
            diff = DatasetDiff.from_manifest(TrainingManifest.read(location, snapshot), snapshot, usable_mask)
        baseline = cls(snapshot, location, options, entry["metrics"], diff)
        _ = baseline.matcher  # A damaged model fails here, before any training.
        return baseline

    @cached_property
    def matcher(self) -> Matcher:
        """The model's matcher. Its gallery stays in the store, since the new model's may fill the memory."""
        with _translate_model_errors():
            return open_checkpoint(self.location).require_model().matcher

    def unload_matcher(self) -> None:
        """Free the projections and search caches of `matcher`, which is read again on its next use."""
        vars(self).pop("matcher", None)

    @cached_property
    def trusted_keys(self) -> Array:
        """The label keys of the identities that are in both the model and the face set."""
        return np.unique(self.snapshot.row_keys[self.diff.trusted_mask])

    def search_rows(self, row_indices: Array, candidate_count: int, executor: Executor) -> tuple[Array, Array]:
        """Return the result of `search_snapshot_rows` for this model, with the label keys after any renames."""
        matcher = self.matcher
        with _translate_model_errors():
            keys, scores = search_snapshot_rows(matcher, self.snapshot, row_indices, candidate_count, executor)
        return self.diff.apply_renames(keys), scores

    def find_nearest_impostors(self, row_indices: Array, executor: Executor) -> Array:
        """Return the label index of each row's best match among the other trusted identities, or -1."""
        impostor_labels = np.full(len(row_indices), -1)
        for batch in iter_slices(len(row_indices), _IMPOSTOR_BATCH_SIZE):
            keys, _ = self.search_rows(row_indices[batch], _IMPOSTOR_CANDIDATE_COUNT, executor)
            label_indices = self.snapshot.find_label_indices(keys)
            mated_labels = self.snapshot.labels.indices[row_indices[batch], None]
            valid_mask = np.isin(keys, self.trusted_keys) & (label_indices != mated_labels)
            best_labels = label_indices[np.arange(len(label_indices)), valid_mask.argmax(axis=1)]
            impostor_labels[batch] = np.where(valid_mask.any(axis=1), best_labels, -1)
        return impostor_labels


@contextmanager
def _translate_model_errors() -> Iterator[None]:
    try:
        yield
    except (StoreError, InputError) as error:
        raise type(error)(
            "The current model cannot be used as the baseline: ",
            error,
            " To publish anyway, use ",
            Parameter("force", True),
            ".",
        ) from None


def search_snapshot_rows(
    matcher: Matcher, snapshot: DatasetSnapshot, row_indices: Array, candidate_count: int, executor: Executor
) -> tuple[Array, Array]:
    """Search the gallery of ``matcher`` with the rows at ``row_indices`` as probes.

    Returns the label keys of the candidates, of shape (n_probes, candidate_count), best first and padded with
    `NO_IDENTITY_KEY`, and the top scores, of shape (n_probes,).
    """
    candidate_keys = np.full((len(row_indices), candidate_count), NO_IDENTITY_KEY)
    top_scores = np.zeros(len(row_indices))
    if not len(row_indices):
        return candidate_keys, top_scores
    probes = matcher.input_spec.validate_samples(snapshot.samples.take_rows(row_indices))
    start = 0
    for _, _, result in matcher.search_batches(probes, candidate_count, executor):
        stop = start + len(result.label_keys)
        candidate_keys[start:stop, : result.label_keys.shape[1]] = np.where(
            result.row_indices >= 0, result.label_keys, NO_IDENTITY_KEY
        )
        top_scores[start:stop] = result.scores[:, 0]
        start = stop
    return candidate_keys, top_scores
