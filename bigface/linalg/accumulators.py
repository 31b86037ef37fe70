"""The `Accumulator` protocol, and its general-purpose implementations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Protocol, Self, TypeAlias, TypeVar

import numpy as np

from bigface.linalg.blocks import Array, Block, is_sparse, stack_blocks
from bigface.linalg.rank import compute_r_factor

AccumulatorState: TypeAlias = dict[str, Array]
"""Named arrays. Checkpoints store the names, so they must not change."""


class Accumulator(Protocol):
    """A statistic that is computed one block at a time, over any number of partitions.

    The executor creates an empty accumulator in each thread and adds blocks to it. Afterwards only its state is
    transferred: between threads, from a worker to the driver, or to and from a checkpoint. An accumulator may
    therefore hold operands of any size and type, and every pass can be resumed.
    """

    def add(self, block: Block, label_indices: Array, row_indices: Array, /) -> None:
        """Accumulate ``block``, given each row's label index and its index among all rows of the pass."""

    def get_state(self) -> AccumulatorState:
        """Return the accumulated values as numeric arrays of at least one dimension. They need not be copies."""

    def merge(self, state: AccumulatorState, /) -> Self:
        """Accumulate the ``state`` of an equally configured accumulator of later rows, without modifying it."""


S = TypeVar("S", bound=Accumulator)
T = TypeVar("T", bound=Accumulator)


@dataclass
class AccumulatorPair(Generic[S, T]):
    """Two accumulators that share one pass."""

    first: S
    second: T

    @classmethod
    def from_factories(cls, create_first: Callable[[], S], create_second: Callable[[], T]) -> "AccumulatorPair[S, T]":
        return cls(create_first(), create_second())

    def add(self, block: Block, label_indices: Array, row_indices: Array) -> None:
        self.first.add(block, label_indices, row_indices)
        self.second.add(block, label_indices, row_indices)

    def get_state(self) -> AccumulatorState:
        return add_key_prefix("first", self.first.get_state()) | add_key_prefix("second", self.second.get_state())

    def merge(self, state: AccumulatorState) -> Self:
        self.first.merge(strip_key_prefix("first", state))
        self.second.merge(strip_key_prefix("second", state))
        return self


def add_key_prefix(prefix: str, state: AccumulatorState) -> AccumulatorState:
    """Return ``state`` with each key renamed to ``{prefix}-{key}``, so that several states can share one dict."""
    return {f"{prefix}-{key}": array for key, array in state.items()}


def strip_key_prefix(prefix: str, state: AccumulatorState) -> AccumulatorState:
    """Return the entries of ``state`` to which `add_key_prefix` gave ``prefix``, under their original keys."""
    return {key.removeprefix(f"{prefix}-"): array for key, array in state.items() if key.startswith(f"{prefix}-")}


class RowCollector:
    """Collects the rows at ``selected_indices``, which must be ascending."""

    def __init__(self, selected_indices: Array) -> None:
        self.selected_indices = selected_indices
        self.blocks: list[Block] = []

    def add(self, block: Block, _label_indices: Array, row_indices: Array) -> None:
        start, stop = np.searchsorted(self.selected_indices, [row_indices[0], row_indices[-1] + 1])
        if start < stop:
            self.blocks.append(block[self.selected_indices[start:stop] - row_indices[0]])

    def get_rows(self) -> Block:
        """Return the collected rows as one block. There must be at least one row."""
        self.blocks = [stack_blocks(self.blocks)]
        return self.blocks[0]

    def get_state(self) -> AccumulatorState:
        if not self.blocks:
            return {}
        rows = self.get_rows()
        if is_sparse(rows):
            return {"data": rows.data, "indices": rows.indices, "indptr": rows.indptr, "shape": np.array(rows.shape)}
        return {"rows": rows}

    def merge(self, state: AccumulatorState) -> Self:
        if "indptr" in state:
            from scipy import sparse

            csr_arrays = state["data"], state["indices"], state["indptr"]
            self.blocks.append(sparse.csr_array(csr_arrays, tuple(state["shape"]), copy=True))
        elif state:
            self.blocks.append(state["rows"])
        return self


TermFunction = Callable[[Block, Array], Array]
"""Maps a block and its label indices to that block's contribution to an accumulator."""


class SumAccumulator:
    """The float64 sum of ``compute_term(block, label_indices)`` over all blocks. Each term has ``shape``."""

    def __init__(self, compute_term: TermFunction, shape: tuple[int, ...]) -> None:
        self.compute_term = compute_term
        self.total = np.zeros(shape)

    def add(self, block: Block, label_indices: Array, _row_indices: Array) -> None:
        self.total += self.compute_term(block, label_indices)

    def get_state(self) -> AccumulatorState:
        return {"total": self.total}

    def merge(self, state: AccumulatorState) -> Self:
        self.total += state["total"]
        return self


class RFactorAccumulator:
    """The R factor of the stacked ``compute_term(block, label_indices)``: one node of a tall-skinny QR (TSQR).

    Q is never formed, and blocks may have any number of rows. R'R is the Gram matrix of the stacked terms, so an SVD
    of R reveals their rank without squaring their condition number.
    """

    def __init__(self, compute_term: TermFunction, column_count: int) -> None:
        self.compute_term = compute_term
        self.factor = np.zeros((0, column_count))

    def add(self, block: Block, label_indices: Array, _row_indices: Array) -> None:
        self.factor = compute_r_factor(self.factor, self.compute_term(block, label_indices))

    def get_state(self) -> AccumulatorState:
        return {"factor": self.factor}

    def merge(self, state: AccumulatorState) -> Self:
        factors = self.factor, state["factor"]
        self.factor = compute_r_factor(*factors) if all(map(len, factors)) else np.concatenate(factors)
        return self
