"""The second pass of an ingest over multi-face images, once all images of each identity are known.

`bigface.ingestion.face_selection` describes the method.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from bigface.dataset.row_metadata import ROW_METADATA_DTYPE, RowStatus
from bigface.execution.executor import Executor
from bigface.execution.labels import EncodedLabels
from bigface.ingestion.face_selection import (
    AmbiguousFaceGroup,
    FaceSelection,
    group_multi_face_identities,
    resolve_ambiguous_faces,
)
from bigface.ingestion.parallel_decoding import DecodeRequest, DecodeResult, decode_images
from bigface.ingestion.pending_rows import PendingRow, build_row_batch
from bigface.ingestion.preprocessor_selection import SourceLister
from bigface.ingestion.transaction import IngestTransaction
from bigface.linalg.blocks import Array
from bigface.photos.preprocessor import Preprocessor
from bigface.photos.reader import Face

_DESCRIPTOR_BATCH_BYTES = 16 << 20
_WRITE_BATCH_SIZE = 512


def resolve_multi_face_images(
    transaction: IngestTransaction,
    ambiguous_rows: list[PendingRow],
    list_items: SourceLister,
    preprocessor: Preprocessor,
    executor: Executor,
) -> None:
    """Select the faces of ambiguous images again, and replace the rows whose face changes.

    ``ambiguous_rows`` are the source's images in which an earlier ingest could not select a face.
    """
    transaction.register_written_segments()
    reselector = _FaceReselector(transaction, ambiguous_rows)
    changed_rows: list[PendingRow] = []
    if groups := list(reselector.iter_ambiguous_groups()):
        detected_faces = reselector.detect_all_faces(groups, list_items, preprocessor, executor)
        for selection in resolve_ambiguous_faces(groups, detected_faces):
            if changed_row := reselector.apply_selection(selection):
                changed_rows.append(changed_row)
            if len(changed_rows) == _WRITE_BATCH_SIZE:
                transaction.write_rows(build_row_batch(changed_rows, transaction))
                changed_rows = []
    if changed_rows:
        transaction.write_rows(build_row_batch(changed_rows, transaction))
    for pending_row in reselector.unresolved_rows.values():
        transaction.tombstones.append(pending_row.to_row_metadata(RowStatus.AMBIGUOUS))
        transaction.report.toss_ups.append(pending_row.file_name)


class _FaceReselector:
    """The state of the second pass. An image's index is that of its stored row; ``ambiguous_rows`` follow the last."""

    def __init__(self, transaction: IngestTransaction, ambiguous_rows: Sequence[PendingRow]) -> None:
        self._transaction = transaction
        self._stored_records = transaction.metadata_editor.row_records
        self.unresolved_rows = dict(enumerate(ambiguous_rows, len(self._stored_records)))
        """The images that have no selected face, by index."""
        ambiguous_records = np.array([row.to_row_metadata() for row in ambiguous_rows], ROW_METADATA_DTYPE)
        self._records = np.concatenate([self._stored_records, ambiguous_records])
        self._pending_rows: dict[int, PendingRow] = {}
        self._stored_boxes: dict[int, tuple[int, ...]] = {}

    def iter_ambiguous_groups(self) -> Iterator[AmbiguousFaceGroup]:
        """Yield the groups of this source's ambiguous images, except those already resolved against the same images."""
        for identity_batch in self._iter_identity_batches():
            split_points = np.cumsum([len(image_indices) for image_indices in identity_batch[:-1]])
            descriptors_by_identity = np.split(self._read_descriptors(np.concatenate(identity_batch)), split_points)
            for image_indices, descriptors in zip(identity_batch, descriptors_by_identity, strict=True):
                prominences = self._records["prominence"][image_indices]
                group = AmbiguousFaceGroup.from_descriptors(image_indices, descriptors, prominences)
                if group is None:
                    continue
                # Only the files of this source can be read again.
                source_hashes = self._records["source_hash"][group.image_indices]
                source_mask = source_hashes == self._transaction.source_index.source_hash
                group.image_indices = np.array(group.image_indices)[source_mask].tolist()
                identity_images_hash = int(self._records["file_hash"][image_indices].sum()) >> 32
                if (self._records["identity_images_hash"][group.image_indices] != identity_images_hash).any():
                    self._records["identity_images_hash"][group.image_indices] = identity_images_hash
                    yield group

    def detect_all_faces(
        self,
        groups: Sequence[AmbiguousFaceGroup],
        list_items: SourceLister,
        preprocessor: Preprocessor,
        executor: Executor,
    ) -> Iterator[tuple[int, list[Face]]]:
        """Decode the images of ``groups`` again, and yield the index and all the described faces of each."""
        image_indices = [image_index for group in groups for image_index in group.image_indices]
        index_by_stat_hash = dict(zip(self._records["stat_hash"][image_indices].tolist(), image_indices, strict=True))
        if row_indices := [image_index for image_index in image_indices if image_index < len(self._stored_records)]:
            boxes = self._transaction.metadata_editor.snapshot.read_rows("boxes", np.array(row_indices))
            self._stored_boxes = dict(zip(row_indices, map(tuple, boxes.tolist()), strict=True))

        def iter_requests() -> Iterator[tuple[int, DecodeRequest]]:
            for item in filter(None, list_items()):
                request = DecodeRequest.from_file(item.file, item.is_explicit)
                stat_hash = self._transaction.compute_stat_hash(item, request.etag)
                if stat_hash in index_by_stat_hash:
                    image_index = index_by_stat_hash.pop(stat_hash)
                    self._pending_rows[image_index] = PendingRow.from_source_item(item, stat_hash, self._transaction)
                    yield image_index, request.prepare_for_worker(item.file, executor.budget)

        for image_index, outcome in decode_images(iter_requests(), preprocessor, executor):
            if isinstance(outcome, DecodeResult) and outcome.faces:
                yield image_index, outcome.faces

    def apply_selection(self, selection: FaceSelection) -> PendingRow | None:
        """Record ``selection``. If it selects a face that is not stored, return the row that must be written."""
        image_index, face, prominence = selection
        pending_row = self._pending_rows.pop(image_index)
        pending_row.copy_stored_metadata(self._records[image_index], None)
        pending_row.face = face
        pending_row.prominence = prominence
        if face and face.box == self._stored_boxes.get(image_index):
            self._stored_records["identity_images_hash"][image_index] = pending_row.identity_images_hash
            self._stored_records["prominence"][image_index] = prominence
            return None
        if self.unresolved_rows.pop(image_index, None) is None:
            self._transaction.discard_row(image_index)
        if face is None:
            self.unresolved_rows[image_index] = pending_row
            return None
        return pending_row

    @property
    def _descriptor_dimension(self) -> int:
        reader = self._transaction.writer.schema.reader
        assert reader
        return reader.descriptor_dimension

    def _iter_identity_batches(self) -> Iterator[list[Array]]:
        """Yield the image indices of each identity that has a multi-face image and whose images have changed.

        The identities come in batches whose descriptors take about ``_DESCRIPTOR_BATCH_BYTES``.
        """
        editor = self._transaction.metadata_editor
        live_mask = self._records["status"] == RowStatus.LIVE
        was_live_mask = self._transaction.source_index.initial_statuses[editor.tombstone_count :] == RowStatus.LIVE
        changed_mask = live_mask != np.pad(was_live_mask, (0, len(live_mask) - len(was_live_mask)))
        if not (changed_mask.any() and self._records["prominence"].any()):
            return
        schema = self._transaction.writer.schema
        unresolved_labels = schema.parse_labels([row.label for row in self.unresolved_rows.values()])
        label_indices = EncodedLabels.from_parts([editor.snapshot.read_labels(), unresolved_labels]).indices
        image_indices = np.flatnonzero(live_mask & np.isin(label_indices, label_indices[changed_mask]))
        identity_batch = []
        batch_bytes = 0
        prominences = self._records["prominence"][image_indices]
        for positions in group_multi_face_identities(label_indices[image_indices], prominences):
            identity_batch.append(image_indices[positions])
            batch_bytes += len(positions) * self._descriptor_dimension * 4
            if batch_bytes > _DESCRIPTOR_BATCH_BYTES:
                yield identity_batch
                identity_batch = []
                batch_bytes = 0
        if identity_batch:
            yield identity_batch

    def _read_descriptors(self, image_indices: Array) -> Array:
        """Return the stored descriptors. An image without a row gets zeros, which match no face."""
        array_name = "descriptors" if self._transaction.writer.schema.has_pixels else "images"
        descriptors = np.zeros((len(image_indices), self._descriptor_dimension), np.float32)
        stored_mask = image_indices < len(self._stored_records)
        if stored_mask.any():
            snapshot = self._transaction.metadata_editor.snapshot
            descriptors[stored_mask] = snapshot.read_rows(array_name, image_indices[stored_mask])
        return descriptors
