"""Graph optimizations for the built-in networks.

Each public function takes the OpenVINO module and a model, modifies the model, and returns its output node.
"""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np

from bigface.linalg.blocks import Array, iter_slices

_CLIP_STANDARD_DEVIATIONS = 10
"""The quantization range around an activation's mean. It balances the clipping error and the rounding error."""
_OUTPUT_CHANNEL_BATCH_SIZE = 16
_MIN_QUANTIZED_INPUT_CHANNELS = 64
"""Layers with fewer input channels are no faster in int8."""


def rewrite_detector_graph(openvino: ModuleType, model: Any) -> Any:
    """Make YuNet take RGB instead of BGR, and concatenate its 4 outputs at 3 strides into one row for each cell."""
    first_convolution = next(node for node in model.get_ordered_ops() if node.get_type_name() == "Convolution")
    weights = first_convolution.input_value(1)
    weights.replace(openvino.op.Constant(weights.node.data[:, ::-1].copy()).output(0))
    ops = openvino.opset13
    outputs = [result.input_value(0) for result in model.get_results()]
    column_groups = [ops.concat(outputs[start : start + 3], 1) for start in range(0, len(outputs), 3)]
    return ops.concat(column_groups, 2)


def quantize_to_int8(openvino: ModuleType, model: Any) -> Any:
    """Quantize SFace's 1 x 1 convolutions and its last layer, which account for most of its computation.

    No calibration images are needed: each such layer follows a batch normalization, which gives the channel ranges.
    """
    for layer in model.get_ordered_ops():
        if layer.get_type_name() not in ("Convolution", "GroupConvolution", "MatMul"):
            continue
        weights = layer.input_value(1)
        if weights.shape[1] >= _MIN_QUANTIZED_INPUT_CHANNELS:
            layer.output(0).replace(_build_int8_layer(openvino.opset13, layer).output(0))
        else:
            # OpenVINO would mistake the file's block-quantized weights for those of an int8 layer.
            float_weights = np.concatenate(list(_iter_dequantized_weights(layer))).reshape(weights.shape)
            weights.replace(openvino.op.Constant(float_weights).output(0))
    return model.get_results()[0]


def _build_int8_layer(ops: ModuleType, layer: Any) -> Any:
    """Return a node that computes ``layer`` on quantized activations and weights.

    With x = scale * (levels - zero_point) in each channel, W x = (W scale) levels - (W scale) zero_point.
    """
    input_node = _find_upstream_node(layer.input_value(0), "PRelu", "BatchNormInference")
    weight_shape = tuple(layer.input_value(1).shape)
    low, high = _estimate_activation_range(input_node)
    input_scales = (high - low) / 255
    zero_points = np.rint(-low / input_scales)
    input_bounds = ((input_scales * (level - zero_points)).reshape(1, -1, 1, 1) for level in (0, 255))
    levels = ops.fake_quantize(input_node, *input_bounds, np.float32(0), np.float32(255), 256)

    quantized_batches = [
        _quantize_weights(weights.reshape(len(weights), len(input_scales), -1) * input_scales[:, None], zero_points)
        for weights in _iter_dequantized_weights(layer)
    ]
    int8_weights, output_scales, output_offsets = map(np.concatenate, zip(*quantized_batches, strict=True))
    spatial_axes = (1,) * (len(weight_shape) - 2)
    weight_node = ops.convert(ops.constant(int8_weights.reshape(weight_shape)), "f32")
    weight_node = ops.multiply(weight_node, output_scales.reshape(-1, 1, *spatial_axes))
    if layer.get_type_name() == "MatMul":
        product = ops.matmul(ops.reshape(levels, [1, -1], False), weight_node, False, True)
    else:
        product = ops.convolution(levels, weight_node, [1, 1], [0, 0], [0, 0], [1, 1])
    return ops.add(product, output_offsets.reshape(1, -1, *spatial_axes))


def _quantize_weights(weights: Array, zero_points: Array) -> tuple[Array, Array, Array]:
    """Return int8 weights, and each output's scale and offset, for ``weights`` of (outputs, channels, positions)."""
    scales = np.abs(weights).max(axis=(1, 2)).clip(min=1e-30) / 127
    rounded_weights = np.rint(weights / scales[:, None, None])
    offsets = -scales * (rounded_weights.sum(axis=2) * zero_points).sum(axis=1)
    return rounded_weights.astype(np.int8), scales, offsets


def _iter_dequantized_weights(layer: Any) -> Iterator[Array]:
    """Yield the float32 weights of ``layer`` in batches of output channels, which saves 100 MB.

    The file stores integers, with a zero point and a scale for each block.
    """
    shifted_value, scale_value = _find_upstream_node(layer.input_value(1), "Multiply").input_values()
    operands = (*shifted_value.node.input_values(), scale_value)
    integers, zero_points, scales = (_find_upstream_node(operand, "Constant").data for operand in operands)
    zero_points = zero_points.reshape(len(integers), -1, 1)
    scales = scales.reshape(len(integers), -1, 1)
    blocks = integers.reshape(*zero_points.shape[:2], -1)
    for output_slice in iter_slices(len(blocks), _OUTPUT_CHANNEL_BATCH_SIZE):
        yield (blocks[output_slice] - zero_points[output_slice].astype(np.float32)) * scales[output_slice]


def _find_upstream_node(value: Any, *type_names: str) -> Any:
    """Return the nearest node with one of ``type_names``, following first inputs back from ``value``."""
    node = value.node
    return node if node.get_type_name() in type_names else _find_upstream_node(node.input_value(0), *type_names)


def _estimate_activation_range(node: Any) -> tuple[Array, Array]:
    """Return the minimum and maximum of each channel after a batch normalization, or after a PReLU of one."""
    constants = [value.node.data.ravel() for value in node.input_values()[1:]]
    if node.get_type_name() == "PRelu":
        low, high = _estimate_activation_range(node.input_value(0).node)
        negative_slopes = constants[0]
        return np.minimum(low * negative_slopes, -1e-4), np.maximum(high, low * negative_slopes)
    scale, shift, _, variance = constants
    epsilon = np.float32(node.get_attributes()["epsilon"])
    radius = _CLIP_STANDARD_DEVIATIONS * np.abs(scale) * np.sqrt(variance / (variance + epsilon))
    return np.minimum(shift - radius, -1e-4), np.maximum(shift + radius, 1e-4)
