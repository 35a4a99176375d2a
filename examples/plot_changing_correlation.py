"""
Noise and correlation that change
=================================

The noise of two outputs grows and shrinks along the input, and its correlation turns from positive
to negative and back. A network learns both, since its weights are functions of the input.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from skgprn import GPRegressor, GPRNRegressor
from skgprn.metrics import log_density_scorer
from skgprn.plot import CorrelationDisplay, NetworkDisplay, PredictionDisplay

rng = np.random.default_rng(0)


def true_correlation(x):
    return 0.9 * np.cos(0.6 * x)


def simulate(n_rows):
    x = rng.uniform(0, 10, n_rows)
    shared, own = rng.normal(size=(2, n_rows))
    correlation = true_correlation(x)
    a = np.sin(x) + (0.1 + 0.06 * x) * shared
    b = np.cos(1.5 * x) + 0.4 * (correlation * shared + np.sqrt(1 - correlation**2) * own)
    return pd.DataFrame({"x": x}), pd.DataFrame({"a": a, "b": b})


X, Y = simulate(400)
model = GPRNRegressor().fit(X, Y)

# %%
# The band of ``a`` widens with its noise, and the correlation follows the true one.
grid = pd.DataFrame({"x": np.linspace(0, 10, 200)})
_, axes = plt.subplots(1, 3, figsize=(11, 2.8), layout="constrained")
PredictionDisplay.from_estimator(model, X, Y, grid=grid, levels=0.9, ax=axes[:2])
CorrelationDisplay.from_estimator(model, grid, ax=axes[2], label="fitted")
axes[2].plot(grid["x"], true_correlation(grid["x"]), "k--", lw=1, label="true")
axes[2].legend(frameon=False)

# %%
# Inside the network
# ------------------
# The weights pass on each node's noise as well as its signal. Where a node's weights on the two
# outputs have opposite signs, it pulls their correlation down. A node with no share of the
# signal carries noise alone.
NetworkDisplay.from_estimator(model, grid)

# %%
# Beside independent GPs
# ----------------------
# The log density of new rows rewards the right spread and correlation; higher is better.
X_new, Y_new = simulate(1000)
for candidate in (model, GPRegressor().fit(X, Y)):
    print(f"{type(candidate).__name__}: {log_density_scorer(candidate, X_new, Y_new):.2f}")
plt.show()
