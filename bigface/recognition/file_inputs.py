"""Applying a saved model to files: identification, verification and enrollment.

Identification and verification import neither scikit-learn nor SciPy.
"""

import math
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import filterfalse, groupby
from pathlib import Path
from typing import Any, Literal

from bigface.dataset.faceset import FaceSet, is_face_set
from bigface.errors import InputError, Parameter
from bigface.execution.budget import Memory
from bigface.execution.executor import Executor
from bigface.execution.labels import EncodedLabels
from bigface.ingestion.options import IngestOptions
from bigface.ingestion.readers.array_dataset import ArrayReadOptions
from bigface.ingestion.readers.array_files import is_array_source, open_arrays, read_arrays
from bigface.ingestion.readers.csv_manifest import LIST_SUFFIX
from bigface.ingestion.readers.dataset_reader import TargetSchema
from bigface.ingestion.readers.delimited import is_embedding_table
from bigface.recognition.drawings import NamedResult, draw_results
from bigface.recognition.feature_dataset import FeatureDataset
from bigface.recognition.input_spec import InputSpec
from bigface.recognition.matcher import Matcher
from bigface.recognition.model import Model
from bigface.recognition.options import ThresholdConfig
from bigface.recognition.persistence.model_store import open_checkpoint, open_for_command, update_model
from bigface.recognition.quality.screening import screen_enrollment
from bigface.recognition.results import Verification
from bigface.recognition.updates import read_enrollment_samples
from bigface.storage.addresses import PathLike, resolve_location
from bigface.storage.temporary import create_temporary_directory

FalseAcceptRate = float | Literal["stored"] | None
_LabeledBatch = tuple[FeatureDataset, EncodedLabels]


@dataclass(frozen=True)
class IdentificationStream:
    """An iterator of ``(image name, Identification)`` that reads and searches the images on demand.

    Attributes
    ----------
    match_count : int
        The length of each face's ``matches``: ``top``, or the number of enrolled identities if that is smaller.
    has_boxes : bool
        Whether the model detects faces, so that results for image files have a ``box``.
    """

    _results: Iterator[NamedResult]
    match_count: int
    has_boxes: bool

    def __iter__(self) -> Iterator[NamedResult]:
        return self._results

    def __next__(self) -> NamedResult:
        return next(self._results)


def identify_files(
    model_path: PathLike,
    sources: PathLike | Iterable[PathLike],
    *,
    top: int = 5,
    false_accept: FalseAcceptRate = "stored",
    threshold: float | None = None,
    draw: PathLike | None = None,
    skip_bad: bool = False,
    embedding_column: str | None = None,
    memory: Memory = None,
) -> IdentificationStream:
    """Identify the faces in files with a saved model, as ``bigface identify`` does.

    Unlike `load`, this searches a large gallery in its store. If the model is replaced before the results are
    consumed, the iteration may therefore raise `StoreError`.

    Parameters
    ----------
    model_path : path or s3:// address
        A saved `Recognizer`, or a job's model directory.
    sources : path or iterable of paths
        The probes: image files, directories, archives, face sets or array files.
    top : int, default=5
        The number of candidates for each face.
    false_accept : float, None or "stored", default="stored"
        The target false positive identification rate (FPIR), which replaces the model's rate and fixed threshold.
        None accepts every probe.
    threshold : float, optional
        The score above which a probe is accepted. It takes precedence over ``false_accept``.
    draw : path, optional
        A local directory that receives a copy of each image, with boxes and labels.
    skip_bad : bool, default=False
        Log and skip unreadable images. Otherwise they raise `InputError`.
    embedding_column : str, optional
        The column or variable of an array file that holds the embeddings.
    memory : str or int, optional
        The memory budget of each process, such as ``"1GB"``.

    Returns
    -------
    IdentificationStream
        An iterator of ``(image name, Identification)``, in input order. A row without a file name is ``"row 12"``.

    Examples
    --------
    >>> import tempfile
    >>> import bigface as bf
    >>> directory = tempfile.TemporaryDirectory()
    >>> faces = bf.FaceSet.from_arrays(*bf.synthetic_faces(20, 5), f"{directory.name}/faces.zarr")
    >>> summary = bf.train_model(faces, f"{directory.name}/model")
    >>> image_name, result = next(bf.identify_files(summary["model"], faces.path, top=1))
    >>> image_name, result.person
    ('row 0', 'synthetic-000')
    >>> directory.cleanup()
    """
    paths = _list_paths(sources)
    executor = Executor.from_memory_limit(memory)
    with ExitStack() as stack:
        checkpoint = stack.enter_context(open_for_command(model_path, executor))
        matcher = checkpoint.require_model().matcher
        threshold_config = _override_threshold_config(checkpoint.threshold_config, false_accept, threshold)
        if threshold_config.false_accept and matcher.get_threshold(threshold_config) is None:
            warnings.warn(
                "This model has no threshold for strangers, so it names someone for every face.", stacklevel=2
            )
        results = _iter_identifications(matcher, paths, top, threshold_config, skip_bad, embedding_column, executor)
        if draw is not None:
            _require_drawable_sources(paths, Path(draw))
            results = draw_results(results, paths, Path(draw))
        match_count = min(top, matcher.gallery.identity_count)
        stream = _iter_in_context(results, stack.pop_all())
    return IdentificationStream(stream, match_count, matcher.input_spec.uses_detector)


