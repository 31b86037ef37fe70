"""A training plan bounds the passes and the memory of training."""

import tracemalloc

import numpy as np
import pytest
from helpers import make_blobs

import bigface as bf
from bigface.execution.budget import MemoryBudget
from bigface.execution.executor import Executor
from bigface.execution.labels import EncodedLabels
from bigface.recognition.feature_dataset import FeatureDataset
from bigface.recognition.options import RecognizerOptions
from bigface.recognition.training.plan import plan_training
from bigface.recognition.training.trainer import execute_plan

SHAPES = {"tall": (30_000, 96, 60), "wide": (400, 6000, 40), "large": (60_000, 64, 3000)}
CASES = [
    ("tall", {}, "normal"),
    ("large", {}, "normal"),
    ("crops", {}, "dual"),
    ("tall", {"method": "srda"}, "normal"),
    ("tall", {"method": "srda", "match": "centre"}, "normal"),
    ("wide", {"method": "srda"}, "dual"),
    ("tall", {"method": "srda", "settings": {"solver": "lsqr"}}, "lsqr"),
    ("tall", {"method": "dlda-qr"}, "centroids"),
    ("wide", {"method": "dlda", "match": "centre"}, "centroids"),
    ("tall", {"method": "kernel-srda", "settings": {"n_landmarks": 256}}, "kernel"),
    ("wide", {"method": "npde"}, "dual"),
    ("large", {"method": "none", "match": "nearest"}, None),
]


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    data = {name: make_blobs(*shape) for name, shape in SHAPES.items()}
    data["crops"] = bf.synthetic_faces(20, 10, (48, 48))
    return {name: bf.FaceSet.from_arrays(*arrays, tmp_path_factory.mktemp(name)) for name, arrays in data.items()}


def plan_with_min_budget(options, faces):
    """Return the plan and the executor for the smallest feasible budget of a geometric series."""
    for total_bytes in np.geomspace(20e6, 4e9, 60):
        try:
            executor = Executor(MemoryBudget(int(total_bytes), thread_count=2))
            return plan_training(
                options, FeatureDataset.from_input(faces), faces.get_encoded_labels(), executor
            ), executor
        except bf.BudgetError:
            continue
    raise AssertionError("No budget is feasible.")


@pytest.mark.parametrize("uses_min_budget", [True, False])
@pytest.mark.parametrize(("name", "arguments", "solver_name"), CASES, ids=str)
def test_passes_and_memory_are_within_the_plan(
    name, arguments, solver_name, uses_min_budget, stores, chunk_read_counts
):
    faces = stores[name]
    options = RecognizerOptions(**arguments)
    executor = Executor(MemoryBudget(10**9, thread_count=2))
    plan = plan_training(options, FeatureDataset.from_input(faces), faces.get_encoded_labels(), executor)
    assert plan.solver_name == solver_name
    if uses_min_budget:
        plan, executor = plan_with_min_budget(options, faces)
    assert not chunk_read_counts
    tracemalloc.start()
    try:
        execute_plan(plan, options, executor)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert plan.peak_bytes <= executor.budget.available_bytes
    assert peak_bytes <= executor.budget.available_bytes
    # The first few samples are read once more, for the input specification. LSQR's pass count is not a bound.
    assert (
        plan.pass_count / 3
        <= max(chunk_read_counts.values())
        <= plan.pass_count * (2 if solver_name == "lsqr" else 1) + 1
    )


@pytest.mark.parametrize("method", ["auto", "srda"])
def test_budget_error_is_raised_before_any_read(method, tmp_path, chunk_read_counts):
    faces = bf.FaceSet.from_arrays(*make_blobs(30_000, 512, 100, dtype=np.float32), tmp_path)
    fitted = []
    for megabytes in (20, 40, 66, 90, 130, 200):
        chunk_read_counts.clear()
        try:
            fitted.append(bf.Recognizer(method, memory=f"{megabytes}MB").fit(faces))
        except bf.BudgetError:
            assert not chunk_read_counts
    assert 0 < len(fitted) < 6


def test_large_set_uses_centroids_and_moments_without_a_cache(stores):
    faces = stores["large"]
    for method in ("auto", "srda"):
        plan = plan_training(
            RecognizerOptions(method=method),
            FeatureDataset.from_input(faces),
            faces.get_encoded_labels(),
            Executor.from_memory_limit(),
        )
        assert (plan.config.match, plan.takes_moments, plan.caches_features) == ("centre", True, False)


def test_row_order_does_not_change_the_threshold(synthetic_dataset):
    images, labels = synthetic_dataset
    file_names = np.array([f"{label}/{index}.png" for index, label in enumerate(labels)])

    def compute_threshold(order):
        samples = FeatureDataset(FeatureDataset.from_input(images[order]).matrix, None, file_names[order])
        options = RecognizerOptions()
        executor = Executor.from_memory_limit()
        plan = plan_training(options, samples, EncodedLabels.from_values(labels[order]), executor)
        return execute_plan(plan, options, executor).matcher.get_threshold(options)

    shuffled_threshold = compute_threshold(np.random.default_rng(0).permutation(200))
    assert compute_threshold(np.arange(200)) == pytest.approx(shuffled_threshold, abs=1e-4)


def test_a_dry_run_prints_the_plan(stores, cli, tmp_path, chunk_read_counts):
    plan = cli("train", stores["tall"].path, tmp_path / "model", "--dry-run", "--json").json
    assert plan["passes"] == sum(step["passes"] for step in plan["steps"]) > 0
    assert plan["memory_bytes"] == max(step["memory_bytes"] for step in plan["steps"])
    assert not chunk_read_counts
    assert not (tmp_path / "model").exists()
