"""GPBoost: a Laplace approximation for counts, and Vecchia's for maps."""

import gpboost
import numpy as np
from scipy.special import logsumexp
from scipy.stats import poisson


def _calendar(dates):
    days = ((dates - dates.min()).dt.days).to_numpy(float)
    angles = 2 * np.pi * days[:, None] / 365.25 * [1, 2, 3]
    weekdays = np.eye(7)[dates.dt.weekday]
    weekdays[:, 0] = 1  # the intercept
    return days[:, None], np.column_stack(
        [weekdays, days / days.max(), np.sin(angles), np.cos(angles)]
    )


def count_log_mass(dates, counts, train, test):
    """Fit a calendar GLM plus an Ornstein-Uhlenbeck process; return the test days' log mass."""
    days, design = _calendar(dates)
    # In time order, one neighbour is exact for this kernel.
    model = gpboost.GPModel(
        gp_coords=days[train], cov_function="exponential", likelihood="poisson",
        gp_approx="vecchia", num_neighbors=1, vecchia_ordering="none",
        matrix_inversion_method="cholesky",
    )  # fmt: skip
    model.fit(y=counts[train], X=design[train])
    model.set_prediction_data(num_neighbors_pred=20)
    latent = model.predict(
        gp_coords_pred=days[test], X_pred=design[test], predict_var=True, predict_response=False
    )
    nodes, weights = np.polynomial.hermite_e.hermegauss(150)
    rates = np.exp(latent["mu"][:, None] + np.sqrt(latent["var"])[:, None] * nodes)
    return logsumexp(poisson.logpmf(counts[test, None], rates), b=weights / weights.sum(), axis=1)


def map_mean_and_std(X, y, X_test):
    """Fit a linear trend plus an exponential kernel, with 20 neighbours."""

    def trend(sites):
        return np.column_stack([np.ones(len(sites)), (sites - X.mean(axis=0)) / X.std(axis=0)])

    model = gpboost.GPModel(
        gp_coords=X, cov_function="exponential", gp_approx="vecchia", num_neighbors=20
    )
    model.fit(y=y, X=trend(X))
    predicted = model.predict(gp_coords_pred=X_test, X_pred=trend(X_test), predict_var=True)
    return predicted["mu"], np.sqrt(predicted["var"])


def map_sampler(X, y, grid, count):
    """Fit a Matérn-3/2 kernel; return a function that draws new values on the grid."""
    model = gpboost.GPModel(
        gp_coords=X, cov_function="matern", cov_fct_shape=1.5, gp_approx="vecchia"
    )
    model.fit(y=y)
    model.set_prediction_data(vecchia_pred_type="order_obs_first_cond_all")
    return lambda: model.predict(
        gp_coords_pred=grid, predict_response=True, sample_posterior=True, num_post_samples=count
    )["posterior_samples"]
