"""GPAR (Requeima et al. 2019)."""

import io
from contextlib import redirect_stdout

import numpy as np
from gpar import GPARRegressor, log_transform


def fill_last_output(X, Y, rows):
    """Predict Y's last column at `rows`, with the settings that the authors chose for Jura."""
    model = GPARRegressor(
        scale=10.0, noise=0.1, linear=False, nonlinear=True, nonlinear_scale=1.0,
        replace=True, transform_y=log_transform,
    )  # fmt: skip
    with redirect_stdout(io.StringIO()):  # it counts every sample aloud
        model.fit(X, Y, fix=False)
        return np.asarray(model.predict(X[rows], num_samples=200, latent=True))[:, -1]
