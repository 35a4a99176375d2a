"""The type of an array, and ways to split, thin and sum one."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

TINY = 1e-300  # added to a divisor or the argument of a logarithm that may be zero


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
