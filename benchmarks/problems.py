"""Data and protocols that more than one benchmark uses. Needs no peer."""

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
