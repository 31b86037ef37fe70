"""`Recognizer`: feature extraction, a projection and a gallery, as one scikit-learn classifier."""

import math
import threading
from collections.abc import Iterable
from dataclasses import fields, replace
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from bigface.dataset.faceset import resolve_labeled_input
from bigface.errors import InputError
from bigface.estimators.base import BaseSubspaceTransformer
from bigface.estimators.serialization import deserialize_parameters, get_stored_parameters, serialize_parameters
from bigface.execution.budget import Memory
from bigface.execution.executor import Executor, to_dask
from bigface.execution.labels import EncodedLabels
from bigface.execution.lazy_matrix import is_lazy
from bigface.ingestion.options import IngestOptions
from bigface.linalg.blocks import Array
from bigface.recognition.feature_dataset import FeatureDataset
from bigface.recognition.inputs import read_training_samples
from bigface.recognition.model import Model
from bigface.recognition.options import RecognizerOptions, ThresholdConfig
from bigface.recognition.persistence.checkpoint import ModelCheckpoint
from bigface.recognition.quality.screening import screen_enrollment
from bigface.recognition.results import Evidence, Identification, LowQualityImage, Verification
from bigface.recognition.training.screened_training import train_screened
from bigface.recognition.updates import ModelUpdate, apply_update, read_enrollment_samples
from bigface.storage.addresses import PathLike

# A `Model` is immutable, so reading one needs no lock, but replacing it with an edited one does.
# The locks are not attributes, since a recognizer that held one could not be pickled.
_update_locks: WeakKeyDictionary["Recognizer", threading.Lock] = WeakKeyDictionary()

_METHOD_PREFIX = "method__"


