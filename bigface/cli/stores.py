"""Commands that inspect or edit a face set or a model."""

from typing import Annotated

from typer import Argument, Exit, Option

import bigface
from bigface.cli.common_options import AnyPath, Json, Memory
from bigface.cli.output import print_error, print_result
from bigface.errors import InputError


def info(path: AnyPath, as_json: Json = False) -> None:
    """Describe a face set, a model or a job's model folder."""
    print_result(bigface.describe_store(path), as_json)


def check(path: AnyPath, as_json: Json = False) -> None:
    """Read all of a face set or model, and name what is damaged."""
    problems = bigface.check(path)
    if as_json or not problems:
        print_result({"path": path, "ok": not problems, "problems": problems}, as_json, f"{path} is whole.")
    for problem in problems:
        print_error(problem)
    raise Exit(1 if problems else 0)


def remove(
    path: AnyPath,
    people: Annotated[list[str] | None, Argument(metavar="[PERSON...]")] = None,
    photos: Annotated[list[str] | None, Option("--photo", metavar="FILE", help="Drop this one photo.")] = None,
    memory: Memory = None,
    as_json: Json = False,
) -> None:
    """Drop people or single photos from a face set, or from a model's gallery."""
    identities = people or []
    file_names = photos or []
    if not (identities or file_names):
        raise InputError("Name a person to remove, or a file with --photo.")
    summary = bigface.remove_faces(path, identities, photos=file_names, memory=memory)
    removed_names = [*identities, *file_names]
    message = f"Removed {', '.join(removed_names)}; {summary['people']:,} people are left."
    if summary["kind"] != "model":
        message += " bigface compact erases the faces."
    elif not summary["refitted"]:
        message += " The projection keeps traces until it is trained again."
    print_result({"removed": removed_names, "people": summary["people"]}, as_json, message)


def rename(
    path: AnyPath,
    old: Annotated[str, Argument(help="A person.")],
    new: Annotated[str, Argument(help="Their new name. If somebody has it already, the two become one person.")],
    memory: Memory = None,
    as_json: Json = False,
) -> None:
    """Rename or merge people in a face set, or in a model's gallery."""
    identity_count = bigface.rename_person(path, old, new, memory=memory)["people"]
    message = f"{old} is now {new}. {path} has {identity_count:,} people."
    print_result({"old": old, "new": new, "people": identity_count}, as_json, message)


def compact(path: AnyPath, as_json: Json = False) -> None:
    """Merge small segments, and erase removed faces, unfinished writes and earlier versions."""
    summary = bigface.compact_store(path)
    if summary["kind"] == "model":
        summary = {"path": path, "people": summary["people"]}
        contents_text = f"a model of {summary['people']:,} people"
    else:
        contents_text = f"{summary['images']:,} images in {summary['segments']:,} segment(s)"
    print_result(summary, as_json, f"{path} holds {contents_text}, and nothing else.")


COMMANDS = (remove, rename, info, check, compact)
