"""Simulate four nights of a scheduled job, with synthetic faces. A scheduler would call `bigface run job.toml`."""

import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import bigface as bf

JOB_TOML = """
source = "photos"
store = "faces.zarr"
models = "models"
"""


def write_images(source_directory, images, labels):
    """Save each image in the subdirectory of its label."""
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        identity_directory = source_directory / label
        identity_directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(identity_directory / f"{index}.png")


images, labels = bf.synthetic_faces(people=40, each=8)
shuffled_labels = np.random.default_rng(0).permutation(labels[240:])
nightly_batches = {
    "initial images": (images[:160], labels[:160]),
    "no new images": ([], []),
    "ten new identities": (images[160:240], labels[160:240]),
    "wrong labels": (images[240:], shuffled_labels),
}

with tempfile.TemporaryDirectory() as job_directory:
    job_path = Path(job_directory, "job.toml")
    job_path.write_text(JOB_TOML)
    for description, (new_images, new_labels) in nightly_batches.items():
        write_images(Path(job_directory, "photos"), new_images, new_labels)
        outcome = bf.run_job(job_path)
        print(f"{description}: {outcome['status']}; version {outcome['version']} is current.", *outcome["reasons"])
