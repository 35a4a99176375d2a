"""What all kernels share: sums, products, printing and the Gram matrix."""

import datetime
from collections.abc import Iterator
from dataclasses import dataclass
from functools import singledispatch
from itertools import chain
from typing import Any, Literal, TypeAlias, TypeVar, dataclass_transform

import numpy as np
from sklearn.base import BaseEstimator, clone

from skgprn._arrays import Array
from skgprn._docstrings import documented
from skgprn._inputs import Schema
from skgprn._inputs.clocks import without_pandas
from skgprn._inputs.columns import as_days
from skgprn._parameters import Parameters
from skgprn.kernels._binding import Binder, Default, LogNormal
from skgprn.kernels._factors import Factor
from skgprn.kernels._terms import Term, gram

# The amplitudes of a product multiply, so only one is learned in the units of y: the "scale". The
# others are "held" at their starts. In a held sum, the later addends are "relative" to the first.
Role: TypeAlias = Literal["scale", "held", "relative"]
T = TypeVar("T")

_documented = documented(
    amplitude="""amplitude : float, LogNormal or None, default=None
        The standard deviation, in the units of y. None is chosen from the data; a number is a
        starting value.""",
    length_scale="""length_scale : float, duration, LogNormal, list or None, default=None
        The distance over which the function changes, in the units of the columns. None and a
        prior give each column its own; one number is shared by all.""",
    columns="""columns : str, int, list or None, default=None
        Names or positions of the columns to read; None means all that this kernel can read.""",
    fixed="""fixed : str or list of str, default=()
        Names of the values not to learn.""",
    geometry="""rotate : bool, default=False
        On two or three columns, let the length scales lie along rotated axes.
    angles : float, list or None, default=None
        Starts for the angles of `rotate`, in degrees from the first column towards the second.
        Three columns have two more: from the first, and from the second, towards the third.
    units : list or None, default=None
        Under `rotate`, divide each column by this first. Columns in unlike units need it.
    metric : {"euclidean", "haversine"}, default="euclidean"
        "haversine" reads latitude and longitude, in this order and in degrees. There is then one
        length scale, in km, and distances are chords through the Earth.""",
)


@dataclass_transform(eq_default=False)
def kernel_class(cls: type[T]) -> type[T]:
    """Make a kernel's fields the arguments of its constructor, and complete its docstring.

    Their defaults are class attributes, so a kernel that was stored without one still has it.
    """
    return dataclass(eq=False, repr=False)(_documented(cls))


class Kernel(BaseEstimator):
    """Base class of the kernels, which combine by ``+`` and ``*``."""

    amplitude: Any
    fixed: Any

    def __getstate__(self) -> dict[str, Any]:
        return {name: without_pandas(value) for name, value in vars(self).items()}

    def __add__(self, other: Any) -> "Sum":
        return Sum(self, other)

    def __mul__(self, other: Any) -> "Product":
        return Product(self, other)

    def __call__(self, X: Any, Z: Any = None) -> Array:
        """Return the Gram matrix.

        A value left as None counts as 1 here, and a prior as its median.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            The rows.
        Z : array-like or data frame of shape (n_others, n_features), default=None
            The columns; None means X, and only then does white noise count.

        Returns
        -------
        ndarray of shape (n_samples, n_others)
            The covariances.
        """
        kernel = as_kernel(self)
        schema = Schema(X, kernel._sequences())
        rows = schema.encode(X)
        binder = Binder(schema, rows, Parameters(), direct=True)
        bound, x = binder.bind(kernel), binder.table.start
        values = gram(bound.terms, x, rows, rows if Z is None else schema.encode(Z))[0]
        if Z is None:
            values += np.eye(len(rows)) * bound.noise_variance(x)
        return values

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        defaults = type(self)().get_params()
        changed = (
            f"{name}={format_value(value)}"
            for name, value in self.get_params().items()
            if repr(value) != repr(defaults[name])
        )
        return f"{type(self).__name__}({', '.join(changed)})"

    def _leaves(self) -> Iterator["Kernel"]:
        """Return the parts that are neither sums nor products, from left to right."""
        yield self

    def _addends(self) -> Iterator["Kernel"]:
        yield self

    def _copy(self) -> "Kernel":
        """Return a copy that shares the arguments' values, far faster than `clone` would."""
        copy = object.__new__(type(self))
        copy.__dict__.update(vars(self))
        return copy

    def _is_only(self, kind: type) -> bool:
        return all(isinstance(leaf, kind) for leaf in self._leaves())

    def _has(self, kind: type) -> bool:
        return any(isinstance(leaf, kind) for leaf in self._leaves())

    def _sequences(self) -> list[tuple[Any, int]]:
        """Return (columns, k) for each part that reads text as sequences."""
        return []

    def _invalid(self, name: str, requirement: str) -> ValueError:
        """Return the error for an argument that does not meet this requirement."""
        given = getattr(self, name)
        return ValueError(f"{name} of {type(self).__name__} must {requirement}; got {given!r}.")

    def _fixed_names(self) -> list[str]:
        names = [self.fixed] if isinstance(self.fixed, str) else list(self.fixed or ())
        for name in names:
            if name not in self.get_params():
                raise ValueError(f"{type(self).__name__} has no value {name!r} to keep fixed.")
        return names

    def _learns_amplitude(self) -> bool:
        return any("amplitude" not in leaf._fixed_names() for leaf in self._leaves())

    def _factors(self, binder: Binder) -> tuple[Factor, ...]:
        """Register the values other than the amplitude, and return the correlation function."""
        return ()

    def _bind(self, binder: Binder, role: Role) -> list[Term]:
        """Register all the values, and return the kernel as a sum of terms."""
        return [Term((self._bind_amplitude(binder, role),), self._factors(binder))]

    def _bind_amplitude(
        self, binder: Binder, role: Role, share: float = 1.0, spread: float = 1.5
    ) -> int:
        """Register the amplitude. By default it is within a factor of 20 of the spread of y."""
        median = {"scale": share * binder.unit, "relative": share, "held": 1.0}[role]
        default = Default(np.array([median]), spread)
        return int(binder.value(self, "amplitude", default, held=role == "held")[0])


