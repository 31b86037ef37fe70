"""The validation gate, which decides what a run publishes.

New rows and new settings are tested separately, so that the rejection of one does not delay the other.
"""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace

import numpy as np

from bigface.errors import BudgetError, InputError
from bigface.execution.executor import Executor
from bigface.jobs.baseline import Baseline, search_snapshot_rows
from bigface.jobs.comparison import (
    GateProbeResults,
    compare_accuracy,
    compare_tpir,
    compute_metrics,
    compute_paired_metrics,
)
from bigface.jobs.dataset_snapshot import DatasetSnapshot
from bigface.jobs.holdout_split import HoldoutSplit
from bigface.jobs.quarantine import Quarantine
from bigface.jobs.screening import find_suspects
from bigface.linalg.blocks import Array
from bigface.recognition.model import Model
from bigface.recognition.options import RecognizerOptions

logger = logging.getLogger("bigface.job")

# Enough that a probe's list has an identity of the current model, even after the gallery has grown tenfold.
_CANDIDATE_COUNT = 32


@dataclass(frozen=True)
class CandidateModel:
    """A newly trained model that may be published."""

    model: Model
    options: RecognizerOptions
    split: HoldoutSplit
    results: GateProbeResults
    """Its results on the probes of ``split``."""


@dataclass(frozen=True)
class GateDecision:
    """The result of the gate."""

    candidate: CandidateModel | None
    """The model to publish, or None to keep the current one."""
    quarantine: Quarantine
    metrics: dict[str, float] = field(default_factory=dict)
    reasons: list[str] = field(default_factory=list)
    """Why rows or settings were rejected. They contain no labels, since they are stored and logged."""
    is_final: bool = True
    """If False, the next run tests the same data again."""


