"""The interface to a directory on a file system or a prefix in a bucket."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO, ClassVar, NamedTuple, TypeVar

T = TypeVar("T")

_MAX_CONCURRENT_REQUESTS = 16


class FileInfo(NamedTuple):
    """An entry of a file listing."""

    key: str
    stat: Callable[[], tuple[int, str]]
    """Returns or raises the same as `Location.stat_file`, without another request to a server."""


class Location(ABC):
    """A path or URL, below which files are addressed by keys: relative paths with forward slashes.

    A location is pickled as its address, without credentials.
    """

    is_remote: ClassVar[bool] = False
    """Whether each request has network latency, so that concurrent requests are faster."""

    @abstractmethod
    def __truediv__(self, key: str) -> "Location": ...

    @property
    @abstractmethod
    def parent(self) -> "Location": ...

    @property
    def name(self) -> str:
        """The last component of the address."""
        return re.split(r"[/\\]", str(self))[-1]

    @abstractmethod
    def read(self, key: str) -> Any:
        """Return the content of a file as a bytes-like object, or raise FileNotFoundError."""

    def without_page_cache(self) -> "Location":
        """Return a location with the same address, whose reads do not remain in the page cache."""
        return self

    @abstractmethod
    def open(self, key: str) -> BinaryIO:
        """Open a file for reading, as a seekable binary stream."""

    @abstractmethod
    def stat_file(self, key: str) -> tuple[int, str]:
        """Return the size of a file and an etag that changes whenever the file does, or raise FileNotFoundError."""

    @abstractmethod
    def is_file(self) -> bool:
        """Return whether this location itself is an existing file."""

    @abstractmethod
    def list_children(self, key: str = "") -> list[str]:
        """Return the names directly within the directory ``key``, or an empty list if it does not exist."""

    @abstractmethod
    def iter_files(self, include_unreadable: bool = False) -> Iterator[FileInfo]:
        """Yield every file below this location, in a deterministic order, without holding the whole listing.

        A subdirectory that cannot be listed raises its OSError. With ``include_unreadable`` it is yielded instead, as
        one entry whose key ends in a slash and whose ``stat`` raises that error.
        """

    def iter_keys(self) -> Iterator[str]:
        """Yield the key of every file below this location."""
        return (file.key for file in self.iter_files())

    @abstractmethod
    def write_new(self, files: Mapping[str, Any]) -> None:
        """Durably write ``files``, which maps keys to bytes. This is not atomic, so nothing may refer to them yet."""

    @abstractmethod
    def replace_file(self, key: str, data: bytes) -> None:
        """Atomically write a file, so that a reader sees either the complete old content or the complete new one."""

    @abstractmethod
    def move_file(self, source_key: str, destination_key: str) -> None:
        """Move a file, replacing any file at ``destination_key``."""

    @abstractmethod
    def create_exclusive(self, key: str, data: bytes) -> bool:
        """Atomically and durably write a file if it is absent. Of concurrent writers, exactly one gets True."""

    @abstractmethod
    def delete_recursive(self, key: str) -> None:
        """Delete the file or the directory tree at ``key``, if it exists."""

    def purge_old_versions(self) -> None:  # noqa: B027
        """Permanently delete the versions that a versioned bucket keeps of deleted and overwritten files below here.

        Raises StoreError if any remain. A file system keeps none.
        """

    @abstractmethod
    def to_zarr_store(self) -> Any:
        """Return this location as an argument for ``zarr.open``."""

    def map_concurrent(self, send_request: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
        """Return ``send_request(item)`` for each item, using threads only if this location is remote.

        Threads hide network latency, but make small requests to a disk slower.
        """
        if not self.is_remote:
            return list(map(send_request, items))
        with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as pool:
            return list(pool.map(send_request, items))
