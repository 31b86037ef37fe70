"""Starting or joining a Dask cluster. A cluster that is started here listens on loopback by default."""

import logging
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import dask

from bigface.errors import BigfaceError, ClusterError
from bigface.execution.cluster import WORKER_TIMEOUT_KEY, get_active_client, require_workers, translate_cluster_errors
from bigface.jobs.sections import ClusterSection
from bigface.storage.addresses import Location
from bigface.storage.store import HEAD_FILE

_LOOPBACK_HOST = "127.0.0.1"
# Dask's dashboards have no authentication, and by default listen on every interface.
_DASHBOARD_ADDRESS = f"{_LOOPBACK_HOST}:0"
_MAX_CONNECT_TIMEOUT = 30
# With Dask's defaults a worker returns freed memory to the OS immediately, so every block would be mapped and zeroed.
_ALLOCATOR_CONFIG = {
    "distributed.nanny.pre-spawn-environ.MALLOC_MMAP_THRESHOLD_": 32 << 20,
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": 128 << 20,
}


@contextmanager
def connect_cluster(settings: ClusterSection, startup_timeout: float | None = None) -> Iterator[None]:
    """Make the cluster in ``settings`` the active one. If ``settings`` has none, this has no effect.

    ``startup_timeout`` is the number of seconds to wait for the first workers: by default ``settings.wait``.
    """
    if not (settings.scheduler or settings.workers or settings.slurm is not None):
        yield
        return
    from distributed import Client

    timeout = startup_timeout or settings.wait
    with ExitStack() as cleanup:
        cleanup.callback(_restore_environment, dict(os.environ))
        cleanup.enter_context(dask.config.set({WORKER_TIMEOUT_KEY: settings.wait, **_ALLOCATOR_CONFIG}))
        # A client that loses its scheduler logs tracebacks, which add nothing to the ClusterError.
        client_logger = logging.getLogger("distributed.client")
        cleanup.callback(client_logger.setLevel, client_logger.level)
        client_logger.setLevel(logging.CRITICAL)
        security = _create_security(settings)
        start_cluster = _start_local_cluster if settings.slurm is None else _start_slurm_cluster
        target = settings.scheduler or cleanup.enter_context(start_cluster(settings, security))
        try:
            client = Client(target, security=security, timeout=min(timeout, _MAX_CONNECT_TIMEOUT))
        except (OSError, ValueError) as error:
            raise ClusterError(
                f"The scheduler at {settings.scheduler} cannot be reached, or refused this client ({error}). "
                "Check its address and the TLS files."
            ) from None
        cleanup.callback(_close_client, client)
        _wait_for_workers(client, settings.workers or 1, timeout)
        yield


def _wait_for_workers(client: Any, worker_count: int, timeout: float) -> None:
    """Wait up to ``timeout`` seconds for ``worker_count`` workers. Raise `ClusterError` only if there are none."""
    deadline = time.monotonic() + timeout
    if len(require_workers(client, timeout)) < worker_count:
        with translate_cluster_errors(client), suppress(TimeoutError):
            client.wait_for_workers(worker_count, timeout=max(0.1, deadline - time.monotonic()))


def _close_client(client: Any) -> None:
    # A client that has lost its scheduler may be closing itself, and Dask fails if the two overlap.
    with suppress(RuntimeError):
        client.close(timeout=10)


def _create_security(settings: ClusterSection) -> Any:
    """Return Dask's ``Security`` with the same certificate for every role, or None without TLS."""
    from distributed import Security

    if not settings.tls_ca:
        return None
    for path in (settings.tls_ca, settings.tls_cert, settings.tls_key):
        if not os.access(str(path), os.R_OK):
            raise ClusterError(f"The TLS file {path} cannot be read. Check its path and permissions.")
    paths_by_kind = {"cert": settings.tls_cert, "key": settings.tls_key}
    tls_options = {
        f"tls_{role}_{kind}": path for role in ("client", "scheduler", "worker") for kind, path in paths_by_kind.items()
    }
    return Security(tls_ca_file=settings.tls_ca, require_encryption=True, **tls_options)


def _start_local_cluster(settings: ClusterSection, security: Any) -> Any:
    from distributed import LocalCluster

    return LocalCluster(
        n_workers=settings.workers,
        threads_per_worker=settings.threads,
        host=_LOOPBACK_HOST,
        dashboard_address=_DASHBOARD_ADDRESS,
        worker_dashboard_address=_DASHBOARD_ADDRESS,
        security=security,
        silence_logs=logging.ERROR,
    )


