"""The allowlist of zarr stores that may be pickled into a task graph.

A store's options are pickled with it, and a credential can be in any of them: a key, a SAS token, a header or a URL.
So only known store classes with known options are allowed. That excludes subclasses and wrappers.
"""

import re
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

_FSSPEC_CLASSES = {
    "adlfs.spec.AzureBlobFileSystem",
    "fsspec.implementations.asyn_wrapper.AsyncFileSystemWrapper",
    "fsspec.implementations.http.HTTPFileSystem",
    "fsspec.implementations.local.LocalFileSystem",
    "gcsfs.core.GCSFileSystem",
    "s3fs.core.S3FileSystem",
}
_OBSTORE_CLASSES = {f"obstore.store.{name}Store" for name in ("Azure", "GCS", "HTTP", "Local", "S3")}
_ALLOWED_OPTIONS = {
    # Nested options, which are checked in turn.
    *("client_kwargs", "client_options", "config", "config_kwargs", "fs", "retry_config", "backoff"),
    # The address.
    *("account_name", "bucket", "container_name", "endpoint", "endpoint_url", "prefix", "project", "region"),
    *("region_name", "virtual_hosted_style_request"),
    # Options that select among each process's ambient credentials.
    *("anon", "profile", "request_payer", "requester_pays", "skip_signature"),
    # The transport.
    *("allow_http", "asynchronous", "auto_mkdir", "automatic_cleanup", "base", "connect_timeout", "init_backoff"),
    *("max_backoff", "max_pool_connections", "max_retries", "mkdir", "read_timeout", "retry_timeout", "timeout"),
    "use_ssl",
}
_URL_CREDENTIALS = re.compile(r"[@?#]")


def is_shareable(store: Any) -> bool:
    """Return whether ``store`` pickles as an address that other processes can open, with no credentials."""
    match _get_class_name(store):
        case "zarr.storage._local.LocalStore" | "bigface.storage.s3_zarr.S3ZarrStore":
            return True
        case "zarr.storage._fsspec.FsspecStore":
            return _is_credential_free((store.fs, store.path))
        case "zarr.storage._obstore.ObjectStore":
            return _is_credential_free(store.store)
    return False


def _is_credential_free(value: Any) -> bool:
    """Return whether ``value`` contains, recursively, only allowed options and strings without URL credentials."""
    if isinstance(value, str):
        return not _URL_CREDENTIALS.search(value)
    if isinstance(value, Mapping):
        return all(
            item is None or (key in _ALLOWED_OPTIONS and _is_credential_free(item)) for key, item in value.items()
        )
    if isinstance(value, tuple | list):
        return all(map(_is_credential_free, value))
    if _get_class_name(value) in _FSSPEC_CLASSES:
        return _is_credential_free((value.storage_args, value.storage_options))
    if _get_class_name(value) in _OBSTORE_CLASSES:
        return _is_credential_free(value.__getnewargs_ex__())
    return value is None or isinstance(value, int | float | timedelta | Path)


def _get_class_name(value: Any) -> str:
    """Return the qualified class name. Stores are matched by name, since most of their packages are optional."""
    return f"{type(value).__module__}.{type(value).__qualname__}"
