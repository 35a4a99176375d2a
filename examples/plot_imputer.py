"""
Filling gaps, once and many times
=================================

A quarter of the inputs are hidden in the diabetes data of Efron, Hastie, Johnstone and Tibshirani
(2004), which come with scikit-learn. The frame has whole numbers, measurements and a label.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy.stats import linregress
from sklearn.datasets import load_diabetes
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.preprocessing import StandardScaler

from skgprn import GaussianImputer, pool

complete, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
complete = complete.astype({"age": "Int64"}).assign(sex=complete["sex"].map({1: "A", 2: "B"}))
X = complete.mask(np.random.default_rng(0).random(complete.shape) < 0.25)

# %%
# A raw frame in and out
# ----------------------
# Every column comes back in its own dtype. A label's fill is its most probable value.
imputer = GaussianImputer().fit(X)
filled = imputer.transform(X)
print(X.iloc[:4, :6], filled.iloc[:4, :6].round(1), sep="\n")

unknown = X["sex"].isna()
right = (filled["sex"] == complete["sex"])[unknown].mean()
claimed = imputer.transform_proba(X[unknown], "sex").max(axis=1).mean()
print(f"{right:.0%} of the hidden labels are right; the imputer expected {claimed:.0%}")

# %%
# Beside scikit-learn's imputers
# ------------------------------
# They take the numbers only. Each panel shows the fills against the hidden values.
numbers = complete.columns.drop("sex")
scaler = StandardScaler().fit(complete[numbers])
truth, hidden = scaler.transform(complete[numbers]), X[numbers].isna().to_numpy()
fills = {
    type(peer).__name__: peer.fit_transform(scaler.transform(X[numbers]))
    for peer in (SimpleImputer(), KNNImputer())
}
fills["GaussianImputer"] = scaler.transform(filled[numbers])

_, axes = plt.subplots(1, 3, figsize=(10, 3.8), sharex=True, sharey=True, layout="constrained")
for ax, (name, table) in zip(axes, fills.items(), strict=True):
    error = np.sqrt(np.mean((table - truth)[hidden] ** 2))
    ax.plot(truth[hidden], table[hidden], ".", markersize=3)
    ax.axline((0, 0), slope=1, color="0.7", lw=0.8)
    ax.set(title=f"{name}\nRMSE {error:.2f}", xlabel="hidden value, standardised")
axes[0].set_ylabel("fill")

# %%
# Multiple imputation
# -------------------
# Conditional means have no scatter, so an analysis of one filled table overstates both the relation
# and its certainty. Drawn tables keep the scatter, and Rubin's rules add the spread between them.
# The imputer must see the outcome too, or the draws would weaken its relation to the inputs.


def slope_and_error(table):
    fit = linregress(table["bmi"], y)
    return fit.slope, fit.stderr


table = X.assign(progression=y)
imputer = GaussianImputer().fit(table)
drawn = imputer.sample(table, n_samples=30, random_state=0)
slopes, errors = np.transpose([slope_and_error(completed) for completed in drawn])
pooled = pool(slopes, errors**2)

results = {
    "nothing hidden": slope_and_error(complete),
    "one filled table": slope_and_error(imputer.transform(table)),
    f"{len(drawn)} drawn tables": (pooled.estimate, pooled.std_error),
}
_, ax = plt.subplots(figsize=(7, 2.5), layout="constrained")
for name, (slope, error) in results.items():
    print(f"{name:17} {slope:.1f} ± {error:.2f}")
    ax.errorbar(slope, name, xerr=1.96 * error, fmt="o", capsize=4)
ax.set_xlabel("slope of disease progression on body mass index, with its 95% interval")
ax.margins(y=0.3)
plt.show()
