"""Markov chain Monte Carlo."""

from skgprn._inference.mcmc.chains import Schedule
from skgprn._inference.mcmc.diagnostics import Report, combine_reports
from skgprn._inference.mcmc.network import sample_network
from skgprn._inference.mcmc.posterior import sample_posterior

__all__ = ["Report", "Schedule", "combine_reports", "sample_network", "sample_posterior"]
