"""The model registry: a directory of numbered models, one of which is current."""

import re
import uuid
from dataclasses import dataclass
from typing import Any

from bigface.errors import InputError
from bigface.jobs.workspace import delete_work_directory
from bigface.recognition.persistence.model_store import REGISTRY_KIND, get_version_key
from bigface.storage.addresses import Location, PathLike
from bigface.storage.store import Manifest, VersionedStore

VersionEntry = dict[str, Any]
"""The stored metadata of one version. docs/formats.md describes its keys, and those of the registry's state."""

_DEFAULT_STATE: dict[str, Any] = {
    "current": None,
    "versions": [],
    "last_run": {},
    "published": 0,  # The highest version number so far.
    "erased": [],  # The hashes of the erased labels.
    "swept": 0,  # The face set's `last_vacuum_version` when the versions were last checked against it.
    "era": 0,  # The generation of the work directory.
    "quarantine": None,
}
# The version number, the base manifest's version (which format 1 lacks), and a random suffix.
_DIRECTORY_NAME = re.compile(r"[0-9]+-(?:([0-9]+)-)?\w+")


@dataclass(frozen=True)
class ModelRegistry:
    """The registry at the manifest ``base``. A commit raises `CommitConflictError` if another has preceded it."""

    store: VersionedStore
    base: Manifest

    @property
    def state(self) -> dict[str, Any]:
        return _DEFAULT_STATE | self.base.body

    @property
    def current_entry(self) -> VersionEntry | None:
        return next((entry for entry in self.state["versions"] if entry["number"] == self.state["current"]), None)

    @property
    def pending_deletion_reason(self) -> str | None:
        """``"removed"`` or ``"erased"`` if the current model has such an identity, and is deleted once replaced."""
        return (self.current_entry or {}).get("doomed")

    @property
    def work_location(self) -> Location:
        """The directory of checkpoints and statistics.

        Deleting an identity starts a new generation, so that a run that began earlier cannot write into it.
        """
        return self.store.location / f"work/{self.state['era']}"

    def get_version_location(self, entry: VersionEntry) -> Location:
        return self.store.location / get_version_key(entry)

    def create_next_entry(self) -> VersionEntry:
        """Return the entry of a new version. Overlapping runs may get the same number, but never the same directory."""
        number = self.state["published"] + 1
        return {"number": number, "folder": self.make_directory_name(number)}

    def make_directory_name(self, number: int = 0) -> str:
        """Return a unique name, from which `delete_stale_files` can tell whether its run may still commit."""
        return f"{number:06d}-{self.base.version}-{uuid.uuid4().hex[:8]}"

    def get_quarantine_location(self, name: str) -> Location:
        return self.store.location / f"quarantine/{name}"

    def publish_version(self, new_entry: VersionEntry, keep_count: int, **changes: Any) -> None:
        """Commit ``new_entry`` as the current version, with ``changes`` to the state, and keep the last ``keep_count``.

        The previous current version is kept too, as a target for rollback, unless it is pending deletion.
        """
        versions = [*self.list_restorable_versions(), new_entry]
        versions = [entry for entry in versions if entry in versions[-keep_count:] or entry is self.current_entry]
        self.commit_state(versions=versions, current=new_entry["number"], published=new_entry["number"], **changes)

    def list_restorable_versions(self) -> list[VersionEntry]:
        """Return the versions that are not pending deletion."""
        return [entry for entry in self.state["versions"] if not entry.get("doomed")]

    def commit_state(self, **changes: Any) -> "ModelRegistry":
        """Commit ``changes`` to the keys of the state, delete unreferenced files, and return the new registry."""
        manifest = self.store.commit_metadata(self.base, lambda _: ((), {**self.state, **changes}), vacuum=True)
        registry = ModelRegistry(self.store, manifest)
        registry.delete_stale_files()
        return registry

    def delete_stale_files(self, raise_errors: bool = False) -> None:
        """Delete dropped versions, earlier work generations, and the files of runs that were killed or superseded."""
        location = self.store.location
        referenced_names = {entry["folder"] for entry in self.state["versions"]} | {self.state["quarantine"]}
        for parent in ("versions", "quarantine"):
            for name in set(location.list_children(parent)) - referenced_names:
                # A run whose base is this manifest may still commit.
                match = _DIRECTORY_NAME.fullmatch(name)
                if match and int(match[1] or -1) < self.base.version:
                    delete_work_directory(location / f"{parent}/{name}", raise_errors)
        for name in location.list_children("work"):
            if not name.isdigit() or int(name) < self.state["era"]:
                delete_work_directory(location / f"work/{name}", raise_errors)


def restore_version(models: PathLike, version: int | None = None) -> int:
    """Make an earlier model of a job the current one, until a run finds new data or new settings.

    Parameters
    ----------
    models : path or s3:// URL
        The job's ``models`` directory.
    version : int, optional
        The number of a version that the job still keeps. By default, the last one before the current version.

    Returns
    -------
    int
        The number of the version that is now current.
    """
    store = VersionedStore.from_path(models, REGISTRY_KIND)

    def commit_rollback(base: Manifest) -> int:
        registry = ModelRegistry(store, base)
        entries = registry.list_restorable_versions()
        numbers = [entry["number"] for entry in entries]
        earlier_numbers = (number for number in numbers if number < registry.state["current"])
        target_number = version or max(earlier_numbers, default=None)
        if target_number is None or target_number not in numbers:
            problem = f"no version {version}" if version else "no earlier version"
            raise InputError(f"{store.location} has {problem}. It keeps: {', '.join(map(str, numbers)) or 'none'}.")
        registry.commit_state(current=target_number, versions=entries)
        return target_number

    return store.retry_on_conflict(commit_rollback, store.open)
