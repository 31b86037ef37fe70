"""The `Preprocessor` interface."""

import weakref

import numpy as np
import pytest
from image_files import combine_side_by_side, encode_image
from PIL import Image

from bigface.photos.crop_resizer import CropResizer
from bigface.photos.preprocessor import ProcessingOptions
from bigface.photos.reader import FaceReader


def test_decoding_error_affects_only_its_own_image():
    data = encode_image(Image.new("RGB", (20, 10), "red"))
    batch = CropResizer((4, 6)).process_images([data, b"", data], ProcessingOptions(check_color=True))
    assert batch.errors == {1: "is empty"}
    assert list(batch.processed_images) == [0, 2]
    for processed in batch.processed_images.values():
        assert (processed.pixels.shape, processed.size, processed.is_color) == ((6, 4), (20, 10), True)


def test_each_image_is_released_before_the_next_is_requested():
    def iter_images():
        for _ in range(3):
            image = np.zeros((8, 8), np.uint8)
            reference = weakref.ref(image)
            yield image
            del image
            assert reference() is None

    assert len(CropResizer((4, 4)).process_images(iter_images()).processed_images) == 3


@pytest.mark.parametrize("describe_all_faces", [False, True])
def test_only_the_first_face_is_described_unless_all_are_requested(describe_all_faces, lfw):
    face_image = Image.open(min(lfw.glob("*/*"))).convert("RGB")
    image = combine_side_by_side(face_image, face_image)
    batch = FaceReader().process_images([image], ProcessingOptions(describe_all_faces))
    first_face, *other_faces = batch.processed_images[0].faces
    np.testing.assert_array_equal(first_face.descriptor, FaceReader().faces(image)[0].descriptor)
    assert {face.descriptor is not None for face in other_faces} == {describe_all_faces}
