"""Checks of constructor arguments, and the progress bar."""

import numbers
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from skgprn._solvers.selection import SOLVERS

_CHOICES = {"solver": SOLVERS, "likelihood": ("gaussian", "poisson", "negative_binomial")}
_LEAST = {"max_iter": 1, "n_chains": 1, "n_warmup": 0, "n_draws": 4, "n_components": 1}


def check_choice(name: str, value: Any, options: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}; got {value!r}.")


def check_integer(name: str, value: Any, least: int, also: str = "") -> None:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < least:
        raise ValueError(f"{name} must be {also}an integer of at least {least}; got {value!r}.")


def check_settings(settings: dict[str, Any]) -> None:
    """Check the arguments that several regressors share."""
    for name, value in settings.items():
        if name in _CHOICES:
            check_choice(name, value, _CHOICES[name])
        elif name in _LEAST and not (name == "n_draws" and value == "auto"):
            check_integer(name, value, _LEAST[name], '"auto" or ' if name == "n_draws" else "")
        elif name == "tol" and not (isinstance(value, numbers.Real) and float(value) >= 0):
            raise ValueError(f"tol must be a number of at least 0; got {value!r}.")
        elif name == "optimize" and not isinstance(value, bool | np.bool_):
            raise ValueError(f"optimize must be True or False; got {value!r}.")


def iteration_trouble(converged: bool, max_iter: int) -> str | None:
    return None if converged else f"The optimiser stopped at max_iter={max_iter}. Raise it, or tol."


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
