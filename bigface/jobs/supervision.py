"""The deadline and the SIGTERM handler of a run, its exit codes and its Prometheus metrics."""

import errno
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from prometheus_client import CollectorRegistry, Gauge, generate_latest

from bigface.errors import ClusterError
from bigface.jobs.config import JobFileError
from bigface.storage.addresses import Location

EXIT_CODES = {
    "published": 0,
    "unchanged": 0,
    "withdrawn": 0,
    "failed": 1,
    "bad job file": 2,
    "rejected": 3,
    "cluster": 4,
    "disk full": 5,
    "deadline": 6,
    "terminated": 143,
}


class JobInterrupted(BaseException):
    """The deadline passed, or SIGTERM arrived. Like KeyboardInterrupt, it bypasses ``except Exception``."""

    def __init__(self, cause: str, message: str) -> None:
        super().__init__(message)
        self.cause = cause


def classify_error(error: BaseException) -> str:
    """Return the key in `EXIT_CODES` of a run that ended with ``error``."""
    if isinstance(error, JobInterrupted):
        return error.cause
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "disk full"
    if isinstance(error, JobFileError):
        return "bad job file"
    return "cluster" if isinstance(error, ClusterError) else "failed"


@contextmanager
def enforce_deadline(deadline: float) -> Iterator[None]:
    """Raise `JobInterrupted` in the main thread after ``deadline`` seconds, or on SIGTERM.

    Only the main thread receives signals, so in any other thread this has no effect.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    expiry_event = threading.Event()

    def send_deadline_signal() -> None:
        expiry_event.set()
        if hasattr(signal, "pthread_kill"):  # It also interrupts a blocking system call, but Windows lacks it.
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
        else:
            signal.raise_signal(signal.SIGTERM)

    def raise_interruption(*_signal: object) -> None:
        # A second signal would interrupt the cleanup.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if expiry_event.is_set():
            raise JobInterrupted(
                "deadline", f"The run passed its deadline of {deadline:g} s. The next one will resume it."
            )
        raise JobInterrupted("terminated", "The run was stopped by SIGTERM. The next one will resume it.")

    previous_handler = signal.signal(signal.SIGTERM, raise_interruption)
    timer = threading.Timer(deadline, send_deadline_signal)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        signal.signal(signal.SIGTERM, previous_handler)


def write_metrics(file: Location, models: str, outcome: dict[str, Any]) -> None:
    """Write a run's ``outcome`` to ``file``, for the textfile collector of the Prometheus node exporter.

    ``models`` is the path of the model registry, with which every metric is labeled.
    """
    registry = CollectorRegistry()
    status_gauge = Gauge("bigface_run_status", "1 for how the last run ended", ["models", "status"], registry=registry)
    for name in ("published", "unchanged", "rejected", "withdrawn", "failed"):
        status_gauge.labels(models, name).set(outcome["status"] == name)
    gate_metrics = outcome.get("metrics", {})
    gauges = {
        "run_timestamp_seconds": ("When the last run ended", time.time()),
        "run_duration_seconds": ("How long it took", outcome.get("seconds")),
        "model_version": ("The current model", outcome.get("version")),
        "images": ("Images in the face set", outcome.get("images")),
        "people": ("People in the face set", outcome.get("people")),
        "accuracy": ("Rank-1 accuracy of the last model trained, on held-out images", gate_metrics.get("accuracy")),
        "members_named": (
            "The share of those images that it names at its threshold",
            gate_metrics.get("members_named"),
        ),
        "quarantined_images": ("Images that the gate keeps out of the model", outcome.get("quarantined")),
        "skipped_files": ("Files of the source that the last run could not use", outcome.get("skipped")),
    }
    for name, (description, value) in gauges.items():
        if value is not None:
            Gauge(f"bigface_{name}", description, ["models"], registry=registry).labels(models).set(value)
    file.parent.replace_file(file.name, generate_latest(registry))
