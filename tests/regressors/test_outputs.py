"""Flags, ratings, counts and piles, tails and codes: each against an oracle, and all together."""

import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

from skgprn import GPRegressor
from skgprn._parameters import Parameters
from skgprn._search.outliers import find_codes
from skgprn.kernels import RBF, Constant, Linear, White
from skgprn.likelihoods import Contaminated, Gaussian, Support
from skgprn.warps import Asinh
from tests.models import SHORT, short_chains

KINDS = {
    "flag": lambda z: 1.0 * (z > 0.8),
    "rating": lambda z: np.clip(np.round(z + 3), 1, 5),
    "half steps": lambda z: np.round(2 * z) / 2,
    "count": lambda z: np.floor(np.exp(z + 1)),
    "dry days": lambda z: 5 * np.maximum(z, 0) ** 1.5,
    "share": lambda z: np.minimum(90 + 8 * z, 100),
}
LEVELS = np.array([0.1, 0.5, 0.9])


def table(kind, n=150, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1, 1, (n, 2))
    return X, KINDS[kind](1.5 * X[:, 0] + np.sin(2 * X[:, 1]) / 2 + rng.normal(0, 0.6, n))


@pytest.mark.parametrize(
    ("kind", "support"),
    [
        ("flag", Support(1, 0, 0, 1)),
        ("rating", Support(1, 0, 1, 5)),
        ("share", Support(0, 0, -np.inf, 100)),
    ],
)
def test_a_line_gives_probit_ordinal_and_tobit_regression(kind, support):
    (X, y), new = table(kind, 500), np.array([[-0.5, 0.2], [0.6, 0.9]])
    low, high = support.intervals(y)
    scale = y.std()

    def log_mass(rows, low, high, v):
        normal = stats.norm(y.mean() + scale * (v[0] + rows @ v[1:3]), scale * np.exp(v[3]))
        mass = np.log(normal.cdf(high) - normal.cdf(low) + 1e-300)
        return np.where(low == high, normal.logpdf(low), mass)

    best = optimize.minimize(lambda v: -log_mass(X, low, high, v).sum(), [0, 1, 0, 0]).x
    model = GPRegressor(Linear(1.0), likelihood=Gaussian(support)).fit(X, y)
    for value in y.max(), np.median(y):
        expected = log_mass(new, *support.intervals(np.full(2, value)), best)
        assert_allclose(np.exp(model.log_density(new, [value] * 2)), np.exp(expected), atol=0.015)


def test_the_evidence_and_the_probability_of_a_flag_are_those_of_quadrature():
    y, kernel = (
        np.arange(12) % 4 == 0,
        Constant(1.0, fixed="amplitude") + White(0.7, fixed="amplitude"),
    )
    X, f = np.arange(12.0)[:, None], np.linspace(-8, 8, 4001)
    model = GPRegressor(kernel, likelihood=Gaussian(Support(1, 0, 0, 1))).fit(X, y)
    gp = model._groups[0][1]
    level = y.mean() + y.std() * gp.model.latent_means(gp.x)
    chance = stats.norm.sf(0.5, f, 0.7)
    joint = stats.norm.pdf(f, level) * chance**3 * (1 - chance) ** 9
    assert_allclose(model.log_marginal_likelihood_, np.log(np.trapezoid(joint, f)), atol=0.01)
    assert_allclose(model.predict(X[:1]), np.average(chance, weights=joint), atol=0.002)


@pytest.mark.parametrize("kind", KINDS)
def test_means_quantiles_densities_and_draws_describe_one_distribution(kind):
    X, y = table(kind)
    model, new = GPRegressor().fit(X, y), np.array([[-0.6, 0.0], [0.7, 0.5]])
    support, draws = model.likelihood_.support, model.sample_y(new, 30_000, random_state=0)
    mean, std = model.predict(new, return_std=True)
    quantiles = model.predict_quantiles(new, LEVELS)
    assert str(support) in model.summary()
    for values in draws, quantiles, y:
        assert_array_equal(support.nearest(values), values)
    assert_allclose(draws.mean(axis=1), mean, atol=0.03 * std.max())
    assert_allclose(draws.std(axis=1), std, rtol=0.05, atol=0.01 * std.max())
    assert ((draws[:, None] <= quantiles[:, :, None]).mean(axis=2) > LEVELS - 0.01).all()
    assert ((draws[:, None] < quantiles[:, :, None]).mean(axis=2) < LEVELS + 0.01).all()
    tied = stats.mode(y).mode
    chance = np.exp(model.log_density(new, [tied] * 2)) * (support.step or 1)
    assert_allclose(chance, (draws == tied).mean(axis=1), atol=0.01)
    assert -50 < model.log_density(new[:1], [y.max() + 0.3 * y.std()])[0] < -1


