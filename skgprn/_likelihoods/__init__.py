"""One row's density, gradient and site, for each model."""
