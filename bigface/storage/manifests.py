"""Manifests: one JSON file for each version of a store, created only if that version does not exist yet."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from bigface.errors import DamagedStoreError, StoreError
from bigface.storage.location import Location
from bigface.storage.segments import SegmentRef, checksum

FORMAT = 3
MANIFEST_DIRECTORY = "manifests"
# A manifest with more segments than this may extend an earlier manifest instead of listing them all.
_MAX_INLINE_SEGMENT_COUNT = 64
_TEMPORARY_NAME_PATTERN = re.compile(r"\.(?:([0-9]{9})\.json\.)?\w+\.draft")
_MANIFEST_NAME_PATTERN = re.compile(r"[0-9]{9}\.json")


@dataclass(frozen=True)
class Manifest:
    """One version of a store. Version 0 is the empty store, and has no file."""

    version: int = 0
    last_vacuum_version: int = 0
    """The latest version, up to this one, whose commit vacuumed the store."""
    segments: tuple[SegmentRef, ...] = ()
    body: dict[str, Any] = field(default_factory=dict)
    """The metadata of the face set or model, which this package does not interpret."""
    kind: str = ""
    id: str = ""
    """Unique to this commit, even if the store is deleted and recreated."""
    commit_time: str = ""
    """The time of the commit, in ISO 8601 format."""
    format: int = FORMAT
    """The format that this version was written in."""

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> "Manifest":
        return cls(
            version=entry["version"],
            last_vacuum_version=entry["swept"],
            segments=tuple(map(SegmentRef.from_json, entry["segments"])),
            body=entry["body"],
            kind=entry["kind"],
            id=entry["id"],
            commit_time=entry["written"],
            format=entry["format"],
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "version": self.version,
            "swept": self.last_vacuum_version,
            "segments": [ref.to_json() for ref in self.segments],
            "body": self.body,
            "kind": self.kind,
            "id": self.id,
            "written": self.commit_time,
            "format": self.format,
        }


@dataclass(frozen=True)
class ManifestLog:
    """The manifests of the store at ``location``."""

    location: Location

    def get_latest_version(self) -> int:
        """Return the highest version that has a manifest file, or 0."""
        names = filter(_MANIFEST_NAME_PATTERN.fullmatch, self.location.list_children(MANIFEST_DIRECTORY))
        return int(max(names, default="0").removesuffix(".json"))

    def has_version(self, version: int) -> bool:
        return _get_manifest_name(version) in self.location.list_children(MANIFEST_DIRECTORY)

    def read(self, version: int) -> Manifest:
        """Return the manifest of ``version`` with all its segments, or raise `DamagedStoreError`."""
        key = _get_manifest_key(version)
        try:
            document = json.loads(bytes(self.location.read(key)))
            if document.pop("checksum") != checksum(to_canonical_json(document)) or document["version"] != version:
                raise ValueError
            if document["format"] > FORMAT:
                raise StoreError(f"{self.location} was written by a newer bigface. Upgrade bigface to open it.")
            extended_version = document.pop("extends", 0)
            if not 0 <= extended_version < version:
                raise ValueError
            manifest = Manifest.from_json(document)
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            problem = "missing" if isinstance(error, FileNotFoundError) else "damaged"
            raise DamagedStoreError(
                f"{self.location / key} is {problem}. Restore it from a backup, or rebuild the store."
            ) from None
        if not extended_version:
            return manifest
        return replace(manifest, segments=self.read(extended_version).segments + manifest.segments)

    def create_manifest(self, manifest: Manifest) -> bool:
        """Atomically write ``manifest``. Return False if another writer has already created its version."""
        extended_version, inherited_count = self._find_extended_version(manifest)
        document = replace(manifest, segments=manifest.segments[inherited_count:]).to_json()
        document["extends"] = extended_version
        document["checksum"] = checksum(to_canonical_json(document))
        return self.location.create_exclusive(_get_manifest_key(manifest.version), to_canonical_json(document))

    def erase_before(self, version: int) -> None:
        """Truncate the manifests before ``version``. The files remain, or a slow writer could reuse their versions."""
        for name in self.location.list_children(MANIFEST_DIRECTORY):
            # A writer that is killed on a file system leaves a temporary manifest. Those of used versions are obsolete.
            temporary_match = _TEMPORARY_NAME_PATTERN.fullmatch(name)
            if temporary_match and int(temporary_match[1] or 0) <= version and self._get_file_size(name):
                self.location.delete_recursive(f"{MANIFEST_DIRECTORY}/{name}")
        # The last manifest is truncated after all the others, so its size shows whether any remain.
        last_name = _get_manifest_name(version - 1)
        if version <= 1 or self._get_file_size(last_name) == 0:
            return
        nonempty_names = [
            file.key
            for file in (self.location / MANIFEST_DIRECTORY).iter_files()
            if _MANIFEST_NAME_PATTERN.fullmatch(file.key) and file.key < last_name and file.stat()[0]
        ]
        self.location.map_concurrent(self._truncate_file, nonempty_names)
        self._truncate_file(last_name)

    def _find_extended_version(self, manifest: Manifest) -> tuple[int, int]:
        """Return an earlier version whose segments are a prefix of ``manifest.segments`` and their count, or (0, 0)."""
        # Clearing the lowest bit forms a Fenwick tree: n appends write n log n entries, and a read opens log n files.
        parent_version = manifest.version & (manifest.version - 1)
        is_parent_readable = parent_version >= max(1, manifest.last_vacuum_version)
        if len(manifest.segments) > _MAX_INLINE_SEGMENT_COUNT and is_parent_readable:
            with suppress(DamagedStoreError):
                parent_segments = self.read(parent_version).segments
                if manifest.segments[: len(parent_segments)] == parent_segments:
                    return parent_version, len(parent_segments)
        return 0, 0

    def _get_file_size(self, name: str) -> int | None:
        """Return the size of the file ``name`` in the manifest directory, or None if it does not exist."""
        with suppress(FileNotFoundError):
            return self.location.stat_file(f"{MANIFEST_DIRECTORY}/{name}")[0]
        return None

    def _truncate_file(self, name: str) -> None:
        self.location.replace_file(f"{MANIFEST_DIRECTORY}/{name}", b"")


def to_canonical_json(document: Any) -> bytes:
    """Serialize ``document`` with sorted keys, so that equal documents have equal checksums."""
    return json.dumps(document, sort_keys=True).encode()


def _get_manifest_name(version: int) -> str:
    return f"{version:09d}.json"


def _get_manifest_key(version: int) -> str:
    return f"{MANIFEST_DIRECTORY}/{_get_manifest_name(version)}"
