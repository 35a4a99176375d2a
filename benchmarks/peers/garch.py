"""DCC-GARCH(1, 1) with multivariate Student-t errors (Engle 2002), fitted in two steps."""

import numpy as np
from scipy.optimize import minimize
from scipy.signal import lfilter
from scipy.special import expit, gammaln


def _recursion(shocks, level, theta):
    """Return `(1 - a - b) level + a shock + b value`, from the day before."""
    persistence, share = expit(theta)
    a, b = persistence * share, persistence * (1 - share)
    surprises = np.concatenate([0 * shocks[:1], shocks[:-1] - level])
    return level + lfilter([a], [1, -b], surprises, axis=0)


def _log_t(errors, covariances, dof):
    p, scales = errors.shape[1], covariances * (dof - 2) / dof
    misfit = np.vecdot(errors, np.linalg.solve(scales, errors[..., None])[..., 0])
    constant = gammaln((dof + p) / 2) - gammaln(dof / 2) - p / 2 * np.log(dof * np.pi)
    return constant - np.linalg.slogdet(scales)[1] / 2 - (dof + p) / 2 * np.log1p(misfit / dof)


def dcc_log_densities(Y, n_train):
    """Return each day's log density given the earlier ones, with values fitted to `n_train`."""

    def best(errors, covariances):
        def densities(v):
            return _log_t(errors, covariances(v[:2]), 2 + np.exp(v[2]))

        v = minimize(lambda v: -densities(v)[:n_train].sum(), [3, -3, 2], method="Nelder-Mead").x
        return covariances(v[:2]), densities(v)

    def variances(own):
        squares = own[:, :, None] ** 2
        return best(own, lambda theta: _recursion(squares, squares[:n_train].mean(), theta))[0]

    errors = Y - Y[:n_train].mean(axis=0)
    deviations = np.sqrt(np.hstack([variances(own[:, None])[:, 0] for own in errors.T]))
    products = np.einsum("ni,nj->nij", *[errors / deviations] * 2)

    def covariances(theta):
        moments = _recursion(products, products[:n_train].mean(axis=0), theta)
        scales = deviations / np.sqrt(np.einsum("nii->ni", moments))
        return moments * scales[:, None] * scales[:, :, None]

    return best(errors, covariances)[1]
