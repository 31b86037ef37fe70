"""Deciding whether a cluster's workers may read a user's zarr array.

zarr reads a missing chunk as the fill value, so a worker that cannot see an array would silently read zeros.
"""

import os
import sys
import uuid
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from xxhash import xxh3_128

from bigface.caching import cached_property
from bigface.errors import ClusterError
from bigface.execution.cluster import require_workers, translate_cluster_errors
from bigface.execution.zarr_stores import is_shareable

if TYPE_CHECKING:
    from distributed import Client


@dataclass(frozen=True)
class ArrayFingerprint:
    """A digest of a zarr array as the driver reads it, which a worker compares with its own digest."""

    array: Any = field(compare=False)
    digest: str
    token: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Unique to one use of the array, so that no earlier verification is reused."""


class ZarrAccess:
    """Checks whether workers can read the zarr arrays behind one block source."""

    def __init__(self, arrays: Sequence[Any]) -> None:
        self.arrays = arrays
        self.is_shareable = all(is_shareable(array.store) for array in arrays)
        self._is_readable: bool | None = None

    @cached_property
    def fingerprints(self) -> list[ArrayFingerprint]:
        return [ArrayFingerprint(array, _compute_digest(array)) for array in self.arrays]

    @property
    def may_send_to_workers(self) -> bool:
        """The result of `is_readable_by` if it has been called, and otherwise `is_shareable`. It calls no client."""
        return self.is_shareable if self._is_readable is None else self._is_readable

    def is_readable_by(self, client: "Client") -> bool:
        """Return whether all workers of ``client`` can read the arrays. If not, warn once."""
        if self._is_readable is None:
            problem = self._find_problem(client)
            self._is_readable = problem is None
            if problem:
                warnings.warn(f"The driver reads this zarr array, and not the workers. {problem}", stacklevel=2)
        return self._is_readable

    def _find_problem(self, client: "Client") -> str | None:
        """Return why the workers of ``client`` cannot read the arrays, with a remedy, or None if they can."""
        import asyncio

        if not self.is_shareable:
            return (
                "Its store is private to this process, or has options that may hold explicit credentials. "
                "Open it by a plain path or address, with the credentials in the environment."
            )
        if not self.arrays:
            return None
        require_workers(client)
        fingerprints = self.fingerprints
        with translate_cluster_errors(client):
            # In a thread, so that a slow store does not block the worker's event loop.
            results = client.run(asyncio.to_thread, verify_fingerprints, fingerprints, on_error="return")
        # An OSError is from a worker that has just left.
        errors = {address: error for address, error in results.items() if error and not isinstance(error, OSError)}
        return next((f"On {address}: {error}" for address, error in errors.items()), None)


def verify_fingerprints(fingerprints: Sequence[ArrayFingerprint]) -> None:
    """Raise `ClusterError` unless this process reads the same arrays as the driver."""
    for fingerprint in fingerprints:
        _verify_fingerprint(fingerprint)


@lru_cache(maxsize=256)
def _verify_fingerprint(fingerprint: ArrayFingerprint) -> None:
    try:
        if _compute_digest(fingerprint.array) == fingerprint.digest:
            return
        reason = "it is missing there, or its contents differ"
    except Exception as error:  # Each kind of store has its own errors.
        reason = f"{type(error).__name__}: {error}"
    raise ClusterError(
        f"A worker cannot see the zarr array {fingerprint.array.store_path} as the driver does ({reason}). "
        "Give all workers the same absolute paths and credentials."
    )


def _compute_digest(array: Any) -> str:
    """Hash whether the metadata exists, three sampled chunks and, on a file system, the number of files."""
    import zarr

    hasher = xxh3_128()
    with suppress(FileNotFoundError):
        zarr.open_array(array.store, path=array.path, mode="r", zarr_format=array.metadata.zarr_format)
        hasher.update(b"exists")
    if array.ndim and array.size and array.dtype.kind in "buif":
        for row_index in (0, array.shape[0] // 2, array.shape[0] - 1):
            hasher.update(np.asarray(array[row_index, *map(slice, array.chunks[1:])]).tobytes())
    if isinstance(array.store, zarr.storage.LocalStore):
        # Unlike a URL, the same path may refer to a partial copy on another host.
        hasher.update(str(_count_files(array.store.root / array.path)).encode())
    return hasher.hexdigest()


def _count_files(directory: os.PathLike[str]) -> int:
    return sum(not name.startswith(".") for _, _, names in os.walk(directory) for name in names)


def find_zarr_arrays(collection: Any) -> list[Any]:
    """Return the zarr arrays in the graph of a Dask collection, however deeply they are nested in its tasks."""
    if "zarr" not in sys.modules:
        return []
    import zarr
    from cloudpickle import Pickler
    from distributed import Future

    arrays = {}

    # Pickling visits exactly the objects that would be sent to the cluster.
    class ArrayCollector(Pickler):
        def persistent_id(self, value: Any) -> int | None:
            if isinstance(value, zarr.Array):
                arrays[id(value)] = value
            # These hold no zarr array. HDF5 objects can be serialized only by Dask itself.
            is_leaf = isinstance(value, zarr.Array | np.ndarray | Future) or type(value).__module__.startswith("h5py")
            return id(value) if is_leaf else None

    with open(os.devnull, "wb") as sink:  # noqa: PTH123
        ArrayCollector(sink).dump(collection.__dask_graph__())
    return list(arrays.values())
