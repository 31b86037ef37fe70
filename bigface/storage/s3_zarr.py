"""An S3 prefix as a read-only zarr store, which raises bigface's errors and is pickled without credentials."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any

from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype

from bigface.storage.location import Location


class S3ZarrStore(Store):
    """The files below ``location``. ``read_range(key, byte_slice)`` reads part of one, or all of it for None."""

    supports_writes = False
    supports_deletes = False
    supports_listing = True

    def __init__(self, location: Location, read_range: Callable[[str, slice | None], Any]) -> None:
        super().__init__(read_only=True)
        self.location = location
        self.read_range = read_range

    def __eq__(self, other: object) -> bool:
        return isinstance(other, S3ZarrStore) and other.location == self.location

    def __str__(self) -> str:
        return str(self.location)

    async def get(self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None) -> Buffer | None:
        try:
            data = await asyncio.to_thread(lambda: self.read_range(key, self._to_byte_slice(key, byte_range)))
        except FileNotFoundError:
            return None
        return prototype.buffer.from_bytes(data)

    def _to_byte_slice(self, key: str, byte_range: ByteRequest | None) -> slice | None:
        """Convert ``byte_range`` to absolute offsets in the file ``key``. None stands for the whole file."""
        if byte_range is None:
            return None
        if isinstance(byte_range, RangeByteRequest):
            return slice(byte_range.start, byte_range.end)
        size, _ = self.location.stat_file(key)
        start = byte_range.offset if isinstance(byte_range, OffsetByteRequest) else max(0, size - byte_range.suffix)
        return slice(start, size)

    async def get_partial_values(self, prototype: BufferPrototype, key_ranges: Iterable[Any]) -> list[Buffer | None]:
        return await asyncio.gather(*(self.get(key, prototype, byte_range) for key, byte_range in key_ranges))

    async def exists(self, key: str) -> bool:
        return await asyncio.to_thread((self.location / key).is_file)

    async def set(self, key: str, value: Buffer) -> None:
        self._check_writable()

    async def delete(self, key: str) -> None:
        self._check_writable()

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        for name in self.location.list_children(prefix):
            yield name

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        for file in (self.location / prefix).iter_files():
            yield f"{prefix.rstrip('/')}/{file.key}".removeprefix("/")

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")
