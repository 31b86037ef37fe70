"""Encoding of arrays in the zarr 3 format, as uncompressed chunks of whole rows."""

import math
from typing import Any

import numpy as np

from bigface.linalg.blocks import Array

_BYTES_CODEC = {"name": "bytes", "configuration": {"endian": "little"}}
_TEXT_CODEC = {"name": "vlen-utf8", "configuration": {}}


def get_chunk_key(chunk_index: int, ndim: int) -> str:
    """Return the key of a chunk, relative to an array of ``ndim`` dimensions that is chunked along the first."""
    return f"c/{chunk_index}" + "/0" * (ndim - 1)


def is_text(array: Array) -> bool:
    return array.dtype.kind in "UST"


def compute_chunk_rows(array: Array, chunk_bytes: int) -> int:
    """Return the number of rows in each chunk of ``array``, for chunks of up to about ``chunk_bytes``."""
    # zarr pads the last chunk to the full size, so the rows are divided evenly among the chunks.
    chunk_count = max(1, math.ceil(array.nbytes / chunk_bytes))
    return max(1, math.ceil(len(array) / chunk_count))


def encode_chunk(block: Array, chunk_rows: int) -> Any:
    """Return the bytes of a chunk that holds ``block``, padded to ``chunk_rows`` rows."""
    padding_count = chunk_rows - len(block)
    if is_text(block):
        from numcodecs.vlen import VLenUTF8

        texts = [text.decode("latin-1") for text in block.tolist()] if block.dtype.kind == "S" else block.tolist()
        return VLenUTF8().encode(np.array(texts + [""] * padding_count, dtype=object))
    chunk = np.ascontiguousarray(block, block.dtype.newbyteorder("<"))
    if padding_count > 0:
        chunk = np.concatenate([chunk, np.zeros((padding_count, *chunk.shape[1:]), chunk.dtype)])
    return chunk.reshape(-1).view(np.uint8).data


def build_array_metadata(array: Array, chunk_rows: int) -> dict[str, Any]:
    """Return the content of ``zarr.json`` for an array with the shape and dtype of ``array``."""
    chunk_shape = [chunk_rows, *(max(1, size) for size in array.shape[1:])]
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": array.shape,
        "data_type": "string" if is_text(array) else array.dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk_shape}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "fill_value": "" if is_text(array) else array.dtype.type(0).item(),
        "codecs": [_TEXT_CODEC if is_text(array) else _BYTES_CODEC],
    }
