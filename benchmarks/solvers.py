"""The solvers: time against rows, "auto" against named ones, panels, and draws on a grid."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import norm

from benchmarks import peers
from benchmarks.gprn import held_out_figures
from benchmarks.harness import main, process_gigabytes, report, rmse, timed
from skgprn import GPRegressor, GPRNRegressor, LogSumExpGPRegressor
from skgprn.kernels import Matern

PLOT = Path(__file__).parents[1] / "doc" / "images" / "time_against_rows.png"
SIZES = [100, 300, 1000, 3000, 10_000, 30_000, 100_000, 300_000, 1_000_000]
N_TEST = 500


def _waves(X, rng, slowest, fastest):
    """A function of unit variance. It is rough if its frequencies span a wide range."""
    rates, total = np.geomspace(slowest, fastest, 24), 0.0
    for rate in rates:
        direction = rng.normal(size=X.shape[1])
        angle = X @ direction * rate / np.linalg.norm(direction)
        total += np.sin(angle + rng.uniform(0, 7)) * rate**-0.6
    return total / total.std()


def _problem(shape, n):
    """Return n rows and the test rows after them, with the noise-free function."""
    rng, n = np.random.default_rng(0), n + N_TEST
    if shape == "series":
        X = np.random.default_rng(1).permutation(n)[:, None] * 1.0
        return X, _waves(X, rng, 0.01, 0.3)
    n_columns, n_used, slowest, fastest = {
        "rough map": (2, 2, 5, 500),
        "smooth map": (2, 2, 2, 6),
        "rough table": (6, 6, 3, 30),
        "wide table": (50, 5, 1, 4),
    }[shape]
    X = np.random.default_rng(1).random((n, n_columns))
    return X, _waves(X[:, :n_used], rng, slowest, fastest)


def _measured(f, rng):
    return rng.normal(f, 0.2)


def _counted(f, rng):
    return rng.poisson(np.exp(3 + f / 3))


def _bursts(f, rng):
    return rng.poisson(100 + 150 * np.maximum(f - 1.3, 0))


def _heavy(f, rng):
    return f + 0.2 * rng.standard_t(3, len(f))


def _outputs(f, rng):
    return rng.normal(f[:, None] * [1, -1, 2], 0.2)


LINES = {
    "Series": ("series", GPRegressor, _measured),
    "Rough map": ("rough map", GPRegressor, _measured),
    "Smooth map": ("smooth map", GPRegressor, _measured),
    "Rough table, 6 columns": ("rough table", GPRegressor, _measured),
    "Smooth table, 50 columns": ("wide table", GPRegressor, _measured),
    "Series of counts": ("series", partial(GPRegressor, likelihood="poisson"), _counted),
    "Map, Student-t": ("rough map", partial(GPRegressor, likelihood="student_t"), _heavy),
    "Series with events": ("series", partial(LogSumExpGPRegressor, likelihood="poisson"), _bursts),
    "Network on a map": ("rough map", GPRNRegressor, _outputs),
}


def _fit_and_predict(name, n, **settings):
    shape, make, observe = LINES[name]
    X, f = _problem(shape, n)
    y, model = observe(f, np.random.default_rng(2)), make(random_state=0, **settings)
    (mean, std), seconds = timed(
        lambda: model.fit(X[:n], y[:n]).predict(X[n:], return_std=True), repeat_for=0
    )
    return {"CPU seconds": seconds, "NLD": -norm.logpdf(y[n:], mean, std).mean()}


def sweep(bench, limit=5.0):
    """Each line ends with its first run of over `limit` seconds."""
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(8, 4.2), layout="constrained")
    for name in LINES:
        times = {}
        for n in SIZES:
            times[n] = _fit_and_predict(name, n)["CPU seconds"]
            if times[n] > limit:
                break
        report(f"{name}: fit + predict", {f"CPU seconds, {n:,} rows": t for n, t in times.items()})
        axes.loglog(times.keys(), times.values(), "o-", markersize=3, label=name)
    axes.loglog([1e3, 1e6], [0.01, 10], ":", color="gray", label="10 µs a row")
    axes.set(xlabel="Rows", ylabel=f"CPU seconds to fit, and to predict {N_TEST} rows")
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(PLOT, dpi=90)


def named(bench):
    sizes = {
        "Series": (400, 5000),
        "Rough map": (800, 5000),
        "Smooth map": (800, 5000),
        "Rough table, 6 columns": (800, 5000),
        "Smooth table, 50 columns": (800, 5000),
    }
    for name, n in ((name, n) for name, pair in sizes.items() for n in pair):
        solvers = ["markov" if name == "Series" else "neighbors"] + ["dense"] * (n < 1000)
        solvers += ["low_rank"] * name.startswith("Smooth")
        run = partial(_fit_and_predict, name, n)
        rivals = {solver: partial(run, solver=solver) for solver in solvers}
        bench.compare(f"{name}, {n:,} rows", run, rivals, {"CPU seconds": ">= 0.5 at equal NLD"})


def power(bench):
    table = np.load(bench.folder / "uci" / "power.npz")
    X, y, test = table["X"], table["y"].ravel(), table["test"][0]
    figures = partial(held_out_figures, GPRegressor(), X[~test], y[~test], X[test], y[test])
    bench.compare("UCI power, first split", figures, targets={"neg. log density": "<= 2.55"})


def panel(bench):
    rng, weeks = np.random.default_rng(0), np.arange(250)
    dates = pd.DataFrame({"date": pd.date_range("2015-01-04", periods=len(weeks), freq="7D")})
    season = np.cos(2 * np.pi * weeks / 52.18 + rng.normal(0, 0.3, (52, 1)))
    truth = rng.normal(size=(52, 1)) + season + rng.normal(0, 0.03, season.shape).cumsum(axis=1)
    X = pd.concat([dates.assign(region=f"r{k}") for k in range(len(truth))], ignore_index=True)
    y = rng.normal(truth, 0.3)

    def run(predict):
        mean, seconds = timed(predict)
        return {"RMSE": rmse(np.ravel(mean), truth.ravel()), "CPU seconds": seconds}

    def apart():
        return [GPRegressor().fit(dates, own).predict(dates) for own in y]

    bench.compare(
        "52 series of 250 weeks",
        lambda: run(lambda: GPRegressor().fit(X, y.ravel()).predict(X)),
        {"one by one": lambda: run(apart)},
        {"RMSE": "ratio >= 1", "CPU seconds": "ratio >= 1"},
    )


def _survey(side):
    rng = np.random.default_rng(0)
    X, grid = rng.uniform(0, 10, (500, 2)), np.mgrid[:side, :side].reshape(2, -1).T * 10 / side
    return X, np.sin(X[:, 0]) * np.cos(X[:, 1]) + rng.normal(0, 0.1, len(X)), grid


def _draw(X, y, grid, count):
    model = GPRegressor(Matern(nu=1.5)).fit(X, y)
    return partial(model.sample_y, grid, count, random_state=0)


def grid_draws(bench):
    def run(prepare):
        return {"CPU seconds": timed(prepare(*_survey(200), 100))[1]}

    rivals = {"GPBoost": lambda: run(peers.gpboost.map_sampler)}
    targets = {"CPU seconds": "ratio >= 1"}
    bench.compare("100 draws on a 200 x 200 grid", lambda: run(_draw), rivals, targets)


def million_draws(bench):
    def ours():
        seconds = timed(_draw(*_survey(1000), 10))[1]
        return {"CPU seconds": seconds, "process GB": process_gigabytes()}

    bench.compare("10 draws on a 1,000 x 1,000 grid", ours, targets={"process GB": "< 2"})


if __name__ == "__main__":
    main(__doc__, sweep, named, power, panel, grid_draws, million_draws)
