"""The default kernels of a model with several latents: a background, then events."""

import numpy as np

from skgprn.kernels import Categorical, Kernel, Linear, LogNormal, Matern, OrnsteinUhlenbeck, White
from skgprn.kernels._defaults import Layout, total

# In units of η. An event two deviations up is then some fifty times its usual size.
EVENT_AMPLITUDE = 2.0
EVENT_AMPLITUDE_SPREAD = 0.4


def background_kernel(layout: Layout, unit: float, counts: bool) -> Kernel:
    """The background must be unable to follow an event, or it would swallow the long ones."""
    if len(layout.dates) != 1:
        smooth = Matern(
            nu=P("B",np.inf),
            amplitude=LogNormal(unit, 1.0),
            columns=layout.names(layout.continuous),
        )
        effects = [
            Categorical(amplitude=LogNormal(unit, 1.0), columns=layout.names([j]))
            for j in layout.labels
        ]
        return total([smooth] * bool(layout.continuous) + effects)
    time, small = layout.dates[0], LogNormal(0.5 * unit, 1.0)
    (span, gap), names = layout.scales(time), layout.names([time])
    wobble = LogNormal(0.011 if counts else 0.1 * unit, 0.5)
    return total(
        [
            Linear(amplitude=small, columns=names),
            Matern(
                LogNormal(1.5 * span, 0.3),
                nu=2.5,
                amplitude=LogNormal(0.2 * unit, 1.0),
                columns=names,
            ),
            *layout.cycles(time, small),
            OrnsteinUhlenbeck(LogNormal(2.5 * gap, 0.5), amplitude=wobble, columns=names),
            *layout.covariates(small),
        ]
    )


def event_kernels(layout: Layout, count: int, amplitude: float) -> list[Kernel]:
    """Events span a few rows in each direction, and each further kind four times as many."""
    columns = layout.dates if len(layout.dates) == 1 else layout.continuous
    height = LogNormal(amplitude, EVENT_AMPLITUDE_SPREAD)
    if not columns:
        return [Categorical(amplitude=height) for _ in range(count)]
    spans = np.ptp(layout.X[:, columns], axis=0)
    n_varying, n_distinct = (
        int(np.count_nonzero(spans)) or 1,
        len(np.unique(layout.X[:, columns], axis=0)),
    )
    share = min(5 * n_distinct ** (-1 / n_varying), 0.1 * np.sqrt(n_varying))
    return [
        Matern(
            [LogNormal(float(span * share * 4**k), 1.5) if span > 0 else None for span in spans],
            nu=P("D",1.5) if len(layout.dates) == 1 else P("E",np.inf),
            amplitude=height,
            columns=layout.names(columns),
        )
        for k in range(count)
    ]


def overdispersion(unit: float) -> Kernel:
    return White(LogNormal(0.2 * unit, 1.5))

import os
def P(n,v): return float(os.environ.get(n,v))
