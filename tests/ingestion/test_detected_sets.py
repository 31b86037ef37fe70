"""Face sets of real images, in which faces are detected, selected and described."""

import io
import shutil
import subprocess
import sys

import numpy as np
import pytest
from helpers import write_images
from image_files import combine_side_by_side, save_images
from onnx_networks import save_network
from PIL import Image
from processes import measure_command_peak
from source_directory import count_calls, read_rows

import bigface as bf
from bigface.execution.executor import Executor
from bigface.ingestion.image_reading import read_images, read_labeled_images
from bigface.photos.reader import FaceReader

# Indices into single_face_images.
ANN, BOB, CY, DI = range(4)


@pytest.fixture(scope="module")
def single_face_images(lfw):
    """For each of six identities, up to five images that have one face."""
    directories = [directory for directory in sorted(lfw.iterdir()) if len(list(directory.iterdir())) == 10][:6]
    groups = [[Image.open(path).convert("RGB") for path in sorted(directory.iterdir())] for directory in directories]
    return [[image for image in group if len(FaceReader().detect_faces(image)) == 1][:5] for group in groups]


def get_box_sides(files, boxes):
    """Return, for each image made by `combine_side_by_side`, the half that contains the selected face."""
    pairs = zip(files, boxes, strict=True)
    return {file.rpartition("photos/")[2]: "left" if box[0] < 130 else "right" for file, box in pairs if "two" in file}


def get_selected_sides(faces):
    return get_box_sides(faces.files().tolist(), faces.boxes)


@pytest.fixture
def source(single_face_images, tmp_path):
    images = {
        f"{label}/{index}.png": single_face_images[identity][index]
        for label, identity in (("ann", ANN), ("bob", BOB))
        for index in range(3)
    }
    return save_images(tmp_path / "photos", images)


@pytest.fixture
def store(tmp_path):
    return tmp_path / "faces"


@pytest.fixture
def detection_calls(single_face_images, monkeypatch):
    return count_calls(monkeypatch, FaceReader, "detect_faces")


def test_face_set_stores_each_crop_box_and_descriptor(source, store, cli, chunk_read_counts):
    assert "detected" in cli("ingest", source, store).out
    faces = bf.FaceSet.open(store)
    expected = [faces.reader.faces((source / file).read_bytes())[0] for file in faces.column("file")]
    np.testing.assert_array_equal(faces[::-2].descriptors.compute(), [face.descriptor for face in expected[::-2]])
    assert faces[::-2].boxes.tolist() == [list(face.box) for face in expected[::-2]]
    assert not chunk_read_counts
    np.testing.assert_array_equal(faces.images.compute(), [face.crop for face in expected])


def test_copies_keep_descriptors_and_boxes_with_or_without_pixels(source, store, tmp_path, detection_calls):
    faces = bf.ingest(source, store)
    descriptor_set = bf.ingest(source, tmp_path / "no-pixels", pixels=False)
    detection_calls.clear()
    copies = [
        bf.FaceSet.from_arrays(faces[:2], None, tmp_path / "a").append(faces[2:], None).compact(),
        bf.ingest(store, tmp_path / "b"),
        bf.ingest(store, tmp_path / "c", pixels=False),
        bf.FaceSet.from_arrays(descriptor_set[:2], None, tmp_path / "d").append(faces[2:], None).compact(),
        descriptor_set,
    ]
    assert [copy.shape[1:] for copy in copies] == [(112, 112, 3)] * 2 + [(128,)] * 3
    for copy in copies:
        np.testing.assert_array_equal(copy.descriptors.compute(), faces.descriptors.compute())
        assert (copy.reader, copy.boxes.tolist()) == (faces.reader, faces.boxes.tolist())
        assert copy.files().tolist() == faces.files().tolist()
    assert bf.ingest(store, tmp_path / "crops", size=32).info()["faces"] == "cropped"
    assert not detection_calls


def test_descriptors_of_different_networks_cannot_be_mixed(source, store, tmp_path):
    other_network = save_network(tmp_path / "other.onnx")
    faces = bf.ingest(source, store)
    other_faces = bf.ingest(source, tmp_path / "other", network=other_network)
    for mix_networks in (
        lambda: faces.append(other_faces, None),
        lambda: faces.append(faces.images, faces.labels),
        lambda: bf.ingest(other_faces.path, store, append=True),
        lambda: bf.ingest(source, store, append=True, network=other_network),
        lambda: bf.ingest(store, tmp_path / "new", network=other_network),
    ):
        with pytest.raises(bf.InputError, match="network"):
            mix_networks()
    assert bf.FaceSet.open(store).version == 1


