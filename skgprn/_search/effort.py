"""How much the search computes. These end a fit early or thin its rows, and favour no model."""

SCREENED_ROWS = 3000  # on which columns are screened, and their compression is chosen
REGRESSION_ROWS = 1000  # for the regressions and principal components that give a fit its start
FIRST_ROWS = 250  # of the first subset, on which the dense solver takes about a millisecond a step
ENOUGH_ROWS = 6000  # beyond which only the cheap solvers, for series and maps, go on learning
MOST_SEARCH_ROWS = 30_000  # from which the kernel's terms stay, and only hyperparameters move
FEW_ROUNDS = 5  # of any two estimates that are updated in turn; these make most of the gain
EM_STEPS = 15  # of an EM algorithm that gives a start

# Tolerances in nats, and the most iterations.
TRIAL = 0.2, 40  # for a fit that only has to show whether it is ahead, or to start another
BETWEEN_SWEEPS = 0.1, 10  # for one whose sites will change again
