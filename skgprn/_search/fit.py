"""The fit of one output: from its model and its data to a predictor over weighted states."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from skgprn._arrays import Array
from skgprn._inference.ep import ExpectationPropagation
from skgprn._inference.laplace import laplace_states
from skgprn._inference.mcmc import Report, sample_posterior
from skgprn._inference.optimise import Limits
from skgprn._inference.ridge import ridge_states
from skgprn._inputs.data import Data
from skgprn._inputs.support import read_support
from skgprn._model.latent import RowSites
from skgprn._parallel import parallel_map
from skgprn._predictive.constant import ConstantPredictor
from skgprn._predictive.latent import LatentPredictor
from skgprn._predictive.rivals import averaged
from skgprn._search.one_latent import fit_one_latent
from skgprn._search.outliers import find_codes
from skgprn._search.rivals import WeightedFit
from skgprn._search.several_latents import fit_several_latents
from skgprn._search.spec import Options, Spec
from skgprn._solvers.selection import Budget, SolverChoice
from skgprn.likelihoods import Gaussian
from skgprn.links import Sum


class Fitted(NamedTuple):
    """The result of a fit. `evidence` is that of the rival with the most weight.

    Only sampling leaves `draws` and a `report`. `codes` are the user's rows that were set aside
    because they hold a missing-value code, such as -999.
    """

    predictor: Any
    evidence: float = 0.0
    converged: bool = True
    n_iter: int = 0
    draws: dict[str, Array] | None = None
    report: Report | None = None
    codes: Array = np.empty(0, int)


def fit_outputs(specs: list[Spec], columns: list[Data], options: Options, rng: Any) -> list[Fitted]:
    """Fit each output by itself. The parallel jobs go to the outputs, if there are several."""
    streams = rng.spawn(len(specs)) if specs[0].sampled else [None] * len(specs)
    each = replace(options, n_jobs=1) if len(specs) > 1 else options
    tasks = list(zip(specs, columns, [each] * len(specs), streams, strict=True))
    return list(parallel_map(fit_output, tasks, options.n_jobs))


def fit_output(spec: Spec, data: Data, options: Options, rng: Any) -> Fitted:
    """Fit one output, and return a predictor that averages over its weighted states.

    The states are points around the optimum of each rival, or else posterior draws. If some rows
    turn out to hold missing-value codes, the fit starts again without them.
    """
    if spec.additive and not (data.varies[0] or spec.holds_signal) and data.censored is None:
        return Fitted(ConstantPredictor(data.y[0], data.y_err))
    single, choice = spec.n_latents == 1 and isinstance(spec.link, Sum), options.choice
    if spec.likelihood is None and not data.y_err.any():
        support = read_support(np.where(data.measured, data.y, np.nan)[:, 0], data.X)
        spec = replace(spec, found_support=support or None)
        outside = data.measured & ((data.y < support.floor) | (data.y > support.ceiling))
        if (outside & ~np.isclose(data.y, support.nearest(data.y), atol=0)).any():
            return _without_codes(np.flatnonzero(outside), spec, data, options, rng)
    with options.limits() as limits:
        rivals: list[WeightedFit] = []
        if single:
            best, *rivals = fit_one_latent(spec, data, choice, limits)
            if spec.likelihood is None and len(codes := _codes_of(best, choice)):
                return _without_codes(codes, spec, data, options, rng)
            fitted, sites = _from_optimum(best, spec, choice, limits), _sites_of(best)
        else:
            run = fit_several_latents(spec, data, choice, limits)
            fitted = _from_ep(run, run.x[None] if spec.sampled else laplace_states(run))
            sites = run.sites
        model = fitted.predictor.model
        if spec.sampled and len(model.free):
            solvers, states, sites, draws, report = sample_posterior(
                model, fitted.predictor.x, sites, choice, options.schedule(limits), rng,
                spec.has_components,
            )  # fmt: skip
            predictor = LatentPredictor.of(model, solvers, states, sites=sites)
            fitted = fitted._replace(predictor=predictor, draws=draws, report=report)
        rivals = [] if spec.sampled or spec.has_components else rivals
        members = [fitted.predictor, *(_rival_predictor(r, spec, choice, limits) for r in rivals)]
    weights = np.array([rival.weight for rival in rivals])
    average = averaged(members, np.append(1 - weights.sum(), weights))
    return fitted._replace(predictor=average, n_iter=sum(limits.counts))


def _codes_of(found: WeightedFit, choice: SolverChoice) -> Array:
    """Return the rows that hold missing-value codes; none unless the noise has a heavy tail."""
    model, fit, _ = found
    if isinstance(model.likelihood, Gaussian):
        return np.empty(0, int)
    return find_codes(model, fit.x, model.solver(fit.x, choice.for_learning()))


def _without_codes(codes: Array, spec: Spec, data: Data, options: Options, rng: Any) -> Fitted:
    """Fit the other rows afresh, so that no code affects the support, the warp or the unit."""
    kept = np.delete(np.arange(len(data.X)), codes)
    fitted = fit_output(replace(spec, found_support=None), data.on_rows(kept), options, rng)
    return fitted._replace(codes=np.union1d(np.asarray(data.rows)[codes], fitted.codes))


def _sites_of(found: WeightedFit) -> RowSites | None:
    """Return the fit's sites, from which sampling starts, or None if inference is exact."""
    values, noise = found.model.row_sites(found.fit.x)
    return None if found.model.is_exact else RowSites(values[:, None], noise[:, None])


def _rival_predictor(
    found: WeightedFit, spec: Spec, choice: SolverChoice, limits: Limits
) -> LatentPredictor:
    """Return one rival's predictor, averaged over hyperparameters if the kernel is the default."""
    model, fit, weight = found
    states, weights = fit.x[None], None
    if not (spec.kernels or spec.sampled or spec.is_start):
        states, weights = ridge_states(fit, weight, choice, limits)
    return LatentPredictor.of(model, [model.solver(fit.x, choice)], states, weights)


def _from_optimum(found: WeightedFit, spec: Spec, choice: SolverChoice, limits: Limits) -> Fitted:
    """Return the result for one latent, with the evidence on all the rows by the final solver."""
    model, fit, _ = found
    predictor, evidence = _rival_predictor(found, spec, choice, limits), fit.value
    if len(fit.model.X) < len(model.X) or predictor.solver_name != fit.solver.name:
        evidence = model.collapse(fit.x).constant + predictor.components[0].posterior(0).evidence
    return Fitted(predictor, evidence, fit.converged)


def _from_ep(run: ExpectationPropagation, states: Array) -> Fitted:
    """Return the result for several latents, whose `states` all share the run's sites."""
    solvers = run.solvers_for(run.choice.within(Budget.FIT))
    predictor = LatentPredictor.of(run.model, solvers, states, sites=run.sites)
    return Fitted(predictor, run.last.evidence, run.converged)
