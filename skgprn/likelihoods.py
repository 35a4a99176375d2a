"""Likelihoods: the distribution of an observation y, given the link's value f.

Give one as `likelihood`, or its name: ``"gaussian"``, ``"student_t"``, ``"poisson"`` or
``"negative_binomial"``. A fitted regressor keeps a copy with the learned values in `likelihood_`.
Each can be censored, through `censored` in ``fit``.
"""

import copy
from typing import Any, ClassVar, Self

import numpy as np
from scipy.special import betainc, betaln, expit, gammainc, gammaincc, gammaln, log_softmax, logit
from sklearn.base import BaseEstimator

from skgprn._arrays import TINY, Array, thinned
from skgprn._inputs.settings import NONE, POSITIVE
from skgprn._inputs.support import Support, censored_intervals
from skgprn._parameters import Parameters
from skgprn._quadrature import convolution, support
from skgprn._quadrature.convolution import Convolved
from skgprn._quadrature.truncated import truncated_mixture

__all__ = [
    "Contaminated",
    "Gaussian",
    "Likelihood",
    "NegativeBinomial",
    "Poisson",
    "StudentT",
    "Support",
]

Values = dict[str, Any]  # numbers, or arrays that broadcast against f
_CHECKED = 200  # values of y, with both ends, that are tried against a user's likelihood


def _at_rows(values: Values, shape: tuple[int, ...], rows: Array) -> Values:
    """Return these rows of the values, which broadcast to `shape`."""
    return {name: np.broadcast_to(value, shape)[rows] for name, value in values.items()}


