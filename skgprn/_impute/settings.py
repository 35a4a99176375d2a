"""The imputer's parameters: their defaults, and the values that they may take."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from skgprn._impute.layout import is_marker
from skgprn._inputs.settings import AUTO, FLAG, JOBS, NOT_NEGATIVE, Rule, integer, one_of
from skgprn._seeds import Seed


@dataclass(repr=False, eq=False)
class Settings:
    """The parameters of `GaussianImputer`, which documents them."""

    n_components: int | str = 1
    _: KW_ONLY
    marginals: str = "gaussian"
    shrinkage: float | str = "auto"
    time: str | int | None = None
    group: Any = None
    missing_values: Any = np.nan
    categorical_features: Any = "from_dtype"
    min_value: Any = "auto"
    max_value: Any = np.inf
    add_indicator: bool = False
    keep_empty_features: bool = False
    sample_posterior: bool = False
    copy: bool = True
    max_iter: int = 200
    tol: float = 0.01
    n_jobs: int | None = None
    random_state: Seed = None


_COLUMNS = Rule("a list of names or positions, or a mask", lambda value: np.ndim(value) == 1)
RULES = {
    "n_components": AUTO | integer(1),
    "marginals": one_of("gaussian", "empirical"),
    "shrinkage": AUTO | NOT_NEGATIVE,
    "missing_values": Rule("a number, NaN, None or pandas.NA", is_marker),
    "categorical_features": one_of("from_dtype") | _COLUMNS,
    "max_iter": integer(1),
    "tol": NOT_NEGATIVE,
    "n_jobs": JOBS,
} | dict.fromkeys(["add_indicator", "keep_empty_features", "sample_posterior", "copy"], FLAG)
