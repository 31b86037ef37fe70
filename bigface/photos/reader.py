"""The preprocessor that detects, aligns and describes faces."""

import hashlib
import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from bigface.errors import InputError, Parameter
from bigface.linalg.blocks import Array
from bigface.photos.alignment import CROP_SIDE, brighten_crop, fit_alignment_transform, is_blank
from bigface.photos.crop_resizer import CropResizer, parse_size
from bigface.photos.decoding import ImageDecodeError, ImageInput, Size, read_upright_size
from bigface.photos.detection import Detection
from bigface.photos.fixed_landmarks import FixedLandmarks
from bigface.photos.graph_rewriting import quantize_to_int8
from bigface.photos.inference import InferenceSession
from bigface.photos.lazy_image import LazyImage
from bigface.photos.memory import DecodingPlan, plan_decoding
from bigface.photos.multiscale_detection import compute_scan_step, detect_multiscale
from bigface.photos.network_input import NetworkInput, get_declared_size, get_legacy_scaling
from bigface.photos.openvino_session import OpenVinoSession, infer_scaling, is_int8_enabled, read_model
from bigface.photos.preprocessor import Preprocessor, ProcessedImage, ProcessingOptions, SampleFormat
from bigface.photos.weights import SFACE, YUNET, compute_sha256, locate_custom_network

CROP_SHAPE = (CROP_SIDE, CROP_SIDE, 3)
MAX_CROP_SIDE = 200
"""Images that all have one size, and no side longer than this, may be cropped faces."""

_PREPROCESSING_VERSION = "arcface-112 brightened"
"""Part of the signature. Change it with any change that makes new descriptors incomparable with stored ones."""
_LEGACY_INPUT = NetworkInput(size=(CROP_SIDE, CROP_SIDE))
"""The input of SFace, and of any network in formats 1 and 2."""


class Box(NamedTuple):
    """The bounding box of a face.

    Attributes
    ----------
    left, top, right, bottom : int
        Pixel coordinates in the upright image, that is, after its EXIF orientation is applied.
    """

    left: int
    top: int
    right: int
    bottom: int


@dataclass(frozen=True, eq=False)
class Face:
    """A face that `FaceReader` detected.

    Attributes
    ----------
    box : Box
    confidence : float
        The detector's confidence, from 0 to 1.
    prominence : float
        The size of the face, weighted by its closeness to the image's center. Only ratios within one image are
        meaningful.
    crop : uint8 ndarray of shape (112, 112, 3)
        The aligned face, in RGB.
    descriptor : float32 ndarray of shape (descriptor_dimension,) or None
        The network's output, normalized to unit length. None in the result of `FaceReader.detect_faces`.
    """

    box: Box
    confidence: float
    prominence: float
    crop: Array
    descriptor: Array | None = None


