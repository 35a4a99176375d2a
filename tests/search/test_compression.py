"""The forms of skewed columns in a linear term, where the true form is known."""

import numpy as np
import pytest

from skgprn._search.compression import linear_tails


@pytest.mark.parametrize(("form", "n_compressed"), [(lambda X: X, 0), (np.log, 8)])
def test_correlated_skewed_columns_take_the_form_in_which_y_is_linear(form, n_compressed):
    counts = []
    for rng in map(np.random.default_rng, range(8)):
        X = rng.lognormal(rng.normal(size=(200, 1)), 0.5, (200, 8))
        tails = linear_tails(X, rng.normal(form(X) @ rng.uniform(-1, 3, 8), 0.5), bounded=False)
        counts.append(len(tails.places) if tails else 0)
    assert np.mean(counts) == pytest.approx(n_compressed, abs=0.3)
