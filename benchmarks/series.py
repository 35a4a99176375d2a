"""Time series: daily deaths, gap filling, the Sun's rotation, and a million rows."""

import numpy as np

import skgprn
from benchmarks import peers
from benchmarks.harness import average, folds, main, process_gigabytes, rmse, timed


def _mortality(bench, name, chosen, targets):
    table = bench.read(name, parse_dates=["date"])
    X, counts = table[["date"]], table["death"].to_numpy()

    def ours(train, test, n_components=2):
        model = skgprn.LogSumExpGPRegressor(n_components, likelihood="poisson", random_state=0)
        _, seconds = timed(lambda: model.fit(X[train], counts[train]))
        return model.log_density(X[test], counts[test]), {"CPU seconds": seconds}

    def gpboost(train, test):
        fit = peers.gpboost.count_log_mass
        log_mass, seconds = timed(lambda: fit(table["date"], counts, train, test))
        return log_mass, {"CPU seconds": seconds}

    def run(fit):
        results = {k: fit(*folds(len(X))[k]) for k in chosen}
        masses = {f"neg. log mass, fold {k}": -mass.mean() for k, (mass, _) in results.items()}
        if len(chosen) > 1:
            masses["neg. log mass, mean"] = np.mean(list(masses.values()))
        return masses | average(figures for _, figures in results.values())

    rivals = {"GPBoost": lambda: run(gpboost)}
    if bench.ours and len(chosen) > 1:
        rivals["one component"] = lambda: run(lambda *fold: ours(*fold, n_components=1))
    bench.compare(f"Daily deaths in {name.title()}", lambda: run(ours), rivals, targets)


def chicago(bench):
    targets = {
        "neg. log mass, fold 2": "<= 3.83",
        "CPU seconds": "ratio >= 0.33",
    }
    _mortality(bench, "chicago", [2], targets)


def chicago_folds(bench):
    _mortality(bench, "chicago", range(5), {"neg. log mass, mean": "ratio >= 1"})


def milan_folds(bench):
    _mortality(bench, "milan", range(5), {"neg. log mass, mean": "ratio >= 1"})


def heat_covariate(bench):
    """Neal's idea that the weather affects only a vulnerable group: one component sees it."""
    from skgprn.kernels import RBF, LogNormal, OrnsteinUhlenbeck, Periodic

    table = bench.read("chicago", parse_dates=["date"]).query("1994 <= date.dt.year <= 1996")
    X, day = table[["date", "temp"]], np.timedelta64(1, "D")
    calendar = {
        "columns": "date",
        "amplitude": LogNormal(0.05),
        "fixed": ["period", "length_scale"],
    }
    baseline = OrnsteinUhlenbeck(
        LogNormal(30 * day, 0.5), amplitude=LogNormal(0.05), columns="date"
    )
    baseline += Periodic(1.0, period=365 * day, **calendar) + Periodic(
        1.0, period=7 * day, **calendar
    )
    vulnerable = OrnsteinUhlenbeck(LogNormal(4 * day, 0.2), columns="date")
    vulnerable += RBF(8.0, columns="temp", fixed="length_scale")

    def ours():
        model = skgprn.LogSumExpGPRegressor(
            kernels=[baseline, vulnerable], likelihood="poisson", random_state=0
        )
        _, seconds = timed(lambda: model.fit(X, table["death"]))
        excess, temperature = model.predict_components(X)[:, 1], X["temp"].to_numpy()
        bands = {
            "below 25 °C": temperature < 25,
            "25 to 29 °C": abs(temperature - 27) <= 2,
            "above 29 °C": temperature > 29,
        }
        figures = {f"daily excess, {name}": excess[days].mean() for name, days in bands.items()}
        return figures | {"CPU seconds": seconds}

    bench.compare("Chicago 1994 to 1996, with temperature in the excess component", ours)


