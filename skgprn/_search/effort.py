"""How much the search computes: its subsets, starts, steps and tolerances.

These do not change what a model is worth, though less effort may end at another optimum.
"""

FIRST_ROWS = 250  # on which the dense solver takes about a millisecond a step
QUICK_ROWS = 1000  # on which it is still quick, as are the regressions that give a fit its start
SCREENED_ROWS = 3000  # on which columns are screened, and their compression is chosen
ENOUGH_ROWS = 6000  # a subset this large is the last, unless its solver is a cheap one
MOST_SEARCH_ROWS = 20_000  # from which the terms and the smoothness are no longer chosen again
GROWTH = 9  # the largest ratio of a subset to the one before
LEAST_GROWTH = 1.4  # the least ratio that is worth a stage of its own

START_RATIO = 3  # between a length scale or an amplitude in one start and in the next
FEW_ROUNDS = 5  # of two estimates that are updated in turn; these make most of the gain
EM_STEPS = 12  # of EM or EP from a flat start; more raise the evidence, but predict no better

# Tolerances in nats, and the most iterations.
TRIAL = 0.2, 40  # for a fit that only has to show whether it is ahead, or to start another
BETWEEN_SWEEPS = 0.1, 10  # for one whose sites will change again
SLACK = 200  # multiplies the user's tolerance where weak terms or a warp leave flat directions

NEGLIGIBLE = 1e-9  # a share of a value that may be rounding error
