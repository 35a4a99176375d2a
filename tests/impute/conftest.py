import numpy as np
import pytest


def _make_table(n_rows=200, n_columns=5, missing=0.2, seed=0):
    """Return a table of correlated Gaussian columns, and the same with gaps."""
    rng = np.random.default_rng(seed)
    loadings = rng.uniform(0.5, 1, (2, n_columns)) * rng.choice([-1, 1], (2, n_columns))
    table = rng.normal(size=(n_rows, 2)) @ loadings + rng.normal(0, 0.4, (n_rows, n_columns))
    return table, np.where(rng.random(table.shape) < missing, np.nan, table)


@pytest.fixture(scope="session")
def make_table():
    return _make_table


@pytest.fixture
def gappy():
    return _make_table()[1]


@pytest.fixture(
    params=[{}, {"marginals": "empirical"}, {"n_components": 2}, {"n_components": "auto"}],
    ids=["default", "empirical", "mixture", "auto"],
)
def options(request):
    """Each kind of model."""
    return request.param | {"random_state": 0}
