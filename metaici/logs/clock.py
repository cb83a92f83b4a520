"""From a time column to seconds: numbers in some unit, clock times, or dates with times."""

import datetime
import re
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd

from metaici.logs.cells import as_text
from metaici.logs.table import Table

UNITS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "min": 60.0, "h": 3600.0, "d": 86400.0}
_WORDS = {
    "s": r"s|secs?|seconds?",
    "ms": r"ms|msecs?|millis|milliseconds?",
    "us": "[u\u00b5\u03bc]s|usecs?|micros|microseconds?",
    "ns": r"ns|nanos|nanoseconds?",
    "min": r"mins?|minutes?",
    "h": r"h|hrs?|hours?",
    "d": r"days?",
}
_DATE = r"\d[-/.]\d\d?[-/.]\d|\d[- ][A-Za-z]{3,}[- ]\d|[A-Za-z]{3} \d+, \d{4}"
_STAMP = (
    r"(?i)^(?P<date>.*?)T?\s*(?P<h>\d+):(?P<m>\d\d)(?::(?P<s>\d\d))?(?:[.,:](?P<f>\d+))?"
    r"\s*(?P<half>[ap]m)?(?P<zone>.*)$"
)


class Clock(NamedTuple):
    """Times from an arbitrary origin, NaN where a row has none."""

    values: np.ndarray
    unit: str | None  # None where the log does not say


def is_stamped(column: pd.Series) -> bool:
    """Whether a column holds dates or clock times, and not numbers."""
    if column.dtype.kind in "mMbiuf":
        return column.dtype.kind in "mM"
    sample = as_text(column.dropna().iloc[:: len(column) // 200 + 1])
    return 2 * sample.str.contains(rf"\d:\d\d|{_DATE}").sum() > (sample != "").sum()


def counted(table: Table, i: int, values: np.ndarray) -> Clock:
    """Numbers, in the unit that the column's name, its cells, the row below the name or their size shows."""
    if np.isnan(values).all():
        return Clock(values, None)
    labels = [table.names[i], *as_text(table.cells[i].iloc[: np.isfinite(values).argmax() + 1])[-3:]]
    # A single letter is a unit only at the end, as in "time_h" and not "H_time".
    spaced = (re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", label).lower() for label in labels)
    words = [word for label in spaced for word in re.findall(r"[^\W\d_]{2,}|[sh](?=\W*$)", label)]
    named = {unit for unit, pattern in _WORDS.items() for word in words if re.fullmatch(pattern, word)}
    if len(named) == 1:
        return Clock(values, named.pop())
    middle, step = np.nanmedian(values), _mean_step(values)
    if 1.9e13 < middle < 2.1e13:  # 20240201235930
        digits = pd.Series(values).map("{:.0f}".format)
        return Clock(_seconds(pd.to_datetime(digits, format="%Y%m%d%H%M%S", errors="coerce")), "s")
    for unit in ("s", "ms", "us", "ns"):
        if 6e8 < middle * UNITS[unit] < 4e9 and (unit != "s" or step < 100):  # Unix time, from 1989 to 2096.
            return Clock(values, unit)
    # A spreadsheet's serial date counts days from 1900, so its steps are round in seconds and not as they stand.
    if 30_000 < middle < 80_000 and _is_round(86400 * step) and not _is_round(step):
        return Clock(values, "d")
    return Clock(values, None)


def _mean_step(values: np.ndarray) -> float:
    steps = np.abs(np.diff(values[np.isfinite(values)]))
    return float(steps[steps <= 1.5 * np.median(steps)].mean()) if len(steps) else 0.0


def _is_round(value: float) -> bool:
    return abs(float(f"{value:.2g}") - value) < 2e-4 * value


def stamped(table: Table, columns: list[int]) -> Clock:
    """Dates and clock times, from one column or from a date column and a time column."""
    first = table.cells[columns[0]]
    if len(columns) == 1 and first.dtype.kind in "mM":
        return Clock(_seconds(first), "s")
    parts = [
        as_text(table.cells[i].map(_spelled) if table.cells[i].dtype == object else table.cells[i]) for i in columns
    ]
    text = parts[0] if len(parts) == 1 else parts[0].str.removesuffix(" 00:00:00") + " " + parts[1]
    if text.str.match(r"\d+ days?,? ").any():
        return Clock(_seconds(pd.to_timedelta(text, errors="coerce")), "s")
    if 2 * text.str.match(r"\d{4}-\d\d-\d\d").sum() > (text != "").sum():
        iso = pd.to_datetime(text.str.replace(",", "."), format="ISO8601", utc=True, errors="coerce")
        if 2 * iso.notna().sum() > (text != "").sum():
            return Clock(_seconds(iso), "s")

    found = text.str.extract(_STAMP)
    h, m, s = (found[name].astype(float).to_numpy() for name in "hms")
    fraction = ("0." + found["f"].fillna("0")).astype(float).to_numpy()
    dates = (found["date"].str.strip(" ,[") + " 00:00:00 " + found["zone"].str.strip(" ]")).str.strip()
    dated, half = (dates.dropna() != "00:00:00").mean() > 0.5, found["half"].str.lower()
    if np.isnan(h).all():
        return Clock(_days(text), "s")
    if dated:  # Midnight may be written as the date alone.
        bare = np.isnan(h) & text.str.contains(_DATE).to_numpy(dtype=bool)
        dates, h, m = dates.mask(bare, text), np.where(bare, 0, h), np.where(bare, 0, m)
    if not dated and np.isnan(s).all() and half.isna().all():
        # 12:34.5 is minutes and seconds, but 12:34 may as well be hours and minutes.
        return Clock(
            _unwrapped(60 * h + m + fraction, 3600 if np.nanmax(h) > 23 else 1440), "s" if fraction.any() else None
        )
    h = np.where(half.notna(), h % 12 + 12 * (half == "pm").to_numpy(dtype=bool, na_value=False), h)
    seconds = 3600 * h + 60 * m + np.nan_to_num(s) + fraction
    return Clock(seconds + _days(dates), "s") if dated else Clock(_unwrapped(seconds, 86400), "s")


def _spelled(cell: object) -> object:
    """A spreadsheet's duration as a clock time."""
    if not isinstance(cell, datetime.timedelta):
        return cell
    minutes, seconds = divmod(cell.total_seconds(), 60)
    return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:09.6f}"


def _seconds(stamps: pd.Series) -> np.ndarray:
    return (stamps - stamps.min()).dt.total_seconds().to_numpy(dtype=float, na_value=np.nan)


def _days(dates: pd.Series) -> np.ndarray:
    """Seconds at the start of each date. Of 01/02 and 02/01, the reading that keeps the log together is right."""
    codes, distinct = pd.factorize(dates, use_na_sentinel=False)
    with warnings.catch_warnings(action="ignore"):
        readings = [
            _seconds(pd.to_datetime(pd.Series(distinct), format="mixed", dayfirst=order, utc=True, errors="coerce"))
            for order in (False, True)
        ]
    return min(readings, key=lambda days: np.nansum(np.abs(np.diff(days[np.isfinite(days)]))))[codes]


def _unwrapped(values: np.ndarray, period: float) -> np.ndarray:
    """A clock that starts again at midnight, made to run on. Other jumps stay."""
    known = np.isfinite(values)
    steps = np.diff(values[known], prepend=values[known][0])
    turns = np.where((np.abs(steps) > 0.9 * period) & (np.nanmax(values) < period), -np.sign(steps), 0)
    result = values.copy()
    result[known] += period * np.cumsum(turns)
    return result
