"""
A warped GP for a skewed output
===============================

This output is positive, and its noise grows with its size. A plain GP gives it a symmetric band of
one width, which reaches below zero. A warped GP learns a transformation under which the noise is
Gaussian, and answers in the original units.
"""

import matplotlib.pyplot as plt
import numpy as np

from skgprn import GPRegressor
from skgprn.metrics import log_density_scorer
from skgprn.plot import CalibrationDisplay, PredictionDisplay

rng = np.random.default_rng(0)
X = rng.uniform(0, 10, (1200, 1))
y = np.exp(1.2 * np.sin(X[:, 0]) + rng.normal(0, 0.35, len(X)))
X_train, y_train, X_test, y_test = X[:200], y[:200], X[200:], y[200:]

models = {warp: GPRegressor(warp=warp).fit(X_train, y_train) for warp in (None, "boxcox", "tanh")}

# %%
# The titles give the log density of held-out values; higher is better.
grid = np.linspace(0, 10, 200)[:, None]
_, axes = plt.subplots(3, figsize=(8, 8), sharey=True, layout="constrained")
for ax, (warp, model) in zip(axes, models.items(), strict=True):
    PredictionDisplay.from_estimator(model, X_train, y_train, grid=grid, ax=ax)
    density = log_density_scorer(model, X_test, y_test)
    ax.set_title(f"warp={warp!r}: {density:.2f}", loc="right", fontsize="medium")

# %%
# Calibration, and the learned warps
# ----------------------------------
# The true warp is the logarithm, which is a straight line on the right.
_, (left, right) = plt.subplots(1, 2, figsize=(9, 4), layout="constrained")
values = np.geomspace(y_train.min(), y_train.max(), 200)
for k, (warp, model) in enumerate(models.items()):
    CalibrationDisplay.from_estimator(model, X_test, y_test, name=str(warp), ax=left)
    if warp is not None:
        right.semilogx(values, model.warp_.transform(values), color=f"C{k}")
right.set(xlabel="y", ylabel="warped y")
plt.show()
