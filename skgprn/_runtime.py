"""Types and small helpers for arrays, seeds and caches, shared by every estimator."""

import inspect
from functools import cache, cached_property
from typing import Any, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import check_random_state

Array: TypeAlias = NDArray[Any]
Seed: TypeAlias = int | np.random.RandomState | np.random.Generator | None

TINY = 1e-300  # added to a divisor or the argument of a logarithm that may be zero


class Caching:
    """Leaves its cached properties out of pickles and copies, which make them again on demand."""

    def __getstate__(self) -> dict[str, Any]:
        cached = _cached_names(cast(type, type(self)))
        return {name: value for name, value in vars(self).items() if name not in cached}


@cache
def _cached_names(cls: type) -> set[str]:
    return {name for name in dir(cls) if isinstance(getattr(cls, name, None), cached_property)}


def default_arguments(instance: Any) -> dict[str, Any]:
    return _default_arguments(cast(type, type(instance)))


@cache
def _default_arguments(cls: type) -> dict[str, Any]:
    arguments = inspect.signature(cls).parameters.values()
    return {a.name: a.default for a in arguments if a.default is not inspect.Parameter.empty}


def as_generator(random_state: Seed) -> np.random.Generator:
    """Return a generator that can `spawn`. None draws its seed from NumPy's global stream."""
    if random_state is None or isinstance(random_state, np.random.RandomState):
        return np.random.default_rng(check_random_state(random_state).randint(2**31, size=4))
    return np.random.default_rng(random_state)


def chunks(length: int, size: int) -> list[slice]:
    """Split `range(length)` into consecutive slices of at most `size`."""
    if 0 < length <= size:  # as for a single row, where every microsecond shows
        return [slice(0, length)]
    size = max(size, 1)
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def thinned(rows: Array, most: int) -> Array:
    """Return at most this many of the rows, evenly spread."""
    return rows[:: len(rows) // most + 1]


def log_sum_exp(terms: Array) -> Array:
    """Return `log Σ exp` over the first axis, overwriting the terms. SciPy's is far slower."""
    top = terms.max(axis=0)
    terms -= np.maximum(top, -1e300)
    np.exp(np.maximum(terms, -100.0, out=terms), out=terms)  # denormal numbers are slow
    return top + np.log(terms.sum(axis=0))
