"""The checkpoints and statistics that a job keeps between runs.

They are a cache: any of it can be deleted, it is validated by digests, and it contains no labels.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from bigface.caching import cached_property
from bigface.dataset.row_metadata import ROW_HASH
from bigface.dataset.snapshot import DenseSource
from bigface.errors import StoreError
from bigface.estimators.solvers.moment_pass import estimate_moments_bytes
from bigface.estimators.sufficient_statistics import SufficientStatistics
from bigface.execution.executor import Executor
from bigface.execution.labeled_matrix import LabeledMatrix
from bigface.execution.lazy_matrix import LazyMatrix
from bigface.jobs.dataset_snapshot import DatasetSnapshot, compute_digest
from bigface.linalg.blocks import Array, resize_blocks
from bigface.recognition.gallery import get_shard_bytes
from bigface.storage.addresses import Location
from bigface.storage.segments import Segment
from bigface.storage.store import Manifest, VersionedStore

CHECKPOINT_DIRECTORY = "passes"
STATISTICS_DIRECTORY = "summary"
_STORE_KIND = "working file"


def put_arrays(
    location: Location, arrays: Mapping[str, Array], body: dict[str, Any] | None = None, blocks: Iterable[Array] = ()
) -> None:
    """Atomically replace the store at ``location`` with ``arrays``, and with ``body`` in its manifest.

    ``blocks`` are the rows of one more array, which is too large for memory. Each is written as a segment.
    """
    store = VersionedStore(location, _STORE_KIND)

    def commit_arrays(base: Manifest) -> None:
        with store.start_transaction(base) as transaction:
            segment_refs = [
                transaction.write_segment(arrays),
                *(transaction.write_segment({"rows": block}) for block in blocks),
            ]
            transaction.commit(lambda _: (segment_refs, body or {}), vacuum=True)

    store.retry_on_conflict(commit_arrays, lambda: store.prepare_write(replacing=True))


def get_arrays(location: Location) -> dict[str, Array] | None:
    """Return the ``arrays`` that `put_arrays` wrote to ``location``, or None if they are missing or corrupt."""
    with suppress(StoreError):
        manifest = VersionedStore(location, _STORE_KIND).open()
        return _read_segment_arrays(Segment.open(location, manifest.segments[0]))
    return None


def _read_segment_arrays(segment: Segment) -> dict[str, Array]:
    return {name: array.read() for name, array in segment.arrays.items()}


def delete_work_directory(location: Location, raise_errors: bool = False) -> None:
    """Delete ``location`` recursively, if it exists. Other errors are ignored unless ``raise_errors`` is True."""
    # An overlapping run may be writing there. That run deletes its own files when it ends.
    with suppress(FileNotFoundError if raise_errors else OSError):
        location.parent.delete_recursive(location.name)


# An overlapping run may delete the directory that is being written. A full disk raises another error, which propagates.
_CONCURRENT_DELETION_ERRORS = FileNotFoundError, StoreError


@dataclass
class StoredCheckpoints:
    """The executor's checkpoint store for one run's data and settings. ``interval`` is in seconds."""

    location: Location
    interval: float

    def get(self, key: str) -> dict[str, Array] | None:
        return get_arrays(self.location / key)

    def put(self, key: str, arrays: Mapping[str, Array]) -> None:
        with suppress(*_CONCURRENT_DELETION_ERRORS):
            put_arrays(self.location / key, arrays)


@dataclass(frozen=True)
class IncrementalStatistics:
    """The stored sufficient statistics of ``feature``, over the training rows within a prefix of the face set.

    Rows keep their order through appends and compaction, so the next run reads only the rows after the prefix, and the
    few that have joined or left the training rows. Any other change alters the prefix, which is then read again.
    """

    location: Location
    snapshot: DatasetSnapshot
    feature: str

    @property
    def unread_row_count(self) -> int:
        """The number of rows after the stored prefix."""
        prefix_length = self._manifest.body["rows"] if self._manifest else 0
        return len(self.snapshot.faces) - prefix_length

    def update_statistics(self, training_mask: Array, executor: Executor) -> tuple[SufficientStatistics, int]:
        """Store and return the statistics of the rows in ``training_mask``, with the number of rows that were read."""
        statistics_bytes = estimate_moments_bytes(
            LabeledMatrix.from_labels(self._features, self.snapshot.labels, executor)
        )
        update_executor = executor.with_reserved_bytes(statistics_bytes)
        loaded = self._load_statistics(training_mask, executor)
        if loaded is None:
            delete_work_directory(self.location)
            statistics = self._compute_statistics(training_mask, executor)
            covered_mask = np.zeros_like(training_mask)
        else:
            statistics, covered_mask = loaded
            del loaded
            for row_mask, combine in (
                (training_mask & ~covered_mask, SufficientStatistics.merge_with),
                (covered_mask & ~training_mask, SufficientStatistics.subtract_statistics),
            ):
                if row_mask.any():
                    statistics = combine(
                        statistics, self._compute_statistics(row_mask, update_executor), update_executor
                    )
        read_count = int(np.count_nonzero(training_mask != covered_mask))
        if read_count:
            self._save_statistics(statistics, training_mask, update_executor.to_driver_only())
        return statistics, read_count

    def _compute_statistics(self, row_mask: Array, executor: Executor) -> SufficientStatistics:
        features = self._features.take_rows(np.flatnonzero(row_mask))
        return SufficientStatistics.from_matrix(features, self.snapshot.labels.take_rows(row_mask), executor)

    @property
    def _features(self) -> LazyMatrix:
        return self.snapshot.samples.get_features(self.feature)

    @cached_property
    def _manifest(self) -> Manifest | None:
        """The manifest of the stored statistics, if they are of this feature and of a prefix of this face set."""
        manifest = _read_valid_manifest(self.snapshot, self.location)
        return manifest if manifest and manifest.body["feature"] == self.feature else None

    def _load_statistics(self, training_mask: Array, executor: Executor) -> tuple[SufficientStatistics, Array] | None:
        """Return the stored statistics and the mask of their rows, if they can be updated to ``training_mask``."""
        if self._manifest is None:
            return None
        with suppress(StoreError):
            store = VersionedStore(self.location, _STORE_KIND)
            first_segment, *sum_segments = store.open_segments(self._manifest.segments)
            sum_arrays = [segment.arrays["rows"] for segment in sum_segments]
            sources = tuple(map(DenseSource, sum_arrays))
            class_sums = LazyMatrix(sources, sum_arrays[0].shape[1:], sum_arrays[0].dtype, sparse=False)
            arrays = _read_segment_arrays(first_segment)
            label_indices = self.snapshot.labels.indices
            covered_mask = np.unpackbits(arrays.pop("covered"), count=len(label_indices)).view(bool)
            # Subtraction cannot remove a whole identity.
            if np.isin(label_indices[covered_mask & ~training_mask], label_indices[training_mask]).all():
                arrays["classes"] = self.snapshot.labels.take_rows(covered_mask).classes
                return SufficientStatistics.from_class_sum_matrix(
                    self._features.shape, arrays, class_sums, executor
                ), covered_mask
        return None

    def _save_statistics(self, statistics: SufficientStatistics, training_mask: Array, executor: Executor) -> None:
        """Store ``statistics`` without their labels, and with the whole face set as their prefix."""
        arrays = statistics.to_arrays(sums=False)
        del arrays["classes"]
        arrays["covered"] = np.packbits(training_mask)
        class_sums = statistics.get_class_sum_matrix()
        batch_size = max(1, int(get_shard_bytes(executor) // class_sums.row_bytes))
        blocks = resize_blocks(executor.iter_blocks(class_sums, "Saving statistics"), batch_size)
        row_count = len(self.snapshot.faces)
        body = {"rows": row_count, "digest": _compute_prefix_digest(self.snapshot, row_count), "feature": self.feature}
        with suppress(*_CONCURRENT_DELETION_ERRORS):
            put_arrays(self.location, arrays, body, blocks)


def _compute_prefix_digest(snapshot: DatasetSnapshot, row_count: int) -> str:
    """Return a digest of the schema and the first ``row_count`` rows of ``snapshot``."""
    return compute_digest(snapshot.row_hashes[:row_count, ROW_HASH], snapshot.faces.schema.to_json())


def _read_valid_manifest(snapshot: DatasetSnapshot, location: Location) -> Manifest | None:
    """Return the manifest of the statistics at ``location``, or None unless they are of a prefix of ``snapshot``."""
    with suppress(StoreError):
        manifest = VersionedStore(location, _STORE_KIND).open()
        if manifest.body["digest"] == _compute_prefix_digest(snapshot, manifest.body["rows"]):
            return manifest
    return None


def delete_obsolete_work(work_location: Location, snapshot: DatasetSnapshot) -> None:
    """Delete the checkpoints, and any statistics that do not match ``snapshot``, once the gate has decided on it.

    A run that was killed may have left the class sums of identities that have since been deleted.
    """
    delete_work_directory(work_location / CHECKPOINT_DIRECTORY)
    if not _read_valid_manifest(snapshot, work_location / STATISTICS_DIRECTORY):
        delete_work_directory(work_location / STATISTICS_DIRECTORY)
