"""The outcome of an ingest, and the limits on unusable images at which an ingest fails."""

import logging
from dataclasses import dataclass, field
from typing import Any, Literal

from bigface.errors import InputError, MessagePart, Parameter

logger = logging.getLogger("bigface")

_MAX_LOGGED_LINES = 20
_MAX_LOGGED_DUPLICATE_NAMES = 5
# skip_bad="few" tolerates this count or this fraction of the files, whichever is larger, up to half of them.
_TOLERATED_ERROR_COUNT = 10
_TOLERATED_ERROR_FRACTION = 0.05
# This many bad files are tolerated even if they are more than half.
_MIN_TOLERATED_ERROR_COUNT = 3
# An ingest fails early if, after at least this many images, more than this fraction of them has no face.
_EARLY_PHOTOS = 200
_MAX_EARLY_NO_FACE_FRACTION = 0.9


@dataclass
class IngestReport:
    """What an ingest added, changed and skipped.

    Parameters
    ----------
    faces : {"detect", "cropped"} or None
        How the images were preprocessed. None for samples that are not images.
    added : int
        The number of new rows.
    already_present : int
        The number of images that the face set already had.
    moved : int
        The number of images that a sync found under another path or label.
    vanished : int
        The number of images that a sync soft-deleted, because they were deleted from the source or replaced there.
    retained : int
        The number of images that a sync kept, because their file or directory is in the source but unreadable.
    removed_earlier : int
        The number of images that were skipped because they were removed or erased, and ``restore`` was not set.
    passed_over : int
        The number of files that were ignored because they are not images.
    skipped : list of dict
        The ``file`` and the ``problem`` of each bad image that was skipped.
    no_face : list of str
        The images that were skipped because no face was detected in them.
    toss_ups : list of str
        The images that were skipped because it is ambiguous which of their faces has the label.
    duplicates : list of list of str
        Each group of names under which one image is stored, if this ingest added to the group.
    """

    faces: str | None = None
    added: int = 0
    already_present: int = 0
    moved: int = 0
    vanished: int = 0
    retained: int = 0
    removed_earlier: int = 0
    passed_over: int = 0
    skipped: list[dict[str, str]] = field(default_factory=list)
    no_face: list[str] = field(default_factory=list)
    toss_ups: list[str] = field(default_factory=list)
    duplicates: list[list[str]] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        """Return the report as ``bigface ingest --json`` prints it.

        Returns
        -------
        dict
            The value of each attribute, under its name.
        """
        return {
            "faces": self.faces,
            "added": self.added,
            "already_present": self.already_present,
            "moved": self.moved,
            "vanished": self.vanished,
            "retained": self.retained,
            "removed_earlier": self.removed_earlier,
            "passed_over": self.passed_over,
            "skipped": self.skipped,
            "no_face": self.no_face,
            "toss_ups": self.toss_ups,
            "duplicates": self.duplicates,
        }

    def record_skipped_file(self, file: str, problem: str, skip_bad: bool | Literal["few"]) -> None:
        """Add a bad file to ``skipped``, or raise InputError if skipping is disabled.

        Parameters
        ----------
        file : str
            The name of the file.
        problem : str
            What is wrong with it, as the predicate of a sentence about the file.
        skip_bad : bool or "few"
            The option of the ingest.
        """
        if not skip_bad:
            raise InputError(f"{file} {problem}. To skip such files, use ", Parameter("skip_bad", True), ".")
        self.skipped.append({"file": file, "problem": problem})

    def require_tolerable_errors(self, image_count: int) -> None:
        """Raise InputError if more files were skipped than ``skip_bad="few"`` allows.

        Parameters
        ----------
        image_count : int
            The number of images in the source, including the skipped ones.
        """
        tolerated_count = min(max(_TOLERATED_ERROR_COUNT, _TOLERATED_ERROR_FRACTION * image_count), image_count / 2)
        if len(self.skipped) > max(tolerated_count, _MIN_TOLERATED_ERROR_COUNT):
            first_entry = self.skipped[0]
            raise InputError(
                f"{len(self.skipped):,} of {image_count:,} files cannot be used, so nothing was changed. "
                f"The first is {first_entry['file']}, which {first_entry['problem']}. To skip any number, use ",
                Parameter("skip_bad", True),
                ".",
            )

    def require_faces(self, image_count: int, finished: bool) -> None:
        """Raise InputError if too many images have no detected face.

        Parameters
        ----------
        image_count : int
            The number of images that have been processed.
        finished : bool
            Whether those are all the images. The limit is then half of them. Before that it is higher, so that one
            atypical directory does not stop the ingest.
        """
        no_face_count = len(self.no_face)
        if finished:
            is_over_limit = no_face_count > image_count / 2
        else:
            is_over_limit = image_count >= _EARLY_PHOTOS and no_face_count > _MAX_EARLY_NO_FACE_FRACTION * image_count
        if is_over_limit:
            raise InputError(
                f"No face was found in {no_face_count:,} of {image_count:,} photos, such as {self.no_face[0]}. "
                "If they are already cropped to the face, or are drawings, use ",
                Parameter("faces", "cropped"),
                ". Otherwise check that faces are at least 20 pixels wide, and that the source path is correct.",
            )

    def make_empty_result_error(self, source: object) -> InputError:
        """Return the error for an ingest that yields no rows.

        Parameters
        ----------
        source : str or Location
            The source of the ingest.

        Returns
        -------
        InputError
            An error that names the most likely cause.
        """
        return InputError(f"No photos were found in {source}: ", *self._explain_empty_result(), ".")

    def _explain_empty_result(self) -> list[MessagePart]:
        """Return the message parts that state why the ingest yielded no rows."""
        if self.skipped:
            return [f"{self.skipped[0]['file']} {self.skipped[0]['problem']}"]
        if self.toss_ups:
            return [f"it is unclear which face in {self.toss_ups[0]} is the person"]
        if self.removed_earlier:
            return ["they were all removed. To add them again, use ", Parameter("restore", True)]
        return ["check the path"]

    def log_warnings(self) -> None:
        """Log a warning for the images that were skipped, duplicated or retained."""
        for entry in self.skipped:
            logger.warning("Skipped %s: it %s.", entry["file"], entry["problem"])
        _log_truncated([f"Left out {file}: no face was found in it." for file in self.no_face])
        _log_truncated([f"Left out {file}: it is unclear which face is the person. Crop it." for file in self.toss_ups])
        _log_truncated([_format_duplicate_group(names) for names in self.duplicates])
        if self.retained:
            logger.warning("Kept %d stored photos whose files cannot be read. Delete a file to drop it.", self.retained)
        if self.removed_earlier:
            logger.warning(
                "Left out %d photos that were removed or erased. --restore adds them again.", self.removed_earlier
            )


def _format_duplicate_group(names: list[str]) -> str:
    ellipsis = ", ..." if len(names) > _MAX_LOGGED_DUPLICATE_NAMES else ""
    return f"Identical images: {', '.join(names[:_MAX_LOGGED_DUPLICATE_NAMES])}{ellipsis}"


def _log_truncated(lines: list[str]) -> None:
    """Log the first `_MAX_LOGGED_LINES` of ``lines`` as warnings, followed by the count of the rest."""
    for line in lines[:_MAX_LOGGED_LINES]:
        logger.warning("%s", line)
    if len(lines) > _MAX_LOGGED_LINES:
        logger.warning("%d more like these are in the report.", len(lines) - _MAX_LOGGED_LINES)