def test_auto_mode_checks_every_image_and_a_store_keeps_its_mode(single_face_images, tmp_path, store, monkeypatch):
    monkeypatch.setattr("bigface.ingestion.preprocessor_selection._SIZE_SAMPLE_COUNT", 2)
    gray_images = {
        f"ann/{index}.png": single_face_images[ANN][index].convert("L").resize((200, 200)) for index in range(3)
    }
    small_source = save_images(tmp_path / "small", gray_images)
    assert bf.ingest(small_source, store).report.faces == "cropped"
    save_images(small_source, {"bob/0.png": single_face_images[BOB][0].resize((200, 199))})
    assert bf.ingest(small_source, store, sync=True).shape == (4, 200, 200)
    with pytest.raises(bf.InputError, match="faces=cropped, not detect"):
        bf.ingest(small_source, store, sync=True, faces="detect")
    assert bf.ingest(small_source, store, overwrite=True).report.faces == "detect"
    assert read_labeled_images([small_source], ["ann"], None, Executor.from_memory_limit()).report.faces == "detect"
    assert bf.ingest(small_source, store, overwrite=True, size=16).report.faces == "cropped"


def build_multi_face_images(single_face_images):
    """Return images by file name. Those whose name contains "two" have two faces."""
    ann, bob, cy, di, fifth, sixth = single_face_images
    return {
        "ann/0 two.png": combine_side_by_side(ann[3], cy[0]),
        "ann/1.png": ann[1],
        "bob/two 1.png": combine_side_by_side(bob[0], cy[1]),
        "bob/two 2.png": combine_side_by_side(bob[1], di[0]),
        "bob/two 3.png": combine_side_by_side(bob[2], fifth[0]),
        "cy/two.png": combine_side_by_side(cy[2], sixth[0], 130),
        "di/two.png": combine_side_by_side(di[1], di[1].transpose(Image.Transpose.FLIP_LEFT_RIGHT), 250),
        "di/wall.png": Image.new("RGB", (300, 200), "gray"),
    }


EXPECTED_SIDES = {"ann/0 two.png": "left", "cy/two.png": "right"} | {
    f"bob/two {index}.png": "left" for index in (1, 2, 3)
}


@pytest.mark.parametrize("batch_size", [1, 100])
def test_selection_prefers_the_matching_face_then_the_prominent_one(
    single_face_images, tmp_path, store, monkeypatch, batch_size
):
    monkeypatch.setattr("bigface.ingestion.image_ingester._MAX_BATCH_SIZE", batch_size)
    faces = bf.ingest(save_images(tmp_path / "photos", build_multi_face_images(single_face_images)), store)
    assert get_selected_sides(faces) == EXPECTED_SIDES
    assert (faces.report.added, faces.report.toss_ups, faces.report.no_face) == (6, ["di/two.png"], ["di/wall.png"])


def test_in_memory_reading_selects_the_same_faces(single_face_images, tmp_path):
    paths = [tmp_path / "photos" / name for name in build_multi_face_images(single_face_images)]
    save_images(tmp_path / "photos", build_multi_face_images(single_face_images))
    result = read_labeled_images(paths, [path.parent.name for path in paths], None, Executor.from_memory_limit())
    assert get_box_sides(result.file_names, result.boxes) == EXPECTED_SIDES
    assert (result.labels.to_array().tolist(), len(result.report.toss_ups)) == (["ann"] * 2 + ["bob"] * 3 + ["cy"], 1)
    get_enrolled_descriptors = {"ann": result.descriptors[1:2]}.get
    single_result = read_labeled_images(
        [Image.open(paths[0])],
        ["ann"],
        result.preprocessor,
        Executor.from_memory_limit(),
        known=get_enrolled_descriptors,
        keep_pixels=False,
    )
    assert (single_result.boxes.tolist(), single_result.pixels) == (result.boxes[:1].tolist(), None)


def test_detection_is_repeated_only_when_an_identity_changes(single_face_images, tmp_path, store, detection_calls):
    source = save_images(tmp_path / "photos", build_multi_face_images(single_face_images))
    bf.ingest(source, store).compact()
    detection_calls.clear()
    for directory in list(source.iterdir()):
        directory.rename(directory.with_name(directory.name.upper()))
    faces = bf.ingest(source, store, sync=True)
    assert bf.ingest(source, store, sync=True).version == faces.version
    assert (faces.report.toss_ups, faces.report.no_face, detection_calls) == (["DI/two.png"], ["DI/wall.png"], [])

    # Single-face images resolve an ambiguous image and correct a selection. A moved image gets its new label's face.
    save_images(source, {"CY/1.png": single_face_images[CY][3], "DI/1.png": single_face_images[DI][3]})
    (source / "BOB/two 1.png").rename(source / "CY/two 1.png")
    faces = bf.ingest(source, store, sync=True)
    assert (
        get_selected_sides(faces)["CY/two.png"],
        get_selected_sides(faces)["CY/two 1.png"],
        faces.report.toss_ups,
    ) == ("left", "right", [])
    assert read_rows(faces) == read_rows(bf.ingest(source, tmp_path / "fresh"))


