"""The training data, encoded."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from skgprn._inputs.rows import canonical_order
from skgprn._inputs.schema import Schema
from skgprn._inputs.targets import read_censoring, read_errors
from skgprn._runtime import Array


@dataclass(frozen=True)
class Data:
    """The rows are in an order of their own once `of_outputs` has picked them."""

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
        sides = None if self.censored is None else self.censored[:, outputs]
        return replace(
            self,
            y=self.y[:, outputs],
            y_err=self.y_err[:, outputs],
            names=[self.names[j] for j in outputs],
            censored=sides if sides is not None and sides.any() else None,
        )

    def of_outputs(self, outputs: list[int]) -> "Data":
        """Return these outputs, on the rows that measure any of them."""
        own = self.of_columns(outputs)
        rows = np.flatnonzero(~np.isnan(own.y).all(axis=1))
        return own.on_rows(rows[canonical_order(self.X[rows], own.y[rows])])

    def on_rows(self, rows: Array) -> "Data":
        return replace(
            self,
            X=self.X[rows],
            y=self.y[rows],
            y_err=self.y_err[rows],
            rows=rows if self.rows is None else self.rows[rows],
            censored=None if self.censored is None else self.censored[rows],
        )

    @property
    def measured(self) -> Array:
        """The cells that are neither gaps nor censored."""
        return ~np.isnan(self.y) & (True if self.censored is None else self.censored == 0)

    @property
    def varies(self) -> Array:
        return np.nanmax(self.y, axis=0) > np.nanmin(self.y, axis=0)


def stacked(parts: Sequence[Data]) -> Data:
    """Return all their rows, one part after the other, under the schema of the last."""
    sides = [np.zeros(part.y.shape) if part.censored is None else part.censored for part in parts]
    columns = [*zip(*((part.X, part.y, part.y_err) for part in parts), strict=True), sides]
    X, y, y_err, censored = map(np.concatenate, columns)
    kept = censored if censored.any() else None
    return replace(parts[-1], X=X, y=y, y_err=y_err, rows=None, censored=kept)
