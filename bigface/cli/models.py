"""Commands that train and apply a model."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import bigface
from bigface.cli.common_options import (
    DEFAULT_RESOURCES,
    Json,
    Label,
    Memory,
    ModelPath,
    ResourceOptions,
    SkipBad,
    StorePath,
    open_face_set,
)
from bigface.cli.identify_output import make_result_printer
from bigface.cli.output import escape_control_characters, print_result
from bigface.errors import InputError
from bigface.recognition.options import RecognizerOptions, parse_rate

Rate = Annotated[
    str | None, Option(metavar="RATE", help="In place of the rate that the model was trained with, or off.")
]
Threshold = Annotated[float | None, Option(metavar="SCORE", help="In place of the model's threshold.")]
EmbeddingColumn = Annotated[
    str | None, Option(metavar="NAME", help="The column or variable that holds the embeddings.")
]
KeepLowQuality = Annotated[
    bool, Option("--keep-low-quality", help="Keep blurred, noisy and heavily compressed faces in the gallery.")
]

_MAX_PRINTED_LABEL_ISSUES = 10
_MAX_PRINTED_IDENTITIES = 20


def train(
    store: StorePath,
    model: ModelPath,
    options: RecognizerOptions,
    label: Label = None,
    keep_low_quality: KeepLowQuality = False,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Discard the enroll, remove and rename edits of the model that is there.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan, and read nothing.")] = False,
    resources: ResourceOptions = DEFAULT_RESOURCES,
    as_json: Json = False,
) -> None:
    """Train a recogniser on a face set, and say how well it does on held-out photos."""
    faces = open_face_set(store, label)
    with resources.connect_cluster():
        summary = bigface.train_model(
            faces,
            model,
            keep_low_quality=keep_low_quality,
            overwrite=overwrite,
            dry_run=dry_run,
            memory=resources.memory,
            **vars(options),
        )
    if dry_run or as_json:
        print_result(summary, as_json)
        return
    template = (
        "Trained {method} ({features}, {dimensions} dimensions) "
        "on {images:,} images of {people:,} people in {seconds:.1f} s: {model}"
    )
    lines = [template.format(**summary), *_format_quality_lines(summary), *_format_validation_lines(summary, store)]
    if summary.get("needs_threshold"):
        lines.append("No threshold could be estimated: no face is named until you give --threshold.")
    for line in lines:
        print(escape_control_characters(line))


def _format_quality_lines(summary: dict[str, Any]) -> list[str]:
    """Return the sentences on the images and identities that a training or enrollment excluded for low quality."""
    lines = []
    if summary["low_quality"]:
        lines.append(f"Left out {len(summary['low_quality']):,} image(s) of low quality.")
    if identities := summary["people_left_out"]:
        identities_text = ", ".join(map(str, identities[:_MAX_PRINTED_IDENTITIES]))
        if len(identities) > _MAX_PRINTED_IDENTITIES:
            identities_text += f" and {len(identities) - _MAX_PRINTED_IDENTITIES:,} more"
        lines.append(f"Not enrolled as a result: {identities_text}.")
    return lines


def _format_validation_lines(summary: dict[str, Any], store: str) -> list[str]:
    """Return the lines on the held-out accuracy and the suspected label errors in the summary of a training."""
    if "accuracy" not in summary:
        return ["Nobody has a second photo to hold out, so its accuracy is unknown."]
    accuracy_line = f"Held-out accuracy is {summary['accuracy']:.1%}, on {summary['held_out_images']:,} photos."
    tpir = summary["members_named"]
    threshold = summary["threshold"]
    if tpir is not None and threshold is not None:
        accuracy_line += f" {tpir:.1%} of members' photos are named at the threshold of {threshold:.3g}."
    lines = [accuracy_line]
    if label_issues := summary["suspects"]:
        lines.append(f"{len(label_issues):,} suspect label(s). bigface audit {store} checks every photo.")
        for issue in label_issues[:_MAX_PRINTED_LABEL_ISSUES]:
            lines.append(f"  {issue['image']} is under {issue['person']}, and looks like {issue['looks_like']}")
    return lines


def identify(
    model: ModelPath,
    images: Annotated[
        list[str], Argument(metavar="IMAGE_OR_FOLDER...", help="Photos, folders, archives, face sets or array files.")
    ],
    top: Annotated[int, Option(min=1, help="How many people to list for each face.")] = 5,
    false_accept: Rate = None,
    threshold: Threshold = None,
    draw: Annotated[Path | None, Option(metavar="FOLDER", help="Write the photos there, with boxes and names.")] = None,
    skip_bad: SkipBad = False,
    embedding_column: EmbeddingColumn = None,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
    resources: ResourceOptions = DEFAULT_RESOURCES,
    as_json: Json = False,
) -> None:
    """Name each face in each photo, or say that it is a stranger's."""
    if as_csv and as_json:
        raise InputError("--csv and --json are different formats. Choose one.")
    with resources.connect_cluster():
        results = bigface.identify_files(
            model,
            images,
            top=top,
            false_accept=_parse_rate_override(false_accept),
            threshold=threshold,
            draw=draw,
            skip_bad=skip_bad,
            embedding_column=embedding_column,
            memory=resources.memory,
        )
        print_identification = make_result_printer(as_json, as_csv, results.match_count, results.has_boxes)
        for image_name, result in results:
            print_identification(image_name, result)


