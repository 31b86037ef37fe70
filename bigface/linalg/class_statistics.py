"""Class sums, and the between-class scatter that is derived from them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from bigface.linalg.accumulators import AccumulatorState
from bigface.linalg.blocks import Array, Block, is_sparse, iter_slices, iter_tile_slices
from bigface.linalg.products import is_dense_uint8, sum_groups
from bigface.linalg.rank import compute_range_factor

# With at least this many features, one addition for each row costs less than a temporary array of the block's sums.
_MIN_FEATURES_FOR_ROW_LOOP = 16384
# If no class has more rows in a block, the block's sums are nearly as large as the block, and are not formed.
_MAX_ROUND_COUNT = 8
_ROUND_BATCH_VALUES = 1 << 15
# The sum of this many uint8 values fits in uint16, in which summation is three times as fast.
_MAX_UINT16_TERM_COUNT = 257


class ClassStatistics(ABC):
    """The row count and row sum of each class, wherever the sums are stored. A class may have no rows."""

    counts: Array
    """The number of rows in each class, of shape (c,)."""
    feature_count: int

    @property
    def row_count(self) -> int:
        return int(self.counts.sum())

    @property
    def class_count(self) -> int:
        """The number of classes that have rows."""
        return int(np.count_nonzero(self.counts))

    @abstractmethod
    def get_sums(self, class_indices: Array) -> Array:
        """Return the row sums of a batch of classes, of shape (len(class_indices), d)."""

    @abstractmethod
    def compute_mean(self) -> Array:
        """Return the mean of all rows, of shape (d,)."""

    def compute_class_means(self, class_indices: Array) -> Array:
        """Return the means of a batch of nonempty classes, of shape (len(class_indices), d)."""
        return self.get_sums(class_indices) / self.counts[class_indices, None]

    def compute_between_scatter(self) -> Array:
        """Return Sb as a new array of shape (d, d)."""
        return self.compute_between_scatter_about(self.compute_mean())

    def compute_between_scatter_about(self, origin: Array) -> Array:
        """Return the scatter about ``origin``, of shape (d, d), with each row replaced by the mean of its class."""
        between_scatter = np.zeros((self.feature_count, self.feature_count))
        for deviations in self.iter_weighted_deviations(origin):
            between_scatter += deviations.T @ deviations
        return between_scatter

    def compute_between_factor(self) -> Array:
        """Return a matrix F of at most min(c - 1, d) rows with F'F = Sb. It equals Y'X for SRDA's responses Y."""
        if self.class_count > self.feature_count:
            return compute_range_factor(self.compute_between_scatter())
        deviations = np.concatenate(list(self.iter_weighted_deviations(self.compute_mean())))
        return drop_mean_response(deviations, self.counts[self.counts > 0])

    def iter_nonempty_class_tiles(self) -> Iterator[Array]:
        """Yield the indices of the nonempty classes, in batches whose sums fill one tile."""
        class_indices = np.flatnonzero(self.counts)
        return (class_indices[class_slice] for class_slice in iter_tile_slices(len(class_indices), self.feature_count))

    def iter_weighted_deviations(self, origin: Array) -> Iterator[Array]:
        """Yield tiles of the rows sqrt(n_i) (mean_i - origin). If ``origin`` is the mean, they form Hb: Sb = Hb'Hb."""
        for class_indices in self.iter_nonempty_class_tiles():
            deviations = self.compute_class_means(class_indices)
            deviations -= origin
            deviations *= np.sqrt(self.counts[class_indices, None])
            yield deviations


