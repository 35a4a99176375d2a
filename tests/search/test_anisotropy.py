"""The score test for rotated axes, against a quadratic form that is written out."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from skgprn._search.anisotropy import best_shear
from skgprn.kernels import RBF
from tests.reference import bind


@pytest.mark.parametrize("lengths", [[1.0, 1.0, 1.0], [0.3, 2.0, 1.0], [4.0, 1.0, 0.5]])
@pytest.mark.parametrize(("pair", "shear"), [((0, 1), 0.8), ((0, 2), -1.2), ((1, 2), 0.3)])
def test_the_gain_and_the_start_of_a_parabola_in_one_shear(lengths, pair, shear):
    X = np.random.default_rng(0).normal(size=(5, 3))
    ((term,),), table = bind([RBF(lengths, rotate=True)], X)
    (factor,), wanted = term.factors, np.zeros((3, 3))
    wanted[pair] = shear

    def form(x):
        linear = factor._rotation(x[factor.angles]) * np.exp(-x[factor.lengths])
        return linear @ linear.T * np.outer(lengths, lengths)

    def shears(x):
        return np.arctanh(np.triu(form(x), 1))

    gain, start = best_shear(lambda x: -5 * np.sum((shears(x) - wanted) ** 2), table.start, factor)
    assert_allclose(gain, 5 * shear**2)
    assert_allclose(shears(start), wanted / 2, atol=1e-9)
    assert_allclose(form(start).diagonal(), 1)  # each column keeps its length scale
    assert np.abs(start[factor.angles]).max() <= np.pi / 4 + 1e-9