class Recognizer(ClassNamePrefixFeaturesOutMixin, ClassifierMixin, TransformerMixin, BaseEstimator):
    """Open-set face identification and verification, with scikit-learn's classifier interface.

    `fit` learns a projection, calibrates a threshold and enrolls every training identity in the gallery. An instance
    is thread-safe.

    The methods take *image input*, which is one of:

    - a `FaceSet`;
    - a NumPy, sparse, zarr or Dask array or a data frame, of shape (n_images, n_features), (n_images, height, width)
      or (n_images, height, width, 3);
    - paths of files or directories, encoded bytes, open files, PIL images or RGB arrays, alone or in a list.

    Parameters
    ----------
    method : estimator, str or None, default "auto"
        ``"auto"`` is `Whitening`, with its settings chosen from the data. Otherwise a bigface estimator or its
        command-line name; ``"srda"`` is ``SRDA(whiten=0.5, n_components=512)``. ``"none"`` or None matches the
        features without a projection.
    features : str, default "auto"
        ``"auto"`` is the network's descriptors for detected faces, gradients for crops, and the values themselves
        for other input, possibly fused with a second feature. Otherwise ``"network"``, ``"pixels"``,
        ``"normalised"``, ``"equalised"``, ``"tan-triggs"``, ``"gradients"``, ``"shadows"`` or ``"inner"``.
    metric : {"auto", "cosine", "euclidean"}, default "auto"
        ``"auto"`` is cosine, unless the embeddings have only one dimension.
    match : {"auto", "nearest", "vote", "centre"}, default "auto"
        Match a probe by the nearest enrolled image, by a vote of the nearest images, or by the nearest centroid.
    n_neighbors : int, default 3
        The number of images that vote, with ``match="vote"``.
    false_accept : float or None, default 0.01
        The target fraction of non-mated probes that `identify` accepts (FPIR), and of non-mated pairs that `verify`
        accepts (FMR). It can be changed after `fit`. None skips calibration, and accepts every probe.
    threshold : float, optional
        The score above which a probe is accepted. It overrides ``false_accept``.
    faces : {"auto", "detect", "cropped"}, default "auto"
        Whether faces are detected in the images that `fit` decodes, or each image is already a crop. As for `ingest`.
    network : str or path-like, optional
        An ONNX file of a descriptor network that replaces the built-in one. As for `ingest`.
    network_channels : {"rgb", "bgr"}, optional
        The channel order of that network's input.
    network_scaling : {"-1..1", "0..1", "0..255", "imagenet"}, optional
        The value range of that network's input. By default it is inferred from the file.
    network_size : int, str or tuple of int, optional
        The size of that network's input. By default it is the size that the file declares, or 112 x 112.
    keep_low_quality : bool, default False
        If False, `fit` and `enroll` exclude faces that are much more blurred, noisy or compressed than the training
        set's, because those attract false matches.
    memory : str or int, optional
        The memory budget of each process, such as ``"1GB"``.

    Attributes
    ----------
    classes_ : ndarray of shape (n_identities,)
        The labels of the enrolled identities, sorted.
    method_ : estimator or None
        The fitted method. Its classes are label indices, not labels.
    threshold_ : float or None
        A probe is accepted if its best score is above this. It is inf if none could be estimated: then no probe is
        accepted until ``threshold`` is set. None accepts every probe.
    evidence_ : Evidence or None
        The accuracy on held-out training images, and the labels that are probably wrong.
    low_quality_ : list of LowQualityImage
        The ``image``, ``person`` and ``defect`` of each face that the latest `fit` or `enroll` excluded. Any other
        edit clears it, and it is not saved.
    n_features_in_ : int
        The number of values in one training sample.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The column names. Defined only if `fit` was given a data frame whose column names are all strings.

    Examples
    --------
    >>> import bigface as bf
    >>> images, labels = bf.synthetic_faces(20, 10)
    >>> recognizer = bf.Recognizer().fit(images[::2], labels[::2])
    >>> recognizer.score(images[1::2], labels[1::2]) > 0.9
    True
    >>> (result,) = recognizer.identify(images[0], top=3)
    >>> result.person, len(result.matches)
    ('synthetic-000', 3)
    """

    def __init__(
        self,
        method: BaseSubspaceTransformer | str | None = "auto",
        *,
        features: str = "auto",
        metric: str = "auto",
        match: str = "auto",
        n_neighbors: int = 3,
        false_accept: float | None = 0.01,
        threshold: float | None = None,
        faces: str = "auto",
        network: PathLike | None = None,
        network_channels: str | None = None,
        network_scaling: str | None = None,
        network_size: Any = None,
        keep_low_quality: bool = False,
        memory: Memory = None,
    ) -> None:
        self.method = method
        self.features = features
        self.metric = metric
        self.match = match
        self.n_neighbors = n_neighbors
        self.false_accept = false_accept
        self.threshold = threshold
        self.faces = faces
        self.network = network
        self.network_channels = network_channels
        self.network_scaling = network_scaling
        self.network_size = network_size
        self.keep_low_quality = keep_low_quality
        self.memory = memory

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn the projection, calibrate the threshold, and enroll every identity.

        Parameters
        ----------
        X : image input of length n_images
            The training images.
        y : array-like of shape (n_images,), optional
            The label of each image. A `FaceSet` has its own.

        Returns
        -------
        Recognizer
            This instance, fitted.

        Raises
        ------
        BudgetError
            If training does not fit in ``memory``. For an array or a face set, it is raised before any is read.
        """
        options = self.options
        executor = self.create_executor()
        y = _validate_labels(y)
        samples, labels = read_training_samples(X, y, self._ingest_options, self.features, executor)
        model, report = train_screened(options, samples, labels, executor, keep_low_quality=self.keep_low_quality)
        column_names = _get_column_names(X)
        if column_names is not None:
            input_spec = replace(model.matcher.input_spec, column_names=column_names)
            model = replace(model, matcher=replace(model.matcher, input_spec=input_spec))
        self.set_model(model)
        self.low_quality_ = report.images
        return self

    def predict(self, X: Any) -> Array:
        """Return the best enrolled identity for each image, whatever its score.

        Parameters
        ----------
        X : image input of length n_images
            The probes.

        Returns
        -------
        ndarray of shape (n_images,)
            The label of each image's main face, or None for an image without a face.
        """
        _reject_single_vector(X)
        self._check_input(X)
        return self.model_.matcher.predict(X, self.create_executor())

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the rank-1 accuracy of `predict`.

        Parameters
        ----------
        X : image input of length n_images
            The probes.
        y : array-like of shape (n_images,), optional
            The true labels. A `FaceSet` has its own.
        sample_weight : array-like of shape (n_images,), optional
            The weight of each probe.

        Returns
        -------
        float
            The weighted fraction of correct predictions.
        """
        predictions = self.predict(X)
        labels = resolve_labeled_input(X, y)[1] if y is None else EncodedLabels.from_values(y, len(predictions))
        return float(np.average(predictions == labels.to_array(), weights=sample_weight))

    def identify(self, images: Any, top: int = 5) -> list[Identification]:
        """Search the gallery for every face in each image, and apply the threshold.

        Parameters
        ----------
        images : image input of length n_images
            The probes.
        top : int, default 5
            The maximum number of candidate identities for each face.

        Returns
        -------
        list of Identification, of length n_images
            Each image's ``faces``, with the ``person`` and ``matches`` of its main face. ``person`` is None unless
            the best match's score is above ``threshold_``.
        """
        self._check_input(images)
        named_results = self.model_.matcher.identify(images, top, self._threshold_config, self.create_executor())
        return [result for _, result in named_results]

    def verify(self, first: Any, second: Any) -> list[Verification]:
        """Decide for each pair of images whether their main faces are of one identity, which need not be enrolled.

        Parameters
        ----------
        first : image input of length n_pairs
            The first image of each pair.
        second : image input of length n_pairs
            The second image of each pair.

        Returns
        -------
        list of Verification, of length n_pairs
            The decision ``same`` and the ``score`` of each pair.
        """
        self._check_input(first)
        self._check_input(second)
        return self.model_.matcher.verify(first, second, self._threshold_config, self.create_executor())

    def transform(self, X: Any) -> Any:
        """Return the embedding of each image's main face.

        Parameters
        ----------
        X : image input of length n_images
            The images.

        Returns
        -------
        float32 array of shape (n_images, n_dimensions)
            A Dask array if ``X`` is lazy, and otherwise a NumPy array. The row of an image without a face is NaN.
        """
        _reject_single_vector(X)
        self._check_input(X)
        matcher = self.model_.matcher
        if is_lazy(X):
            import dask.array as da

            samples = matcher.input_spec.validate_samples(FeatureDataset.from_input(X))
            return da.hstack([to_dask(matrix) for matrix in matcher.embed_samples(samples)])
        blocks = matcher.embed_main_faces(X, self.create_executor(), detect_blanks=False)
        return np.concatenate([np.zeros((0, matcher.encoder.dimension), np.float32), *blocks])

    def enroll(self, images: Any, y: Any = None) -> Self:
        """Add identities, or more images of enrolled identities. The earlier images are not needed.

        Parameters
        ----------
        images : image input of length n_images
            The images to add. Faces of low quality are excluded, and listed in ``low_quality_``.
        y : label or array-like of shape (n_images,), optional
            One label for all the images, or one for each. A `FaceSet` has its own.

        Returns
        -------
        Recognizer
            This instance.

        Raises
        ------
        InputError
            If every face is of low quality.

        Examples
        --------
        >>> import bigface as bf
        >>> images, labels = bf.synthetic_faces(13, 4)
        >>> recognizer = bf.Recognizer().fit(images[:48], labels[:48])
        >>> recognizer.enroll(images[48:51], "ann").predict(images[51:]).tolist()
        ['ann']
        """
        executor = self.create_executor()
        self._check_input(images)
        batch = read_enrollment_samples(self.model_.matcher, images, y, executor)
        (batch,), report = screen_enrollment(self.model_, [batch], executor, keep_all=self.keep_low_quality)
        return self._update_model(lambda model: model.with_enrolled(*batch, executor), executor, report.images)

    def remove(self, people: Any = (), *, photos: Any = ()) -> Self:
        """Remove identities or single images from the gallery.

        Parameters
        ----------
        people : label or iterable of labels, optional
            The identities to remove.
        photos : str or iterable of str, optional
            The images to remove, by the file names that `Match.photo` gives.

        Returns
        -------
        Recognizer
            This instance.

        Raises
        ------
        InputError
            If a label or file name is unknown, or if the gallery would be empty.
        """
        executor = self.create_executor()
        return self._update_model(lambda model: model.with_removed(people, photos, executor), executor)

    def rename(self, old: Any, new: Any) -> Self:
        """Change the label of an identity.

        Parameters
        ----------
        old : str or int
            The current label.
        new : str or int
            The new label. If it is already enrolled, the two identities are merged.

        Returns
        -------
        Recognizer
            This instance.
        """
        executor = self.create_executor()
        return self._update_model(lambda model: model.with_renamed(old, new, executor), executor)

    def set_params(self, **params: Any) -> Self:
        """Set constructor parameters.

        Parameters
        ----------
        **params : dict
            The values by name. ``method__alpha`` sets a parameter of the method, even if that was given as a string.

        Returns
        -------
        Recognizer
            This instance.
        """
        method = params.get("method", self.method)
        nested_names = [name for name in params if name.startswith(_METHOD_PREFIX)]
        if isinstance(method, str) and nested_names:
            settings = {name.removeprefix(_METHOD_PREFIX): params.pop(name) for name in nested_names}
            params["method"] = RecognizerOptions(method=method, settings=settings).resolve_method()
        return super().set_params(**params)

    @classmethod
    def from_options(cls, options: RecognizerOptions, memory: Memory = None) -> Self:
        """Create a recognizer from the options of a command or a job.

        Parameters
        ----------
        options : RecognizerOptions
            The constructor arguments. Its ``settings`` are applied to its ``method``.
        memory : str or int, optional
            The memory budget of each process.

        Returns
        -------
        Recognizer
            An unfitted instance.
        """
        arguments = {name: getattr(options, name) for name in _list_option_names()}
        if options.settings:
            arguments["method"] = options.resolve_method()
        return cls(**arguments, memory=memory)

    def set_model(self, model: Model) -> Self:
        """Set the fitted state to a model that was trained or loaded elsewhere.

        Parameters
        ----------
        model : Model
            The fitted state.

        Returns
        -------
        Recognizer
            This instance, fitted.
        """
        input_spec = model.matcher.input_spec
        self.model_ = model
        self.low_quality_ = []
        self.n_features_in_ = math.prod(input_spec.shape)
        self.__dict__.pop("feature_names_in_", None)
        if input_spec.column_names:
            self.feature_names_in_ = np.array(input_spec.column_names, object)
        return self

    def to_checkpoint(self) -> ModelCheckpoint:
        """Convert the recognizer to the form that `save` writes.

        Returns
        -------
        ModelCheckpoint
            The fitted model and the constructor arguments.
        """
        if not self.__sklearn_is_fitted__():
            raise InputError("This Recognizer has not been fitted, so there is nothing to save. Call fit first.")
        settings = get_stored_parameters(self) | {"network": self.network and str(self.network)}
        if isinstance(self.method, BaseSubspaceTransformer):
            settings["method"] = serialize_parameters(self.method)
        return ModelCheckpoint(self.model_, settings)

    @classmethod
    def from_checkpoint(cls, checkpoint: ModelCheckpoint) -> Self:
        """Restore a recognizer from the form that `load` reads.

        Parameters
        ----------
        checkpoint : ModelCheckpoint
            A fitted model and its constructor arguments.

        Returns
        -------
        Recognizer
            A fitted instance.
        """
        assert checkpoint.settings
        arguments = dict(checkpoint.settings)
        if isinstance(arguments["method"], dict):
            arguments["method"] = deserialize_parameters(arguments["method"])
        return cls(**arguments).set_model(checkpoint.require_model())

    def create_executor(self) -> Executor:
        """Create the executor for one operation.

        Returns
        -------
        Executor
            Its budget is ``memory`` or, if that is not set, the method's.
        """
        return Executor.from_memory_limit(self.memory or getattr(self.method, "memory", None))

    @property
    def options(self) -> RecognizerOptions:
        """The validated parameters that determine training."""
        return RecognizerOptions(**{name: getattr(self, name) for name in _list_option_names()})

    @property
    def classes_(self) -> Array:
        """The labels of the enrolled identities, of shape (n_identities,)."""
        return self.model_.matcher.gallery.labels.classes

    @property
    def method_(self) -> BaseSubspaceTransformer | None:
        """The fitted estimator of the main feature, or None if there is no projection."""
        method = self.model_.methods[0]
        return method.to_estimator() if method else None

    @property
    def threshold_(self) -> float | None:
        """The score above which `identify` accepts a probe. None accepts every probe, and inf accepts none."""
        return self.model_.matcher.get_threshold(self._threshold_config)

    @property
    def evidence_(self) -> Evidence | None:
        """The accuracy on held-out training images, or None if it was not measured."""
        return self.model_.evidence

    def _update_model(
        self, update: ModelUpdate, executor: Executor, low_quality_images: Iterable[LowQualityImage] = ()
    ) -> Self:
        """Replace ``model_`` with the result of ``update``, under this instance's lock."""
        check_is_fitted(self)
        with _update_locks.setdefault(self, threading.Lock()):
            self.model_ = apply_update(self.model_, update, executor)
            self.low_quality_ = list(low_quality_images)
        return self

    def _check_input(self, X: Any) -> None:
        """Raise an error if the recognizer is not fitted, or if ``X`` is a data frame with other column names."""
        check_is_fitted(self)
        if hasattr(X, "columns") and not is_lazy(X):
            validate_data(self, X, reset=False, skip_check_array=True, ensure_2d=False)

    @property
    def _ingest_options(self) -> IngestOptions:
        return IngestOptions(
            faces=self.faces,
            network=str(self.network) if self.network else None,
            network_channels=self.network_channels,
            network_scaling=self.network_scaling,
            network_size=self.network_size,
        )

    @property
    def _threshold_config(self) -> ThresholdConfig:
        return ThresholdConfig(self.false_accept, self.threshold)

    @property
    def _n_features_out(self) -> int:
        return self.model_.matcher.encoder.dimension

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.three_d_array = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags


