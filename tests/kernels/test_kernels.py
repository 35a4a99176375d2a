import datetime

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from sklearn.base import clone
from sklearn.gaussian_process import kernels as sk
from sklearn.metrics.pairwise import haversine_distances

from skgprn import GPRegressor
from skgprn.kernels import (
    RBF,
    Categorical,
    Constant,
    Custom,
    Linear,
    LogNormal,
    Matern,
    OrnsteinUhlenbeck,
    Periodic,
    RationalQuadratic,
    Spectrum,
    White,
)
from skgprn.kernels._base import as_kernel
from skgprn.kernels._factors import _exp
from skgprn.kernels._series import SeriesFactors
from skgprn.kernels._terms import diagonal, gram
from tests.reference import bind, numerical_gradient

X, Z = np.random.default_rng(0).normal(size=(2, 7, 2))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (RBF([0.5, 2.0], amplitude=3.0), 9 * sk.RBF([0.5, 2.0])),
        (OrnsteinUhlenbeck(0.7), sk.Matern(0.7, nu=0.5)),
        (Custom(lambda A, B: A @ B.T, amplitude=3.0), 9 * sk.DotProduct(1e-9)),
        (Custom(lambda A, B, amplitude: amplitude + A @ B.T, amplitude=4.0), sk.DotProduct(2.0)),
        (Matern(0.7), sk.Matern(0.7)),
        (
            Matern([0.7, 1.0], nu=2.5) + White(0.5),
            sk.Matern([0.7, 1.0], nu=2.5) + sk.WhiteKernel(0.25),
        ),
        (RationalQuadratic(0.6, alpha=2.0), sk.RationalQuadratic(0.6, 2.0)),
        ((Linear() + Constant(2.0)) * RBF(LogNormal(3.0)), sk.DotProduct(2.0) * sk.RBF(3.0)),
    ],
    ids=str,
)
def test_gram_matrices_match_scikit_learn(ours, theirs):
    for kernel in (ours, as_kernel(theirs)):
        assert_allclose(kernel(X), theirs(X), atol=1e-12)
        assert_allclose(kernel(X, Z), theirs(X, Z), atol=1e-12)


@given(seed=st.integers(0, 100), period=st.floats(0.1, 10), length=st.floats(0.3, 5))
def test_periodic_is_a_product_over_columns(seed, period, length):
    points, one = (
        np.random.default_rng(seed).normal(size=(30, 2)),
        sk.ExpSineSquared(length, period),
    )
    gram = Periodic(length, period=period)(points)
    assert_allclose(gram, one(points[:, :1]) * one(points[:, 1:]), atol=1e-12)
    assert np.linalg.eigvalsh(gram).min() > -1e-12


def test_columns_labels_and_durations():
    frame = pd.DataFrame(
        {"when": pd.to_datetime(["2020-01-01", "2020-01-03", "2020-01-04"]), "site": list("aba")}
    )
    expected = RBF(2.0)([[0.0], [2.0], [3.0]]) * [[4, 0, 4], [0, 4, 0], [4, 0, 4]]
    for length in (2.0, datetime.timedelta(days=2), pd.Timedelta("48h"), np.timedelta64(2, "D")):
        assert_allclose(
            (RBF(length, columns="when") * Categorical(amplitude=2.0))(frame), expected, atol=1e-12
        )


def test_spectrum_counts_shared_substrings():
    assert_allclose(Spectrum(2)([["AAAC"]], [["AACG"], ["TTTT"]]), [[3 / np.sqrt(5 * 3), 0]])


