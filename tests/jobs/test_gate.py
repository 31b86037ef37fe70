"""The gate of a job, on synthetic embeddings: quarantine, deletions, growth, near-duplicates and reporting."""

import json
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import make_blobs, read_all_files
from job_directories import ARRAY_JOB_TEXT, write_job_file
from job_nights import NightlyJob, generate_embeddings, list_quarantined, simulate_nights
from prometheus_client.parser import text_string_to_metric_families

import bigface as bf
from bigface.execution.labels import EncodedLabels
from bigface.jobs.quarantine import Quarantine
from bigface.jobs.registry import restore_version
from bigface.jobs.supervision import JobInterrupted, enforce_deadline

SAMPLES = generate_embeddings(40, 30)
POOR_SETTINGS = '[recognizer]\nmethod = "eigenfaces"\nsettings = {n_components = 1}\n'


@pytest.fixture
def nights(tmp_path):
    return NightlyJob(tmp_path, SAMPLES)


def add_swapped_batch(nights, count=3):
    """Add ``count`` images of each of the first two identities under the other's label. Return the rows."""
    return nights.add_rows(0, count, "id-1") | nights.add_rows(1, count, "id-0")


def read_metrics(nights):
    """Return the Prometheus samples by their status label or, without one, by their name."""
    families = text_string_to_metric_families((nights.models / "metrics.prom").read_text())
    return {sample.labels.get("status", sample.name): sample.value for family in families for sample in family.samples}


@pytest.mark.parametrize("seed", range(4))
def test_random_runs_publish_correct_rows_and_deletions_but_no_mislabeled_batch(tmp_path, seed):
    counts = simulate_nights(tmp_path, generate_embeddings(40, 16, seed), seed)
    assert counts["good"] and counts["bad"]
    assert counts["bad_published"] == counts["good_withheld"] == counts["deleted_published"] == 0


def test_mislabeled_batch_is_listed_and_stays_quarantined_until_corrected(nights, cli):
    mislabeled_rows = add_swapped_batch(nights, count=20)
    nights.write_face_set()
    for _ in range(2):
        result = cli("run", nights.job, "--json")
        assert (result.code, result.json["version"], list_quarantined(result.json)) == (3, 1, mislabeled_rows)
        assert {"image": "0-4", "person": "id-1", "looks_like": "id-0"} in result.json["quarantine"]
        assert "id-" not in result.err
        events = map(json.loads, result.err.splitlines())
        assert [event["level"] for event in events if event.get("status") == "rejected"] == ["warning"]
    assert "image 0-4, person id-1, looks_like id-0" in cli("run", nights.job).out

    correct_rows = nights.add_rows(0, 2) | nights.add_rows(20, 4)
    for expected_status in ("published", "unchanged"):
        outcome = nights.run_job()
        assert (outcome["status"], list_quarantined(outcome)) == (expected_status, mislabeled_rows)
    assert correct_rows <= nights.read_published() == nights.labels.keys() - mislabeled_rows
    assert read_metrics(nights)["bigface_quarantined_images"] == 40

    nights.labels |= {row: f"id-{row[0]}" for row in mislabeled_rows}
    assert (nights.run_job()["quarantined"], nights.read_published()) == (0, nights.labels.keys())
    assert not read_all_files(nights.models / "quarantine")


def test_new_identity_that_mixes_or_duplicates_others_is_quarantined(nights):
    first_mixed_rows = nights.add_rows(21, 3, "mix")
    second_mixed_rows = nights.add_rows(20, 3, "mix")
    duplicate_rows = nights.add_rows(3, 4, "second name")
    nights.add_rows(22, 4)
    nights.add_rows(23, 1)
    non_mated_rows = nights.add_rows(24, 1, "id-22")
    assert list_quarantined(nights.run_job()) == first_mixed_rows | second_mixed_rows | duplicate_rows | non_mated_rows
    nights.delete_rows(second_mixed_rows | nights.list_rows("id-3"))
    assert list_quarantined(nights.run_job()) == non_mated_rows


