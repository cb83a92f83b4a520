"""Cleaning the values of a log that are missing, failed, wrapped, frozen or repeated."""

import numpy as np
import pandas as pd

from metaici.data.arrays import hold_gaps
from metaici.data.dropouts import FASTER, failed_reads
from metaici.data.repeats import frozen, oversampling
from metaici.data.wrapping import find_period, nearest_turn, unwrap
from metaici.logs.rows import Rows

# The longest run of missing values within an episode. A model can run without y, but an input has to be made up.
LONGEST_MISSING = {"y": 25, "setpoint": 25, "manual": 25, "u": 5, "r": 5, "disturbance": 5}
# The most rows that a logger writes after a restart before it has read its sensor.
LONGEST_UNREAD = 5


def _y_and_u(rows: Rows) -> np.ndarray:
    return np.hstack([rows.signals[role] for role in ("y", "u") if role in rows.signals])


def clean_outputs(rows: Rows, periods: np.ndarray | None) -> None:
    """Mark failed reads of y as missing, and unwrap y and the setpoint. With no `periods`, refuse a y that wraps."""
    raw, starts = rows.signals["y"], np.flatnonzero(np.r_[True, rows.breaks])
    if periods is None:
        _require_continuous(rows, raw)
    y = raw if periods is None else unwrap(raw, periods, rows.breaks)
    causes = ("u", "disturbance") if "u" in rows.signals else ("r", "setpoint", "disturbance")
    inputs = np.nan_to_num(hold_gaps(np.hstack([raw[:, :0], *(rows.signals.get(role, raw[:, :0]) for role in causes)])))
    unread = np.column_stack([_zeros_before_first_read(column, inputs, starts) for column in raw.T])
    failed = unread | failed_reads(np.where(unread, np.nan, y), inputs, starts)
    for name, column, cells in zip(rows.names["y"], raw.T, failed.T, strict=True):
        if cells.any():
            rows.note(f"{name!r} has failed reads, such as {column[cells][0]:g}, in {{rows}}: {{where}}.", cells)
    y = np.where(failed, np.nan, raw)
    if periods is None:
        _require_continuous(rows, y, remark=True)
    else:
        y = unwrap(y, periods, rows.breaks)
        if "setpoint" in rows.signals and rows.signals["setpoint"].shape == y.shape:
            rows.signals["setpoint"] = nearest_turn(rows.signals["setpoint"], y, periods)
    rows.signals["y"] = y


def _zeros_before_first_read(y: np.ndarray, inputs: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return a mask of the zeros that firmware such as Klipper logs after a restart, before it reads its sensor.

    They open a stretch of the log while the inputs are off, and end in a jump that y makes nowhere else.
    """
    found, steps, runs = np.zeros(len(y), dtype=bool), np.nan_to_num(np.abs(np.diff(y, prepend=y[0]))), []
    steps[starts] = 0
    for start, end in zip(starts, [*starts[1:], len(y)], strict=True):
        stop = start + np.argmax(y[start : min(start + LONGEST_UNREAD + 1, end)] != 0)
        if stop > start and not inputs[start : stop + 1].any():
            runs.append((start, stop))
    ordinary = np.delete(steps, [stop for _, stop in runs]).max()
    for start, stop in runs:
        found[start:stop] = steps[stop] > FASTER * ordinary > 0
    return found


def clean_disturbances(rows: Rows) -> None:
    """Mark error codes in measured disturbances as missing. Only pulses of 100 times the signal's range count."""
    for channel, name in enumerate(rows.names.get("disturbance", [])):
        column = rows.signals["disturbance"][:, channel]
        if (failed := failed_reads(column)).any():
            rest = column[~failed & np.isfinite(column)]
            failed &= np.abs(column - np.median(rest)) > 100 * np.ptp(rest)
            rows.note(f"{name!r} has failed reads in {{rows}}: {{where}}.", failed)
            column[failed] = np.nan


def _require_continuous(rows: Rows, y: np.ndarray, remark: bool = False) -> None:
    for name, column in zip(rows.names["y"], y.T, strict=True):
        period, certain = find_period(column) or (None, False)
        if certain:
            raise ValueError(
                f"{name!r} wraps, with jumps from one end of its range to the other. Give period={period:.12g}, "
                "or period=inf if they are real."
            )
        if period and remark:
            rows.note(f"{name!r} seems to wrap at about {period:.4g}. If it does, give that exactly as `period`.")


def cut_at_missing(rows: Rows) -> None:
    """Drop long runs of missing values, and those at either end of an episode. Short runs inside it are kept."""
    incomplete = rows.incomplete
    if not incomplete.any():
        return
    for role, values in rows.signals.items():
        for missing in np.isnan(values).T:
            run = np.cumsum(np.r_[True, np.diff(missing) | rows.breaks])
            rows.good &= ~missing | (np.bincount(run)[run] <= LONGEST_MISSING[role])
    piece = pd.Series(~incomplete).groupby(np.cumsum(np.r_[True, rows.breaks | np.diff(rows.good)]))
    seen = piece.cumsum().to_numpy()
    rows.good &= ~incomplete | ((seen > 0) & (seen < piece.transform("sum").to_numpy()))
    rows.note("Dropped {rows} with a missing or unreadable value: {where}.", incomplete & ~rows.good)
    # Rows that the clock shows lost have had their note.
    lost = np.all([np.isnan(values).all(axis=1) for values in rows.signals.values()], axis=0) & bool(rows.clock)
    for role, values in rows.signals.items():
        fate = "stay missing samples" if role == "y" else "are filled in"
        for name, missing in zip(rows.names[role], np.isnan(values).T, strict=True):
            rows.note(f"The values that {name!r} lacks in {{rows}} {fate}: {{where}}.", missing & rows.good & ~lost)


def note_oversampling(rows: Rows) -> None:
    """Add a note if the logger wrote rows faster than its signals were updated."""
    if not rows.filled and (times := oversampling(hold_gaps(_y_and_u(rows)))) > 1:
        rows.note(
            f"The log is oversampled: each row stands {times} times, through {rows.places.describe(rows.index)}. "
            f"Its sample time is kept. To use one row in {times}, give resample={times * rows.dt:g}."
        )


def drop_frozen(rows: Rows) -> None:
    """Drop the rows in which y and u are both frozen, and add a note where only one output is."""
    if rows.filled:
        return
    stuck = frozen(_y_and_u(rows))
    rows.note("Dropped {rows} in which y and u are frozen: {where}.", stuck)
    rows.good &= ~stuck
    for name, column in zip(rows.names["y"], rows.signals["y"].T, strict=True):
        text = f"Kept {{rows}} ({{where}}) in which {name!r} stands still."
        rows.note(f"{text} If the sensor froze, cut them out.", frozen(column[:, None]) & rows.good)
