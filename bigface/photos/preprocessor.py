"""The interface of everything that converts images into the samples of a face set or a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from bigface.linalg.blocks import Array
from bigface.photos.decoding import ImageDecodeError, ImageInput, Size
from bigface.photos.memory import DecodingPlan

if TYPE_CHECKING:
    from bigface.photos.crop_resizer import CropResizer
    from bigface.photos.reader import Face, FaceReader

MemoryReserver = Callable[[ImageInput], AbstractContextManager[int]]
"""Reserves the memory to decode an image, and yields the ``min_reduction`` of its `DecodingPlan`."""


def _skip_reservation(image: ImageInput) -> AbstractContextManager[int]:
    return nullcontext(1)


class ProcessingOptions(NamedTuple):
    """The options of `Preprocessor.process_images`."""

    describe_all_faces: bool = True
    """If False, only the first face of each image gets a descriptor."""
    check_color: bool = False
    """Whether to set `ProcessedImage.is_color`."""
    thread_count: int = 1
    """The number of threads for each inference."""
    reserve_memory: MemoryReserver = _skip_reservation


_DEFAULT_OPTIONS = ProcessingOptions()


@dataclass(slots=True)
class ProcessedImage:
    """The output for one image: either its resized ``pixels``, or its ``faces``, the most prominent first."""

    pixels: Array | None = None
    faces: "list[Face]" = field(default_factory=list)
    size: Size | None = None
    """The upright size of the image. Set only with ``pixels``, and only for a small image."""
    is_color: bool = False
    """Whether the image has chroma. Set only with ``size``, and only if ``check_color`` is True."""


class FaceBatch(NamedTuple):
    """The output for a batch of images. The index of each image is a key of exactly one of the two fields."""

    processed_images: dict[int, ProcessedImage]
    errors: dict[int, str]
    """The message of the `ImageDecodeError` of each image that could not be decoded."""


class SampleFormat(NamedTuple):
    """How a face set stores the output of a preprocessor."""

    shape: tuple[int, ...]
    dtype: str
    resizer: "CropResizer | None"
    """The resizer whose output has the format of the stored pixels. None if the samples are descriptors."""
    reader: "FaceReader | None"
    """The reader that computed the stored descriptors. None if there are none."""


class Preprocessor(ABC):
    """Converts images into samples: pixels of one shape and, if it has a descriptor network, descriptors.

    Implementations are immutable, picklable and thread-safe. The defaults describe one that has no network.
    """

    mode: ClassVar[str]
    """The value of the ingest option ``faces`` that selects this class."""
    detects_faces: ClassVar[bool] = False
    """Whether an image gives any number of faces, each with a box. If False, it gives exactly one sample."""
    computes_descriptors: ClassVar[bool] = False
    """Whether each sample is an aligned crop that has a descriptor."""
    inference_bytes: ClassVar[int] = 0
    """The memory that the networks use in each thread, in addition to the decoded image."""
    images_per_task: ClassVar[int] = 128
    """The number of images whose processing time justifies sending a task to another process."""

    def process_images(self, images: Iterable[ImageInput], options: ProcessingOptions = _DEFAULT_OPTIONS) -> FaceBatch:
        """Decode a batch of images, and compute the descriptors of their faces.

        Parameters
        ----------
        images : iterable of bytes, PIL.Image.Image or ndarray
            It is consumed lazily, and each image is released before the next one is requested.
        options : ProcessingOptions, optional

        Returns
        -------
        FaceBatch
            The output or the decoding error of each image.
        """
        batch = FaceBatch({}, {})
        for index, outcome in enumerate(map(partial(self._try_extract_samples, options=options), images)):
            if isinstance(outcome, str):
                batch.errors[index] = outcome
            else:
                batch.processed_images[index] = outcome
        # Running one network at a time keeps its weights in the CPU cache.
        for processed_image in batch.processed_images.values():
            self._add_descriptors(processed_image, options)
        return batch

    @abstractmethod
    def plan_decoding(self, image: ImageInput, max_bytes: float) -> DecodingPlan:
        """Estimate the memory that decoding an image takes.

        Parameters
        ----------
        image : bytes, PIL.Image.Image or ndarray
        max_bytes : float
            The available memory.

        Returns
        -------
        DecodingPlan
            The finest decoding that fits in ``max_bytes`` or, if none does, the one with the lowest peak.
        """

    @abstractmethod
    def get_sample_format(self, keep_pixels: bool = True) -> SampleFormat:
        """Return the format of a face set that stores the output.

        Parameters
        ----------
        keep_pixels : bool, default True
            If False, only the descriptors are stored. Ignored without a descriptor network.

        Returns
        -------
        SampleFormat
        """

    @abstractmethod
    def to_manifest_entries(self) -> dict[str, Any]:
        """Serialize this preprocessor for a model's manifest.

        Returns
        -------
        dict
            The keys ``loader`` and ``reader``, of which one is None.
        """

    @property
    def descriptor_dimension(self) -> int | None:
        """The length of a descriptor. None without a descriptor network."""
        return None

    @property
    def signature(self) -> str | None:
        """A hash that is equal for preprocessors whose descriptors are comparable. None without a network."""
        return None

    @property
    def uses_builtin_network(self) -> bool:
        """Whether the descriptors are those of SFace."""
        return False

    @property
    def target_size(self) -> Size | None:
        """The size to which whole images are resized. None if faces are aligned instead."""
        return None

    @property
    def fitted_image_size(self) -> Size | None:
        """The common size of the small images to which the detector was fitted, if it was."""
        return None

    def get_vector_shape(self, sample_shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape of one input that needs no preprocessing.

        Parameters
        ----------
        sample_shape : tuple of int
            The shape of the model's training samples.

        Returns
        -------
        tuple of int
            The shape of a descriptor or, without a descriptor network, ``sample_shape``.
        """
        return sample_shape if self.descriptor_dimension is None else (self.descriptor_dimension,)

    def compute_descriptors(self, crops: Sequence[Array] | Array) -> Array:
        """Compute the descriptors of aligned crops. Requires `computes_descriptors`.

        Parameters
        ----------
        crops : array-like of shape (n_faces, 112, 112, 3)

        Returns
        -------
        ndarray of shape (n_faces, descriptor_dimension)
        """
        raise TypeError(f"{type(self).__name__} has no descriptor network.")

    def fetch_weights(self) -> None:  # noqa: B027
        """Download and verify the weights of the networks, so that a failure is raised once, before any work."""

    @abstractmethod
    def _extract_samples(self, image: ImageInput, options: ProcessingOptions) -> ProcessedImage:
        """Return the pixels or the faces of ``image``, without descriptors."""

    def _add_descriptors(self, processed_image: ProcessedImage, options: ProcessingOptions) -> None:  # noqa: B027
        """Add descriptors to the faces of ``processed_image``, in place."""

    def _try_extract_samples(self, image: ImageInput, options: ProcessingOptions) -> ProcessedImage | str:
        """Return a decoding error as its message, because its traceback would keep ``image`` alive."""
        try:
            return self._extract_samples(image, options)
        except ImageDecodeError as error:
            return str(error)
