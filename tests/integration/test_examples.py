"""The scripts in examples/ run, and so does an installed copy of the package."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run_python(*arguments, **options):
    """Run the interpreter with ``arguments``, assert that it succeeds, and return its stdout."""
    process = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stderr
    return process.stdout


def parse_measured_figures(tables, method_name):
    """Return the measured figures in the first row of ``method_name``, each of which precedes a published one."""
    row = re.search(rf"^\| {method_name} .*", tables, re.MULTILINE)[0]
    return [float(figure) for figure in re.findall(r"\| ([\d.]+) \(", row)]


@pytest.mark.parametrize(
    ("script_name", "expected_pattern"),
    [
        ("python_api.py", r"Before enrolling: None\nAfter enrolling: newcomer"),
        ("cluster.py", r"normal solver.*lsqr solver.*centroids solver"),
        ("nightly_job.py", r"published.*unchanged.*published.*rejected; version 2"),
    ],
)
def test_example_prints_expected_output(script_name, expected_pattern):
    output = run_python(ROOT / "examples" / script_name)
    assert re.search(expected_pattern, output, re.DOTALL)


def test_srda_has_lower_error_than_ulda_at_every_pie_size(data):
    tables = run_python(ROOT / "examples/reproduce_papers.py", data, "--repeats", 1)
    ulda_errors = parse_measured_figures(tables, "ULDA")
    srda_errors = parse_measured_figures(tables, "SRDA")
    assert len(srda_errors) == 6
    assert all(srda_error < ulda_error for srda_error, ulda_error in zip(srda_errors, ulda_errors, strict=True))


def test_installed_wheel_runs_outside_the_checkout(tmp_path):
    run_python("-m", "pip", "install", "--no-deps", "--target", tmp_path, ROOT)
    package_path = run_python("-c", "import bigface; print(bigface.__file__)", cwd=tmp_path)
    assert package_path.startswith(str(tmp_path))
    demo_result = json.loads(run_python("-m", "bigface", "demo", "--json", cwd=tmp_path))
    assert demo_result["rank1"] > 0.95
    assert (tmp_path / "bigface/reports/evaluation.html").exists()
