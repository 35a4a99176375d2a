"""A covariance function of the user's own, differentiated by central differences."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from skgprn._arrays import Array, chunks, thinned
from skgprn._inputs.columns import CONTINUOUS, LABELS, as_days
from skgprn.kernels._base import Kernel, Role, format_value
from skgprn.kernels._binding import DURATIONS, Binder, Default, LogNormal
from skgprn.kernels._factors import Factor, Pullback
from skgprn.kernels._terms import Term

_STEP = 1e-5  # in a log value: the cube root of the rounding error suits central differences
_BLOCK = 32  # rows whose Gram matrix is built to read off their variances


@dataclass(frozen=True, eq=False)
class CustomFactor(Factor):
    """`values` has the positions in `x` of each log value, in the shape that the user gave."""

    function: Callable[..., Any]
    values: dict[str, Array]
    spreads: Array

    @property
    def positions(self) -> Array:
        return np.concatenate([self.lengths, *map(np.ravel, self.values.values())])

    def _call(self, x: Array, A: Array, B: Array) -> Array:
        values = {name: np.exp(x[positions]) for name, positions in self.values.items()}
        A, B = A[:, self.columns], B[:, self.columns]
        try:
            result = np.asarray(self.function(A, B, **values), float)
        except ValueError as error:
            error.add_note(f"Custom passed {A.shape[1]} column(s). Name others in `columns`.")
            raise
        if result.shape != (len(A), len(B)):
            raise ValueError(
                f"The function of Custom got {len(A)} and {len(B)} rows, so it must return a "
                f"matrix of shape {(len(A), len(B))}; got {result.shape}."
            )
        return result / values.get("amplitude", 1.0) ** 2  # which the term applies again

    def _differentiable(self, at: Callable[[Array], Array], x: Array) -> tuple[Array, Pullback]:
        """Return `at(x)`, and its pullback by central differences."""

        def pullback(G: Array, scale: float, grad: Array) -> None:
            for position in self.positions:
                step = _STEP * (np.arange(len(x)) == position)
                grad[position] += scale * np.vdot(G, at(x + step) - at(x - step)) / (2 * _STEP)

        return at(x), pullback

    def gram(self, x: Array, A: Array, B: Array) -> tuple[Array, Pullback]:
        pairs = list(zip(A, B, strict=True))
        return self._differentiable(lambda x: np.array([self._call(x, a, b) for a, b in pairs]), x)

    def diagonal(self, x: Array, X: Array) -> tuple[Array, Pullback]:
        blocks = [X[rows] for rows in chunks(len(X), _BLOCK)]
        return self._differentiable(
            lambda x: np.concatenate([self._call(x, A, A).diagonal() for A in blocks]), x
        )

    def inverse_lengths(self, x: Array) -> Array:
        return 1 / np.where(self.spreads > 0, self.spreads, np.inf)


class Custom(Kernel):
    """Your own covariance function, ``amplitude² function(A, B, **values)``.

    Parameters
    ----------
    function : callable
        Takes arrays of shapes (n, d) and (m, d) and the named values, and returns the (n, m)
        covariances. It needs no derivative. Dates arrive as days since 1970, and labels as codes.
        To store the model, define the function at the top level of a module.
    amplitude : float, LogNormal or None, default=1.0
        A factor on the standard deviation, learned like any other kernel's. A function with an
        argument of this name gets it, and applies it itself.
    columns : str, int, list or None, default=None
        Names or positions of the columns to pass; None means the numbers and dates.
    fixed : str or list of str, default=()
        Names of the values not to learn.
    **values : float, duration, LogNormal or list of them
        The function's positive values: a start or a prior for each. A duration arrives as days.

    Examples
    --------
    >>> import numpy as np
    >>> from skgprn.kernels import Custom
    >>> def triangle(A, B, width):
    ...     return np.maximum(1 - np.abs(A - B.T) / width, 0)
    >>> Custom(triangle, width=4.0)([[0.0], [1.0]]).round(2)
    array([[1.  , 0.75],
           [0.75, 1.  ]])
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        amplitude: Any = 1.0,
        columns: Any = None,
        fixed: Any = (),
        **values: Any,
    ) -> None:
        self.function = function
        self.amplitude = amplitude
        self.columns = columns
        self.fixed = fixed
        for name, value in values.items():
            if name.startswith("_") or "__" in name or hasattr(self, name):
                raise ValueError(f"Custom cannot have a value named {name!r}. Rename it.")
            setattr(self, name, value)

    def _values(self) -> dict[str, Any]:
        own = self._get_param_names()
        return {k: v for k, v in vars(self).items() if k not in own and not k.startswith("_")}

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the arguments by name, with the function's values among them.

        Parameters
        ----------
        deep : bool, default=True
            Also return the parameters of arguments that are estimators.

        Returns
        -------
        dict
            The arguments.
        """
        return super().get_params(deep) | self._values()

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        usual = {"amplitude": "1", "columns": "None", "fixed": "[]"}
        shown = {name: format_value(getattr(self, name)) for name in [*usual, *self._values()]}
        changed = [f", {name}={text}" for name, text in shown.items() if text != usual.get(name)]
        return f"Custom({getattr(self.function, '__name__', self.function)}{''.join(changed)})"

    def _bind(self, binder: Binder, role: Role) -> list[Term]:
        amplitude, own = self._bind_amplitude(binder, role), {}
        try:
            signature = inspect.signature(self.function)
            if "amplitude" in signature.parameters:
                own["amplitude"] = np.array(amplitude)
            signature.bind(None, None, **self._values(), **own)
        except TypeError as error:
            raise ValueError(
                "The function of Custom must take two arrays and the values "
                f"{list(self._values())}: {error}."
            ) from None
        return [Term((amplitude,), (self._factor(binder, own),))]

    def _factor(self, binder: Binder, values: dict[str, Array]) -> Factor:
        """Register the function's values beside those in `values`, and try it on some rows."""
        columns = binder.columns(self, CONTINUOUS if self.columns is None else CONTINUOUS + LABELS)
        for name, given in self._values().items():
            # The units of a value are unknown, so its prior is centred on the user's start.
            starts = [e.median if isinstance(e, LogNormal) else e for e in np.ravel([given])]
            dated = [isinstance(start, DURATIONS) for start in starts]
            typical = [as_days(s) if isinstance(s, (Real, *DURATIONS)) else 1.0 for s in starts]
            positions = binder.value(self, name, Default(np.array(typical, float), 2.0), dated)
            values[name] = positions if np.size(given) > 1 else positions[0]
        none, spreads = np.empty(0, int), binder.spreads(columns)
        factor = CustomFactor(columns, none, 0 * spreads, self.function, values, spreads)
        rows = thinned(binder.X, _BLOCK)
        _check_covariance(factor._call(binder.table.start, rows, rows))
        return factor


def _check_covariance(matrix: Array) -> None:
    slack = 1e-6 * np.abs(matrix).max()
    if not np.abs(matrix - matrix.T).max() <= slack or np.linalg.eigvalsh(matrix)[0] < -slack:
        raise ValueError(
            "The function of Custom is no covariance: on some rows of X its matrix is not finite, "
            "symmetric and positive semi-definite."
        )
