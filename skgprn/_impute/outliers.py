"""Cellwise outliers: tell recording errors from extreme values by the rest of their row.

As in DetectDeviatingCells (Rousseeuw and Van den Bossche, 2018), a cell is compared with what its
row predicts. Only cells beyond their column's cutoffs are tested, by the ratio of z-scores

    (|x - E[x | rest]| / sd(x | rest)) / (|x - E[x]| / sd(x)).

Below 1 the row bears the cell out. Above 1 the cell is an error, and counts as a gap. Near 1 the
row says nothing, and the cell is an error if `fit` met errors on that side of its column.

A far value at which many rows pile up is tested as a group: it is real, such as a fixed high dose,
if those rows differ from the others, and it is not written as codes are.
"""

import re
import warnings
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.stats import ttest_ind

from skgprn._arrays import Array
from skgprn._impute.conditioning import Mixture, condition, row_chunks
from skgprn._impute.marginals import Scaling
from skgprn._impute.summary import Summary
from skgprn._inputs.support import read_support

# In standard deviations: the cutoff of a column that had no errors in `fit`,
_FAR = 100
# and where a cell in `fit` is an error unless its row supports it.
_ABSURD = 1000
# The rest of a row has a say once it explains a tenth of the cell's variance.
_MARGIN = 1 / np.sqrt(1 - 0.1)
_CODE = re.compile(r"-?[789.]{2,}")  # such as 99, -999, 998 or 77.7
_LEVEL = 1e-4  # the chance that rows with a code seem to differ from the others


@dataclass(frozen=True)
class Cutoffs:
    """The limits beyond which a cell is tested, for each of the d latent columns of numbers."""

    limits: Array  # (2, d)
    had_errors: Array  # (2, d), in `fit`

    @classmethod
    def clean(cls, n_columns: int) -> Self:
        """Return the cutoffs of columns that had no errors."""
        return cls(np.outer([-_FAR, _FAR], np.ones(n_columns)), np.zeros((2, n_columns), bool))

    @classmethod
    def fit(
        cls, gaussian: Mixture, rows: Array, X: Array, scaling: Scaling, summary: Summary
    ) -> Self:
        """Test the cells outside the bulk. `rows` are the latent rows of `X`."""
        X, bulk = X[:, scaling.varying], scaling.rescale(summary.bulk)
        row, column, side = _beyond(rows, bulk)
        values = rows[row, column]
        # A complex number pairs each value with its column.
        _, index, counts = np.unique(column + 1j * values, return_inverse=True, return_counts=True)
        is_code = counts[index] > 1  # a far value that recurs, such as -999
        # A large value is plausible if the column's logarithms would not set it apart.
        least, greatest = summary.bulk[:, scaling.varying[column]]
        with np.errstate(all="ignore"):
            is_near_in_logs = X[row, column] / greatest < (greatest / least) ** 2
        is_plausible = is_near_in_logs & (least >= 0) & (side == 1) & (np.abs(values) <= _ABSURD)
        wrong = _are_errors(gaussian, rows, X, row, column, presumed=is_code | ~is_plausible)

        # Each cutoff moves to half way between the bulk and the nearest error.
        clean, cells = cls.clean(bulk.shape[1]), (side[wrong], column[wrong])
        reach = np.abs(clean.limits)
        np.minimum.at(reach, cells, np.abs(values[wrong] + bulk[cells]) / 2)
        clean.had_errors[cells] = True
        return cls(reach * [[-1], [1]], clean.had_errors)

    def errors(
        self, gaussian: Mixture, rows: Array, X: Array, numbers: Array
    ) -> tuple[Array, Array]:
        """Return the row and the latent column of each error. `numbers` are their places in `X`."""
        row, column, side = _beyond(rows, self.limits)
        if not len(row):
            return row, column
        presumed = self.had_errors[side, column]
        wrong = _are_errors(gaussian, rows, X[:, numbers], row, column, presumed)
        return row[wrong], column[wrong]


def real_piles(X: Array, bulk: Array, columns: Array, bounds: Array) -> Array:
    """Return (2, d): the piles beyond the bulk of these columns that are no codes, or NaN.

    A bound that the user gave is no code either.
    """
    piles = np.full(bulk.shape, np.nan)
    others = np.where(outside(X, bulk), np.nan, X)
    for j in columns:
        values = X[:, j].astype(float)
        support = read_support(values)
        for side, end in enumerate([support.floor, support.ceiling]):
            hits = np.isclose(values, end, atol=0)
            if not (hits.any() and outside(values[hits], bulk[:, j]).all()):
                continue
            # Six digits hide float32's rounding of 77.7, and fifteen spell out 9999999.
            is_spelt = any(_CODE.fullmatch(f"{values[hits][0]:.{n}g}") for n in (6, 15))
            is_code = is_spelt or end < 0 <= bulk[0, j]
            seen = ~np.isnan(values)
            if end == bounds[side, j] or (not is_code and _differ(others[seen], hits[seen])):
                piles[side, j] = values[hits][0]
    return piles


def _differ(X: Array, group: Array) -> bool:
    """Whether the rows `group` have another mean than the rest in any column, beyond doubt."""
    with warnings.catch_warnings(action="ignore"):  # a column may be empty or constant in them
        tests = ttest_ind(X[group], X[~group], nan_policy="omit")
    return bool((tests.pvalue < _LEVEL / X.shape[1]).any())


def outside(values: Array, limits: Array) -> Array:
    """Whether each value is below `limits[0]` or above `limits[1]`. NaN is neither."""
    return (values < limits[0]) | (values > limits[1])


def _beyond(rows: Array, limits: Array) -> tuple[Array, Array, Array]:
    """Return the row, the column and the side (0 is below) of each cell outside the limits."""
    far = outside(rows[:, : limits.shape[1]], limits)
    row, column = np.nonzero(far if far.any() else far[:0])  # `nonzero` is slow to find nothing
    return row, column, (rows[row, column] > 0).astype(int)


def _are_errors(
    gaussian: Mixture, rows: Array, X: Array, row: Array, column: Array, presumed: Array
) -> Array:
    """Return whether each cell is an error; `presumed` decides where its row has no say."""
    expected, variances = np.empty((2, len(row)))
    repeated = np.empty(len(row), bool)
    for part in row_chunks((len(row), rows.shape[1])):
        rest = rows[row[part]]
        cells = np.arange(len(rest)), column[part]
        rest[cells] = np.nan
        given = condition(gaussian, rest, with_variances=True)
        expected[part], variances[part] = given.residuals[0][cells], given.variances[0][cells]
        # One code in two columns of a row would vouch for itself.
        repeated[part] = (X[row[part]] == X[row[part], column[part], None]).sum(axis=1) > 1
    ratio = np.abs(1 - expected / (rows[row, column] - gaussian.means[0, column]))
    ratio *= np.sqrt(gaussian.covariances[0].diagonal()[column] / variances)
    supported = (ratio * _MARGIN < 1) & ~(repeated & presumed)
    return ~supported & (presumed | (ratio > _MARGIN))
