"""Solve many increasing one-dimensional equations at once."""

from collections.abc import Callable

import numpy as np

from skgprn._arrays import Array


def solve_increasing(
    function: Callable[[Array], tuple[Array, Array]],
    low: Array,
    high: Array,
    start: Array | None = None,
    near: float = 0.0,
) -> Array:
    """Return the root in each bracket, by Newton steps that fall back on halving.

    `function` returns values and slopes. A root stops moving once it has converged, so it does
    not depend on the others; `function` is then given NaN in its place. If the values have a
    unit of their own, `near` is the one from which a last step is enough, however wide the bracket.
    """
    point, last_step = (low + high) / 2 if start is None else start.clip(low, high), high - low
    tolerance = (1e-30 if near else 1e-11) * (high - low) + 4 * np.spacing(np.abs(point))
    for _ in range(200):
        active = last_step > tolerance
        if not active.any():
            break
        value, slope = function(np.where(active, point, np.nan))
        low, high = np.where(value <= 0, point, low), np.where(value >= 0, point, high)
        with np.errstate(all="ignore"):
            newton = point - value / slope
        trusted = (newton >= low) & (newton <= high) & (np.abs(newton - point) < 0.7 * last_step)
        moved = np.where(active, np.where(trusted, newton, (low + high) / 2), point)
        point, last_step = moved, np.abs(moved - point)
        # Newton's method squares the error.
        last_step[trusted & ((last_step < 1e4 * tolerance) | (np.abs(value) < near))] = 0.0
    return point
