"""SIGTERM and SIGHUP as exceptions, so that transactions, workers and temporary files are cleaned up as on Ctrl-C."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

# Windows has no SIGHUP.
_TERMINATION_SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]


class Terminated(BaseException):
    """A termination signal arrived. Like KeyboardInterrupt, it is not caught by ``except Exception``."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal.Signals(signal_number).name)
        self.exit_code = 128 + signal_number


@contextmanager
def raise_on_termination() -> Iterator[None]:
    """Raise `Terminated` in the main thread at the first such signal. In other threads this does nothing."""
    is_terminating = False

    def handle_signal(signal_number: int, _frame: object) -> None:
        nonlocal is_terminating
        # A second signal would interrupt the cleanup.
        if not is_terminating:
            is_terminating = True
            raise Terminated(signal_number)

    is_main_thread = threading.current_thread() is threading.main_thread()
    with ExitStack() as stack:
        for number in _TERMINATION_SIGNALS if is_main_thread else ():
            # A signal that is ignored, as under nohup, stays ignored.
            if signal.getsignal(number) == signal.SIG_DFL:
                previous_handler = signal.signal(number, handle_signal)
                stack.callback(signal.signal, number, previous_handler)
        yield
