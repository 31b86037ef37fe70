"""The options of a recognizer, which Python, the command line and job files share."""

import math
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from bigface.errors import InputError, Parameter, require_choice
from bigface.estimators.catalog import METHODS, make_method
from bigface.options import make_option

FEATURE_NAMES = ("auto", "network", "pixels", "normalised", "equalised", "tan-triggs", "gradients", "shadows", "inner")
METHOD_NAMES = ("auto", *METHODS, "none")

# Partial whitening has about the rank-1 accuracy of full whitening, and rejects non-mated probes better.
# The limit on the dimension keeps the gallery of a very large set small.
_SRDA_DEFAULTS = {"whiten": 0.5, "n_components": 512}

_LITERALS = {"true": True, "false": False, "none": None, "null": None}


def parse_rate(text: str) -> float | None:
    """Parse a fraction such as ``0.01`` or ``1%``. Return None for ``off`` or ``none``."""
    if text.lower() in ("off", "none"):
        return None
    try:
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        raise InputError(Parameter("false_accept"), f" {text} is not a rate. Write 0.01 or 1%, or off.") from None


def _parse_value(text: str) -> Any:
    """Parse a boolean, None, or a number in any notation that Python reads. Return any other text unchanged."""
    if text.lower() in _LITERALS:
        return _LITERALS[text.lower()]
    with suppress(ValueError):
        return int(text)
    with suppress(ValueError):
        number = float(text)
        # A count may be written as 1e3.
        return int(number) if "e" in text.lower() and number.is_integer() and abs(number) < 2**53 else number
    return text


def _parse_settings(texts: list[str]) -> dict[str, Any]:
    """Parse ``NAME=VALUE`` strings into the parameters of a method."""
    settings = {}
    for text in texts:
        name, separator, value = text.partition("=")
        if not separator:
            raise InputError(f"The setting {text!r} has no value. Write NAME=VALUE.")
        settings[name.strip().replace("-", "_")] = _parse_value(value.strip().strip("'\""))
    return settings


@dataclass(frozen=True)
class ThresholdConfig:
    """The options that determine the acceptance threshold. Unlike the others, these can be changed after training."""

    false_accept: float | None = make_option(
        0.01,
        "The share of strangers' photos that may be named, such as 0.01 or 1%, or off.",
        metavar="RATE",
        parse=parse_rate,
    )
    threshold: float | None = make_option(
        None, "Name a face only above this score, whatever the rate.", metavar="SCORE"
    )

    def __post_init__(self) -> None:
        rate = self.false_accept
        threshold = self.threshold
        if rate is not None and not (isinstance(rate, Real) and 0 < float(rate) < 1):
            raise InputError(f"false_accept={rate!r} is not a rate: give one between 0 and 1, such as 0.01 for 1%.")
        if threshold is not None and not (isinstance(threshold, Real) and math.isfinite(threshold)):
            raise InputError(f"threshold={threshold!r} is not a score: give a number, such as 0.4.")


@dataclass(frozen=True)
class RecognizerOptions(ThresholdConfig):
    """The options that determine training. `Recognizer` documents them."""

    method: Any = make_option("auto", f"{', '.join(METHOD_NAMES)}.", metavar="NAME")
    settings: dict[str, Any] | None = make_option(
        None,
        "A parameter of the method, such as alpha=10 or solver=lsqr.",
        "--set",
        metavar="NAME=VALUE",
        parse=_parse_settings,
        repeated=True,
    )
    features: str = make_option("auto", f"{', '.join(FEATURE_NAMES)}.", metavar="NAME")
    metric: str = make_option("auto", "auto, cosine or euclidean.", metavar="NAME")
    match: str = make_option("auto", "auto, nearest, vote or centre.", metavar="NAME")
    n_neighbors: int = make_option(3, "How many photos vote.", "--neighbors")

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("features", self.features, FEATURE_NAMES)
        require_choice("metric", self.metric, ("auto", "cosine", "euclidean"))
        require_choice("match", self.match, ("auto", "nearest", "vote", "centre"))
        if not isinstance(self.n_neighbors, Integral) or self.n_neighbors < 1:
            raise InputError(f"n_neighbors={self.n_neighbors!r} is not usable. It must be a whole number above 0.")

    def resolve_method(self) -> Any:
        """Return a new, validated estimator with ``settings`` applied, or the string ``"auto"`` or ``"none"``."""
        from sklearn.base import clone

        from bigface.estimators.base import BaseSubspaceTransformer
        from bigface.estimators.parameters import validate_parameters

        name = "none" if self.method is None else self.method
        settings = self.settings or {}
        if isinstance(name, BaseSubspaceTransformer):
            method = clone(name).set_params(**settings)
        elif not isinstance(name, str):
            raise InputError(f"method={name!r} is not a bigface estimator. Use one such as SRDA() or DLDAQR().")
        elif name in ("auto", "none") and not settings:
            return name
        elif name == "none":
            raise InputError(f"The method 'none' has no setting {next(iter(settings))!r}.")
        else:
            if name == "auto":  # It takes no settings, so their names select the method.
                name = "whitening" if settings.keys() & {"shrinkage", "focus"} else "srda"
            defaults = _SRDA_DEFAULTS if name.lower() == "srda" else {}
            method = make_method(name, defaults | settings)
        validate_parameters(method, method.parameter_rules)
        return method