def verify_files(
    model_path: PathLike,
    first: PathLike,
    second: PathLike,
    *,
    false_accept: FalseAcceptRate = "stored",
    threshold: float | None = None,
    embedding_column: str | None = None,
    memory: Memory = None,
) -> tuple[list[Verification], float | None]:
    """Decide with a saved model whether two files show the same identity, as ``bigface verify`` does.

    Parameters
    ----------
    model_path : path or s3:// address
        A saved `Recognizer`, or a job's model directory.
    first, second : path
        Two image files; or two array files or face sets of equal length, which are compared row by row.
    false_accept : float, None or "stored", default="stored"
        The target false match rate (FMR), which replaces the model's rate and fixed threshold. None makes no decision.
    threshold : float, optional
        The score above which a pair is accepted. It takes precedence over ``false_accept``.
    embedding_column : str, optional
        The column or variable of an array file that holds the embeddings.
    memory : str or int, optional
        The memory budget of each process, such as ``"1GB"``.

    Returns
    -------
    verifications : list of Verification
        One result for each pair.
    threshold : float or None
        The threshold that was applied. It is inf if the model could not estimate one, so that no pair is accepted.
    """
    checkpoint = open_checkpoint(model_path)
    matcher = checkpoint.require_model().matcher
    threshold_config = _override_threshold_config(checkpoint.threshold_config, false_accept, threshold)
    executor = Executor.from_memory_limit(memory)
    with ExitStack() as stack:
        first_input, second_input = (
            path if is_image_source(path) else _open_stored_samples(path, matcher.input_spec, stack, embedding_column)
            for path in _list_paths([first, second])
        )
        verifications = matcher.verify(first_input, second_input, threshold_config, executor)
    return verifications, matcher.get_verification_threshold(threshold_config)


