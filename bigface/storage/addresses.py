"""Conversion of a path or URL to a `Location`."""

import os
import re

from bigface.errors import InputError
from bigface.storage.local import LocalLocation
from bigface.storage.location import Location

PathLike = str | os.PathLike[str]


def resolve_location(path: PathLike | Location) -> Location:
    """Return the location of a local path or an ``s3://`` URL. A `Location` is returned unchanged."""
    if isinstance(path, Location):
        return path
    address = os.fspath(path)
    scheme_match = re.match(r"([a-z][a-z0-9+]+)://", address)
    if not scheme_match:
        return LocalLocation(os.path.abspath(os.path.expanduser(address)))  # noqa: PTH100, PTH111
    if scheme_match[1] != "s3":
        raise InputError(f"{scheme_match[0]} addresses are not supported. Use a local path or s3://bucket/prefix.")
    from bigface.storage.s3 import S3Location

    return S3Location.from_url(address)
