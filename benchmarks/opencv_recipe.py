"""OpenCV's reference pipeline for YuNet and SFace, tuned: one process per core, and reduced decoding of large JPEGs."""

import multiprocessing
import os
from functools import cache, partial

import cv2
import numpy as np

from benchmarks.datasets import SCRATCH_DIRECTORY

_YUNET_PATH = SCRATCH_DIRECTORY / "yunet.onnx"
_SFACE_PATH = SCRATCH_DIRECTORY / "sface-float32.onnx"
_MIN_CONFIDENCE = 0.8


def save_networks():
    """Write both networks for OpenCV. It rejects the block-quantized SFace, so constant folding makes that float32."""
    import onnx
    from onnx.numpy_helper import from_array, to_array
    from onnx.reference import ReferenceEvaluator

    from bigface.photos import weights

    model = onnx.load(weights.SFACE.resolve_path())
    graph = model.graph
    constants = {tensor.name: to_array(tensor) for tensor in graph.initializer}
    remaining_nodes = []
    for node in graph.node:
        if node.input and all(name in constants for name in node.input):
            node_graph = onnx.helper.make_graph([node], "step", [], [onnx.ValueInfoProto(name=node.output[0])])
            evaluator = ReferenceEvaluator(onnx.helper.make_model(node_graph, opset_imports=model.opset_import))
            constants[node.output[0]] = evaluator.run(None, constants)[0]
        else:
            remaining_nodes.append(node)
    input_names = {name for node in remaining_nodes for name in node.input}
    initializers = [from_array(value, name) for name, value in constants.items() if name in input_names]
    folded_graph = onnx.helper.make_graph(remaining_nodes, "sface", graph.input[:1], graph.output, initializers)
    SCRATCH_DIRECTORY.mkdir(parents=True, exist_ok=True)
    onnx.save(onnx.helper.make_model(folded_graph, opset_imports=model.opset_import), _SFACE_PATH)
    _YUNET_PATH.write_bytes(weights.YUNET.resolve_path().read_bytes())


@cache
def _load_networks():
    detector = cv2.FaceDetectorYN.create(str(_YUNET_PATH), "", (250, 250), _MIN_CONFIDENCE)
    recognizer = cv2.FaceRecognizerSF.create(str(_SFACE_PATH), "")
    return detector, recognizer


def compute_descriptors(bgr_image, max_face_count=None):
    """Return the unit-length descriptors of up to ``max_face_count`` faces, in order of distance from the center."""
    detector, recognizer = _load_networks()
    image_size = bgr_image.shape[1::-1]
    if detector.getInputSize() != image_size:
        detector.setInputSize(image_size)
    _, detections = detector.detect(bgr_image)
    if detections is None:
        return []
    detections = sorted(detections, key=lambda box: np.hypot(*(2 * box[:2] + box[2:4] - image_size)))
    descriptors = [
        recognizer.feature(recognizer.alignCrop(bgr_image, detection))[0] for detection in detections[:max_face_count]
    ]
    return [descriptor / np.linalg.norm(descriptor) for descriptor in descriptors]


def process_files(paths, max_face_count=None, are_large=False):
    """Return `compute_descriptors` of each of ``paths``. If ``are_large``, decode them at a quarter of their size."""
    decode_flags = cv2.IMREAD_REDUCED_COLOR_4 if are_large else cv2.IMREAD_COLOR
    process_file = partial(_process_file, max_face_count, decode_flags)
    core_count = len(os.sched_getaffinity(0))
    with multiprocessing.get_context("fork").Pool(core_count, cv2.setNumThreads, [1]) as pool:
        return pool.map(process_file, paths, chunksize=1 if are_large else 16)


def _process_file(max_face_count, decode_flags, path):
    return compute_descriptors(cv2.imread(str(path), decode_flags), max_face_count)
