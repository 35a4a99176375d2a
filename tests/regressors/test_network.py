import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import multivariate_normal

from skgprn import GPRegressor, GPRNRegressor
from skgprn.datasets import make_gprn
from skgprn.kernels import RBF, Constant, Matern, Periodic
from tests.models import related_outputs, sine
from tests.networks import GAUSSIAN, PUBLISHED, Coregionalisation, with_known_weights


@pytest.fixture(scope="module", params=[2, 4, "auto"])
def oracle(request):
    X, Y = related_outputs(30)
    Y[np.random.default_rng(0).random(Y.shape) < 0.25] = np.nan
    Y_err = np.random.default_rng(1).uniform(0, 0.1, Y.shape) * ~np.isnan(Y)
    if request.param != "auto":
        model = with_known_weights(GPRNRegressor(request.param, **PUBLISHED).fit(X, Y, Y_err))
        return Coregionalisation(model, X, Y, Y_err)
    Y_err = 0.3 * (Y_err > 0.07)
    with pytest.MonkeyPatch.context() as patch:  # which leaves a node for each output
        patch.setattr("skgprn._search.network.fit.few_node_rivals", lambda *arguments: [])
        model = with_known_weights(GPRNRegressor(**GAUSSIAN).fit(X, Y, Y_err))
    assert model.n_nodes_ == 3
    return Coregionalisation(model, X, Y, Y_err)


def test_constant_weights_give_the_exact_evidence(oracle):
    cells, seen, mean, covariance = oracle.joint(np.empty((0, 2)), np.empty(0))
    expected = multivariate_normal(mean[seen], covariance[np.ix_(seen, seen)]).logpdf(cells[seen])
    assert_allclose(oracle.model.elbo_, expected, atol=0.02)


def test_constant_weights_give_the_exact_posterior(oracle):
    new, model = related_outputs(4, seed=1)[0], oracle.model
    mean, covariance = oracle.conditional(new, np.full((4, 3), np.nan))
    mean, covariance = mean[-12:].reshape(4, 3), covariance[-12:, -12:].reshape(4, 3, 4, 3)
    assert_allclose(model.predict(new), mean, atol=1e-4)
    assert_allclose(
        model.predict(new, return_cov=True)[1], np.einsum("ipjp->ijp", covariance), atol=1e-4
    )
    assert_allclose(model.output_covariance(new), np.einsum("ipiq->ipq", covariance), atol=1e-4)
    signal = oracle.covariance(new[:1], noise=False)
    assert_allclose(model.output_covariance(new[:1], "signal")[0], signal, atol=1e-5)
    assert_allclose(
        model.output_covariance(new[:1], "noise")[0], oracle.covariance(new[:1]) - signal, atol=1e-5
    )
    nodes, weights = model.predict_nodes(new), model.predict_weights(new)
    assert_allclose(model.mean_ + np.einsum("npq,nq->np", weights, nodes), mean, atol=1e-4)
    draws = model.sample_y(new, 20_000, 0).reshape(12, -1)
    assert_allclose(np.cov(draws), covariance.reshape(12, 12), atol=0.04 * covariance.max())


def test_given_conditions_a_new_row(oracle):
    (new, y), model = related_outputs(1, seed=2), oracle.model
    given = y * [1, np.nan, np.nan]
    mean, covariance = oracle.conditional(new, given)
    expected = mean[-3:], covariance.diagonal()[-3:].clip(0) ** 0.5
    assert_allclose(
        np.array(model.predict(new, return_std=True, given=given))[:, 0], expected, atol=1e-4
    )
    density = multivariate_normal(mean[-2:], covariance[-2:, -2:]).logpdf(y[0, 1:])
    assert_allclose(model.log_density(new, y, given=given), density, atol=2e-3)
    assert_allclose(model.log_density(new, y), density + model.log_density(new, given), atol=2e-3)


def test_given_conditions_the_noise_free_function(oracle):
    (new, y), model = related_outputs(1, seed=2), oracle.model
    cells, seen, mean, covariance = oracle.joint(new, y * [1, np.nan, 1])
    cross = oracle.covariance(np.vstack([oracle.X, new]), noise=False)[-3:]
    gain = np.linalg.solve(covariance[np.ix_(seen, seen)], cross[:, seen].T).T
    expected = (
        model.mean_ + gain @ (cells - mean)[seen],
        (cross[:, -3:] - gain @ cross[:, seen].T).diagonal() ** 0.5,
    )
    answer = model.predict(new, return_std=True, given=y * [1, np.nan, 1], noise=False)
    assert_allclose(np.array(answer)[:, 0], expected, atol=1e-4)


