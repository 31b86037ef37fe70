"""Adding the rows of an array file, or of another face set, to an ingest transaction."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from bigface.dataset.batches import RowBatch, WritableDataset
from bigface.dataset.row_metadata import hash_texts_32
from bigface.dataset.schema import Schema
from bigface.execution.executor import Executor
from bigface.execution.labels import EncodedLabels
from bigface.ingestion.transaction import IngestTransaction
from bigface.linalg.blocks import Array


@dataclass(frozen=True)
class ArrayIngester:
    """Ingests samples that need no decoding."""

    samples: WritableDataset
    executor: Executor

    @property
    def schema(self) -> Schema:
        return self.samples.schema

    def ingest_rows(self, transaction: IngestTransaction) -> None:
        """Write the source's new rows to ``transaction``, without committing it."""
        for batch in self._iter_batches(transaction):
            transaction.add_new_rows(batch)
        transaction.finish_listing()

    def find_new_labels(self, transaction: IngestTransaction) -> EncodedLabels:
        """Mark the rows that the store already has as seen, and return the labels of the others."""
        return EncodedLabels.from_parts(
            batch.labels.take_rows(transaction.mark_seen_rows(batch)) for batch in self._iter_batches(transaction)
        )

    def compute_content_hashes(self, transaction: IngestTransaction, label: str) -> Array:
        """Return the content hashes of the source's rows that have ``label``."""
        content_hashes = [
            batch.records["content_hash"][batch.labels.mask_classes(label)[batch.labels.indices]]
            for batch in self._iter_batches(transaction)
        ]
        return np.concatenate([np.empty(0, np.uint64), *content_hashes])

    def _iter_batches(self, transaction: IngestTransaction) -> Iterator[RowBatch]:
        """Yield the source's rows with complete metadata, with renames applied and without erased labels."""
        for batch in self.samples.iter_batches(self.executor, "Ingesting"):
            _fill_source_metadata(batch, transaction.source_index.source_hash)
            if transaction.overrides.erased:
                allowed_class_mask = np.array(list(map(transaction.is_label_allowed, batch.labels.classes.tolist())))
                allowed_mask = allowed_class_mask[batch.labels.indices]
                transaction.exclude_erased_rows(batch.select_rows(~allowed_mask))
                batch = batch.select_rows(allowed_mask)
            labels = transaction.overrides.apply_renames(batch.labels)
            yield batch if labels is batch.labels else replace(batch, labels=labels).fill_row_hashes()


def _fill_source_metadata(batch: RowBatch, source_hash: int) -> None:
    """Set the source, stat and path hashes of the records of ``batch``."""
    records = batch.records
    records["source_hash"] = source_hash
    records["stat_hash"] = records["row_hash"]
    # A row has a path only if it names its file. Otherwise its values identify it within the source.
    records["path_hash"] = 0 if "file" in batch.columns else records["row_hash"] >> 32
    if batch.columns:
        label_texts = map(str, batch.labels.to_array().tolist())
        column_texts = [column.tolist() for column in batch.columns.values()]
        records["path_hash"] += np.array(list(map(hash_texts_32, label_texts, *column_texts)), np.uint32)
