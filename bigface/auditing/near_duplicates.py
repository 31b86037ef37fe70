"""Near-duplicate detection without an all-pairs comparison.

Each embedding gets a random-hyperplane signature (SimHash). Rows that are adjacent in several sort orders of the
signatures are candidates, and their exact cosine decides.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from bigface.execution.executor import Executor
from bigface.execution.lazy_matrix import LazyMatrix
from bigface.linalg.blocks import Array, iter_slices

SIGNATURE_WORD_COUNT = 4
_SIGNATURE_BIT_COUNT = 64 * SIGNATURE_WORD_COUNT
# The cosine distance of near-duplicates is at most this fraction of the typical mated distance, within these bounds.
_RELATIVE_DISTANCE = 0.1
_DISTANCE_BOUNDS = (1e-5, 0.05)
# The number of following rows that each row is compared with, in an order by identity and in a global order.
_IDENTITY_WINDOW_SIZE = 8
_GLOBAL_WINDOW_SIZE = 2


def generate_hyperplanes(dimension: int) -> Array:
    """Return fixed random normals, of shape (dimension, signature bits)."""
    return np.random.default_rng(0).standard_normal((dimension, _SIGNATURE_BIT_COUNT), np.float32)


def compute_signatures(block: Array, hyperplanes: Array) -> Array:
    """Return the sign bits of ``block @ hyperplanes``, as uint64 of shape (n_rows, SIGNATURE_WORD_COUNT).

    The expected fraction of bits in which two signatures differ is the angle between the rows, divided by pi.
    """
    return np.packbits(block @ hyperplanes > 0, axis=1).view(np.uint64)


def find_near_duplicates(
    embeddings: LazyMatrix, signatures: Array, label_indices: Array, mated_cosine: float, executor: Executor
) -> list[tuple[Array, float]]:
    """Return the rows of each group of near-duplicates, and the lowest cosine among the pairs that link the group.

    ``embeddings`` have unit norm, and ``mated_cosine`` is the typical cosine of two images of one identity.
    """
    min_cosine = 1 - np.clip(_RELATIVE_DISTANCE * (1 - mated_cosine), *_DISTANCE_BOUNDS)
    expected_distance = _SIGNATURE_BIT_COUNT * np.arccos(min_cosine) / np.pi
    max_hamming_distance = expected_distance + 3 * np.sqrt(expected_distance) + 1
    pairs = _find_candidate_pairs(signatures, label_indices, max_hamming_distance)
    cosines = _compute_pair_cosines(embeddings, pairs, executor)
    keep_mask = cosines >= min_cosine
    return _group_connected_rows(pairs[keep_mask], cosines[keep_mask]) if keep_mask.any() else []


def _find_candidate_pairs(signatures: Array, label_indices: Array, max_hamming_distance: float) -> Array:
    """Pair each row with the lower-indexed row whose signature is nearest, among its neighbors in the sort orders.

    Return the pairs within ``max_hamming_distance``, of shape (n_pairs, 2).
    """
    nearest_rows = np.zeros(len(label_indices), np.int64)
    min_distances = np.full(len(label_indices), int(max_hamming_distance) + 1, np.int16)
    for order, window_size in _iter_sort_orders(signatures, label_indices):
        sorted_words = [word[order] for word in signatures.T]
        for offset in range(1, min(window_size + 1, len(order))):
            distances: Any = sum(
                np.bitwise_count(word[offset:] ^ word[:-offset]).astype(np.int16) for word in sorted_words
            )
            close_indices = np.flatnonzero(distances <= max_hamming_distance)
            lower_rows, higher_rows = np.sort([order[close_indices], order[close_indices + offset]], axis=0)
            improved_mask = distances[close_indices] < min_distances[higher_rows]
            nearest_rows[higher_rows[improved_mask]] = lower_rows[improved_mask]
            min_distances[higher_rows[improved_mask]] = distances[close_indices][improved_mask]
    paired_rows = np.flatnonzero(min_distances <= max_hamming_distance)
    return np.column_stack([nearest_rows[paired_rows], paired_rows])


def _iter_sort_orders(signatures: Array, label_indices: Array) -> Iterator[tuple[Array, int]]:
    """Yield row orders in which signatures with a long common prefix are adjacent, each with its window size.

    Within one identity there are fewer rows, so a shorter common prefix is sufficient.
    """
    for word in signatures.T:
        yield np.argsort(label_indices.astype(np.uint64) << 32 | word >> 32), _IDENTITY_WINDOW_SIZE
        yield np.argsort(word), _GLOBAL_WINDOW_SIZE
        yield np.argsort(word << 32 | word >> 32), _GLOBAL_WINDOW_SIZE


def _compute_pair_cosines(embeddings: LazyMatrix, pairs: Array, executor: Executor) -> Array:
    """Return the cosine of each of ``pairs``, which are row indices of shape (n_pairs, 2)."""
    cosines = np.empty(len(pairs))
    batch_size = max(1, int(executor.budget.cache_bytes // (16 * embeddings.feature_count)))
    for pair_slice in iter_slices(len(pairs), batch_size):
        row_indices, inverse = np.unique(pairs[pair_slice], return_inverse=True)
        selected_matrix = embeddings.take_rows(row_indices)
        first, second = executor.load_array(selected_matrix, "Comparing copies")[inverse.reshape(-1, 2).T]
        cosines[pair_slice] = np.einsum("ij,ij->i", first, second)
    return cosines


def _group_connected_rows(pairs: Array, cosines: Array) -> list[tuple[Array, float]]:
    """Return the rows and the lowest of ``cosines`` for each connected component of the graph with edges ``pairs``."""
    from scipy import sparse
    from scipy.sparse.csgraph import connected_components

    row_indices, inverse = np.unique(pairs, return_inverse=True)
    edges = inverse.reshape(-1, 2).T
    adjacency = sparse.coo_array((np.ones(len(pairs)), edges), (len(row_indices), len(row_indices)))
    group_count, group_indices = connected_components(adjacency, directed=False)
    min_cosines = np.ones(group_count)
    np.minimum.at(min_cosines, group_indices[edges[0]], cosines)
    group_ends = np.cumsum(np.bincount(group_indices))
    groups = np.split(row_indices[np.argsort(group_indices, kind="stable")], group_ends[:-1])
    return list(zip(groups, min_cosines.tolist(), strict=True))