@contextmanager
def _start_slurm_cluster(settings: ClusterSection, security: Any) -> Iterator[Any]:
    """Yield a ``SLURMCluster`` whose workers have been submitted. Any interface but loopback requires TLS."""
    try:
        from dask_jobqueue import SLURMCluster
    except ImportError:
        raise ClusterError("Slurm needs dask-jobqueue. Install bigface with its slurm extra.") from None

    defaults = {"cores": settings.threads, "processes": 1, "memory": "4GB", "python": sys.executable}
    options: dict[str, Any] = defaults | _read_site_options(settings) | (settings.slurm or {})
    scheduler_options = {**options.pop("scheduler_options", {}), "dashboard_address": _DASHBOARD_ADDRESS}
    worker_arguments = [
        "--no-dashboard",
        "--dashboard-address",
        _DASHBOARD_ADDRESS,
        *options.pop("worker_extra_args", []),
    ]
    if not (options.get("interface") or scheduler_options.keys() & {"host", "interface"}):
        scheduler_options["host"] = _LOOPBACK_HOST
        worker_arguments = ["--host", _LOOPBACK_HOST, *worker_arguments]
    elif security is None:
        raise ClusterError(
            "Anyone who can reach a scheduler can run code on it, so an interface, in [cluster.slurm] or in "
            "jobqueue.yaml, needs the TLS files too."
        )
    with ExitStack() as cleanup:
        # By default dask-jobqueue requests a walltime of 30 minutes, and a longer run would lose every worker.
        cleanup.enter_context(dask.config.set({f"{_get_jobqueue_key(settings)}.walltime": None}))
        try:
            cluster = SLURMCluster(
                security=security, scheduler_options=scheduler_options, worker_extra_args=worker_arguments, **options
            )
            cleanup.enter_context(cluster)
            # Workers are submitted in the background, where a rejected submission would appear only as a timeout.
            dry_run = subprocess.run(
                ["sbatch", "--test-only"], input=cluster.job_script(), capture_output=True, text=True
            )
        except (OSError, RuntimeError, TypeError, ValueError) as error:
            raise ClusterError(f"Slurm workers could not be started: {error}") from None
        if dry_run.returncode:
            raise ClusterError(
                f"Slurm refused the workers ({' '.join(dry_run.stderr.split())}). Check [cluster.slurm]."
            )
        cluster.scale(settings.workers or 1)
        yield cluster


def _get_jobqueue_key(settings: ClusterSection) -> str:
    """Return the key of the cluster's section in Dask's configuration, such as "jobqueue.slurm"."""
    return f"jobqueue.{(settings.slurm or {}).get('config_name', 'slurm')}"


def _read_site_options(settings: ClusterSection) -> dict[str, Any]:
    """Return the options that bigface has its own defaults for, if jobqueue.yaml or the environment sets them.

    The defaults of dask-jobqueue are ignored.
    """
    site_config = dask.config.get(_get_jobqueue_key(settings), {}, config=dask.config.collect())
    names = "cores", "processes", "memory", "python", "walltime", "interface", "worker_extra_args", "scheduler_options"
    return {name: value for name in names if (value := dask.config.get(name, None, config=site_config))}


def require_worker_access(location: Location) -> None:
    """Raise `ClusterError` unless every worker of the active cluster can read the store at ``location``."""
    client = get_active_client()
    if client and location.list_children():
        with translate_cluster_errors(client):
            problems = client.run(_check_store_access, location, on_error="ignore")
        for worker, problem in problems.items():
            if problem:
                raise ClusterError(
                    f"The worker {worker} cannot see {location}: {problem} Give workers the same paths and credentials."
                )


def _check_store_access(location: Location) -> str:
    """Return the reason why this process cannot read the store at ``location``, or an empty string."""
    try:
        return "" if {HEAD_FILE, "manifests"} & set(location.list_children()) else "it does not exist."
    except (BigfaceError, OSError) as error:
        return str(error)


def _restore_environment(original_environment: dict[str, str]) -> None:
    """Reset `os.environ`. Starting workers leaks their variables, such as the BLAS thread count, into it."""
    for name in os.environ.keys() - original_environment.keys():
        del os.environ[name]
    os.environ.update(original_environment)
