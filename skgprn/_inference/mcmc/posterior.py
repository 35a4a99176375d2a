"""Sample a fitted latent model, and name its draws."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from skgprn._arrays import Array
from skgprn._inference.mcmc.chains import Schedule
from skgprn._inference.mcmc.collapsed import CollapsedTarget
from skgprn._inference.mcmc.diagnostics import Report
from skgprn._inference.mcmc.latent import LatentTarget
from skgprn._inference.mcmc.sampling import sample
from skgprn._inference.mcmc.sites import prior_variances
from skgprn._model.latent import LatentModel, RowSites
from skgprn._model.process import ProcessModel
from skgprn._solvers import Solver
from skgprn._solvers.selection import Budget, SolverChoice
from skgprn.links import LogSumExp, Sum

_JITTER = 1e-8  # prediction conditions on a draw with this noise, as a share of its prior variance
_MISSED = 1e-4  # the larger share that is assumed in choosing an approximate solver's accuracy


class Sampled(NamedTuple):
    """What prediction needs, all draws by name, and their diagnostics."""

    solvers: list[Solver]
    states: Array
    sites: RowSites | None
    draws: dict[str, Array]
    report: Report


def sample_posterior(
    model: LatentModel,
    x: Array,
    sites: RowSites | None,
    choice: SolverChoice,
    schedule: Schedule,
    rng: np.random.Generator,
    components: bool,
) -> Sampled:
    """Sample the posterior, starting from the fit `x` and, unless the model is exact, EP's `sites`.

    With `components`, the draws are named for each latent, and otherwise for a single kernel.
    """
    name = partial(_named_draws, model, components)
    if isinstance(model, ProcessModel) and model.is_exact:
        solver = model.solver(x, choice.within(Budget.PROCESS_STEP))
        xs, kept, _, _, report = sample(CollapsedTarget(model, solver, x), schedule, rng, name)
        states = np.concatenate(xs[:, kept])
        solver = model.solver(np.median(states, axis=0), choice)
        return Sampled([solver], states, None, name(xs), report)

    assert sites
    choice = replace(choice, latent_draws=True, budget=Budget.LATENT_STEP)
    first = LatentTarget(model, choice, x, sites)
    xs, kept, latents, target, report = sample(first, schedule, rng, name)
    states, sources = relabelled(model, np.concatenate(xs[:, kept]))
    x, choice = np.median(states, axis=0), choice.within(Budget.EACH_DRAW)
    variances, solvers = prior_variances(model, x), list(target.solvers)
    # Draws from an approximate prior are only interpolated safely under that same prior. So each
    # solver is kept, unless it is an expansion, which cannot predict.
    for k, kernel in enumerate(model.kernels):
        if not isinstance(solvers[k], Solver):
            solvers[k] = choice.build([kernel.terms], model.X, x, _MISSED * variances[[k]])
    values = np.take_along_axis(np.concatenate(latents[:, :, 0]).mT, sources[:, None], axis=2)
    held = RowSites(values, np.tile(_JITTER * variances, (len(model.X), 1)))
    return Sampled(solvers, states, held, name(xs), report)


def relabelled(model: LatentModel, xs: Array) -> tuple[Array, Array]:
    """Undo label switching: sort exchangeable latents by their length scales, longest first.

    Return the draws (..., len(x)), and which latent went to each place (..., K).
    """
    kernels, xs = model.kernels, xs.copy()
    sources = np.tile(np.arange(len(kernels)), (*xs.shape[:-1], 1))
    first = {Sum: 0, LogSumExp: 1}.get(type(model.link), len(kernels))  # a background stays first
    for kind in {kernel.kind for kernel in kernels[first:]}:
        twins = np.array([k for k in range(first, len(kernels)) if kernels[k].kind == kind])
        factors = [[factor for term in kernels[k].terms for factor in term.factors] for k in twins]
        lengths = np.array([[p for factor in own for p in factor.lengths] for own in factors], int)
        rank = np.argsort(-xs[..., lengths].sum(axis=-1), kind="stable")
        places = np.array([[*kernels[k].positions, *model.means[k : k + 1]] for k in twins])
        xs[..., places] = np.take_along_axis(xs[..., places], rank[..., None], axis=-2)
        sources[..., twins] = twins[rank]
    return xs, sources


def _named_draws(model: LatentModel, components: bool, xs: Array) -> dict[str, Array]:
    """Return the draws (chain, draw, len(x)) by name, relabelled and in the user's units."""
    link, free, unit = model.link, model.table.free, model.outputs.unit[0]
    xs = relabelled(model, xs)[0]
    named = model.outputs.named_draws(xs)
    for k, kernel in enumerate(model.kernels):
        named |= kernel.named_draws(f"component_{k}" if components else "kernel", xs, free)
    if components or len(model.means):
        means = xs[..., model.means] if len(model.means) else np.zeros((*xs.shape[:-1], 1))
        named["mean"] = (link.centres_ + link.units_ * means)[..., slice(None) if components else 0]
    if free[model.link_slots].any():
        named["scale"] = link.units_[0] * np.exp(xs[..., model.link_slots[0]])
    if components and model.noise:
        named["noise_std"] = unit * np.sqrt(np.apply_along_axis(model.noise.noise_variance, -1, xs))
    learned = model.likelihood._values(np.moveaxis(xs[..., model.likelihood_slots], -1, 0))
    learned = model.likelihood._scaled(learned, unit)
    return named | {name: values for name, values in learned.items() if np.ndim(values)}
