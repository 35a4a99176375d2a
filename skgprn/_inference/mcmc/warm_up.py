"""Adapt the target, the metric and the step sizes to the chains' pooled warm-up draws."""

from dataclasses import replace

import numpy as np

from skgprn._arrays import Array
from skgprn._inference.mcmc.chains import Chains
from skgprn._inference.mcmc.hmc import MAX_STEPS, Dynamics

# The length of an outer trajectory where latents are sampled. Holding their white noise narrows the
# hyperparameters' distribution, and this is enough to cross it.
_CONFINED_DURATION = 2.0
_OLD_METRIC_DRAWS = 3  # the weight of the old metric in the new one
_LATENT_DRAWS = 100  # about how many draws of the latents a target is adapted to


def split_warm_up(n_warmup: int) -> list[int]:
    """Return the lengths of windows that about double, as in Stan, and of a short last one."""
    ends = np.unique(np.round(n_warmup * np.array([0, 0.05, 0.12, 0.25, 0.5, 0.88, 1])))
    return list(np.diff(ends).astype(int))


def warm_up(chains: Chains, windows: list[int]) -> None:
    """Adapt the target and the metric after each window but the last, which only tunes the step."""
    for index, count in enumerate(windows):
        is_last, stride = index == len(windows) - 1, count * len(chains.each) // _LATENT_DRAWS + 1
        max_steps = min(16 + 12 * index, MAX_STEPS)  # the first metrics are too poor for many
        run = chains.advance(count, stride, 0.4 if is_last else 0.8, max_steps)
        steps = np.exp(np.mean([np.log(chain.steps) for chain in chains.each], axis=0))
        chains.each = [chain._replace(steps=steps) for chain in chains.each]
        if is_last:
            return
        skip = count // 4  # the window's start still shows the last change of the target
        xs, latents = run.xs[:, ::stride][:, skip // stride :], run.latents[:, skip // stride :]
        target = chains.dynamics.target.adapted(np.concatenate(xs), np.concatenate(latents))
        hypers, gradients = map(np.concatenate, (run.hypers[:, skip:], run.gradients[:, skip:]))
        chains.dynamics = _with_metric(replace(chains.dynamics, target=target), hypers, gradients)
        for c, chain in enumerate(chains.each):
            if len(chain.white) != target.n_white:  # the new solvers are of another size
                chains.each[c] = chain._replace(white=chain.rng.normal(0, 0.7, target.n_white))


def _with_metric(old: Dynamics, hypers: Array, gradients: Array) -> Dynamics:
    """Return the dynamics under a metric that is fitted to these draws and their gradients.

    Its covariance is the geometric mean of the draws' covariance and the gradients' inverse
    covariance. For a Gaussian that is exact from few draws, and unexplored directions keep their
    scale.
    """
    centre, prior = hypers.mean(axis=0), _OLD_METRIC_DRAWS * np.eye(hypers.shape[1])
    draws = np.linalg.solve(old.root, (hypers - centre).T)
    slopes = ((gradients - gradients.mean(axis=0)) @ old.root).T
    spread = (draws @ draws.T + prior) / (len(hypers) + _OLD_METRIC_DRAWS)
    stiffness = (slopes @ slopes.T + prior) / (len(hypers) + _OLD_METRIC_DRAWS)
    half, inverse_half = _matrix_power(stiffness, 0.5), _matrix_power(stiffness, -0.5)
    geometric_mean = inverse_half @ _matrix_power(half @ spread @ half, 0.5) @ inverse_half
    root = _matrix_power(geometric_mean, 0.5)
    if old.target.n_white:
        return Dynamics(old.target, centre, old.root @ root, _CONFINED_DURATION)
    # Where the marginal is wider than the conditional, a trajectory needs longer to cross it.
    widest = np.linalg.solve(root, draws).std(axis=1).max()
    return Dynamics(old.target, centre, old.root @ root, np.pi / 2 * np.clip(widest, 1, 3))


def _matrix_power(matrix: Array, power: float) -> Array:
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * values.clip(1e-12) ** power) @ vectors.T
