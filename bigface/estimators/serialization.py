"""Conversion between estimators and JSON with plain arrays. Deserialization never executes stored code."""

from copy import deepcopy
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import numpy as np

from bigface.dataset.snapshot import build_validated_csr
from bigface.errors import InputError
from bigface.estimators.catalog import get_method_class
from bigface.execution.executor import Executor
from bigface.execution.label_text import compact_string_array
from bigface.execution.labels import EncodedLabels
from bigface.execution.lazy_matrix import as_lazy_matrix
from bigface.linalg.blocks import Array, Block, is_sparse
from bigface.linalg.kernel_map import KernelMap
from bigface.linalg.low_rank_projection import LowRankProjection
from bigface.linalg.projection import Projection


@dataclass
class ArrayBundle:
    """Named arrays. Each ``put`` method returns the JSON entry from which its ``get`` method restores the value."""

    arrays: dict[str, Array] = field(default_factory=dict)

    def put(self, name: str, block: Block) -> Any:
        """Add a dense or CSR ``block`` under ``name``, and return its JSON entry."""
        if is_sparse(block):
            array_names = [
                self.put(f"{name}-data", block.data),
                self.put(f"{name}-indices", block.indices),
                self.put(f"{name}-indptr", block.indptr),
            ]
            return {"csr": array_names, "shape": block.shape}
        self.arrays[name] = to_storable_array(block)
        return name

    def get(self, entry: Any) -> Block:
        """Return the block for an ``entry`` that `put` returned."""
        if isinstance(entry, str):
            return compact_string_array(self.arrays[entry])
        return build_validated_csr([self.arrays[name] for name in entry["csr"]], entry["shape"][1])

    def put_projection(self, name: str, projection: Projection | None) -> Any:
        """Add the arrays of ``projection`` with the prefix ``name``, and return its JSON entry."""
        if projection is None:
            return None
        entry = {
            "mean": self.put(f"{name}-mean", projection.mean),
            "weights": self.put(f"{name}-weights", projection.weights),
        }
        if isinstance(projection, LowRankProjection):
            entry["boosts"] = self.put(f"{name}-boosts", projection.between_class_factors)
        if kernel := projection.kernel:
            entry["kernel"] = {
                "landmarks": self.put(f"{name}-landmarks", kernel.landmarks),
                "kind": to_python_value(kernel.kind),
                "gamma": to_python_value(kernel.gamma),
                "degree": to_python_value(kernel.degree),
                "coef0": to_python_value(kernel.coef0),
            }
        return entry

    def get_projection(self, entry: Any) -> Projection | None:
        """Return the projection for an ``entry`` that `put_projection` returned."""
        if entry is None:
            return None
        kernel = self._get_kernel_map(entry["kernel"]) if entry.get("kernel") else None
        mean = self.get(entry["mean"])
        weights = self.get(entry["weights"])
        if "boosts" in entry:
            return LowRankProjection(mean, weights, between_class_factors=self.get(entry["boosts"]))
        return Projection(mean, weights, kernel)

    def _get_kernel_map(self, entry: dict[str, Any]) -> KernelMap:
        return KernelMap(self.get(entry["landmarks"]), entry["kind"], entry["gamma"], entry["degree"], entry["coef0"])


def to_storable_array(array: Array) -> Array:
    """Convert an object array, which holds long strings in memory, to StringDType. Objects are never stored."""
    return array.astype(np.dtypes.StringDType()) if array.dtype == object else array


def to_python_value(value: Any) -> Any:
    """Convert a parameter to a JSON type. A random generator becomes a seed drawn from a copy of it."""
    if isinstance(value, np.random.RandomState):
        return int(deepcopy(value).randint(2**31))
    if isinstance(value, np.random.Generator):
        return int(deepcopy(value).integers(2**31))
    if isinstance(value, np.generic | np.ndarray) and not value.ndim:
        value = value.item()
    # A Fraction or a long double has no JSON type.
    return float(value) if isinstance(value, Real) and not isinstance(value, int) else value


def get_stored_parameters(estimator: Any) -> dict[str, Any]:
    """Return the parameters of ``estimator`` as JSON values, except ``memory``, which is specific to a machine."""
    parameters = estimator.get_params(deep=False)
    return {name: to_python_value(value) for name, value in parameters.items() if name != "memory"}


