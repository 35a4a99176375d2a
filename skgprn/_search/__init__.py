"""Candidate models, their starts and their weights."""
