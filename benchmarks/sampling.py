"""The sampler: Neal's test problem, weekly deaths, a check of EP, and GPRN by MCMC."""

from functools import partial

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
        model = skgprn.LogSumExpGPRegressor(inference="mcmc", random_state=0, **options)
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


def _against_ep(model, X, y):
    """Compare EP's predictions, without noise, with those of a long run."""
    mean, std = model.fit(X, y).predict(X, return_std=True, noise=False)
    model.set_params(inference="mcmc", n_draws=1500, random_state=0)
    true_mean, true_std = model.fit(X, y).predict(X, return_std=True, noise=False)
    gap = {"mean's gap, in deviations": rmse((mean - true_mean) / true_std, 0)}
    return gap | {"EP's deviation over MCMC's": np.median(std / true_std)} | mixing(model)


def _deaths(bench, country):
    table = bench.read("mortality/world_weekly", parse_dates=["date"]).query("country == @country")
    return table[["date"]], table["deaths"]


def expectation_propagation(bench):
    rng, t = np.random.default_rng(0), np.linspace(0, 10, 150)[:, None]
    wave, events = np.sin(t[:, 0]), skgprn.LogSumExpGPRegressor
    cases = {
        "small counts": (skgprn.GPRegressor(likelihood="poisson"), t, rng.poisson(np.exp(wave))),
        "Student-t noise": (
            skgprn.GPRegressor(likelihood="student_t"), t, wave + 0.2 * rng.standard_t(3, 150),
        ),
        "Neal's problem": (events(), *make_peaks(random_state=0)),
        "weekly deaths in Sweden": (events(likelihood="poisson"), *_deaths(bench, "Sweden")),
    }  # fmt: skip
    for title, case in cases.items():
        bench.compare(f"EP against 3,000 draws: {title}", partial(_against_ep, *case))


def deaths(bench):
    def ours(country):
        model = skgprn.LogSumExpGPRegressor(likelihood="poisson", inference="mcmc", random_state=0)
        _, seconds = timed(lambda: model.fit(*_deaths(bench, country)))
        return {"CPU seconds": seconds} | mixing(model)

    for country in "Poland", "Sweden", "Iceland":
        bench.compare(f"Weekly deaths in {country}", partial(ours, country), targets=CONVERGED)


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
        __doc__, neal, neal_default, neal_negated, neal_units, deaths, expectation_propagation,
        mcycle, jura, rotating, eustock, equity,
    )  # fmt: skip
