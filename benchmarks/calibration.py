"""FPIR and TPIR of the default threshold, over galleries of many sizes and shapes.

Run ``python -m benchmarks.calibration DATA [--lfw DIRECTORY] [DATASET...]``. Seeds 0 and 1 were used to develop the
rule. Features are extracted once for each dataset, and every gallery is then trained as `Recognizer.fit` would.
"""

import argparse
import tempfile
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.face_sets import FaceSetCache
from benchmarks.tables import print_row
from bigface.execution.executor import Executor
from bigface.execution.labels import EncodedLabels
from bigface.execution.lazy_matrix import as_lazy_matrix
from bigface.linalg.norms import normalize_rows
from bigface.recognition.feature_dataset import FeatureDataset
from bigface.recognition.options import RecognizerOptions
from bigface.recognition.training.trainer import fit_model

TARGET_FPIR = 0.01
IDENTITY_COUNTS = (1, 2, 3, 5, 10, 25, 100, 1000)
IMAGE_COUNTS = (1, 2, 5, 20, 50)
# The image count of the dominant identity, the number of other identities, and the image count of each of those.
IMBALANCED_SHAPES = ((9, 9, 1), (9, 3, 1), (19, 1, 1), (38, 2, 1), (50, 25, 2), (150, 30, 1), (200, 3, 5))
MATED_PROBES_PER_IDENTITY = 10
MAX_NON_MATED_PROBES = 1000
MIN_NON_MATED_IDENTITIES = 15

# Dimension, decay exponent of the spectrum, norm of the mean, within-identity deviation, and deviation of the log norm.
SYNTHETIC_MODELS = {
    "isotropic": (128, 0.0, 0.0, 0.7, 0.0),
    "wide": (512, 0.6, 0.3, 0.8, 0.2),
    "anisotropic": (128, 1.0, 0.3, 0.6, 0.1),
    "offset": (128, 1.0, 2.0, 0.6, 0.05),
}
FULL_LFW_DATASETS = ("lfw", "lfw-plain")
DATASET_NAMES = (*FULL_LFW_DATASETS, "profiles", "pie-detected", "orl", "pie", *SYNTHETIC_MODELS)


class Split(NamedTuple):
    """The row indices of a gallery, of its mated probes and of its non-mated probes."""

    gallery_indices: np.ndarray
    mated_indices: np.ndarray
    non_mated_indices: np.ndarray

    @property
    def probe_indices(self):
        return np.append(self.mated_indices, self.non_mated_indices)


