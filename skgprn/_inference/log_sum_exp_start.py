"""Where the log-sum-exp chains start, and whether the events are peaks or dips.

Started from the prior, chains settle where the events count as noise. So an ordinary GP with all
the components' kernels added up first finds the noise and the scales, and the background starts
as a smooth curve under its fit.
"""

from dataclasses import replace

import numpy as np

from skgprn._inference.chains import Schedule, start_chains, warm_up
from skgprn._inference.hmc import Metric
from skgprn._inference.log_sum_exp import LogSumExpModel, LogSumExpTarget
from skgprn._inference.optimise import Effort, subset
from skgprn._inference.process import ProcessModel, fit_process
from skgprn._likelihoods.log_sum_exp import Measurements, soft_maximum
from skgprn._likelihoods.scaling import Outputs
from skgprn._runtime import Array
from skgprn._solvers import Sites
from skgprn._solvers.selection import SolverChoice
from skgprn.kernels._terms import Term

_SEARCH = SolverChoice(dense_limit=600, max_rank=300)
_TRIAL_WINDOWS = [6, 8, 16]


def additive_fit(model: LogSumExpModel, z: Array, errors: Array) -> tuple[LogSumExpModel, Array, Array, Array]:
    """Fit the sum of the kernels to z; return the model with its smoothness chosen, `x`, the
    denoised z, and each row's noise variance."""
    table, (background, *events) = model.table, model.components
    outputs = Outputs(z[:, None], errors[:, None], [None], table)
    outputs.centre[:], outputs.unit[:] = 0.0, 1.0
    # An event's amplitude is far above what shows of it in the sum.
    sizes = table.add(np.log(0.2 * (z.std() or 1.0) / model.amplitudes(table.start)[1:]), spread=2.0)
    log_noise = table.add([np.log(0.3 * (z.std() or 1.0))], spread=2.0)
    terms = [replace(t, amplitudes=(*t.amplitudes, s)) for e, s in zip(events, sizes, strict=True) for t in e.terms]
    positions = np.concatenate([*(c.positions for c in model.components), sizes, log_noise])
    summed = replace(background, terms=background.terms + terms, noise=[Term((log_noise[0],), white=True)], positions=positions)
    process = ProcessModel(table, model.X, outputs, summed)
    rows = subset(model.X, outputs.y, 2000)
    fit = fit_process(process.on_rows(rows), table.start.copy(), _SEARCH, Effort(60, 0.1))
    x, process = fit.x.copy(), process.changed(kernel=fit.model.kernel)
    sites = process.collapse(x).sites
    smooth = z - sites.noise[:, 0, 0] * process.solver(x, _SEARCH).evidence(x, sites).alpha[:, 0]
    if nu := process.kernel.smoothness:
        model = replace(model, components=[background.with_smoothness(nu), *events])
    spread = model.likelihood.spread
    if spread is not None and table.free[spread]:
        measured = isinstance(model.likelihood, Measurements)
        x[spread] = x[log_noise[0]] if measured else min(-2 * x[log_noise[0]], 6.0)
    elif spread is None:
        x[log_noise] = -20.0
    x[sizes], x[log_noise] = table.centre[sizes], table.centre[log_noise]
    return model, x, smooth, sites.noise[:, 0, 0]


def first_target(
    model: LogSumExpModel, choice: SolverChoice, x: Array, smooth: Array, noise: Array
) -> tuple[LogSumExpTarget, Metric]:
    """Start the events wherever the fit rises clearly above the background."""
    x, eta, n_events = x.copy(), np.exp(x[model.log_eta]), len(model.components) - 1
    background, doubt = smooth, noise
    if n_events:
        solver = _SEARCH.build([model.components[0].terms], model.X, x, np.array([noise.mean()]))
        for _ in range(8):
            sites = Sites(smooth[:, None], doubt[:, None, None])
            background = smooth - doubt * solver.evidence(x, sites).alpha[:, 0]
            doubt = noise * (1 + ((smooth - background).clip(0) ** 2 / noise) ** 2)
    rng, deviation = np.random.default_rng(0), np.sqrt(noise)
    excess, floor = smooth - background, model.means(x)[1:]
    on = excess > 2 * deviation
    latents = np.empty((8, len(smooth), n_events + 1))
    latents[:, :, 0] = background + 0.5 * deviation * on * rng.standard_normal((8, len(smooth)))
    if n_events:
        needed = smooth + eta * np.log(-np.expm1(-np.maximum(excess, 0.5 * deviation) / eta) / n_events)
        off = np.minimum(floor, needed[:, None] - eta)
        latents[:, :, 1:] = np.where(on[:, None], needed[:, None], off)
    x[model.levels[0]] = background.mean()
    precision, linear = model.sites(x, latents)
    # Hold the components near this start until the chains have drawn better sites.
    hold = 1 / np.maximum(eta, deviation)[:, None] ** 2 * np.where(on[:, None], 1.0, 0.05)
    hold = hold * np.append(0.0, np.ones(n_events))
    precision += hold[:, :, None] * np.eye(n_events + 1)
    target = LogSumExpTarget(model, choice, x[None], (precision, linear + hold * latents.mean(axis=0)))
    steps = model.table.step[model.free] * min(0.4, 5 / np.sqrt(len(smooth)))
    return target, Metric(x[model.free], np.diag(steps))


def trial_run(
    target: LogSumExpTarget, metric: Metric, schedule: Schedule, seed: int
) -> tuple[float, LogSumExpTarget, Metric]:
    """Warm one chain up briefly; return its estimated predictive score (WAIC) and its tuning."""
    chains = start_chains(target, metric, np.random.default_rng(seed), 1)
    tuned, metric, _, (last,) = warm_up(target, metric, chains, _TRIAL_WINDOWS, schedule)
    model, scores = target.model, []
    for x, F in zip(target.expand(last.hypers), last.latents, strict=True):
        scores.append(model.likelihood.pointwise(soft_maximum(F, np.exp(x[model.log_eta]))[0], x))
    waic = np.mean(scores, axis=0).sum() - 0.5 * np.var(scores, axis=0).sum()
    return float(waic), tuned.adapted(last.hypers, np.array(last.latents)), replace(metric, centre=last.hypers.mean(axis=0))
