"""Error messages that name the keys of a job file, since ``bigface run`` lacks the flags of the other commands."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields

from bigface.errors import BigfaceError, Parameter, format_flag
from bigface.ingestion.options import IngestOptions
from bigface.jobs.sections import GateSection
from bigface.recognition.options import RecognizerOptions

# The parameters that are not a key of the same name in a table.
_FIXED_TEXTS = {
    "memory": "memory in the job file",
    "append": '[ingest] mode = "append"',
    "sync": '[ingest] mode = "sync"',
    "overwrite": "bigface ingest --overwrite",
    "restore": "bigface run --restore NAME",
}
_TABLE_BY_KEY = {
    **{field.name: "ingest" for field in fields(IngestOptions)},
    **{field.name: "recognizer" for field in fields(RecognizerOptions)},
    **dict.fromkeys(GateSection.model_fields, "gate"),
}


def format_job_key(parameter: Parameter) -> str:
    """Format a parameter as a key of a job file, such as ``[ingest] skip_bad = true``.

    A parameter that no job file has, such as ``force``, is formatted as a flag.
    """
    if parameter.name in _FIXED_TEXTS:
        return _FIXED_TEXTS[parameter.name]
    if parameter.name not in _TABLE_BY_KEY:
        return format_flag(parameter)
    key = f"[{_TABLE_BY_KEY[parameter.name]}] {parameter.name}"
    if parameter.value is None:
        return key
    # JSON and TOML have the same notation for booleans, numbers, strings and arrays.
    return f"{key} = {json.dumps(parameter.value, ensure_ascii=False, default=str)}"


@contextmanager
def translate_job_errors() -> Iterator[None]:
    """Format the parameters of any `BigfaceError` that is raised inside with `format_job_key`, for every front end."""
    try:
        yield
    except BigfaceError as error:
        message = error.format_message(format_job_key)
        error.parts = (message,)
        error.args = (message,)
        raise
