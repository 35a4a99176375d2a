"""Fit the members that the imputer's parameters ask for."""

import numpy as np

from skgprn._impute._averaging import fit_average
from skgprn._impute._conditioning import Mixture
from skgprn._impute._em import EM, Fit
from skgprn._impute._fitting import fit_gaussian, fit_mixture
from skgprn._impute._marginals import NormalScores, to_latent
from skgprn._impute._model import Member
from skgprn._runtime import Array


def fit_members(
    rows: Array,
    n_components: int | None,
    empirical: bool,
    shrinkage: float | None,
    em: EM,
    rng: np.random.Generator,
) -> tuple[list[Member], Fit, Fit]:
    """Return the members, the one Gaussian over `rows`, and the fit whose progress to report.

    None stands for `"auto"`.
    """
    plain = fit_gaussian(rows, shrinkage, em)
    averaged = n_components is None and rows.shape[1] > 1
    scores = NormalScores.fit(rows) if empirical or averaged else None
    latent = to_latent(scores, rows)
    gaussian = plain if scores is None else fit_gaussian(latent, shrinkage, em)
    if averaged:
        scales = [(None, plain.moments), (scores, gaussian.moments)]
        return fit_average(rows, scales[empirical:], shrinkage, em, rng), plain, plain
    fit = fit_mixture(latent, gaussian, n_components or 1, em, rng)
    return [Member(1.0, Mixture.from_covariances(*fit.moments), scores)], plain, fit
