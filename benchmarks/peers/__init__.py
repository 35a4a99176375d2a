"""Other libraries' answers to our cases. Each loads on first use, so `--no-peers` needs none."""

from importlib import import_module


def __getattr__(name):
    return import_module(f"{__name__}.{name}")
