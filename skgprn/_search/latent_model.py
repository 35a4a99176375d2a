"""Build the model of several latents under a link, with its priors and its start."""

import numpy as np
from sklearn.base import clone

from skgprn._arrays import Array
from skgprn._inputs.data import Data
from skgprn._inputs.rows import series_of
from skgprn._model.latent import MEAN_SPREAD, LatentModel
from skgprn._model.outputs import Outputs, moments
from skgprn._parameters import Parameters
from skgprn._search.default_kernels import default_kernel, total
from skgprn._search.effort import NEGLIGIBLE
from skgprn._search.event_kernels import background_kernel, event_kernels
from skgprn._search.layout import Layout
from skgprn._search.priors import (
    EVENT_AMPLITUDE,
    EVENT_AMPLITUDE_LOG_SD,
    EVENT_DEPTH,
    EVENT_GAP,
    EVENT_RATE_AMPLITUDE,
    ISOLATED_EVENT_PROBABILITY,
    OVERDISPERSION,
)
from skgprn._search.spec import Spec
from skgprn._search.warps import headroom
from skgprn._search.working_data import WorkingData, outputs_for
from skgprn.kernels import Kernel, White
from skgprn.kernels._base import as_kernel
from skgprn.kernels._binding import Binder
from skgprn.kernels._bound import BoundKernel
from skgprn.kernels._factors import MaternFactor, RationalFactor
from skgprn.kernels._terms import column_weights
from skgprn.likelihoods import NegativeBinomial
from skgprn.links import LogSumExp

# How far below the data an event's mean starts, in amplitudes: for events of one sign, and of both.
# The prior's centre is lower still, but from there EP would be slow to find any event.
_ONE_SIGN_DEPTH, _BOTH_SIGNS_DEPTH = 2.5, 3.0
_CLIPPED = 0.01  # the share of distinct values clipped at either end before taking a spread
_LOCAL = MaternFactor, RationalFactor  # the factors that are neither cycles, lines nor labels


def build_model(
    spec: Spec, data: Data, working: WorkingData, sign: float, calendar: list[Kernel]
) -> LatentModel:
    """Return the model, with its start in its table.

    A `sign` of -1 negates the latents, and `calendar` adds terms to a default background.
    """
    assert spec.likelihood
    table, layout, link = Parameters(), Layout(data.schema, data.X, spec.exposure), spec.link
    outputs, events = outputs_for(spec, working, table), isinstance(link, LogSumExp)
    given = spec.kernels or [default_kernel(layout) for _ in range(spec.n_latents) if not events]
    spread = working.unit if given else _standardise_robustly(spec, working, layout, outputs)
    height = EVENT_RATE_AMPLITUDE if spec.counts else EVENT_AMPLITUDE * outputs.unit[0]
    if not given:
        link = clone(link).set_params(relative=True)
        link.isolated_ = ISOLATED_EVENT_PROBABILITY
        if link.scale == "auto" and link.gap is None:
            link.gap = float(EVENT_GAP * height)
        background = background_kernel(layout, outputs.unit[0], spread, spec.counts, spec.wanders)
        given = [total([background, *calendar]), *event_kernels(layout, spec.n_latents - 1, height)]
    link = link._bind(spec.n_latents, outputs.centre[0], outputs.unit[0])
    link.units_ = sign * link.units_
    link_slots = link._parameters(table, spec.counts)
    binder = Binder(
        data.schema, data.X, table, measured=(data.X, working.data.y), sampled=spec.sampled,
        hold=spec.hold, reserved=spec.exposure,
    )  # fmt: skip
    kernels = []
    for k, kernel in enumerate(map(as_kernel, given)):  # copies, so that latents share no object
        binder.unit = abs(link.units_[k])
        kernels.append(binder.bind(kernel, afresh=k == 0 or repr(kernel) != repr(given[0])))
    if events and spec.kernels:  # the kernel that changes most slowly becomes the background
        steadiest = np.argmin([_roughness(kernel, data.X, table.start) for kernel in kernels])
        kernels.insert(0, kernels.pop(steadiest))
    means = table.add(np.zeros(len(kernels)), spread=MEAN_SPREAD)
    for k in range(1, len(kernels)) if events else ():
        _set_event_prior(table, kernels[k], means[k], height)
    binder.unit = link.unit_
    noise = binder.bind(White()) if spec.additive else None
    slots = spec.likelihood._parameters(table)
    if working.theta is not None:
        table.start_at(slots, working.theta, spec.sampled)
    elif isinstance(spec.likelihood, NegativeBinomial) and not spec.kernels:
        table.start_at(slots, -2 * np.log([OVERDISPERSION * link.unit_]), False)
    outputs = outputs.with_values(data.y, data.y_err, data.censored)
    model = LatentModel(
        table, data.X, outputs, kernels, means, link, link_slots, spec.likelihood, slots, noise,
        spec.exposure,
    )  # fmt: skip
    if spec.counts and not spec.kernels:
        model.headroom = headroom(working.data.y[:, 0], layout)
    return model


