"""Comparisons with peers: ``python -m benchmarks.<module> DATA_FOLDER [case ...]``."""
