"""Similarity scores between embeddings. A higher score always means more similar."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from bigface.errors import require_choice
from bigface.linalg.blocks import Array
from bigface.linalg.norms import is_float32_safe, normalize_rows, replace_zero_norms

# Above this mean cosine with their center, rows differ in too few float32 digits to be ranked in float32.
_MAX_FLOAT32_MEAN_COSINE = 0.995


class InnerProductOperands(NamedTuple):
    """Transformed probes and rows, such that ``probes @ rows.T + offsets[:, None]`` increases with their score."""

    probes: Array
    rows: Array
    offsets: Array


@dataclass(frozen=True)
class Similarity(ABC):
    """A score that is an increasing function of an inner product, so that one matrix product ranks many pairs."""

    @abstractmethod
    def score_pairs(self, left: Array, right: Array) -> Array:
        """Return the float64 score of ``left[i]`` against ``right[i]`` for each i."""

    def score_all_pairs(self, probes: Array, rows: Array) -> Array:
        """Return the scores of shape (len(probes), len(rows)), to about the precision of the inputs' dtype."""
        operands = self.build_operands(probes, rows)
        return self.to_scores(operands.probes @ operands.rows.T + operands.offsets[:, None])

    @abstractmethod
    def build_operands(self, probes: Array, rows: Array) -> InnerProductOperands:
        """Return the operands whose inner products rank ``rows`` for each of ``probes``."""

    @abstractmethod
    def to_scores(self, inner_products: Array) -> Array:
        """Convert inner products of the operands, including their offsets, to scores."""

    @abstractmethod
    def to_inner_products(self, scores: Array) -> Array:
        """Invert `to_scores`."""


class InnerProduct(Similarity):
    """The inner product of the unnormalized rows."""

    def score_pairs(self, left: Array, right: Array) -> Array:
        return np.vecdot(left.astype(float), right.astype(float))

    def build_operands(self, probes: Array, rows: Array) -> InnerProductOperands:
        return InnerProductOperands(probes, rows, np.zeros(len(probes), rows.dtype))

    def to_scores(self, inner_products: Array) -> Array:
        return inner_products

    def to_inner_products(self, scores: Array) -> Array:
        return scores


class Metric(Similarity):
    """A similarity that decreases with a Euclidean distance, and for which thresholds can be calibrated."""

    name: ClassVar[str]
    is_scale_invariant: ClassVar[bool]
    """Whether scores are unchanged when every embedding is multiplied by the same number."""

    @abstractmethod
    def to_points(self, rows: Array) -> Array:
        """Map ``rows`` to points between which a higher score means a shorter Euclidean distance."""

    @abstractmethod
    def compute_squared_radius(self, scores: Array) -> Array:
        """Bound the squared distance between the points of a pair that reaches each score, allowing for rounding."""

    @abstractmethod
    def normalize_scores(self, scores: Array, typical_distance: float) -> Array:
        """Map ``scores``, in order, onto [0, 1] for a histogram. ``typical_distance`` scales an unbounded metric."""

    @abstractmethod
    def to_normal_scale(self, scores: Array) -> Array:
        """Map ``scores``, in order, to an unbounded scale on which non-mated scores are nearly normal."""

    @abstractmethod
    def from_normal_scale(self, value: float) -> float:
        """Invert `to_normal_scale` for one value."""

    @abstractmethod
    def compute_max_threshold(self, non_mated_scores: Array) -> float:
        """Return a threshold that the score of an image against itself exceeds, allowing for rounding."""


