"""Progress lines on a stderr that is not a TTY."""

import json
import re
import time
from contextlib import nullcontext

import pytest
from helpers import write_images

import bigface as bf
from bigface import progress
from bigface.cli import progress_display
from bigface.cli.output import configure_reporting, enable_json_logging


@pytest.fixture
def short_intervals(monkeypatch):
    monkeypatch.setattr(progress_display, "_FIRST_LINE_SECONDS", 0.02)
    monkeypatch.setattr(progress_display, "_LINE_INTERVAL_SECONDS", 0.02)


def wait_for_line(caplog, text):
    deadline = time.monotonic() + 30
    while text not in caplog.text:
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("total", [4000, lambda: 4000], ids=["known", "computed"])
def test_line_has_the_count_rate_and_remaining_time_of_the_outermost_task(total, short_intervals, capsys, caplog):
    with configure_reporting(), progress.track_progress("Outer", total) as advance, progress.track_progress("Inner", 5):
        advance(1000)
        wait_for_line(caplog, "remaining")
    output, errors = capsys.readouterr()
    assert re.fullmatch(r"Outer: 1,000 of 4,000 after \d+ s, [\d,]+/s, \d+ s remaining", errors.splitlines()[-1])
    assert not output
    assert "Inner" not in errors


def test_jobs_log_progress_as_json(short_intervals, capsys, caplog):
    with configure_reporting():
        enable_json_logging()
        with progress.track_progress("Ingesting", 4_000_000) as advance:
            advance(1000)
            wait_for_line(caplog, "remaining")
    event = [json.loads(line) for line in capsys.readouterr().err.splitlines()][-1]
    assert (event["level"], event["event"], event["task"], event["rows"]) == ("info", "progress", "Ingesting", 1000)
    assert event["remaining_seconds"] == pytest.approx(3_999_000 / event["rate"], abs=1, rel=0.01)


def test_series_of_short_tasks_is_reported(monkeypatch, caplog):
    monkeypatch.setattr(progress_display, "_LINE_INTERVAL_SECONDS", 0.02)
    deadline = time.monotonic() + 30
    with configure_reporting():
        while "Step" not in caplog.text:
            assert time.monotonic() < deadline
            with progress.track_progress("Step", 1):
                time.sleep(0.005)


def test_short_command_logs_nothing_and_computes_no_total(capsys):
    calls = []
    with configure_reporting(), progress.track_progress("Short", lambda: calls.append(1)) as advance:
        advance(1)
    assert (capsys.readouterr().err, calls) == ("", [])


def test_total_of_a_directory_equals_the_completed_count(synthetic_dataset, tmp_path):
    write_images(tmp_path / "photos", synthetic_dataset[0][:30], synthetic_dataset[1][:30])
    (tmp_path / "photos" / "notes.txt").write_text("Not an image.")
    tasks = {}

    def record_task(description, total):
        counts = []
        resolved_total = total() if callable(total) else total
        tasks[description] = (resolved_total, counts)
        return nullcontext(counts.append)

    with progress.install_listener(record_task):
        bf.Recognizer().fit(bf.ingest(tmp_path / "photos", tmp_path / "faces")).identify(tmp_path / "photos")
    for description in ("Ingesting", "Reading photos"):
        total, counts = tasks[description]
        assert total == sum(counts) >= 30
