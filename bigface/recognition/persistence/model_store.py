"""Opening, writing and editing a stored model. This module does not import scikit-learn."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from bigface.errors import DamagedStoreError, InputError, StoreError
from bigface.execution.executor import Executor
from bigface.execution.labels import EncodedLabels
from bigface.recognition.gallery_shards import can_fit_in_memory
from bigface.recognition.model import Model
from bigface.recognition.persistence.checkpoint import ModelCheckpoint, read_lineage
from bigface.recognition.persistence.replacement import GallerySummary, require_edits_kept
from bigface.recognition.updates import ModelUpdate, apply_update
from bigface.storage.addresses import Location, PathLike
from bigface.storage.store import Manifest, VersionedStore

MODEL_KIND = "model"
REGISTRY_KIND = "model folder"
_MAX_ALWAYS_COPIED_BYTES = 32 << 20


def open_model_store(path: PathLike | Location) -> VersionedStore:
    """Return the store of the model at ``path`` or, for a job's model registry, of its current version."""
    store = VersionedStore.from_path(path)
    manifest = store.read_latest_manifest()
    if manifest.kind == REGISTRY_KIND:
        path = store.location / get_version_key(get_current_entry(store, manifest))
    return VersionedStore.from_path(path, MODEL_KIND)


def get_current_entry(store: VersionedStore, manifest: Manifest) -> dict[str, Any]:
    """Return the entry of a registry's current version. Raise `InputError` if none is published."""
    for entry in manifest.body["versions"]:
        if entry["number"] == manifest.body["current"]:
            return entry
    raise InputError(f"No model has been published in {store.location} yet. Run its job.")


def get_version_key(entry: dict[str, Any]) -> str:
    """Return the path of a version's model, relative to its registry."""
    return f"versions/{entry['folder']}"


def open_checkpoint(path: PathLike | Location) -> ModelCheckpoint:
    """Read a model, but not its gallery's rows. Those are valid until a writer removes rows or replaces the model."""
    store = open_model_store(path)
    return store.read_with_retry(lambda manifest: ModelCheckpoint.read(store, manifest))


def load_checkpoint(
    path: PathLike | Location, executor: Executor, should_copy: Callable[[float], bool] = lambda gallery_bytes: True
) -> ModelCheckpoint:
    """Read a model and, if ``should_copy(gallery_bytes)``, copy its gallery to memory or a temporary file."""
    store = open_model_store(path)

    def read_version(manifest: Manifest) -> ModelCheckpoint:
        checkpoint = ModelCheckpoint.read(store, manifest)
        model = checkpoint.model
        if model is None:
            return checkpoint
        gallery = model.matcher.gallery
        if should_copy(gallery.nbytes):
            gallery = gallery.copy_from_store(executor)
        matcher = replace(model.matcher, gallery=gallery)
        lineage = replace(model.lineage, loaded_from=str(store.location))
        return replace(checkpoint, model=replace(model, matcher=matcher, lineage=lineage))

    return store.read_with_retry(read_version)


@contextmanager
def open_for_command(path: PathLike, executor: Executor) -> Iterator[ModelCheckpoint]:
    """Load a model for one command, without copying a large gallery. Raise `StoreError` if a writer invalidates it."""
    store = open_model_store(path)
    version_id = store.open().id

    def should_copy(gallery_bytes: float) -> bool:
        # On a local disk, one search in the store is faster than a copy. But cluster workers may not see that disk.
        is_local = not (store.location.is_remote or executor.client)
        is_small = gallery_bytes <= _MAX_ALWAYS_COPIED_BYTES
        return can_fit_in_memory(gallery_bytes, executor) and (is_small or not is_local)

    try:
        yield load_checkpoint(path, executor, should_copy)
    except DamagedStoreError:
        if open_model_store(path).open().id == version_id:
            raise
        raise StoreError(f"{path} was changed while it was in use. Run the command again, to reload it.") from None


def write_checkpoint(checkpoint: ModelCheckpoint, path: PathLike, executor: Executor, overwrite: bool = False) -> None:
    """Replace the model at ``path`` atomically. Unless ``overwrite``, raise `StoreError` if edits would be lost."""
    store = VersionedStore.from_path(path, MODEL_KIND)

    def write_version(base: Manifest) -> None:
        if not overwrite:
            _require_no_lost_edits(store, base, checkpoint.model)
        with store.start_transaction(base) as transaction:
            checkpoint.write(transaction, executor, reuse=not overwrite)

    store.retry_on_conflict(write_version, lambda: store.prepare_write(replacing=True))


def _require_no_lost_edits(store: VersionedStore, base: Manifest, model: Model | None) -> None:
    """Raise `StoreError` if the version ``base`` has edits that ``model`` lacks. None stands for an estimator."""
    stored_lineage = read_lineage(base)
    if stored_lineage is None:
        return
    if model and model.lineage.is_conflicting(stored_lineage, str(store.location)):
        raise StoreError(
            f"{store.location} has been changed since this model was loaded or saved, and saving would undo that. "
            "Load it again and repeat your changes, or save with overwrite=True."
        )
    is_same_training = model is not None and model.lineage.training_id == stored_lineage.training_id
    if is_same_training or not stored_lineage.is_edited:
        return
    summary = GallerySummary.from_model(model) if model else GallerySummary.from_labels(EncodedLabels.from_values([]))
    _require_stored_edits_kept(store, base, summary)


def _require_stored_edits_kept(store: VersionedStore, base: Manifest, replacement: GallerySummary) -> None:
    stored_model = ModelCheckpoint.read(store, base).require_model()
    require_edits_kept(GallerySummary.from_model(stored_model), replacement, str(store.location))


def require_writable_model(path: PathLike, labels: EncodedLabels, overwrite: bool = False) -> None:
    """Raise, before any training, the error that `write_checkpoint` would raise for a model of ``labels``."""
    store = VersionedStore.from_path(path, MODEL_KIND)
    stored_lineage = read_lineage(store.prepare_write(replacing=True))
    if stored_lineage and stored_lineage.is_edited and not overwrite:
        summary = GallerySummary.from_labels(labels)
        store.read_with_retry(lambda base: _require_stored_edits_kept(store, base, summary))


def update_model(path: PathLike, update: ModelUpdate, executor: Executor) -> Model:
    """Apply ``update`` to the model at ``path``. After a commit conflict, it is applied again to the newer version."""
    if VersionedStore.from_path(path).read_latest_manifest().kind == REGISTRY_KIND:
        raise InputError(f"{path} holds the versions that a job has published. Change its face set, and run the job.")
    store = VersionedStore.from_path(path, MODEL_KIND)

    def update_version(base: Manifest) -> Model:
        checkpoint = ModelCheckpoint.read(store, base)
        model = apply_update(checkpoint.require_model(), update, executor)
        with store.start_transaction(base) as transaction:
            replace(checkpoint, model=model).write(transaction, executor)
        return model

    return store.retry_on_conflict(update_version, store.open)
