"""The channel order, scaling and size of a custom network."""

import hashlib
import json

import numpy as np
import onnx
import pytest
from onnx.helper import make_graph, make_model, make_node, make_opsetid, make_tensor_value_info
from onnx.numpy_helper import from_array
from PIL import Image

import bigface as bf
from bigface.photos.network_input import NetworkInput
from bigface.photos.reader import CROP_SHAPE, FaceReader
from bigface.photos.weights import YUNET

COLOR = np.array([255, 20, 191])
CROPS = np.full((1, *CROP_SHAPE), COLOR, np.uint8)


def write_network(path, operations=(), sides=(112, 112), reads_shape=False):
    """Write a network that applies ``operations``, each an operator and its constants, and averages each channel."""
    constants = {"weights": np.eye(3, dtype=np.float32).reshape(3, 3, 1, 1)}
    nodes = []
    value = "image"
    for index, (operator, *operands) in enumerate(operations):
        names = [f"operand{index}_{position}" for position in range(len(operands))]
        constants |= dict(zip(names, map(np.float32, operands), strict=True))
        nodes.append(make_node(operator, [value, *names], [f"value{index}"]))
        value = f"value{index}"
    if reads_shape:
        nodes += [make_node("Shape", ["image"], ["shape"]), make_node("Reshape", [value, "shape"], ["reshaped"])]
        value = "reshaped"
    nodes.append(make_node("Conv", [value, "weights"], ["features"]))
    nodes.append(make_node("ReduceMean", ["features"], ["descriptor"], axes=[2, 3], keepdims=0))
    inputs = [make_tensor_value_info("image", 1, ("batch", 3, *sides))]
    outputs = [make_tensor_value_info("descriptor", 1, None)]
    graph = make_graph(nodes, "means", inputs, outputs, [from_array(array, name) for name, array in constants.items()])
    onnx.save(make_model(graph, opset_imports=[make_opsetid("", 13)]), path)
    return path


def assert_descriptor_direction(reader, expected):
    np.testing.assert_allclose(reader.compute_descriptors(CROPS)[0], expected / np.linalg.norm(expected), atol=0.01)


@pytest.mark.parametrize("reads_shape", [False, True])
@pytest.mark.parametrize(
    ("operations", "expected"),
    [
        ([], "-1..1"),
        ([("Mul", 1)], "-1..1"),
        ([("Mul", 127.5), ("Add", 127.5)], "-1..1"),
        ([("Sub", 127.5), ("Mul", 1 / 128)], "0..255"),
        ([("Div", 255)], "0..255"),
        ([("BatchNormalization", [1] * 3, [0] * 3, [120] * 3, [4000] * 3)], "0..255"),
        ([("Sub", 0.5), ("Div", 0.5)], "0..1"),
        ([("Sub", [[[0.485]], [[0.456]], [[0.406]]]), ("Div", 0.225)], "0..1"),
    ],
)
def test_scaling_is_inferred_from_the_graphs_preprocessing(operations, expected, reads_shape, tmp_path):
    reader = FaceReader.from_network(write_network(tmp_path / "network.onnx", operations, reads_shape=reads_shape))
    assert reader.network_input == NetworkInput("rgb", expected, (112, 112))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"channels": "bgr"}, COLOR[::-1] - 127.5),
        ({"scaling": "0..1"}, COLOR),
        ({"scaling": "imagenet", "channels": "bgr"}, ((COLOR / 255 - [0.485, 0.456, 0.406]) / 0.226)[::-1]),
        ({"size": "96x112"}, COLOR - 127.5),
    ],
)
def test_input_settings_affect_descriptors_signature_and_json(settings, expected, tmp_path):
    path = write_network(tmp_path / "network.onnx")
    reader = FaceReader.from_network(path, **settings)
    assert_descriptor_direction(reader, expected)
    assert reader.signature != FaceReader.from_network(path).signature
    assert FaceReader.from_json(json.loads(json.dumps(reader.to_json()))) == reader


@pytest.mark.parametrize(("sides", "expected"), [((160, 160), (160, 160)), ((112, 96), (96, 112)), ("hw", (112, 112))])
def test_size_defaults_to_the_declared_input_size(sides, expected, tmp_path):
    reader = FaceReader.from_network(write_network(tmp_path / "network.onnx", sides=sides))
    assert reader.network_input.size == expected
    assert_descriptor_direction(reader, COLOR - 127.5)


@pytest.mark.parametrize(
    ("operations", "expected", "is_comparable"),
    [([], COLOR - 127.5, True), ([("Sub", 127.5)], COLOR - 127.5, True), ([("Mul", 1)], COLOR, False)],
)
def test_format_2_readers_keep_their_signature_and_descriptors(operations, expected, is_comparable, tmp_path):
    path = write_network(tmp_path / "network.onnx", operations)
    sha256 = hashlib.sha256(path.read_bytes()).hexdigest()
    settings = {"network": str(path), "network_sha256": sha256, "width": 3, "size": None, "registration": None}
    reader = FaceReader.from_json(settings)
    signed_text = f"{sha256} {YUNET.sha256} arcface-112 brightened"
    assert reader.signature == hashlib.sha256(signed_text.encode()).hexdigest()[:16]
    assert_descriptor_direction(reader, expected)
    assert (FaceReader.from_network(path).signature == reader.signature) == is_comparable


def test_input_settings_apply_in_the_cli_python_and_jobs(lfw, tmp_path, cli):
    network = write_network(tmp_path / "network.onnx")
    paths = [tmp_path / "images" / label / "0.png" for label in ("ann", "bob")]
    for path, directory in zip(paths, sorted(lfw.iterdir()), strict=False):
        path.parent.mkdir(parents=True)
        Image.open(min(directory.iterdir())).save(path)
    expected = NetworkInput("bgr", "-1..1", (160, 160))
    command = ("ingest", tmp_path / "images", tmp_path / "faces", "--append", "--network", network)
    assert cli(*command, "--network-channels", "bgr", "--network-scaling", "-1..1", "--network-size", 160).code == 0
    assert cli(*command).code == cli(*command, "--network-size", "160x160").code == 0
    assert bf.FaceSet.open(tmp_path / "faces").reader.network_input == expected
    cli(*command, "--network-channels", "rgb").assert_fails("network_channels=bgr, not rgb")
    cli(*command, "--network-scaling", "2").assert_fails("network_scaling")
    cli(*command[:3], "--network-size", 160).assert_fails("Also give --network")

    recognizer = bf.Recognizer(network=network, network_channels="bgr", network_size=(160, 160), false_accept=None)
    bf.save(recognizer.fit(paths, ["ann", "bob"]), tmp_path / "model")
    assert bf.load(tmp_path / "model").model_.matcher.input_spec.preprocessor.network_input == expected

    (tmp_path / "job.toml").write_text(
        'source = "images"\nstore = "job-faces"\nmodels = "models"\n'
        '[ingest]\nnetwork = "network.onnx"\nnetwork_channels = "bgr"\nnetwork_size = 160\n'
    )
    cli("run", tmp_path / "job.toml")
    assert bf.FaceSet.open(tmp_path / "job-faces").reader.network_input == expected