class Likelihood(BaseEstimator):
    """Base class of the likelihoods. A subclass defines `log_density` and `sample`.

    Quadrature supplies the rest: the fit, censoring, means and quantiles. An output counts as
    discrete if all its draws are whole numbers.

    Attributes
    ----------
    learned : dict
        Set on the subclass: the positive values to learn, each with its start. Both methods get
        them as keyword arguments.
    values_ : dict
        In the `likelihood_` of a fitted regressor: the learned values.

    Examples
    --------
    >>> import numpy as np
    >>> from skgprn.likelihoods import Likelihood
    >>> class Bernoulli(Likelihood):
    ...     def log_density(self, y, f):
    ...         return y * f - np.logaddexp(0, f)
    ...     def sample(self, f, rng):
    ...         return rng.logistic(f) > 0
    """

    learned: ClassVar[dict[str, float]] = {}
    _log_spread = 5.0  # of the prior of a learned value's logarithm: wide, as its unit is unknown
    _in_units: tuple[str, ...] = ()  # the values that are standardised along with y

    def log_density(self, y: Array, f: Array, **values: Any) -> Array:
        """Return the log density, or log mass, of y, with its normalising constant.

        Parameters
        ----------
        y, f : ndarray
            Observations and the link's values, which broadcast against each other.
        **values : float or ndarray
            The learned values.

        Returns
        -------
        ndarray
            One value for each pair.
        """
        raise NotImplementedError(f"The likelihood {type(self).__name__} must define log_density.")

    def sample(self, f: Array, rng: np.random.Generator, **values: Any) -> Array:
        """Draw one observation for each entry of f.

        Parameters
        ----------
        f : ndarray
            The link's values.
        rng : numpy.random.Generator
            The source of randomness.
        **values : float or ndarray
            The learned values.

        Returns
        -------
        ndarray
            The draws, in the shape of f.
        """
        raise NotImplementedError(f"The likelihood {type(self).__name__} must define sample.")

    def _parameters(self, table: Parameters) -> Array:
        """Register what the likelihood learns, and return the positions of `theta`."""
        for name, start in self.learned.items():
            POSITIVE.check(f"The start of {name} in {type(self).__name__}.learned", start)
        return table.add(np.log(list(self.learned.values())), spread=self._log_spread)

    def _values(self, theta: Array) -> Values:
        """Name the values; the first axis of `theta` lists them."""
        return dict(zip(self.learned, np.exp(theta), strict=True))

    def _dispersion(self, values: Values) -> Any:
        """Return the dispersion of counts, whose variance is `mean + dispersion · mean²`."""
        return 0.0

    def _noisier(self, values: Values, factor: Any) -> Values:
        """Return the values under which the noise variance, or dispersion, is `factor` as large."""
        return values

    def _scaled(self, values: Values, unit: Any) -> Values:
        """Return the values for a y that is `unit` times as large."""
        return values | {name: values[name] * unit for name in self._in_units if name in values}

    def _fitted(self, values: Values, unit: float) -> Self:
        """Return a copy that shows these values in the user's units."""
        fitted = copy.copy(self)
        fitted.values_ = {name: float(value) for name, value in self._scaled(values, unit).items()}
        return fitted

    def _check(self, y: Array, name: Any) -> None:
        """Refuse measured values that this likelihood cannot have produced, at any f."""
        table, y = Parameters(), np.unique(y)
        slots = self._parameters(table)
        values, some = self._values(table.start[slots]), np.append(thinned(y, _CHECKED), y[-1:])
        f = np.append(support.ANY_F, some)
        with np.errstate(all="ignore"):
            densities = np.asarray(self.log_density(some[:, None], f, **values), float)
        if densities.shape != (len(some), len(f)) or np.isnan(densities).all():
            return  # the method is at fault, which `_checked` reports
        best = np.where(np.isfinite(densities), densities, -np.inf).max(axis=1)
        rng = np.random.default_rng(0)  # draws show whether the density is a probability mass
        discrete = support.is_whole(self._sample(np.linspace(-1, 1, 100), rng, values)[None])
        for i in np.flatnonzero((best == -np.inf) | (discrete[0] & (best > 1e-3))):
            found = "no finite log density" if best[i] < 0 else "a probability above 1"
            raise ValueError(
                f"Output {name!r} has the value {some[i]:g}, to which the likelihood "
                f"{type(self).__name__} gives {found}. Recode or drop such values, or mend "
                "log_density, which must include its normalising constant."
            )

    def _checked(self, method: str, shape: tuple, values: Values, *arguments: Any) -> Array:
        """Call a method that the user may have written, and refuse NaN or a wrong shape."""
        with np.errstate(all="ignore"):
            result = np.asarray(getattr(self, method)(*arguments, **values), float)
        if result.shape != shape or np.isnan(result).any():
            flaw = "NaN" if result.shape == shape else f"shape {result.shape} in place of {shape}"
            raise ValueError(
                f"{method} of the likelihood {type(self).__name__} returned {flaw}. It must work "
                "element by element, for any real f and every value of y."
            )
        return result

    def _log_density(self, y: Array, f: Array, values: Values) -> Array:
        return self._checked("log_density", np.broadcast_shapes(y.shape, f.shape), values, y, f)

    def _sample(self, f: Array, rng: np.random.Generator, values: Values) -> Array:
        return self._checked("sample", f.shape, values, f, rng)

    def _log_tail(self, y: Array, f: Array, side: Array, values: Values) -> Array:
        """Return the log mass at or below (`side` -1) or at or above (1) y (n, 1), for f (n, m)."""
        typical = {name: np.median(value) for name, value in values.items()}
        return support.log_tail(self._log_density, self._sample, typical, y, f, side)

    def _log_terms(self, y: Array, f: Array, side: Array | None, values: Values) -> Array:
        """Return the same, but the log density in the rows whose `side` is 0."""
        if side is None or not side.any():
            return self._log_density(y, f, values)
        terms, rows = np.empty(f.shape), side[:, 0] != 0
        terms[rows] = self._log_tail(y[rows], f[rows], side[rows], _at_rows(values, y.shape, rows))
        if not rows.all():
            terms[~rows] = self._log_density(y[~rows], f[~rows], _at_rows(values, y.shape, ~rows))
        return terms

    def _convolve(
        self, y: Array, mean: Array, variance: Array, values: Values, side: Array | None = None
    ) -> Convolved:
        """Return `log ∫ p(y | f) N(f | mean, variance) df` (n, J), and its slopes in the mean.

        y and `side` are (n, 1).
        """
        parts = y, 0 if side is None else side, *values.values()
        columns = np.array([np.broadcast_to(part, mean.shape).reshape(-1, 1) for part in parts])

        def log_density(entries: Array, f: Array) -> Array:
            y, side, *own = columns[:, entries]
            return self._log_terms(y, f, side, dict(zip(values, own, strict=True)))

        return convolution.adaptive(log_density, mean, variance)

    def _support(self, mixtures: Array, values: Values) -> Array:
        """Return sorted values (n, m) of y that span its distribution under mixtures (n, 3, J)."""
        return support.from_draws(self._sample, values, mixtures)


