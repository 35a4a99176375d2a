"""Which terms the Markov solver takes as states, and which as features.

A term times `Categorical(0)` on all the labels is *private*: independent between the series.
"""

from typing import NamedTuple

from skgprn._arrays import Array
from skgprn._solvers.labels import label_columns, separating_labels, within_series
from skgprn._solvers.markov.finite_basis import count_features, exact_width
from skgprn._solvers.markov.state_space import split_term
from skgprn.kernels._terms import Latents, Term


class Plan(NamedTuple):
    """Each term's role is "states", "private" or "shared", with its number of features.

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
                (term if role == "shared" else within_series(term, self.labels), width)
                for term, (own, width) in zip(terms, roles, strict=True)
                if own == role
            ]
            for terms, roles in zip(latents, self.roles, strict=True)
        ]


def unlabelled(latents: Latents) -> Latents:
    """Return the terms without their `Categorical` factors."""
    return [[within_series(term, label_columns(term)) for term in terms] for terms in latents]


def time_column(latents: Latents) -> int | None:
    """Return the column on which the most terms are state-space models, if there is one."""
    terms = [term for terms in latents for term in terms]
    firsts = [int(f.columns[0]) for term in terms for f in term.factors if len(f.columns) == 1]
    columns = [c for c in dict.fromkeys(firsts) for term in terms if split_term(term, c)]
    return max(columns, key=columns.count) if columns else None


def assign_roles(latents: Latents, x: Array, reference: Array) -> list[Plan]:
    """Return the ways to split the rows into series, coarsest first and without inducing rows yet.

    `reference` is the `x` that fixes the number of harmonics.
    """
    labelled = [(term, separating_labels(term, x)) for terms in latents for term in terms]
    splits, plans = {own for _, own in labelled if own is not None}, []
    for labels in sorted(splits, key=lambda columns: (len(columns), columns)):
        column = time_column(unlabelled([[term for term, own in labelled if own == labels]]))
        if column is not None:
            roles = [[_role(t, x, reference, column, labels) for t in terms] for terms in latents]
            plans.append(Plan(column, labels, roles, {}, {}))
    return plans


def _role(
    term: Term, x: Array, reference: Array, column: int, labels: tuple[int, ...]
) -> tuple[str, int]:
    """Return a term's role and number of features, where `labels` tell the series apart."""
    role, own = "shared", separating_labels(term, x)
    if own is not None and set(own) >= set(labels):
        if parts := split_term(within_series(term, own), column):
            return "states", count_features(parts[1], reference)
        term, role = within_series(term, labels), "private" if labels else "shared"
    return role, exact_width(term, reference)
