"""Scheduled runs, through the command line."""

import errno
import json
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import fields

import numpy as np
import pytest
from deployment import wait_until
from helpers import (
    BIGFACE,
    force_spilled_sums,
    list_chunk_files,
    make_blobs,
    measure_peak_bytes,
    read_all_files,
    run_process,
    write_images,
)
from job_directories import ARRAY_JOB_TEXT, IMAGES, MINIMAL_JOB_TEXT, NAMES, write_job_file
from oracles import assert_same_distances
from prometheus_client.parser import text_string_to_metric_families

import bigface as bf
from bigface.execution.budget import INTERPRETER_BYTES
from bigface.execution.executor import Executor
from bigface.execution.labels import EncodedLabels
from bigface.ingestion.options import IngestOptions
from bigface.jobs.cluster_connection import connect_cluster
from bigface.jobs.config import options_from_json, read_job
from bigface.jobs.dataset_snapshot import select_holdout_mask
from bigface.jobs.job_plan import plan_job
from bigface.jobs.sections import ClusterSection, GateSection
from bigface.recognition.feature_dataset import FeatureDataset
from bigface.recognition.options import RecognizerOptions
from bigface.recognition.training.trainer import execute_plan
from bigface.storage.local import LocalLocation

SRDA_JOB = ARRAY_JOB_TEXT + '[recognizer]\nmethod = "srda"\n'
UNGATED_JOB = SRDA_JOB + "[gate]\nenabled = false\n"


@pytest.fixture
def job(tmp_path):
    write_images(tmp_path / "photos", IMAGES[:200], NAMES[:200])
    return write_job_file(tmp_path)


def assert_publish_and_reject_sequence(directory, images, labels, cli, tables=""):
    """Run a job on all but ten identities, then on no change, then on all identities, then on shuffled labels."""
    job = write_job_file(directory, MINIMAL_JOB_TEXT + tables)
    added_mask = np.isin(labels, np.unique(labels)[-10:])
    probe_mask = np.arange(len(labels)) % 10 >= 7
    write_images(directory / "photos", images[~added_mask & ~probe_mask], labels[~added_mask & ~probe_mask])
    statuses = [cli("run", job, "--json").json["status"] for _ in range(2)]
    write_images(directory / "photos", images[added_mask & ~probe_mask], labels[added_mask & ~probe_mask])
    statuses.append(cli("run", job, "--json").json["status"])
    assert statuses == ["published", "unchanged", "published"]
    write_images(directory / "probes", images[added_mask & probe_mask], labels[added_mask & probe_mask])
    results = cli("identify", directory / "models", directory / "probes", "--json").lines
    tpir = np.mean([result["person"] == result["image"].split("/")[-2] for result in results])
    assert tpir > 0.8

    expected_files = read_all_files(directory / "models/versions")
    shuffled_labels = np.random.default_rng(0).permutation(labels[probe_mask])
    write_images(directory / "photos", images[probe_mask], shuffled_labels, "bad-")
    for _ in range(2):
        result = cli("run", job, "--json")
        assert (result.code, result.json["status"], result.json["version"]) == (3, "rejected", 2)
    assert read_all_files(directory / "models/versions") == expected_files
    assert cli("info", directory / "models", "--json").json["current"] == 2


def test_new_identities_are_published_and_shuffled_labels_rejected_on_synthetic_faces(tmp_path, cli):
    assert_publish_and_reject_sequence(tmp_path, IMAGES, NAMES, cli, '[recognizer]\nmethod = "srda"')


def test_new_identities_are_published_and_shuffled_labels_rejected_on_orl(tmp_path, cli, orl):
    assert_publish_and_reject_sequence(tmp_path, orl.images.compute(), orl.labels, cli)