def test_values_are_reached_and_printed():
    kernel = clone((RBF(columns=0) + Linear()) * Periodic(period=7.0)).set_params(
        k1__k1__length_scale=1 / 3
    )
    assert repr(kernel) == "(RBF(columns=0, length_scale=0.3333) + Linear()) * Periodic(period=7)"


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (RBF(-1.0), "length_scale of RBF must be a positive"),
        (RBF([1.0, 2.0, 3.0]), "3 values for 2"),
        (RBF(datetime.timedelta(1)), "not a date"),
        (RBF(fixed="period"), "no value 'period'"),
        (RBF(columns=5), "no column 5"),
        (RBF(LogNormal(1.0, 0.0)), "positive spread"),
        (Matern(nu=2.0), "nu of Matern"),
        (RBF() * White(), "its own term"),
        (Spectrum(), "text"),
        (RBF() + sk.PairwiseKernel(), "PairwiseKernel"),
        (RBF() + sk.Matern(nu=1.0), "Matern"),
        (RBF() + "rbf", "'rbf'"),
        (RBF(rotate=True, columns=0), "two or three columns"),
        (RBF(rotate=True, angles=[1, 2]), "1 number"),
        (RBF(rotate=True, units=[1, 0]), "2 positive numbers"),
        (RBF(angles=30), "need rotate=True"),
        (RBF(metric="manhattan"), "manhattan"),
        (RBF(metric="haversine", columns=0), "latitude"),
        (RBF([1.0, 2.0], metric="haversine"), "one length_scale"),
        (RBF(metric="haversine", rotate=True), "cannot rotate"),
        (Custom(lambda A, B: A), "shape"),
        (Custom(lambda A, B: cdist(A, B)), "no covariance"),
        (Custom(lambda A, B, width: A @ B.T), "width"),
        (Custom(lambda A, B, width: A @ B.T, width=-1.0), "width of Custom must be a positive"),
    ],
)
def test_bad_kernels_are_named(kernel, message):
    with pytest.raises(ValueError, match=message):
        kernel(X)


@given(angle=st.floats(-180, 180), nu=st.sampled_from([0.5, 1.5, np.inf]))
def test_rotation_turns_the_axes_from_the_first_column_to_the_second(angle, nu):
    cos, sin = np.cos(np.radians(angle)), np.sin(np.radians(angle))
    along, across = X @ [cos, sin], X @ [-sin, cos]
    kernel = Matern([3.0, 0.5], nu=nu, rotate=True, angles=angle, units=[2.0, 100.0])
    expected = sk.Matern([3.0, 0.5], nu=nu)(np.column_stack([along, across]))
    assert_allclose(kernel(X * [2.0, 100.0]), expected, atol=1e-7)


def test_haversine_is_the_chord_across_the_date_line_and_the_pole():
    places = np.array([[0.0, 179.5], [0.0, -179.5], [89.0, 10.0], [89.0, 190.0], [-33.9, 18.4]])
    chords = 2 * 6371.0088 * np.sin(haversine_distances(np.radians(places)) / 2)
    kernel = OrnsteinUhlenbeck(3000.0, metric="haversine")
    assert_allclose(kernel(places), np.exp(-chords / 3000), atol=1e-9)


def bell(A, B, widths, power):
    return np.exp(-(cdist(A / widths, B / widths) ** power))


@pytest.mark.parametrize(
    "kernel",
    [
        Matern([1.0, 2.0], nu=0.5, rotate=True, angles=20, columns=[0, 2], units=[1, 3]),
        RBF([1.0, 2.0, 0.7], rotate=True, angles=[20, -50, 70]) * Linear(),
        Matern(150.0, metric="haversine", columns=[1, 0]),
        Categorical([2.0, 0.7], columns=[0, 1]) * RationalQuadratic(),
        Custom(bell, widths=[1.0, 2.0, 0.5], power=LogNormal(1.5)) * RBF(2.0),
        Custom(lambda A, B, amplitude: amplitude + A @ B.T, amplitude=4.0),
    ],
    ids=str,
)
def test_gradients_match_differences(kernel):
    rng = np.random.default_rng(0)
    rows, weights = rng.normal(size=(2, 6, 3)), rng.normal(size=(2, 6, 6))
    (terms,), table = bind([kernel], rows[0])

    def total(x, grad):
        (values, back), (own, back_own) = gram(terms, x, rows, rows), diagonal(terms, x, rows[1])
        back(weights, grad), back_own(weights[0, 0], grad)
        return np.vdot(values, weights) + own @ weights[0, 0]

    grad = np.zeros(len(table.start))
    total(table.start, grad)
    assert_allclose(grad, numerical_gradient(lambda x: total(x, 0 * x), table.start), atol=1e-6)


@pytest.mark.parametrize("solver", ["dense", "neighbors", "low_rank"])
def test_custom_fits_like_the_kernel_it_imitates(solver):
    rng = np.random.default_rng(0)
    rows = rng.uniform(size=(200, 2))
    y = 50 * np.sin(4 * rows[:, 0]) * rows[:, 1] + rng.normal(size=200)
    kernel = clone(Custom(bell, widths=[9.0, 9.0], power=2.0, fixed="power"))
    ours = GPRegressor(kernel.set_params(widths=[0.5, 0.5]), solver=solver).fit(rows, y)
    theirs = GPRegressor(RBF([0.5, 0.5], amplitude=1.0), solver="dense").fit(rows, y)
    assert_allclose(ours.predict(rows), theirs.predict(rows), atol=0.2)
    assert_allclose(ours.kernel_.k1.widths[0], 2**0.5 * theirs.kernel_.k1.length_scale[0], 0.1)
    assert repr(kernel) == "Custom(bell, fixed='power', widths=[0.5, 0.5], power=2)"