def enroll_files(
    model_path: PathLike,
    sources: PathLike | Iterable[PathLike],
    *,
    person: Any = None,
    label: str | None = None,
    embedding_column: str | None = None,
    keep_low_quality: bool = False,
    memory: Memory = None,
) -> dict[str, Any]:
    """Add the faces in files to the gallery of a saved model in one transaction, as ``bigface enroll`` does.

    Concurrent enrollments into one model are all kept.

    Parameters
    ----------
    model_path : path or s3:// address
        A saved `Recognizer`.
    sources : path or iterable of paths
        Labeled sources, as for `ingest`. With ``person``, also image files and directories of them.
    person : label, optional
        The identity of all the images.
    label : str, optional
        The column of the source that holds the labels.
    embedding_column : str, optional
        The column or variable of an array file that holds the embeddings.
    keep_low_quality : bool, default=False
        Enroll blurred, noisy and heavily compressed faces too.
    memory : str or int, optional
        The memory budget of each process, such as ``"1GB"``.

    Returns
    -------
    dict
        ``added`` is the number of enrolled images, and ``people`` the number of identities in the gallery.
        ``low_quality`` lists the excluded images, and ``people_left_out`` the identities that had no other image.
    """
    paths = _list_paths(sources)
    executor = Executor.from_memory_limit(memory)
    stored_model = open_checkpoint(model_path).require_model()
    matcher = stored_model.matcher
    options = IngestOptions(embedding_column=embedding_column, label=label)
    with ExitStack() as stack:
        if person is None:
            batches = [_read_labeled_source(path, matcher, options, stack, executor) for path in paths]
        else:
            batches = _read_identity_sources(paths, person, matcher, embedding_column, stack, executor)
        batches, quality_report = screen_enrollment(stored_model, batches, executor, keep_all=keep_low_quality)

        def enroll_batches(model: Model) -> Model:
            for samples, labels in batches:
                model = model.with_enrolled(samples, labels, executor)
            return model

        added_count = sum(len(labels) for _, labels in batches)
        updated_model = update_model(model_path, enroll_batches, executor)
    return {"added": added_count, "people": updated_model.matcher.gallery.identity_count, **quality_report.to_json()}


def is_image_source(path: str) -> bool:
    """Return whether ``path`` is an image file, directory or archive, and not a face set or an array file."""
    return not (is_face_set(path) or is_array_source(resolve_location(path)))


def cast_labels(labels: list[Any], matcher: Matcher) -> list[Any]:
    """Convert text labels, as from a command line or directory names, to integers if the gallery's labels are."""
    if "" in labels:
        raise InputError("A person's name cannot be empty.")
    has_integer_labels = matcher.gallery.shards[-1].labels.classes.dtype.kind in "iu"
    if not (has_integer_labels and isinstance(labels[0], str)):
        return labels
    try:
        return list(map(int, labels))
    except ValueError:
        return labels  # The model update reports the type mismatch.


def _list_paths(sources: PathLike | Iterable[PathLike]) -> list[str]:
    return [str(sources)] if isinstance(sources, str | os.PathLike) else list(map(str, sources))


def _override_threshold_config(
    stored_config: ThresholdConfig, false_accept: FalseAcceptRate, threshold: float | None
) -> ThresholdConfig:
    """Return ``stored_config`` with the caller's overrides. A new ``false_accept`` discards the stored threshold."""
    if false_accept != "stored":
        return ThresholdConfig(false_accept, threshold)
    return stored_config if threshold is None else replace(stored_config, threshold=threshold)


def _require_drawable_sources(paths: list[str], output_directory: Path) -> None:
    """Raise `InputError` unless each of ``paths`` is an image source that does not contain ``output_directory``."""
    for path in paths:
        if not is_image_source(path):
            raise InputError(f"{path} holds stored samples, but ", Parameter("draw"), " requires image files.")
        if output_directory.resolve().is_relative_to(Path(path).resolve()):
            raise InputError(
                f"{output_directory} is inside {path}, so the drawings would be read as input images. Give ",
                Parameter("draw"),
                " another directory.",
            )


def _iter_in_context(results: Iterator[NamedResult], stack: ExitStack) -> Iterator[NamedResult]:
    """Yield ``results`` inside ``stack``, whose contexts see any exception of the iteration."""
    with stack:
        yield from results


def _iter_identifications(
    matcher: Matcher,
    paths: list[str],
    top: int,
    threshold_config: ThresholdConfig,
    skip_bad: bool,
    embedding_column: str | None,
    executor: Executor,
) -> Iterator[NamedResult]:
    """Yield the name and result of each image. Consecutive image sources are read as one stream."""

    def identify_probes(probes: Any) -> Iterator[NamedResult]:
        results = matcher.identify(probes, top, threshold_config, executor, skip_bad)
        for row_index, (image_name, result) in enumerate(results):
            yield image_name or f"row {row_index}", result

    for has_images, path_group in groupby(paths, is_image_source):
        if has_images:
            yield from identify_probes(list(path_group))
            continue
        for path in path_group:
            with ExitStack() as stack:
                yield from identify_probes(_open_stored_samples(path, matcher.input_spec, stack, embedding_column))


