"""Data frames, dates, categories and units in; plain float64 arrays out."""

from skgprn._inputs.schema import Schema, canonical_order
from skgprn._inputs.targets import read_errors, read_targets

__all__ = ["Schema", "canonical_order", "read_errors", "read_targets"]
