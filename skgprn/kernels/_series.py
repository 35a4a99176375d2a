"""A factor on a variance for each series of a panel."""

from typing import NamedTuple

import numpy as np

from skgprn._arrays import Array
from skgprn._inputs.rows import find_keys, row_keys


class SeriesFactors(NamedTuple):
    """A factor on a variance for each series: that of its noise, or of its own signal.

    A series is one combination of the labels in `columns`. `labels` (series, columns) has their
    codes in sorted order, and `factors` one more entry, for a series that was not seen.
    `log_occam` is the evidence with the factors integrated out, less that at their values.
    """

    columns: Array
    labels: Array = np.empty((0, 0))
    factors: Array = np.ones(1)
    log_occam: float = 0.0

    def __bool__(self) -> bool:
        return len(self.labels) > 0

    def at(self, X: Array) -> Array:
        """Return the factors (...) of the rows X (..., d)."""
        if not self:
            return np.ones(X.shape[:-1])
        known = row_keys(self.labels, range(len(self.columns)))
        asked = row_keys(X.reshape(-1, X.shape[-1]), self.columns.tolist())
        order = np.argsort(known, kind="stable")  # the keys of several columns sort as bytes
        factors = np.concatenate([self.factors[order], self.factors[-1:]])
        return factors[find_keys(known[order], asked)].reshape(X.shape[:-1])
