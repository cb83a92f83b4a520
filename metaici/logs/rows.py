"""Deciding which rows of a log are samples, and where the record breaks. Each decision leaves a note."""

from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from metaici.data.episode import same_period
from metaici.data.repeats import first_update, frozen, oversampling
from metaici.logs.clock import UNITS, Clock
from metaici.logs.sampling import AGREEMENT, MEASURED, resampled, sampling
from metaici.logs.table import Table, require_size

# What loggers write in place of a reading that failed. They count as such only far from the other values.
ERROR_CODES = (-99999, -32768, -9999, -999.9, -999, -127, 9999, 32767, 65535, 99999)


class Rows:
    """The rows of a table that may be samples, in the order of time.

    index: each row's place in the table.
    good: whether all its signals are there. A row that is not good still holds its place in time.
    notes: what was done, and whether that is worth a warning.
    """

    def __init__(self, table: Table, where: dict[str, list[Any]], signals: dict[str, np.ndarray], clock: Clock | None):
        self.table, self.where, self.signals, self.clock = table, where, dict(signals), clock
        self.notes: list[tuple[str, bool]] = []
        self.index = np.arange(len(next(iter(signals.values()))))
        self.t = self.index.astype(float) if clock is None else clock.values
        self.good = np.ones(len(self.index), dtype=bool)
        self.breaks, self.dt, self.regular = np.zeros(0, dtype=bool), 1.0, True
        if table.blank is not None:
            self._keep(~table.blank)
        self._find_samples()

    @property
    def names(self) -> dict[str, list[str]]:
        """Each role's column names, or its constants as text."""
        names = self.table.names
        return {role: [names[i] if isinstance(i, int) else str(i) for i in at] for role, at in self.where.items()}

    def _keep(self, rows: np.ndarray) -> None:
        self.index, self.t, self.good = self.index[rows], self.t[rows], self.good[rows]
        self.signals = {role: values[rows] for role, values in self.signals.items()}

    def _note(self, text: str, rows: np.ndarray | None = None, serious: bool = True) -> None:
        """Note `text`, with its {rows} and {where} filled in if any `rows` are marked."""
        if rows is None:
            self.notes.append((text, serious))
        elif rows.any():
            count, where = f"{rows.sum()} row{'s' * (rows.sum() > 1).item()}", self.table.places(self.index[rows])
            self.notes.append((text.replace("{rows}", count, 1).replace("{where}", where, 1), serious))

    def _find_samples(self) -> None:
        for role in {"setpoint", "manual"} & set(self.signals):
            # Historians write these only when they change.
            if 0.5 < np.isnan(self.signals[role]).mean() < 1:
                self.signals[role] = pd.DataFrame(self.signals[role]).ffill().to_numpy()
                self._note(f"The {role} column is mostly empty, so each value is held until the next.")
        # Only sensors fail so. A u or a setpoint may well be 65535.
        for column in (column for role in MEASURED if role in self.signals for column in self.signals[role].T):
            coded = np.isin(column, ERROR_CODES) | (np.abs(column) > 1e30)
            rest = column[~coded & np.isfinite(column)]
            if coded.any() and len(rest):
                column[coded & (np.abs(column - np.median(rest)) > 5 * np.ptp(rest))] = np.nan
        timed = {"time": self.t[:, None]} if self.clock else {}
        missing = {
            i: np.isnan(column)
            for role, values in (self.signals | timed).items()
            for i, column in zip(self.where[role], values.T, strict=False)
            if isinstance(i, int)
        }
        lacking = np.array(list(missing.values()))
        self.good, words = np.asarray(~lacking.any(axis=0)), lacking.all(axis=0)
        if self.good.sum() < max(2, 0.5 * np.sum(~words)):
            if len(self.index) < 2:
                raise ValueError(f"An episode needs two rows of data or more, and it has {len(self.index)}.")
            i = max(missing, key=lambda i: missing[i].sum())
            row = int(self.index[missing[i]][missing[i].sum() // 2])
            raise ValueError(
                f"{self.table.names[i]!r} has no value in {missing[i].sum()} of {len(self.index)} rows, such as "
                f"{self.table.cells[i][row]!r} in {self.table.place(row)}. Every signal needs a number in each row."
            )
        outside = (np.cumsum(self.good) == 0) | (np.cumsum(self.good[::-1])[::-1] == 0)
        self._note("Skipped {rows} of text around the data: {where}.", words & outside, serious=False)
        self._note("Dropped {rows} with a missing or unreadable value: {where}.", ~self.good & ~(words & outside))
        self._keep(~outside & np.isfinite(self.t))

    def set_clock(self, unit: str | None, dt: float | None, controller_dt: float | None) -> None:
        """Find the sample time and the gaps. A stated sample time has to agree with the stamps."""
        stated = dt or controller_dt
        if self.clock is None:
            if stated is None:
                raise ValueError("The sample time is unknown. Name the `time` column, or give `dt`.")
            self.dt, self.breaks = stated, np.zeros(len(self.t) - 1, dtype=bool)
            return
        self._order()
        if not np.any(np.diff(self.t) > 0):
            raise ValueError(
                f"{self._time_name!r} never rises. Name the column that holds the time, or give only `dt`."
            )
        everything = np.column_stack([self.t, *self.signals.values()])
        copies = np.r_[False, (everything[1:] == everything[:-1]).all(axis=1)]
        if np.mean(np.diff(self.t) == 0) < 0.05 or copies.sum() == np.sum(np.diff(self.t) == 0):
            self._note("Dropped {rows} that stood twice: {where}.", copies)
            self._keep(~copies)

        self.t = (self.t - self.t[0]) * UNITS[unit or self.clock.unit or self._guess_unit(stated)]
        self.dt, self.breaks, self.regular, note = sampling(self.t, dt)
        if note:
            self._note(note, serious=False)
        if stated is not None:
            if self.regular and abs(stated / self.dt - 1) > AGREEMENT:
                raise ValueError(
                    f"The rows are {self.dt:g} s apart, but {'dt' if dt else 'the controller has dt'}={stated:g}. "
                    f"Correct that or `time_unit`, or give resample={stated:g} to change the sample time."
                )
            if self.regular and not same_period(stated, self.dt):
                self._note(
                    f"The rows are {self.dt:g} s apart, and are taken as the stated {stated:g} s.", serious=False
                )
            self.dt = stated
        self._note("Split at a gap or a restart of the clock before {where}.", np.r_[False, self.breaks])

    def _order(self) -> None:
        """Undo a reversal or a sorting by some other column. A clock that starts again leaves its rows in place."""
        steps = np.diff(self.t)
        if np.sum(steps < 0) > 3 * np.sum(steps > 0):
            self._keep(np.arange(len(self.t))[::-1])
            self._note("The newest row comes first, so the log is read from the bottom.", serious=False)
            return
        mixed = np.mean(steps < 0) > 0.1 or 0 < -steps.min() < 3 * np.median(steps)
        if mixed and len(np.unique(self.t)) == len(self.t):
            self._note("Sorted by time, as {rows} stood out of order: {where}.", np.r_[False, steps < 0])
            self._keep(np.argsort(self.t))

    @property
    def _time_name(self) -> str:
        return self.table.names[self.where["time"][-1]]

    def _guess_unit(self, stated: float | None) -> str:
        """The unit under which the stamps match the stated sample time, or else seconds."""
        step = sampling(self.t).dt
        if stated is not None:
            unit = next((unit for unit, size in UNITS.items() if abs(step * size / stated - 1) < AGREEMENT), "s")
            if unit != "s":
                self._note(
                    f"{self._time_name!r} is taken to count {unit}, which matches the sample time.", serious=False
                )
            return unit
        first = str(self.table.cells[self.where["time"][-1]][self.index[0]])
        if (step > 1.5 and np.all(self.t == np.round(self.t))) or ":" in first:  # 12:34 may be hours and minutes.
            self._note(
                f"{self._time_name!r} names no unit and rises by {step:g}, which is taken as seconds. If it counts "
                "something else, say what, as in time_unit='ms'."
            )
        return "s"

    @property
    def _y_and_u(self) -> np.ndarray:
        return np.hstack([self.signals[role] for role in ("y", "u") if role in self.signals])

    def note_oversampling(self) -> None:
        """Point out a logger that is faster than its signals."""
        if (times := oversampling(self._y_and_u)) > 1:
            self._note(
                f"The log is oversampled: each row stands {times} times, through {self.table.places(self.index)}. Its "
                f"sample time is kept. To use one row in {times}, give resample={times * self.dt:g}."
            )

    def drop_frozen(self) -> None:
        """Cut out where y and u both froze, and point out where one output did."""
        stuck = frozen(self._y_and_u)
        self._note("Dropped {rows} in which y and u are frozen: {where}.", stuck)
        self.good &= ~stuck
        for i, column in zip(self.where["y"], self.signals["y"].T, strict=True):
            text = f"Kept {{rows}} ({{where}}) in which {self.table.names[i]!r} stands still."
            self._note(f"{text} If the sensor froze, cut them out.", frozen(column[:, None]) & self.good)

    def pieces(self, resample: float | None, u_shift: int) -> tuple[list[dict[str, np.ndarray]], float]:
        """The signals of each unbroken stretch, and their sample time."""
        edges = np.flatnonzero(self.breaks | ~self.good[1:] | ~self.good[:-1]) + 1
        dt, found, lone = resample or self.dt, [], np.zeros(len(self.t), dtype=bool)
        if moved := resample is not None or not self.regular:
            reason = f"{self.dt:g} s apart" if self.regular else "unevenly spaced"
            self._note(f"The rows are {reason}, and were resampled at {dt:g} s.", serious=resample is None)
        total = 0
        for start, stop in pairwise([0, *edges, len(self.t)]):
            piece = {role: values[start:stop] for role, values in self.signals.items()}
            if "u" in piece and u_shift:
                piece = _shifted(piece, u_shift)
            if self.regular and "u" in piece and 1 < round(dt / self.dt) == oversampling(piece["u"]):
                first = first_update(piece["u"], round(dt / self.dt))  # The rows that the controller acted on.
                piece = {role: values[first:] for role, values in piece.items()}
            if moved and (size := _size(piece)):
                t = self.dt * np.arange(size) if self.regular else self.t[start:stop][max(-u_shift, 0) :][:size]
                require_size(total := total + int((t[-1] - t[0]) / dt), "rows")
                piece = resampled(t, piece, dt)
            if _size(piece) > 1:
                found.append(piece)
            else:
                lone[start:stop] = self.good[start:stop]
        self._note("Dropped {rows} too alone between gaps to make an episode: {where}.", lone)
        if not found:
            raise ValueError("It has no two samples in a row, so no episode.")
        return found, dt


def _size(piece: dict[str, np.ndarray]) -> int:
    return len(next(iter(piece.values())))


def _shifted(piece: dict[str, np.ndarray], rows: int) -> dict[str, np.ndarray]:
    """With u[k] taken from row k + `rows`."""
    size = max(_size(piece) - abs(rows), 0)
    return {role: values[max(rows if role == "u" else -rows, 0) :][:size] for role, values in piece.items()}
