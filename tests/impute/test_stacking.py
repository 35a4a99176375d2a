"""The weights of stacked mixtures."""

import numpy as np
from numpy.testing import assert_allclose

from skgprn._impute import em, stacking

PLAIN = em.EM(max_iter=200, tol=0.01, n_jobs=None)


def test_stacking_weights_of_independent_errors_go_by_their_precisions():
    errors = np.random.default_rng(0).normal(size=(3, 20_000)) * [[1], [2], [2]]
    assert_allclose(stacking._stacking_weights(errors), [4 / 6, 1 / 6, 1 / 6], atol=0.01)


def test_a_trial_never_sees_its_hidden_cells(make_table):
    rows, gappy = make_table(40, 3)
    hidden = np.isnan(gappy)
    first, second = (
        stacking._run_trial(table, (), hidden, None, PLAIN, np.random.default_rng(0))[0]
        for table in (rows, rows + hidden)
    )
    assert_allclose(first[-1].means, second[-1].means)
