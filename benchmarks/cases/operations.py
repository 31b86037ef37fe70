"""Operations other than fitting: enrolling, ingesting, transforming, evaluating, saving and loading."""

import logging
from functools import partial

import numpy as np

import bigface as bf
from benchmarks import peers
from benchmarks.cases.fitting import ALPHA, TALL
from benchmarks.commands import OUTPUT_DIRECTORY, clear_output, run_cli
from benchmarks.datasets import SCRATCH_DIRECTORY, SyntheticDataset, get_jpeg_directory, write_face_sets, write_jpegs
from benchmarks.harness import Case, Workload

PIE_SIZED = SyntheticDataset(11_560, (32, 32), 68)
LARGE_GALLERY = SyntheticDataset(1_000_000, (128,), 50_000, "float32")
SMALL_GALLERY = SyntheticDataset(50_000, (128,), 2_500, "float32")


def prepare_galleries():
    clear_output()
    write_face_sets(LARGE_GALLERY, SMALL_GALLERY)


def build_enroll_workload(dataset, use_cli):
    """Time enrolling five rows of one identity: into a saved model if ``use_cli``, else into one in memory."""
    recognizer = bf.Recognizer("srda", match="nearest").fit(dataset.open_face_set())
    new_rows = dataset.generate_rows(np.zeros(5, int), 10**7)
    if not use_cli:
        return Workload(partial(recognizer.enroll, new_rows, -1))
    new_store_path = SCRATCH_DIRECTORY / "newcomer"
    bf.FaceSet.from_arrays(new_rows, [-1] * 5, new_store_path, overwrite=True)
    bf.save(recognizer, OUTPUT_DIRECTORY, overwrite=True)
    return Workload(partial(run_cli, "enroll", OUTPUT_DIRECTORY, new_store_path))


def make_enroll_case(name, interface_description, use_cli):
    """Return a case that checks that the enrollment time is nearly independent of the gallery size."""
    return Case(
        name,
        f"Enrolling one person {interface_description}, into a million rows and into 50,000",
        prepare_galleries,
        {
            "bigface, a million": partial(build_enroll_workload, LARGE_GALLERY, use_cli),
            "bigface, 50,000": partial(build_enroll_workload, SMALL_GALLERY, use_cli),
        },
        speedups={"bigface, 50,000": 2 / 3},
    )


def prepare_jpegs():
    write_jpegs(20_000)
    write_jpegs(200_000)


def build_ingest_workload(image_count):
    """Time ingesting ``image_count`` JPEGs, in seconds per 20,000 images."""
    logging.disable()  # The images repeat, and each group of duplicates would be logged.
    ingest_images = partial(bf.ingest, get_jpeg_directory(image_count), OUTPUT_DIRECTORY, size=64)
    return Workload(ingest_images, setup=clear_output, time_scale=20_000 / image_count)


def build_pillow_workload():
    from PIL import Image

    def load_images():
        paths = sorted(get_jpeg_directory(20_000).glob("*/*.jpg"))
        return np.stack([np.asarray(Image.open(path).convert("L").resize((64, 64))) for path in paths])

    return Workload(load_images)


def build_transform_workload():
    estimator = bf.SRDA(ALPHA).fit(TALL.open_face_set())
    X = TALL.open_zarr_array()[0][:]
    return Workload(partial(estimator.transform, X))


def build_sklearn_transform_workload():
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

    X, y = TALL.open_zarr_array()
    estimator = LinearDiscriminantAnalysis(solver="eigen").fit(X[:20_000].astype(float), y[:20_000])
    return Workload(partial(estimator.transform, X[:]))


def build_evaluate_workload(method):
    recognizer = bf.Recognizer(method, features="pixels")
    run_evaluation = partial(bf.evaluate, PIE_SIZED.open_face_set(), recognizer, train_per_person=30, repeats=3)
    return Workload(run_evaluation, lambda evaluation: {"accuracy": evaluation.mean["rank1"]})


def build_sklearn_evaluate_workload():
    from sklearn import metrics

    def run_evaluation():
        """Compute the ROC curve and the rank-1 accuracy of shrinkage LDA on three splits. Return the mean accuracy."""
        X, y = PIE_SIZED.open_zarr_array()
        X = peers.load_float32(X)
        accuracies = []
        for seed in range(3):
            order = np.random.default_rng(seed).permutation(len(y))
            rows_by_identity = order[np.argsort(y[order], kind="stable")].reshape(PIE_SIZED.identity_count, -1)
            gallery_indices = rows_by_identity[:, :30].ravel()
            probe_indices = rows_by_identity[:, 30:].ravel()
            embeddings = peers.fit_lda(X[gallery_indices], y[gallery_indices], "eigen", 0.1)(X)
            scores = metrics.pairwise.cosine_similarity(embeddings[probe_indices], embeddings[gallery_indices])
            metrics.roc_curve((y[probe_indices, None] == y[gallery_indices]).ravel(), scores.ravel())
            identity_scores = scores.reshape(len(probe_indices), PIE_SIZED.identity_count, 30).max(axis=2)
            accuracies.append(metrics.top_k_accuracy_score(y[probe_indices], identity_scores, k=1))
        return np.mean(accuracies)

    return Workload(run_evaluation, lambda accuracy: {"accuracy": accuracy})


def fit_large_recognizer():
    """Return a recognizer whose gallery has one embedding for each row of `TALL`."""
    return bf.Recognizer("srda", features="pixels", match="nearest").fit(TALL.open_face_set())


def build_save_workload():
    return Workload(partial(bf.save, fit_large_recognizer(), OUTPUT_DIRECTORY), setup=clear_output)


def build_load_workload():
    clear_output()
    bf.save(fit_large_recognizer(), OUTPUT_DIRECTORY)
    return Workload(partial(bf.load, OUTPUT_DIRECTORY))


CASES = [
    make_enroll_case("enrol", "in memory", use_cli=False),
    make_enroll_case("enrol-stored", "by the command", use_cli=True),
    Case(
        "ingest",
        "Ingest: 20,000 JPEGs of 250 x 250, to 64 x 64",
        prepare_jpegs,
        {
            "bigface": partial(build_ingest_workload, 20_000),
            "bigface, a tenth of 200,000": partial(build_ingest_workload, 200_000),
            "Pillow loop": build_pillow_workload,
        },
        default_speedup=2.5,
    ),
    Case(
        "transform",
        f"Transform in memory, to float64: {TALL}",
        TALL.write_all_formats,
        {"bigface": build_transform_workload, "LDA": build_sklearn_transform_workload},
        bottleneck=("float64", TALL.row_count * TALL.feature_count * 199),
    ),
    Case(
        "evaluate",
        f"Evaluate ranks and ROC on 3 splits: {PIE_SIZED}",
        PIE_SIZED.write_all_formats,
        {
            "bigface": partial(build_evaluate_workload, "auto"),
            "bigface srda": partial(build_evaluate_workload, "srda"),
            "scikit-learn": build_sklearn_evaluate_workload,
        },
    ),
    Case(
        "store",
        "A model with 200,000 x 199 embeddings",
        TALL.write_all_formats,
        {"bigface save": build_save_workload, "bigface load": build_load_workload},
    ),
]
