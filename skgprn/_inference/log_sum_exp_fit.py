"""Set the log-sum-exp model up for a data set, sample it, and put its components in order."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from skgprn._inference.chains import Schedule
from skgprn._inference.log_sum_exp import LogSumExpModel
from skgprn._inference.log_sum_exp_start import find_start, first_target
from skgprn._inference.log_sum_exp_target import LogSumExpTarget, hold_costly_terms
from skgprn._inference.sampling import Samples, sample
from skgprn._likelihoods.log_sum_exp import Counts, Likelihood, Measurements
from skgprn._runtime import Array
from skgprn._solvers.selection import SolverChoice
from skgprn.kernels import Kernel
from skgprn.kernels._binding import Binder
from skgprn.kernels._defaults import event_amplitude
from skgprn.kernels._factors import MaternFactor, RationalFactor
from skgprn.kernels._terms import column_weights


class LogSumExpSpec(NamedTuple):
    """`allow_outliers` lets the fit take the width out of the first kind of event."""

    kernels: list[Kernel]
    scale: Any
    overdispersed: bool
    allow_outliers: bool


class Response(NamedTuple):
    """The output, and a stand-in `z ± errors` on the components' standardised scale.

    `centre + unit · z` is y, or the log rate for counts. `spread` is the scale of its changes.
    """

    y: Array
    z: Array
    errors: Array
    centre: float
    unit: float
    spread: float
    log_exposure: Array | None  # None for measurements


def measured_response(y: Array, y_err: Array, centre: float, unit: float) -> Response:
    z = (y - centre) / unit
    return Response(z, z, y_err / unit, centre, unit, unit, None)


def counted_response(y: Array, exposure: Array) -> Response:
    centre = float(np.log((y.sum() + 0.5) / exposure.sum()))
    expected = np.exp(centre) * exposure
    padding = np.minimum(expected, 1.0) / 2  # gives zeros a logarithm
    z = np.log((y + padding) / (expected + padding))
    errors = 1 / np.sqrt(np.sqrt((y + padding) * (expected + padding)))
    spread = float(
        np.sqrt(max(z.var() - (errors**2).mean(), 0.05**2, min(0.25 * (errors**2).mean(), 1.0)))
    )
    return Response(y, z, errors, centre, 1.0, spread, np.log(exposure) + centre)


@dataclass(frozen=True, eq=False)
class LogSumExpFit:
    """`unit` is negative for dips. `order` lists the model's components, the steadiest first."""

    target: LogSumExpTarget
    unit: float
    centre: float
    order: Array

    @property
    def model(self) -> LogSumExpModel:
        return self.target.model

    def relabel(self, hypers: Array) -> tuple[Array, Array, Array]:
        """Sort events that have the same kernel by their roughness, in each draw.

        Returns the draws of `x`, the means (..., K), and which component went to each place.
        """
        components, xs = self.model.components, self.target.expand(hypers)
        flat = xs.reshape(-1, xs.shape[-1])
        means = np.array([self.model.means(x) for x in flat])
        sources = np.tile(np.arange(len(components)), (len(flat), 1))
        kinds = np.array([c.kind for c in components])
        kinds[0] = ""  # its prior mean sets the background apart
        for kind in {kind for kind in kinds if (kinds == kind).sum() > 1}:
            twins = np.flatnonzero(kinds == kind)
            places = np.array([components[k].positions for k in twins])
            for x, source in zip(flat, sources, strict=True):
                rank = np.argsort(roughness(self.model, x)[twins])
                source[twins], x[places] = twins[rank], x[places[rank]]
        shape = (*xs.shape[:-1], -1)
        return xs, np.take_along_axis(means, sources, 1).reshape(shape), sources.reshape(shape)

    def describe(self, hypers: Array) -> dict[str, Array]:
        model, (xs, means, _) = self.model, self.relabel(hypers)
        named = {"mean": self.centre + self.unit * means[..., self.order]}
        for place, k in enumerate(self.order):
            named |= model.components[k].named_draws(f"component_{place}", xs, model.table.free)
        if model.table.free[model.log_eta]:
            named["scale"] = self.unit * np.exp(xs[..., model.log_eta])
        if isinstance(model.likelihood, Measurements):
            named["noise_std"] = abs(self.unit) * np.sqrt(model.likelihood.dispersion(xs))
        elif model.likelihood.spread is not None:
            named["size"] = np.exp(xs[..., model.likelihood.spread])
        return named


