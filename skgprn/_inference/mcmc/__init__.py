"""Split Hamiltonian Monte Carlo (HMC), started from the usual fit.

    posterior, network   the ways in: choose a target, sample it, and name the draws
    sampling             draw until the `diagnostics` pass
    warm_up, chains      adapt the sampler, and run its chains
    hmc                  one transition, and what it needs of a target

There are two kinds of target. In `collapsed`, `changing` and `square` the latents integrate out.
In `latent` they are sampled too, by way of `whitening`, `sites`, `rows` and `trajectory`.
"""

from skgprn._inference.mcmc.chains import Schedule
from skgprn._inference.mcmc.diagnostics import Report, combine_reports
from skgprn._inference.mcmc.network import sample_network
from skgprn._inference.mcmc.posterior import sample_posterior

__all__ = ["Report", "Schedule", "combine_reports", "sample_network", "sample_posterior"]
