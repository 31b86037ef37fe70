"""Directories and archives of images, whose paths contain the labels."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import ClassVar, Self

from bigface import progress
from bigface.ingestion.readers.dataset_reader import ImageReader, SourceSpec, TargetSchema
from bigface.ingestion.readers.file_tree import ARCHIVE_SUFFIX, FileTree, is_ignored_file
from bigface.ingestion.readers.label_parsing import LabelParser, infer_label_parser, make_pattern_parser
from bigface.ingestion.readers.source_item import SourceItem
from bigface.storage.addresses import Location


@dataclass(frozen=True)
class _FileTreeReader(ImageReader[FileTree]):
    """Reads a `FileTree` as one shard."""

    option_names = ("pattern",)
    is_archive: ClassVar[bool]

    tree: FileTree
    parse_path: LabelParser

    @classmethod
    def from_source(cls, source: SourceSpec, cleanup: ExitStack) -> Self:
        tree = FileTree(source.location, cls.is_archive, source.options.encoding, source.target_location)
        if source.options.pattern is not None:
            return cls(tree, make_pattern_parser(source.options.pattern))
        target_schema = source.target_schema or TargetSchema()
        return cls(tree, infer_label_parser(tree, target_schema.has_label))

    def list_shards(self) -> list[FileTree]:
        return [self.tree]

    def read_shard(self, shard: FileTree) -> Iterator[SourceItem | None]:
        for file in shard.iter_files():
            if is_ignored_file(file.name):
                yield None
            else:
                columns = self.parse_path(file.name) or {}
                label = columns.pop("person", "")
                yield SourceItem(file, label, columns)


class ArchiveReader(_FileTreeReader):
    """Reads a zip or tar archive in place. It has no progress total, since counting would decompress it again."""

    kind = "archive"
    description = "a zip or tar archive"
    is_archive = True

    @classmethod
    def can_read(cls, location: Location) -> bool:
        return bool(ARCHIVE_SUFFIX.search(location.name)) and location.is_file()


class DirectoryReader(_FileTreeReader):
    """Reads a directory, or a prefix in a bucket, recursively."""

    kind = "directory"
    description = "a directory of images"
    is_archive = False

    @classmethod
    def can_read(cls, location: Location) -> bool:
        return not location.is_file()

    @classmethod
    def accepts_source(cls, source: SourceSpec) -> bool:
        """Reject an empty or missing directory, unless an existing face set is updated from it."""
        if not cls.can_read(source.location):
            return False
        return _can_be_empty(source) or next(source.location.iter_keys(), None) is not None

    def get_progress_total(self) -> progress.Total:
        return self._count_files

    def _count_files(self) -> int:
        return sum(1 for _ in self.tree.iter_files())


def _can_be_empty(source: SourceSpec) -> bool:
    """Return whether a directory without files is a valid source.

    A sync reports an empty source itself, with its own remedies. For an append the directory must exist, except in a
    bucket, where an empty prefix and a missing one are the same.
    """
    if source.target_schema is None:
        return False
    if source.options.sync:
        return True
    location = source.location
    return source.options.append and (location.is_remote or location.name in location.parent.list_children())
