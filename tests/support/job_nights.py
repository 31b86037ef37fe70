"""A job whose face set changes between nightly runs, with the ground-truth identity of every row."""

from collections import Counter

import numpy as np
from job_directories import ARRAY_JOB_TEXT, write_job_file

import bigface as bf
from bigface.dataset.row_metadata import CONTENT_HASH
from bigface.jobs.workspace import get_arrays
from bigface.recognition.persistence.model_store import open_checkpoint, open_model_store

_CHANGE_KINDS = ["images", "identity", "delete", "swap", "impostor", "mix", "correct"]


def generate_embeddings(identity_count, image_count, seed=0):
    """Return synthetic unit vectors of shape (identities, images, 64)."""
    rng = np.random.default_rng(seed)
    vectors = rng.normal(size=(identity_count, 1, 64)) + 0.6 * rng.normal(size=(identity_count, image_count, 64))
    return (vectors / np.linalg.norm(vectors, axis=2, keepdims=True)).astype(np.float32)


class NightlyJob:
    """A job and its face set. A row is an index (identity, image) into ``samples``; ``labels`` maps it to its label."""

    def __init__(self, directory, samples, identity_count=12, image_count=4, tables=""):
        self.directory = directory
        self.samples = samples
        self.labels = {}
        self.models = directory / "models"
        self.configure_job(tables)
        for identity in range(identity_count):
            self.add_rows(identity, image_count)
        assert self.run_job()["status"] == "published"

    def configure_job(self, tables):
        """Rewrite the job file, with the TOML text ``tables`` appended."""
        self.job = write_job_file(self.directory, ARRAY_JOB_TEXT + tables)

    def list_unused(self, identity):
        """Return the rows of ``identity`` that are not in the face set."""
        return [(identity, image) for image in range(self.samples.shape[1]) if (identity, image) not in self.labels]

    def add_rows(self, identity, count, label=None):
        """Add ``count`` unused rows of ``identity`` under ``label``, by default the true one, and return them."""
        rows = self.list_unused(identity)[:count]
        self.labels |= dict.fromkeys(rows, label or f"id-{identity}")
        return set(rows)

    def delete_rows(self, rows):
        self.labels = {row: label for row, label in self.labels.items() if row not in rows}

    def list_rows(self, label):
        return {row for row, row_label in self.labels.items() if row_label == label}

    def write_face_set(self):
        """Overwrite the face set with the current rows, and return it."""
        samples = np.array([self.samples[row] for row in self.labels])
        columns = {"file": [f"{identity}-{image}" for identity, image in self.labels]}
        path = self.directory / "faces.zarr"
        return bf.FaceSet.from_arrays(samples, list(self.labels.values()), path, columns=columns, overwrite=True)

    def run_job(self, **options):
        """Write the face set, run the job, and return its result."""
        self.content_hashes = self.write_face_set().read_row_hashes()[:, CONTENT_HASH]
        return bf.run_job(self.job, **options)

    def read_gallery(self):
        """Return the label of each row that the current model can match."""
        gallery = open_checkpoint(self.models).require_model().matcher.gallery
        return dict(zip(map(parse_row, gallery.file_names.tolist()), gallery.labels.to_array().tolist(), strict=True))

    def read_published(self):
        """Return the face set's rows that the current model was trained or tested on."""
        trained_hashes = get_arrays(open_model_store(self.models).location / "trained")["contents"]
        published_mask = np.isin(self.content_hashes, trained_hashes)
        return {row for row, is_published in zip(self.labels, published_mask, strict=True) if is_published}


def parse_row(file_name):
    return tuple(map(int, file_name.split("-")))


def list_quarantined(job_result):
    return {parse_row(entry["image"]) for entry in job_result["quarantine"]}


def simulate_nights(directory, samples, seed, night_count=6, identity_count=12):
    """Run a job after each night's random changes, valid and mislabeled. Count the rows by error type, and in total."""
    nights = NightlyJob(directory, samples, identity_count)
    rng = np.random.default_rng(seed)
    enrolled = list(range(identity_count))
    unknown = list(range(identity_count, len(samples)))
    valid_rows = set()
    mislabeled_rows = set()
    uncorrected_rows = set()
    errors = {"bad_published": set(), "good_withheld": set(), "deleted_published": set()}
    for _ in range(night_count):
        for change in rng.choice(_CHANGE_KINDS, 3, replace=False):
            identities = rng.choice(enrolled, 3, replace=False).tolist()
            new_mislabeled_rows = set()
            if change == "images":
                valid_rows.update(*(nights.add_rows(identity, 2) for identity in identities))
            elif change == "identity":
                enrolled.append(unknown.pop())
                valid_rows |= nights.add_rows(enrolled[-1], 4)
            elif change == "delete":
                enrolled.remove(identities[0])
                true_rows = {row for row in nights.labels if row[0] == identities[0]}
                nights.delete_rows(true_rows | nights.list_rows(f"id-{identities[0]}"))
            elif change == "swap":
                new_mislabeled_rows = nights.add_rows(identities[0], 3, f"id-{identities[1]}")
                new_mislabeled_rows |= nights.add_rows(identities[1], 3, f"id-{identities[0]}")
            elif change == "impostor":
                new_mislabeled_rows = nights.add_rows(unknown.pop(), 6, f"id-{identities[0]}")
            elif change == "mix":
                label = f"mix-{len(unknown)}"
                new_mislabeled_rows = nights.add_rows(unknown.pop(), 2, label) | nights.add_rows(
                    identities[0], 2, label
                )
                if len(new_mislabeled_rows) < 4:
                    nights.delete_rows(new_mislabeled_rows)
                    new_mislabeled_rows = set()
            else:
                nights.delete_rows({row for row in uncorrected_rows if row[0] not in enrolled})
                corrected_rows = {row for row in uncorrected_rows if row in nights.labels}
                nights.labels |= {row: f"id-{row[0]}" for row in corrected_rows}
                valid_rows |= corrected_rows
                uncorrected_rows = set()
            uncorrected_rows = (uncorrected_rows | new_mislabeled_rows) & nights.labels.keys()
            mislabeled_rows |= new_mislabeled_rows
        # Deleting one half of a mixed identity leaves a correct one.
        mixed_row_sets = [
            nights.list_rows(nights.labels[row]) for row in uncorrected_rows if nights.labels[row].startswith("mix")
        ]
        unmixed_rows = set().union(*(rows for rows in mixed_row_sets if len({row[0] for row in rows}) == 1))
        nights.delete_rows(unmixed_rows)
        uncorrected_rows -= unmixed_rows
        nights.run_job()
        published = nights.read_published()
        errors["bad_published"] |= published & uncorrected_rows
        errors["good_withheld"] |= nights.labels.keys() - uncorrected_rows - published
        errors["deleted_published"] |= nights.read_gallery().keys() - nights.labels.keys()
    error_counts = {name: len(rows) for name, rows in errors.items()}
    return Counter(error_counts | {"good": len(valid_rows), "bad": len(mislabeled_rows)})
