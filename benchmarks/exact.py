"""GPRegressor against exact peers: evidence, fits, warps and Mauna Loa; and calibration."""

from functools import partial

import numpy as np
import pandas as pd
from scipy.linalg import lapack
from scipy.stats import norm
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk

import skgprn
from benchmarks import peers, problems
from benchmarks.gprn import held_out_figures
from benchmarks.harness import average, main, timed, traced_bytes
from skgprn.datasets import make_gprn, make_log_sum_exp
from skgprn.kernels import RBF, Matern
from skgprn.metrics import interval_coverage


def _rbf_regressor(**options):
    return skgprn.GPRegressor(RBF(), **options)


def _gpy(X, y, X_test, y_test, warp=False):
    fit = peers.gpy.fit
    log_density, seconds = timed(lambda: fit(X, y, warp))
    return {"neg. log density": -log_density(X_test, y_test).mean(), "CPU seconds": seconds}


def evidence(bench):
    X, y = problems.smooth_function(2000, 8)

    def figures(call):
        seconds = timed(call, repeat_for=3)[1]
        return {"CPU seconds": seconds, "memory, n² doubles": traced_bytes(call) / 8 / len(y) ** 2}

    def ours():
        model = _rbf_regressor(optimize=False, solver="dense").fit(X, y)
        return figures(lambda: model.log_marginal_likelihood(eval_gradient=True))

    def floor():
        gram = np.asfortranarray(sk.RBF()(X) + 0.01 * np.eye(len(y)))
        return figures(lambda: lapack.dpotri(lapack.dpotrf(gram, lower=1)[0], 1, overwrite_c=1))

    def sklearn():
        model = peers.sklearn.fit(X, y, optimizer=None)[-1]
        return figures(lambda: model.log_marginal_likelihood(model.kernel_.theta, True))

    bench.compare(
        "One evidence and gradient, n = 2,000, d = 8",
        ours,
        {
            "potrf + potri": floor,
            "GPy": lambda: figures(peers.gpy.evidence_and_gradient(X, y)),
            "scikit-learn": sklearn,
        },
        {"CPU seconds": "ratio to LAPACK >= 0.67", "memory, n² doubles": "<= 4"},
    )


def _fit(bench, n):
    X, y = problems.smooth_function(n + 1000, 8)
    split = X[:n], y[:n], X[n:], y[n:]

    def sklearn():
        model, seconds = timed(lambda: peers.sklearn.fit(X[:n], y[:n]))
        density = norm.logpdf(y[n:], *model.predict(X[n:], return_std=True))
        return {"neg. log density": -density.mean(), "CPU seconds": seconds}

    bench.compare(
        f"GPRegressor.fit, RBF, n = {n:,}, d = 8",
        lambda: held_out_figures(_rbf_regressor(), *split),
        {"scikit-learn": sklearn, "GPy": lambda: _gpy(*split)},
        {"neg. log density": "no higher", "CPU seconds": "ratio >= 5 (scikit-learn), 2 (GPy)"},
    )


def fit_200(bench):
    _fit(bench, 200)


def fit_2000(bench):
    _fit(bench, 2000)


def _warp(bench, name, X, y, least_gain):
    """Train on 1,000 random rows. GPy gets text columns one-hot; we get them as they are."""
    train, test = np.split(np.random.default_rng(0).permutation(len(y)), [1000])

    def gain(fit):
        plain, warped = fit(None), fit("tanh")
        return warped | {
            "gain in log density": plain["neg. log density"] - warped["neg. log density"],
            "time over plain fit": warped["CPU seconds"] / plain["CPU seconds"],
        }

    def ours(warp):
        # Text columns need the default kernel; GPy's one-hot columns play the same part.
        numeric = X.select_dtypes("number").shape == X.shape
        model = (_rbf_regressor if numeric else skgprn.GPRegressor)(warp=warp)
        return held_out_figures(model, X.iloc[train], y[train], X.iloc[test], y[test])

    def gpy(warp):
        encoded = pd.get_dummies(X).to_numpy(float)
        return _gpy(encoded[train], y[train], encoded[test], y[test], warp)

    targets = {
        "gain in log density": f">= {least_gain}",
        "time over plain fit": "<= 2",
        "CPU seconds": "ratio >= 3",
    }
    bench.compare(f"tanh warp: {name}", lambda: gain(ours), {"GPy": lambda: gain(gpy)}, targets)


