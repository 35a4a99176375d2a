"""Tell the user how a fit is going, and how it ended."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


def iteration_trouble(converged: bool, max_iter: int) -> str | None:
    if converged:
        return None
    return (
        f"The optimiser did not converge: it reached max_iter={max_iter}, or its line search "
        "failed. Raise max_iter or tol; on noise-free data, fix a larger White amplitude."
    )


def silent(count: int = 1) -> None:
    """Report no progress."""


@contextmanager
def progress(verbose: Any, description: str) -> Iterator[Callable[..., Any]]:
    """Yield a function that counts finished iterations, on a bar if `verbose`."""
    if not verbose:
        yield silent
        return
    from tqdm.auto import tqdm

    with tqdm(desc=description, unit=" iterations") as bar:
        yield bar.update
