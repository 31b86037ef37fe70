"""A versioned store: segments that are published by numbered manifests, under optimistic concurrency control.

A commit creates the next manifest only if it is absent. There are no locks, so a killed writer blocks no other.
A commit that *vacuums* also deletes every segment of an earlier transaction that it does not list, and truncates the
earlier manifests. If it is killed first, the next writer completes the vacuum. A transaction that started before a
vacuum must be retried.
"""

import json
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, TypeVar

from bigface import progress
from bigface.errors import DamagedStoreError, StoreError, StoreExistsError, StoreNotFoundError
from bigface.linalg.blocks import Array
from bigface.storage.addresses import Location, PathLike, resolve_location
from bigface.storage.manifests import Manifest, ManifestLog, to_canonical_json
from bigface.storage.segments import Segment, SegmentRef, parse_base_version, write_segment

HEAD_FILE = "bigface.json"
"""Holds the kind and latest version of a store. It is only a hint, by which a lost manifest is detected."""

_MAX_ATTEMPT_COUNT = 50
_VERIFICATION_THREAD_COUNT = 4

T = TypeVar("T")


class CommitConflictError(Exception):
    """Another writer's commit has invalidated this transaction."""


ManifestUpdate = Callable[[Manifest], tuple[Iterable[SegmentRef], dict[str, Any]]]
"""Maps the latest manifest to the segments and the body of the next one."""


