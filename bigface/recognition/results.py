"""The result types of `Recognizer`."""

from typing import Any, NamedTuple

from bigface.photos.reader import Box


class Match(NamedTuple):
    """One candidate identity for a face.

    Attributes
    ----------
    person : str or int
        The label of the enrolled identity.
    score : float
        The cosine similarity, or the negated Euclidean distance. Higher is more similar.
    photo : str or None
        The file name of the identity's nearest enrolled image, if the gallery has file names.
    """

    person: Any
    score: float
    photo: str | None


class IdentifiedFace(NamedTuple):
    """The result of identification for one face.

    Attributes
    ----------
    box : Box or None
        The face's location in its image. None if the whole sample is the face, as a crop or an embedding is.
    person : str, int or None
        The label of the best match, or None if its score is not above the threshold.
    matches : list of Match
        At most ``top`` distinct identities, best first.
    """

    box: Box | None
    person: Any
    matches: list[Match]


class Identification(NamedTuple):
    """The result of identification for one image.

    Attributes
    ----------
    person : str, int or None
        The label of the main face. None if that face is unknown, or if there is no face.
    matches : list of Match
        The candidates for the main face, best first. Empty if there is no face.
    faces : list of IdentifiedFace
        Every face, the main one first. Several may have the same label, as in a collage.
    """

    person: Any
    matches: list[Match]
    faces: list[IdentifiedFace]

    @classmethod
    def from_faces(cls, faces: list[IdentifiedFace]) -> "Identification":
        """Combine the results for the faces of one image.

        Parameters
        ----------
        faces : list of IdentifiedFace
            The main face first. It may be empty.

        Returns
        -------
        Identification
            The result for the image.
        """
        return cls(faces[0].person, faces[0].matches, faces) if faces else cls(None, [], [])


class Verification(NamedTuple):
    """The result of verification for one pair of images.

    Attributes
    ----------
    same : bool or None
        Whether ``score`` is above the verification threshold. None if the model has no threshold.
    score : float
        The cosine similarity, or the negated Euclidean distance, of the two main faces.
    no_face : bool
        Whether either image has no face. Then ``same`` is False and ``score`` is NaN.
    """

    same: bool | None
    score: float
    no_face: bool = False


class LabelIssue(NamedTuple):
    """A training image whose score against another identity is as high as a mated score.

    Attributes
    ----------
    image : str
        Its file name, or ``"row N"``.
    person : str or int
        Its label.
    looks_like : str or int
        The label of the identity that it matches.
    """

    image: str
    person: Any
    looks_like: Any


class LowQualityImage(NamedTuple):
    """An image that was excluded from the gallery, because it would attract false matches.

    Attributes
    ----------
    image : str
        Its file name, or a name that gives its index in the input.
    person : str or int
        Its label.
    defect : {"blur", "noise", "compression"}
        Its worst defect. A very small face counts as blur.
    """

    image: str
    person: Any
    defect: str


class Evidence(NamedTuple):
    """Cross-validation metrics: the results of copies of the model on training images that they were fitted without.

    Attributes
    ----------
    held_out : int
        The number of mated probes.
    accuracy : float
        The fraction whose best match is correct (rank-1 accuracy).
    named : float or None
        The fraction whose best match is correct and above the threshold (TPIR). None without a finite threshold.
    suspects : tuple of LabelIssue
        The probable label errors, most probable first. They are not saved with the model.
    """

    held_out: int
    accuracy: float
    named: float | None
    suspects: tuple[LabelIssue, ...] = ()
