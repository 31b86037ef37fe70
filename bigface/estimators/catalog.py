"""The registry of methods. It imports them lazily, so the command line can list them without scikit-learn."""

import re
from importlib import import_module
from typing import Any

from bigface.errors import InputError

METHODS = {
    "srda": ("srda", "SRDA"),
    "rda": ("srda", "RDA"),
    "dlda": ("dlda", "DLDA"),
    "dlda-qr": ("dlda", "DLDAQR"),
    "eigenfaces": ("pca", "Eigenfaces"),
    "fisherfaces": ("fisherfaces", "Fisherfaces"),
    "ulda": ("ulda", "ULDA"),
    "gsvd-lda": ("ulda", "GSVDLDA"),
    "discriminant-vectors": ("discriminant_vectors", "DiscriminantVectors"),
    "kpca": ("kernel", "KPCA"),
    "kda": ("kernel", "KDA"),
    "kdda": ("kernel", "KDDA"),
    "kernel-srda": ("kernel", "KernelSRDA"),
    "npe": ("neighborhood", "NPE"),
    "npde": ("neighborhood", "NPDE"),
    "konpde": ("neighborhood", "KONPDE"),
}
"""The module name and the class name for each command-line name."""


def get_method_class(name: str) -> Any:
    """Return the estimator class for a command-line name or a class name, ignoring case and punctuation."""
    normalized_name = re.sub(r"[\W_]", "", name).lower()
    for module_name, class_name in (*METHODS.values(), ("whitening", "Whitening")):
        if normalized_name == class_name.lower():
            return getattr(import_module(f"bigface.estimators.{module_name}"), class_name)
    raise InputError(f"The method {name!r} is unknown. Choose one of {', '.join(METHODS)}.")


def make_method(name: str, parameters: dict[str, Any]) -> Any:
    """Return an unfitted estimator of the method ``name``. Raise InputError for unknown keys in ``parameters``."""
    estimator = get_method_class(name)()
    unknown_names = sorted(parameters.keys() - estimator.get_params().keys())
    if unknown_names:
        raise InputError(f"{name} has no setting {unknown_names[0]!r}. It has {', '.join(estimator.get_params())}.")
    return estimator.set_params(**parameters)
