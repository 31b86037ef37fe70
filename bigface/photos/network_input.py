"""The input that a network expects: channel order, scaling and size."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from bigface.errors import require_choice
from bigface.linalg.blocks import Array
from bigface.photos.decoding import Size

SCALINGS: dict[str, tuple[Any, Any]] = {
    "-1..1": (127.5, 127.5),
    "0..1": (0, 255),
    "0..255": (0, 1),
    "imagenet": ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
}
"""The offset and the divisor that are applied to RGB values of 0..255."""
INFERRED_SCALINGS = ("-1..1", "0..1", "0..255")

_WEIGHTED_LAYERS = ("Convolution", "GroupConvolution", "MatMul")
_NORMALIZED_DEVIATION = 3**-0.5
"""The standard deviation of uniform noise in -1..1."""


@dataclass(frozen=True)
class NetworkInput:
    """How an RGB image becomes a network's input tensor."""

    channels: str = "rgb"
    scaling: str | None = None
    """A key of `SCALINGS`. None selects the result of `get_legacy_scaling`."""
    size: Size | None = None
    """Width and height. None accepts any."""

    def __post_init__(self) -> None:
        require_choice("network_channels", self.channels, ("rgb", "bgr"))
        if self.scaling is not None:
            require_choice("network_scaling", self.scaling, tuple(SCALINGS))

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> "NetworkInput":
        return cls(entry["channels"], entry["scaling"], tuple(entry["size"]))

    def to_json(self) -> dict[str, Any]:
        return {"channels": self.channels, "scaling": self.scaling, "size": self.size}

    def resize_crop(self, crop: Array) -> Array:
        """Resize an aligned crop to ``size``. A narrower input, such as 96 x 112, gets the center of the crop."""
        if self.size in (None, crop.shape[1::-1]):
            return crop
        return np.asarray(ImageOps.fit(Image.fromarray(crop), self.size, Image.Resampling.BICUBIC))


def is_channels_last(model: Any) -> bool:
    """Return whether the input of an OpenVINO model has the layout NHWC."""
    dimensions = model.inputs[0].partial_shape
    return len(dimensions) == 4 and dimensions[3].is_static and dimensions[3].get_length() == 3


def get_declared_size(model: Any) -> Size | None:
    """Return the width and height of an OpenVINO model's input, or None if they are dynamic."""
    dimensions = list(model.inputs[0].partial_shape)
    height, width = dimensions[1:3] if is_channels_last(model) else dimensions[2:]
    return (width.get_length(), height.get_length()) if width.is_static and height.is_static else None


def get_legacy_scaling(model: Any) -> str:
    """Return the scaling of networks in formats 1 and 2, which did not store it: 0..255 if arithmetic comes first."""
    nodes = [model.inputs[0].node]
    while nodes:
        node = nodes.pop()
        if node.get_type_name() in ("Add", "Subtract", "Multiply", "Divide"):
            return "0..255"
        if node.get_type_name() in ("Parameter", "Convert", "Identity", "Transpose"):
            nodes += [consumer.get_node() for consumer in node.output(0).get_target_inputs()]
    return "-1..1"


def find_preprocessed_image(model: Any) -> Any:
    """Return the graph's value after its own preprocessing: the image as it enters the first weighted layer.

    The model's input shape must be static. Without a weighted layer, it is the last value of the image's size.
    """
    image = model.inputs[0]
    value_count = math.prod(image.shape)
    image_nodes = {image.node.get_name()}
    for node in model.get_ordered_ops():
        operands = [value for value in node.input_values() if value.node.get_name() in image_nodes]
        if not operands or node.get_type_name() in ("ShapeOf", "Result"):
            continue
        if node.get_type_name() in _WEIGHTED_LAYERS:
            return operands[0]
        image_nodes.add(node.get_name())
        if node.output(0).partial_shape.is_static and math.prod(node.output(0).shape) == value_count:
            image = node.output(0)
    return image


def compute_normalization_error(values: Array) -> float:
    """Return the distance of preprocessed uniform noise from zero mean and the range -1..1, which layers expect."""
    deviation = float(values.std(dtype=float))
    if not deviation > 0:
        return math.inf
    mean_error = abs(float(values.mean(dtype=float))) / deviation
    scale_error = abs(math.log(deviation / _NORMALIZED_DEVIATION))
    return mean_error + scale_error
