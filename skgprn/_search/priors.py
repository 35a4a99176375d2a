"""The prior odds, in nats, and the prior weights by which the search chooses and weighs models."""

TAIL_ODDS = 5.0  # against a tail of the noise, with its three values
RAW_COLUMN_ODDS = (
    2.0  # against reading a skewed column as it is, in which one row can decide a slope
)
SHIFTED_WARP_ODDS = 4.0  # against a warp of an output that has no plain logarithm
