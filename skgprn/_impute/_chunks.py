"""Split a table's rows into chunks and run them through joblib."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from joblib import Parallel, delayed

from skgprn._runtime import chunks, single_threaded_blas

_Result = TypeVar("_Result")
_CHUNK_CELLS = 2**17
_MIN_CHUNK_ROWS = 256


def row_chunks(shape: tuple[int, ...], n_components: int = 1) -> list[slice]:
    """Return cache-sized slices. They ignore `n_jobs`, so that sums keep their order."""
    n_rows, n_columns = shape
    size = max(_MIN_CHUNK_ROWS, _CHUNK_CELLS // max(1, n_columns * n_components))
    return chunks(n_rows, size)


def run_tasks(
    function: Callable[..., _Result], tasks: list[tuple[Any, ...]], n_jobs: int | None
) -> Iterable[_Result]:
    """Yield `function(*task)` in order. Tasks return their results and share no memory."""
    if len(tasks) == 1:  # joblib's overhead exceeds the work on a small table
        return [function(*tasks[0])]
    parallel = Parallel(n_jobs=n_jobs, prefer="threads", return_as="generator")
    results: Iterator[_Result] = parallel(delayed(_run)(function, *task) for task in tasks)
    return results


def _run(function: Callable[..., _Result], *task: Any) -> _Result:
    # A worker in another process does not inherit the caller's limit.
    with single_threaded_blas():
        return function(*task)
