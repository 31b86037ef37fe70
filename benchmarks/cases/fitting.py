"""Fitting the estimators on stored data of every shape, and on sparse matrices."""

from functools import partial

import numpy as np

import bigface as bf
from benchmarks import peers
from benchmarks.datasets import SyntheticDataset, generate_uniform_sparse, generate_zipf_counts
from benchmarks.harness import Case, Workload

TALL = SyntheticDataset(200_000, (32, 32), 200)
EMBEDDINGS = SyntheticDataset(200_000, (512,), 200, "float32")
SMALL = SyntheticDataset(200, (112, 92), 40)
WIDE = SyntheticDataset(50_000, (112, 92), 100)
WIDER = SyntheticDataset(5_000, (250, 250), 100)
KERNEL = SyntheticDataset(100_000, (32, 32), 200)
ALPHA = 1e6


def make_bigface_contender(dataset, class_name, setup=lambda: None, open_faces=None, **parameters):
    """Return a contender that opens ``dataset``, or calls ``open_faces``, and fits the estimator ``class_name``."""
    open_faces = open_faces or dataset.open_face_set

    def build_workload():
        estimator = getattr(bf, class_name)(**parameters)

        def compute_metrics(_output):
            return {
                "passes": estimator.n_passes_,
                "accuracy": dataset.compute_accuracy(estimator.transform),
                "note": estimator.solver_,
            }

        return Workload(lambda: estimator.fit(open_faces()), compute_metrics, setup)

    return build_workload


def make_peer_contender(dataset, fit_peer, *parameters, setup=lambda: None):
    """Return a contender that opens ``dataset`` and calls ``fit_peer``, a function of `benchmarks.peers`, on it."""

    def compute_metrics(transform):
        return {"accuracy": dataset.compute_accuracy(transform)} if transform else {}

    def build_workload():
        # Import the libraries in advance, because import time is excluded for every contender.
        import dask.array  # noqa: F401
        import sklearn.decomposition
        import sklearn.discriminant_analysis
        import sklearn.linear_model  # noqa: F401
        import zarr  # noqa: F401

        return Workload(lambda: fit_peer(*dataset.open_zarr_array(), *parameters), compute_metrics, setup)

    return build_workload


def make_ridge_peers(dataset, alpha):
    """Return the peers of SRDA on tall data, by name."""
    return {
        "Dask script": make_peer_contender(dataset, peers.fit_dask_srda, alpha),
        "RidgeClassifier": make_peer_contender(dataset, peers.fit_ridge_classifier, alpha),
        "LDA eigen": make_peer_contender(dataset, peers.fit_lda, "eigen"),
        "LDA lsqr": make_peer_contender(dataset, peers.fit_lda, "lsqr"),
    }


def build_scipy_lsqr_workload(load_data, alpha, response_count, timed_response_count):
    """Time SciPy's LSQR on ``timed_response_count`` responses, and extrapolate to ``response_count``.

    An untimed search first finds the loosest tolerance that gives the fitted values a relative error below 1e-3.
    """
    X, y = load_data()
    mean = np.asarray(X.mean(axis=0)).ravel()

    def compute_fitted_values(tolerance):
        weights, _ = peers.solve_scipy_lsqr(X, y, alpha, 1, tolerance)
        return X @ weights.astype(X.dtype) - mean @ weights

    def is_accurate(tolerance):
        return np.linalg.norm(compute_fitted_values(tolerance) - exact_values) < 1e-3 * np.linalg.norm(exact_values)

    def compute_metrics(solution):
        _, pass_count = solution
        return {
            "passes": pass_count * response_count // timed_response_count,
            "note": f"{timed_response_count} of {response_count} columns timed, in memory",
        }

    exact_values = compute_fitted_values(1e-8)
    tolerance = next(filter(is_accurate, 10.0 ** -np.arange(2, 8, 0.5)))
    solve_responses = partial(peers.solve_scipy_lsqr, X, y, alpha, timed_response_count, tolerance)
    return Workload(solve_responses, compute_metrics, time_scale=response_count / timed_response_count)


def count_gram_operations(dataset):
    """Return the `Case.bottleneck` of the smaller symmetric Gram matrix: the dtype and the multiply-add count."""
    gram_size = min(dataset.row_count, dataset.feature_count)
    return dataset.dtype, dataset.row_count * dataset.feature_count * gram_size / 2


