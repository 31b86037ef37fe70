"""Edits that apply to both kinds of store: a face set and a saved model."""

from typing import Any

from bigface.dataset.faceset import FACE_SET_KIND, FaceSet, is_face_set
from bigface.execution.budget import Memory
from bigface.execution.executor import Executor
from bigface.recognition.file_inputs import cast_labels
from bigface.recognition.model import Model
from bigface.recognition.persistence.model_store import MODEL_KIND, update_model
from bigface.storage.addresses import PathLike
from bigface.storage.store import VersionedStore


def remove_faces(path: PathLike, people: Any = (), *, photos: Any = (), memory: Memory = None) -> dict[str, Any]:
    """Remove identities or single images from a face set or a model's gallery, as ``bigface remove`` does.

    A face set keeps the removed rows in its files until `compact_store`.

    Parameters
    ----------
    path : path or s3:// address
        A face set or a model.
    people : label or iterable of labels, optional
        The identities to remove.
    photos : str or iterable of str, optional
        The file names of the images to remove.
    memory : str or int, optional
        The memory budget for updating a model, such as ``"1GB"``.

    Returns
    -------
    dict
        ``kind`` is ``"face set"`` or ``"model"``, and ``people`` is the number of remaining identities. For a model,
        ``refitted`` is False if the projection is still the one that was fitted with the removed images.
    """
    if is_face_set(path):
        FaceSet.open(path).remove(people, photos)
        return {"kind": FACE_SET_KIND, "people": _describe_latest_version(path)["people"]}
    executor = Executor.from_memory_limit(memory)
    model = update_model(path, lambda stored_model: stored_model.with_removed(people, photos, executor), executor)
    is_refitted = model.refit_policy is not None and not model.refit_policy.changed_fraction
    return {"kind": MODEL_KIND, "people": model.matcher.gallery.identity_count, "refitted": is_refitted}


def rename_person(path: PathLike, old: Any, new: Any, *, memory: Memory = None) -> dict[str, Any]:
    """Rename or merge identities in a face set or a model's gallery, as ``bigface rename`` does.

    Parameters
    ----------
    path : path or s3:// address
        A face set or a model.
    old : label
        The current label of the identity.
    new : label
        Its new label. If another identity has this label, the two are merged.
    memory : str or int, optional
        The memory budget for updating a model, such as ``"1GB"``.

    Returns
    -------
    dict
        ``kind`` is ``"face set"`` or ``"model"``, and ``people`` is the number of identities after the edit.
    """
    if is_face_set(path):
        FaceSet.open(path).rename(old, new)
        return {"kind": FACE_SET_KIND, "people": _describe_latest_version(path)["people"]}
    executor = Executor.from_memory_limit(memory)

    def apply_rename(stored_model: Model) -> Model:
        new_label = cast_labels([new], stored_model.matcher)[0]
        return stored_model.with_renamed(old, new_label, executor)

    model = update_model(path, apply_rename, executor)
    return {"kind": MODEL_KIND, "people": model.matcher.gallery.identity_count}


def compact_store(path: PathLike) -> dict[str, Any]:
    """Merge small segments, and delete removed rows, unfinished writes and earlier versions.

    Parameters
    ----------
    path : path or s3:// address
        A face set or a model.

    Returns
    -------
    dict
        ``kind`` is ``"face set"`` or ``"model"``, and ``people`` is the number of identities. For a face set, it also
        has the other keys of `FaceSet.info`.
    """
    if VersionedStore.from_path(path).open().kind == MODEL_KIND:
        model = update_model(path, lambda stored_model: stored_model, Executor.from_memory_limit())
        return {"kind": MODEL_KIND, "people": model.matcher.gallery.identity_count}
    FaceSet.open(path).compact()
    return _describe_latest_version(path)


def _describe_latest_version(path: PathLike) -> dict[str, Any]:
    """Return `FaceSet.info` of the latest version.

    The version that the caller wrote is not used, because a concurrent erasure or compaction may have deleted it.
    """
    store = VersionedStore.from_path(path, FACE_SET_KIND)
    return store.read_with_retry(lambda manifest: FaceSet(store, manifest).info())
