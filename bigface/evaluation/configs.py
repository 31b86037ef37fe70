"""The recognizer configurations of an evaluation, and the feature cache that they share."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from bigface.errors import InputError
from bigface.evaluation.labeled_dataset import LabeledDataset
from bigface.execution.budget import Memory
from bigface.execution.executor import Executor
from bigface.execution.lazy_matrix import LazyMatrix
from bigface.recognition.feature_dataset import FeatureDataset
from bigface.recognition.options import METHOD_NAMES, RecognizerOptions
from bigface.recognition.recognizer import Recognizer
from bigface.recognition.training.training_config import list_candidate_configs

Recognizers = str | Iterable[Any] | Mapping[str, Any]


class EvaluationConfig(NamedTuple):
    """One recognizer to evaluate."""

    name: str
    options: RecognizerOptions
    memory: Memory
    is_optional: bool = False
    """It comes from the expansion of ``"all"``, and is skipped with a warning if it cannot run."""

    @classmethod
    def from_recognizer(cls, recognizer: Any, memory: Memory, name: str = "") -> "EvaluationConfig":
        """Build from a `Recognizer`, `RecognizerOptions`, or the ``method`` of an otherwise default recognizer.

        ``memory`` takes precedence over the recognizer's budget. ``name`` defaults to that of the method.
        """
        if isinstance(recognizer, RecognizerOptions):
            return cls(name or str(recognizer.method), recognizer, memory)
        if not isinstance(recognizer, Recognizer):
            recognizer = Recognizer(recognizer)
        recognizer_memory = recognizer.memory or getattr(recognizer.method, "memory", None)
        return cls.from_recognizer(recognizer.options, memory or recognizer_memory, name)


def build_evaluation_configs(
    recognizers: Recognizers, features: str | Iterable[str] | None, memory: Memory
) -> list[EvaluationConfig]:
    """Return a config for each of ``recognizers`` on each of ``features``, grouped by features."""
    configs = _expand_recognizers(recognizers, memory)
    feature_names = [features] if isinstance(features, str) else list(features or ())
    if feature_names:
        configs = [
            config._replace(
                name=f"{config.name} on {feature_name}" if len(feature_names) > 1 else config.name,
                options=replace(config.options, features=feature_name),
            )
            for feature_name in feature_names
            for config in configs
        ]
    if not configs:
        raise InputError("recognizers is empty. Give at least one recognizer or method.")
    return configs


def _expand_recognizers(recognizers: Recognizers, memory: Memory) -> list[EvaluationConfig]:
    """Return a config for each of ``recognizers``, with the method ``"all"`` expanded to every method."""
    if isinstance(recognizers, str):
        recognizers = [recognizers]
    if isinstance(recognizers, Mapping):
        named_recognizers = list(recognizers.items())
    else:
        named_recognizers = [("", recognizer) for recognizer in recognizers]
    configs = []
    for name, recognizer in named_recognizers:
        config = EvaluationConfig.from_recognizer(recognizer, memory, name)
        if config.options.method == "all":
            configs += [
                EvaluationConfig(method, replace(config.options, method=method), config.memory, is_optional=True)
                for method in METHOD_NAMES
            ]
        else:
            config.options.resolve_method()  # Reject an unknown method before any evaluation runs.
            configs.append(config)
    return configs


@dataclass
class FeatureCache:
    """Keeps the features that fit in memory across splits, and across consecutive configs that use them."""

    dataset: LabeledDataset
    reserved_bytes: int = 0
    """Memory that the caller holds outside the evaluation."""
    _cached_features: dict[str, LazyMatrix] = field(default_factory=dict)

    def get_samples(self, config: EvaluationConfig) -> tuple[FeatureDataset, Executor]:
        """Return the samples with the cached features of ``config``, and an executor that reserves their memory.

        The features that ``config`` does not use are evicted.
        """
        samples = self.dataset.samples
        executor = Executor.from_memory_limit(config.memory).with_reserved_bytes(self.reserved_bytes)
        feature_names = list_candidate_configs(config.options, samples, len(self.dataset.labels.classes))[
            0
        ].feature_names
        self._cached_features = {
            name: features for name, features in self._cached_features.items() if name in feature_names
        }
        for name in feature_names:
            solver_bytes = _estimate_solver_bytes(samples.get_features(name))
            if name not in self._cached_features and samples.should_cache(name, executor, solver_bytes):
                self._cached_features[name] = samples.cache_features(name, executor)[0].get_features(name)
            if name in self._cached_features:
                executor = executor.with_reserved_bytes(self._cached_features[name].nbytes)
        samples = replace(samples, precomputed_features={**samples.precomputed_features, **self._cached_features})
        if len(self._cached_features) == len(feature_names):
            executor = executor.to_driver_only()
        return samples, executor


def _estimate_solver_bytes(features: LazyMatrix) -> int:
    """Return the size of the float64 scatter or Gram matrix of ``features``, and of three copies for its solver."""
    return 4 * 8 * min(len(features), features.feature_count) ** 2
