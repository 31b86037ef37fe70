"""The output formats of ``identify``: text, JSON Lines and CSV."""

import csv
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from bigface.cli.output import escape_control_characters, escape_spreadsheet_text, to_json

if TYPE_CHECKING:
    from bigface.recognition.results import Identification, Match


def make_result_printer(
    as_json: bool, as_csv: bool, match_count: int, has_boxes: bool
) -> Callable[[str, "Identification"], None]:
    """Return a function that prints an image's name and result. For CSV, also print the header row."""
    if not as_csv:
        return _print_json_line if as_json else _print_text_lines
    header = ["image", "person"]
    for rank in range(1, match_count + 1):
        header += [f"match{rank}", f"score{rank}"]
    if has_boxes:
        header += ["left", "top", "right", "bottom"]
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(header)
    return partial(_print_csv_rows, writer, len(header))


def _print_json_line(image_name: str, result: "Identification") -> None:
    faces = [
        {"box": face.box, "person": face.person, "matches": _serialize_matches(face.matches)} for face in result.faces
    ]
    matches = _serialize_matches(result.matches)
    print(to_json({"image": image_name, "person": result.person, "matches": matches, "faces": faces}))


def _serialize_matches(matches: list["Match"]) -> list[dict[str, Any]]:
    return [{"person": match.person, "score": match.score, "photo": match.photo} for match in matches]


def _print_csv_rows(writer: Any, column_count: int, image_name: str, result: "Identification") -> None:
    """Print a row for each face. An image without a face gets one row that holds only ``image_name``."""
    rows: list[list[Any]] = []
    for face in result.faces:
        match_cells = [cell for match in face.matches for cell in (match.person, match.score)]
        rows.append([image_name, face.person, *match_cells, *(face.box or ())])
    for row in rows or [[image_name]]:
        padding = [None] * (column_count - len(row))
        writer.writerow([*map(escape_spreadsheet_text, row), *padding])


def _print_text_lines(image_name: str, result: "Identification") -> None:
    if not result.faces:
        print(escape_control_characters(f"{image_name}: no face"))
    for box, identity, matches in result.faces:
        identity_text = "a stranger" if identity is None else identity
        box_text = f" at {box.left},{box.top} to {box.right},{box.bottom}" if box else ""
        matches_text = ", ".join(f"{match.person} {match.score:.3g}" for match in matches)
        print(escape_control_characters(f"{image_name}: {identity_text}{box_text}  ({matches_text})"))