def test_shuffled_new_identities_are_rejected_unless_forced(job, cli):
    cli("run", job)
    write_images(job.parent / "photos", IMAGES[200:], np.random.default_rng(0).permutation(NAMES[200:]))
    assert "images are quarantined" in cli("run", job, "--json").json["reasons"][0]
    assert cli("run", job, "--force", "--json").json["status"] == "published"


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("rows", [slice(0, 100, 2), slice(200, 300, 2)], ids=["copies", "new faces"])
def test_small_batch_with_shuffled_new_labels_is_rejected(job, rows, seed):
    bf.run_job(job)
    write_images(job.parent / "photos", IMAGES[rows], np.random.default_rng(seed).permutation(NAMES[200::2]))
    assert bf.run_job(job)["status"] == "rejected"


def test_accuracy_drop_and_accuracy_below_the_minimum_are_rejected(job, cli):
    cli("run", job)
    poor_settings = MINIMAL_JOB_TEXT + '[recognizer]\nmethod = "eigenfaces"\nsettings = {n_components = 1}\n'
    assert "and the current model" in cli("run", write_job_file(job.parent, poor_settings), "--json").json["reasons"][0]
    min_accuracy_settings = poor_settings.replace('"models"', '"others"') + "[gate]\nmin_accuracy = 0.9\n"
    assert (
        "below min_accuracy"
        in cli("run", write_job_file(job.parent, min_accuracy_settings), "--json").json["reasons"][0]
    )
    cli("identify", job.parent / "others", job.parent / "photos").assert_fails("No model has been published")


def test_tpir_drop_is_rejected_at_equal_accuracy(tmp_path, cli, orl):
    text = f'store = "{orl.path}"\nmodels = "models"\n'
    job = write_job_file(tmp_path, text)
    first_outcome = bf.run_job(job)
    assert first_outcome["evidence"]["members_named"] > 0.7
    strict_settings = f"{text}[recognizer]\nthreshold = {(1 + first_outcome['evidence']['threshold']) / 2}"
    result = cli("run", write_job_file(tmp_path, strict_settings), "--json")
    metrics = result.json["metrics"]
    assert (result.code, metrics["drop"], metrics["current_members_named"]) == (
        3,
        0,
        first_outcome["metrics"]["members_named"],
    )
    assert metrics["named_drop"] == pytest.approx(metrics["current_members_named"] - metrics["members_named"])
    assert "of members" in result.json["reasons"][0]


def test_tpir_drop_from_gallery_growth_is_published(tmp_path):
    X, y = make_blobs(12_000, 32, 1200, dtype=float)
    faces = bf.FaceSet.from_arrays(X[y < 120], y[y < 120], tmp_path / "faces.zarr")
    job = write_job_file(tmp_path, ARRAY_JOB_TEXT)
    bf.run_job(job)
    faces.append(X[y >= 120], y[y >= 120])
    outcome = bf.run_job(job)
    assert outcome["status"] == "published"
    assert outcome["metrics"]["named_drop"] > 0.05


def test_suspects_are_reported_but_not_logged_or_stored(tmp_path, cli):
    X, y = make_blobs(400, 64, 40, dtype=float)
    labels = np.char.add("person-", y.astype(str))
    expected_suspects = [
        {"image": f"{row}.jpg", "person": labels[-row - 1], "looks_like": labels[row]} for row in range(4)
    ]
    labels[:4] = labels[:-5:-1]
    bf.FaceSet.from_arrays(X, labels, tmp_path / "faces.zarr", columns={"file": [f"{row}.jpg" for row in range(400)]})
    result = cli("run", write_job_file(tmp_path, ARRAY_JOB_TEXT + "[gate]\nenabled = false"), "--json")
    assert result.json["suspects"]
    assert all(suspect in expected_suspects for suspect in result.json["suspects"])
    assert "person-" not in result.err + cli("info", tmp_path / "models", "--json").out


def test_sampling_noise_in_accuracy_is_not_rejected(tmp_path):
    X, y = make_blobs(1500, 12, 40, dtype=float)
    X += np.random.default_rng(0).normal(0, 8, X.shape)
    faces = bf.FaceSet.from_arrays(X[:300], y[:300], tmp_path / "faces.zarr")
    job = write_job_file(tmp_path, ARRAY_JOB_TEXT)
    for start in range(300, 1500, 150):
        outcome = bf.run_job(job)
        assert outcome["status"] == "published"
        assert outcome["metrics"]["accuracy"] < 0.98
        faces.append(X[start : start + 150], y[start : start + 150])


