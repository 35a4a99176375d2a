"""Data frames, dates, categories and units in; plain float64 arrays out."""

from skgprn._inputs.rows import canonical_order, is_map
from skgprn._inputs.schema import Schema
from skgprn._inputs.targets import read_errors, read_targets

__all__ = ["Schema", "canonical_order", "is_map", "read_errors", "read_targets"]
