"""The sampler: Neal's test problem, smooth functions, and GPRN by MCMC."""

import numpy as np

import skgprn
from benchmarks import peers, problems
from benchmarks.gprn import held_out_figures, jura_figures, rotating_figures
from benchmarks.harness import average, folds, main, mixing, rmse, timed
from skgprn.datasets import make_peaks

CONVERGED = {"max R-hat": "<= 1.05", "least ESS": ">= 100"}


def _on_peaks(fit_and_predict, n_seeds):
    grid, truth = make_peaks(1201, noise=0)
    quiet = np.abs(grid[:, 0]) < 1.3

    def run(seed):
        mean, figures = fit_and_predict(*make_peaks(random_state=seed), grid)
        errors = {"RMSE": rmse(mean, truth), "RMSE, |t| < 1.3": rmse(mean[quiet], truth[quiet])}
        return errors | figures

    return average(map(run, range(n_seeds)))


def _ours_on_peaks(n_seeds, x_unit=1.0, y_unit=1.0, **options):
    def fit_and_predict(X, y, grid):
        model = skgprn.LogSumExpGPRegressor(random_state=0, **options)
        _, seconds = timed(lambda: model.fit(X * x_unit, y * y_unit))
        return model.predict(grid * x_unit) / y_unit, {"CPU seconds": seconds, **mixing(model)}

    return _on_peaks(fit_and_predict, n_seeds)


def neal(bench):
    def ours():
        from skgprn.kernels import RBF, LogNormal

        kernels = [RBF(), RBF() + RBF(length_scale=LogNormal(0.1, 0.7))]
        return _ours_on_peaks(10, kernels=kernels, scale=1)

    def plain(X, y, grid):
        return peers.sklearn.fit(X, y, n_restarts_optimizer=5, random_state=0).predict(grid), {}

    bench.compare(
        "Neal's problem, his kernels, 10 noise seeds (NumPyro: the first 2)",
        ours,
        {
            "NumPyro NUTS": lambda: _on_peaks(peers.numpyro.peaks, 2),
            "scikit-learn GP": lambda: _on_peaks(plain, 10),
        },
        {"RMSE": "<= 0.041", "RMSE, |t| < 1.3": "<= 0.02", "CPU seconds": "ratio >= 5"} | CONVERGED,
    )


def _neal_without_arguments(bench, title, n_seeds, **units):
    title = f"Neal's problem, no arguments, {title}"
    targets = {"RMSE": "<= 0.045"} | CONVERGED
    bench.compare(title, lambda: _ours_on_peaks(n_seeds, **units), targets=targets)


def neal_default(bench):
    _neal_without_arguments(bench, "10 noise seeds", 10)


def neal_negated(bench):
    _neal_without_arguments(bench, "y negated, 5 noise seeds", 5, y_unit=-1.0)


def neal_units(bench):
    _neal_without_arguments(bench, "other units, 5 noise seeds", 5, x_unit=1e-3, y_unit=250.0)


def _smooth(bench, n_features):
    def error(model, seed):
        X, y = problems.smooth_function(1200, n_features, seed)
        truth = problems.smooth_function(1200, n_features, seed, noise=0)[1]
        _, seconds = timed(lambda: model.fit(X[:200], y[:200]))
        return {"RMSE": rmse(model.predict(X[200:]), truth[200:]), "CPU seconds": seconds}

    bench.compare(
        f"Smooth functions of {n_features} inputs, 200 rows, mean of 3",
        lambda: average(error(skgprn.LogSumExpGPRegressor(random_state=0), s) for s in range(3)),
        {"GPRegressor": lambda: average(error(skgprn.GPRegressor(), s) for s in range(3))},
        {"RMSE": "ratio >= 0.91"},
    )


def smooth(bench):
    _smooth(bench, 1)
    _smooth(bench, 5)


def _gprn(inference):
    return skgprn.GPRNRegressor(inference=inference, random_state=0)


def mcycle(bench):
    X, y = problems.mcycle(bench)

    def ours(*split):
        model = _gprn("mcmc")
        return held_out_figures(model, *split) | mixing(model)

    def nuts(*split):
        log_density, figures = peers.numpyro.gprn(*split)
        return {"neg. log density": -log_density.mean()} | figures

    def run(fit):
        runs = (fit(X[a], y[a], X[b], y[b]) for a, b in folds(len(y)))
        return average(r | {"seconds per ESS": r["CPU seconds"] / r["least ESS"]} for r in runs)

    bench.compare(
        "GPRN by MCMC on mcycle, mean of 5 folds",
        lambda: run(ours),
        {"NumPyro NUTS": lambda: run(nuts)},
        {"neg. log density": "<= 4.23", "seconds per ESS": "ratio >= 20"},
    )


def jura(bench):
    def ours():
        model, figures = jura_figures(bench, inference="mcmc")
        return figures | mixing(model)

    targets = {"MAE": "<= 0.41", "CPU seconds": "<= 120"} | CONVERGED
    bench.compare("GPRN by MCMC on Jura", ours, targets=targets)


def _against_variational(bench, title, figures, targets=None, **rivals):
    def sampled():
        model = _gprn("mcmc")
        return figures(model) | mixing(model)

    rivals["variational"] = lambda: figures(_gprn("vb"))
    bench.compare(f"GPRN by MCMC on {title}", sampled, rivals, targets)


def rotating(bench):
    targets = {"density gap": "no higher than the variational fit's"}
    _against_variational(bench, "rotating correlation", lambda m: rotating_figures(m, 0), targets)


def eustock(bench):
    Y = 100 * np.diff(np.log(bench.read("eustock").to_numpy()), axis=0)[-600:]
    X = np.arange(600.0)[:, None]
    test = np.arange(600) % 3 == 1
    _against_variational(
        bench,
        "European stock returns",
        lambda model: held_out_figures(model, X[~test], Y[~test], X[test], Y[test]),
        {"neg. log density": "no higher than the variational fit's"},
    )


def equity(bench):
    table = bench.read("equity")
    X, Y = table[["t"]].to_numpy(float), table.filter(regex=r"^r\d").to_numpy()
    upper = np.triu_indices(Y.shape[1])

    def error(covariances):
        truth = table.filter(like="truth_").to_numpy()
        return {"covariance MSE": rmse(covariances[..., *upper], truth) ** 2}

    def figures(model):
        _, seconds = timed(lambda: model.fit(X, Y))
        return error(model.output_covariance(X)) | {"CPU seconds": seconds}

    _against_variational(bench, "equity returns", figures, constant=lambda: error(np.cov(Y.T)))


if __name__ == "__main__":
    main(
        __doc__, neal, neal_default, neal_negated, neal_units, smooth,
        mcycle, jura, rotating, eustock, equity,
    )  # fmt: skip