def test_holdout_mask_is_invariant_to_row_order_and_labels():
    rng = np.random.default_rng(0)
    y = np.repeat(np.arange(7), [1, 2, 3, 7, 8, 18, 40])
    row_hashes = rng.integers(0, 2**64, (79, 2), np.uint64)
    holdout_mask = select_holdout_mask(EncodedLabels.from_values(y), row_hashes)
    assert np.bincount(y, holdout_mask).tolist() == [0, 0, 1, 1, 2, 3, 4]

    order = rng.permutation(79)
    row_hashes[:, 1] = row_hashes[::-1, 1]
    permuted_mask = select_holdout_mask(EncodedLabels.from_values(10 - y[order]), row_hashes[order])
    np.testing.assert_array_equal(permuted_mask, holdout_mask[order])


def test_incremental_run_reads_only_new_rows_and_equals_a_full_fit(tmp_path):
    X, y = make_blobs(6000, 40, 30)
    y[5500:] += 20
    faces = bf.FaceSet.from_arrays(X[:5000], y[:5000], tmp_path / "faces.zarr")
    job = write_job_file(tmp_path, UNGATED_JOB)
    bf.run_job(job)
    for apply_change, expected_read_count in [
        (lambda: faces.append(X[5000:], y[5000:]).compact(), 1000),
        (lambda: faces.remove(3), (y != 3).sum()),
    ]:
        apply_change()
        assert bf.run_job(job)["rows_read_for_statistics"] == expected_read_count
        published_model = bf.load(tmp_path / "models")
        full_model = bf.Recognizer("srda").fit(faces)
        np.testing.assert_array_equal(published_model.method_.components_, full_model.method_.components_)
        assert published_model.threshold_ == pytest.approx(full_model.threshold_)
        np.testing.assert_array_equal(published_model.predict(X[:50]), full_model.predict(X[:50]))
    faces.compact()
    assert bf.run_job(job)["status"] == "unchanged"


@pytest.mark.parametrize("on_disk", [False, True])
def test_newly_held_out_rows_are_subtracted_from_the_statistics(tmp_path, monkeypatch, on_disk):
    if on_disk:
        force_spilled_sums(monkeypatch)
    X, y = make_blobs(900, 12, 150)
    # In 12 dimensions these identities overlap, so the quarantine would take a few rows.
    job = write_job_file(tmp_path, SRDA_JOB + "[gate]\nmax_drop = 1")
    faces = bf.FaceSet.from_arrays(X[:700], y[:700], tmp_path / "faces.zarr")
    bf.run_job(job)
    faces.append(X[700:], y[700:])
    old_holdout_mask = select_holdout_mask(EncodedLabels.from_values(y[:700]), faces.read_row_hashes()[:700])
    new_holdout_mask = select_holdout_mask(EncodedLabels.from_values(y), faces.read_row_hashes())
    assert (new_holdout_mask[:700] & ~old_holdout_mask).any()
    expected_read_count = (new_holdout_mask[:700] != old_holdout_mask).sum() + (~new_holdout_mask[700:]).sum()
    assert bf.run_job(job)["rows_read_for_statistics"] == expected_read_count
    full_model = bf.Recognizer("srda").fit(faces[~new_holdout_mask])
    assert_same_distances(bf.load(tmp_path / "models").transform(X), full_model.transform(X), 1e-5)


def test_stale_or_corrupt_statistics_are_recomputed(tmp_path):
    job = write_job_file(tmp_path, UNGATED_JOB)
    for seed in range(2):
        faces = bf.FaceSet.from_arrays(*make_blobs(600, 20, 12, seed), tmp_path / "faces.zarr", overwrite=True)
        assert bf.run_job(job)["rows_read_for_statistics"] == 600
    list_chunk_files(tmp_path / "models/work/0/summary", "products")[0].write_bytes(b"")
    faces.append(*make_blobs(20, 20, 12))
    assert bf.run_job(job)["rows_read_for_statistics"] == 620


