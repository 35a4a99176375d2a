"""Draws from a prior in linear time, term by term.

State-space and finite terms are drawn exactly, and an RBF on a map as white noise convolved with a
Gaussian. A Matérn on a map is drawn from coarse to fine, each small block of rows given a few
earlier neighbours: sequential Gaussian simulation. Neighbours follow smoother terms, or more
dimensions, badly. There they draw only what a low rank leaves: the full-scale approximation.
"""

from dataclasses import replace

import numpy as np
from numpy.random import Generator
from scipy import sparse

from skgprn._arrays import Array, chunks
from skgprn._inputs.rows import group_rows, row_keys
from skgprn._jit import jit
from skgprn._linalg import symmetric_root
from skgprn._solvers.inducing import InducingBasis, choose_inducing
from skgprn._solvers.labels import distinct_rows, separating_labels, within_series
from skgprn._solvers.markov.finite_basis import FiniteBasis, count_features, exact_width
from skgprn._solvers.markov.kalman import carry
from skgprn._solvers.markov.panel import Panel
from skgprn._solvers.markov.plan import time_column
from skgprn._solvers.markov.state_space import StateSpace, split_term
from skgprn._solvers.neighbors.blocks import factor_blocks
from skgprn._solvers.neighbors.ordering import Nearness, conditioning_blocks
from skgprn.kernels._factors import RadialFactor
from skgprn.kernels._terms import Term, Terms, diagonal, gram

_EXACT = 1500  # rows whose whole covariance is as quick to factor
_MAX_RANK = 1000  # features, which then take about as long as the neighbours
_NEGLIGIBLE = 4e-9  # a share of the variance; `choose_inducing` stops just below it
_JITTER = 2e-13  # the share of the variance that keeps a block positive definite under rounding
_NUGGET = 1e-4  # the share of what a low rank leaves that stops smooth blocks from diverging
_SPACING, _REACH = 0.55, 7  # in length scales and in nodes, for a convolution exact to 1e-6
_BLOCK = 16  # rows that share their neighbours, as in the solver
_BATCH = 1024  # rows
_STATE_CELLS = 2**20  # numbers in the states of the rows that are drawn at once


def draw_prior(terms: Terms, x: Array, X: Array, count: int, rng: Generator) -> Array:
    """Return independent draws (n, count) of the sum of these terms."""
    out = np.zeros((len(X), count))
    for whole in terms:
        labels = separating_labels(whole, x) or ()
        term = within_series(whole, labels)
        if (column := time_column([[term]])) is not None:
            _add_states(term, x, Panel(X, column, labels), out, rng)
            continue
        for rows in group_rows(row_keys(X, labels)):
            if width := exact_width(term, x):
                basis = FiniteBasis(term, term.factors, width, x)
                weights = rng.standard_normal((width, count))
                for some in chunks(len(rows), _BATCH):
                    out[rows[some]] += basis.features(X[rows[some]]) @ weights
            else:
                distinct, places = distinct_rows([term], x, X[rows])
                drawn = _draw(term, x, distinct, count, rng)
                for some in chunks(len(rows), _BATCH):
                    out[rows[some]] += drawn[places[some]]
    return out


