"""Deciding which rows of a log are samples, and where the record breaks. Each decision leaves a note."""

from itertools import pairwise

import numpy as np
import pandas as pd

from metaici.data.arrays import hold_gaps
from metaici.data.dropouts import failed_reads
from metaici.data.episode import same_period
from metaici.data.repeats import first_update, frozen, oversampling
from metaici.logs.clock import UNITS, Clock
from metaici.logs.places import PER_FILE, Places, count_rows
from metaici.logs.sampling import AGREEMENT, find_sampling, resample
from metaici.logs.table import require_size
from metaici.logs.wrapping import find_period, nearest_turn, unwrap

# The longest run of missing values within an episode. A model can run without y, but an input has to be made up.
LONGEST_MISSING = {"y": 25, "setpoint": 25, "manual": 25, "u": 5, "r": 5, "disturbance": 5}
# The same for rows that are lost altogether.
LONGEST_LOST = 2


class Rows:
    """The rows of a log that may be samples, in the order of time.

    names: each role's column names, or its constants as text.
    signals: each role's (row, channel) values.
    index: each row's place in its file.
    good: whether it belongs in an episode. A row that is not good still holds its place in time.
    notes: what was done, and whether that is worth a warning.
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
        self.sums: set[str] = set()
        self.breaks, self.dt, self.regular, self.filled = np.zeros(0, dtype=bool), 1.0, True, False

    def _keep(self, rows: np.ndarray) -> None:
        if rows.dtype != bool or not rows.all():
            self.index, self.t, self.good = self.index[rows], self.t[rows], self.good[rows]
            self.signals = {role: values[rows] for role, values in self.signals.items()}
            self.episodes = self.episodes[rows]

    def _note(self, text: str, rows: np.ndarray | None = None, serious: bool = True) -> None:
        """Note `text`, with its {rows} and {where} filled in if any `rows` are marked."""
        if rows is None:
            self.notes.append((text, serious))
        elif rows.any():
            count, where = count_rows(rows.sum()), self.places.describe(self.index[rows])
            self.notes.append((text.replace("{rows}", count, 1).replace("{where}", where, 1), serious))

    @property
    def _incomplete(self) -> np.ndarray:
        return np.any([np.isnan(values).any(axis=1) for values in self.signals.values()], axis=0)

    def find_samples(self, clock: Clock | None, void: np.ndarray, episodes: np.ndarray | None) -> None:
        """Skip what is no sample. `void` marks the rows without any signal, and `episodes` numbers each row's own."""
        self.clock, self.t = clock, self.t if clock is None else clock.values
        if episodes is not None:
            self.episodes = np.pad(episodes, (0, len(self.t) - len(episodes)), mode="edge")
        for role in {"setpoint", "manual"} & set(self.signals):
            # Historians write these only when they change.
            if np.isnan(self.signals[role]).sum() > 0.45 * self.signals[role].size:
                self.signals[role] = pd.DataFrame(self.signals[role]).ffill().to_numpy()
                self._note(f"The {role} column is mostly empty, so each value is held until the next.")
        untimed = np.isnan(self.t)
        if clock is not None and len(self.t) > 1 and 2 * np.sum(untimed & ~void) > np.sum(~void):
            where = self.places.describe(self.index[untimed & ~void])
            raise ValueError(f"{self._time_name!r} holds no time in {where}. Name the column that does, or give `dt`.")
        if np.sum(~void & ~untimed) < 2:
            raise ValueError(f"An episode needs two rows of data or more, and it has {np.sum(~void & ~untimed)}.")
        skipped = void if clock is not None else void & ((np.cumsum(~void) == 0) | (np.cumsum(~void[::-1])[::-1] == 0))
        if clock is not None and (doubtful := self._incomplete & ~void).any():
            # A number in a message is no time: it does not lie between those of the rows around it.
            times = pd.Series(np.where(doubtful | void, np.nan, self.t))
            before, after = times.ffill().to_numpy(), times.bfill().to_numpy()
            skipped = skipped | (doubtful & ((self.t - before) * (self.t - after) > 0))
        self._note("Skipped {rows} with no sample: {where}.", skipped, serious=False)
        self._note("Dropped {rows} with a missing or unreadable time: {where}.", untimed & ~skipped)
        self._keep(~skipped & ~untimed)

    def set_clock(self, dt: float | None, controller_dt: float | None) -> None:
        """Find the sample time and the gaps. A stated sample time has to agree with the stamps."""
        stated = dt or controller_dt
        if self.clock is None:
            if stated is None:
                raise ValueError("The sample time is unknown. Name the `time` column, or give `dt`.")
            self.dt, self.breaks = stated, np.diff(self.episodes) != 0
            return
        self._chain_episodes()
        self._drop_overlaps()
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

        self.t = (self.t - self.t[0]) * UNITS[self.clock.unit or self._guess_unit(stated)]
        self.dt, self.breaks, self.regular, note, rounded = find_sampling(self.t, dt)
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
        if self.regular and not rounded:
            self._restore_lost_rows()
        starts = np.diff(self.episodes) != 0
        self._note("Split at a gap or a restart of the clock before {where}.", np.r_[False, self.breaks & ~starts])
        self._note("Split where a new episode starts, before {where}.", np.r_[False, starts], serious=False)
        self.breaks |= starts

    def _chain_episodes(self) -> None:
        """Lay numbered episodes end to end, since each may have a clock of its own."""
        if np.ptp(self.episodes):
            self._keep(np.argsort(self.episodes, kind="stable"))
            groups = pd.Series(self.t).groupby(self.episodes)
            first, last = groups.min(), groups.max()
            step = np.median(((last - first) / (groups.size() - 1)).dropna().tolist() or [0])
            shift = (last - first + step).cumsum() - last
            self.t = self.t + shift[self.episodes].to_numpy()

    def _drop_overlaps(self) -> None:
        """Of the rows that end one file and begin the next, keep one copy."""
        edges = [*(np.flatnonzero(np.diff(self.index // PER_FILE)) + 1), len(self.t)]
        if len(edges) == 1:
            return
        rows, again = np.column_stack([self.t, *self.signals.values()]), np.zeros(len(self.t), dtype=bool)
        for start, stop in pairwise(edges):
            size = min(np.sum(self.t[start:stop] <= self.t[start - 1]), start)
            again[start : start + size] = np.array_equal(rows[start - size : start], rows[start : start + size], True)
        self._note("Dropped {rows} that two files share: {where}.", again, serious=False)
        self._keep(~again)

    def _restore_lost_rows(self) -> None:
        """Put empty rows where the clock shows that a few were lost, so that the episode goes on."""
        steps = np.diff(self.t) / self.dt
        lost = np.round(steps).astype(int) - 1
        lost[~self.breaks | (lost > LONGEST_LOST) | (lost < 1) | (np.abs(steps - lost - 1) > 0.3)] = 0
        if not lost.any():
            return
        self._note(
            f"Kept the place of {count_rows(lost.sum())} that the clock shows lost, before {{where}}.",
            np.r_[0, lost] > 0,
        )
        at, rows = np.repeat(np.arange(1, len(self.t)), lost), np.r_[0, np.cumsum(lost + 1)]
        self.signals = {role: np.insert(values, at, np.nan, axis=0) for role, values in self.signals.items()}
        self.t = np.interp(np.arange(rows[-1] + 1), rows, self.t)
        self.breaks = np.insert(self.breaks & (lost == 0), at, False)
        self.index, self.episodes = (np.insert(values, at, values[at]) for values in (self.index, self.episodes))
        self.good = np.insert(self.good, at, True)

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
        return self.names["time"][-1]

    def _guess_unit(self, stated: float | None) -> str:
        """The unit under which the stamps match the stated sample time, or else seconds."""
        step = find_sampling(self.t).dt
        if stated is not None:
            unit = next((unit for unit, size in UNITS.items() if abs(step * size / stated - 1) < AGREEMENT), "s")
            if unit != "s":
                self._note(
                    f"{self._time_name!r} is taken to count {unit}, which matches the sample time.", serious=False
                )
            return unit
        # The stamp 12:34 may be hours and minutes.
        if (step > 1.5 and np.allclose(self.t, np.round(self.t), rtol=0)) or (self.clock and self.clock.stamped):
            self._note(
                f"{self._time_name!r} names no unit and rises by {step:g}, which is taken as seconds. If it counts "
                "something else, say what, as in time_unit='ms'."
            )
        return "s"

    @property
    def _y_and_u(self) -> np.ndarray:
        return np.hstack([self.signals[role] for role in ("y", "u") if role in self.signals])

    def clean_outputs(self, periods: np.ndarray | None) -> None:
        """Make failed reads missing, and unwrap y and the setpoint. With no `periods`, refuse a y that wraps."""
        raw, starts = self.signals["y"], np.flatnonzero(np.r_[True, self.breaks])
        if periods is None:
            self._require_continuous(raw)
        y = raw if periods is None else unwrap(raw, periods, self.breaks)
        driving = [self.signals[role] for role in ("u", "disturbance") if role in self.signals]
        causes = [self.signals[role] for role in ("r", "setpoint") if role in self.signals and "u" not in self.signals]
        inputs = np.nan_to_num(hold_gaps(np.hstack([raw[:, :0], *driving, *causes])))
        failed = failed_reads(y, inputs, starts)
        for name, column, cells in zip(self.names["y"], raw.T, failed.T, strict=True):
            if cells.any():
                self._note(f"{name!r} has failed reads, such as {column[cells][0]:g}, in {{rows}}: {{where}}.", cells)
        y = np.where(failed, np.nan, raw)
        if periods is None:
            self._require_continuous(y, remark=True)
        else:
            y = unwrap(y, periods, self.breaks)
            if "setpoint" in self.signals and self.signals["setpoint"].shape == y.shape:
                self.signals["setpoint"] = nearest_turn(self.signals["setpoint"], y, periods)
        self.signals["y"] = y

    def clean_disturbances(self) -> None:
        """Make error codes missing. A pulse may be real, so only one of a hundred times the signal's range counts."""
        for name, column in zip(
            self.names.get("disturbance", []), self.signals.get("disturbance", self.t[:0]).T, strict=True
        ):
            if (failed := failed_reads(column)).any():
                rest = column[~failed & np.isfinite(column)]
                failed &= np.abs(column - np.median(rest)) > 100 * np.ptp(rest)
                self._note(f"{name!r} has failed reads in {{rows}}: {{where}}.", failed)
                column[failed] = np.nan

    def _require_continuous(self, y: np.ndarray, remark: bool = False) -> None:
        for name, column in zip(self.names["y"], y.T, strict=True):
            period, certain = find_period(column) or (None, False)
            if certain:
                raise ValueError(
                    f"{name!r} wraps, with jumps from one end of its range to the other. Give period={period:.12g}, "
                    "or period=inf if they are real."
                )
            if period and remark:
                self._note(f"{name!r} seems to wrap at about {period:.4g}. If it does, give that exactly as `period`.")

    def cut_at_missing(self) -> None:
        """Keep short runs of missing values within an episode. Drop long ones, and those at its ends."""
        incomplete = self._incomplete
        if not incomplete.any():
            return
        for role, values in self.signals.items():
            for missing in np.isnan(values).T:
                run = np.cumsum(np.r_[True, np.diff(missing) | self.breaks])
                self.good &= ~missing | (np.bincount(run)[run] <= LONGEST_MISSING[role])
        piece = pd.Series(~incomplete).groupby(np.cumsum(np.r_[True, self.breaks | np.diff(self.good)]))
        seen = piece.cumsum().to_numpy()
        self.good &= ~incomplete | ((seen > 0) & (seen < piece.transform("sum").to_numpy()))
        self._note("Dropped {rows} with a missing or unreadable value: {where}.", incomplete & ~self.good)
        lost = np.all([np.isnan(values).all(axis=1) for values in self.signals.values()], axis=0) & bool(self.clock)
        for role, values in self.signals.items():
            fate = "stay missing samples" if role == "y" else "are filled in"
            for name, missing in zip(self.names[role], np.isnan(values).T, strict=True):
                self._note(
                    f"The values that {name!r} lacks in {{rows}} {fate}: {{where}}.", missing & self.good & ~lost
                )

    def note_oversampling(self) -> None:
        """Point out a logger that is faster than its signals."""
        if not self.filled and (times := oversampling(hold_gaps(self._y_and_u))) > 1:
            self._note(
                f"The log is oversampled: each row stands {times} times, through {self.places.describe(self.index)}. "
                f"Its sample time is kept. To use one row in {times}, give resample={times * self.dt:g}."
            )

    def drop_frozen(self) -> None:
        """Cut out where y and u both froze, and point out where one output did."""
        if self.filled:
            return
        stuck = frozen(self._y_and_u)
        self._note("Dropped {rows} in which y and u are frozen: {where}.", stuck)
        self.good &= ~stuck
        for name, column in zip(self.names["y"], self.signals["y"].T, strict=True):
            text = f"Kept {{rows}} ({{where}}) in which {name!r} stands still."
            self._note(f"{text} If the sensor froze, cut them out.", frozen(column[:, None]) & self.good)

    def pieces(self, step: float | None, u_shift: int) -> tuple[list[dict[str, np.ndarray]], float]:
        """The signals of each unbroken stretch, and their sample time."""
        edges = np.flatnonzero(self.breaks | np.diff(self.good)) + 1
        dt, found, lone = step or self.dt, [], np.zeros(len(self.t), dtype=bool)
        if moved := step is not None or not self.regular:
            reason = f"{self.dt:g} s apart" if self.regular else "unevenly spaced"
            self._note(f"The rows are {reason}, and were resampled at {dt:g} s.", serious=step is None)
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
                piece = resample(t, piece, dt)
            if _size(piece) > 1 and not any(np.isnan(values).all(axis=0).any() for values in piece.values()):
                found.append(piece)
            else:
                lone[start:stop] = self.good[start:stop]
        self._note("Dropped {rows} too alone between gaps to make an episode: {where}.", lone)
        if not found:
            raise ValueError("It has no two samples in a row, so no episode.")
        return found, dt


def _size(piece: dict[str, np.ndarray]) -> int:
    return len(next(iter(piece.values())))


def _shift_u(piece: dict[str, np.ndarray], rows: int) -> dict[str, np.ndarray]:
    """With u[k] taken from row k + `rows`."""
    size = max(_size(piece) - abs(rows), 0)
    return {role: values[max(rows if role == "u" else -rows, 0) :][:size] for role, values in piece.items()}
