"""The embedding of an audit: unit vectors, after regularized whitening of the within-class scatter."""

from functools import partial

import numpy as np

from bigface.execution.budget import MemoryRequirement
from bigface.execution.executor import Executor
from bigface.execution.labels import EncodedLabels
from bigface.execution.lazy_matrix import LazyMatrix
from bigface.linalg.blocks import Array, Block, to_dense
from bigface.linalg.norms import normalize_rows
from bigface.linalg.projection import Projection

MAX_DIMENSION = 512
_MIN_SAMPLE_SIZE = 100
_MAX_SAMPLE_SIZE = 6000
# The minimum ridge, as a fraction of the mean within-class variance.
_MIN_RELATIVE_RIDGE = 0.3


def embed_for_audit(features: LazyMatrix, labels: EncodedLabels, executor: Executor) -> LazyMatrix:
    """Fit a projection on a sample of ``features``, and return their lazy float32 embeddings of unit norm."""
    row_bytes = 48 * features.feature_count + 32 * min(features.feature_count, MAX_DIMENSION)
    read_bytes = executor.add_read_requirement(features, MemoryRequirement()).estimate_min_bytes()
    min_bytes = min(len(labels), _MIN_SAMPLE_SIZE) * row_bytes + read_bytes
    executor.budget.require_bytes(min_bytes, "Learning the audit's projection")
    sample_size = min(_MAX_SAMPLE_SIZE, int(executor.budget.get_remaining_bytes(read_bytes) // row_bytes))
    sample_rows = _select_sample_rows(labels, sample_size)
    sample = to_dense(executor.load_array(features.take_rows(sample_rows), "Learning a projection"))
    projection = _fit_projection(sample, labels.take_rows(sample_rows))
    embed_block = partial(_embed_block, projection)
    return features.map_blocks(embed_block, projection.dimension, np.float32, 2 * projection.nbytes)


def _embed_block(projection: Projection, block: Block) -> Array:
    return normalize_rows(projection(block, np.float32))


def _select_sample_rows(labels: EncodedLabels, sample_size: int) -> Array:
    """Return up to ``sample_size`` ascending rows: several of each of random identities, singletons last."""
    image_counts = labels.count_rows_per_class()
    candidate_rows = labels.sample_per_class(max(8, sample_size // len(image_counts)))
    class_sort_keys = np.random.default_rng(0).random(len(image_counts)) + (image_counts == 1)
    order = np.argsort(class_sort_keys[labels.indices[candidate_rows]], kind="stable")
    return np.sort(candidate_rows[order[:sample_size]])


def _fit_projection(sample: Array, labels: EncodedLabels) -> Projection:
    """Return a projection that whitens the within-class scatter of ``sample``, of shape (n_samples, n_features).

    The ridge is large enough that the projection cannot fit an incorrect label, which would hide it.
    """
    # Each identity has equal weight. Otherwise one with most of the images would lie at the origin, with no direction.
    mean = np.average(sample.astype(float), axis=0, weights=1 / labels.count_rows_per_class()[labels.indices])
    vectors = sample - mean
    scale = np.median(np.abs(vectors).max(axis=1)) or 1.0
    vectors /= scale
    feature_count = vectors.shape[1]
    basis = np.eye(feature_count) if feature_count <= MAX_DIMENSION else _compute_pca_basis(vectors.astype(np.float32))
    vectors = normalize_rows(vectors @ basis)
    degrees_of_freedom = len(labels) - len(labels.classes)
    if degrees_of_freedom:
        class_sums = np.zeros((len(labels.classes), vectors.shape[1]))
        np.add.at(class_sums, labels.indices, vectors)
        residuals = vectors - (class_sums / labels.count_rows_per_class()[:, None])[labels.indices]
        eigenvalues, eigenvectors = np.linalg.eigh(residuals.T @ residuals)
        # The first term approximates the scatter that one mislabeled row adds along its own direction.
        ridge = eigenvalues.sum() * (3 / degrees_of_freedom + _MIN_RELATIVE_RIDGE / len(eigenvalues))
        if ridge > 1e-12:
            basis = basis @ (eigenvectors / np.sqrt(1 + eigenvalues / ridge))
    return Projection(mean, basis / scale)


def _compute_pca_basis(centered_sample: Array) -> Array:
    """Return approximate principal axes, of shape (n_features, min(MAX_DIMENSION, n_samples))."""
    from sklearn.utils.extmath import randomized_svd

    component_count = min(MAX_DIMENSION, len(centered_sample))
    return randomized_svd(centered_sample, component_count, n_iter=1, random_state=0)[2].T.astype(float)
