"""Latents, link, likelihood and the parameter table: what a model is, without how it is fitted."""
