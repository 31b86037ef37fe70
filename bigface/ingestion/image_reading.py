"""Reading images into memory, without a store: probes to identify, and labeled images to train on or enroll.

An input is a path, the bytes of a file, an open file, a PIL image or an array. The path of a directory or an archive
is expanded to all the images in it.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from bigface import progress
from bigface.dataset.ingest_report import IngestReport, logger
from bigface.errors import InputError
from bigface.execution.executor import Executor
from bigface.execution.labels import EncodedLabels
from bigface.ingestion.face_selection import (
    AmbiguousFaceGroup,
    FaceProminence,
    classify_prominence,
    group_multi_face_identities,
    resolve_ambiguous_faces,
)
from bigface.ingestion.options import IngestOptions
from bigface.ingestion.parallel_decoding import (
    DecodeOutcome,
    DecodeRequest,
    DecodeResult,
    decode_images,
    decode_single_image,
)
from bigface.ingestion.preprocessor_selection import (
    CropGuess,
    CropGuessError,
    select_preprocessor,
    verify_crop_guess,
)
from bigface.ingestion.readers.file_tree import (
    ARCHIVE_SUFFIX,
    FileEntry,
    FileTree,
    escape_file_name,
    is_ignored_file,
    make_memory_entry,
    make_stored_entry,
)
from bigface.ingestion.readers.source_item import SourceItem
from bigface.linalg.blocks import Array
from bigface.photos.preprocessor import Preprocessor
from bigface.photos.reader import Face
from bigface.storage.addresses import resolve_location

DescriptorLookup = Callable[[Any], Array | None]
"""Maps a label to the descriptors that are already enrolled for it, if there are any."""


@dataclass(frozen=True)
class LabeledFaces:
    """The result of `read_labeled_images`, with one row for each image in which a face was selected."""

    preprocessor: Preprocessor
    pixels: Array | None
    descriptors: Array | None
    boxes: Array | None
    labels: EncodedLabels
    file_names: list[str]
    report: IngestReport


def read_images(
    inputs: Iterable[Any], preprocessor: Preprocessor, executor: Executor, skip_bad: bool = False
) -> Iterator[tuple[str, list[Face] | Array]]:
    """Yield each image's name, with all its faces by descending prominence or, without a detector, its pixels.

    An unreadable image raises `InputError` or, with ``skip_bad``, logs a warning.
    """
    inputs = list(inputs)
    has_images = False
    with progress.track_progress("Reading photos", partial(_count_files, inputs)) as advance:
        for file_name, outcome in _decode_inputs(inputs, preprocessor, executor):
            advance(1)
            if isinstance(outcome, DecodeResult):
                has_images = True
                yield file_name, outcome.faces if outcome.pixels is None else outcome.pixels
            elif outcome and skip_bad:
                logger.warning("Skipped %s: it %s.", file_name, outcome)
            elif outcome:
                raise InputError(f"{file_name} {outcome}.")
    if not has_images:
        raise InputError(f"No photos were found in {_describe_inputs(inputs)}. Check the path.")


def read_labeled_images(
    inputs: Sequence[Any],
    labels: Any,
    preprocessor: Preprocessor | None,
    executor: Executor,
    *,
    options: IngestOptions | None = None,
    known: DescriptorLookup | None = None,
    keep_pixels: bool = True,
    skip_bad: bool = False,
) -> LabeledFaces:
    """Select one face from each image, as `ingest` does.

    Parameters
    ----------
    inputs : sequence of length n_inputs
    labels : array-like of shape (n_inputs,)
        The label of a directory or an archive applies to all its images.
    preprocessor : Preprocessor or None
        If None, one is selected from the images and ``options``.
    executor : Executor
    options : IngestOptions, optional
    known : callable, optional
        Returns a label's enrolled descriptors, which help to select its face in multi-face images.
    keep_pixels : bool, default True
        Whether to keep the crops of detected faces, in addition to their descriptors.
    skip_bad : bool, default False
        Whether to list unreadable images in the report, instead of raising `InputError`.

    Returns
    -------
    LabeledFaces
    """
    inputs = list(map(_buffer_if_unseekable, inputs))
    options = options or IngestOptions()
    encoded_labels = EncodedLabels.from_values(labels, len(inputs))
    reader = _LabeledImageReader(inputs, encoded_labels, executor, known, keep_pixels, skip_bad)
    if preprocessor:
        return reader.read_faces(preprocessor, None)

    def list_items() -> Iterator[SourceItem]:
        return (SourceItem(file, "", {}) for _, file, _ in iter_input_files(inputs))

    try:
        return reader.read_faces(*select_preprocessor(list_items, options, executor.budget))
    except CropGuessError:
        return reader.read_faces(*select_preprocessor(list_items, replace(options, faces="detect"), executor.budget))


def iter_input_files(inputs: list[Any]) -> Iterator[tuple[int, FileEntry, bool]]:
    """Yield, for each file, its index in ``inputs``, its entry, and whether it is itself one of ``inputs``."""
    for input_index, source in enumerate(inputs):
        if _is_collection(source):
            location = resolve_location(source)
            prefix = os.fspath(source).rstrip("/")
            for file in FileTree(location, is_archive=location.is_file()).iter_files():
                if not is_ignored_file(file.name):
                    yield input_index, file._replace(name=f"{prefix}/{file.name}"), False
        elif isinstance(source, str | os.PathLike):
            location = resolve_location(source)
            yield input_index, make_stored_entry(location.parent, location.name, os.fspath(source)), True
        else:
            yield input_index, make_memory_entry(_get_input_name(source, input_index), source), True


@dataclass
class _LabeledRow:
    input_index: int
    file_name: str
    prominence: FaceProminence = FaceProminence.ALONE
    pixels: Array | None = None
    face: Face | None = None


@dataclass(frozen=True)
class _LabeledImageReader:
    """The two passes of `read_labeled_images`. Rows are keyed by the index of their file in `iter_input_files`."""

    inputs: list[Any]
    labels: EncodedLabels
    executor: Executor
    get_enrolled_descriptors: DescriptorLookup | None
    keep_pixels: bool
    skip_bad: bool

    def read_faces(self, preprocessor: Preprocessor, crop_guess: CropGuess | None) -> LabeledFaces:
        report = IngestReport(preprocessor.mode)
        rows_by_file = self._read_prominent_faces(preprocessor, crop_guess, report)
        if groups := list(self._iter_ambiguous_groups(rows_by_file)):
            self._reselect_faces(rows_by_file, groups, preprocessor, report)
        rows = list(rows_by_file.values())
        if not rows:
            report.log_warnings()
            raise InputError(f"No usable photos were found in {_describe_inputs(self.inputs)}. Check the path.")
        report.added = len(rows)
        faces = [row.face for row in rows if row.face]
        return LabeledFaces(
            preprocessor,
            pixels=None if rows[0].pixels is None else np.array([row.pixels for row in rows]),
            descriptors=np.array([face.descriptor for face in faces]) if faces else None,
            boxes=np.array([face.box for face in faces], np.int32) if faces else None,
            labels=self.labels.take_rows(np.array([row.input_index for row in rows])),
            file_names=[row.file_name for row in rows],
            report=report,
        )

    def _read_prominent_faces(
        self, preprocessor: Preprocessor, crop_guess: CropGuess | None, report: IngestReport
    ) -> dict[int, _LabeledRow]:
        """Decode every image, and describe only its most prominent face."""
        rows = {}
        check_color = bool(crop_guess and crop_guess.is_gray)
        with progress.track_progress("Reading photos", partial(_count_files, self.inputs)) as advance:
            files = iter_input_files(self.inputs)
            outcomes = _decode_files(
                files, preprocessor, self.executor, describe_all_faces=False, check_color=check_color
            )
            for file_index, ((input_index, file_name), outcome) in enumerate(outcomes):
                advance(1)
                row = _LabeledRow(input_index, file_name)
                if outcome is None:
                    report.passed_over += 1
                elif isinstance(outcome, str):
                    report.record_skipped_file(file_name, outcome, self.skip_bad)
                elif outcome.pixels is not None:
                    verify_crop_guess(outcome, crop_guess)
                    rows[file_index] = replace(row, pixels=outcome.pixels)
                elif outcome.faces:
                    rows[file_index] = self._with_face(row, outcome.faces[0], classify_prominence(outcome.faces))
                else:
                    report.no_face.append(file_name)
                    report.require_faces(file_index + 1, finished=False)
        report.require_faces(len(rows) + len(report.no_face), finished=True)
        return rows

    def _with_face(self, row: _LabeledRow, face: Face, prominence: FaceProminence) -> _LabeledRow:
        """Return a copy of ``row`` with ``face``. Its crop is moved to ``pixels``, or released."""
        pixels = face.crop if self.keep_pixels else None
        return replace(row, prominence=prominence, pixels=pixels, face=replace(face, crop=np.empty(0)))

    def _iter_ambiguous_groups(self, rows: dict[int, _LabeledRow]) -> Iterator[AmbiguousFaceGroup]:
        file_indices = np.array(list(rows), int)
        prominences = np.array([row.prominence for row in rows.values()], int)
        label_indices = self.labels.indices[[row.input_index for row in rows.values()]]
        for row_indices in group_multi_face_identities(label_indices, prominences):
            faces = [rows[file_index].face for file_index in file_indices[row_indices]]
            descriptors = np.array([face.descriptor for face in faces if face])
            label = self.labels.classes[label_indices[row_indices[0]]]
            enrolled = self.get_enrolled_descriptors(label) if self.get_enrolled_descriptors else None
            if enrolled is not None:
                descriptors = np.concatenate([descriptors, enrolled])
            # Zero padding gives the enrolled descriptors the prominence ALONE.
            padding = 0, len(descriptors) - len(row_indices)
            group = AmbiguousFaceGroup.from_descriptors(
                np.pad(file_indices[row_indices], padding), descriptors, np.pad(prominences[row_indices], padding)
            )
            if group:
                yield group

    def _reselect_faces(
        self,
        rows: dict[int, _LabeledRow],
        groups: list[AmbiguousFaceGroup],
        preprocessor: Preprocessor,
        report: IngestReport,
    ) -> None:
        """Decode the ambiguous images again with all their faces, and update or delete their ``rows``."""
        ambiguous_indices = {file_index for group in groups for file_index in group.image_indices}
        files = (
            (file_index, file, True)
            for file_index, (_, file, _) in enumerate(iter_input_files(self.inputs))
            if file_index in ambiguous_indices
        )
        outcomes = _decode_files(files, preprocessor, self.executor, describe_all_faces=True)
        detected_faces = (
            (file_index, outcome.faces)
            for (file_index, _), outcome in outcomes
            if isinstance(outcome, DecodeResult) and outcome.faces
        )
        for file_index, face, prominence in resolve_ambiguous_faces(groups, detected_faces):
            if face:
                rows[file_index] = self._with_face(rows[file_index], face, prominence)
            else:
                report.toss_ups.append(rows.pop(file_index).file_name)


def _decode_inputs(
    inputs: list[Any], preprocessor: Preprocessor, executor: Executor
) -> Iterator[tuple[str, DecodeOutcome]]:
    """Yield each file's name and outcome. A single image is decoded in this thread, for the lowest latency."""
    files = iter_input_files(inputs)
    if len(inputs) == 1 and not _is_collection(inputs[0]):
        ((_, file, _),) = files
        request = DecodeRequest.from_file(file, is_explicit=True).prepare_for_worker(file, executor.budget)
        yield escape_file_name(file.name), decode_single_image(request, preprocessor, executor.budget)
    else:
        for (_, file_name), outcome in _decode_files(files, preprocessor, executor, describe_all_faces=True):
            yield file_name, outcome


