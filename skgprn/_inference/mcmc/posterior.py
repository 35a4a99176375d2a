"""Sample a fitted latent model, and name its draws."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from skgprn._inference.mcmc.chains import Schedule
from skgprn._inference.mcmc.collapsed import CollapsedTarget
from skgprn._inference.mcmc.diagnostics import Report
from skgprn._inference.mcmc.latent import LatentTarget
from skgprn._inference.mcmc.sampling import sample
from skgprn._inference.mcmc.sites import prior_variances
from skgprn._model.latent import LatentModel, RowSites
from skgprn._model.process import ProcessModel
from skgprn._runtime import Array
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
    target: CollapsedTarget | LatentTarget
    if isinstance(model, ProcessModel) and model.is_exact:
        target = CollapsedTarget(model, model.solver(x, choice.within(Budget.PROCESS_STEP)), x)
    else:
        assert sites
        factoring = replace(choice, latent_draws=True, budget=Budget.LATENT_STEP)
        target = LatentTarget(model, factoring, x, sites)

    def describe(hypers: Array) -> dict[str, Array]:
        return _named(model, relabelled(model, target.expand(hypers))[0], components)

    samples = sample(target, schedule, rng, describe)
    states, sources = relabelled(model, target.expand(samples.hypers[samples.kept]))
    draws, x = describe(samples.hypers), np.median(states, axis=0)
    if isinstance(model, ProcessModel) and model.is_exact:
        return Sampled([model.solver(x, choice)], states, None, draws, samples.report)
    assert isinstance(samples.target, LatentTarget)
    variances, choice = prior_variances(model, x), factoring.within(Budget.EACH_DRAW)
    # Draws from an approximate prior are only interpolated safely under that same prior.
    solvers = [
        solver
        if isinstance(solver, Solver)
        else choice.build([model.kernels[k].terms], model.X, x, _MISSED * variances[[k]])
        for k, solver in enumerate(samples.target.solvers)
    ]
    latents = np.take_along_axis(samples.latents[:, 0].mT, sources[:, None], axis=2)
    held = RowSites(latents, np.tile(_JITTER * variances, (len(model.X), 1)))
    return Sampled(solvers, states, held, draws, samples.report)


def relabelled(model: LatentModel, xs: Array) -> tuple[Array, Array]:
    """Undo label switching: sort exchangeable latents by their length scales, longest first.

    Return the draws (..., len(x)), and which latent went to each place (..., K).
    """
    kernels, xs = model.kernels, xs.copy()
    sources = np.tile(np.arange(len(kernels)), (*xs.shape[:-1], 1))
    first = {Sum: 0, LogSumExp: 1}.get(type(model.link), len(kernels))  # a background stays first
    for kind in {kernel.kind for kernel in kernels[first:]}:
        twins = np.array([k for k in range(first, len(kernels)) if kernels[k].kind == kind])
        if len(twins) > 1:
            lengths = [
                [p for term in kernels[k].terms for f in term.factors for p in f.lengths]
                for k in twins
            ]
            rank = np.argsort(-xs[..., np.array(lengths, int)].sum(axis=-1), kind="stable")
            places = np.array([[*kernels[k].positions, model.means[k]] for k in twins])
            xs[..., places] = np.take_along_axis(xs[..., places], rank[..., None], axis=-2)
            sources[..., twins] = twins[rank]
    return xs, sources


def _named(model: LatentModel, xs: Array, components: bool) -> dict[str, Array]:
    """Return the draws (chain, draw, len(x)) in the user's units."""
    link, free, unit = model.link, model.table.free, model.outputs.unit[0]
    named = model.outputs.named_draws(xs)
    for k, kernel in enumerate(model.kernels):
        named |= kernel.named_draws(f"component_{k}" if components else "kernel", xs, free)
    if components or len(model.means):
        means = xs[..., model.means] if len(model.means) else np.zeros((*xs.shape[:-1], 1))
        named["mean"] = (link.centres_ + link.units_ * means)[..., slice(None) if components else 0]
    if isinstance(link, LogSumExp) and free[model.link_slots[0]]:
        named["scale"] = link.units_[0] * np.exp(xs[..., model.link_slots[0]])
    if components and model.noise:
        variances = [model.noise.noise_variance(x) for x in xs.reshape(-1, xs.shape[-1])]
        named["noise_std"] = unit * np.sqrt(variances).reshape(xs.shape[:-1])
    learned = model.likelihood._values(np.moveaxis(xs[..., model.likelihood_slots], -1, 0))
    for name, values in learned.items():
        if np.ndim(values):
            named[name] = values * (unit if name in ("error_scale", "error_shift") else 1.0)
    return named