@dataclass(frozen=True)
class FaceReader(Preprocessor):
    """Detect, align and describe the faces in images. An instance is thread-safe.

    ``FaceReader()`` uses the built-in networks, YuNet and SFace. Use `from_network` for another descriptor network,
    and `fit_to_images` for small crops: they set the parameters below.

    Parameters
    ----------
    network : str, optional
        The path of a custom descriptor network. None selects SFace.
    network_sha256 : str, optional
        The SHA-256 of the descriptor network's file.
    width : int, default 128
        The dimension of a descriptor.
    size : (width, height), optional
        The common size of the small images to which the reader was fitted. If it is set, each descriptor is the mean
        over a crop and its mirror image.
    registration : FixedLandmarks, optional
        The median landmarks of the images of that size, if they are tight crops.
    network_input : NetworkInput, optional
        The input of the custom network. None for SFace, and for a reader stored in format 1 or 2.
    has_legacy_input : bool, default True
        Whether formats 1 and 2 gave this network the same input, so that their descriptors are comparable.

    Examples
    --------
    >>> import numpy as np
    >>> from bigface.photos.reader import FaceReader
    >>> FaceReader().faces(np.zeros((100, 100, 3), np.uint8))
    []
    """

    mode: ClassVar[str] = "detect"
    detects_faces: ClassVar[bool] = True
    computes_descriptors: ClassVar[bool] = True
    inference_bytes: ClassVar[int] = 200_000_000
    images_per_task: ClassVar[int] = 24

    network: str | None = None
    network_sha256: str = SFACE.sha256
    width: int = 128
    size: Size | None = None
    registration: FixedLandmarks | None = None
    network_input: NetworkInput | None = None
    has_legacy_input: bool = True

    @classmethod
    def from_network(
        cls,
        network: str | os.PathLike | None = None,
        *,
        channels: str | None = None,
        scaling: str | None = None,
        size: Size | str | int | None = None,
    ) -> "FaceReader":
        """Create a reader with the built-in descriptor network, or with an ArcFace-style ONNX file.

        Parameters
        ----------
        network : path, optional
            The ONNX file. By default, the built-in network is used.
        channels : {"rgb", "bgr"}, default "rgb"
            The channel order of the network's input.
        scaling : {"-1..1", "0..1", "0..255", "imagenet"}, optional
            The range of its input values. By default it is inferred from the network's own preprocessing.
        size : (width, height), optional
            The size of its input. By default the size that the file declares, or else 112 x 112.

        Returns
        -------
        FaceReader
        """
        requested_input = NetworkInput(channels or "rgb", scaling, None if size is None else parse_size(size))
        if network is None:
            if requested_input != NetworkInput():
                raise InputError("channels, scaling and size describe the input of a network. Also give network.")
            return cls()
        path = Path(network).expanduser().absolute()
        if not path.is_file():
            raise InputError(f"{network} is not a file: give the path of an ArcFace-style ONNX file.")
        if compute_sha256(path) == SFACE.sha256 and requested_input == NetworkInput():
            return cls()
        try:
            return cls._from_onnx_file(path, requested_input)
        except (RuntimeError, ValueError):
            raise InputError(
                f"{network} cannot describe faces: give one ONNX file that maps a 3-channel image to a vector. "
                "If it needs an input size that it does not declare, give that with ",
                Parameter("network_size"),
                ".",
            ) from None

    @classmethod
    def _from_onnx_file(cls, path: Path, requested_input: NetworkInput) -> "FaceReader":
        """Complete ``requested_input`` from the model, and run the model once to get its output dimension."""
        model = read_model(path)
        size = requested_input.size or get_declared_size(model) or (CROP_SIDE, CROP_SIDE)
        scaling = requested_input.scaling or infer_scaling(model, size)
        network_input = replace(requested_input, size=size, scaling=scaling)
        has_legacy_input = network_input == replace(_LEGACY_INPUT, scaling=get_legacy_scaling(model))
        sha256 = compute_sha256(path)
        if sha256 == SFACE.sha256 and has_legacy_input:
            return cls()
        del model  # The session reads its own copy.
        blank_crop = np.zeros((*size[::-1], 3), np.uint8)
        (output,) = _get_descriptor_session(str(path), sha256, network_input).run_batch([blank_crop])
        if output.ndim < 4 and output.shape[-1:] == (1,):
            raise ValueError("The output is a column of scores, as a detector's is.")
        (dimension,) = output.squeeze().shape
        return cls(str(path), sha256, dimension, network_input=network_input, has_legacy_input=has_legacy_input)

    @classmethod
    def from_json(cls, entry: dict[str, Any] | None) -> "FaceReader | None":
        """Deserialize a reader.

        Parameters
        ----------
        entry : dict or None
            The result of `to_json`, from any format version.

        Returns
        -------
        FaceReader or None
            None if ``entry`` is None.
        """
        if not entry:
            return None
        size = entry["size"] and tuple(entry["size"])
        registration = entry["registration"] and FixedLandmarks.from_json(entry["registration"])
        reader = cls(entry["network"], entry["network_sha256"], entry["width"], size, registration)
        if not entry.get("network_input"):
            return reader
        network_input = NetworkInput.from_json(entry["network_input"])
        return replace(reader, network_input=network_input, has_legacy_input=entry["has_legacy_input"])

    def to_json(self) -> dict[str, Any]:
        """Serialize this reader.

        Returns
        -------
        dict
            The entry ``reader`` of a manifest.
        """
        return {
            "network": self.network,
            "network_sha256": self.network_sha256,
            "width": self.width,
            "size": self.size,
            "registration": self.registration and self.registration.to_json(),
            "network_input": self.network_input and self.network_input.to_json(),
            "has_legacy_input": self.has_legacy_input,
        }

    def to_manifest_entries(self) -> dict[str, Any]:
        return {"loader": None, "reader": self.to_json()}

    @property
    def signature(self) -> str:
        """A hash of the networks and the preprocessing. Descriptors are comparable only if it is equal."""
        text = f"{self.network_sha256} {YUNET.sha256} {_PREPROCESSING_VERSION}"
        if self.network_input and not self.has_legacy_input:
            text += f" {self.network_input.channels} {self.network_input.scaling} {self.network_input.size}"
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    @property
    def descriptor_dimension(self) -> int:
        return self.width

    @property
    def uses_builtin_network(self) -> bool:
        return self.network is None

    @property
    def fitted_image_size(self) -> Size | None:
        return self.size

    def get_sample_format(self, keep_pixels: bool = True) -> SampleFormat:
        if keep_pixels:
            return SampleFormat(CROP_SHAPE, "uint8", CropResizer.from_shape(CROP_SHAPE), self)
        return SampleFormat((self.width,), "float32", None, self)

    def plan_decoding(self, image: ImageInput, max_bytes: float) -> DecodingPlan:
        return plan_decoding(image, max_bytes, lambda image_size: compute_scan_step(math.prod(image_size)))

    def fetch_weights(self) -> None:
        YUNET.resolve_path()
        _locate_descriptor_weights(self.network, self.network_sha256)

    def resolve_network_input(self) -> NetworkInput:
        """Return the input of the descriptor network. If its scaling was not stored, the network's file is read.

        Returns
        -------
        NetworkInput
        """
        if self.network_input:
            return self.network_input
        model = read_model(_locate_descriptor_weights(self.network, self.network_sha256))
        return replace(_LEGACY_INPUT, scaling=get_legacy_scaling(model))

    def fit_to_images(self, images: Sequence[ImageInput]) -> "FaceReader":
        """Adapt the reader to a data set of small images of one size.

        Parameters
        ----------
        images : sequence of bytes, PIL.Image.Image or ndarray
            A sample of the data set. Unreadable images are ignored.

        Returns
        -------
        FaceReader
            A copy with ``size`` and ``registration``, or this reader if the images are large or differ in size.
        """
        sizes = set(filter(None, map(read_upright_size, images)))
        if len(sizes) != 1:
            return self
        size = sizes.pop()
        if max(size) > MAX_CROP_SIDE:
            return self
        decoded_images = []
        for image in images:
            with suppress(ImageDecodeError):  # The pass over the whole data set reports it.
                lazy_image = LazyImage(image)
                lazy_image.decode_at_scale(1)
                decoded_images.append(lazy_image)
        return replace(self, size=size, registration=FixedLandmarks.from_images(decoded_images))

    def faces(self, photo: ImageInput, threads: int = 1) -> list[Face]:
        """Detect, align and describe every face in an image.

        Parameters
        ----------
        photo : bytes, PIL.Image.Image or ndarray of shape (height, width) or (height, width, 3)
            The image. `bigface.photos.decoding.as_photo` converts a path or an open file.
        threads : int, default 1
            The number of threads for each inference.

        Returns
        -------
        list of Face
            The faces with their descriptors, by descending prominence.
        """
        return self._describe_faces(self.detect_faces(photo, threads), threads)

    def detect_faces(self, image: ImageInput, thread_count: int = 1, min_reduction: int = 1) -> list[Face]:
        """Detect and align every face in an image, without computing descriptors.

        Parameters
        ----------
        image : bytes, PIL.Image.Image or ndarray of shape (height, width) or (height, width, 3)
        thread_count : int, default 1
            The number of threads for each inference.
        min_reduction : {1, 2, 4, 8}, default 1
            The minimum factor by which a JPEG is reduced as it is decoded, from `plan_decoding`.

        Returns
        -------
        list of Face
            The faces, by descending prominence.
        """
        lazy_image = LazyImage(image, min_reduction)
        if self.registration and read_upright_size(image) == self.size:
            detections = self.registration.detect_faces(lazy_image)
        else:
            detections = detect_multiscale(lazy_image, thread_count)
        faces = []
        for detection in detections:
            crop = lazy_image.warp_region(fit_alignment_transform(detection.landmarks), CROP_SIDE)
            if not is_blank(crop):
                box = _compute_box(detection, lazy_image.size)
                faces.append(Face(box, detection.confidence, _compute_prominence(detection, lazy_image.size), crop))
        return sorted(faces, key=lambda face: -face.prominence)

    def compute_descriptors(
        self, crops: Sequence[Array] | Array, thread_count: int = 1, unmodified: bool = False
    ) -> Array:
        """Compute the descriptors of aligned crops.

        Parameters
        ----------
        crops : uint8 array-like of shape (n_faces, 112, 112, 3)
        thread_count : int, default 1
            The number of threads for each inference.
        unmodified : bool, default False
            Skip the brightness correction and the mirror image, for a baseline.

        Returns
        -------
        float32 ndarray of shape (n_faces, descriptor_dimension)
            Rows of unit length.
        """
        network_input = self.network_input or _LEGACY_INPUT
        session = _get_descriptor_session(self.network, self.network_sha256, network_input)
        descriptors = np.zeros((len(crops), self.width), np.float32)
        for descriptor, crop in zip(descriptors, crops, strict=True):
            if crop.shape != CROP_SHAPE or crop.dtype != np.uint8:
                raise InputError(f"An aligned crop is uint8 of shape {CROP_SHAPE}, not {crop.dtype} of {crop.shape}.")
            pixels = network_input.resize_crop(crop if unmodified else brighten_crop(crop))
            views = [pixels, pixels[:, ::-1]] if self.size and not unmodified else [pixels]
            for output in session.run_batch(views, thread_count):
                descriptor += output.ravel()
        return descriptors / np.linalg.norm(descriptors, axis=1, keepdims=True).clip(min=1e-30)

    def _extract_samples(self, image: ImageInput, options: ProcessingOptions) -> ProcessedImage:
        with options.reserve_memory(image) as min_reduction:
            return ProcessedImage(faces=self.detect_faces(image, options.thread_count, min_reduction))

    def _add_descriptors(self, processed_image: ProcessedImage, options: ProcessingOptions) -> None:
        faces = processed_image.faces
        if faces:
            face_count = len(faces) if options.describe_all_faces else 1
            faces[:face_count] = self._describe_faces(faces[:face_count], options.thread_count)

    def _describe_faces(self, faces: list[Face], thread_count: int) -> list[Face]:
        """Return copies of ``faces`` that have descriptors."""
        descriptors = self.compute_descriptors([face.crop for face in faces], thread_count)
        return [replace(face, descriptor=descriptor) for face, descriptor in zip(faces, descriptors, strict=True)]


