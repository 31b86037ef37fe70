"""The peak memory of every command's process tree stays within the budget, on data of extreme shapes."""

import shlex

import numpy as np
import pytest
from helpers import write_images
from processes import measure_command_peak

import bigface as bf
from bigface.cli import app

BUDGET_BYTES = 600_000_000

# In the order of a typical workflow. The job runs twice, so that there is a version to roll back to.
COMMANDS = """
    demo
    ingest source faces
    ingest source faces --sync
    info faces
    train faces model
    identify model newcomers
    verify model {first} {second}
    transform model faces out.zarr
    enroll model newcomers
    rename model p1 renamed
    remove model renamed
    compact model
    check model
    evaluate faces --repeats 1 --max-probes 1000 --report report.html
    compare faces --methods eigenfaces,dlda-qr --repeats 1 --max-probes 1000
    audit faces --report audit.html
    run job.toml
    rename faces p2 renamed
    run job.toml
    rollback models
    erase job.toml p3
    remove faces p4
    compact faces
    check faces
"""


def generate_embeddings(identity_count, rows_per_identity, dimension):
    """Return synthetic embeddings and their labels, in random order."""
    rng = np.random.default_rng(0)
    label_indices = rng.permutation(rows_per_identity * identity_count) % identity_count
    X = rng.standard_normal((identity_count, dimension), np.float32)[label_indices]
    X += rng.standard_normal(X.shape, np.float32)
    return X, [f"p{index}" for index in label_indices.tolist()]


def write_array_inputs(directory, X, labels):
    """Write the inputs of `COMMANDS`, and return the values of its placeholders."""
    bf.FaceSet.from_arrays(X, labels, directory / "source")
    bf.FaceSet.from_arrays(X[:3], ["p5", "new", "new"], directory / "newcomers")
    np.save(directory / "first.npy", X[:1])
    np.save(directory / "second.npy", X[1:2])
    return {"first": "first.npy", "second": "second.npy"}


def write_many_identities(directory):
    """Write inputs whose class sums exceed the budget, and that have one very long label."""
    X, labels = generate_embeddings(identity_count=80_021, rows_per_identity=3, dimension=257)
    return write_array_inputs(directory, X, ["x" * 1000, *labels[1:]])


def write_wide_rows(directory):
    """Write inputs with so many features that a few d x d matrices fill the budget."""
    X, labels = generate_embeddings(identity_count=150, rows_per_identity=130, dimension=2049)
    return write_array_inputs(directory, X, labels)


def write_large_crops(directory):
    """Write large synthetic color images of a few identities, with far more features than rows."""
    images, labels = bf.synthetic_faces(31, 41, size=(179, 199))
    labels = np.char.add("p", np.unique(labels, return_inverse=True)[1].astype(str))
    images = (images[..., None] * np.float32([1, 0.8, 0.7])).astype(np.uint8)
    image_paths = write_images(directory / "photos", images, labels)
    write_images(directory / "newcomers", images[:300, :, ::-1], np.char.add("new-", labels[:300]))
    bf.ingest(directory / "photos", directory / "source", colour=True)
    return {"first": image_paths[0], "second": image_paths[1]}


def test_command_list_covers_every_command():
    covered_commands = {line.split()[0] for line in COMMANDS.strip().splitlines()}
    assert covered_commands == {command.name or command.callback.__name__ for command in app.registered_commands}


@pytest.mark.parametrize("write_inputs", [write_many_identities, write_wide_rows, write_large_crops])
def test_every_command_stays_within_the_default_budget(write_inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.toml").write_text('store = "faces"\nmodels = "models"')
    lines = COMMANDS.format(**write_inputs(tmp_path)).strip().splitlines()
    peaks = [(line.strip(), measure_command_peak(*shlex.split(line), rss_limit=2 * BUDGET_BYTES)) for line in lines]
    assert not [(line, peak_bytes) for line, peak_bytes in peaks if peak_bytes > BUDGET_BYTES]


@pytest.mark.parametrize("mode", ["sync", "append"])
def test_ingest_raises_without_writing_if_the_row_metadata_exceeds_the_budget(mode, tmp_path):
    np.savez(tmp_path / "source.npz", X=np.arange(40_000.0).reshape(-1, 2), y=np.arange(20_000) % 7)
    version = bf.ingest(tmp_path / "source.npz", tmp_path / "faces").version
    with pytest.raises(bf.BudgetError, match=r"20,000 stored rows needs about .*--memory"):
        bf.ingest(tmp_path / "source.npz", tmp_path / "faces", memory="2MB", **{mode: True})
    assert bf.FaceSet.open(tmp_path / "faces").version == version
