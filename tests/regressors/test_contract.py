"""Inputs that break similar libraries, for every regressor and inference method."""

import datetime
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, KFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skgprn import GPRegressor, GPRNRegressor
from skgprn._predictive import base
from skgprn.kernels import RBF
from tests.models import MAKERS, OPTIMISED, related_outputs, short_chains, sine

pytestmark = short_chains
KERNEL_ARGUMENT = {"gp": "kernel", "gprn": "node_kernel", "log_sum_exp": "kernels"}


@pytest.fixture(params=MAKERS)
def name(request):
    return request.param


@pytest.fixture
def make(name):
    return MAKERS[name]


def assert_alike(name, first, second):
    """Compare (mean, std) pairs. Chains are chaotic, so rounding changes their draws."""
    (mean, std), (other_mean, other_std) = first, second
    slack = 0.2 if name.endswith("mcmc") else 0.02
    assert np.abs((other_mean - mean) / std).max() < slack
    assert_allclose(other_std, std, rtol=slack)


def fitted_answer(model, X, y, X_new=None, **options):
    return np.array(
        model.fit(X, y, **options).predict(X if X_new is None else X_new, return_std=True)
    )


def test_unmeasured_rows_count_as_deleted(make):
    X, y = sine()
    gappy = np.where(np.arange(60) < 30, y, np.nan)
    assert_array_equal(fitted_answer(make(), X, gappy), fitted_answer(make(), X[:30], y[:30], X))


@pytest.mark.parametrize("name", OPTIMISED)
def test_search_with_gaps_picks_the_better_candidate(name, make):
    X, Y = related_outputs()
    Y[:20, 1] = np.nan  # the first test fold has none of this output
    kernels = [RBF(1e-3, fixed="length_scale"), RBF()]
    pipeline = make_pipeline(StandardScaler(), make())
    key = f"{pipeline.steps[-1][0]}__{KERNEL_ARGUMENT[name]}"
    search = GridSearchCV(pipeline, {key: kernels}, cv=KFold(3)).fit(X, Y)
    assert np.isfinite(search.cv_results_["mean_test_score"]).all()
    assert search.best_index_ == 1


@pytest.mark.parametrize("name", OPTIMISED)
def test_nested_kernel_values_can_be_searched(name, make):
    argument = KERNEL_ARGUMENT[name]
    model = make(**{argument: RBF(fixed="length_scale")})
    if isinstance(model, GPRNRegressor):  # its private GPs would make up for the bad nodes
        model.set_params(private_kernel=None)
    search = GridSearchCV(model, {f"{argument}__length_scale": [1e-3, 0.3]}, cv=3)
    assert search.fit(*related_outputs()).best_index_ == 1


@pytest.mark.parametrize(
    ("shift", "stretch", "unit"), [(1e9, 1e3, 1.0), (0.0, 1e-9, 1e6), (5e6, 1e4, -1e-200)]
)
def test_units_do_not_matter(name, make, shift, stretch, unit):
    X, y = sine()
    y = y + 7 * (unit > 0)  # a positive output may get a logarithm, and its negative none
    mean, std = fitted_answer(make(), shift + stretch * X, unit * y)
    assert_alike(name, fitted_answer(make(), X, y), (mean / unit, std / abs(unit)))


@pytest.mark.parametrize("name", OPTIMISED)
@settings(max_examples=3)
@given(seed=st.integers(0, 1000), powers=st.lists(st.integers(-6, 6), min_size=5, max_size=5))
def test_units_and_orders_do_not_matter(name, seed, powers):
    X, Y = related_outputs(40, seed)
    rows, scales = np.random.default_rng(seed).permutation(40), 10.0 ** np.array(powers)
    moved = (X * scales[:2])[:, ::-1]
    other = fitted_answer(MAKERS[name](), moved[rows], Y[rows] * scales[2:], moved) / scales[2:]
    assert_alike(name, fitted_answer(MAKERS[name](), X, Y), other)


