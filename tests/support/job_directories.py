"""Job files in temporary directories, and the comparison of a job's result with a run from scratch."""

import shutil

import numpy as np

import bigface as bf

MINIMAL_JOB_TEXT = 'source = "photos"\nstore = "faces.zarr"\nmodels = "models"\n'
ARRAY_JOB_TEXT = 'store = "faces.zarr"\nmodels = "models"\n'
IMAGES, NAMES = bf.synthetic_faces(30, 10, size=(24, 24))


def write_job_file(directory, text=MINIMAL_JOB_TEXT):
    directory.mkdir(exist_ok=True)
    (directory / "job.toml").write_text(text)
    return directory / "job.toml"


def read_store_rows(store_path):
    """Return the sorted (file name, label, pixel bytes) of each row of a face set."""
    faces = bf.FaceSet.open(store_path)
    pixels = [image.tobytes() for image in faces.images.compute()]
    return sorted(zip(faces.files().tolist(), faces.labels.tolist(), pixels, strict=True))


def assert_matches_fresh_job(directory, tables="", probes=IMAGES[::3], output_root=None):
    """Assert that the store and the current model equal those of a new job on the images in ``directory``.

    ``tables`` is appended to the new job's file. ``output_root`` holds the store and models, by default ``directory``.
    """
    output_root = output_root or directory
    fresh_directory = directory / "fresh"
    shutil.rmtree(fresh_directory, ignore_errors=True)
    fresh_job = write_job_file(fresh_directory, MINIMAL_JOB_TEXT.replace("photos", "../photos") + tables)
    assert bf.run_job(fresh_job)["status"] == "published"
    assert read_store_rows(f"{output_root}/faces.zarr") == read_store_rows(fresh_directory / "faces.zarr")
    actual_model = bf.load(f"{output_root}/models")
    expected_model = bf.load(fresh_directory / "models")
    assert actual_model.classes_.tolist() == expected_model.classes_.tolist()
    np.testing.assert_allclose(actual_model.threshold_, expected_model.threshold_, atol=1e-4)
    result_pairs = zip(actual_model.identify(probes, top=1), expected_model.identify(probes, top=1), strict=True)
    for actual, expected in result_pairs:
        assert (actual.person, actual.matches[0].photo) == (expected.person, expected.matches[0].photo)
        np.testing.assert_allclose(actual.matches[0].score, expected.matches[0].score, atol=1e-4)
    shutil.rmtree(fresh_directory)
