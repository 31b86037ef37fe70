"""The first and second moments of labeled samples, in a form that can be merged, subtracted and stored."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from bigface.estimators.solvers.moment_pass import gather_moments
from bigface.execution.class_sums import compute_class_sums, get_class_sum_matrix
from bigface.execution.executor import Executor
from bigface.execution.labeled_matrix import LabeledMatrix
from bigface.execution.labels import EncodedLabels
from bigface.execution.lazy_matrix import LazyMatrix
from bigface.linalg.blocks import Array
from bigface.linalg.class_statistics import ClassStatistics, ClassSums
from bigface.linalg.moments import Moments
from bigface.linalg.scatter import Scatter


@dataclass(frozen=True)
class SufficientStatistics:
    """The class counts, class sums and scatter matrix, which determine the fit of a linear method."""

    shape: tuple[int, ...]
    """The shape of one sample."""
    classes: Array
    """The (c,) distinct labels."""
    moments: Moments

    @classmethod
    def from_matrix(cls, matrix: LazyMatrix, labels: EncodedLabels, executor: Executor) -> "SufficientStatistics":
        """Compute the statistics of ``matrix`` in one pass."""
        moments = gather_moments(LabeledMatrix.from_labels(matrix, labels, executor))
        return cls(matrix.shape, labels.classes, moments)

    @classmethod
    def from_arrays(cls, shape: tuple[int, ...], arrays: Mapping[str, Array]) -> "SufficientStatistics":
        """Restore the statistics from the result of `to_arrays`."""
        return cls._from_class_statistics(ClassSums(arrays["counts"], arrays["sums"]), shape, arrays)

    @classmethod
    def from_class_sum_matrix(
        cls, shape: tuple[int, ...], arrays: Mapping[str, Array], class_sums: LazyMatrix, executor: Executor
    ) -> "SufficientStatistics":
        """Restore the statistics from ``to_arrays(sums=False)`` and a stored `get_class_sum_matrix`, which is read."""
        label_indices = np.arange(len(class_sums), dtype=np.int32)
        class_statistics = _aggregate_class_sums(class_sums, label_indices, arrays["counts"], executor)
        return cls._from_class_statistics(class_statistics, shape, arrays)

    @classmethod
    def _from_class_statistics(
        cls, class_statistics: ClassStatistics, shape: tuple[int, ...], arrays: Mapping[str, Array]
    ) -> "SufficientStatistics":
        scatter = Scatter(arrays["products"], arrays["shift"])
        return cls(tuple(shape), arrays["classes"], Moments(class_statistics, scatter))

    def merge_with(self, other: "SufficientStatistics", executor: Executor) -> "SufficientStatistics":
        """Return the statistics of the union of both sets of samples. Neither operand is modified."""
        return self._add_signed(other, 1, executor)

    def subtract_statistics(self, other: "SufficientStatistics", executor: Executor) -> "SufficientStatistics":
        """Return the statistics without the subset that ``other`` describes. Each class must keep a sample."""
        return self._add_signed(other, -1, executor)

    def _add_signed(self, other: "SufficientStatistics", sign: int, executor: Executor) -> "SufficientStatistics":
        """Return ``self + sign * other``, where ``sign`` is 1 or -1."""
        labels = EncodedLabels.from_parts(
            [EncodedLabels.from_classes(self.classes), EncodedLabels.from_classes(other.classes)]
        )
        signed_counts = np.concatenate([self.moments.classes.counts, sign * other.moments.classes.counts])
        class_sizes = np.bincount(labels.indices, signed_counts).astype(np.int64)
        assert class_sizes.min() > 0

        scatter = Scatter.create_empty(self.moments.classes.feature_count)
        for moments, factor in ((self.moments, 1), (other.moments, sign)):
            assert moments.scatter.shift is not None
            products = moments.scatter.products if factor > 0 else -moments.scatter.products
            mean = moments.classes.compute_mean()
            scatter.merge_products(products, moments.scatter.shift, factor * moments.row_count, mean)

        partial_sums = LazyMatrix.from_parts(
            [self.get_class_sum_matrix(), get_class_sum_matrix(other.moments.classes, sign)]
        )
        executor = executor.with_reserved_bytes(scatter.products.nbytes)
        class_statistics = _aggregate_class_sums(partial_sums, labels.indices, class_sizes, executor)
        return SufficientStatistics(self.shape, labels.classes, Moments(class_statistics, scatter))

    def get_class_sum_matrix(self) -> LazyMatrix:
        """Return the c x d class sums lazily. With many classes they are the only part that exceeds memory."""
        return get_class_sum_matrix(self.moments.classes)

    def to_arrays(self, sums: bool = True) -> dict[str, Array]:
        """Return the arrays to store. If ``sums`` is False, the caller must also store `get_class_sum_matrix`."""
        class_statistics = self.moments.classes
        scatter = self.moments.scatter
        assert scatter.shift is not None
        arrays = {
            "classes": self.classes,
            "counts": class_statistics.counts,
            "shift": scatter.shift,
            "products": scatter.products,
        }
        if sums:
            arrays["sums"] = class_statistics.get_sums(np.arange(len(self.classes)))
        return arrays


def _aggregate_class_sums(
    partial_sums: LazyMatrix, label_indices: Array, class_sizes: Array, executor: Executor
) -> ClassStatistics:
    """Sum the rows of ``partial_sums`` by class. ``class_sizes`` counts the samples that those rows are sums of."""
    problem = LabeledMatrix(partial_sums, label_indices, class_sizes, executor.to_driver_only())
    return compute_class_sums(problem, needs_between=True)
