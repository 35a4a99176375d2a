"""Data frames, dates, categories and units in; plain float64 arrays out."""

from skgprn._inputs.rows import is_map
from skgprn._inputs.schema import Schema
from skgprn._inputs.targets import check_pairing, read_censoring, read_like, read_targets

__all__ = ["Schema", "check_pairing", "is_map", "read_censoring", "read_like", "read_targets"]
