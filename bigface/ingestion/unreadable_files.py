"""Finding the rows of files and directories that exist but cannot be read, which a sync must not treat as deleted."""

from collections.abc import Iterator

import numpy as np

from bigface.dataset.label_overrides import LabelOverrides
from bigface.dataset.row_metadata import RowStatus, is_in_sorted
from bigface.ingestion.source_index import SourceIndex
from bigface.linalg.blocks import Array


def find_unreadable_rows(source_index: SourceIndex, path_hashes: dict[str, int], overrides: LabelOverrides) -> Array:
    """Return the indices of the unseen live records that are at or below an unreadable path.

    ``path_hashes`` maps each such path to the ``path_hash`` that its record would have.
    """
    editor = source_index.metadata_editor
    candidate_mask = ~source_index.seen_mask & (source_index.initial_statuses == RowStatus.LIVE)
    source_mask = source_index.initial_source_hashes == source_index.source_hash
    # A relocated source has no rows yet, and may be assigned those of any other source.
    record_indices = np.flatnonzero(candidate_mask & source_mask if source_mask.any() else candidate_mask)
    file_names = editor.snapshot.read_column("file", record_indices - editor.tombstone_count).tolist()
    # Erased labels were redacted from some stored paths, so they are removed on both sides of the comparison.
    unreadable_paths = {overrides.redact_text(path.rstrip("/"), "") for path in path_hashes}
    stored_paths = (overrides.redact_text(file_name, "") for file_name in file_names)
    match_mask = np.array([not unreadable_paths.isdisjoint(_iter_ancestors(path)) for path in stored_paths], bool)
    sorted_path_hashes = np.sort(np.array(list(path_hashes.values()), np.uint32))
    match_mask |= is_in_sorted(source_index.records["path_hash"][record_indices], sorted_path_hashes)
    return record_indices[match_mask]


def _iter_ancestors(path: str) -> Iterator[str]:
    """Yield ``path`` and each directory above it."""
    while path:
        yield path
        path = path.rpartition("/")[0]
