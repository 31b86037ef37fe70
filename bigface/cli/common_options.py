"""Options that several commands share."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import bigface
from bigface.errors import InputError

if TYPE_CHECKING:
    from bigface.jobs.sections import ClusterSection

StorePath = Annotated[str, Argument(metavar="STORE", help="A face set: a path or an s3:// address.")]
ModelPath = Annotated[str, Argument(metavar="MODEL", help="A model: a path or an s3:// address.")]
AnyPath = Annotated[str, Argument(metavar="PATH", help="A face set or a model.")]

Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Memory = Annotated[
    str | None, Option(metavar="SIZE", help="The budget of each process, such as 1GB. [default: half of what it has]")
]
Tls = Annotated[tuple[str, str, str] | None, Option(metavar="CA CERT KEY", help="The files for a tls:// scheduler.")]
SkipBad = Annotated[bool, Option("--skip-bad", help="List photos that cannot be used, and go on.")]

Label = Annotated[str | None, Option(metavar="COLUMN", help="The column that holds the label, in place of the person.")]


@dataclass(frozen=True)
class ResourceOptions:
    """The memory budget and the Dask cluster of a command."""

    memory: Memory = None
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Dask cluster.")] = None
    workers: Annotated[
        int | None, Option(min=1, help="Start this many local workers, or wait for them on the cluster.")
    ] = None
    tls: Tls = None

    def connect_cluster(self) -> AbstractContextManager:
        """Return a context in which the requested cluster, if any, is the active one."""
        if not (self.scheduler or self.workers):
            return nullcontext()
        from bigface.execution.cluster import get_worker_timeout
        from bigface.jobs.cluster_connection import connect_cluster

        settings = build_cluster_settings(self.scheduler, self.workers, self.tls, get_worker_timeout())
        return connect_cluster(settings, startup_timeout=get_worker_timeout(default=30))


DEFAULT_RESOURCES = ResourceOptions()


def build_cluster_settings(
    scheduler: str | None, workers: int | None, tls: tuple[str, str, str] | None, worker_timeout: float
) -> "ClusterSection":
    """Validate the cluster flags as a job file's ``[cluster]`` section. ``worker_timeout`` is in seconds."""
    from pydantic import ValidationError

    from bigface.jobs.sections import ClusterSection, format_first_error

    tls_files = dict(zip(("tls_ca", "tls_cert", "tls_key"), tls or (), strict=False))
    try:
        return ClusterSection.model_validate(
            {"scheduler": scheduler, "workers": workers, "wait": worker_timeout, **tls_files}
        )
    except ValidationError as error:
        raise InputError(f"{format_first_error(error)} (--tls).") from None


def open_face_set(path: str, label_column: str | None) -> "bigface.FaceSet":
    """Open the face set at ``path``, with the labels in ``label_column`` if that is given."""
    faces = bigface.FaceSet.open(path)
    return faces.labelled_by(label_column) if label_column else faces
