"""A scalar quantizer whose int8 products rule out most pairs of a probe and a row, with no false negatives.

A row g is quantized as s g' + e, and a probe q as t q' + f, where g' and q' are int8. By the Cauchy-Schwarz inequality,

    q.g <= t s (q'.g') + |q| |e| + |f| (|g| + |e|),

and the pair lies within a distance r only if q.g >= (|q|^2 + |g|^2 - r^2) / 2. Rows are sorted by norm and divided into
groups. Each group has one scale s and bounds on |e| and |g| for its rows, so the test is one integer comparison.
"""

from collections.abc import Iterator

import numkong
import numpy as np

from bigface.linalg.blocks import Array, iter_slices
from bigface.linalg.norms import is_float32_safe, replace_zero_norms

GROUP_ROWS = 256
MAX_DIMENSION = 1 << 17
"""With more dimensions, a product could overflow int32."""

# Bounds the relative rounding error of a norm that is summed in float32.
_NORM_TOLERANCE = 1e-4
_MAX_TILE_PRODUCT_COUNT = 1 << 19
_INT32 = np.iinfo(np.int32)


class Int8Prefilter:
    """Points of shape (n, d), quantized to a quarter of their float32 size.

    Attributes
    ----------
    origin : array of shape (d,)
        Points are quantized relative to this one.
    order : integer array of shape (n,)
        The indices of the points, by ascending norm. ``quantized`` is in this order.
    quantized : int8 array of shape (group_count * GROUP_ROWS, d)
        The last group is padded with zeros.
    scales, max_errors, min_squared_norms, max_norms : arrays of shape (group_count, 1)
        Each group's s, upper bound on |e|, lower bound on |g|^2, and upper bound on |g| + |e|.
    """

    def __init__(self, points: Array) -> None:
        # The quantization error grows with the distance from the origin. A median keeps an outlier from displacing it.
        sample = points[:: max(1, len(points) // 128)]
        self.origin = np.median(sample.astype(float), axis=0).astype(points.dtype)
        batch_slices = iter_slices(len(points), 4 * GROUP_ROWS)
        squared_norms = np.concatenate([self._subtract_origin(points[row_slice])[1] for row_slice in batch_slices])
        self.order = np.argsort(squared_norms).astype(np.int32)

        group_slices = list(iter_slices(len(points), GROUP_ROWS))
        self.quantized = np.zeros((len(group_slices) * GROUP_ROWS, points.shape[1]), np.int8)
        self.scales = np.empty((len(group_slices), 1))
        self.max_errors = np.empty((len(group_slices), 1))
        for group_index, row_slice in enumerate(group_slices):
            shifted, _ = self._subtract_origin(points.take(self.order[row_slice], axis=0))
            max_magnitude = max(shifted.max(), -shifted.min())
            self.quantized[row_slice], self.scales[group_index], errors = _quantize_points(shifted, max_magnitude)
            self.max_errors[group_index] = errors.max()

        squared_norms = squared_norms[self.order, None].astype(float)
        last_positions = [row_slice.stop - 1 for row_slice in group_slices]
        self.min_squared_norms = squared_norms[::GROUP_ROWS] * (1 - _NORM_TOLERANCE)
        self.max_norms = np.sqrt(squared_norms[last_positions]) * (1 + _NORM_TOLERANCE) + self.max_errors

    def __len__(self) -> int:
        return len(self.order)

    def _subtract_origin(self, points: Array) -> tuple[Array, Array]:
        """Return ``points - origin``, in a dtype that can represent their squares, and their squared norms."""
        with np.errstate(over="ignore"):
            shifted = points - self.origin
        squared_norms = np.einsum("ij,ij->i", shifted, shifted)
        if shifted.dtype != np.float64 and not is_float32_safe(squared_norms).all():
            return self._subtract_origin(points.astype(float))
        return shifted, squared_norms


class QuantizedQueries:
    """Probes that are quantized for one ``prefilter``.

    A ``row_slice`` refers to the prefilter's order, and must start at a multiple of `GROUP_ROWS`.
    """

    def __init__(self, prefilter: Int8Prefilter, probes: Array) -> None:
        self.prefilter = prefilter
        self.probe_count = len(probes)
        shifted = probes - prefilter.origin.astype(float)
        self.squared_norms = np.vecdot(shifted, shifted)
        quantized, self.scales, self.errors = _quantize_points(shifted, np.abs(shifted).max(axis=1, keepdims=True))
        self.packed = numkong.dots_pack(quantized)

    def compute_products(self, row_slice: slice = slice(None)) -> Array:
        """Return the integer products q'.g', of shape (group_count, GROUP_ROWS, probe_count)."""
        products = numkong.dots_packed(self.prefilter.quantized[row_slice], self.packed)
        return np.asarray(products).reshape(-1, GROUP_ROWS, self.probe_count)

    def compute_product_bounds(self, squared_radii: Array, group_slice: slice = slice(None)) -> Array:
        """Return the minimum q'.g' of a pair within each probe's radius, of shape (group_count, 1, probe_count)."""
        prefilter = self.prefilter
        probe_terms = self.squared_norms * (1 - _NORM_TOLERANCE) - squared_radii
        bounds = (prefilter.min_squared_norms[group_slice] + probe_terms) / 2
        bounds -= (
            prefilter.max_errors[group_slice] * np.sqrt(self.squared_norms)
            + prefilter.max_norms[group_slice] * self.errors
        )
        bounds /= prefilter.scales[group_slice] * self.scales.T
        return np.floor(bounds).clip(_INT32.min, _INT32.max).astype(np.int32)[:, None]

    def iter_candidate_masks(self, squared_radii: Array, row_slice: slice) -> Iterator[tuple[slice, Array]]:
        """Yield tiles of ``row_slice``, each with the mask of the pairs that may lie within their probe's radius.

        A mask has shape (tile_row_count, probe_count).
        """
        group_slice = slice(row_slice.start // GROUP_ROWS, -(-row_slice.stop // GROUP_ROWS))
        bounds = self.compute_product_bounds(squared_radii, group_slice)
        groups_per_tile = max(1, _MAX_TILE_PRODUCT_COUNT // (GROUP_ROWS * self.probe_count))
        for tile_groups in iter_slices(len(bounds), groups_per_tile):
            start = row_slice.start + tile_groups.start * GROUP_ROWS
            stop = row_slice.start + tile_groups.stop * GROUP_ROWS
            mask = (self.compute_products(slice(start, stop)) >= bounds[tile_groups]).reshape(-1, self.probe_count)
            yield slice(start, min(stop, row_slice.stop)), mask[: row_slice.stop - start]


def _quantize_points(points: Array, max_magnitude: Array) -> tuple[Array, Array, Array]:
    """Return ``points`` as int8 multiples of a scale, that scale, and a bound on the norm of each point's error.

    ``max_magnitude`` is the value that maps to 127: one for all points, or one for each, of shape (n, 1).
    """
    scale = replace_zero_norms(max_magnitude / 127)
    residuals = points / scale
    quantized = np.rint(residuals)
    residuals -= quantized
    # The division itself may be wrong by one unit in the last place of 127.
    division_error = 2e-5 * np.sqrt(points.shape[1])
    errors = np.sqrt(np.einsum("ij,ij->i", residuals, residuals)) * (1 + _NORM_TOLERANCE) + division_error
    return quantized.astype(np.int8), scale, errors * np.ravel(scale).astype(float)
