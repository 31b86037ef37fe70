"""Rendering of templates to single HTML files, with their images embedded as data URLs."""

import base64
import io
from collections.abc import Iterable
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from bigface.evaluation.display import format_percent, to_display_image
from bigface.evaluation.labeled_dataset import LabeledDataset
from bigface.execution.executor import Executor
from bigface.linalg.blocks import Array, iter_slices
from bigface.photos.features import is_image_shape
from bigface.storage.addresses import PathLike, resolve_location

_MAX_THUMBNAIL_SIZE = (160, 160)


def write_page(template_name: str, path: PathLike, **context: Any) -> None:
    """Render a template of this package with ``context``, HTML-escaped, and write it atomically to ``path``."""
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True)
    environment.filters |= {"percent": format_percent, "number": "{:,}".format}
    location = resolve_location(path)
    html = environment.get_template(template_name).render(context)
    location.parent.replace_file(location.name, html.encode(errors="backslashreplace"))


def render_thumbnails(dataset: LabeledDataset, row_indices: Iterable[int], executor: Executor) -> dict[int, str]:
    """Return the data URL of each of ``row_indices``, or an empty dict if the samples are not images."""
    matrix = dataset.samples.matrix
    thumbnails: dict[int, str] = {}
    if not is_image_shape(matrix.shape):
        return thumbnails
    unique_rows = np.array(sorted(set(row_indices)), int)
    batch_size = max(1, int(executor.budget.inspection_bytes // matrix.row_bytes))
    for batch_slice in iter_slices(len(unique_rows), batch_size):
        batch_rows = unique_rows[batch_slice]
        images = executor.load_array(matrix.take_rows(batch_rows), "Reading images").reshape(-1, *matrix.shape)
        thumbnails.update(zip(batch_rows.tolist(), map(render_thumbnail, images), strict=True))
    return thumbnails


def render_thumbnail(image: Array) -> str:
    """Return ``image``, of shape (height, width) or (height, width, channels), as the data URL of a small JPEG."""
    thumbnail = Image.fromarray(to_display_image(image))
    thumbnail.thumbnail(_MAX_THUMBNAIL_SIZE)
    buffer = io.BytesIO()
    thumbnail.save(buffer, "JPEG", quality=88)
    return to_data_url("image/jpeg", buffer.getvalue())


def to_data_url(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"
