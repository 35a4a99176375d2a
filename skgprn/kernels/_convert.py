"""Read scikit-learn's kernels as ours."""

from functools import reduce
from typing import Any

import numpy as np
from sklearn.gaussian_process import kernels as theirs

from skgprn.kernels._base import Kernel, Product, Sum, as_kernel
from skgprn.kernels._bound import SMOOTHNESSES
from skgprn.kernels._library import (
    RBF,
    Constant,
    Linear,
    Matern,
    Periodic,
    RationalQuadratic,
    White,
)


@as_kernel.register(theirs.Kernel)
def convert(kernel: Any, scaled: bool = False) -> Kernel:
    """Return the equal skgprn kernel. Of the bounds, only those that fix a value are kept.

    Their stationary kernels have amplitude 1. Ours learn it, unless a constant has `scaled` them.
    """
    kind = type(kernel)  # the exact type, since their Matern is a subclass of their RBF
    if kind is theirs.Sum:
        return Sum(convert(kernel.k1, scaled), convert(kernel.k2, scaled))
    if kind is theirs.Product:
        scaled = scaled or theirs.ConstantKernel in map(type, kernel.get_params(deep=True).values())
        return Product(convert(kernel.k1, scaled), convert(kernel.k2, scaled))
    if kind is theirs.Exponentiation and kernel.exponent in range(1, 5):
        copies = [convert(kernel.kernel, scaled) for _ in range(int(kernel.exponent))]
        return reduce(Product, copies)
    fixed = [h.name for h in kernel.hyperparameters if h.fixed or not np.ptp(h.bounds, 1).any()]
    fixed_level = ["amplitude"] if fixed else ()  # for the kernels whose one value is their size
    if kind is theirs.ConstantKernel:
        return Constant(np.sqrt(kernel.constant_value), fixed=fixed_level)
    if kind is theirs.WhiteKernel:
        return White(np.sqrt(kernel.noise_level), fixed=fixed_level)
    held = ["amplitude"] if scaled else []
    if kind is theirs.DotProduct:
        slope = Linear(1.0, origin=0.0, amplitude=1.0, fixed=held or ())
        return slope + Constant(kernel.sigma_0, fixed=fixed_level) if kernel.sigma_0 else slope
    fixed = [name.replace("periodicity", "period") for name in fixed]
    shared: dict[str, Any] = {"amplitude": 1.0, "fixed": fixed + held or ()}
    if kind is theirs.RBF:
        return RBF(kernel.length_scale, **shared)
    if kind is theirs.Matern and kernel.nu in SMOOTHNESSES:
        return Matern(kernel.length_scale, nu=kernel.nu, **shared)
    if kind is theirs.RationalQuadratic:
        return RationalQuadratic(kernel.length_scale, alpha=kernel.alpha, **shared)
    if kind is theirs.ExpSineSquared:
        return Periodic(kernel.length_scale, period=kernel.periodicity, **shared)
    raise ValueError(
        f"The scikit-learn kernel {kind.__name__}, {kernel!r}, has no equal in skgprn.kernels. "
        "Build it from those; Matern takes nu = 0.5, 1.5, 2.5 or inf."
    )
