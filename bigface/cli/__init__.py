"""The command line. Each command parses its arguments, calls the public API and prints the result.

A command is a function that has the command's name and is listed in its module's ``COMMANDS``. Its docstring and
annotations are its ``--help`` page. `bigface` imports each public name on first use, so ``--help`` loads no NumPy.
"""

import inspect
import io
import os
import sys
from typing import Annotated

import typer

from bigface.cli import demo, evaluation, ingest, jobs, models, stores
from bigface.cli.flags import expand_options
from bigface.cli.output import configure_reporting, print_error
from bigface.cli.signals import Terminated, raise_on_termination
from bigface.errors import BigfaceError, format_flag
from bigface.version import __version__

_FAILURE_EXIT_CODE = 1
_USAGE_EXIT_CODE = 2
_BROKEN_PIPE_EXIT_CODE = 141

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)

for module in (demo, ingest, models, evaluation, jobs, stores):
    for command in module.COMMANDS:
        # Without short_help, the list of commands truncates each summary to one line.
        summary = inspect.cleandoc(command.__doc__ or "").partition("\n\n")[0]
        app.command(short_help=summary)(expand_options(command))


@app.callback(invoke_without_command=True)
def handle_global_options(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False
) -> None:
    """Face recognition by discriminant subspaces, on face sets larger than memory."""
    if version or not context.invoked_subcommand:
        print(f"bigface {__version__}" if version else context.get_help())
        raise typer.Exit


def main(arguments: list[str] | None = None) -> int:
    """Run the command in ``arguments`` or ``sys.argv``, and return its exit code. An error is printed as one line."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The terminal's encoding may lack a character of a label.
    try:
        with raise_on_termination(), configure_reporting():
            exit_code = app(arguments, prog_name="bigface", standalone_mode=False)
            sys.stdout.flush()
        return exit_code or 0
    except Terminated as termination:
        return termination.exit_code
    except BrokenPipeError:
        # The reader, such as head, closed the pipe. Redirect stdout, or the flush at exit would print an error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE_EXIT_CODE
    except typer.TyperException as error:
        print_error(f"{error.format_message()} See --help.")
        return _USAGE_EXIT_CODE
    except BigfaceError as error:
        print_error(error.format_message(format_flag))
    except OSError as error:
        print_error(str(error))
    except MemoryError:
        print_error("The machine ran out of memory. Set a lower --memory.")
    return _FAILURE_EXIT_CODE
