"""Selecting which face of a labeled image belongs to its label.

The first pass describes only the most prominent face. If that does not clearly match the identity's other images, the
image is ambiguous, and a second pass describes all its faces. The selection is therefore independent of the order of
the images, and most background faces are never described.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import islice
from typing import NamedTuple

import numpy as np

from bigface.linalg.blocks import Array
from bigface.photos.reader import Face

# Mean cosine similarities to an identity's other images. A mated face has about 0.65, and a non-mated one about 0.1.
_UNAMBIGUOUS_SIMILARITY = 0.45
_MIN_MATCH_SIMILARITY = 0.33
_SIMILARITY_MARGIN = 0.15
_MIN_PROMINENCE_RATIO = 1.35
"""The first face is the image's subject if it is this many times as prominent as the second."""
_MAX_COMPARED_IMAGES = 32


class FaceProminence(IntEnum):
    """How a selected face compares with the other faces of its image. Face sets store these values."""

    ALONE = 0
    """It is the only face."""
    PROMINENT = 1
    """There are other faces, but prominence alone would select this one."""
    CONTESTED = 2
    """Only similarity to the identity's other images can select this face."""


def classify_prominence(faces: Sequence[Face]) -> FaceProminence:
    """Classify the first of ``faces``, which are sorted by descending prominence."""
    if len(faces) == 1:
        return FaceProminence.ALONE
    if faces[0].prominence >= _MIN_PROMINENCE_RATIO * faces[1].prominence:
        return FaceProminence.PROMINENT
    return FaceProminence.CONTESTED


class FaceSelection(NamedTuple):
    image_index: int
    face: Face | None
    """None if no face can be selected."""
    prominence: FaceProminence


@dataclass(eq=False)
class AmbiguousFaceGroup:
    """The ambiguous images of one identity, with summaries of the descriptors of its other images."""

    image_indices: list[int]
    reference_descriptor: Array | None
    """The mean descriptor of the identity's single-face images, if it has any."""
    unambiguous_sum: Array
    unambiguous_count: int
    faces_by_image: dict[int, list[Face]] = field(default_factory=dict)
    """The results of the second pass."""

    @classmethod
    def from_descriptors(
        cls, image_indices: Array, descriptors: Array, prominences: Array
    ) -> "AmbiguousFaceGroup | None":
        """Find the ambiguous images of one identity, or return None if there are none.

        Each argument has one row for each image of the identity. ``image_indices`` may be any unique integers.
        """
        single_face_mask = prominences == FaceProminence.ALONE
        if single_face_mask.any():
            reference_descriptor = descriptors[single_face_mask].mean(axis=0)
            ambiguous_mask = ~single_face_mask & (descriptors @ reference_descriptor < _UNAMBIGUOUS_SIMILARITY)
        else:
            reference_descriptor = None
            ambiguous_mask = prominences == FaceProminence.CONTESTED
            if len(image_indices) > 1:
                leave_one_out_means = (descriptors.sum(axis=0) - descriptors) / (len(image_indices) - 1)
                ambiguous_mask |= np.sum(descriptors * leave_one_out_means, axis=1) < _UNAMBIGUOUS_SIMILARITY
        if not ambiguous_mask.any():
            return None
        unambiguous = descriptors[~ambiguous_mask]
        ambiguous_indices = image_indices[ambiguous_mask].tolist()
        return cls(ambiguous_indices, reference_descriptor, unambiguous.sum(axis=0), len(unambiguous))

    def iter_selections(self) -> Iterator[FaceSelection]:
        """Yield a selection for each image in `faces_by_image`, and then clear it."""
        descriptors_by_image = {
            image_index: np.array([face.descriptor for face in faces])
            for image_index, faces in self.faces_by_image.items()
        }
        for image_index, faces in self.faces_by_image.items():
            other_images = (descriptors for index, descriptors in descriptors_by_image.items() if index != image_index)
            face = self._select_face(faces, descriptors_by_image[image_index], other_images)
            prominence = classify_prominence(faces) if face is faces[0] else FaceProminence.CONTESTED
            yield FaceSelection(image_index, face, prominence)
        self.faces_by_image = {}

    def _select_face(self, faces: list[Face], descriptors: Array, other_images: Iterable[Array]) -> Face | None:
        """Select one of an image's ``faces``. ``other_images`` has the descriptors of each other ambiguous image."""
        if self.reference_descriptor is not None:
            matching_faces = _filter_matching_faces(faces, descriptors @ self.reference_descriptor)
            if matching_faces:
                return matching_faces[0]
        # Otherwise select the face that recurs in the other images. Two that always appear together both recur.
        best_similarities = [
            (descriptors @ other_descriptors.T).max(axis=1)
            for other_descriptors in islice(other_images, _MAX_COMPARED_IMAGES)
        ]
        image_count = max(1, self.unambiguous_count + len(best_similarities))
        mean_similarities = (descriptors @ self.unambiguous_sum + sum(best_similarities)) / image_count
        candidates = _filter_matching_faces(faces, mean_similarities) or faces
        return None if classify_prominence(candidates) == FaceProminence.CONTESTED else candidates[0]


def _filter_matching_faces(faces: list[Face], similarities: Array) -> list[Face]:
    """Return the faces whose similarity is high enough, and within ``_SIMILARITY_MARGIN`` of the highest."""
    min_similarity = max(_MIN_MATCH_SIMILARITY, similarities.max() - _SIMILARITY_MARGIN)
    return [face for face, similarity in zip(faces, similarities, strict=True) if similarity >= min_similarity]


def resolve_ambiguous_faces(
    groups: Sequence[AmbiguousFaceGroup], detected_faces: Iterable[tuple[int, list[Face]]]
) -> Iterator[FaceSelection]:
    """Yield a selection for each item of ``detected_faces``, which is an image's index and all its described faces.

    Each group is resolved as soon as all its images have arrived, so that few faces are in memory at once.
    """
    group_by_image = {image_index: group for group in groups for image_index in group.image_indices}
    for image_index, faces in detected_faces:
        group = group_by_image[image_index]
        group.faces_by_image[image_index] = faces
        if len(group.faces_by_image) == len(group.image_indices):
            yield from group.iter_selections()
    for group in groups:  # A group is still incomplete if one of its images could not be read again.
        yield from group.iter_selections()


def group_multi_face_identities(label_indices: Array, prominences: Array) -> list[Array]:
    """Return the row indices of each identity that has a multi-face image. Both arguments have shape (n_rows,)."""
    row_indices = np.flatnonzero(np.isin(label_indices, label_indices[prominences != FaceProminence.ALONE]))
    if not len(row_indices):
        return []
    row_indices = row_indices[np.argsort(label_indices[row_indices], kind="stable")]
    return np.split(row_indices, np.flatnonzero(np.diff(label_indices[row_indices])) + 1)
