"""The labeled input of an evaluation or audit, with lookups of its labels and file names."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bigface.dataset.faceset import FaceSet, resolve_labeled_input
from bigface.execution.labels import EncodedLabels
from bigface.linalg.blocks import Array
from bigface.recognition.feature_dataset import FeatureDataset

LabeledInput = FaceSet | tuple[Any, Any]


@dataclass(frozen=True)
class LabeledDataset:
    samples: FeatureDataset
    labels: EncodedLabels
    faces: FaceSet | None
    """The face set that the samples come from, or None for arrays."""

    @classmethod
    def from_input(cls, data: LabeledInput) -> "LabeledDataset":
        """Build from a `FaceSet` or a tuple ``(X, y)``."""
        X, y = data if isinstance(data, tuple) else (data, None)
        return cls(FeatureDataset.from_input(X), resolve_labeled_input(X, y)[1], X if isinstance(X, FaceSet) else None)

    @property
    def description(self) -> str:
        """The image and identity counts, after the path and version of a face set."""
        size_text = f"{len(self.labels):,} images of {len(self.labels.classes):,} people"
        return size_text if self.faces is None else f"{self.faces.path}, version {self.faces.version}: {size_text}"

    def get_file_name(self, row_index: int) -> str:
        """Return the file name of a row, or text such as ``"row 12"`` if it has none."""
        file_names = self.samples.file_names
        file_name = "" if file_names is None else str(file_names[row_index])
        return file_name or f"row {row_index}"

    def get_label(self, row_index: int) -> Any:
        """Return the label of a row as a Python scalar."""
        return self.labels.classes.item(self.labels.indices[row_index])

    def find_labels_by_key(self, label_keys: Iterable[int]) -> list[Any]:
        """Return the label that has each of the 64-bit hashes ``label_keys``."""
        class_keys = self.labels.hash_classes()
        return [self.labels.classes.item(np.argmax(class_keys == key)) for key in label_keys]

    def find_rows(self, label: Any) -> Array:
        """Return the ascending indices of the rows that have ``label``."""
        return np.flatnonzero(self.labels.indices == np.searchsorted(self.labels.classes, label))
