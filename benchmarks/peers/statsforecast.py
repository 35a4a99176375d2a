"""statsforecast's exponential smoothing, with its form chosen for each series."""

from statsforecast.models import AutoETS


def forecast(history, horizon, period):
    """Return the 5%, 50% and 95% quantiles."""
    result = AutoETS(season_length=period).forecast(history, horizon, level=[90])
    return result["lo-90"], result["mean"], result["hi-90"]
