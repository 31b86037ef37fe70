"""Conversion between an options dataclass and the flags of a command."""

from collections.abc import Callable
from dataclasses import Field, fields, is_dataclass
from functools import wraps
from inspect import Parameter, signature
from typing import Annotated, Any, get_args, get_origin

from typer import Option

from bigface.options import Flag, get_flag


def expand_options(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap ``command`` for Typer, with one flag for each field of each parameter that is an options dataclass."""
    parameters: list[Parameter] = []
    options_classes: dict[str, Any] = {}
    for name, parameter in signature(command).parameters.items():
        if is_dataclass(parameter.annotation):
            options_classes[name] = parameter.annotation
            parameters += map(_build_parameter, _list_flag_fields(parameter.annotation))
        else:
            parameters.append(parameter.replace(kind=Parameter.KEYWORD_ONLY))

    @wraps(command)
    def run_command(**arguments: Any) -> None:
        options = {name: _pop_options(options_class, arguments) for name, options_class in options_classes.items()}
        command(**arguments, **options)

    run_command.__signature__ = signature(command).replace(parameters=parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command


def _list_flag_fields(options_class: Any) -> list[Field]:
    """Return the fields of ``options_class`` that have a `Flag` or a Typer annotation."""
    return [field for field in fields(options_class) if get_flag(field) or get_origin(field.type) is Annotated]


def _build_parameter(field: Field) -> Parameter:
    """Return the Typer parameter for ``field``. It defaults to None, which selects the default of the dataclass."""
    flag = get_flag(field)
    annotation = _build_annotation(field, flag) if flag else field.type
    return Parameter(field.name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _build_annotation(field: Field, flag: Flag) -> Any:
    """Return the annotation that gives Typer the type, names and help text of ``flag``."""
    value_type: Any
    if flag.repeated:
        value_type = list[str]
    elif flag.parse:
        value_type = str
    else:
        allowed_types = (field.type, *get_args(field.type))
        value_type = next((scalar for scalar in (str, float, int, bool) if scalar in allowed_types), str)
    flag_names = flag.names or (f"--{field.name.replace('_', '-')}",)
    default_text = f" [default: {field.default}]" if field.default and value_type is not bool else ""
    return Annotated[value_type | None, Option(*flag_names, metavar=flag.metavar, help=flag.help + default_text)]


def _pop_options(options_class: Any, arguments: dict[str, Any]) -> Any:
    """Remove the flags of ``options_class`` from ``arguments``, and return the instance that they specify."""
    values = {}
    for field in _list_flag_fields(options_class):
        argument = arguments.pop(field.name)
        if argument is not None:
            flag = get_flag(field)
            values[field.name] = flag.parse(argument) if flag and flag.parse else argument
    return options_class(**values)
