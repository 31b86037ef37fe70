"""Formatting for the terminal. Results go to stdout; progress, warnings and errors go to stderr."""

import json
import logging
import re
import sys
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from bigface.cli.progress_display import display_progress

_LINE_WIDTH = 100


def to_json(value: Any) -> str:
    """Serialize ``value`` on one line. Bytes are decoded as Latin-1, and other unsupported types become strings."""
    return json.dumps(value, default=lambda item: item.decode("latin-1") if isinstance(item, bytes) else str(item))


def print_result(summary: Mapping[str, Any], as_json: bool, message: str | None = None) -> None:
    """Print ``summary`` as JSON if ``as_json``. Otherwise print ``message`` or, without one, the keys and values."""
    if as_json:
        print(to_json(summary))
    elif message:
        print(escape_control_characters(message))
    else:
        _print_key_values(summary)


def _print_key_values(summary: Mapping[str, Any]) -> None:
    """Print ``summary`` in two columns. A list of dicts or of phrases gets one line for each item."""
    key_width = max(map(len, summary)) + 2
    for key, value in summary.items():
        is_multiline = isinstance(value, list) and value and (isinstance(value[0], dict) or " " in str(value[0]))
        for line_index, item in enumerate(value if is_multiline else [value]):
            heading = "" if line_index else key.replace("_", " ")
            print(heading.ljust(key_width) + escape_control_characters(_format_value(key, item)))


def _format_value(key: str, value: Any) -> str:
    """Format a JSON value as text. ``key`` selects the notation of shapes and byte counts."""
    if isinstance(value, dict):
        entries = [f"{name} {_format_value(name, item)}" for name, item in value.items() if name != "settings"]
        return ", ".join(entries) or "none"
    if isinstance(value, list | tuple):
        separator = " x " if key in ("shape", "size") else ", "
        return separator.join(map(str, value)) or "none"
    if "bytes" in key:
        from bigface.execution.budget import format_size

        return format_size(value)
    if value is None:
        return "none"
    if isinstance(value, float):
        return f"{value:.4g}"
    return f"{value:,}" if type(value) is int else str(value)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Print ``rows`` with the first column aligned left and the other columns aligned right."""
    column_widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for heading, *values in rows:
        cells = [heading.ljust(column_widths[0]), *map(str.rjust, values, column_widths[1:])]
        print(escape_control_characters("  ".join(cells)))


def print_wrapped(text: str, indent: str = "") -> None:
    """Print ``text`` wrapped at spaces only, so that a file name stays on one line and can be copied."""
    print(
        textwrap.fill(
            escape_control_characters(text),
            _LINE_WIDTH,
            initial_indent=indent,
            subsequent_indent=2 * indent,
            break_long_words=False,
            break_on_hyphens=False,
        )
    )


def print_error(message: str) -> None:
    """Print ``message`` to stderr as one line."""
    print(f"error: {escape_control_characters(' '.join(message.splitlines()))}", file=sys.stderr)


def escape_control_characters(text: str) -> str:
    """Replace C0 and C1 control characters with backslash escapes, so that a label cannot control the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)


def escape_spreadsheet_text(value: Any) -> Any:
    """Escape a CSV cell. Text that a spreadsheet would evaluate as a formula gets a leading apostrophe."""
    if not isinstance(value, str):
        return value
    text = escape_control_characters(value)
    return f"'{text}" if re.match(r"\s*[=+\-@]", value) else text


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        message = escape_control_characters(record.getMessage())
        return f"warning: {message}" if record.levelno >= logging.WARNING else message


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": self.formatTime(record, "%Y-%m-%dT%H:%M:%S%z"),
            "level": record.levelname.lower(),
            "event": record.getMessage(),
        }
        return to_json(entry | getattr(record, "fields", {}))


@contextmanager
def configure_reporting() -> Iterator[None]:
    """Within this context, display progress, and print each log record and Python warning as one line."""
    logger = logging.getLogger("bigface")
    handler = logging.StreamHandler()
    handler.setFormatter(_TextFormatter())
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings(), display_progress():
            warnings.showwarning = lambda message, *_args, **_kwargs: logger.warning("%s", message)
            # Pillow's decompression bomb warning starts slightly below the size at which an image is rejected.
            warnings.filterwarnings("ignore", "Image size .* exceeds limit")
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)


def enable_json_logging() -> None:
    """Switch the ``bigface`` logger to JSON Lines, at the INFO level."""
    logger = logging.getLogger("bigface")
    logger.setLevel(logging.INFO)
    for handler in logger.handlers:
        handler.setFormatter(_JsonFormatter())