def _add_states(term: Term, x: Array, panel: Panel, out: Array, rng: Generator) -> None:
    """Add draws of a state-space term: each feature of its other factors times its own Matérn."""
    matern, others = split_term(term, panel.column)  # type: ignore[misc]
    model = StateSpace([[(replace(term, factors=(matern,)), 1)]], panel.column, panel.rows)
    basis, s = FiniteBasis(term, others, count_features(others, x), x), model.size
    states = np.zeros((1, s, basis.width * out.shape[1]))
    for some in chunks(len(out), _STATE_CELLS // states.size):
        gaps, gap = np.unique(panel.gaps[panel.gap[some]], return_inverse=True)
        n, roots = len(gap), model.noise_roots(x, gaps)[0].mT.take(gap, 0)
        white = rng.standard_normal((n, basis.width, s, out.shape[1])).swapaxes(1, 2)
        white = np.ascontiguousarray(white).reshape(n, s, -1)
        given = model.transitions(x, gaps), gap.astype(np.uint32), roots, white
        start, states = states[-1:], np.zeros(white.shape)
        carry(given, False, start, n + 1, np.arange(1, n + 1), np.eye(s)[:, :, None], states)
        materns = states[:, 0].reshape(n, basis.width, -1)
        drawn = np.einsum("nf,nfc->nc", basis.features(panel.rows[some]), materns)
        out[some if panel.order is None else panel.order[some]] += drawn


def _draw(term: Term, x: Array, X: Array, count: int, rng: Generator) -> Array:
    """Return draws (n, count) at distinct rows, of a term that has no exact quick form."""
    if len(X) <= _EXACT:
        root = symmetric_root(gram([term], x, X, X)[0])
        return root @ rng.standard_normal((root.shape[1], count))
    nearness, variance = Nearness([term], x, X), diagonal([term], x, X)[0].mean()
    points, (factor, *others) = nearness.points(X), term.factors
    nu = factor.nu if isinstance(factor, RadialFactor) and not others and nearness.is_map else None
    drawn, basis, missed = np.zeros((len(X) + 1, count)), None, variance  # with a row of padding
    if nu == np.inf and _convolve(factor._scaled(x, X), drawn, rng):
        drawn *= variance**0.5
        return drawn[:-1]
    if nu is None or nu == np.inf:
        extremes = np.append(points.argmin(axis=0), points.argmax(axis=0))
        candidates = X[np.append(extremes, rng.permutation(len(X))[: 3 * _MAX_RANK])]
        inducing, missed = choose_inducing([term], x, candidates, 0.0, _MAX_RANK)
        basis = InducingBasis([term], x, inducing)
    if missed > _NEGLIGIBLE * variance:
        rough = nu is not None and nu < 2  # so that the nearest rows screen the others well
        table = conditioning_blocks(points, _BLOCK, (3 if rough else 4) * _BLOCK, None)
        nugget = _NUGGET * missed + 100 * _JITTER * variance if basis else _JITTER * variance
        for some in chunks(len(table), 48):
            factors = _factor_remainder(term, x, X, table[some], basis, nugget)
            white = rng.standard_normal((len(factors), _BLOCK, count))
            _substitute(factors, table[some], white, drawn)
    if basis:
        weights = rng.standard_normal((basis.width, count))
        for some in chunks(len(X), _BATCH):
            features, rest = basis.features(X[some])
            drawn[some] += features @ weights
            if missed <= _NEGLIGIBLE * variance:  # a row far from all candidates keeps its variance
                stray = np.flatnonzero(rest > 100 * _NEGLIGIBLE * variance)
                white = rng.standard_normal((len(stray), count))
                drawn[some][stray] += np.sqrt(rest[stray, None]) * white
    return drawn[:-1]


def _convolve(points: Array, drawn: Array, rng: Generator) -> bool:
    """Fill in draws of a unit RBF, as white noise on a grid of nodes convolved with a Gaussian.

    Return False, and do nothing, if the points are so far apart that the grid would be too large.
    """
    points = points[:, np.ptp(points, axis=0) > 1e-9]
    places, reach = (points - points.min(axis=0)) / _SPACING, np.arange(2 * _REACH)
    shape = np.floor(places.max(axis=0)) + len(reach)
    if shape.prod() > 4 * len(points) + 2**15:
        return False
    white = rng.standard_normal((int(shape.prod()), drawn.shape[1]))
    for some in chunks(len(points), 2**19 // len(reach) ** len(shape)):
        size = len(places[some])
        weights, nodes = np.ones((size, 1)), np.zeros((size, 1), int)
        for place, length in zip(places[some].T[:, :, None], shape.astype(int), strict=True):
            near = place.astype(int) + reach
            bell = np.exp(-(((near + 1 - _REACH - place) * _SPACING) ** 2))
            bell *= (2 / np.pi) ** 0.25 * _SPACING**0.5
            weights = (weights[:, :, None] * bell[:, None]).reshape(size, -1)
            nodes = (nodes[:, :, None] * length + near[:, None]).reshape(size, -1)
        cells = weights.ravel(), nodes.ravel(), np.arange(size + 1) * nodes.shape[1]
        drawn[some] = sparse.csr_array(cells, (size, len(white))) @ white
    return True


def _factor_remainder(
    term: Term, x: Array, X: Array, table: Array, basis: InducingBasis | None, jitter: float
) -> Array:
    """Return `factor_blocks` of the covariance that `basis` leaves."""
    places, real = np.minimum(table, len(X) - 1), table < len(X)
    rows = X[places]
    grams = gram([term], x, rows, rows)[0]
    noise = np.where(real, jitter + _JITTER * np.einsum("bii->bi", grams), 1e30 * jitter)
    if basis:
        once, repeats = np.unique(places, return_inverse=True)
        features = basis.features(X[once])[0][repeats]
        grams -= features @ features.mT
    return factor_blocks(grams[None], noise[:, :, None, None], np.zeros(table.shape), _BLOCK)


@jit
def _substitute(factors: Array, table: Array, white: Array, drawn: Array) -> None:
    """Solve `U drawn = white` for each block's own rows, in turn."""
    (n_blocks, n_own, _), size = white.shape, table.shape[1]
    for b in range(n_blocks):
        for own in range(n_own):
            last, total = size - n_own + own, white[b, own]
            if table[b, last] < len(drawn) - 1:
                for i in range(last):
                    weight, known = factors[b, own, i], drawn[table[b, i]]
                    for c in range(len(total)):
                        total[c] -= weight * known[c]
                target, scale = drawn[table[b, last]], 1 / factors[b, own, last]
                for c in range(len(total)):
                    target[c] = scale * total[c]
