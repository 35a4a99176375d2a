"""Random streams, BLAS threads and parallel work, shared by every estimator."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any, TypeAlias, cast

import numpy as np
from joblib import Parallel, delayed, effective_n_jobs
from joblib.parallel import ThreadingBackend, get_active_backend
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

Array: TypeAlias = NDArray[Any]
Seed: TypeAlias = int | np.random.RandomState | np.random.Generator | None


class Caching:
    """Leaves its cached properties out of pickles and copies, which make them again on demand."""

    def __getstate__(self) -> dict[str, Any]:
        cached = _cached_names(cast(type, type(self)))
        return {name: value for name, value in vars(self).items() if name not in cached}


@cache
def _cached_names(cls: type) -> set[str]:
    return {name for name in dir(cls) if isinstance(getattr(cls, name, None), cached_property)}


def as_generator(random_state: Seed) -> np.random.Generator:
    """Return a generator that can `spawn`, from any form of `random_state`."""
    if isinstance(random_state, np.random.RandomState):
        return np.random.default_rng(random_state.randint(2**31, size=4))
    return np.random.default_rng(random_state)


@cache
def _blas() -> list[Any]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


_lock = threading.RLock()  # the garbage collector may close an abandoned holder at any point
_holders: list[list[tuple[Any, int]]] = []


def _limit_threads() -> list[tuple[Any, int]]:
    """Return the libraries that had more than one thread; `limit` would outlast a prediction."""
    threaded = [(blas, count) for blas in _blas() if (count := blas.get_num_threads()) != 1]
    for blas, _ in threaded:
        blas.set_num_threads(1)
    return threaded


@contextmanager
def single_threaded_blas(active: bool = True) -> Iterator[None]:
    """Keep BLAS on one thread: on small matrices NumPy's and SciPy's pools fight each other.

    The limit is process-wide, so overlapping users share one, lifted when the last leaves.
    """
    if not active:
        yield
        return
    with _lock:
        _holders.append(_holders[0] if _holders else _limit_threads())
    try:
        yield
    finally:
        with _lock:
            threaded = _holders.pop()
            for blas, count in [] if _holders else threaded:
                blas.set_num_threads(count)


def chunks(length: int, size: int) -> list[slice]:
    """Split `range(length)` into consecutive slices of at most `size`."""
    if 0 < length <= size:  # as for a single row, where every microsecond shows
        return [slice(0, length)]
    size = max(size, 1)
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def parallel_map(
    function: Callable[..., Any],
    tasks: Sequence[tuple],
    n_jobs: int | None,
    *,
    threads: bool = False,
) -> Iterator[Any]:
    """Yield `function(*task)` in order, through joblib, whose active backend decides where.

    `threads` suits work that releases the GIL.
    """
    prefer, workers = "threads" if threads else None, effective_n_jobs(n_jobs) if tasks[1:] else 1
    if workers == 1:
        with single_threaded_blas(threads and len(tasks) > 1):  # to round as the threads would
            yield from (function(*task) for task in tasks)
    elif isinstance(get_active_backend(prefer)[0], ThreadingBackend):
        # joblib looks for results every 10 ms, which is as long as a whole evaluation may take.
        with single_threaded_blas(), ThreadPoolExecutor(workers) as pool:
            yield from pool.map(lambda task: function(*task), tasks)
    else:
        parallel = Parallel(n_jobs, prefer=prefer, return_as="generator")
        yield from parallel(delayed(_on_one_thread)(function, *task) for task in tasks)


def _on_one_thread(function: Callable[..., Any], *task: Any) -> Any:
    with single_threaded_blas():
        return function(*task)
