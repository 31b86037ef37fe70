"""Finding the samples that a face set contains more than once."""

from collections import defaultdict

import numpy as np

from bigface.dataset.row_metadata import CONTENT_HASH, is_in_sorted
from bigface.dataset.snapshot import Snapshot


def find_duplicate_rows(snapshot: Snapshot, added_segment_ids: set[str]) -> list[list[str]]:
    """Return the file names of each group of identical live rows that has a row in ``added_segment_ids``."""
    segments = snapshot.data_segments
    hashes_by_segment = snapshot.location.map_concurrent(
        lambda segment: segment.read_row_hashes()[segment.read_live_mask(), CONTENT_HASH], segments
    )
    sorted_hashes = np.concatenate([np.empty(0, np.uint64), *hashes_by_segment])
    sorted_hashes.sort()
    repeated_hashes = sorted_hashes[1:][sorted_hashes[1:] == sorted_hashes[:-1]]
    added_repeated_hashes = [
        content_hashes[is_in_sorted(content_hashes, repeated_hashes)]
        for segment, content_hashes in zip(segments, hashes_by_segment, strict=True)
        if segment.id in added_segment_ids
    ]
    reported_hashes = np.unique(np.concatenate([repeated_hashes[:0], *added_repeated_hashes]))

    names_by_hash = defaultdict(list)
    row_offset = 0
    for segment, content_hashes in zip(segments, hashes_by_segment, strict=True):
        row_indices = np.flatnonzero(is_in_sorted(content_hashes, reported_hashes))
        if len(row_indices):
            file_names = segment.read_column("file")[segment.read_live_mask()][row_indices]
            for row_index, file_name in zip(row_indices.tolist(), file_names.tolist(), strict=True):
                names_by_hash[content_hashes[row_index]].append(file_name or f"row {row_offset + row_index}")
        row_offset += len(content_hashes)
    return list(names_by_hash.values())
