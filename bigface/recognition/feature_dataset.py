"""`FeatureDataset`: the samples that a recognizer reads, whatever their source."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from bigface.dataset.faceset import FaceSet
from bigface.errors import InputError, Parameter
from bigface.execution.executor import Executor
from bigface.execution.label_text import estimate_array_bytes
from bigface.execution.lazy_matrix import LazyMatrix, as_lazy_matrix
from bigface.execution.text_columns import SpilledTextColumn, collect_text_column
from bigface.linalg.blocks import Array
from bigface.photos import features
from bigface.photos.crop_resizer import CropResizer
from bigface.photos.preprocessor import Preprocessor

# On a cluster, larger features are faster to read on the workers than to cache on the driver.
_MAX_CLUSTER_CACHE_BYTES = 64 << 20


@dataclass(frozen=True)
class FeatureDataset:
    """A lazy matrix of samples, from which named features are extracted on demand."""

    matrix: LazyMatrix
    """Images or other arrays. For detected faces they are the aligned crops or, without those, the descriptors."""
    preprocessor: Preprocessor | None = None
    """Converts an image to a sample of this format. None if the samples are not images."""
    file_names: Array | None = None
    """The file name of each row. A large column is a `SpilledTextColumn`, which is indexed like an array."""
    precomputed_features: Mapping[str, LazyMatrix] = field(default_factory=dict)
    """Features that need not be extracted, by name. Detected faces have ``network``, and may have ``defects``."""

    @classmethod
    def from_input(cls, X: Any, with_files: bool = True) -> "FeatureDataset":
        """Wrap a face set or an array of any kind. Only a face set's file names are read, if ``with_files``."""
        if isinstance(X, FeatureDataset):
            return X
        matrix = as_lazy_matrix(X)
        if not isinstance(X, FaceSet):
            return cls(matrix, CropResizer.from_shape(matrix.shape))
        file_names = None
        if with_files and "file" in X.columns:
            file_names = collect_text_column(lambda row_slice: X[row_slice].files(), len(matrix))
        stored_features = {"network": X.get_descriptor_matrix(), "defects": X.get_defect_rows()}
        precomputed_features = {name: feature for name, feature in stored_features.items() if feature is not None}
        return cls(matrix, X.reader or X.loader, file_names, precomputed_features)

    @classmethod
    def from_detections(cls, preprocessor: Preprocessor, crops: Array | None, descriptors: Array) -> "FeatureDataset":
        """Wrap ``descriptors``, of shape (n_faces, n_features), and optionally the faces' aligned ``crops``."""
        matrix = as_lazy_matrix(descriptors if crops is None else crops)
        return cls(matrix, preprocessor, None, {"network": as_lazy_matrix(descriptors)})

    def __len__(self) -> int:
        return len(self.matrix)

    @property
    def has_aligned_faces(self) -> bool:
        """Whether the samples come from a preprocessor that aligns faces and computes their descriptors."""
        return self.preprocessor is not None and self.preprocessor.computes_descriptors

    def get_features(self, feature_name: str) -> LazyMatrix:
        """Return the feature ``feature_name``, of shape (n_samples, n_features). Nothing is read."""
        if feature_name in self.precomputed_features:
            return self.precomputed_features[feature_name]
        if feature_name == "network":
            raise InputError(
                "network features need faces that were detected. Ingest the photos with ",
                Parameter("faces", "detect"),
                ".",
            )
        return features.extract_features(self.matrix, feature_name)

    def take_rows(self, row_indices: Array) -> "FeatureDataset":
        precomputed_features = {
            name: feature.take_rows(row_indices) for name, feature in self.precomputed_features.items()
        }
        file_names = None if self.file_names is None else self.file_names.take(row_indices)
        return FeatureDataset(self.matrix.take_rows(row_indices), self.preprocessor, file_names, precomputed_features)

    def get_file_names(self) -> Sequence[str] | None:
        """Return ``file_names`` as a sequence, without loading a column that is on disk."""
        if self.file_names is None or isinstance(self.file_names, SpilledTextColumn):
            return self.file_names
        return self.file_names.tolist()

    def estimate_file_name_bytes(self, in_gallery: bool) -> int:
        """Return the memory of ``file_names`` and, if ``in_gallery``, of their copy in a gallery of images."""
        if self.file_names is None:
            return 0
        copy_count = int(in_gallery) + int(not isinstance(self.file_names, SpilledTextColumn))
        return copy_count * estimate_array_bytes(self.file_names)

    def get_row_name(self, row_index: int) -> str:
        """Return the file name of a row, or ``"row N"`` if it has none."""
        file_name = "" if self.file_names is None else str(self.file_names[row_index])
        return file_name or f"row {row_index}"

    def should_cache(self, feature_name: str, executor: Executor, working_bytes: float = 0) -> bool:
        """Return whether a feature is slow to read again, and fits in memory beside twice ``working_bytes``."""
        matrix = self.get_features(feature_name)
        if matrix.in_memory and not matrix.stages:
            return False
        available_bytes = min(executor.budget.cache_bytes, executor.budget.get_remaining_bytes(2 * working_bytes))
        if executor.client:
            available_bytes = min(available_bytes, _MAX_CLUSTER_CACHE_BYTES)
        return matrix.nbytes <= available_bytes

    def cache_features(self, feature_name: str, executor: Executor) -> tuple["FeatureDataset", Executor]:
        """Load a feature into memory. Return the dataset, and a driver-only executor with that memory reserved."""
        matrix = self.get_features(feature_name)
        executor = executor.with_reserved_bytes(matrix.nbytes)
        cached_matrix = replace(as_lazy_matrix(executor.load_array(matrix, "Reading images")), shape=matrix.shape)
        precomputed_features = {**self.precomputed_features, feature_name: cached_matrix}
        return replace(self, precomputed_features=precomputed_features), executor.to_driver_only()
