"""The imputer as a scikit-learn transformer."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, Self

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.impute import MissingIndicator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from skgprn._arrays import Array
from skgprn._impute.draws import draw
from skgprn._impute.em import EM
from skgprn._impute.frames import as_values, cells_of, reopen_gaps, write_array, write_frame
from skgprn._impute.layout import Layout, Table, is_one_float, marks_with_nan, open_table
from skgprn._impute.model import Model, latent_rows
from skgprn._impute.multiple import draw_tables
from skgprn._impute.settings import RULES, Settings
from skgprn._impute.training import fit_model
from skgprn._inputs.columns import as_columns, column_names, is_frame, locate
from skgprn._inputs.schema import check_names
from skgprn._inputs.settings import (
    check_settings,
    integer,
)
from skgprn._parallel import parallel_map
from skgprn._seeds import Seed, as_generator
from skgprn._store import imputer as recorder
from skgprn._store.record import Stored
from skgprn._threads import single_threaded_blas

_Parts = Iterable[tuple[slice, Array]]  # a table in pieces, each with its rows

_N_CONTEXT_DRAWS = 32  # they give the context's part of a deviation to about an eighth


@dataclass(repr=False, eq=False)  # so that the error for a wrong argument names this class
class GaussianImputer(Settings, Stored, OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Fill each gap with its conditional mean under a Gaussian, or a mixture, fitted by EM.

    Columns may hold numbers in any units, dates, flags, text or categories. A label's fill is its
    most probable value. Observed cells come back unchanged.

    Parameters
    ----------
    n_components : int or "auto", default=1
        The number of Gaussians. `"auto"` averages mixtures of 1 to 27 components, weighted by
        how well they fill hidden cells. It is the most accurate choice and the slowest.
    marginals : {"gaussian", "empirical"}, default="gaussian"
        `"empirical"` models the normal scores of each column, which straightens some curves.
        With `"gaussian"`, `n_components="auto"` averages over both kinds. Under `"empirical"` or
        `"auto"`, fills and draws stay within the range that `fit` saw in their column.
    shrinkage : float or "auto", default="auto"
        The number of imaginary rows with uncorrelated columns that steady the covariance.
        0 gives maximum likelihood. `"auto"` learns the number, and lets those rows have the strong
        relations, so that it does not weaken them.
    time : str or int, default=None
        The name or position of the column that orders the rows. A gap is then also filled from
        the rows before and after it in the table that is passed, whatever their order there.
    group : str, int or list of them, default=None
        With `time`, the columns of labels that tell the series apart.
    missing_values : float, None or pandas.NA, default=np.nan
        The marker of a gap. NaN, None and `pandas.NA` each stand for every kind of null.
    categorical_features : "from_dtype" or array-like, default="from_dtype"
        Text, categories and a frame's flags are labels. Names, positions or a mask add to them
        the columns whose labels are coded as numbers. A column with many labels, such as a
        patient, acts as a random effect.
    min_value : float, array-like of shape (n_features,) or "auto", default="auto"
        The least fill of a number. `"auto"` is 0 for a column whose distribution ends there.
    max_value : float or array-like of shape (n_features,), default=np.inf
        The greatest fill of a number.
    add_indicator : bool, default=False
        Append a column that marks the gaps of each column that had any in `fit`.
    keep_empty_features : bool, default=False
        Keep the columns that had no value in `fit`, and fill those of numbers with 0.
    sample_posterior : bool, default=False
        Make `transform` return a fresh conditional draw under the fitted parameters.
        For multiple imputation use `sample`.
    copy : bool, default=True
        If False, `transform` fills a writable float array in place, whatever `missing_values`,
        unless columns are dropped or added. A frame is never changed.
    max_iter : int, default=200
        The most iterations of EM.
    tol : float, default=0.01
        EM stops when a step changes the parameters by less than this, per column and relative
        to the fitted spread.
    n_jobs : int or None, default=None
        The number of joblib workers for chunks of rows. It does not change the results.
    random_state : int, RandomState, Generator or None, default=None
        Seeds the starts of mixtures and `sample_posterior`.

    Attributes
    ----------
    mean_ : ndarray of shape (n_features,)
        The mean of one Gaussian fitted to the columns, whatever `n_components` and `marginals`.
        It is in days for dates, and NaN for labels.
    covariance_ : ndarray of shape (n_features, n_features)
        Its covariance. A constant or empty column has zeros.
    categories_ : dict
        The labels of each column that has any, by its name, or by its position in an array.
    shrinkage_ : float
        Its number of imaginary rows.
    outliers_ : dict
        For each column, by its name or its position in an array, the sorted list of the values
        that `fit` took for errors or codes, and so for gaps.
    n_iter_ : int
        The iterations of EM; with `"auto"`, those for one Gaussian.
    converged_ : bool
        Whether they met `tol`.
    indicator_ : MissingIndicator or None
        Its `features_` are the columns that have an indicator.
    n_features_in_ : int
        The number of columns in `fit`.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names, if all were strings.

    Examples
    --------
    >>> import numpy as np
    >>> from skgprn import GaussianImputer
    >>> X = [[1, 10], [2, 20], [3, 30], [4, 40], [5, 50], [6, np.nan], [np.nan, 20]]
    >>> GaussianImputer().fit_transform(X)[-2:].round()
    array([[ 6., 60.],
           [ 2., 20.]])
    """

    _recorder = recorder

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit the model to the observed cells.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            A table with gaps.
        y : None
            Ignored.

        Returns
        -------
        self : GaussianImputer
        """
        check_settings(self, RULES)
        table, marker, rng = open_table(X), self.missing_values, as_generator(self.random_state)
        layout, steps = Layout.fit(X, table, marker, self.categorical_features, self.group)
        values = layout.encode(table, marker)
        with single_threaded_blas():
            model, gaussian, last = fit_model(values, layout, steps, self, rng)
        if not last.converged:
            message = f"EM did not converge in {self.max_iter} iterations. Raise max_iter or tol."
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        scaling, outliers = model.scaling, _list_outliers(model, layout, values)
        with np.errstate(over="ignore"):  # the square of a scale of 1e200 is not a float
            covariance = scaling.spread(scaling.spread(gaussian.moments.covariances[0]).T)
        mean = scaling.restore(gaussian.moments.means)[0]
        others = layout.not_numbers
        mean[others] = covariance[others] = covariance[:, others] = np.nan
        gappy = np.where(scaling.n_observed < len(values), np.nan, 0)[None]
        indicator = MissingIndicator(error_on_new=False).fit(gappy) if self.add_indicator else None

        # Nothing is stored before this point, so a failed refit leaves the last fit whole.
        validate_data(self, X, skip_check_array=True)
        self._model, self._layout = model, layout
        self._kept = np.flatnonzero((scaling.n_observed > 0) | self.keep_empty_features)
        self._rng = np.random.default_rng(rng.integers(2**63))
        self.mean_, self.covariance_ = mean, covariance
        self.shrinkage_ = gaussian.prior.n_rows
        self.indicator_, self.outliers_ = indicator, outliers
        self.n_iter_, self.converged_ = last.n_iter, last.converged
        return self

    @property
    def categories_(self) -> dict[Any, list[Any]]:
        """The labels of each column that has any, in the order of `transform_proba`."""
        return {self._layout.names[j]: list(labels) for j, labels in self._layout.labels.items()}

    def transform(self, X: Any) -> Any:
        """Fill the gaps.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            A table with gaps.

        Returns
        -------
        filled : ndarray or data frame of shape (n_samples, n_features_out)
            A table of numbers and flags gives an array, of float32 if `X` is and else of float64.
            A frame with text, categories or dates gives a frame, with each column in its own dtype.
        """
        table, values = self._read(X)
        self._warn_of_unfilled(values)
        may_overwrite = not self.copy and not self._layout.is_mixed
        in_place = may_overwrite and table is X and np.asarray(X).flags.writeable
        if in_place and self._layout.labels:
            table = np.array(X)  # labels are first written as their positions
        if self.sample_posterior:
            with single_threaded_blas():
                parts: _Parts = [(slice(None), draw(self._model, values, self._rng, self.n_jobs))]
        else:
            parts = self._by_chunk(self._model.fill, values, self._model.context(values))
        filled = self._tabulate(values, parts, X if in_place else None)
        default = get_config()["transform_output"]
        library = getattr(self, "_sklearn_output_config", {}).get("transform", default)
        return self._write(X, table, values, filled, library)

    def transform_proba(self, X: Any, column: Any) -> Array:
        """Return the probability of each label of one column, given the rest of each row.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            A table with gaps.
        column : str or int
            The name or the position of a column of labels or flags.

        Returns
        -------
        probabilities : ndarray of shape (n_samples, n_labels)
            In the order of `categories_[column]`. An observed label has probability 1.
        """
        values = self._read(X)[1]
        names = self._layout.names
        position = locate(column, names, "column")
        if position not in self._layout.labels:
            raise ValueError(
                f"Column {names[position]!r} has no labels; those that do are "
                f"{list(self.categories_)}. Name one that is coded as numbers in "
                "categorical_features."
            )
        n_labels = len(self._layout.labels[position])
        answer = partial(self._model.probabilities, column=position, n_labels=n_labels)
        parts = self._by_chunk(answer, values, self._model.context(values))
        return np.vstack([part for _, part in parts])

    def transform_std(self, X: Any) -> Array:
        """Return the conditional standard deviation of each fill, before any bound applies.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            A table with gaps.

        Returns
        -------
        std : ndarray of shape (n_samples, n_features_out)
            Aligned with `transform`; in days for dates. Observed cells, indicators, and columns
            that were constant or empty in `fit` have 0. Columns of labels have NaN.
        """
        values = self._read(X)[1]
        model, rng = self._model, np.random.default_rng(0)
        # The law of total variance, over draws of the context if there is any.
        means, variances = self._moments(values, None)
        if model.n_context:
            drawn = (self._moments(values, rng) for _ in range(_N_CONTEXT_DRAWS))
            variances = sum((mean - means) ** 2 + own for mean, own in drawn) / _N_CONTEXT_DRAWS
        std = np.where(np.isnan(values), model.scaling.spread(np.sqrt(variances)), 0)
        std = self._tabulate(values, [(slice(None), std)])
        std[:, len(self._kept) :] = 0
        std[:, np.flatnonzero(np.isin(self._kept, self._layout.not_numbers))] = np.nan
        return std

    def sample(self, X: Any, n_samples: int = 1, random_state: Seed = None) -> Any:
        """Draw completed tables for multiple imputation, each under its own parameters.

        Parameters
        ----------
        X : array-like or data frame of shape (n_rows, n_features)
            A table with gaps. For inference, pass the table that was fitted: only then does the
            uncertainty of the parameters reflect where the gaps are.
        n_samples : int, default=1
            The number of tables.
        random_state : int, RandomState, Generator or None, default=None
            Seeds the draws.

        Returns
        -------
        tables : ndarray of shape (n_samples, n_rows, n_features_out), or list of data frames
            A list if `X` is a frame with text, categories or dates.
        """
        table, values = self._read(X)
        integer(1).check("n_samples", n_samples)
        self._warn_of_unfilled(values, dropped=False)
        em = EM(self.max_iter, self.tol, self.n_jobs, self.shrinkage)
        drawn = draw_tables(self._model, values, self.shrinkage_, em, as_generator(random_state))
        tables = []
        with single_threaded_blas():
            for completed in islice(drawn, n_samples):
                filled = self._tabulate(values, [(slice(None), completed)])
                tables.append(self._write(X, table, values, filled, "default"))
        return tables if is_frame(tables[0]) else np.array(tables)

    def score_samples(self, X: Any) -> Array:
        """Return the log density of each row's observed cells.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            A table with gaps.

        Returns
        -------
        log_density : ndarray of shape (n_samples,)
            Each row counts on its own. Random effects' labels, and columns that were constant or
            empty in `fit`, do not count.
        """
        values = self._read(X)[1]
        return np.concatenate([part for _, part in self._by_chunk(self._model.log_density, values)])

    def score(self, X: Any, y: Any = None) -> float:
        """Return the mean of `score_samples`, so that a search needs no target."""
        return float(self.score_samples(X).mean())

    def inverse_transform(self, X: Any) -> Any:
        """Put the gaps back where the indicators mark them. Needs `add_indicator=True`.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features_out)
            A result of `transform`.

        Returns
        -------
        X_original : ndarray or data frame of shape (n_samples, n_features)
            Columns that `transform` dropped are all gaps.
        """
        check_is_fitted(self)
        if self.indicator_ is None:
            raise ValueError("inverse_transform needs indicators. Fit with add_indicator=True.")
        kept, marked = self._kept, self.indicator_.features_
        table = open_table(X)
        columns = as_columns(table)
        if len(columns) != (n_out := len(kept) + len(marked)):
            raise ValueError(f"X has {len(columns)} columns, but transform returns {n_out}.")
        gaps = np.zeros((len(columns[0].values), self.n_features_in_), bool)
        for j, column in zip(marked, columns[len(kept) :], strict=True):
            gaps[:, j] = column.values != 0
        marker = np.nan if marks_with_nan(self.missing_values) else self.missing_values
        if self._layout.is_mixed and is_frame(X):
            return reopen_gaps(X, self._layout, kept, gaps, marker)
        values = cells_of(X, table, self._layout)
        original = np.full(gaps.shape, marker, values.dtype)
        original[:, kept] = values[:, : len(kept)]
        original[gaps] = marker
        return original

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """Return the names of the columns that are kept, then those of the indicators."""
        names = super().get_feature_names_out(input_features)
        if self.indicator_ is None:
            return names[self._kept]
        return np.concatenate([names[self._kept], self.indicator_.get_feature_names_out(names)])

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = marks_with_nan(self.missing_values)
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_model")

    def _read(self, X: Any) -> tuple[Table, Array]:
        """Return the table, and its encoding as floats."""
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        table = open_table(X)
        unnamed = table is X and not hasattr(self, "feature_names_in_")
        # scikit-learn's checks take as long as filling a row, so they run where they can object.
        if not unnamed or X.shape[1] != self.n_features_in_:
            validate_data(self, X, reset=False, skip_check_array=True)
            check_names(column_names(X), self._layout.names)
        return table, self._layout.encode(table, self.missing_values)

    def _warn_of_unfilled(self, values: Array, dropped: bool = True) -> None:
        """Warn of gaps in IDs and, if `dropped`, of the columns that are left out."""
        layout = self._layout
        if dropped and len(self._kept) < values.shape[1]:
            warnings.warn(
                "Skipping features without any observed values: "
                f"{np.delete(super().get_feature_names_out(), self._kept).tolist()}. "
                "Set keep_empty_features=True to keep them.",
                stacklevel=4,
            )
        ids = [j for j in self._kept if layout.kinds[j] == "id"] if layout.is_mixed else []
        if gappy := [layout.names[j] for j in ids if np.isnan(values[:, j]).any()]:
            warnings.warn(
                f"The gaps in {gappy} stay, as fit found no value that recurs there: IDs and free "
                "text are passed through. Name a column of labels in categorical_features.",
                stacklevel=4,
            )

    def _moments(self, values: Array, rng: np.random.Generator | None) -> Array:
        """Return `Model.moments` under the mean context, or with `rng` under a draw of it."""
        parts = self._by_chunk(self._model.moments, values, self._model.context(values, rng))
        return np.hstack([part for _, part in parts])

    def _by_chunk(self, answer: Callable[..., Array], *tables: Array) -> _Parts:
        """Yield each chunk of rows, and the answer for those rows of the tables."""
        chunks = self._model.chunks(len(tables[0]))
        tasks = [tuple(table[rows] for table in tables) for rows in chunks]
        with single_threaded_blas():
            parts = parallel_map(answer, tasks, self.n_jobs, threads=True)
            yield from zip(chunks, parts, strict=True)

    def _tabulate(self, values: Array, parts: _Parts, out: Array | None = None) -> Array:
        """Lay out the kept columns of the parts, then the indicators; in `out` if they fit it."""
        marked = [] if self.indicator_ is None else self.indicator_.features_
        n_kept = len(self._kept)
        kept = slice(None) if n_kept == values.shape[1] else self._kept
        if out is None or n_kept < values.shape[1] or len(marked):
            out = np.empty((len(values), n_kept + len(marked)), values.dtype)
            out[:, n_kept:] = np.isnan(values[:, marked])
        for rows, part in parts:
            out[rows, :n_kept] = part[:, kept]
        return out

    def _write(self, X: Any, table: Table, values: Array, filled: Array, library: str) -> Any:
        """Return `filled` with labels for their positions, in the container that `X` calls for."""
        layout, kept = self._layout, self._kept
        if is_frame(X) and (layout.is_mixed or (library != "default" and not is_one_float(X))):
            indicators = self.get_feature_names_out()[len(kept) :].tolist()
            frame = write_frame(X, layout, kept, np.isnan(values), filled, indicators)
            return frame.to_native() if library == "default" else getattr(frame, f"to_{library}")()
        if layout.is_mixed or layout.labels:
            return write_array(cells_of(X, table, layout), layout, kept, np.isnan(values), filled)
        return filled


def _list_outliers(model: Model, layout: Layout, X: Array) -> dict[Any, list[Any]]:
    """Return `outliers_`, and warn of the values among them that recur."""
    outliers: dict[Any, list[Any]] = {name: [] for name in layout.names}
    if not model.cutoffs.had_errors.any():
        return outliers
    rows, columns = model.errors(latent_rows(model.scaling, model.labels, X), X)
    columns, codes = model.scaling.varying[columns], []
    for j in np.unique(columns).tolist():
        values, counts = np.unique(X[rows[columns == j], j], return_counts=True)
        outliers[name := layout.names[j]] = found = as_values(layout, j, values).tolist()
        for value, count in zip(found, counts, strict=True):
            if count > 1:
                codes.append(f"{value} ({count} times) in column {name!r}")
    if codes:
        warnings.warn(
            f"Taken for codes, and so for gaps: {', '.join(codes)}. Replace a code with NaN to "
            "have it filled. If it is a real value, give it as its column's min_value or "
            "max_value.",
            stacklevel=3,
        )
    return outliers
