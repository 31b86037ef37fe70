"""Auditing synthetic embeddings with label noise, against cleanlab and scikit-learn's nearest neighbor search."""

from dataclasses import dataclass
from functools import partial

import numpy as np

import bigface as bf
from benchmarks.datasets import SCRATCH_DIRECTORY
from benchmarks.harness import Case, Workload

_DIMENSION = 128
_ROWS_PER_IDENTITY = 20


@dataclass(frozen=True)
class NoisyDataset:
    """Shuffled embeddings with a mated cosine of 0.65. 2% of rows are mislabeled; 1% of identities have two labels."""

    row_count: int

    def __str__(self):
        return (
            f"{self.row_count:,} x {_DIMENSION} synthetic embeddings of {self.identity_count:,} people, 2% mislabelled"
        )

    @property
    def identity_count(self):
        return self.row_count // _ROWS_PER_IDENTITY

    @property
    def split_identity_count(self):
        """The number of identities with a second label, which is the first label plus `identity_count`."""
        return self.identity_count // 100

    @property
    def store_path(self):
        return SCRATCH_DIRECTORY / f"noisy-{self.row_count}"

    def generate_labels(self):
        """Return the true labels, the noisy labels, and the mask of the mislabeled rows."""
        rng = np.random.default_rng(0)
        true_labels = rng.permutation(self.row_count) % self.identity_count
        second_label_mask = (true_labels < self.split_identity_count) & (rng.random(self.row_count) < 0.5)
        noisy_labels = true_labels + self.identity_count * second_label_mask
        mislabeled_mask = rng.random(self.row_count) < 0.02
        label_offsets = rng.integers(1, self.identity_count, mislabeled_mask.sum())
        noisy_labels[mislabeled_mask] = (true_labels[mislabeled_mask] + label_offsets) % self.identity_count
        return true_labels, noisy_labels, mislabeled_mask

    def write_face_set(self):
        """Write the embeddings and the noisy labels to `store_path`, unless it exists."""
        import dask.array as da

        if (self.store_path / "manifests").exists():
            return
        centers = np.random.default_rng(2).standard_normal((self.identity_count, _DIMENSION), np.float32)

        def generate_block(labels, block_id):
            noise = np.random.default_rng([1, *block_id]).standard_normal((len(labels), _DIMENSION), np.float32)
            return centers[labels] + 0.73 * noise

        true_labels, noisy_labels, _ = self.generate_labels()
        label_blocks = da.from_array(true_labels, chunks=32_768)
        chunks = (label_blocks.chunks[0], _DIMENSION)
        embeddings = label_blocks.map_blocks(generate_block, new_axis=1, chunks=chunks, meta=centers[:0])
        bf.FaceSet.from_arrays(embeddings, noisy_labels, self.store_path)

    def compute_precision_and_recall(self, flagged_indices):
        """Return the precision and the recall of ``flagged_indices`` as a detection of the mislabeled rows."""
        _, _, mislabeled_mask = self.generate_labels()
        true_positive_count = mislabeled_mask[flagged_indices].sum()
        return {
            "recall": true_positive_count / mislabeled_mask.sum(),
            "precision": true_positive_count / max(1, len(flagged_indices)),
        }


def build_audit_workload(dataset, memory):
    def compute_metrics(audit):
        flagged_indices = [finding["row"] for finding in audit.mislabelled]
        label_pairs = [finding["people"] for finding in audit.same_person]
        detected_split_count = sum(second - first == dataset.identity_count for first, second in label_pairs)
        return {
            **dataset.compute_precision_and_recall(flagged_indices),
            "splits": detected_split_count / dataset.split_identity_count,
        }

    return Workload(lambda: bf.audit(bf.FaceSet.open(dataset.store_path), memory=memory), compute_metrics)


def build_neighbors_workload(dataset, timed_fraction):
    """Find the ten nearest neighbors per row, the first step of cleanlab's checks, for ``timed_fraction`` of rows."""
    from sklearn.neighbors import NearestNeighbors
    from sklearn.preprocessing import normalize

    X = normalize(bf.FaceSet.open(dataset.store_path).images.compute())
    index = NearestNeighbors(n_neighbors=11).fit(X)
    queries = X[: int(timed_fraction * len(X))]
    return Workload(partial(index.kneighbors, queries), time_scale=1 / timed_fraction)


def build_cleanlab_workload(dataset):
    from cleanlab import Datalab
    from sklearn.preprocessing import normalize

    faces = bf.FaceSet.open(dataset.store_path)
    X = normalize(faces.images.compute())

    def find_label_issues():
        datalab = Datalab({"person": faces.labels}, label_name="person", verbosity=0)
        datalab.find_issues(features=X, issue_types={"label": {}, "near_duplicate": {}, "outlier": {}})
        return np.flatnonzero(datalab.get_issues("label")["is_label_issue"])

    return Workload(find_label_issues, dataset.compute_precision_and_recall)


SMALL = NoisyDataset(20_000)
MILLION_ROWS = NoisyDataset(10**6)
TEN_MILLION_ROWS = NoisyDataset(10**7)

CASES = [
    # cleanlab stores a probability for each row and identity, which would be 400 GB for a million rows.
    Case(
        "audit-small",
        f"Audit: {SMALL}",
        SMALL.write_face_set,
        {"bigface": partial(build_audit_workload, SMALL, "1GB"), "cleanlab": partial(build_cleanlab_workload, SMALL)},
    ),
    Case(
        "audit",
        f"Audit under 1 GB: {MILLION_ROWS}",
        MILLION_ROWS.write_face_set,
        {
            "bigface": partial(build_audit_workload, MILLION_ROWS, "1GB"),
            "scikit-learn neighbours": partial(build_neighbors_workload, MILLION_ROWS, 0.005),
        },
        max_peak_bytes=1e9,
    ),
    Case(
        "audit-large",
        f"Audit under 3 GB: {TEN_MILLION_ROWS}",
        TEN_MILLION_ROWS.write_face_set,
        {"bigface": partial(build_audit_workload, TEN_MILLION_ROWS, "3GB")},
        max_peak_bytes=3e9,
        is_long=True,
    ),
]
