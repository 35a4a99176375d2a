"""The record of the columns of X: their names, kinds, labels and clocks."""

import numpy as np

from skgprn._inputs import Schema
from skgprn._inputs.clocks import Clock, without_pandas
from skgprn._store.record import Record


def describe_columns(schema: Schema) -> list[Record]:
    names = without_pandas(schema.names)
    columns = [{"name": n, "kind": k} for n, k in zip(names, schema.kinds, strict=True)]
    for j, levels in schema.levels.items():
        columns[j] |= {"labels": list(levels), "codes": list(levels.values())}
    for j, clock in schema.clocks.items():
        columns[j]["clock"] = clock and clock._asdict()
    for (j, k), (slots, vocabulary) in schema.kmers.items():
        kmers = sorted(vocabulary, key=vocabulary.__getitem__)
        columns[j].setdefault("kmers", []).append((k, int(slots[0]), kmers))
    return columns


def restore_columns(columns: list[Record]) -> Schema:
    schema = object.__new__(Schema)
    schema.names, schema.kinds = [c["name"] for c in columns], [c["kind"] for c in columns]
    schema.levels, schema.clocks, schema.kmers, schema.width = {}, {}, {}, len(columns)
    for j, column in enumerate(columns):
        if "labels" in column:
            schema.levels[j] = dict(zip(column["labels"], column["codes"], strict=True))
        if "clock" in column:
            schema.clocks[j] = column["clock"] and Clock(**column["clock"])
        for k, first, kmers in column.get("kmers", ()):
            vocabulary = {kmer: index for index, kmer in enumerate(kmers)}
            schema.kmers[j, k] = first + np.arange(len(kmers) + 1), vocabulary
            schema.width += len(kmers) + 1
    return schema
