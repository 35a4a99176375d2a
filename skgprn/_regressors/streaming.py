"""Fitting again: `partial_fit`, `warm_start`, and the step that all fits share."""

import copy
import warnings
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.metaestimators import available_if

from skgprn._inputs import check_pairing, read_censoring, read_errors
from skgprn._inputs.data import Data
from skgprn._model.outputs import check_domain
from skgprn._predictive.base import ConstantPredictor
from skgprn._search.stream import Groups, Past, Stream, with_new_labels
from skgprn._solvers.selection import SolverChoice
from skgprn._threads import single_threaded_blas

_FIT = "_stream", "_groups", "_rows"
_EFFORT = "max_iter", "tol", "n_jobs", "verbose", "warm_start", "random_state"


def _is_optimised(estimator: Any) -> bool:
    if estimator.inference == "mcmc":
        raise AttributeError('partial_fit is not offered with inference="mcmc".')
    return True


class Streaming:
    """A part of `Regressor`. A fit sets `_groups` and `_rows`; added rows find them anew."""

    __metadata_request__partial_fit = {"y_err": True, "censored": True}
    _stream: Stream | None = None  # None also in a model of version 0.1.0

    @cached_property
    def _groups(self) -> Groups:
        assert self._stream
        return self._stream.groups

    @cached_property
    def _rows(self) -> Any:
        """The number of rows, and where each output's stood among them."""
        return self._stream and self._stream.positions()

    def _groups_for(self, n_rows: int, given: Any = None) -> Groups:
        """Given cells may be training data, so they need the predictors on all the rows."""
        return self._stream.groups_for(n_rows) if self._stream and given is None else self._groups

    def _settings(self: Any) -> str:
        return repr([pair for pair in self.get_params(False).items() if pair[0] not in _EFFORT])

    def _unfitted(self) -> Self:
        fresh = copy.copy(self)
        for name in [name for name in vars(fresh) if name in _FIT or name[0] != "_" == name[-1]]:
            delattr(fresh, name)
        return fresh

    def _learn(self, fresh: Any, data: Data, previous: Groups | None = None) -> None:
        """Fit `fresh`, and only then become it."""
        fresh._schema = data.schema
        with single_threaded_blas():
            trouble = fresh._fit(data, previous)
        choice, rows = SolverChoice(fresh.solver, fresh.n_jobs), vars(fresh).get("_rows")
        if fresh.inference != "mcmc":
            fresh._stream = Stream(Past(fresh._groups, rows, (data,), fresh._settings(), choice))
        self.__dict__ = dict(vars(fresh))  # one step, so no interrupt can split it
        if trouble:
            warnings.warn(trouble, ConvergenceWarning, stacklevel=3)

    def _warmed(self: Any, X: Any, data: Data) -> tuple[Data, Groups | None]:
        """Return the data and the predictors to start from, if the last fit was of their kind."""
        if not (self.warm_start and self._stream) or self._stream.past.settings != self._settings():
            return data, None
        past, schema = self._stream.past, self._schema
        kinds = [(s.names, s.kinds, repr(s.clocks)) for s in (schema, data.schema)]
        if kinds[0] != kinds[1] or not _is_alike(past, data):
            return data, None
        inputs = schema.encode(X)
        return replace(data, X=inputs, schema=with_new_labels(schema, X, inputs)), past.learned

    @available_if(_is_optimised)
    def partial_fit(
        self: Any,
        X: ArrayLike,
        y: ArrayLike,
        y_err: ArrayLike | None = None,
        *,
        censored: ArrayLike | None = None,
    ) -> Any:
        """Add rows, or fit if there are none yet. Rows that are refused leave the model as it was.

        Predictions take in the new rows at once. The structure, the hyperparameters and the fitted
        attributes are learned again whenever the rows have doubled. See :ref:`streams`.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            Inputs, with the columns of the first call. Labels may be new.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            The same outputs, with NaN where one was not measured.
        y_err : float or array-like of the shape of y, default=None
            As in `fit`.
        censored : array-like of the shape of y, default=None
            As in `fit`.

        Returns
        -------
        self
            The estimator, with these rows.
        """
        if not hasattr(self, "_schema"):
            return self.fit(X, y, y_err, censored=censored)
        if not self._stream:
            raise ValueError(
                "This model was sampled, or stored by skgprn 0.1.0, and cannot take more rows. "
                "Call fit on all of them."
            )
        inputs, names = self._encode(X), self._output_names
        check_pairing(X, y=y, y_err=y_err, censored=censored)
        values, schema = self._like_y(y, len(inputs), "y"), with_new_labels(self._schema, X, inputs)
        errors, sides = read_errors(y_err, values, names), read_censoring(censored, values, names)
        data = Data(schema, inputs, values, errors, names, censored=sides)
        check_domain(self._warps, values, names, "y")
        self._check_data(data)
        stream = self._stream.plus(data)
        kept = {name: value for name, value in vars(self).items() if name not in _FIT}
        if stream.is_outgrown(data):
            fresh = self._unfitted()
            vars(fresh).update(kept)
            self._learn(fresh, stream.data)
        else:
            self.__dict__ = kept | {"_stream": stream, "_schema": schema}
        return self

    def _check_data(self, data: Data) -> None:
        """Refuse training data that the model cannot have produced."""


def _is_alike(past: Past, data: Data) -> bool:
    """Say whether the outputs are those of the last fit, in about the same range."""
    old = past.batches[0]
    if old.names != data.names or (old.censored is None) != (data.censored is None):
        return False
    if not data.varies.all() or any(isinstance(own, ConstantPredictor) for _, own in past.learned):
        return False
    (low, high), (new_low, new_high) = (
        np.nanquantile(d.y, [0.1, 0.9], axis=0) for d in (old, data)
    )
    return bool((np.abs([new_low - low, new_high - high]) <= (high - low) / 2).all())