@pytest.mark.parametrize("kind", ["flag", "count", "dry days"])
def test_without_noise_it_is_the_expected_output(kind):
    X, y = table(kind)
    model, new = GPRegressor().fit(X, y), np.array([[0.3, 0.0]])
    mean, std = model.predict(new, return_std=True, noise=False)
    draws = model.sample_y(new, 10_000, random_state=0, noise=False)[0]
    assert_allclose([model.predict(new)[0], draws.mean()], mean[0], rtol=0.01)
    assert_allclose(draws.std(), std, rtol=0.05)
    found = model.predict_quantiles(new, LEVELS, noise=False)[0]
    assert_allclose(found, np.quantile(draws, LEVELS), rtol=0.02)
    step = np.diff(model.predict(new + [[-0.01, 0], [0.01, 0]])) / 0.02
    assert_allclose(model.predict_gradient(new)[0, 0], step, rtol=0.01)


@pytest.mark.parametrize("kind", ["rating", "count"])
def test_what_was_found_can_be_passed_back(kind):
    X, y = table(kind)
    model = GPRegressor().fit(X, y)
    found = {"likelihood": model.likelihood_, "warp": model.warp_, "optimize": False}
    again = GPRegressor(model.kernel_, **found).fit(X, y)
    assert_allclose(again.log_marginal_likelihood_, model.log_marginal_likelihood_, atol=0.3)
    assert_allclose(again.predict_parts(X), model.predict_parts(X), atol=0.05)


def test_an_output_with_known_errors_has_no_support():
    X, y = table("rating", 60)
    assert GPRegressor().fit(X, y, y_err=0.2).likelihood_.support is None


def test_a_shifted_logarithm_is_learned():
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(300, 1))
    model = GPRegressor(RBF(), warp="asinh").fit(X, np.exp(rng.normal(3 * X[:, 0], 0.4)) - 7)
    assert abs(model.warp_.centre + 7) < 0.3


@pytest.mark.parametrize("settings", [{"centre": 1.0}, {"centre": 0, "width": 0}, {"stretch": -1}])
def test_a_bad_shifted_logarithm_is_named(settings):
    with pytest.raises(ValueError, match="of Asinh"):
        GPRegressor(warp=Asinh(**settings)).fit(*table("count", 20))


def test_a_tail_to_one_side_counts_in_full():
    rng = np.random.default_rng(1)
    X = rng.uniform(size=(300, 1))
    y = (
        np.sin(6 * X[:, 0])
        + rng.normal(0, 0.1, 300)
        - (rng.random(300) < 0.1) * rng.gamma(4, 1, 300)
    )
    model = GPRegressor().fit(X, y)
    mean, std = model.predict(X, return_std=True)
    assert isinstance(model.likelihood_, Contaminated)
    assert_allclose([mean.mean(), std.mean()], [y.mean(), np.std(y - mean)], atol=0.06)
    assert np.std(model.predict(X, noise=False) - np.sin(6 * X[:, 0])) < 0.03


def test_a_run_of_one_code_is_set_aside_but_not_a_value_that_a_label_explains():
    rng, rows = np.random.default_rng(0), abs(np.arange(200) - 90) < 6
    X = pd.DataFrame({"t": np.arange(200.0)})
    y = np.where(rows, 5000, np.sin(X.t / 9) + rng.normal(0, 0.1, 200))
    with pytest.warns(match="5000 in 11 rows"):
        assert np.abs(GPRegressor().fit(X, y).predict(X)).max() < 1.5
    order = rng.permutation(200)
    X, y = X.assign(fee=pd.Categorical(rows[order])), np.where(rows[order], 5000, y.clip(max=1))
    assert_allclose(GPRegressor().fit(X, y).predict(X)[rows[order]], 5000, rtol=0.02)


@pytest.mark.parametrize("seed", [2, 3])
def test_rare_counts_keep_their_mean(seed):
    rng, X = np.random.default_rng(seed), pd.DataFrame({"day": pd.date_range("2019", periods=365)})
    y = (rng.random(365) < 0.1) * (1 + rng.poisson(6, 365))
    model = GPRegressor(likelihood="poisson").fit(X, y)
    assert model.likelihood_.values_["size"] < 0.2  # and no rough term stands in for it
    assert_allclose(model.predict(X).mean(), y.mean(), 0.15)


def test_a_power_of_skewed_columns_is_followed_beyond_them():
    rng = np.random.default_rng(0)
    X, far = rng.lognormal(0, 1.3, (100, 2)), np.array([[150.0, 2.0]])
    model = GPRegressor().fit(X, np.sqrt(X[:, 0]) * X[:, 1] ** 0.3 * rng.lognormal(0, 0.2, 100))
    low, high = model.predict_quantiles(far, [0.05, 0.95])[0]
    assert low < np.sqrt(150) * 2**0.3 < high < 4 * low


NUDGES = {
    "zero": lambda y, row: 0,
    "code": lambda y, row: -9999,
    "typo": lambda y, row: 100 * y[row],
    "fraction": lambda y, row: y[row] + 0.21,
    "gap": lambda y, row: np.nan,
}


