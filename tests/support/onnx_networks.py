"""Synthetic ONNX descriptor networks."""

import numpy as np
import onnx
from onnx.helper import make_graph, make_model, make_node, make_opsetid, make_tensor_value_info
from onnx.numpy_helper import from_array


def save_network(path, first_step="Identity", shape=("batch", 3, 112, 112)):
    """Save a network that applies the operator ``first_step`` and outputs the mean of each color channel."""
    constant_names = ["half"] if first_step == "Sub" else []
    spatial_axes = [2, 3] if shape[1] == 3 else [1, 2]
    nodes = [
        make_node(first_step, ["image", *constant_names], ["scaled"]),
        make_node("ReduceMean", ["scaled"], ["descriptor"], axes=spatial_axes, keepdims=0),
    ]
    inputs = [make_tensor_value_info("image", onnx.TensorProto.FLOAT, shape)]
    outputs = [make_tensor_value_info("descriptor", onnx.TensorProto.FLOAT, None)]
    initializers = [from_array(np.float32(127.5), name) for name in constant_names]
    graph = make_graph(nodes, "means", inputs, outputs, initializers)
    onnx.save(make_model(graph, opset_imports=[make_opsetid("", 13)]), path)
    return path