def abalone(bench):
    table = bench.read("abalone")
    _warp(bench, "abalone", table.iloc[:, :-1], table["rings"].to_numpy(float), 0.15)


def ailerons(bench):
    table = bench.read("ailerons")
    _warp(bench, "ailerons", table.iloc[:, :-1], table["goal"].to_numpy(), 0.08)


def needless_warp(bench):
    X, y = problems.smooth_function(4000, 3, noise=0.3)
    _warp(bench, "already Gaussian data", pd.DataFrame(X), y, -0.02)


def mauna_loa(bench):
    table = bench.read("mauna_loa_co2")
    X, y = table[["year"]].to_numpy(), (table["co2"] - table["co2"].mean()).to_numpy()
    # Trend, decaying cycle, irregularities and noise (Rasmussen and Williams, section 5.4.3).
    cycle = sk.ExpSineSquared(1.3, periodicity=1, periodicity_bounds="fixed")
    kernel = 66**2 * sk.RBF(67) + 2.4**2 * sk.RBF(90) * cycle
    kernel += 0.66**2 * sk.RationalQuadratic(1.2, 0.78) + 0.18**2 * sk.RBF(0.13)
    kernel += sk.WhiteKernel(0.19**2)

    def run(model, attribute):
        _, seconds = timed(lambda: model.fit(X, y))
        return {"log evidence": getattr(model, attribute), "CPU seconds": seconds}

    theirs = GaussianProcessRegressor(kernel)
    bench.compare(
        "Mauna Loa, the same composite kernel and starting values",
        lambda: run(skgprn.GPRegressor(kernel), "log_marginal_likelihood_"),
        {"scikit-learn": lambda: run(theirs, "log_marginal_likelihood_value_")},
        {"log evidence": "no lower", "CPU seconds": "ratio >= 5"},
    )


def extrapolation(bench):
    def run(model, n_outputs):
        runs = []
        for seed in range(200, 260):
            X, Y = make_gprn(200, n_outputs=n_outputs, random_state=seed)
            beyond = X[:, 0] > 0.7
            model.fit(X[~beyond], Y[~beyond])
            runs.append({
                "90% coverage": interval_coverage(model, X[beyond], Y[beyond]),
                "neg. log density": -model.log_density(X[beyond], Y[beyond]).mean(),
            })  # fmt: skip
        return average(runs)

    given = Matern(nu=None)  # a given kernel stays at its optimum
    for default, optimum, n_outputs in [
        (skgprn.GPRegressor(), skgprn.GPRegressor(given), 1),
        (skgprn.GPRNRegressor(), skgprn.GPRNRegressor(node_kernel=given), 3),
    ]:
        bench.compare(
            f"{type(default).__name__} on the last 30% of the range of 60 draws of make_gprn",
            partial(run, default, n_outputs),
            {"at the optimum": partial(run, optimum, n_outputs)},
        )


def calibration(bench):
    def run(model, make):
        def figures(X, y):
            model.fit(X[:150], y[:150])
            return {"90% coverage": interval_coverage(model, X[150:], y[150:])}

        return average(figures(*make(seed)) for seed in range(20))

    for name, make in [
        ("GPRegressor", lambda seed: problems.smooth_function(650, 2, seed)),
        ("GPRNRegressor", lambda seed: make_gprn(650, random_state=seed)),
        ("LogSumExpGPRegressor", lambda seed: make_log_sum_exp(650, random_state=seed)),
    ]:
        bench.compare(
            f"{name} on 20 draws from its prior, 150 rows each",
            lambda name=name, make=make: run(getattr(skgprn, name)(random_state=0), make),
            targets={"90% coverage": "0.87 to 0.93"},
        )


if __name__ == "__main__":
    main(
        __doc__, evidence, fit_200, fit_2000, abalone, ailerons, needless_warp,
        mauna_loa, calibration, extrapolation,
    )  # fmt: skip