def make_fit_case(name, method_title, dataset, contenders, **targets):
    return Case(name, f"{method_title}: {dataset}", dataset.write_all_formats, contenders, **targets)


def make_tall_srda_case(name, dataset):
    return make_fit_case(
        name,
        "SRDA",
        dataset,
        {"bigface": make_bigface_contender(dataset, "SRDA", alpha=ALPHA), **make_ridge_peers(dataset, ALPHA)},
        speedups={"Dask script": 3, "RidgeClassifier": 7},
        default_speedup=12,
        bottleneck=count_gram_operations(dataset),
    )


def make_wide_srda_case(name, dataset, direct_solver):
    """Return a case that also requires solver="auto" to be within 20% of ``direct_solver`` and of LSQR."""
    alpha = 70.0 * dataset.row_count  # This is approximately the value that alpha="auto" selects.

    def load_data():
        X, y = dataset.open_zarr_array()
        return peers.load_float32(X), y

    contenders = {
        f"bigface {solver}": make_bigface_contender(dataset, "SRDA", alpha=alpha, solver=solver)
        for solver in ("auto", direct_solver, "lsqr")
    }
    contenders["RidgeClassifier"] = make_peer_contender(dataset, peers.fit_ridge_classifier, alpha)
    contenders["SciPy lsqr"] = partial(build_scipy_lsqr_workload, load_data, alpha, dataset.identity_count - 1, 2)
    speedups = {"SciPy lsqr": 5, f"bigface {direct_solver}": 1 / 1.2, "bigface lsqr": 1 / 1.2}
    return make_fit_case(
        name, "SRDA", dataset, contenders, speedups=speedups, bottleneck=count_gram_operations(dataset)
    )


def make_dlda_qr_case(name, dataset):
    contenders = {
        "bigface": make_bigface_contender(dataset, "DLDAQR"),
        "Dask tsqr": make_peer_contender(dataset, peers.fit_dask_tsqr_dlda),
    }
    return make_fit_case(name, "DLDA/QR", dataset, contenders)


def make_many_classes_case(name, dataset):
    """Return a case with too many classes for any peer. The baseline is one in-memory Gram matrix."""

    def build_gram_workload():
        X, _ = dataset.open_zarr_array()
        matrix = X[:].astype(float)
        return Workload(lambda: matrix.T @ matrix)

    contenders = {
        "bigface": make_bigface_contender(dataset, "SRDA"),
        "bigface DLDA/QR": make_bigface_contender(dataset, "DLDAQR"),
        "floor: one float64 Gram": build_gram_workload,
    }
    speedups = {"floor: one float64 Gram": 0.1}
    return make_fit_case(name, "SRDA", dataset, contenders, speedups=speedups, max_peak_bytes=1.2e9)


def make_sparse_case(name, data_description, load_data, timed_response_count, **targets):
    """Return a case on the in-memory sparse matrix and the 20 classes that ``load_data`` returns."""

    def compute_metrics(estimator):
        return {"passes": estimator.n_passes_, "note": estimator.solver_}

    def build_srda_workload():
        return Workload(partial(bf.SRDA(1.0).fit, *load_data()), compute_metrics)

    def build_ridge_workload():
        from sklearn.linear_model import RidgeClassifier

        return Workload(partial(RidgeClassifier(1.0, solver="sparse_cg", tol=1e-3).fit, *load_data()))

    contenders = {
        "bigface": build_srda_workload,
        "RidgeClassifier": build_ridge_workload,
        "SciPy lsqr": partial(build_scipy_lsqr_workload, load_data, 1.0, 19, timed_response_count),
    }
    return Case(name, f"Sparse SRDA, 20 people: {data_description}", lambda: None, contenders, **targets)


def make_small_case(class_name, peer_contenders, **parameters):
    """Return a case on `SMALL`, where the estimator ``class_name`` must be no slower than ``peer_contenders``."""
    contenders = {"bigface": make_bigface_contender(SMALL, class_name, **parameters), **peer_contenders}
    return make_fit_case(f"small-{class_name.lower()}", class_name, SMALL, contenders, default_speedup=1)


