"""`fit` and `partial_fit`: read the data, hand them to the search, and keep what comes back."""

import copy
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import validate_data

from skgprn._arrays import Array
from skgprn._inference.mcmc import Report, combine_reports
from skgprn._inputs import Schema, check_pairing, read_like, read_targets
from skgprn._inputs.columns import column_names, is_frame
from skgprn._inputs.data import Data
from skgprn._inputs.settings import (
    AUTO,
    FLAG,
    JOBS,
    NOT_NEGATIVE,
    Rule,
    check_settings,
    integer,
    one_of,
)
from skgprn._model.outputs import check_domain
from skgprn._predictive.constant import ConstantPredictor
from skgprn._regressors.docstrings import call_docstring
from skgprn._search.fit import Fitted
from skgprn._search.spec import Options, Spec
from skgprn._seeds import as_generator
from skgprn._solvers.selection import SOLVERS
from skgprn._store import regressors as recorder
from skgprn._store.record import Stored
from skgprn._streams.stream import Groups, Past, Stream, surprise_at
from skgprn._threads import single_threaded_blas
from skgprn.kernels import Kernel
from skgprn.likelihoods import Likelihood, _ScaleMixture

Fits: TypeAlias = list[tuple[list[int], Fitted]]  # each with the positions of its outputs

_NOT_OF_THE_MODEL = "max_iter", "tol", "n_jobs", "verbose", "warm_start", "random_state"
_NOT_CONVERGED = (
    "The optimiser did not converge: it reached max_iter={}, or its line search failed. Raise "
    "max_iter or tol; on noise-free data, fix a larger White amplitude."
)


def _is_optimised(estimator: Any) -> bool:
    if estimator.inference == "mcmc":
        raise AttributeError('partial_fit is not offered with inference="mcmc".')
    return True