class _ScaleMixture(Likelihood):
    """Noise added to f, from a mixture of Gaussians, so that its integrals are in closed form.

    Its scale `noise` is the amplitude of the kernel's `White` term. Inside the models, y and f
    are standardised. Unless a subclass says otherwise, the mixture is a single Gaussian.
    """

    support: Support | None = None
    _in_units = "noise", "error_scale", "error_shift"

    def __init__(self, support: Support | None = None) -> None:
        self.support = support

    def _widths(self, noise: Any, **values: Any) -> tuple[Array, Array]:
        """Return the Gaussians' log weights and variances, listed on a new first axis."""
        variances = np.square(noise)[None]
        return np.zeros(variances.shape), variances

    def _shifts(self, noise: Any, **values: Any) -> Array:
        """Return the Gaussians' means, listed likewise."""
        return np.zeros((1, *np.shape(noise)))

    def _check(self, y: Array, name: Any) -> None:
        """Any number can be observed."""

    def _mean(self, noise: Any, **values: Any) -> Any:
        """Return what the noise adds to a prediction's mean."""
        return 0.0

    def _variance(self, noise: Any, **values: Any) -> Any:
        """Return what the noise adds to a prediction's variance."""
        return noise**2

    def _noisier(self, values: Values, factor: Any) -> Values:
        return self._scaled(values, np.sqrt(factor))

    def log_density(self, y: Array, f: Array, **values: Any) -> Array:
        return self._convolve(np.asarray(y), np.asarray(f), np.zeros(()), values).log_z

    def sample(self, f: Array, rng: np.random.Generator, **values: Any) -> Array:
        log_weights, variances = self._widths(**values)
        shifts = np.broadcast_to(self._shifts(**values), variances.shape)
        chosen = rng.choice(len(variances), np.shape(f), p=np.exp(log_weights))
        return rng.normal(f + shifts[chosen], np.sqrt(variances[chosen]))

    def _convolve(
        self, y: Array, mean: Array, variance: Array, values: Values, side: Array | None = None
    ) -> Convolved:
        return self._convolve_intervals(*censored_intervals(y, y, side), mean, variance, values)

    def _convolve_intervals(
        self, low: Array, high: Array, mean: Array, variance: Array, values: Values,
        concave: bool = False,
    ) -> Convolved:  # fmt: skip
        """Convolve for a y known to lie between `low` and `high`; see `truncated_mixture`."""
        low, high = low - mean, high - mean
        lifted = {name: np.array(v, ndmin=low.ndim) for name, v in values.items()}
        log_weights, widths = self._widths(**lifted)
        if len(widths) == 1 and np.array_equal(low, high):
            return convolution.gaussian(low, variance + widths[0])
        shifts = self._shifts(**lifted)
        return truncated_mixture(low, high, variance, np.exp(log_weights), shifts, widths, concave)


class Gaussian(_ScaleMixture):
    """Gaussian noise. Its standard deviation is the amplitude of the `White` kernel term.

    Parameters
    ----------
    support : Support, default=None
        The values that the output can take, to which f plus the noise is rounded. None is any.
    """


