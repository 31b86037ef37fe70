"""The exceptions that bigface raises. Each message names the cause and the remedy.

A message refers to an option through a `Parameter`, which each front end formats in its own syntax.
"""

from collections.abc import Callable
from typing import NamedTuple


class Parameter(NamedTuple):
    """A reference to an option in an error message."""

    name: str
    """The Python name, such as ``skip_bad``."""
    value: object = None
    """The value that the message suggests, or None to name only the option."""


ParameterFormatter = Callable[[Parameter], str]
MessagePart = str | Parameter | BaseException


def format_flag(parameter: Parameter) -> str:
    """Format a parameter as a command-line flag, such as ``--skip-bad`` or ``--faces cropped``."""
    flag_name = parameter.name.replace("_", "-")
    if parameter.value is False:
        return f"--no-{flag_name}"
    if parameter.value is None or parameter.value is True:
        return f"--{flag_name}"
    return f"--{flag_name} {parameter.value}"


def format_flag_and_keyword(parameter: Parameter) -> str:
    """Format a parameter for both interfaces, such as ``--skip-bad (skip_bad=True in Python)``."""
    value_text = "" if parameter.value is None else repr(parameter.value)
    return f"{format_flag(parameter)} ({parameter.name}={value_text} in Python)"


class BigfaceError(Exception):
    """Base class of bigface's exceptions.

    Parameters
    ----------
    *parts : str, Parameter or exception
        The message, in parts that are concatenated. A nested exception contributes its own parts.

    Attributes
    ----------
    parts : tuple of str and Parameter
        The flattened parts.
    """

    def __init__(self, *parts: MessagePart) -> None:
        self.parts = _flatten_parts(parts)
        super().__init__(self.format_message(format_flag_and_keyword))

    def format_message(self, format_parameter: ParameterFormatter) -> str:
        """Return the message in the syntax of one front end.

        Parameters
        ----------
        format_parameter : callable
            Maps each `Parameter` of the message to its text.

        Returns
        -------
        str
            The message.
        """
        return "".join(part if isinstance(part, str) else format_parameter(part) for part in self.parts)


def _flatten_parts(parts: tuple[MessagePart, ...]) -> tuple[str | Parameter, ...]:
    flat_parts: list[str | Parameter] = []
    for part in parts:
        if isinstance(part, BigfaceError):
            flat_parts.extend(part.parts)
        else:
            flat_parts.append(part if isinstance(part, Parameter) else str(part))
    return tuple(flat_parts)


class InputError(BigfaceError, ValueError):
    """An argument, array or file is invalid."""


class BudgetError(BigfaceError, MemoryError):
    """The operation does not fit in the memory budget."""


class StoreError(BigfaceError, OSError):
    """A face set or model cannot be read or written."""


class StoreExistsError(StoreError, FileExistsError):
    """The write would overwrite existing data."""


class StoreNotFoundError(StoreError, FileNotFoundError):
    """No face set or model exists at the path."""


class DamagedStoreError(StoreError):
    """A file of a face set or model is missing, or fails its checksum."""


class ClusterError(BigfaceError, RuntimeError):
    """The Dask cluster is unreachable, or cannot run the tasks."""


def require_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    """Raise `InputError` unless ``value``, the argument of the parameter ``name``, is one of ``choices``."""
    if value not in choices:
        raise InputError(f"{name}={value!r} is unknown: choose one of {', '.join(map(str, choices))}.")
