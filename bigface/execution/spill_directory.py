"""Temporary directories for data that exceeds the memory budget."""

import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from bigface.errors import Parameter, StoreError
from bigface.execution.cluster import require_workers, translate_cluster_errors
from bigface.execution.executor import Executor
from bigface.execution.machine import get_user_id
from bigface.storage.temporary import DeletionGuard

_DIRECTORY_VARIABLE = "DASK_TEMPORARY_DIRECTORY"


def get_spill_directory() -> Path:
    """Return the directory for data that exceeds the memory budget, after creating it if necessary."""
    import dask

    directory = Path(dask.config.get("temporary-directory", None) or tempfile.gettempdir())
    with translate_spill_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
    return directory


class SpillDirectory:
    """A temporary directory that only its owner can read, with the lifetime of this object.

    It is deleted even if the process is killed. After a power failure, creating the next one deletes it.
    """

    def __init__(self) -> None:
        from distributed.diskutils import WorkSpace

        base_directory = get_spill_directory()
        with translate_spill_errors(base_directory):
            workspace = WorkSpace(str(base_directory / f"bigface-scratch-{get_user_id()}"))
            self._work_directory = workspace.new_work_dir(prefix="sums-")
            # The guard deletes a subdirectory, since Dask logs an error if its work directory has disappeared.
            self.path = Path(self._work_directory.dir_path, "data")
            self.path.mkdir(mode=0o700)
        self._guard = DeletionGuard(self.path)

    def select_executor(self, executor: Executor) -> Executor:
        """Return ``executor`` if all its workers can write here. Otherwise warn, and return a driver-only one."""
        if not executor.client:
            return executor
        require_workers(executor.client)
        with translate_cluster_errors(executor.client):
            if all(executor.client.run(os.access, self.path, os.W_OK).values()):
                return executor
        warnings.warn(
            f"The workers cannot write to {self.path.parent}, so this pass runs on the driver alone. "
            f"Set {_DIRECTORY_VARIABLE} to a directory that the driver and the workers share.",
            stacklevel=2,
        )
        return replace(executor.to_driver_only(), row_counter=executor.row_counter)


@contextmanager
def translate_spill_errors(directory: Path) -> Iterator[None]:
    """Re-raise an `OSError` as a `StoreError` that names ``directory`` and the remedies."""
    try:
        yield
    except OSError as error:
        raise StoreError(
            f"The temporary files in {directory} cannot be used: {error.strerror or error}. "
            f"Set {_DIRECTORY_VARIABLE} to a directory with free space for a copy of the data, or raise ",
            Parameter("memory"),
            ".",
        ) from error
