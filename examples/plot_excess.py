"""
Excess deaths by region
=======================

A raw table of weekly deaths goes in. Out come the events, their totals with intervals, and the
cumulative excess. The table is simulated, so the truth is known: two waves of a pandemic hit three
regions of unlike size, and a heat wave hits one.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from skgprn import LogSumExpGPRegressor
from skgprn.plot import EventDisplay, ExcessDisplay

regions = pd.DataFrame({"region": ["Coast", "Hills", "Plain"], "people": [9e6, 6e5, 3e6]})
weeks = pd.DataFrame({"date": pd.date_range("2015-01-05", "2021-06-28", freq="7D")})
X, rng = regions.merge(weeks, how="cross"), np.random.default_rng(0)


def wave(peak, days, heights):
    apart = (X["date"] - pd.Timestamp(peak)).dt.days
    return X["region"].map(dict(zip(regions["region"], heights, strict=True))) * np.exp(
        -0.5 * (apart / days) ** 2
    )


years = (X["date"] - X["date"].min()).dt.days / 365.25
rate = 2e-4 * np.exp(0.1 * np.cos(2 * np.pi * years) + 0.01 * years + rng.normal(0, 0.015, len(X)))
waves = wave("2020-04-13", 16, [0.9, 0.3, 0.5]) + wave("2020-12-07", 35, [0.4, 0.7, 0.6])
extra = rng.poisson(X["people"] * rate * (waves + wave("2018-07-30", 5, [0, 0, 0.4])))
deaths = pd.Series(rng.poisson(X["people"] * rate) + extra, name="deaths")

# %%
# When the dates are not known
# ----------------------------
# The model sees only regions, populations, dates and deaths.
model = LogSumExpGPRegressor(likelihood="poisson", exposure="people").fit(X, deaths)
print(pd.DataFrame(model.find_events()).round({"excess": 0, "low": 0, "high": 0}))
EventDisplay.from_estimator(model, X, deaths)

# %%
# A total between two dates, over all regions:
window = X["date"] >= "2020-03-01"
print(model.excess(X[window], deaths[window]).round(), "; the truth is", extra[window].sum())

# %%
# When they are known
# -------------------
# Fit the rows before the pandemic, and compare the later ones with the forecast. A deficit would
# show as a falling line.
before = LogSumExpGPRegressor(likelihood="poisson", exposure="people")
before.fit(X[~window], deaths[~window])
print(before.excess(X[window], deaths[window]).round())
ExcessDisplay.from_estimator(before, X[window], deaths[window])
plt.show()
