"""Finding the enrolled image that is nearest to a probe, for an identity that was matched by its centroid."""

import numpy as np

from bigface.execution.executor import Executor
from bigface.linalg.blocks import Array, iter_tile_slices
from bigface.linalg.norms import compute_squared_norms
from bigface.recognition.gallery import Gallery
from bigface.recognition.gallery_shards import GalleryShard


class NearestImageLookup:
    """Compares images by the Euclidean distance of their first ``feature_count`` features, without embedding them."""

    def __init__(self, gallery: Gallery, feature_count: int) -> None:
        self.gallery = gallery
        self.feature_count = feature_count
        self.rows_by_identity = np.argsort(gallery.labels.indices, kind="stable")
        self.class_sizes = gallery.labels.count_rows_per_class()
        self.class_starts = np.cumsum(self.class_sizes) - self.class_sizes

    def find_nearest_images(self, probes: Array, label_indices: Array, executor: Executor) -> Array:
        """Return the file name of each candidate identity's image that is nearest to its probe.

        ``probes`` has features, of shape (n_probes, n_features). ``label_indices`` and the result have the shape
        (n_probes, n_candidates).
        """
        max_pairs_per_probe = label_indices.shape[1] * int(self.class_sizes.max())
        row_indices = np.concatenate(
            [
                self._find_nearest_rows(probes[probe_slice], label_indices[probe_slice], executor)
                for probe_slice in iter_tile_slices(len(probes), max_pairs_per_probe)
            ]
        )
        return self.gallery.gather_metadata(row_indices, GalleryShard.get_file_names).reshape(label_indices.shape)

    def _find_nearest_rows(self, probes: Array, label_indices: Array, executor: Executor) -> Array:
        """Return the nearest gallery row for each element of the flattened ``label_indices``."""
        # There is one (probe, gallery row) pair for each image of each candidate, ordered by candidate.
        pair_counts = self.class_sizes[label_indices.ravel()]
        pair_starts = np.cumsum(pair_counts) - pair_counts
        candidate_indices = np.repeat(np.arange(label_indices.size), pair_counts)
        offsets = self.class_starts[label_indices.ravel()] - pair_starts
        row_indices = self.rows_by_identity[np.arange(len(candidate_indices)) + offsets[candidate_indices]]
        distances = self._compute_squared_distances(
            probes, candidate_indices // label_indices.shape[1], row_indices, executor
        )
        return row_indices[np.lexsort((distances, candidate_indices))[pair_starts]]

    def _compute_squared_distances(
        self, probes: Array, probe_indices: Array, row_indices: Array, executor: Executor
    ) -> Array:
        """Return the squared distance between ``probes[probe_indices[i]]`` and gallery row ``row_indices[i]``."""
        distances = np.empty(len(row_indices))
        shard_stop = 0
        for shard in self.gallery.shards:
            shard_start = shard_stop
            shard_stop += len(shard.matrix)
            pair_indices = np.flatnonzero((shard_start <= row_indices) & (row_indices < shard_stop))
            if not len(pair_indices):
                continue
            block = shard.load_array(executor)
            for tile_slice in iter_tile_slices(len(pair_indices), self.feature_count):
                tile = pair_indices[tile_slice]
                probe_features = probes[probe_indices[tile], : self.feature_count]
                gallery_features = block[row_indices[tile] - shard_start, : self.feature_count]
                dtype = np.result_type(probe_features, gallery_features, np.float32)
                distances[tile] = compute_squared_norms(np.subtract(probe_features, gallery_features, dtype=dtype))
        return distances
