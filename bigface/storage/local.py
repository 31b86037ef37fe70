"""A location on a local or shared file system."""

import errno
import os
import re
import shutil
import stat
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

from bigface.errors import StoreError
from bigface.storage.location import FileInfo, Location

# A larger directory is sorted in batches of this many entries, so that they are never all in memory.
_SORT_BATCH_SIZE = 10_000
_NO_HARD_LINK_ERRNOS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL)
# Another process is deleting the path, is writing to it or, on NFS, has it open. A later vacuum retries the deletion.
_IN_USE_ERRNOS = (errno.ENOENT, errno.ENOTEMPTY, errno.EBUSY, errno.ESTALE)
_DIGITS_PATTERN = re.compile(r"([0-9]+)")


@dataclass(frozen=True)
class LocalLocation(Location):
    """A file or directory at the absolute path ``root``."""

    root: str

    def __str__(self) -> str:
        return self.root

    def __truediv__(self, key: str) -> "LocalLocation":
        return LocalLocation(str(Path(self.root, key)))

    @property
    def parent(self) -> "LocalLocation":
        return LocalLocation(str(Path(self.root).parent))

    # read and stat_file run once for each image, and building a Path would cost as much as the system call.
    def read(self, key: str) -> bytes:
        with open(os.path.join(self.root, key), "rb", buffering=0) as file:  # noqa: PTH118, PTH123
            return file.read()

    def stat_file(self, key: str) -> tuple[int, str]:
        status = os.stat(os.path.join(self.root, key))  # noqa: PTH116, PTH118
        if not stat.S_ISREG(status.st_mode):
            raise FileNotFoundError(f"{self / key} is not a regular file")
        return status.st_size, f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"

    def without_page_cache(self) -> "LocalLocation":
        return _UncachedLocation(self.root)

    def open(self, key: str) -> BinaryIO:
        return Path(self.root, key).open("rb")

    def is_file(self) -> bool:
        return Path(self.root).is_file()

    def list_children(self, key: str = "") -> list[str]:
        try:
            return os.listdir(Path(self.root, key))  # noqa: PTH208
        except (FileNotFoundError, NotADirectoryError):
            return []

    def iter_files(self, include_unreadable: bool = False) -> Iterator[FileInfo]:
        if not Path(self.root).is_dir():
            return
        for key, error in _walk_directory(Path(self.root), "", frozenset()):
            if error and not (include_unreadable and key):
                raise error
            yield FileInfo(key, partial(_raise_error, error) if error else partial(self.stat_file, key))

    def write_new(self, files: Mapping[str, Any]) -> None:
        paths = [Path(self.root, key) for key in files]
        with _create_and_sync_directories({path.parent for path in paths}):
            for path, data in zip(paths, files.values(), strict=True):
                _write(path, data)

    def replace_file(self, key: str, data: bytes) -> None:
        with self._write_temporary_file(key, data) as temporary_path:
            temporary_path.replace(Path(self.root, key))

    def move_file(self, source_key: str, destination_key: str) -> None:
        destination_path = Path(self.root, destination_key)
        with _create_and_sync_directories({destination_path.parent}):
            Path(self.root, source_key).replace(destination_path)

    def create_exclusive(self, key: str, data: bytes) -> bool:
        with self._write_temporary_file(key, data) as temporary_path:
            try:
                # Unlike a rename, a link fails if the destination exists.
                os.link(temporary_path, Path(self.root, key))
            except FileExistsError:
                # If an NFS reply was lost and the request was retransmitted, this call created the file.
                return self.read(key) == data
            except OSError as error:
                if error.errno not in _NO_HARD_LINK_ERRNOS:
                    raise
                raise StoreError(
                    f"{self} is on a file system without hard links, such as FAT or many SMB shares, where writers "
                    "cannot commit safely. Write to a local disk, NFS or S3. A copy can be read from here."
                ) from None
        return True

    def delete_recursive(self, key: str) -> None:
        path = Path(self.root, key)
        if path.is_dir():
            shutil.rmtree(path, onerror=_raise_unless_in_use)
        else:
            path.unlink(missing_ok=True)

    def to_zarr_store(self) -> str:
        return self.root

    @contextmanager
    def _write_temporary_file(self, key: str, data: bytes) -> Iterator[Path]:
        """Durably write ``data`` to a hidden file next to ``key``, yield its path, and delete it on exit."""
        path = Path(self.root, key)
        temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex}.draft")
        with _create_and_sync_directories({temporary_path.parent}):
            try:
                _write(temporary_path, data)
                yield temporary_path
            finally:
                temporary_path.unlink(missing_ok=True)


class _UncachedLocation(LocalLocation):
    """A location that evicts each file from the page cache after reading it."""

    def read(self, key: str) -> bytes:
        with self.open(key) as file:
            data = file.read()
            drop_from_page_cache(file)
        return data


def drop_from_page_cache(file: BinaryIO) -> None:
    """Evict the clean pages of ``file``. Writeback starts for its dirty pages, which a later call evicts."""
    file.flush()
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _raise_unless_in_use(_function: Any, _path: str, exception_info: Any) -> None:
    """Handle an error of `shutil.rmtree`."""
    _, error, _ = exception_info
    if error.errno not in _IN_USE_ERRNOS:
        raise error


def _write(path: Path, data: Any) -> None:
    """Write ``data`` to ``path``, and flush it to the disk."""
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def _create_and_sync_directories(directories: set[Path]) -> Iterator[None]:
    """Create ``directories``, and on exit fsync each directory that gained an entry, which makes the entry durable."""
    modified_directories = set(directories)
    for directory in directories:
        modified_directories.update(path.parent for path in (directory, *directory.parents) if not path.exists())
    for directory in directories:
        directory.mkdir(parents=True, exist_ok=True)
    yield
    if os.name == "posix":
        for directory in modified_directories:
            _sync_directory(directory)


def _sync_directory(directory: Path) -> None:
    file_descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(file_descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems neither support nor need this.
            raise
    finally:
        os.close(file_descriptor)


def _walk_directory(directory: Path, prefix: str, ancestors: frozenset[Path]) -> Iterator[tuple[str, OSError | None]]:
    """Yield ``(key, None)`` for each file, and ``(prefix, error)`` for each directory that cannot be listed.

    ``prefix`` is the key of ``directory``, and ``ancestors`` holds the resolved paths of the directories above it.
    """
    try:
        resolved_path = directory.resolve()
        if resolved_path in ancestors:  # A cycle of symbolic links.
            return
        with os.scandir(directory) as entries:
            while batch := sorted(islice(entries, _SORT_BATCH_SIZE), key=_get_natural_sort_key):
                for entry in batch:
                    if _is_directory(entry):
                        yield from _walk_directory(Path(entry), f"{prefix}{entry.name}/", ancestors | {resolved_path})
                    else:
                        yield prefix + entry.name, None
    except FileNotFoundError:  # The directory was deleted after its parent was listed.
        return
    except OSError as error:
        yield prefix, error


def _raise_error(error: OSError) -> NoReturn:
    raise error


def _is_directory(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A symbolic link to itself, for example, is listed as a file that cannot be read.
        return False


def _get_natural_sort_key(entry: os.DirEntry[str]) -> tuple[list[Any], str]:
    """Return a key that compares runs of digits as numbers, so that 2.jpg precedes 10.jpg."""
    tokens: list[Any] = _DIGITS_PATTERN.split(entry.name)
    tokens[1::2] = map(int, tokens[1::2])
    return tokens, entry.name
