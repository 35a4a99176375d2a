"""Data and protocols that more than one benchmark or test uses. Needs no peer."""

import numpy as np

from skgprn.datasets import make_gprn


def jura(bench, inputs=("Xloc", "Yloc")):
    """Return X, Ni, Zn and Cd with Cd blanked at the validation sites, their mask, and Cd there."""
    table = bench.read("jura")
    held_out = (table["split"] == "validation").to_numpy()
    Y = table[["Ni", "Zn", "Cd"]].to_numpy(copy=True)
    Y[held_out, -1] = np.nan
    return table[list(inputs)], Y, held_out, table["Cd"].to_numpy()[held_out]


def mcycle(bench):
    table = bench.read("mcycle")
    return table[["times"]].to_numpy(), table["accel"].to_numpy()


def rotating_correlation(n_rows, seed):
    """Return X, two outputs whose noise correlation turns with x, it, and the true log density."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 10, n_rows)
    correlation = 0.9 * np.cos(0.63 * x)
    stds = np.column_stack([0.5 * np.exp(0.7 * np.sin(0.5 * x)), np.full(n_rows, 0.5)])
    first, second = rng.normal(size=(2, n_rows))
    remainder = np.sqrt(1 - correlation**2)
    noise = stds * np.column_stack([first, correlation * first + remainder * second])
    log_density = -(first**2 + second**2) / 2 - np.log(2 * np.pi * stds.prod(axis=1) * remainder)
    Y = np.column_stack([np.sin(x), np.cos(1.3 * x)]) + noise
    return x[:, None], Y, correlation, log_density


def smooth_function(n_rows, n_features, seed=0, noise=0.1):
    """Return X and y; the function is about as hard to learn for any number of inputs."""
    X, Y = make_gprn(
        n_rows, n_features=n_features, n_outputs=1, n_nodes=1, weight_length_scale=np.inf,
        node_length_scale=0.15 * n_features**0.8, node_noise=0, noise=0, random_state=seed,
    )  # fmt: skip
    signal = (Y[:, 0] - Y.mean()) / Y.std()
    return X, np.random.default_rng([seed, 1]).normal(signal, noise)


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