def _open_stored_samples(
    path: str, input_spec: InputSpec, stack: ExitStack, embedding_column: str | None
) -> FaceSet | FeatureDataset:
    """Open a face set or an array file lazily. Its temporary files last until ``stack`` closes."""
    if is_face_set(path):
        return FaceSet.open(path)
    matrix, _, columns = open_arrays(_build_array_read_options(path, input_spec, stack, embedding_column))
    return FeatureDataset(matrix, file_names=columns.get("file"))


def _build_array_read_options(
    path: str, input_spec: InputSpec, stack: ExitStack, embedding_column: str | None
) -> ArrayReadOptions:
    """Return the options that read the array file at ``path`` as samples of ``input_spec``."""
    preprocessor = input_spec.preprocessor
    image_size = preprocessor.target_size if preprocessor else None
    vector_shape = preprocessor.get_vector_shape(input_spec.shape) if preprocessor else input_spec.shape
    temporary_directory = stack.enter_context(create_temporary_directory())
    return ArrayReadOptions(
        resolve_location(path),
        temporary_directory,
        image_size,
        feature_count=math.prod(vector_shape),
        embedding_column=embedding_column,
    )


def _read_identity_sources(
    paths: list[str],
    identity: Any,
    matcher: Matcher,
    embedding_column: str | None,
    stack: ExitStack,
    executor: Executor,
) -> list[_LabeledBatch]:
    """Return batches labeled ``identity``: one of all the image sources, and one for each other source."""
    label = cast_labels([identity], matcher)[0]
    image_paths = list(filter(is_image_source, paths))
    batches = [read_enrollment_samples(matcher, image_paths, label, executor)] if image_paths else []
    for path in filterfalse(is_image_source, paths):
        samples = FeatureDataset.from_input(_open_stored_samples(path, matcher.input_spec, stack, embedding_column))
        batches.append((samples, EncodedLabels.from_values([label] * len(samples))))
    return batches


def _read_labeled_source(
    path: str, matcher: Matcher, options: IngestOptions, stack: ExitStack, executor: Executor
) -> _LabeledBatch:
    """Return the samples and labels of a source of `ingest`, preprocessed as the model's training set was."""
    from bigface.ingestion.pipeline import ingest_for_model

    def is_enrolled(label: str) -> bool:
        return bool(matcher.gallery.labels.find_class_indices([label])[0] >= 0)

    def read_face_set(faces: FaceSet) -> _LabeledBatch:
        labels = _cast_encoded_labels(faces.get_encoded_labels(), matcher)
        return read_enrollment_samples(matcher, faces, labels, executor)

    preprocessor = matcher.input_spec.preprocessor
    location = resolve_location(path)
    if is_face_set(path):
        return read_face_set(FaceSet.open(path))
    is_image_list = (
        LIST_SUFFIX.search(location.name)
        and location.is_file()
        and not is_embedding_table(location, TargetSchema(preprocessor), options)
    )
    expects_pixels = preprocessor is not None and not preprocessor.computes_descriptors
    if is_array_source(location) and not (is_image_list or expects_pixels):
        read_options = _build_array_read_options(path, matcher.input_spec, stack, options.embedding_column)
        matrix, labels, columns = read_arrays(replace(read_options, label=options.label))
        # Embeddings are enrolled unchanged. Images need the model's preprocessing, which the ingest below applies.
        if preprocessor is None or len(matrix.shape) == 1:
            return FeatureDataset(matrix, file_names=columns.get("file")), _cast_encoded_labels(labels, matcher)
    temporary_store = stack.enter_context(create_temporary_directory()) / "faces"
    return read_face_set(ingest_for_model(path, temporary_store, preprocessor, executor, is_enrolled, options))


def _cast_encoded_labels(labels: EncodedLabels, matcher: Matcher) -> EncodedLabels:
    """Apply `cast_labels` to the classes of ``labels``, whose order may change as a result."""
    class_labels = EncodedLabels.from_values(cast_labels(labels.classes.tolist(), matcher))
    return EncodedLabels(class_labels.classes, class_labels.indices[labels.indices])