class StudentT(_ScaleMixture):
    """Noise with heavy tails. Its scale is the amplitude of the `White` kernel term.

    Parameters
    ----------
    dof : float, default=None
        The degrees of freedom. None learns them, above 2.
    support : Support, default=None
        The values that the output can take, to which f plus the noise is rounded. None is any.
    """

    _dof_spread = 1.5  # of the prior of log(dof - 2): from barely a variance to nearly Gaussian
    _n_widths = 40  # Gaussians, whose sum follows the tails for thousands of deviations

    def __init__(self, dof: float | None = None, support: Support | None = None) -> None:
        self.dof = dof
        self.support = support

    def _parameters(self, table: Parameters) -> Array:
        (POSITIVE | NONE).check("dof of StudentT", self.dof)
        return table.add([np.log(3.0)] if self.dof is None else [], spread=self._dof_spread)

    def _values(self, theta: Array) -> Values:
        return {"dof": 2 + np.exp(theta[0]) if self.dof is None else float(self.dof)}

    def _widths(self, noise: Any, **values: Any) -> tuple[Array, Array]:
        """Discretise the gamma distribution of the precision, by the trapezoid rule in its log."""
        shape = np.zeros(np.shape(noise)) + values["dof"] / 2
        steps = np.arange(self._n_widths).reshape(-1, *[1] * shape.ndim)
        top = np.log(1 + 6 / np.sqrt(shape) + 10 / shape)
        log_precisions = top - steps * np.minimum(0.9 / np.sqrt(shape + 0.7), 0.6 + 0.2 / shape)
        log_weights = log_softmax(shape * (log_precisions - np.exp(log_precisions)), axis=0)
        return log_weights, np.square(noise) * np.exp(-log_precisions)

    def _variance(self, noise: Any, **values: Any) -> Any:
        with np.errstate(divide="ignore"):
            return noise**2 * values["dof"] / np.maximum(values["dof"] - 2, 0.0)

    def log_density(self, y: Array, f: Array, **values: Any) -> Array:
        dof, scale = values["dof"], values["noise"]
        kernel = -(dof + 1) / 2 * np.log1p(((y - f) / scale) ** 2 / dof)
        return kernel - np.log(scale * np.sqrt(dof)) - betaln(dof / 2, 0.5)


class Contaminated(_ScaleMixture):
    """Gaussian noise with a tail: now and then, a far wider Gaussian is added to it.

    The tail's rate and scale are learned, and so is its shift if it clearly lies to one side. It
    then keeps the mean of y.

    Parameters
    ----------
    support : Support, default=None
        The values that the output can take, to which f plus the noise is rounded. None is any.
    """

    _highest_rate = 0.25  # beyond this the tail would be a second kind of noise

    def _parameters(self, table: Parameters) -> Array:
        return table.add(self._start(0.02, 1.0, 0.0), spread=[1.5, 2.0, 1.5])

    def _start(self, rate: float, scale: float, shift: float) -> Array:
        """Return the `theta` that stands for these values."""
        share = np.clip(rate / self._highest_rate, 1e-6, 0.9)
        return np.array([logit(share), np.log(scale), shift / scale])

    def _values(self, theta: Array) -> Values:
        rate, scale = self._highest_rate * expit(theta[0]), np.exp(theta[1])
        return {"error_rate": rate, "error_scale": scale, "error_shift": theta[2] * scale}

    def _widths(self, noise: Any, **values: Any) -> tuple[Array, Array]:
        noise, rate, scale = np.broadcast_arrays(noise, values["error_rate"], values["error_scale"])
        return np.log([1 - rate, rate]), np.array([noise**2, noise**2 + scale**2])

    def _shifts(self, noise: Any, error_shift: Any = 0.0, **values: Any) -> Array:
        return np.array(np.broadcast_arrays(np.zeros(np.shape(noise)), error_shift))

    def _mean(self, noise: Any, error_shift: Any = 0.0, **values: Any) -> Any:
        return values["error_rate"] * error_shift

    def _variance(self, noise: Any, error_shift: Any = 0.0, **values: Any) -> Any:
        rate = values["error_rate"]
        return noise**2 + rate * (values["error_scale"] ** 2 + (1 - rate) * error_shift**2)


