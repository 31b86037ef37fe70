"""Accumulation of each probe's k best matches over the blocks of a gallery."""

import threading
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from bigface.linalg.accumulators import AccumulatorState
from bigface.linalg.blocks import Array, iter_slices, iter_tile_slices
from bigface.search.metrics import Similarity

TILE_SIDE = 1024
"""Matrix products are fastest for about this many probes and this many rows."""


class SearchResult(NamedTuple):
    """Arrays of shape (probe_count, top), best match first. If there are too few matches, the last ranks are empty."""

    label_keys: Array
    scores: Array
    """The score of each match, or -inf at an empty rank."""
    row_indices: Array
    """The index of each matching row within the whole gallery, or -1 at an empty rank."""


_EMPTY_RANK_VALUES = -1, -np.inf, -1


class TopKAccumulator:
    """The ``top`` best identities for each probe, each at its best row. Without ``distinct``, the ``top`` best rows.

    ``label_keys``, ``scores`` and ``rows`` are as in `SearchResult`. Of equal scores, the lower row index ranks first.
    ``excluded_keys`` gives, for each probe, the label key of an identity that it must not match.
    """

    def __init__(
        self, probes: Array, metric: Similarity, top: int, distinct: bool = True, excluded_keys: Array | None = None
    ) -> None:
        self.probes = probes
        self.metric = metric
        self.top = top
        self.distinct = distinct
        self.excluded_keys = excluded_keys
        self.label_keys, self.scores, self.row_indices = _create_empty_result(len(probes), top)
        self._lock = threading.Lock()

    def add(self, block: Array, label_keys: Array, row_indices: Array) -> None:
        """Search ``block`` exhaustively. ``row_indices`` gives the index of each of its rows within the gallery."""
        probe_indices, block_indices = self.select_candidates(slice(0, len(self.probes)), block, label_keys)
        scores = self.score_pairs(probe_indices, block, block_indices)
        self.merge_candidates(probe_indices, label_keys[block_indices], scores, row_indices[block_indices])

    def get_result(self) -> SearchResult:
        return SearchResult(self.label_keys, self.scores, self.row_indices)

    def get_state(self) -> AccumulatorState:
        return {"codes": self.label_keys, "scores": self.scores, "rows": self.row_indices}

    def merge(self, state: AccumulatorState) -> Self:
        probe_indices = np.repeat(np.arange(len(self.scores)), self.top)
        self.merge_candidates(probe_indices, state["codes"].ravel(), state["scores"].ravel(), state["rows"].ravel())
        return self

    def select_candidates(self, probe_slice: slice, block: Array, label_keys: Array) -> tuple[Array, Array]:
        """Return the probe indices and ``block`` indices of the pairs that may beat their probe's worst match.

        A probe gets at most ``top`` pairs. After the first blocks few probes have any, so a block costs little more
        than one matrix product and one argmax.
        """
        # After sorting, the rows of one identity are a short range of columns, which is cheap to mask.
        is_sorted_by_label = self.distinct or self.excluded_keys is not None
        order = np.argsort(label_keys, kind="stable") if is_sorted_by_label else np.arange(len(label_keys))
        sorted_keys = label_keys[order]
        operands = self.metric.build_operands(self.probes[probe_slice], block[order])
        mask_groups = _make_group_masker(sorted_keys if self.distinct else np.arange(len(order)))
        min_products = self.metric.to_inner_products(self.scores[probe_slice, -1]) - operands.offsets
        # The margin admits ties, since a row that ties with the worst match may still rank before it.
        min_products -= 16 * np.finfo(operands.rows.dtype).eps * (np.abs(min_products) + np.abs(operands.offsets))

        batch_size = max(1, min(len(min_products), TILE_SIDE**2 // len(block)))
        buffer = np.empty((batch_size, len(block)), np.result_type(operands.probes, operands.rows))
        candidates = [(np.zeros(0, int), np.zeros(0, int))]
        for batch_slice in iter_slices(len(min_products), batch_size):
            active_indices = np.arange(batch_slice.start, batch_slice.stop)
            products = np.matmul(operands.probes[batch_slice], operands.rows.T, out=buffer[: len(active_indices)])
            if self.excluded_keys is not None:
                mask_label_columns(products, sorted_keys, self.excluded_keys[probe_slice][batch_slice])
            for _ in range(self.top):
                columns = products.argmax(axis=1)
                max_products = products[np.arange(len(columns)), columns]
                improved_indices = np.flatnonzero(max_products > min_products[active_indices])
                if not len(improved_indices):
                    break
                if len(improved_indices) < len(active_indices):
                    active_indices = active_indices[improved_indices]
                    columns = columns[improved_indices]
                    products = products[improved_indices]
                candidates.append((active_indices, columns))
                mask_groups(products, columns)
        probe_indices, columns = map(np.concatenate, zip(*candidates, strict=True))
        return probe_indices + probe_slice.start, order[columns]

    def score_pairs(self, probe_indices: Array, block: Array, block_indices: Array) -> Array:
        """Return the float64 score of each pair of a probe and a row of ``block``.

        A matrix product is accurate enough only to rank pairs, because of cancellation at small distances.
        """
        scores = np.empty(len(probe_indices))
        for pair_slice in iter_tile_slices(len(probe_indices), 32 * block.shape[1]):
            probes = self.probes.take(probe_indices[pair_slice], axis=0)
            scores[pair_slice] = self.metric.score_pairs(probes, block[block_indices[pair_slice]])
        return scores

    def merge_candidates(self, probe_indices: Array, label_keys: Array, scores: Array, row_indices: Array) -> None:
        """Merge scored pairs into the matches, ignoring those whose row index is negative. This is thread-safe."""
        keep_mask = (scores >= self.scores[probe_indices, -1]) & (row_indices >= 0)
        if self.excluded_keys is not None:
            keep_mask &= label_keys != self.excluded_keys[probe_indices]
        pair_indices = np.flatnonzero(keep_mask)
        if not len(pair_indices):
            return
        pair_indices = pair_indices[probe_indices[pair_indices].argsort(kind="stable")]
        probe_indices = probe_indices[pair_indices]

        # Each updated probe has one row in a table: its current matches, followed by its candidates.
        rank_within_probe = np.arange(len(probe_indices)) - probe_indices.searchsorted(probe_indices)
        first_mask = rank_within_probe == 0
        updated_indices = probe_indices[first_mask]
        candidate_entries = first_mask.cumsum() - 1, self.top + rank_within_probe
        table = _create_empty_result(len(updated_indices), self.top + 1 + rank_within_probe.max())
        candidates = label_keys, scores, row_indices
        with self._lock:
            for table_values, current_values, new_values in zip(table, self.get_result(), candidates, strict=True):
                table_values[:, : self.top] = current_values[updated_indices]
                table_values[candidate_entries] = new_values[pair_indices]
            best_matches = _select_best_matches(table, self.top, self.distinct)
            self.label_keys[updated_indices] = best_matches.label_keys
            self.scores[updated_indices] = best_matches.scores
            self.row_indices[updated_indices] = best_matches.row_indices

    def merge_one_per_probe(self, probe_indices: Array, label_keys: Array, scores: Array, row_indices: Array) -> None:
        """Merge scored pairs whose ``probe_indices`` are unique. An excluded pair must have the score -inf."""
        if self.top > 1:
            self.merge_candidates(probe_indices, label_keys, scores, np.where(scores > -np.inf, row_indices, -1))
            return
        # With one match and one candidate for each probe, a comparison replaces the sort.
        with self._lock:
            best_scores = self.scores[:, 0][probe_indices]
            pair_indices = np.flatnonzero(scores >= best_scores)
            is_higher = scores[pair_indices] > best_scores[pair_indices]
            is_earlier = row_indices[pair_indices] < self.row_indices[probe_indices[pair_indices], 0]
            pair_indices = pair_indices[is_higher | is_earlier]
            updated_indices = probe_indices[pair_indices]
            self.label_keys[updated_indices, 0] = label_keys[pair_indices]
            self.scores[updated_indices, 0] = scores[pair_indices]
            self.row_indices[updated_indices, 0] = row_indices[pair_indices]


def mask_label_columns(products: Array, sorted_keys: Array, masked_keys: Array) -> None:
    """Set ``products[i, j]`` to -inf wherever ``sorted_keys[j]`` equals ``masked_keys[i]``."""
    starts = sorted_keys.searchsorted(masked_keys)
    probe_indices = np.flatnonzero(sorted_keys.take(starts, mode="clip") == masked_keys)
    starts = starts[probe_indices]
    column_counts = sorted_keys.searchsorted(masked_keys[probe_indices], side="right") - starts
    offsets = np.minimum(np.arange(column_counts.max(initial=0)), column_counts[:, None] - 1)
    products[probe_indices[:, None], starts[:, None] + offsets] = -np.inf


def _create_empty_result(probe_count: int, rank_count: int) -> SearchResult:
    return SearchResult(*(np.full((probe_count, rank_count), value) for value in _EMPTY_RANK_VALUES))


def _select_best_matches(table: SearchResult, top: int, distinct: bool) -> SearchResult:
    """Return the ``top`` best entries in each row of an unsorted ``table``, which may be modified."""
    label_keys, scores, rows = table
    table_rows = np.arange(len(label_keys))[:, None]
    order = np.lexsort((rows, -scores))
    if distinct:
        label_order = order[table_rows, label_keys[table_rows, order].argsort(axis=1, kind="stable")]
        sorted_keys = label_keys[table_rows, label_order]
        duplicate_mask = (sorted_keys[:, 1:] == sorted_keys[:, :-1]) & (rows[table_rows, label_order[:, 1:]] >= 0)
        probe_indices, previous_columns = np.nonzero(duplicate_mask)
        if len(probe_indices):
            duplicates = probe_indices, label_order[probe_indices, previous_columns + 1]
            label_keys[duplicates], scores[duplicates], rows[duplicates] = _EMPTY_RANK_VALUES
            empty_mask = rows[table_rows, order] < 0
            order = order[table_rows, empty_mask.argsort(axis=1, kind="stable")]
    best_entries = table_rows, order[:, :top]
    return SearchResult(label_keys[best_entries], scores[best_entries], rows[best_entries])


def _make_group_masker(sorted_groups: Array) -> Callable[[Array, Array], None]:
    """Return a function of ``(products, columns)`` that sets row i to -inf throughout the group of ``columns[i]``.

    ``sorted_groups`` gives the group of each column of the products.
    """
    first_columns = np.searchsorted(sorted_groups, sorted_groups)
    last_columns = np.searchsorted(sorted_groups, sorted_groups, side="right") - 1
    offsets = np.arange((last_columns - first_columns).max() + 1)

    def mask_by_index(products: Array, columns: Array) -> None:
        group_columns = np.minimum(first_columns[columns, None] + offsets, last_columns[columns, None])
        products[np.arange(len(products))[:, None], group_columns] = -np.inf

    def mask_by_comparison(products: Array, columns: Array) -> None:
        np.copyto(products, -np.inf, where=sorted_groups[columns, None] == sorted_groups)

    return mask_by_index if len(offsets) < len(sorted_groups) / 16 else mask_by_comparison
