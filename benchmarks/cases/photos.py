"""Real images, against OpenCV's pipeline with the same weights. BIGFACE_LFW names the directory of LFW."""

import json
import os
import shutil
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

import bigface as bf
from benchmarks.commands import run_cli
from benchmarks.datasets import SCRATCH_DIRECTORY
from benchmarks.harness import Case, Workload

_CASE_DIRECTORY = SCRATCH_DIRECTORY / "lfw"
_MODEL_PATH = _CASE_DIRECTORY / "model"
_GALLERY_DIRECTORY = _CASE_DIRECTORY / "gallery"
_PROBE_DIRECTORY = _CASE_DIRECTORY / "probes"
_LARGE_PROBE_DIRECTORY = _CASE_DIRECTORY / "large"
_LARGE_PROBE_COUNT = 600
_IN_MEMORY_PROBE_COUNT = 100


def get_lfw_directory():
    if "BIGFACE_LFW" not in os.environ:
        raise SystemExit("BIGFACE_LFW is not set. Set it to the directory of Labeled Faces in the Wild.")
    return Path(os.environ["BIGFACE_LFW"]).absolute()


def list_images(directory):
    return sorted(directory.glob("*/*.jpg"))


def create_symlink(image_path, link_path):
    link_path.parent.mkdir(parents=True, exist_ok=True)
    link_path.symlink_to(image_path)


def prepare_data():
    """Train a model on five images of each identity that has ten or more. Their other images become the probes."""
    from benchmarks.opencv_recipe import save_networks

    if _MODEL_PATH.exists():
        return
    shutil.rmtree(_CASE_DIRECTORY, ignore_errors=True)
    save_networks()
    for identity_directory in sorted(get_lfw_directory().iterdir()):
        image_paths = sorted(identity_directory.glob("*.jpg"))
        if len(image_paths) >= 10:
            for index, image_path in enumerate(image_paths):
                split_directory = _GALLERY_DIRECTORY if index < 5 else _PROBE_DIRECTORY
                create_symlink(image_path, split_directory / identity_directory.name / image_path.name)
    write_large_probes()
    gallery = bf.ingest(_GALLERY_DIRECTORY, _CASE_DIRECTORY / "gallery-faces")
    bf.save(bf.Recognizer().fit(gallery), _MODEL_PATH)


def write_large_probes():
    """Enlarge every 180th probe, and create `_LARGE_PROBE_COUNT` links to the enlarged images."""
    source_paths = list_images(_PROBE_DIRECTORY)[::180]
    for index in range(_LARGE_PROBE_COUNT):
        source_path = source_paths[index % len(source_paths)]
        enlarged_path = _CASE_DIRECTORY / source_path.name
        if not enlarged_path.exists():
            enlarge_image(source_path).save(enlarged_path, quality=90)
        create_symlink(enlarged_path, _LARGE_PROBE_DIRECTORY / source_path.parent.name / f"{index}.jpg")


def enlarge_image(image_path):
    """Return the image enlarged and padded to 4,000 x 3,000, with noise that makes its JPEG 2 MB, like a phone's."""
    pixels = np.asarray(Image.open(image_path).resize((2000, 2000)))
    pixels = np.pad(pixels, ((500, 500), (1000, 1000), (0, 0)), "edge")
    noise = 4 * np.random.default_rng(0).standard_normal((3000, 4000, 1), np.float32)
    return Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8))


def build_train_workload():
    store_path = _CASE_DIRECTORY / "faces"
    model_path = _CASE_DIRECTORY / "trained"

    def ingest_and_train():
        run_cli("ingest", get_lfw_directory(), store_path)
        run_cli("train", store_path, model_path)

    def delete_outputs():
        shutil.rmtree(store_path, ignore_errors=True)
        shutil.rmtree(model_path, ignore_errors=True)

    return Workload(ingest_and_train, setup=delete_outputs)


def build_opencv_descriptor_workload():
    """Time only the descriptor of the most central face, on a third of LFW, and extrapolate."""
    from benchmarks.opencv_recipe import process_files

    return Workload(partial(process_files, list_images(get_lfw_directory())[::3], max_face_count=1), time_scale=3)


def build_identify_workload(probe_directory):
    def compute_metrics(stdout):
        results = [json.loads(line) for line in stdout.splitlines()]
        return {"accuracy": np.mean([result["person"] == Path(result["image"]).parent.name for result in results])}

    return Workload(partial(run_cli, "identify", _MODEL_PATH, probe_directory, "--json"), compute_metrics)


def build_opencv_identify_workload(probe_directory):
    """Time only the descriptors. Unlike bigface's time, this excludes the gallery search and Python's startup."""
    from benchmarks.opencv_recipe import process_files

    are_large = probe_directory == _LARGE_PROBE_DIRECTORY
    return Workload(partial(process_files, list_images(probe_directory), are_large=are_large))


def build_latency_workload(process_image, images):
    """Time ``process_image`` on each of ``images`` in sequence, after one warm-up call, in seconds per image."""
    process_image(images[0])
    return Workload(lambda: [process_image(image) for image in images], time_scale=1 / len(images))


def load_probe_arrays():
    image_paths = list_images(_PROBE_DIRECTORY)[::30][:_IN_MEMORY_PROBE_COUNT]
    return [np.asarray(Image.open(path)) for path in image_paths]


def build_single_image_workload():
    return build_latency_workload(bf.load(_MODEL_PATH).identify, load_probe_arrays())


def build_opencv_single_image_workload():
    from benchmarks.opencv_recipe import compute_descriptors

    bgr_images = [np.ascontiguousarray(image[..., ::-1]) for image in load_probe_arrays()]
    return build_latency_workload(compute_descriptors, bgr_images)


def build_with_disabled_flags(variable_names, build_workload):
    """Set the environment variables ``variable_names`` to "0", and return ``build_workload()``."""
    os.environ.update(dict.fromkeys(variable_names, "0"))
    return build_workload()


def make_image_case(name, title, bigface_contender, opencv_contender, speedup):
    """Return a case that also measures ``bigface_contender`` without each reduced-precision network."""
    contenders = {
        "bigface": bigface_contender,
        "bigface without bfloat16": partial(build_with_disabled_flags, ["BIGFACE_BFLOAT16"], bigface_contender),
        "bigface in float32 alone": partial(
            build_with_disabled_flags, ["BIGFACE_BFLOAT16", "BIGFACE_INT8"], bigface_contender
        ),
        "OpenCV": opencv_contender,
    }
    return Case(name, title, prepare_data, contenders, default_speedup=speedup, is_long=True)


CASES = [
    make_image_case(
        "photos-train",
        "Ingest and train on LFW, against embedding it alone",
        build_train_workload,
        build_opencv_descriptor_workload,
        speedup=2,
    ),
    make_image_case(
        "photos-identify",
        "Identify a folder of 3,534 photos of LFW",
        partial(build_identify_workload, _PROBE_DIRECTORY),
        partial(build_opencv_identify_workload, _PROBE_DIRECTORY),
        speedup=2.5,
    ),
    make_image_case(
        "photos-one",
        "Identify one photo in memory, warm",
        build_single_image_workload,
        build_opencv_single_image_workload,
        speedup=2,
    ),
    make_image_case(
        "photos-large",
        f"Identify a folder of {_LARGE_PROBE_COUNT} synthetic photos of 12 megapixels",
        partial(build_identify_workload, _LARGE_PROBE_DIRECTORY),
        partial(build_opencv_identify_workload, _LARGE_PROBE_DIRECTORY),
        speedup=2,
    ),
]