def test_given_does_not_count_training_rows_twice(oracle):
    mean, covariance = oracle.conditional(np.empty((0, 2)), np.empty(0))
    filled, std = oracle.model.predict(oracle.X, return_std=True, given=oracle.Y)
    assert_allclose(filled.ravel(), mean, atol=1e-4)
    assert_allclose(std.ravel() ** 2, covariance.diagonal(), atol=1e-4)
    assert_array_equal(filled[~np.isnan(oracle.Y)], oracle.Y[~np.isnan(oracle.Y)])


def test_each_cell_is_left_out_exactly(oracle):
    cells, seen, mean, covariance = oracle.joint(np.empty((0, 2)), np.empty(0))
    precision = np.linalg.inv(covariance[np.ix_(seen, seen)])
    errors = precision @ (cells - mean)[seen] / precision.diagonal()
    predicted, std = (part.ravel() for part in oracle.model.predict_loo(return_std=True))
    assert_allclose(predicted[seen], cells[seen] - errors, atol=1e-3)
    assert_allclose(std[seen], precision.diagonal() ** -0.5, atol=1e-3)
    assert np.isnan(predicted[~seen]).all()


def test_outputs_are_matched_by_name():
    X, Y = related_outputs(30)
    frame = pd.DataFrame(Y, columns=["Ni", "Zn", "Cd"])
    model, given = GPRNRegressor().fit(X, frame), frame.assign(Cd=np.nan)
    assert_array_equal(
        model.predict(X + 0.01, given=given[["Cd", "Ni", "Zn"]]),
        model.predict(X + 0.01, given=given),
    )
    with pytest.raises(ValueError, match="Pb"):
        model.predict(X, given=given.rename(columns={"Zn": "Pb"}))
    with pytest.raises(ValueError, match="GPRNRegressor"):
        GPRegressor().fit(X, Y).predict(X, given=Y)


def test_band_follows_a_jump_in_the_noise():
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 1, (4400, 1))
    y = np.sin(7 * X[:, 0]) + np.where(X[:, 0] < 0.5, 0.1, 0.6) * rng.normal(size=4400)
    lower, upper = (
        GPRNRegressor().fit(X[:400], y[:400]).predict_quantiles(X[400:], [0.025, 0.975]).T
    )
    covered = (lower < y[400:]) & (y[400:] < upper)
    for half in (X[400:, 0] < 0.5, X[400:, 0] >= 0.5):
        assert 0.915 < covered[half].mean() < 0.98


def test_correlation_follows_the_input():
    rng = np.random.default_rng(11)
    X, (first, second) = rng.uniform(0, 10, (300, 1)), rng.normal(0, 0.5, (2, 300))
    correlation = 0.9 * np.cos(0.63 * X[:, 0])
    second = correlation * first + np.sqrt(1 - correlation**2) * second
    Y = np.sin(X * [1, 1.3]) + np.column_stack([first, second])
    predicted = GPRNRegressor().fit(X, Y).output_correlation(X, "noise")[:, 0, 1]
    assert np.std(predicted - correlation) < 0.17


def test_needless_nodes_and_changes_are_pruned():
    X, y = sine(100, noise=0)
    Y = np.outer(y, [1, -2, 0.5, 3, 1]) + np.random.default_rng(0).normal(size=(100, 5)) * [
        0.1,
        0.5,
        0.2,
        0.3,
        0.4,
    ]
    model = GPRNRegressor().fit(X, Y)
    assert model.n_nodes_ == 1 and isinstance(model.weight_kernel_, Constant)
    assert_allclose(model.noise_std_, [0.1, 0.5, 0.2, 0.3, 0.4], rtol=0.25)


def test_each_node_may_have_its_own_kernel():
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 10, (150, 1))
    nodes = np.column_stack([3 * np.sin(X / 2), np.sin(2 * np.pi * X / 0.9)])
    Y = nodes @ [[1.0, 0.5], [1.0, -1.0]] + rng.normal(0, 0.1, (150, 2))
    model = GPRNRegressor(node_kernel=[Periodic(period=0.91), Matern()]).fit(X, Y)
    assert model.node_relevance_[0] >= model.node_relevance_[1] > 0
    cycle = next(k.k1 for k in model.node_kernels_ if isinstance(k.k1, Periodic))
    assert_allclose(cycle.period, 0.9, rtol=2e-3)


