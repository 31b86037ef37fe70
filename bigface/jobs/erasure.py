"""Erasing an identity from everything that a job stores."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from bigface.dataset.erasing import UnknownIdentityError
from bigface.dataset.faceset import FaceSet
from bigface.dataset.label_overrides import hash_label
from bigface.dataset.relabeling import ContentIndex, require_no_other_labels
from bigface.dataset.snapshot import Snapshot
from bigface.errors import InputError
from bigface.execution.label_text import normalize_label
from bigface.jobs.config import Job, read_job
from bigface.jobs.error_formatting import translate_job_errors
from bigface.jobs.job_plan import build_ingest_pipeline
from bigface.jobs.registry import ModelRegistry
from bigface.jobs.retention import purge_erased_data, read_gallery_labels
from bigface.jobs.runner import JobRunner
from bigface.jobs.training_manifest import read_content_hashes
from bigface.linalg.blocks import Array
from bigface.storage.addresses import PathLike


@translate_job_errors()
def erase(job: PathLike | Job, person: Any) -> dict[str, Any]:
    """Erase an identity from a job's face set, models, statistics and checkpoints.

    A model without the identity is published regardless of the gate, and all earlier versions are deleted. The source
    is neither ingested nor changed: later runs skip the identity's images in it, until one restores the identity. It is
    safe to kill the call and to repeat it.

    Parameters
    ----------
    job : path or Job
        The job file.
    person : str or int
        The label of the identity.

    Returns
    -------
    dict
        ``status`` is ``"erased"``. ``version`` is the number of the current model, or None if too few identities are
        left to train one. ``images`` and ``people`` count the rows and the identities that are left.

    Raises
    ------
    InputError
        If the label is unknown, or if its images are stored under another label, as around the renaming of a
        directory. Nothing is erased, and the message names the other label.
    """
    with JobRunner.open(read_job(job)) as runner:
        faces = FaceSet.open(runner.job.store)
        try:
            faces.erase(person)
        except UnknownIdentityError:
            if not _is_in_models_or_source(runner, person):
                raise
            faces.erase(person, missing_ok=True)
        runner.models.write_head_file()
        runner.update_models(erasure_only=True)
        registry = runner.load_registry()
        purge_erased_data(registry, runner.store)
        # An overlapping erasure may have changed the face set again.
        labels = runner.store.read_with_retry(lambda manifest: FaceSet(runner.store, manifest).get_encoded_labels())
    counts = {"images": len(labels), "people": len(labels.classes)}
    return {"status": "erased", "version": registry.state["current"], **counts}


def _is_in_models_or_source(runner: JobRunner, label: Any) -> bool:
    """Return whether a ``label`` that the face set lacks was erased earlier, or is in a model or in the source.

    Raises InputError if the face set has its images under another label.
    """
    registry = runner.load_registry()
    if hash_label(label) in registry.state["erased"]:
        return True
    hash_groups = [*_iter_model_hashes(registry, label), *_iter_source_hashes(runner, registry, label)]
    store = runner.store
    content_index = store.read_with_retry(lambda manifest: ContentIndex.from_snapshot(Snapshot.open(store, manifest)))
    for content_hashes in hash_groups:
        require_no_other_labels(label, [overlap.label for overlap in content_index.find_successors(content_hashes)])
    return bool(hash_groups)


def _iter_model_hashes(registry: ModelRegistry, label: Any) -> Iterator[Array]:
    """Yield the content hashes of the images of ``label`` in each version whose gallery has it."""
    for entry in registry.state["versions"]:
        labels = read_gallery_labels(registry, entry)
        if labels and labels.mask_classes(label).any():
            label_keys = labels.hash_classes()[labels.mask_classes(label)]
            yield read_content_hashes(registry.get_version_location(entry), label_keys)


def _iter_source_hashes(runner: JobRunner, registry: ModelRegistry, label: Any) -> Iterator[Array]:
    """Yield the content hashes of the images of ``label`` in the source, if that is readable and has any."""
    if not runner.job.source:
        return
    with suppress(InputError, OSError):
        pipeline = build_ingest_pipeline(runner.job, registry, runner.executor, restore=(normalize_label(label),))
        if pipeline.preview_changes().labels.mask_classes(label).any():
            yield pipeline.compute_content_hashes(normalize_label(label))
