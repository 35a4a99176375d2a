"""Events and counts: excess deaths, their intervals, alarms and panels."""

import numpy as np
import pandas as pd

import skgprn
from benchmarks.harness import coverage, main, process_gigabytes, rmse, timed
from skgprn.datasets import make_peaks


def _counts(**options):
    return skgprn.LogSumExpGPRegressor(likelihood="poisson", random_state=0, **options)


def _dated(bench, name):
    return bench.read(f"mortality/{name}", parse_dates=["date"])


def peaks(bench):
    """With another release first on the path, this case and `countries` give that one's figures."""
    grid, truth = make_peaks(1201, noise=0)

    def ours():
        runs = []
        for seed in range(20):
            model, data = skgprn.LogSumExpGPRegressor(random_state=0), make_peaks(random_state=seed)
            seconds = timed(lambda model=model, data=data: model.fit(*data), repeat_for=0)[1]
            runs.append([rmse(model.predict(grid), truth), seconds])
        return dict(zip(["RMSE", "CPU seconds"], np.mean(runs, axis=0), strict=True))

    bench.compare("Neal's problem with no arguments, 20 noise seeds", ours)


def _agreeing(bench, table, events):
    """Count the countries within 15% or two deviations of their published excess for 2020."""
    published = bench.read("mortality/published_excess", index_col="country")
    late = table.assign(events=events).query("week >= 10")
    yearly = late.pivot_table("events", "country", "year", aggfunc="sum")
    found = yearly[2020] - yearly.loc[:, :2019].mean(axis=1)
    slack = np.maximum(2 * published["std"], 0.15 * published.excess.abs())
    return int((abs(found - published.excess) <= slack).sum())


def countries(bench):
    table = _dated(bench, "world_weekly")

    def ours():
        events, seconds = pd.Series(0.0, table.index), []
        for _, own in table.groupby("country"):
            fit = timed(lambda own=own: _counts().fit(own[["date"]], own.deaths), repeat_for=0)
            events[own.index] = fit[0].predict_components(own[["date"]])[:, 1]
            seconds.append(fit[1])
        return {"agree": _agreeing(bench, table, events), "median CPU seconds": np.median(seconds)}

    bench.compare("Excess deaths of 41 countries in 2020", ours, targets={"agree": ">= 34"})


def countries_as_panel(bench):
    table = _dated(bench, "world_weekly")
    X = table[["date", "country"]]

    def ours():
        model, seconds = timed(lambda: _counts().fit(X, table.deaths), repeat_for=0)
        events = model.predict_components(X)[:, 1]
        return {"agree": _agreeing(bench, table, events), "CPU seconds": seconds}

    bench.compare("The same countries in one table", ours)


def three_years(bench):
    """The reference is a line with an effect for each week, fitted to the years before 2020."""

    def ratio(own):
        X, early = own[["date"]], own.year < 2020
        late = (own.year > 2020) | ((own.year == 2020) & (own.week >= 10))
        design = pd.get_dummies(own.week.clip(upper=52), dtype=float).assign(year=own.year - 2020)
        line = design @ np.linalg.lstsq(design[early], own.deaths[early])[0]
        expected = _counts().fit(X, own.deaths).sample_expected(X, 400, 0).mean(axis=1)
        ours = own.deaths - expected
        # The regression counts an ordinary winter as baseline, so the usual excess comes off.
        usual = own.week[late].map(ours[early].groupby(own.week).mean()).sum()
        return (ours[late].sum() - usual) / (own.deaths - line)[late].sum()

    def ours():
        ratios = [ratio(own) for _, own in _dated(bench, "to_2022").groupby("country")]
        return {"median ratio": np.median(ratios), "least": min(ratios), "most": max(ratios)}

    bench.compare("Excess deaths of 22 countries, 2020 to 2022, over a regression's", ours)


def alarms(bench):
    """The last three years of each series are watched, with a refit every quarter."""

    def watch(name):
        table = bench.read(f"surveillance/{name}", parse_dates=["date"])
        X, cases, watched = table[["date"]], table.cases, np.arange(len(table))[-156:]
        ours = np.concatenate([
            _counts().fit(X[: rows[0]], cases[: rows[0]]).exceedance(X.loc[rows], cases[rows])
            for rows in np.split(watched, 12)
        ]) < 0.01  # fmt: skip
        theirs = (cases > table.farrington_limit)[watched]
        return {"alarms": ours.sum(), "Farrington's": theirs.sum(), "both": (ours & theirs).sum()}

    for name in "campylobacter", "salmonella", "salmonella_newport":
        bench.compare(f"Alarms in 156 weeks of {name}", lambda name=name: watch(name))


def disasters(bench):
    def total(table, deaths, first, last):
        X, window = table[["date"]], table.date.between(first, last)
        model, seconds = timed(lambda: _counts().fit(X, table[deaths]), repeat_for=0)
        low, median, high = model.excess(X[window], table[deaths][window])
        component = model.predict_components(X[window])[:, 1].sum()
        figures = {"event component": component, "excess": median, "low": low, "high": high}
        return figures | {"CPU seconds": seconds}

    island, city = _dated(bench, "puerto_rico"), bench.read("chicago", parse_dates=["date"])
    bench.compare("Hurricane Maria", lambda: total(island, "deaths", "2017-09-20", "2017-12-31"))
    bench.compare("Chicago's heat wave", lambda: total(city, "death", "1995-07-13", "1995-07-19"))


