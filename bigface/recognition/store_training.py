"""Training a recognizer from one store into another."""

import time
from typing import Any

from bigface.dataset.faceset import FaceSet, resolve_labeled_input
from bigface.execution.budget import Memory
from bigface.recognition.feature_dataset import FeatureDataset
from bigface.recognition.options import RecognizerOptions
from bigface.recognition.persistence.inspection import summarize_model
from bigface.recognition.persistence.model_store import require_writable_model, write_checkpoint
from bigface.recognition.recognizer import Recognizer
from bigface.recognition.training.plan import plan_training
from bigface.recognition.training.screened_training import train_screened
from bigface.storage.addresses import PathLike


def train_model(
    faces: FaceSet | PathLike,
    model_path: PathLike,
    *,
    keep_low_quality: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    memory: Memory = None,
    **options: Any,
) -> dict[str, Any]:
    """Train a recognizer on a face set and save it, as ``bigface train`` does.

    The training is that of `Recognizer.fit`. In addition, the held-out accuracy is always measured, and the gallery
    is computed as it is written to ``model_path``.

    Parameters
    ----------
    faces : FaceSet or path
        The training set.
    model_path : path or s3:// address
        The location of the model. An existing model is replaced atomically.
    keep_low_quality : bool, default=False
        Keep blurred, noisy and heavily compressed faces in the gallery.
    overwrite : bool, default=False
        Discard the enroll, remove and rename edits of the model at ``model_path``. Otherwise such edits raise
        `StoreError` before the training starts.
    dry_run : bool, default=False
        Return the training plan, without reading a sample or writing a file.
    memory : str or int, optional
        The memory budget of each process, such as ``"1GB"``.
    **options
        ``method``, ``features``, ``metric``, ``match``, ``n_neighbors``, ``false_accept`` and ``threshold``, as for
        `Recognizer`; and ``settings``, a dict of parameters of the method.

    Returns
    -------
    dict
        The object that ``bigface train --json`` prints: the model's keys in `describe_store`, and ``model``,
        ``low_quality``, ``people_left_out``, ``suspects`` and ``seconds``. With ``dry_run``, the plan's summary.

    Examples
    --------
    >>> import tempfile
    >>> import bigface as bf
    >>> directory = tempfile.TemporaryDirectory()
    >>> faces = bf.FaceSet.from_arrays(*bf.synthetic_faces(20, 5), f"{directory.name}/faces.zarr")
    >>> bf.train_model(faces, f"{directory.name}/model")["people"]
    20
    >>> directory.cleanup()
    """
    start_time = time.monotonic()
    recognizer_options = RecognizerOptions(**options)
    face_set = faces if isinstance(faces, FaceSet) else FaceSet.open(faces)
    recognizer = Recognizer.from_options(recognizer_options, memory)
    labels = resolve_labeled_input(face_set, None)[1]
    require_writable_model(model_path, labels, overwrite)

    executor = recognizer.create_executor()
    samples = FeatureDataset.from_input(face_set)
    if dry_run:
        return plan_training(recognizer_options, samples, labels, executor, evidence=True).to_summary(executor.budget)
    model, quality_report = train_screened(
        recognizer_options,
        samples,
        labels,
        executor,
        keep_low_quality=keep_low_quality,
        evidence=True,
        postpone_gallery=True,
    )
    write_checkpoint(recognizer.set_model(model).to_checkpoint(), model_path, executor, overwrite)

    summary = {"model": str(model_path), **summarize_model(model, recognizer_options), **quality_report.to_json()}
    if isinstance(recognizer_options.method, str):
        summary["method"] = recognizer_options.method
    label_issues = model.evidence.suspects if model.evidence else ()
    summary["suspects"] = [
        {"image": issue.image, "person": issue.person, "looks_like": issue.looks_like} for issue in label_issues
    ]
    summary["seconds"] = round(time.monotonic() - start_time, 3)
    return summary
