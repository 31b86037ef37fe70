"""Reconstruction of each sample from its nearest neighbors, as in locally linear embedding."""

import numpy as np

from bigface.linalg.blocks import TILE_VALUES, Array, iter_slices


def compute_residual_scatter(groups: Array, neighbor_count: int, ridge: float) -> Array:
    """Return the d x d scatter of the residuals when each sample is reconstructed from neighbors in its group.

    ``groups`` has shape (g, m, d), with m >= 2, and is centered in place. The reconstruction weights sum to 1.
    ``ridge`` times the trace of each local Gram matrix is added to its diagonal.
    """
    group_count, group_size, dimension = groups.shape
    neighbor_count = min(neighbor_count, group_size - 1)
    groups -= groups.mean(axis=1, keepdims=True)
    half_squared_norms = np.einsum("gmd,gmd->gm", groups, groups)[:, None] / 2
    group_indices = np.arange(group_count)[:, None, None]
    scatter = np.zeros((dimension, dimension))
    batch_size = max(64, 4 * TILE_VALUES // (group_count * max(group_size, neighbor_count * dimension)))
    for row_slice in iter_slices(group_size, batch_size):
        samples = groups[:, row_slice]
        # x'z - |z|^2 / 2 ranks the candidates z as -|x - z|^2 does. A sample is not its own neighbor.
        similarities = samples @ groups.transpose(0, 2, 1) - half_squared_norms
        row_indices = np.arange(row_slice.start, row_slice.stop)
        similarities[:, row_indices - row_slice.start, row_indices] = -np.inf
        offsets = groups[group_indices, np.argpartition(similarities, -neighbor_count, axis=2)[..., -neighbor_count:]]
        offsets -= samples[:, :, None]
        local_grams = offsets @ offsets.swapaxes(2, 3)
        traces = np.trace(local_grams, axis1=2, axis2=3)[..., None, None]
        local_grams += np.where(traces > 0, ridge * traces, 1) * np.eye(neighbor_count)
        weights = np.linalg.solve(local_grams, np.ones((neighbor_count, 1)))
        weights /= weights.sum(axis=2, keepdims=True)
        residuals = (weights.swapaxes(2, 3) @ offsets).reshape(-1, dimension)
        scatter += residuals.T @ residuals
    return scatter