def test_moved_image_and_wrong_merge_are_quarantined_but_a_rename_is_not(nights):
    nights.labels[0, 0] = "id-1"
    outcome = nights.run_job()
    assert (outcome["status"], list_quarantined(outcome)) == ("rejected", {(0, 0)})
    merged_rows = nights.list_rows("id-2")
    nights.labels |= dict.fromkeys(merged_rows, "id-3") | dict.fromkeys(nights.list_rows("id-1"), "renamed")
    assert list_quarantined(nights.run_job()) == merged_rows | {(0, 0)}
    assert {"renamed", "id-1", "id-2"} & set(nights.read_gallery().values()) == {"renamed"}


def test_hard_images_that_resemble_no_other_identity_are_published(tmp_path):
    samples = SAMPLES.copy()
    samples[:, 4:] += np.random.default_rng(0).normal(0, 0.07, samples[:, 4:].shape)
    nights = NightlyJob(tmp_path, samples)
    for identity in range(12):
        nights.add_rows(identity, 2)
    assert nights.run_job()["quarantined"] == 0


def test_force_releases_the_quarantine_and_rollback_restores_it(nights):
    mislabeled_rows = add_swapped_batch(nights)
    nights.run_job()
    assert nights.run_job(force=True)["quarantined"] == 0
    nights.add_rows(20, 4)
    nights.run_job()
    assert mislabeled_rows <= nights.read_published()
    restore_version(nights.models, 1)
    nights.add_rows(21, 4)
    assert list_quarantined(nights.run_job()) == mislabeled_rows


@pytest.mark.parametrize("tables", ["", POOR_SETTINGS, "[gate]\nmin_accuracy = 1.0\n" + POOR_SETTINGS])
def test_deletions_are_published_whatever_is_rejected(nights, tables):
    mislabeled_rows = add_swapped_batch(nights)
    nights.configure_job(tables)
    assert nights.run_job()["status"] == "rejected"
    deleted_rows = nights.list_rows("id-5") | {min(row for row in nights.read_gallery() if row[0] == 6)}
    nights.delete_rows(deleted_rows)
    assert nights.run_job()["status"] == ("rejected" if tables else "published")
    assert not nights.read_gallery().keys() & (mislabeled_rows | deleted_rows)
    assert bf.load(nights.models).score(SAMPLES[:5, -1], [f"id-{identity}" for identity in range(5)]) == 1


def test_rejected_settings_do_not_block_new_rows(nights):
    nights.configure_job(POOR_SETTINGS)
    nights.add_rows(20, 4)
    outcome = nights.run_job()
    assert (outcome["status"], outcome["version"]) == ("rejected", 2)
    assert bf.load(nights.models).identify(SAMPLES[20, -1:])[0].person == "id-20"


def test_drop_in_accuracy_quarantines_rows_that_screening_missed(tmp_path, monkeypatch):
    nights = NightlyJob(tmp_path, SAMPLES, identity_count=30, image_count=8)
    monkeypatch.setattr("bigface.jobs.gate.find_suspects", lambda *_: Quarantine())
    mislabeled_rows = set().union(
        *(nights.add_rows(identity, 20, f"id-{(identity + 1) % 30}") for identity in range(29))
    )
    nights.delete_rows(nights.list_rows("id-29"))
    outcome = nights.run_job()
    assert (outcome["status"], list_quarantined(outcome)) == ("rejected", mislabeled_rows & nights.labels.keys())
    assert nights.read_published() == nights.labels.keys() - mislabeled_rows
    assert "id-29" not in nights.read_gallery().values()


@pytest.mark.parametrize("is_model_damaged", [False, True])
def test_erasure_publishes_no_quarantined_row_and_leaves_no_label(nights, is_model_damaged):
    mislabeled_rows = add_swapped_batch(nights) | nights.add_rows(20, 2, "id-2")
    nights.run_job()
    if is_model_damaged:
        shutil.rmtree(next(nights.models.glob("versions/*/trained")))
    assert bf.erase(nights.job, "id-0")["version"] == 2
    assert not nights.read_gallery().keys() & mislabeled_rows
    assert list_quarantined(bf.run_job(nights.job)) >= {(20, 0), (20, 1)}
    byte_patterns = b"id-0", "id-0".encode("utf-32-le"), EncodedLabels.from_values(["id-0"]).hash_classes().tobytes()
    assert not any(
        pattern in content for content in read_all_files(nights.models).values() for pattern in byte_patterns
    )


