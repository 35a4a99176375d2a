"""Labels, compared by value, and text that only looks like labels."""

import datetime
import re
import unicodedata
from collections.abc import Iterable
from numbers import Number
from typing import Any

import numpy as np

from skgprn._arrays import Array

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_YEAR = r"(?:1[6-9]|2[01])\d\d"
_DATE_WORD = (
    rf"{_MONTH}(?:uary|ruary|ch|il|e|y|ust|t?ember|t|ober)?|(?<=\d)(?:st|nd|rd|th)(?= \w)"
    r"|(?:mon|tue|wed|thu|fri|sat|sun)(?:s|nes|rs|ur)?(?:day)?|[ap]m$|utc|gmt|[年月日]"
    r"|(?<=:\d\d) [a-z]{2,4}t$"  # a zone such as CEST
)
_FIGURES = r"[\d\s.,'’:/+\-−–%$€£()<>]"
_PART = r"(?:[qthsmwp]|qtr|quarter|month|wk|week|[kc]w)"  # of a year, as in 2010Q1 or 2020-W10
_GAP = r"[\s.,'’/_:\-]"
_NUMBER_OR_DATE = re.compile(
    rf"(?=.*\d)(?:{_FIGURES}|(?<=\d)(?:[te](?=[\d+-])|z$)|{_DATE_WORD})+"
    rf"|(?=.*{_YEAR}){_FIGURES}*(?:{_MONTH}|mär|mai|okt|dez)[^\W\d]*{_FIGURES}*"
    rf"|(?:fy ?)?{_YEAR}{_GAP}*{_PART}{_GAP}*\d\d?(?:-\d)?"
    rf"|(?:{_PART}{_GAP}*\d\d?{_GAP}+|q[1-4]|[1-4](?:st|nd|rd|th)? ?{_PART}{_GAP}*)(?:fy ?)?{_YEAR}"
    rf"|(?:q[1-4]{_GAP}+(?:fy)?|[1-4]q|fy ?)\d\d|(?:fy)?\d\d{_GAP}?q[1-4]|fy ?{_YEAR}(?:[/-]\d+)?",
    re.IGNORECASE,
)
_MEASURE = re.compile(r"\s*[+\-−]?\d[\d.,]*\s*([^\d\s.,]{1,6})\s*")  # a number with its unit
_AMOUNT = r"[$€£]?((?:0|[1-9]\d*)(?:,\d{3})*(?:\.\d+)?)%?"
_BAND = re.compile(rf"[(\[]?(-)?{_AMOUNT} ?(?:[-–]|, ) ?{_AMOUNT}[)\]]?")  # 18-29 or (0, 5]
_OPEN_BAND = re.compile(rf"[<>]=? ?{_AMOUNT}|{_AMOUNT} ?\+")  # <18 or 65+
_MANY_MEASURES = 10  # fewer, such as a trial's doses, may well be meant as labels


def as_labels(values: Array) -> Array:
    """Return objects that are equal where the values are, whatever their types."""
    labels = np.empty(len(values), object)
    labels[:] = [value if type(value) is str else as_label(value) for value in values]
    return labels


def as_label(value: Any) -> Any:
    """Return text, a flag, a Python number, a `datetime` or a `timedelta`."""
    if isinstance(value, np.datetime64 | np.timedelta64):
        return value.astype(f"{value.dtype.kind}8[us]").item()
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, int | np.integer):
        return int(value)
    if isinstance(value, Number):
        number = float(str(value) if isinstance(value, np.floating) else value)  # type: ignore[arg-type]
        return int(number) if number.is_integer() else number
    if isinstance(value, datetime.datetime) and value.tzinfo:
        return datetime.datetime.fromtimestamp(value.timestamp(), datetime.UTC)
    if isinstance(value, datetime.date | datetime.timedelta) and value == value:
        return np.array(value, "M8[us]" if isinstance(value, datetime.date) else "m8[us]").item()
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return str(value) if isinstance(value, str) else without_zero_decimals(str(value))


def without_zero_decimals(text: str) -> str:
    """Spell alike such equal objects as the intervals (0, 1] and (0.0, 1.0]."""
    return re.sub(r"(?<=\d)\.0(?!\d)", "", text)


def sort_of(label: Any) -> str:
    """Name what a label is. Labels of two sorts are never equal."""
    if isinstance(label, datetime.datetime):
        return "zoned times" if label.tzinfo else "dates"
    return {str: "text", datetime.timedelta: "durations"}.get(type(label), "numbers")


def lookalike(labels: Iterable[Any], known: Iterable[Any] = ()) -> tuple[str, str] | None:
    """Find a label that differs from another only in case, spaces, a full stop or its encoding."""

    def plain(text: str) -> str:
        return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(".")

    seen = {plain(label): label for label in known if isinstance(label, str)}
    for label in labels:
        if isinstance(label, str) and (other := seen.setdefault(plain(label), label)) != label:
            return label, other
    return None


def figures_among(labels: list[Any]) -> list[Any]:
    """Return the labels that are numbers, dates or periods, as they are or spelt out."""
    units = {found and found[1] for found in (_MEASURE.fullmatch(str(label)) for label in labels)}
    if len(labels) >= _MANY_MEASURES and len(units) == 1 and None not in units:
        return labels
    figures = [
        label
        for label in labels
        if not isinstance(label, str) or _NUMBER_OR_DATE.fullmatch(label.strip())
    ]
    return [] if _are_bands([str(label).strip() for label in figures]) else figures


def _are_bands(texts: list[str]) -> bool:
    """Whether these split a scale, as "0", "1-2", "3-5" and "6+" do. Dates would overlap."""
    closed = [found for found in map(_BAND.fullmatch, texts) if found]
    n_bands = len(closed) + sum(bool(_OPEN_BAND.fullmatch(text)) for text in texts)
    n_digits = sum(len(text) == 1 for text in texts)
    if not n_bands or n_bands + n_digits < len(texts):
        return False
    if closed and all(re.fullmatch(rf"{_YEAR}\D+{_YEAR}", found[0]) for found in closed):
        return False
    pairs = [(f"{found[1] or ''}{found[2]}", found[3]) for found in closed]
    ends = np.ravel(sorted([float(end.replace(",", "")) for end in pair] for pair in pairs))
    return bool((np.diff(ends) >= 0).all())
