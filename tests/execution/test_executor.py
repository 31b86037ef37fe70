"""The executor's guarantees: accurate cost estimates, checkpoints for any accumulator, and thread safety."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial

import distributed  # noqa: F401 (so that importing it is not counted in a peak)
import numpy as np
import pytest
from helpers import make_blobs, measure_peak_bytes
from scipy import sparse
from threadpoolctl import threadpool_info, threadpool_limits

import bigface as bf
from bigface.errors import Parameter, format_flag
from bigface.estimators.solvers.moment_pass import gather_moments_and_rows
from bigface.execution.budget import MemoryBudget, MemoryRequirement
from bigface.execution.executor import Executor
from bigface.execution.labeled_matrix import LabeledMatrix
from bigface.execution.labels import EncodedLabels
from bigface.linalg.accumulators import SumAccumulator
from bigface.linalg.threads import limit_blas_threads

# Each estimator, with the (row count, feature count, class count) of its data.
SOLVER_CASES = {
    "normal": (bf.SRDA(solver="normal"), (6000, 700, 60)),
    "normal with eigenvectors": (bf.ULDA(solver="normal"), (3000, 700, 60)),
    "normal with many classes": (bf.RDA(solver="normal"), (9000, 300, 3000)),
    "dual": (bf.SRDA(solver="dual"), (600, 12_000, 20)),
    "dual with eigenvectors": (bf.Fisherfaces(solver="dual"), (600, 12_000, 20)),
    "dual with all components": (bf.Eigenfaces(None, solver="dual"), (300, 6000, 20)),
    "lsqr": (bf.SRDA(solver="lsqr", max_iter=3, tol=1e-12), (2000, 3000, 40)),
    "centroids": (bf.DLDA(), (2000, 4000, 150)),
    "centroids by qr with many classes": (bf.DLDAQR(), (9000, 300, 3000)),
    "normal with spilled sums": (bf.SRDA(solver="normal"), (90_000, 128, 80_000)),
    "exact kernel": (bf.KDDA(), (700, 900, 30)),
    "nystrom": (bf.KernelSRDA(n_landmarks=600), (5000, 300, 30)),
    "neighborhoods": (bf.NPDE(), (1500, 300, 30)),
    "kernel neighborhoods": (bf.KONPDE(n_landmarks=400), (1500, 300, 30)),
}


def make_executor(available_bytes):
    budget = MemoryBudget(total_bytes=10**10, thread_count=2)
    return Executor(budget).with_reserved_bytes(budget.available_bytes - available_bytes)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("case", SOLVER_CASES)
def test_solver_stays_within_its_estimated_memory_and_passes(case, dtype, tmp_path, chunk_read_counts, monkeypatch):
    monkeypatch.setattr("bigface.storage.segments.READ_BYTES", 1 << 18)
    estimator, data_size = SOLVER_CASES[case]
    X, y = make_blobs(*data_size, dtype=dtype)
    matrix = bf.FaceSet.from_arrays(X, y, tmp_path).to_lazy_matrix()
    labels = EncodedLabels.from_values(y)

    def select_solver(available_bytes):
        return estimator.select_solver(LabeledMatrix.from_labels(matrix, labels, make_executor(available_bytes)))

    min_bytes = 150e6
    for _ in range(4):  # Buffers shrink with the budget, so the minimum is found by fixed-point iteration.
        min_bytes = select_solver(min_bytes).cost.memory_bytes
    solver = select_solver(min_bytes)
    cost = solver.cost
    assert not chunk_read_counts
    assert cost.seconds > 0
    peak_bytes = measure_peak_bytes(partial(estimator.fit_with_solver, solver, labels.classes))
    assert cost.memory_bytes / 10 < peak_bytes <= min_bytes
    # The dual solver reads a chunk twice if it spans two panels.
    assert 0.9 * (cost.pass_count - 1) < np.mean(list(chunk_read_counts.values())) <= 1.1 * cost.pass_count


@pytest.mark.parametrize("tile_count", [2, 40])
def test_streaming_stays_within_the_budget_when_a_stage_expands_the_rows(tile_count, tmp_path, chunk_read_counts):
    X, y = make_blobs(50_000, 40, 5)
    matrix = bf.FaceSet.from_arrays(X, y, tmp_path).to_lazy_matrix().take_rows(np.arange(7, 50_000))
    matrix = matrix.map_blocks(lambda block: np.tile(block, tile_count).astype("f4"), 40 * tile_count, "f4")
    executor = make_executor(20e6)
    last_columns = []

    def stream_blocks():
        last_columns.extend(block[:, -1].copy() for block in executor.iter_blocks(matrix, "Reading"))

    assert executor.estimate_streaming_bytes(matrix) <= 20e6
    assert measure_peak_bytes(stream_blocks) <= 20e6
    np.testing.assert_array_equal(np.concatenate(last_columns), X[7:, -1])
    assert set(chunk_read_counts.values()) == {1}


@pytest.mark.parametrize(
    ("remedy", "expected_ending"),
    [
        ((), "Raise --memory."),
        (("use fewer rows",), "Raise --memory, or use fewer rows."),
        (("use ", Parameter("match", "centre")), "Raise --memory, or use --match centre."),
    ],
)
def test_budget_error_names_memory_and_the_remedy_as_parameters(remedy, expected_ending):
    with pytest.raises(bf.BudgetError) as raised:
        MemoryBudget(10**8, 1).require_bytes(10**9, "Sorting", *remedy)
    expected = f"Sorting needs about 1.31 GB and the memory budget is 100 MB. {expected_ending}"
    assert raised.value.format_message(format_flag) == expected


@dataclass
class InterruptingCheckpointStore:
    """An in-memory store that raises `KeyboardInterrupt` after saving the checkpoint at ``interrupt_row_count``."""

    interrupt_row_count: int
    interval: float = 1e-9
    states: dict = field(default_factory=dict)

    def get(self, key):
        return self.states.get(key)

    def put(self, key, arrays):
        self.states[key] = {name: array.copy() for name, array in arrays.items()}
        if arrays["done"][0] == self.interrupt_row_count:
            raise KeyboardInterrupt


@pytest.fixture
def run_interrupted(monkeypatch):
    """A function that interrupts ``operation(executor)`` after 600 of 1,000 rows, resumes it and returns its result."""
    monkeypatch.setattr("bigface.execution.checkpoints._FIRST_STAGE_ROWS", 200)

    def interrupt_and_resume(operation):
        executor = replace(Executor.from_memory_limit(), checkpoints=InterruptingCheckpointStore(600))
        with pytest.raises(KeyboardInterrupt):
            operation(executor)
        executor.row_counter.row_count = 0
        result = operation(executor)
        assert executor.row_counter.row_count < 700
        return result

    return interrupt_and_resume


def test_pass_with_a_lambda_accumulator_factory_resumes(run_interrupted, tmp_path, small_files):
    X, y = make_blobs(1000, 100, 5)
    matrix = bf.FaceSet.from_arrays(X, y, tmp_path).to_lazy_matrix()

    def compute_weighted_sum(executor):
        return executor.reduce_blocks(
            matrix,
            lambda: SumAccumulator(lambda block, row_indices: row_indices @ block, (100,)),
            MemoryRequirement(),
            "Sum",
        ).total

    np.testing.assert_array_equal(run_interrupted(compute_weighted_sum), np.arange(1000) @ X)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_moment_pass_resumes_with_its_collected_rows(convert, run_interrupted, tmp_path, small_files):
    X, y = make_blobs(1000, 100, 5, dtype=np.float32)
    matrix = bf.FaceSet.from_arrays(convert(X), y, tmp_path).to_lazy_matrix()
    selected_indices = np.array([0, 199, 200, 777, 999])

    def run_moment_pass(executor):
        problem = LabeledMatrix.from_labels(matrix, EncodedLabels.from_values(y), executor)
        return gather_moments_and_rows(problem, selected_indices)

    moments, collected_rows = run_interrupted(run_moment_pass)
    np.testing.assert_array_equal(sparse.csr_array(collected_rows).toarray(), X[selected_indices])
    np.testing.assert_allclose(moments.compute_total_scatter(), 999 * np.cov(X.T), atol=1e-5)


def get_blas_thread_counts():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


def test_blas_thread_limits_may_exit_in_any_order():
    with threadpool_limits(2):
        first_limit = limit_blas_threads(1)
        second_limit = limit_blas_threads(1)
        first_limit.__enter__()
        second_limit.__enter__()
        first_limit.__exit__(None, None, None)
        assert get_blas_thread_counts() == {1}
        second_limit.__exit__(None, None, None)
        assert get_blas_thread_counts() == {2}


def test_concurrent_fits_agree_and_restore_the_blas_thread_count():
    X, y = make_blobs(3000, 400, 10)
    expected = bf.SRDA().fit(X, y).components_
    with threadpool_limits(2), ThreadPoolExecutor(6) as pool:
        for estimator in pool.map(lambda _: bf.SRDA().fit(X, y), range(12)):
            np.testing.assert_allclose(estimator.components_, expected, atol=1e-12)
        assert get_blas_thread_counts() == {2}


@pytest.mark.parametrize("create_rng", [np.random.RandomState, np.random.default_rng])
def test_landmark_selection_accepts_a_random_generator(create_rng):
    X, y = make_blobs(200, 10, 4)

    def select_landmarks(seed):
        return bf.KDA(n_landmarks=20, random_state=create_rng(seed)).fit(X, y).landmarks_

    landmarks = select_landmarks(1)
    assert np.array_equal(landmarks, select_landmarks(1))
    assert not np.array_equal(landmarks, select_landmarks(2))
