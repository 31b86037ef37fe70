"""Executing a `TrainingPlan`: tune, extract the features, fit the encoder, calibrate, and build the gallery."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from bigface.estimators.serialization import SerializedEstimator, get_stored_parameters
from bigface.estimators.whitening import Whitening
from bigface.execution.class_sums import compute_class_sums, get_class_mean_matrix
from bigface.execution.executor import Executor
from bigface.execution.labels import EncodedLabels
from bigface.execution.lazy_matrix import LazyMatrix, as_lazy_matrix
from bigface.linalg.blocks import Array, Block, to_dense
from bigface.linalg.moments import Moments
from bigface.recognition.encoder import Encoder, FeatureProjection, compute_column_slices
from bigface.recognition.feature_dataset import FeatureDataset
from bigface.recognition.gallery import Gallery
from bigface.recognition.input_spec import InputSpec
from bigface.recognition.lineage import Lineage
from bigface.recognition.match_config import MatchConfig
from bigface.recognition.matcher import Matcher
from bigface.recognition.model import Model, RefitPolicy
from bigface.recognition.options import RecognizerOptions, ThresholdConfig
from bigface.recognition.training.calibrating import MIN_PROJECTED_DIMENSION, build_calibration, build_evidence
from bigface.recognition.training.fitting import FitPlan, FitResult
from bigface.recognition.training.fold_scores import run_folds
from bigface.recognition.training.holdouts import Holdout
from bigface.recognition.training.plan import TrainingPlan, plan_config, plan_training
from bigface.recognition.training.steps import estimate_metadata_bytes
from bigface.recognition.training.training_config import FeatureConfig, TrainingConfig
from bigface.recognition.training.tuning import tune_config
from bigface.search.metrics import resolve_metric

# Normalizing a shorter vector would discard a substantial fraction of its information.
_MIN_NORMALIZED_DIMENSION = 32


def fit_model(
    options: RecognizerOptions,
    samples: FeatureDataset,
    labels: EncodedLabels,
    executor: Executor,
    evidence: bool = False,
) -> Model:
    """Call `plan_training` and `execute_plan`, without quality screening."""
    return execute_plan(plan_training(options, samples, labels, executor, evidence), options, executor)


def execute_plan(
    plan: TrainingPlan, threshold_config: ThresholdConfig, executor: Executor, moments: Moments | None = None
) -> Model:
    """Train a model, and warn if it has no threshold.

    ``moments`` may be those of the plan's features, if the plan `takes_moments`.
    """
    model = _run_steps(plan, threshold_config, executor, moments)
    if model.matcher.get_threshold(threshold_config) == math.inf:
        warnings.warn(
            f"{len(plan.labels.classes)} people are too few for this method, or its n_components is below "
            f"{MIN_PROJECTED_DIMENSION}. No threshold could be estimated, so the model accepts no probe. "
            "Give threshold= (--threshold), or use the default method, or set false_accept=None (--false-accept off) "
            "to return the nearest identity for every probe.",
            stacklevel=4,
        )
    return model


def _run_steps(
    plan: TrainingPlan, threshold_config: ThresholdConfig, executor: Executor, moments: Moments | None
) -> Model:
    executor = executor.with_reserved_bytes(estimate_metadata_bytes(plan.samples, plan.labels, plan.config))
    if plan.config.search_space:
        plan = replace(plan, config=_tune_on_sample(plan, executor))
    samples = plan.samples
    input_spec = InputSpec.from_samples(samples, plan.config.feature_names, executor)
    if plan.config.keeps_features:
        features = input_spec.extract_features(samples)
        gallery = Gallery.from_matrices(features, plan.labels, executor, samples.file_names)
        feature_counts = [matrix.feature_count for matrix in features]
        return _fit_to_gallery(plan, input_spec, gallery, feature_counts, threshold_config, executor)
    if plan.caches_features and moments is None:
        samples, executor = samples.cache_features(input_spec.feature_names[0], executor)
    features = input_spec.extract_features(samples)
    return _fit_model(plan, input_spec, features, threshold_config, executor, moments=moments)


def refit_model(model: Model, executor: Executor) -> Model:
    """Train a model whose gallery holds features again on that gallery, with the settings that were tuned before."""
    matcher = model.matcher
    gallery = matcher.gallery
    config = _restore_config(model)
    feature_counts = [projection.feature_count for projection in matcher.encoder.projections]
    features_by_name = dict(zip(config.feature_names, _split_features(gallery, feature_counts), strict=True))
    preprocessor = matcher.input_spec.preprocessor
    samples = FeatureDataset(gallery.to_lazy_matrix(), preprocessor, gallery.file_names, features_by_name)
    calibrates = matcher.calibration is not None and matcher.calibration.identity_count > 0
    plan = plan_config(config, samples, gallery.labels, executor.to_driver_only(), calibrates, evidence=False)
    refitted = _fit_to_gallery(plan, matcher.input_spec, gallery, feature_counts, ThresholdConfig(None), executor)
    if calibrates and _is_threshold_unknown(refitted) and not _is_threshold_unknown(model):
        return model  # Too few identities remain to calibrate again, and the current threshold is still valid.
    return replace(refitted, lineage=model.lineage, evidence=None)


def _restore_config(model: Model) -> TrainingConfig:
    """Return the tuned configuration of a model that has a `RefitPolicy`."""
    assert model.refit_policy
    matcher = model.matcher
    feature_configs = tuple(
        FeatureConfig(name, Whitening(**parameters), projection.weight)
        for name, parameters, projection in zip(
            matcher.input_spec.feature_names,
            model.refit_policy.whitening_parameters,
            matcher.encoder.projections,
            strict=True,
        )
    )
    match_config = matcher.match_config
    return TrainingConfig(
        feature_configs, match_config.metric.name, match_config.match, match_config.neighbor_count, keeps_features=True
    )


def _is_threshold_unknown(model: Model) -> bool:
    return model.matcher.get_threshold(ThresholdConfig()) == math.inf


def _tune_on_sample(plan: TrainingPlan, executor: Executor) -> TrainingConfig:
    """Load the features of the plan's ``tuning_rows``, and search the configuration's search space on them."""
    labels = plan.labels.take_rows(plan.tuning_rows)
    if not len(plan.tuning_rows):
        return tune_config(plan.config, [], labels)
    ascending_rows, inverse = np.unique(plan.tuning_rows, return_inverse=True)
    samples = plan.samples.take_rows(ascending_rows)
    feature_blocks = [
        to_dense(executor.load_array(samples.get_features(name), "Reading samples"))[inverse]
        for name in plan.config.feature_names
    ]
    return tune_config(plan.config, feature_blocks, labels)


def _fit_to_gallery(
    plan: TrainingPlan,
    input_spec: InputSpec,
    gallery: Gallery,
    feature_counts: Sequence[int],
    threshold_config: ThresholdConfig,
    executor: Executor,
) -> Model:
    """Call `_fit_model` on the driver, with the features that ``gallery`` holds."""
    executor = executor.to_driver_only().with_reserved_bytes(gallery.resident_bytes)
    features = _split_features(gallery, feature_counts)
    return _fit_model(plan, input_spec, features, threshold_config, executor, feature_gallery=gallery)


def _split_features(gallery: Gallery, feature_counts: Sequence[int]) -> list[LazyMatrix]:
    """Split the columns of a gallery of features into a matrix for each feature."""
    matrix = gallery.to_lazy_matrix()
    if len(feature_counts) == 1:
        return [matrix]
    return [
        matrix.map_blocks(partial(_take_columns, column_slice), column_slice.stop - column_slice.start, matrix.dtype)
        for column_slice in compute_column_slices(feature_counts)
    ]


def _take_columns(column_slice: slice, block: Array) -> Array:
    return np.ascontiguousarray(block[:, column_slice])


def _fit_model(
    plan: TrainingPlan,
    input_spec: InputSpec,
    features: Sequence[LazyMatrix],
    threshold_config: ThresholdConfig,
    executor: Executor,
    *,
    feature_gallery: Gallery | None = None,
    moments: Moments | None = None,
) -> Model:
    """Fit a projection to each of ``features``, calibrate and, without a ``feature_gallery``, embed the gallery."""
    config = plan.config
    fit_results = []
    for feature_config, matrix in zip(config.feature_configs, features, strict=True):
        fit_plan = FitPlan.from_method(feature_config.method, matrix, plan.labels, plan.holdouts, executor)
        normalizes = _should_normalize_rows(plan, feature_config.name, fit_plan)
        fit_results.append(fit_plan.execute_fit(moments, normalizes))
        executor = executor.with_reserved_bytes(fit_plan.resident_bytes)
    encoder = _build_encoder(config, [result.projection for result in fit_results])
    metric = resolve_metric(config.metric, encoder.dimension)

    def fit_fold_encoder(holdout: Holdout) -> Encoder:
        match_scale = not metric.is_scale_invariant
        return _build_encoder(config, [result.refit_without(holdout, match_scale) for result in fit_results])

    gallery_features = _get_gallery_features(fit_results[0], feature_gallery, config.uses_centroids, executor)
    sample_blocks = [result.sample_block for result in fit_results]
    sample_block: Block = sample_blocks[0] if len(sample_blocks) == 1 else np.hstack(sample_blocks)
    fold_scores = run_folds(plan, fit_fold_encoder, encoder, sample_block, gallery_features, metric, executor)
    calibration = build_calibration(fold_scores, plan, metric, encoder.dimension)

    if feature_gallery:
        gallery = feature_gallery
        refit_policy = RefitPolicy(tuple(get_stored_parameters(feature.method) for feature in config.feature_configs))
    else:
        gallery = _build_embedding_gallery(encoder.encode_matrix(gallery_features), plan, executor)
        refit_policy = None
    neighbor_count = config.neighbor_count if config.match == "vote" else 1
    match_config = MatchConfig(metric, config.uses_centroids, neighbor_count)
    matcher = Matcher(input_spec, encoder, match_config, gallery, calibration, keeps_features=refit_policy is not None)
    evidence = build_evidence(fold_scores, plan, calibration, matcher.get_threshold(threshold_config))
    methods = tuple(
        SerializedEstimator.from_estimator(result.method) if result.method else None for result in fit_results
    )
    return Model(matcher, methods, refit_policy, evidence, Lineage.create_initial())


def _build_encoder(config: TrainingConfig, projections: Sequence[FeatureProjection]) -> Encoder:
    """Combine the projection of each feature, with the fusion weights of ``config``."""
    return Encoder(
        tuple(
            replace(projection, weight=feature_config.weight)
            for projection, feature_config in zip(projections, config.feature_configs, strict=True)
        )
    )


def _should_normalize_rows(plan: TrainingPlan, feature_name: str, fit_plan: FitPlan) -> bool:
    """Return whether a feature is an embedding that is compared by cosine, so that its norm is irrelevant."""
    features = fit_plan.features
    is_input_vector = feature_name == "pixels" and len(plan.samples.matrix.shape) == 1
    is_embedding = is_input_vector or feature_name == "network"
    if not is_embedding or features.feature_count < _MIN_NORMALIZED_DIMENSION or features.is_dense_uint8:
        return False
    return resolve_metric(plan.config.metric, fit_plan.max_dimension).is_scale_invariant


def _get_gallery_features(
    fit_result: FitResult, feature_gallery: Gallery | None, uses_centroids: bool, executor: Executor
) -> LazyMatrix:
    """Return the features that probes are compared with: each image's or, if ``uses_centroids``, each class mean."""
    if feature_gallery:
        if uses_centroids:
            return as_lazy_matrix(feature_gallery.compute_centroids(executor)[0])
        return feature_gallery.to_lazy_matrix()
    if not uses_centroids:
        return fit_result.fit_plan.features
    if fit_result.moments:
        return get_class_mean_matrix(fit_result.moments.classes)
    return get_class_mean_matrix(compute_class_sums(fit_result.fit_plan.problem))


def _build_embedding_gallery(embeddings: LazyMatrix, plan: TrainingPlan, executor: Executor) -> Gallery:
    """Build a gallery of ``embeddings``, which has a row for each image or, for centroid matching, each class."""
    labels = plan.labels
    file_names = plan.samples.file_names
    image_counts = None
    if plan.config.uses_centroids:
        image_counts = labels.count_rows_per_class()
        labels = EncodedLabels.from_classes(labels.classes)
        file_names = None
    return Gallery.from_matrices([embeddings], labels, executor, file_names, image_counts, plan.postpones_gallery)
