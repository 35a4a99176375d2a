"""The length of an output's gaps, by which rival networks are weighed."""

import numpy as np
import pandas as pd
import pytest

from skgprn._inputs.schema import Schema
from skgprn._search.layout import Layout
from skgprn._search.network.square import gap_share


@pytest.mark.parametrize("n_series", [1, 2])
def test_a_gap_is_measured_along_its_series_in_any_row_order(n_series):
    rng, days = np.random.default_rng(0), pd.date_range("2020", periods=100)
    X = pd.DataFrame(
        {"day": np.tile(days, n_series), "site": np.repeat(["a", "b"][:n_series], 100)}
    )
    X["price"], y = rng.normal(size=len(X)), np.ones((len(X), 2))
    y[40:60, 0] = np.nan
    schema, order = Schema(X, []), rng.permutation(len(X))
    layout = Layout(schema, schema.encode(X)[order])
    assert gap_share(y[order], layout) == pytest.approx(20 / (len(X) / 4))
