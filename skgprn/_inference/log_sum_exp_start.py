"""Where the log-sum-exp chains start, and whether the events are peaks or dips.

Started from the prior, chains settle where the events count as noise. So ordinary GPs first split
the rows into calm ones, which a smooth curve explains, and events that rise above it.
"""

import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree
from scipy.special import softmax

from skgprn._inference.hmc import Metric
from skgprn._inference.log_sum_exp import LogSumExpModel
from skgprn._inference.log_sum_exp_target import LogSumExpTarget, target_around
from skgprn._inference.optimise import Effort
from skgprn._likelihoods.log_sum_exp import Measurements
from skgprn._model.outputs import Outputs
from skgprn._model.process import ProcessModel
from skgprn._runtime import Array
from skgprn._search.process import fit_process
from skgprn._search.subsets import subset
from skgprn._solvers import Sites
from skgprn._solvers.selection import Budget, SolverChoice, time_column
from skgprn.kernels._bound import BoundKernel
from skgprn.kernels._factors import MaternFactor
from skgprn.kernels._terms import Term

_PILOT_ROWS = 1500
_LENGTH_SPREAD = 0.5
_OFF_DEPTH = 5.0  # amplitudes below the data, where an event no longer shows
_CHANCE = 2.0  # nats that events must gain
_ENOUGH_ROWS = 20  # in events, to learn their scales from
_BOUNDARY_COST = 3.0  # nats for each row whose nearest neighbour is of the other kind
_OUTLYING = 3.0  # noise deviations
_CLUSTERED = 0.25  # the share of outlying rows with a raised neighbour, below which all stand alone
_POINTLIKE = 1e-5  # of an event's usual length scale


class Start(NamedTuple):
    """`model` has the sign applied to y. The arrays are on the components' scale."""

    model: LogSumExpModel
    sign: float
    x: Array
    data: Array
    smooth: Array  # the denoised data
    background: Array
    noise: Array  # each row's noise variance

    @property
    def in_event(self) -> Array:
        return self.smooth - self.background > 2 * np.sqrt(self.noise)

    @property
    def rises(self) -> Array:
        """How far each row is above the background, in deviations of its noise."""
        return (self.data - self.background) / np.sqrt(self.noise)


class _Pilot:
    """Ordinary GP fits to the data z, on any rows and with any of the kernels."""

    def __init__(self, model: LogSumExpModel, z: Array, errors: Array) -> None:
        self.model, self.z, self.errors = model, z, errors
        self.log_noise = model.table.add([np.log(0.3 * (z.std() or 1.0))], spread=2.0)
        points = model.X / np.maximum(model.X.std(axis=0), 1e-300)
        self.nearest = KDTree(points).query(points, [2, 3], eps=0.5)[1].clip(max=len(z) - 1)
        steps = (z - z[self.nearest].mean(axis=1)) ** 2 / 1.5 / 0.455  # the median of χ² is 0.455
        self.log_jitter = 0.5 * np.log(max(np.median(steps) - np.median(errors**2), 1e-12))
        # An event's amplitude is far above what shows of it, so the pilot scales it freely.
        events, amplitudes = (
            model.components[1:],
            np.array(model.event_amplitudes(model.table.start)),
        )
        self.sizes = model.table.add(
            np.log(0.1 * (z.std() or 1.0) / amplitudes), centre=-1.0, spread=2.0
        )
        self.sized = [event.scaled_by(size) for event, size in zip(events, self.sizes, strict=True)]
        # A long series must stay with kernels that have states.
        long = len(z) > 500 and time_column([model.components[0].terms]) is not None
        self.choice = SolverChoice(budget=Budget.PILOT, states_only=long)

    def shortfall(self, x: Array) -> Array:
        """Return how far each of the background's log length scales is below a long one."""
        table, background, out = self.model.table, self.model.components[0], np.zeros(len(x))
        for factor in (factor for term in background.terms for factor in term.factors):
            if isinstance(factor, MaternFactor):
                own = factor.lengths[table.free[factor.lengths]]
                stretch = np.where(np.isin(own, background.lengths), 0.0, table.spread[own])
                out[own] = (table.centre[own] + stretch - x[own]).clip(0)
        return out

    def with_events(self, background: BoundKernel) -> BoundKernel:
        parts = [background, *(k.with_smoothness(k.smoothness, settled=True) for k in self.sized)]
        positions = np.concatenate([part.positions for part in parts])
        return replace(background, terms=[t for k in parts for t in k.terms], positions=positions)

    def noise(self, x: Array) -> Array:
        return self.errors**2 + np.exp(2 * x[self.log_noise]) + 1e-8

    def process(self, kernel: BoundKernel, rows: Array, learn_noise: bool) -> ProcessModel:
        table, z = self.model.table, self.z[rows, None]
        outputs = Outputs(z, self.errors[rows, None], [None], table)
        outputs.unit[:] = 1.0
        positions = np.append(kernel.positions, self.log_noise[: int(learn_noise)])
        noisy = replace(kernel, noise=[Term((self.log_noise[0],), white=True)], positions=positions)
        return ProcessModel(table, self.model.X[rows], outputs, noisy)

    def fit(
        self,
        kernel: BoundKernel,
        rows: Array,
        x: Array,
        *,
        learn_noise: bool = True,
        scan: bool = False,
    ) -> tuple[BoundKernel, Array, float]:
        """Return the kernel with its smoothness chosen, `x`, and the evidence for all the rows."""
        some = rows[subset(self.model.X[rows], self.z[rows, None], _PILOT_ROWS)]
        process = self.process(kernel, some, learn_noise)
        fit = fit_process(process, self.model.table.extended(x), self.choice, Effort(40, 0.2), scan)
        nu = fit.model.kernel.smoothness
        return (
            kernel.with_smoothness(nu) if nu else kernel,
            fit.x.copy(),
            fit.score * len(rows) / len(some),
        )

    def curve(
        self, terms: list[Term], x: Array, values: Array, noise: Array, reach: float = np.inf
    ) -> Array:
        """Smooth the values, with little weight on those `reach` deviations above the curve."""
        solver = self.choice.build([terms], self.model.X, x, np.array([noise.mean()]))
        doubt = noise
        for _ in range(8 if reach < np.inf else 1):
            sites = Sites(
                (values - np.average(values, weights=1 / doubt))[:, None], doubt[:, None, None]
            )
            curve = values - doubt * solver.evidence(x, sites).alpha[:, 0]
            doubt = noise * (1 + ((values - curve).clip(0) ** 2 / noise / reach**2) ** 2)
        return curve


