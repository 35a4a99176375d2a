"""
Heavy metals in the Swiss Jura
==============================

Cadmium is known at 259 sites and wanted at 100 more, where nickel and zinc were measured. The
survey is by Atteia, Dubois and Webster (1994), and the task by Goovaerts (1997).
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from skgprn import GPRegressor, GPRNRegressor
from skgprn.datasets import fetch_jura
from skgprn.kernels import RBF
from skgprn.plot import CorrelationDisplay

jura = fetch_jura()
X, held_out = jura.data[["Xloc", "Yloc"]], jura.validation
Y = jura.target[["Cd", "Ni", "Zn"]].copy()
Y.loc[held_out, "Cd"] = np.nan


def cadmium_error(model, given=None):
    """Return the mean absolute error of the predictive median at the held-out sites."""
    median = model.predict_quantiles(X, [0.5], given=given)[:, 0, 0]
    return np.abs(median - jura.target["Cd"])[held_out].mean()


# %%
# Borrowing from the other metals
# -------------------------------
# Concentrations are positive and skewed, so both models work on their logarithms.
model = GPRNRegressor(warp="log").fit(X, Y)
print(f"Independent GPs: {cadmium_error(GPRegressor(warp='log').fit(X, Y)):.3f} mg/kg")
print(f"Network:         {cadmium_error(model, given=Y):.3f} mg/kg")

# %%
# How many nodes?
# ---------------
# ``n_nodes="auto"`` chose by the bound on the evidence, ``elbo_``. Here it is beside fixed numbers
# of nodes. Wilson, Knowles and Ghahramani (2012) report two for their network.
networks = {q: GPRNRegressor(q, warp="log").fit(X, Y) for q in (1, 2, 3)} | {"auto": model}
for q, network in networks.items():
    print(
        f"n_nodes={q!s:5} nodes {network.n_nodes_}  bound {network.elbo_:.1f}  "
        f"error {cadmium_error(network, given=Y):.3f} mg/kg"
    )

# %%
# Where zinc and cadmium vary together
# ------------------------------------
# The default network lets its weights change only if that raises the bound. Giving a
# ``weight_kernel`` keeps them free, as in the published network.
free = GPRNRegressor(2, weight_kernel=RBF(), warp="log").fit(X, Y)
for name, network in {"default": model, "free weights": free}.items():
    print(f"{name:13} bound {network.elbo_:.1f}  {network.weight_kernel_}")

# %%
# The left map is the covariance of a new pair of measurements, in (mg/kg)², which grows with the
# concentrations even under constant weights. The right one is that of the signal in their
# logarithms, which changes through the weights alone. Dots are the sites.
east, north = np.meshgrid(*np.linspace(X.min(), X.max(), 50).T)
grid = pd.DataFrame({"Xloc": east.ravel(), "Yloc": north.ravel()})

_, axes = plt.subplots(1, 2, figsize=(10, 4.2), layout="constrained")
maps = [("default", model, "predictive"), ("two nodes, free weights", free, "signal")]
for ax, (title, network, part) in zip(axes, maps, strict=True):
    CorrelationDisplay.from_estimator(
        network, grid, outputs=["Zn", "Cd"], part=part, covariance=True, ax=ax
    )
    ax.plot(X["Xloc"], X["Yloc"], "w.", markersize=2)
    ax.set(title=title, aspect="equal")
plt.show()