@dataclass
class ValidationGate:
    """Trains candidate models on ``snapshot``, and compares them with ``baseline``, the current model if any."""

    snapshot: DatasetSnapshot
    usable_mask: Array
    """The rows whose image quality allows them into a model."""
    baseline: Baseline | None
    must_publish: bool
    """Whether the current model has an identity that was erased, or removed and compacted."""
    train_model: Callable[[RecognizerOptions, HoldoutSplit, Executor], Model]
    log_step: Callable[[str], AbstractContextManager[None]]
    executor: Executor

    def accept_rows(self, quarantine: Quarantine, included_mask: Array | None = None) -> GateDecision:
        """Accept the rows in ``included_mask`` without any test: by default, all usable rows outside ``quarantine``."""
        if included_mask is None:
            included_mask = self.usable_mask & ~quarantine.to_mask(len(self.snapshot.faces))
        candidate = self._train_candidate(self.snapshot.job.recognizer, included_mask)
        metrics = compute_metrics(candidate.results) if self.snapshot.job.gate.enabled else {}
        return GateDecision(candidate, quarantine, metrics)

    def decide_publication(self, quarantine: Quarantine) -> GateDecision:
        """Screen the new labels, test the new settings, and test the new rows. ``quarantine`` is the previous run's."""
        baseline = self.baseline
        job = self.snapshot.job
        if baseline is None:
            decision = self.accept_rows(quarantine)
            reasons = self._check_min_accuracy(decision.metrics)
            return replace(decision, candidate=None, reasons=reasons) if reasons and not self.must_publish else decision

        pending_mask = baseline.diff.pending_mask
        trusted_mask = baseline.diff.trusted_mask
        quarantine = self._screen_labels(baseline, quarantine)
        included_mask = self.usable_mask & ~quarantine.to_mask(len(pending_mask))
        has_new_rows = bool((pending_mask & included_mask).any())
        has_edits = self.must_publish or baseline.diff.has_deletions or bool(baseline.diff.renamed_keys)
        if len(quarantine) and not (has_new_rows or has_edits or baseline.options != job.recognizer):
            reason = (
                f"All {len(quarantine):,} new or moved images are quarantined. Correct their labels, or use --force."
            )
            return GateDecision(None, quarantine, baseline.metrics, [reason])

        decision = self._test_settings(baseline, self._train_candidate(job.recognizer, included_mask), quarantine)
        if decision.reasons and not (has_new_rows or has_edits):
            return replace(decision, candidate=None)
        assert decision.candidate
        paired_metrics, drop_reasons = self._compare_with_baseline(baseline, decision.candidate)
        if not has_new_rows or job.gate.max_drop == 1:
            drop_reasons = []
        failure_reasons = drop_reasons + self._check_min_accuracy(compute_metrics(decision.candidate.results))
        decision = replace(
            decision, metrics=paired_metrics | decision.metrics, reasons=decision.reasons + failure_reasons
        )
        if not failure_reasons:
            return decision

        # The new rows degrade the model, although each passed screening. Deletions and renames are published anyway.
        if drop_reasons:
            decision = replace(decision, quarantine=quarantine.with_rows(pending_mask))
        decision = replace(decision, candidate=None)
        if not has_edits:
            return decision
        candidate = self._train_with_baseline_options(baseline, trusted_mask)
        if candidate is None:
            candidate = self._train_candidate(job.recognizer, trusted_mask)
        return replace(decision, candidate=candidate)

    def _screen_labels(self, baseline: Baseline, quarantine: Quarantine) -> Quarantine:
        """Return the new quarantine: the pending rows that are probably mislabeled. ``max_drop = 1`` disables it."""
        if not baseline.diff.pending_mask.any() or self.snapshot.job.gate.max_drop == 1:
            return Quarantine()
        with self.log_step("screen"):
            return find_suspects(self.snapshot, baseline, quarantine.to_mask(len(self.snapshot.faces)), self.executor)

    def _test_settings(self, baseline: Baseline, candidate: CandidateModel, quarantine: Quarantine) -> GateDecision:
        """Compare ``candidate`` with a control trained on the same rows with the baseline's settings.

        If accuracy or TPIR drops, the control becomes the model to publish.
        """
        settings = self.snapshot.job.gate
        metrics = compute_metrics(candidate.results)
        if candidate.options == baseline.options or settings.max_drop == 1:
            return GateDecision(candidate, quarantine, metrics)
        control_gate = replace(self, executor=self._reserve_gallery_bytes(candidate.model))
        control = control_gate._train_with_baseline_options(baseline, candidate.split.included_mask)
        if control is None:
            return GateDecision(candidate, quarantine, metrics)
        metrics |= compute_paired_metrics(candidate.results, control.results)
        drop_reasons = compare_accuracy(candidate.results, control.results, self.snapshot.label_keys, settings)
        if not drop_reasons:
            drop_reasons = compare_tpir(candidate.results, control.results, settings)
        reasons = [
            f"{reason} The new [recognizer] settings are not used. If that is intended, use --force."
            for reason in drop_reasons
        ]
        return GateDecision(control if reasons else candidate, quarantine, metrics, reasons)

    def _compare_with_baseline(
        self, baseline: Baseline, candidate: CandidateModel
    ) -> tuple[dict[str, float], list[str]]:
        """Return the paired metrics, and a reason if accuracy dropped, on probes that neither model was trained on."""
        shared_keys = baseline.trusted_keys
        probe_mask = np.isin(candidate.results.true_keys, shared_keys)
        probe_mask &= candidate.split.find_unseen_probes(baseline.diff.trained_mask)
        probe_indices = candidate.split.probe_indices[probe_mask]
        executor = self._reserve_gallery_bytes(candidate.model)
        new_results = candidate.results.take_probes(probe_mask)
        candidate_keys, top_scores = baseline.search_rows(probe_indices, _CANDIDATE_COUNT, executor)
        threshold = baseline.matcher.get_threshold(baseline.options)
        old_results = GateProbeResults(new_results.true_keys, candidate_keys, top_scores, threshold)
        # A wrong label on a probe would favor the model that has learned it.
        trusted_mask = baseline.diff.trusted_mask[probe_indices]
        drop_reasons = compare_accuracy(
            new_results.take_probes(trusted_mask),
            old_results.take_probes(trusted_mask),
            shared_keys,
            self.snapshot.job.gate,
        )
        return compute_paired_metrics(new_results, old_results), drop_reasons

    def _check_min_accuracy(self, metrics: dict[str, float]) -> list[str]:
        """Return a reason if ``min_accuracy`` is set, and the accuracy in ``metrics`` is lower or missing."""
        min_accuracy = self.snapshot.job.gate.min_accuracy
        if min_accuracy and "accuracy" not in metrics:
            return ["min_accuracy cannot be checked: no identity has 3 images that are not near-duplicates."]
        if min_accuracy and metrics["accuracy"] < min_accuracy:
            return [f"Its accuracy of {metrics['accuracy']:.1%} is below min_accuracy, {min_accuracy:.1%}."]
        return []

    def _train_with_baseline_options(self, baseline: Baseline, included_mask: Array) -> CandidateModel | None:
        """Train with the baseline's settings. Return None if they are invalid for these rows or exceed the budget."""
        try:
            return self._train_candidate(baseline.options, included_mask)
        except (InputError, BudgetError) as error:
            logger.warning("The current model's settings cannot be trained again (%s).", type(error).__name__)
            return None

    def _train_candidate(self, options: RecognizerOptions, included_mask: Array) -> CandidateModel:
        """Split the rows in ``included_mask``, train on the training rows, and search with the held-out probes."""
        snapshot = self.snapshot
        if self.baseline:
            self.baseline.unload_matcher()  # The training plan may use the whole budget.
        with self.log_step("train"):
            split = HoldoutSplit.from_mask(snapshot, included_mask, self.executor)
            model = self.train_model(options, split, self.executor)
        with self.log_step("gate"):
            executor = self._reserve_gallery_bytes(model)
            candidate_keys, top_scores = search_snapshot_rows(
                model.matcher, snapshot, split.probe_indices, _CANDIDATE_COUNT, executor
            )
        true_keys = snapshot.label_keys[snapshot.labels.indices[split.probe_indices]]
        results = GateProbeResults(true_keys, candidate_keys, top_scores, model.matcher.get_threshold(options))
        return CandidateModel(model, options, split, results)

    def _reserve_gallery_bytes(self, model: Model) -> Executor:
        """Return an executor whose budget excludes the resident gallery of ``model``."""
        return self.executor.with_reserved_bytes(model.matcher.gallery.resident_bytes)
