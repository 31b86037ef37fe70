"""Groups of near-duplicate rows within each label: bursts, video frames, re-encodings and copies.

Distances are correlation distances, as fractions of the mean distance between rows of different labels, so one rule
serves every kind of feature. The candidates are each label's single-linkage clusters. The size of a cluster is the
geometric mean of its longest link and its diameter, so a long chain of video frames needs shorter links than a burst.
A cluster is a group if it is small enough for its separation from the label's other rows. Similar but distinct images
occasionally pass a loose limit, and a set of bursts does so throughout, so that limit applies only where it joins many
rows, and a strict one elsewhere.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bigface.linalg.blocks import Array, Block, iter_slices, iter_tile_slices, to_dense
from bigface.linalg.norms import normalize_rows

MAX_SKETCH_WIDTH = 512
WORKING_BYTES = 24 << 20
"""Peak memory of `group_near_duplicates` beyond its sketch and a few integers for each row."""

# A cluster may have this size whatever its separation, which is its distance to the next row over its longest link.
_TINY_SIZE = 0.015
# Pairs of a maximum size and the minimum separation that it requires.
_STRICT_LIMIT = (0.05, 4.0)
_LOOSE_LIMIT = (0.12, 1.8)
# Of the links that connect each label's rows, the loose limit joins up to 36% in ORL and PIE.
_MIN_LOOSE_LINK_FRACTION = 0.45
# One label is weaker evidence than the whole set, and needs this many links and this fraction by itself.
_MIN_LABEL_LINK_COUNT = 15
_MIN_LABEL_LINK_FRACTION = 0.75
# Among bursts, a link of up to this multiple of their median link joins too, which reconnects long chains of frames.
_MAX_LINK_RATIO = 4
_COPY_DISTANCE = 0.002
# Each is less than the loose separation times the one before, so every cluster that passes appears at one of them.
_LINK_THRESHOLDS = np.geomspace(_COPY_DISTANCE, _LOOSE_LIMIT[0], 9)
# With fewer features, distinct rows are close by chance, so only identical rows are grouped.
_MIN_FEATURE_COUNT = 16
# Rows of one label that are compared pairwise. Larger labels are partitioned three times.
_MAX_BLOCK_ROWS = 768
_MAX_PIVOT_COUNT = 2048


class _Links(NamedTuple):
    """The k links of the minimum spanning trees that are short enough to join near-duplicates."""

    row_pairs: Array
    """The indices of the two rows that each link joins, of shape (k, 2)."""
    lengths: Array
    strict_mask: Array
    """Whether each link lies within a cluster that passes the strict limit."""
    loose_mask: Array
    """Whether each link lies within a cluster that passes the loose limit."""


def group_near_duplicates(features: Array, label_indices: Array) -> Array:
    """Assign one group index to each set of near-duplicate rows, and one to each other row.

    Parameters
    ----------
    features : array of shape (n, d)
        Descriptors, embeddings, gradient features or pixels. Pass two labels or more where possible: with only one,
        there is no reference distance by which to recognize that all its rows are one burst.
    label_indices : integer array of shape (n,)

    Returns
    -------
    integer array of shape (n,)
        Consecutive indices from 0, in order of each group's first row. No group spans two labels.
    """
    return group_sketches(sketch_rows(features), label_indices)


def sketch_rows(block: Block) -> Array:
    """Return rows of at most ``MAX_SKETCH_WIDTH`` columns that preserve correlation distances."""
    row_count, feature_count = block.shape
    if feature_count < _MIN_FEATURE_COUNT:
        return to_dense(block).astype(np.float32)
    sketches = np.empty((row_count, min(feature_count, MAX_SKETCH_WIDTH)), np.float32)
    signs = np.random.default_rng(0).choice([-1.0, 1.0], feature_count)
    for row_slice in iter_tile_slices(row_count, 4 * feature_count):
        rows = np.nan_to_num(to_dense(block[row_slice]).astype(np.float64), copy=False, posinf=0, neginf=0)
        rows -= rows.mean(axis=1, keepdims=True)
        if feature_count > MAX_SKETCH_WIDTH:
            # A count sketch, which takes one operation for each value.
            rows = np.pad(rows * signs, ((0, 0), (0, -feature_count % MAX_SKETCH_WIDTH)))
            rows = rows.reshape(len(rows), -1, MAX_SKETCH_WIDTH).sum(axis=1)
        sketches[row_slice] = normalize_rows(rows)
    return sketches


def group_sketches(sketches: Array, label_indices: Array) -> Array:
    """Return the result of `group_near_duplicates` for rows that `sketch_rows` has already reduced."""
    _, label_indices, row_counts = np.unique(label_indices, return_inverse=True, return_counts=True)
    if row_counts.max(initial=0) < 2:
        return np.arange(len(sketches))
    if sketches.shape[1] < _MIN_FEATURE_COUNT:
        keys = np.column_stack([label_indices, sketches])
        _, first_rows, inverse = np.unique(keys, axis=0, return_index=True, return_inverse=True)
        return np.unique(first_rows[inverse], return_inverse=True)[1]

    center, reference_distance = _compute_reference(sketches, label_indices, row_counts)
    link_parts = []
    spread_parts = []
    for blocks in _iter_block_batches(sketches, label_indices, row_counts):
        distances = _compute_distances(sketches[blocks] - center) / reference_distance
        link_parts.append(_find_group_links(blocks, distances))
        spread_parts.append(np.quantile(distances[:, 0, 1:], 0.75, axis=1))
    links = _Links(*map(np.concatenate, zip(*link_parts, strict=True)))
    if _is_ordinary_variation(links.lengths[links.loose_mask], np.concatenate(spread_parts), sketches.shape[1]):
        return _find_components(len(sketches), links.row_pairs[links.lengths <= _COPY_DISTANCE])
    return _find_components(len(sketches), links.row_pairs[_select_links(links, label_indices, row_counts)])


def _select_links(links: _Links, label_indices: Array, row_counts: Array) -> Array:
    """Return the mask of the links that join near-duplicates."""
    loose_groups = _find_components(len(label_indices), links.row_pairs[links.loose_mask])
    joined_counts = row_counts - np.bincount(label_indices[np.unique(loose_groups, return_index=True)[1]])
    link_counts = row_counts - 1
    has_bursts = joined_counts >= np.maximum(_MIN_LABEL_LINK_COUNT, _MIN_LABEL_LINK_FRACTION * link_counts)
    has_bursts |= joined_counts.sum() >= _MIN_LOOSE_LINK_FRACTION * link_counts.sum()
    if not has_bursts.any():
        return links.strict_mask
    eligible_mask = has_bursts[label_indices[links.row_pairs[:, 0]]]
    max_length = _MAX_LINK_RATIO * np.median(links.lengths[eligible_mask & links.loose_mask])
    return links.strict_mask | eligible_mask & (links.loose_mask | (links.lengths <= max_length))


def _is_ordinary_variation(link_lengths: Array, label_spreads: Array, feature_count: int) -> bool:
    """Return whether the links only show that each label is a tight cluster of independent draws.

    Then most labels extend little beyond one link, and links vary no more than isotropic noise makes them.
    The images of real bursts differ by uneven amounts.
    """
    link_lengths = link_lengths[link_lengths > _COPY_DISTANCE / 10]
    if len(link_lengths) < 2 or np.median(label_spreads) > 3 * np.median(link_lengths):
        return False
    return bool(np.log(link_lengths).std() < 2.5 / np.sqrt(feature_count))


def _compute_reference(sketches: Array, label_indices: Array, row_counts: Array) -> tuple[Array, float]:
    """Return the mean row, and the mean distance between rows of different labels, with labels weighted equally."""
    label_count = len(row_counts)
    order = np.argsort(label_indices, kind="stable")
    total = np.zeros(sketches.shape[1])
    pending_sum = np.zeros(sketches.shape[1])
    row_squares = 0.0
    mean_squares = 0.0
    for row_slice in iter_tile_slices(len(order), 4 * sketches.shape[1]):
        labels = label_indices[order[row_slice]]
        rows = sketches[order[row_slice]].astype(np.float64)
        row_squares += float(np.einsum("ij,ij->i", rows, rows) @ (1 / row_counts[labels]))
        starts = np.flatnonzero(np.diff(labels, prepend=-1))
        means = np.add.reduceat(rows, starts) / row_counts[labels[starts], None]
        total += means.sum(axis=0)
        means[0] += pending_sum
        # The last label's rows may continue in the next tile.
        is_complete = row_slice.stop == len(order) or label_indices[order[row_slice.stop]] != labels[-1]
        pending_sum = np.zeros_like(total) if is_complete else means[-1]
        mean_squares += np.square(means if is_complete else means[:-1]).sum()
    if label_count == 1:
        # Images of different identities are about three times as far apart as images of one.
        distance: float | Array = 3 * (row_squares - mean_squares)
    else:
        distance = row_squares / label_count - (total @ total - mean_squares) / (label_count * (label_count - 1))
    return (total / label_count).astype(np.float32), max(float(distance), 1e-9)


def _iter_block_batches(sketches: Array, label_indices: Array, row_counts: Array) -> Iterator[Array]:
    """Yield matrices of row indices. Each matrix row is a block: rows of one label that are compared pairwise."""
    order = np.argsort(label_indices, kind="stable")
    starts = np.cumsum(row_counts) - row_counts
    for row_count in np.unique(row_counts[row_counts > 1]):
        label_starts = starts[row_counts == row_count]
        for label_slice in iter_tile_slices(len(label_starts), 2 * row_count * max(row_count, sketches.shape[1])):
            blocks = order[label_starts[label_slice, None] + np.arange(row_count)]
            if row_count <= _MAX_BLOCK_ROWS:
                yield blocks
            else:
                for row_indices in blocks:
                    yield from _iter_large_label_blocks(sketches, row_indices)


def _iter_large_label_blocks(sketches: Array, row_indices: Array) -> Iterator[Array]:
    """Partition ``row_indices`` in stored order, which suits video frames, and twice by the nearest random pivot."""
    row_count = len(row_indices)
    pivot_count = min(_MAX_PIVOT_COUNT, 8 * row_count // _MAX_BLOCK_ROWS)
    orders = [row_indices]
    random = np.random.default_rng(0)
    for _ in range(2):
        pivots = sketches[random.choice(row_indices, pivot_count, replace=False)]
        row_slices = iter_tile_slices(row_count, max(pivots.shape))
        nearest_pivots = [(sketches[row_indices[row_slice]] @ pivots.T).argmax(axis=1) for row_slice in row_slices]
        orders.append(row_indices[np.argsort(np.concatenate(nearest_pivots), kind="stable")])
    for order in orders:
        # Blocks overlap, so that a chain continues from one into the next.
        for row_slice in iter_slices(row_count, _MAX_BLOCK_ROWS * 7 // 8):
            start = min(row_slice.start, row_count - _MAX_BLOCK_ROWS)
            yield order[None, start : start + _MAX_BLOCK_ROWS]


def _compute_distances(vectors: Array) -> Array:
    """Return half the squared distances, of shape (b, m, m), within each of b blocks of m vectors."""
    products = vectors @ vectors.transpose(0, 2, 1)
    half_squares = np.einsum("bii->bi", products) / 2
    return half_squares[:, :, None] + half_squares[:, None, :] - products


def _find_group_links(blocks: Array, distances: Array) -> _Links:
    """Return the short links within ``blocks`` of row indices, of shape (b, m), given ``distances`` (b, m, m)."""
    has_close_pair = np.count_nonzero(distances <= _LOOSE_LIMIT[0], axis=(1, 2)) > blocks.shape[1]
    if not has_close_pair.any():
        return _Links(np.zeros((0, 2), int), np.zeros(0), np.zeros(0, bool), np.zeros(0, bool))
    blocks = blocks[has_close_pair]
    distances = distances[has_close_pair]
    order, links = _sort_by_linkage(distances)
    distances = distances[np.arange(len(order))[:, None, None], order[:, :, None], order[:, None, :]]
    links = links.ravel()
    strict_mask = links <= _COPY_DISTANCE
    loose_mask = strict_mask.copy()
    for threshold in _LINK_THRESHOLDS:
        start_mask = links > threshold
        starts = np.flatnonzero(start_mask)
        clusters = np.cumsum(start_mask).reshape(order.shape) - 1
        max_distances = distances.max(axis=2, where=clusters[:, :, None] == clusters[:, None, :], initial=0)
        longest_links = np.maximum.reduceat(np.where(start_mask, 0, links), starts)
        sizes = np.sqrt(longest_links * np.maximum.reduceat(max_distances.ravel(), starts))
        gaps = np.minimum(links[starts], np.append(links[starts[1:]], np.inf))
        for link_mask, (max_size, min_separation) in ((strict_mask, _STRICT_LIMIT), (loose_mask, _LOOSE_LIMIT)):
            max_sizes = np.where(gaps >= min_separation * longest_links, max_size, _TINY_SIZE)
            link_mask |= (sizes <= max_sizes)[clusters.ravel()] & ~start_mask
    row_indices = np.take_along_axis(blocks, order, axis=1).ravel()
    short_indices = np.flatnonzero(links <= _LOOSE_LIMIT[0])
    row_pairs = np.column_stack([row_indices[short_indices - 1], row_indices[short_indices]])
    return _Links(row_pairs, links[short_indices], strict_mask[short_indices], loose_mask[short_indices])


def _sort_by_linkage(distances: Array) -> tuple[Array, Array]:
    """Run Prim's algorithm on each block. Return the order of its rows, and the length of the link that adds each.

    In that order every single-linkage cluster is a contiguous run. The first row's link is infinite.
    """
    block_indices = np.arange(len(distances))
    order: Array = np.zeros(distances.shape[:2], int)
    links = np.full(order.shape, np.inf, np.float32)
    tree_distances = links.copy()
    pending_mask = np.ones(order.shape, bool)
    for step in range(1, order.shape[1]):
        added_indices = order[:, step - 1]
        pending_mask[block_indices, added_indices] = False
        tree_distances = np.where(
            pending_mask, np.minimum(tree_distances, distances[block_indices, added_indices]), np.inf
        )
        order[:, step] = tree_distances.argmin(axis=1)
        links[:, step] = tree_distances[block_indices, order[:, step]]
    return order, np.maximum(links, 0)


def _find_components(row_count: int, edges: Array) -> Array:
    """Return the index of each row's connected component, given edges of shape (k, 2)."""
    roots = np.arange(row_count)
    ends = edges
    while np.any(ends[:, 0] != ends[:, 1]):
        np.minimum.at(roots, ends.max(axis=1), ends.min(axis=1))
        parents = roots[roots]
        while not np.array_equal(roots, parents):
            roots = parents
            parents = roots[roots]
        ends = roots[edges]
    return np.unique(roots, return_inverse=True)[1]
