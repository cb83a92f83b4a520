"""The rows of a log while they are being cleaned and cut into episodes. Each change leaves a note for the user."""

from itertools import pairwise

import numpy as np
import pandas as pd

from metaici.data.repeats import first_update, oversampling
from metaici.logs.clocks.sampling import resample
from metaici.logs.clocks.seconds import Clock, UnitAssumption
from metaici.logs.places import Places, count_rows
from metaici.logs.table import require_size


class Rows:
    """The rows of a log in the order of time, with their signals and what is known about each row.

    names: each role's column names, or its constants as text.
    signals: each role's (row, channel) values.
    index: each row's place in its file.
    t, episodes: its time, and the number of its episode where the log gives one.
    breaks: whether the next row is not the next sample.
    good: whether it belongs in an episode. A row that is not good still holds its place in time.
    notes: what was done, and whether that is worth a warning.
    assumption: what was assumed of the unit of time, if the log states none.
    sums: the roles that are sums of columns.
    filled: whether the values between stored ones were filled in, so that repeats mean nothing.
    """

    def __init__(
        self,
        names: dict[str, list[str]],
        signals: dict[str, np.ndarray],
        index: np.ndarray,
        places: Places,
        notes: list[tuple[str, bool]],
    ) -> None:
        self.names, self.signals, self.index, self.places, self.notes = names, signals, index, places, notes
        self.t, self.episodes = np.arange(len(index), dtype=float), np.zeros(len(index))
        self.good = np.ones(len(index), dtype=bool)
        self.clock: Clock | None = None
        self.assumption: UnitAssumption | None = None
        self.sums: set[str] = set()
        self.breaks, self.dt, self.regular, self.filled = np.zeros(0, dtype=bool), 1.0, True, False

    def keep(self, rows: np.ndarray) -> None:
        """Keep only the rows that a boolean mask marks, or reorder the rows by an array of positions."""
        if rows.dtype != bool or not rows.all():
            self.index, self.t, self.good = self.index[rows], self.t[rows], self.good[rows]
            self.signals = {role: values[rows] for role, values in self.signals.items()}
            self.episodes = self.episodes[rows]

    def note(self, text: str, rows: np.ndarray | None = None, serious: bool = True) -> None:
        """Add a note for the user. With a mask `rows`, add it only if any are marked, with {rows} and
        {where} filled in.
        """
        if rows is None:
            self.notes.append((text, serious))
        elif rows.any():
            count, where = count_rows(rows.sum()), self.places.describe(self.index[rows])
            self.notes.append((text.replace("{rows}", count, 1).replace("{where}", where, 1), serious))

    @property
    def time_name(self) -> str:
        """The name of the time column, for messages."""
        return self.names["time"][-1]

    @property
    def incomplete(self) -> np.ndarray:
        """A mask of the rows that lack a value of some signal."""
        return np.any([np.isnan(values).any(axis=1) for values in self.signals.values()], axis=0)

    def find_samples(self, clock: Clock | None, void: np.ndarray, episodes: np.ndarray | None) -> None:
        """Attach the clock, and drop the rows that are not samples: those with no time, or no signal (`void`)."""
        self.clock, self.t = clock, self.t if clock is None else clock.values
        if episodes is not None:
            self.episodes = np.pad(episodes, (0, len(self.t) - len(episodes)), mode="edge")
        untimed = np.isnan(self.t)
        if clock is not None and len(self.t) > 1 and 2 * np.sum(untimed & ~void) > np.sum(~void):
            where = self.places.describe(self.index[untimed & ~void])
            raise ValueError(f"{self.time_name!r} holds no time in {where}. Name the column that does, or give `dt`.")
        if np.sum(~void & ~untimed) < 2:
            raise ValueError(f"An episode needs two rows of data or more, and it has {np.sum(~void & ~untimed)}.")
        skipped = void if clock is not None else void & ((np.cumsum(~void) == 0) | (np.cumsum(~void[::-1])[::-1] == 0))
        if clock is not None and (doubtful := self.incomplete & ~void).any():
            # A number in a message is no time: it does not lie between those of the rows around it.
            times = pd.Series(np.where(doubtful | void, np.nan, self.t))
            before, after = times.ffill().to_numpy(), times.bfill().to_numpy()
            skipped = skipped | (doubtful & ((self.t - before) * (self.t - after) > 0))
        self.note("Skipped {rows} with no sample: {where}.", skipped, serious=False)
        self.note("Dropped {rows} with a missing or unreadable time: {where}.", untimed & ~skipped)
        self.keep(~skipped & ~untimed)

    def pieces(self, step: float | None, u_shift: int) -> tuple[list[dict[str, np.ndarray]], float]:
        """Return the signals of each unbroken stretch, resampled at `step` if it is given, and their sample time."""
        edges = np.flatnonzero(self.breaks | np.diff(self.good)) + 1
        dt, found, lone = step or self.dt, [], np.zeros(len(self.t), dtype=bool)
        if moved := step is not None or not self.regular:
            reason = f"{self.dt:g} s apart" if self.regular else "unevenly spaced"
            self.note(f"The rows are {reason}, and were resampled at {dt:g} s.", serious=step is None)
        total = 0
        for start, stop in pairwise([0, *edges, len(self.t)]):
            if not self.good[start]:
                continue
            piece = {role: values[start:stop] for role, values in self.signals.items()}
            if "u" in piece and u_shift:
                piece = _shift_u(piece, u_shift)
            if self.regular and "u" in piece and 1 < round(dt / self.dt) == oversampling(piece["u"]):
                first = first_update(piece["u"], round(dt / self.dt))  # The rows that the controller acted on.
                piece = {role: values[first:] for role, values in piece.items()}
            if moved and (size := _size(piece)):
                t = self.dt * np.arange(size) if self.regular else self.t[start:stop][max(-u_shift, 0) :][:size]
                require_size(total := total + int((t[-1] - t[0]) / dt), "rows")
                piece = resample(t, piece, dt, alike=step is None)
            if _size(piece) > 1 and not any(np.isnan(values).all(axis=0).any() for values in piece.values()):
                found.append(piece)
            else:
                lone[start:stop] = self.good[start:stop]
        self.note("Dropped {rows} too alone between gaps to make an episode: {where}.", lone)
        if not found:
            raise ValueError("It has no two samples in a row, so no episode.")
        return found, dt


def _size(piece: dict[str, np.ndarray]) -> int:
    return len(next(iter(piece.values())))


def _shift_u(piece: dict[str, np.ndarray], rows: int) -> dict[str, np.ndarray]:
    """Return the signals with u[k] taken from row k + `rows`, and all of them cut to the same length."""
    size = max(_size(piece) - abs(rows), 0)
    return {role: values[max(rows if role == "u" else -rows, 0) :][:size] for role, values in piece.items()}