def test_row_order_does_not_matter(make):
    X, y = sine()
    X[10:13] = X[10]
    rows = np.random.default_rng(0).permutation(60)
    assert_array_equal(fitted_answer(make(), X, y), fitted_answer(make(), X[rows], y[rows], X))


def test_noise_is_learned(make):
    X, y = sine(150, noise=0.2)
    mean, std = fitted_answer(make(), X, y)
    assert 0.17 < np.median(std) < 0.24
    assert np.std(mean - np.sin(7 * X[:, 0])) < 0.07


@pytest.mark.parametrize("name", OPTIMISED)
def test_scaled_and_constant_outputs(make):
    X, y = sine()
    mean, std = fitted_answer(make(), X, np.column_stack([y, 1000 * y, np.full(60, 4.2)]))
    assert_allclose(std[:, 1], 1000 * std[:, 0], rtol=1e-3)
    assert_array_equal(mean[:, 2], 4.2)
    assert std[:, 2].max() < 1e-9


def test_constant_output_comes_back(make):
    model = make().fit(sine()[0], np.full(60, -3.5))
    assert_array_equal(model.predict([[0.2], [9.0]]), -3.5)
    assert_allclose(model.predict_quantiles([[0.2]], [0.1, 0.9]), -3.5)
    assert_array_equal(model.sample_y([[0.2]], 3), -3.5)


def test_constant_column_changes_nothing(name, make):
    X, y = sine()
    with_column = fitted_answer(make(), np.c_[X, np.full(60, 0.1)], y, np.c_[X, np.full(60, 99.0)])
    assert_alike(name, fitted_answer(make(), X, y), with_column)


def test_irrelevant_columns_are_switched_off(make):
    X, y = sine(120)
    junk = np.random.default_rng(1).normal(size=(2, 120, 3))
    model = make().fit(np.c_[X, junk[0]], y)
    assert np.std(model.predict(np.c_[X, junk[1]]) - np.sin(7 * X[:, 0])) < 0.05


def test_repeated_rows_and_fine_grids(make):
    X, y = sine(20)
    model = make().fit(np.repeat(X, 3, axis=0), np.repeat(y, 3) + np.tile([-0.1, 0, 0.1], 20))
    grid = np.linspace(0.5, 0.5 + 1e-7, 150)[:, None]
    draws, (_, std) = model.sample_y(grid, 3, 0, noise=False), model.predict(X, True, noise=False)
    assert np.ptp(draws, axis=0).max() < 0.01
    assert (std >= 0).all() and std.max() < 0.2


@pytest.mark.parametrize(
    ("name", "solver"),
    [(name, "auto") for name in MAKERS]
    + [(name, s) for name in OPTIMISED for s in ("markov", "neighbors", "low_rank")]
    + [("log_sum_exp", s) for s in ("dense", "markov")],
)
def test_a_row_is_predicted_on_its_own(make, solver):
    X, y = sine()
    model, far = make(solver=solver).fit(X, y), np.array([[1e4], [1e8]])
    together = np.array(model.predict(np.vstack([X, far]), return_std=True))
    assert_allclose(
        np.array(model.predict(X[::-1], return_std=True))[:, ::-1], together[:, :60], atol=1e-7
    )
    assert_allclose(np.ravel(model.predict(X[[7]], return_std=True)), together[:, 7], atol=1e-7)
    # Far from the data only a trend goes on, and the intervals keep up with it.
    assert together[1, 61] > 0.999 * together[1, 60] > 0.5 * y.std()
    assert (np.abs(together[0, 60:] - y.mean()) < 2 * together[1, 60:]).all()
    assert solver in ("auto", model.solver_)


@pytest.mark.parametrize(
    ("name", "solver"),
    [("gp", "markov"), ("gp", "low_rank"), ("gp", "neighbors"), ("gprn", "dense")],
)
def test_memory_of_many_queries_is_bounded(make, solver):
    model = make(solver=solver).fit(*sine(30))
    queries = np.linspace(0, 1, 60_000 if solver == "neighbors" else 400_000)[:, None]
    tracemalloc.start()
    std = model.predict(queries, return_std=True)[1]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 150e6 and 0 < std.min() < std.max() < 1


