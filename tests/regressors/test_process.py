import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm
from sklearn.base import clone
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk

from skgprn import GPRegressor, warps
from skgprn.kernels import RBF, Linear, LogNormal, Matern, Periodic, Spectrum, White
from tests.models import related_outputs, sine


@pytest.mark.parametrize(
    "kernel",
    [
        2.0 * sk.RBF([0.3, 0.8]),
        0.5 * sk.Matern(0.4, nu=0.5) + sk.Matern([0.4, 2.0], nu=2.5),
        sk.RationalQuadratic(0.5, 0.7) * sk.DotProduct(0.6) ** 2,
    ],
    ids=str,
)
def test_held_values_match_scikit_learn(kernel):
    (X, Y), new = related_outputs(), related_outputs(9, seed=1)[0]
    y, kernel = 30 * Y[:, 0] + 5, kernel + sk.WhiteKernel(0.3)
    ours = GPRegressor(kernel, optimize=False).fit(X, y)
    theirs = GaussianProcessRegressor(kernel, alpha=0, optimizer=None).fit(X, y - y.mean())
    mean, covariance = theirs.predict(new, return_cov=True)
    assert_allclose(
        ours.predict(new, return_std=True),
        (mean + y.mean(), covariance.diagonal() ** 0.5),
        atol=1e-8,
        rtol=0,
    )
    assert_allclose(ours.predict(new, return_cov=True)[1], covariance, atol=1e-8, rtol=0)
    assert_allclose(
        ours.log_marginal_likelihood_, theirs.log_marginal_likelihood_value_, rtol=1e-11
    )
    assert_allclose(ours.log_marginal_likelihood(), ours.log_marginal_likelihood_)


def test_optimum_is_as_good_as_scikit_learns():
    X, Y = related_outputs(80)
    kernel, y = 1.0 * sk.RBF([1.0, 1.0]) + sk.WhiteKernel(), Y[:, 1] - Y[:, 1].mean()
    best = GaussianProcessRegressor(kernel, n_restarts_optimizer=2, random_state=0).fit(X, y)
    assert (
        GPRegressor(kernel).fit(X, y).log_marginal_likelihood_
        > best.log_marginal_likelihood_value_ - 2e-3
    )


def test_fitted_kernel_reproduces_the_fit():
    X, y = sine()
    model = GPRegressor().fit(X, 40 * y)
    again = GPRegressor(model.kernel_, optimize=False).fit(X, 40 * y)
    main = model.predict_parts(X + 0.1).sum(axis=1) + 40 * y.mean()
    assert_allclose(again.predict(X + 0.1), main, rtol=1e-5)
    assert_allclose(again.log_marginal_likelihood_, model.log_marginal_likelihood_)
    assert_allclose(again.log_marginal_likelihood_, model.log_marginal_likelihood())


def test_a_start_in_the_wrong_units_is_no_flat_fit():
    X, y = sine()
    assert GPRegressor(sk.RBF(1.0)).fit(1e6 * X, 1e3 * y).score(1e6 * X + 500, 1e3 * y) > 0.95


def test_fast_wiggles_are_not_taken_for_noise():
    X, _ = sine(600)
    y = np.sin(250 * X[:, 0]) + np.random.default_rng(0).normal(0, 0.2, 600)
    assert GPRegressor().fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.75


def test_noise_is_not_taken_for_fast_wiggles():
    X, y = sine(300)[0], np.random.default_rng(0).normal(size=300)
    assert GPRegressor().fit(X, y).predict(X, return_std=True, noise=False)[1].max() < 0.3


def test_a_matrix_that_cannot_be_factored_is_named():
    with pytest.raises(ValueError, match="cannot be factored.*White"):
        GPRegressor(RBF(1.0, amplitude=1.0) + White(1e-12), optimize=False).fit(*sine())


def test_noise_free_data_are_interpolated():
    X, _ = sine(40)
    grid = np.linspace(0.1, 0.9, 50)[:, None]
    assert_allclose(
        GPRegressor().fit(X, np.sin(7 * X[:, 0])).predict(grid), np.sin(7 * grid[:, 0]), atol=1e-4
    )


@pytest.mark.parametrize(("nu", "allowed"), [(0.5, [0.5]), (np.inf, [2.5, np.inf])])
def test_smoothness_is_chosen(nu, allowed):
    X, rng = sine(300)[0], np.random.default_rng(0)
    y = rng.multivariate_normal(np.zeros(300), (Matern(0.1, nu=nu) + White(0.03))(X))
    assert GPRegressor(Matern(nu=None)).fit(X, y).kernel_.k1.nu in allowed


def test_priors_and_fixed_values_are_respected():
    kernel = RBF(LogNormal(3.0, 0.001), amplitude=7.0, fixed="amplitude")
    fitted = GPRegressor(kernel).fit(*sine()).kernel_.k1
    assert_allclose([fitted.length_scale, fitted.amplitude], [3.0, 7.0], rtol=1e-3)
    assert kernel.length_scale == LogNormal(3.0, 0.001)