class Cosine(Metric):
    """The cosine of the angle between two rows. A zero row scores 0 against every row."""

    name = "cosine"
    is_scale_invariant = True

    def score_pairs(self, left: Array, right: Array) -> Array:
        left = left.astype(float)
        right = right.astype(float)
        norm_products = np.sqrt(np.vecdot(left, left)) * np.sqrt(np.vecdot(right, right))
        return np.vecdot(left, right) / replace_zero_norms(norm_products)

    def build_operands(self, probes: Array, rows: Array) -> InnerProductOperands:
        unit_rows = normalize_rows(rows)
        needs_float64 = (
            unit_rows.dtype != np.float64
            and np.linalg.norm(_estimate_median_row(unit_rows)) > _MAX_FLOAT32_MEAN_COSINE
            and len(rows) > 1
        )
        if needs_float64:
            return self.build_operands(probes.astype(float), rows.astype(float))
        return InnerProductOperands(normalize_rows(probes), unit_rows, np.zeros(len(probes), unit_rows.dtype))

    def to_scores(self, inner_products: Array) -> Array:
        return inner_products

    def to_inner_products(self, scores: Array) -> Array:
        return scores

    def to_points(self, rows: Array) -> Array:
        return normalize_rows(rows)

    def compute_squared_radius(self, scores: Array) -> Array:
        return (np.sqrt(2 * np.maximum(1 - scores, 0)) + 1e-5) ** 2

    def normalize_scores(self, scores: Array, typical_distance: float) -> Array:
        return (scores + 1) / 2

    def to_normal_scale(self, scores: Array) -> Array:
        """Apply Fisher's z-transformation."""
        return np.arctanh(np.clip(scores.astype(float), 1e-15 - 1, 1 - 1e-15))

    def from_normal_scale(self, value: float) -> float:
        return math.tanh(value)

    def compute_max_threshold(self, non_mated_scores: Array) -> float:
        margin = np.clip(1e-2 * (1 - np.median(non_mated_scores)), 1e-14, 1e-5)
        return 1 - float(margin)


class Euclidean(Metric):
    """The negated Euclidean distance. The inner product of its operands is minus half the squared distance."""

    name = "euclidean"
    is_scale_invariant = False

    def score_pairs(self, left: Array, right: Array) -> Array:
        differences = left.astype(float) - right.astype(float)
        return -np.sqrt(np.vecdot(differences, differences))

    def build_operands(self, probes: Array, rows: Array) -> InnerProductOperands:
        # Distances do not depend on the origin, and suffer less cancellation when it lies among the rows.
        origin = _estimate_median_row(rows)
        with np.errstate(over="ignore"):
            shifted_probes = probes - origin
            shifted_rows = rows - origin
        probe_squared_norms = np.einsum("ij,ij->i", shifted_probes, shifted_probes)
        row_squared_norms = np.einsum("ij,ij->i", shifted_rows, shifted_rows)
        if shifted_rows.dtype != np.float64:
            max_squared_norm = row_squared_norms.max()
            if not is_float32_safe(np.array([max_squared_norm, max_squared_norm + probe_squared_norms.max()])).all():
                return self.build_operands(probes.astype(float), rows.astype(float))
        return InnerProductOperands(
            probes=np.column_stack([shifted_probes, np.ones(len(probes), shifted_rows.dtype)]),
            rows=np.column_stack([shifted_rows, row_squared_norms / -2]),
            offsets=probe_squared_norms / -2,
        )

    def to_scores(self, inner_products: Array) -> Array:
        return -np.sqrt(np.maximum(-2 * inner_products, 0))

    def to_inner_products(self, scores: Array) -> Array:
        return np.square(scores) / -2

    def to_points(self, rows: Array) -> Array:
        return rows

    def compute_squared_radius(self, scores: Array) -> Array:
        return np.square(scores) * (1 + 1e-12)

    def normalize_scores(self, scores: Array, typical_distance: float) -> Array:
        return typical_distance / (typical_distance - scores)

    def to_normal_scale(self, scores: Array) -> Array:
        """Return the negated logarithm of each distance. A distance of 0 counts as the smallest positive one."""
        distances = -scores.astype(float)
        min_distance = distances[distances > 0].min() if distances.any() else 1e-300
        return -np.log(np.maximum(distances, min_distance))

    def from_normal_scale(self, value: float) -> float:
        return -math.exp(-value)

    def compute_max_threshold(self, non_mated_scores: Array) -> float:
        return 1e-3 * float(np.median(non_mated_scores))


INNER_PRODUCT = InnerProduct()
COSINE = Cosine()
EUCLIDEAN = Euclidean()
METRICS: dict[str, Metric] = {metric.name: metric for metric in (COSINE, EUCLIDEAN)}


def resolve_metric(name: str, dimension: int) -> Metric:
    """Return the metric called ``name``, for embeddings with ``dimension`` values.

    ``"auto"`` selects the cosine, except in one dimension, where the cosine is only a sign.
    """
    require_choice("metric", name, ("auto", *METRICS))
    return METRICS.get(name, COSINE if dimension > 1 else EUCLIDEAN)


def _estimate_median_row(rows: Array) -> Array:
    """Return the columnwise median of about nine evenly spaced ``rows``, which is robust to an outlier."""
    sorted_sample = np.sort(rows[:: max(1, len(rows) // 9)], axis=0)
    return sorted_sample[len(sorted_sample) // 2]