def test_lost_quarantine_state_is_rebuilt(nights):
    mislabeled_rows = add_swapped_batch(nights)
    nights.run_job()
    shutil.rmtree(nights.models / "quarantine")
    assert list_quarantined(nights.run_job()) == mislabeled_rows


def test_quarantine_persists_on_s3(nights, s3):
    write_job_file(nights.directory, ARRAY_JOB_TEXT.replace('"models"', f'"{s3}/models"'))
    nights.run_job()
    mislabeled_rows = add_swapped_batch(nights)
    assert [list_quarantined(nights.run_job()) for _ in range(2)] == [mislabeled_rows, mislabeled_rows]


def test_job_directory_of_format_2_quarantines_a_copied_image(tmp_path):
    directory = shutil.copytree(Path(__file__).parents[1] / "fixtures/format-2", tmp_path / "old")
    faces = bf.FaceSet.open(directory / "faces")
    columns = {name: faces.column(name)[:1] for name in faces.columns}
    faces.append(faces.images[:1].compute(), ["copy"], columns=columns)
    outcome = bf.run_job(write_job_file(directory, 'store = "faces"\nmodels = "models"\n'))
    assert "copy" in [entry["person"] for entry in outcome["quarantine"]]
    assert "copy" not in bf.load(directory / "models").classes_


@pytest.mark.parametrize("method", ["auto", "srda"])
def test_tenfold_growth_is_published(tmp_path, method):
    X, y = make_blobs(6000, 64, 1200, dtype=float)
    faces = bf.FaceSet.from_arrays(X[y < 120], y[y < 120], tmp_path / "faces.zarr")
    job = write_job_file(tmp_path, f'{ARRAY_JOB_TEXT}[recognizer]\nmethod = "{method}"')
    bf.run_job(job)
    faces.append(X[y >= 120], y[y >= 120])
    outcome = bf.run_job(job)
    assert outcome["status"] == "published"
    assert outcome["quarantined"] < 0.005 * len(y)


def test_near_duplicates_stay_on_one_side_of_the_split(tmp_path):
    rng = np.random.default_rng(0)
    burst_centers = rng.normal(size=(30, 1, 64)) + 3 * rng.normal(size=(30, 3, 64))
    bursts = np.repeat(burst_centers, 4, axis=1) + 0.1 * rng.normal(size=(30, 12, 64))
    nights = NightlyJob(tmp_path, bursts, identity_count=30, image_count=12, tables='[recognizer]\nmatch = "nearest"')
    enrolled_bursts = {(identity, image // 4) for identity, image in nights.read_gallery()}
    assert (len(enrolled_bursts), len(nights.read_gallery())) == (60, 240)
    assert nights.run_job()["metrics"]["accuracy"] < 0.7


def test_failed_run_keeps_the_metrics_of_the_current_model(nights):
    add_swapped_batch(nights)
    nights.run_job()
    expected = read_metrics(nights)
    shutil.rmtree(nights.directory / "faces.zarr")
    with pytest.raises(bf.StoreError):
        bf.run_job(nights.job)
    metrics = read_metrics(nights)
    assert (metrics["failed"], metrics["rejected"]) == (1, 0)
    for name in ("model_version", "images", "people", "accuracy", "members_named", "quarantined_images"):
        assert metrics[f"bigface_{name}"] == expected[f"bigface_{name}"]


def test_withdrawal_has_an_exit_code_and_a_metric(tmp_path, cli):
    nights = NightlyJob(tmp_path, SAMPLES, identity_count=2)
    bf.FaceSet.open(tmp_path / "faces.zarr").erase("id-0")
    result = cli("run", nights.job, "--json")
    assert (result.code, result.json["status"], read_metrics(nights)["withdrawn"]) == (0, "withdrawn", 1)


def test_deadline_works_without_pthread_kill(monkeypatch):
    monkeypatch.delattr(signal, "pthread_kill")
    with pytest.raises(JobInterrupted, match="deadline"), enforce_deadline(0.01):
        for _ in range(3000):
            time.sleep(0.01)
