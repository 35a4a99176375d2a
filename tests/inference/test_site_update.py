"""The steps that all inference shares, against closed forms and quadrature."""

import numpy as np
from numpy.testing import assert_allclose
from scipy import stats

from skgprn import GPRegressor
from skgprn._inference.isolated import tilted_with_isolated
from skgprn._inference.rprop import Rprop
from skgprn._inference.site_update import SiteUpdate
from skgprn._model.latent import RowSites
from skgprn.kernels import RBF
from tests.models import sine


def test_one_update_finds_a_gaussian_likelihood():
    cavity, old = RowSites(np.array([0.3]), np.array([2.0])), RowSites(np.zeros(1), np.ones(1))
    slope = (1.5 - cavity.values) / (cavity.noise + 0.25)
    assert_allclose(SiteUpdate()(cavity, old, slope, np.array([4.0])), [[1.5], [0.25]])


def test_damping_settles_a_site_that_full_steps_would_throw_ever_further():
    update, cavity = SiteUpdate(), RowSites(np.zeros(1), np.ones(1))
    site = RowSites(np.zeros(1), np.ones(1))
    for _ in range(40):
        wanted = 4 - 3 * site.values  # whose fixed point is 1
        site = update(cavity, site, wanted / 2, np.ones(1))
    assert_allclose(site.values, 1, atol=1e-3)
    assert update.change < 1e-3


def test_rprop_finds_a_maximum_at_any_scale():
    x, top, rprop = np.zeros(2), np.array([30.0, -0.01]), Rprop(np.full(2, 0.1))
    for _ in range(100):
        x += rprop.step([1e-6, 1e6] * (top - x), longest=5.0)
    assert_allclose(x, top, atol=1e-4)


def test_isolated_events_mix_the_cavity_into_the_tilted_moments():
    gp = GPRegressor(RBF()).fit(*sine(20))._groups[0][1]
    model, y = gp.model, gp.model.outputs.standardise(gp.x).values
    model.link.isolated_ = 0.05
    mean, variance = y + np.linspace(0, 4, 20)[:, None], np.full(y.shape, 0.5)
    tilted = tilted_with_isolated(model, gp.x, mean, variance)

    f = np.linspace(-10, 12, 20_001)
    likelihood = stats.norm.pdf(y, f, model.values(gp.x)["noise"]) + 0.05 * stats.cauchy.pdf(y)
    density = likelihood * stats.norm.pdf(f, mean, np.sqrt(variance))
    mass = np.trapezoid(density, f)
    first, second = (np.trapezoid(density * (f - mean) ** power, f) / mass for power in (1, 2))
    assert_allclose(tilted.rows[0], np.log(mass / model.outputs.unit), atol=1e-6)
    assert_allclose(tilted.shift[:, 0], first, atol=1e-6)
    assert_allclose(tilted.variance[:, 0], second - first**2, atol=1e-6)