@dataclass(frozen=True)
class Dataset:
    samples: FeatureDataset
    labels: EncodedLabels
    descriptors: np.ndarray | None = None
    """The vectors for the cosine baseline, of shape (n_rows, dimension). None for crops without a network."""

    def draw_split(self, image_counts, rng):
        """Return a random split with one identity for each of ``image_counts``, or None if there is too little data."""
        class_sizes = self.labels.count_rows_per_class()
        label_indices = self.labels.indices
        enrolled_counts = np.zeros(len(class_sizes), int)
        distinct_counts, identity_counts = np.unique(image_counts, return_counts=True)
        for image_count, identity_count in zip(distinct_counts[::-1], identity_counts[::-1], strict=True):
            eligible_indices = np.flatnonzero((class_sizes > image_count) & (enrolled_counts == 0))
            if len(eligible_indices) < identity_count:
                return None
            enrolled_counts[rng.choice(eligible_indices, identity_count, replace=False)] = image_count
        non_mated_count = np.count_nonzero(enrolled_counts == 0)
        if non_mated_count < MIN_NON_MATED_IDENTITIES:
            return None
        ranks = self.labels.rank_within_class(rng.permutation(len(label_indices)))
        rank_limits = enrolled_counts[label_indices]
        mated_mask = (rank_limits > 0) & (ranks >= rank_limits) & (ranks < rank_limits + MATED_PROBES_PER_IDENTITY)
        non_mated_indices = np.flatnonzero((rank_limits == 0) & (ranks <= MAX_NON_MATED_PROBES // non_mated_count))
        non_mated_indices = np.sort(rng.permutation(non_mated_indices)[:MAX_NON_MATED_PROBES])
        return Split(np.flatnonzero(ranks < rank_limits), np.flatnonzero(mated_mask), non_mated_indices)


def generate_embeddings(model_name, seed):
    """Return a dataset of synthetic embeddings, whose identities form clusters as those of similar appearance do."""
    dimension, decay, mean_norm, within_deviation, norm_deviation = SYNTHETIC_MODELS[model_name]
    rng = np.random.default_rng([seed, dimension])
    spectrum = (np.arange(dimension) + 4.0) ** -decay
    rotation, _ = np.linalg.qr(rng.normal(size=(dimension, dimension)))
    mixing_matrix = (np.sqrt(spectrum / spectrum.sum())[:, None] * rotation).astype(np.float32)

    class_sizes = np.repeat([210, 55, 2], [20, 1000, 1480])
    identity_count = len(class_sizes)
    label_indices = np.repeat(np.arange(identity_count), class_sizes)
    row_count = len(label_indices)
    centers = rng.normal(size=(identity_count, dimension))
    cluster_centers = rng.normal(size=(6, dimension))
    centers += 0.25 * decay * cluster_centers[np.arange(identity_count) % 6]

    deviations = within_deviation * rng.lognormal(0, 0.2, (row_count, 1))
    vectors = centers[label_indices] + deviations * rng.standard_normal((row_count, dimension), np.float32)
    vectors = normalize_rows(vectors.astype(np.float32) @ mixing_matrix) + mean_norm * rotation[-1]
    vectors = (20 * normalize_rows(vectors) * rng.lognormal(0, norm_deviation, (row_count, 1))).astype(np.float32)
    return Dataset(FeatureDataset.from_input(vectors), EncodedLabels.from_values(label_indices), vectors)


def load_crops(faces, feature_names):
    """Return a dataset of the crops in ``faces``, with the features ``feature_names`` precomputed."""
    samples = FeatureDataset.from_input(faces.images.compute())
    executor = Executor.from_memory_limit()
    features = {name: as_lazy_matrix(executor.load_array(samples.get_features(name), name)) for name in feature_names}
    return Dataset(replace(samples, precomputed_features=features), EncodedLabels.from_values(faces.labels))


def load_dataset(name, face_sets, seed):
    """Return the dataset ``name``, one of `DATASET_NAMES`. Only the synthetic ones depend on ``seed``."""
    if name in SYNTHETIC_MODELS:
        return generate_embeddings(name, seed)
    if name == "orl":
        return load_crops(face_sets.load_face_set("orl"), ("gradients", "shadows"))
    if name == "pie":
        return load_crops(face_sets.load_face_set("pie.zip"), ("gradients",))
    source_name = {"profiles": "profiles.zip", "pie-detected": "pie.zip"}.get(name, "lfw")
    faces = face_sets.load_face_set(source_name, "detect")
    descriptors = faces.descriptors.compute()
    if name == "lfw-plain":
        samples = FeatureDataset.from_input(descriptors)
    else:
        samples = FeatureDataset.from_detections(faces.reader, None, descriptors)
    return Dataset(samples, EncodedLabels.from_values(faces.labels), descriptors)


def compute_tpir(true_labels, predicted_labels, accepted_mask):
    """Return the fraction of mated probes that are correct and accepted, with equal weight for each identity."""
    weights = 1 / np.bincount(true_labels)[true_labels]
    return np.average((predicted_labels == true_labels) & accepted_mask, weights=weights)


def compute_oracle_tpir(dataset, split):
    """Return the TPIR of cosine matching, at the threshold that gives exactly `TARGET_FPIR` on the split's probes.

    This is the better of nearest-centroid and nearest-image matching.
    """
    label_indices = dataset.labels.indices
    gallery_indices = split.gallery_indices[np.argsort(label_indices[split.gallery_indices], kind="stable")]
    identities, start_indices = np.unique(label_indices[gallery_indices], return_index=True)
    gallery = normalize_rows(dataset.descriptors[gallery_indices])
    probes = normalize_rows(dataset.descriptors[split.probe_indices])
    centroids = normalize_rows(np.add.reduceat(gallery, start_indices))
    score_matrices = [probes @ centroids.T]
    if len(identities) < len(gallery) <= 5000:
        score_matrices.append(np.maximum.reduceat(probes @ gallery.T, start_indices, axis=1))
    tpirs = []
    for scores in score_matrices:
        mated_scores, non_mated_scores = np.split(scores, [len(split.mated_indices)])
        threshold = np.quantile(non_mated_scores.max(axis=1), 1 - TARGET_FPIR)
        accepted_mask = mated_scores.max(axis=1) > threshold
        predicted_labels = identities[mated_scores.argmax(axis=1)]
        tpirs.append(compute_tpir(label_indices[split.mated_indices], predicted_labels, accepted_mask))
    return max(tpirs)


def measure_split(dataset, split, options, executor):
    """Train on the gallery of ``split``. Return FPIR, TPIR, and the oracle TPIR or NaN if there are no descriptors."""
    label_indices = dataset.labels.indices
    gallery = dataset.samples.take_rows(split.gallery_indices)
    gallery_labels = EncodedLabels.from_values(label_indices[split.gallery_indices])
    matcher = fit_model(options, gallery, gallery_labels, executor).matcher
    predicted_labels, scores = matcher.predict_best(dataset.samples.take_rows(split.probe_indices), executor)
    accepted_mask = scores > matcher.get_threshold(options)
    mated_count = len(split.mated_indices)
    fpir = accepted_mask[mated_count:].mean()
    tpir = compute_tpir(label_indices[split.mated_indices], predicted_labels[:mated_count], accepted_mask[:mated_count])
    oracle_tpir = np.nan if dataset.descriptors is None else compute_oracle_tpir(dataset, split)
    return fpir, tpir, oracle_tpir


def measure_cell(dataset, image_counts, arguments):
    """Return the table cell for galleries with ``image_counts`` images per identity, or "" if they are too large."""
    if len(image_counts) == 1 and "network" not in dataset.samples.precomputed_features:
        return "refused"
    if sum(image_counts) > arguments.max_images:
        return ""
    options = RecognizerOptions(TARGET_FPIR, method=arguments.method)
    executor = Executor.from_memory_limit()
    rates = []
    for repetition in range(arguments.galleries):
        rng = np.random.default_rng([arguments.seed, repetition, len(image_counts), sum(image_counts)])
        split = dataset.draw_split(image_counts, rng)
        if split is None:
            return ""
        rates.append(measure_split(dataset, split, options, executor))
    fpir, tpir, oracle_tpir = 100 * np.mean(rates, axis=0)
    if np.isnan(oracle_tpir):
        return f"{fpir:.1f} / {tpir:.1f}"
    return f"{fpir:.1f} / {tpir:.1f} ({tpir - oracle_tpir:+.1f})"


def print_balanced_table(dataset, arguments):
    print_row("Identities", *(f"{image_count} each" for image_count in arguments.images))
    print_row(*["--:"] * (1 + len(arguments.images)))
    for identity_count in arguments.identities:
        cells = [measure_cell(dataset, [image_count] * identity_count, arguments) for image_count in arguments.images]
        if any(cells):
            print_row(f"{identity_count:,}", *cells)


def print_imbalanced_table(dataset, arguments):
    headings = []
    cells = []
    for dominant_count, identity_count, image_count in IMBALANCED_SHAPES:
        headings.append(f"{dominant_count} + {identity_count} x {image_count}")
        cells.append(measure_cell(dataset, [dominant_count] + [image_count] * identity_count, arguments))
    print_row(*headings)
    print_row(*["--:"] * len(headings))
    print_row(*cells)


def parse_arguments(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("datasets", nargs="*", help=", ".join(DATASET_NAMES))
    parser.add_argument("--lfw", type=Path, help="The directory of the full LFW dataset, for lfw and lfw-plain.")
    parser.add_argument("--stores", type=Path, help="Keep the face sets in this directory, for reuse by later runs.")
    parser.add_argument("--method", default="auto")
    parser.add_argument("--identities", type=int, nargs="+", default=IDENTITY_COUNTS)
    parser.add_argument("--images", type=int, nargs="+", default=IMAGE_COUNTS)
    parser.add_argument("--max-images", type=int, default=50_000, help="Skip galleries with more images than this.")
    parser.add_argument("--galleries", type=int, default=20)
    parser.add_argument("--seed", type=int, default=2)
    return parser.parse_intermixed_args(argv)


def main(argv=None):
    arguments = parse_arguments(argv)
    warnings.simplefilter("ignore", UserWarning)
    default_names = [name for name in DATASET_NAMES if arguments.lfw or name not in FULL_LFW_DATASETS]
    with tempfile.TemporaryDirectory() as temporary_directory:
        face_sets = FaceSetCache(arguments.data, arguments.lfw, arguments.stores or Path(temporary_directory))
        for name in arguments.datasets or default_names:
            dataset = load_dataset(name, face_sets, arguments.seed)
            print(f"\n{name}: FPIR / TPIR (less that of plain cosine in hindsight), %\n")
            print_balanced_table(dataset, arguments)
            print()
            print_imbalanced_table(dataset, arguments)


if __name__ == "__main__":
    main()
