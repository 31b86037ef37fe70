"""The HTML report of an audit."""

from typing import Any, NamedTuple

from bigface.auditing.findings import FINDING_KINDS, Finding, format_finding
from bigface.evaluation.labeled_dataset import LabeledDataset
from bigface.execution.executor import Executor
from bigface.reports.rendering import render_thumbnails, write_page
from bigface.storage.addresses import PathLike

_MAX_CARDS_PER_KIND = 100
_MAX_IMAGES_PER_GROUP = 5
_EXAMPLES_PER_IDENTITY = 2
_MAX_EXAMPLE_CANDIDATES = 50

_ImageGroup = tuple[str, list[int]]
"""A caption, and the rows whose thumbnails appear above it."""


class _FindingCard(NamedTuple):
    summary: str
    image_groups: list[_ImageGroup]


def write_audit_report(
    dataset: LabeledDataset, findings_by_kind: dict[str, list[Finding]], path: PathLike, executor: Executor
) -> None:
    """Write a page with a section for each kind of finding, and a card of thumbnails for each of its first findings."""
    flagged_rows = {finding["row"] for kind in ("mislabelled", "unusable") for finding in findings_by_kind[kind]}
    sections = []
    thumbnail_rows = []
    for kind, findings in findings_by_kind.items():
        cards = [
            _FindingCard(format_finding(kind, finding), _build_image_groups(dataset, kind, finding, flagged_rows))
            for finding in findings[:_MAX_CARDS_PER_KIND]
        ]
        thumbnail_rows += [row for card in cards for _, row_indices in card.image_groups for row in row_indices]
        sections.append(
            {
                "title": FINDING_KINDS[kind].title,
                "remedy": FINDING_KINDS[kind].remedy,
                "finding_count": len(findings),
                "card_width_rem": 14 if kind == "unusable" else 30,
                "cards": cards,
            }
        )
    thumbnails = render_thumbnails(dataset, thumbnail_rows, executor)
    write_page("audit.html", path, dataset=dataset, sections=sections, thumbnails=thumbnails)


def _build_image_groups(
    dataset: LabeledDataset, kind: str, finding: Finding, flagged_rows: set[int]
) -> list[_ImageGroup]:
    """Return the images that illustrate ``finding``. No row of ``flagged_rows`` serves as an identity's example."""

    def find_example_rows(label: Any) -> list[int]:
        candidate_rows = dataset.find_rows(label)[:_MAX_EXAMPLE_CANDIDATES].tolist()
        return [row for row in candidate_rows if row not in flagged_rows][:_EXAMPLES_PER_IDENTITY]

    if kind == "same_person":
        return [(label, find_example_rows(label)) for label in finding["people"]]
    if "rows" in finding:
        return [(dataset.get_label(row), [row]) for row in finding["rows"][:_MAX_IMAGES_PER_GROUP]]
    if kind == "unusable":
        return [(finding["person"], [finding["row"]])]
    image_groups = [("This photo", [finding["row"]])]
    for caption, label in (("Filed under", finding["person"]), ("Looks like", finding["looks_like"])):
        if label is not None:
            image_groups.append((f"{caption} {label}", find_example_rows(label)))
    return image_groups
