"""Find outliers from leave-one-out residuals, and tell a heavy tail of the noise from codes.

A *code* is a number that stands for a missing value, such as -999. A *wild* value is any outlier.
The residuals are normal scores, fitted by EM with a narrow Gaussian and a rare, wide one.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, log_ndtr, ndtri_exp

from skgprn._arrays import TINY, Array
from skgprn._inference.sites import cavities, settle
from skgprn._model.process import ProcessModel
from skgprn._search.effort import EM_STEPS
from skgprn._search.priors import EFFECT_ODDS, FEATURE_ODDS, WILD_SCORE
from skgprn._solvers import Solver
from skgprn.likelihoods import Contaminated, Gaussian, Likelihood

MAD = 1.4826  # times a Gaussian's median absolute deviation is its standard deviation


class Tail(NamedTuple):
    """Heavy-tailed noise that a model may take on; `slots` and `means` are positions in `x`.

    `zero` is the position of a fixed 0, which serves as the shift of a symmetric tail. A tail is
    `required` if the user asked for that likelihood.
    """

    likelihood: Likelihood
    slots: Array
    means: Array
    zero: int
    required: bool


class TwoGaussians(NamedTuple):
    """A mixture of a narrow Gaussian and a rare, wide one, fitted to normal scores.

    `wild` marks the scores that more likely come from the wide one, and `gain` is the log
    likelihood ratio against a single Gaussian. `noise` is the narrow standard deviation, `scale`
    the wide one, and `shift` the distance between the two means.
    """

    wild: Array
    gain: float
    noise: float
    scale: float
    shift: float


def left_out_scores(model: ProcessModel, x: Array, solver: Solver) -> tuple[Array, Array]:
    """Return the standardised leave-one-out residuals, and their standard deviations.

    For a rounded or censored value the residual is drawn within its interval, which keeps the
    scores normal (Dunn and Smyth 1996).
    """
    (mean, variance), (low, high, _) = cavities(model, x, solver), model.outputs.intervals(x)
    deviation = np.sqrt(variance + model.measurements(x).noise)
    low, high = (low[:, 0] - mean) / deviation, (high[:, 0] - mean) / deviation
    scores, rows = low.copy(), np.flatnonzero((low < high) & np.isfinite([low, high]).any(axis=0))
    sign = np.where(low[rows] > -high[rows], -1.0, 1.0)  # the lower tail keeps its digits
    share = np.random.default_rng(0).random(len(rows))
    masses = log_ndtr(sign * [low[rows], high[rows]]) + np.log([share, 1 - share])
    scores[rows] = sign * ndtri_exp(np.logaddexp(*masses))
    return np.where(np.isfinite(scores), scores, 0.0), deviation


def _fit_two_gaussians(scores: Array) -> TwoGaussians:
    """Fit the mixture by EM, starting from the median and the median absolute deviation."""
    centre, total = np.median(scores), scores.var() + TINY
    eps = np.finfo(float).eps
    least = eps * total
    narrow = max((MAD * np.median(np.abs(scores - centre))) ** 2, least)
    rate, shift, wide = Contaminated._highest_rate / 2, 0.0, np.ptp(scores) ** 2 / 2
    for _ in range(EM_STEPS):
        offsets, wide = scores - centre, max(wide, WILD_SCORE**2 * narrow)
        usual = np.log((1 - rate) / np.sqrt(narrow)) - offsets**2 / (2 * narrow)
        wild = np.log(rate / np.sqrt(wide)) - (offsets - shift) ** 2 / (2 * wide)
        shares = expit(wild - usual).clip(eps, 1 - eps)
        rate = min(shares.mean(), Contaminated._highest_rate)
        centre += offsets @ (1 - shares) / (1 - shares).sum()
        narrow = max(offsets**2 @ (1 - shares) / (1 - shares).sum(), least)
        shift = offsets @ shares / (shares.sum() + 1)  # shrunk, so one value cannot decide it
        wide = (offsets - shift) ** 2 @ shares / shares.sum()
    if shares.sum() / 2 * np.log1p(shift**2 / wide) < EFFECT_ODDS:  # not clearly one-sided
        shift, wide = 0.0, wide + shift**2
    gain = np.logaddexp(usual, wild).sum() + len(scores) * (np.log(total) + 1) / 2
    scale = max(np.sqrt(wide), WILD_SCORE * np.sqrt(narrow))
    return TwoGaussians(shares > 0.5, float(gain), np.sqrt(narrow), scale, shift)


def with_tail(
    model: ProcessModel, x: Array, solver: Solver, tail: Tail | None
) -> tuple[ProcessModel, Array]:
    """Replace Gaussian noise by the `tail`, if that is required or the residuals call for it."""
    if tail is None or type(model.likelihood) is not Gaussian:
        return model, x
    scores, deviations = left_out_scores(model, x, solver)
    found, x, table = _fit_two_gaussians(scores), model.table.extended(x), model.table
    # On many rows any slight excess of kurtosis is significant, so a tail must be truly wild.
    is_slight = found.scale <= WILD_SCORE * found.noise
    if (found.gain < FEATURE_ODDS or is_slight) and not tail.required:
        return model, x
    slots, amplitudes = tail.slots, np.array([term.amplitudes[0] for term in model.kernel.noise])
    x[amplitudes[table.free[amplitudes]]] += np.log(min(found.noise, 1.0))
    if isinstance(tail.likelihood, Contaminated):
        scale, shift = np.median(deviations) * np.array([found.scale, found.shift])
        x[slots] = tail.likelihood._start(max(found.wild.mean(), 1 / len(scores)), scale, shift)
        slots = slots if shift else np.append(slots[:-1], tail.zero)
    model = model.changed(likelihood=tail.likelihood, likelihood_slots=slots, means=tail.means)
    return settle(model, x, solver), x


def without_tail(model: ProcessModel, tail: Tail | None) -> ProcessModel:
    """Return the model with Gaussian noise, if its tail was found and not required."""
    if tail is None or tail.required or not model.has_tail:
        return model
    gaussian = Gaussian(getattr(model.likelihood, "support", None))
    return model.changed(likelihood=gaussian, likelihood_slots=tail.slots[:0])


def find_codes(model: ProcessModel, x: Array, solver: Solver) -> Array:
    """Return the rows that seem to hold codes: outliers far beyond all others, or that repeat."""
    (scores, deviations), y = left_out_scores(model, x, solver), model.outputs.y[:, 0]
    # A row with a near duplicate has a tiny deviation, in which any usual error would look wild.
    scores = np.abs(scores) * np.minimum(deviations / np.median(deviations), 1)
    wild = model.outputs.measured[:, 0] & (scores > WILD_SCORE)
    levels, level, counts = np.unique(y, return_inverse=True, return_counts=True)
    n_wild, worst = np.bincount(level, wild), np.zeros(len(levels))
    np.maximum.at(worst, level, scores * wild)
    # One or two values, each far wilder than any other row. The zeros pad a short list.
    order = np.argsort(-np.append(worst, [0, 0]))[:3]
    sizes = np.append(worst, [0, 0])[order].clip(WILD_SCORE)
    n_apart = np.flatnonzero(sizes[:-1] > WILD_SCORE * sizes[1:]).max(initial=-1) + 1
    coded = np.isin(np.arange(len(levels)), order[:n_apart])
    # One value that makes up most of the wild rows, and is hardly seen otherwise.
    coded |= (2 * n_wild > np.maximum(counts, wild.sum())) & (n_wild > 2) & (worst > 2 * WILD_SCORE)
    coded &= (levels != 0) | (counts <= 2)  # repeated zeros are real: no sales, or no rain
    # In a run of one code the rows predict each other, and only its ends are wild. So take every
    # row of a lowest or highest value that lies far from all the others.
    gaps, span = np.diff(levels), np.ptp(levels)
    outermost = np.zeros(len(levels), bool)
    outermost[[0, -1]] = gaps[[0, -1]] > WILD_SCORE**2 * (span - gaps[[0, -1]])
    runs = outermost & (n_wild > 0) & (levels != 0) & (len(levels) > 2) & (2 * counts < len(y))
    return np.flatnonzero((coded[level] & wild) | runs[level])