class _Counts(Likelihood):
    """Counts of mean `exp(f)` and variance `mean + dispersion · mean²`."""

    def _log_constant(self, y: Array, values: Values) -> Array:
        """Return the terms of the log mass that do not depend on f."""
        return -gammaln(y + 1)

    def _tail(self, count: Array, rate: Array, upper: Array, values: Values) -> Array:
        """Return the mass below `count`, or where `upper`, that at or above it."""
        return np.where(upper, gammainc(count, rate), gammaincc(count, rate))

    def _check(self, y: Array, name: Any) -> None:
        if ((y < 0) | (y != np.round(y))).any():
            flaw = "negative" if (y < 0).any() else "fractional"
            raise ValueError(
                f"Output {name!r} has {flaw} values, but counts are whole numbers of at least 0. "
                'Use likelihood="gaussian", or for rates give the counts and an exposure.'
            )

    def _log_tail(self, y: Array, f: Array, side: Array, values: Values) -> Array:
        count, f = y + (side < 0), f.clip(-300, 300)
        tail = np.where(count > 0, self._tail(np.maximum(count, 1), np.exp(f), side > 0, values), 1)
        # Where the sum underflows, its first term is nearly all of it.
        return np.where(tail > TINY, np.log(tail + TINY), self.log_density(y, f, **values))

    def _convolve(
        self, y: Array, mean: Array, variance: Array, values: Values, side: Array | None = None
    ) -> Convolved:
        result = convolution.counts(y[:, 0], mean, variance, self._dispersion(values))
        result.log_z[:] += self._log_constant(y, values)
        if side is not None and (rows := side[:, 0] != 0).any():
            own = _at_rows(values, mean.shape, rows)
            censored = super()._convolve(y[rows], mean[rows], variance[rows], own, side[rows])
            for whole, part in zip(result, censored, strict=True):
                whole[rows] = part
        return result

    def _support(self, mixtures: Array, values: Values) -> Array:
        return support.of_counts(mixtures, self._dispersion(values))


class Poisson(_Counts):
    """Counts with mean ``exp(f)``, times any exposure.

    With the default kernels it is fitted as :class:`NegativeBinomial`, whose extra spread may
    vanish. With a kernel of your own it is exact.
    """

    def log_density(self, y: Array, f: Array, **values: Any) -> Array:
        return y * f - np.exp(f) + self._log_constant(y, values)

    def sample(self, f: Array, rng: np.random.Generator, **values: Any) -> Array:
        return rng.poisson(np.exp(np.minimum(f, support.LOG_LARGEST_COUNT)))


class NegativeBinomial(_Counts):
    """Counts with mean ``exp(f)``, times any exposure, and variance ``mean + mean² / size``.

    The size is learned.
    """

    learned, _log_spread = {"size": 20.0}, 3.0

    def _dispersion(self, values: Values) -> Any:
        return 1 / values["size"]

    def _noisier(self, values: Values, factor: Any) -> Values:
        return {"size": values["size"] / factor}

    def _log_constant(self, y: Array, values: Values) -> Array:
        size = values["size"]
        return -betaln(y + 1, size) - np.log(y + size) - y * np.log(size)

    def _tail(self, count: Array, rate: Array, upper: Array, values: Values) -> Array:
        size = values["size"]
        above = betainc(count, size, rate / (rate + size))
        below = betainc(size, count, size / (rate + size))
        return np.where(upper, above, below)

    def log_density(self, y: Array, f: Array, **values: Any) -> Array:
        inflation = np.logaddexp(0, f - np.log(values["size"]))
        return y * f - (y + values["size"]) * inflation + self._log_constant(y, values)

    def sample(self, f: Array, rng: np.random.Generator, **values: Any) -> Array:
        frailty = rng.gamma(values["size"], 1 / values["size"], np.shape(f))
        return Poisson().sample(f + np.log(frailty + TINY), rng)
