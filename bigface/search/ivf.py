"""Approximate search with an inverted-file (IVF) index.

Spherical k-means partitions the rows into inverted lists, and a probe is compared only with the rows in the lists of
its nearest centroids. The rows are not compressed, so this is the variant known as IVF-Flat. Beyond the rows and the
probes, a search holds one integer for each pair of a probe and a list that it visits, and one tile of products.

References
----------
J. Sivic and A. Zisserman, "Video Google: A Text Retrieval Approach to Object Matching in Videos", ICCV 2003.
H. Jégou, M. Douze and C. Schmid, "Product Quantization for Nearest Neighbor Search", IEEE TPAMI 33(1), 2011.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Self

import numpy as np

from bigface.linalg.blocks import Array, iter_slices
from bigface.linalg.norms import normalize_rows
from bigface.search.index import SearchIndex, SearchStep
from bigface.search.metrics import INNER_PRODUCT, Similarity
from bigface.search.top_k import TopKAccumulator, mask_label_columns

MAX_EXHAUSTIVE_PAIR_COUNT = 10**9
"""`find_nearest_identities` is exact for up to this many pairs of a probe and an identity."""

# The number of lists that each probe searches, known as nprobe.
_VISITED_LIST_COUNT = 48
_TRAINING_ROWS_PER_LIST = 16
_KMEANS_ITERATION_COUNT = 3
_TILE_SIDE = 2048
_MAX_BATCH_SIZE = 8 * _TILE_SIDE


@dataclass(eq=False)
class InvertedFileIndex(SearchIndex[Similarity]):
    """An approximate index. Lists are assigned by angle, so recall is best for the cosine and the inner product.

    Scores come from matrix products, and have the precision of the dtype of the rows.
    """

    centroids: Array
    """Unit vectors, of shape (list_count, d)."""
    inverted_lists: list[Array]
    """For each centroid, the ascending indices of the rows that are nearest to it."""

    @classmethod
    def build_index(cls, block: Array, label_keys: Array, metric: Similarity, list_count: int | None = None) -> Self:
        """Partition the rows of ``block`` into ``list_count`` lists. With one list, searches are exhaustive.

        With the default ``list_count``, selecting a probe's lists costs as much as searching them.
        """
        if list_count is None:
            list_count = math.isqrt(_VISITED_LIST_COUNT * len(block))
        list_count = min(list_count, len(block))
        if list_count <= 1:
            return cls(block, label_keys, metric, np.zeros((1, block.shape[1])), [np.arange(len(block))])
        centroids = _fit_centroids(block, list_count)
        return cls(block, label_keys, metric, centroids, _assign_to_lists(block, centroids, lists_per_row=1))

    def iter_search_steps(
        self, matches: TopKAccumulator, row_offset: int = 0, searched_row_count: int = 0
    ) -> Iterator[SearchStep]:
        """Yield one step for each batch of a list's rows and batch of the probes that visit that list."""
        probes_by_list = _assign_to_lists(matches.probes, self.centroids, _VISITED_LIST_COUNT)
        for probe_indices, row_indices in zip(probes_by_list, self.inverted_lists, strict=True):
            probe_slices = iter_slices(len(probe_indices), _MAX_BATCH_SIZE)
            row_slices = iter_slices(len(row_indices), _MAX_BATCH_SIZE)
            for probe_slice, row_slice in product(probe_slices, row_slices):
                yield partial(
                    self._search_rows, matches, row_offset, probe_indices[probe_slice], row_indices[row_slice]
                )

    def _search_rows(self, matches: TopKAccumulator, row_offset: int, probe_indices: Array, row_indices: Array) -> None:
        """Compare the probes at ``probe_indices`` with the rows at ``row_indices``, and merge the best pairs."""
        row_indices = row_indices[np.argsort(self.label_keys[row_indices], kind="stable")]
        sorted_keys = self.label_keys[row_indices]
        gallery_indices = row_indices.astype(np.int64) + row_offset
        operands = self.metric.build_operands(matches.probes[probe_indices], self.block[row_indices])
        for tile_slice, products in _iter_product_tiles(operands.probes, operands.rows):
            tile_probe_indices = probe_indices[tile_slice]
            tile_rows = np.arange(len(products))
            if matches.excluded_keys is not None:
                mask_label_columns(products, sorted_keys, matches.excluded_keys[tile_probe_indices])
            for rank in range(1, matches.top + 1):
                columns = products.argmax(axis=1)
                scores = self.metric.to_scores(products[tile_rows, columns] + operands.offsets[tile_slice])
                matches.merge_one_per_probe(tile_probe_indices, sorted_keys[columns], scores, gallery_indices[columns])
                if rank == matches.top:
                    break
                if matches.distinct:
                    mask_label_columns(products, sorted_keys, sorted_keys[columns])
                else:
                    products[tile_rows, columns] = -np.inf