def test_background_face_is_not_described_if_the_main_face_matches(source, single_face_images, store, monkeypatch):
    save_images(source, {"ann/two.png": combine_side_by_side(single_face_images[BOB][3], single_face_images[ANN][3])})
    descriptor_calls = count_calls(monkeypatch, FaceReader, "compute_descriptors")
    assert get_selected_sides(bf.ingest(source, store)) == {"ann/two.png": "right"}
    assert sum(len(crops) for _, crops, _ in descriptor_calls) == 7


@pytest.mark.parametrize("image_count", [5, 100])
def test_images_without_faces_abort_the_ingest_early(image_count, tmp_path, store, detection_calls, monkeypatch):
    monkeypatch.setattr("bigface.dataset.ingest_report._EARLY_PHOTOS", 10)
    write_images(tmp_path / "walls", np.full((image_count, 20, 201), 99, np.uint8), ["wall"] * image_count)
    with pytest.raises(bf.InputError, match=r"No face was found in .* --faces cropped"):
        bf.ingest(tmp_path / "walls", store)
    assert len(detection_calls) < 40


def test_registered_crops_lose_no_image(data, networks, tmp_path, store):
    shutil.unpack_archive(data / "hard-light.zip", tmp_path / "all")
    first, second, *_ = sorted(tmp_path.glob("all/*/*"))
    for directory in (first, second):
        shutil.move(directory, tmp_path / "two" / directory.name)
    faces = bf.ingest(tmp_path / "two", store, faces="detect")
    assert len(faces) == len(list((tmp_path / "two").glob("*/*")))


def test_faces_are_detected_in_image_arrays(single_face_images, tmp_path, store):
    np.savez(tmp_path / "a.npz", X=[np.asarray(image) for image in single_face_images[ANN][:2]], y=["ann", "ann"])
    faces = bf.ingest(tmp_path / "a.npz", store, faces="detect")
    np.testing.assert_array_equal(faces.descriptors[1], faces.reader.faces(single_face_images[ANN][1])[0].descriptor)
    assert bf.ingest(tmp_path / "a.npz", store, sync=True).version == 1


def test_read_images_accepts_every_input_type_in_order(source):
    path = source / "ann/0.png"
    inputs = [path, path.read_bytes(), io.BytesIO(path.read_bytes()), Image.open(path), np.asarray(Image.open(path))]
    results = list(read_images([*inputs, source / "bob"], FaceReader(), Executor.from_memory_limit()))
    assert [name for name, _ in results[4:]] == ["photo 4", *(str(source / f"bob/{index}.png") for index in range(3))]
    assert len({faces[0].descriptor.tobytes() for _, faces in results[:5]}) == 1


def test_reading_one_image_imports_no_heavy_library(source):
    script = """
import sys
from bigface.execution.budget import MemoryBudget
from bigface.execution.executor import Executor
from bigface.ingestion.image_reading import read_images
from bigface.photos.reader import FaceReader
((_, faces),) = read_images(sys.argv[1:], FaceReader(), Executor(MemoryBudget(10**9, 2)))
print(len(faces), *{"scipy", "sklearn", "dask", "zarr"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script, source / "ann/0.png"], text=True) == "1\n"


def test_cluster_ingest_selects_the_same_faces(client, single_face_images, tmp_path, store, detection_calls):
    assert (
        get_selected_sides(
            bf.ingest(save_images(tmp_path / "photos", build_multi_face_images(single_face_images)), store)
        )
        == EXPECTED_SIDES
    )
    assert not detection_calls


@pytest.mark.parametrize("mode", ["detect", "cropped"])
def test_large_images_stay_within_the_memory_budget(mode, single_face_images, tmp_path, store):
    image = single_face_images[ANN][0].resize((6000, 4000), Image.Resampling.NEAREST)
    directory = tmp_path / "photos/ann"
    directory.mkdir(parents=True)
    image.convert("RGBA").save(directory / "0.png", compress_level=1)
    Image.fromarray(np.asarray(image.convert("L")) * np.uint16(257)).save(directory / "0.tif")
    for suffix in ("png", "tif"):
        (directory / f"1.{suffix}").hardlink_to(directory / f"0.{suffix}")
    assert measure_command_peak("ingest", directory.parent, store, "--faces", mode, "--memory", "600MB") < 600e6
    assert len(bf.FaceSet.open(store)) == 4