def test_too_many_rows_for_the_dense_solver(make):
    with pytest.raises(ValueError, match='15,000.*solver="auto"'):
        make(solver="dense").fit(*sine(20_000))


def test_too_many_rows_for_a_joint_answer(make):
    model, X = make().fit(*sine()), np.zeros((20_000, 1))
    with pytest.raises(ValueError, match="limited to 12,000 rows.*return_std"):
        model.predict(X, return_cov=True)


def test_known_errors(name, make):
    X, y = sine()
    y_err = np.where(np.arange(60) % 3, 0.01, 3.0)
    y = y + y_err * np.random.default_rng(1).normal(size=60)
    answer = fitted_answer(make(), X, y, y_err=y_err)
    assert np.std(answer[0] - np.sin(7 * X[:, 0])) < 0.08
    assert_alike(name, answer, fitted_answer(make(), X, 100 * y, y_err=100 * y_err) / 100)
    folds = KFold(2, shuffle=True, random_state=0)
    result = cross_validate(make(), X, y, params={"y_err": y_err}, cv=folds, return_estimator=True)
    train = next(folds.split(X))[0]
    assert_array_equal(
        result["estimator"][0].predict(X), make().fit(X[train], y[train], y_err[train]).predict(X)
    )


def test_date_types_agree(make):
    dates = pd.date_range("2020-01-01", periods=50, freq="D")
    y, other = np.sin(np.arange(50) / 6) + 0.1 * np.cos(np.arange(50) ** 2), np.arange(50) % 3
    model = make().fit(pd.DataFrame({"day": dates.as_unit("us"), "other": other}), y)
    forms = [
        dates.as_unit("ns"),
        dates.as_unit("s"),
        dates.date,
    ]
    frames = [pd.DataFrame({"day": form, "other": other}) for form in forms]
    frames.append(
        pl.DataFrame(
            {
                "day": [datetime.date(2020, 1, 1) + datetime.timedelta(d) for d in range(50)],
                "other": other,
            }
        )
    )
    answers = [model.predict(frame) for frame in frames]
    assert_array_equal(answers, [answers[0]] * len(answers))
    assert np.std(answers[0] - y) < 0.15


def test_categories(make):
    X, y = sine()
    labels = np.array(["oak", "ash", "elm"])[np.arange(60) % 3]
    y = y + 2.0 * (labels == "oak")
    frame = pd.DataFrame({"x": X[:, 0], "tree": labels})
    model = make().fit(frame, y)
    expected = model.predict(frame)
    assert np.std(expected - y) < 0.15
    for form in (
        frame.astype({"tree": pd.CategoricalDtype(["oak", "yew", "elm", "ash"])}),
        frame.astype({"tree": object, "x": "Float64"}),
        frame.convert_dtypes(dtype_backend="pyarrow"),
        pl.DataFrame({"x": X[:, 0], "tree": labels}).cast({"tree": pl.Categorical}),
    ):
        assert_array_equal(model.predict(form), expected)
    mean, std = model.predict(
        pd.DataFrame({"x": 0.5, "tree": ["ash", "yew", "fir"]}), return_std=True
    )
    assert_allclose(mean[1], mean[2])
    assert std[1] > 2 * std[0]


@pytest.mark.parametrize(
    ("values", "cure"),
    [
        ([f"2017-09-{1 + d % 28:02}" for d in range(60)], "to_datetime"),
        ([f"{1 + d % 5}/09/2017" for d in range(60)], "to_datetime"),
        ([f"{1 + d % 5} Sep 2017" for d in range(60)], "to_datetime"),
        ([f"{d % 4},5" for d in range(60)], "to_numeric"),
        ([f"patient {d}" for d in range(60)], "like an ID"),
        ([np.nan, *range(59)], "GaussianImputer"),
        ([np.inf, *range(59)], "infinity"),
        ([None, *"ab" * 29, "a"], "missing"),
        (pd.array([pd.NA, *range(59)], "Int64"), "GaussianImputer"),
        (pd.to_datetime([None, *range(59)]), "missing"),
    ],
)
def test_bad_columns_are_named(make, values, cure):
    X, y = sine()
    with pytest.raises(ValueError, match=f"'odd'.*{cure}"):
        make().fit(pd.DataFrame({"x": X[:, 0], "odd": values}), y)


