"""Adding images to an ingest transaction. A file is decoded only if the store has never seen its bytes."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from bigface import progress
from bigface.dataset.batches import compute_segment_rows
from bigface.dataset.row_metadata import TOMBSTONE_STATUSES, RowStatus, hash_array
from bigface.dataset.schema import Schema
from bigface.execution.executor import Executor
from bigface.execution.labels import EncodedLabels
from bigface.ingestion.face_selection import FaceProminence
from bigface.ingestion.multi_face_images import resolve_multi_face_images
from bigface.ingestion.parallel_decoding import DecodeOutcome, DecodeRequest, DecodeResult, decode_images, hash_files
from bigface.ingestion.pending_rows import PendingRow, build_row_batch
from bigface.ingestion.preprocessor_selection import CropGuess, SourceLister, verify_crop_guess
from bigface.ingestion.readers.file_tree import FileEntry
from bigface.ingestion.transaction import IngestTransaction
from bigface.linalg.blocks import Array
from bigface.photos.preprocessor import Preprocessor

_MAX_BATCH_SIZE = 4096
"""An interrupted ingest loses the work of at most about this many images."""
_MAX_TOLERATED_NO_FACE_COUNT = 10
"""When appending to a face set, this many images without a face are never an error."""


@dataclass
class ImageIngester:
    """Ingests image files, or arrays in which faces must be detected."""

    list_items: SourceLister
    preprocessor: Preprocessor
    schema: Schema
    executor: Executor
    crop_guess: CropGuess | None = None
    total: progress.Total = None
    """The number of items in the source, for progress."""
    ambiguous_rows: list[PendingRow] = field(default_factory=list)
    """The source's images in which an earlier ingest could not select a face."""
    _decoded_sample_count: int = 0

    def ingest_rows(self, transaction: IngestTransaction) -> None:
        """Write the source's new rows to ``transaction``, without committing it."""
        row_bytes = math.prod(self.schema.shape) * np.dtype(self.schema.dtype).itemsize
        batch_size = min(_MAX_BATCH_SIZE, compute_segment_rows(row_bytes))
        pending_rows = []
        with progress.track_progress("Ingesting", self.total) as advance:
            requests = self._match_file_hashes(transaction, self._iter_changed_files(transaction, advance))
            # In a face set without pixels, an erased face can be recognized only by its descriptor.
            has_erased_rows = len(transaction.source_index.tombstones.erased_hashes) > 0
            outcomes = decode_images(
                requests,
                self.preprocessor,
                self.executor,
                describe_all_faces=has_erased_rows and not self.schema.has_pixels,
                check_color=bool(self.crop_guess and self.crop_guess.is_gray),
            )
            for pending_row, outcome in outcomes:
                if self._apply_outcome(transaction, pending_row, outcome):
                    pending_rows.append(pending_row)
                if len(pending_rows) == batch_size:
                    transaction.add_new_rows(build_row_batch(pending_rows, transaction))
                    pending_rows = []
        if pending_rows:
            transaction.add_new_rows(build_row_batch(pending_rows, transaction))
        self._check_failure_rates(transaction)
        transaction.finish_listing()
        if self.preprocessor.detects_faces:
            resolve_multi_face_images(
                transaction, self.ambiguous_rows, self.list_items, self.preprocessor, self.executor
            )

    def find_new_labels(self, transaction: IngestTransaction) -> EncodedLabels:
        """Mark the files with a known stat hash as seen, and return the labels of the others. No file is read."""
        labels = []
        for pending_row, request in self._iter_changed_files(transaction, progress.discard_progress, will_read=False):
            if request.error:
                _record_unreadable_file(transaction, pending_row)
            elif pending_row.label:
                labels.append(pending_row.label)
        transaction.retain_unreadable_rows()
        return transaction.writer.schema.parse_labels(labels)

    def compute_content_hashes(self, transaction: IngestTransaction, label: str) -> Array:
        """Return the content hashes of the readable images that have ``label``. Only unknown files are decoded."""

        def iter_requests() -> Iterator[tuple[PendingRow, DecodeRequest]]:
            for item in filter(None, self.list_items()):
                if transaction.overrides.resolve_label(item.label) == label:
                    request = DecodeRequest.from_file(item.file, item.is_explicit)
                    request = request.prepare_for_worker(item.file, self.executor.budget)
                    yield PendingRow.from_source_item(item, 0, transaction), request

        content_hashes = []
        requests = self._match_file_hashes(transaction, iter_requests())
        for pending_row, outcome in decode_images(requests, self.preprocessor, self.executor):
            if pending_row.stored_row_index is not None:
                content_hashes.append(
                    transaction.metadata_editor.row_records["content_hash"][pending_row.stored_row_index]
                )
            elif isinstance(outcome, DecodeResult):
                content_hashes.extend(self._hash_samples(outcome))
        return np.array(content_hashes, np.uint64)

    def _check_failure_rates(self, transaction: IngestTransaction) -> None:
        """Raise `InputError` if too many of the source's images are unreadable or have no face."""
        report = transaction.report
        usable_count = report.added + report.already_present + report.removed_earlier + len(self.ambiguous_rows)
        readable_count = usable_count + len(report.no_face)
        if transaction.options.skip_bad == "few":
            report.require_tolerable_errors(readable_count + len(report.skipped))
        if len(report.no_face) > _MAX_TOLERATED_NO_FACE_COUNT or not transaction.writer.is_appending:
            report.require_faces(readable_count, finished=True)

    def _iter_changed_files(
        self, transaction: IngestTransaction, advance: progress.Advance, will_read: bool = True
    ) -> Iterator[tuple[PendingRow, DecodeRequest]]:
        """Yield the files whose stat hashes are new. The others are marked as seen and counted, but not read."""
        source_index = transaction.source_index
        report = transaction.report
        for item in self.list_items():
            advance(1)
            if item is None:
                report.passed_over += 1
                continue
            if not transaction.is_label_allowed(item.label):
                report.removed_earlier += 1
                continue
            request = DecodeRequest.from_file(item.file, item.is_explicit)
            stat_hash = transaction.compute_stat_hash(item, request.etag)
            should_restore = transaction.should_restore(transaction.overrides.resolve_label(item.label))
            record_index = source_index.mark_seen_by_stat_hash(stat_hash, skip_removed=should_restore)
            if record_index is None:
                prepared_request = request.prepare_for_worker(item.file, self.executor.budget) if will_read else request
                pending_row = PendingRow.from_source_item(item, stat_hash, transaction)
                pending_row.is_missing = bool(request.error) and _is_missing(item.file)
                yield pending_row, prepared_request
                continue
            status = source_index.get_status(record_index)
            if status in TOMBSTONE_STATUSES:
                pending_row = PendingRow.from_source_item(item, stat_hash, transaction)
                pending_row.erased_content_hash = source_index.get_erased_content_hash(record_index)
                self._exclude_image(transaction, pending_row, status, source_index.records[record_index])
                continue
            report.already_present += 1
            if not source_index.initial_source_hashes[record_index]:  # Format 1 did not store these fields.
                pending_row = PendingRow.from_source_item(item, stat_hash, transaction)
                record = source_index.records[record_index]
                record["source_hash"] = source_index.source_hash
                record["path_hash"] = pending_row.path_hash
                record["basename_hash"] = pending_row.basename_hash

    def _match_file_hashes(
        self, transaction: IngestTransaction, requests: Iterable[tuple[PendingRow, DecodeRequest]]
    ) -> Iterator[tuple[PendingRow, DecodeRequest | None]]:
        """Hash each file. If a stored row has that hash, yield None as its request; if a tombstone has, skip it."""
        source_index = transaction.source_index
        if not source_index.has_file_hashes:
            yield from requests
            return
        tagged_requests = (((pending_row, request), request) for pending_row, request in requests)
        for (pending_row, request), file_hash in hash_files(tagged_requests, self.executor):
            record_index = source_index.find_by_file_hash(
                file_hash,
                pending_row.path_hash,
                pending_row.basename_hash,
                skip_removed=transaction.should_restore(pending_row.label),
            )
            if record_index is None or pending_row.label_error:
                yield pending_row, request
                continue
            stored_row_index = source_index.get_reusable_row_index(record_index)
            pending_row.copy_stored_metadata(source_index.records[record_index], stored_row_index)
            status = source_index.get_status(record_index)
            if status in TOMBSTONE_STATUSES:
                pending_row.erased_content_hash = source_index.get_erased_content_hash(record_index)
                self._exclude_image(transaction, pending_row, status)
            else:
                yield pending_row, request if stored_row_index is None else None

    def _apply_outcome(self, transaction: IngestTransaction, pending_row: PendingRow, outcome: DecodeOutcome) -> bool:
        """Copy ``outcome`` into ``pending_row`` or into the report, and return whether the row is to be written."""
        report = transaction.report
        if pending_row.stored_row_index is not None:
            return True
        if outcome is None:
            report.passed_over += 1
        elif isinstance(outcome, str):
            report.record_skipped_file(pending_row.file_name, outcome, transaction.options.skip_bad)
            _record_unreadable_file(transaction, pending_row)
        elif pending_row.label_error:
            report.record_skipped_file(pending_row.file_name, pending_row.label_error, transaction.options.skip_bad)
        else:
            verify_crop_guess(outcome, self.crop_guess)
            pending_row.apply_decode_result(outcome)
            if outcome.faces or outcome.pixels is not None:
                self._decoded_sample_count += 1
                return not self._exclude_if_erased(transaction, pending_row, outcome)
            self._exclude_image(transaction, pending_row, RowStatus.NO_FACE)
            image_count = len(transaction.source_index.records) + self._decoded_sample_count + len(report.no_face)
            report.require_faces(image_count, finished=False)
        return False

    def _hash_samples(self, result: DecodeResult) -> Array:
        """Return the content hash that a row would have for each face of ``result``, or for its pixels."""
        face_samples = [face.crop if self.schema.has_pixels else face.descriptor for face in result.faces]
        samples = face_samples or [result.pixels]
        return np.array([hash_array(np.asarray(sample, self.schema.dtype)) for sample in samples], np.uint64)

    def _exclude_if_erased(self, transaction: IngestTransaction, pending_row: PendingRow, result: DecodeResult) -> bool:
        """Exclude an image that re-encodes the pixels of an erased one, and return whether it was excluded."""
        tombstones = transaction.source_index.tombstones
        if not len(tombstones.erased_hashes) or transaction.should_restore(pending_row.label):
            return False
        content_hashes = self._hash_samples(result)
        erased_mask = tombstones.mask_erased_hashes(content_hashes)
        if not erased_mask.any():
            return False
        kept_mask = tombstones.mask_kept_hashes(content_hashes)
        if kept_mask.any() and not tombstones.match_counts[pending_row.label]:
            # The image has several faces, and one of the others belongs to an identity that was not erased.
            face = result.faces[kept_mask.argmax()]
            pending_row.face = replace(face, descriptor=self.preprocessor.compute_descriptors([face.crop])[0])
            pending_row.prominence = FaceProminence.CONTESTED
            return False
        pending_row.erased_content_hash = int(content_hashes[erased_mask.argmax()])
        self._exclude_image(transaction, pending_row, RowStatus.REMOVED)
        return True

    def _exclude_image(
        self, transaction: IngestTransaction, pending_row: PendingRow, status: int, stored_tombstone: Any = None
    ) -> None:
        """Report an image that gives no row, and add a tombstone unless this file has a ``stored_tombstone``."""
        if status == RowStatus.AMBIGUOUS:
            # resolve_multi_face_images adds a new tombstone if the image is still ambiguous.
            if stored_tombstone is not None:
                pending_row.copy_stored_metadata(stored_tombstone, None)
                stored_tombstone["status"] = RowStatus.DISCARDED
            self.ambiguous_rows.append(pending_row)
            return
        if stored_tombstone is None:
            transaction.tombstones.append(pending_row.to_row_metadata(status))
        if status == RowStatus.NO_FACE:
            transaction.report.no_face.append(pending_row.file_name)
        else:
            transaction.report.removed_earlier += 1
            if pending_row.erased_content_hash:
                transaction.source_index.tombstones.match_counts[pending_row.label] += 1


def _is_missing(file: FileEntry) -> bool:
    """Return whether ``file`` does not exist. A CSV list or a symbolic link may refer to a deleted file."""
    try:
        file.stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def _record_unreadable_file(transaction: IngestTransaction, pending_row: PendingRow) -> None:
    """Make a sync retain the stored rows of a file that exists but cannot be read."""
    if not pending_row.is_missing:
        transaction.unreadable_paths[pending_row.file_name] = pending_row.path_hash
