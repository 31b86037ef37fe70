"""Segments: immutable zarr groups in which every file has a checksum.

Chunks are raw bytes, so this module reads and writes them directly, at the speed of the disk. zarr can read them too,
but it would treat a missing chunk as zeros, and would not detect a chunk that is stored under the wrong key.
"""

import errno
import json
import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest as checksum

from bigface.errors import DamagedStoreError
from bigface.linalg.blocks import Array, iter_slices
from bigface.storage import chunks
from bigface.storage.location import Location

READ_BYTES = 4 << 20
"""The size of a chunk. A read of this size amortizes its overhead, and still fits in the CPU cache."""


@dataclass(frozen=True)
class SegmentRef:
    """A manifest's entry for a segment."""

    id: str
    checksum: str
    """The checksum of the segment's ``zarr.json``, which holds those of all its other files."""
    row_count: int = 0
    """The number of rows, excluding those of the ``removed`` identities."""
    removed_label_indices: tuple[int, ...] = ()
    """The removed identities, as indices into the segment's own list of labels."""

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> "SegmentRef":
        if parse_base_version(entry["id"]) is None:
            raise ValueError(f"{entry['id']!r} is not a valid segment ID")
        return cls(entry["id"], entry["checksum"], entry["rows"], tuple(entry["removed"]))

    def to_json(self) -> dict[str, Any]:
        return {"id": self.id, "checksum": self.checksum, "rows": self.row_count, "removed": self.removed_label_indices}


def parse_base_version(segment_id: str) -> int | None:
    """Return the version on which the segment's transaction was based, or None if ``segment_id`` is not valid."""
    match = re.fullmatch(r"([0-9]+)-[0-9a-f]{16}", segment_id)
    return int(match[1]) if match else None