class Fitting(Stored, BaseEstimator):
    """A subclass says which model to fit, in `_fit`, and names what was found, in `_describe`."""

    # So that they pass through a Pipeline or a search when metadata routing is on.
    __metadata_request__fit = {"y_err": True, "censored": True}
    __metadata_request__partial_fit = {"y_err": True, "censored": True}

    _recorder = recorder
    _rules: ClassVar[dict[str, Rule]] = {
        "solver": one_of(*SOLVERS),
        "max_iter": integer(1),
        "tol": NOT_NEGATIVE,
        "n_chains": integer(1),
        "n_warmup": integer(0),
        "n_draws": AUTO | integer(4),
        "n_jobs": JOBS,
        "warm_start": FLAG,
    }
    _joint_outputs = False
    _copies: Sequence[Array] = ()  # for each output, as `without_copies` returns them
    _codes: Sequence[Array] = ()  # for each output, the rows whose values were set aside
    _flat: bool  # y was 1-D
    _likelihoods: list[Likelihood | None]  # as the user gave them
    _output_names: list[Any]
    _schema: Schema
    _stream: Stream
    _warps: list[Any]

    def _given_kernels(self) -> list[Kernel]:
        """Return the user's kernels, which may ask for text to be read as sequences."""
        raise NotImplementedError

    def _fit(self, data: Data, options: Options, previous: Groups | None) -> tuple[Fits, list]:
        """Return the fits, and where each output's rows stood. `previous` is a warm start."""
        raise NotImplementedError

    def _describe(self, fits: Fits) -> None:
        """Set the fitted attributes that are this estimator's own."""
        raise NotImplementedError

    def _take_specs(self, specs: list[Spec], data: Data) -> None:
        """Keep each output's warp and likelihood, against which all data are checked."""
        self._warps = [spec.warp for spec in specs]
        self._likelihoods = [spec.likelihood for spec in specs]
        self._check_data(data)

    def _check_data(self, data: Data) -> None:
        """Refuse training data that the model cannot have produced."""
        self._check_outputs(data.y)
        for j, likelihood in enumerate(self._likelihoods):
            additive = likelihood is None or isinstance(likelihood, _ScaleMixture)
            if not additive and (data.y_err[:, j].any() or self._warps[j]):
                raise ValueError(
                    f"Output {data.names[j]!r} has {'a warp' if self._warps[j] else 'y_err'}, "
                    f"which does not apply to the likelihood {type(likelihood).__name__}. "
                    'Leave it out for this output, or use likelihood="gaussian".'
                )

    def _check_outputs(self, y: Array) -> None:
        """Refuse values that the likelihoods cannot have produced."""
        for j, likelihood in enumerate(self._likelihoods):
            if likelihood is not None:
                likelihood._check(y[~np.isnan(y[:, j]), j], self._output_names[j])

    @call_docstring
    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        y_err: ArrayLike | None = None,
        *,
        censored: ArrayLike | None = None,
    ) -> Self:
        """Fit the model. If that fails or is interrupted, the estimator stays as it was.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            Inputs in any units: numbers, booleans, dates, categories or text labels.
        $y
        y_err : float or array-like of the shape of y, default=None
            Each value's known standard error. Learned noise comes on top.
        censored : array-like of the shape of y, default=None
            -1 where the true value lies at or below y, as under a detection limit; 1 where it lies
            at or above y; and 0 where it was measured.

        Returns
        -------
        self
            The fitted estimator.
        """
        check_settings(self, self._rules)
        check_pairing(X, y=y, y_err=y_err, censored=censored)
        fresh = self._unfitted()
        schema = Schema(X, [part for k in self._given_kernels() for part in k._sequences()])
        columns = X if is_frame(X) else np.empty((0, len(schema.names)))
        validate_data(fresh, columns, skip_check_array=True)
        inputs = schema.encode(X)
        values, names, fresh._flat = read_targets(y, len(inputs))
        data = Data.read(schema, inputs, values, names, y_err, censored)
        _check_levels(data)
        fresh._output_names, fresh.n_outputs_ = names, len(names)
        if all(isinstance(name, str) for name in names):
            fresh.output_names_ = np.array(names, dtype=object)
        self._learn(fresh, *self._warm_start(X, data))
        return self

    @available_if(_is_optimised)
    def partial_fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        y_err: ArrayLike | None = None,
        *,
        censored: ArrayLike | None = None,
    ) -> Self:
        """Add rows, or fit if there are none yet. Rows that are refused leave the model as it was.

        Predictions take in the new rows at once. The structure, the hyperparameters and the fitted
        attributes are learned again whenever the rows have doubled, or the new ones contradict the
        model. See :ref:`streams`.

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
        if not hasattr(self, "_stream"):
            return self.fit(X, y, y_err, censored=censored)
        if not self._stream.past.batches:
            raise ValueError(
                "This model was sampled, or stored by skgprn 0.1.0, and cannot take more rows. "
                "Call fit on all of them."
            )
        inputs, names = self._encode(X), self._output_names
        check_pairing(X, y=y, y_err=y_err, censored=censored)
        schema = self._schema.with_new_labels(X, inputs)
        data = Data.read(schema, inputs, self._like_y(y, len(inputs), "y"), names, y_err, censored)
        check_domain(self._warps, data.y, names, "y")
        self._check_data(data)
        stream = self._stream.plus(data)
        if stream.is_outgrown:
            self._learn(copy.copy(self), stream.data)
        else:
            self.__dict__ = vars(self) | {"_stream": stream, "_schema": schema}
        return self

    def _generator(self) -> np.random.Generator | None:
        """Return the chains' generator. Other fits leave NumPy's global stream untouched."""
        return as_generator(self.random_state) if self.inference == "mcmc" else None

    def _unfitted(self) -> Self:
        fresh = copy.copy(self)
        for name in [name for name in vars(fresh) if name[0] != "_" == name[-1]]:
            delattr(fresh, name)
        return fresh

    def _settings(self) -> str:
        return repr([p for p in self.get_params(False).items() if p[0] not in _NOT_OF_THE_MODEL])

    def _warm_start(self, X: Any, data: Data) -> tuple[Data, Groups | None]:
        """Return the data and the predictors to start from, if the last fit was of their kind."""
        if not (self.warm_start and hasattr(self, "_stream")):
            return data, None
        past, schema = self._stream.past, self._schema
        old, new = ((s.names, s.kinds, repr(s.clocks)) for s in (schema, data.schema))
        if past.settings != self._settings() or old != new or not _is_alike(past, data):
            return data, None
        inputs = schema.encode(X)
        known = replace(data, X=inputs, schema=schema.with_new_labels(X, inputs))
        return (data, None) if surprise_at(past.learned, known) == np.inf else (known, past.learned)

    def _learn(self, fresh: Self, data: Data, previous: Groups | None = None) -> None:
        """Fit `fresh`, and only then become it."""
        options = Options(
            self.solver, self.max_iter, self.tol, self.n_chains, self.n_warmup, self.n_draws,
            self.n_jobs, type(self).__name__ if self.verbose else None,
        )  # fmt: skip
        fresh._schema = data.schema
        with single_threaded_blas():
            fits, rows = fresh._fit(data, options, previous)
            fresh._describe(fits)
        past = Past([(outputs, fit.predictor) for outputs, fit in fits], (len(data.X), rows), ())
        if self.inference != "mcmc":
            past = replace(past, batches=(data,), settings=self._settings(), choice=options.choice)
        fresh._stream = Stream(past)
        trouble = fresh._describe_run(fits, rows)
        self.__dict__ = dict(vars(fresh))  # one step, so no interrupt can split it
        if message := _about_codes(data, self._codes):
            warnings.warn(message, stacklevel=3)
        if trouble:
            warnings.warn(trouble, ConvergenceWarning, stacklevel=3)

    def _describe_run(self, fits: Fits, rows: list[Array]) -> str | None:
        """Set the attributes that all regressors have; return what did not converge."""
        _, largest = max(fits, key=lambda pair: len(rows[pair[0][0]]))
        self.solver_ = largest.predictor.most_probable.solver_name
        self.n_iter_ = max(sum(fit.n_iter for _, fit in fits), 1)
        self.converged_ = all(fit.converged for _, fit in fits)
        if self.inference != "mcmc":
            return None if self.converged_ else _NOT_CONVERGED.format(self.max_iter)
        reports = [fit.report for _, fit in fits if fit.report] or [Report(1.0, np.inf, 0, "", 0)]
        report, length = combine_reports(reports), min(each.n_draws for each in reports)
        self.diagnostics_, self.converged_ = report._asdict(), report.passed
        named = not (self._flat or self._joint_outputs)
        self.draws_ = {
            f"{self._output_names[outputs[0]]}__" * named + key: values[:, :length]
            for outputs, fit in fits
            for key, values in (fit.draws or {}).items()
        }
        return report.trouble()

    def _check_fitted(self) -> None:
        if not hasattr(self, "_stream"):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")

    def _encode(self, X: Any) -> Array:
        self._check_fitted()
        expected = getattr(self, "feature_names_in_", None)
        if (names := column_names(X)) is not None:
            if names != self._schema.names:
                if expected is not None and sorted(map(str, names)) == sorted(expected):
                    raise ValueError(
                        "The feature names should match those that were passed during fit.\n"
                        "Feature names must be in the same order as they were in fit.\n"
                        f"Got {names}; select X[{list(expected)}]."
                    )
                validate_data(self, X, reset=False, skip_check_array=True)
        elif expected is not None:
            validate_data(self, np.empty((0, len(expected))), reset=False, skip_check_array=True)
        return self._schema.encode(X, type(self).__name__)

    def _like_y(self, y: Any, n_rows: int | None, role: str) -> Array:
        return read_like(y, self._output_names, n_rows, role)


def _about_codes(data: Data, codes: Sequence[Array]) -> str:
    found = [
        f"{value:g} in {count:,} row{'s' * int(count > 1)} of output {data.names[j]!r}"
        for j, rows in enumerate(codes)
        for value, count in zip(*np.unique(data.y[rows, j], return_counts=True), strict=True)
    ]
    return bool(found) * (
        f"Set aside as a code or a recording error: {'; '.join(found)}. Use NaN for a value that "
        'was not measured. To keep real ones, use likelihood="gaussian".'
    )


def _check_levels(data: Data) -> None:
    n_seen = (~np.isnan(data.y)).sum(axis=0)
    for j in np.flatnonzero(n_seen == 0):
        raise ValueError(f"Output {data.names[j]!r} of y is NaN in every row. Drop it.")
    for j in () if data.censored is None else np.flatnonzero(abs(data.censored.sum(0)) == n_seen):
        raise ValueError(
            f"Every value of output {data.names[j]!r} is censored on one side, so nothing fixes "
            "its level. Drop it."
        )


def _is_alike(past: Past, data: Data) -> bool:
    """Say whether the outputs are those of the last fit, in about the same range."""
    old = past.batches[0]
    if old.names != data.names or (old.censored is None) != (data.censored is None):
        return False
    if not data.varies.all() or any(isinstance(own, ConstantPredictor) for _, own in past.learned):
        return False
    before, now = (np.nanquantile(y, [0.1, 0.9], axis=0) for y in (old.y, data.y))
    return bool((np.abs(now - before) <= np.ptp(before, axis=0) / 2).all())
