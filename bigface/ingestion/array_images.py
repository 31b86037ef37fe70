"""Choosing whether the images of an array file are stored unchanged or passed to the detector."""

from dataclasses import replace

from bigface.execution.executor import Executor
from bigface.execution.lazy_matrix import LazyMatrix
from bigface.ingestion.options import IngestOptions
from bigface.ingestion.preprocessor_selection import are_color_faces, get_resizer_options
from bigface.linalg.blocks import Array


def resolve_array_mode(matrix: LazyMatrix, options: IngestOptions, executor: Executor) -> IngestOptions:
    """Return ``options`` for a new face set, with ``faces="detect"`` instead of auto if the rows are color faces."""
    if options.preprocessing_mode != "auto" or get_resizer_options(options):
        return options
    if matrix.sparse or matrix.shape[2:] != (3,) or not len(matrix):
        return options

    def read_images(row_indices: Array) -> list[Array]:
        max_count = max(1, int(executor.budget.inspection_bytes // matrix.row_bytes))
        block = executor.load_array(matrix.take_rows(row_indices[:max_count]), "Sampling images")
        return list(block.reshape(-1, *matrix.shape))

    return replace(options, faces="detect") if are_color_faces(len(matrix), read_images) else options
