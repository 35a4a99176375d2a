"""Large maps, large tables and many outputs."""

import time

import numpy as np

import skgprn
from benchmarks import peers, problems
from benchmarks.harness import coverage, main, process_gigabytes, rmse, timed
from skgprn.datasets import make_gprn, make_log_sum_exp


def _satellite(bench):
    table = bench.read("heaton_satellite")
    X, y = table[["ix", "iy"]].to_numpy(float), table["temp"].to_numpy()
    test = table["test_temp"].to_numpy(bool)
    return X[~test], y[~test], X[test], y[test]


def heaton(bench):
    X, y, X_test, y_test = _satellite(bench)

    def run(fit_and_predict):
        (mean, std), seconds = timed(fit_and_predict)
        covered = coverage(y_test, mean - 1.96 * std, mean + 1.96 * std)
        return {"RMSE": rmse(mean, y_test), "95% coverage": covered, "CPU seconds": seconds}

    def ours():
        figures = run(lambda: skgprn.GPRegressor().fit(X, y).predict(X_test, return_std=True))
        return figures | {"process GB": process_gigabytes()}

    bench.compare(
        "Heaton's satellite temperatures, fit + predict",
        ours,
        {"GPBoost": lambda: run(lambda: peers.gpboost.map_mean_and_std(X, y, X_test))},
        {
            "RMSE": "<= 1.53",
            "95% coverage": "0.92 to 0.98",
            "CPU seconds": "ratio >= 3",
            "process GB": "< 2",
        },
    )


def heaton_threads(bench):
    X, y, _, _ = _satellite(bench)

    def run(n_jobs):
        model = skgprn.GPRegressor(n_jobs=n_jobs)
        return {"wall seconds": timed(lambda: model.fit(X, y), clock=time.perf_counter)[1]}

    targets = {"wall seconds": "ratio >= 1.6"}
    bench.compare("Heaton fit, n_jobs=2", lambda: run(2), {"n_jobs=1": lambda: run(1)}, targets)


def sparse_output(bench):
    X, truth = make_gprn(100_000, n_features=2, node_length_scale=0.02, nu=0.5, random_state=0)
    hidden = np.arange(len(X)) % 10 > 0
    Y = truth.copy()
    Y[hidden, -1] = np.nan

    def run(fill):
        filled, seconds = timed(fill)
        return {"RMSE": rmse(filled, truth[hidden, -1]), "CPU seconds": seconds}

    def ours():
        model = skgprn.GPRNRegressor(random_state=0)
        figures = run(lambda: model.fit(X, Y).predict(X[hidden], given=Y[hidden])[:, -1])
        return figures | {"process GB": process_gigabytes()}

    def alone():
        return run(lambda: skgprn.GPRegressor().fit(X, Y[:, -1]).predict(X[hidden]))

    bench.compare(
        "GPRN, 100,000 sites x 3 outputs, the last seen at 10% of them",
        ours,
        {"GPRegressor": alone},
        {"RMSE": "ratio >= 1.25", "CPU seconds": "<= 300", "process GB": "< 4"},
    )


def many_outputs(bench):
    def run(n_outputs):
        X, Y = make_gprn(400, n_outputs=n_outputs, n_nodes=3, random_state=0)
        model = skgprn.GPRNRegressor(random_state=0)
        _, seconds = timed(lambda: model.fit(X[:200], Y[:200]))
        return {"RMSE": rmse(model.predict(X[200:]), Y[200:]), "CPU seconds": seconds}

    bench.compare(
        "GPRN, 200 rows x 1,000 outputs",
        lambda: run(1000),
        {"100 outputs": lambda: run(100)},
        {"CPU seconds": "<= 60, and ratio >= 0.083"},
    )


def table(bench):
    X, y = problems.smooth_function(55_000, 10)

    def run(fit_and_predict):
        mean, seconds = timed(lambda: fit_and_predict(X[:50_000], y[:50_000], X[50_000:]))
        return {"RMSE": rmse(mean, y[50_000:]), "CPU seconds": seconds}

    bench.compare(
        "GPRegressor, 50,000 rows x 10 inputs (noise 0.1), fit + predict",
        lambda: run(lambda X, y, X_test: skgprn.GPRegressor().fit(X, y).predict(X_test)),
        {
            "GPyTorch SGPR": lambda: run(peers.gpytorch.sgpr),
            "GPyTorch SVGP": lambda: run(peers.gpytorch.svgp),
        },
        {"RMSE": "ratio >= 1", "CPU seconds": "ratio >= 2"},
    )


def log_sum_exp(bench):
    X, y = make_log_sum_exp(7000, n_features=2, random_state=0)
    truth = make_log_sum_exp(7000, n_features=2, noise=0, random_state=0)[1]

    def run(model):
        _, seconds = timed(lambda: model.fit(X[:5000], y[:5000]))
        return {"RMSE": rmse(model.predict(X[5000:]), truth[5000:]), "CPU seconds": seconds}

    bench.compare(
        "Log-sum-exp, 5,000 rows x 2 inputs",
        lambda: run(skgprn.LogSumExpGPRegressor(random_state=0)),
        {"GPRegressor": lambda: run(skgprn.GPRegressor())},
        {"CPU seconds": "<= 300"},
    )


if __name__ == "__main__":
    main(__doc__, heaton, heaton_threads, sparse_output, many_outputs, table, log_sum_exp)
