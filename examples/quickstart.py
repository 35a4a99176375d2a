"""Predict six blood measurements at once, from a table with gaps in its inputs and outputs.

The data are the 442 diabetes patients of Efron, Hastie, Johnstone and Tibshirani (2004), which
come with scikit-learn.
"""

import numpy as np
from scipy.stats import norm
from sklearn.datasets import load_diabetes
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skgprn import GaussianImputer, GPRNRegressor

table = load_diabetes(scaled=False).data
X, truth = table[:, :4], table[:, 4:]  # age, sex, body mass index and blood pressure; the serum
names = ["cholesterol", "LDL", "HDL", "cholesterol / HDL", "log triglycerides", "glucose"]

rng = np.random.default_rng(0)
X[rng.random(X.shape) < 0.1] = np.nan
hidden = rng.random(truth.shape) < 0.25
Y = np.where(hidden, np.nan, truth)

# The network predicts each hidden value from the inputs and from the patient's other results.
network = make_pipeline(GaussianImputer(), GPRNRegressor()).fit(X, Y)
ours = np.array(network.predict(X, return_std=True, given=Y))

# scikit-learn's GP has no correlations between outputs, so each output gets its own.
theirs = np.empty_like(ours)
for j, seen in enumerate(~hidden.T):
    gp = GaussianProcessRegressor(ConstantKernel() * RBF() + WhiteKernel(), normalize_y=True)
    single = make_pipeline(GaussianImputer(), StandardScaler(), gp).fit(X[seen], Y[seen, j])
    theirs[:, :, j] = single.predict(X, return_std=True)


def held_out(mean, std):
    """Return each output's RMSE on the hidden values, and the coverage of 90% intervals."""
    errors = np.abs(mean - truth)
    rmse = np.sqrt(np.mean(errors**2, axis=0, where=hidden))
    return rmse, np.mean(errors <= norm.ppf(0.95) * std, axis=0, where=hidden)


print(f"{hidden.sum()} of {hidden.size} measurements were hidden.\n")
print(f"{'':18}{'RMSE':>24}{'90% interval covers':>26}")
print(f"{'':18}{'GPRN':>10}{'sklearn GP':>14}{'GPRN':>12}{'sklearn GP':>14}")
for name, rmse, covered, gp_rmse, gp_covered in zip(
    names, *held_out(*ours), *held_out(*theirs), strict=True
):
    print(f"{name:18}{rmse:10.2f}{gp_rmse:14.2f}{covered:12.0%}{gp_covered:14.0%}")
