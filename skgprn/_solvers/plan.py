"""Which terms the Markov solver takes as states, and which as features.

A term times `Categorical(0)` on all the labels is *private*: independent between the series.
"""

from dataclasses import replace
from typing import NamedTuple

from skgprn._runtime import Array
from skgprn._solvers.contract import Latents
from skgprn._solvers.finite import count_features, is_finite
from skgprn._solvers.state_space import split_term
from skgprn.kernels._bound import OFF
from skgprn.kernels._factors import CategoryFactor
from skgprn.kernels._terms import Term

_MAX_WAVES = 101  # a sharper cycle is seen at few phases, or is beyond this solver anyway


class Plan(NamedTuple):
    """Each term's role is "states", "private" or "shared", with its number of copies or features.

    Terms with 0 features are spanned together by their latent's inducing rows.
    """

    column: int
    labels: tuple[int, ...]
    roles: list[list[tuple[str, int]]]
    inducing: dict[int, Array]
    private_inducing: dict[int, Array]

    def terms(self, latents: Latents, role: str) -> list[list[tuple[Term, int]]]:
        """Return each latent's terms in this role, as they are within one series."""
        return [
            [
                (term if role == "shared" else within_series(term), width)
                for term, (own, width) in zip(terms, roles, strict=True)
                if own == role
            ]
            for terms, roles in zip(latents, self.roles, strict=True)
        ]


def within_series(term: Term) -> Term:
    return replace(term, factors=tuple(f for f in term.factors if type(f) is not CategoryFactor))


def _labels(term: Term, x: Array) -> tuple[int, ...] | None:
    """Return the columns whose labels a term keeps apart; None if it lets any correlate."""
    factors = [factor for factor in term.factors if type(factor) is CategoryFactor]
    if any((x[factor.lengths] > -OFF).any() for factor in factors):
        return None
    return tuple(sorted({int(column) for factor in factors for column in factor.columns}))


def time_column(latents: Latents) -> int | None:
    """Return the column on which the most terms are state-space models, if there is one."""
    terms = [term for terms in latents for term in terms]
    firsts = [int(f.columns[0]) for term in terms for f in term.factors if len(f.columns) == 1]
    columns = [c for c in dict.fromkeys(firsts) for term in terms if split_term(term, c)]
    return max(columns, key=columns.count) if columns else None


def assign_roles(latents: Latents, x: Array, reference: Array) -> list[Plan]:
    """Return the ways to split the rows into series, finest first and without inducing rows yet.

    `reference` is the `x` that fixes the number of harmonics.
    """
    labelled = [(term, _labels(term, x)) for terms in latents for term in terms]
    plans = []
    for labels in sorted(
        {own for _, own in labelled if own is not None}, key=lambda c: (-len(c), c)
    ):
        column = time_column([[within_series(term) for term, own in labelled if own == labels]])
        if column is not None:
            roles = [[_role(t, x, reference, column, labels) for t in terms] for terms in latents]
            plans.append(Plan(column, labels, roles, {}, {}))
    return plans


def _role(
    term: Term, x: Array, reference: Array, column: int, labels: tuple[int, ...]
) -> tuple[str, int]:
    role = "shared"
    if _labels(term, x) == labels:
        term, role = within_series(term), "private" if labels else "shared"
        if parts := split_term(term, column):
            return "states", count_features(parts[1], reference)
    width = count_features(term.factors, reference) if is_finite(term.factors) else 0
    return role, width * (width <= _MAX_WAVES)
