"""Parameters in error messages, formatted as the keys of a job file."""

import pytest

from bigface.errors import InputError, Parameter, format_flag
from bigface.jobs.error_formatting import format_job_key, translate_job_errors


@pytest.mark.parametrize(
    ("parameter", "expected"),
    [
        (Parameter("skip_bad", True), "[ingest] skip_bad = true"),
        (Parameter("pixels", False), "[ingest] pixels = false"),
        (Parameter("max_vanished", 1), "[ingest] max_vanished = 1"),
        (Parameter("pattern"), "[ingest] pattern"),
        (Parameter("append", True), '[ingest] mode = "append"'),
        (Parameter("match", "centre"), '[recognizer] match = "centre"'),
        (Parameter("keep_low_quality", True), "[gate] keep_low_quality = true"),
        (Parameter("memory"), "memory in the job file"),
        (Parameter("restore", True), "bigface run --restore NAME"),
        (Parameter("force", True), "--force"),
    ],
)
def test_parameter_is_formatted_as_a_job_key(parameter, expected):
    assert format_job_key(parameter) == expected


def test_translation_changes_parameters_and_not_text():
    with pytest.raises(InputError) as raised, translate_job_errors():
        raise InputError("a --size 3.jpg is corrupt. Use ", Parameter("skip_bad", True), ".")
    expected = "a --size 3.jpg is corrupt. Use [ingest] skip_bad = true."
    assert str(raised.value) == expected
    assert raised.value.format_message(format_flag) == expected
