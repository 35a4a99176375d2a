"""The integrals of a link and of a likelihood over Gaussian latents, one row at a time."""