@pytest.mark.parametrize("method", ['method = "srda"', 'method = "dlda-qr"', 'settings = {solver = "lsqr"}'])
def test_interrupted_pass_resumes_from_its_checkpoint(method, tmp_path, monkeypatch):
    monkeypatch.setattr(FeatureDataset, "should_cache", lambda *_, **__: False)
    monkeypatch.setattr("bigface.execution.checkpoints._FIRST_STAGE_ROWS", 500)
    faces = bf.FaceSet.from_arrays(*make_blobs(3000, 40, 12), tmp_path / "faces.zarr")
    tables = f"[gate]\nenabled = false\n[recognizer]\nfalse_accept = 0.0\n{method}\n"
    text = f"checkpoint_every = 1e-6\n{ARRAY_JOB_TEXT}{tables}"
    reduce_stage = Executor._run_reduction

    def run_and_count_stages(models, interrupted_stage=None):
        """Run the job with the registry ``models``. Return the number of checkpointed stages, and the components."""
        stage_count = 0

        def count_stage(executor, task, thread_count, matrix, label_indices):
            nonlocal stage_count
            if matrix.immutable and executor.checkpoints:
                stage_count += 1
            if stage_count == interrupted_stage:
                raise KeyboardInterrupt
            return reduce_stage(executor, task, thread_count, matrix, label_indices)

        monkeypatch.setattr(Executor, "_run_reduction", count_stage)
        bf.run_job(write_job_file(tmp_path, text.replace('"models"', f'"{models}"')))
        return stage_count, bf.load(tmp_path / models).method_.components_

    total_stage_count, expected = run_and_count_stages("uninterrupted")
    for models in ("resumed", "changed"):
        with pytest.raises(KeyboardInterrupt):
            run_and_count_stages(models, interrupted_stage=total_stage_count - 1)
    resumed_stage_count, components = run_and_count_stages("resumed")
    assert resumed_stage_count == 2
    np.testing.assert_array_equal(components, expected)
    assert not list(tmp_path.glob("resumed/work/*/passes"))
    bf.FaceSet.from_arrays(255 - faces.images, faces.labels, tmp_path / "faces.zarr", overwrite=True)
    assert run_and_count_stages("changed")[0] >= total_stage_count


def test_last_versions_are_kept_and_can_be_restored(job, cli):
    write_job_file(job.parent, "keep = 2\n" + MINIMAL_JOB_TEXT)
    models = job.parent / "models"
    for start in (200, 210, 220):
        write_images(job.parent / "photos", IMAGES[start : start + 10], NAMES[start : start + 10])
        cli("run", job)
    versions = cli("info", models, "--json").json["versions"]
    assert [(entry["number"], entry["data_version"], entry["people"]) for entry in versions] == [(2, 2, 22), (3, 3, 23)]
    assert {"settings", "metrics", "timings"} < versions[0].keys()
    assert len(list((models / "versions").iterdir())) == 2
    assert cli("rollback", models, "--json").json == {"version": 2}
    assert cli("run", job, "--json").json["status"] == "unchanged"
    assert len(bf.load(models).classes_) == 22
    cli("rollback", models).assert_fails("no earlier version")
    cli("enroll", models, job.parent / "photos").assert_fails("Change its face set")
    assert cli("check", models).code == 0


def test_dry_run_returns_the_executed_plan_and_writes_nothing(job, cli, monkeypatch):
    expected_files = read_all_files(job.parent)
    plan = cli("run", job, "--dry-run", "--json").json
    assert (plan["new_images"], plan["images"], plan["people"]) == (200, 200, 20)
    assert read_all_files(job.parent) == expected_files
    executed_plans = []

    def record_plan(plan, *arguments):
        executed_plans.append(plan)
        return execute_plan(plan, *arguments)

    monkeypatch.setattr("bigface.jobs.runner.execute_plan", record_plan)
    cli("run", job)
    executed_steps = [(step.name, step.pass_count) for step in executed_plans[0].steps]
    assert [(step["step"], step["passes"]) for step in plan["steps"]] == executed_steps
    assert "Nothing" in cli("run", job, "--dry-run").out


