"""
Filling gaps, once and many times
=================================

A quarter of the inputs are hidden in the diabetes data of Efron, Hastie, Johnstone and Tibshirani
(2004), which come with scikit-learn.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy.stats import linregress
from sklearn.datasets import load_diabetes
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline

from skgprn import GaussianImputer

complete, y = load_diabetes(return_X_y=True)
hidden = np.random.default_rng(0).random(complete.shape) < 0.25
X = np.where(hidden, np.nan, complete)

# %%
# In a pipeline
# -------------
# Only the name of the imputer changes. Each panel shows its fills against the hidden values.
_, axes = plt.subplots(1, 3, figsize=(10, 3.8), sharex=True, sharey=True, layout="constrained")
for ax, imputer in zip(axes, [SimpleImputer(), KNNImputer(), GaussianImputer()], strict=True):
    r2 = cross_val_score(make_pipeline(imputer, RidgeCV()), X, y).mean()
    fills = imputer.fit_transform(X)[hidden]
    error = np.sqrt(np.mean((fills - complete[hidden]) ** 2)) / complete.std()
    ax.plot(complete[hidden], fills, ".", markersize=3)
    ax.axline((0, 0), slope=1, color="0.7", lw=0.8)
    ax.set_title(f"{type(imputer).__name__}\nRMSE / std {error:.2f}\npipeline R² {r2:.3f}")
    ax.set_xlabel("hidden value")
axes[0].set_ylabel("fill")

# %%
# Multiple imputation
# -------------------
# Conditional means have no scatter, so an analysis of one filled table overstates both the relation
# and its certainty. Drawn tables keep the scatter, and Rubin's rules add the spread between them.
# The imputer must see the outcome too, or the draws would weaken its relation to the inputs.
BMI = 2


def slope_and_error(table):
    fit = linregress(table[:, BMI], table[:, -1])
    return fit.slope, fit.stderr


table = np.column_stack([X, y])
imputer = GaussianImputer().fit(table)
drawn = imputer.sample(table, n_samples=30, random_state=0)
slopes, errors = np.transpose([slope_and_error(completed) for completed in drawn])
pooled_error = np.sqrt(np.mean(errors**2) + (1 + 1 / len(drawn)) * slopes.var(ddof=1))

results = {
    "nothing hidden": slope_and_error(np.column_stack([complete, y])),
    "one filled table": slope_and_error(imputer.transform(table)),
    f"{len(drawn)} drawn tables": (slopes.mean(), pooled_error),
}
_, ax = plt.subplots(figsize=(7, 2.5), layout="constrained")
for name, (slope, error) in results.items():
    print(f"{name:17} {slope:.0f} ± {error:.0f}")
    ax.errorbar(slope, name, xerr=1.96 * error, fmt="o", capsize=4)
ax.set_xlabel("slope of disease progression on body mass index, with its 95% interval")
ax.margins(y=0.3)
plt.show()
