"""Deletion of the noncurrent object versions that a versioned bucket keeps."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from botocore.exceptions import ClientError

from bigface.errors import StoreError
from bigface.storage.aws import get_error_code

_THREAD_COUNT = 16


class _ObjectVersion(NamedTuple):
    key: str
    version_id: str
    is_latest: bool
    is_delete_marker: bool


def purge_old_versions(client: Any, bucket: str, prefix: str, probe_key: str) -> None:
    """Delete every noncurrent version and delete marker under ``prefix``, and verify that the versions are gone.

    Current versions are never touched, so concurrent readers and writers are unaffected.

    Parameters
    ----------
    client : botocore S3 client
    bucket : str
    prefix : str
        Empty, or with a trailing slash.
    probe_key : str
        A key that may be overwritten, to detect versioning if the credentials may not list versions.
    """
    try:
        versions = _list_old_versions(client, bucket, prefix)
    except ClientError as error:
        code = get_error_code(error)
        if code == "NotImplemented" or (code == "AccessDenied" and not _is_versioned(client, bucket, probe_key)):
            return
        raise _make_purge_error(bucket, prefix, f"listing them failed with {code}") from None
    if not versions:
        return
    noncurrent = {version for version in versions if not version.is_latest}
    _delete_versions(client, bucket, prefix, noncurrent)

    remaining = _list_old_versions(client, bucket, prefix)
    if undeleted := noncurrent & remaining:
        raise _make_purge_error(bucket, prefix, f"the server still lists {len(undeleted):,} after their deletion")
    # Deleting the marker of a key that still has a version, as after a concurrent write, would restore that version.
    versioned_keys = {version.key for version in remaining if not version.is_latest}
    _delete_versions(client, bucket, prefix, {version for version in remaining if version.key not in versioned_keys})


def _list_old_versions(client: Any, bucket: str, prefix: str) -> set[_ObjectVersion]:
    """Return the noncurrent versions and all delete markers."""
    versions = _iter_versions(client, bucket, prefix)
    return {version for version in versions if version.is_delete_marker or not version.is_latest}


def _iter_versions(client: Any, bucket: str, prefix: str) -> Iterator[_ObjectVersion]:
    for page in client.get_paginator("list_object_versions").paginate(Bucket=bucket, Prefix=prefix):
        for section in ("Versions", "DeleteMarkers"):
            for item in page.get(section, ()):
                yield _ObjectVersion(item["Key"], item["VersionId"], item["IsLatest"], section == "DeleteMarkers")


def _is_versioned(client: Any, bucket: str, probe_key: str) -> bool:
    """Detect versioning with only the permissions that every writer has."""
    client.put_object(Bucket=bucket, Key=probe_key, Body=b"")
    return "VersionId" in client.head_object(Bucket=bucket, Key=probe_key)


def _delete_versions(client: Any, bucket: str, prefix: str, versions: set[_ObjectVersion]) -> None:
    """Permanently delete ``versions``. ``prefix`` is used only in the error message."""

    def delete_version(version: _ObjectVersion) -> None:
        try:
            client.delete_object(Bucket=bucket, Key=version.key, VersionId=version.version_id)
        except ClientError as error:
            code = get_error_code(error)
            if code not in ("NoSuchKey", "NoSuchVersion"):  # These mean that a concurrent purge has deleted it.
                raise _make_purge_error(bucket, prefix, f"deleting one of {version.key} failed with {code}") from None

    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        list(pool.map(delete_version, versions))


def _make_purge_error(bucket: str, prefix: str, reason: str) -> StoreError:
    return StoreError(
        f"The erasure is incomplete: the bucket keeps old object versions under s3://{bucket}/{prefix}, and {reason}. "
        "Grant s3:ListBucketVersions and s3:DeleteObjectVersion, release any object lock, and repeat the command."
    )
