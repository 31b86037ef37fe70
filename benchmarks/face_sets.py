"""The real face sets of the accuracy benchmarks."""

import io
import zipfile
from functools import cache

from PIL import Image

import bigface as bf
from bigface.execution.labels import EncodedLabels


class FaceSetCache:
    """Ingests each dataset once, from ``data_directory`` or ``lfw_directory`` into ``store_directory``."""

    def __init__(self, data_directory, lfw_directory, store_directory):
        self.data_directory = data_directory
        self.lfw_directory = lfw_directory
        self.store_directory = store_directory
        self.load_face_set = cache(self._load_face_set)

    def _load_face_set(self, name, preprocessing_mode="auto"):
        """Return the face set ``name``, ingested with ``faces=preprocessing_mode``."""
        store_path = self.store_directory / f"{name} {preprocessing_mode}"
        if store_path.exists():
            return bf.FaceSet.open(store_path)
        return bf.ingest(self._prepare_source(name), store_path, faces=preprocessing_mode)

    def load_lfw_subset(self):
        """Return the 158 identities that have ten images each in lfw-small.zip."""
        faces = self.load_face_set("lfw-small.zip")
        labels = EncodedLabels.from_values(faces.labels)
        return faces[labels.count_rows_per_class()[labels.indices] > 1]

    def _prepare_source(self, name):
        """Return the path to ingest for ``name``. A derived dataset is first written as an archive of images."""
        if name == "lfw":
            return self.lfw_directory
        if name == "lfw-16":
            faces = self.load_lfw_subset()
            images = (Image.fromarray(crop).resize((16, 16), Image.Resampling.BOX) for crop in faces.images.compute())
            return self._write_archive(name, images, faces.labels)
        if name.endswith("32x32"):
            faces = self.load_face_set(f"{name}.mat")
            return self._write_archive(name, map(Image.fromarray, faces.images.compute()), faces.labels)
        return self.data_directory / name

    def _write_archive(self, name, images, labels):
        """Write the PIL ``images`` to a ZIP file with one directory per label, and return its path."""
        archive_path = self.store_directory / f"{name}.zip"
        with zipfile.ZipFile(archive_path, "w") as archive:
            for index, (image, label) in enumerate(zip(images, labels, strict=True)):
                buffer = io.BytesIO()
                image.save(buffer, "PNG")
                archive.writestr(f"{label}/{index}.png", buffer.getvalue())
        return archive_path
