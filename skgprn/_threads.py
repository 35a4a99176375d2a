"""When BLAS may use its threads.

NumPy and SciPy each have a pool, and the two fight when calls alternate between them. So all work
runs on one thread, and only single large calls into SciPy get the threads back.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any, TypeVar

import threadpoolctl

F = TypeVar("F", bound=Callable[..., Any])
_LARGE = 1500  # rows of a square matrix

_lock = threading.RLock()  # the garbage collector may close an abandoned holder at any point
_holders: list[bool] = []  # whether each is strict
_usual: list[tuple[Any, int]] = []  # the libraries that had more than one thread

# Since version 3.8 threadpoolctl lets only the thread that set a limit change it. Ours is shared,
# and lifted by whichever thread leaves last.
_disown = getattr(threadpoolctl.OpenBLASController, "clear_controlling_thread", lambda force: None)


@cache
def _libraries() -> list[Any]:
    return threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers


def _set(usual: bool) -> None:
    """threadpoolctl's own `limit` would take longer than predicting a row."""
    for library, count in _usual:
        _disown(force=True)
        library.set_num_threads(count if usual else 1)
    if _usual:
        _disown(force=True)


@contextmanager
def single_threaded_blas(*, strict: bool = False) -> Iterator[None]:
    """Keep BLAS on one thread; if `strict`, for large matrices too, so that rounding is fixed.

    The limit is process-wide, so overlapping users share one, lifted when the last leaves.
    """
    with _lock:
        if not _holders:
            _usual[:] = [(own, n) for own in _libraries() if (n := own.get_num_threads()) != 1]
            _set(usual=False)
        _holders.append(strict)
    try:
        yield
    finally:
        with _lock:
            _holders.remove(strict)
            if not _holders:
                _set(usual=True)


def threaded_if_large(function: F) -> F:
    """Lift the limit while `function` works on a large matrix, its first argument."""

    @wraps(function)
    def wrapper(matrix: Any, *arguments: Any, **options: Any) -> Any:
        if len(matrix) < _LARGE or not _holders or any(_holders):
            return function(matrix, *arguments, **options)
        with _lock:
            _set(usual=True)
        try:
            return function(matrix, *arguments, **options)
        finally:
            with _lock:
                _set(usual=not _holders)

    return wrapper  # type: ignore[return-value]
