"""Selecting the preprocessor of an ingest, from its options and a sample of its images."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from bigface.dataset.ingest_report import logger
from bigface.dataset.schema import Schema
from bigface.errors import InputError, Parameter
from bigface.execution.budget import MemoryBudget
from bigface.ingestion.options import IngestOptions
from bigface.ingestion.parallel_decoding import DecodeRequest, DecodeResult
from bigface.ingestion.readers.source_item import SourceItem
from bigface.linalg.blocks import Array
from bigface.photos.color import is_color
from bigface.photos.crop_resizer import CropResizer, choose_crop_size, parse_size
from bigface.photos.decoding import ImageDecodeError, ImageInput, Size, as_photo, read_upright_size
from bigface.photos.pixels import has_pixel_values
from bigface.photos.preprocessor import Preprocessor
from bigface.photos.reader import MAX_CROP_SIDE, FaceReader
from bigface.photos.weights import WeightsError

SourceLister = Callable[[], Iterator[SourceItem | None]]
"""Returns a new iterator over a source at each call. An item of None is a file that is not an image."""

MIN_IMAGE_SIDE = 16
"""The detector finds no face in a smaller image."""

_SIZE_SAMPLE_COUNT = 256
_LANDMARK_SAMPLE_COUNT = 200
_DETECTION_SAMPLE_COUNT = 32
_FALLBACK_CROP_SIZE = (64, 64)
"""The crop size if no image is readable."""


class CropGuessError(Exception):
    """A later image contradicts the `CropGuess`. The caller must restart with ``faces="detect"``."""


class CropGuess(NamedTuple):
    """The properties of the first images. They are crops only if all the other images share them."""

    size: Size
    is_gray: bool


def select_preprocessor(
    list_items: SourceLister, options: IngestOptions, budget: MemoryBudget
) -> tuple[Preprocessor, CropGuess | None]:
    """Return the preprocessor for a new face set, and the guess that every image must confirm, if there is one."""
    resizer_options = get_resizer_options(options)
    if "size" in resizer_options:
        return CropResizer(**resizer_options), None
    if options.preprocessing_mode == "cropped":
        sizes = filter(None, map(read_upright_size, _iter_images(list_items(), budget)))
        sampled_sizes = list(islice(sizes, _SIZE_SAMPLE_COUNT)) or [_FALLBACK_CROP_SIZE]
        return CropResizer(choose_crop_size(sampled_sizes), **resizer_options), None
    crop_guess = _infer_crop_guess(_iter_images(list_items(), budget))
    if crop_guess and options.preprocessing_mode == "auto":
        # The options colour and fit apply only to crops, so they select crops if the sizes allow it.
        if resizer_options or min(crop_guess.size) < MIN_IMAGE_SIDE:
            return CropResizer(crop_guess.size, **resizer_options), crop_guess._replace(is_gray=False)
        if crop_guess.is_gray:
            return CropResizer(crop_guess.size), crop_guess
    if options.fit:
        logger.warning("Faces are being detected, so fit has no effect. To resize whole images, set faces to cropped.")
    reader = FaceReader.from_network(options.network, **options.network_settings)
    if not crop_guess:
        return reader, None
    sampled_images = _sample_images_evenly(list_items, crop_guess.size, budget)
    if sampled_images:
        _fetch_weights_for_small_images(reader)
    if options.preprocessing_mode == "auto" and not _has_mostly_faces(sampled_images):
        logger.warning("No face was detected in most of a sample of the images, so they are taken as gray crops.")
        return CropResizer(crop_guess.size), crop_guess
    return reader.fit_to_images(sampled_images), None


def verify_crop_guess(result: DecodeResult, crop_guess: CropGuess | None) -> None:
    """Raise `CropGuessError` if the size or the color of a decoded image contradicts ``crop_guess``."""
    if crop_guess and (result.size != crop_guess.size or (crop_guess.is_gray and result.is_color)):
        raise CropGuessError


def are_color_faces(image_count: int, read_images: Callable[[Array], Sequence[Array]]) -> bool:
    """Return whether ``faces="auto"`` uses the network for arrays of one shape: some have color, and most a face.

    ``read_images`` returns the images at ascending indices. Only a sample is read.
    """
    sample_indices = np.linspace(0, image_count - 1, min(image_count, _DETECTION_SAMPLE_COUNT)).astype(int)
    images = read_images(sample_indices)
    if min(images[0].shape[:2]) < MIN_IMAGE_SIDE:
        return False
    if not (all(map(has_pixel_values, images)) and any(map(is_color, images))):
        return False
    _fetch_weights_for_small_images(FaceReader())
    return _has_mostly_faces(images)


def get_stored_preprocessor(schema: Schema, options: IngestOptions, location: object) -> Preprocessor | None:
    """Return the preprocessor of the face set at ``location``. Raise `InputError` if ``options`` contradict it."""
    preprocessor: Preprocessor | None = schema.preprocessor
    if preprocessor is None:
        return None
    stored: dict[str, Any] = {"faces": preprocessor.mode, "pixels": schema.has_pixels}
    requested: dict[str, Any] = {} if options.preprocessing_mode == "auto" else {"faces": options.preprocessing_mode}
    if schema.reader is None:
        assert schema.loader
        stored |= schema.loader.to_json()
        requested |= get_resizer_options(options)
    elif options.network is not None:
        stored_reader = schema.reader
        requested_reader = FaceReader.from_network(options.network, **options.network_settings)
        stored["network"] = stored_reader.network_sha256[:16]
        requested["network"] = requested_reader.network_sha256[:16]
        if requested_reader.network_sha256 == stored_reader.network_sha256:
            if stored_reader.network and requested_reader.network:
                stored_reader = replace(stored_reader, network=requested_reader.network)  # The file may have moved.
            # An omitted setting takes the stored value, even if another would be inferred.
            for name in options.network_settings:
                stored[f"network_{name}"] = stored_reader.resolve_network_input().to_json()[name]
                requested[f"network_{name}"] = requested_reader.resolve_network_input().to_json()[name]
        preprocessor = stored_reader
    if not options.pixels:
        requested["pixels"] = False
    for name, value in requested.items():
        if value != stored[name]:
            raise InputError(
                f"{location} was ingested with {name}={stored[name]}, not {value}. "
                "Use the same value, or another store."
            )
    return preprocessor


def get_resizer_options(options: IngestOptions) -> dict[str, Any]:
    """Return the keyword arguments of `CropResizer` that ``options`` specify."""
    size = None if options.size is None else parse_size(options.size)
    resizer_options = {"size": size, "colour": options.colour, "fit": options.fit}
    return {name: value for name, value in resizer_options.items() if value is not None}


def _infer_crop_guess(images: Iterator[ImageInput]) -> CropGuess | None:
    """Return None unless the first readable ``images`` are small and of one size."""
    sizes = set()
    is_gray = True
    readable_images = ((image, size) for image in images if (size := read_upright_size(image)))
    for image, size in islice(readable_images, _SIZE_SAMPLE_COUNT):
        sizes.add(size)
        if len(sizes) > 1 or max(size) > MAX_CROP_SIDE:
            return None
        is_gray = is_gray and not is_color(image)
    return CropGuess(sizes.pop() if sizes else _FALLBACK_CROP_SIZE, is_gray)


def _fetch_weights_for_small_images(reader: FaceReader) -> None:
    """Fetch the weights. If that fails, suggest ``faces="cropped"``, which small images of one size allow."""
    try:
        reader.fetch_weights()
    except WeightsError as error:
        raise WeightsError(
            "These images need the face networks. To take them as crops, which needs no weights and is less accurate, "
            "use ",
            Parameter("faces", "cropped"),
            ". ",
            error,
        ) from None


def _has_mostly_faces(images: Sequence[ImageInput]) -> bool:
    """Return whether at least half of a sample of ``images`` has a face. Drawings and textures have none."""
    sampled_images = images[:: max(1, len(images) // _DETECTION_SAMPLE_COUNT)]
    reader = FaceReader().fit_to_images(sampled_images)
    if reader.registration is not None:
        return True
    return 2 * sum(map(partial(_has_face, reader), sampled_images)) >= len(sampled_images)


def _has_face(reader: FaceReader, image: ImageInput) -> bool:
    try:
        return bool(reader.detect_faces(image))
    except ImageDecodeError:  # The pass over the whole source reports it.
        return False


def _iter_images(items: Iterator[SourceItem | None], budget: MemoryBudget) -> Iterator[ImageInput]:
    """Yield the contents of each readable file of ``items``."""
    for item in filter(None, items):
        if read_file := DecodeRequest.from_file(item.file).prepare_for_worker(item.file, budget).read:
            with suppress(OSError, ImageDecodeError):  # The pass over the whole source reports it.
                yield as_photo(read_file())


def _sample_images_evenly(list_items: SourceLister, size: Size, budget: MemoryBudget) -> list[ImageInput]:
    """Read up to ``_LANDMARK_SAMPLE_COUNT`` evenly spaced images of the source, and return those of ``size``."""
    item_count = sum(map(bool, list_items()))
    stride = max(1, item_count // _LANDMARK_SAMPLE_COUNT)
    sampled_items = islice(filter(None, list_items()), 0, stride * _LANDMARK_SAMPLE_COUNT, stride)
    return [image for image in _iter_images(sampled_items, budget) if read_upright_size(image) == size]
