"""The training plan and the ingest pipeline of a job, and the dry run that summarizes them."""

from dataclasses import replace
from typing import Any

import numpy as np

from bigface.dataset.faceset import FACE_SET_KIND, FaceSet
from bigface.dataset.schema import Schema
from bigface.dataset.snapshot import DenseSource
from bigface.errors import InputError
from bigface.execution.executor import Executor
from bigface.execution.labels import EncodedLabels
from bigface.execution.lazy_matrix import LazyMatrix
from bigface.ingestion.pipeline import IngestPipeline
from bigface.jobs.config import Job, read_job
from bigface.jobs.dataset_snapshot import DatasetSnapshot, select_holdout_mask
from bigface.jobs.error_formatting import translate_job_errors
from bigface.jobs.registry import ModelRegistry
from bigface.jobs.workspace import STATISTICS_DIRECTORY, IncrementalStatistics
from bigface.recognition.feature_dataset import FeatureDataset
from bigface.recognition.options import RecognizerOptions
from bigface.recognition.persistence.model_store import REGISTRY_KIND
from bigface.recognition.training.plan import TrainingPlan, plan_training
from bigface.storage import chunks
from bigface.storage.addresses import Location, PathLike, resolve_location
from bigface.storage.segments import READ_BYTES, StoredArray
from bigface.storage.store import VersionedStore

# Per row: its hashes, its label in the face set and in the training set, its index, and its training manifest entry.
_ROW_BYTES = 80


def estimate_job_bytes(labels: EncodedLabels) -> int:
    """Return the memory that a run uses in addition to training, for a face set with these ``labels``."""
    return _ROW_BYTES * len(labels) + labels.nbytes


def build_training_plan(
    job: Job, options: RecognizerOptions, samples: FeatureDataset, labels: EncodedLabels, executor: Executor
) -> TrainingPlan:
    """Plan the training of a model with validation metrics. Raise `InputError` if there are no rows."""
    if not len(labels):
        raise InputError(f"{job.store} is empty. Add some faces first.")
    return plan_training(options, samples, labels, executor, evidence=True)


def build_ingest_pipeline(
    job: Job, registry: ModelRegistry, executor: Executor, restore: tuple[str, ...] = ()
) -> IngestPipeline:
    """Return the ingest of ``job.source``. It skips the identities erased in ``registry``, except ``restore``."""
    assert job.source
    options = replace(job.ingest, restore=restore or False)
    return IngestPipeline(
        resolve_location(job.source),
        VersionedStore.from_path(job.store, FACE_SET_KIND),
        options,
        executor,
        erased_label_keys=frozenset(registry.state["erased"]),
    )


@translate_job_errors()
def plan_job(job: PathLike | Job) -> dict[str, Any]:
    """Return what `run_job` would do, without writing anything, decoding any image or starting a cluster.

    Parameters
    ----------
    job : path or Job
        The job file.

    Returns
    -------
    dict
        ``status`` is ``"planned"``. ``new_images`` and ``gone_images`` count the changes in the source, and ``images``
        and ``people`` the rows and identities after them. ``reads`` describes what would be read, and ``passes`` counts
        the passes over the data. If a model would be trained, it also has the keys of the training plan, such as
        ``steps`` and ``memory_bytes``.
    """
    job = read_job(job)
    store = VersionedStore.from_path(job.store, FACE_SET_KIND)
    model_store = VersionedStore.from_path(job.models, REGISTRY_KIND)
    executor = Executor.from_memory_limit(job.memory)
    manifest = store.prepare_write() if job.source else store.open()
    registry = ModelRegistry(model_store, model_store.prepare_write())
    snapshot = DatasetSnapshot(job, FaceSet(store, manifest)) if manifest.version else None
    if job.source:
        schema, labels, new_count, missing_count = build_ingest_pipeline(job, registry, executor).preview_changes()
    else:
        assert snapshot
        schema = snapshot.faces.schema
        labels = snapshot.labels
        new_count = missing_count = 0
    summary = {
        "status": "planned",
        "new_images": new_count,
        "gone_images": missing_count,
        "images": len(labels),
        "people": len(labels.classes),
    }
    has_changes = new_count or missing_count or registry.pending_deletion_reason
    if snapshot and not has_changes and registry.state["last_run"].get("key") == snapshot.key:
        return summary | {"reads": ["Nothing: neither the data nor the settings have changed."], "passes": 0}

    # The hashes of new rows are unknown, but the number of held-out rows per identity does not depend on them.
    holdout_mask = select_holdout_mask(labels, np.zeros((len(labels), 2), np.uint64)) & job.gate.enabled
    training_labels = labels.take_rows(~holdout_mask)
    training_count = len(training_labels)
    if snapshot and len(snapshot.faces):
        samples = snapshot.samples.take_rows(np.arange(training_count) * len(snapshot.faces) // training_count)
    else:
        samples = _create_placeholder_samples(store.location, schema, training_count)
    executor = executor.with_reserved_bytes(estimate_job_bytes(labels))
    plan = build_training_plan(job, job.recognizer, samples, training_labels, executor)
    unread_count = training_count
    if snapshot and plan.takes_moments and not missing_count:
        statistics_location = registry.work_location / STATISTICS_DIRECTORY
        statistics = IncrementalStatistics(statistics_location, snapshot, plan.config.feature_names[0])
        unread_count = min(training_count, new_count + statistics.unread_row_count)
    reads = [f"Statistics: {unread_count:,} of the {training_count:,} training images."]
    if job.gate.enabled:
        reads.append(
            "Gate: the new images, up to 8 others of each identity that they are compared with, "
            "and a sample of the rest."
        )
    plan_summary = {key: value for key, value in plan.to_summary(executor.budget).items() if key not in summary}
    return summary | plan_summary | {"method": job.recognizer.method, "reads": reads}


def _create_placeholder_samples(location: Location, schema: Schema, row_count: int) -> FeatureDataset:
    """Return unreadable samples with the shape and the chunks that the store will have, which is all a plan uses."""

    def create_matrix(row_shape: tuple[int, ...], dtype: str) -> LazyMatrix:
        template = np.broadcast_to(np.zeros((), dtype), (row_count, *row_shape))
        chunk_rows = chunks.compute_chunk_rows(template, READ_BYTES)
        stored_array = StoredArray(location, template.shape, template.dtype, chunk_rows, (), "")
        return LazyMatrix((DenseSource(stored_array),), row_shape, template.dtype, sparse=False)

    precomputed_features = {"network": create_matrix((schema.reader.width,), "float32")} if schema.reader else {}
    return FeatureDataset(create_matrix(schema.shape, schema.dtype), schema.preprocessor, None, precomputed_features)
