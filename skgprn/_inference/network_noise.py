"""Gaussian sites for a network's noise, where it is not Gaussian or not of constant size.

A cell that is not a Gaussian measurement gets a site by expectation propagation (EP).

The noise of a row with d values has the scale `exp(u) / τ`. Under Student-t noise with ν degrees of
freedom τ is gamma distributed, and under stochastic volatility u is a GP in time. Let Q, the row's
*misfit*, be the expected squared Mahalanobis norm of its noise at scale 1. Integrating τ out gives

    ℓ(u) = -d u / 2 - (ν + d) / 2 · log(1 + Q exp(-u) / ν) + constant.

Variational Bayes then gives the network the precision scale `E[-2 ∂ℓ/∂Q]`, and gives u sites that
match `E[ℓ']` and `E[ℓ'']` (Khan and Lin 2017).
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import gammaln

from skgprn._arrays import Array
from skgprn._inference.optimise import Limits, maximise
from skgprn._inference.site_update import cavity_of, damped, matching_mean
from skgprn._model.latent import RowSites
from skgprn._model.network.model import FIRST_DOF, NetworkModel, Residuals, Volatility
from skgprn._model.network.observers import Observer
from skgprn._model.outputs import Outputs
from skgprn._parameters import Parameters, Prior
from skgprn._quadrature.convolution import Convolved, gaussian
from skgprn._solvers import Solver
from skgprn._solvers.selection import SolverChoice
from skgprn.likelihoods import StudentT

_GAUSSIAN_DOF = 1e6  # stands for infinity, so that Gaussian noise can use the same formulas
_WEAKEST = 1e-3  # a site's least precision: relative to its cavity's for a cell, absolute for u
_STEP = 0.7  # the share of its update that a site takes; all move at once, and would overshoot
_SETTLED = 0.1, 0.003  # the tolerance in nats per 1,000 cells: while learning `x`, and with it held
_LEARNED_ROWS = 20_000  # the volatility's kernel is learned on at most this many of the latest rows
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(9)  # over u, on which ℓ is smooth
_WEIGHTS /= _WEIGHTS.sum()


class Updated(NamedTuple):
    model: NetworkModel
    x: Array
    value: float  # the log evidence, or its approximation


def is_gaussian(model: NetworkModel) -> bool:
    """Say whether the noise is Gaussian and of constant size, so that there are no sites."""
    return not (model.inexact_outputs or model.noise.scales_rows)


def update_sites(
    model: NetworkModel,
    x: Array,
    choice: SolverChoice,
    learn: Callable[[NetworkModel, Array], Array] | None = None,
    max_sweeps: int = 40,
) -> Updated:
    """Update the sites, and `x` by `learn` if given, until the evidence converges."""
    if is_gaussian(model):
        return Updated(model, x, model.objective(x, model.solver(x, choice)))
    last, tol = np.inf, _SETTLED[not learn] * max(1.0, model.outputs.y.size / 1000)
    for sweep in range(max_sweeps):
        solver = model.solver(x, choice)
        value, residuals = model.objective(x, solver), model.residuals(x, solver)
        model, correction = with_new_sites(model, x, residuals, choice, learn is not None)
        value += correction
        if abs(value - last) < tol or sweep == max_sweeps - 1:
            break
        last, x = value, learn(model, x) if learn else x
    return Updated(model, x, value)


def with_new_sites(
    model: NetworkModel, x: Array, residuals: Residuals, choice: SolverChoice, learn: bool
) -> tuple[NetworkModel, float]:
    """Update all the sites, and return the model with a correction to its log evidence.

    The correction turns the Gaussian evidence under the old sites into that of the true noise.
    """
    model, of_cells = _with_cell_sites(model, x, residuals, learn)
    model, of_rows = with_row_scales(model, residuals, choice, learn)
    return model, of_cells + of_rows


class Cavity(NamedTuple):
    """The rows that measure one output, and the moments of its z there given all other cells."""

    rows: Array
    mean: Array
    variance: Array

    @classmethod
    def of(cls, model: NetworkModel, x: Array, residuals: Residuals, j: int) -> "Cavity":
        rows, cells = np.flatnonzero(~np.isnan(model.outputs.y[:, j])), model.cells
        values = model.outputs.standardise(x).values[rows, j] - cells.site_shift[rows, j]
        sites = RowSites(values, cells.site_variance[rows, j])
        error, total = residuals.error[rows, j], residuals.variance[rows, j]
        return cls(rows, *cavity_of(sites, error, total, least=1e-6))

    def tilted(self, outputs: Outputs, x: Array, j: int, observer: Observer) -> Convolved:
        """Return the cells' log densities in the units of y, and their two derivatives in z."""
        y, scale = outputs.y[self.rows, j], outputs.standardise(x).scale.of_output(j)
        side = np.zeros(len(y)) if outputs.censored is None else outputs.censored[self.rows, j]
        # A mixture's own curvature can be positive, and sites that follow it go round in cycles.
        found = observer.convolve(
            scale, y, side, self.mean[None], self.variance[None], concave=True
        )
        return Convolved(*(part[0] for part in found))


