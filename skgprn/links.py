"""Links, which combine the values of several latent GPs in one row.

Give one as `link` to :class:`~skgprn.LatentGPRegressor`. Any NumPy function of K arrays is a link
too. A link works in the units of y, or of the log rate for counts, and needs no derivative.
"""

import copy
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator

from skgprn._arrays import Array, log_sum_exp
from skgprn._inputs.settings import AUTO, NONE, NOT_ZERO, POSITIVE
from skgprn._parameters import Parameters
from skgprn._quadrature.gaussian_sum import GaussianSum, latents_at, lattice, linearised, single

__all__ = ["Function", "Link", "LogSumExp", "Product", "Sum"]


class Link(BaseEstimator):
    """Base class of the links. A subclass defines `__call__`, for at most four latents.

    Attributes
    ----------
    centres_, units_ : ndarray of shape (n_latents,)
        In the `link_` of a fitted regressor: each latent's first value, and the change of it that
        moves the link by about the spread of the data. Priors are stated in these.
    """

    # Inside the models all is standardised: latent k is `centres_[k] + units_[k] F[k]`, and the
    # link's value is `centre_ + unit_ z`. `theta` holds what the link learns.
    _default_latents: int | None = None
    isolated_ = 0.0  # the chance that a row is an event by itself; only default events have any
    _max_latents: float = 4  # the quadrature's cost is exponential in their number

    def __call__(self, *latents: Array) -> Array:
        """Combine the latents.

        Parameters
        ----------
        *latents : ndarray
            One array for each latent GP, all of one shape.

        Returns
        -------
        ndarray
            The combined values, in that shape.
        """
        raise NotImplementedError(f"The link {type(self).__name__} must define __call__.")

    def _check_count(self, n_latents: int) -> None:
        """Refuse more latents than the quadrature can afford."""
        if n_latents > self._max_latents:
            raise ValueError(
                f"The link {self!r} takes at most {self._max_latents} latent functions; got "
                f"{n_latents} kernels. Add kernels together into fewer latents."
            )

    def _bind(self, n_latents: int, centre: float, unit: float) -> Self:
        """Return a copy for data of this centre and spread."""
        bound = copy.copy(self)
        bound.centre_, bound.unit_ = centre, unit
        bound.centres_, bound.units_ = bound._locate(n_latents)
        return bound

    def _locate(self, n_latents: int) -> tuple[Array, Array]:
        """Find latents that give the data's centre, and the step in each that gives its spread.

        Nothing is known of the link, so each latent in turn tries steps of every size.
        """
        sizes = np.concatenate([2.0 ** np.arange(-60, 60, 0.125) * s for s in (1, self.unit_)])
        sizes, zero = np.sort(sizes), np.zeros((n_latents, 1))
        centres = zero if np.isfinite(self._raw(zero)).all() else zero + 1

        def misfits(base: Array, k: Any, steps: Array, target: Any) -> Array:
            """Return the link's distances from `target`, with latent k moved by these steps."""
            moved = self._raw(base + np.eye(n_latents)[:, [k]] * steps)
            return np.nan_to_num(np.abs(moved - target) / self.unit_, nan=np.inf)

        steps = np.append(0.0, np.outer(sizes, [1, -1]))
        for k in np.repeat(np.arange(n_latents), 8):  # each round gains over a digit
            # The least step that comes within a tenth of the spread, or else the best.
            centres[k] += steps[np.maximum(misfits(centres, k, steps, self.centre_), 0.1).argmin()]
        units = np.ones((n_latents, 1))
        for k in np.tile(np.arange(n_latents), 2):  # a product needs its other factors switched on
            base = centres + units * (np.arange(n_latents) != k)[:, None]
            reached = misfits(base, k, sizes, self._raw(base)) >= 1
            units[k] = sizes[reached.argmax()] if reached.any() and not reached[0] else 1.0
        return centres[:, 0], units[:, 0]

    def _parameters(self, table: Parameters, counts: bool) -> Array:
        """Register what the link learns, and return the positions of `theta`."""
        return np.empty(0, int)

    def _fitted(self, theta: Array) -> Self:
        """Return the link with what it learned, in the user's units."""
        return self

    def _raw(self, latents: Array) -> Array:
        """Call the link on latents (K, ...) in the user's units, and refuse a wrong shape."""
        with np.errstate(all="ignore"):
            values = self(*latents)
        if np.shape(values) != latents.shape[1:]:
            raise ValueError(
                f"The link {self!r} returned shape {np.shape(values)} for {len(latents)} arrays of "
                f"shape {latents.shape[1:]}. It must work element by element."
            )
        return np.asarray(values, float)

    def _natural(self, latents: Array) -> Array:
        """Turn standardised latents (K, ...) into the user's units."""
        return (self.centres_ + self.units_ * latents.T).T

    def _components(self, latents: Array) -> Array:
        """Turn latents (K, ...) into the components that users see, in place; variances alike."""
        return latents

    def _standardised(self, latents: Array, theta: Array) -> Array:
        """Return z for standardised latents (K, ...), which may be overwritten."""
        natural = self._natural(latents)
        values = self._raw(natural)
        if np.isnan(values).any():
            example = natural[:, np.isnan(values)][:, 0]
            raise ValueError(
                f"The link {self!r} returned NaN for the latent values {example.tolist()}. They "
                "can be any real numbers: take exp of one that has to be positive."
            )
        with np.errstate(over="ignore"):
            return ((values - self.centre_) / self.unit_).clip(-1e50, 1e50)

    def _split(self, variance: Array) -> tuple[Array, Array]:
        """Split the latents' variances (n, K) by whether the link is linear in that direction.

        Return a root (n, K, D) of the part that needs quadrature, and the variance (n,) that the
        rest adds to z.
        """
        root = np.sqrt(variance)[:, :, None] * np.eye(variance.shape[1])
        return root, np.zeros(len(variance))

    def _gaussian_sum(
        self, mean: Array, variance: Array, theta: Array, coarse: bool = False
    ) -> GaussianSum:
        """Return the distribution of z for independent Gaussian latents (n, K)."""
        root, shared = self._split(variance)
        grid = lattice(root.shape[2], coarse)
        values = self._standardised(latents_at(grid.points, mean, root), theta)
        return linearised(grid, values, root, shared)

    def _n_points(self, n_latents: int, coarse: bool = False) -> int:
        """Return how often `_gaussian_sum` evaluates the link for one row."""
        dimension = self._split(np.ones((1, n_latents)))[0].shape[2]
        return len(lattice(dimension, coarse).points)


