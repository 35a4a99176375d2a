"""Rank-normalised split R-hat and bulk effective sample size (Vehtari et al. 2021)."""

from typing import NamedTuple

import numpy as np

from skgprn._arrays import Array

MAX_RHAT, MIN_ESS = 1.05, 100.0  # a mean is then known to a tenth of its posterior deviation
N_FITTED = 500  # the most fitted values that are diagnosed, as each takes a sort and an FFT


class Report(NamedTuple):
    """The fields of `diagnostics_`; `worst` names the quantity that is furthest from passing."""

    max_rhat: float
    min_ess: float
    n_divergent: int
    worst: str
    n_draws: int

    @property
    def passed(self) -> bool:
        return self.max_rhat <= MAX_RHAT and self.min_ess >= MIN_ESS

    @property
    def shortfall(self) -> float:
        """How many times too poor the worse of the two figures is; up to 1 passes."""
        return max((self.max_rhat - 1) / (MAX_RHAT - 1), MIN_ESS / max(self.min_ess, 1e-9))

    def trouble(self) -> str | None:
        """Return the text of a warning, or None if the chains mixed."""
        if self.passed:
            return None
        return (
            f"The chains did not mix in {self.n_draws} draws each: R-hat is {self.max_rhat:.2f} "
            f"(limit {MAX_RHAT}) and the effective sample size {self.min_ess:.0f} (least "
            f"{MIN_ESS:.0f}), worst for {self.worst}. Raise n_warmup and n_draws, or narrow the "
            "kernels' values with LogNormal priors."
        )


def combine_reports(reports: list[Report]) -> Report:
    """Return the worst figures of several reports, and the total of their divergences."""
    return max(reports, key=lambda report: report.shortfall)._replace(
        max_rhat=max(report.max_rhat for report in reports),
        min_ess=min(report.min_ess for report in reports),
        n_divergent=sum(report.n_divergent for report in reports),
    )


def monitored_rows(n_rows: int, per_row: int = 1) -> Array:
    """Return evenly spaced rows, whose fitted values are diagnosed."""
    return np.linspace(0, n_rows - 1, min(n_rows, max(N_FITTED // per_row, 1))).astype(int)


def diagnose(named: dict[str, Array], fitted: Array, n_divergent: int, thorough: bool) -> Report:
    """Return the worst R-hat and effective sample size among the draws (chain, draw, ...).

    Unless `thorough`, the many fitted values are checked only once all else has passed.
    """
    reports = [Report(1.0, np.inf, int(n_divergent), "", fitted.shape[1])]
    for name, draws in named.items():
        varies = np.ptp(draws, axis=(0, 1)) > 0  # some entries of an array may be held
        if varies.any():
            reports.append(_report(name, draws[:, :, varies]))
    if thorough or combine_reports(reports).passed:
        reports.append(_report("the fitted values", fitted))
    return combine_reports(reports)


def _report(name: str, draws: Array) -> Report:
    """Diagnose draws (chain, draw, entry). A figure that cannot be computed fails."""
    from arviz_stats.base import array_stats  # slow to import, and only sampling needs it

    series, (n_chains, n_draws, n_entries) = draws.transpose(2, 0, 1), draws.shape
    if n_chains == 1:  # it is compared with itself, half against half
        series = series[:, 0, n_draws % 2 :].reshape(n_entries, 2, -1)
    with np.errstate(all="ignore"):
        rhat = np.nan_to_num(np.max(array_stats.rhat(series)), nan=np.inf, posinf=np.inf)
        ess = np.nan_to_num(np.min(array_stats.ess(series)))
    return Report(float(rhat), float(ess), 0, name, n_draws)
