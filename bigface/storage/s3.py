"""A location in S3 or an S3-compatible object store."""

import errno
import io
import os
import posixpath
import random
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO

from botocore.exceptions import BotoCoreError, ClientError
from obstore.exceptions import BaseError

from bigface.errors import InputError, StoreError
from bigface.storage.aws import S3Clients, get_clients, get_error_code
from bigface.storage.location import FileInfo, Location
from bigface.storage.s3_versions import purge_old_versions

_MAX_CONFLICT_ATTEMPTS = 8
_MAX_BACKOFF_SECONDS = 20
_UPLOAD_THREAD_COUNT = 8
_READ_BUFFER_BYTES = 4 << 20
_OBSTORE_ERRORS = (BaseError, ValueError, OSError)
# An empty object that is written to test the server's capabilities.
_PROBE_KEY = ".conditional-write"


@dataclass(frozen=True)
class S3Location(Location):
    """The objects below ``prefix`` in ``bucket``. A key is relative to the prefix, and an object key to the bucket."""

    is_remote = True
    bucket: str
    prefix: str
    """Without a leading or trailing slash."""

    @classmethod
    def from_url(cls, url: str) -> "S3Location":
        """Parse ``s3://bucket/prefix``. A URL that contains credentials raises `InputError`."""
        bucket, _, prefix = url.removeprefix("s3://").partition("/")
        if "@" in url.partition("?")[0] and (":" in bucket or "@" in bucket):
            raise InputError("An s3:// address must not hold credentials. Put them in the environment.")
        return cls(bucket, prefix.strip("/"))

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.prefix}".rstrip("/")

    def __truediv__(self, key: str) -> "S3Location":
        return S3Location(self.bucket, self._to_object_key(key))

    @property
    def parent(self) -> "S3Location":
        return S3Location(self.bucket, self.prefix.rpartition("/")[0])

    def read(self, key: str, byte_slice: slice | None = None) -> Any:
        """Return the content of an object, or only ``byte_slice`` of it, which must start within the object."""
        object_key = self._to_object_key(key)
        with self._use_clients(key) as clients:
            # A listing may return a key such as a//b, which is a different object from a/b.
            literal_key = f"{self.prefix}/{key}".removeprefix("/")
            if literal_key != object_key:
                with suppress(clients.botocore_client.exceptions.NoSuchKey):
                    return self._get_object(clients, literal_key, byte_slice)
            with suppress(*_OBSTORE_ERRORS):
                options: Any = {"range": (byte_slice.start, byte_slice.stop)} if byte_slice else {}
                return memoryview(clients.obstore_client.get(object_key, options=options).bytes())
            return self._get_object(clients, object_key, byte_slice)

    def open(self, key: str) -> BinaryIO:
        return io.BufferedReader(_RangeReader(self, key), _READ_BUFFER_BYTES)

    def stat_file(self, key: str) -> tuple[int, str]:
        object_key = self._to_object_key(key)
        with self._use_clients(key) as clients:
            try:
                response = clients.botocore_client.head_object(Bucket=self.bucket, Key=object_key)
            except ClientError as error:
                # The response to a HEAD has no body, and hence no error code. A GET raises the error with its code.
                if get_error_code(error) != "404":
                    self._get_object(clients, object_key, slice(0, 1))
                raise
        return _make_stat_result(response["ContentLength"], response["ETag"])

    def is_file(self) -> bool:
        if not self.prefix:
            return False
        with self._use_clients("") as clients:
            try:
                return clients.botocore_client.head_object(Bucket=self.bucket, Key=self.prefix)["ContentLength"] > 0
            except ClientError as error:
                if get_error_code(error) == "404":
                    return False
            # A policy for `prefix/*` does not cover the bare key, and MinIO denies its HEAD even if it is absent.
            # The key sorts before all others that start with it. Any other failure recurs here, with its error code.
            page = clients.botocore_client.list_objects_v2(Bucket=self.bucket, Prefix=self.prefix, MaxKeys=1)
        return any(item["Key"] == self.prefix and item["Size"] > 0 for item in page.get("Contents", ()))

    def list_children(self, key: str = "") -> list[str]:
        names: dict[str, None] = {}
        for prefix, page in self._iter_listing_pages(key, Delimiter="/"):
            child_prefixes = [item["Prefix"] for item in page.get("CommonPrefixes", ())]
            object_keys = [item["Key"] for item in page.get("Contents", ())]
            names |= dict.fromkeys(path.removeprefix(prefix).rstrip("/") for path in child_prefixes + object_keys)
        return [name for name in names if name]

    def iter_files(self, include_unreadable: bool = False) -> Iterator[FileInfo]:
        for prefix, page in self._iter_listing_pages(""):
            for item in page.get("Contents", ()):
                if not item["Key"].endswith("/"):  # Web consoles create such objects as directory markers.
                    get_stat_result = partial(_make_stat_result, item["Size"], item["ETag"])
                    yield FileInfo(item["Key"].removeprefix(prefix), get_stat_result)

    def write_new(self, files: Mapping[str, Any]) -> None:
        with ThreadPoolExecutor(_UPLOAD_THREAD_COUNT) as pool:
            list(pool.map(self.replace_file, files, files.values()))

    def replace_file(self, key: str, data: bytes) -> None:
        with self._use_clients(key) as clients:
            clients.botocore_client.put_object(Bucket=self.bucket, Key=self._to_object_key(key), Body=bytes(data))

    def move_file(self, source_key: str, destination_key: str) -> None:
        source = {"Bucket": self.bucket, "Key": self._to_object_key(source_key)}
        object_key = self._to_object_key(destination_key)
        with self._use_clients(destination_key) as clients:
            clients.botocore_client.copy_object(Bucket=self.bucket, Key=object_key, CopySource=source)
            clients.botocore_client.delete_object(**source)

    def create_exclusive(self, key: str, data: bytes) -> bool:
        with self._use_clients(key) as clients:
            self._require_conditional_writes(clients)
            # If a response was lost and the request was retried, this call created the object.
            return self._put_if_absent(clients, key, data) or self.read(key) == data

    def delete_recursive(self, key: str) -> None:
        object_keys = [item["Key"] for _, page in self._iter_listing_pages(key) for item in page.get("Contents", ())]
        if not object_keys:
            object_keys = [self._to_object_key(key)]
        with self._use_clients(key) as clients:

            def delete_object(object_key: str) -> None:
                clients.botocore_client.delete_object(Bucket=self.bucket, Key=object_key)

            try:
                clients.obstore_client.delete(object_keys)
            except _OBSTORE_ERRORS:
                self.map_concurrent(delete_object, object_keys)

    def purge_old_versions(self) -> None:
        prefix = f"{self.prefix}/".removeprefix("/")
        with self._use_clients("") as clients:
            purge_old_versions(clients.botocore_client, self.bucket, prefix, self._to_object_key(_PROBE_KEY))

    def to_zarr_store(self) -> Any:
        from bigface.storage.s3_zarr import S3ZarrStore

        return S3ZarrStore(self, self.read)

    def _to_object_key(self, key: str) -> str:
        return posixpath.normpath(f"/{self.prefix}/{key}").strip("/")

    @contextmanager
    def _use_clients(self, key: str) -> Iterator[S3Clients]:
        """Yield the bucket's clients, and translate botocore's errors within the context to errors about ``key``."""
        try:
            yield get_clients(self.bucket)
        except (ClientError, BotoCoreError) as error:
            raise _translate_error(error, str(self / key)) from None

    def _get_object(self, clients: S3Clients, object_key: str, byte_slice: slice | None, attempt: int = 1) -> bytes:
        """Download an object, or ``byte_slice`` of it, with botocore. An interrupted transfer is retried."""
        range_options = {"Range": f"bytes={byte_slice.start}-{byte_slice.stop - 1}"} if byte_slice else {}
        body = clients.botocore_client.get_object(Bucket=self.bucket, Key=object_key, **range_options)["Body"]
        try:
            return body.read()
        except BotoCoreError:
            # botocore retries a request only until the response headers have arrived.
            if attempt >= clients.botocore_client.meta.config.retries["total_max_attempts"]:
                raise
        _wait_before_retry(attempt)
        return self._get_object(clients, object_key, byte_slice, attempt + 1)

    def _iter_listing_pages(self, key: str, **list_options: str) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield each ListObjectsV2 response for the directory ``key``, after the prefix of its object keys."""
        prefix = f"{self._to_object_key(key)}/".removeprefix("/")
        with self._use_clients(key) as clients:
            paginator = clients.botocore_client.get_paginator("list_objects_v2")
            for page in paginator.paginate(Bucket=self.bucket, Prefix=prefix, **list_options):
                yield prefix, page

    def _require_conditional_writes(self, clients: S3Clients) -> None:
        """Raise `StoreError` if the server lets one object be created twice. This is tested once for each client."""
        if clients.is_conditional_write_verified:
            return
        if all(self._put_if_absent(clients, _PROBE_KEY, b"") for _ in range(2)):
            raise StoreError(
                f"The server of {self} ignores If-None-Match, so writers could undo each other's changes. "
                "Upgrade it, or keep the store elsewhere."
            )
        clients.is_conditional_write_verified = True

    def _put_if_absent(self, clients: S3Clients, key: str, data: bytes, attempt: int = 1) -> bool:
        """Create the object ``key`` with a conditional write. Return False if it already exists."""
        object_key = self._to_object_key(key)
        try:
            clients.botocore_client.put_object(Bucket=self.bucket, Key=object_key, Body=data, IfNoneMatch="*")
        except ClientError as error:
            code = get_error_code(error)
            if code == "PreconditionFailed":
                return False
            # A conflict means that another writer's request is in flight, and that request may still fail.
            if code != "ConditionalRequestConflict" or attempt == _MAX_CONFLICT_ATTEMPTS:
                raise
            _wait_before_retry(attempt)
            return self._put_if_absent(clients, key, data, attempt + 1)
        return True


def _wait_before_retry(attempt: int) -> None:
    """Sleep after the failure of ``attempt``, counted from 1, using exponential backoff with full jitter."""
    time.sleep(random.uniform(0, min(0.05 * 2**attempt, _MAX_BACKOFF_SECONDS)))


def _make_stat_result(size: int, etag: str) -> tuple[int, str]:
    """Return the result of `Location.stat_file` for an object."""
    # A header has the ETag in quotes, which some servers omit in a listing.
    unquoted_etag = etag.strip('"')
    return size, f'{size} "{unquoted_etag}"'


def _translate_error(error: Exception, url: str) -> OSError:
    """Return a plain OSError if a botocore ``error`` concerns only the object at ``url``, or else a `StoreError`."""
    reason = str(error)
    if isinstance(error, ClientError):
        code = get_error_code(error)
        if code in ("NoSuchKey", "404"):
            return FileNotFoundError(errno.ENOENT, "No such object", url)
        if code == "InvalidObjectState":
            return OSError(errno.EIO, "InvalidObjectState: it is archived, so restore it first", url)
        reason = f"{code} ({error.response.get('Error', {}).get('Message')})"
    return StoreError(
        f"S3 refused or did not answer for {url}: {' '.join(reason.split())}. Check the bucket, the credentials, "
        "their permissions (docs/storage.md), AWS_REGION and AWS_ENDPOINT_URL."
    )


class _RangeReader(io.RawIOBase):
    """An object as a seekable file that is read by range requests, so that an archive need not be downloaded first."""

    def __init__(self, location: S3Location, key: str) -> None:
        self.location = location
        self.key = key
        self.position = 0
        self.size, _ = location.stat_file(key)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self.position, os.SEEK_END: self.size}
        self.position = origins[whence] + offset
        return self.position

    def readinto(self, buffer: Any) -> int:
        byte_count = max(0, min(len(buffer), self.size - self.position))
        if byte_count:
            buffer[:byte_count] = self.location.read(self.key, slice(self.position, self.position + byte_count))
        self.position += byte_count
        return byte_count
