"""The rule by which enrolled identities are ranked for a probe."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bigface.execution.executor import Executor
from bigface.linalg.blocks import Array
from bigface.search.metrics import Metric
from bigface.search.shards import IndexShard, SearchResult, search_shards


@dataclass(frozen=True)
class MatchConfig:
    """A metric, and one of the rules nearest image, k-nearest-neighbor vote and nearest centroid."""

    metric: Metric
    uses_centroids: bool = False
    """Whether an identity is represented by the mean of its images."""
    neighbor_count: int = 1
    """The number of nearest images that vote."""

    @property
    def match(self) -> str:
        """The value of the option ``match`` that selects this rule."""
        if self.uses_centroids:
            return "centre"
        return "vote" if self.neighbor_count > 1 else "nearest"

    def rank_identities(
        self, shards: Sequence[IndexShard], probes: Array, top: int, executor: Executor
    ) -> SearchResult:
        """Return the ``top`` best identities for each row of ``probes``, by score. The winner of a vote is first."""
        candidates = search_shards(shards, probes, self.metric, max(top, self.neighbor_count), executor)
        if self.neighbor_count == 1:
            return candidates
        neighbors = search_shards(shards, probes, self.metric, self.neighbor_count, executor, distinct=False)
        # Of shape (n_probes, n_candidates, n_neighbors).
        votes = (candidates.label_keys[:, :, None] == neighbors.label_keys[:, None]) & (neighbors.row_indices >= 0)[
            :, None
        ]
        # argmax resolves a tie in favor of the earlier candidate, which is the nearer one.
        winner_indices = votes.sum(axis=2).argmax(axis=1)
        non_winner_mask = np.arange(candidates.label_keys.shape[1]) != winner_indices[:, None]
        order = np.argsort(non_winner_mask, axis=1, kind="stable")[:, :top]
        return SearchResult(*(np.take_along_axis(array, order, axis=1) for array in candidates))
