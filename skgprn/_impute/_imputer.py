"""The imputer as a scikit-learn transformer."""

import warnings
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.impute import MissingIndicator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from skgprn._impute._checks import RULES, check_size, read_bounds
from skgprn._impute._chunks import row_chunks
from skgprn._impute._em import EM
from skgprn._impute._marginals import Scaling
from skgprn._impute._model import Model
from skgprn._impute._posterior import draw_models
from skgprn._impute._training import fit_members
from skgprn._inputs.numbers import marks_with_nan, read_numbers
from skgprn._inputs.settings import check_settings, integer
from skgprn._runtime import Array, Seed, as_generator, parallel_map
from skgprn._store import imputer as recorder
from skgprn._store.record import Stored
from skgprn._threads import single_threaded_blas


class GaussianImputer(Stored, TransformerMixin, BaseEstimator):
    """Fill each gap with its conditional mean under a Gaussian, or a mixture, fitted by EM.

    Columns may be in any units. Observed cells come back unchanged.

    Parameters
    ----------
    n_components : int or "auto", default=1
        The number of Gaussians. `"auto"` averages mixtures of 1 to 27 components, weighted by
        how well they fill hidden cells. It is the most accurate choice and the slowest.
    marginals : {"gaussian", "empirical"}, default="gaussian"
        `"empirical"` models the normal scores of each column, so that draws follow a skewed one.
        With `"gaussian"`, `n_components="auto"` averages over both kinds. Under `"empirical"` or
        `"auto"`, fills and draws stay within the range that `fit` saw in their column.
    shrinkage : float or "auto", default="auto"
        The number of imaginary rows with uncorrelated columns that steady the covariance.
        0 gives maximum likelihood, and `"auto"` learns the number.
    missing_values : float, None or pandas.NA, default=np.nan
        The marker of a gap. NaN, None and `pandas.NA` each stand for every kind of null.
    min_value : float, array-like of shape (n_features,) or "auto", default="auto"
        The least fill. `"auto"` is 0 for a column that was never negative in `fit`.
    max_value : float or array-like of shape (n_features,), default=np.inf
        The greatest fill.
    add_indicator : bool, default=False
        Append a column that marks the gaps of each column that had any in `fit`.
    keep_empty_features : bool, default=False
        Keep the columns that had no value in `fit`, and fill them with 0.
    sample_posterior : bool, default=False
        Make `transform` return a fresh conditional draw under the fitted parameters.
        For multiple imputation use `sample`.
    copy : bool, default=True
        If False, `transform` fills a writable float array in place.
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
    covariance_ : ndarray of shape (n_features, n_features)
        Its covariance. A constant or empty column has zeros.
    shrinkage_ : float
        Its number of imaginary rows.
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

    def __init__(
        self,
        n_components: int | str = 1,
        *,
        marginals: str = "gaussian",
        shrinkage: float | str = "auto",
        missing_values: Any = np.nan,
        min_value: Any = "auto",
        max_value: Any = np.inf,
        add_indicator: bool = False,
        keep_empty_features: bool = False,
        sample_posterior: bool = False,
        copy: bool = True,
        max_iter: int = 200,
        tol: float = 0.01,
        n_jobs: int | None = None,
        random_state: Seed = None,
    ) -> None:
        self.n_components = n_components
        self.marginals = marginals
        self.shrinkage = shrinkage
        self.missing_values = missing_values
        self.min_value = min_value
        self.max_value = max_value
        self.add_indicator = add_indicator
        self.keep_empty_features = keep_empty_features
        self.sample_posterior = sample_posterior
        self.copy = copy
        self.max_iter = max_iter
        self.tol = tol
        self.n_jobs = n_jobs
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit the model to the observed cells.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            Numbers, with gaps.
        y : None
            Ignored.

        Returns
        -------
        self : GaussianImputer
        """
        check_settings(self, RULES)
        values = read_numbers(X, self.missing_values)
        check_size(values.shape, 1 if self.n_components == "auto" else int(self.n_components))
        scaling = Scaling.fit(values)
        bounds, limits = read_bounds(self.min_value, self.max_value, scaling.minimum)
        if self.n_components == "auto" or self.marginals == "empirical":
            # Local slopes and the tails of normal scores say nothing beyond the data.
            limits = np.clip([scaling.minimum, scaling.maximum], *limits)
        rng = as_generator(self.random_state)
        with single_threaded_blas():
            members, gaussian, last = fit_members(
                scaling.training_rows(values),
                None if self.n_components == "auto" else int(self.n_components),
                self.marginals == "empirical",
                None if self.shrinkage == "auto" else float(self.shrinkage),
                self._em(),
                rng,
            )
        if not last.converged:
            message = f"EM did not converge in {self.max_iter} iterations. Raise max_iter or tol."
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        with np.errstate(over="ignore"):  # the square of a scale of 1e200 is not a float
            covariance = scaling.spread(scaling.spread(gaussian.moments.covariances[0]).T)
        gappy = np.where(scaling.n_observed < len(values), np.nan, 0)[None]
        indicator = MissingIndicator(error_on_new=False).fit(gappy) if self.add_indicator else None

        # Nothing is stored before this point, so a failed refit leaves the last fit whole.
        validate_data(self, X, skip_check_array=True)
        self._model = Model(len(values), scaling, tuple(members), bounds, limits)
        self._kept = np.flatnonzero((scaling.n_observed > 0) | self.keep_empty_features)
        self._rng = np.random.default_rng(rng.integers(2**63))
        self.mean_, self.covariance_ = scaling.restore(gaussian.moments.means)[0], covariance
        self.shrinkage_, self.indicator_ = gaussian.prior.n_rows, indicator
        self.n_iter_, self.converged_ = last.n_iter, last.converged
        return self

    def transform(self, X: Any) -> Array:
        """Fill the gaps.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            Numbers, with gaps.

        Returns
        -------
        filled : ndarray of shape (n_samples, n_features_out)
            Of dtype float32 if `X` is, and else float64.
        """
        values = self._read(X)
        if len(self._kept) < values.shape[1]:
            dropped = np.delete(self._names_in(None), self._kept).tolist()
            warnings.warn(
                f"Skipping features without any observed values: {dropped}. "
                "Set keep_empty_features=True to keep them.",
                stacklevel=3,
            )
        in_place = not self.copy and values.flags.writeable
        if self.sample_posterior:
            return self._tabulate(self._model.draw, values, in_place, self._rng)
        return self._tabulate(self._model.fill, values, in_place)

    def transform_std(self, X: Any) -> Array:
        """Return the conditional standard deviation of each fill, before any bound applies.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            Numbers, with gaps.

        Returns
        -------
        std : ndarray of shape (n_samples, n_features_out)
            Aligned with `transform`. Observed cells, indicators, and columns that were constant
            or empty in `fit` have 0.
        """
        values = self._read(X)
        std = self._tabulate(self._model.std, values)
        std[:, len(self._kept) :] = 0
        return std

    def sample(self, X: Any, n_samples: int = 1, random_state: Seed = None) -> Array:
        """Draw completed tables for multiple imputation, each under its own parameters.

        Parameters
        ----------
        X : array-like or data frame of shape (n_rows, n_features)
            Numbers, with gaps. For inference, pass the table that was fitted: only then does the
            uncertainty of the parameters reflect where the gaps are.
        n_samples : int, default=1
            The number of tables.
        random_state : int, RandomState, Generator or None, default=None
            Seeds the draws.

        Returns
        -------
        tables : ndarray of shape (n_samples, n_rows, n_features_out)
        """
        values, rng = self._read(X), as_generator(random_state)
        integer(1).check("n_samples", n_samples)
        models = draw_models(self._model, values, self.shrinkage_, self._em(), rng)
        with single_threaded_blas():
            return np.array(
                [self._tabulate(next(models).draw, values, rng=rng) for _ in range(n_samples)]
            )

    def score_samples(self, X: Any) -> Array:
        """Return the log density of each row's observed cells.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            Numbers, with gaps.

        Returns
        -------
        log_density : ndarray of shape (n_samples,)
            Columns that were constant or empty in `fit` do not count.
        """
        values = self._read(X)
        tasks = [(values[rows],) for rows in row_chunks(values.shape, self._model.max_components)]
        with single_threaded_blas():
            return np.concatenate(
                [*parallel_map(self._model.log_density, tasks, self.n_jobs, threads=True)]
            )

    def score(self, X: Any, y: Any = None) -> float:
        """Return the mean of `score_samples`, so that a search needs no target."""
        return float(self.score_samples(X).mean())

    def inverse_transform(self, X: Any) -> Array:
        """Put the gaps back where the indicators mark them. Needs `add_indicator=True`.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features_out)
            A result of `transform`.

        Returns
        -------
        X_original : ndarray of shape (n_samples, n_features)
            Columns that `transform` dropped are all gaps.
        """
        check_is_fitted(self)
        if self.indicator_ is None:
            raise ValueError("inverse_transform needs indicators. Fit with add_indicator=True.")
        values, marked = read_numbers(X, np.nan), self.indicator_.features_
        n_kept, n_out = len(self._kept), len(self._kept) + len(marked)
        if values.shape[1] != n_out:
            raise ValueError(f"X has {values.shape[1]} columns, but transform returns {n_out}.")
        marker = np.nan if marks_with_nan(self.missing_values) else self.missing_values
        original = np.full((len(values), self.n_features_in_), marker, values.dtype)
        original[:, self._kept] = values[:, :n_kept]
        original[:, marked] = np.where(values[:, n_kept:] != 0, marker, original[:, marked])
        return original

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """Return the names of the columns that are kept, then those of the indicators."""
        names = self._names_in(input_features)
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

    def _em(self) -> EM:
        return EM(self.max_iter, self.tol, self.n_jobs)

    def _names_in(self, input_features: Any) -> Array:
        return OneToOneFeatureMixin.get_feature_names_out(self, input_features)

    def _read(self, X: Any) -> Array:
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        values = read_numbers(X, self.missing_values)
        unnamed = isinstance(X, np.ndarray) and not hasattr(self, "feature_names_in_")
        # scikit-learn's checks take as long as filling a row, so they run where they can object.
        if not unnamed or values.shape[1] != self.n_features_in_:
            validate_data(self, X, reset=False, skip_check_array=True)
        return values

    def _tabulate(
        self,
        answer: Callable[..., Array],
        values: Array,
        in_place: bool = False,
        rng: np.random.Generator | None = None,
    ) -> Array:
        """Lay out `answer` for each chunk as the kept columns, followed by the indicators."""
        marked = [] if self.indicator_ is None else self.indicator_.features_
        n_kept = len(self._kept)
        kept = slice(None) if n_kept == values.shape[1] else self._kept
        if in_place and n_kept == values.shape[1] and not len(marked):
            table = values
        else:
            table = np.empty((len(values), n_kept + len(marked)), values.dtype)
            table[:, n_kept:] = np.isnan(values[:, marked])
        chunks = row_chunks(values.shape, self._model.max_components)
        tasks = [(values[rows], *([] if rng is None else rng.spawn(1))) for rows in chunks]
        with single_threaded_blas():
            for rows, part in zip(
                chunks, parallel_map(answer, tasks, self.n_jobs, threads=True), strict=True
            ):
                table[rows, :n_kept] = part[:, kept]
        return table