@dataclass(frozen=True)
class VersionedStore:
    """The manifests and segments at ``location``."""

    location: Location
    kind: str
    """``"face set"`` or ``"model"``, or an empty string to read a store of any kind."""

    @classmethod
    def from_path(cls, path: PathLike | Location, kind: str = "") -> "VersionedStore":
        return cls(resolve_location(path), kind)

    def open(self, version: int | None = None) -> Manifest:
        """Return the manifest of ``version``, by default the latest. Raise `StoreNotFoundError` if there is none."""
        latest = self.read_latest_manifest()
        if not latest.version:
            kind = self.kind or "face set or model"
            if self._read_head_file():
                raise StoreNotFoundError(f"The {kind} at {self.location} was never finished. Run its command again.")
            raise StoreNotFoundError(f"There is no {kind} at {self.location}. Check the path.")
        if version is None or version == latest.version:
            return latest
        min_version = max(1, latest.last_vacuum_version)
        if not min_version <= version <= latest.version:
            raise StoreNotFoundError(
                f"{self.location} has versions {min_version} to {latest.version}, and no version {version}."
            )
        return self._read_manifest(version)

    def read_latest_manifest(self) -> Manifest:
        """Return the latest manifest, or that of version 0 if nothing has been committed."""
        version = self._find_latest_version()
        while version:
            try:
                return self._read_manifest(version)
            except DamagedStoreError:
                # A concurrent vacuum may have truncated the manifest, in which case there is a later one.
                failed_version = version
                version = self._find_latest_version()
                if version == failed_version:
                    raise
        return Manifest()

    def prepare_write(self, replacing: bool = False) -> Manifest:
        """Return the base manifest for a write. Raise `StoreError` if the location holds anything but such a store.

        With ``replacing``, the write needs no existing content, so a damaged manifest is treated as empty.
        """
        names = [name for name in self.location.list_children() if not name.startswith(".")]
        is_store = HEAD_FILE in names or self._manifest_log.get_latest_version() > 0
        if self.location.is_file() or (names and not is_store):
            raise StoreExistsError(
                f"{self.location} exists and is not a {self.kind}. Choose another path, or delete it."
            )
        try:
            return self.read_latest_manifest()
        except DamagedStoreError:
            if not replacing or self._read_head_file().get("kind") != self.kind:
                raise
            return Manifest(self._find_latest_version())

    def write_head_file(self) -> None:
        """Mark the location as a store, unless it is marked already. This must precede the first segment."""
        if HEAD_FILE not in self.location.list_children():
            self.location.create_exclusive(HEAD_FILE, _encode_head_file(self.kind, 0))

    @contextmanager
    def start_transaction(self, base: Manifest, resumable: bool = False) -> Iterator["Transaction"]:
        """Yield a transaction on ``base``. Its segments are deleted on exit, unless it may have been committed.

        A ``resumable`` transaction keeps its complete segments, so that a later run can commit them.
        """
        self.write_head_file()
        transaction = Transaction(self, base)
        try:
            yield transaction
        finally:
            if not (transaction.maybe_committed or resumable):
                for ref in transaction.written_refs:
                    with suppress(OSError):  # A failed cleanup must not hide the original error.
                        self.location.delete_recursive(f"segments/{ref.id}")

    def commit_metadata(self, base: Manifest, update: ManifestUpdate, vacuum: bool = False) -> Manifest:
        """Commit an ``update`` that writes no segments. See `Transaction.commit`."""
        return Transaction(self, base).commit(update, vacuum)

    def retry_on_conflict(self, write: Callable[[Manifest], T], get_base: Callable[[], Manifest]) -> T:
        """Return ``write(get_base())``, retrying after a commit conflict or a concurrent vacuum of its files."""

        def vacuum_and_write(base: Manifest) -> T:
            self.vacuum_segments(base)
            return write(base)

        return self._run_with_retry(vacuum_and_write, get_base)

    def read_with_retry(self, read: Callable[[Manifest], T]) -> T:
        """Return ``read(manifest)`` for the latest version, retrying if a concurrent vacuum deletes its files."""
        return self._run_with_retry(read, self.open)

    def list_unreferenced_segments(self, manifest: Manifest) -> list[str]:
        """Return the IDs of the stored segments that ``manifest`` does not list: replaced or uncommitted ones."""
        referenced_ids = {ref.id for ref in manifest.segments}
        return [
            name
            for name in self.location.list_children("segments")
            if parse_base_version(name) is not None and name not in referenced_ids
        ]

    def vacuum_segments(self, manifest: Manifest) -> None:
        """Delete any remaining segments and manifests that the vacuum at ``manifest.last_vacuum_version`` obsoleted."""
        vacuum_version = manifest.last_vacuum_version
        if not vacuum_version:
            return
        stale_ids = {
            segment_id
            for segment_id in self.list_unreferenced_segments(manifest)
            if (parse_base_version(segment_id) or 0) < vacuum_version
        }
        if stale_ids:
            # The versions since the vacuum can still be opened. Of the older segments, they need only those it lists.
            with suppress(DamagedStoreError):
                stale_ids -= {ref.id for ref in self._read_manifest(vacuum_version).segments}
                stale_keys = [f"segments/{segment_id}" for segment_id in stale_ids]
                self.location.map_concurrent(self.location.delete_recursive, stale_keys)
        self._manifest_log.erase_before(vacuum_version)

    def open_segments(self, refs: Sequence[SegmentRef]) -> list[Segment]:
        return self.location.map_concurrent(lambda ref: Segment.open(self.location, ref), refs)

    def find_damage(self, manifest: Manifest) -> list[str]:
        """Read every segment of ``manifest``, and return a message for each file that is missing or damaged."""

        def check_segment(ref: SegmentRef) -> list[str]:
            try:
                return Segment.open(self.location, ref).find_damage()
            except DamagedStoreError as error:
                return [str(error)]
            finally:
                advance(1)

        with (
            progress.track_progress("Checking", len(manifest.segments)) as advance,
            ThreadPoolExecutor(_VERIFICATION_THREAD_COUNT) as pool,
        ):
            return [problem for problems in pool.map(check_segment, manifest.segments) for problem in problems]

    @property
    def _manifest_log(self) -> ManifestLog:
        return ManifestLog(self.location)

    def _run_with_retry(self, operation: Callable[[Manifest], T], get_base: Callable[[], Manifest]) -> T:
        """Return ``operation(get_base())``, retrying the failures that another writer's commit explains."""
        for _ in range(_MAX_ATTEMPT_COUNT):
            base = get_base()
            try:
                return operation(base)
            except CommitConflictError:
                self.vacuum_segments(self.read_latest_manifest())
            # mkdir raises FileExistsError if the directory is being deleted concurrently.
            except (DamagedStoreError, FileNotFoundError, FileExistsError):
                if not self._has_vacuum_after(base.version):
                    raise
        raise StoreError(
            f"{self.location} was changed by other writers during each of {_MAX_ATTEMPT_COUNT} attempts. "
            "Try again later."
        )

    def _has_vacuum_after(self, version: int) -> bool:
        return self._find_latest_version() > version and self.read_latest_manifest().last_vacuum_version > version

    def _read_head_file(self) -> dict[str, Any]:
        """Return the ``kind`` and ``version`` in `HEAD_FILE`, or an empty dict if it is missing or invalid."""
        try:
            head = json.loads(bytes(self.location.read(HEAD_FILE)))
            return {"kind": head["kind"], "version": int(head["version"])}
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, OverflowError, RecursionError):
            return {}

    def _find_latest_version(self) -> int:
        return max(self._read_head_file().get("version", 0), self._manifest_log.get_latest_version())

    def _read_manifest(self, version: int) -> Manifest:
        """Return the manifest of ``version``, or raise `StoreError` if it is of another kind than this store."""
        manifest = self._manifest_log.read(version)
        if self.kind and manifest.kind != self.kind:
            raise StoreError(f"{self.location} is a {manifest.kind}, not a {self.kind}. Check the path.")
        return manifest


