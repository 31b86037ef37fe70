"""The interface that the exact and approximate indexes implement."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, Self, TypeVar

from bigface.linalg.blocks import Array
from bigface.search.metrics import Similarity
from bigface.search.top_k import SearchResult, TopKAccumulator

SearchStep = Callable[[], None]
"""Searches part of an index for some probes, and merges the matches into an accumulator."""

SimilarityT = TypeVar("SimilarityT", bound=Similarity)


@dataclass(eq=False)
class SearchIndex(ABC, Generic[SimilarityT]):
    """A block of labeled gallery rows in memory, prepared for nearest-neighbor search.

    An implementation defines `build_index` and `iter_search_steps`. `search` runs the steps of one index. A gallery of
    several shards runs the steps of all their indexes against one accumulator instead, so that the matches in one
    shard prune the search of the others.
    """

    block: Array
    """The gallery rows, of shape (n, d). They must not be modified."""
    label_keys: Array
    """An integer for each row, which is equal for the rows of one identity."""
    metric: SimilarityT

    @classmethod
    @abstractmethod
    def build_index(cls, block: Array, label_keys: Array, metric: SimilarityT) -> Self:
        """Index the rows of ``block``, which is not copied, for searches by ``metric``."""

    @abstractmethod
    def iter_search_steps(
        self, matches: TopKAccumulator, row_offset: int = 0, searched_row_count: int = 0
    ) -> Iterator[SearchStep]:
        """Yield the steps that search this index for the probes of ``matches``. They may run concurrently.

        Parameters
        ----------
        matches : TopKAccumulator
            Holds the query, and receives the results. Its metric must be that of this index.
        row_offset : int
            The index within the gallery of the first row of ``block``.
        searched_row_count : int
            The number of rows that ``matches`` has already seen. It affects only the size of the steps.
        """

    def search(
        self, probes: Array, top: int = 1, distinct: bool = True, excluded_keys: Array | None = None
    ) -> SearchResult:
        """Return the best matches of each probe.

        Parameters
        ----------
        probes : array of shape (m, d)
        top : int
            The number of matches for each probe.
        distinct : bool
            Whether to return only the best row of each identity.
        excluded_keys : integer array of shape (m,), optional
            For each probe, the label key of an identity that it must not match.

        Returns
        -------
        SearchResult
            Arrays of shape (m, top).
        """
        matches = TopKAccumulator(probes, self.metric, top, distinct, excluded_keys)
        if len(probes):
            for run_step in self.iter_search_steps(matches):
                run_step()
        return matches.get_result()
