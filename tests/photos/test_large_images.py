"""Large images are decoded within the memory budget, or rejected from their header."""

import numpy as np
import pytest
from image_files import encode_image
from PIL import Image
from processes import measure_command_peak

import bigface as bf
from bigface.photos.crop_resizer import CropResizer
from bigface.photos.drawing import draw_labeled_boxes
from bigface.photos.lazy_image import LazyImage
from bigface.photos.memory import plan_decoding


def test_progressive_jpeg_of_117_megapixels_stays_within_the_budget(lfw, tmp_path):
    face = Image.open(min(lfw.glob("*/*"))).convert("L")
    image = Image.new("L", (13_000, 9_000), "gray")
    image.paste(face.resize((4000, 4000), Image.Resampling.NEAREST), (4000, 2000))
    image.paste(face.resize((450, 450)), (500, 500))  # A small face requires a high-resolution decoding.
    (tmp_path / "images/ann").mkdir(parents=True)
    image.convert("RGB").save(tmp_path / "images/ann/0.jpg", progressive=True)
    assert measure_command_peak("ingest", tmp_path / "images", tmp_path / "faces", "--memory", "600MB") < 600e6
    assert len(bf.FaceSet.open(tmp_path / "faces")) == 1


@pytest.mark.parametrize("options", [{"faces": "detect"}, {"size": 32}])
@pytest.mark.parametrize(
    ("image_format", "save_options"),
    [("PNG", {"compress_level": 1}), ("TIFF", {"compression": "packbits"}), ("JPEG", {"progressive": True})],
)
def test_image_that_cannot_fit_is_rejected_before_decoding(
    image_format, save_options, options, networks, tmp_path, monkeypatch
):
    (tmp_path / "images/ann").mkdir(parents=True)
    (tmp_path / "images/ann/large").write_bytes(
        encode_image(Image.new("RGB", (4000, 3000)), image_format, **save_options)
    )
    monkeypatch.setattr("PIL.ImageFile.ImageFile.load", None)
    with pytest.raises(bf.InputError, match=r"ann/large needs about \d+ MB to decode, and the memory budget is 240 MB"):
        bf.ingest(tmp_path / "images", tmp_path / "faces", memory="240MB", **options)


@pytest.mark.parametrize(("max_bytes", "expected_reduction"), [(20e6, 1), (19e6, 2), (2e6, 4), (1, 8)])
def test_jpeg_is_decoded_at_the_highest_resolution_that_fits(max_bytes, expected_reduction):
    data = encode_image(Image.new("RGB", (2000, 2000)), "JPEG")
    plan = plan_decoding(data, max_bytes, CropResizer((32, 32)).get_max_reduction)
    assert plan.min_reduction == expected_reduction
    lazy_image = LazyImage(data, plan.min_reduction)
    lazy_image.decode_at_scale(1)
    assert (lazy_image._decoded_size, lazy_image.size) == ((2000 // expected_reduction,) * 2, 2000 + 2000j)


def test_drawing_of_a_large_image_is_reduced_with_its_boxes():
    drawing = draw_labeled_boxes(
        encode_image(Image.new("L", (6400, 4000), "white"), "JPEG"), [((1000, 2000, 3000, 3900), "ann")]
    )
    assert drawing.size == (3200, 2000)
    assert np.flatnonzero(np.asarray(drawing)[1500, :, 0] < 255)[[0, -1]].tolist() == [500, 1500]
