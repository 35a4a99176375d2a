"""What the columns of X were in `fit`, and their encoding as one float matrix."""

import copy
import datetime
import warnings
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer

from skgprn._arrays import Array
from skgprn._inputs.clocks import Clock, clock_of
from skgprn._inputs.columns import (
    LABELS,
    Column,
    as_columns,
    as_dates,
    column_names,
    locate_all,
    plain_numbers,
    read_table,
)
from skgprn._inputs.labels import as_labels, figures_among, lookalike, sort_of

MAX_KMER_CELLS = 2**27  # a gigabyte


class Schema:
    """Names, kinds and levels of the input columns.

    Column j of the encoded matrix is column j of X: a number, a date in days, or a label's code.
    The k-mer counts of sequence columns follow.

    `sequences` lists (columns, k) for the text that a kernel reads as sequences. `clocks` has the
    clock of each date column with a zone, and None for one without.
    """

    def __init__(self, X: Any, sequences: Iterable[tuple[Any, int]] = ()) -> None:
        columns = as_columns(read_table(X, "X"))
        self.names = [column.name for column in columns]
        self.kinds = [column.kind for column in columns]
        self.levels: dict[int, dict[Any, int]] = {}
        self.clocks = {j: _clock(c) for j, c in enumerate(columns) if c.kind == "date"}
        self.kmers: dict[tuple[int, int], tuple[Array, dict[str, int]]] = {}
        self.width = len(columns)
        for wanted, k in sequences:
            for position in self.select(wanted, ("text", "category"), "Spectrum"):
                self._add_kmers(position, k, columns[position])
        for position, column in enumerate(columns):
            if column.kind in LABELS:
                self._add_levels(position, column)

    def _add_levels(self, position: int, column: Column) -> None:
        labels = sorted(set(column.values[~column.missing]), key=lambda v: (str(v), sort_of(v)))
        self.levels[position] = {label: code for code, label in enumerate(labels)}
        if self.is_sequence(position):
            return
        if column.kind == "text":
            check_text(column, labels)
        if len(labels) >= 10 and len(labels) > 0.9 * len(column.values):
            raise ValueError(
                f"Column {column.name!r} of X has a new label in nearly every row, like an ID. "
                "Drop it, or read it with the Spectrum kernel if it holds sequences."
            )

    def _add_kmers(self, position: int, k: int, column: Column) -> None:
        _check_complete(column)
        if max(len(str(text)) for text in column.values) < k:
            raise ValueError(f"Every text in column {column.name!r} is shorter than k={k}.")
        vocabulary = _kmer_counter(k).fit(map(str, column.values)).vocabulary_
        if len(vocabulary) * len(column.values) > MAX_KMER_CELLS:
            raise ValueError(
                f"Column {column.name!r} has {len(vocabulary):,} different {k}-mers; rows times "
                f"k-mers is limited to {MAX_KMER_CELLS:,}. Use a smaller k."
            )
        self.kmers[position, k] = (self.width + np.arange(len(vocabulary) + 1), vocabulary)
        self.width += len(vocabulary) + 1

    def is_sequence(self, position: int) -> bool:
        return any(position == source for source, _ in self.kmers)

    def wall_times(self, X: Array, position: int) -> Array:
        """Return a column of encoded rows; one with a zone as the times that its clock shows."""
        clock = self.clocks.get(position)
        return X[..., position] if clock is None else clock.read(X[..., position])

    def decode(self, position: int, values: Array) -> Array:
        """Return encoded values of one column as numbers, labels or dates; zoned ones in UTC."""
        if position in self.levels:
            labels = {code: label for label, code in self.levels[position].items()}
            return np.array([labels[code] for code in values], dtype=object)
        if self.clocks.get(position):
            moments = as_dates(values).tolist()
            return np.array([moment.replace(tzinfo=datetime.UTC) for moment in moments], object)
        return as_dates(values) if self.kinds[position] == "date" else values

    def select(self, columns: Any, kinds: tuple[str, ...], reader: str) -> list[int]:
        """Return the positions of `columns`; None means every column of these kinds."""
        if columns is None:
            positions = [j for j, kind in enumerate(self.kinds) if kind in kinds]
            if not positions:
                raise ValueError(f"{reader} needs a {' or '.join(kinds)} column; X has none.")
            return positions
        positions = locate_all(columns, self.names, "column")
        for position in positions:
            if self.kinds[position] not in kinds:
                raise ValueError(
                    f"{reader} cannot read the {self.kinds[position]} column "
                    f"{self.names[position]!r}: it needs a {' or '.join(kinds)} column. Labels "
                    "go to the Categorical kernel."
                )
        return positions

    def encode(self, X: Any, reader: str = "the kernel") -> Array:
        """Return X as a new finite float matrix."""
        check_names(column_names(X), self.names)
        values = plain_numbers(X) if set(self.kinds) == {"number"} else None
        if values is not None and values.shape[1] == self.width and np.isfinite(values).all():
            return np.array(values, float, order="C")
        columns = as_columns(read_table(X, "X"))
        if len(columns) != len(self.names):
            raise ValueError(
                f"X has {len(columns)} features, but {reader} is expecting {len(self.names)} "
                "features as input."
            )
        encoded = np.empty((len(columns[0].values), self.width))
        for position, column in enumerate(columns):
            _check_complete(column)
            encoded[:, position] = self._encode_column(position, column)
        for (position, k), (slots, vocabulary) in self.kmers.items():
            encoded[:, slots] = _kmer_profile(columns[position].values, k, vocabulary)
        return encoded

    def with_new_labels(self, X: Any, encoded: Array) -> "Schema":
        """Return a schema that knows every label in X, and write their codes into `encoded`."""
        schema = copy.copy(self)
        for j in [j for j in self.levels if (encoded[:, j] < 0).any()]:
            column, levels = as_columns(read_table(X, "X"))[j], dict(self.levels[j])
            labels = as_labels(column.values) if column.kind == "number" else column.values
            encoded[:, j] = [levels.setdefault(label, len(levels)) for label in labels]
            schema.levels = schema.levels | {j: levels}
        return schema

    def _encode_column(self, position: int, column: Column) -> Array:
        levels = self.levels.get(position)
        if levels is not None and column.kind != "date":
            return encode_labels(column, levels)
        if column.kind != self.kinds[position]:
            raise ValueError(
                f"Column {column.name!r} of X was a {self.kinds[position]} column in fit and is "
                f"a {column.kind} column now. Give it the same type."
            )
        if position in self.clocks:
            check_zone(column, bool(self.clocks[position]))
        return column.values


