"""Creating a face set, appending rows to it, and overwriting it."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, Literal, Self, TypeVar

import numpy as np

from bigface.caching import cached_property
from bigface.dataset.batches import RowBatch, WritableDataset
from bigface.dataset.label_overrides import LabelOverrides
from bigface.dataset.metadata_editor import RowMetadataEditor, select_tombstones, to_tombstones, write_tombstones
from bigface.dataset.relabeling import format_labels
from bigface.dataset.row_metadata import RowStatus, create_row_metadata, is_in_sorted
from bigface.dataset.schema import Schema
from bigface.dataset.snapshot import Snapshot
from bigface.dataset.tombstones import Tombstones, get_erased_hashes
from bigface.errors import DamagedStoreError, InputError, Parameter, StoreExistsError
from bigface.execution.executor import Executor
from bigface.linalg.blocks import Array
from bigface.storage.segments import SegmentRef
from bigface.storage.store import CommitConflictError, Manifest, Transaction, VersionedStore

WriteMode = Literal["create", "append", "overwrite"]
T = TypeVar("T")

STAGING_DIRECTORY = "staging"

logger = logging.getLogger("bigface")


def retry_write(store: VersionedStore, mode: WriteMode, attempt_write: Callable[[Manifest], T]) -> T:
    """Call ``attempt_write`` with the latest manifest until it has no commit conflict, and return its result.

    Raise StoreExistsError if ``mode`` is ``"create"`` and the face set exists.
    """

    def read_base_manifest() -> Manifest:
        base = store.prepare_write(replacing=mode == "overwrite")
        if mode == "create" and base.version:
            raise StoreExistsError(
                f"A face set is already at {store.location}. Add to it with ",
                Parameter("append", True),
                ", synchronize it with its source with ",
                Parameter("sync", True),
                ", or replace it with ",
                Parameter("overwrite", True),
                ".",
            )
        return base

    return store.retry_on_conflict(attempt_write, read_base_manifest)


def get_schema(manifest: Manifest) -> Schema:
    return Schema.from_json(manifest.body["layout"])


def build_manifest_body(schema: Schema, overrides: LabelOverrides) -> dict[str, Any]:
    """Return the part of a manifest that is specific to a face set."""
    return {"layout": schema.to_json(), **overrides.to_json()}


def list_appended_segments(base: Manifest, current: Manifest) -> tuple[SegmentRef, ...]:
    """Return the segments that other writers appended to ``base``. Raise CommitConflictError for any other change."""
    if current.segments[: len(base.segments)] != base.segments or current.body != base.body:
        raise CommitConflictError
    return current.segments[len(base.segments) :]


def read_surviving_metadata(store: VersionedStore, base: Manifest) -> Array:
    """Return the records that an overwrite of ``base`` needs: those of removed images, and of their live duplicates.

    The duplicates get the status MISSING_FROM_SOURCE. If ``base`` is damaged, log a warning and return no records.
    """
    if not base.body:
        return create_row_metadata(0)
    try:
        editor = RowMetadataEditor(Snapshot.open(store, base))
    except DamagedStoreError as error:
        if store.read_latest_manifest().last_vacuum_version > base.version:
            raise
        logger.warning("Photos that were removed from %s may be ingested again: %s", store.location, error)
        return create_row_metadata(0)
    row_records = editor.row_records
    tombstones = np.concatenate([editor.records[: editor.tombstone_count], to_tombstones(row_records)])
    removed_records = tombstones[tombstones["status"] == RowStatus.REMOVED]
    duplicate_mask = np.isin(row_records["file_hash"], removed_records["file_hash"]) & (row_records["file_hash"] != 0)
    duplicate_mask |= np.isin(row_records["content_hash"], get_erased_hashes(removed_records))
    duplicate_records = row_records[duplicate_mask & (row_records["status"] == RowStatus.LIVE)]
    duplicate_records["status"] = RowStatus.MISSING_FROM_SOURCE
    return np.concatenate([removed_records, duplicate_records])


def _require_no_erased_rows(store: VersionedStore, base: Manifest, batch: RowBatch) -> None:
    """Raise InputError if a row of ``batch`` was erased. An image that also belongs to another identity is allowed."""
    editor = RowMetadataEditor(Snapshot.open(store, base))
    tombstones = Tombstones(editor.records, editor.tombstone_count)
    erased_mask = tombstones.mask_erased_rows(batch, np.ones(len(batch), bool), LabelOverrides.from_manifest(base))
    if erased_mask.any():
        label_list = format_labels(batch.labels.take_rows(erased_mask).classes.tolist())
        raise InputError(
            f"Samples labeled {label_list} were erased from {store.location} under another label. Exclude them. "
            "An erasure is undone only by an ingest with ",
            Parameter("restore", True),
            ".",
        )


def _read_tombstones(store: VersionedStore, base: Manifest) -> Array:
    """Return the tombstones of ``base``, without opening any segment that has live rows."""
    segments = store.open_segments([ref for ref in base.segments if not ref.row_count])
    return Snapshot(store.location, get_schema(base)).with_segments(segments).read_tombstones()


class SegmentWriter:
    """A context manager that writes batches as segments on a background thread, one at a time.

    Uncommitted segments are deleted on exit, unless they are ``resumable`` by a later run.
    """

    def __init__(self, store: VersionedStore, base: Manifest, mode: WriteMode, schema: Schema, resumable: bool) -> None:
        self.store = store
        self.base = base
        self.resumable = resumable
        self.is_appending = mode == "append" and base.version > 0
        """Whether the rows of ``base`` are kept."""
        if self.is_appending:
            get_schema(base).require_compatible(schema, store.location)
        self.schema = get_schema(base) if self.is_appending else schema
        self._written_refs: list[SegmentRef] = []
        self._pending_write: Future[SegmentRef] | None = None
        self._thread_pool = ThreadPoolExecutor(1)
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exc_info: object) -> None:
        self._thread_pool.shutdown()
        self._exit_stack.close()

    @cached_property
    def transaction(self) -> Transaction:
        """The transaction. It starts on first use, so that an early failure leaves no directory."""
        return self._exit_stack.enter_context(self.store.start_transaction(self.base, self.resumable))

    def write_batch(self, batch: RowBatch, on_written: Callable[[SegmentRef], None] = lambda ref: None) -> None:
        """Wait for the previous write, and start writing ``batch``. ``on_written`` is called on the writer thread."""

        def write_segment(transaction: Transaction) -> SegmentRef:
            ref = batch.write(transaction, self.schema)
            on_written(ref)
            return ref

        self.wait_for_segments()
        self._pending_write = self._thread_pool.submit(write_segment, self.transaction)

    def wait_for_segments(self) -> list[SegmentRef]:
        """Wait for the pending write, and return the segments of all batches so far."""
        if pending_write := self._pending_write:
            self._pending_write = None
            self._written_refs.append(pending_write.result())
        return self._written_refs


def write_dataset(store: VersionedStore, mode: WriteMode, dataset: WritableDataset, executor: Executor) -> Manifest:
    """Store ``dataset`` under its own labels, to which renames are not applied, and return the new manifest."""

    def attempt_write(base: Manifest) -> Manifest:
        overrides = LabelOverrides.from_manifest(base)
        overrides.require_not_erased(dataset.labels.classes)
        drops_pixels = mode == "append" and base.version and not get_schema(base).has_pixels
        stored_dataset = dataset.without_pixels() if drops_pixels else dataset
        with SegmentWriter(store, base, mode, stored_dataset.schema, resumable=False) as writer:
            if writer.is_appending:
                tombstones = _read_tombstones(store, base) if overrides.erased else create_row_metadata(0)
            else:
                tombstones = select_tombstones(read_surviving_metadata(store, base))
            erased_hashes = get_erased_hashes(tombstones)
            for batch in stored_dataset.iter_batches(executor, "Storing"):
                if is_in_sorted(batch.records["content_hash"], erased_hashes).any():
                    _require_no_erased_rows(store, base, batch)
                writer.write_batch(batch)
            refs = writer.wait_for_segments()
            if not writer.is_appending:
                refs = write_tombstones(writer.transaction, tombstones) + refs

            def build_next_version(current: Manifest) -> tuple[list[SegmentRef], dict[str, Any]]:
                # Erasing and overwriting vacuum, which fails this commit. An append is valid after any other change.
                if writer.is_appending:
                    return [*current.segments, *refs], current.body
                if current is not base:
                    raise CommitConflictError
                return refs, build_manifest_body(writer.schema, overrides)

            return writer.transaction.commit(build_next_version, vacuum=mode == "overwrite")

    return retry_write(store, mode, attempt_write)
