"""The prior over a table of parameters, against SciPy's densities and finite differences."""

import numpy as np
from numpy.testing import assert_allclose
from scipy.stats import cauchy, norm

from skgprn._parameters import Parameters, Prior
from tests.reference import numerical_gradient


def test_a_prior_counts_only_its_own_entries():
    table, rng = Parameters(), np.random.default_rng(0)
    plain, _ = table.add([1.0, -2.0], spread=[0.5, 3.0]), table.add([0.0], spread=0.1)
    pooled, others = table.add([4.0, 5.0, 6.0]), table.add([0.0, 0.0])
    table.pool(pooled, 2.0)
    table.pool(others, 2.0)
    prior, x = Prior(table, np.append(plain, pooled)), table.start + rng.normal(size=8)

    def expected(x):
        offsets = x[pooled] - [4, 5, 6]
        apart = cauchy.logpdf(offsets - offsets.mean(), scale=0.3).sum()
        return (
            norm.logpdf(x[plain], [1, -2], [0.5, 3]).sum()
            + norm.logpdf(offsets.mean(), 0, 2)
            + apart
        )

    grad = np.zeros(8)
    assert_allclose(prior(x, grad), expected(x) - expected(table.start))
    assert_allclose(grad, numerical_gradient(expected, x), atol=1e-6)
    assert_allclose(prior(x[:6]), prior(x))  # the table has grown since that x was made
