"""The warps of y that rival it under the default kernel, and how far a logarithm may hold."""

from functools import partial

import numpy as np

from skgprn._arrays import Array
from skgprn._inputs.support import Support
from skgprn._search.layout import Layout
from skgprn._search.priors import LEAST_LOG_RATIO, LINEAR_TOP_GAIN, LOG_HEADROOM
from skgprn.warps import Asinh, Warp


def headroom(logarithms: Array, layout: Layout) -> float:
    """Return the multiple of the largest value up to which a logarithm holds.

    It is the factor by which a series has grown along its trend, and at least `LOG_HEADROOM`. So if
    the series has tripled, the logarithm holds up to three times its largest value.
    """
    if layout.time is None:
        return LOG_HEADROOM
    times = layout.X[:, layout.time] - layout.X[:, layout.time].min()
    return max(LOG_HEADROOM, float(np.exp(np.polyfit(times / times.max(), logarithms, 1)[0])))


def rival_warps(y: Array, layout: Layout, support: Support | None) -> list[Warp | None]:
    """Return a shifted logarithm that turns linear beyond the data, or none if it cannot matter.

    Logarithms may have a long lower tail, as those of p-values do, which a Gaussian would mirror
    above the data. Then a second warp turns linear sooner.
    """
    low, distance = Asinh._first_distance(y)
    above = np.maximum(y - low, 0) + distance
    if above.max() < LEAST_LOG_RATIO * distance or (support and len(np.unique(y)) == 2):
        return []
    centre, reach = low - distance, headroom(np.log(above), layout) * above.max()
    sooner = min(np.quantile(above, [0.5, 0.75, 0.9]), key=partial(_misfit, above))
    gain = min(_misfit(above, reach), _misfit(above, above.min())) - _misfit(above, sooner)
    ends = [reach, sooner] if gain > LINEAR_TOP_GAIN else [reach]
    below = min(centre, y.min())
    return [Asinh(linear_below=float(below), linear_above=float(centre + end)) for end in ends]


def _misfit(values: Array, reach: float) -> float:
    """Return the nats a row that a Gaussian loses on a logarithm that turns linear at `reach`."""
    curved = np.minimum(values, reach)
    return np.log(np.std(np.log(curved) + (values - curved) / reach)) + np.log(curved).mean()