def test_dry_run_after_an_append_counts_only_new_rows(tmp_path, cli):
    faces = bf.FaceSet.from_arrays(*make_blobs(600, 20, 12), tmp_path / "faces.zarr")
    job = write_job_file(tmp_path, UNGATED_JOB)
    cli("run", job)
    faces.append(*make_blobs(30, 20, 12))
    assert "30 of the 630" in cli("run", job, "--dry-run").out


def test_run_with_100_000_identities_stays_within_the_budget(tmp_path):
    X, y = make_blobs(130_000, 128, 100_000, dtype=np.float32)
    faces = bf.FaceSet.from_arrays(X[:120_000], y[:120_000], tmp_path / "faces.zarr")
    job = write_job_file(tmp_path, 'memory = "500MB"\n' + ARRAY_JOB_TEXT + "[gate]\nmax_drop = 1")
    available_bytes = 500e6 - INTERPRETER_BYTES
    assert plan_job(job)["memory_bytes"] < 500e6
    assert measure_peak_bytes(lambda: bf.run_job(job)) < available_bytes
    faces.append(X[120_000:], y[120_000:])
    assert measure_peak_bytes(lambda: bf.run_job(job)) < available_bytes
    assert len(bf.load(tmp_path / "models").classes_) == 100_000


def test_run_writes_json_logs_and_prometheus_metrics(job, cli):
    events = [json.loads(line) for line in cli("run", job).err.splitlines()]
    assert [event["step"] for event in events if event["event"] == "done"] == ["ingest", "train", "gate", "save"]
    families = text_string_to_metric_families((job.parent / "models/metrics.prom").read_text())
    values = {
        (sample.name, sample.labels.get("status")): sample.value for family in families for sample in family.samples
    }
    assert (values["bigface_run_status", "published"], values["bigface_people", None]) == (1, 20)


def test_job_publishes_to_s3(job, s3, cli):
    write_job_file(job.parent, f'source = "photos"\nstore = "{s3}/faces"\nmodels = "{s3}/models"\n')
    assert [cli("run", job, "--json").json["status"] for _ in range(2)] == ["published", "unchanged"]
    assert bf.load(f"{s3}/models").score(IMAGES[:200], NAMES[:200]) > 0.95


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MINIMAL_JOB_TEXT.replace("store", "stor"), "'stor' is unknown. Did you mean 'store'?"),
        (MINIMAL_JOB_TEXT + "[gate]\nmax_dorp = 0.1", "gate: the key 'max_dorp' is unknown. Did you mean 'max_drop'?"),
        (MINIMAL_JOB_TEXT + "[recognizer]\nsettings = {alfa = 1}", "no setting 'alfa'"),
        (MINIMAL_JOB_TEXT + "[recognizer]\nsettings = {alpha = -1}", "alpha=-1"),
        (MINIMAL_JOB_TEXT + "[gate]\nmin_accuracy = 95", "gate.min_accuracy"),
        (MINIMAL_JOB_TEXT + 'deadline = "soon"', "'soon' is not a duration"),
        (MINIMAL_JOB_TEXT + 'memory = "lots"', "memory='lots'"),
        (MINIMAL_JOB_TEXT + '[cluster]\nscheduler = "tls://127.0.0.1:1"', "tls_ca"),
        (MINIMAL_JOB_TEXT + '[recognizer]\nfalse_accept = "few"', "[recognizer] false_accept few is not a rate"),
        (
            MINIMAL_JOB_TEXT + "[recognizer]\nn_neighbours = 3",
            "recognizer: the key 'n_neighbours' is unknown. Did you mean",
        ),
        (MINIMAL_JOB_TEXT + '[recognizer]\nthreshold = "high"', "recognizer.threshold"),
        (MINIMAL_JOB_TEXT + '[ingest]\nmode = "mirror"', "ingest.mode: Input should be 'sync' or 'append'"),
        (MINIMAL_JOB_TEXT + "[ingest]\nrestore = true", "the key 'restore' is unknown"),
        (MINIMAL_JOB_TEXT + "[ingest]\nmax_vanished = 20", "[ingest] max_vanished = 20"),
        ('store = "a"', "models: this key is missing"),
        ("store = a", "not valid TOML"),
    ],
)
def test_invalid_job_file_is_reported_before_any_work(job, cli, text, message):
    result = cli("run", write_job_file(job.parent, text), "--json")
    assert (result.code, json.loads(result.out)["status"]) == (2, "failed")
    assert message in json.loads(result.out)["error"]
    assert not (job.parent / "faces.zarr").exists()


