"""The fit of one GP under any likelihood: with the user's kernel, or the default's rivals."""

import numpy as np

from skgprn._arrays import Array
from skgprn._inference.optimise import Limits
from skgprn._inputs.data import Data
from skgprn._inputs.support import Support
from skgprn._model.process import HeldSites, ProcessModel
from skgprn._parameters import Parameters
from skgprn._search.layout import Layout
from skgprn._search.optimum import fit_process, on_all_rows
from skgprn._search.outliers import Tail
from skgprn._search.priors import THRESHOLD_MEAN_SD
from skgprn._search.rivals import WeightedFit, fit_rivals
from skgprn._search.spec import Spec
from skgprn._search.terms import TermSearch
from skgprn._search.warps import headroom, rival_warps
from skgprn._search.working_data import WorkingData, outputs_for, working_data
from skgprn._solvers.selection import SolverChoice
from skgprn.kernels._base import as_kernel
from skgprn.kernels._binding import Binder
from skgprn.kernels._library import White, with_noise
from skgprn.kernels._series import SeriesFactors
from skgprn.likelihoods import Contaminated, Gaussian, NegativeBinomial
from skgprn.warps import Warp


def fit_one_latent(
    spec: Spec, data: Data, choice: SolverChoice, limits: Limits
) -> list[WeightedFit]:
    """Return the best fit, followed under the default kernel by its rivals of less weight."""
    working = working_data(spec, data)
    if not spec.kernels:
        layout, warps = Layout(data.schema, data.X, spec.exposure), [spec.warp]
        warps += rival_warps(data.y[:, 0], layout, spec.support) if spec.open_warp else []
        searches = []
        for warp in warps:
            binder, model, tail = _build_model(spec, data, working, warp)
            if spec.series_noise and layout.is_panel:
                model.series_noise = SeriesFactors(np.array(layout.groups))
            if spec.counts:
                model.headroom = headroom(working.data.y[:, 0], layout)
            searches.append(TermSearch(layout, binder, model, tail))
        return fit_rivals(searches, choice, limits, not spec.is_start, spec.is_brief)
    _, model, tail = _build_model(spec, data, working, spec.warp)
    fit = fit_process(model, model.table.start.copy(), choice, limits, tail)
    return [WeightedFit(*on_all_rows(fit, model, choice, tail), 1.0)]


def _build_model(
    spec: Spec, data: Data, working: WorkingData, warp: Warp | None
) -> tuple[Binder, ProcessModel, Tail | None]:
    """Return a binder, the model, and the heavy-tailed noise that may replace its Gaussian noise.

    The model has the user's kernel. If there is none it has noise alone, and the search adds terms.
    """
    table = Parameters()
    outputs = outputs_for(spec, working, table, warp).with_values(data.y, data.y_err, data.censored)
    # A placeholder for the rival's warp, so that both tables have the same positions.
    table.add(np.zeros(int(spec.open_warp and warp is None)), free=False)
    binder = Binder(
        data.schema, data.X, table, unit=outputs.unit[0], measured=(data.X, working.data.y),
        hold=spec.hold, sampled=spec.sampled, reserved=spec.exposure,
    )  # fmt: skip
    kernel = as_kernel(spec.kernels[0]) if spec.kernels else White()
    bound = binder.bind(with_noise(kernel) if spec.additive else kernel)
    model = ProcessModel(table, data.X, outputs, bound)
    support = spec.support or Support()
    if type(spec.likelihood) is Gaussian and data.censored is None and not support:
        return binder, model, None
    likelihood = spec.likelihood or Contaminated(spec.support)
    slots, means = likelihood._parameters(table), table.add([0.0], spread=THRESHOLD_MEAN_SD)
    if spec.additive:
        # If y is bounded or censored, its mean is not the latent's, which must then be learned.
        # The sampler of latent values, which rounded ones need, always moves a mean.
        has_mean = support.is_bounded or data.censored is not None or (spec.sampled and support)
        model = model.changed(
            likelihood=Gaussian(spec.support), means=means if has_mean else means[:0]
        )
        (zero,) = table.add([0.0], free=False)
        tail = Tail(likelihood, slots, means, zero, required=spec.likelihood is not None)
        return binder, model, None if type(likelihood) is Gaussian else tail
    if isinstance(likelihood, NegativeBinomial):
        table.start[slots] = np.minimum(table.start[slots], _log_size(data.y[:, 0]))
    if working.theta is not None:
        table.start_at(slots, working.theta, spec.sampled)
    held = HeldSites.plain(len(data.X))._replace(
        shift=(working.data.y[:, 0] - working.centre) / working.unit,
        extra=(working.data.y_err[:, 0] / working.unit) ** 2,
    )
    model = model.changed(
        likelihood=likelihood,
        likelihood_slots=slots,
        means=means,
        exposure=spec.exposure,
        held=held,
    )
    return binder, model, None


def _log_size(y: Array) -> float:
    """Estimate the log size of a negative binomial by moments, as a start.

    Adjacent counts are taken to share their mean. From a start with too little dispersion, a rough
    term would take its place and inflate the mean.
    """
    excess = np.sum(np.diff(y) ** 2) / 2 - y.sum()
    return float(np.log((y[1:] @ y[:-1] + 1) / max(excess, 1)))
