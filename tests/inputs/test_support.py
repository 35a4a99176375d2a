"""The rule that reads a support, and the truncated normal that each of its values stands for."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

from skgprn._inputs.support import read_support
from skgprn._quadrature.truncated import truncated_mixture, truncated_normal
from skgprn.likelihoods import Support

KINDS = {
    "continuous": (lambda z: z, Support()),
    "flag": (lambda z: 1.0 * (z > 1), Support(1, 0, 0, 1)),
    "count": (lambda z: np.floor(np.exp(z + 1)), Support(1, 0, 0)),
    "half stars": (lambda z: np.clip(np.round(2 * z + 7), 4, 10) / 2, Support(0.5, 0, 2, 5)),
    "thousands": (lambda z: 1000 * np.round(4 * z - 50), Support(1000)),
    "dry days": (lambda z: np.maximum(z, 0) ** 2, Support(floor=0)),
    "share": (lambda z: np.minimum(90 + 9 * z, 100), Support(ceiling=100)),
}


@pytest.mark.parametrize("kind", KINDS)
@given(seed=st.integers(0, 1000), stray=st.sampled_from([np.nan, -999, 9e6, 2.137, 0.37]))
def test_a_stray_cell_does_not_undo_a_support(kind, seed, stray):
    make, expected = KINDS[kind]
    y = make(np.random.default_rng(seed).normal(size=400))
    assert read_support(y) == expected
    y[7] = stray
    assert read_support(y) == expected


@pytest.mark.parametrize("unit", [1e-7, 0.1, 3.3e5])
@pytest.mark.parametrize("dtype", [np.float32, float])
def test_a_support_follows_the_units(unit, dtype):
    y = (unit * KINDS["half stars"][0](np.random.default_rng(0).normal(size=300))).astype(dtype)
    found = read_support(y.astype(float))
    assert_allclose([found.step, found.floor, found.ceiling], unit * np.array([0.5, 2, 5]), 1e-5)


def test_a_number_that_has_been_growing_has_no_ceiling():
    t = np.arange(90.0)
    y = np.floor(3 + t / 10)
    assert read_support(y, t[:, None]) == Support(1)
    assert read_support(y, np.random.default_rng(0).permutation(t)[:, None]).ceiling == 11


def test_values_on_a_line_are_no_lattice():
    assert not read_support(np.linspace(0, 7, 50))


@given(a=st.floats(-40, 40), width=st.sampled_from([1e-3, 0.3, 4.0, np.inf]), flip=st.booleans())
def test_the_truncated_normal_has_scipys_moments(a, width, flip):
    a, b = (-a - width, -a) if flip else (a, a + width)
    log_z, slope, curvature = truncated_normal(*np.array([[1 + 2 * a], [1 + 2 * b], [1], [4]]))
    truth, inside = stats.truncnorm(a, b, 1, 2), np.clip(0, a, b)
    assert_allclose(1 + 4 * slope, truth.mean(), atol=1e-6)
    assert_allclose(4 + 16 * curvature, truth.var(), atol=1e-4)
    assert_allclose(log_z, stats.norm.logpdf(inside) - stats.truncnorm.logpdf(inside, a, b), 1e-6)


@pytest.mark.parametrize("high", [0.7, 1.5])
def test_a_shifted_mixture_has_the_derivatives_of_its_mass(high):
    weights, shifts, widths = np.array([[0.8, 0.2], [0.0, 2.0], [0.1, 3.0]])
    means = np.array([-1e-3, 0, 1e-3])
    parts = stats.norm(means[:, None] + shifts, np.sqrt(0.2 + widths))
    mass = np.log((parts.pdf(0.7) if high == 0.7 else parts.cdf(high) - parts.cdf(0.7)) @ weights)
    found = truncated_mixture(0.7 - means, high - means, np.array(0.2), weights, shifts, widths)
    expected = mass[1], (mass[2] - mass[0]) / 2e-3, np.diff(mass, 2)[0] / 1e-6
    assert_allclose(np.array(found)[:, 1], expected, rtol=1e-4)


@pytest.mark.parametrize("unit", [1e-3, 1.0, 7.7])
def test_a_lattice_needs_no_two_values_a_step_apart(unit):
    y = unit * np.repeat([0.0, 10, 90, 365, 540], 8)
    assert read_support(y).step == pytest.approx(5 * unit)


def test_the_thin_tail_of_a_small_sample_is_no_stray():
    y = np.repeat([7.0, 9, 10, 11, 12, 13, 14, 15, 16], [1, 8, 6, 5, 12, 12, 9, 5, 2])
    assert read_support(y) == Support(1)


@pytest.mark.parametrize(("repeats", "step"), [(1, 1), (10, 2)])
def test_one_odd_count_is_a_stray_only_among_many_even_ones(repeats, step):
    y = np.array([0.0] * 60 + [4, 4, 6, 10] * repeats + [3])
    assert read_support(y).step == step
