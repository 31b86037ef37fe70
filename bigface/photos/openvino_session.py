"""CPU inference with OpenVINO. No other module imports OpenVINO."""

import importlib
import os
import platform
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from bigface.linalg.blocks import Array
from bigface.photos import network_input
from bigface.photos.decoding import Size
from bigface.photos.inference import InferenceSession

_CONVERTER_MODULE = "openvino.tools.ovc"
_KERNEL_CACHE_CAPACITY = 400
"""Enough compiled kernels for about eight input shapes, at 3 MB each. The default cache grows to 600 MB."""

_request_pool_lock = threading.Lock()
_import_lock = threading.Lock()


class OpenVinoSession(InferenceSession):
    """An ONNX network that is loaded on first use, and run on one image at a time.

    Parameters
    ----------
    locate_weights : callable
        Returns the path of the ONNX file.
    input_shape : (height, width) or None
        None accepts any size.
    rewrite_graph : callable, optional
        A function of `bigface.photos.graph_rewriting`.
    scaling, channels : str
        As in `NetworkInput`.
    """

    def __init__(
        self,
        locate_weights: Callable[[], Path],
        input_shape: tuple[int, int] | None,
        rewrite_graph: Callable[[ModuleType, Any], Any] | None = None,
        scaling: str | None = None,
        channels: str = "rgb",
    ) -> None:
        self._locate_weights = locate_weights
        self._input_shape = input_shape
        self._rewrite_graph = rewrite_graph
        self._scaling = scaling
        self._channels = channels
        self._model: Any = None
        self._compile_lock = threading.Lock()
        self._idle_requests_by_thread_count: dict[int, list[Any]] = defaultdict(list)

    def run_batch(self, images: Iterable[Array], thread_count: int = 1) -> list[Array]:
        # A compiled model serializes its callers, so each caller takes an idle one from the pool or compiles another.
        idle_requests = self._idle_requests_by_thread_count[thread_count]
        with _request_pool_lock:
            request = idle_requests.pop() if idle_requests else None
        request = request or self._compile_request(thread_count)
        outputs = [request.infer({0: pixels[None]}, share_inputs=True)[0] for pixels in images]
        idle_requests.append(request)
        return outputs

    def _compile_request(self, thread_count: int) -> Any:
        """Compile another copy of the model, and return an inference request for it."""
        with self._compile_lock:
            if self._model is None:
                self._model = self._load_model()
            config = {
                "INFERENCE_NUM_THREADS": thread_count,
                "NUM_STREAMS": 1,
                "ENABLE_CPU_PINNING": False,
                "INFERENCE_PRECISION_HINT": "bf16" if _is_bfloat16_enabled() else "f32",
                "CPU_RUNTIME_CACHE_CAPACITY": _KERNEL_CACHE_CAPACITY,
            }
            return _get_core().compile_model(self._model, "CPU", config).create_infer_request()

    def _load_model(self) -> Any:
        """Return the rewritten model, with preprocessing for uint8 RGB input."""
        openvino = _import_openvino()
        model = read_model(self._locate_weights())
        _reshape_input(model, self._input_shape or (-1, -1))
        output_node = self._rewrite_graph(openvino, model) if self._rewrite_graph else model.get_results()[0]
        scaling = self._scaling or network_input.get_legacy_scaling(model)
        return _prepend_preprocessing(model, output_node.output(0), scaling, self._channels)


def read_model(path: Path) -> Any:
    """Return the OpenVINO model of an ONNX file."""
    return _get_core().read_model(path.read_bytes())


def infer_scaling(model: Any, size: Size) -> str:
    """Return the input scaling that the model's own preprocessing, if it has any, turns into normalized values.

    The preprocessing is run on noise, so the result does not depend on which operations express it.
    """
    if model.inputs[0].element_type.is_integral():
        return "0..255"
    _reshape_input(model, size[::-1])
    noise = np.random.default_rng(0).integers(0, 256, (1, *size[::-1], 3), np.uint8)

    def compute_error(scaling: str) -> float:
        model_copy = model.clone()
        image_node = _import_openvino().opset13.convert(network_input.find_preprocessed_image(model_copy), "f32")
        preprocessing = _prepend_preprocessing(model_copy, image_node.output(0), scaling, "rgb")
        config = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
        compiled_preprocessing = _get_core().compile_model(preprocessing, "CPU", config)
        return network_input.compute_normalization_error(compiled_preprocessing(noise)[0])

    # Rounding resolves a tie, as for a model that standardizes each image, to the first scaling on every processor.
    return min(network_input.INFERRED_SCALINGS, key=lambda scaling: round(compute_error(scaling), 2))


def is_int8_enabled() -> bool:
    """Return whether to quantize the built-in descriptor network. OpenVINO has int8 kernels only for x86."""
    return _is_feature_enabled("BIGFACE_INT8") and platform.machine() in ("x86_64", "AMD64")


def _is_bfloat16_enabled() -> bool:
    if not _is_feature_enabled("BIGFACE_BFLOAT16"):
        return False
    return "BF16" in _get_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def _is_feature_enabled(variable_name: str) -> bool:
    """Return True unless the environment variable ``variable_name`` turns its feature off."""
    return os.environ.get(variable_name, "").lower() not in ("0", "false", "no", "off")


def _reshape_input(model: Any, input_shape: tuple[int, int]) -> None:
    """Set the input of ``model`` to one image of ``input_shape``: height and width, where -1 is dynamic."""
    tensor_shape = [1, *input_shape, 3] if network_input.is_channels_last(model) else [1, 3, *input_shape]
    model.reshape({model.inputs[0]: tensor_shape})


def _prepend_preprocessing(model: Any, output: Any, scaling: str, channels: str) -> Any:
    """Return a model from uint8 RGB of shape (1, height, width, 3) to ``output``. It reuses the nodes of ``model``."""
    openvino = _import_openvino()
    ops = openvino.opset13
    tensor = model.inputs[0]
    channel_axis = 3 if network_input.is_channels_last(model) else 1
    sides = [side for axis, side in enumerate(tensor.partial_shape) if axis not in (0, channel_axis)]
    pixels = ops.parameter(openvino.PartialShape([openvino.Dimension(1), *sides, openvino.Dimension(3)]), np.uint8)
    values = ops.convert(pixels if channel_axis == 3 else ops.transpose(pixels, [0, 3, 1, 2]), "f32")
    if scaling != "0..255":
        constant_shape = [-1 if axis == channel_axis else 1 for axis in range(4)]
        offset, divisor = (
            np.array(term, np.float32).reshape(constant_shape) for term in network_input.SCALINGS[scaling]
        )
        values = ops.subtract(ops.divide(values, divisor), offset / divisor)
    if channels == "bgr":
        values = ops.gather(values, [2, 1, 0], channel_axis)
    tensor.replace(ops.convert(values, tensor.element_type).output(0))
    return openvino.Model([output], [pixels])


@cache
def _get_core() -> Any:
    return _import_openvino().Core()


@cache
def _import_openvino() -> ModuleType:
    """Import OpenVINO without its model converter, which sends telemetry. OpenVINO ignores that import's failure."""
    with _import_lock:
        sys.modules.setdefault(_CONVERTER_MODULE, None)  # type: ignore[arg-type]
        try:
            return importlib.import_module("openvino")
        finally:
            if sys.modules[_CONVERTER_MODULE] is None:
                del sys.modules[_CONVERTER_MODULE]
