"""Class sums and the total scatter: the sufficient statistics of most methods, accumulated in one pass."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Generic, Protocol, Self, TypeVar

import numpy as np

from bigface.linalg.accumulators import Accumulator, AccumulatorState, add_key_prefix, strip_key_prefix
from bigface.linalg.blocks import Array, Block, iter_slices, mirror_upper_triangle, to_dense
from bigface.linalg.class_statistics import ClassStatistics, ClassSums, DowndatedClassStatistics
from bigface.linalg.products import BLOCK_ROWS, add_column_products
from bigface.linalg.projection import Projection
from bigface.linalg.reduced_problems import DenseProblem, build_primal_problem
from bigface.linalg.scatter import Scatter


class ClassAccumulator(Accumulator, Protocol):
    """An accumulator of row sums by class."""

    @property
    def row_count(self) -> int: ...

    def compute_mean(self) -> Array:
        """Return the mean of all accumulated rows, of shape (d,)."""


C = TypeVar("C", bound=ClassAccumulator)


@dataclass
class MomentsAccumulator(Generic[C]):
    """Accumulates the class sums and the scatter that `Moments` consists of."""

    classes: C
    scatter: Scatter

    @classmethod
    def from_factories(
        cls, create_classes: Callable[[], C], create_scatter: Callable[[], Scatter]
    ) -> "MomentsAccumulator[C]":
        return cls(create_classes(), create_scatter())

    def add(self, block: Block, label_indices: Array, row_indices: Array) -> None:
        self.classes.add(block, label_indices, row_indices)
        self.scatter.add(block)

    def get_state(self) -> AccumulatorState:
        if self.scatter.shift is None:
            return {}
        scatter_state = {
            "count": np.array([self.classes.row_count]),
            "mean": self.classes.compute_mean(),
            "shift": self.scatter.shift,
            "products": self.scatter.products,
        }
        return scatter_state | add_key_prefix("classes", self.classes.get_state())

    def merge(self, state: AccumulatorState) -> Self:
        if state:
            self.scatter.merge_products(state["products"], state["shift"], int(state["count"][0]), state["mean"])
            self.classes.merge(strip_key_prefix("classes", state))
        return self


@dataclass(frozen=True)
class Moments:
    """The row count and row sum of each class, and the scatter of all rows."""

    classes: ClassStatistics
    scatter: Scatter

    @property
    def row_count(self) -> int:
        return self.classes.row_count

    def compute_total_scatter(self) -> Array:
        """Return St as a new array of shape (d, d)."""
        return mirror_upper_triangle(self.scatter.compute_centered(self.row_count, self.classes.compute_mean()))

    def to_reduced_problem(self) -> DenseProblem:
        """Return the primal problem that these moments define."""
        build_projection = partial(Projection, self.classes.compute_mean())
        total_scatter = self.compute_total_scatter()
        between_factor = self.classes.compute_between_factor()
        class_count = self.classes.class_count
        return build_primal_problem(total_scatter, between_factor, self.row_count, class_count, build_projection)

    def downdate_rows(self, removed_class_indices: Array, block: Block, label_indices: Array) -> "Moments":
        """Return the moments without the classes at ``removed_class_indices`` and without the rows of ``block``.

        ``label_indices`` gives the class of each row of ``block``. The result is exact if ``block`` includes all rows
        of the removed classes. Any other rows of those classes remain only as scatter about their own class mean.
        """
        shift = self.scatter.shift
        assert shift is not None
        changed_indices = np.union1d(removed_class_indices, label_indices).astype(int)
        block_sums = ClassSums.create_empty(len(changed_indices), len(shift))
        removed_scatter = Scatter(np.zeros_like(self.scatter.products), shift)
        for row_slice in iter_slices(block.shape[0], BLOCK_ROWS // 4):
            block_sums.add(block[row_slice], np.searchsorted(changed_indices, label_indices[row_slice]))
            removed_scatter.add(to_dense(block[row_slice]).astype(float) if shift.any() else block[row_slice])

        remaining = ClassSums(
            self.classes.counts[changed_indices] - block_sums.counts,
            self.classes.get_sums(changed_indices) - block_sums.sums,
        )
        removed_mask = np.isin(changed_indices, removed_class_indices)
        for deviations in ClassSums(remaining.counts * removed_mask, remaining.sums).iter_weighted_deviations(shift):
            add_column_products(removed_scatter.products, deviations)
        remaining.counts[removed_mask] = 0
        remaining.sums[remaining.counts == 0] = 0

        # The result reuses the buffer of the removed scatter.
        products = np.subtract(self.scatter.products, removed_scatter.products, out=removed_scatter.products)
        return Moments(DowndatedClassStatistics(self.classes, changed_indices, remaining), Scatter(products, shift))
