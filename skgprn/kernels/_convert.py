"""Read scikit-learn's kernels as ours."""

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

_OUR_NAMES = {
    "constant_value": "amplitude",
    "noise_level": "amplitude",
    "sigma_0": "amplitude",
    "periodicity": "period",
}


@as_kernel.register(theirs.Kernel)
def convert(kernel: Any, scaled: bool = False) -> Kernel:
    """Return the equal skgprn kernel. Of the bounds, only those that fix a value are kept.

    Their stationary kernels have amplitude 1. Ours learn it, unless a constant has `scaled` them.
    """
    kind = type(kernel)  # the exact type, since their Matern is a subclass of their RBF
    if kind is theirs.Sum:
        return Sum(convert(kernel.k1, scaled), convert(kernel.k2, scaled))
    if kind is theirs.Product:
        scaled = scaled or _has_constant(kernel)
        return Product(convert(kernel.k1, scaled), convert(kernel.k2, scaled))
    if kind is theirs.Exponentiation and kernel.exponent in range(1, 5):
        power = convert(kernel.kernel, scaled)
        for _ in range(int(kernel.exponent) - 1):
            power = power * convert(kernel.kernel, scaled)
        return power
    fixed = [_OUR_NAMES.get(h.name, h.name) for h in kernel.hyperparameters if _is_fixed(h)]
    if kind is theirs.ConstantKernel:
        return Constant(np.sqrt(kernel.constant_value), fixed=fixed or ())
    if kind is theirs.WhiteKernel:
        return White(np.sqrt(kernel.noise_level), fixed=fixed or ())
    held = ["amplitude"] if scaled else []
    if kind is theirs.DotProduct:
        slope = Linear(1.0, origin=0.0, amplitude=1.0, fixed=held or ())
        return slope + Constant(kernel.sigma_0, fixed=fixed or ()) if kernel.sigma_0 else slope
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


def _is_fixed(hyperparameter: Any) -> bool:
    return hyperparameter.fixed or not np.ptp(hyperparameter.bounds, axis=1).any()


def _has_constant(kernel: Any) -> bool:
    if type(kernel) is theirs.Exponentiation:
        return _has_constant(kernel.kernel)
    if type(kernel) in (theirs.Product, theirs.Sum):
        return _has_constant(kernel.k1) or _has_constant(kernel.k2)
    return type(kernel) is theirs.ConstantKernel
