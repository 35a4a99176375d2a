"""The one Numba decorator.

Apart from `markov.simd`, a jitted function calls only jitted functions of its own file: Numba's
cache does not notice an edit to a callee elsewhere.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numba

# These let sums vectorise; the remaining fast-math flags would make `isnan` false.
_REORDER = {"reassoc", "contract", "nsz", "arcp"}


def jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile on first call, release the GIL, and cache where a folder is writable."""
    compile_ = partial(numba.njit, nogil=True, fastmath=_REORDER, error_model="numpy")
    try:
        return compile_(cache=True)(function)
    except RuntimeError:  # read-only install and home folder
        return compile_()(function)
