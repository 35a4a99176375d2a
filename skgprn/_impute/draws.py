"""Draw the gaps of each row from their conditional distribution, by the chain rule.

Labels, and numbers with a skew, a pile, a bound or an exact relation, are drawn one at a time, each
given the valid values before it. What remains is Gaussian, and is drawn at once by Matheron's rule:
with u an unconditional draw,

    x_m = u_m + Σ_mo inv(Σ_oo) (x_o - u_o).
"""

from dataclasses import replace
from functools import partial

import numpy as np
from numpy.random import Generator
from scipy.linalg import solve_triangular
from scipy.stats import truncnorm

from skgprn._arrays import Array
from skgprn._impute.candidate import Candidate
from skgprn._impute.conditioning import Mixture, condition
from skgprn._impute.conflicts import condition_robustly
from skgprn._impute.marginals import to_latent
from skgprn._impute.model import Model
from skgprn._impute.piles import ROUNDING
from skgprn._impute.relations import in_order
from skgprn._impute.series import ORDER
from skgprn._parallel import parallel_map

# In standard deviations. It keeps a point mass on a bound inside it, and an interval from closing.
_SLACK = 1e-6


def draw(model: Model, X: Array, rng: Generator, n_jobs: int | None) -> Array:
    """Return `X` with conditional draws in its gaps."""
    X, rows = draw_context(model, X, rng)
    return write_draws(model, X, draw_rows(model, X, rows, rng, n_jobs))


def draw_context(model: Model, X: Array, rng: Generator) -> tuple[Array, Array]:
    """Return `X` with the labels of its random effects, and its latent rows with their context."""
    X = model.with_effect_labels(X, partial(choose, rng=rng))
    return X, np.hstack([model.encode(X), model.context(X, rng)])


def draw_rows(model: Model, X: Array, rows: Array, rng: Generator, n_jobs: int | None) -> Array:
    """Complete a copy of the latent `rows`."""
    rows, series = rows.copy(), model.series
    # Steps that inform each other take turns, so that each is drawn given the draws before it.
    turns = series.steps(X)[0] % (ORDER + 1) if series else np.zeros(len(X))
    for turn in np.unique(turns):
        if series and turn:
            rows[:, -len(series.columns) :] = series.context(X, rows, rng)
        own = np.flatnonzero(turns == turn)
        chunks = model.chunks(len(own))
        streams = zip(chunks, rng.spawn(len(chunks)), strict=True)
        tasks = [(model, rows[own[chunk]], stream) for chunk, stream in streams]
        rows[own] = np.vstack([*parallel_map(_draw_chunk, tasks, n_jobs, threads=True)])
    return rows


def write_draws(model: Model, X: Array, rows: Array) -> Array:
    """Return `X` with the latent `rows` in its gaps. A draw of a pile is its exact value."""
    table = model.complete(X, rows)
    for j, support in model.supports.items():
        gaps = np.isnan(X[:, j])
        values = support.nearest(table[gaps, j])
        for end in support.floor, support.ceiling:
            values[np.abs(values - end) < ROUNDING * model.scaling.scale[j]] = end
        table[gaps, j] = values.clip(*model.bounds[:, j])
    return table


def _draw_chunk(model: Model, rows: Array, rng: Generator) -> Array:
    """Complete each row under a candidate that is drawn for it."""
    rows = rows.copy()  # a worker may be given a read-only array
    choices = rng.choice(len(model.candidates), len(rows), p=model.weights)
    for index in np.unique(choices):
        chosen = choices == index
        rows[chosen] = _draw_from(model, model.candidates[index], rows[chosen], rng)
    return rows


def choose(probabilities: Array, rng: Generator) -> Array:
    """Draw a position from each row of probabilities."""
    return (probabilities.cumsum(axis=1)[:, :-1] < rng.random((len(probabilities), 1))).sum(axis=1)