@pytest.mark.parametrize("kind", ["rating", "count", "share"])
@settings(max_examples=3)
@given(
    seed=st.integers(0, 50),
    pair=st.lists(st.sampled_from([*NUDGES, "censored"]), min_size=2, max_size=2),
)
def test_no_two_cells_decide_the_model(kind, seed, pair):
    X, y = table(kind, 520, seed)
    nudged, censored = y[:120].copy(), np.zeros(120)
    for row, name in enumerate(pair):
        censored[row] = name == "censored"
        nudged[row] = NUDGES[name](y, row) if name in NUDGES else y[row]

    def loss(values, **more):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Set aside")
            model = GPRegressor().fit(X[:120], values, **more)
        miss = y[120:, None] - model.predict_quantiles(X[120:], LEVELS)
        return np.maximum(LEVELS * miss, (LEVELS - 1) * miss).mean()

    assert loss(nudged, censored=censored) < 1.12 * loss(y[:120])


@pytest.mark.parametrize(("size", "kind"), [(2.5, "Gaussian"), (30, "Contaminated")])
def test_only_wild_values_get_a_tail(size, kind):
    rng, X = np.random.default_rng(0), np.arange(7000.0)[:, None]
    noise = rng.normal(size=7000) * np.where(rng.random(7000) < 0.1, size, 1)
    model = GPRegressor(warp=None).fit(X, 5 * np.sin(X[:, 0] / 300) + noise)
    assert type(model.likelihood_).__name__ == kind


@pytest.mark.parametrize("unit", [1, 1e4])
def test_a_row_that_breaks_a_relation_gets_a_bounded_and_wide_prediction(unit):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 1)) + rng.normal(0, 0.1, (200, 2))
    y = np.exp(3 * (X[:, 1] - X[:, 0]) + 0.3 * X[:, 0] + rng.normal(0, 0.1, 200))
    model = GPRegressor().fit(X * [1, unit], y)
    low, middle, high = model.predict_quantiles([[-1, 2 * unit]], [0.05, 0.5, 0.95])[0]
    assert middle < 3 * y.max() and low < np.median(y) and high > 2 * middle


@pytest.mark.parametrize(("offset", "is_shifted"), [(0, False), (6, True)])
def test_a_tail_moves_the_mean_only_if_it_lies_to_one_side(offset, is_shifted):
    rng, X = np.random.default_rng(2), np.linspace(0, 9, 300)[:, None]
    spikes = (rng.random(300) < 0.06) * rng.normal(offset, 3, 300)
    model = GPRegressor(warp=None).fit(X, rng.normal(np.sin(X[:, 0]) + spikes, 0.1))
    assert (model.likelihood_.values_["error_shift"] != 0) == is_shifted
    excess = np.mean(model.predict(X) - np.sin(X[:, 0]))
    assert_allclose(excess, is_shifted * spikes.mean(), atol=0.04)


@pytest.mark.parametrize(("difference", "n_codes"), [(1.0, 0), (100.0, 2)])
def test_replicates_are_codes_only_if_they_differ_more_than_other_rows(difference, n_codes):
    X, y = np.arange(60.0)[:, None], np.random.default_rng(0).normal(size=60)
    X[1], y[:2] = 1e-6, [-difference / 2, difference / 2]
    kernel = RBF(0.1, amplitude=1.0) + White(0.001)
    gp = GPRegressor(kernel, optimize=False).fit(X, y)._groups[0][1]
    assert len(find_codes(gp.model, gp.x, gp.components[0].solver)) == n_codes


def test_a_power_law_is_predicted_nearly_as_by_a_regression_on_logarithms():
    rng = np.random.default_rng(1)
    X = rng.lognormal([0, 9], [2.0, 1.2], (450, 2))
    f = X[:, 0] ** 0.3 * X[:, 1] ** -0.5
    model = GPRegressor().fit(X[:150], (f * rng.lognormal(0, 0.2, 450))[:150])
    assert np.std(np.log(model.predict_quantiles(X[150:], [0.5])[:, 0] / f[150:])) < 0.05


@short_chains
def test_whole_numbers_with_no_bound_can_be_sampled():
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(60, 1))
    model = GPRegressor(inference="mcmc", **SHORT).fit(X, np.round(rng.normal(6 * X[:, 0] + 9, 1)))
    assert model.likelihood_.support == Support(step=1)
    assert_allclose(model.predict([[0.2], [0.8]]), [10.2, 13.8], atol=0.6)


@pytest.mark.parametrize("low", [-5.0, 420.0])
@pytest.mark.parametrize("theta", [4.0, 7.0, 50.0])
def test_a_nearly_straight_asinh_keeps_the_digits_of_a_rounding_step(low, theta):
    y, warp = low + np.linspace(0, 75, 7501), Asinh()
    warp._bind(y, Parameters())
    curve, slope = warp._curve(np.array([theta]), y)
    assert_allclose(np.diff(curve), 0.01 * (slope[1:] + slope[:-1]) / 2, rtol=1e-5)
