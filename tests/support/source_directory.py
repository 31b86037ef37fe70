"""A mutable directory of synthetic images, and helpers to check and interrupt its ingestion."""

import os
import shutil
from contextlib import suppress
from itertools import count

import numpy as np
import pytest
from PIL import Image

import bigface as bf
from bigface.storage.local import LocalLocation


class SourceDirectory:
    """A subdirectory for each of ``labels``, with ``images_per_label`` images. All images are distinct."""

    def __init__(self, path, labels=("ann", "bob", "cy", "di"), images_per_label=4, seed=0):
        self.path = path
        self._seeds = count(seed)
        for label in labels:
            for image_index in range(images_per_label):
                self.add_image(f"{label}/{image_index}.pgm")

    def add_image(self, relative_path):
        """Write a new image to ``relative_path``."""
        pixels = np.random.default_rng(next(self._seeds)).integers(0, 256, (8, 8), np.uint8)
        Image.fromarray(pixels).save(self._prepare_path(relative_path))

    def overwrite_keeping_stat(self, relative_path):
        """Replace an image's pixels without changing its size or modification time."""
        original_stat = (self.path / relative_path).stat()
        self.add_image(relative_path)
        os.utime(self.path / relative_path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))

    def move_path(self, source, destination):
        (self.path / source).rename(self._prepare_path(destination))

    def copy_path(self, source, destination):
        shutil.copy(self.path / source, self._prepare_path(destination))

    def delete_paths(self, *relative_paths):
        for relative_path in relative_paths:
            path = self.path / relative_path
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()

    def change_modes(self):
        for relative_path in self.list_files():
            (self.path / relative_path).chmod(0o640)

    def list_files(self):
        return sorted(path.relative_to(self.path).as_posix() for path in self.path.rglob("*") if path.is_file())

    def read_expected_rows(self):
        """Return what `read_rows` should return after an ingest, without using bigface."""
        return [(name, name.split("/")[0], Image.open(self.path / name).tobytes()) for name in self.list_files()]

    def _prepare_path(self, relative_path):
        """Return the absolute path, after creating its parent directories."""
        path = self.path / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        return path


def read_rows(faces):
    """Return the (file name, label, pixel bytes) of each row of a face set or its path, sorted to ignore row order."""
    faces = faces if isinstance(faces, bf.FaceSet) else bf.FaceSet.open(faces)
    images = (image.tobytes() for image in faces.images.compute(scheduler="synchronous"))
    return sorted(zip(faces.files().tolist(), faces.labels.tolist(), images, strict=True))


def count_calls(monkeypatch, target, function_name):
    """Spy on a function of ``target``, and return a list that receives the arguments of each call."""
    calls = []
    original_function = getattr(target, function_name)

    def record_call(*arguments):
        calls.append(arguments)
        return original_function(*arguments)

    monkeypatch.setattr(target, function_name, record_call)
    return calls


class SimulatedCrash(BaseException):
    pass


def run_until_write(max_write_count, operation):
    """Run ``operation``, and simulate a crash after ``max_write_count`` writes. Return whether it finished.

    Every later write fails too, so it cannot clean up.
    """
    write_indices = count()

    def wrap_write(write):
        def write_or_crash(*arguments):
            if next(write_indices) >= max_write_count:
                raise SimulatedCrash
            return write(*arguments)

        return write_or_crash

    with pytest.MonkeyPatch.context() as patch, suppress(SimulatedCrash):
        for method_name in ("write_new", "replace_file", "create_exclusive", "delete_recursive"):
            patch.setattr(LocalLocation, method_name, wrap_write(getattr(LocalLocation, method_name)))
        operation()
        return True
    return False
