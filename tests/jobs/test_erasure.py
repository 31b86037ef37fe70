"""After an erasure, no file that a job stores and no line that it logs contains the identity."""

import random
import shutil
import subprocess
import time

import numpy as np
import pytest
from helpers import BIGFACE, read_all_files, run_process, write_images
from job_directories import IMAGES, MINIMAL_JOB_TEXT, NAMES, assert_matches_fresh_job, write_job_file

import bigface as bf
from bigface.execution.labels import EncodedLabels
from bigface.jobs import runner as runner
from bigface.jobs.erasure import erase
from bigface.storage.local import LocalLocation

ERASED_LABEL = "Zebedee_Quux"
ERASED_ROWS = slice(0, 10)
# Few enough features for the run to keep statistics.
STATISTICS_TABLES = '[ingest]\nsize = "10x10"\n[recognizer]\nmethod = "srda"\nfeatures = "pixels"\n'


def find_traces(directory):
    """Return the files that contain `ERASED_LABEL` in any encoding, its label key, or the pixels of its images."""
    byte_patterns = [ERASED_LABEL.encode(encoding) for encoding in ("utf-8", "utf-16-le", "utf-32-le")]
    byte_patterns += [
        EncodedLabels.from_values([ERASED_LABEL]).hash_classes().tobytes(),
        *(image.tobytes() for image in IMAGES[ERASED_ROWS]),
    ]
    files = read_all_files(directory / "faces.zarr") | read_all_files(directory / "models")
    return [
        path
        for path, data in files.items()
        if ERASED_LABEL in str(path) or any(pattern in data for pattern in byte_patterns)
    ]


def create_job_with_versions(directory, tables=""):
    """Publish two versions. The second has images of another identity whose file names contain `ERASED_LABEL`."""
    write_images(directory / "photos", IMAGES[ERASED_ROWS], [ERASED_LABEL] * 10, f"{ERASED_LABEL}_")
    write_images(directory / "photos", IMAGES[10:190], NAMES[10:190])
    job = write_job_file(directory, MINIMAL_JOB_TEXT + tables)
    bf.run_job(job)
    write_images(directory / "photos", IMAGES[190:200], NAMES[190:200], f"with {ERASED_LABEL} ")
    assert bf.run_job(job)["version"] == 2
    assert find_traces(directory)
    return job


@pytest.fixture
def job(tmp_path):
    return create_job_with_versions(tmp_path)


@pytest.mark.parametrize("tables", ["", STATISTICS_TABLES])
def test_erasure_persists_through_rollback_overwrite_and_reingest(tmp_path, cli, tables):
    job = create_job_with_versions(tmp_path, tables)
    (tmp_path / f"photos/{ERASED_LABEL}/corrupt.jpg").write_bytes(b"no photo")
    results = [cli("erase", job, ERASED_LABEL), cli("erase", job, ERASED_LABEL, "--json")]
    assert results[1].json == {"status": "erased", "version": 3, "images": 190, "people": 19}
    assert not find_traces(tmp_path)

    cli("rollback", tmp_path / "models").assert_fails("no earlier version")
    cli("rollback", tmp_path / "models", "--to", 1).assert_fails("no version 1")
    size_flags = ["--size", "10x10"] if tables else []
    results += [
        cli("ingest", tmp_path / "photos", tmp_path / "faces.zarr", "--overwrite", *size_flags),
        cli("run", job),
    ]
    assert not find_traces(tmp_path)
    shutil.rmtree(tmp_path / "faces.zarr")
    results.append(cli("run", job))
    assert not find_traces(tmp_path)
    shutil.rmtree(tmp_path / "faces.zarr")
    cli("ingest", tmp_path / "photos", tmp_path / "faces.zarr", "--skip-bad", *size_flags)
    results.append(cli("run", job))
    assert not find_traces(tmp_path)
    assert [(result.code, ERASED_LABEL in result.out + result.err) for result in results] == [(0, False)] * 6

    shutil.rmtree(tmp_path / "photos" / ERASED_LABEL)
    for path in tmp_path.glob("photos/*/with *"):
        path.rename(path.with_name(path.name.replace(ERASED_LABEL, "~")))
    assert_matches_fresh_job(tmp_path, tables, probes=[*tmp_path.glob("photos/*/1.png")])


