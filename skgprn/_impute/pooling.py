"""Rubin's rules, which pool the analyses of several completed tables."""

from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit

from skgprn._inputs.settings import NONE, Rule

_DOF = NONE | Rule("a positive number", lambda value: isinstance(value, Real) and float(value) > 0)


class Pooled(NamedTuple):
    """The result of `pool`. Each field has the shape of one table's estimates."""

    estimate: Any
    std_error: Any
    dof: Any
    interval: Any
    missing_information: Any


def pool(estimates: Any, variances: Any, dof: float | None = None) -> Pooled:
    """Pool the estimates from several completed tables by Rubin's rules.

    Parameters
    ----------
    estimates : array-like of shape (n_tables, ...)
        The estimates from each table of `GaussianImputer.sample`.
    variances : array-like of shape (n_tables, ...)
        Their squared standard errors.
    dof : float, default=None
        The residual degrees of freedom of one table's analysis, such as its rows less its
        coefficients. Give it for a small table (Barnard and Rubin, 1999). None stands for many.

    Returns
    -------
    pooled : named tuple
        `estimate`, its `std_error` and degrees of freedom `dof`, the 95% `interval` with its two
        ends on the last axis, and the share of `missing_information`.

    Examples
    --------
    >>> from skgprn import pool
    >>> pooled = pool([1.0, 1.2, 0.8], [0.04, 0.05, 0.03])
    >>> print(f"{pooled.estimate:.2f} +- {pooled.std_error:.2f}", pooled.interval.round(2))
    1.00 +- 0.31 [0.26 1.74]
    """
    _DOF.check("dof", dof)
    estimates, variances = np.atleast_1d(np.asarray(estimates, float), np.asarray(variances, float))
    if estimates.shape != variances.shape:
        raise ValueError(
            f"estimates has shape {estimates.shape} and variances {variances.shape}. Give one "
            "squared standard error for each estimate, such as the diagonal of its covariance."
        )
    if (n_tables := len(estimates)) < 2:
        raise ValueError(
            "pool needs the estimates of at least two tables on the first axis, as their spread is "
            "what the gaps cost. Draw about twenty with sample(X, n_samples=20)."
        )
    if not (np.isfinite([estimates, variances]).all() and (variances >= 0).all()):
        raise ValueError("estimates and variances must be finite, and variances at least 0.")

    between = (1 + 1 / n_tables) * estimates.var(axis=0, ddof=1)
    total = variances.mean(axis=0) + between
    share = between / np.where(total > 0, total, 1)
    with np.errstate(divide="ignore"):  # tables that agree have infinite degrees of freedom
        inverse = share**2 / (n_tables - 1)
        if dof is not None:
            inverse = inverse + (1 + 2 / (dof + 1)) / dof / np.maximum(1 - share, 1e-4)
        freedom = 1 / inverse
    estimate, error = estimates.mean(axis=0), np.sqrt(total)
    margin = stdtrit(freedom, 0.975) * error
    interval = np.stack([estimate - margin, estimate + margin], axis=-1)
    return Pooled(estimate, error, freedom, interval, share + (1 - share) * 2 / (freedom + 3))
