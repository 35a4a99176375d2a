"""What an estimator asks the shared fit for, and the data on the scale of the link."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.optimize import minimize
from sklearn.base import clone

from skgprn._inputs.data import Data
from skgprn._model.outputs import Outputs, moments
from skgprn._parameters import Parameters
from skgprn._runtime import Array
from skgprn.kernels import Kernel
from skgprn.likelihoods import (
    Gaussian,
    Likelihood,
    NegativeBinomial,
    Poisson,
    StudentT,
    _Counts,
    _ScaleMixture,
)
from skgprn.links import Function, Link, Sum
from skgprn.warps import Warp

LIKELIHOODS = {
    "gaussian": Gaussian,
    "student_t": StudentT,
    "poisson": Poisson,
    "negative_binomial": NegativeBinomial,
}
_LEAST_SPREAD = 0.05  # of a log rate: counts that show no change still leave this much room for it


@dataclass(frozen=True)
class Spec:
    """`kernels` is None for the defaults, and `likelihood` None to allow for recording errors.

    `hold` keeps the kernel values that were given, and `sampled` asks for proper priors. `weighed`
    averages over the default kernel's rivals, and `open_warp` adds those on the log scale.
    """

    link: Link
    n_latents: int
    kernels: list[Kernel] | None
    likelihood: Likelihood | None
    warp: Warp | None = None
    exposure: int | None = None
    hold: bool = False
    sampled: bool = False
    weighed: bool = False
    open_warp: bool = False

    @property
    def additive(self) -> bool:
        return self.likelihood is None or isinstance(self.likelihood, _ScaleMixture)

    @property
    def holds_signal(self) -> bool:
        """Whether the user set an amplitude, so that even equal readings may hide a signal."""
        addends = (addend for kernel in self.kernels or () for addend in kernel._addends())
        return self.hold or not all(addend._learns_amplitude() for addend in addends)

    @property
    def counts(self) -> bool:
        return isinstance(self.likelihood, _Counts)


def as_likelihood(likelihood: Any) -> Likelihood:
    """Return a private likelihood for an object or a name."""
    if isinstance(likelihood, str) and likelihood in LIKELIHOODS:
        return LIKELIHOODS[likelihood]()
    if not isinstance(likelihood, Likelihood):
        raise ValueError(
            f"likelihood must be one of {', '.join(map(repr, LIKELIHOODS))}, or an instance of "
            f"skgprn.likelihoods.Likelihood; got {likelihood!r}."
        )
    return clone(likelihood)


def as_link(link: Any) -> Link:
    """Return a private link for an object, a function or None."""
    if isinstance(link, type) or not (link is None or callable(link)):
        raise ValueError(
            f"link must be an instance of skgprn.links.Link or a function of arrays; got {link!r}."
        )
    return Sum() if link is None else clone(link) if isinstance(link, Link) else Function(link)


@dataclass(frozen=True)
class WorkingData:
    """Gaussian stand-ins for the rows, on the scale of the link's value, as in a GLM's iterations.

    `theta` holds the likelihood's values under a constant link, if they were fitted.
    """

    data: Data
    centre: float
    unit: float
    theta: Array | None = None


def working_data(spec: Spec, data: Data) -> WorkingData:
    if spec.additive:
        (centre,), (unit,) = moments(data.y, data.y_err)
        return WorkingData(data, centre, unit)
    assert spec.likelihood
    exposure = np.ones(data.y.shape) if spec.exposure is None else data.X[:, [spec.exposure]]
    if spec.counts:
        centre = float(np.log((data.y.sum() + 0.5) / exposure.sum()))
        expected, theta = np.exp(centre) * exposure, None
        padding = np.minimum(expected, 1.0) / 2  # gives zeros a logarithm
        f = centre + np.log((data.y + padding) / (expected + padding))
        variances = 1 / np.sqrt((data.y + padding) * (expected + padding))
        least = max(_LEAST_SPREAD**2, min(variances.mean() / 4, 1.0))
        unit = float(np.sqrt(max(f.var() - variances.mean(), least)))
    else:
        centre, unit, theta, f, variances = _linearised(spec.likelihood, data.y, np.log(exposure))
    return WorkingData(replace(data, y=f, y_err=np.sqrt(variances)), centre, unit, theta)


def _linearised(
    likelihood: Likelihood, y: Array, offset: Array
) -> tuple[float, float, Array, Array, Array]:
    """Fit a constant f; return it, its scale, the likelihood's values, and the rows' sites."""
    table = Parameters()
    slots, some = likelihood._parameters(table), slice(None, None, len(y) // 500 + 1)

    def loss(f: Any, theta: Array) -> Array:
        with np.errstate(all="ignore"):
            densities = likelihood.log_density(
                y[some], f + offset[some], **likelihood._values(theta)
            )
        return -np.fmax(densities, -1e100).mean(axis=0)

    likelihood._log_density(y, offset, likelihood._values(table.start[slots]))  # names a faulty one
    grid = np.append(np.sinh(np.linspace(-12, 12, 97)), np.quantile(y, [0.1, 0.5, 0.9]))
    first = np.append(grid[loss(grid, table.start[slots]).argmin()], table.start[slots])
    best = minimize(lambda v: loss(v[0], v[1:])[0] + 1e-6 * v[1:] @ v[1:], first, method="Powell").x
    centre, theta = float(best[0]), best[1:]
    steps = 2.0 ** np.arange(-60, 60, 0.25)  # the unit is the step that costs each row half a nat
    costs = np.maximum(loss(centre + steps, theta), loss(centre - steps, theta)) - loss(
        centre, theta
    )
    unit = float(steps[np.argmax(costs > 0.5)]) if (costs > 0.5).any() else 1.0
    prior = np.full(y.shape, unit**2)
    _, slope, curvature = likelihood._convolve(y, centre + offset, prior, likelihood._values(theta))
    information = np.maximum(-curvature, 0.05 / prior)
    return (
        centre,
        unit,
        theta,
        centre + slope / information,
        (1 / information - prior).clip(1e-4 * prior),
    )


def outputs_for(spec: Spec, working: WorkingData, table: Parameters) -> Outputs:
    """Return the stand-ins as outputs, standardised as the link's value is."""
    outputs = Outputs(working.data.y, working.data.y_err, [spec.warp], table)
    if not spec.additive:
        outputs.centre[:], outputs.unit[:] = working.centre, working.unit
    return outputs