class Sum(Link):
    """The sum of the latents. Of one latent it is the identity: a plain latent GP."""

    _default_latents, _max_latents = 1, np.inf

    def __call__(self, *latents: Array) -> Array:
        return np.sum(latents, axis=0)

    def _locate(self, n_latents: int) -> tuple[Array, Array]:
        return self.centre_ * np.eye(n_latents)[0], np.full(n_latents, self.unit_)

    def _standardised(self, latents: Array, theta: Array) -> Array:
        return latents.sum(axis=0)

    def _gaussian_sum(
        self, mean: Array, variance: Array, theta: Array, coarse: bool = False
    ) -> GaussianSum:
        return single(mean, variance)

    def _n_points(self, n_latents: int, coarse: bool = False) -> int:
        return 1


@dataclass(repr=False, eq=False)
class LogSumExp(Link):
    """Neal's soft maximum ``η log Σ exp(F / η)``: whichever latent is on top shows.

    The first latent is the background. The others are events, whose means start well below it.
    It takes up to ten latents.

    Parameters
    ----------
    scale : float or "auto", default="auto"
        η, in the units of y or of the log rate; a negative one gives a soft minimum, for dips.
        "auto" learns it with its sign for measurements. It is 1 for counts, whose expected
        number is then a sum of causes, and in a direct call.
    relative : bool, default=False
        Measure each event from the background, so that ``F_k`` is the first latent plus its own.
        Events are then as likely where the background is high as where it is low.
    gap : float, default=None
        With `relative`, an event's latent that lies this far on the other side of zero makes an
        event of the other sign: ``η log(1 + Σ exp(-F_k / η - gap / |η|))`` is subtracted. None
        keeps to one sign.

    Examples
    --------
    >>> from skgprn.links import LogSumExp
    >>> print(LogSumExp(0.5)(3.0, -1.0).round(3))
    3.0
    >>> both = LogSumExp(0.5, relative=True, gap=10.0)
    >>> both([3.0, 3.0, 3.0], [2.0, -5.0, -12.0]).round(1)
    array([5., 3., 1.])
    """

    scale: float | str = "auto"
    _: KW_ONLY
    relative: bool = False
    gap: float | None = None

    _default_latents, _max_latents = 2, 10
    _first_scale = 0.5  # of the data's spread: about as soft as an event's flank is high

    def __call__(self, *latents: Array) -> Array:
        scale = 1.0 if self.scale == "auto" else float(self.scale)
        return scale * self._soft_maximum(np.array(latents, float) / scale, abs(scale))

    def _soft_maximum(self, latents: Array, scale: float) -> Array:
        """Return the link's value for latents (K, ...), both over η; they are overwritten."""
        if self.gap is None:
            return log_sum_exp(self._components(latents))
        mirrored = -self.gap / scale - latents
        mirrored[0] = 0.0
        return log_sum_exp(self._components(latents)) - log_sum_exp(mirrored)

    def _locate(self, n_latents: int) -> tuple[Array, Array]:
        """Check the arguments, and return the data's centre and spread for the latents.

        A soft minimum has negative units, which make it the soft maximum of standardised latents.
        """
        (AUTO | NOT_ZERO).check("scale", self.scale)
        (NONE | POSITIVE).check("gap", self.gap)
        if self.gap and not self.relative:
            raise ValueError(
                "A gap needs events that are relative. Set relative=True, or gap=None."
            )
        sign = 1.0 if self.scale == "auto" else np.sign(self.scale)
        centres = self.centre_ * (np.eye(n_latents)[0] if self.relative else np.ones(n_latents))
        return centres, np.full(n_latents, sign * self.unit_)

    def _components(self, latents: Array) -> Array:
        if self.relative:
            latents[1:] += latents[0]
        return latents

    @property
    def _sign(self) -> float:
        return float(np.sign(self.units_[0]))

    def _parameters(self, table: Parameters, counts: bool) -> Array:
        learned = self.scale == "auto" and not counts
        if counts and self._sign < 0:
            raise ValueError(f"scale must be positive for counts; got {self.scale!r}.")
        scale = abs(1.0 if self.scale == "auto" else float(self.scale)) / self.unit_
        start = np.log(self._first_scale if learned else scale)
        return table.add([start], spread=0.5, step=0.3, free=learned)

    def _fitted(self, theta: Array) -> Self:
        return copy.copy(self).set_params(scale=float(self.units_[0] * np.exp(theta[0])))

    def _standardised(self, latents: Array, theta: Array) -> Array:
        scale = np.exp(theta[0])
        latents *= 1 / scale
        return self._sign * scale * self._soft_maximum(latents, scale * self.unit_)

    def _shares(self, latents: Array, theta: Array) -> Array:
        """Return each standardised latent's share (K, ...) in a count; a dip's is negative."""
        scale = np.exp(theta[0])
        scaled = self._components(latents / scale)
        shares = np.exp(scaled - log_sum_exp(scaled.copy()))
        if self.gap is None:
            return shares
        dips = shares[0] * np.exp(np.minimum(-(self.gap / self.unit_ + latents[1:]) / scale, 100.0))
        return np.concatenate([shares[:1] + dips.sum(axis=0), shares[1:] - dips])

    def _split(self, variance: Array) -> tuple[Array, Array]:
        """Leave only the latents' differences to quadrature: a common shift just adds to z."""
        n, n_latents = variance.shape
        root, shared = np.zeros((n, n_latents, n_latents - 1)), variance[:, 0]
        if self.relative:
            root[:, 1:] = np.sqrt(variance[:, 1:, None]) * np.eye(n_latents - 1)
            return root, np.ascontiguousarray(shared)
        for k in range(1, n_latents):  # the difference of latent k from those before it
            deviation = np.sqrt(shared + variance[:, k])
            root[:, :k, k - 1] = (-shared / deviation)[:, None]
            root[:, k, k - 1] = variance[:, k] / deviation
            shared = shared * variance[:, k] / deviation**2
        return root, np.ascontiguousarray(shared)

    def _gaussian_sum(
        self, mean: Array, variance: Array, theta: Array, coarse: bool = False
    ) -> GaussianSum:
        z = super()._gaussian_sum(mean, variance, theta, coarse)
        z.shared[:, 1:] *= not self.relative
        return z._replace(shared=self._sign * z.shared)


class Product(Link):
    """``a · exp(b)``: a function `a` under a positive envelope ``exp(b)``."""

    _default_latents = _max_latents = 2

    def __call__(self, *latents: Array) -> Array:
        if len(latents) != 2:
            raise ValueError(f"The link Product takes two kernels; got {len(latents)}.")
        return latents[0] * np.exp(latents[1])


class Function(Link):
    """A NumPy function as a link. A regressor wraps a plain function in this.

    Parameters
    ----------
    function : callable
        Takes one array for each latent, and combines them element by element.
    """

    def __init__(self, function: Callable[..., Array]) -> None:
        self.function = function

    def __call__(self, *latents: Array) -> Array:
        return self.function(*latents)

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        return f"Function({getattr(self.function, '__name__', self.function)})"
