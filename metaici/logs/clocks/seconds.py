"""From a time column to seconds: numbers in some unit, clock times, or dates with times."""

import datetime
import re
import warnings
import zoneinfo
from collections.abc import Sequence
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
# The date from which a spreadsheet counts, in each of its two date systems.
_DAY_ZERO = {1900: datetime.datetime(1899, 12, 31), 1904: datetime.datetime(1904, 1, 1)}
_DATE = r"\d[-/.]\d\d?[-/.]\d|\d[- ][A-Za-z]{3,}[- ]\d|[A-Za-z]{3} \d+, \d{4}"
_STAMP = (
    r"(?i)^(?P<date>.*?)T?\s*(?P<h>\d+):(?P<m>\d\d)(?::(?P<s>\d\d))?(?:[.,:](?P<f>\d+))?"
    r"\s*(?P<half>[ap]m)?(?P<zone>.*)$"
)


class Clock(NamedTuple):
    """A time column as numbers, with NaN where a row has no time. Dates count from 1970, so files can be compared."""

    values: np.ndarray
    unit: str | None  # None where the log does not say
    stamped: bool = False  # whether it was written as dates or clock times


class UnitAssumption(NamedTuple):
    """The note that times without a unit were taken as seconds, and whether their step makes that implausible."""

    note: str
    implausible: bool


