"""Paired comparison of two models: on the same probes, and among the same identities."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import bdtr

from bigface.jobs.sections import GateSection
from bigface.linalg.blocks import Array


@dataclass(frozen=True)
class GateProbeResults:
    """The candidate lists of one model for a set of probes."""

    true_keys: Array
    """Shape (n_probes,): the label key of each probe."""
    candidate_keys: Array
    """Shape (n_probes, n_candidates), best first."""
    top_scores: Array
    threshold: float | None

    def take_probes(self, mask: Array) -> Self:
        return type(self)(self.true_keys[mask], self.candidate_keys[mask], self.top_scores[mask], self.threshold)

    def __len__(self) -> int:
        return len(self.true_keys)

    @property
    def correct_mask(self) -> Array:
        """The probes whose rank-1 candidate is their own identity."""
        return self.candidate_keys[:, 0] == self.true_keys

    @property
    def identified_mask(self) -> Array:
        """The probes that are correct at rank 1 and score above the threshold. Their fraction is the TPIR."""
        return self.correct_mask if self.threshold is None else self.correct_mask & (self.top_scores > self.threshold)

    def rank_within_keys(self, keys: Array) -> tuple[Array, Array]:
        """Ignore candidates outside ``keys``. Return masks of the rank-1 hits, and of probes with any candidate."""
        mask = np.isin(self.candidate_keys, keys)
        best_keys = self.candidate_keys[np.arange(len(mask)), mask.argmax(axis=1)]
        return best_keys == self.true_keys, mask.sum(axis=1) > 0


def compare_accuracy(
    new: GateProbeResults, old: GateProbeResults, shared_keys: Array, settings: GateSection
) -> list[str]:
    """Return a reason if rank-1 accuracy has dropped, with both galleries restricted to ``shared_keys``."""
    new_correct_mask, new_ranked_mask = new.rank_within_keys(shared_keys)
    old_correct_mask, old_ranked_mask = old.rank_within_keys(shared_keys)
    ranked_mask = new_ranked_mask & old_ranked_mask
    new_correct_mask = new_correct_mask[ranked_mask]
    old_correct_mask = old_correct_mask[ranked_mask]
    if not _is_significant_drop(new_correct_mask, old_correct_mask, settings):
        return []
    rates = f"{new_correct_mask.mean():.1%} and the current model {old_correct_mask.mean():.1%}"
    return [f"On {len(new_correct_mask):,} test images it scores {rates}."]


def compare_tpir(new: GateProbeResults, old: GateProbeResults, settings: GateSection) -> list[str]:
    """Return a reason if TPIR has dropped. It depends on the gallery, so both models must have the same identities."""
    # A model without a threshold accepts non-mated probes too, so its TPIR is not comparable.
    if old.threshold is None or not _is_significant_drop(new.identified_mask, old.identified_mask, settings):
        return []
    rates = f"{new.identified_mask.mean():.1%} of members and the current model {old.identified_mask.mean():.1%}"
    return [f"On {len(new):,} test images it names {rates}."]


def compute_metrics(results: GateProbeResults) -> dict[str, float]:
    """Return the probe count, the rank-1 accuracy and the TPIR, under their stored keys."""
    if not len(results):
        return {"test_images": 0}
    return {
        "test_images": len(results),
        "accuracy": float(results.correct_mask.mean()),
        "members_named": float(results.identified_mask.mean()),
    }


def compute_paired_metrics(new: GateProbeResults, old: GateProbeResults) -> dict[str, float]:
    """Return the accuracy and the TPIR of ``old``, and how much lower those of ``new`` are, under their stored keys."""
    if not len(new):
        return {}
    return {
        "current_accuracy": float(old.correct_mask.mean()),
        "drop": float(old.correct_mask.mean() - new.correct_mask.mean()),
        "current_members_named": float(old.identified_mask.mean()),
        "named_drop": float(old.identified_mask.mean() - new.identified_mask.mean()),
    }


def _is_significant_drop(new_hit_mask: Array, old_hit_mask: Array, settings: GateSection) -> bool:
    """Return whether the hit rate fell by over ``settings.max_drop``, and significantly by McNemar's exact test."""
    gained_count = (new_hit_mask & ~old_hit_mask).sum()
    lost_count = (old_hit_mask & ~new_hit_mask).sum()
    if lost_count - gained_count <= settings.max_drop * len(new_hit_mask):
        return False
    p_value = bdtr(gained_count, gained_count + lost_count, 0.5)
    return p_value <= 1 - settings.confidence
