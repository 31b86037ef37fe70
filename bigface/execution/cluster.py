"""Calls to a Dask cluster, with one specific error for each failure mode."""

import pkgutil
import sys
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

from bigface.errors import BigfaceError, ClusterError, InputError, Parameter
from bigface.version import __version__

if TYPE_CHECKING:
    from distributed import Client, Future

WORKER_TIMEOUT_KEY = "bigface.worker-patience"
"""The Dask setting for how many seconds a cluster may have no active worker."""

_verified_addresses: "WeakKeyDictionary[Client, set[str]]" = WeakKeyDictionary()
"""For each client, the addresses of the workers whose bigface version has been checked."""


class WorkerInfo(NamedTuple):
    """The scheduler's description of a worker."""

    address: str
    thread_count: int
    memory_limit: int
    """In bytes, or 0 for no limit."""
    is_paused: bool


def get_worker_timeout(default: float = 600) -> float:
    """Return the Dask setting ``bigface.worker-patience`` in seconds, or ``default`` if it is not set."""
    import dask
    from dask.utils import parse_timedelta

    setting = dask.config.get(WORKER_TIMEOUT_KEY, default)
    with suppress(ValueError, KeyError, TypeError, IndexError):
        seconds = float(parse_timedelta(setting))
        if seconds > 0:
            return seconds
    raise InputError(
        f"The Dask setting {WORKER_TIMEOUT_KEY}={setting!r} is not a positive duration, such as 90 or '10m'."
    )


def get_active_client() -> "Client | None":
    """Return the default Dask client. Return None if there is none, or inside a task, which computes locally."""
    distributed = sys.modules.get("distributed")
    if distributed is None:
        return None
    try:
        distributed.get_worker()
    except ValueError:
        try:
            return distributed.default_client()
        except ValueError:
            pass
    return None


@contextmanager
def translate_cluster_errors(client: "Client") -> Iterator[None]:
    """Re-raise the errors of a lost scheduler, whose type depends on timing, as `ClusterError`.

    The context must contain only calls to ``client``, since any `OSError` is attributed to the connection.
    """
    from distributed.client import ClosedClientError

    try:
        yield
    except BigfaceError:
        raise
    except (Exception, CancelledError) as error:
        if client.status == "running" and not isinstance(error, OSError | CancelledError | ClosedClientError):
            raise
        message = "The connection to the scheduler was lost. Check that it is running, and run again."
        raise ClusterError(message) from error


@contextmanager
def guard_task_submission(client: "Client") -> Iterator[None]:
    """Translate cluster errors while tasks are submitted, and suppress Dask's warning about a large graph.

    Operands are embedded in the graph deliberately, since scattered data is lost if its worker dies.
    """
    with translate_cluster_errors(client), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        yield


def list_workers(client: "Client") -> list[WorkerInfo]:
    """Return the cluster's current workers, sorted by address."""
    with translate_cluster_errors(client):
        # Unlike scheduler_info, this does not fall back on the client's cache when the scheduler is unreachable.
        workers = client.sync(client.scheduler.identity, n_workers=-1)["workers"]
    return [
        WorkerInfo(address, worker["nthreads"], worker["memory_limit"] or 0, worker.get("status") == "paused")
        for address, worker in sorted(workers.items())
    ]


def require_workers(client: "Client", timeout: float | None = None) -> list[WorkerInfo]:
    """Return the workers, once there is at least one, and check that they have the driver's version of bigface."""
    workers = list_workers(client)
    while not workers:
        # An adaptive cluster starts workers only for pending tasks.
        with guard_task_submission(client):
            request = client.submit(int, pure=False)
        wait_for_result(request, timeout)
        workers = list_workers(client)
    _require_same_version(client, workers)
    return workers


def _require_same_version(client: "Client", workers: list[WorkerInfo]) -> None:
    """Raise `ClusterError` unless the scheduler and all ``workers`` import the driver's version of bigface."""
    addresses = {worker.address for worker in workers}
    if addresses <= _verified_addresses.get(client, set()):
        return
    # Use a standard library function, since a worker may lack bigface. Package metadata may not match the code.
    query = (pkgutil.resolve_name, "bigface.version:__version__")
    with translate_cluster_errors(client):
        results = client.run(*query, on_error="return")
        # An OSError is from a worker that has just left.
        versions = {f"worker {address}": value for address, value in results.items() if not isinstance(value, OSError)}
        try:
            versions["scheduler"] = client.run_on_scheduler(*query)  # It unpickles every task graph.
        except ImportError:
            versions["scheduler"] = None
    for process, version in versions.items():
        if version != __version__:
            installed = f"bigface {version}" if isinstance(version, str) else "no bigface"
            raise ClusterError(
                f"The {process} has {installed} and the driver has {__version__}. "
                "Install the same version on all hosts."
            )
    _verified_addresses[client] = addresses


def wait_for_result(future: "Future", timeout: float | None = None) -> Any:
    """Return the result of ``future``.

    Raise `ClusterError` after ``timeout`` seconds with no active worker. The default is `get_worker_timeout`.
    """
    from distributed import KilledWorker

    client = future.client
    timeout = timeout or get_worker_timeout()
    last_worker_seen_time = time.monotonic()
    while True:
        task_error = None
        with translate_cluster_errors(client):
            try:
                return future.result(timeout=1)
            except KilledWorker as error:
                raise ClusterError(
                    "Several workers died on the same task. If they ran out of memory, reduce ",
                    Parameter("memory"),
                    ".",
                ) from error
            except Exception as error:
                if future.status == "error":
                    task_error = error
                elif not isinstance(error, TimeoutError):
                    raise
        workers = list_workers(client)
        # A worker that joined late with another version may fail in any way, so that is the error to report.
        _require_same_version(client, workers)
        if task_error is not None:
            raise task_error
        if not all(worker.is_paused for worker in workers):
            last_worker_seen_time = time.monotonic()
        elif time.monotonic() - last_worker_seen_time > timeout:
            raise _make_worker_timeout_error(len(workers), timeout)


def _make_worker_timeout_error(paused_count: int, timeout: float) -> ClusterError:
    """Return the error for ``timeout`` seconds with no active worker, and ``paused_count`` paused ones."""
    if paused_count:
        return ClusterError(
            f"All workers ({paused_count}) have been paused at their memory limit for {timeout:g} s. "
            "Increase the workers' memory limit, or reduce ",
            Parameter("memory"),
            ".",
        )
    return ClusterError(
        f"The cluster has had no workers for {timeout:g} s. Start a worker, or increase {WORKER_TIMEOUT_KEY} "
        "(in a job file, [cluster] wait)."
    )
