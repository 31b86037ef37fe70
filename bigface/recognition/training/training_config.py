"""Resolving a recognizer's options to configurations: the features, the method for each, and the matching rule."""

from dataclasses import dataclass

from bigface.estimators.base import BaseSubspaceTransformer
from bigface.estimators.whitening import Whitening
from bigface.photos import features
from bigface.recognition.feature_dataset import FeatureDataset
from bigface.recognition.options import RecognizerOptions

MAX_IMAGE_GALLERY_ROWS = 50_000
"""With more images, ``match="auto"`` gives a gallery of centroids."""

# With fewer identities, ``method="auto"`` keeps every dimension even of high-dimensional features.
_MIN_SRDA_IDENTITIES = 10
# Whitening keeps every dimension. Above these limits, SRDA's smaller gallery is worth its truncation. With many
# identities the truncation loses little, so the lower limit applies.
_MAX_WHITENED_FEATURE_COUNT = 4096
_LOW_FEATURE_COUNT = 512
_LARGE_IDENTITY_COUNT = 512
# Smaller crops have no detail for a second feature to extract.
_MIN_FUSED_IMAGE_SIDE = 48
# Nearest-image matching searches embeddings, which a gallery of features must compute when it is loaded.
_MAX_EMBEDDED_VALUES = 1 << 26
_HIGH_DIMENSION_SHRINKAGE = 0.3
_FOCUSED_SHRINKAGE = 0.1
# With this many images of an identity, its poses are matched better one by one than by their mean.
_MIN_IMAGES_FOR_NEAREST = 8
_SECOND_FEATURES = {"network": "inner", "gradients": "shadows"}


@dataclass(frozen=True)
class FeatureConfig:
    """One feature, the unfitted method that projects it, and its fraction of a fused score."""

    name: str
    method: BaseSubspaceTransformer | None
    weight: float = 1.0


@dataclass(frozen=True)
class SearchSpace:
    """The alternatives to a configuration's default values, among which tuning chooses."""

    weights: tuple[tuple[float, ...], ...] = ()
    """Alternative fusion weights, each with one value for each feature."""
    tunes_shrinkage: bool = False
    allows_nearest: bool = False
    """Whether nearest-image matching may replace centroid matching."""


@dataclass(frozen=True)
class TrainingConfig:
    """What a training fits. ``metric`` and ``match`` have the values of the options of those names."""

    feature_configs: tuple[FeatureConfig, ...]
    metric: str
    match: str
    neighbor_count: int
    keeps_features: bool = False
    """Whether the gallery holds each image's features, so that the model can be refitted without the images."""
    search_space: SearchSpace | None = None

    @property
    def feature_names(self) -> tuple[str, ...]:
        """The names of the features, the main one first."""
        return tuple(feature_config.name for feature_config in self.feature_configs)

    @property
    def uses_centroids(self) -> bool:
        return self.match == "centre"

    @property
    def is_full_rank(self) -> bool:
        """Whether no dimension is dropped, so that unseen identities are separated as well as training identities."""
        return all(isinstance(feature_config.method, Whitening | None) for feature_config in self.feature_configs)


def list_candidate_configs(
    options: RecognizerOptions, samples: FeatureDataset, identity_count: int
) -> list[TrainingConfig]:
    """Return the configurations that satisfy ``options``, from the most accurate to the one with the least memory."""
    method = options.resolve_method()
    feature_name = resolve_main_feature(options.features, samples)
    if method != "auto" and not isinstance(method, Whitening):
        return [_build_fixed_config(options, None if method == "none" else method, feature_name, len(samples))]

    whitening = None if method == "auto" else method
    configs = [_build_whitening_config(options, whitening, (feature_name,), samples, identity_count)]
    if options.features == "auto" and _can_fuse_features(options, samples, identity_count):
        feature_names = feature_name, _SECOND_FEATURES[feature_name]
        configs.insert(0, _build_whitening_config(options, whitening, feature_names, samples, identity_count))
    if whitening or identity_count < 2:
        return configs

    srda = RecognizerOptions(method="srda").resolve_method()
    srda_config = _build_fixed_config(options, srda, feature_name, len(samples))
    feature_count = samples.get_features(feature_name).feature_count
    # A projection to c - 1 dimensions of a few identities discards what distinguishes them from everyone else.
    if identity_count < _MIN_SRDA_IDENTITIES and len(samples) * feature_count <= _MAX_EMBEDDED_VALUES:
        return [*configs, srda_config]
    max_feature_count = _LOW_FEATURE_COUNT if identity_count > _LARGE_IDENTITY_COUNT else _MAX_WHITENED_FEATURE_COUNT
    return [srda_config] if feature_count > max_feature_count else [*configs, srda_config]


