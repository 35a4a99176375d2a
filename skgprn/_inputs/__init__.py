"""Data frames, dates, categories and units in; plain float64 arrays out."""

from skgprn._inputs.rows import canonical_order, is_map
from skgprn._inputs.schema import Schema
from skgprn._inputs.targets import (
    check_pairing,
    read_beside,
    read_censoring,
    read_errors,
    read_for,
    read_like,
    read_targets,
)

__all__ = [
    "Schema",
    "canonical_order",
    "check_pairing",
    "is_map",
    "read_beside",
    "read_censoring",
    "read_errors",
    "read_for",
    "read_like",
    "read_targets",
]