@dataclass(kw_only=True, eq=False, repr=False)
class ColumnKernel(Kernel):
    """A kernel that reads some columns of X."""

    amplitude: Any = None
    columns: Any = None
    fixed: Any = ()


@kernel_class
class _Pair(Kernel):
    k1: Any
    k2: Any

    def _leaves(self) -> Iterator[Kernel]:
        return chain(self.k1._leaves(), self.k2._leaves())

    def _copy(self) -> Kernel:
        return type(self)(self.k1._copy(), self.k2._copy())

    def _sequences(self) -> list[tuple[Any, int]]:
        return self.k1._sequences() + self.k2._sequences()


class Sum(_Pair):
    """The sum ``k1 + k2``: independent effects that add up.

    Parameters
    ----------
    k1, k2 : kernel
        The two parts.
    """

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        return f"{self.k1!r} + {self.k2!r}"

    def _addends(self) -> Iterator[Kernel]:
        return chain(self.k1._addends(), self.k2._addends())

    def _bind(self, binder: Binder, role: Role) -> list[Term]:
        second: Role = "relative" if role == "held" else role
        return self.k1._bind(binder, role) + self.k2._bind(binder, second)


class Product(_Pair):
    """The product ``k1 * k2``: rows are alike only if both parts find them alike.

    The amplitudes multiply, so only the first one that is not fixed is learned.

    Parameters
    ----------
    k1, k2 : kernel
        The two parts.
    """

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        return " * ".join(f"({k!r})" if isinstance(k, Sum) else repr(k) for k in (self.k1, self.k2))

    def _bind(self, binder: Binder, role: Role) -> list[Term]:
        first = self.k1._learns_amplitude() or not self.k2._learns_amplitude()
        left = self.k1._bind(binder, role if first else "held")
        right = self.k2._bind(binder, "held" if first else role)
        terms = [
            Term(a.amplitudes + b.amplitudes, a.factors + b.factors, a.white or b.white)
            for a in left
            for b in right
        ]
        if any(term.white and term.factors for term in terms):
            raise ValueError("White can be multiplied by Constant only. Add it as its own term.")
        return terms


@singledispatch
def as_kernel(kernel: Any) -> Kernel:
    """Return a private copy made of skgprn kernels alone, with no part shared.

    `_convert` adds the case of scikit-learn's kernels.
    """
    if isinstance(kernel, _Pair):
        return type(kernel)(as_kernel(kernel.k1), as_kernel(kernel.k2))
    if not isinstance(kernel, Kernel):
        raise ValueError(f"Expected a kernel from skgprn.kernels or scikit-learn; got {kernel!r}.")
    return clone(kernel)


def as_kernels(kernels: Any) -> list[Kernel]:
    """The same for None, one kernel or a list of them."""
    if isinstance(kernels, list | tuple):
        return [as_kernel(kernel) for kernel in kernels]
    return [] if kernels is None else [as_kernel(kernels)]


def format_value(value: Any) -> str:
    """Spell an argument as `repr` does, but with four digits, and durations in days."""
    if isinstance(value, list | tuple | np.ndarray):
        return f"[{', '.join(map(format_value, value))}]"
    if isinstance(value, dict):
        entries = (f"{key!r}: {format_value(entry)}" for key, entry in value.items())
        return "{" + ", ".join(entries) + "}"
    if isinstance(value, LogNormal):
        median, spread = format_value(value.median), format_value(value.spread)
        return f"LogNormal(median={median}, spread={spread})"
    if isinstance(value, datetime.timedelta):
        return f"timedelta(days={as_days(value):.4g})"
    return f"{value:.4g}" if isinstance(value, float) else repr(value)
