"""
Choosing a model by log density
===============================

R² judges the mean alone. The log density also judges the spread and the correlations, so it can
tell apart models whose means are alike. Both scorers here skip the cells that were not measured.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.model_selection import GridSearchCV

from skgprn import GPRNRegressor
from skgprn.datasets import make_gprn
from skgprn.kernels import Constant
from skgprn.metrics import log_density_scorer, r2_scorer

X, Y = make_gprn(
    150, n_outputs=5, n_nodes=2, weight_length_scale=np.inf, node_noise=0.4, random_state=0
)
Y[np.random.default_rng(0).random(Y.shape) < 0.2] = np.nan

n_nodes = [1, 2, 3]
scoring = {"log density": log_density_scorer, "R²": r2_scorer}
search = GridSearchCV(
    GPRNRegressor(weight_kernel=Constant()),
    {"n_nodes": n_nodes},
    scoring=scoring,
    refit="log density",
    cv=3,
).fit(X, Y)
print(search.best_params_)

# %%
# The data were drawn from two nodes. Each grey line is one fold.
_, axes = plt.subplots(1, 2, figsize=(8, 3.2), layout="constrained")
for ax, name in zip(axes, scoring, strict=True):
    for fold in range(search.n_splits_):
        ax.plot(n_nodes, search.cv_results_[f"split{fold}_test_{name}"], color="0.8")
    ax.plot(n_nodes, search.cv_results_[f"mean_test_{name}"], "o-")
    ax.set(xlabel="n_nodes", ylabel=f"held-out {name}", xticks=n_nodes)
plt.show()
