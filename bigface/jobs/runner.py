"""One run of a job: ingest, take a snapshot of the face set, train, validate and publish."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any

import numpy as np

from bigface.caching import cached_property
from bigface.dataset.faceset import FACE_SET_KIND, FaceSet
from bigface.dataset.ingest_report import IngestReport
from bigface.dataset.row_metadata import ROW_HASH
from bigface.errors import InputError, StoreError
from bigface.execution.executor import Executor
from bigface.jobs.baseline import Baseline
from bigface.jobs.cluster_connection import connect_cluster, require_worker_access
from bigface.jobs.comparison import compute_metrics
from bigface.jobs.config import Job, options_to_json, read_job
from bigface.jobs.dataset_snapshot import DatasetSnapshot, compute_digest
from bigface.jobs.error_formatting import translate_job_errors
from bigface.jobs.gate import CandidateModel, GateDecision, ValidationGate
from bigface.jobs.holdout_split import HoldoutSplit
from bigface.jobs.job_plan import build_ingest_pipeline, build_training_plan, estimate_job_bytes
from bigface.jobs.quarantine import Quarantine
from bigface.jobs.registry import ModelRegistry
from bigface.jobs.retention import drop_erased_versions, finish_pending_purge
from bigface.jobs.supervision import classify_error, enforce_deadline, write_metrics
from bigface.jobs.training_manifest import TrainingManifest
from bigface.jobs.workspace import (
    CHECKPOINT_DIRECTORY,
    STATISTICS_DIRECTORY,
    IncrementalStatistics,
    StoredCheckpoints,
    delete_obsolete_work,
    delete_work_directory,
)
from bigface.recognition.model import Model
from bigface.recognition.options import RecognizerOptions
from bigface.recognition.persistence.inspection import summarize_model
from bigface.recognition.persistence.model_store import REGISTRY_KIND, write_checkpoint
from bigface.recognition.quality.screening import screen_training_set
from bigface.recognition.recognizer import Recognizer
from bigface.recognition.training.trainer import execute_plan
from bigface.storage.addresses import PathLike, resolve_location
from bigface.storage.store import CommitConflictError, Manifest, VersionedStore

logger = logging.getLogger("bigface.job")

_EVIDENCE_KEYS = ("threshold", "held_out_images", "accuracy", "members_named")
_MAX_SUSPECT_COUNT = 20


@translate_job_errors()
def run_job(job: PathLike | Job, force: bool = False, restore: str | Sequence[str] = ()) -> dict[str, Any]:
    """Run a job once: ingest its source, train a model, and publish it if it passes the gate.

    It is safe to kill a run, to repeat it, and to overlap it with another. Any failure is raised.

    Parameters
    ----------
    job : path or Job
        The job file.
    force : bool, default False
        Train even if nothing has changed, and publish regardless of the gate, including the quarantined images.
    restore : str or list of str, optional
        The labels of erased or removed identities to ingest from the source again.

    Returns
    -------
    dict
        ``status`` is ``"published"``, ``"unchanged"``, ``"rejected"`` or, if an erasure left too few identities to
        train on, ``"withdrawn"``. ``version`` is the number of the current model, ``metrics`` has the gate's
        measurements, ``reasons`` explains any rejection, and ``quarantine`` lists the excluded images.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> import bigface as bf
    >>> directory = pathlib.Path(tempfile.mkdtemp())
    >>> images, labels = bf.synthetic_faces(10, 6, size=(24, 28))
    >>> faces = bf.FaceSet.from_arrays(images, labels, directory / "faces.zarr")
    >>> with open(directory / "job.toml", "w") as file:
    ...     print('store = "faces.zarr"', file=file)
    ...     print('models = "models"', file=file)
    >>> bf.run_job(directory / "job.toml")["status"]
    'published'
    >>> bf.run_job(directory / "job.toml")["status"]
    'unchanged'
    """
    job = read_job(job)
    restored_labels = (restore,) if isinstance(restore, str) else tuple(restore)
    if restored_labels and not job.source:
        raise InputError("This job has no source to restore an identity from. Use bigface ingest --restore.")
    model_store = VersionedStore.from_path(job.models, REGISTRY_KIND)
    start_time = time.monotonic()
    model_store.prepare_write()
    model_store.write_head_file()
    outcome: dict[str, Any] = {"status": "failed"}
    try:
        with JobRunner.open(job, force, restored_labels) as runner:
            outcome = runner.execute_steps()
        return outcome
    except BaseException as error:
        outcome["cause"] = classify_error(error)
        raise
    finally:
        outcome["seconds"] = round(time.monotonic() - start_time, 3)
        _log_outcome(outcome)
        _export_metrics(job, model_store, outcome)


def _export_metrics(job: Job, model_store: VersionedStore, outcome: dict[str, Any]) -> None:
    """Write the Prometheus metrics of ``outcome``. After a failure, those of the current model are repeated."""
    metrics_path = job.metrics_file or model_store.location / "metrics.prom"
    if outcome["status"] != "failed":
        write_metrics(resolve_location(metrics_path), job.models, outcome)
        return
    with suppress(OSError):  # It must not replace the run's own error, such as a full disk.
        write_metrics(resolve_location(metrics_path), job.models, _read_last_outcome(model_store) | outcome)


def _log_outcome(outcome: dict[str, Any]) -> None:
    """Log the event "finished", with counts in place of lists of labels, since an erasure cannot reach the logs."""
    is_rejected = outcome["status"] == "rejected"
    if is_rejected:
        logger.warning("The run was rejected. %s", " ".join(outcome["reasons"]))
    elif outcome.get("quarantined"):
        count_text = f"{outcome['quarantined']:,}"
        logger.warning("The gate keeps %s images in quarantine. The run's result lists them.", count_text)
    fields = outcome | {key: len(outcome.get(key, ())) for key in ("suspects", "low_quality", "people_left_out")}
    if fields["low_quality"]:
        logger.warning("%s images of low quality are left out. The run's result lists them.", fields["low_quality"])
    fields.pop("quarantine", None)
    logger.log(logging.WARNING if is_rejected else logging.INFO, "finished", extra={"fields": fields})


def _read_last_outcome(model_store: VersionedStore) -> dict[str, Any]:
    """Return what the last completed run reported about the current model, or an empty dict if that is unreadable."""
    with suppress(OSError):
        registry = ModelRegistry(model_store, model_store.prepare_write())
        return (registry.current_entry or {}) | registry.state["last_run"] | {"version": registry.state["current"]}
    return {}


@dataclass
class JobRunner:
    """The state of one run. ``force`` and ``restore`` are as in `run_job`."""

    job: Job
    force: bool
    restore: tuple[str, ...]
    cleanup: ExitStack
    """Closed when the run ends."""
    timings: dict[str, float] = field(default_factory=dict)
    """The total seconds of each step."""
    statistics_row_count: int = 0
    """The number of rows that the current attempt has read for training statistics."""

    @classmethod
    @contextmanager
    def open(cls, job: Job, force: bool = False, restore: tuple[str, ...] = ()) -> Iterator["JobRunner"]:
        """Yield a runner, under the job's deadline. On exit, delete stale files and release the cluster."""
        with enforce_deadline(job.deadline), ExitStack() as cleanup:
            runner = cls(job, force, restore, cleanup)
            cleanup.callback(runner._delete_stale_files)
            yield runner

    @property
    def store(self) -> VersionedStore:
        return VersionedStore.from_path(self.job.store, FACE_SET_KIND)

    @property
    def models(self) -> VersionedStore:
        return VersionedStore.from_path(self.job.models, REGISTRY_KIND)

    def load_registry(self) -> ModelRegistry:
        return ModelRegistry(self.models, self.models.prepare_write())

    @cached_property
    def executor(self) -> Executor:
        """The executor. The first access connects to the cluster, so a run without work never does."""
        self.cleanup.enter_context(connect_cluster(self.job.cluster))
        return Executor.from_memory_limit(self.job.memory)

    def execute_steps(self) -> dict[str, Any]:
        """Finish any erasure, ingest the source, update the models, and return the outcome."""
        if not self.job.source:
            return self.update_models()
        # An erasure comes first, so that an error in the source cannot delay it.
        erasure_outcome = self.update_models(erasure_only=True)
        with self._log_step("ingest"):
            report = self._ingest_source()
        outcome = self.update_models()
        if erasure_outcome and outcome["status"] == "unchanged":
            outcome = erasure_outcome
        return outcome | {
            "added": report.added,
            "moved": report.moved,
            "vanished": report.vanished,
            "retained": report.retained,
            "skipped": len(report.skipped) + len(report.no_face) + len(report.toss_ups),
        }

    def _ingest_source(self) -> IngestReport:
        """Run the ingest. Raise `InputError` if a label in ``restore`` is not in the face set afterwards."""
        faces = build_ingest_pipeline(self.job, self.load_registry(), self.executor, self.restore).run()
        if self.restore:
            faces.get_encoded_labels().require_class_indices(self.restore)
        assert faces.report
        return faces.report

    def update_models(self, erasure_only: bool = False) -> dict[str, Any]:
        """Synchronize the model registry with the face set, retrying after a conflict, and return the outcome.

        With ``erasure_only``, train only if an erasure is pending, and otherwise return an empty dict.
        """

        def attempt_update(base: Manifest) -> dict[str, Any]:
            # The registry is read before the face set. A later erasure changes it, so this attempt's commit conflicts.
            registry = drop_erased_versions(ModelRegistry(self.models, base), self.store)
            if erasure_only and registry.pending_deletion_reason != "erased":
                return {}
            snapshot = DatasetSnapshot(self.job, FaceSet.open(self.job.store))
            try:
                outcome = self._train_and_publish(registry, snapshot)
                delete_obsolete_work(registry.work_location, snapshot)
            except (StoreError, InputError):
                # Another writer may have deleted what this attempt was reading.
                was_vacuumed = self.store.read_latest_manifest().last_vacuum_version > snapshot.faces.version
                if was_vacuumed or self.models.read_latest_manifest().version > registry.base.version:
                    raise CommitConflictError from None
                raise
            return outcome

        outcome = self.models.retry_on_conflict(attempt_update, self.models.prepare_write)
        finish_pending_purge(self.load_registry(), self.store)
        return outcome

    def _delete_stale_files(self) -> None:
        with suppress(OSError):  # It must not replace the run's own error.
            self.load_registry().delete_stale_files()

    @contextmanager
    def _log_step(self, name: str) -> Iterator[None]:
        """Log the start and the end of the step ``name``, and add its duration to `timings`."""
        logger.info("started", extra={"fields": {"step": name}})
        start_time = time.monotonic()
        yield
        seconds = round(time.monotonic() - start_time, 3)
        self.timings[name] = round(self.timings.get(name, 0) + seconds, 3)
        logger.info("done", extra={"fields": {"step": name, "seconds": seconds}})

    def _train_and_publish(self, registry: ModelRegistry, snapshot: DatasetSnapshot) -> dict[str, Any]:
        """Run the gate on ``snapshot`` unless nothing has changed, commit its decision, and return the outcome."""
        previous_run = registry.state["last_run"]
        counts = {"images": len(snapshot.faces), "people": len(snapshot.labels.classes)}
        summary = {"version": registry.state["current"], "data_version": snapshot.faces.version, **counts}
        # A rejection is repeated until the data or the settings change, so that it cannot be overlooked.
        if previous_run.get("key") == snapshot.key and not (self.force or registry.pending_deletion_reason):
            quarantine = _read_quarantine(registry, snapshot)
            if len(quarantine) == previous_run.get("quarantined", 0):
                gate_result = {"metrics": previous_run["metrics"], "reasons": previous_run["reasons"]}
                status = "rejected" if previous_run["reasons"] else "unchanged"
                return {"status": status, **summary, **gate_result, **quarantine.to_json(snapshot)}

        executor = self.executor.with_reserved_bytes(estimate_job_bytes(snapshot.labels))
        require_worker_access(self.store.location)
        quality = screen_training_set(snapshot.samples, snapshot.labels, executor, self.job.gate.keep_low_quality)
        gate = ValidationGate(
            snapshot,
            usable_mask=quality.keep_mask,
            baseline=None,
            must_publish=bool(registry.pending_deletion_reason),
            train_model=partial(self._train_model, registry, snapshot),
            log_step=self._log_step,
            executor=executor,
        )
        self.statistics_row_count = 0
        is_erasure = registry.pending_deletion_reason == "erased"
        decision = self._run_erasure_gate(registry, gate) if is_erasure else self._run_gate(registry, gate)

        gate_result = {"metrics": decision.metrics, "reasons": decision.reasons}
        last_run = {
            "key": snapshot.key if decision.is_final else None,
            **gate_result,
            **counts,
            "quarantined": len(decision.quarantine),
        }
        state_changes = {"last_run": last_run, "quarantine": _write_quarantine(registry, snapshot, decision.quarantine)}
        outcome = {
            "status": "rejected" if decision.reasons else "published",
            **summary,
            **gate_result,
            "rows_read_for_statistics": self.statistics_row_count,
            "suspects": [],
            "timings": self.timings,
        }
        if decision.candidate:
            model = replace(decision.candidate.model, quality_limits=quality.limits)
            candidate = replace(decision.candidate, model=model)
            outcome["version"] = self._publish_model(registry, snapshot, candidate, state_changes, executor)
            outcome |= _describe_evidence(candidate)
        elif is_erasure:
            registry.commit_state(versions=[], current=None, **state_changes)
            logger.warning("Too few identities are left to train on, so no model is current.")
            outcome |= {"status": "withdrawn", "version": None}
        else:
            registry.commit_state(**state_changes)
        return outcome | quality.report.to_json() | decision.quarantine.to_json(snapshot)

    def _run_gate(self, registry: ModelRegistry, gate: ValidationGate) -> GateDecision:
        """Decide with the current model as the baseline, or accept all rows if the gate is forced or disabled."""
        if self.force or not self.job.gate.enabled:
            return gate.accept_rows(Quarantine())
        entry = registry.current_entry
        if entry:
            gate.baseline = Baseline.open(registry.get_version_location(entry), entry, gate.snapshot, gate.usable_mask)
        return gate.decide_publication(_read_quarantine(registry, gate.snapshot, gate.baseline))

    def _run_erasure_gate(self, registry: ModelRegistry, gate: ValidationGate) -> GateDecision:
        """Run the gate, and train without it if the current model or the new rows make it fail.

        The decision has no candidate only if fewer than two identities are left.
        """
        try:
            decision = self._run_gate(registry, gate)
        except (StoreError, InputError):
            quarantine = _read_quarantine(registry, gate.snapshot, gate.baseline)
            included_mask = gate.usable_mask & ~quarantine.to_mask(len(gate.snapshot.faces))
            if gate.baseline:
                included_mask = gate.baseline.diff.trusted_mask
            decision = GateDecision(None, quarantine, is_final=False)
            try:
                decision = replace(gate.accept_rows(quarantine, included_mask), is_final=False)
            except InputError:
                if len(gate.snapshot.labels.take_rows(included_mask).classes) > 1:
                    raise
        if decision.candidate and (decision.reasons or len(decision.quarantine)):
            logger.warning("An erasure is published whatever the gate says, but without what the gate has rejected.")
        return decision

    def _train_model(
        self,
        registry: ModelRegistry,
        snapshot: DatasetSnapshot,
        options: RecognizerOptions,
        split: HoldoutSplit,
        executor: Executor,
    ) -> Model:
        """Train on the training rows of ``split``, with checkpoints, and reuse stored statistics if the method can."""
        training_mask = split.training_mask
        # Unlike `snapshot.key`, the key of a checkpoint must depend on the order of the rows.
        checkpoint_key = compute_digest(snapshot.row_hashes[training_mask, ROW_HASH], snapshot.key, options)
        checkpoint_location = registry.work_location / CHECKPOINT_DIRECTORY / checkpoint_key
        executor = replace(executor, checkpoints=StoredCheckpoints(checkpoint_location, self.job.checkpoint_every))
        plan = build_training_plan(self.job, options, *snapshot.take_rows(np.flatnonzero(training_mask)), executor)
        # The gate computes the gallery too. Only on a cluster is recomputing it faster than copying it to the driver.
        plan = replace(plan, postpones_gallery=executor.client is not None)
        statistics_location = registry.work_location / STATISTICS_DIRECTORY
        if not plan.takes_moments:
            delete_work_directory(statistics_location)
            self.statistics_row_count += len(plan.labels)
            return execute_plan(plan, options, executor)
        stored_statistics = IncrementalStatistics(statistics_location, snapshot, plan.config.feature_names[0])
        statistics, read_count = stored_statistics.update_statistics(training_mask, executor)
        self.statistics_row_count += read_count
        return execute_plan(plan, options, executor, statistics.moments)

    def _publish_model(
        self,
        registry: ModelRegistry,
        snapshot: DatasetSnapshot,
        candidate: CandidateModel,
        state_changes: dict[str, Any],
        executor: Executor,
    ) -> int:
        """Save ``candidate``, commit it as the current version with ``state_changes``, and return its number."""
        entry = registry.create_next_entry()
        location = registry.get_version_location(entry)
        gallery = candidate.model.matcher.gallery
        with self._log_step("save"), ExitStack() as on_failure:
            # After a full disk, a partly written model would keep it full.
            on_failure.callback(delete_work_directory, location)
            checkpoint = Recognizer.from_options(candidate.options).set_model(candidate.model).to_checkpoint()
            write_checkpoint(checkpoint, str(location), executor.with_reserved_bytes(gallery.resident_bytes))
            TrainingManifest.from_split(snapshot, candidate.split).write(location)
            on_failure.pop_all()
        last_run = state_changes["last_run"]
        entry |= {
            "published": datetime.now(UTC).isoformat(timespec="seconds"),
            "data_version": snapshot.faces.version,
            "images": gallery.image_count,
            "people": gallery.identity_count,
            "settings": self.job.settings | {"recognizer": options_to_json(candidate.options)},
            # After a rejection, the run's metrics are of the model that was rejected.
            "metrics": compute_metrics(candidate.results) if last_run["reasons"] else last_run["metrics"],
            "timings": self.timings,
        }
        registry.publish_version(entry, self.job.keep, **state_changes)
        return entry["number"]