def _with_cell_sites(
    model: NetworkModel, x: Array, residuals: Residuals, learn: bool
) -> tuple[NetworkModel, float]:
    """Take a damped EP step in the cells' sites; return the same as `with_new_sites`.

    z includes the Gaussian noise, so a site may have no variance and an infinite precision. The
    step is therefore damped in the slope and the curvature, and not in natural parameters.
    """
    shifts, variances = model.cells.site_shift.copy(), model.cells.site_variance.copy()
    data, observers, total = model.outputs.standardise(x), dict(model.noise.observers), 0.0
    for j in model.inexact_outputs:
        rows, mean, variance = cavity = Cavity.of(model, x, residuals, j)
        tilted = partial(cavity.tilted, model.outputs, x, j)
        if learn and j in observers and len(observers[j].theta):
            observers[j] = _relearned(observers[j], tilted)
        old = gaussian(residuals.error[rows, j], residuals.variance[rows, j])
        new = tilted(observers.get(j, Observer()))
        total += (new.log_z - data.log_slopes[rows, j] - old.log_z).sum()
        bounded = new.curvature.clip(-1 / variance, -_WEAKEST / np.maximum(variance, 1.0))
        curvature = _STEP * bounded + (1 - _STEP) * old.curvature
        slope = _STEP * new.slope + (1 - _STEP) * old.slope
        sites = matching_mean(RowSites(mean, variance), slope, (-1 / curvature - variance).clip(0))
        shifts[rows, j], variances[rows, j] = data.values[rows, j] - sites.values, sites.noise
    cells = model.cells._replace(site_shift=shifts, site_variance=variances)
    return model.changed(cells=cells, noise=model.noise._replace(observers=observers)), total


def _relearned(observer: Observer, tilted: Callable[[Observer], Convolved]) -> Observer:
    """Take one optimiser step in the likelihood's parameters, with the cavities held.

    Under Student-t noise, the last entry of `theta` is the log of its scale.
    """
    likelihood, table = observer.likelihood, Parameters()
    count = len(likelihood._parameters(table))
    table.add(observer.theta[count:], spread=1.0)
    prior = Prior(table, np.arange(len(table.start)))

    def at(theta: Array) -> Observer:
        scale = {"noise": np.exp(theta[count])} if len(theta) > count else {}
        values = observer.values | likelihood._values(theta[:count]) | scale
        return observer._replace(values=values, theta=theta)

    def loss(theta: Array) -> float:
        return -tilted(at(theta)).log_z.sum() - prior(theta)

    bounds = observer.theta[:, None] + [-0.5, 0.5]
    return at(minimize(loss, observer.theta, bounds=bounds, options={"maxiter": 1, "eps": 1e-4}).x)


def with_row_scales(
    model: NetworkModel,
    residuals: Residuals,
    choice: SolverChoice,
    learn: bool,
    n_rounds: int = 3,
) -> tuple[NetworkModel, float]:
    """Update the rows' noise scales by variational Bayes; return the same as `with_new_sites`.

    Under volatility, its sites take `n_rounds` steps.
    """
    noise, old = model.noise, model.cells.noise_scale
    if not noise.scales_rows:
        return model, 0.0
    rows = _Misfits(residuals.misfit, (~np.isnan(model.outputs.y)).sum(axis=1))
    dof, volatility, log_unit = min(noise.dof, _GAUSSIAN_DOF), noise.volatility, 0.0
    u, divergence = _log_scales(volatility, choice) if volatility else (np.zeros((1, 1)), 0.0)
    for _ in range(n_rounds if volatility else 1):
        if learn and noise.learns_dof:
            dof, log_unit = rows.best_dof(u, rescale=not volatility)
        if volatility:
            volatility = _stepped(volatility, _mean(u), *rows.slopes(u, dof), learn)
            u, divergence = _log_scales(volatility, choice)
    noise = noise._replace(volatility=volatility, dof=dof if noise.learns_dof else noise.dof)
    scales = np.exp(-log_unit) / _mean(rows.precision(u + log_unit, dof))
    as_gaussian = -0.5 * (rows.misfit / old + rows.n_values * np.log(old)).sum()
    gain = rows.expected(u + log_unit, dof) - divergence - as_gaussian
    return model.changed(cells=model.cells._replace(noise_scale=scales), noise=noise), gain