def find_nearest_identities(probes: Array, label_indices: Array, means: Array) -> tuple[Array, Array]:
    """Find, for each probe, the non-mated identity whose mean has the largest inner product with it.

    The search is exact for up to `MAX_EXHAUSTIVE_PAIR_COUNT` pairs, and approximate for more. It does not use a
    cluster: a list has so few rows that sending its probes to a worker takes longer than searching it.

    Parameters
    ----------
    probes : array of shape (m, d)
    label_indices : integer array of shape (m,)
        The row of ``means`` that is each probe's own identity.
    means : array of shape (c, d)

    Returns
    -------
    nearest_indices : integer array of shape (m,)
        Rows of ``means``, or 0 where there is no other identity.
    products : float32 array of shape (m,)
        The inner products, or -inf where there is no other identity.
    """
    is_exhaustive = len(probes) * len(means) <= MAX_EXHAUSTIVE_PAIR_COUNT
    list_count = 1 if is_exhaustive else None
    index = InvertedFileIndex.build_index(means, np.arange(len(means)), INNER_PRODUCT, list_count)
    result = index.search(probes, distinct=False, excluded_keys=label_indices)
    return np.maximum(result.row_indices[:, 0], 0), result.scores[:, 0].astype(np.float32)


def _fit_centroids(block: Array, list_count: int) -> Array:
    """Return ``list_count`` unit centroids, from spherical k-means on a random sample of the rows of ``block``."""
    random = np.random.default_rng(0)
    sample = block[random.permutation(len(block))[: _TRAINING_ROWS_PER_LIST * list_count]]
    centroids = normalize_rows(sample[:list_count])
    for _ in range(_KMEANS_ITERATION_COUNT):
        np.add.at(centroids, _find_nearest_centroids(sample, centroids, 1)[:, 0], sample)
        centroids = normalize_rows(centroids)
    return centroids


def _assign_to_lists(rows: Array, centroids: Array, lists_per_row: int) -> list[Array]:
    """Return, for each centroid, the ascending indices of the ``rows`` that have it among their nearest."""
    if len(centroids) <= lists_per_row:
        return [np.arange(len(rows))] * len(centroids)
    list_indices = _find_nearest_centroids(rows, centroids, lists_per_row)
    row_indices = (np.argsort(list_indices, axis=None, kind="stable") // lists_per_row).astype(np.int32)
    list_sizes = np.bincount(list_indices.ravel(), minlength=len(centroids))
    return np.split(row_indices, np.cumsum(list_sizes)[:-1])


def _find_nearest_centroids(rows: Array, centroids: Array, count: int) -> Array:
    """Return the indices of the ``count`` nearest centroids of each row, in no order, of shape (len(rows), count)."""
    centroid_indices = np.empty((len(rows), count), np.uint16)
    for row_slice, products in _iter_product_tiles(rows, centroids):
        if count == 1:
            centroid_indices[row_slice, 0] = products.argmax(axis=1)
        else:
            centroid_indices[row_slice] = products.argpartition(-count)[:, -count:]
    return centroid_indices


def _iter_product_tiles(left: Array, right: Array) -> Iterator[tuple[slice, Array]]:
    """Yield row slices of ``left @ right.T``, each with its products."""
    for row_slice in iter_slices(len(left), max(1, _TILE_SIDE**2 // len(right))):
        yield row_slice, left[row_slice] @ right.T