def test_job_file_is_parsed_into_ingest_and_recognizer_options(tmp_path):
    text = """[ingest]\nmode = "append"\nsize = "20x24"\nlabels = "y.txt"\nskip_bad = false
    [recognizer]\nfalse_accept = 0\nsettings = {solver = "lsqr"}\nthreshold = 1"""
    job = read_job(write_job_file(tmp_path, MINIMAL_JOB_TEXT + text))
    assert job.ingest == IngestOptions(append=True, size=(20, 24), labels=str(tmp_path / "y.txt"))
    assert job.recognizer == RecognizerOptions(false_accept=None, threshold=1, settings={"solver": "lsqr"})
    assert read_job(write_job_file(tmp_path)).ingest == IngestOptions(sync=True, skip_bad="few")


def test_stored_settings_cover_every_option_and_round_trip(tmp_path):
    job = read_job(write_job_file(tmp_path, MINIMAL_JOB_TEXT + '[recognizer]\nsettings = {alpha = 2}\nmatch = "vote"'))
    assert list(job.settings["recognizer"]) == [field.name for field in fields(RecognizerOptions)]
    assert list(job.settings["gate"]) == list(GateSection.model_fields)
    assert options_from_json(job.settings["recognizer"]) == job.recognizer


def test_errors_name_job_keys_instead_of_flags(job, cli):
    for text, expected_remedy in [
        ('memory = "1MB"\n' + MINIMAL_JOB_TEXT, "memory in the job file"),
        (MINIMAL_JOB_TEXT + '[recognizer]\nfeatures = "network"', '[ingest] faces = "detect"'),
    ]:
        for flags in ([], ["--dry-run"]):
            error = json.loads(cli("run", write_job_file(job.parent, text), *flags, "--json").out)["error"]
            assert expected_remedy in error
            assert "--" not in error


def test_job_file_with_a_byte_order_mark_and_crlf_is_read(job, cli):
    job.write_text(MINIMAL_JOB_TEXT, "utf-8-sig", newline="\r\n")
    assert cli("run", job, "--json").json["status"] == "published"


def test_overlapping_runs_publish_once(job):
    with ThreadPoolExecutor(3) as pool:
        statuses = sorted(
            result.json["status"] for result in pool.map(lambda _: run_process("run", job, "--json"), range(3))
        )
    assert statuses == ["published", "unchanged", "unchanged"]
    assert len(bf.FaceSet.open(job.parent / "faces.zarr")) == 200
    assert bf.check(job.parent / "models") == []


def assert_failed(result, code, phrase):
    assert result.code == code, result.err
    assert phrase in json.loads(result.out)["error"]


def test_full_disk_keeps_the_current_model(job, cli, monkeypatch):
    cli("run", job)
    write_images(job.parent / "photos", IMAGES[200:], NAMES[200:])
    write_new = LocalLocation.write_new

    def fail_version_writes(location, files):
        if "versions" in location.root:
            raise OSError(errno.ENOSPC, "No space left on device")
        write_new(location, files)

    with monkeypatch.context() as patch:
        patch.setattr(LocalLocation, "write_new", fail_version_writes)
        assert_failed(cli("run", job, "--json"), 5, "disk is full")
    assert len(bf.load(job.parent / "models").classes_) == 20
    assert len(list((job.parent / "models/versions").iterdir())) == 1
    assert 'status="failed"} 1' in (job.parent / "models/metrics.prom").read_text()
    assert cli("run", job, "--json").json["version"] == 2
    assert len(list((job.parent / "models/versions").iterdir())) == 2


