"""Validation of estimator parameters. A parameter name has the same meaning in every estimator."""

from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from bigface.errors import InputError
from bigface.linalg.kernel_map import KERNELS


class ParameterRule(NamedTuple):
    """The valid values of a parameter."""

    is_valid: Callable[[Any], bool]
    description: str
    """The completion of "It must be ..." in the error message."""


def _is_positive_integer(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0


def _is_non_negative_number(value: Any) -> bool:
    return isinstance(value, Real) and 0 <= float(value) < np.inf


def _is_random_state(value: Any) -> bool:
    """Return whether ``value`` is a NumPy random generator or a non-negative integer seed."""
    if isinstance(value, np.random.RandomState | np.random.Generator):
        return True
    return _is_non_negative_number(value) and _is_positive_integer(value + 1)


def make_choice_rule(*choices: Any) -> ParameterRule:
    """Return a rule that accepts only the scalars in ``choices``."""
    return ParameterRule(lambda value: np.ndim(value) == 0 and value in choices, " or ".join(map(repr, choices)))


def combine_rules(*rules: ParameterRule) -> ParameterRule:
    """Return a rule that accepts each value that one of ``rules`` accepts."""
    description = ", or ".join(rule.description for rule in rules)
    return ParameterRule(lambda value: any(rule.is_valid(value) for rule in rules), description)


POSITIVE_INTEGER = ParameterRule(_is_positive_integer, "a positive integer")
NON_NEGATIVE_NUMBER = ParameterRule(_is_non_negative_number, "a non-negative number")
POSITIVE_NUMBER = ParameterRule(lambda value: _is_non_negative_number(value) and value > 0, "a positive number")
FRACTION = ParameterRule(lambda value: _is_non_negative_number(value) and 0 < value < 1, "a fraction between 0 and 1")
RANDOM_STATE = ParameterRule(_is_random_state, "a seed, a RandomState or a Generator")
BOOLEAN = make_choice_rule(False, True)
NONE = make_choice_rule(None)

COMMON_RULES: dict[str, ParameterRule] = {
    "alpha": combine_rules(NON_NEGATIVE_NUMBER, make_choice_rule("auto")),
    "coef0": NON_NEGATIVE_NUMBER,
    "degree": POSITIVE_INTEGER,
    "eta": NON_NEGATIVE_NUMBER,
    "gamma": combine_rules(POSITIVE_NUMBER, NONE),
    "kernel": make_choice_rule(*KERNELS),
    "local_ridge": POSITIVE_NUMBER,
    "max_iter": POSITIVE_INTEGER,
    "n_components": combine_rules(POSITIVE_INTEGER, NONE),
    "n_landmarks": combine_rules(POSITIVE_INTEGER, NONE),
    "n_neighbors": POSITIVE_INTEGER,
    "n_pca": combine_rules(POSITIVE_INTEGER, FRACTION, make_choice_rule("auto", "classic", None)),
    "random_state": combine_rules(RANDOM_STATE, NONE),
    "solver": make_choice_rule("auto", "normal", "dual"),
    "tol": POSITIVE_NUMBER,
    "whiten": combine_rules(BOOLEAN, FRACTION),
}


def validate_parameters(estimator: Any, rule_overrides: Mapping[str, ParameterRule]) -> None:
    """Raise InputError if a parameter of ``estimator`` violates its rule in ``rule_overrides`` or `COMMON_RULES`."""
    rules = {**COMMON_RULES, **rule_overrides}
    for name, value in estimator.get_params(deep=False).items():
        if name in rules and not rules[name].is_valid(value):
            method_name = type(estimator).__name__
            raise InputError(f"{method_name} cannot use {name}={value!r}. It must be {rules[name].description}.")