@dataclass
class Transaction:
    """The next version of a store, while it is being written. `VersionedStore.start_transaction` creates one."""

    store: VersionedStore
    base: Manifest
    written_refs: set[SegmentRef] = field(default_factory=set)
    maybe_committed: bool = False
    """Whether a manifest that lists the written segments may exist, in which case they must not be deleted."""

    def write_segment(self, arrays: Mapping[str, Array], row_count: int = 0, **attributes: Any) -> SegmentRef:
        """Durably write a segment, from any thread. It belongs to no version until a commit lists it."""
        ref = write_segment(self.store.location, self.base.version, arrays, row_count, **attributes)
        return self.register_segment(ref)

    def register_segment(self, ref: SegmentRef) -> SegmentRef:
        """Include ``ref`` in the rollback and return it, as for a segment that a worker's copy of this has written."""
        self.written_refs.add(ref)
        return ref

    def commit(self, update: ManifestUpdate, vacuum: bool = False) -> Manifest:
        """Publish the segments and body that ``update(latest_manifest)`` returns, and return the new manifest.

        If another writer commits first, ``update`` is called again with that writer's manifest. If that writer
        vacuumed, `CommitConflictError` is raised. With ``vacuum``, all earlier versions are deleted.
        """
        latest = self.base
        while latest.last_vacuum_version <= self.base.version:
            self.maybe_committed = False
            segments, body = update(latest)
            version = latest.version + 1
            manifest = Manifest(
                version=version,
                last_vacuum_version=version if vacuum else latest.last_vacuum_version,
                segments=tuple(segments),
                body=body,
                kind=self.store.kind,
                id=uuid.uuid4().hex,
                commit_time=datetime.now(UTC).isoformat(timespec="seconds"),
            )
            if self._create_manifest(manifest):
                with suppress(OSError):  # The commit has succeeded, and an error would make the caller repeat it.
                    self.store.location.replace_file(HEAD_FILE, _encode_head_file(self.store.kind, version))
                if vacuum:
                    self.store.vacuum_segments(manifest)
                return manifest
            latest = self.store.read_latest_manifest()
        raise CommitConflictError

    def _create_manifest(self, manifest: Manifest) -> bool:
        """Write ``manifest`` and update `maybe_committed`. Return False if its version already exists."""
        manifest_log = self.store._manifest_log
        self.maybe_committed = True
        try:
            return manifest_log.create_manifest(manifest)
        except OSError:
            # A remote request that timed out may still take effect. On a file system the outcome can be checked.
            self.maybe_committed = self.store.location.is_remote or manifest_log.has_version(manifest.version)
            raise


def _encode_head_file(kind: str, version: int) -> bytes:
    return to_canonical_json({"kind": kind, "version": version})
