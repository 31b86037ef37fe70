"""Opening a source with its `DatasetReader`, and choosing the ingester that converts its rows."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
from PIL import Image

from bigface import progress
from bigface.dataset.batches import WritableDataset
from bigface.dataset.schema import Schema
from bigface.errors import InputError, Parameter
from bigface.execution.executor import Executor
from bigface.execution.label_text import normalize_label
from bigface.execution.lazy_matrix import LazyMatrix
from bigface.ingestion.array_images import resolve_array_mode
from bigface.ingestion.array_ingester import ArrayIngester
from bigface.ingestion.image_ingester import ImageIngester
from bigface.ingestion.options import IngestOptions
from bigface.ingestion.preprocessor_selection import (
    SourceLister,
    get_resizer_options,
    get_stored_preprocessor,
    select_preprocessor,
)
from bigface.ingestion.readers.dataset_reader import ImageReader, MatrixReader, SourceSpec, TargetSchema
from bigface.ingestion.readers.file_tree import make_memory_entry
from bigface.ingestion.readers.reader_registry import select_reader_class
from bigface.ingestion.readers.source_item import SourceItem
from bigface.linalg.blocks import Array
from bigface.photos.crop_resizer import CropResizer
from bigface.photos.preprocessor import Preprocessor
from bigface.storage.addresses import Location

Ingester = ImageIngester | ArrayIngester


@contextmanager
def open_ingester(
    location: Location,
    target_location: Location,
    target_schema: TargetSchema | None,
    options: IngestOptions,
    executor: Executor,
) -> Iterator[Ingester]:
    """Yield the ingester for the source at ``location``. ``target_schema`` is None for a new face set."""
    if location == target_location:
        raise InputError(f"The source and the store are both {location}. Give the store another path.")
    source = SourceSpec(location, options, target_location, target_schema)
    preprocessor = target_schema.preprocessor if target_schema else None
    with ExitStack() as cleanup:
        reader = select_reader_class(source).from_source(source, cleanup)
        if isinstance(reader, ImageReader):
            yield _create_image_ingester(
                reader.iter_items, preprocessor, options, executor, reader.get_progress_total()
            )
        else:
            assert isinstance(reader, MatrixReader)
            samples = reader.read_samples()
            if preprocessor is None and not reader.is_preprocessed:
                options = resolve_array_mode(samples.matrix, options, executor)
            yield _create_matrix_ingester(samples, location, preprocessor, options, executor)


def _create_image_ingester(
    list_items: SourceLister,
    preprocessor: Preprocessor | None,
    options: IngestOptions,
    executor: Executor,
    progress_total: progress.Total,
) -> ImageIngester:
    """Create an ingester that decodes images. If ``preprocessor`` is None, it is selected from the first images."""
    crop_guess = None
    if preprocessor is None:
        preprocessor, crop_guess = select_preprocessor(list_items, options, executor.budget)
    schema = Schema.from_preprocessor(preprocessor, options.pixels)
    return ImageIngester(list_items, preprocessor, schema, executor, crop_guess, total=progress_total)


def _create_matrix_ingester(
    samples: WritableDataset,
    location: Location,
    preprocessor: Preprocessor | None,
    options: IngestOptions,
    executor: Executor,
) -> Ingester:
    """Create an ingester that copies rows with descriptors, detects faces in the rows, or resizes them."""
    executor = executor.with_reserved_bytes(samples.labels.nbytes)
    needs_pixels_only = preprocessor is not None and not preprocessor.computes_descriptors
    if samples.reader and not (needs_pixels_only or options.preprocessing_mode == "cropped"):
        # This raises if the options conflict with the network that computed the source's descriptors.
        get_stored_preprocessor(samples.schema, replace(options, pixels=True), location)
        return ArrayIngester(samples if options.pixels else samples.without_pixels(), executor)

    if (preprocessor is not None and preprocessor.detects_faces) or options.preprocessing_mode == "detect":
        if not samples.loader or samples.matrix.sparse or samples.matrix.dtype.kind == "b":
            raise InputError(
                f"{location} holds {samples.schema.format_sample_type()} samples. Faces are found only in images."
            )
        list_items = partial(_iter_row_items, samples, executor)
        ingester = _create_image_ingester(list_items, preprocessor, options, executor, len(samples.matrix))
        return replace(ingester, schema=replace(ingester.schema, label_dtype=samples.schema.label_dtype))

    resizer = _select_resizer(samples, preprocessor, options)
    matrix = _resize_image_rows(samples.matrix, resizer)
    return ArrayIngester(WritableDataset(matrix, samples.labels, samples.columns, resizer), executor)


def _iter_row_items(samples: WritableDataset, executor: Executor) -> Iterator[SourceItem]:
    """Yield each row as an in-memory image, named by its column "file" or else by its index."""
    start = 0
    for batch in samples.iter_batches(executor, "Reading images"):
        images = batch.block.reshape(len(batch), *samples.matrix.shape)
        labels = batch.labels.to_array().tolist()
        for index, (image, label) in enumerate(zip(images, labels, strict=True)):
            columns = {name: column[index] for name, column in batch.columns.items()}
            file_name = columns.pop("file", "") or f"row {start + index}"
            file = make_memory_entry(file_name, image, str(batch.records["content_hash"][index]))
            yield SourceItem(file, normalize_label(label), columns, is_explicit=True)
        start += len(batch)


def _select_resizer(
    samples: WritableDataset, preprocessor: Preprocessor | None, options: IngestOptions
) -> CropResizer | None:
    """Return the target's resizer, or else the source's with ``options`` applied. None leaves the rows unchanged."""
    resizer_options = get_resizer_options(options)
    if preprocessor is not None:
        return preprocessor.get_sample_format().resizer
    if samples.loader:
        return replace(samples.loader, **resizer_options)
    return CropResizer(**resizer_options) if "size" in resizer_options else None


def _resize_image_rows(matrix: LazyMatrix, resizer: CropResizer | None) -> LazyMatrix:
    """Lazily convert rows of pixels to the size and the color mode of ``resizer``, as image files would be."""
    if resizer is None or resizer.shape == matrix.shape:
        return matrix
    if not (matrix.is_dense_uint8 and CropResizer.from_shape(matrix.shape)):
        raise InputError(
            f"Samples of shape {matrix.shape} and type {matrix.dtype} cannot become images of shape {resizer.shape}: "
            "only uint8 images can be resized. Omit ",
            Parameter("size"),
            ".",
        )
    resized = matrix.map_blocks(partial(_resize_block, resizer, matrix.shape), math.prod(resizer.shape), np.uint8)
    return replace(resized, shape=resizer.shape)


def _resize_block(resizer: CropResizer, image_shape: tuple[int, ...], block: Array) -> Array:
    """Resize each row of ``block``, which is a flattened image of ``image_shape``."""
    images = (Image.fromarray(row.reshape(image_shape)) for row in block)
    return np.stack([resizer.resize_image(image).ravel() for image in images])
