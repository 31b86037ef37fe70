"""Exact search of a block of gallery rows, with an int8 prefilter that rules out most pairs before they are scored."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from bigface.caching import cached_property
from bigface.linalg.blocks import Array, iter_slices
from bigface.search.index import SearchIndex, SearchStep
from bigface.search.metrics import Metric
from bigface.search.prefilter import GROUP_ROWS, MAX_DIMENSION, Int8Prefilter, QuantizedQueries
from bigface.search.top_k import TILE_SIDE, TopKAccumulator

PROBE_BATCH_SIZE = 512

# The cost of scoring one pair by itself, measured in pairs ranked by a matrix product, and in rows prepared for one.
_RANKED_PAIRS_PER_SCORE = 128
_PREPARED_ROWS_PER_SCORE = 2
# Scoring up to this many pairs directly is faster than setting up a matrix product.
_MAX_DIRECT_PAIR_COUNT = 512
_RANKING_BATCH_SIZE = 2 * TILE_SIDE


@dataclass(eq=False)
class FlatIndex(SearchIndex[Metric]):
    """An exact index. The prefilter discards pairs that cannot beat the current matches, and the others are scored."""

    prefilter: Int8Prefilter | None
    """None if the block has too few rows to benefit, or too many dimensions."""

    @classmethod
    def build_index(cls, block: Array, label_keys: Array, metric: Metric) -> Self:
        can_prefilter = len(block) > GROUP_ROWS and block.shape[1] <= MAX_DIMENSION
        prefilter = Int8Prefilter(metric.to_points(block)) if can_prefilter else None
        return cls(block, label_keys, metric, prefilter)

    @cached_property
    def identity_count(self) -> int:
        return len(np.unique(self.label_keys))

    def iter_search_steps(
        self, matches: TopKAccumulator, row_offset: int = 0, searched_row_count: int = 0
    ) -> Iterator[SearchStep]:
        """Yield one step for each batch of probes and range of rows.

        The first matches are poor and prune little, so the ranges start short and grow geometrically. They grow faster
        for fewer probes.
        """
        probe_count, top = matches.scores.shape
        growth_factor = max(1, 160 // (probe_count * top))
        # Until the matches are a small fraction of the searched rows, nearly every group has a row that passes.
        min_row_count = GROUP_ROWS * (top if probe_count > 2 else 1)
        start = 0
        while start < len(self.block):
            row_count = max(min_row_count, growth_factor * (searched_row_count + start) // GROUP_ROWS * GROUP_ROWS)
            row_slice = slice(start, min(start + row_count, len(self.block)))
            for probe_slice in iter_slices(probe_count, PROBE_BATCH_SIZE):
                yield partial(self._search_range, matches, row_offset, probe_slice, row_slice)
            start = row_slice.stop

    def _search_range(self, matches: TopKAccumulator, row_offset: int, probe_slice: slice, row_slice: slice) -> None:
        """Search the rows at ``row_slice`` of the prefilter's order for the probes at ``probe_slice``."""
        worst_scores = matches.scores[probe_slice, -1].copy()
        probe_count = len(worst_scores)
        # If the matched identities have a large fraction of the rows, many of their other rows pass the prefilter.
        has_large_identities = matches.distinct and probe_count > 8 and self.identity_count < 32 * (matches.top - 1)
        if self.prefilter is None or has_large_identities or np.isneginf(worst_scores).all():
            self._search_unfiltered(matches, row_offset, probe_slice, row_slice)
            return

        queries = QuantizedQueries(self.prefilter, self.metric.to_points(matches.probes[probe_slice].astype(float)))
        squared_radii = self.metric.compute_squared_radius(worst_scores)
        # Even an exact filter passes the pairs that beat the matches among the rows searched so far.
        max_pass_rate = 1 / _RANKED_PAIRS_PER_SCORE + 4 * matches.top / max(GROUP_ROWS, row_offset + row_slice.start)
        max_pending_count = 16 * probe_count * matches.top + 4096
        # A pair is encoded as its row's position in the prefilter's order, times probe_count, plus its probe's index.
        pending_pairs = []
        pending_count = 0
        unfiltered_stop = 0
        for tile_slice, candidate_mask in queries.iter_candidate_masks(squared_radii, row_slice):
            start = max(tile_slice.start, unfiltered_stop)
            pairs = start * probe_count + np.flatnonzero(candidate_mask[start - tile_slice.start :])
            if len(pairs) > max_pass_rate * candidate_mask.size + len(candidate_mask) / _PREPARED_ROWS_PER_SCORE:
                unfiltered_stop = max(tile_slice.stop, min(start + _RANKING_BATCH_SIZE, row_slice.stop))
                self._search_unfiltered(matches, row_offset, probe_slice, slice(start, unfiltered_stop))
            elif len(pairs):
                pending_pairs.append(pairs)
                pending_count += len(pairs)
            if pending_count > max_pending_count or (pending_count and tile_slice.stop == row_slice.stop):
                positions, probe_indices = np.divmod(np.concatenate(pending_pairs), probe_count)
                row_indices = self.prefilter.order[positions]
                self.score_candidates(matches, row_offset, probe_indices + probe_slice.start, row_indices)
                pending_pairs = []
                pending_count = 0

    def _search_unfiltered(
        self, matches: TopKAccumulator, row_offset: int, probe_slice: slice, row_slice: slice
    ) -> None:
        """Search the same pairs as `_search_range` without the prefilter, for when too many of them would pass it."""
        if self.prefilter is None:
            row_indices = np.arange(row_slice.start, row_slice.stop)
        else:
            row_indices = np.sort(self.prefilter.order[row_slice])
        probe_indices = np.arange(probe_slice.start, probe_slice.stop)
        if len(probe_indices) * len(row_indices) <= _MAX_DIRECT_PAIR_COUNT:
            all_pairs = probe_indices.repeat(len(row_indices)), np.tile(row_indices, len(probe_indices))
            self.score_candidates(matches, row_offset, *all_pairs)
            return
        for batch_slice in iter_slices(len(row_indices), _RANKING_BATCH_SIZE):
            batch_indices = row_indices[batch_slice]
            label_keys = self.label_keys[batch_indices]
            probe_indices, positions = matches.select_candidates(probe_slice, self.block[batch_indices], label_keys)
            self.score_candidates(matches, row_offset, probe_indices, batch_indices[positions])

    def score_candidates(
        self, matches: TopKAccumulator, row_offset: int, probe_indices: Array, row_indices: Array
    ) -> None:
        """Score each pair of a probe and a row of the block, and merge the pairs into ``matches``."""
        scores = matches.score_pairs(probe_indices, self.block, row_indices)
        gallery_indices = row_indices.astype(np.int64) + row_offset
        matches.merge_candidates(probe_indices, self.label_keys[row_indices], scores, gallery_indices)