def resolve_main_feature(feature_name: str, samples: FeatureDataset) -> str:
    """Return ``feature_name`` or, for ``"auto"``, the first of network, gradients and pixels that ``samples`` allow."""
    if feature_name != "auto":
        return feature_name
    if "network" in samples.precomputed_features:
        return "network"
    return "gradients" if features.supports_gradients(samples.matrix.shape) else "pixels"


def _can_fuse_features(options: RecognizerOptions, samples: FeatureDataset, identity_count: int) -> bool:
    shape = samples.matrix.shape
    has_large_images = features.is_image_shape(shape) and min(shape[:2]) >= _MIN_FUSED_IMAGE_SIDE
    is_small_set = len(samples) <= MAX_IMAGE_GALLERY_ROWS and 1 < identity_count <= _LARGE_IDENTITY_COUNT
    return has_large_images and is_small_set and options.metric != "euclidean" and not samples.matrix.sparse


def _build_fixed_config(
    options: RecognizerOptions, method: BaseSubspaceTransformer | None, feature_name: str, image_count: int
) -> TrainingConfig:
    """Return the configuration of one feature and ``method``, without tuning and with a gallery of embeddings."""
    match = options.match
    if match == "auto":
        match = "nearest" if image_count <= MAX_IMAGE_GALLERY_ROWS else "centre"
    return TrainingConfig((FeatureConfig(feature_name, method),), options.metric, match, int(options.n_neighbors))


def _list_second_feature_weights(samples: FeatureDataset) -> tuple[float, ...]:
    """Return the candidate fusion weights of the second feature. The first is the default."""
    if samples.preprocessor is None or not samples.preprocessor.computes_descriptors:
        # Evenly lit training images cannot show that probes will have hard shadows, so the default allows for those.
        return 0.7, 0.0, 0.35, 1.0
    # Small crops of one size come from one camera, so their edges are aligned from image to image.
    return (0.2, 0.0, 0.35) if samples.preprocessor.fitted_image_size else (0.0, 0.15, 0.3)


def _build_whitening_config(
    options: RecognizerOptions,
    whitening: Whitening | None,
    feature_names: tuple[str, ...],
    samples: FeatureDataset,
    identity_count: int,
) -> TrainingConfig:
    """Return a configuration that whitens each feature, with ``whitening`` or, if None, with automatic settings."""
    weight_candidates: list[tuple[float, ...]] = [(1.0,)]
    if len(feature_names) > 1:
        weight_candidates = [(1 - weight, weight) for weight in _list_second_feature_weights(samples)]
    default_weights, *other_weights = weight_candidates
    image_count = len(samples)
    feature_counts = [samples.get_features(name).feature_count for name in feature_names]
    keeps_features = image_count <= MAX_IMAGE_GALLERY_ROWS
    can_embed_images = keeps_features and image_count * sum(feature_counts) <= _MAX_EMBEDDED_VALUES
    allows_nearest = options.match == "auto" and can_embed_images
    match = "centre" if options.match == "auto" else options.match

    search_space = None
    if features.is_image_shape(samples.matrix.shape) and feature_names[0] != "network":
        # For features of pixels, settings tuned on a sample do not transfer to the whole set. Only fusion is tuned.
        methods = [Whitening(_FOCUSED_SHRINKAGE, focus=True)] * len(feature_names)
        if allows_nearest and image_count >= _MIN_IMAGES_FOR_NEAREST * identity_count:
            match = "nearest"
        if other_weights:
            search_space = SearchSpace(tuple(other_weights))
    else:
        methods = [
            Whitening(_HIGH_DIMENSION_SHRINKAGE if feature_count > _LOW_FEATURE_COUNT else 1.0)
            for feature_count in feature_counts
        ]
        if options.metric != "euclidean":
            search_space = SearchSpace(tuple(other_weights), whitening is None, allows_nearest)
    if whitening:
        methods = [whitening] * len(feature_names)
    feature_configs = tuple(map(FeatureConfig, feature_names, methods, default_weights))
    return TrainingConfig(
        feature_configs, options.metric, match, int(options.n_neighbors), keeps_features, search_space
    )
