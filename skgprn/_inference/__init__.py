"""Evidence maximisation, variational Bayes and sampling, over the solver contract."""