def _decode_files(
    files: Iterable[tuple[int, FileEntry, bool]],
    preprocessor: Preprocessor,
    executor: Executor,
    describe_all_faces: bool,
    check_color: bool = False,
) -> Iterator[tuple[tuple[int, str], DecodeOutcome]]:
    """Decode ``files``, as `iter_input_files` yields them. Each outcome is tagged with its index and file name."""
    # The files are the caller's, and may not be visible to a cluster's workers.
    executor = executor.to_driver_only() if executor.client else executor
    requests = (
        (
            (index, escape_file_name(file.name)),
            DecodeRequest.from_file(file, is_explicit).prepare_for_worker(file, executor.budget),
        )
        for index, file, is_explicit in files
    )
    return decode_images(requests, preprocessor, executor, describe_all_faces, check_color)


def _count_files(inputs: list[Any]) -> int | None:
    """Return the number of files, or None if there is an archive, which would have to be decompressed again."""
    if any(isinstance(source, str | os.PathLike) and ARCHIVE_SUFFIX.search(os.fspath(source)) for source in inputs):
        return None
    return sum(1 for _ in iter_input_files(inputs))


def _is_collection(source: Any) -> bool:
    """Return whether ``source`` is the path of an archive or of a nonempty directory."""
    if not isinstance(source, str | os.PathLike):
        return False
    location = resolve_location(source)
    return bool(ARCHIVE_SUFFIX.search(location.name) if location.is_file() else location.list_children())


def _get_input_name(source: Any, input_index: int) -> str:
    """Return the path of an open file or a PIL image if it has one, and otherwise a name from ``input_index``."""
    name = getattr(source, "filename", None) or getattr(source, "name", None)
    return name if isinstance(name, str) else f"photo {input_index}"


def _buffer_if_unseekable(source: Any) -> Any:
    """Read a stream that cannot be rewound, such as an upload or a pipe. Return any other ``source`` unchanged."""
    if not hasattr(source, "read"):
        return source
    is_seekable = hasattr(source, "seekable") and source.seekable()
    return source if is_seekable else source.read()


def _describe_inputs(inputs: list[Any]) -> str:
    """Return the paths among the first five ``inputs``, for an error message."""
    paths = ", ".join(os.fspath(source) for source in inputs[:5] if isinstance(source, str | os.PathLike))
    return paths or "the input"