def test_an_open_period_is_found():
    X = np.random.default_rng(0).uniform(0, 100, (120, 1))
    y = np.exp(np.sin(2 * np.pi * X[:, 0] / 8.3)) + np.random.default_rng(1).normal(0, 0.1, 120)
    assert_allclose(GPRegressor(Periodic()).fit(X, y).kernel_.k1.period, 8.3, rtol=2e-3)


def test_a_date_gets_calendar_cycles():
    days = np.arange(1200)
    truth = np.sin(2 * np.pi * days / 365.25) + 0.5 * (days % 7 == 5)
    frame = pd.DataFrame({"date": pd.Timestamp("2001-03-04") + pd.to_timedelta(days, "D")})
    model = GPRegressor().fit(
        frame[:1000], truth[:1000] + np.random.default_rng(0).normal(0, 0.2, 1000)
    )
    assert model.solver_ == "markov"
    assert np.abs(model.predict(frame[1000:]) - truth[1000:]).max() < 0.15


def test_sequences():
    rng = np.random.default_rng(0)
    dna = ["".join(rng.choice(list("ACGT"), 30)) for _ in range(150)]
    X, y = pd.DataFrame({"dna": dna}), np.array([text.count("GC") for text in dna], float)
    assert GPRegressor(Spectrum(2)).fit(X[:100], y[:100]).score(X[100:], y[100:]) > 0.85


@pytest.mark.parametrize("solver", ["dense", "markov"])
def test_leave_one_out_matches_refits(solver):
    X, y = sine(25)
    rows = np.random.default_rng(0).permutation(25)
    X, y, kernel = X[rows], y[rows], Matern(0.3, amplitude=1.0) + White(0.1)
    gappy = GPRegressor(kernel, optimize=False, solver=solver).fit(
        np.vstack([[0.5], X]), np.append(np.nan, y)
    )
    mean, std = gappy.predict_loo(return_std=True)
    assert np.isnan(mean[0])
    for i in range(25):
        others, gram = np.arange(25) != i, kernel(X)
        gain = np.linalg.solve(gram[np.ix_(others, others)], gram[others, i])
        assert_allclose(mean[i + 1], y.mean() + gain @ (y[others] - y.mean()))
        assert_allclose(std[i + 1] ** 2, gram[i, i] - gain @ gram[others, i])


def test_parts_match_the_textbook_and_add_up():
    X, y = sine()
    parts = [
        RBF(0.2, amplitude=1.0),
        Linear(1.0, amplitude=2.0, origin=0.0) * RBF(3.0, amplitude=1.0),
    ]
    kernel = parts[0] + parts[1] + White(0.1)
    model = GPRegressor(kernel, optimize=False).fit(X, y)
    mean, std = model.predict_parts(X[:9], return_std=True)
    assert_allclose(mean.sum(axis=1) + y.mean(), model.predict(X[:9]))
    for k, part in enumerate(parts):
        gain = np.linalg.solve(kernel(X), part(X, X[:9])).T
        assert_allclose(mean[:, k], gain @ (y - y.mean()))
        assert_allclose(std[:, k] ** 2, (part(X[:9]) - gain @ part(X, X[:9])).diagonal())


def test_log_warp_gives_the_lognormal():
    X, y = sine(noise=0.5)
    plain, warped = GPRegressor(RBF()).fit(X, y), GPRegressor(RBF(), warp="log").fit(X, np.exp(y))
    (centre, spread), (mean, std) = (
        plain.predict(X, return_std=True),
        warped.predict(X, return_std=True),
    )
    assert_allclose(mean, np.exp(centre + spread**2 / 2), rtol=1e-5)
    assert_allclose(std, mean * np.sqrt(np.expm1(spread**2)), rtol=1e-5)
    assert_allclose(warped.log_density(X, np.exp(y)), norm.logpdf(y, centre, spread) - y, atol=1e-4)
    assert_allclose(warped.log_marginal_likelihood_, plain.log_marginal_likelihood_ - y.sum())
    assert warped.log_density(X[:1], [-1.0])[0] == -np.inf


@pytest.mark.parametrize("warp", ["log", "boxcox"])
def test_warps_for_positive_outputs_name_the_output(warp):
    X, y = sine()
    with pytest.raises(ValueError, match="'zinc'.*positive"):
        GPRegressor(warp=warp).fit(X, pd.DataFrame({"lead": np.exp(y), "zinc": y.clip(0)}))


@pytest.mark.parametrize("warp", ["log", "asinh", warps.BoxCox(), warps.Tanh(2)], ids=str)
def test_learned_warps_help_and_invert_far_out(warp):
    X, y = sine(300, noise=0.4)
    models = (GPRegressor(warp=w, likelihood="gaussian") for w in (warp, None))
    model, plain = (each.fit(X[::2], np.exp(y[::2])) for each in models)
    gain = model.log_density(X[1::2], np.exp(y[1::2])) - plain.log_density(X[1::2], np.exp(y[1::2]))
    assert gain.mean() > 0.25
    values = np.geomspace(1e-4, 1e8, 50)
    assert_allclose(model.warp_.inverse_transform(model.warp_.transform(values)), values, rtol=1e-7)