class ClassSums(ClassStatistics):
    """An accumulator of class sums in memory. For uint8 rows the sums may be uint32: exact, and half the size."""

    def __init__(self, counts: Array, sums: Array) -> None:
        self.counts = counts
        self.sums = sums
        self.feature_count = sums.shape[1]

    @classmethod
    def create_empty(cls, class_count: int, feature_count: int, dtype: DTypeLike = np.float64) -> Self:
        return cls(np.zeros(class_count, np.int64), np.zeros((class_count, feature_count), dtype))

    def add(self, block: Block, label_indices: Array, _row_indices: Array | None = None) -> None:
        class_indices, group_indices, group_sizes = np.unique(label_indices, return_inverse=True, return_counts=True)
        self.counts[class_indices] += group_sizes
        if self.feature_count >= _MIN_FEATURES_FOR_ROW_LOOP and not is_sparse(block):
            for label_index, row in zip(label_indices.tolist(), block, strict=True):
                self.sums[label_index] += row
        elif group_sizes.max() <= _MAX_ROUND_COUNT and not is_sparse(block):
            self._add_in_rounds(block, label_indices, group_indices, group_sizes)
        else:
            fits_uint16 = is_dense_uint8(block) and group_sizes.max() <= _MAX_UINT16_TERM_COUNT
            dtype = np.uint16 if fits_uint16 else self.sums.dtype
            self.sums[class_indices] += sum_groups(block, group_indices, len(class_indices), dtype)

    def _add_in_rounds(self, block: Array, label_indices: Array, group_indices: Array, group_sizes: Array) -> None:
        """Add the k-th row of every class in round k, since an indexed ``+=`` applies a repeated index only once."""
        order = np.argsort(group_indices, kind="stable")
        group_starts = np.cumsum(group_sizes) - group_sizes
        batch_size = max(1, _ROUND_BATCH_VALUES // self.feature_count)
        for round_index in range(group_sizes.max()):
            row_indices = order[group_starts[group_sizes > round_index] + round_index]
            for batch_slice in iter_slices(len(row_indices), batch_size):
                batch_indices = row_indices[batch_slice]
                self.sums[label_indices[batch_indices]] += block[batch_indices]

    def get_state(self) -> AccumulatorState:
        """Return the counts and sums. If under a quarter of the classes have rows, the others are omitted."""
        is_mostly_empty = self.class_count < len(self.counts) / 4
        selection = np.flatnonzero(self.counts) if is_mostly_empty else slice(None)
        class_indices = np.arange(len(self.counts))[selection]
        return {"codes": class_indices, "counts": self.counts[selection], "sums": self.sums[selection]}

    def merge(self, state: AccumulatorState) -> Self:
        class_indices = state["codes"]
        self.counts[class_indices] += state["counts"]
        nonempty_indices = np.flatnonzero(state["counts"])
        for tile_slice in iter_tile_slices(len(nonempty_indices), self.feature_count):
            tile_indices = nonempty_indices[tile_slice]
            self.sums[class_indices[tile_indices]] += state["sums"][tile_indices]
        return self

    def get_sums(self, class_indices: Array) -> Array:
        return self.sums[class_indices]

    def compute_mean(self) -> Array:
        return self.sums.sum(axis=0, dtype=np.float64) / self.row_count


class DowndatedClassStatistics(ClassStatistics):
    """A view of ``base`` in which ``changed_statistics`` replaces the classes at ascending ``changed_indices``.

    The sums of ``base`` are not copied.
    """

    def __init__(self, base: ClassStatistics, changed_indices: Array, changed_statistics: ClassSums) -> None:
        self.base = base
        self.changed_indices = changed_indices
        self.changed_statistics = changed_statistics
        self.feature_count = base.feature_count
        self.counts = base.counts.copy()
        self.counts[changed_indices] = changed_statistics.counts
        self._base_mean = base.compute_mean()
        removed_sum = base.get_sums(changed_indices).sum(axis=0, dtype=float) - changed_statistics.sums.sum(axis=0)
        removed_row_count = base.row_count - self.row_count
        self._mean = self._base_mean - (removed_sum - removed_row_count * self._base_mean) / self.row_count

    def get_sums(self, class_indices: Array) -> Array:
        sums = self.base.get_sums(class_indices).astype(float, copy=False)
        changed_mask = np.isin(class_indices, self.changed_indices)
        replacement_indices = np.searchsorted(self.changed_indices, class_indices[changed_mask])
        sums[changed_mask] = self.changed_statistics.sums[replacement_indices]
        return sums

    def compute_mean(self) -> Array:
        return self._mean

    def compute_between_scatter(self) -> Array:
        between_scatter = self.base.compute_between_scatter()
        replaced = ClassSums(self.base.counts[self.changed_indices], self.base.get_sums(self.changed_indices))
        between_scatter -= replaced.compute_between_scatter_about(self._base_mean)
        del replaced
        between_scatter += self.changed_statistics.compute_between_scatter_about(self._base_mean)
        mean_shift = self._mean - self._base_mean
        between_scatter -= np.outer(self.row_count * mean_shift, mean_shift)
        return between_scatter


def drop_mean_response(class_rows: Array, class_sizes: Array) -> Array:
    """Reflect the c ``class_rows`` in place so that the first lies along the ones vector, and return the other c - 1.

    One Householder reflection replaces the Gram-Schmidt step of the SRDA paper, and needs no matrix of shape (c, c).
    """
    normal = np.sqrt(class_sizes / class_sizes.sum())
    normal[0] += 1
    normal_components = normal @ class_rows / normal[0]
    for row_slice in iter_tile_slices(*class_rows.shape):
        class_rows[row_slice] -= np.outer(normal[row_slice], normal_components)
    return class_rows[1:]


def build_responses(label_indices: Array) -> Array:
    """Return SRDA's responses, of shape (n, c - 1).

    The columns are orthonormal, constant within each class, and orthogonal to the ones vector.
    """
    _, class_indices, class_sizes = np.unique(label_indices, return_inverse=True, return_counts=True)
    return drop_mean_response(np.diag(class_sizes**-0.5), class_sizes).T[class_indices]