def test_changed_columns_are_named(make):
    X, Y = related_outputs(30)
    frame = pd.DataFrame(X, columns=["east", "north"])
    model = make().fit(frame, Y[:, 0])
    for changed, message in [
        (frame[["north", "east"]], "same order(.|\n)*north"),
        (frame.rename(columns={"north": "up"}), "up"),
        (frame.assign(north=np.nan), "'north'.*GaussianImputer"),
        (frame.assign(north="far"), "'north'.*number column in fit"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.predict(changed)


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (pd.Series(np.nan, range(60), name="zinc"), {}, "'zinc'.*NaN in every row"),
        (pd.Series([np.inf, *range(59)], name="zinc"), {}, "'zinc'.*infinity"),
        (pd.Series(["1,5"] * 60, name="zinc"), {}, "'zinc'.*text"),
        (np.arange(59.0), {}, "60 and 59"),
        (np.arange(60.0), {"y_err": -1.0}, "y_err is negative"),
        (np.arange(60.0), {"y_err": np.ones((60, 2))}, "y_err has 2 columns"),
    ],
)
def test_bad_outputs_are_named(make, y, options, message):
    with pytest.raises(ValueError, match=message):
        make().fit(sine()[0], y, **options)


def test_draws_are_fresh_unless_seeded(make):
    X, y = sine(30)
    model = make().fit(X, y)
    assert (model.sample_y(X) != model.sample_y(X)).all()
    for seed in (lambda: 3, lambda: np.random.RandomState(3), lambda: np.random.default_rng(3)):
        assert_array_equal(model.sample_y(X, 2, seed()), model.sample_y(X, 2, seed()))


def test_pickle_keeps_the_predictions(make):
    X, y = sine()
    model = make().fit(X, y)
    expected = model.predict(X, return_std=True)
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X, return_std=True), expected)


def test_a_failed_fit_changes_nothing(make, monkeypatch):
    X, y = sine(30)
    model, fresh = make().fit(X, y), make()
    expected = model.predict(X)

    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr("skgprn._inference.optimise.minimize", interrupt)
    monkeypatch.setattr("skgprn._inference.ep.matching_moments", interrupt)
    for estimator in (model, fresh):
        with pytest.raises(KeyboardInterrupt):
            estimator.fit(np.c_[X, X**2], -y)
    assert_array_equal(model.predict(X), expected)
    with pytest.raises(NotFittedError):
        fresh.predict(X)


def test_inputs_are_neither_changed_nor_kept(make):
    X, y = sine(30)
    X.flags.writeable = False
    model = make().fit(X, y)
    expected = model.predict(X)
    y[:] = 0
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X), expected)


def test_progress_bar(make, capsys):
    make(verbose=True).fit(*sine(30))
    assert "iterations" in capsys.readouterr().err


@pytest.mark.parametrize(
    "option",
    [
        {"solver": "sparse"},
        {"max_iter": 0},
        {"tol": -1},
        {"n_draws": "many"},
        {"warp": "sqrt"},
        {"inference": "vb"},
    ],
)
def test_bad_settings_are_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        GPRegressor(**option).fit(*sine())


def test_kept_factors_change_neither_answers_nor_pickles(name, monkeypatch):
    X, y = sine(30)
    stored = pickle.dumps(MAKERS[name]().fit(X, y))
    roomy, tight = pickle.loads(stored), pickle.loads(stored)
    expected = roomy.predict(X + 0.01, return_std=True)
    assert len(pickle.dumps(roomy)) < 2 * len(stored)  # the means' coefficients, and no factor
    monkeypatch.setattr(base, "_KEPT", 1)
    for _ in range(2):
        assert_allclose(tight.predict(X + 0.01), expected[0], atol=1e-9)
        assert_allclose(tight.predict(X + 0.01, return_std=True), expected, atol=1e-9)
