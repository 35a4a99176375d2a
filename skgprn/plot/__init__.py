"""Pictures of fitted regressors. They need matplotlib: ``pip install "skgprn[plot]"``.

Make a display with ``from_estimator``, which also takes a pipeline or a refitted search. It keeps
the numbers that it drew, so ``plot`` can draw them again on other axes.
"""

from skgprn.plot._checks import CalibrationDisplay, TraceDisplay
from skgprn.plot._correlation import CorrelationDisplay
from skgprn.plot._events import EventDisplay, ExcessDisplay
from skgprn.plot._latents import ComponentDisplay, NetworkDisplay
from skgprn.plot._prediction import PredictionDisplay

__all__ = [
    "CalibrationDisplay",
    "ComponentDisplay",
    "CorrelationDisplay",
    "EventDisplay",
    "ExcessDisplay",
    "NetworkDisplay",
    "PredictionDisplay",
    "TraceDisplay",
]
