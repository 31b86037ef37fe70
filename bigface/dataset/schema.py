"""The shape, dtype, label type and preprocessor that all samples of a face set have in common."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bigface.errors import InputError
from bigface.execution.label_text import normalize_label
from bigface.execution.labels import EncodedLabels, require_same_label_type
from bigface.photos.crop_resizer import CropResizer
from bigface.photos.preprocessor import Preprocessor
from bigface.photos.reader import FaceReader
from bigface.storage.addresses import Location


@dataclass(frozen=True)
class Schema:
    """The ``layout`` entry of a face set's manifest."""

    shape: tuple[int, ...]
    """The shape of one sample."""
    dtype: str
    sparse: bool
    label_dtype: str
    loader: CropResizer | None = None
    """The resizer whose output has the format of the samples. None if they are not images."""
    reader: FaceReader | None = None
    """Set if faces were detected. The samples are then their aligned crops or, to save space, their descriptors."""

    @classmethod
    def from_preprocessor(cls, preprocessor: Preprocessor, keep_pixels: bool = True) -> "Schema":
        """Return the schema for the output of ``preprocessor``, with text labels."""
        sample_format = preprocessor.get_sample_format(keep_pixels)
        return cls(
            shape=sample_format.shape,
            dtype=sample_format.dtype,
            sparse=False,
            label_dtype=np.dtype(str).str,
            loader=sample_format.resizer,
            reader=sample_format.reader,
        )

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> "Schema":
        """Invert `to_json`. Format 1 has no key ``reader``."""
        return cls(
            shape=tuple(entry["shape"]),
            dtype=entry["dtype"],
            sparse=entry["sparse"],
            label_dtype=entry["label_dtype"],
            loader=CropResizer.from_json(entry["loader"]),
            reader=FaceReader.from_json(entry.get("reader")),
        )

    def to_json(self) -> dict[str, Any]:
        """Return the stored form of the schema."""
        return {
            "shape": self.shape,
            "dtype": self.dtype,
            "sparse": self.sparse,
            "label_dtype": self.label_dtype,
            "loader": self.loader and self.loader.to_json(),
            "reader": self.reader and self.reader.to_json(),
        }

    @property
    def preprocessor(self) -> CropResizer | FaceReader | None:
        """The preprocessor that converts an image file to a sample, or None if there is none."""
        return self.reader or self.loader

    @property
    def has_pixels(self) -> bool:
        return self.loader is not None

    @property
    def auxiliary_array_names(self) -> tuple[str, ...]:
        """The names of the arrays that every segment stores with one row per sample, in addition to the samples."""
        if self.reader is None:
            return ()
        return ("boxes", "descriptors") if self.has_pixels else ("boxes",)

    @property
    def has_text_labels(self) -> bool:
        return np.dtype(self.label_dtype).kind in "UOT"

    def parse_labels(self, names: Sequence[Any]) -> EncodedLabels:
        """Convert ``names``, which an ingest of images reads as text, to labels of type ``label_dtype``."""
        if self.has_text_labels:
            return EncodedLabels.from_values(names)
        dtype = np.dtype(self.label_dtype)
        texts = [normalize_label(name) for name in names]
        if dtype.kind == "S":
            return EncodedLabels.from_values(np.array([text.encode("latin-1") for text in texts], bytes))
        if dtype.kind == "b":
            return EncodedLabels.from_values(np.array(texts, str) == "True")
        return EncodedLabels.from_values(np.array(texts, str).astype(dtype))

    def format_sample_type(self) -> str:
        """Return a description of one sample, such as ``32 x 32 uint8``."""
        type_name = f"sparse {self.dtype}" if self.sparse else self.dtype
        return f"{' x '.join(map(str, self.shape))} {type_name}"

    def require_compatible(self, new_schema: "Schema", location: Location) -> None:
        """Raise InputError unless samples of ``new_schema`` can be appended without loss to the set at ``location``."""
        if self._format_network() != new_schema._format_network():
            raise InputError(
                f"{location} holds faces described by {self._format_network()}, and the new ones by "
                f"{new_schema._format_network()}. They cannot be mixed: ingest the photos themselves, or use another "
                "store."
            )
        has_same_kind = np.dtype(new_schema.dtype).kind == np.dtype(self.dtype).kind
        is_lossless = has_same_kind and np.can_cast(new_schema.dtype, self.dtype)
        if new_schema.shape != self.shape or new_schema.sparse != self.sparse or not is_lossless:
            raise InputError(
                f"{location} holds {self.format_sample_type()} samples and the new ones are "
                f"{new_schema.format_sample_type()}. Convert them to match, or use another store."
            )
        require_same_label_type(np.dtype(self.label_dtype), np.dtype(new_schema.label_dtype))

    def _format_network(self) -> str:
        """Return text that identifies the descriptor network."""
        return f"network {self.reader.signature}" if self.reader else "no network"
