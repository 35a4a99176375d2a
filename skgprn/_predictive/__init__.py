"""Posterior records, and the predictive distributions that they give."""