def test_whole_numbers_do_not_make_spikes():
    X, y = sine(300, noise=0.6)
    model = GPRegressor(warp="tanh").fit(X, np.round(y))
    mass = np.exp(model.log_density(np.full((9, 1), 0.5), np.arange(-4, 5))).sum()
    assert 0.9 < mass < 1.1


@pytest.mark.parametrize(
    ("n", "d", "solver"), [(3000, 1, "markov"), (4000, 2, "neighbors"), (3000, 2, "low_rank")]
)
def test_large_fits_are_calibrated_on_prior_draws(n, d, solver):
    rng, nu = np.random.default_rng(0), np.inf if solver == "low_rank" else 0.5
    X = rng.uniform(size=(n + 600, d))
    y = np.linalg.cholesky((Matern(0.15, nu=nu) + White(0.1))(X)) @ rng.normal(size=len(X))
    model = GPRegressor().fit(X[:n], y[:n])
    mean, std = model.predict(X[n:], return_std=True)
    assert model.solver_ == solver
    assert 0.92 < np.std((y[n:] - mean) / std) < 1.08


@pytest.mark.parametrize("effect", [np.log, np.asarray])
def test_long_tails_are_drawn_in_only_where_that_helps(effect):
    rng = np.random.default_rng(0)
    X = np.exp(rng.normal(0, 1.3, (600, 5)))
    truth = effect(X[:, :3]) @ [1.0, -0.7, 0.5]
    y = rng.normal(truth, 0.1)
    model = GPRegressor(Matern(nu=None, tails="auto")).fit(X[:200], y[:200])
    plain = GPRegressor(Matern(nu=None)).fit(X[:200], y[:200])
    ours, theirs = (np.std(m.predict(X[200:]) - truth[200:]) for m in (model, plain))
    assert (model.kernel_.k1.tails is None) == (effect is np.asarray)
    assert ours < (0.8 if effect is np.log else 1.1) * theirs
    # The fitted kernel alone describes the model, in any units.
    gain = np.linalg.solve(model.kernel_(X[:200]), model.kernel_(X[:200], X[200:]))
    mean = y[:200].mean()
    assert_allclose(model.predict(X[200:]), mean + (y[:200] - mean) @ gain, atol=1e-3)
    moved = clone(model).fit(5 - 1e6 * X[:200], y[:200])
    assert_allclose(moved.predict(5 - 1e6 * X[200:]), model.predict(X[200:]), atol=0.02)


@pytest.mark.parametrize("tails", ["long", {3: (0, 1, 1)}, {0: (0, 0, 1)}, {0: 1.0}], ids=str)
def test_bad_tails_are_named(tails):
    with pytest.raises(ValueError, match="tails of Matern"):
        GPRegressor(Matern(tails=tails)).fit(*sine())


@pytest.mark.parametrize("seed", range(3))
def test_noise_free_data_survive_the_step_to_more_rows(seed):
    """A subset's optimum has a huge amplitude, whose Gram matrix is singular on all the rows."""
    X, new = np.split(np.random.default_rng(seed).random((1000, 2)), [900])
    model = GPRegressor(RBF()).fit(X, np.sin(3 * X[:, 0]) * X[:, 1])
    mean, std = model.predict(new, return_std=True)
    assert_allclose(mean, np.sin(3 * new[:, 0]) * new[:, 1], atol=1e-4)
    assert 0 < std.min() < std.max() < 1e-4


def test_equal_readings_with_errors_give_the_weighted_means_deviation():
    X, errors = np.arange(9.0)[:, None], np.linspace(0.1, 0.5, 9)
    model = GPRegressor().fit(X, np.full(9, 3.0), y_err=errors)
    expected = [[3.0], [(errors**-2).sum() ** -0.5]]
    assert_allclose(model.predict(X[:1], return_std=True, noise=False), expected)


def test_a_left_out_outlier_does_not_choose_its_own_hyperparameters():
    X, y = sine(25)
    y[12] += 0.35
    model, rest = GPRegressor(RBF(), inference="mcmc", random_state=0), np.arange(25) != 12
    left_out = model.fit(X, y).predict_loo(return_std=True)[1][12]
    refit = model.fit(X[rest], y[rest]).predict(X[[12]], return_std=True)[1]
    assert_allclose(left_out, refit, rtol=0.15)


def test_a_start_that_the_named_solver_cannot_take_is_skipped():
    X = np.arange(401.0)[:, None]
    y = np.sin(X[:, 0] / 50) + np.random.default_rng(0).normal(0, 0.1, len(X))
    kernel = Matern(nu=2.5) + RBF(200.0)
    markov, dense = (GPRegressor(kernel, solver=name).fit(X, y) for name in ("markov", "dense"))
    assert_allclose(markov.predict(X), dense.predict(X), atol=0.02)