def _compute_box(detection: Detection, image_size: complex) -> Box:
    """Return the box of ``detection``, clipped to the image and rounded to whole pixels."""
    top_left = detection.center - detection.size / 2
    bottom_right = detection.center + detection.size / 2
    edges = [top_left.real, top_left.imag, bottom_right.real, bottom_right.imag]
    return Box(*map(round, np.clip(edges, 0, [image_size.real, image_size.imag] * 2)))


def _compute_prominence(detection: Detection, image_size: complex) -> float:
    """Return the box's diagonal times a weight that is 1 at the image's center and about 1/3 halfway to a corner."""
    relative_offset = abs(2 * detection.center - image_size) / abs(image_size)
    return abs(detection.size) * math.exp(-4 * relative_offset**2)


def _locate_descriptor_weights(network: str | None, sha256: str) -> Path:
    return SFACE.resolve_path() if network is None else locate_custom_network(network, sha256)


@cache
def _get_descriptor_session(network: str | None, sha256: str, network_input: NetworkInput) -> InferenceSession:
    locate_weights = partial(_locate_descriptor_weights, network, sha256)
    input_shape = network_input.size and network_input.size[::-1]
    rewrite_graph = quantize_to_int8 if network is None and is_int8_enabled() else None
    return OpenVinoSession(locate_weights, input_shape, rewrite_graph, network_input.scaling, network_input.channels)
