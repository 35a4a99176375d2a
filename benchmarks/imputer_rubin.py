"""The coverage and the bias of estimates pooled by Rubin's rules, beside R's mice.

A design has the columns z, x, a flag, the outcome y, and perhaps more. Gaps are likelier where z,
or y, is high.
"""

import time
from itertools import product

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import expit

from benchmarks import peers
from benchmarks.harness import main
from skgprn import GaussianImputer, pool

N_TABLES = 10
Z, X, FLAG, Y, SITE = range(5)


def skewed_outcome(rng, n):
    z = rng.normal(size=n)
    x = np.exp(0.6 * z + 0.8 * rng.normal(size=n))
    flag = rng.random(n) < expit(z - 0.5)
    return z, x, flag, 1 + 0.5 * z + flag + rng.normal(size=n)


def skewed_predictor(rng, n):
    z = rng.normal(size=n)
    x = np.exp(0.4 * z + 0.6 * rng.normal(size=n))
    flag = rng.random(n) < expit(1.5 * z - 1)
    return z, x, flag, x + flag + rng.normal(size=n)


def skewed_noise(rng, n):
    flag = rng.random(n) < 0.3
    z = rng.normal(size=n) + flag - 0.3
    x = rng.gamma(2, np.exp(0.3 * z))
    return z, x, flag, 0.5 * x + z + 2 * rng.exponential(size=n)


def many_zeros(rng, n):
    z = rng.normal(size=n)
    x = np.where(z + rng.normal(size=n) > 0, np.exp(0.3 * z + 0.6 * rng.normal(size=n)), 0)
    flag = x + rng.logistic(size=n) > 1
    return z, x, flag, z + 2 * flag + rng.normal(size=n)


def linear(rng, n):
    z = rng.normal(size=n)
    x = 3 + 0.5 * z + rng.normal(size=n)
    flag = rng.random(n) < expit(z)
    return z, x, flag, x + 0.5 * flag + rng.normal(0, 0.7, n)


def sites(rng, n):
    """Sites of four rows each, which shift the outcome."""
    *columns, y = linear(rng, n)
    site = np.arange(n) // 4
    return *columns, y + rng.normal(0, 0.7, n)[site], site


# The columns, the one that y is regressed on, the rows, and the idle columns.
DESIGNS = {
    "skewed outcome": (skewed_outcome, Z, 500, 0),
    "skewed predictor": (skewed_predictor, X, 500, 0),
    "skewed noise": (skewed_noise, X, 500, 0),
    "many zeros": (many_zeros, FLAG, 500, 0),
    "idle columns": (linear, X, 200, 30),
    "sites": (sites, X, 200, 0),
    "wide": (linear, X, 100, 120),
}


def _estimates(table, predictor):
    """The mean of x, the flag's share and a slope of y, and their robust variances."""
    x = table[:, predictor] - table[:, predictor].mean()
    y = table[:, Y] - table[:, Y].mean()
    slope = x @ y / (x @ x)
    influence = [table[:, X], table[:, FLAG], slope + x * (y - slope * x) / x.var()]
    return np.mean(influence, axis=1), np.var(influence, axis=1, ddof=1) / len(table)


def _hide(table, cause, rng):
    columns = [X, FLAG, Y] if cause == Z else [X, FLAG]
    odds = expit(stats.zscore(table[:, cause]) - 1)[:, None] * np.isin(range(len(table.T)), columns)
    return np.where(rng.random(table.shape) < odds, np.nan, table)


def _sample(tables, labels, n_samples):
    imputer, start = GaussianImputer(categorical_features=labels), time.process_time()
    drawn = [imputer.fit(table).sample(table, n_samples, seed) for seed, table in enumerate(tables)]
    return drawn, time.process_time() - start


def _figures(sample, tables, gappy, labels, predictor, truth):
    """The bias is measured against each table's estimates before any cell was hidden."""
    drawn, seconds = sample(gappy, labels, N_TABLES)
    analyses = np.array([[_estimates(table, predictor) for table in run] for run in drawn])
    pooled = pool(*analyses.transpose(2, 1, 0, 3), dof=tables.shape[1] - 2)
    low, high = np.moveaxis(pooled.interval, -1, 0)
    whole = np.mean([_estimates(table, predictor)[0] for table in tables], axis=0)
    figures = {
        "covers": ((low < truth) & (truth < high)).mean(axis=0),
        "bias %": 100 * (pooled.estimate.mean(axis=0) - whole) / truth,
    }
    table = pd.DataFrame(figures, ["mean", "share", "slope"]).unstack()
    return table.to_dict() | {("ms", ""): 1000 * seconds / len(tables)}


def rubin(bench, n_runs=200):
    """mice gets the first tenth of the tables."""
    sides = {"ours": _sample} if bench.ours else {}
    sides |= {"mice": peers.mice.sample} if bench.peers else {}
    rows = {}
    for seed, (name, cause) in bench.share(enumerate(product(DESIGNS, [Z, Y]))):
        (design, predictor, n_rows, n_idle), rng = DESIGNS[name], np.random.default_rng(seed)
        truth = _estimates(np.column_stack(design(rng, 1_000_000)), predictor)[0]
        tables = np.array([
            np.column_stack([*design(rng, n_rows), rng.normal(size=(n_rows, n_idle))])
            for _ in range(n_runs)
        ])  # fmt: skip
        gappy = np.array([_hide(table, cause, rng) for table in tables])
        labels = [FLAG, SITE] if design is sites else [FLAG]
        for side, sample in sides.items():
            row = side, f"{name}, gaps by {'z' if cause == Z else 'y'}"
            own = slice(n_runs if side == "ours" else n_runs // 10)
            rows[row] = _figures(sample, tables[own], gappy[own], labels, predictor, truth)
    print("95% intervals; targets: coverage >= 0.90, bias <= 3%")
    print(pd.DataFrame(rows).T.sort_index(level=0, sort_remaining=False).round(3).to_string())


def interaction(bench, n_runs=8, n_rows=500):
    """y = a + b + a b + noise, with three tenths of y hidden."""
    rng = np.random.default_rng(0)
    for name, setting, width in [("default", 1, 3), ("auto", "auto", 3), ("product column", 1, 4)]:
        slopes = []
        for _ in range(n_runs):
            a, b, noise = rng.normal(size=(3, n_rows))
            y = np.where(rng.random(n_rows) < 0.3, np.nan, a + b + a * b + noise)
            table = np.column_stack([y, a, b, a * b])[:, :width]
            drawn = GaussianImputer(setting, random_state=rng).fit(table).sample(table, 5, rng)
            design = np.column_stack([a * b, a, b, np.ones(n_rows)])
            slopes.append(np.linalg.lstsq(design, drawn[:, :, 0].T)[0][0].mean())
        print(f"{name}: an interaction of 1 pools to {np.mean(slopes):.2f}", flush=True)


if __name__ == "__main__":
    main(__doc__, rubin, interaction)
