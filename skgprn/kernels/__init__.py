"""Covariance functions.

A value left as None is chosen from the data, a number is a starting value, and a
:class:`LogNormal` is a prior. Kernels combine by ``+`` and ``*``.
"""

# A public kernel (`_library`) only holds its arguments. A `Binder` puts its values into a model's
# parameter table, and returns a `BoundKernel`. That has the `Term`s which the solvers evaluate,
# each a product of correlation functions (`_factors`), and it makes the fitted public kernel.

from skgprn.kernels import _convert  # noqa: F401  (it registers itself)
from skgprn.kernels._base import Kernel, Product, Sum
from skgprn.kernels._binding import LogNormal
from skgprn.kernels._calendar import Calendar
from skgprn.kernels._custom import Custom
from skgprn.kernels._library import (
    RBF,
    Categorical,
    Constant,
    Linear,
    Matern,
    OrnsteinUhlenbeck,
    Periodic,
    RationalQuadratic,
    Spectrum,
    White,
)
from skgprn.kernels._shifts import Shifts

__all__ = [
    "RBF",
    "Calendar",
    "Categorical",
    "Constant",
    "Custom",
    "Kernel",
    "Linear",
    "LogNormal",
    "Matern",
    "OrnsteinUhlenbeck",
    "Periodic",
    "Product",
    "RationalQuadratic",
    "Shifts",
    "Spectrum",
    "Sum",
    "White",
]
