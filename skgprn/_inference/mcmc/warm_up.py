"""Adapt the target, the metric and the step sizes on the chains' pooled warm-up."""

from dataclasses import replace

import numpy as np

from skgprn._inference.mcmc.chains import Chain, Schedule, advance
from skgprn._inference.mcmc.hmc import MAX_STEPS, Metric, Target
from skgprn._inference.optimise import curvature_root
from skgprn._parallel import parallel_map
from skgprn._runtime import Array

# The length of an outer trajectory where latents are sampled. Holding their white noise narrows the
# hyperparameters' distribution, and this is enough to cross it.
_CONFINED = 2.0


def first_metric(target: Target) -> Metric:
    """Return a metric from the target's curvature at the fit.

    With EP's sites and no white noise, that is about the curvature of EP's evidence.
    """
    centre, white = target.x[target.free], np.zeros(target.n_white)

    def gradient(move: Array) -> Array:
        return target.density(centre + move, white).by_hyper

    return Metric(centre, curvature_root(gradient, target.guessed_root()))


def _matrix_power(matrix: Array, power: float) -> Array:
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * values.clip(1e-12) ** power) @ vectors.T


def _refit(metric: Metric, hypers: Array, gradients: Array) -> Metric:
    """Return a metric fitted to the warm-up's draws and their gradients.

    Its covariance is the geometric mean of the draws' covariance and the gradients' inverse
    covariance. For a Gaussian that is exact from few draws, and unexplored directions keep their
    scale.
    """
    centre, prior = hypers.mean(axis=0), 3 * np.eye(hypers.shape[1])
    draws = np.linalg.solve(metric.root, (hypers - centre).T)
    slopes = ((gradients - gradients.mean(axis=0)) @ metric.root).T
    spread, stiffness = ((v @ v.T + prior) / (len(hypers) + 3) for v in (draws, slopes))
    half, inverse_half = _matrix_power(stiffness, 0.5), _matrix_power(stiffness, -0.5)
    root = _matrix_power(
        inverse_half @ _matrix_power(half @ spread @ half, 0.5) @ inverse_half, 0.5
    )
    # Where the marginal is wider than the conditional, a trajectory needs longer to cross it.
    widths = np.linalg.solve(root, draws).std(axis=1)
    return Metric(centre, metric.root @ root, np.pi / 2 * float(np.clip(widths.max(), 1, 3)))


def split_warm_up(n_warmup: int) -> list[int]:
    """Return windows that about double, as in Stan, and a short last one."""
    ends = np.unique(np.round(n_warmup * np.array([0, 0.05, 0.12, 0.25, 0.5, 0.88, 1])))
    return list(np.diff(ends).astype(int))


def warm_up(
    target: Target, metric: Metric, chains: list[Chain], windows: list[int], schedule: Schedule
) -> tuple[Target, Metric, list[Chain]]:
    """Adapt the target and the metric after each window but the last, which only tunes the step."""
    for index, count in enumerate(windows):
        last = index == len(windows) - 1
        stride, max_steps = count * len(chains) // 100 + 1, min(16 + 12 * index, MAX_STEPS)
        tasks = [
            (target, metric, c, count, 0.4 if last else 0.8, stride, max_steps) for c in chains
        ]
        rounds = list(parallel_map(advance, tasks, schedule.n_jobs))
        schedule.report(count * len(chains))
        steps = np.exp(np.mean([np.log(r.chain.steps) for r in rounds], axis=0))
        chains = [replace(r.chain, steps=steps) for r in rounds]
        if not last:
            skip = count // 4  # the window's start still shows the last change of the target
            hypers = np.vstack([r.hypers[skip:] for r in rounds])
            gradients = np.vstack([r.gradients[skip:] for r in rounds])
            metric = _refit(metric, hypers, gradients)
            if target.n_white:
                metric = replace(metric, duration=_CONFINED)
            first = skip // stride
            latents = np.array([f for r in rounds for f in r.latents[first:]])
            hypers = np.vstack([r.hypers[::stride][first:] for r in rounds])
            target = target.adapted(hypers, latents)
            if target.n_white != len(chains[0].white):
                chains = [
                    replace(c, white=0.7 * c.rng.standard_normal(target.n_white)) for c in chains
                ]
    return target, metric, chains
