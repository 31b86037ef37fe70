"""A lazy matrix with its labels, and the executor that reads it."""

from dataclasses import dataclass, replace

import numpy as np

from bigface.execution.budget import MemoryRequirement
from bigface.execution.costs import READ_RATE, CostEstimate
from bigface.execution.executor import Executor
from bigface.execution.labels import EncodedLabels
from bigface.execution.lazy_matrix import LazyMatrix
from bigface.linalg.blocks import Array


@dataclass(frozen=True)
class LabeledMatrix:
    """The input of a solver."""

    matrix: LazyMatrix
    label_indices: Array
    """The class index of each row, of shape (n_rows,)."""
    class_sizes: Array
    """The row count of each class, of shape (n_classes,)."""
    executor: Executor

    @classmethod
    def from_labels(cls, matrix: LazyMatrix, labels: EncodedLabels, executor: Executor) -> "LabeledMatrix":
        return cls(matrix, labels.indices, labels.count_rows_per_class(), executor)

    @property
    def class_count(self) -> int:
        return len(self.class_sizes)

    @property
    def response_count(self) -> int:
        """The maximum rank of the between-class scatter Sb, but at least 1."""
        return max(1, min(self.class_count - 1, self.matrix.feature_count))

    @property
    def is_large(self) -> bool:
        """Whether a Gram matrix takes enough multiply-adds for the extra cost of float64 to matter."""
        row_count = len(self.matrix)
        feature_count = self.matrix.feature_count
        return row_count * feature_count * min(row_count, feature_count) > 5e9

    @property
    def light_batch_size(self) -> int:
        """The batch size for a pass with little work per row, where large blocks would only cost page faults."""
        return int(np.clip((8 << 20) // max(1, self.matrix.row_bytes), 128, 2048))

    def with_reserved_bytes(self, reserved_bytes: float) -> "LabeledMatrix":
        """Return a copy whose executor has ``reserved_bytes`` fewer available bytes."""
        return replace(self, executor=self.executor.with_reserved_bytes(reserved_bytes))

    def estimate_pass_cost(self, requirement: MemoryRequirement, compute_seconds: float = 0) -> CostEstimate:
        """Return the cost of one pass over the matrix whose arithmetic takes ``compute_seconds``."""
        return CostEstimate(
            memory_bytes=self.executor.add_read_requirement(self.matrix, requirement).estimate_min_bytes(),
            pass_count=1,
            seconds=self.matrix.source_bytes / READ_RATE + compute_seconds,
        )

    def format_size(self) -> str:
        """Format the row, feature and class counts for an error message."""
        return f"{len(self.matrix):,} x {self.matrix.feature_count:,} values of {self.class_count:,} people"