def roughness(model: LogSumExpModel, x: Array) -> Array:
    """Return each component's typical change over the spread of the inputs, cycles aside."""
    spreads, changes = model.X.std(axis=0), []
    for component in model.components:
        terms = [
            t
            for t in component.terms
            if any(isinstance(f, MaternFactor | RationalFactor) for f in t.factors)
        ]
        changes.append(np.linalg.norm(column_weights(terms, x, len(spreads)) * spreads))
    return np.array(changes)


def build_model(spec: LogSumExpSpec, binder: Binder, response: Response) -> LogSumExpModel:
    kernels, scale = spec.kernels, spec.scale
    table, counts = binder.table, response.log_exposure is not None
    components = [
        binder.bind(kernel, afresh=k == 0 or repr(kernel) != repr(kernels[0]))
        for k, kernel in enumerate(kernels)
    ]
    if any(component.noise for component in components):
        raise ValueError(
            "A log-sum-exp component cannot have a White term: the noise is learned. For counts "
            'that vary more than Poisson ones, use likelihood="negative_binomial".'
        )
    events = len(kernels) - 1
    levels = table.add([0.0] + [2.0] * events, spread=[3.0 if counts else 1.5] + [1.0] * events)
    learned = scale == "auto" and not counts and events > 0
    eta = (1.0 if counts else 0.5) if scale == "auto" else abs(scale) / response.unit
    log_eta = int(table.add(np.log(eta), spread=0.25, free=learned))
    likelihood: Likelihood
    if response.log_exposure is None:
        spread = int(table.add(np.log(0.2), spread=2.0, step=0.2))
        likelihood = Measurements(response.y, spread, response.errors**2)
    else:
        size = int(table.add(np.log(20.0), spread=2.0)) if spec.overdispersed else None
        likelihood = Counts(response.y, size, response.log_exposure)
    model = LogSumExpModel(table, binder.X, components, levels, log_eta, likelihood)
    steadiest = int(np.argmin(roughness(model, table.start)))
    components.insert(0, components.pop(steadiest))
    if events:
        # An event's amplitude is barely seen where the event is off, so it needs a firm prior.
        positions = np.concatenate([event.open_amplitudes for event in components[1:]])
        table.start[positions] = np.log(event_amplitude(response.spread, counts))
        table = table.narrowed(positions, table.start[positions], 0.2)
    return replace(model, table=table, components=components)


def fit_log_sum_exp(
    spec: LogSumExpSpec,
    binder: Binder,
    response: Response,
    choice: SolverChoice,
    schedule: Schedule,
    rng: np.random.Generator,
) -> tuple[LogSumExpFit, Samples]:
    model = build_model(spec, binder, response)
    choice.check([component.terms for component in model.components], len(model.X))
    signs = [1.0 if spec.scale == "auto" else np.sign(spec.scale)]
    if model.table.free[model.log_eta]:
        signs.append(-1.0)
    start = find_start(model, response.z, response.errors, signs, spec.allow_outliers)
    if choice.name == "auto":
        start = start._replace(model=hold_costly_terms(start.model, start.x))
    target, metric = first_target(start, choice)
    fit = LogSumExpFit(
        target, start.sign * response.unit, response.centre, np.arange(len(spec.kernels))
    )
    samples = sample(target, metric, schedule, rng, fit.describe)
    typical = np.median(fit.relabel(samples.hypers[samples.kept])[0], axis=0)
    assert isinstance(samples.target, LogSumExpTarget)
    return replace(
        fit, target=samples.target, order=np.argsort(roughness(fit.model, typical), kind="stable")
    ), samples
