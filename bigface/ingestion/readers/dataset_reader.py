"""The interface between ingest and the source formats.

To add a format, subclass `ImageReader` (encoded images) or `ArrayReader` (arrays of samples) in a new module, and add
the class to `READER_CLASSES` in reader_registry.py.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import ClassVar, Generic, Self, TypeVar, final

from bigface import progress
from bigface.dataset.batches import WritableDataset
from bigface.ingestion.options import IngestOptions
from bigface.ingestion.readers.source_item import SourceItem
from bigface.photos.preprocessor import Preprocessor
from bigface.storage.addresses import Location

Shard = TypeVar("Shard")
Content = TypeVar("Content")


@dataclass(frozen=True)
class TargetSchema:
    """The properties of the existing face set or model that the ingested rows are for."""

    preprocessor: Preprocessor | None = None
    has_label: Callable[[str], bool] = lambda label: False
    """Returns whether the target has an identity with this label."""


@dataclass(frozen=True)
class SourceSpec:
    """A source, and everything that determines how it is read."""

    location: Location
    options: IngestOptions
    target_location: Location
    """The face set that is being written."""
    target_schema: TargetSchema | None = None
    """None for a new face set."""


class DatasetReader(ABC, Generic[Shard, Content]):
    """Reads one source as a sequence of shards, each of which can be read without the others."""

    kind: ClassVar[str]
    """The type of source in error messages, such as "archive". Several formats may have the same."""
    description: ClassVar[str]
    """The format in the list of supported sources, such as "a zip or tar archive"."""
    option_names: ClassVar[tuple[str, ...]] = ()
    """The format-specific fields of `IngestOptions` that it uses. They are an error with any reader that does not."""

    @classmethod
    @abstractmethod
    def can_read(cls, location: Location) -> bool:
        """Return whether the name and the file type of ``location`` match this format, without reading its content."""

    @classmethod
    def accepts_source(cls, source: SourceSpec) -> bool:
        """Return whether to ingest ``source`` with this reader. Override it if the content or the options matter."""
        return cls.can_read(source.location)

    @classmethod
    @abstractmethod
    def from_source(cls, source: SourceSpec, cleanup: ExitStack) -> Self:
        """Create a reader. Register temporary files and handles with ``cleanup``, which is closed after the ingest."""

    @abstractmethod
    def list_shards(self) -> Sequence[Shard]:
        """Return a description of each shard, in the order of the rows."""

    @abstractmethod
    def read_shard(self, shard: Shard) -> Content:
        """Return the content of a shard from `list_shards`. Ingest may read a shard repeatedly, or in part."""


class ImageReader(DatasetReader[Shard, Iterator[SourceItem | None]]):
    """A reader of encoded images. `read_shard` yields a `SourceItem` for each image, and None for each ignored file."""

    def iter_items(self) -> Iterator[SourceItem | None]:
        """Yield the items of all shards, in order."""
        for shard in self.list_shards():
            yield from self.read_shard(shard)

    def get_progress_total(self) -> progress.Total:
        """Return the number of items, a function that counts them, or None if counting is expensive."""
        return None


class MatrixReader(DatasetReader[Location, Content]):
    """A reader of rows of numbers. The source is one shard, since the executor partitions its lazy matrix."""

    is_preprocessed: ClassVar[bool] = False
    """Whether the source records its preprocessor. If not, ingest may run face detection on rows that are images."""

    def __init__(self, location: Location) -> None:
        self.location = location

    @final
    def list_shards(self) -> list[Location]:
        return [self.location]

    @abstractmethod
    def read_samples(self) -> WritableDataset:
        """Return the rows of the only shard with their labels, without loading the matrix if the format allows."""
