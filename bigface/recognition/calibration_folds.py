"""Searching the gallery for each calibration fold: with the fold's encoder, and without the rows that it holds out."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import numpy as np

from bigface.execution.budget import MemoryRequirement
from bigface.execution.executor import Executor
from bigface.execution.lazy_matrix import LazyMatrix
from bigface.linalg.accumulators import AccumulatorState, add_key_prefix, strip_key_prefix
from bigface.linalg.blocks import Array, Block, to_dense
from bigface.recognition.encoder import Encoder
from bigface.search.metrics import Metric
from bigface.search.shards import estimate_probe_bytes
from bigface.search.top_k import TILE_SIDE, TopKAccumulator

CANDIDATE_COUNT = 5
"""The number of best identities kept for each probe, so that the next is known if one is removed or an outlier."""


@dataclass(frozen=True)
class GalleryExclusion:
    """The rows that a fold holds out of a gallery of images."""

    row_indices: Array = field(default_factory=lambda: np.zeros(0, int))

    def apply_to_block(self, block: Block, block_row_indices: Array) -> tuple[Block, Array]:
        """Return ``block``, which holds the gallery rows ``block_row_indices``, and a mask of its rows to search."""
        return block, ~np.isin(block_row_indices, self.row_indices)


@dataclass(frozen=True)
class CentroidExclusion(GalleryExclusion):
    """In a gallery of centroids, the row ``row_indices[i]`` becomes ``factors[i] * centroid - offsets[i]``."""

    factors: Array = field(kw_only=True)
    offsets: Array = field(kw_only=True)

    def apply_to_block(self, block: Block, block_row_indices: Array) -> tuple[Block, Array]:
        indices = np.flatnonzero(np.isin(self.row_indices, block_row_indices))
        local_rows = self.row_indices[indices] - block_row_indices[0]
        block = np.array(to_dense(block))
        block[local_rows] = self.factors[indices, None] * block[local_rows] - self.offsets[indices]
        return block, np.ones(len(block), bool)


@dataclass(frozen=True)
class CalibrationFold:
    """An encoder that was fitted without some identities and images, and its embeddings of the held-out probes."""

    encoder: Encoder
    probes: Array
    """Of shape (n_probes, encoder.dimension)."""
    non_mated_keys: Array
    """The label keys of the identities that are excluded from the fold's gallery."""
    exclusion: GalleryExclusion = field(default_factory=GalleryExclusion)


def estimate_search_requirement(
    features: LazyMatrix, probe_count: int, dimension: int, encoder_bytes: float
) -> MemoryRequirement:
    """Return the memory of `search_folds`, given the totals of all folds and their largest embedding dimension."""
    thread_bytes = probe_count * estimate_probe_bytes(dimension, CANDIDATE_COUNT)
    # Each row is copied once for the exclusion and once for the selection, and is then embedded and scored.
    row_bytes = 2 * features.row_bytes + 40 * dimension + 9 * min(probe_count, TILE_SIDE)
    shared_bytes = encoder_bytes + 4 * probe_count * dimension
    return MemoryRequirement(thread_bytes, row_bytes, shared_bytes, TILE_SIDE)


def search_folds(
    folds: Sequence[CalibrationFold], features: LazyMatrix, row_keys: Array, metric: Metric, executor: Executor
) -> AccumulatorState:
    """Find the best identities for the probes of all ``folds``, in one pass over the gallery's ``features``.

    ``row_keys`` has the label key of each row. The result is the state of a `TopKAccumulator` whose probes are those
    of the folds, concatenated.
    """
    requirement = estimate_search_requirement(
        features,
        probe_count=sum(len(fold.probes) for fold in folds),
        dimension=max(fold.encoder.dimension for fold in folds),
        encoder_bytes=sum(fold.encoder.nbytes for fold in folds),
    )
    create_accumulator = partial(_FoldSearchAccumulator, folds, metric)
    executor = executor.select_for_data(features)
    result = executor.reduce_blocks(features, create_accumulator, requirement, "Calibrating", row_keys)
    states = [top_k.get_state() for top_k in result.top_k_accumulators]
    return {name: np.concatenate([state[name] for state in states]) for name in states[0]}


class _FoldSearchAccumulator:
    """Feeds each block of gallery features to one `TopKAccumulator` for each fold."""

    def __init__(self, folds: Sequence[CalibrationFold], metric: Metric) -> None:
        self.folds = folds
        self.top_k_accumulators = [TopKAccumulator(fold.probes, metric, CANDIDATE_COUNT) for fold in folds]

    def add(self, block: Block, row_keys: Array, row_indices: Array) -> None:
        for fold, top_k in zip(self.folds, self.top_k_accumulators, strict=True):
            fold_block, keep_mask = fold.exclusion.apply_to_block(block, row_indices)
            indices = np.flatnonzero(keep_mask & ~np.isin(row_keys, fold.non_mated_keys))
            if len(indices):
                top_k.add(fold.encoder(fold_block[indices]), row_keys[indices], row_indices[indices])

    def get_state(self) -> AccumulatorState:
        state: AccumulatorState = {}
        for fold_index, top_k in enumerate(self.top_k_accumulators):
            state |= add_key_prefix(str(fold_index), top_k.get_state())
        return state

    def merge(self, state: AccumulatorState) -> Self:
        for fold_index, top_k in enumerate(self.top_k_accumulators):
            top_k.merge(strip_key_prefix(str(fold_index), state))
        return self