@pytest.fixture(scope="module")
def large_store(tmp_path_factory):
    """The path of a face set whose training takes several seconds."""
    images = np.tile(IMAGES, (1000, 1, 1))
    return bf.FaceSet.from_arrays(images, np.tile(NAMES, 1000), tmp_path_factory.mktemp("large")).path


def test_run_stops_at_its_deadline(large_store, tmp_path):
    job = write_job_file(tmp_path, f'store = "{large_store}"\nmodels = "models"\ndeadline = "1s"')
    assert_failed(run_process("run", job, "--json"), 6, "deadline")


def test_sigterm_stops_cleanly(large_store, tmp_path):
    job = write_job_file(tmp_path, f'store = "{large_store}"\nmodels = "models"')
    with subprocess.Popen(
        [*BIGFACE, "run", job, "--json"], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        assert '"train"' in process.stderr.readline()
        time.sleep(1)
        process.send_signal(signal.SIGTERM)
        out, err = process.communicate(timeout=60)
    assert (process.returncode, json.loads(out)["cause"]) == (143, "terminated")
    assert "Traceback" not in err


def test_unreachable_scheduler_is_a_cluster_failure(job, cli):
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        write_job_file(
            job.parent,
            MINIMAL_JOB_TEXT
            + f'[cluster]\nscheduler = "tcp://127.0.0.1:{closed_socket.getsockname()[1]}"\nwait = "1s"',
        )
        assert_failed(cli("run", job, "--json"), 4, "cannot be reached")


def test_job_starts_local_workers(job):
    write_job_file(job.parent, MINIMAL_JOB_TEXT + "[cluster]\nworkers = 2")
    result = run_process("run", job, "--json")
    assert result.json["status"] == "published"
    assert "Traceback" not in result.err


@pytest.fixture
def scheduler(tmp_path):
    """Start a scheduler and a worker as subprocesses. Yield the scheduler's address and its process."""
    scheduler_file = tmp_path / "scheduler.json"
    flags = [
        "--host",
        "127.0.0.1",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
        "--scheduler-file",
        scheduler_file,
    ]
    with ExitStack() as cleanup:

        def start_dask(*arguments):
            process = subprocess.Popen([sys.executable, "-m", "dask", *arguments, *flags], stderr=subprocess.DEVNULL)
            cleanup.enter_context(process)
            cleanup.callback(process.kill)
            return process

        process = start_dask("scheduler", "--port", "0")
        start_dask("worker", "--no-nanny", "--nthreads", "1")
        address = json.loads(wait_until(lambda: scheduler_file.exists() and scheduler_file.read_text()))["address"]
        with connect_cluster(ClusterSection(scheduler=address)):
            pass  # The worker has joined.
        yield address, process


@pytest.mark.parametrize("step", ["ingest", "train"])
def test_killed_scheduler_is_a_cluster_failure(job, scheduler, step):
    address, scheduler_process = scheduler
    arguments = (
        "run",
        write_job_file(job.parent, MINIMAL_JOB_TEXT + '[cluster]\nwait = "3s"'),
        "--json",
        "--scheduler",
        address,
    )
    # The executor is created before the kill, so the first call that fails is one of the step's own.
    script = f"""
import os, sys
from bigface.cli import main
from bigface.jobs.runner import JobRunner
log_step = JobRunner._log_step
def kill_scheduler(runner, name):
    if name == {step!r} and runner.executor:
        os.kill({scheduler_process.pid}, 9)
    return log_step(runner, name)
JobRunner._log_step = kill_scheduler
sys.exit(main(sys.argv[1:]))"""
    completed = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, timeout=120)
    assert (completed.returncode, json.loads(completed.stdout)["cause"]) == (4, "cluster"), completed.stderr
    assert all(line.startswith("{") for line in completed.stderr.splitlines()), completed.stderr
    assert bf.run_job(write_job_file(job.parent))["status"] == "published"