def _draw_from(model: Model, candidate: Candidate, rows: Array, rng: Generator) -> Array:
    """Complete the rows under one candidate, overwriting them."""
    for label in model.labels:
        if (gaps := np.isnan(rows[:, label.start])).any():
            probabilities = candidate.probabilities(rows[gaps], label)
            rows[gaps, label.block] = label.contrasts[choose(probabilities, rng)]
    related = in_order(model.relations)
    bounded = np.isfinite(model.scaling.rescale(model.bounds)).any(axis=0)
    others = {*np.flatnonzero(bounded).tolist(), *model.marginals}.difference(related)
    singly = related + sorted(others)
    # A row that breaks a relation keeps its noise for all its gaps, also once the far one is drawn.
    if len(tested := np.flatnonzero(np.isnan(rows[:, singly]).any(axis=1))):
        latent = to_latent(candidate.scores, rows[tested])
        if len(broken := tested[condition_robustly(candidate.mixture, latent)[1]]):
            noisy = replace(candidate, mixture=candidate.mixture.with_noise)
            rows[broken] = _draw_numbers(model, noisy, rows[broken], singly, rng)
    return _draw_numbers(model, candidate, rows, singly, rng)


def _draw_numbers(
    model: Model, candidate: Candidate, rows: Array, singly: list[int], rng: Generator
) -> Array:
    """Draw the columns `singly` one at a time, and then all others at once."""
    mixture, scores = candidate.mixture, candidate.scores
    latent = to_latent(scores, rows)
    two_part = candidate if candidate.piles else model.candidates[0]
    for column in singly:
        if not (gaps := np.isnan(rows[:, column])).any():
            continue
        # Two knots are a straight line, which leaves the skew to the column's marginal.
        knots = scores.knots[column] if scores and len(scores.knots[column].T) > 2 else None
        if piles := two_part.piles.get(column):
            features, variances = two_part.pile_features(rows[gaps])
            chances, mean, variance = piles.parts(features, variances[:, column])
        else:
            mean, variance = _draw_component(mixture, latent[gaps], column, rng)
        std = np.sqrt(variance)
        if (piles or knots is None) and (marginal := model.marginals.get(column)):
            mean, std = marginal.match(mean, variance, rng)
            knots = marginal.knots
        interval = model.interval(rows[gaps], column)
        values = _draw_within(interval, mean, std, knots, rng)
        if piles:
            values = np.choose(choose(chances, rng), [*piles.ends, values.clip(*piles.between)])
        rows[gaps, column] = model.round(values.clip(*interval), column, to_support=True)
        if scores is not None:  # else `latent` is `rows`
            latent[gaps, column] = np.interp(rows[gaps, column], *scores.knots[column])

    draws = draw_jointly(mixture, latent, rng)
    return np.where(np.isnan(rows), draws if scores is None else scores.inverse(draws), rows)


def _draw_component(
    mixture: Mixture, latent: Array, column: int, rng: Generator
) -> tuple[Array, Array]:
    """Return the column's conditional mean and variance, in a component drawn for each row."""
    given, _ = condition_robustly(mixture, latent, with_variances=True)
    components = choose(given.responsibilities.T, rng)
    cells = components, np.arange(len(components)), column
    return mixture.means[components, column] + given.residuals[cells], given.variances[cells]


def _draw_within(
    interval: Array, mean: Array, std: Array, knots: Array | None, rng: Generator
) -> Array:
    """Draw truncated Gaussians; with `knots`, as the scores of the values to return."""
    ends = interval + [[-_SLACK], [_SLACK]]
    if knots is not None:
        ends = np.interp(ends, *knots)
    ends = (ends - mean) / std
    noise = rng.standard_normal(len(mean))
    if (again := ((noise < ends[0]) | (noise > ends[1])) & (ends[0] < ends[1])).any():
        noise[again] = truncnorm.ppf(rng.random(again.sum()), *ends[:, again])
    draws = mean + std * np.nan_to_num(noise)
    return draws if knots is None else np.interp(draws, *knots[::-1])


def draw_jointly(mixture: Mixture, latent: Array, rng: Generator) -> Array:
    """Complete the rows by Matheron's rule, in a component drawn for each."""
    given, broken = condition_robustly(mixture, latent)
    components = choose(given.responsibilities.T, rng)
    drawn = rng.standard_normal(latent.shape)
    for is_broken in np.unique(broken):
        source = mixture.with_noise if is_broken else mixture
        rows = np.flatnonzero(broken == is_broken)
        own, noise = components[rows], drawn[rows]
        for k in np.unique(own):
            root = np.linalg.cholesky(source.precisions[k], upper=True)
            noise[own == k] = solve_triangular(root, noise[own == k].T).T
        residuals = condition(source, latent[rows] - noise).residuals[own, np.arange(len(rows))]
        drawn[rows] = source.means[own] + noise + residuals
    return drawn
