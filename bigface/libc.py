"""Optional functions of the C library."""

import ctypes
from collections.abc import Callable
from functools import cache


@cache
def find_libc_function(name: str) -> Callable[..., int] | None:
    """Return the function ``name``, or None if this platform does not have it."""
    try:
        return getattr(ctypes.CDLL(None), name, None)
    except (OSError, TypeError):  # Windows has no handle for the symbols of the whole process.
        return None
