"""Deleting from a model registry the identities that its face set has erased, or removed and compacted."""

from contextlib import suppress

import numpy as np

from bigface.dataset import compaction, erasing
from bigface.dataset.faceset import FaceSet
from bigface.dataset.label_overrides import LabelOverrides, hash_label, is_folded_key
from bigface.dataset.snapshot import Snapshot
from bigface.errors import StoreError
from bigface.execution.labels import EncodedLabels
from bigface.jobs.registry import ModelRegistry, VersionEntry
from bigface.linalg.blocks import Array
from bigface.recognition.persistence.model_store import open_checkpoint
from bigface.storage.store import CommitConflictError, Manifest, VersionedStore


def drop_erased_versions(registry: ModelRegistry, store: VersionedStore) -> ModelRegistry:
    """Drop the versions and the work files that contain such identities. ``store`` is the face set.

    The current version is only marked for deletion, until it is replaced. This is idempotent, so any run completes an
    erasure that was interrupted or was applied only to the face set.
    """
    if not store.prepare_write().version:
        return registry
    state = registry.state
    overrides = LabelOverrides.from_manifest(store.open())
    # The registry has its own list, so that erasures outlive a face set that is deleted and ingested again.
    recorded_hashes = set(state["erased"])
    erased_hashes = (recorded_hashes - overrides.restored) | overrides.erased
    # A label that an ingest recognized as another spelling of an erased label never had rows.
    has_new_erasure = any(
        is_folded_key(label_hash) or overrides.aliases.get(label_hash) not in recorded_hashes
        for label_hash in erased_hashes - recorded_hashes
    )
    if erased_hashes:
        _erase_from_face_set(store, erased_hashes, force_compaction=has_new_erasure)

    def read_label_keys(manifest: Manifest) -> tuple[int, Array | None]:
        """Return the last vacuum version, and the face set's label keys if the galleries must be checked."""
        if has_new_erasure or manifest.last_vacuum_version == state["swept"]:
            return manifest.last_vacuum_version, None
        return manifest.last_vacuum_version, FaceSet(store, manifest).get_encoded_labels().hash_classes()

    last_vacuum_version, label_keys = store.read_with_retry(read_label_keys)
    obsolete_entries = []
    if has_new_erasure:
        # Any version may contain the identity under another label, or as a mislabeled image.
        obsolete_entries = state["versions"]
    elif label_keys is not None:
        obsolete_entries = [entry for entry in state["versions"] if _has_other_labels(registry, entry, label_keys)]
    elif erased_hashes == recorded_hashes:
        return registry

    deletion_reason = "erased" if has_new_erasure else registry.pending_deletion_reason or "removed"
    versions = []
    for entry in state["versions"]:
        if entry not in obsolete_entries:
            versions.append(entry)
        elif entry["number"] == state["current"]:
            versions.append(entry | {"doomed": deletion_reason})
    generation = state["era"] + 1 if has_new_erasure or obsolete_entries else state["era"]
    changes = {"versions": versions, "erased": sorted(erased_hashes), "swept": last_vacuum_version, "era": generation}
    if has_new_erasure and (store.location.is_remote or registry.store.location.is_remote):
        changes["purge_pending"] = True
    return registry.commit_state(**changes)


def purge_erased_data(registry: ModelRegistry, store: VersionedStore) -> None:
    """Delete dropped models, and the object versions that a bucket keeps. Raises OSError if anything remains."""
    registry.delete_stale_files(raise_errors=True)
    store.location.purge_old_versions()
    registry.store.location.purge_old_versions()


def finish_pending_purge(registry: ModelRegistry, store: VersionedStore) -> None:
    """Finish an erasure in a bucket, once no listed model holds the erased identity."""
    if registry.state.get("purge_pending") and registry.pending_deletion_reason != "erased":
        purge_erased_data(registry, store)
        with suppress(CommitConflictError):  # The flag stays, so a later run repeats the purge.
            registry.commit_state(purge_pending=False)


def _erase_from_face_set(store: VersionedStore, erased_hashes: set[str], force_compaction: bool) -> None:
    """Delete the rows, including soft-deleted ones, whose label has one of ``erased_hashes``."""
    stored_labels = store.read_with_retry(lambda manifest: Snapshot.open(store, manifest).read_labels())
    erased_labels = [label for label in stored_labels.classes.tolist() if hash_label(label) in erased_hashes]
    if erased_labels:
        erasing.block_labels(store, erased_labels)
    if erased_labels or force_compaction:
        compaction.compact(store)


def read_gallery_labels(registry: ModelRegistry, entry: VersionEntry) -> EncodedLabels | None:
    """Return the gallery labels of the version ``entry``, or None if it cannot be read."""
    try:
        return open_checkpoint(registry.get_version_location(entry)).require_model().matcher.gallery.labels
    except StoreError:
        return None


def _has_other_labels(registry: ModelRegistry, entry: VersionEntry, label_keys: Array) -> bool:
    """Return whether the gallery of the version ``entry`` has a label outside ``label_keys``, or cannot be read."""
    gallery_labels = read_gallery_labels(registry, entry)
    return gallery_labels is None or not np.isin(gallery_labels.hash_classes(), label_keys).all()
