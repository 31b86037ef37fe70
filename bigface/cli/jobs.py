"""Commands for scheduled training."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

import bigface
from bigface.cli.common_options import Json, Tls, build_cluster_settings
from bigface.cli.output import enable_json_logging, print_result
from bigface.errors import BigfaceError

if TYPE_CHECKING:
    from bigface.jobs.config import Job

JobFile = Annotated[str, Argument(metavar="JOB.toml")]
Scheduler = Annotated[
    str | None, Option(metavar="ADDRESS", help="Run on this Dask cluster, in place of the job file's.")
]


def run(
    job_file: JobFile,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan, and change nothing.")] = False,
    force: Annotated[bool, Option("--force", help="Train and publish everything, quarantined images too.")] = False,
    restore: Annotated[
        list[str] | None, Option(metavar="NAME", help="Ingest a person who was erased or removed again.")
    ] = None,
    scheduler: Scheduler = None,
    tls: Tls = None,
    as_json: Json = False,
) -> None:
    """Follow the source, train, and publish the model if it is good."""
    from bigface.jobs.supervision import EXIT_CODES

    with _open_job(job_file, scheduler, tls, as_json) as job:
        summary = bigface.plan_job(job) if dry_run else bigface.run_job(job, force, restore or ())
    print_result(summary, as_json)
    raise Exit(EXIT_CODES.get(summary["status"], 0))


def erase(
    job_file: JobFile,
    person: Annotated[str, Argument(metavar="NAME")],
    scheduler: Scheduler = None,
    tls: Tls = None,
    as_json: Json = False,
) -> None:
    """Erase a person from a job's face set and all its models, and keep them out."""
    with _open_job(job_file, scheduler, tls, as_json) as job:
        summary = bigface.erase(job, person)
    version_text = f"Version {summary['version']} is current" if summary["version"] else "No model is current"
    message = f"Erased. {version_text}, and {summary['people']:,} people are left."
    if job.source:
        message += " Delete their photos from the source too."
    print_result(summary, as_json, message)


@contextmanager
def _open_job(job_file: str, scheduler: str | None, tls: tuple[str, str, str] | None, as_json: bool) -> Iterator["Job"]:
    """Yield the job, with ``scheduler`` and ``tls`` applied and JSON logging enabled.

    A failure within the context is logged, and ends the command with the exit code of its cause.
    """
    from bigface.jobs.config import read_job
    from bigface.jobs.supervision import EXIT_CODES, JobInterrupted, classify_error

    enable_json_logging()
    try:
        job = read_job(job_file)
        if scheduler:
            cluster_settings = build_cluster_settings(scheduler, None, tls, job.cluster.wait)
            job = job.model_copy(update={"cluster": cluster_settings})
        yield job
    except (BigfaceError, OSError, MemoryError, JobInterrupted) as error:
        cause = classify_error(error)
        message = f"The disk is full ({error}). Free some space, and run again." if cause == "disk full" else str(error)
        logging.getLogger("bigface").error(message, extra={"fields": {"cause": cause}})
        if as_json:
            print_result({"status": "failed", "cause": cause, "error": message}, as_json)
        raise Exit(EXIT_CODES[cause]) from None


def rollback(
    models: Annotated[str, Argument(help="A job's model folder.")],
    to: Annotated[int | None, Option(min=1, help="The version to make current. [default: the one before]")] = None,
    as_json: Json = False,
) -> None:
    """Make an earlier published model the current one."""
    version = bigface.restore_version(models, to)
    print_result({"version": version}, as_json, f"Version {version} is current.")


COMMANDS = (run, erase, rollback)
