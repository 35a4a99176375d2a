"""The priors by which the search chooses and weighs models. Odds are in nats."""

# A model must raise the evidence by the odds against what it adds.
TERM_ODDS = 1.5  # each term of the kernel
TERM_ODDS_A_ROW = 0.002  # at least this for each row, where a term slows every step
COSTLY_TERM_ODDS_A_ROW = 0.02  # the same for one that rules out the Markov solver
RAW_COLUMN_ODDS = 2.0  # reading a skewed column as it is, in which one row can decide a slope
SHIFTED_WARP_ODDS = 4.0  # a warp of an output that has no plain logarithm
TAIL_ODDS = 5.0  # a tail of the noise, with its three values
SHIFTED_TAIL_ODDS = 3.0  # that tail lying to one side, which moves the mean
SERIES_NOISE_ODDS = 4.0  # the series of a panel differing in their noise
SPECIAL_DAY_ODDS = 7.0  # each day of the month or year, of which there are some thousand
SHIFT_ODDS = 10.0  # each shift of a level, whose start and end could be at any row

# What is worth fitting.
SHIFT_SCORE = 7.0  # a shift, from this many of the level's usual changes
WILD_SCORE = 3.0  # a tail, from this many noise deviations; a code is as many times wilder again

# The weights of the rivals.
RIVAL_WINDOW = 12.0  # nats behind the best, beyond which a rival is given up
RIVAL_ROWS = 4.0  # rows that the prior weight of the best rival is worth
RIVAL_SHARE = 0.03  # or this share of a long series' rows, whose neighbours say little of forecasts
RIVAL_TEMPERATURE = 2.0  # nats for a factor e in that weight, as optima overstate the evidence
LEAST_WEIGHT = 0.03  # below which a rival is not worth its predictions
