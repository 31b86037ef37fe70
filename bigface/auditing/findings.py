"""The kinds of finding, and their text. A finding is a dict with the JSON keys that docs/audit.md describes."""

from typing import Any, NamedTuple

Finding = dict[str, Any]


class FindingKind(NamedTuple):
    title: str
    remedy: str


FINDING_KINDS = {
    "mislabelled": FindingKind(
        "Photos that are probably under the wrong name",
        "Move each to its person and ingest with --sync, or drop it with: bigface remove STORE --photo FILE.",
    ),
    "same_person": FindingKind(
        "Names that are probably one person", "Twins are listed too. Merge two with: bigface rename STORE OLD NEW."
    ),
    "mixed": FindingKind(
        "Names whose two photos show different people", "Only you can tell which of the two is right."
    ),
    "near_duplicates": FindingKind(
        "Near-duplicates", "Copies make an evaluation look better than it is. Keep one of each, under the right name."
    ),
    "unusable": FindingKind("Unusable images", "Drop each with: bigface remove STORE --photo FILE."),
}
_MAX_LISTED_IMAGES = 3


def format_finding(kind: str, finding: Finding) -> str:
    """Return one line that describes ``finding``. ``kind`` is a key of ``FINDING_KINDS``."""
    if kind == "unusable":
        return f"{finding['image']} is {finding['reason']}"
    if kind == "same_person":
        first_label, second_label = finding["people"]
        return f"{first_label} and {second_label} (likeness {finding['likeness']:.2f})"
    if kind == "mislabelled":
        label_text = f"{finding['person']} ({finding['own']:.2f})"
        if finding["looks_like"] is None:
            return f"{finding['image']} is unlike {label_text}, and like nobody else"
        return f"{finding['image']} looks like {finding['looks_like']} ({finding['other']:.2f}), not {label_text}"
    images_text = ", ".join(finding["images"][:_MAX_LISTED_IMAGES])
    omitted_count = len(finding["images"]) - _MAX_LISTED_IMAGES
    return f"{images_text} and {omitted_count:,} more" if omitted_count > 0 else images_text