def _standardise_robustly(
    spec: Spec, working: WorkingData, layout: Layout, outputs: Outputs
) -> float:
    """Centre the outputs on their median, in units of their spread within a series.

    Returns the spread over all series. Extreme values are clipped, so none can decide these.
    """
    y = working.data.y[:, 0]
    distinct = np.unique(y)
    cut = min(int(np.ceil(_CLIPPED * len(distinct))), max(len(distinct) // 2 - 1, 0))
    clipped = y.clip(distinct[cut], distinct[-1 - cut])
    series = series_of(layout.X, layout.labels)
    within = clipped - (np.bincount(series, clipped) / np.bincount(series))[series]
    _, (raw_sd, clipped_sd, within_sd) = moments(np.column_stack([y, clipped, within]))
    spread = working.unit * clipped_sd / raw_sd
    if spec.additive:  # known errors are a floor, as in `moments`
        spread = max(clipped_sd, working.data.y_err.min())
    varies = np.abs(within).max() > NEGLIGIBLE * clipped_sd
    outputs.centre[:] = np.median(y)
    outputs.unit[:] = spread * (within_sd / clipped_sd if varies else 1.0)
    return spread


def _set_event_prior(table: Parameters, kernel: BoundKernel, mean: int, height: float) -> None:
    """Set the prior and the start of an event's mean, and of amplitudes that were left open."""
    left_open = kernel.open_amplitudes
    table.start[left_open] = table.centre[left_open] = np.log(height)
    table.spread[left_open] = EVENT_AMPLITUDE_LOG_SD
    amplitude = np.sqrt(sum(term.variance(table.start) for term in kernel.terms))
    table.centre[mean], table.spread[mean] = -EVENT_DEPTH * amplitude, amplitude
    table.start[mean], table.step[mean] = -_ONE_SIGN_DEPTH * amplitude, amplitude / 4


def with_both_signs(model: LatentModel, gap: float, x: Array) -> Array:
    """Return a start midway between the two signs, from which EP finds events of either."""
    x = x.copy()
    x[model.means[1:]] = -gap / 2 / model.link.unit_
    amplitudes = [kernel.terms[0].amplitudes[0] for kernel in model.kernels[1:]]
    x[amplitudes] = np.log(gap / 2 / _BOTH_SIGNS_DEPTH)
    return x


def _roughness(kernel: BoundKernel, X: Array, x: Array) -> float:
    """Return a latent's typical change over the spread of the inputs, cycles aside."""
    terms = [term for term in kernel.terms if any(isinstance(f, _LOCAL) for f in term.factors)]
    return float(np.linalg.norm(column_weights(terms, x, X.shape[1]) * X.std(axis=0)))


def local_lengths(kernel: BoundKernel, table: Parameters) -> Array:
    """Return the positions in `x` of a kernel's free length scales, cycles and labels aside."""
    lengths = [f.lengths for term in kernel.terms for f in term.factors if isinstance(f, _LOCAL)]
    return np.intersect1d(np.concatenate([[], *lengths]), np.flatnonzero(table.free)).astype(int)
