"""Up to millions of identities: searching their gallery, and training on them within 1 GB of memory."""

from functools import partial

import numpy as np

import bigface as bf
from benchmarks.commands import OUTPUT_DIRECTORY, clear_output, run_cli
from benchmarks.datasets import SyntheticDataset, evict_page_cache, write_face_sets
from benchmarks.harness import BACKGROUND_SERVICES, Case, Workload, start_local_cluster
from bigface.cli import main
from bigface.linalg.threads import create_thread_pool

# A single probe is searched this many times per run, to amortize the processor's wake-up latency.
_SINGLE_PROBE_REPEAT_COUNT = 20


def generate_search_data(gallery_size, probe_count):
    """Return a gallery and probes of 128-dimensional standard normal vectors."""
    rng = np.random.default_rng(0)
    gallery = rng.standard_normal((gallery_size, 128), np.float32)
    probes = rng.standard_normal((probe_count, 128), np.float32)
    return gallery, probes


def build_search_workload(search, gallery, probes, get_row_indices):
    """Time ``search(probes)``. ``get_row_indices`` maps its result to the top 5 gallery rows of each probe."""

    def compute_metrics(search_results):
        """Return the fraction of the first ten probes' neighbors that agree with a float64 exhaustive search."""
        from scipy.spatial.distance import cdist

        distances = np.hstack([cdist(probes[:10], block) for block in np.array_split(gallery, 20)])
        expected_indices = np.argsort(distances)[:, :5]
        actual_indices = np.asarray(get_row_indices(search_results[-1]))[:10]
        return {"accuracy": float(np.mean(expected_indices == actual_indices))}

    repeat_count = _SINGLE_PROBE_REPEAT_COUNT if len(probes) == 1 else 1
    search(probes[:1])  # Build any lazy index before the timing starts.
    return Workload(lambda: [search(probes) for _ in range(repeat_count)], compute_metrics, time_scale=1 / repeat_count)


def build_identify_workload(gallery_size, probe_count):
    """Search with a recognizer that labels each row by its index, so the top 5 identities are the top 5 rows."""

    def get_row_indices(identifications):
        return [[match.person for match in identification.matches] for identification in identifications[:10]]

    gallery, probes = generate_search_data(gallery_size, probe_count)
    recognizer = bf.Recognizer("none", metric="euclidean", match="nearest", false_accept=None, memory="8GB")
    recognizer.fit(gallery, np.arange(gallery_size))
    return build_search_workload(partial(recognizer.identify, top=5), gallery, probes, get_row_indices)


def build_faiss_workload(gallery_size, probe_count, split_probes):
    """Search a flat faiss index. With ``split_probes``, each core searches part of the probes on one thread."""
    import faiss

    gallery, probes = generate_search_data(gallery_size, probe_count)
    index = faiss.IndexFlatL2(128)
    index.add(gallery)
    core_count = faiss.omp_get_max_threads()
    # By default faiss uses matrix multiplication only for very large batches, and is several times slower below that.
    faiss.cvar.distance_compute_blas_threshold = 20 * 128

    def search_index(queries):
        return index.search(queries, 5)[1]

    def search_single_threaded(queries):
        faiss.omp_set_num_threads(1)
        return search_index(queries)

    def search_in_batches(queries):
        batches = np.array_split(queries, min(core_count, len(queries)))
        with create_thread_pool(core_count) as pool:
            return np.concatenate(list(pool.map(search_single_threaded, batches)))

    return build_search_workload(search_in_batches if split_probes else search_index, gallery, probes, list)


def make_search_case(gallery_size, probe_count):
    faiss_contender = partial(build_faiss_workload, gallery_size, probe_count)
    contenders = {
        "bigface": partial(build_identify_workload, gallery_size, probe_count),
        "faiss flat": partial(faiss_contender, split_probes=False),
    }
    if probe_count > 1:
        contenders["faiss flat, probes shared among threads"] = partial(faiss_contender, split_probes=True)
    return Case(
        f"search-{probe_count}-in-{gallery_size}",
        f"Top 5 of {probe_count:,} in {gallery_size:,} x 128",
        lambda: None,
        contenders,
        is_long=gallery_size * probe_count > 1e9,
    )


def build_train_workload(dataset, use_cluster=False):
    """Time ``bigface train --memory 1GB`` with a cold page cache, in seconds per million rows."""

    def reset_output_and_cache():
        clear_output()
        evict_page_cache(dataset.directory)

    arguments = ["train", str(dataset.store_path), str(OUTPUT_DIRECTORY), "--memory", "1GB"]
    if use_cluster:
        # The workers outlive the measurement, so the peak memory is that of the driver, including the scheduler.
        BACKGROUND_SERVICES.enter_context(start_local_cluster(2))
        run_training = partial(main, arguments)
    else:
        run_training = partial(run_cli, *arguments)
    return Workload(run_training, setup=reset_output_and_cache, time_scale=1e6 / dataset.row_count)


def make_training_case(name, row_count, sample_shape, identity_count, dtype):
    """Return a case that checks that training scales linearly from a tenth of the data, within 1 GB."""
    full_dataset = SyntheticDataset(row_count, sample_shape, identity_count, dtype)
    tenth_dataset = SyntheticDataset(row_count // 10, sample_shape, identity_count // 10, dtype)
    return Case(
        name,
        f"bigface train --memory 1GB with a cold cache, in seconds a million rows: {full_dataset}",
        partial(write_face_sets, full_dataset, tenth_dataset),
        {
            "bigface": partial(build_train_workload, full_dataset),
            "bigface, a tenth": partial(build_train_workload, tenth_dataset),
            "bigface, two workers": partial(build_train_workload, full_dataset, use_cluster=True),
            "bigface, two workers, a tenth": partial(build_train_workload, tenth_dataset, use_cluster=True),
        },
        speedups={"bigface, a tenth": 0.8},
        max_peak_bytes=1e9,
        is_long=True,
    )


CASES = [
    *(
        make_search_case(gallery_size, probe_count)
        for gallery_size in (200_000, 2_000_000)
        for probe_count in (1, 200, 5_000)
    ),
    make_training_case("millions-of-photos", 42_000_000, (128,), 2_000_000, "float32"),
    make_training_case("millions-of-people", 4_000_000, (512,), 2_000_000, "float32"),
    make_training_case("crowd-of-images", 600_000, (32, 32), 200_000, "uint8"),
]
