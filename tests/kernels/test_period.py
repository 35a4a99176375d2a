import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from skgprn.kernels._period import strongest_period


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(60, 6000), st.floats(0, 1), st.booleans(), st.sampled_from([1e-6, 1.0, 1e9]))
def test_a_cycle_is_found_at_any_length(n, share, even, unit):
    rng, cycles = np.random.default_rng(n), 3 * (n / 15) ** share
    position = rng.permutation(n) / n if even else rng.random(n)
    angle = 2 * np.pi * cycles * position + n
    y = np.sin(angle) + 0.4 * np.cos(2 * angle) + 3 * position + rng.normal(0, 0.3, n)
    period = strongest_period(unit * (position + 7), y[:, None])
    assert abs(unit / period - cycles) < 0.25


def test_a_short_cycle_is_found_beside_a_far_larger_wander():
    rng, hours = np.random.default_rng(0), np.arange(50_000.0)
    y = rng.normal(0, 0.3, len(hours)).cumsum() + np.sin(2 * np.pi * hours / 24)
    assert strongest_period(hours, y[:, None]) == pytest.approx(24, rel=1e-4)


def test_a_short_cycle_is_found_in_campaigns_far_apart():
    times = np.append(np.arange(300.0), np.arange(40_000.0, 40_300))
    y = np.sin(2 * np.pi * times / 11)
    assert strongest_period(times, y[:, None]) == pytest.approx(11, rel=5e-3)