def verify(
    model: ModelPath,
    first: Annotated[str, Argument(help="A photo, or an array file or face set to compare row by row.")],
    second: Annotated[str, Argument(help="Another.")],
    false_accept: Rate = None,
    threshold: Threshold = None,
    embedding_column: EmbeddingColumn = None,
    as_json: Json = False,
) -> None:
    """Say whether two photos show the same person."""
    results, applied_threshold = bigface.verify_files(
        model,
        first,
        second,
        false_accept=_parse_rate_override(false_accept),
        threshold=threshold,
        embedding_column=embedding_column,
    )
    decision_texts = {True: "The same person", False: "Different people", None: "This model has no threshold"}
    if applied_threshold == math.inf:
        decision_texts[False] = "Not accepted, as this model needs --threshold"
    for result in results:
        if result.no_face:
            score = None  # JSON has no NaN.
            message = "No face was found in one of the photos."
        else:
            score = result.score
            message = f"{decision_texts[result.same]} (score {score:.3g})."
        print_result({"same": result.same, "score": score, "no_face": result.no_face}, as_json, message)


def _parse_rate_override(text: str | None) -> float | Literal["stored"] | None:
    """Convert the optional text of ``--false-accept`` to the ``false_accept`` argument for a saved model."""
    return "stored" if text is None else parse_rate(text)


def enroll(
    model: ModelPath,
    sources: Annotated[
        list[str],
        Argument(metavar="SOURCE...", help="What ingest takes, or a face set. With --person, photos and folders."),
    ],
    person: Annotated[str | None, Option(metavar="NAME", help="All the photos are of this person.")] = None,
    label: Label = None,
    embedding_column: EmbeddingColumn = None,
    keep_low_quality: KeepLowQuality = False,
    memory: Memory = None,
    as_json: Json = False,
) -> None:
    """Add people to a model, without the photos that it was trained on."""
    summary = bigface.enroll_files(
        model,
        sources,
        person=person,
        label=label,
        embedding_column=embedding_column,
        keep_low_quality=keep_low_quality,
        memory=memory,
    )
    sentences = [f"Enrolled {summary['added']:,} images. {model} knows {summary['people']:,} people."]
    sentences += _format_quality_lines(summary)
    if not summary["low_quality"]:
        summary = {"added": summary["added"], "people": summary["people"]}
    print_result(summary, as_json, " ".join(sentences))


def transform(
    model: ModelPath,
    store: StorePath,
    output: Annotated[str, Argument(help="The zarr array or .parquet file to write, with a row for each image.")],
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier output.")] = False,
    resources: ResourceOptions = DEFAULT_RESOURCES,
    as_json: Json = False,
) -> None:
    """Write the embeddings of a face set, with its names and files."""
    with resources.connect_cluster():
        row_count, dimension = bigface.write_embeddings(
            model, store, output, overwrite=overwrite, memory=resources.memory
        )
    message = f"Wrote {row_count:,} embeddings of {dimension:,} values to {output}."
    print_result({"path": output, "shape": (row_count, dimension)}, as_json, message)


COMMANDS = (train, identify, verify, enroll, transform)
