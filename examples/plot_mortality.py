"""
Daily deaths, split into components
===================================

Deaths in Milan follow the seasons, with bursts on top. With a Poisson likelihood, a log-sum-exp
model writes the expected count as a sum of causes that it finds itself, as Neal (2005) did for
Toronto. The data are by Vigotti et al. (1996).
"""

import matplotlib.pyplot as plt
import pandas as pd

from skgprn import LogSumExpGPRegressor
from skgprn.datasets import fetch_milan_mortality
from skgprn.plot import ComponentDisplay, PredictionDisplay

days = fetch_milan_mortality().frame.query("'1982-01-01' <= date < '1984-01-01'")
X, deaths = days[["date"]], days["death"]

model = LogSumExpGPRegressor(likelihood="poisson").fit(X, deaths)
print(pd.DataFrame(model.find_events()))

# %%
# The date column gives the first component a trend and calendar cycles. The second takes the
# events. The model never saw the temperature, which is drawn below for comparison.
_, axes = plt.subplots(
    3, figsize=(9, 8), height_ratios=[2, 2, 1], sharex=True, layout="constrained"
)
PredictionDisplay.from_estimator(model, X, deaths, levels=0.9, ax=axes[0], lw=1)
ComponentDisplay.from_estimator(model, X, ax=axes[1])
axes[2].plot(days["date"], days["mean_temp"], color="C3", lw=1)
axes[2].set(xlabel="date", ylabel="temperature (°C)")
plt.show()
