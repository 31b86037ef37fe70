"""Output as an ordinary zarr array, which is staged and then published only when it is complete."""

import errno
import json
import os
import re
import uuid
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext, suppress
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from bigface.errors import Parameter, StoreError, StoreExistsError
from bigface.linalg.blocks import Array, iter_slices, resize_blocks
from bigface.storage import chunks
from bigface.storage.addresses import Location, resolve_location
from bigface.storage.segments import READ_BYTES
from bigface.storage.temporary import DeletionGuard

_METADATA_KEY = "zarr.json"
_CREATOR_ATTRIBUTES = {"created_by": "bigface transform"}
_MAX_TEXT_CHUNK_ROWS = 1 << 16
_ARRAY_KEY_PATTERN = re.compile(r"([\w-]+/)?(zarr\.json|c/[0-9]+(/0)?)")
# The temporary files that a writer keeps within a destination that cannot be renamed.
_TEMPORARY_KEY_PATTERN = re.compile(r"\.([\w.]*[0-9a-f]{32}\.draft(/.*)?|replacing|conditional-write)")
_LOCK_KEY = ".replacing"
# The content of zarr.json while an array is being replaced one file at a time.
_PLACEHOLDER_METADATA = b"bigface was replacing this array, and has not finished."

TextColumns = Mapping[str, Callable[[slice], Array]]
"""Maps the name of each column to a function that returns its values for a slice of the rows."""


def write_array(
    location: Location,
    blocks: Iterable[Array],
    shape: tuple[int, int],
    dtype: DTypeLike,
    text_columns: TextColumns | None = None,
    overwrite: bool = False,
) -> None:
    """Stream ``blocks`` into a zarr array at ``location``, with each of ``text_columns`` as an array in a subdirectory.

    ``overwrite`` replaces only an array that this function wrote. Of concurrent writers, the first to finish succeeds,
    and each other one either fails or replaces the whole array.
    """
    _require_writable(location, overwrite)
    staging_name = f".{uuid.uuid4().hex}.draft"
    directory = Path(str(location)).resolve()
    is_immovable = os.path.ismount(directory) or (directory.exists() and not os.access(directory.parent, os.W_OK))
    can_rename = not (location.is_remote or is_immovable)
    if can_rename:
        staging = resolve_location(directory.with_name(f".{directory.name}{staging_name}"))
    else:
        staging = location / staging_name
    try:
        with nullcontext() if location.is_remote else DeletionGuard(Path(str(staging))):
            keys = _write_staged_arrays(staging, blocks, shape, dtype, text_columns or {})
            if can_rename:
                _publish_by_rename(location, directory, staging, keys, overwrite)
            else:
                _publish_by_moving_files(location, staging, keys, overwrite)
    except (FileNotFoundError, FileExistsError) as error:
        # A concurrent writer has finished, and has deleted this writer's staging directory.
        if str(error.filename).startswith((str(staging), str(location), str(directory))):
            raise _make_conflict_error(location) from None
        raise
    finally:
        with suppress(OSError):
            staging.parent.delete_recursive(staging.name)


def _write_staged_arrays(
    staging: Location, blocks: Iterable[Array], shape: tuple[int, int], dtype: DTypeLike, text_columns: TextColumns
) -> set[str]:
    """Write the array and its text columns to ``staging``, and return the keys of all their files."""
    keys = set()

    def write_chunks(prefix: str, template: Array, chunk_rows: int, chunk_blocks: Iterable[Array]) -> None:
        """Write one array with the shape and dtype of ``template``."""
        for chunk_index, block in enumerate(chunk_blocks):
            key = prefix + chunks.get_chunk_key(chunk_index, template.ndim)
            keys.add(key)
            staging.write_new({key: chunks.encode_chunk(block, chunk_rows)})
        metadata = chunks.build_array_metadata(template, chunk_rows) | {"attributes": _CREATOR_ATTRIBUTES}
        keys.add(prefix + _METADATA_KEY)
        staging.write_new({prefix + _METADATA_KEY: json.dumps(metadata).encode()})

    template = np.broadcast_to(np.zeros((), dtype), shape)
    chunk_rows = chunks.compute_chunk_rows(template, READ_BYTES)
    write_chunks("", template, chunk_rows, resize_blocks(blocks, chunk_rows))

    row_count = shape[0]
    text_chunk_rows = max(1, min(row_count, _MAX_TEXT_CHUNK_ROWS))
    for name, get_values in text_columns.items():
        text_blocks = (get_values(row_slice).astype("T") for row_slice in iter_slices(row_count, text_chunk_rows))
        write_chunks(f"{name}/", np.broadcast_to("", (row_count,)), text_chunk_rows, text_blocks)
    return keys


def _require_writable(location: Location, overwrite: bool) -> set[str]:
    """Return the keys of the existing array at ``location``, if any. Raise `StoreExistsError` if it must be kept."""
    keys = set()
    for file in location.iter_files():
        if not _TEMPORARY_KEY_PATTERN.fullmatch(file.key):
            keys.add(file.key)
            if not _ARRAY_KEY_PATTERN.fullmatch(file.key):
                break
    if location.is_file() or (keys and not _is_bigface_output(location, keys)):
        raise StoreExistsError(f"{location} exists, and is not an array that bigface wrote. Choose another path.")
    if keys and not overwrite:
        raise StoreExistsError(
            f"{location} exists. Choose another path, or replace it with ", Parameter("overwrite", True), "."
        )
    return keys


