"""Slow, obvious oracles."""

import warnings
from unittest import mock

import numpy as np
from scipy.linalg import block_diag
from scipy.stats import multivariate_normal

from skgprn import LatentGPRegressor
from skgprn._inference.mcmc import posterior, sampling
from skgprn._inputs import Schema
from skgprn._parameters import Parameters
from skgprn._solvers import Sites
from skgprn.kernels._base import as_kernel
from skgprn.kernels._binding import Binder


def numerical_gradient(function, x, free=None, step=1e-6):
    gradient = np.zeros(len(x))
    for i in range(len(x)) if free is None else np.flatnonzero(free):
        nudge = np.zeros(len(x))
        nudge[i] = step
        gradient[i] = (function(x + nudge) - function(x - nudge)) / (2 * step)
    return gradient


def bind(kernels, X):
    """Return the latents' terms and their parameter table."""
    binder = Binder(Schema(X), X, Parameters())
    return [binder.bind(as_kernel(kernel)).terms for kernel in kernels], binder.table


def random_sites(n, n_latents, rng):
    root = rng.normal(size=(n, n_latents, n_latents)) * 0.3
    return Sites(rng.normal(size=(n, n_latents)), root @ root.mT + 0.05 * np.eye(n_latents))


def joint_prior(kernels, A, B):
    """The prior covariance of all latents, ordered row by row."""
    units = np.eye(len(kernels))
    return sum(np.kron(k(A, B), np.diag(unit)) for k, unit in zip(kernels, units, strict=True))


def textbook_posterior(kernels, X, sites, X_new):
    """Return the evidence, and the mean and covariance at new rows."""
    covariance = joint_prior(kernels, X, X) + block_diag(*sites.noise)
    cross, values = joint_prior(kernels, X_new, X), sites.values.ravel()
    return (
        multivariate_normal(cov=covariance).logpdf(values),
        cross @ np.linalg.solve(covariance, values),
        joint_prior(kernels, X_new, X_new) - cross @ np.linalg.solve(covariance, cross.T),
    )


def latent_target(X, y, kernels, likelihood, link, solver="auto", **fit_options):
    """Return the sampler's target after a short warm-up, so that all parts of its sites are set."""
    targets, short = [], {"n_chains": 1, "n_warmup": 12, "n_draws": 4, "random_state": 0}
    regressor = LatentGPRegressor(
        link, kernels=kernels, likelihood=likelihood, solver=solver, max_iter=5, **short
    )

    def spy(*arguments):
        targets.append(samples := sampling.sample(*arguments))
        return samples

    with mock.patch.object(posterior, "sample", spy), warnings.catch_warnings(action="ignore"):
        regressor.set_params(inference="mcmc").fit(X, y, **fit_options)
    return targets[0].target