def find_start(
    model: LogSumExpModel, z: Array, errors: Array, signs: list[float], allow_outliers: bool
) -> Start:
    """Return the split into background and events with the best evidence."""
    table, (background, *events) = model.table, model.components
    pilot, everything = _Pilot(model, z, errors), np.arange(len(z))
    background, x, evidence = pilot.fit(background, everything, table.start, scan=True)
    model, noise = replace(model, components=[background, *events]), pilot.noise(x)
    smooth = pilot.curve(background.terms, x, z, noise)
    # A plain curve may explain nearly all rows, and a few outliers still be events.
    sign = signs[0] if len(signs) == 1 or signs[0] * ((z - smooth) ** 3).sum() >= 0 else signs[1]
    curve = pilot.curve(background.terms, x, sign * z, noise, 2.5) if events else sign * smooth
    calm = Start(model, sign, x, sign * z, curve, curve, noise)
    starts = [(evidence + _CHANCE, calm)]
    if events:
        summed = pilot.with_events(background.with_smoothness(background.smoothness, settled=True))
        x = pilot.fit(summed, everything, x)[1]
        # A background that came out short may be following the events, so longer ones are tried.
        shortfall = pilot.shortfall(x).max(initial=0)
        shares = np.linspace(0, 1, min(int(1 + shortfall), 4))
        starts += [_split(pilot, model, summed, x, s, share) for share in shares for s in signs]
    start = _settle(max(starts, key=lambda scored: scored[0])[1], pilot)
    return _without_width(start) if allow_outliers and _stand_alone(start, pilot) else start


def _stand_alone(start: Start, pilot: _Pilot) -> bool:
    """Say whether there are events, and their neighbours hardly ever share in them."""
    levels, outlying = start.x[start.model.levels[1:]], start.rises > _OUTLYING
    if not (outlying.any() and (levels < _OFF_DEPTH).any()):
        return False
    shared = (start.rises[pilot.nearest[outlying]] > _OUTLYING - 1).any(axis=1)
    return shared.mean() < _CLUSTERED


def _without_width(start: Start) -> Start:
    """Make the shortest events outliers, which widen the tails but say nothing of other rows."""
    (background, event, *others), x = start.model.components, start.x.copy()
    table = copy.deepcopy(start.model.table)
    lengths = np.concatenate([factor.lengths for term in event.terms for factor in term.factors])
    x[lengths] += np.log(_POINTLIKE)
    table.hold(lengths, x)
    components = [background, event.with_smoothness(0.5), *others]
    return start._replace(model=replace(start.model, table=table, components=components), x=x)


def _settle(start: Start, pilot: _Pilot) -> Start:
    """Carry the pilot's findings into the model's start and priors."""
    model, x = start.model, start.model.table.extended(start.x)
    spread, log_noise = model.likelihood.spread, x[pilot.log_noise[0]]
    if spread is not None:
        x[spread] = (
            log_noise if isinstance(model.likelihood, Measurements) else min(-2 * log_noise, 6.0)
        )
    # Length scales with no prior get one around the start, which keeps the components' roles apart.
    lengths = np.concatenate([component.lengths for component in model.components])
    table = model.table.narrowed(lengths, x[lengths], _LENGTH_SPREAD)
    if model.levels[1:].size and isinstance(model.likelihood, Measurements):
        # Few rows leave it open down to zero, and the sites suit only one size of it.
        table = table.narrowed(np.array([spread]), log_noise, max(1.5 / len(pilot.z) ** 0.5, 0.1))
    for k, level in enumerate(model.levels[1:], 1):
        # A sweep moves this level little, so on many rows a wide prior would take very long.
        x[level] = _event_depth(start, k, pilot.errors**2 if spread is None else start.noise)
        table = table.narrowed(
            np.array([level]),
            x[level],
            np.clip(400 / len(pilot.z), 0.08, 0.35 if x[level] < _OFF_DEPTH else 0.2),
        )
    likelihood = replace(model.likelihood, y=start.sign * model.likelihood.y)
    return start._replace(model=replace(model, table=table, likelihood=likelihood), x=x)


