"""The public functions `save` and `load`."""

from typing import Any

from bigface.estimators.serialization import SerializedEstimator
from bigface.execution.budget import Memory
from bigface.execution.executor import Executor
from bigface.recognition.persistence.checkpoint import ModelCheckpoint
from bigface.recognition.persistence.model_store import load_checkpoint, write_checkpoint
from bigface.recognition.recognizer import Recognizer
from bigface.storage.addresses import PathLike


def save(model: Any, path: PathLike, *, overwrite: bool = False) -> None:
    """Write a fitted recognizer or estimator to a directory or an S3 prefix.

    A model that is already at ``path`` is replaced atomically, and only the segments that it lacks are written.

    Parameters
    ----------
    model : Recognizer or bigface estimator
        The fitted model.
    path : str or path-like
        A local directory or an ``s3://`` URL.
    overwrite : bool, default False
        Replace a stored recognizer even if it has `enroll`, `remove` or `rename` edits that ``model`` lacks.

    Returns
    -------
    None

    Raises
    ------
    InputError
        If ``model`` is not fitted, or is not a bigface model.
    StoreError
        If ``path`` holds anything other than a model, or if saving would discard edits. Nothing is changed.

    Examples
    --------
    >>> import tempfile
    >>> import bigface as bf
    >>> images, labels = bf.synthetic_faces(12, 4)
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     bf.save(bf.Recognizer().fit(images, labels), directory)
    ...     recognizer = bf.load(directory)
    >>> len(recognizer.classes_)
    12
    """
    if isinstance(model, Recognizer):
        checkpoint = model.to_checkpoint()
        executor = model.create_executor()
    else:
        checkpoint = ModelCheckpoint(estimator=SerializedEstimator.from_estimator(model))
        executor = Executor.from_memory_limit()
    write_checkpoint(checkpoint, path, executor, overwrite)


def load(path: PathLike, memory: Memory = None) -> Any:
    """Read a stored recognizer or estimator.

    The result does not depend on the store, which may then be changed or deleted.

    Parameters
    ----------
    path : str or path-like
        A model's directory or ``s3://`` URL, or a job's model registry, whose current version is read.
    memory : str or int, optional
        The model's memory budget, such as ``"1GB"``, which is not stored. A gallery that does not fit in a quarter
        of it is copied to a temporary file.

    Returns
    -------
    Recognizer or bigface estimator
        The fitted model, of the class that was saved.

    Raises
    ------
    StoreError
        If there is no model at ``path``, or it is damaged.
    """
    checkpoint = load_checkpoint(path, Executor.from_memory_limit(memory))
    model = checkpoint.estimator.to_estimator() if checkpoint.estimator else Recognizer.from_checkpoint(checkpoint)
    return model.set_params(memory=memory)
