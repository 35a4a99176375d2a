"""The constants by which the search chooses and weighs models."""

# Prior odds, in nats. A model must raise the log evidence by the odds against what it adds.
TERM_ODDS = 1.5  # each term of the kernel, or weight of a network: about its Occam factor
CHANCE_GAIN = 2.0  # a few further hyperparameters or a raw skewed column: about what chance gains
FEATURE_ODDS = 4.5  # a heavy tail, an unusual warp, each series' own scale, each day's own shape
COSTLY_TERM_ODDS_A_ROW = 0.02  # for each row, if a term of a long series rules out Markov's solver
EFFECT_ODDS = 3.0  # the effect of a column, beyond log(columns); a tail that lies to one side
SPECIAL_DAY_ODDS = 7.0  # each day of the month or year, of which there are some thousand
SHIFT_ODDS = 10.0  # each shift of a level, whose start and end could be at any row
LINK_ODDS = 0.5  # each off-diagonal entry of a square network's inverse weights, to keep it sparse

# Which parts are worth trying.
SHIFT_SCORE = 5.0  # usual changes of a level, from which a jump is tried as a shift
SHIFT_WIDTHS = 7, 21, 63, 168  # rows on either side: whole weeks of days, and the last of hours
WILD_SCORE = 3.0  # noise deviations that make an outlier; a code is as many times further out
SIGNIFICANT_SCORE = 2.5  # z-score of a test on residuals, to try a private GP or volatility
VOLATILITY_LAGS = 5  # neighbouring rows whose noise the test for volatility compares
MOST_EFFECTS = 10, 3  # that screening may find: among the columns, and at a time in the residuals
CYCLE_SAMPLES = 3.5  # rows in each cycle; fewer cannot show its shape
CYCLE_REPEATS = 1.2  # cycles from which one is tried, as a part of it has been seen to recur
EVENT_CYCLE_REPEATS = 1.7  # the same in a background, where it could absorb an event seen once
LEAST_LOG_RATIO = 1.1  # largest value over smallest, below which a logarithm is as good as a line
LEAST_AMOUNT_RATIO = 3.0  # the same for a column of X that is not skewed, to try its logarithm
LINEAR_TOP_GAIN = 0.03  # nats a row, judged without X, to try a logarithm with a linear top
LEAST_WARP_BEND = 0.4  # range of a warp's log slope, below which a network takes it as straight
COLLINEAR_VARIANCE = 0.25  # of a column's variance; a principal component with less is a relation
SAFE_NU = 1.5  # Matérn's smoothness where the data cannot choose: for nodes, levels and events
SMOOTH_NU = 2.5  # the same for what should be smooth: main effects, middle time scales, weights
MOST_SQUARE_OUTPUTS = 40  # outputs that may each have a node on any number of rows
MOST_NODES = 3, 8  # nodes of the small network: if a square one is fitted too, and if it is not
MOST_PRIVATE_GPS = 16  # in one network, as the time is cubic in their number
TRADE_MISS = 0.35  # of weak nodes' variance, which changing weights may miss and yet replace them
TRADE_MARGIN = 0.3  # noise variances by which they must do better, so that the trial is worthwhile

# When a candidate is given up: nats behind the best.
RIVAL_WINDOW = 12.0  # a fitted rival, whose weight would be negligible
TRIAL_WINDOW = 3.0  # a candidate that is not fully fitted, and seldom makes up more
START_WINDOW_A_ROW = 0.075  # a start of EP after a few sweeps, for each row, as it may yet gain

# The weights of the rivals.
RIVAL_ROWS = 4.0  # rows that the prior weight of the best rival is worth
RIVAL_SHARE = 0.03  # the same on a long series, as a share of its rows
RIVAL_TEMPERATURE = 2.0  # nats for a factor e in that weight, as optima overstate the evidence
NETWORK_TEMPERATURE = 0.2  # the same for networks, times sqrt(cells): the evidence's sampling error
LEAST_WEIGHT = 0.03  # below which a rival is not worth its predictions
PLAIN_ROWS = 100  # the unwarped output keeps the weight of one row in this many, or in all if more
EXACT_ENOUGH = 0.01  # deviations of an output: a square network's smaller error gains no weight

# Priors within the default model. A positive value has a log-normal prior with this median.
VAGUE_LOG_SD = 1.5  # of a log length scale of which little is known: a factor of 20 either way
QUICK_GAPS = 3  # typical gaps between times, in the length scale of the fastest changes
CYCLE_SHAPE = 0.7, 0.7  # median and log deviation of a cycle's length scale: 1 to 12 harmonics
DRIFT_SHAPE = 1.5  # the length scale of a cycle's drifting part: few harmonics, so few states
DRIFT_CYCLES = 10  # cycles, or weeks if longer, after which that part has changed altogether
VOLATILITY_GAPS = 30  # typical gaps between times, over which a shock to the volatility fades
VOLATILITY_AMPLITUDE = 0.7  # of the log variance of the noise: a factor of 2 either way
LOG_HEADROOM = 2.0  # times the largest value, up to which a logarithm holds before it turns linear
LEAST_RATE_SPREAD = 0.05  # of a log rate: counts that show no change still leave room for this much
THRESHOLD_MEAN_SD = 5.0  # deviations of y, as the latent of a rare value lies far from its limit
WEIGHT_SD = 3.0  # of a network's constant weights, in standardised units: weakly informative
WEIGHT_LENGTH = 0.6  # deviations of X, for each column, over which a network's weights change
OUTPUT_NOISE = 0.2, 2.0  # median and log deviation of an output's own noise in a network
SPECIAL_DAY_DOF = 4.0  # of the Student-t law of a day's residual, so that no one day decides
SPECIAL_DAY_VARIATION = 0.25  # of a day's effect, by which it may differ from one time to the next

# Priors of the log-sum-exp model. A spread is the data's standard deviation within a series.
EVENT_RATE_AMPLITUDE = 2.0  # in a log rate: two deviations up is fifty times the usual size
EVENT_AMPLITUDE = 2.5  # spreads, in a measurement: events must reach the highest value
EVENT_AMPLITUDE_LOG_SD = 0.4  # narrow, as a few events cannot tell their size from their rarity
EVENT_DEPTH = 3.5  # amplitudes, give or take one, from an event's mean up to the data: it is rare
EVENT_GAP = 9.0  # amplitudes between the events of one sign and those of the other
EVENT_ROWS = 5  # rows in an event's length scale, in each direction
EVENT_WIDENING = 4  # the ratio of each further kind of event's length scale to the one before
ISOLATED_EVENT_PROBABILITY = 1e-3  # that a row is an event by itself
OVERDISPERSION = 0.2  # spreads, by which a rate varies from row to row
WOBBLE_RATE_AMPLITUDE = 0.01  # in a log rate, of the background's fast changes, as from weather
WOBBLE_AMPLITUDE = 0.1  # spreads, in a measurement; more would swallow events
WOBBLE_ROWS = 2.5  # rows for which such a change lasts
LEVEL_TURNS = 8  # length scales of a wandering level in the span of the data

# When new rows contradict a fit, which then learns again.
USUAL_SURPRISE = 2.0  # nats allowed for each value in the cumulative sum: a miss by two deviations
CONTRADICTION = 15.0  # nats beyond that, which a Gaussian stream reaches once in 1e8 rows