def _simulated(rng, level):
    """Return dates and ordinary counts: weekly or daily, with a trend, a season and some spread."""
    n, step = (rng.integers(150, 400), 7) if rng.random() < 0.6 else (rng.integers(750, 1300), 1)
    years = np.arange(n) * step / 365.25
    log_rate = rng.uniform(0, 0.2) * np.cos(2 * np.pi * (years + rng.random()))
    log_rate += rng.normal(0, 0.02) * years + rng.normal(0, rng.uniform(0, 0.04), n)
    X = pd.DataFrame({"date": pd.date_range("2012-01-02", periods=n, freq=f"{step}D")})
    return X, rng.poisson(level * np.exp(log_rate))


def no_events(bench):
    def ours():
        rng, figures, reported = np.random.default_rng(0), {}, []
        for level in (2, 10, 100, 1000):
            shares = []
            for X, y in (_simulated(rng, level) for _ in range(25)):
                model = _counts().fit(X, y)
                shares.append(model.predict_components(X)[:, 1].sum() / y.sum())
                reported.append(len(model.find_events()["start"]) > 0)
            figures[f"share, {level} a row"] = np.mean(shares)
        return figures | {"series with an event listed": np.mean(reported)}

    bench.compare("100 series with no event: the share of counts called events", ours)


def totals(bench):
    def ours():
        rng, runs = np.random.default_rng(1), []
        for _ in range(200):
            level = 10 ** rng.uniform(0.5, 3.7)
            X, y = _simulated(rng, level)
            width, rows = 10 ** rng.uniform(-0.2, 1.1), np.arange(len(y))
            distance = (rows - rng.uniform(0.2, 0.95) * len(y)) / width
            extra = rng.poisson(level * 10 ** rng.uniform(-1, 0.5) * np.exp(-0.5 * distance**2))
            window, y = np.abs(distance) <= 3, y + extra
            runs.append([extra[window].sum(), *_counts().fit(X, y).excess(X[window], y[window])])
        truth, low, median, high = np.transpose(runs)
        return {
            "90% coverage": coverage(truth, low, high),
            "median ratio": np.median(median / truth),
        }

    bench.compare("Totals of 200 simulated events", ours, targets={"90% coverage": "0.85 to 0.96"})


def _panel(bench, title, table, exposure=None):
    """`table` has the columns date, series, count and perhaps the exposure."""
    table, extra = table.reset_index(drop=True), [exposure] * bool(exposure)
    held = np.random.default_rng(0).random(len(table)) < 0.2

    def scores(rows, columns):
        train, test = (rows[held[rows.index] == side] for side in (False, True))
        model = _counts(exposure=exposure)
        seconds = timed(lambda: model.fit(train[columns], train["count"]), repeat_for=0)[1]
        low, high = model.predict_quantiles(test[columns], [0.05, 0.95]).T
        mass = model.log_density(test[columns], test["count"]).sum()
        inside = coverage(test["count"], low, high) * len(test)
        return np.array([mass / held.sum(), inside / held.sum(), seconds])

    def figures(values):
        return dict(zip(["log mass", "90% coverage", "CPU seconds"], values, strict=True))

    def apart():
        return figures(sum(scores(rows, ["date", *extra]) for _, rows in table.groupby("series")))

    bench.compare(
        title, lambda: figures(scores(table, ["date", "series", *extra])), {"apart": apart}
    )


def us_states(bench):
    table = _dated(bench, "us_states").rename(columns={"state": "series", "deaths": "count"})
    _panel(bench, "Weekly deaths in the US states, a fifth held out", table, "population")


def denmark(bench):
    deaths, people = (
        _dated(bench, f"denmark_{name}").melt("date", var_name="series", value_name="count")
        for name in ("by_age", "population")
    )
    table = deaths.assign(population=people["count"])
    _panel(bench, "Weekly deaths in Denmark's age groups, a fifth held out", table, "population")


def measles(bench):
    wide = bench.read("mortality/measles_by_state").drop(columns="year_week")
    wide["date"] = pd.date_range("2005-01-03", periods=len(wide), freq="7D")
    table = wide.melt("date", var_name="series", value_name="count")
    _panel(bench, "Weekly measles in Germany's states, a fifth held out", table)


def million(bench):
    def fit(n):
        rng, hours = np.random.default_rng(0), np.arange(n)
        X = pd.DataFrame({"date": pd.date_range("1900-01-01", periods=n, freq="h")})
        rate = 20 * np.exp(0.3 * np.sin(2 * np.pi * hours / 24))
        rate += 60 * np.exp(-0.5 * ((hours % 3001 - 1500) / 4) ** 2)
        model, seconds = timed(lambda: _counts().fit(X, rng.poisson(rate)), repeat_for=0)
        return seconds, rmse(model.predict(X[:20_000]), rate[:20_000])

    def ours():
        (few, _), (many, error) = fit(100_000), fit(1_000_000)
        return {"CPU seconds": many, "times 100,000 rows'": many / few, "RMSE": error}

    bench.compare("A million hourly counts", lambda: ours() | {"GB": process_gigabytes()})


if __name__ == "__main__":
    main(
        __doc__, peaks, countries, countries_as_panel, three_years, alarms, disasters, no_events,
        totals, us_states, denmark, measles, million,
    )  # fmt: skip
