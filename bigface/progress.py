"""Progress reporting for long operations. Nothing is displayed unless a listener is installed."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

Advance = Callable[[int], None]
"""Reports a number of newly completed units. Any thread may call it."""
Total = int | Callable[[], int | None] | None
"""A callable total is computed on another thread, and only for a task that lasts long enough to be displayed."""
Listener = Callable[[str, Total], AbstractContextManager[Advance]]
"""Maps the description and total of a task to a context that lasts as long as the task."""

_listener: ContextVar[Listener | None] = ContextVar("progress_listener", default=None)


def discard_progress(_count: int) -> None:
    """Ignore a progress update."""


def track_progress(description: str, total: Total) -> AbstractContextManager[Advance]:
    """Return a context for a task of ``total`` units. It yields the callback that reports completed units."""
    listener = _listener.get()
    return listener(description, total) if listener else nullcontext(discard_progress)


@contextmanager
def install_listener(listener: Listener | None) -> Iterator[None]:
    """Send the progress of tasks that start within this context to ``listener``. None disables reporting."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