@dataclass(frozen=True)
class StoredArray:
    """An array of a segment, chunked along its first axis only."""

    location: Location
    shape: tuple[int, ...]
    dtype: np.dtype
    chunk_rows: int
    checksums: tuple[str, ...]
    """One for each chunk."""
    metadata_checksum: str

    @classmethod
    def from_json(cls, location: Location, entry: Mapping[str, Any]) -> "StoredArray":
        """Return the array at ``location``, given its ``entry`` in the segment's ``zarr.json``."""
        return cls(
            location=location,
            shape=tuple(entry["shape"]),
            dtype=np.dtype(entry["dtype"]),
            chunk_rows=entry["chunk_rows"],
            checksums=tuple(entry["chunks"]),
            metadata_checksum=entry["metadata"],
        )

    def read(self, row_slice: slice = slice(None)) -> Array:
        """Return the consecutive rows at ``row_slice``. The result may be a read-only view of one chunk."""
        start, stop, _ = row_slice.indices(self.shape[0])
        result_shape = (stop - start, *self.shape[1:])
        if not all(self.shape):  # An empty array has no chunks.
            return np.empty(result_shape, self.dtype)
        chunk_indices = range(start // self.chunk_rows, -(-stop // self.chunk_rows))
        if len(chunk_indices) == 1:
            chunk_start = chunk_indices[0] * self.chunk_rows
            return self.read_chunk(chunk_indices[0])[start - chunk_start : stop - chunk_start]
        result = np.empty(result_shape, self.dtype)
        for chunk_index in chunk_indices:
            chunk_start = chunk_index * self.chunk_rows
            block = self.read_chunk(chunk_index)[max(0, start - chunk_start) : stop - chunk_start]
            result_start = max(0, chunk_start - start)
            result[result_start : result_start + len(block)] = block
        return result

    def read_chunk(self, chunk_index: int) -> Array:
        """Return the ``chunk_rows`` rows of one chunk, including any padding, after verifying its checksum."""
        key = chunks.get_chunk_key(chunk_index, len(self.shape))
        data = read_verified(self.location, key, self.checksums[chunk_index])
        if self.dtype.kind not in "UST":
            return np.frombuffer(data, self.dtype.newbyteorder("<")).reshape(self.chunk_rows, *self.shape[1:])
        from numcodecs.vlen import VLenUTF8

        texts = VLenUTF8().decode(data).tolist()
        if self.dtype.kind == "T":
            # A StringDType instance owns the characters of the first array that uses it, so self.dtype would keep them.
            return np.array(texts, np.dtypes.StringDType())
        if self.dtype.kind == "S":
            texts = [text.encode("latin-1") for text in texts]
        return np.array(texts, self.dtype)

    def iter_files(self) -> Iterator[tuple[str, str]]:
        """Yield the key and the expected checksum of each file of the array."""
        yield "zarr.json", self.metadata_checksum
        for chunk_index, expected_checksum in enumerate(self.checksums):
            yield chunks.get_chunk_key(chunk_index, len(self.shape)), expected_checksum


@dataclass(frozen=True)
class Segment:
    """An open segment: its attributes, and its arrays, which are read on demand."""

    ref: SegmentRef
    arrays: dict[str, StoredArray]
    attributes: dict[str, Any]

    @classmethod
    def open(cls, store_location: Location, ref: SegmentRef) -> "Segment":
        """Read and verify the metadata of the segment ``ref``."""
        location = store_location / f"segments/{ref.id}"
        attributes = json.loads(bytes(read_verified(location, "zarr.json", ref.checksum)))["attributes"]
        arrays = {
            name: StoredArray.from_json(location / name, entry)
            for name, entry in attributes.pop("arrays").items()
            if re.fullmatch(r"[\w-]+", name)
        }
        return cls(ref, arrays, attributes)

    def find_damage(self) -> list[str]:
        """Read every file, and return a message for each that is missing or fails its checksum."""
        problems = []
        for array in self.arrays.values():
            for key, expected_checksum in array.iter_files():
                try:
                    read_verified(array.location, key, expected_checksum)
                except DamagedStoreError as error:
                    problems.append(str(error))
        return problems


def write_segment(
    store_location: Location, base_version: int, arrays: Mapping[str, Array], row_count: int = 0, **attributes: Any
) -> SegmentRef:
    """Durably write ``arrays`` and ``attributes`` as a segment. On failure, its files are deleted.

    The segment belongs to no version until a manifest lists the returned reference, which records ``row_count``.
    """
    files: dict[str, Any] = {}
    array_entries = {}
    for name, array in arrays.items():
        chunk_rows, encoded_chunks = _encode_array(array)
        array_metadata = _encode_json(chunks.build_array_metadata(array, chunk_rows))
        files[f"{name}/zarr.json"] = array_metadata
        for chunk_index, data in enumerate(encoded_chunks):
            files[f"{name}/{chunks.get_chunk_key(chunk_index, array.ndim)}"] = data
        array_entries[name] = {
            "shape": array.shape,
            "dtype": "T" if array.dtype.kind == "T" else array.dtype.newbyteorder("<").str,
            "chunk_rows": chunk_rows,
            "metadata": checksum(array_metadata),
            "chunks": [checksum(data) for data in encoded_chunks],
        }
    group_metadata = {"zarr_format": 3, "node_type": "group", "attributes": {"arrays": array_entries, **attributes}}
    files["zarr.json"] = _encode_json(group_metadata)
    ref = SegmentRef(f"{base_version}-{uuid.uuid4().hex[-16:]}", checksum(files["zarr.json"]), row_count)
    try:
        (store_location / f"segments/{ref.id}").write_new(files)
    except BaseException:
        with suppress(OSError):
            store_location.delete_recursive(f"segments/{ref.id}")
        raise
    return ref


def read_verified(location: Location, key: str, expected_checksum: str) -> Any:
    """Return the content of the file ``key``. Raise `DamagedStoreError` if it is missing or fails its checksum."""
    try:
        data = location.read(key)
    except OSError as error:
        # On NFS, a file that another machine has deleted may give ESTALE instead of ENOENT.
        if error.errno not in (errno.ENOENT, errno.ESTALE):
            raise
        raise DamagedStoreError(
            f"{location / key} is missing. If the store was compacted or replaced after it was opened, open it "
            "again. On a cluster, check that every worker can see it. "
            "Otherwise restore the file from a backup, or rebuild the store."
        ) from None
    if checksum(data) != expected_checksum:
        raise DamagedStoreError(
            f"{location / key} is damaged: it does not match its checksum. "
            "Restore it from a backup, or rebuild the store."
        )
    return data


def _encode_array(array: Array) -> tuple[int, list[Any]]:
    """Return the number of rows in each chunk of ``array``, and the bytes of its chunks. Text forms one chunk."""
    if not array.size:
        return max(1, len(array)), []
    chunk_rows = len(array) if chunks.is_text(array) else chunks.compute_chunk_rows(array, READ_BYTES)
    row_slices = iter_slices(len(array), chunk_rows)
    return chunk_rows, [chunks.encode_chunk(array[row_slice], chunk_rows) for row_slice in row_slices]


def _encode_json(document: Any) -> bytes:
    return json.dumps(document).encode()
