"""
Weekly alarms
=============

Five years of simulated cases hold an old outbreak, a laboratory that shut for three weeks, and a
backlog after each Christmas. The model is fitted to those years, and watches the next half year.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from skgprn import LogSumExpGPRegressor
from skgprn.plot import EventDisplay

X = pd.DataFrame({"date": pd.date_range("2018-01-01", periods=287, freq="7D")})
week, rng = np.arange(len(X)), np.random.default_rng(0)
day = X["date"].dt.day_of_year
rate = 200 * np.exp(0.3 * np.sin(2 * np.pi * (day - 120) / 365) + rng.normal(0, 0.03, len(X)))
rate *= np.select([day > 357, day < 9], [0.5, 1.6], 1) * np.where(abs(week - 180) < 2, 0.3, 1)
rate += sum(
    size * np.exp(-0.5 * ((week - peak) / 2) ** 2) for peak, size in [(90, 250), (280, 150)]
)
cases = pd.Series(rng.poisson(rate), name="cases")

past = week < 261
model = LogSumExpGPRegressor(likelihood="poisson").fit(X[past], cases[past])
alarms = ~past & (model.exceedance(X, cases) < 0.01)
print(X[alarms].assign(cases=cases))

# %%
# The band holds 98% of what was expected, so its upper edge is the alarm limit.
display = EventDisplay.from_estimator(model, X, cases, level=0.98)
display.axes_[0].plot(X["date"][alarms], cases[alarms], "^", color="C3")
plt.show()