def test_erasure_succeeds_despite_a_missing_source_and_a_rejection(job, cli):
    write_images(job.parent / "photos", IMAGES[200:], np.random.default_rng(0).permutation(NAMES[200:]))
    assert cli("run", job).code == 3
    shutil.rmtree(job.parent / "photos")
    result = cli("erase", job, ERASED_LABEL, "--json")
    assert result.json["version"] == 3
    assert "whatever the gate says" in result.err
    assert not find_traces(job.parent)


def test_run_finishes_a_face_set_erasure_before_ingest_fails(job, cli):
    bf.FaceSet.open(job.parent / "faces.zarr").erase(ERASED_LABEL)
    shutil.rmtree(job.parent / "photos")
    assert cli("run", job).code == 1
    assert not find_traces(job.parent)
    assert len(bf.load(job.parent / "models").classes_) == 19


def test_label_only_in_old_versions_is_erased_and_a_typo_is_rejected(job, cli):
    expected_files = read_all_files(job.parent)
    result = cli("erase", job, ERASED_LABEL[:-1])
    assert (result.code, read_all_files(job.parent)) == (1, expected_files)
    assert "Did you mean" in result.err
    shutil.rmtree(job.parent / "photos" / ERASED_LABEL)
    bf.run_job(job)
    bf.FaceSet.open(job.parent / "faces.zarr").compact()
    erase(job, ERASED_LABEL)
    assert not find_traces(job.parent)


def test_label_only_in_the_source_is_blocked(job):
    bf.FaceSet.open(job.parent / "faces.zarr").remove(ERASED_LABEL).compact()
    bf.run_job(job)
    erase(job, ERASED_LABEL)
    shutil.rmtree(job.parent / "faces.zarr")
    assert bf.run_job(job)["people"] == 19
    assert not find_traces(job.parent)


def test_erasure_that_leaves_one_identity_withdraws_the_model(tmp_path, cli):
    write_images(tmp_path / "photos", IMAGES[:20], [ERASED_LABEL] * 10 + ["other"] * 10)
    job = write_job_file(tmp_path)
    bf.run_job(job)
    assert erase(job, ERASED_LABEL)["version"] is None
    assert not find_traces(tmp_path)
    write_images(tmp_path / "photos", IMAGES[20:30], NAMES[20:30])
    assert bf.run_job(job)["version"] == 2


def test_restore_affects_only_the_named_identity(job, cli):
    for label in (ERASED_LABEL, NAMES[10], NAMES[20]):
        erase(job, label)
    assert cli("run", job, "--restore", NAMES[10], "--json").json["people"] == 18
    assert bf.run_job(job)["status"] == "unchanged"
    assert NAMES[10] in bf.load(job.parent / "models").classes_
    assert not find_traces(job.parent)
    assert "Unknown person" in cli("run", job, "--restore", "nobody").err
    bf.ingest(job.parent / "photos", job.parent / "faces.zarr", sync=True, restore=True)
    assert bf.run_job(job)["people"] == 20
    erase(job, ERASED_LABEL)
    assert not find_traces(job.parent)


@pytest.mark.parametrize("function_name", ["build_training_plan", "execute_plan", "write_checkpoint"])
def test_overlapping_run_cannot_publish_the_erased_identity(tmp_path, monkeypatch, function_name):
    job = create_job_with_versions(tmp_path, STATISTICS_TABLES)
    original_function = getattr(runner, function_name)
    write_images(tmp_path / "photos", IMAGES[200:210], NAMES[200:210])

    def erase_before_call(*arguments):
        monkeypatch.setattr(runner, function_name, original_function)
        erase(job, ERASED_LABEL)
        return original_function(*arguments)

    monkeypatch.setattr(runner, function_name, erase_before_call)
    outcome = bf.run_job(job)
    assert (outcome["status"], outcome["people"]) == ("unchanged", 20)
    assert not find_traces(tmp_path)
    assert [path.name for path in tmp_path.glob("models/work/*")] == ["1"]


