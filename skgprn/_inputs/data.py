"""The training data, encoded."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from skgprn._arrays import Array
from skgprn._inputs.rows import canonical_order
from skgprn._inputs.schema import Schema
from skgprn._inputs.targets import read_censoring, read_errors


@dataclass(frozen=True)
class Data:
    """Inputs (n, d), and outputs (n, p) with their known errors and their names."""

    schema: Schema
    X: Array
    y: Array
    y_err: Array
    names: list[Any]
    rows: Array | None = None  # where these rows stood in what the user gave
    censored: Array | None = None  # -1 or 1 where the true value lies below or above y

    @classmethod
    def read(
        cls, schema: Schema, X: Array, y: Array, names: list[Any], y_err: Any, censored: Any = None
    ) -> "Data":
        """Take X and y as they are encoded, and the errors and sides as the user gave them."""
        errors, sides = read_errors(y_err, y, names), read_censoring(censored, y, names)
        return cls(schema, X, y, errors, names, censored=sides)

    def of_columns(self, outputs: list[int]) -> "Data":
        """Return these outputs, on all the rows."""
        sides = None if self.censored is None else self.censored[:, outputs]
        censored = sides if sides is not None and sides.any() else None
        y, y_err = self.y[:, outputs], self.y_err[:, outputs]
        names = [self.names[j] for j in outputs]
        return replace(self, y=y, y_err=y_err, names=names, censored=censored)

    def of_outputs(self, outputs: list[int]) -> "Data":
        """Return these outputs, on the rows that measure any of them, in `canonical_order`."""
        own = self.of_columns(outputs)
        rows = np.flatnonzero(~np.isnan(own.y).all(axis=1))
        return own.on_rows(rows[canonical_order(self.X[rows], own.y[rows])])

    def on_rows(self, rows: Array) -> "Data":
        X, y, y_err = self.X[rows], self.y[rows], self.y_err[rows]
        given_rows = rows if self.rows is None else self.rows[rows]
        censored = None if self.censored is None else self.censored[rows]
        return replace(self, X=X, y=y, y_err=y_err, rows=given_rows, censored=censored)

    @property
    def measured(self) -> Array:
        """The cells that are neither gaps nor censored."""
        return ~np.isnan(self.y) & (True if self.censored is None else self.censored == 0)

    @property
    def varies(self) -> Array:
        return np.nanmax(self.y, axis=0) > np.nanmin(self.y, axis=0)


def stacked(parts: Sequence[Data]) -> Data:
    """Return all their rows, one part after the other, under the schema of the last."""
    X = np.concatenate([part.X for part in parts])
    y = np.concatenate([part.y for part in parts])
    y_err = np.concatenate([part.y_err for part in parts])
    sides = np.vstack([np.zeros(p.y.shape) if p.censored is None else p.censored for p in parts])
    censored = sides if sides.any() else None
    return replace(parts[-1], X=X, y=y, y_err=y_err, rows=None, censored=censored)
