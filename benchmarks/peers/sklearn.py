"""scikit-learn's GP, set up as its guide advises: scaled data, one length scale per input."""

import warnings

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler


def pipeline(n_features, **options):
    kernel = ConstantKernel() * RBF(np.full(n_features, n_features**0.5)) + WhiteKernel(0.1)
    model = GaussianProcessRegressor(kernel, normalize_y=True, **options)
    return make_pipeline(StandardScaler(), model)


def fit(X, y, **options):
    # It warns whenever it switches an input off.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return pipeline(X.shape[1], **options).fit(X, y)


def independent_mean_and_std(X, Y, X_test):
    """Fit each output on its own; return two arrays of shape (rows, outputs)."""
    return np.stack([fit(X, y).predict(X_test, return_std=True) for y in Y.T], axis=-1)
