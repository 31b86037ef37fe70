"""The HTML representation of a face set in a notebook."""

import html
from typing import Any

from bigface.dataset.schema import Schema
from bigface.execution.budget import format_size
from bigface.execution.labels import EncodedLabels

_MAX_LISTED_LABELS = 8


def render_html_table(info: dict[str, Any], labels: EncodedLabels, schema: Schema) -> str:
    """Return a summary table, with escaped text. ``info`` is the result of `FaceSet.info`."""
    size_range = "{min} to {max}, median {median}".format(**info["images_per_person"])
    listed_classes = zip(labels.classes[:_MAX_LISTED_LABELS].tolist(), labels.count_rows_per_class(), strict=False)
    label_list = ", ".join(f"{label} ({image_count})" for label, image_count in listed_classes)
    if info["people"] > _MAX_LISTED_LABELS:
        label_list += " ..."
    cells = {
        "People": f"{info['people']:,}: {label_list}",
        "Images": f"{info['images']:,} ({size_range} a person)",
        "Shape": schema.format_sample_type(),
        "Size": format_size(info["bytes"]),
        "Version": str(info["version"]),
    }
    rows = "".join(f"<tr><th>{heading}</th><td>{html.escape(text)}</td></tr>" for heading, text in cells.items())
    return f"<table><caption>FaceSet {html.escape(info['path'])}</caption>{rows}</table>"
