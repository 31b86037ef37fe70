"""The upper tail of non-mated scores, estimated from a sample of any size. docs/calibration.md derives the rule.

On the metric's normal scale, the score of a probe against one identity is modeled as ``location + scale * x``, where
x has Student's t distribution. The best score in a gallery is the maximum of one such value for each identity.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from bigface.linalg.blocks import Array

_DEGREES_OF_FREEDOM = 25
# The sample size at which the sample and the prior have equal weight.
_PRIOR_SAMPLE_SIZE = 16
# The fit uses this many of the highest scores, or three times the target rate if that is more.
_TAIL_SAMPLE_SIZE = 40
_STANDARD_ERROR_MARGIN = 1.5
_TAIL_GRID = (np.arange(64) + 0.5) / 64


class Prior(NamedTuple):
    """The prior distribution of non-mated scores on the normal scale, which dominates a small sample."""

    scale: float
    min_location: float | None
    """A lower bound of the location. None if only a sample can give the location."""
    is_centered: bool = False
    """The location is expected to be ``min_location``, so higher scores are evidence of a larger scale too."""

    def extrapolate_quantile(self, observed: float, standard: float, target: float) -> float:
        """Return the value at the standard quantile ``target``, given the value ``observed`` at ``standard``."""
        if self.min_location is None:
            return observed + self.scale * (target - standard)
        excess = max(0, observed - self.min_location - self.scale * standard)
        if self.is_centered:
            # The least-squares change of location and scale that explains the excess.
            excess *= (1 + standard * target) / (1 + standard**2)
        return self.min_location + self.scale * target + excess


@dataclass(frozen=True)
class ScoreSample:
    """Non-mated scores on the normal scale, in descending order."""

    values: Array
    cumulative_weights: Array
    """The last is the sample size: the number of identities, or of pairs of identities, that the scores come from."""

    @classmethod
    def from_values(cls, values: Array, weights: Array) -> "ScoreSample":
        order = np.argsort(-values)
        return cls(values[order], np.cumsum(weights[order], dtype=float))

    def estimate_quantile(self, rate: float, prior: Prior, sample_gallery_size: float, gallery_size: float) -> float:
        """Return the value that a fraction ``rate`` of best scores exceed in a gallery of ``gallery_size`` identities.

        The sample's values are best scores among ``sample_gallery_size`` identities. The result is infinite if neither
        they nor the prior give a location.
        """
        target = _compute_standard_quantile(rate, gallery_size)
        if not len(self.values):
            return math.inf if prior.min_location is None else prior.min_location + prior.scale * target

        sample_size = self.cumulative_weights[-1]
        tail_fraction = min(1, max(_TAIL_SAMPLE_SIZE / sample_size, 3 * rate))
        rates = tail_fraction * _TAIL_GRID
        observed = self.values[np.searchsorted(self.cumulative_weights, rates * sample_size)]
        standard = np.array([_compute_standard_quantile(grid_rate, sample_gallery_size) for grid_rate in rates])
        scale, location = np.polyfit(standard, observed, 1)
        variance = (standard.var() + (target - standard.mean()) ** 2 / 2) / (tail_fraction * sample_size)
        sample_estimate = location + scale * (target + _STANDARD_ERROR_MARGIN * math.sqrt(variance))

        prior_estimate = prior.extrapolate_quantile(observed.mean(), standard.mean(), target)
        return float(np.average([sample_estimate, prior_estimate], weights=[sample_size, _PRIOR_SAMPLE_SIZE]))


def _compute_standard_quantile(rate: float, gallery_size: float) -> float:
    """Return the value that the maximum of ``gallery_size`` t variables exceeds with probability ``rate``."""
    pair_rate = -math.expm1(math.log1p(-rate) / gallery_size)
    normal = -NormalDist().inv_cdf(max(pair_rate, 1e-300))
    # The first term of the Cornish-Fisher expansion. SciPy's exact quantile would slow the start of `identify`.
    return normal + (normal**3 + normal) / (4 * _DEGREES_OF_FREEDOM)
