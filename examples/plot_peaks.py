"""
Sharp peaks on a smooth curve
=============================

The test problem of Neal (2005) is smooth but for two groups of peaks. A plain GP has one length
scale, so to reach the peaks it must follow the noise everywhere else. A log-sum-exp model gives the
peaks a component of their own.
"""

import matplotlib.pyplot as plt
import numpy as np

from skgprn import GPRegressor, LogSumExpGPRegressor
from skgprn.datasets import make_peaks
from skgprn.plot import ComponentDisplay, PredictionDisplay, TraceDisplay

X, y = make_peaks(random_state=0)
grid, truth = make_peaks(601, noise=0)

plain = GPRegressor().fit(X, y)
model = LogSumExpGPRegressor().fit(X, y)

# %%
# The bands are for the noise-free function, which is dashed.
_, axes = plt.subplots(2, figsize=(8, 6.5), sharey=True, layout="constrained")
for ax, fitted in zip(axes, [plain, model], strict=True):
    PredictionDisplay.from_estimator(fitted, X, y, grid=grid, levels=0.9, noise=False, ax=ax)
    ax.plot(grid, truth, "--", color="C3", lw=1)
    rmse = np.sqrt(np.mean((fitted.predict(grid) - truth) ** 2))
    ax.set_title(f"{type(fitted).__name__}: RMSE {rmse:.3f}", loc="right", fontsize="medium")

# %%
# The components
# --------------
# The prediction follows whichever component is on top. The data say little about the other.
ComponentDisplay.from_estimator(model, X, y, grid=grid)

# %%
# The chains
# ----------
# The same model can be sampled, as a check on the default fit.
sampled = LogSumExpGPRegressor(inference="mcmc", random_state=0).fit(X, y)
print(sampled.diagnostics_)
TraceDisplay.from_estimator(sampled)
plt.show()
