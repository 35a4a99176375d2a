"""Slow, obvious oracles."""

import numpy as np
from scipy.linalg import block_diag
from scipy.stats import multivariate_normal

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