def _list_option_names() -> list[str]:
    """Return the fields of `RecognizerOptions` that are also parameters of `Recognizer`."""
    return [field.name for field in fields(RecognizerOptions) if field.name != "settings"]


def _get_column_names(X: Any) -> tuple[str, ...] | None:
    """Return the column names of an in-memory data frame, if they are all strings."""
    names = None if is_lazy(X) else getattr(X, "columns", None)
    if names is None or not all(isinstance(name, str) for name in names):
        return None
    return tuple(names)


def _reject_single_vector(X: Any) -> None:
    """Raise `InputError` for a 1-D numeric array, as scikit-learn does: it could be one sample or one column."""
    if isinstance(X, np.ndarray) and X.ndim == 1 and X.dtype.kind in "buif":
        raise InputError(
            f"Expected one sample per row, got shape {X.shape}. Reshape your data: X[None] is a batch of one."
        )


def _validate_labels(y: Any) -> Any:
    """Return ``y``, with a column vector flattened. Reject floats that include a fraction and are all distinct."""
    if y is None or np.isscalar(y):
        return y
    if isinstance(y, list | tuple) and not (y and isinstance(y[0], float)):
        return y
    values = np.asarray(y)
    if values.ndim == 2 and values.shape[1] == 1:
        values = column_or_1d(values, warn=True)
    has_fractions = values.dtype.kind == "f" and np.isfinite(values).all() and np.any(values % 1)
    if has_fractions and len(np.unique(values)) == len(values) > 2:
        raise InputError("Unknown label type: continuous. Each label must be a person's name or number.")
    return values
