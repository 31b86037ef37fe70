"""The enrolled identities: a row for each image or, in a gallery of centroids, for each identity."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bigface.caching import cached_property
from bigface.execution.executor import Executor
from bigface.execution.labels import EncodedLabels, require_same_label_type
from bigface.execution.lazy_matrix import LazyMatrix, as_lazy_matrix
from bigface.execution.lazy_partitions import split_into_lazy_partitions
from bigface.linalg.blocks import Array, resize_blocks
from bigface.recognition.encoder import iter_concatenated_blocks
from bigface.recognition.gallery_shards import (
    FILE_NAMES_ARRAY,
    IMAGE_COUNTS_ARRAY,
    GalleryShard,
    SpillAllocator,
    can_fit_in_memory,
)
from bigface.search.shards import RESIDENT_SIZE_FACTOR, IndexShard

_MAX_SHARD_BYTES = 32 << 20
_MAX_SHARD_ROWS = 1 << 17
_MAX_MERGED_SHARD_BYTES = 2 << 20
_CENTROID_BATCH_SIZE = 1024


def get_shard_bytes(executor: Executor) -> float:
    """Return the target size of a new shard under the executor's budget."""
    return min(_MAX_SHARD_BYTES, executor.budget.read_bytes)


@dataclass(frozen=True, eq=False)
class Gallery:
    """An immutable sequence of shards. An edit returns a new gallery, which shares the unchanged shards."""

    shards: tuple[GalleryShard, ...]
    known_identity_count: int | None = None
    """The number of identities, if it is known without reading the labels of every shard."""

    @classmethod
    def from_matrices(
        cls,
        matrices: Sequence[LazyMatrix],
        labels: EncodedLabels,
        executor: Executor,
        file_names: Array | None = None,
        image_counts: Array | None = None,
        postpone: bool = False,
    ) -> "Gallery":
        """Copy rows into a new gallery.

        Parameters
        ----------
        matrices : sequence of LazyMatrix, each of shape (n_rows, n_columns)
            They are concatenated horizontally.
        labels : EncodedLabels of length n_rows
        executor : Executor
        file_names : ndarray of shape (n_rows,), optional
        image_counts : ndarray of shape (n_rows,), optional
            If given, each row is the centroid of that many images.
        postpone : bool
            For a gallery that is about to be stored: rows that do not fit in memory may be left uncomputed.
        """
        dtype = np.result_type(*(matrix.dtype for matrix in matrices))
        row_bytes = sum(matrix.feature_count for matrix in matrices) * dtype.itemsize
        total_bytes = len(labels) * row_bytes
        rows_per_shard = int(np.clip(get_shard_bytes(executor) // row_bytes, 1, _MAX_SHARD_ROWS))

        lazy_partitions = None
        if postpone and len(matrices) == 1 and not can_fit_in_memory(total_bytes, executor):
            lazy_partitions = split_into_lazy_partitions(matrices[0], rows_per_shard, executor)
        shards = []
        start = 0
        for matrix in lazy_partitions or _iter_shard_copies(matrices, rows_per_shard, total_bytes, executor):
            row_slice = slice(start, start + len(matrix))
            start = row_slice.stop
            shard = GalleryShard.from_matrix(
                matrix,
                labels.take_rows(row_slice),
                _copy_rows(file_names, row_slice),
                _copy_rows(image_counts, row_slice),
            )
            shards.append(shard)
        return cls(tuple(shards), len(labels.classes))

    def __len__(self) -> int:
        return sum(len(shard.matrix) for shard in self.shards)

    @property
    def nbytes(self) -> float:
        return sum(shard.matrix.nbytes for shard in self.shards)

    @property
    def resident_bytes(self) -> float:
        """The memory of the shards that are in memory, with their search indexes."""
        return RESIDENT_SIZE_FACTOR * sum(shard.matrix.nbytes for shard in self.shards if shard.matrix.in_memory)

    @property
    def has_centroids(self) -> bool:
        return IMAGE_COUNTS_ARRAY in self.shards[0].metadata

    @property
    def image_count(self) -> int:
        return sum(int(shard.image_counts.sum()) for shard in self.shards)

    @cached_property
    def identity_count(self) -> int:
        return self.known_identity_count or len(np.unique(self.concatenate_label_keys()))

    @cached_property
    def labels(self) -> EncodedLabels:
        return EncodedLabels.from_parts(shard.labels for shard in self.shards)

    @property
    def index_shards(self) -> list[IndexShard]:
        return [shard.index_shard for shard in self.shards]

    @cached_property
    def file_names(self) -> Array | None:
        """The file name of each row, or None if no shard has any."""
        if not any(FILE_NAMES_ARRAY in shard.metadata for shard in self.shards):
            return None
        return np.concatenate([shard.file_names for shard in self.shards])

    def concatenate_label_keys(self) -> Array:
        """Return the label keys of each shard's classes. An identity that is in several shards is repeated."""
        return np.concatenate([shard.label_keys for shard in self.shards])

    def concatenate_image_counts(self) -> Array:
        """Return the number of images that each row represents, of shape (n_rows,)."""
        return np.concatenate([shard.image_counts for shard in self.shards])

    def gather_metadata(self, row_indices: Array, get_values: Callable[[GalleryShard, Array], Array]) -> Array:
        """Return a value for each of the gallery's ``row_indices``, as an object array of the same shape.

        ``get_values(shard, indices)`` returns the values for row indices that are relative to ``shard``.
        """
        values = np.full(row_indices.shape, None)
        shard_starts = np.cumsum([0, *(len(shard.matrix) for shard in self.shards)])
        shard_indices = np.searchsorted(shard_starts, row_indices, side="right") - 1
        for shard_index in np.unique(shard_indices).tolist():
            mask = shard_indices == shard_index
            values[mask] = get_values(self.shards[shard_index], row_indices[mask] - shard_starts[shard_index])
        return values

    def to_lazy_matrix(self) -> LazyMatrix:
        """Return the rows of all shards as one matrix, in their common dtype."""
        dtype = np.result_type(*{shard.matrix.dtype for shard in self.shards})
        matrix = replace(LazyMatrix.from_parts([shard.matrix for shard in self.shards]), dtype=dtype)
        if all(shard.matrix.dtype == dtype for shard in self.shards):
            return matrix
        return matrix.map_blocks(partial(np.asarray, dtype=dtype), matrix.feature_count, dtype)

    def copy_from_store(self, executor: Executor) -> "Gallery":
        """Return an equal gallery that does not depend on the store from which this one was read."""
        allocator = SpillAllocator(self.nbytes, executor)

        def copy_shard(shard: GalleryShard) -> GalleryShard:
            metadata = shard.load_metadata()
            return GalleryShard(allocator.store_rows(shard.load_array(executor)), metadata, shard.key)

        return replace(self, shards=tuple(map(copy_shard, self.shards)))

    def merge_with(self, other: "Gallery", executor: Executor) -> "Gallery":
        """Append the rows of ``other``. With centroids, an identity that is in both gets their weighted mean."""
        require_same_label_type(self.shards[-1].labels.classes.dtype, other.shards[0].labels.classes.dtype)
        gallery = Gallery((*self.shards, *other.shards))
        if self.has_centroids:
            other_keys = other.concatenate_label_keys()
            common_keys = [shard.label_keys[np.isin(shard.label_keys, other_keys)] for shard in self.shards]
            gallery = gallery._merge_centroids(np.concatenate(common_keys), executor)
        return gallery._merge_small_shards(executor)

    def filter_rows(self, get_keep_mask: Callable[[GalleryShard], Array], executor: Executor) -> "Gallery":
        """Keep the rows in ``get_keep_mask(shard)``. A shard that loses rows is copied, so that they are erased."""
        allocator = SpillAllocator(self.nbytes, executor)
        shards = []
        for shard in self.shards:
            keep_mask = get_keep_mask(shard)
            if keep_mask.all():
                shards.append(shard)
            elif keep_mask.any():
                matrix = allocator.store_rows(shard.load_array(executor)[keep_mask])
                labels = shard.labels.take_rows(keep_mask)
                file_names = _copy_rows(shard.get_metadata_array(FILE_NAMES_ARRAY), keep_mask)
                image_counts = _copy_rows(shard.get_metadata_array(IMAGE_COUNTS_ARRAY), keep_mask)
                shards.append(GalleryShard.from_matrix(matrix, labels, file_names, image_counts))
        return Gallery(tuple(shards))

    def with_renamed(self, old_key: int, new_label: EncodedLabels, executor: Executor) -> "Gallery":
        """Give the identity ``old_key`` the single label in ``new_label``, which another identity may already have."""

        def relabel_shard(shard: GalleryShard) -> GalleryShard:
            class_mask = shard.label_keys == old_key
            if not class_mask.any():
                return shard
            union = EncodedLabels.from_parts([EncodedLabels.from_classes(shard.labels.classes), new_label])
            index_map = np.where(class_mask, union.indices[-1], union.indices[:-1])
            # Taking all rows drops the class that no row has any longer.
            labels = EncodedLabels(union.classes, index_map[shard.labels.indices]).take_rows(slice(None))
            file_names = shard.get_metadata_array(FILE_NAMES_ARRAY)
            image_counts = shard.get_metadata_array(IMAGE_COUNTS_ARRAY)
            return GalleryShard.from_matrix(shard.matrix, labels, file_names, image_counts)

        gallery = Gallery(tuple(map(relabel_shard, self.shards)))
        return gallery._merge_centroids(new_label.hash_classes(), executor) if self.has_centroids else gallery

    def compute_centroids(self, executor: Executor) -> tuple[Array, Array]:
        """Return the centroids, of shape (n_identities, n_columns), and their image counts, by label index."""
        matrix = self.to_lazy_matrix()
        label_indices = self.labels.indices
        image_counts = self.concatenate_image_counts()
        class_sizes = np.bincount(label_indices, image_counts)
        centroids = np.zeros((len(class_sizes), matrix.feature_count), np.result_type(matrix.dtype, np.float32))
        row_weights = (image_counts / class_sizes[label_indices]).astype(centroids.dtype)
        blocks = executor.to_driver_only().iter_blocks(matrix, "Computing centroids")
        start = 0
        for block in resize_blocks(blocks, _CENTROID_BATCH_SIZE):
            row_slice = slice(start, start + len(block))
            start = row_slice.stop
            order = np.argsort(label_indices[row_slice], kind="stable")
            class_indices, class_starts = np.unique(label_indices[row_slice][order], return_index=True)
            block_weights = row_weights[row_slice][order, None]
            centroids[class_indices] += np.add.reduceat(block[order] * block_weights, class_starts, dtype=float)
        return centroids, class_sizes.astype(np.int64)

    def _merge_centroids(self, label_keys: Array, executor: Executor) -> "Gallery":
        """Replace the rows of each identity in ``label_keys`` with one centroid, in a new last shard."""
        if not len(label_keys):
            return self
        selected = self.filter_rows(partial(mask_rows_by_key, label_keys), executor)
        centroids, image_counts = selected.compute_centroids(executor)
        labels = EncodedLabels.from_classes(selected.labels.classes)
        merged_shard = GalleryShard.from_matrix(as_lazy_matrix(centroids), labels, None, image_counts)
        remaining = self.filter_rows(lambda shard: ~mask_rows_by_key(label_keys, shard), executor)
        return Gallery((*remaining.shards, merged_shard))

    def _merge_small_shards(self, executor: Executor) -> "Gallery":
        """Merge the last shards while they are small and of similar size, which keeps their count logarithmic."""
        shards = list(self.shards)
        while len(shards) > 1 and _should_merge_shards(shards[-2].matrix, shards[-1].matrix):
            pair = Gallery(tuple(shards[-2:]))
            image_counts = pair.concatenate_image_counts() if pair.has_centroids else None
            block = executor.to_driver_only().load_array(pair.to_lazy_matrix(), "Reading the gallery")
            shards[-2:] = [GalleryShard.from_matrix(as_lazy_matrix(block), pair.labels, pair.file_names, image_counts)]
        return Gallery(tuple(shards))


def mask_rows_by_key(label_keys: Array | Sequence[int], shard: GalleryShard) -> Array:
    """Return a mask of the rows of ``shard`` whose identity is in ``label_keys``."""
    return np.isin(shard.label_keys, label_keys)[shard.labels.indices]


def _iter_shard_copies(
    matrices: Sequence[LazyMatrix], rows_per_shard: int, total_bytes: float, executor: Executor
) -> Iterator[LazyMatrix]:
    """Concatenate ``matrices`` horizontally, and yield a private copy of each ``rows_per_shard`` rows."""
    allocator = SpillAllocator(total_bytes, executor)
    for block in resize_blocks(iter_concatenated_blocks(matrices, executor, "Building the gallery"), rows_per_shard):
        yield allocator.store_rows(block[:])  # The block may be the user's array. A view of it is always copied.


def _should_merge_shards(earlier: LazyMatrix, later: LazyMatrix) -> bool:
    return len(earlier) <= 2 * len(later) and earlier.nbytes + later.nbytes <= _MAX_MERGED_SHARD_BYTES


def _copy_rows(array: Array | None, selection: Array | slice) -> Array | None:
    return None if array is None else array[selection].copy()
