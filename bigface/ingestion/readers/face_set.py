"""Another face set as the source of an ingest."""

from contextlib import ExitStack
from typing import Self

from bigface.dataset.batches import WritableDataset
from bigface.dataset.faceset import FaceSet, to_writable_dataset
from bigface.ingestion.readers.dataset_reader import MatrixReader, SourceSpec
from bigface.storage.addresses import Location
from bigface.storage.store import HEAD_FILE


class FaceSetReader(MatrixReader[WritableDataset]):
    """Reads the live rows of a face set, with their columns, boxes and descriptors."""

    kind = "face set"
    description = "another face set"
    is_preprocessed = True

    @classmethod
    def can_read(cls, location: Location) -> bool:
        return not location.is_file() and (location / HEAD_FILE).is_file()

    @classmethod
    def from_source(cls, source: SourceSpec, cleanup: ExitStack) -> Self:
        return cls(source.location)

    def read_shard(self, shard: Location) -> WritableDataset:
        return to_writable_dataset(FaceSet.open(str(shard)), None)

    def read_samples(self) -> WritableDataset:
        (shard,) = self.list_shards()
        return self.read_shard(shard)
