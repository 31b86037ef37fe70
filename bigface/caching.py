"""Properties that are computed once for each instance."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class cached_property(Generic[T]):
    """``functools.cached_property`` without its lock, which in Python 3.11 is shared by all instances of a class.

    Two threads may both compute the value. Both then receive the value that was stored first.
    """

    def __init__(self, getter: Callable[[Any], T]) -> None:
        self.getter = getter
        self.__doc__ = getter.__doc__

    def __get__(self, instance: Any, _owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        return vars(instance).setdefault(self.getter.__name__, self.getter(instance))
