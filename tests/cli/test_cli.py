"""End-to-end tests of the commands."""

import csv
import io
import os
import pty
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zarr
from helpers import BIGFACE, make_blobs, run_process, write_images

import bigface as bf
from bigface.cli import app
from bigface.estimators.catalog import METHODS


@pytest.fixture
def workspace(tmp_path, synthetic_dataset, cli, monkeypatch):
    """A working directory with a face set and a model of 15 identities, mated probes, and 5 other identities."""
    images, labels = synthetic_dataset
    monkeypatch.chdir(tmp_path)
    write_images(tmp_path / "photos", images[:150:2], labels[:150:2])
    write_images(tmp_path / "new", images[1:150:2], labels[1:150:2])
    write_images(tmp_path / "others", images[150:], labels[150:])
    assert cli("ingest", "photos", "faces", "--json").json["people"] == 15
    assert cli("train", "faces", "model", "--json").json["features"] == "gradients"
    return tmp_path


def test_demo_identifies_synthetic_faces(cli):
    assert "synthetic" in cli("demo").out
    assert cli("demo", "--json").json["rank1"] > 0.95


def test_identify_accepts_mated_and_rejects_non_mated_probes(workspace, cli):
    results = cli("identify", "model", "new", "--top", "2", "--json").lines
    assert len(results) == 75
    assert np.mean([result["person"] == result["image"].split("/")[1] for result in results]) > 0.9
    assert list(results[0]) == ["image", "person", "matches", "faces"]
    assert [list(match) for match in results[0]["matches"]] == [["person", "score", "photo"]] * 2
    assert sum(result["person"] is None for result in cli("identify", "model", "others", "--json").lines) > 40
    assert "stranger" not in cli("identify", "model", "others", "--false-accept", "off").out
    assert len(cli("identify", "model", "faces", "new/synthetic-000/1.png", "--json").lines) == 76
    assert cli("verify", "model", "others/synthetic-015/1.png", "others/synthetic-015/2.png", "--json").json["same"]


def test_enroll_remove_and_compact_update_the_counts(workspace, cli):
    assert cli("enroll", "model", "others", "--json").json == {"added": 50, "people": 20}
    assert cli("remove", "model", "synthetic-000", "synthetic-019", "--json").json["people"] == 18
    assert cli("identify", "model", "others/synthetic-016/1.png", "--json").json["person"] == "synthetic-016"
    assert cli("remove", "faces", "synthetic-000", "--json").json["people"] == 14
    assert cli("compact", "faces", "--json").json["images"] == 70
    assert [cli("check", path, "--json").json["ok"] for path in ("faces", "model")] == [True, True]
    assert [cli("info", path, "--json").json["people"] for path in ("faces", "model")] == [14, 18]
    assert "28 x 24" in cli("info", "faces").out


def test_concurrent_enrollments_are_all_committed(workspace):
    def enroll_identity(number):
        return run_process("enroll", "model", f"others/synthetic-01{number}", "--person", number)

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(enroll_identity, range(5, 8)))
    assert [result.code for result in results] == [0] * 3
    assert {"5", "6", "7"} < set(bf.load("model").classes_)