def test_a_rotation_is_learned():
    rng, truth = np.random.default_rng(0), Matern([5.0, 0.8], rotate=True, angles=30)
    rows = rng.uniform(0, 10, (200, 2))
    y = rng.multivariate_normal(np.zeros(200), (truth + White(0.05))(rows))
    fitted = GPRegressor(Matern(rotate=True)).fit(rows, y).kernel_.k1
    major = fitted.angles + 90 * np.argmax(fitted.length_scale)
    assert abs((major - 30 + 90) % 180 - 90) < 4
    assert 4 < max(fitted.length_scale) / min(fitted.length_scale) < 10


def test_the_values_of_a_custom_kernel_may_be_named_like_the_parts_of_a_sum():
    def line(A, B, k1, k2):
        return k1 + k2 * A @ B.T

    kernel = Custom(line, k1=2.0, k2=3.0)
    fitted = GPRegressor(kernel, optimize=False).fit(X, Z[:, 0]).kernel_.k1
    assert_allclose(fitted(X), 2 + 3 * X @ X.T)


def test_each_series_finds_its_factor_by_several_labels():
    labels = np.array([[shop, item] for shop in range(3) for item in range(4)], float)
    factors = SeriesFactors(
        np.array([2, 0]), labels, np.append(10 * labels[:, 0] + labels[:, 1], 99)
    )
    rows = np.array([[3.0, 0.5, 1.0], [1.0, 0.5, 2.0], [0.0, 0.5, 0.0], [-7.0, 0.5, 1.0]])
    assert factors.at(rows).tolist() == [13, 21, 0, 99]


def test_two_equal_kernels_find_two_scales():
    t = np.linspace(0, 10, 80)[:, None]
    y = (
        3 * np.sin(t[:, 0] / 2)
        + 0.3 * np.sin(6 * t[:, 0])
        + np.random.default_rng(0).normal(0, 0.03, 80)
    )
    slow, fast = GPRegressor(RBF() + RBF()).fit(t, y).kernel_.k1._leaves()
    assert slow.length_scale > 5 * fast.length_scale


def test_the_fitted_kernel_holds_the_compression_that_was_chosen():
    rng = np.random.default_rng(0)
    rows = rng.lognormal(0, 2, (60, 1))
    y = np.log1p(rows[:, 0]) + rng.normal(0, 0.1, 60)
    fitted = GPRegressor(Matern(tails="auto")).fit(rows, y).kernel_.k1
    centre, width, stretch = fitted.tails[0]
    compressed = stretch * np.arcsinh((rows - centre) / width)
    assert_allclose(fitted(rows), fitted.amplitude**2 * sk.Matern(fitted.length_scale)(compressed))


def decay(A, B, life):
    return np.exp(-np.abs(A - B.T) / life)


@pytest.mark.parametrize("life", [np.timedelta64(240, "h"), LogNormal(datetime.timedelta(10))])
def test_a_custom_kernel_takes_durations(life):
    X = pd.DataFrame({"day": pd.to_datetime(["2020-01-01", "2020-01-21"])})
    assert_allclose(Custom(decay, life=life)(X)[0, 1], np.exp(-2))


@given(st.lists(st.floats(-100, 0), min_size=1, max_size=40))
def test_the_exponential_is_numpys(exponents):
    assert_allclose(_exp(np.array(exponents)), np.exp(exponents), rtol=2e-14)


def test_a_line_gives_what_breaks_a_relation_slopes_of_its_own():
    relations = [[[1.0, -1.0]], [[0.5, -0.5]]]  # the columns may differ by 1
    usual, far = [[3.0, 2.5]], [[4.0, -1.0]]
    kept, excess = np.array([2.0, 1.0]), np.array([2.0, -2.0])
    expected = [[3**2 + 2.5**2, kept @ usual[0]], [kept @ usual[0], kept @ kept + excess @ excess]]
    assert_allclose(Linear(1.0, relations=relations)(usual + far), expected)
    with pytest.raises(ValueError, match=r"shape \(2, n_relations, 3\)"):
        Linear(relations=relations)(np.eye(3))
