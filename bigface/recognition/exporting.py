"""Exporting the embeddings of a face set as zarr or Parquet."""

import json
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from bigface.dataset.faceset import FaceSet
from bigface.errors import InputError, Parameter, StoreExistsError
from bigface.execution.budget import Memory
from bigface.execution.executor import Executor
from bigface.execution.lazy_matrix import LazyMatrix, require_shape
from bigface.ingestion.readers.array_dataset import import_optional
from bigface.ingestion.readers.parquet import write_parquet
from bigface.linalg.blocks import Array, resize_blocks
from bigface.recognition.encoder import Encoder, FeatureProjection, iter_concatenated_blocks
from bigface.recognition.feature_dataset import FeatureDataset
from bigface.recognition.persistence.checkpoint import ModelCheckpoint
from bigface.recognition.persistence.model_store import open_checkpoint
from bigface.storage.addresses import Location, PathLike, resolve_location
from bigface.storage.plain_zarr import TextColumns, write_array
from bigface.storage.temporary import DeletionGuard

_ROW_GROUP_BYTES = 16 << 20
_MARKER_KEY = "bigface.transform"


def write_embeddings(
    model_path: PathLike,
    faces: FaceSet | PathLike,
    output_path: PathLike,
    *,
    overwrite: bool = False,
    memory: Memory = None,
) -> tuple[int, int]:
    """Write the float32 embedding, ``person`` and ``file`` of each face, as ``bigface transform`` does.

    Parameters
    ----------
    model_path : path or s3:// address
        A saved `Recognizer` or estimator, or a job's model directory.
    faces : FaceSet or path
        The faces to embed.
    output_path : path or s3:// address
        A local ``.parquet`` file, or otherwise a zarr array.
    overwrite : bool, default=False
        Replace an earlier output of this function. No other file is ever replaced.
    memory : str or int, optional
        The memory budget of each process, such as ``"1GB"``.

    Returns
    -------
    tuple of int
        The shape of the embeddings, (n_samples, n_dimensions).
    """
    face_set = faces if isinstance(faces, FaceSet) else FaceSet.open(faces)
    executor = Executor.from_memory_limit(memory)
    embedding_parts = _embed_face_set(open_checkpoint(model_path), face_set)
    row_count = len(face_set)
    dimension = sum(matrix.feature_count for matrix in embedding_parts)

    labels = face_set.get_encoded_labels()
    text_columns = {"person": lambda row_slice: labels.classes[labels.indices[row_slice]]}
    if "file" in face_set.columns:
        text_columns["file"] = lambda row_slice: face_set[row_slice].files()

    location = resolve_location(output_path)
    blocks = iter_concatenated_blocks(embedding_parts, executor, "Embedding")
    if location.name.lower().endswith(".parquet"):
        row_group_size = max(1, _ROW_GROUP_BYTES // (4 * dimension))
        _write_parquet_table(location, resize_blocks(blocks, row_group_size), row_count, text_columns, overwrite)
    else:
        write_array(location, blocks, (row_count, dimension), np.float32, text_columns, overwrite)
    return row_count, dimension


def _embed_face_set(checkpoint: ModelCheckpoint, faces: FaceSet) -> list[LazyMatrix]:
    """Return the lazy matrices whose column-wise concatenation is the embeddings of ``faces``."""
    samples = FeatureDataset.from_input(faces, with_files=False)
    estimator = checkpoint.estimator
    if estimator:
        require_shape(faces.shape[1:], tuple(estimator.entry["values"]["sample_shape_"]), "the model")
        encoder = Encoder((FeatureProjection(samples.matrix.feature_count, estimator.projection),))
        return encoder.encode_separately([samples.matrix])
    matcher = checkpoint.require_model().matcher
    return matcher.embed_samples(matcher.input_spec.validate_samples(samples))


def _write_parquet_table(
    location: Location, blocks: Iterable[Array], row_count: int, text_columns: TextColumns, overwrite: bool
) -> None:
    """Write each of ``blocks`` as a row group of a temporary file, and then rename that file to ``location``."""
    if location.is_remote:
        raise InputError(f"Parquet is written only to a local path, and not to {location}. Write zarr there.")
    path = Path(str(location))
    _require_replaceable(path, overwrite)

    def iter_row_groups() -> Iterator[tuple[Array, dict[str, Array]]]:
        start = 0
        for block in blocks:
            row_slice = slice(start, start + len(block))
            start = row_slice.stop
            yield block, {name: read_column(row_slice) for name, read_column in text_columns.items()}

    path.parent.mkdir(parents=True, exist_ok=True)
    metadata = {_MARKER_KEY: _make_marker(row_count, ["embedding", *text_columns])}
    with DeletionGuard(path.with_name(f".{uuid.uuid4().hex}.draft")) as temporary_path:
        with temporary_path.open("wb") as file:
            write_parquet(file, iter_row_groups(), metadata)
        _require_replaceable(path, overwrite)  # Another process may have created the file during the write.
        temporary_path.replace(path)


def _require_replaceable(path: Path, overwrite: bool) -> None:
    """Raise `StoreExistsError` unless ``path`` is absent, or is an earlier output and ``overwrite`` is True."""
    if not path.exists():
        return
    if not (path.is_file() and _is_transform_output(path)):
        raise StoreExistsError(
            f"{path} exists, and is not marked as an output of bigface transform. Choose another path, or delete it."
        )
    if not overwrite:
        raise StoreExistsError(
            f"{path} exists. Choose another path, or replace it with ", Parameter("overwrite", True), "."
        )


def _make_marker(row_count: int, column_names: list[str]) -> str:
    """Return the metadata value that marks a table as an output.

    Arrow copies metadata to derived tables, so the marker describes the one table that it is valid for.
    """
    return json.dumps({"rows": row_count, "columns": column_names})


def _is_transform_output(path: Path) -> bool:
    """Return whether ``path`` is a Parquet file whose marker matches its row count and columns."""
    parquet = import_optional("pyarrow.parquet", "parquet", "Writing Parquet")
    with suppress(ValueError, OSError):  # The file is not Parquet.
        footer = parquet.read_metadata(path)
        expected_marker = _make_marker(footer.num_rows, footer.schema.to_arrow_schema().names)
        return (footer.metadata or {}).get(_MARKER_KEY.encode()) == expected_marker.encode()
    return False
