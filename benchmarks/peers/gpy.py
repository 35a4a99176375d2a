"""GPy's exact and warped GPs, with an RBF kernel and one length scale per input."""

import GPy
import numpy as np


def _kernel(X):
    return GPy.kern.RBF(X.shape[1], ARD=True, lengthscale=X.shape[1] ** 0.5)


def evidence_and_gradient(X, y):
    """Return a call that evaluates both."""
    model = GPy.models.GPRegression(X, y[:, None], _kernel(X))

    def evaluate():  # setting the values clears GPy's cached Gram matrix, as an optimiser step does
        model.optimizer_array = model.optimizer_array + 1e-9

    return evaluate


def fit(X, y, warp=False):
    """Fit on standardised data, and return the log density of new rows in the units of y."""
    centre, spread = X.mean(axis=0), np.where(X.std(axis=0) > 0, X.std(axis=0), 1)

    def standardise(inputs, targets):
        return (inputs - centre) / spread, (targets[:, None] - y.mean()) / y.std()

    if warp:
        model = GPy.models.WarpedGP(*standardise(X, y), _kernel(X), warping_terms=3)
    else:
        model = GPy.models.GPRegression(*standardise(X, y), _kernel(X))
    model.optimize(max_iters=150)
    return lambda *rows: model.log_predictive_density(*standardise(*rows))[:, 0] - np.log(y.std())
