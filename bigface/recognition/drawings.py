"""Writing copies of identified images, with a box and a label on each face."""

import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path

from PIL import Image, PngImagePlugin

from bigface.errors import Parameter, StoreExistsError
from bigface.ingestion.image_reading import iter_input_files
from bigface.ingestion.parallel_decoding import pause_decoding
from bigface.ingestion.readers.file_tree import escape_file_name
from bigface.photos.decoding import as_photo, read_upright_size
from bigface.photos.drawing import draw_labeled_boxes
from bigface.recognition.results import Identification
from bigface.storage.addresses import resolve_location

# This metadata comment marks a file as a drawing. A file without it is never overwritten.
_MARKER_COMMENT = "Drawn by bigface"
_MARKER_SEARCH_BYTES = 1024
_MAX_CONCURRENT_PIXELS = 12_500_000

NamedResult = tuple[str, Identification]
"""The name of an image, and its result."""


def draw_results(results: Iterable[NamedResult], paths: Sequence[str], output_directory: Path) -> Iterator[NamedResult]:
    """Yield each of the ``results`` for the image sources ``paths``, after writing its drawing.

    ``output_directory`` mirrors the subdirectories of each source.
    """
    input_files = iter_input_files(list(paths))
    used_paths: set[Path] = set()
    for image_name, result in results:
        # Skipped files and files that are not images have no result.
        source_index, file, is_single_file = next(
            entry for entry in input_files if escape_file_name(entry[1].name) == image_name
        )
        if is_single_file:
            relative_name = Path(image_name).name
        else:
            relative_name = image_name.removeprefix(escape_file_name(paths[source_index].rstrip("/")))
        path_parts = [part for part in relative_name.split("/") if part != ".."]
        output_path = _reserve_output_path(output_directory.joinpath(*path_parts), used_paths)

        image = as_photo(file.read())
        width, height = read_upright_size(image) or (1, 1)
        full_image_box = (0, 0, width - 1, height - 1)
        labeled_boxes = [(face.box or full_image_box, face.person) for face in result.faces]
        # The next images are decoded concurrently, and two large images may exceed the memory budget.
        with pause_decoding() if width * height > _MAX_CONCURRENT_PIXELS else nullcontext():
            _save_drawing(draw_labeled_boxes(image, labeled_boxes), output_path)
        del image
        yield image_name, result


def _reserve_output_path(preferred_path: Path, used_paths: set[Path]) -> Path:
    """Return a JPEG or PNG path that is not in ``used_paths``, and add it. Collisions get the suffix -2, -3, ..."""
    if preferred_path.suffix.lower() not in (".jpg", ".jpeg", ".png"):
        preferred_path = preferred_path.with_name(f"{preferred_path.name}.jpg")
    output_path = preferred_path
    copy_number = 1
    while output_path in used_paths:
        copy_number += 1
        output_path = preferred_path.with_stem(f"{preferred_path.stem}-{copy_number}")
    used_paths.add(output_path)
    return output_path


def _save_drawing(drawing: Image.Image, output_path: Path) -> None:
    """Write ``drawing`` atomically with the marker comment. Only an earlier drawing may be replaced."""
    if output_path.exists():
        with output_path.open("rb") as file:
            header = file.read(_MARKER_SEARCH_BYTES)
        if _MARKER_COMMENT.encode() not in header:
            raise StoreExistsError(
                f"{output_path} exists and is not a drawing. Give ", Parameter("draw"), " another directory."
            )
    buffer = io.BytesIO()
    if output_path.suffix.lower() == ".png":
        png_info = PngImagePlugin.PngInfo()
        png_info.add_text("Comment", _MARKER_COMMENT)
        drawing.save(buffer, "PNG", pnginfo=png_info, compress_level=1)
    else:
        drawing.save(buffer, "JPEG", quality=90, comment=_MARKER_COMMENT)
    resolve_location(output_path.parent).replace_file(output_path.name, buffer.getvalue())
