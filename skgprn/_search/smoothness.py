"""Choose a Matérn kernel's smoothness ν, by stepping to rougher and smoother ones in turn."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from skgprn._arrays import Array
from skgprn._inputs import is_map
from skgprn.kernels._bound import SMOOTHNESSES

Fit = TypeVar("Fit")


def smoothnesses(X: Array, needs_states: bool) -> Sequence[float]:
    """Return the values of ν to try, from rough to smooth.

    If the solver `needs_states`, the RBF is left out, as it has no state-space form. Otherwise ν =
    1/2 is tried only on a map: in a table so few rows are close that it would only mimic noise.
    """
    if needs_states:
        return SMOOTHNESSES[:-1]
    return SMOOTHNESSES if is_map(X) else SMOOTHNESSES[1:]


def log_lengthening(old: float, new: float) -> float:
    """Return the change in log length scale that keeps a function much the same under a new ν."""
    return 0.5 if new < old else -0.5


def climb(
    first: Fit,
    nu: float,
    options: Sequence[float],
    refit: Callable[[Fit, float], Fit],
    score: Callable[[Fit], float],
) -> list[Fit]:
    """From a `first` fit at `nu`, try the neighbours of the best ν until none is left.

    `refit` takes a fit to another ν. Return all the fits, the best first.
    """
    fits, options = {nu: first}, sorted({*options, nu})
    while True:
        best = max(fits, key=lambda nu: score(fits[nu]))
        index = options.index(best)
        untried = [nu for nu in options[max(index - 1, 0) : index + 2] if nu not in fits]
        if not untried:
            return sorted(fits.values(), key=lambda fit: -score(fit))
        fits[untried[0]] = refit(fits[best], untried[0])
