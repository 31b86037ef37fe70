"""A labeled image file of a source."""

import sys
import unicodedata
from dataclasses import dataclass

from bigface.ingestion.readers.file_tree import FileEntry, escape_file_name


@dataclass
class SourceItem:
    """An image file with its label and other columns. ``label`` is empty if the source gives none."""

    file: FileEntry
    label: str
    columns: dict[str, str]
    missing_label_error: str = (
        "names no person: move it into the directory of its identity, "
        "or locate the label in its path with --pattern ([ingest] pattern in a job file)"
    )
    """The problem to report if ``label`` is empty. It is plain text, because the ingest report lists it."""
    is_explicit: bool = False
    """Whether the user listed this file individually. If so, it is never ignored as a non-image."""

    def __post_init__(self) -> None:
        self.label = unicodedata.normalize("NFC", self.label)

    @property
    def label_error(self) -> str:
        """The reason why the label is invalid, as a clause that follows the file's name, or an empty string."""
        if not self.label:
            return self.missing_label_error
        if escape_file_name(self.label) != self.label:
            return f"has a name that is not {sys.getfilesystemencoding()}: rename it"
        return ""