CASES = [
    make_tall_srda_case("tall", TALL),
    make_tall_srda_case("tall-odd", SyntheticDataset(230_000, (36, 32), 170)),
    make_fit_case(
        "embeddings",
        "SRDA",
        EMBEDDINGS,
        {"bigface": make_bigface_contender(EMBEDDINGS, "SRDA", alpha=100.0), **make_ridge_peers(EMBEDDINGS, 100.0)},
        speedups={"Dask script": 1},
        bottleneck=count_gram_operations(EMBEDDINGS),
    ),
    make_wide_srda_case("wide", WIDE, "normal"),
    make_wide_srda_case("wider", WIDER, "dual"),
    make_dlda_qr_case("dlda-qr", TALL),
    make_dlda_qr_case("dlda-qr-wide", WIDE),
    make_dlda_qr_case("dlda-qr-wider", WIDER),
    make_many_classes_case("crowd", SyntheticDataset(200_000, (256,), 50_000)),
    make_many_classes_case("crowd-float", SyntheticDataset(200_000, (256,), 50_000, "float32")),
    make_many_classes_case("larger-crowd", SyntheticDataset(400_000, (256,), 100_000)),
    make_sparse_case(
        "sparse",
        "100,000 x 40,000 Zipf counts, 11 million entries",
        partial(generate_zipf_counts, 100_000),
        timed_response_count=1,
    ),
    make_sparse_case(
        "small-sparse",
        "10,000 x 40,000 Zipf counts",
        partial(generate_zipf_counts, 10_000),
        timed_response_count=19,
        default_speedup=1,
    ),
    make_sparse_case(
        "small-sparse-even",
        "10,000 x 40,000, a million entries spread evenly",
        generate_uniform_sparse,
        timed_response_count=19,
        default_speedup=1,
        max_peak_bytes=1e9,
    ),
    make_fit_case(
        "eigenfaces",
        "Eigenfaces, 100 components",
        TALL,
        {
            "bigface": make_bigface_contender(TALL, "Eigenfaces", n_components=100),
            "PCA covariance": make_peer_contender(TALL, peers.fit_pca, 100, "covariance_eigh"),
            "dask-ml PCA": make_peer_contender(TALL, peers.fit_dask_ml_pca, 100),
        },
        bottleneck=count_gram_operations(TALL),
    ),
    make_fit_case(
        "fisherfaces",
        "Fisherfaces, after 400 components",
        TALL,
        {
            "bigface": make_bigface_contender(TALL, "Fisherfaces", n_pca=400),
            "PCA then LDA": make_peer_contender(TALL, peers.fit_pca_then_lda, 400, "covariance_eigh"),
        },
        bottleneck=count_gram_operations(TALL),
    ),
    make_fit_case(
        "rda",
        "RDA",
        TALL,
        {
            "bigface": make_bigface_contender(TALL, "RDA"),
            "shrinkage LDA": make_peer_contender(TALL, peers.fit_lda, "eigen", 0.1),
        },
        bottleneck=count_gram_operations(TALL),
    ),
    make_fit_case(
        "kpca",
        "KPCA, 100 components of 2,048 landmarks",
        KERNEL,
        {
            "bigface": make_bigface_contender(KERNEL, "KPCA", n_components=100),
            "Nystroem then PCA": make_peer_contender(KERNEL, peers.fit_nystroem_then_pca, 100, 2048),
        },
    ),
    make_small_case(
        "SRDA", {"RidgeClassifier": make_peer_contender(SMALL, peers.fit_ridge_classifier, 1e4)}, alpha=1e4
    ),
    make_small_case(
        "Eigenfaces",
        {
            "PCA randomized": make_peer_contender(SMALL, peers.fit_pca, 50, "randomized"),
            "OpenCV": make_peer_contender(SMALL, peers.fit_opencv_pca, 50),
        },
        n_components=50,
    ),
    make_small_case(
        "Fisherfaces",
        {
            "PCA then LDA": make_peer_contender(SMALL, peers.fit_pca_then_lda, 53, "randomized"),
            "OpenCV": make_peer_contender(SMALL, peers.fit_opencv_fisherfaces),
        },
    ),
    # Shrinkage LDA would need a 10,304 x 10,304 eigendecomposition, so the peer is unregularized LDA.
    make_small_case("RDA", {"LDA svd": make_peer_contender(SMALL, peers.fit_lda, "svd")}),
    make_small_case("KPCA", {"KernelPCA": make_peer_contender(SMALL, peers.fit_kernel_pca, 50)}, n_components=50),
]