@pytest.mark.parametrize(
    "later_tables",
    [STATISTICS_TABLES, STATISTICS_TABLES.replace("srda", "dlda")],
    ids=["same method", "another method"],
)
@pytest.mark.parametrize("run_between", [False, True])
def test_remove_and_compact_drop_the_versions_with_the_identity(tmp_path, cli, later_tables, run_between):
    job = create_job_with_versions(tmp_path, STATISTICS_TABLES)
    for path in tmp_path.glob("photos/*/with *"):
        path.unlink()
    write_job_file(tmp_path, MINIMAL_JOB_TEXT + later_tables + "[gate]\nmax_drop = 1")
    faces = bf.FaceSet.open(tmp_path / "faces.zarr").remove(
        ERASED_LABEL, [f"with {ERASED_LABEL} {number}.png" for number in range(1, 11)]
    )
    if run_between:
        bf.run_job(job)
        assert cli("rollback", tmp_path / "models").code == 0
    faces.compact()
    assert bf.run_job(job)["status"] == "published"
    assert not find_traces(tmp_path)
    assert bool(list(tmp_path.glob("models/work/*/summary"))) == ("srda" in later_tables)


def test_statistics_of_a_removed_unpublished_identity_are_deleted(tmp_path, monkeypatch):
    job = create_job_with_versions(tmp_path, STATISTICS_TABLES)
    write_images(tmp_path / "photos", IMAGES[200:210], ["passing"] * 10)
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(runner, "execute_plan", None)
        bf.run_job(job)
    bf.FaceSet.open(tmp_path / "faces.zarr").remove("passing").compact()
    assert bf.run_job(job)["status"] == "unchanged"
    assert not read_all_files(tmp_path / "models/work")


def test_compaction_that_removes_no_identity_keeps_the_versions(job, cli):
    next(job.parent.glob("photos/*/1.png")).unlink()
    bf.run_job(job)
    bf.FaceSet.open(job.parent / "faces.zarr").compact()
    assert bf.run_job(job)["status"] == "unchanged"
    assert cli("rollback", job.parent / "models", "--to", 1).code == 0


def test_erasure_can_be_repeated_after_a_crash_at_any_write(tmp_path, monkeypatch):
    """Each file operation in turn is the last that takes effect."""

    class SimulatedCrash(BaseException):
        pass

    template_directory = create_job_with_versions(tmp_path / "start", STATISTICS_TABLES).parent
    shutil.rmtree(template_directory / "photos")
    remaining_write_count = np.inf

    def add_crash_point(operation):
        def call_or_crash(*arguments):
            nonlocal remaining_write_count
            remaining_write_count -= 1
            if remaining_write_count < 0:
                raise SimulatedCrash
            return operation(*arguments)

        return call_or_crash

    for name in ("write_new", "replace_file", "create_exclusive", "delete_recursive"):
        monkeypatch.setattr(LocalLocation, name, add_crash_point(getattr(LocalLocation, name)))
    for write_count in range(1000):
        directory = shutil.copytree(template_directory, tmp_path / str(write_count))
        remaining_write_count = write_count
        try:
            erase(directory / "job.toml", ERASED_LABEL)
            break
        except SimulatedCrash:
            remaining_write_count = np.inf
        assert len(bf.load(directory / "models").classes_) in (19, 20)
        assert erase(directory / "job.toml", ERASED_LABEL)["version"] == 3
        assert not find_traces(directory), write_count
    assert write_count > 20


def test_erasure_can_be_repeated_after_sigkill(tmp_path):
    template_directory = create_job_with_versions(tmp_path / "start").parent
    start_time = time.monotonic()
    assert (
        run_process("erase", shutil.copytree(template_directory, tmp_path / "whole") / "job.toml", ERASED_LABEL).code
        == 0
    )
    duration_seconds = time.monotonic() - start_time
    expected = bf.load(tmp_path / "whole/models").identify(IMAGES[:30])
    for seed in range(3):
        directory = shutil.copytree(template_directory, tmp_path / str(seed))
        with subprocess.Popen(
            [*BIGFACE, "erase", directory / "job.toml", ERASED_LABEL], stderr=subprocess.DEVNULL
        ) as process:
            time.sleep(duration_seconds * random.Random(seed).uniform(0.6, 0.95))
            process.kill()
        erase(directory / "job.toml", ERASED_LABEL)
        assert not find_traces(directory)
        assert bf.load(directory / "models").identify(IMAGES[:30]) == expected
