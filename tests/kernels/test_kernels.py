import datetime

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.gaussian_process import kernels as sk

from skgprn._solvers.expansions import expand
from skgprn.kernels import (
    RBF,
    Categorical,
    Constant,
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
from tests.reference import bind

X, Z = np.random.default_rng(0).normal(size=(2, 7, 2))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (RBF([0.5, 2.0], amplitude=3.0), 9 * sk.RBF([0.5, 2.0])),
        (OrnsteinUhlenbeck(0.7), sk.Matern(0.7, nu=0.5)),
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
    ],
)
def test_bad_kernels_are_named(kernel, message):
    with pytest.raises(ValueError, match=message):
        kernel(X)


@given(
    d=st.integers(1, 2),
    length=st.floats(0.15, 5),
    margin=st.floats(0.1, 1.0),
    place=st.floats(-1, 1),
)
def test_spectral_expansion_holds_its_tolerance(d, length, margin, place):
    points = np.random.default_rng(0).uniform(size=(40, d))
    (terms,), table = bind([RBF([length] * d, amplitude=1.0)], points)
    expansion = expand(
        terms[0], points, table.free, table.start - margin, table.start + margin, 10**5
    )
    x = table.start.copy()
    x[expansion.lengths] += place * margin
    offsets, slopes, decays = expansion.log_scale_form(len(x))
    features = expansion.features * np.exp(offsets + slopes @ x - decays @ np.exp(2 * x))
    assert_allclose(features @ features.T, RBF(length * np.exp(place * margin))(points), atol=2e-3)
