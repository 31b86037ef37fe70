"""The ``ingest`` command."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument

import bigface
from bigface.cli.common_options import DEFAULT_RESOURCES, Json, ResourceOptions, StorePath
from bigface.cli.output import print_result
from bigface.ingestion.options import IngestOptions

if TYPE_CHECKING:
    from bigface.dataset.ingest_report import IngestReport

_PREPROCESSING_MESSAGES = {
    "detect": "Faces were detected and aligned. ",
    "cropped": "Images were taken as cropped faces. ",
    None: "",
}


def ingest(
    source: Annotated[str, Argument(help="A folder, zip, tar, CSV list, array file or another face set.")],
    store: StorePath,
    options: IngestOptions,
    resources: ResourceOptions = DEFAULT_RESOURCES,
    as_json: Json = False,
) -> None:
    """Import photos or arrays into a face set."""
    with resources.connect_cluster():
        faces = bigface.ingest(source, store, memory=resources.memory, **vars(options))
    summary = faces.info()
    assert faces.report
    shape_text = " x ".join(map(str, summary["shape"]))
    size_text = f"{summary['images']:,} images of {summary['people']:,} people ({shape_text})"
    message = f"{_format_report(faces.report)} {store} holds {size_text}."
    print_result(summary | faces.report.to_json(), as_json, message)


def _format_report(report: "IngestReport") -> str:
    """Return the sentences that state the preprocessing mode and the nonzero counts of ``report``."""
    counts = {
        "moved": report.moved,
        "gone from the source": report.vanished,
        "already there": report.already_present,
        "with no face": len(report.no_face),
        "with no clear subject": len(report.toss_ups),
        "kept although unreadable": report.retained,
        "skipped as bad": len(report.skipped),
        "not photos": report.passed_over,
    }
    counts_text = "".join(f", {count:,} {description}" for description, count in counts.items() if count)
    return f"{_PREPROCESSING_MESSAGES[report.faces]}Added {report.added:,}{counts_text}."


COMMANDS = (ingest,)
