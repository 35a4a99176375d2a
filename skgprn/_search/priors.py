"""The prior odds, in nats, and the prior weights by which the search chooses and weighs models."""

TAIL_ODDS = 5.0  # against a tail of the noise, with its three values
RAW_COLUMN_ODDS = (
    2.0  # against reading a skewed column as it is, in which one row can decide a slope
)
SHIFTED_WARP_ODDS = 4.0  # against a warp of an output that has no plain logarithm
SPECIAL_DAY_ODDS = 7.0  # against each day of the month or year, of which there are some thousand
SHIFT_ODDS = 10.0  # against each shift of a level, whose start and end could be at any row
SHIFT_SCORE = 7.0  # usual changes of the level, from which a shift is worth fitting
SERIES_NOISE_ODDS = 4.0  # against the series of a panel differing in their noise
