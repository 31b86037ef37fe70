"""Large stores under small memory budgets. These cases are long, so they run only when they are named."""

from functools import partial

from benchmarks.cases.fitting import make_bigface_contender
from benchmarks.commands import make_train_contender
from benchmarks.datasets import SyntheticDataset, evict_page_cache, write_face_sets
from benchmarks.harness import Case
from bigface.estimators.catalog import METHODS

FOUR_GIB = SyntheticDataset(2**20, (64, 64), 200)
THIRTY_GB = SyntheticDataset(7_500_000, (64, 64), 50)
THREE_GB = SyntheticDataset(750_000, (64, 64), 50)


def build_cold_fit_workload(dataset, class_name, **parameters):
    """Time a fit within 2 GB with a cold page cache, in seconds per million rows."""
    evict_dataset = partial(evict_page_cache, dataset.directory)
    build_workload = make_bigface_contender(dataset, class_name, evict_dataset, memory="2GB", **parameters)
    return build_workload()._replace(time_scale=1e6 / dataset.row_count)


def make_out_of_core_case(solver_title, class_name, **parameters):
    """Return a case that checks that the fit time scales linearly from `THREE_GB` to `THIRTY_GB`."""
    return Case(
        f"huge-{solver_title.lower()}",
        f"{solver_title} under 2 GB with a cold cache, in seconds a million rows: {THIRTY_GB}",
        partial(write_face_sets, THIRTY_GB, THREE_GB),
        {
            "bigface, 30.7 GB": partial(build_cold_fit_workload, THIRTY_GB, class_name, **parameters),
            "bigface, 3.07 GB": partial(build_cold_fit_workload, THREE_GB, class_name, **parameters),
        },
        speedups={"bigface, 3.07 GB": 0.8},
        max_peak_bytes=2e9,
        is_long=True,
    )


def make_all_methods_case(name, dataset):
    contenders = {
        f"bigface {method_name}": make_bigface_contender(dataset, class_name, memory="1GB")
        for method_name, (_, class_name) in METHODS.items()
    }
    title = f"Every method under 1 GB: {dataset}"
    return Case(name, title, dataset.write_face_set, contenders, max_peak_bytes=1e9, is_long=True)


CASES = [
    Case(
        "four-gib",
        f"bigface train --memory 1GB: {FOUR_GIB}",
        FOUR_GIB.write_face_set,
        {
            f"bigface {method}, {features}": make_train_contender(
                FOUR_GIB.store_path, "--memory", "1GB", "--method", method, "--features", features
            )
            for features in ("pixels", "gradients")
            for method in ("srda", "dlda-qr")
        },
        max_peak_bytes=1e9,
        is_long=True,
    ),
    make_all_methods_case("methods", SyntheticDataset(500_000, (32, 32), 10_000)),
    make_all_methods_case("methods-fifth", SyntheticDataset(100_000, (32, 32), 2_000)),
    make_out_of_core_case("normal", "SRDA", solver="normal"),
    make_out_of_core_case("LSQR", "SRDA", solver="lsqr"),
    make_out_of_core_case("DLDA-QR", "DLDAQR"),
]