def _event_depth(start: Start, component: int, noise: Array) -> float:
    """Estimate how many amplitudes below the data an event's mean is, as if from single rows."""
    rows, x = slice(None, None, len(noise) // 6000 + 1), start.x
    eta, amplitude = np.exp(x[start.model.log_eta]), start.model.event_amplitudes(x)[component - 1]
    values, depths = np.linspace(-7, 4, 221), np.linspace(0, _OFF_DEPTH, 51)
    background = start.background[rows, None]
    rises = eta * np.logaddexp(background / eta, amplitude * values / eta) - background
    variance = noise[rows, None] + (0.05 * np.minimum(rises, amplitude)) ** 2  # bridges the grid
    excess = (start.data - start.background)[rows, None]
    fits = np.exp(-0.5 * (excess - rises) ** 2 / variance) / np.sqrt(variance)
    masses = softmax(-0.5 * (values[:, None] + depths) ** 2, axis=0)
    evidence = np.log(fits @ masses + 1e-300).sum(axis=0) - 0.5 * ((depths - 4) / 1.5) ** 2
    if evidence.max() - evidence[-1] < _CHANCE:
        return _OFF_DEPTH
    return float(depths[np.argmax(evidence)] + 0.3 * (len(start.model.components) - 2))


def _split(
    pilot: _Pilot,
    model: LogSumExpModel,
    summed: BoundKernel,
    plain: Array,
    sign: float,
    share: float,
) -> tuple[float, Start]:
    """Split under a background moved this share of the way to its prior's long length scales."""
    (background, *events), x, data = model.components, plain.copy(), sign * pilot.z
    x += share * pilot.shortfall(x)
    if share:  # a short background also takes some of the noise for signal
        x[pilot.log_noise] = np.maximum(x[pilot.log_noise], pilot.log_jitter)
    for _ in range(3):
        noise = pilot.noise(x)
        smooth = pilot.curve(summed.terms, plain, data, noise)
        curve = pilot.curve(background.terms, x, smooth, noise, 1.0)
        start = Start(model, sign, x, data, smooth, curve, noise)
        calm, busy = np.flatnonzero(~start.in_event), np.flatnonzero(start.in_event)
        if len(calm) < 3 or not len(busy):
            return -np.inf, start
        # Events too weak to stand out would otherwise shorten the background.
        both, x, evidence = pilot.fit(pilot.with_events(background), calm, x)
        background = background.with_smoothness(both.smoothness)
    for event in events:
        x[event.positions] = model.table.start[event.positions]
    x[pilot.sizes] = 0.0
    sized, fitted, own = pilot.fit(pilot.sized[0], busy, x, learn_noise=False)
    if len(busy) >= _ENOUGH_ROWS:
        events[0], x = events[0].with_smoothness(sized.smoothness), fitted
    evidence += own - _BOUNDARY_COST * (~start.in_event[pilot.nearest[busy]]).sum() / 2
    return evidence, start._replace(model=replace(model, components=[background, *events]), x=x)


def first_target(start: Start, choice: SolverChoice) -> tuple[LogSumExpTarget, Metric]:
    """Switch the events on wherever the data rise clearly above the background."""
    model, x, background, deviation = (
        start.model,
        start.x.copy(),
        start.background,
        np.sqrt(start.noise),
    )
    eta, n_events = np.exp(x[model.log_eta]), len(model.components) - 1
    # Chains drop a false event far sooner than they find a true one.
    outlying = start.rises > _OUTLYING
    smooth = np.where(outlying, np.maximum(start.smooth, start.data - deviation), start.smooth)
    on = start.in_event | outlying
    latents = np.repeat(background[:, None], n_events + 1, axis=1)
    if n_events:
        excess = np.maximum(smooth - background, 0.5 * deviation)
        needed = (smooth + eta * np.log(-np.expm1(-excess / eta) / n_events))[:, None]
        latents[:, 1:] = np.where(on[:, None], needed, np.minimum(model.means(x)[1:], needed - eta))
    x[model.levels[0]] = background.mean()
    # Hold the components near this start until the chains have drawn better sites.
    hold = np.outer(
        np.where(on, 1.0, 0.05) / np.maximum(eta, deviation) ** 2, np.arange(n_events + 1) > 0
    )
    target = target_around(model, choice, x[None], latents[None], hold)
    steps = model.table.step[model.free] * min(0.4, 5 / np.sqrt(len(smooth)))
    return target, Metric(x[model.free], np.diag(steps))
