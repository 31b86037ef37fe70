"""Progress on stderr: a bar on a terminal, and otherwise log lines. Only the outermost task is displayed."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from bigface import progress
from bigface.errors import BigfaceError

# A shorter task shows no bar, and avoids the import of Rich.
_BAR_DELAY_SECONDS = 0.5
_FIRST_LINE_SECONDS = 2.0
_LINE_INTERVAL_SECONDS = 10.0

_logger = logging.getLogger("bigface.progress")
_logger.setLevel(logging.INFO)
_bar_lock = threading.Lock()


@contextmanager
def display_progress() -> Iterator[None]:
    """Display every task that `progress.track_progress` opens within this context."""
    progress_log = _ProgressLog()
    try:
        with progress.install_listener(_track_with_bar if sys.stderr.isatty() else progress_log.track_task):
            yield
    finally:
        progress_log.close()


class _Task:
    """The thread-safe progress counter of one task."""

    def __init__(self, description: str, total: progress.Total) -> None:
        self.description = description
        self.completed = 0
        self.total = None if callable(total) else total
        self.start_time = time.monotonic()
        self._compute_total = total if callable(total) else None
        self._lock = threading.Lock()

    def add_completed(self, count: int) -> None:
        with self._lock:
            self.completed += count

    def request_total(self) -> None:
        """Start computing a callable ``total`` in a daemon thread, on the first call only."""
        if self._compute_total:
            threading.Thread(target=self._store_total, args=(self._compute_total,), daemon=True).start()
            self._compute_total = None

    def _store_total(self, compute_total: Callable[[], int | None]) -> None:
        with suppress(BigfaceError, OSError):  # The task itself will report an unreadable source.
            self.total = compute_total()


class _ProgressLog:
    """Logs progress from one thread for the whole command, so that a long series of short tasks is reported too."""

    def __init__(self) -> None:
        self._tasks: list[_Task] = []
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._log_periodically, daemon=True)
        self._lock = threading.Lock()

    @contextmanager
    def track_task(self, description: str, total: progress.Total) -> Iterator[progress.Advance]:
        task = _Task(description, total)
        with self._lock:
            self._tasks.append(task)
            if self._thread.ident is None:
                self._thread.start()
        try:
            yield task.add_completed
        finally:
            with self._lock:
                self._tasks.remove(task)

    def close(self) -> None:
        self._stop_event.set()
        if self._thread.is_alive():
            self._thread.join()

    def _log_periodically(self) -> None:
        next_line_time = time.monotonic() + _LINE_INTERVAL_SECONDS
        has_logged = False
        while not self._stop_event.wait(_FIRST_LINE_SECONDS / 8):
            for task in self._tasks[:1]:
                elapsed_seconds = time.monotonic() - task.start_time
                if elapsed_seconds >= _FIRST_LINE_SECONDS / 2:
                    task.request_total()
                if time.monotonic() >= next_line_time or (elapsed_seconds >= _FIRST_LINE_SECONDS and not has_logged):
                    _log_task(task, elapsed_seconds)
                    next_line_time = time.monotonic() + _LINE_INTERVAL_SECONDS
                    has_logged = True


def _log_task(task: _Task, elapsed_seconds: float) -> None:
    """Log the count, rate and remaining time of ``task``, as text and as JSON fields."""
    completed = task.completed
    total = task.total
    rate = completed / max(elapsed_seconds, 1e-6)
    remaining_seconds = round(max(0, total - completed) / rate) if total and rate else None
    count_text = f"{completed:,} of {total:,}" if total else f"{completed:,}"
    rate_text = f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"
    line = f"{task.description}: {count_text} after {_format_duration(elapsed_seconds)}, {rate_text}/s"
    if remaining_seconds is not None:
        line += f", {_format_duration(remaining_seconds)} remaining"
    fields = {
        "event": "progress",
        "task": task.description,
        "rows": completed,
        "total": total,
        "rate": round(rate, 2),
        "elapsed_seconds": round(elapsed_seconds),
        "remaining_seconds": remaining_seconds,
    }
    _logger.info("%s", line, extra={"fields": fields})


def _format_duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


@contextmanager
def _track_with_bar(description: str, total: progress.Total) -> Iterator[progress.Advance]:
    task = _Task(description, total)
    stop_event = threading.Event()
    thread = threading.Thread(target=_draw_bar, args=(task, stop_event), daemon=True)
    thread.start()
    try:
        yield task.add_completed
    finally:
        stop_event.set()
        thread.join()


def _draw_bar(task: _Task, stop_event: threading.Event) -> None:
    """Draw the progress bar of ``task`` until ``stop_event`` is set, unless another task has a bar."""
    if stop_event.wait(_BAR_DELAY_SECONDS) or not _bar_lock.acquire(blocking=False):
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    task.request_total()
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True, redirect_stdout=sys.stdout.isatty()) as bar:
        task_id = bar.add_task(task.description, total=task.total, completed=task.completed)
        while not stop_event.wait(0.1):
            bar.update(task_id, total=task.total, completed=task.completed)
    _bar_lock.release()