def _fill_gaps(bench, name, time, outputs, targets, reference="train"):
    """SMSE is the MSE over that of the mean of the `reference` cells, averaged over outputs."""
    table = bench.read(name)
    X, truth = table[[time]].to_numpy(float), table.filter(regex=outputs)
    hidden = table.reindex(columns="test_" + truth.columns, fill_value=0).to_numpy(bool)
    Y, scored = truth.mask(hidden).to_numpy(), hidden.any(axis=0)
    held_out = truth.where(hidden).to_numpy()[:, scored]
    mean = np.nanmean(Y[:, scored] if reference == "train" else held_out, axis=0)

    def run(model, **given):
        (filled, std), seconds = timed(lambda: model.fit(X, Y).predict(X, True, **given))
        ratios = rmse(filled[:, scored], held_out, axis=0) / rmse(mean, held_out, axis=0)
        covered = (np.abs(filled - truth.to_numpy()) < 1.645 * std)[hidden]
        figures = {"SMSE": np.mean(ratios**2), "90% coverage": covered.mean()}
        return figures | {"hidden values": len(covered), "CPU seconds": seconds}

    bench.compare(
        f"Gap filling: {name}",
        lambda: run(skgprn.GPRNRegressor(random_state=0), given=Y),
        {"GPRegressor": lambda: run(skgprn.GPRegressor())},
        targets,
    )


def eeg(bench):
    _fill_gaps(bench, "eeg", "time", "^F", {"SMSE": "<= 0.19"}, reference="test")


def exchange(bench):
    _fill_gaps(bench, "exchange", "day", "^[A-Z]{3}$", {"SMSE": "<= 0.045"})


def air_temp(bench):
    _fill_gaps(bench, "air_temp", "day", "^temp_", {"SMSE": "<= 0.056", "CPU seconds": "<= 30"})


def solar(bench):
    table = bench.read("solar")
    X, Y, errors = (table[c].to_numpy() for c in (["BJD"], ["RV", "FWHM"], ["RVerr", "FWHMerr"]))
    train, test = folds(len(X))[2]

    def ours():
        from skgprn.kernels import RBF, Periodic

        kernel = Periodic(period=27.0) * RBF(length_scale=30.0)
        model = skgprn.GPRNRegressor(1, node_kernel=kernel, random_state=0)
        _, seconds = timed(lambda: model.fit(X[train], Y[train], y_err=errors[train]))
        values = model.node_kernels_[0].get_params()
        return {
            "period, days": next(np.ravel(v)[0] for k, v in values.items() if k.endswith("period")),
            "converged": model.converged_,
            "RV RMSE, m/s": rmse(model.predict(X[test])[:, 0], Y[test, 0]),
            "CPU seconds": seconds,
        }

    # gpyrn 1.0.1 uses np.float, which NumPy has removed, so it cannot be rerun unpatched.
    speed = "<= 4.2 (a patched gpyrn once took 42 s, unconverged; not rerun)"
    targets = {"period, days": "25 to 30", "converged": "1", "CPU seconds": speed}
    bench.compare("The Sun's radial velocity and line width", ours, targets=targets)


def million(bench):
    rng = np.random.default_rng(0)
    times = np.cumsum(rng.exponential(size=1_000_000))
    y = rng.normal(np.sin(times / 40) + 0.5 * np.sin(times / 17), 0.3)

    def ours():
        from skgprn.kernels import Matern

        model, seconds = timed(lambda: skgprn.GPRegressor(Matern(nu=1.5)).fit(times[:, None], y))
        figures = {"fit, CPU seconds": seconds, "fit, process GB": process_gigabytes()}
        return figures | {"evidence, CPU seconds": timed(model.log_marginal_likelihood)[1]}

    def celerite2():
        evaluate = peers.celerite2.evidence(times, y, amplitude=1, length_scale=100, noise=0.3)
        return {"evidence, CPU seconds": timed(evaluate)[1]}

    targets = {"evidence, CPU seconds": "ratio >= 1", "fit, process GB": "< 1"}
    bench.compare("1,000,000 times, Matérn-3/2", ours, {"celerite2": celerite2}, targets)


if __name__ == "__main__":
    main(
        __doc__, chicago, chicago_folds, milan_folds, heat_covariate,
        eeg, exchange, air_temp, solar, million,
    )  # fmt: skip