def test_many_outputs():
    X, Y = make_gprn(90, n_outputs=41, n_nodes=2, weight_length_scale=np.inf, random_state=0)
    model = GPRNRegressor(node_kernel=RBF()).fit(X[:60], Y[:60])
    assert model.n_nodes_ == 2
    assert (
        0.85
        < np.std((Y[60:] - model.predict(X[60:])) / model.predict(X[60:], return_std=True)[1])
        < 1.25
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_nodes": 0}, "n_nodes"),
        ({"n_nodes": 3, "node_kernel": [RBF(), RBF()]}, "2 kernels"),
        ({"warp": ["log"]}, "1 warps for 3 outputs"),
        ({"solver": "markov"}, "one\\s+column"),
        ({"node_kernel": RBF(columns="depth")}, "no column 'depth'"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        GPRNRegressor(**options).fit(*related_outputs(20))


def with_long_gap(seed, **options):
    X, Y = make_gprn(120, random_state=seed, **options)
    gap, known = X[:, 0] > 0.7, Y.copy()
    known[gap, 0] = np.nan
    return GPRNRegressor().fit(X, known), X[gap], known[gap], Y[gap]


def test_intervals_hold_across_a_long_gap():
    """The most probable network's own intervals cover about half."""
    scores = []
    for seed in range(20, 25):
        model, X, known, Y = with_long_gap(seed)
        mean, std = model.predict(X, return_std=True, given=known)
        scores.extend(((Y - mean)[:, 0] / std[:, 0]).tolist())
    assert 0.7 < np.mean(np.abs(scores) < 1.645) < 0.98


def test_all_calls_agree_on_the_doubt_in_a_gap():
    model, X, _, Y = with_long_gap(0, weight_length_scale=np.inf)
    X = X[np.argsort(X[:, 0])[[0, -9, -1]]]
    mean, std = (moment[:, 0] for moment in model.predict(X, return_std=True))
    assert std[-1] > 1.5 * std[0]
    covariance = model.predict(X, return_cov=True)[1][:, :, 0]
    assert_allclose(covariance.diagonal(), std**2)
    assert_allclose(model.output_covariance(X)[:, 0, 0], std**2)
    assert_allclose(
        np.cov(model.sample_y(X, 20_000, 0)[:, 0]), covariance, atol=0.04 * std[-1] ** 2
    )
    grid = np.linspace(mean[1] - 12 * std[1], mean[1] + 12 * std[1], 2001)
    cells = np.column_stack([grid, np.full((2001, 2), np.nan)])
    mass = np.exp(model.log_density(X[[1] * 2001], cells)) * (grid[1] - grid[0])
    assert_allclose([mass.sum(), mass @ (grid - mean[1]) ** 2], [1, std[1] ** 2], rtol=2e-3)


def test_a_weak_node_does_not_hide_changing_weights():
    rng = np.random.default_rng(0)
    X = np.linspace(0, 1, 300)[:, None]
    node = np.sin(40 * X) + np.sin(67 * X + 1)
    Y = node * np.hstack([1 + 0.6 * X, 1.3 - 0.6 * X]) + rng.normal(0, 0.05, (300, 2))
    model = GPRNRegressor().fit(X, Y)
    weights = model.predict_weights([[0.1], [0.9]])[:, :, 0]
    assert_allclose(weights[:, 0] / weights[:, 1], [1.06 / 1.24, 1.54 / 0.76], rtol=0.05)


def test_constant_weights_are_refined_beyond_the_rows_of_the_search():
    X, Y = make_gprn(8500, n_features=2, n_outputs=1, n_nodes=1, node_length_scale=1.0,
                     weight_length_scale=np.inf, node_noise=0, random_state=0)  # fmt: skip
    model = GPRNRegressor(node_kernel=RBF()).fit(X, Y)
    assert isinstance(model.weight_kernel_, Constant)
    assert_allclose(model.predict(X[:50], return_std=True)[1], 0.1, rtol=0.05)


@pytest.mark.parametrize(
    "options", [{}, {"n_nodes": 1, "weight_kernel": Matern(), "private_kernel": None}]
)
def test_a_weight_that_changes_sign_fills_a_long_gap(options):
    rng, X = np.random.default_rng(5), np.linspace(0, 600, 180)[:, None]
    truth = np.sin(X / 9) * np.hstack([np.cos(X / 100), X**0, -(X**0)])
    Y = rng.normal(truth, 0.05)
    Y[60:125, 0] = np.nan
    errors = GPRNRegressor(**options).fit(X, Y).predict(X) - truth
    assert np.sqrt(np.mean(errors[60:125, 0] ** 2)) < 0.2


def test_a_private_kernel_is_used_when_the_nodes_are_left_open():
    rng, X = np.random.default_rng(0), np.linspace(0, 1, 80)[:, None]
    own = np.sin(X * np.linspace(6, 50, 10) + np.arange(10))
    Y = own + rng.normal(size=(80, 1)) + rng.normal(0, 0.05, (80, 10))
    model = GPRNRegressor(private_kernel=RBF(), weight_kernel=Constant()).fit(X, Y)
    assert model.n_nodes_ < 10 and "RBF" in repr(model.private_kernels_)