def _is_bigface_output(location: Location, keys: set[str]) -> bool:
    """Return whether `write_array` wrote all the files at ``keys``."""
    if _METADATA_KEY not in keys or not all(map(_ARRAY_KEY_PATTERN.fullmatch, keys)):
        return False
    documents = [bytes(location.read(key)) for key in keys if key.endswith(_METADATA_KEY)]
    # Before format 3 there was no marker. Those outputs have an array inside an array, which zarr does not write.
    is_nested = len(documents) > 1
    return all(
        document == _PLACEHOLDER_METADATA
        or _has_creator_marker(document)
        or (is_nested and _is_format_2_output(document))
        for document in documents
    )


def _has_creator_marker(document: bytes) -> bool:
    """Return whether ``document`` is the ``zarr.json`` of an uncompressed array with bigface's attributes."""
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        metadata = json.loads(document)
        # The attributes may have been copied to another array, which zarr would have compressed.
        return _CREATOR_ATTRIBUTES.items() <= metadata["attributes"].items() and len(metadata["codecs"]) == 1
    return False


def _is_format_2_output(document: bytes) -> bool:
    """Return whether ``document`` is exactly what `chunks.build_array_metadata` gives for embeddings or text."""
    with suppress(ValueError, LookupError, TypeError):
        metadata = json.loads(document)
        fill_value = "" if metadata["data_type"] == "string" else np.float32(0)
        template = np.broadcast_to(fill_value, metadata["shape"])
        chunk_rows = metadata["chunk_grid"]["configuration"]["chunk_shape"][0]
        return json.dumps(chunks.build_array_metadata(template, chunk_rows)).encode() == document
    return False


def _require_complete(location: Location, staging: Location, expected_keys: set[str]) -> None:
    """Raise `StoreError` unless ``staging`` holds exactly ``expected_keys``."""
    # A writer that finishes deletes all other staging directories, since it cannot tell which are abandoned.
    if set(staging.iter_keys()) != expected_keys:
        raise _make_conflict_error(location)


def _make_conflict_error(location: Location) -> StoreError:
    return StoreError(
        f"Another process wrote {location} concurrently, and its array was kept. Run one writer at a time."
    )


def _publish_by_rename(location: Location, directory: Path, staging: Location, keys: set[str], overwrite: bool) -> None:
    """Rename ``staging`` to ``directory``, the resolved path of ``location``. On failure, restore the old array."""

    def rename_with_suffix(path: Path, suffix: str) -> Path:
        return path.rename(directory.with_name(f".{directory.name}.{uuid.uuid4().hex}.{suffix}"))

    def discard_directory(path: Path) -> None:
        # The rename keeps its writer from publishing it when it is partly deleted.
        staging.parent.delete_recursive(rename_with_suffix(path, "draft").name)

    # Other writers do not delete directories with the suffixes "new" and "old".
    new_path = rename_with_suffix(Path(str(staging)), "new")
    old_path = None
    try:
        _require_complete(location, resolve_location(new_path), keys)
        if _require_writable(location, overwrite):
            old_path = rename_with_suffix(directory, "old")
        if os.name == "nt":  # Windows does not rename onto an empty directory.
            with suppress(OSError):
                directory.rmdir()
        new_path.rename(directory)  # This fails if the directory is not empty.
    except BaseException as error:
        staging.parent.delete_recursive(new_path.name)
        # The errno shows whether another writer has superseded the old array. Inspecting the directory would not,
        # since a third writer may be moving it.
        if isinstance(error, OSError) and error.errno in (errno.ENOTEMPTY, errno.EEXIST):
            if old_path:
                discard_directory(old_path)
            raise _make_conflict_error(location) from None
        if old_path:
            old_path.rename(directory)
        raise
    if old_path:
        discard_directory(old_path)
    for path in list(directory.parent.iterdir()):
        if re.fullmatch(rf"\.{re.escape(directory.name)}\.[0-9a-f]{{32}}\.draft", path.name):
            with suppress(FileNotFoundError):
                discard_directory(path)


def _publish_by_moving_files(location: Location, staging: Location, keys: set[str], overwrite: bool) -> None:
    """Move the files at ``keys`` from ``staging`` to ``location``, under a lock. The array is unreadable meanwhile."""

    def publish_file(key: str) -> None:
        location.move_file(f"{staging.name}/{key}", key)

    if not location.create_exclusive(_LOCK_KEY, staging.name.encode()):
        raise StoreError(f"Another process is replacing {location}. If none is running, delete {location / _LOCK_KEY}.")
    try:
        _require_complete(location, staging, keys)
        old_keys = _require_writable(location, overwrite)
        location.replace_file(_METADATA_KEY, _PLACEHOLDER_METADATA)
        location.map_concurrent(publish_file, sorted(keys - {_METADATA_KEY}))
        location.map_concurrent(location.delete_recursive, sorted(old_keys - keys))
        publish_file(_METADATA_KEY)
        staging_names = [name for name in location.list_children() if re.fullmatch(r"\.[0-9a-f]{32}\.draft", name)]
        location.map_concurrent(location.delete_recursive, staging_names)
    finally:
        location.delete_recursive(_LOCK_KEY)