def search_single_probe(
    indexes: Sequence[FlatIndex],
    row_offsets: Sequence[int],
    matches: TopKAccumulator,
    run_for_each: Callable[[Callable, Sequence], None],
) -> bool:
    """Search all ``indexes`` for the only probe of ``matches`` in one step, and return whether that was possible.

    One probe's int8 products all fit in memory, and the overhead of each step would dominate its search. If too many
    rows pass the prefilters, ``matches`` is unchanged and the result is False. ``run_for_each(function, items)`` calls
    the function on each item, possibly on several threads.
    """
    metric = indexes[0].metric
    point = metric.to_points(matches.probes.astype(float))
    queries = {index: QuantizedQueries(index.prefilter, point) for index in indexes if index.prefilter}
    if not queries:
        return False
    products: dict[FlatIndex, Array] = {}

    def compute_products(index: FlatIndex) -> None:
        products[index] = queries[index].compute_products()

    run_for_each(compute_products, list(queries))

    # The best matches among any subset of the rows give a radius that contains the true matches.
    largest_index = max(queries, key=lambda index: len(index.block))
    seed_indices = _select_seed_rows(queries[largest_index].prefilter, products[largest_index])
    seed_matches = TopKAccumulator(matches.probes, metric, matches.top, matches.distinct, matches.excluded_keys)
    largest_index.score_candidates(seed_matches, 0, np.zeros(len(seed_indices), int), seed_indices)
    squared_radius = metric.compute_squared_radius(seed_matches.scores[:, -1])

    candidates = []
    row_indices: Array
    for index, row_offset in zip(indexes, row_offsets, strict=True):
        if index.prefilter:
            candidate_mask = products[index] >= queries[index].compute_product_bounds(squared_radius)
            row_indices = index.prefilter.order[np.flatnonzero(candidate_mask.ravel()[: len(index.block)])]
        else:
            row_indices = np.arange(len(index.block))
        if len(row_indices) > GROUP_ROWS + len(index.block) / 16:
            return False
        candidates.append((index.block[row_indices], index.label_keys[row_indices], row_indices + np.int64(row_offset)))
    block, label_keys, gallery_indices = map(np.concatenate, zip(*candidates, strict=True))
    probe_indices = np.zeros(len(block), int)
    scores = matches.score_pairs(probe_indices, block, np.arange(len(block)))
    matches.merge_candidates(probe_indices, label_keys, scores, gallery_indices)
    return True


def _select_seed_rows(prefilter: Int8Prefilter, products: Array) -> Array:
    """Return the index of the row with the largest of one probe's ``products`` in each of about 100 or more ranges.

    These rows include nearly all of the best matches.
    """
    range_length = min(GROUP_ROWS, 1 << (len(prefilter) // 128).bit_length())
    starts = np.arange(0, len(prefilter), range_length)
    positions = starts + products.reshape(-1, range_length)[: len(starts)].argmax(axis=1)
    return prefilter.order[np.minimum(positions, len(prefilter) - 1)]


class IndexedTopKAccumulator(TopKAccumulator):
    """An accumulator that indexes each block before its only search, which is faster if there are many probes."""

    metric: Metric

    def add(self, block: Array, label_keys: Array, row_indices: Array) -> None:
        index = FlatIndex.build_index(block, label_keys, self.metric)
        has_empty_ranks = np.isneginf(self.scores[:, -1]).any()
        searched_row_count = 0 if has_empty_ranks else len(block)
        for run_step in index.iter_search_steps(self, row_indices[0], searched_row_count):
            run_step()
