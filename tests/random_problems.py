"""Awkward random problems. The tests solve a few, and the benchmarks 200."""

import warnings

import numpy as np
from numpy.linalg import norm
from sklearn.exceptions import ConvergenceWarning

from skgprn.datasets import make_gprn


def random_problem(seed, n_test=300):
    """Return X, Y, X_test and Y_test: 1-20 inputs, 1-10 outputs, 5-500 rows, and random flaws."""
    rng = np.random.default_rng(seed)
    n, d, p = np.exp(rng.uniform(np.log([5, 1, 1]), np.log([501, 21, 11]))).astype(int)
    relevant = rng.integers(1, min(d, 5) + 1)
    X, Y = make_gprn(
        n + n_test, n_features=relevant, n_outputs=p, n_nodes=rng.integers(1, 4),
        node_length_scale=rng.uniform(0.1, 0.6) * relevant**0.5, nu=rng.choice([0.5, 1.5, np.inf]),
        node_noise=rng.uniform(0, 0.3), noise=0, random_state=rng,
    )  # fmt: skip
    X = np.hstack([X, rng.normal(size=(len(X), d - relevant))])
    gaps, heavy_tails, outliers, repeats, pure_noise = rng.random(5) < [0.4, 0.25, 0.2, 0.2, 0.1]
    if pure_noise:
        Y[:] = 0
    if repeats:
        originals = rng.integers(n // 2, size=n)
        X[:n], Y[:n] = X[originals], Y[originals]
    noise = rng.standard_t(3, Y.shape) if heavy_tails else rng.normal(size=Y.shape)
    Y += 10 ** rng.uniform(-2, 0) * noise
    if outliers:
        Y += (rng.random(Y.shape) < 0.02) * rng.normal(0, 10 * Y.std(axis=0), Y.shape)
    if gaps:  # the first three rows stay whole, so that every output is seen
        Y[3:n][rng.random((n - 3, p)) < rng.uniform(0.1, 0.5)] = np.nan
    X, Y = (
        (values + rng.normal(0, 5, values.shape[1])) * 10 ** rng.uniform(-3, 3, values.shape[1])
        for values in (X, Y)
    )
    return X[:n], Y[:n], X[n:], Y[n:]


def solve_random_problem(model, seed):
    """Fit `model` to `random_problem(seed)`; a crash propagates.

    Returns the number of rows, whether all predictions are finite, whether it warned about
    convergence, its held-out RMSE over that of the training mean, and its 90% intervals' coverage.
    """
    X, Y, X_test, Y_test = random_problem(seed)
    if not model.__sklearn_tags__().target_tags.multi_output:
        Y, Y_test = Y[:, 0], Y_test[:, 0]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ConvergenceWarning)
        mean, std = model.fit(X, Y).predict(X_test, return_std=True)
    low, high = np.moveaxis(model.predict_quantiles(X_test, [0.05, 0.95]), -1, 0)
    mean, baseline = mean.reshape(Y_test.shape), np.nanmean(Y, axis=0)
    return {
        "rows": len(X),
        "finite": bool(np.isfinite(mean).all() and np.isfinite(std).all()),
        "warned": any(issubclass(warning.category, ConvergenceWarning) for warning in caught),
        "error": np.mean(norm(mean - Y_test, axis=0) / norm(baseline - Y_test, axis=0)),
        "coverage": np.mean((low.ravel() <= Y_test.ravel()) & (Y_test.ravel() <= high.ravel())),
    }
