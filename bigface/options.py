"""Declaration of an operation's options, shared by the Python API, the command line and job files.

The options of an operation are a frozen dataclass that validates its values, in a module that is fast to import.
"""

from collections.abc import Callable
from dataclasses import Field, dataclass, field
from typing import Any


@dataclass(frozen=True)
class Flag:
    """The command-line syntax of an option."""

    help: str
    names: tuple[str, ...] = ()
    """The flag's spellings. The default is the field's name, with dashes for underscores."""
    metavar: str | None = None
    parse: Callable[[Any], Any] | None = None
    """Converts the argument to the field's value, for a field that is not a string, a number or a boolean."""
    repeated: bool = False
    """Whether the flag may occur several times. If so, ``parse`` receives the list of arguments."""


def make_option(default: Any, help: str, *names: str, **flag_options: Any) -> Any:
    """Return a dataclass field with the value ``default``, whose metadata holds a `Flag` of the other arguments."""
    return field(default=default, metadata={"flag": Flag(help, names, **flag_options)})


def get_flag(option_field: Field) -> Flag | None:
    """Return the `Flag` of a dataclass field, or None if `make_option` did not create the field."""
    return option_field.metadata.get("flag")
