"""After any change to a job's source, its face set and model equal those of a new job on the same images."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import write_images
from job_directories import IMAGES, MINIMAL_JOB_TEXT, NAMES, assert_matches_fresh_job, read_store_rows, write_job_file
from PIL import Image

import bigface as bf

SRDA_TABLE = '[recognizer]\nmethod = "srda"\nfeatures = "pixels"\n'
INITIAL_MASK = (np.arange(300) < 200) & (np.arange(300) % 10 < 8)


class MutableSource:
    """A directory of twenty identities, with ``mislabeled_count`` wrong labels, and typical changes to it.

    Each file is named by its row index in `IMAGES`.
    """

    def __init__(self, root, seed=0, mislabeled_count=0):
        self.root = root
        self.random = random.Random(seed)
        self.directory_by_label = {label: root / label for label in NAMES}
        for row in np.flatnonzero(INITIAL_MASK).tolist():
            is_mislabeled = row % 10 == 0 and row < 10 * mislabeled_count
            self.write_image(row, self.get_directory(row + 100 if is_mislabeled else row))

    def get_directory(self, row):
        """Return the current directory of the true identity of ``row``."""
        return self.directory_by_label[NAMES[row]]

    def write_image(self, row, directory):
        directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(IMAGES[row]).save(directory / f"{row}.png")

    def choose_image(self):
        return self.random.choice(sorted(self.root.glob("*/*.png")))

    def delete_image(self):
        self.choose_image().unlink()

    def delete_identity(self):
        shutil.rmtree(self.choose_image().parent)

    def correct_labels(self):
        for path in sorted(self.root.glob("*/*.png")):
            directory = self.get_directory(int(path.stem))
            if directory.exists():
                path.rename(directory / path.name)

    def rename_identity(self, old_path=None, new_path=None):
        old_path = old_path or self.choose_image().parent
        new_path = old_path.rename(new_path or self.root / f"renamed-{self.random.randrange(10**6)}")
        self.directory_by_label = {
            label: new_path if path == old_path else path for label, path in self.directory_by_label.items()
        }

    def rename_all_identities(self):
        for directory in sorted(self.root.iterdir()):
            self.rename_identity(directory)

    def rotate_labels(self):
        """Permute the names of four directories cyclically, through a temporary name."""
        paths = [*self.random.sample(sorted(self.root.iterdir()), 4), self.root / "spare"]
        for old_path, new_path in zip(paths[-2::-1] + paths[-1:], paths[::-1], strict=True):
            self.rename_identity(old_path, new_path)

    def overwrite_image(self):
        path = self.choose_image()
        with Image.open(path) as image:
            image.point(lambda level: 0.9 * level).save(path)

    def add_images(self):
        for row in self.random.sample(np.flatnonzero(~INITIAL_MASK[:200]).tolist(), 6):
            if self.get_directory(row).exists():
                self.write_image(row, self.get_directory(row))

    def add_identity(self):
        first_row = self.random.randrange(200, 300, 10)
        for row in range(first_row, first_row + 10):
            self.write_image(row, self.get_directory(row))

    def add_corrupt_file(self):
        directory = self.choose_image().parent
        (directory / f"upload-{self.random.randrange(100)}.jpg").write_bytes(b"\xff\xd8 half a photo")

    def change_modes(self):
        for path in self.root.glob("*/*"):
            path.chmod(0o640)


PUBLISHED_CHANGES = [
    "delete_image",
    "delete_identity",
    "correct_labels",
    "rename_identity",
    "rename_all_identities",
    "rotate_labels",
    "overwrite_image",
    "add_images",
    "add_identity",
]
CHANGES = [*PUBLISHED_CHANGES, "add_corrupt_file", "change_modes"]


@pytest.mark.parametrize("change", CHANGES)
def test_single_change_matches_a_fresh_job(tmp_path, change):
    source = MutableSource(tmp_path / "photos", mislabeled_count=8 if change == "correct_labels" else 0)
    job = write_job_file(tmp_path)
    bf.run_job(job)
    getattr(source, change)()
    outcome = bf.run_job(job)
    assert outcome["status"] == ("published" if change in PUBLISHED_CHANGES else "unchanged")
    assert outcome["reasons"] == []
    assert outcome["skipped"] == (1 if change == "add_corrupt_file" else 0)
    assert_matches_fresh_job(tmp_path)


def run_random_changes(tmp_path, seed, tables, store_root):
    """Run a job seven times, with two random changes between runs. Its stores are under ``store_root``."""
    source = MutableSource(tmp_path / "photos", seed, mislabeled_count=1)
    job = write_job_file(
        tmp_path, f'source = "photos"\nstore = "{store_root}/faces.zarr"\nmodels = "{store_root}/models"\n{tables}'
    )
    for run_index in range(7):
        for change in source.random.choices(CHANGES, k=2 if run_index else 0):
            getattr(source, change)()
        assert bf.run_job(job)["reasons"] == []
        if source.random.random() < 0.2:
            bf.FaceSet.open(f"{store_root}/faces.zarr").compact()
        if run_index in (3, 6):
            assert_matches_fresh_job(tmp_path, tables, output_root=store_root)


@pytest.mark.parametrize(("seed", "tables"), [(0, ""), (1, ""), (2, SRDA_TABLE), (3, SRDA_TABLE + 'match = "centre"')])
def test_random_change_sequence_matches_a_fresh_job(tmp_path, seed, tables):
    run_random_changes(tmp_path, seed, tables, tmp_path)


def test_random_change_sequence_on_s3_matches_a_fresh_job(tmp_path, s3):
    run_random_changes(tmp_path, 4, "", s3)


@pytest.mark.parametrize("count", [10, 160])
def test_relabeled_images_are_rejected_until_they_are_moved_back(tmp_path, count):
    source = MutableSource(tmp_path / "photos")
    job = write_job_file(tmp_path)
    bf.run_job(job)
    identity_directories = sorted(source.root.iterdir())
    for path in source.random.sample(sorted(source.root.glob("*/*")), count):
        path.rename(source.random.choice(identity_directories) / path.name)
    outcome = bf.run_job(job)
    assert outcome["status"] == "rejected"
    assert "moved" in " ".join(outcome["reasons"])
    source.correct_labels()
    assert bf.run_job(job)["status"] == "published"


def test_missing_files_fail_a_sync_and_are_ignored_by_an_append(tmp_path, cli):
    source = MutableSource(tmp_path / "photos")
    job = write_job_file(tmp_path)
    cli("run", job)
    expected_rows = read_store_rows(tmp_path / "faces.zarr")
    for identity_directory in sorted(source.root.iterdir())[5:]:
        shutil.rmtree(identity_directory)
    result = cli("run", job, "--json")
    error = json.loads(result.out)["error"]
    assert result.code == 1
    assert "[ingest] max_vanished = 1" in error
    assert 'mode = "append"' in error
    write_job_file(tmp_path, MINIMAL_JOB_TEXT + '[ingest]\nmode = "append"')
    assert cli("run", job, "--json").json["status"] == "unchanged"
    assert read_store_rows(tmp_path / "faces.zarr") == expected_rows


def test_rename_and_deletion_compute_no_descriptors(tmp_path, lfw, monkeypatch):
    identity_directories = [
        identity_directory
        for identity_directory in sorted(lfw.iterdir())
        if len(list(identity_directory.iterdir())) > 1
    ][:8]
    for identity_directory in identity_directories:
        shutil.copytree(identity_directory, tmp_path / "photos" / identity_directory.name)
    job = write_job_file(tmp_path)
    assert bf.run_job(job)["metrics"]["members_named"] > 0.9
    (tmp_path / "photos" / identity_directories[0].name).rename(tmp_path / "photos/renamed")
    shutil.rmtree(tmp_path / "photos" / identity_directories[1].name)
    with monkeypatch.context() as patch:
        patch.setattr("bigface.photos.reader.FaceReader.compute_descriptors", None)
        assert bf.run_job(job)["status"] == "published"
    assert_matches_fresh_job(
        tmp_path, probes=[next(identity_directory.iterdir()) for identity_directory in identity_directories]
    )


def test_job_directory_of_format_1_is_updated(tmp_path):
    directory = shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1", tmp_path / "old")
    expected_rows = read_store_rows(directory / "faces")
    images, labels = bf.synthetic_faces(12, 3, size=(16, 16))
    write_images(directory / "photos", images[-3:, ::-1], ["newcomer"] * 3)
    outcome = bf.run_job(write_job_file(directory, 'source = "photos"\nstore = "faces"\nmodels = "models"\n'))
    assert (outcome["status"], outcome["version"], outcome["images"]) == ("published", 2, len(expected_rows) + 3)
    assert set(expected_rows) < set(read_store_rows(directory / "faces"))
    assert set(bf.load(directory / "models").classes_) == {"newcomer", *labels[6:]}
    assert bf.check(directory / "models") == []