def test_text_arguments_match_integer_labels(tmp_path, cli, synthetic_dataset):
    bf.save(bf.Recognizer().fit(synthetic_dataset[0][:150], np.arange(150) // 10), tmp_path / "model")
    (image_path,) = write_images(tmp_path / "new", synthetic_dataset[0][-1:], ["99"])
    assert cli("enroll", tmp_path / "model", tmp_path / "new").code == 0
    assert cli("remove", tmp_path / "model", "3").code == 0
    assert cli("identify", tmp_path / "model", image_path, "--json").json["person"] == 99


def test_labels_are_escaped_in_csv_and_text_output(workspace, cli):
    cli("enroll", "model", "others/synthetic-015", "--person", "=1+1")
    cli("enroll", "model", "others/synthetic-016", "--person", "\x1b[2Jx")
    csv_text = cli("identify", "model", "others/synthetic-015/1.png", "--csv", "--top", "1").out
    header, row = csv.reader(io.StringIO(csv_text))
    assert header == ["image", "person", "match1", "score1"]
    assert row[1:3] == ["'=1+1"] * 2
    for format_flags in ([], ["--csv"]):
        assert "\\x1b[2Jx" in cli("identify", "model", "others/synthetic-016/1.png", *format_flags).out


def test_transform_writes_plain_zarr(workspace, cli):
    assert cli("transform", "model", "faces", "out.zarr", "--json").json["shape"] == [75, 2600]
    np.testing.assert_allclose(
        zarr.open("out.zarr")[:], bf.load("model").transform(bf.FaceSet.open("faces")), atol=1e-4
    )
    assert zarr.open("out.zarr/person")[:].tolist() == bf.FaceSet.open("faces").labels.tolist()
    assert zarr.open("out.zarr/file")[0] == "synthetic-000/1.png"
    cli("transform", "model", "faces", "out.zarr").assert_fails("--overwrite")
    cli("transform", "model", "faces", "photos", "--overwrite").assert_fails("exists")
    bf.save(bf.Eigenfaces(3).fit(bf.FaceSet.open("faces")), "pca")
    assert cli("transform", "pca", "faces", "out.zarr", "--overwrite", "--json").json["shape"] == [75, 3]
    assert "Eigenfaces" in cli("info", "pca").out


@pytest.mark.parametrize("output", ["out.parquet", "out.zarr"])
def test_exported_embeddings_round_trip_with_their_labels(output, workspace, cli):
    assert cli("transform", "model", "faces", output).code == 0
    assert cli("transform", "model", "faces", "e.parquet").code == 0
    cli("transform", "model", "faces", output).assert_fails("--overwrite")
    assert cli("ingest", "e.parquet", "embedded", "--json").json["people"] == 15
    assert cli("train", "embedded", "second").code == 0
    results = cli("identify", "second", output, "--json").lines
    faces = bf.FaceSet.open("faces")
    assert [result["person"] for result in results] == faces.labels.tolist()
    assert results[1]["image"] == (faces.column("file")[1] if output == "out.parquet" else "row 1")


def test_evaluate_and_compare_print_their_results(workspace, cli):
    result = cli(
        "evaluate", "faces", "--train-per-person", 3, "--repeats", 2, "--strangers", 0.2, "--report", "r.html", "--json"
    ).json
    assert (result["splits"], result["rank1"] > 0.9, "members_named" in result) == (2, True, True)
    assert "Members against strangers" in (workspace / "r.html").read_text()
    compared_results = cli("compare", "faces", "--methods", "rda,kda", "--folds", 2, "--json").lines
    assert [line["name"] for line in compared_results] == ["rda", "kda"]
    assert "fisherfaces" in cli("compare", "faces", "--repeats", 1).out


@pytest.mark.parametrize("method", METHODS)
def test_every_method_trains(method, tmp_path, cli):
    bf.FaceSet.from_arrays(*make_blobs(100, 20, 10), tmp_path / "faces")
    training_run = cli(
        "train", tmp_path / "faces", tmp_path / "model", "--method", method, "--set", "n_components=3", "--json"
    )
    assert training_run.json["dimensions"] == 3


def test_errors_are_one_line(workspace, cli):
    (workspace / "cut.png").write_bytes((workspace / "new/synthetic-000/1.png").read_bytes()[:99])
    (workspace / "empty").mkdir()
    cli("train", "nowhere", "model").assert_fails("no face set at", "nowhere")
    cli("train", "faces", "photos").assert_fails("photos exists and is not a model")
    cli("train", "model", "other").assert_fails("is a model, not a face set")
    cli("train", "faces", "model", "--method", "magic").assert_fails("'magic'", "dlda-qr")
    cli("train", "faces", "model", "--set", "alfa=1").assert_fails("'alfa'", "alpha")
    cli("train", "faces", "model", "--memory", "1MB").assert_fails("needs about", "--memory")
    cli("train", "faces", "model", "--false-accept", "5").assert_fails("between 0 and 1")
    cli("identify", "model", "cut.png").assert_fails("cut.png is truncated")
    cli("identify", "model", "gone.png").assert_fails("gone.png does not exist")
    cli("identify", "model", "empty").assert_fails("empty")
    cli("identify", "faces", "new").assert_fails("is a face set, not a model")
    cli("identify", "model").assert_fails("Missing argument", code=2)
    cli("trian").assert_fails("No such command", code=2)


def test_train_warns_if_identity_count_is_insufficient_for_calibration(tmp_path, cli, synthetic_dataset):
    bf.FaceSet.from_arrays(synthetic_dataset[0][:30], synthetic_dataset[1][:30], tmp_path / "faces")
    summary = cli("train", tmp_path / "faces", tmp_path / "model", "--json").json
    evidence = bf.load(tmp_path / "model").evidence_
    assert (summary["accuracy"], summary["members_named"], summary["suspects"]) == (1, evidence.named, [])
    assert evidence.named > 0.75
    training_run = cli("train", tmp_path / "faces", tmp_path / "model", "--method", "srda")
    assert "warning: 3 people are too few" in training_run.err
    assert "Held-out accuracy is" in training_run.out
    assert "no threshold for strangers" in cli("identify", tmp_path / "model", tmp_path / "faces").err


@pytest.mark.parametrize(
    ("arguments", "forbidden_modules"),
    [
        (["--help"], ["numpy"]),
        (["identify", "model", "new/synthetic-000/1.png"], ["sklearn", "scipy", "zarr", "distributed"]),
    ],
)
def test_command_does_not_import_unneeded_libraries(workspace, arguments, forbidden_modules):
    script = f"""
import sys
from bigface.cli import main
assert not main({arguments})
assert not set({forbidden_modules}) & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_long_task_shows_a_progress_bar_on_a_tty(tmp_path):
    images, labels = bf.synthetic_faces(20, 10)
    bf.FaceSet.from_arrays(np.tile(images, (300, 1, 1)), np.tile(labels, 300), tmp_path / "faces")
    primary_fd, secondary_fd = pty.openpty()
    command = [*BIGFACE, "train", tmp_path / "faces", tmp_path / "model", "--json"]
    with subprocess.Popen(command, stderr=secondary_fd, env={**os.environ, "TERM": "xterm"}) as process:
        os.close(secondary_fd)
        terminal_output = b""
        while b"/60000" not in terminal_output:
            terminal_output += os.read(primary_fd, 4096)
        process.kill()
    os.close(primary_fd)
    assert b"Gathering statistics" in terminal_output


def test_verify_compares_array_files_row_by_row(cli, tmp_path):
    X, y = make_blobs(400, 64, 20, dtype=np.float32)
    recognizer = bf.Recognizer().fit(X, y)
    bf.save(recognizer, tmp_path / "model")
    np.save(tmp_path / "first.npy", X[:5])
    np.save(tmp_path / "second.npy", X[5:10])
    results = cli("verify", *(tmp_path / name for name in ("model", "first.npy", "second.npy")), "--json").lines
    expected = [result.score for result in recognizer.verify(X[:5], X[5:10])]
    assert [result["score"] for result in results] == pytest.approx(expected, abs=1e-5)


def test_help_has_every_summary_in_full(cli):
    help_text = " ".join(cli("--help").out.split())
    for command in app.registered_commands:
        summary = " ".join(command.callback.__doc__.split("\n\n")[0].split())
        assert f"{command.callback.__name__} {summary}" in help_text