def _mean(values: Array) -> Array:
    """Take the expectation over u by quadrature, on the first axis; a known u has one node."""
    return _WEIGHTS @ values if len(values) > 1 else values[0]


class _Misfits(NamedTuple):
    """Each row's misfit Q and number of values d. The methods take log scales u (nodes, n)."""

    misfit: Array
    n_values: Array

    def expected(self, u: Array, dof: float) -> float:
        """Return the sum of `E[ℓ]` over the rows."""
        d, log_kernel = self.n_values, np.log1p(self.misfit * np.exp(-u) / dof)
        constant = gammaln((dof + d) / 2) - gammaln(dof / 2) - d / 2 * np.log(dof / 2)
        return (constant - _mean(d * u + (dof + d) * log_kernel) / 2).sum()

    def precision(self, u: Array, dof: float) -> Array:
        """Return `-2 ∂ℓ/∂Q`, the expected precision scale given u."""
        return (dof + self.n_values) / (dof * np.exp(u) + self.misfit)

    def slopes(self, u: Array, dof: float) -> tuple[Array, Array]:
        """Return `E[ℓ']` and `-E[ℓ'']`."""
        weighted = self.precision(u, dof) * self.misfit
        curvature = weighted * (1 - weighted / (dof + self.n_values))
        return (_mean(weighted) - self.n_values) / 2, _mean(curvature) / 2

    def best_dof(self, u: Array, rescale: bool) -> tuple[float, float]:
        """Return the most probable ν under the prior of `StudentT`, and a shift of all the u.

        Heavier tails fit best with a smaller scale, so with `rescale` that shift is optimised along
        with ν. The network's own noise takes it over at its next step.
        """

        def loss(point: Array) -> float:
            theta, log_unit = point
            prior = 0.5 * ((theta - np.log(FIRST_DOF - 2)) / StudentT._dof_spread) ** 2
            return prior - self.expected(u + log_unit, 2 + np.exp(theta))

        bounds = [(-3, 6), (-1, 1) if rescale else (0, 0)]
        theta, log_unit = minimize(loss, [1.0, 0.0], bounds=bounds, tol=1e-6).x
        return 2 + float(np.exp(theta)), log_unit


def volatility_solver(volatility: Volatility, choice: SolverChoice) -> Solver:
    """Return an automatic solver for the volatility, a series in time, whatever the nodes use."""
    return volatility.model.solver(volatility.x, replace(choice, name="auto"))


def _log_scales(volatility: Volatility, choice: SolverChoice) -> tuple[Array, float]:
    """Return each row's quadrature nodes for u, and the posterior's divergence from the prior."""
    model, x = volatility
    sites = model.sites(x)
    evidence = volatility_solver(volatility, choice).evidence(x, sites, np.zeros(len(x)))
    assert evidence.precision is not None
    noise, alpha = sites.noise[:, 0, 0], evidence.alpha[:, 0]
    leverage = (1 - noise * evidence.precision[:, 0, 0]).clip(0)
    u = sites.values[:, 0] - noise * alpha + _NODES[:, None] * np.sqrt(noise * leverage)
    # The divergence is the sites' expected log density, less their log evidence.
    expected = -0.5 * (noise * alpha**2 + leverage + np.log(2 * np.pi * noise)).sum()
    return u, expected - evidence.value


def _stepped(
    volatility: Volatility, mean: Array, slope: Array, curvature: Array, learn: bool
) -> Volatility:
    """Take a damped step in the sites of u, and with `learn` a short one in its hyperparameters."""
    (model, x), noise = volatility, 1 / curvature.clip(_WEAKEST)[:, None]
    new = RowSites(mean[:, None] + slope[:, None] * noise, noise)
    values, noise = damped(RowSites(model.outputs.y, model.outputs.y_err**2), new, _STEP)
    model = model.changed(outputs=model.outputs.with_values(values, np.sqrt(noise)))
    if learn:
        latest = model.on_rows(np.arange(len(model.X))[-_LEARNED_ROWS:])
        x = maximise(latest, x, SolverChoice(), Limits(2, 0.01)).x
    return Volatility(model, x)