def _read_quarantine(
    registry: ModelRegistry, snapshot: DatasetSnapshot, baseline: Baseline | None = None
) -> Quarantine:
    """Read the previous run's quarantine. With a ``baseline``, its rows are found after a rename too."""
    name = registry.state["quarantine"]
    if name is None:
        return Quarantine()
    row_keys = baseline.diff.revert_renames(snapshot.row_keys) if baseline else snapshot.row_keys
    return Quarantine.read(registry.get_quarantine_location(name), snapshot, row_keys)


def _write_quarantine(registry: ModelRegistry, snapshot: DatasetSnapshot, quarantine: Quarantine) -> str | None:
    """Write ``quarantine`` to a new directory and return its name, or return None if it is empty."""
    if not len(quarantine):
        return None
    name = registry.make_directory_name()
    quarantine.write(registry.get_quarantine_location(name), snapshot)
    return name


def _describe_evidence(candidate: CandidateModel) -> dict[str, Any]:
    """Return the validation metrics and the suspected label errors of ``candidate``, as keys of a run's outcome."""
    model = candidate.model
    summary = summarize_model(model, candidate.options)
    suspects = model.evidence.suspects if model.evidence else ()
    return {
        "evidence": {key: summary[key] for key in _EVIDENCE_KEYS if key in summary},
        "suspects": [
            {"image": suspect.image, "person": suspect.person, "looks_like": suspect.looks_like}
            for suspect in suspects[:_MAX_SUSPECT_COUNT]
        ],
    }