def serialize_parameters(estimator: Any) -> dict[str, Any]:
    """Return the class name and parameters of ``estimator``. Raise InputError for a class outside this package."""
    estimator_class = type(estimator)
    if not estimator_class.__module__.startswith("bigface.estimators."):
        raise InputError(
            f"A {estimator_class.__name__} cannot be saved: only bigface's own estimators and Recognizer can."
        )
    return {"class": estimator_class.__name__, "parameters": get_stored_parameters(estimator)}


def deserialize_parameters(entry: dict[str, Any]) -> Any:
    """Return an unfitted estimator for an ``entry`` that `serialize_parameters` returned."""
    return get_method_class(entry["class"])(**entry["parameters"])


@dataclass(frozen=True)
class SerializedEstimator:
    """A fitted estimator as a JSON entry and arrays. Its projection can be used without importing scikit-learn."""

    entry: dict[str, Any]
    bundle: ArrayBundle

    @classmethod
    def from_estimator(cls, estimator: Any) -> "SerializedEstimator":
        """Serialize ``estimator``. Its public fitted attributes, which end in ``_``, are stored under their names."""
        entry = serialize_parameters(estimator)
        state = estimator.__getstate__()
        if "projection_" not in state:
            raise InputError(f"This {entry['class']} has not been fitted, so there is nothing to save. Call fit first.")
        attributes = {name: value for name, value in state.items() if name.endswith("_") and name != "projection_"}
        arrays = {name: value for name, value in attributes.items() if isinstance(value, np.ndarray)}
        bundle = ArrayBundle()
        entry |= {
            "projection": bundle.put_projection("projection", estimator.projection_),
            "values": {name: to_python_value(value) for name, value in attributes.items() if name not in arrays},
            "arrays": {name: bundle.put(name.removesuffix("_"), array) for name, array in arrays.items()},
            "history": _serialize_partial_fit_state(state["_history"], bundle) if "_history" in state else None,
        }
        return cls(entry, bundle)

    @property
    def projection(self) -> Projection:
        projection = self.bundle.get_projection(self.entry["projection"])
        assert projection
        return projection

    def to_estimator(self) -> Any:
        """Return the fitted estimator. Of the stored attributes, only public ones that end in ``_`` are set."""
        estimator = deserialize_parameters(self.entry)
        arrays = {name: self.bundle.get(array_entry) for name, array_entry in self.entry["arrays"].items()}
        attributes = {**self.entry["values"], **arrays}
        for name, value in attributes.items():
            if name.endswith("_") and not name.startswith("_"):
                vars(estimator)[name] = value
        estimator.projection_ = self.projection
        estimator.sample_shape_ = tuple(estimator.sample_shape_)
        if "feature_names_in_" in attributes:
            estimator.feature_names_in_ = estimator.feature_names_in_.astype(object)
        if self.entry["history"]:
            estimator._history = _deserialize_partial_fit_state(self.entry["history"], self.bundle)
            estimator._has_called_partial_fit = True
        return estimator


def _serialize_partial_fit_state(state: Any, bundle: ArrayBundle) -> dict[str, Any]:
    """Add the arrays of a `PartialFitState` to ``bundle``, and return its JSON entry."""
    from bigface.estimators.sufficient_statistics import SufficientStatistics

    if isinstance(state, SufficientStatistics):
        arrays = state.to_arrays()
    else:
        block = Executor.from_memory_limit().load_array(state.matrix, "Saving")
        arrays = {"samples": block, "codes": state.labels.indices, "classes": state.classes}
    array_entries = {name: bundle.put(f"history-{name}", array) for name, array in arrays.items()}
    return {"shape": state.shape, **array_entries}


def _deserialize_partial_fit_state(entry: dict[str, Any], bundle: ArrayBundle) -> Any:
    """Return the `PartialFitState` for an ``entry`` that `_serialize_partial_fit_state` returned."""
    # These modules import SciPy, which is not needed to load a model only for identification.
    from bigface.estimators.incremental import BufferedSamples
    from bigface.estimators.sufficient_statistics import SufficientStatistics

    sample_shape = tuple(entry["shape"])
    arrays = {name: bundle.get(array_entry) for name, array_entry in entry.items() if name != "shape"}
    if "samples" in arrays:
        matrix = replace(as_lazy_matrix(arrays["samples"]), shape=sample_shape)
        return BufferedSamples(matrix, EncodedLabels(arrays["classes"], arrays["codes"]))
    return SufficientStatistics.from_arrays(sample_shape, arrays)