def check_names(names: list[Any] | None, fitted: list[Any]) -> None:
    """Refuse columns that are named or ordered otherwise than in `fit`.

    scikit-learn checks only names that are text. The names 0, 1, 2, ... count as no names.
    """
    if names is None or names == fitted or len(names) != len(fitted):
        return
    if set(names) == set(fitted) or list(range(len(names))) not in (names, fitted):
        raise ValueError(f"X has the columns {names}, but needs {fitted}, in that order.")


def check_zone(column: Column, zoned: bool) -> None:
    """Refuse plain times where `fit` had zoned ones, and the reverse."""
    if bool(column.zones) != zoned:
        then, now, zone = ("no", "one", "None") if column.zones else ("a", "none", "zone")
        raise ValueError(
            f"Column {column.name!r} of X had {then} time zone in fit and has {now} now. Say "
            f"which times are meant, as with pandas' .dt.tz_localize({zone})."
        )


def _clock(column: Column) -> Clock | None:
    if column.zones[1:]:
        warnings.warn(
            f"Column {column.name!r} of X holds times of several zones or offsets, so its cycles "
            "follow UTC. Convert it to the zone whose clock they follow.",
            stacklevel=2,
        )
        return clock_of(datetime.UTC)
    return clock_of(column.zones[0]) if column.zones else None


def encode_labels(column: Column, levels: dict[Any, int]) -> Array:
    """Return the labels' codes. One that is not in `levels` gets a negative code of its own."""
    labels = as_labels(column.values) if column.kind == "number" else column.values
    unseen = set(labels).difference(levels)
    sorts = set(map(sort_of, levels)) if unseen else set()
    for label in unseen:
        if sort_of(label) not in sorts:
            raise ValueError(
                f"Column {column.name!r} of X had {' and '.join(sorted(sorts))} as labels in fit "
                f"and has {sort_of(label)} now, such as {label!r}. Give it the same type."
            )
    if unseen and column.kind == "text":
        _warn_of_lookalike(column, lookalike(sorted(unseen, key=str), levels))
    # A hash gives an unseen label the same code, whatever else is in the batch.
    codes = {label: -1 - zlib.crc32(repr(label).encode()) for label in unseen}
    return np.array([codes[label] if label in codes else levels[label] for label in labels])


def _warn_of_lookalike(column: Column, pair: tuple[str, str] | None) -> None:
    if pair:
        warnings.warn(
            f"Column {column.name!r} of X has {pair[0]!a} beside {pair[1]!a}, which count as "
            "different labels. Spell them alike, or give the column a categorical dtype if they "
            "do differ.",
            stacklevel=2,
        )


def _check_complete(column: Column) -> None:
    if column.missing.any():
        raise ValueError(
            f"Column {column.name!r} of X contains NaN or another missing value. Drop those "
            "rows, or fill the gaps with skgprn.GaussianImputer."
        )
    if column.kind == "number" and np.isinf(column.values).any():
        raise ValueError(
            f"Column {column.name!r} of X contains infinity. Drop those rows or replace the values."
        )


def check_text(column: Column, labels: list[Any]) -> None:
    """Refuse text that would silently lose its meaning as categories."""
    figures = figures_among(labels)
    if 2 * len(figures) > len(labels):
        # One bad cell makes a CSV reader give the whole column as text: show that cell.
        odd = sorted(set(labels).difference(figures))
        examples = f"{figures[0]!r}, and also {odd[0]!r}" if odd else repr(figures[0])
        raise ValueError(
            f"Column {column.name!r} of X holds numbers or dates as text, such as {examples}. "
            "Convert it (pandas.to_numeric, pandas.to_datetime, pandas.PeriodIndex), or give it a "
            "categorical dtype if these are labels."
        )
    _warn_of_lookalike(column, lookalike(labels))


def _kmer_counter(k: int) -> CountVectorizer:
    return CountVectorizer(analyzer="char", ngram_range=(k, k), lowercase=False)


def _kmer_profile(texts: Array, k: int, vocabulary: dict[str, int]) -> Array:
    """Return unit-length k-mer counts; the last column pools the k-mers that `fit` never saw."""
    profile = np.zeros((len(texts), len(vocabulary) + 1))
    split = _kmer_counter(k).build_analyzer()
    for row, text in zip(profile, texts, strict=True):
        for kmer, count in zip(*np.unique(split(str(text)), return_counts=True), strict=True):
            row[vocabulary.get(kmer, -1)] += count**2
    return np.sqrt(profile / np.maximum(profile.sum(axis=1, keepdims=True), 1))
