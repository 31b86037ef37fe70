"""The metadata record of each row of a face set: hashes of its values and provenance, and its status.

A record contains no text, so it can represent an erased or skipped image without naming an identity.
"""

from collections.abc import Iterable, Mapping
from enum import IntEnum

import numpy as np
from xxhash import xxh3_64_intdigest

from bigface.execution.labels import EncodedLabels
from bigface.linalg.blocks import Array, iter_slices
from bigface.storage.segments import StoredArray

# The columns of the stored uint64 array "fingerprints", in order.
_FINGERPRINT_FIELDS = [
    "content_hash",  # The row's values.
    "row_hash",  # The row's values, its label and its file's base name.
    "stat_hash",  # The file's address, label, size and modification time, which a listing provides.
    "file_hash",  # The file's bytes.
]
# The columns of the stored uint32 array "origins", in order.
_ORIGIN_FIELDS = [
    "source_hash",  # The address of the ingested source. 0 for a row that was appended, or predates format 2.
    "path_hash",  # The file's path within the source, its label there and its columns.
    "basename_hash",  # The file's base name.
    "identity_images_hash",  # The identity's other images, when one of several faces was last selected.
    "prominence",  # A `FaceProminence`.
    "status",  # A `RowStatus`.
]
ROW_METADATA_DTYPE = np.dtype(
    [(name, np.uint64) for name in _FINGERPRINT_FIELDS] + [(name, np.uint32) for name in _ORIGIN_FIELDS]
)

# The columns of `FaceSet.read_row_hashes`.
CONTENT_HASH = 0
ROW_HASH = 1

_LOOKUP_BATCH_SIZE = 1 << 19


class RowStatus(IntEnum):
    """The status of a record. If several records match one image, that with the lowest status applies."""

    LIVE = 0
    REMOVED = 1
    """A user removed or erased the row. Ingests skip its image until it is restored."""
    NO_FACE = 2
    """No face was detected in the image."""
    AMBIGUOUS = 3
    """The image has several faces, of which none could be selected."""
    MISSING_FROM_SOURCE = 4
    """The image is no longer in the source. It may reappear."""
    DISCARDED = 5
    """The record is obsolete, and leaves no tombstone."""


TOMBSTONE_STATUSES = (RowStatus.REMOVED, RowStatus.NO_FACE, RowStatus.AMBIGUOUS)
"""The statuses of the records that are stored even without a row."""


def create_row_metadata(record_count: int) -> Array:
    """Return ``record_count`` records with the status LIVE and all hashes 0."""
    return np.zeros(record_count, ROW_METADATA_DTYPE)


def to_stored_arrays(records: Array) -> dict[str, Array]:
    """Return ``records`` as the arrays of a segment. ``origins`` is omitted if it is all zeros."""
    fingerprints, origins = _get_array_views(records)
    arrays = {"fingerprints": fingerprints}
    if origins.any():
        arrays["origins"] = origins
    return arrays


def _get_array_views(records: Array) -> tuple[Array, Array]:
    """Return writable views of ``records`` as the (n, 4) array ``fingerprints`` and the (n, 6) array ``origins``."""
    view = records.view(
        [("fingerprints", np.uint64, len(_FINGERPRINT_FIELDS)), ("origins", np.uint32, len(_ORIGIN_FIELDS))]
    )
    return view["fingerprints"], view["origins"]


def read_row_metadata(arrays: Mapping[str, StoredArray]) -> Array:
    """Return the records in the ``arrays`` of a segment.

    Format 1 has three fingerprint columns and no origins, and stores the fingerprints of removed rows as ``erased``.
    """
    stored_fingerprints = arrays["erased" if "erased" in arrays else "fingerprints"].read()
    records = create_row_metadata(len(stored_fingerprints))
    fingerprints, origins = _get_array_views(records)
    fingerprints[:, : stored_fingerprints.shape[1]] = stored_fingerprints
    if "origins" in arrays:
        origins[:] = arrays["origins"].read()
    if "erased" in arrays:
        records["status"] = RowStatus.REMOVED
    return records


def compute_row_hashes(content_hashes: Array, labels: EncodedLabels, files: Array | None) -> Array:
    """Return the hash of ``label/basename`` for each row, seeded with its content hash. ``files`` holds the paths."""
    label_prefixes = [f"{label}/".encode() for label in labels.classes.tolist()]
    keys: Iterable[bytes] = map(label_prefixes.__getitem__, labels.indices.tolist())
    if files is not None:
        keys = (prefix + file.rpartition("/")[2].encode() for prefix, file in zip(keys, files.tolist(), strict=True))
    return np.fromiter(map(xxh3_64_intdigest, keys, content_hashes.tolist()), np.uint64, len(content_hashes))


def hash_array(array: Array) -> int:
    """Return the 64-bit hash of the bytes of ``array``, in C order."""
    return xxh3_64_intdigest(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def hash_texts(*texts: str, seed: int = 0) -> int:
    """Return the 64-bit hash of the sequence ``texts``."""
    return xxh3_64_intdigest("\0".join(texts).encode(errors="surrogateescape"), seed)


def hash_texts_32(*texts: str) -> int:
    """Return a nonzero 32-bit hash of the sequence ``texts``."""
    return hash_texts(*texts) >> 32 or 1


def is_in_sorted(hashes: Array, sorted_hashes: Array) -> Array:
    """Return the mask of the ``hashes`` that occur in ``sorted_hashes``."""
    match_mask = np.zeros(len(hashes), bool)
    if not len(sorted_hashes):
        return match_mask
    for batch_slice in iter_slices(len(hashes), _LOOKUP_BATCH_SIZE):
        # Binary search is several times faster for sorted queries.
        order = np.argsort(hashes[batch_slice])
        queries = hashes[batch_slice][order]
        nearest_hashes = sorted_hashes.take(np.searchsorted(sorted_hashes, queries), mode="clip")
        match_mask[batch_slice][order] = nearest_hashes == queries
    return match_mask