def is_stamped(column: pd.Series) -> bool:
    """Return whether a column holds dates or clock times, and not plain numbers."""
    if column.dtype.kind in "mMbiuf":
        return column.dtype.kind in "mM"
    # A tag that has few values may fill only the first rows.
    sample = as_text(pd.concat([column.iloc[:5], column.iloc[:: len(column) // 200 + 1]]))
    return 2 * sample.str.contains(rf"\d:\d\d|{_DATE}").sum() > (sample != "").sum()


def read_counts(table: Table, i: int, values: np.ndarray) -> Clock:
    """Return the clock of a numeric time column, with the unit that its name, its cells or its size reveal."""
    if np.isnan(values).all():
        return Clock(values, None)
    labels = [table.names[i], *as_text(table.cells[i].iloc[: np.isfinite(values).argmax() + 1])[-3:]]
    # A single letter is a unit only at the end, as in "time_h" and not "H_time".
    spaced = (re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", label).lower() for label in labels)
    words = [word for label in spaced for word in re.findall(r"[^\W\d_]{2,}|[sh](?=\W*$)", label)]
    named = {unit for unit, pattern in _WORDS.items() for word in words if re.fullmatch(pattern, word)}
    if table.names[i] == "Time_ms" and 3e10 < np.nanmedian(values) < 8e10:  # WinCC's serial date, times a million.
        return Clock(values / 1e6 - 25_569, "d")
    if table.names[i] == "Stats" and table.time == i:  # Klipper's "Stats 12.5:" always counts seconds.
        return Clock(values, "s")
    if len(named) == 1:
        return Clock(values, named.pop())
    middle, step = np.nanmedian(values), _mean_step(values)
    if 1.9e13 < middle < 2.1e13:  # 20240201235930
        digits = pd.Series(values).map("{:.0f}".format)
        return Clock(_seconds(pd.to_datetime(digits, format="%Y%m%d%H%M%S", errors="coerce")), "s")
    for unit in ("s", "ms", "us", "ns"):
        if 6e8 < middle * UNITS[unit] < 4e9 and (unit != "s" or step < 100):  # Unix time, from 1989 to 2096.
            return Clock(values, unit)
    # A serial date counts days, so its steps are round in seconds, or far too fine for so large a number.
    in_days = not _is_round(step) and (_is_round(86400 * step) or 0 < step < 7e-4)
    if 30_000 < middle < 80_000 and in_days:  # A spreadsheet's, from 1900.
        return Clock(values - 25_569, "d")
    if 722_000 < middle < 767_000 and in_days:  # MATLAB's, from the year 0.
        return Clock(values - 719_529, "d")
    return Clock(values, None)


def _mean_step(values: np.ndarray) -> float:
    """Return the mean of the shortest time steps, whatever the order of the rows and however many share a time."""
    steps = np.diff(np.unique(values[np.isfinite(values)]))
    return float(steps[steps <= 1.5 * np.quantile(steps, 0.1)].mean()) if len(steps) else 0.0


def _is_round(value: float) -> bool:
    return abs(float(f"{value:.2g}") - value) < 2e-4 * value


def read_stamps(columns: Sequence[pd.Series]) -> Clock:
    """Return the clock of one column of dates or clock times, or of a date column and a time column."""
    if len(columns) == 1 and columns[0].dtype.kind in "mM":
        return Clock(_seconds(columns[0]), "s", True)
    parts = [as_text(_spell_durations(column) if column.dtype == object else column) for column in columns]
    text = parts[0] if len(parts) == 1 else parts[0].str.removesuffix(" 00:00:00") + " " + parts[1]
    # A historian repeats each stamp for every tag.
    codes, distinct = pd.factorize(text)
    values, unit = _parse(pd.Series(distinct, dtype=text.dtype), codes)
    return Clock(values, unit, True)


def _parse(text: pd.Series, codes: np.ndarray) -> tuple[np.ndarray, str | None]:
    """Parse the distinct stamps `text`, and return the time of each row, whose stamp is text[code], and the unit."""
    if text.str.match(r"\d+ days?,? ").any():
        return _seconds(pd.to_timedelta(text, errors="coerce"))[codes], "s"
    if (dated := text.str.match(r"\d{4}-\d\d-\d\d").sum()) > 0.9 * text.str.contains(_DATE).sum():
        iso = pd.to_datetime(text.str.replace(",", "."), format="ISO8601", utc=True, errors="coerce")
        if iso.notna().sum() > 0.9 * dated > 0.45 * (text != "").sum():
            return _seconds(iso)[codes], "s"

    found = text.str.extract(_STAMP)
    h, m, s = (found[name].astype(float).to_numpy() for name in "hms")
    fraction = ("0." + found["f"].fillna("0")).astype(float).to_numpy()
    zones = found["zone"].str.strip(" ]()")
    named = zones.str.fullmatch(r"[A-Z]{3,5}|[A-Za-z]+/[\w/]+").to_numpy(dtype=bool, na_value=False)
    dates = (found["date"].str.strip(" ,[") + " 00:00:00 " + zones.mask(named, "")).str.strip()
    dated, half = (dates.dropna() != "00:00:00").mean() > 0.5, found["half"].str.lower()
    if np.isnan(h).all():
        return _days(text)[codes], "s"
    if dated:  # Midnight may be written as the date alone.
        bare = np.isnan(h) & text.str.contains(_DATE).to_numpy(dtype=bool)
        dates, h, m = dates.mask(bare, text), np.where(bare, 0, h), np.where(bare, 0, m)
    if not dated and np.isnan(s).all() and half.isna().all():
        # 12:34.5 is minutes and seconds, but 12:34 may as well be hours and minutes.
        values = _unwrap_midnight((60 * h + m + fraction)[codes], 3600 if np.nanmax(h) > 23 else 1440)
        return values, "s" if fraction.any() else None
    h = np.where(half.notna(), h % 12 + 12 * (half == "pm").to_numpy(dtype=bool, na_value=False), h)
    seconds = 3600 * h + 60 * m + np.nan_to_num(s) + fraction
    if len(names := set(zones[named])) > 1:
        seconds -= zones.map(_offsets(names)).astype(float).fillna(0).to_numpy()
    return (seconds + _days(dates))[codes] if dated else _unwrap_midnight(seconds[codes], 86400), "s"


def _offsets(names: set[str]) -> dict[str, float]:
    """Return the seconds ahead of UTC for names such as CET and CEST, from the time zone that uses most of them."""
    days = [datetime.datetime(2020, month, 1) for month in (1, 7)]
    english = {name: re.sub(r"^ME(S?)Z$", r"CE\1T", name) for name in names}
    zones = [
        {zone.tzname(day): (zone.utcoffset(day) or datetime.timedelta()).total_seconds() for day in days}
        for zone in map(zoneinfo.ZoneInfo, sorted(zoneinfo.available_timezones()))
    ]
    best = max(zones, key=lambda zone: len(set(english.values()) & set(zone)), default={})
    return {name: best[known] for name, known in english.items() if known in best}


def _spell_durations(column: pd.Series) -> pd.Series:
    """Return the column with durations written as clock times. A spreadsheet may store one over 24 h as a date."""

    def spell(cell: object) -> object:
        if isinstance(cell, datetime.datetime) and cell.year in _DAY_ZERO:
            cell = cell - _DAY_ZERO[cell.year]
        if not isinstance(cell, datetime.timedelta):
            return str(cell) if isinstance(cell, datetime.date) else cell
        minutes, seconds = divmod(cell.total_seconds(), 60)
        return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:09.6f}"

    return pd.Series([spell(cell) for cell in column], column.index, dtype=object)


def _seconds(stamps: pd.Series) -> np.ndarray:
    elapsed = stamps - pd.Timestamp(0, tz=stamps.dt.tz) if stamps.dtype.kind == "M" else stamps
    return (elapsed / pd.Timedelta(seconds=1)).to_numpy(dtype=float, na_value=np.nan)


def _days(dates: pd.Series) -> np.ndarray:
    """Return the start of each date in seconds. Day and month are read in the order that keeps the log together."""
    codes, distinct = pd.factorize(dates, use_na_sentinel=False)
    with warnings.catch_warnings(action="ignore"):
        readings = [
            _seconds(pd.to_datetime(pd.Series(distinct), format="mixed", dayfirst=order, utc=True, errors="coerce"))
            for order in (False, True)
        ]
    return min(readings, key=lambda days: np.nansum(np.abs(np.diff(days[np.isfinite(days)]))))[codes]


def _unwrap_midnight(values: np.ndarray, period: float) -> np.ndarray:
    """Unwrap a clock that starts again at midnight, so that it keeps rising. Other jumps are left as they are."""
    known = np.isfinite(values)
    steps = np.diff(values[known], prepend=values[known][0])
    turns = np.where((np.abs(steps) > 0.9 * period) & (np.nanmax(values) < period), -np.sign(steps), 0)
    result = values.copy()
    result[known] += period * np.cumsum(turns)
    return result
