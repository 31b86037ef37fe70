"""Temporary paths that are deleted however their process ends, since they hold faces and embeddings."""

import subprocess
import sys
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from shutil import rmtree
from types import TracebackType

# It blocks until its stdin closes, which the kernel does when the parent dies. A service manager sends SIGTERM to
# every process of a unit, so the watchdog ignores it.
_WATCHDOG_SCRIPT = """
import os, signal, sys
signal.signal(signal.SIGTERM, signal.SIG_IGN)
os.read(0, 1)
import pathlib, shutil
shutil.rmtree(sys.argv[1], ignore_errors=True)
pathlib.Path(sys.argv[1]).unlink(missing_ok=True)
"""


class DeletionGuard:
    """Deletes a file or directory when it is closed or garbage-collected, or when this process dies.

    A library cannot install signal handlers, and nothing handles SIGKILL, so a watchdog process deletes the path
    in that case. The path need not exist yet.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        watchdog = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _WATCHDOG_SCRIPT, self.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        self.close = weakref.finalize(self, _delete_path, self.path, watchdog)

    def __enter__(self) -> Path:
        return self.path

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    """Create a directory in ``TMPDIR`` that only this user can read, under a `DeletionGuard`."""
    with DeletionGuard(Path(tempfile.mkdtemp(prefix="bigface-"))) as path:
        yield path


def _delete_path(path: Path, watchdog: subprocess.Popen) -> None:
    """Delete the file or directory at ``path``, and stop its ``watchdog``."""
    if path.is_dir():
        rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
    with watchdog:
        watchdog.kill()
