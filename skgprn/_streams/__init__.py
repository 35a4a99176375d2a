"""Carry a fitted model over to other rows: `partial_fit` and warm starts."""
