"""What the estimators' arguments may be."""

from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np


class Rule(NamedTuple):
    """A test of an argument, with the words for its error. `a | b` accepts what either does."""

    expected: str
    accepts: Callable[[Any], Any]

    def __or__(self, other: "Rule") -> "Rule":
        return Rule(
            f"{self.expected} or {other.expected}",
            lambda value: self.accepts(value) or other.accepts(value),
        )

    def check(self, name: str, value: Any) -> None:
        if not self.accepts(value):
            raise ValueError(f"{name} must be {self.expected}; got {value!r}.")


def one_of(*options: str) -> Rule:
    expected = "one of " * (len(options) > 1) + ", ".join(map(repr, options))
    return Rule(expected, lambda value: isinstance(value, str) and value in options)


def _is(value: Any, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def integer(least: int) -> Rule:
    return Rule(
        f"an integer of at least {least}", lambda value: _is(value, Integral) and value >= least
    )


AUTO = one_of("auto")
FLAG = Rule("True or False", lambda value: isinstance(value, bool | np.bool_))
NOT_NEGATIVE = Rule(
    "a number of at least 0", lambda value: _is(value, Real) and 0 <= value < np.inf
)
NUMBER = Rule("a number", lambda value: _is(value, Real) and np.isfinite(value))
POSITIVE = Rule("a positive number", lambda value: _is(value, Real) and 0 < value < np.inf)
LEVEL = Rule("between 0 and 1, such as 0.9", lambda value: _is(value, Real) and 0 < value < 1)
NONE = Rule("None", lambda value: value is None)
NOT_ZERO = Rule("a number other than 0", lambda value: _is(value, Real) and 0 < abs(value) < np.inf)
JOBS = Rule(
    "None or an integer other than 0",
    lambda value: value is None or (_is(value, Integral) and value != 0),
)


def check_settings(estimator: Any, rules: Mapping[str, Rule]) -> None:
    """Raise a `ValueError` that names the first argument with an invalid value."""
    for name, rule in rules.items():
        rule.check(name, getattr(estimator, name))
