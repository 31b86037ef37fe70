"""The last step of a sync: soft-deleting the rows whose files are missing from the source, unless too many are."""

import numpy as np

from bigface.dataset.ingest_report import logger
from bigface.dataset.row_metadata import RowStatus, is_in_sorted
from bigface.errors import InputError, Parameter
from bigface.ingestion.source_index import SourceIndex
from bigface.linalg.blocks import Array

# Regardless of max_vanished, a sync tolerates the loss of fewer than half of a source's rows, clamped to this range.
_MIN_TOLERATED_LOSS = 3
_MAX_TOLERATED_LOSS = 30


def mark_missing_rows(
    source_index: SourceIndex, added_records: Array, source: str, max_vanished: float
) -> tuple[int, int]:
    """Mark the unseen rows of ``source`` as missing, or raise `InputError` if too many are lost.

    Parameters
    ----------
    source_index : SourceIndex
        Its records are modified.
    added_records : ndarray of ROW_METADATA_DTYPE
        The rows that this ingest has made live.
    source : str
        The source's location, for messages.
    max_vanished : float
        The fraction of the source's rows that may be lost.

    Returns
    -------
    missing_count : int
    moved_count : int
        The number of missing rows whose content is in ``added_records``.
    """
    records = source_index.records
    seen_mask = source_index.seen_mask
    was_live_mask = source_index.initial_statuses == RowStatus.LIVE
    if _reassign_relocated_sources(source_index, added_records):
        logger.warning("%s contains most of the images of an earlier source, and so replaces it.", source)
    moved_mask = is_in_sorted(records["content_hash"], np.sort(added_records["content_hash"]))
    replaced_mask = is_in_sorted(records["path_hash"], np.sort(added_records["path_hash"]))
    # Format 1 stored no source, so its rows are marked as missing only if their images have moved.
    unattributed_mask = was_live_mask & ~seen_mask & (records["source_hash"] == 0) & (records["stat_hash"] != 0)
    missing_mask = was_live_mask & (source_index.mask_unseen_rows() | (unattributed_mask & moved_mask))
    source_row_count = int(np.sum(was_live_mask & (records["source_hash"] == source_index.source_hash)))
    if not (source_row_count or len(added_records) or seen_mask.any()):
        raise InputError(
            f"No photos were found in {source}. Check the path. For an inbox that you empty, use ",
            Parameter("append", True),
            ".",
        )
    lost_mask = missing_mask & ~moved_mask & ~replaced_mask
    if _exceeds_loss_limit(source_index, lost_mask, source_row_count, max_vanished):
        raise InputError(
            f"{lost_mask.sum():,} of the {source_row_count:,} images that came from {source} are missing, so nothing "
            "was changed. Check that the source is fully mounted and readable. If they were deleted on purpose, use ",
            Parameter("max_vanished", 1),
            " once. If the source is an inbox that you empty, use ",
            Parameter("append", True),
            ".",
        )

    records["status"][missing_mask] = RowStatus.MISSING_FROM_SOURCE
    was_excluded_mask = np.isin(source_index.initial_statuses, (RowStatus.NO_FACE, RowStatus.AMBIGUOUS))
    records["status"][was_excluded_mask & source_index.mask_unseen_rows()] = RowStatus.DISCARDED
    retained_count = np.sum(unattributed_mask & ~missing_mask)
    if retained_count and (source_index.initial_source_hashes[seen_mask & was_live_mask] == 0).any():
        logger.warning(
            "%d images from an earlier release are not in %s. They are kept until removed.", retained_count, source
        )
    return int(missing_mask.sum()), int(np.sum(missing_mask & moved_mask))


def _reassign_relocated_sources(source_index: SourceIndex, added_records: Array) -> bool:
    """Give a new source the rows of every earlier source of which it has most images. Return whether there are any."""
    records = source_index.records
    was_live_mask = source_index.initial_statuses == RowStatus.LIVE
    source_hashes = source_index.initial_source_hashes
    if not was_live_mask.any() or (source_hashes == source_index.source_hash).any():
        return False
    listed_hashes = np.concatenate([added_records["content_hash"], records["content_hash"][source_index.seen_mask]])
    listed_mask = is_in_sorted(records["content_hash"][was_live_mask], np.sort(listed_hashes))
    unique_sources, inverse = np.unique(source_hashes[was_live_mask], return_inverse=True)
    listed_fractions = np.bincount(inverse, listed_mask) / np.bincount(inverse)
    relocated_mask = np.isin(source_hashes, unique_sources[(listed_fractions > 0.5) & (unique_sources != 0)])
    records["source_hash"][relocated_mask] = source_index.source_hash
    return bool(relocated_mask.any())


def _exceeds_loss_limit(
    source_index: SourceIndex, lost_mask: Array, source_row_count: int, max_fraction: float
) -> bool:
    """Return whether the records in ``lost_mask`` suggest a missing mount rather than deliberate deletions."""
    lost_count = int(lost_mask.sum())
    if lost_count <= max_fraction * source_row_count:
        return False
    if lost_count == source_row_count:
        return True
    editor = source_index.metadata_editor
    lost_row_indices = lost_mask[editor.tombstone_count :].nonzero()[0]
    lost_identity_count = len(editor.snapshot.read_labels().take_rows(lost_row_indices).classes)
    tolerated_count = min(_MAX_TOLERATED_LOSS, max(_MIN_TOLERATED_LOSS, (source_row_count - 1) // 2))
    return lost_identity_count > 1 and lost_count > tolerated_count
