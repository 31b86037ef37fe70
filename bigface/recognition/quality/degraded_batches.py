"""Finding the images that belong to a degraded batch, given how near each is to the quality limits.

Some images of such a batch fall just within the limits. One that remained would attract false matches, which
calibration could not observe without the others. So the images beyond the limits count as evidence against the rest.
"""

import numpy as np

from bigface.execution.executor import Executor
from bigface.execution.lazy_matrix import LazyMatrix
from bigface.linalg.blocks import Array, iter_slices

# Fractions of a limit. About 7%, 0.4% and 0.02% of the faces in news photos exceed them.
_SUSPECT_RATIO = 0.68
_BORDERLINE_RATIO_IN_IDENTITY = 0.8
_BORDERLINE_RATIO_IN_SET = 0.9

_MAX_SAMPLE_SIZE = 256
_BATCH_SIZE = 4096
# In mean cosine. With a smaller gap the degraded faces do not form a cluster.
_MIN_CLUSTER_GAP = 0.1
# A suspect image joins the cluster if its mean cosine covers this fraction of the gap.
_MEMBER_GAP_FRACTION = 0.7


def mask_degraded_images(
    defect_ratios: Array, label_indices: Array, descriptors: LazyMatrix | None, executor: Executor
) -> Array:
    """Return a mask of the images to exclude from the gallery.

    Parameters
    ----------
    defect_ratios : ndarray of shape (n_images,)
        Each image's worst defect, divided by its limit.
    label_indices : ndarray of shape (n_images,)
    descriptors : LazyMatrix of shape (n_images, n_features), optional
        Unit rows. They are read only if an image exceeds a limit.
    executor : Executor
    """
    degraded_mask = defect_ratios > 1
    if not degraded_mask.any():
        return degraded_mask
    degraded_mask |= _mask_borderline_images(defect_ratios, label_indices, _BORDERLINE_RATIO_IN_IDENTITY)
    degraded_mask |= _mask_borderline_images(defect_ratios, np.zeros_like(label_indices), _BORDERLINE_RATIO_IN_SET)
    if descriptors is not None:
        executor = executor.select_for_data(descriptors)
        degraded_mask[_find_cluster_members(defect_ratios, label_indices, descriptors, executor)] = True
    return degraded_mask


def _mask_borderline_images(defect_ratios: Array, group_indices: Array, min_ratio: float) -> Array:
    """Return a mask of the images just within the limits, in groups that have at least as many beyond them."""
    borderline_mask = (min_ratio < defect_ratios) & (defect_ratios <= 1)
    degraded_group_mask = np.bincount(group_indices, defect_ratios > 1) >= np.bincount(group_indices, borderline_mask)
    return borderline_mask & degraded_group_mask[group_indices]


def _find_cluster_members(
    defect_ratios: Array, label_indices: Array, descriptors: LazyMatrix, executor: Executor
) -> Array:
    """Return the indices of suspect images that resemble other identities' degraded faces nearly as those do."""
    anchor_indices = _sample_indices(defect_ratios > 1)
    control_indices = _sample_indices(defect_ratios <= _SUSPECT_RATIO)
    suspect_indices = np.flatnonzero((defect_ratios > _SUSPECT_RATIO) & (defect_ratios <= 1))
    if not (len(suspect_indices) and len(control_indices) and np.ptp(label_indices[anchor_indices])):
        return suspect_indices[:0]

    def read_descriptors(row_indices: Array) -> Array:
        return executor.load_array(descriptors.take_rows(row_indices), "Measuring face quality")

    def compute_mean_cosines(row_indices: Array) -> Array:
        """Return each row's mean cosine with the anchors of other identities."""
        cosines = read_descriptors(row_indices) @ anchor_descriptors.T
        return cosines.mean(axis=1, where=label_indices[row_indices, None] != label_indices[anchor_indices])

    anchor_descriptors = read_descriptors(anchor_indices)
    anchor_cosine = np.median(compute_mean_cosines(anchor_indices))
    control_cosine = np.median(compute_mean_cosines(control_indices))
    gap = anchor_cosine - control_cosine
    if gap < _MIN_CLUSTER_GAP:
        return suspect_indices[:0]
    batch_slices = iter_slices(len(suspect_indices), _BATCH_SIZE)
    suspect_cosines = np.concatenate([compute_mean_cosines(suspect_indices[batch]) for batch in batch_slices])
    return suspect_indices[suspect_cosines > control_cosine + _MEMBER_GAP_FRACTION * gap]


def _sample_indices(mask: Array) -> Array:
    """Return at most `_MAX_SAMPLE_SIZE` evenly spaced indices at which ``mask`` is True."""
    indices = np.flatnonzero(mask)
    return indices[:: len(indices) // _MAX_SAMPLE_SIZE + 1]
