"""Smoke tests that keep the benchmarks in step with the library. They assert nothing about timings."""

import re
from importlib import import_module
from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).parents[2]
# These modules import OpenCV, which only the "benchmarks" extra installs.
OPENCV_MODULES = {"benchmarks.accuracy", "benchmarks.opencv_recipe"}


@pytest.fixture(autouse=True)
def add_repository_to_import_path(monkeypatch):
    """Make the benchmarks importable: they are not part of the installed package."""
    monkeypatch.syspath_prepend(REPOSITORY_ROOT)


def test_modules_import_without_peer_libraries():
    paths = (REPOSITORY_ROOT / "benchmarks").rglob("*.py")
    module_names = {
        ".".join(path.relative_to(REPOSITORY_ROOT).with_suffix("").parts).removesuffix(".__init__") for path in paths
    }
    assert module_names > OPENCV_MODULES
    for module_name in sorted(module_names - OPENCV_MODULES):
        import_module(module_name)


def test_harness_measures_and_reports_each_contender(tmp_path, monkeypatch):
    from benchmarks import datasets, harness, peers, report
    from benchmarks.cases import fitting

    dataset = datasets.SyntheticDataset(200, (8, 8), 5)
    contenders = {
        "bigface": fitting.make_bigface_contender(dataset, "SRDA", alpha=1e4),
        "RidgeClassifier": fitting.make_peer_contender(dataset, peers.fit_ridge_classifier, 1e4),
    }
    bottleneck = fitting.count_gram_operations(dataset)
    case = fitting.make_fit_case("tiny", "SRDA", dataset, contenders, bottleneck=bottleneck, max_peak_bytes=1)

    def run_in_this_process(_case_name, contender_name=None):
        """Replace the child process, which can run only the registered cases."""
        if contender_name is None:
            case.prepare_data()
            return {}
        return harness.measure_workload(case.contenders[contender_name]())

    monkeypatch.setattr(datasets, "SCRATCH_DIRECTORY", tmp_path)
    monkeypatch.setattr(harness, "_MAX_RUN_COUNT", 1)
    monkeypatch.setattr(harness, "run_child_process", run_in_this_process)

    bigface_result, peer_result = harness.run_case(case, {"uint8": 1e9}, name_filter="", round_count=1)

    assert bigface_result["passes"] == 1
    assert bigface_result["accuracy"] > 0.8
    assert peer_result["accuracy"] > 0.8
    assert peer_result["target"] == "2x"
    title_row, bigface_row, peer_row = report.format_case_rows(case, [bigface_result, peer_result]).splitlines()
    assert "**SRDA: 200 x 64 uint8, 5 people** (`tiny`)" in title_row
    assert "under 1e-09 GB: **missed**" in bigface_row
    assert "of the uint8 limit" in bigface_row
    assert peer_row.startswith("| RidgeClassifier |")


def test_calibration_measures_a_synthetic_cell(tmp_path, capsys):
    from benchmarks import calibration

    # With --max-images 9, every imbalanced gallery is skipped.
    options = ["--identities", "3", "--images", "2", "--galleries", "1", "--max-images", "9"]
    calibration.main([str(tmp_path), "isotropic", *options])

    assert re.search(r"^\| 3 \| [\d.]+ / [\d.]+ \([+-][\d.]+\) \|$", capsys.readouterr().out, re.MULTILINE)
