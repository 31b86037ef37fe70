"""Grouping near-duplicate samples, in a set that need not fit in memory."""

import numpy as np

from bigface.execution.executor import Executor
from bigface.execution.labels import EncodedLabels
from bigface.execution.lazy_matrix import LazyMatrix
from bigface.linalg.blocks import Array
from bigface.linalg.near_duplicates import MAX_SKETCH_WIDTH, WORKING_BYTES, group_sketches, sketch_rows
from bigface.recognition.feature_dataset import FeatureDataset
from bigface.recognition.training.training_config import resolve_main_feature

_INDEX_BYTES_PER_ROW = 96
_MIN_BATCH_ROWS = 1024
# Rows of this many identities join each batch, so that it has a reference distance even if it holds one identity.
_REFERENCE_IDENTITY_COUNT = 32


def find_near_duplicates(
    samples: FeatureDataset,
    labels: EncodedLabels,
    executor: Executor,
    row_indices: Array | None = None,
    feature: str = "auto",
) -> Array:
    """Group the bursts, video frames and copies of each identity, within the executor's budget.

    Parameters
    ----------
    samples : FeatureDataset
    labels : EncodedLabels
        One for each sample.
    executor : Executor
    row_indices : ascending integer array of shape (m,), optional
        The rows to group, by default all. Give all the rows of an identity: a subset can break a chain of frames.
    feature : str
        The feature to compare. By default it is the descriptors, else gradients, else the samples themselves.

    Returns
    -------
    integer array of shape (m,)
        For each of those rows, the row index in ``samples`` of the first row of its group.
    """
    row_indices = np.arange(len(labels)) if row_indices is None else row_indices
    label_indices = labels.indices[row_indices]
    # An identity's only row is its own group, and need not be read.
    candidate_indices = np.flatnonzero((np.bincount(label_indices) > 1)[label_indices])
    first_rows = row_indices.copy()
    if not len(candidate_indices):
        return first_rows
    candidate_indices = candidate_indices[np.argsort(label_indices[candidate_indices], kind="stable")]
    reference_rows = _select_reference_rows(labels)
    sketches = _map_to_sketches(samples.get_features(resolve_main_feature(feature, samples)))
    executor = executor.select_for_data(sketches)
    row_bytes = sketches.row_bytes + _INDEX_BYTES_PER_ROW
    max_batch_rows = max(_MIN_BATCH_ROWS, int((executor.budget.cache_bytes / 2 - WORKING_BYTES) // row_bytes))
    for batch in _split_between_labels(candidate_indices, label_indices[candidate_indices], max_batch_rows):
        extra_rows = reference_rows[~np.isin(labels.indices[reference_rows], label_indices[batch])]
        batch_rows = np.union1d(row_indices[batch], extra_rows)
        batch_executor = executor.with_reserved_bytes(len(batch_rows) * row_bytes)
        block = batch_executor.load_array(sketches.take_rows(batch_rows), "Finding near-duplicates")
        group_indices = group_sketches(block, labels.indices[batch_rows])
        _, first_indices = np.unique(group_indices, return_index=True)
        requested_groups = group_indices[np.searchsorted(batch_rows, row_indices[batch])]
        first_rows[batch] = batch_rows[first_indices[requested_groups]]
    return first_rows


def _map_to_sketches(features: LazyMatrix) -> LazyMatrix:
    dimension = min(features.feature_count, MAX_SKETCH_WIDTH)
    return features.map_blocks(sketch_rows, dimension, np.float32, temporary_bytes=WORKING_BYTES // 3)


def _select_reference_rows(labels: EncodedLabels) -> Array:
    """Return the first row of each of the first `_REFERENCE_IDENTITY_COUNT` identities."""
    row_indices = np.flatnonzero(labels.indices < _REFERENCE_IDENTITY_COUNT)
    _, first_indices = np.unique(labels.indices[row_indices], return_index=True)
    return row_indices[first_indices]


def _split_between_labels(indices: Array, sorted_labels: Array, max_count: int) -> list[Array]:
    """Split ``indices`` into batches of at most ``max_count``. Only a label that exceeds it spans two batches."""
    batches = []
    start = 0
    while start < len(indices):
        stop = start + max_count
        if stop < len(indices) and sorted_labels[stop] != sorted_labels[start]:
            stop = int(np.searchsorted(sorted_labels, sorted_labels[stop]))
        batches.append(indices[start:stop])
        start = stop
    return batches
