"""Storage, normalization, hashing and fuzzy matching of labels."""

import difflib
import re
import sys
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from bigface.linalg.blocks import Array, iter_slices

# NumPy pads every string of an array to the longest. Above this length, Python string objects are smaller.
_MAX_PADDED_LENGTH = 48
_LABEL_BATCH_SIZE = 8192
_VARIABLE_LENGTH_BATCH_SIZE = 256
_SHORTLIST_SIZE = 300
_SIZE_SAMPLE_COUNT = 1024
_FIRST_COMBINING_CODE_POINT = 0x300


def to_string_array(strings: Sequence[str]) -> Array:
    """Return a fixed-width string array, or an object array if a long string would make padding wasteful."""
    max_length = max(map(len, strings), default=0)
    return np.array(strings, object if max_length > _MAX_PADDED_LENGTH else str)


def compact_string_array(labels: Array) -> Array:
    """Return ``labels`` with strings in the dtype that `to_string_array` chooses. Other dtypes are unchanged."""
    is_overpadded = labels.dtype.kind == "U" and labels.dtype.itemsize > 4 * _MAX_PADDED_LENGTH
    return to_string_array(labels.tolist()) if is_overpadded or labels.dtype.kind in "OT" else labels


def estimate_array_bytes(array: Array) -> int:
    """Return ``array.nbytes`` plus the characters of variable-length strings, which NumPy does not count."""
    if not (isinstance(array, np.ndarray) and array.dtype.kind in "OT" and array.size):
        return array.nbytes
    stride = -(-len(array) // _SIZE_SAMPLE_COUNT)
    sample = array[::stride].tolist()
    sizes = map(sys.getsizeof, sample) if array.dtype.kind == "O" else (len(text.encode()) for text in sample)
    return array.nbytes + sum(sizes) * len(array) // len(sample)


def normalize_label(label: Any) -> str:
    """Return a label of any type as the string that a user would type, in Unicode normal form NFC."""
    value = label.item() if isinstance(label, np.generic) else label
    return unicodedata.normalize("NFC", value.decode("latin-1") if isinstance(value, bytes) else str(value))


def hash_labels(labels: Array) -> Array:
    """Return an int64 key per label, which is the same in every array and process.

    The key of an integer is its value, that of a float its bits, and that of a string a hash of its normal form.
    """
    if labels.dtype.kind in "biu":
        return labels.astype(np.int64)
    if labels.dtype.kind == "f":
        return (labels.astype(np.float64) + 0.0).view(np.int64)  # Adding 0.0 turns -0.0 into 0.0.
    return hash_labels_as_text(labels)


def hash_labels_as_text(labels: Array) -> Array:
    """Return the int64 keys that ``labels`` of any dtype would have as strings."""
    label_keys = np.empty(len(labels), np.uint64)
    # A spilled column is loaded one batch at a time.
    for batch in iter_slices(len(labels), _LABEL_BATCH_SIZE):
        for row_slice, code_points in _iter_code_point_batches(labels[batch]):
            label_keys[batch][row_slice] = code_points @ np.random.PCG64(0).random_raw(code_points.shape[1])
    return label_keys.view(np.int64)


def _iter_code_point_batches(labels: Array) -> Iterator[tuple[slice, Array]]:
    """Yield each batch's slice of ``labels`` and its zero-padded NFC code points, of shape (n_labels, max_length)."""
    batch_size = _VARIABLE_LENGTH_BATCH_SIZE if labels.dtype.kind in "OT" else _LABEL_BATCH_SIZE
    batch_dtype: Any = {"f": np.float64, "T": object}.get(labels.dtype.kind, labels.dtype)
    for row_slice in iter_slices(len(labels), batch_size):
        batch: Array = labels[row_slice].astype(batch_dtype, copy=False)
        code_points = _to_code_points(
            np.char.decode(batch, "latin-1") if batch.dtype.kind == "S" else batch.astype(str)
        )
        # Strings with only lower code points are already in NFC.
        if code_points.max() >= _FIRST_COMBINING_CODE_POINT:
            code_points = _to_code_points(np.array([normalize_label(label) for label in batch.tolist()]))
        yield row_slice, code_points


def _to_code_points(strings: Array) -> Array:
    return strings.view(np.uint32).reshape(len(strings), -1)


def find_closest_labels(query: Any, labels: Array, max_count: int = 3) -> list[Any]:
    """Return up to ``max_count`` of ``labels`` that ``query`` may be a misspelling of, most similar first."""
    query_text = normalize_label(query)
    if len(labels) > _SHORTLIST_SIZE:
        labels = labels[
            np.argpartition(-_compute_bigram_overlap(query_text, labels), _SHORTLIST_SIZE)[:_SHORTLIST_SIZE]
        ]
    folded_query = _fold_text(query_text)
    scores = {label: _compute_similarity(folded_query, _fold_text(normalize_label(label))) for label in labels.tolist()}
    candidates = sorted(scores, key=lambda label: (-scores[label], label))[:max_count]
    return [label for label in candidates if scores[label] >= max(0.6, scores[candidates[0]] - 0.1)]


def _fold_text(text: str) -> str:
    """Return the first 200 characters of ``text`` without case, accents, spaces or punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKD", text[:200]).casefold())


def _compute_similarity(query: str, candidate: str) -> float:
    """Return difflib's ratio, from 0 to 1. It is at least 0.7 if ``query`` is a substring of 3 or more characters."""
    ratio = difflib.SequenceMatcher(None, query, candidate).ratio()
    return max(ratio, 0.7) if len(query) > 2 and query in candidate else ratio


def _compute_bigram_overlap(query: str, labels: Array) -> Array:
    """Return, per label, the number of its bigrams that occur in ``query``, divided by their combined length.

    This is a coarse similarity, but it is fast enough for millions of labels.
    """
    folding_table = np.arange(256, dtype=np.uint16)
    folding_table[ord("A") : ord("Z") + 1] += ord("a") - ord("A")
    folding_table[list(b"_-.,")] = ord(" ")

    def encode_bigrams(code_points: Array) -> Array:
        folded_bytes = folding_table.take(code_points.astype(np.uint8))
        return folded_bytes[:, :-1] << 8 | folded_bytes[:, 1:]

    query_bigram_mask = np.zeros(1 << 16, np.uint8)
    query_bigram_mask[encode_bigrams(_to_code_points(np.array([query])))] = 1
    overlaps = np.empty(len(labels), np.float32)
    for row_slice, code_points in _iter_code_point_batches(labels):
        match_counts = query_bigram_mask.take(encode_bigrams(code_points)).sum(axis=1)
        overlaps[row_slice] = match_counts / (len(query) + np.count_nonzero(code_points, axis=1) + 1)
    return overlaps
