"""Error rates of bigface and other libraries on real faces. Run ``python -m benchmarks.accuracy DATA``.

The defaults were tuned on different splits from these.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import RidgeClassifierCV

import bigface as bf
from benchmarks.tables import print_header, print_number_row, print_row
from bigface.execution.labels import EncodedLabels
from bigface.photos.features.gradients import compute_gradient_features


class Column(NamedTuple):
    dataset_name: str
    train_count_per_identity: int
    max_error_percent: float | None


COLUMNS = [
    Column("pie.zip", 10, 4.0),
    Column("pie.zip", 30, 1.0),
    Column("pie.zip", 60, 0.6),
    Column("orl", 5, 1.0),
    Column("Yale_32x32.mat", 5, None),
]
MAX_LBPH_PROBE_COUNT = 500


def extract_pixels(images):
    """Return flat float32 pixels. ORL is downsampled by 2: covariances of 10,304 pixels take scikit-learn minutes."""
    if images[0].size > 5000:
        images = images.reshape(len(images), images.shape[1] // 2, 2, -1, 2).mean(axis=(2, 4))
    return images.reshape(len(images), -1).astype(np.float32) / 255


def extract_gradients(images):
    return compute_gradient_features(images).astype(np.float32) / 255


def classify_with_bigface(images, labels, probes, **parameters):
    return bf.Recognizer(false_accept=None, **parameters).fit(images, labels).predict(probes)


def classify_with_sklearn(model, extract_features, images, labels, probes):
    return model.fit(extract_features(images), labels).predict(extract_features(probes))


def classify_with_opencv(model_class, images, labels, probes):
    model = model_class.create()
    model.train(list(images), labels)
    return [model.predict(probe)[0] for probe in probes]


LDA = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.05)
RIDGE = RidgeClassifierCV(np.logspace(-2, 3, 11))
BIGFACE_CLASSIFIERS = {
    "bigface, default": classify_with_bigface,
    "bigface, pixels": partial(classify_with_bigface, features="pixels"),
}
PEER_CLASSIFIERS = {
    "shrinkage LDA, pixels": partial(classify_with_sklearn, LDA, extract_pixels),
    "shrinkage LDA, our features": partial(classify_with_sklearn, LDA, extract_gradients),
    "RidgeClassifierCV, pixels": partial(classify_with_sklearn, RIDGE, extract_pixels),
    "RidgeClassifierCV, our features": partial(classify_with_sklearn, RIDGE, extract_gradients),
    "OpenCV Fisherfaces": partial(classify_with_opencv, cv2.face.FisherFaceRecognizer),
    "OpenCV LBPH": partial(classify_with_opencv, cv2.face.LBPHFaceRecognizer),
}


def iter_splits(labels, train_count_per_identity, split_count):
    """Yield the training row indices and the shuffled probe indices of each split, as in `bigface.evaluate`."""
    for split_index in range(split_count):
        rng = np.random.default_rng([0, split_index])
        train_mask = labels.rank_within_class(rng.permutation(len(labels))) < train_count_per_identity
        yield np.flatnonzero(train_mask), rng.permutation(np.flatnonzero(~train_mask))


def measure_error(classify, images, labels, train_count_per_identity, split_count, max_probe_count):
    """Return the mean closed-set error of ``classify(images, labels, probes)`` over the splits, in percent."""
    error_rates = []
    for train_indices, probe_indices in iter_splits(labels, train_count_per_identity, split_count):
        probe_indices = probe_indices[:max_probe_count]
        predictions = classify(images[train_indices], labels.indices[train_indices], images[probe_indices])
        error_rates.append(np.mean(predictions != labels.indices[probe_indices]))
    return 100 * np.mean(error_rates)


def measure_open_set_rates(images, labels, trained_count, enrolled_count, split_count):
    """Return FPIR and TPIR at ``false_accept`` 5% and then at 1%, in percent, with shape (split_count, 4).

    The recognizer is trained on ``trained_count`` identities, and ``enrolled_count`` more are enrolled afterwards.
    The remaining identities provide the non-mated probes.
    """
    rates = []
    for split_index, (train_indices, probe_indices) in enumerate(iter_splits(labels, 30, split_count)):
        identity_ranks = np.random.default_rng([1, split_index]).permutation(len(labels.classes))[labels.indices]
        trained_mask = identity_ranks < trained_count
        mated_mask = identity_ranks < trained_count + enrolled_count
        fit_indices = train_indices[trained_mask[train_indices]]
        recognizer = bf.Recognizer().fit(images[fit_indices], labels.indices[fit_indices])
        if enrolled_count:
            enroll_indices = train_indices[(mated_mask & ~trained_mask)[train_indices]]
            recognizer.enroll(images[enroll_indices], labels.indices[enroll_indices])
        mated_indices = probe_indices[mated_mask[probe_indices]]
        for target_fpir in (0.05, 0.01):
            recognizer.set_params(false_accept=target_fpir)
            non_mated_results = recognizer.identify(images[~mated_mask], 1)
            mated_results = recognizer.identify(images[mated_indices], 1)
            fpir = np.mean([result.person is not None for result in non_mated_results])
            tpir = np.mean([result.person for result in mated_results] == labels.indices[mated_indices])
            rates += [fpir, tpir]
    return 100 * np.reshape(rates, (split_count, 4))


def load_datasets(data_directory):
    """Return the images and the encoded labels of each dataset in `COLUMNS`, by name."""
    datasets = {}
    with tempfile.TemporaryDirectory() as store_directory:
        for name in {column.dataset_name for column in COLUMNS}:
            faces = bf.ingest(data_directory / name, Path(store_directory, name))
            datasets[name] = (faces.images.compute(), EncodedLabels.from_values(faces.labels))
    return datasets


def print_error_rows(classifiers, datasets, pie_split_count):
    """Print one row per classifier. The small datasets get five times ``pie_split_count`` splits."""
    for classifier_name, classify in classifiers.items():
        max_probe_count = MAX_LBPH_PROBE_COUNT if "LBPH" in classifier_name else None
        errors = []
        for dataset_name, train_count, _ in COLUMNS:
            images, labels = datasets[dataset_name]
            split_count = pie_split_count if "pie" in dataset_name else 5 * pie_split_count
            errors.append(measure_error(classify, images, labels, train_count, split_count, max_probe_count))
        print_number_row(classifier_name, *errors, decimals=2)


def print_open_set_rows(images, labels, split_count):
    for trained_count, enrolled_count in ((45, 0), (22, 23)):
        rates = measure_open_set_rates(images, labels, trained_count, enrolled_count, split_count)
        cells = [f"{column.mean():.1f} ({column.min():.1f} to {column.max():.1f})" for column in rates.T]
        print_row(f"{trained_count} trained, {enrolled_count} enrolled, 23 strangers", *cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--splits", type=int, default=10, help="Splits of PIE. Small datasets get five times as many.")
    parser.add_argument("--peer-splits", type=int, default=1, help="The same as --splits, for other libraries.")
    arguments = parser.parse_args()
    datasets = load_datasets(arguments.data)

    print_header("Error, %", *(f"{column.dataset_name}, {column.train_count_per_identity}" for column in COLUMNS))
    print_row("Target", *(column.max_error_percent or "" for column in COLUMNS))
    if arguments.splits:
        print_error_rows(BIGFACE_CLASSIFIERS, datasets, arguments.splits)
    if arguments.peer_splits:
        print_error_rows(PEER_CLASSIFIERS, datasets, arguments.peer_splits)

    print()
    print_header("PIE, 30 a person, %", "Admitted at 5%", "Named at 5%", "Admitted at 1%", "Named at 1%")
    if arguments.splits:
        images, labels = datasets["pie.zip"]
        print_open_set_rows(images, labels, arguments.splits)


if __name__ == "__main__":
    main()
