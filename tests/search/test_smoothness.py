"""The walk over smoothness, against trying every value."""

import numpy as np
import pytest

from skgprn._search.smoothness import climb, smoothnesses
from skgprn.kernels._bound import SMOOTHNESSES


@pytest.mark.parametrize("start", range(4))
@pytest.mark.parametrize("peak", range(4))
def test_it_reaches_a_single_peak_and_stops_just_beyond(start, peak):
    def score(nu):
        return -abs(SMOOTHNESSES.index(nu) - peak)

    first = SMOOTHNESSES[start]
    tried = climb(first, first, SMOOTHNESSES, lambda _, nu: nu, score)
    assert tried[0] == SMOOTHNESSES[peak]
    assert {*SMOOTHNESSES[max(peak - 1, 0) : peak + 2]} <= {*tried}
    assert {*tried} <= {*SMOOTHNESSES[max(min(start, peak) - 1, 0) : max(start, peak + 1) + 1]}


def test_tables_skip_the_roughest_and_state_space_models_the_smoothest():
    X = np.random.default_rng(0).random((10, 5))
    assert smoothnesses(X, needs_states=False) == (1.5, 2.5, np.inf)
    assert smoothnesses(X[:, :2], needs_states=False) == (0.5, 1.5, 2.5, np.inf)
    assert smoothnesses(X[:, :1], needs_states=True) == (0.5, 1.5, 2.5)
