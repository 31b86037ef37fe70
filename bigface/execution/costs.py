"""Estimates of memory, passes and time, which are computed before any data is read."""

from dataclasses import dataclass, replace
from typing import NamedTuple

# Multiply-adds per second on one core, for uint8, float32, float64 and sparse operands.
PIXEL_RATE = 200e9
SINGLE_RATE = 100e9
DOUBLE_RATE = 50e9
SPARSE_RATE = 2e9
# Bytes read per second.
READ_RATE = 2e9
# Elements of a square matrix that are filled, centered and mirrored per second.
SQUARE_RATE = 8e7


@dataclass(frozen=True)
class CostEstimate:
    """The resources that an operation needs."""

    memory_bytes: float = 0
    """The minimum bytes of arrays, including the result, to compare with `MemoryBudget.available_bytes`.

    With a larger budget, the operation uses more threads and larger batches, and still stays within it.
    """
    pass_count: int = 0
    """The number of passes over all rows, rounded up. For LSQR it is a typical value."""
    seconds: float = 0
    """The approximate time on one core, which is accurate enough to choose between solvers."""

    def add_stage(self, next_stage: "CostEstimate") -> "CostEstimate":
        """Return the cost of this operation followed by ``next_stage``, which reuses its memory."""
        return CostEstimate(
            memory_bytes=max(self.memory_bytes, next_stage.memory_bytes),
            pass_count=self.pass_count + next_stage.pass_count,
            seconds=self.seconds + next_stage.seconds,
        )

    def with_resident_bytes(self, resident_bytes: float) -> "CostEstimate":
        """Return the cost of the same operation while ``resident_bytes`` more are held in memory."""
        return replace(self, memory_bytes=self.memory_bytes + resident_bytes)


class SolverComplexity(NamedTuple):
    """The cost of a method's dense algebra on the m x m matrix that a solver provides."""

    square_matrix_count: int
    """The number of additional m x m matrices that are held at once."""
    cubic_coefficient: float
    """The number of multiply-adds, in units of m**3."""
    thin_matrix_count: int = 0
    """The number of additional m x rank(Sb) matrices."""


CHOLESKY = SolverComplexity(square_matrix_count=0, cubic_coefficient=1 / 6, thin_matrix_count=6)
EIGENVECTORS = SolverComplexity(square_matrix_count=4, cubic_coefficient=3, thin_matrix_count=5)
REPEATED_EIGENVECTORS = SolverComplexity(square_matrix_count=7, cubic_coefficient=8, thin_matrix_count=5)
