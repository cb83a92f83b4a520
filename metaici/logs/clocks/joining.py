"""Joining signals that were stored on their own clocks, or only when they changed, into rows.

A signal is *polled* if it was stored at every scan, so that a value that is absent was lost. Otherwise it is
*compressed*: stored when it had moved by a dead band, and then held; or at the corners of a line, as a swinging door
does, and then interpolated. The rows are the scans of the output.
"""

from typing import NamedTuple

import numpy as np

from metaici.logs.table import require_size

# A polled signal that is silent for this many of its steps has stopped.
SILENCE = 10


class Stream(NamedTuple):
    """The stored values of one signal, with the time of each and its place in the file."""

    name: str
    t: np.ndarray
    values: np.ndarray
    places: np.ndarray
    polled: bool = False  # whether its format says so. If not, its steps and moves have to show it

    def take(self, rows: np.ndarray | slice) -> "Stream":
        """Return the stream with only these rows."""
        return self._replace(t=self.t[rows], values=self.values[rows], places=self.places[rows])


class Joined(NamedTuple):
    """Streams joined into rows, with a column of `values` for each.

    `filled` says that y was compressed and filled in.
    """

    t: np.ndarray
    values: np.ndarray
    places: np.ndarray
    notes: list[tuple[str, bool]]
    filled: bool


def join(streams: list[Stream], roles: list[str], dt: float | None) -> Joined:
    """Join the streams into rows, on the clock of the first role's densest stream.

    `dt` is the scan period to use where the time stamps do not show one.
    """
    restarts = len(_runs(max(streams, key=lambda stream: len(stream.t)), 0)) - 1
    runs = [_runs(stream, restarts) for stream in streams]
    if len({len(own) for own in runs}) > 1:
        raise ValueError(
            f"The clock of {max(runs, key=len)[0].name!r} goes back, and it is not clear where that of "
            f"{min(runs, key=len)[0].name!r} does. Save each run in its own file, and give local times with their zone."
        )
    parts = [_join_run(list(run), roles, dt) for run in zip(*runs, strict=True)]
    t, values, places = (np.concatenate([part[i] for part in parts]) for i in range(3))  # type: ignore[misc]
    longest = max(parts, key=lambda part: len(part.t))
    return Joined(t, values, places, longest.notes, longest.filled)


def _runs(stream: Stream, expected: int) -> list[Stream]:
    """Sort a stream by time, keep one value for each time, and split it wherever its clock starts again.

    A signal with few values cannot show a restart by itself, so it is told how many are `expected`.
    """
    stream = stream.take(np.isfinite(stream.t))
    if not np.isfinite(stream.values).any():
        raise ValueError(f"{stream.name!r} has no value with a time.")
    steps = np.diff(stream.t)
    if np.sum(steps < 0) > np.sum(steps > 0):
        stream, steps = stream.take(slice(None, None, -1)), -steps[::-1]
    back = np.flatnonzero(steps < 0)
    if len(back) != expected:  # Many steps back are rows out of order, and so are short ones.
        back = back[steps[back] < -SILENCE * np.median(np.abs(steps))] if 20 * len(back) < len(steps) else back[:0]
    runs = []
    for rows in np.split(np.arange(len(stream.t)), back + 1):
        run = stream.take(rows[np.argsort(stream.t[rows], kind="stable")])
        again = np.diff(run.t) == 0
        if np.sum(again & (np.diff(run.values) != 0)) > 0.2 * len(rows) + 10:
            raise ValueError(f"{stream.name!r} has several values at one time. Export finer stamps, or fewer tags.")
        runs.append(run.take(np.r_[~again, True]))
    return runs


def _join_run(streams: list[Stream], roles: list[str], dt: float | None) -> Joined:
    lead = max((s for s, role in zip(streams, roles, strict=True) if role == roles[0]), key=lambda s: len(s.t))
    inputs = [s for s, role in zip(streams, roles, strict=True) if role == "u" and s is not lead]
    if len(lead.t) < 2:
        raise ValueError(f"An episode needs two rows of data or more, and {lead.name!r} has {len(lead.t)}.")
    if polled := _is_polled(lead):
        t = times = _polled_scans(lead, inputs)
    else:
        t, times = _compressed_scans(lead, inputs, max(s.t[-1] for s in streams), dt)
    scan = float(np.median(np.diff(t)))
    sloped = not polled and roles[0] == "y" and _is_sloped(lead, scan)

    columns, notes = [], []
    for stream, role in zip(streams, roles, strict=True):
        if stream.t[0] > times[-1] or (_is_polled(stream) and stream.t[-1] < times[0]):
            raise ValueError(f"{stream.name!r} and {lead.name!r} share no time. Give both from one run, on one clock.")
        measured = role in ("y", "disturbance")
        if _is_polled(stream):
            column, note = _sample_polled(stream, times, scan, measured)
        else:
            # The steps of a test in manual look like corners too, but never come in neighbouring scans.
            input_moves_often = role == "u" and (sloped or np.diff(stream.t).min(initial=np.inf) < 1.5 * scan)
            lines = (measured or input_moves_often) and _is_sloped(stream, scan)
            column, note = _sample_compressed(stream, times, scan, role, lines)
        columns.append(column)
        notes += note
    places = lead.places[np.maximum(np.searchsorted(lead.t, times + 0.5 * scan) - 1, 0)]
    notes.insert(0, (f"The signals have their own times, and were joined on those of {lead.name!r}.", False))
    return Joined(t, np.column_stack(columns), places, notes, not polled)


def _is_polled(stream: Stream) -> bool:
    """Return whether a stream was stored at every scan: its steps are even, and repeated values are not left out."""
    if len(stream.t) < 10:
        return False
    if stream.polled:
        return True
    gaps, moves = np.diff(stream.t), np.nan_to_num(np.abs(np.diff(stream.values)))
    usual = np.median(gaps)
    absent = gaps > 1.75 * usual
    if np.mean(np.abs(gaps / usual - 1) < 0.75) < 0.9:
        return False
    if not absent.any():
        return True
    # Stored on change, no value stands twice in a row, though many differ by the last digit.
    on_change = np.sum(moves == 0) <= 1 + 0.05 * absent.sum() and _smallest_moves(moves) >= max(10, absent.sum() / 2)
    return not on_change and (absent.sum() < 10 or np.median(moves[absent]) >= 0.5 * np.median(moves))


def _smallest_moves(moves: np.ndarray) -> int:
    """Count the moves that are hardly larger than the smallest. They pile up at a dead band or at the last digit."""
    return int(np.sum((moves > 0) & (moves <= 2.5 * moves.min(where=moves > 0, initial=np.inf))))


def _is_sloped(stream: Stream, scan: float) -> bool:
    """Return whether the stored points are the corners of a line (swinging door), and not moves past a dead band."""
    gaps, moves = np.diff(stream.t), np.abs(np.diff(stream.values))
    # The last value, and one that is stored because the longest silence has run out, need not have moved.
    moved = np.isfinite(moves) & (gaps < 0.98 * gaps.max(initial=0)) & (np.arange(len(gaps)) < len(gaps) - 1)
    long = gaps > 1.5 * scan
    if np.sum(long & moved) < 8:
        return False
    # Under a dead band, a signal that moves far is stored at every scan, so two silences have a small move between.
    silent = gaps > 2.5 * scan
    slow, moves = moves[moved & silent & np.roll(silent, -1)], moves[moved]
    if np.sum(moves == 0) > 1 + 0.002 * len(moves) or _smallest_moves(moves) < min(0.25 * len(moves), long.sum() / 2):
        return True
    return bool(len(slow) > 2 and long.mean() > 0.5 and np.quantile(slow, 0.8) > 3 * np.quantile(moves, 0.1))


def _offsets(t: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return how far each of the times t lies after the nearest of `times`."""
    return t - times[np.searchsorted((times[1:] + times[:-1]) / 2, t)]


def _polled_scans(lead: Stream, inputs: list[Stream]) -> np.ndarray:
    """Return the output's time stamps, with those of an input at the same rate added where the output lost a value."""
    step = np.median(np.diff(lead.t))
    for stream in inputs:
        if len(stream.t) > 1 and abs(np.median(np.diff(stream.t)) / step - 1) < 0.1:
            t = stream.t[(stream.t > lead.t[0]) & (stream.t < lead.t[-1])]
            t = t - (np.median(_offsets(t, lead.t)) if len(t) else 0)
            return np.union1d(lead.t, t[np.abs(_offsets(t, lead.t)) > 0.75 * step])
    return lead.t


def _compressed_scans(lead: Stream, inputs: list[Stream], end: float, dt: float | None) -> tuple[np.ndarray, ...]:
    """Return evenly spaced scan times for a compressed output, and the same times on the logger's drifting clock."""
    gaps = np.concatenate([np.diff(stream.t) for stream in (lead, *inputs)])
    if (scan := _common_step(gaps)) is None:
        step = float(f"{np.quantile(gaps, 0.1):.2g}")
        step = dt if dt and 0.02 < step / dt < 50 else step  # Further off, the clock counts some other unit.
        require_size(rows := int((end - lead.t[0]) / step + 1e-6) + 1, "rows")
        return (lead.t[0] + step * np.arange(rows),) * 2
    scans = np.r_[0, np.cumsum(np.maximum(np.round(np.diff(lead.t) / scan), 1))]
    scan = (lead.t[-1] - lead.t[0]) / scans[-1]
    require_size(rows := int(scans[-1] + (end - lead.t[-1]) / scan + 0.5) + 1, "rows")
    t = lead.t[0] + scan * np.arange(rows)
    return t, t + np.interp(np.arange(rows), scans, lead.t - lead.t[0] - scan * scans)


def _common_step(gaps: np.ndarray) -> float | None:
    """Return the longest time of which all the gaps are whole multiples, up to jitter, or None if there is none."""
    gaps = np.sort(gaps)[:: len(gaps) // 2000 + 1]
    for parts in range(1, 61):
        step = gaps[len(gaps) // 30] / parts
        # Each estimate is good enough to count the steps in gaps twice as long.
        for reach in parts * 2.0 ** np.arange(9):
            counts = np.round(gaps / step)
            step = gaps[counts <= reach].sum() / counts[counts <= reach].sum()
        if np.mean(np.abs(gaps / step - np.round(gaps / step)) < 0.2) > 0.95:
            return float(step)
    return None


def _latest(stream: Stream, times: np.ndarray, reach: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the index and the value of the latest sample at each time. A sample up to `reach` later also counts."""
    at = np.searchsorted(stream.t, times + reach, side="right") - 1
    return at, np.where(at < 0, np.nan, stream.values[at])


def _in_step(stream: Stream, times: np.ndarray, scan: float) -> bool:
    """Return whether a stream is written in the same scans as the output, a moment before or after it."""
    t = stream.t[(stream.t >= times[0] - scan / 2) & (stream.t <= times[-1] + scan / 2)]
    return not len(t) or bool(np.quantile(np.abs(_offsets(t, times)), 0.8) < 0.25 * scan)


def _interpolate(stream: Stream, times: np.ndarray, at: np.ndarray, held: np.ndarray) -> np.ndarray:
    """Interpolate a stream linearly at `times`, but hold its value across a failed sample or a wrap-around jump."""
    moves = np.append(np.abs(np.diff(stream.values)), 0)
    smooth = moves[at] <= 0.6 * (np.nanmax(stream.values) - np.nanmin(stream.values))
    return np.where(smooth & (at >= 0), np.interp(times, stream.t, stream.values), held)


def _sample_polled(
    stream: Stream, times: np.ndarray, scan: float, measured: bool
) -> tuple[np.ndarray, list[tuple[str, bool]]]:
    """Return a polled stream's values at `times`, with NaN where a sample was lost, and any notes for the user."""
    step = float(np.median(np.diff(stream.t)))
    same_rate = abs(step / scan - 1) < 0.1
    at, column = _latest(stream, times, 0.499 * min(step, scan))
    age, silent = times - stream.t[at], np.append(np.diff(stream.t), np.inf)[at] > SILENCE * step
    if measured and same_rate and _in_step(stream, times, scan):
        return np.where(age > 0.6 * step, np.nan, column), []
    if measured:
        at, held = _latest(stream, times, 0.0)
        column = np.where(at < 0, column, _interpolate(stream, times, at, held))
    elif np.sum(np.diff(stream.values) == 0) < 3:
        # An input that does not repeat may be stored on change, and stand still in manual or at a limit.
        silent &= (at == len(stream.t) - 1) & (np.nanmin(stream.values) < column) & (column < np.nanmax(stream.values))
    column[silent & (age > 1.5 * step)] = np.nan
    pace = f"{max(step / scan, scan / step):.3g} times {'less' if step > scan else 'more'} often than the rows"
    done = "sampled" if step < scan else "interpolated" if measured else "held"
    return column, [] if same_rate else [(f"{stream.name!r} is stored {pace}, and was {done}.", False)]


def _sample_compressed(
    stream: Stream, times: np.ndarray, scan: float, role: str, lines: bool
) -> tuple[np.ndarray, list[tuple[str, bool]]]:
    """Return a compressed stream's values at `times`, held or with `lines` interpolated, and notes for the user."""
    # A setpoint that an operator changes between two scans is first seen by the second.
    at, column = _latest(stream, times, (0.499 if role == "u" or _in_step(stream, times, scan) else 0.001) * scan)
    moves, gaps = np.nan_to_num(np.abs(np.diff(stream.values))), np.diff(stream.t)
    # No dead band is as wide as the moves of a step test.
    steps = role == "u" and not lines and moves.min(where=moves > 0, initial=np.inf) > 0.1 * np.nanstd(stream.values)
    if role not in ("y", "u", "disturbance") or len(stream.t) < 10 or not moves.any() or steps:
        return column, [(f"{stream.name!r} is stored when it changes, and each value is held until the next.", False)]
    if lines:
        column = np.where(times - stream.t[at] < 0.25 * scan, column, _interpolate(stream, times, at, column))
    if role != "u":
        # A silence that is far longer than the others, and hides a larger move than any of them, is an outage.
        long = gaps > SILENCE * np.quantile(gaps, 0.95)
        outage = np.append(long & (moves > 2 * moves[~long].max()), False)
        column[outage[at] & (times - stream.t[at] > 0.5 * scan)] = np.nan

    share = min(np.sum((stream.t >= times[0]) & (stream.t <= times[-1] + scan)) / len(times), 1)
    head = f"{stream.name!r} is stored in {share:.0%} of the rows, with silences of up to {gaps.max() / scan:.0f} rows"
    if lines:
        # A swinging door stores a corner where leaving it out would cost two to four times its deviation.
        chords = stream.values[:-2] + (stream.values[2:] - stream.values[:-2]) * gaps[:-1] / (gaps[:-1] + gaps[1:])
        error = float(np.nanmedian(np.abs(stream.values[1:-1] - chords))) / 2.5
    else:
        error, levels = np.quantile(moves[moves > 0], 0.02), np.unique(stream.values[np.isfinite(stream.values)])
        if moves[moves > 0].min() < 1.5 * np.diff(levels).min() and error < 0.1 * np.std(levels):
            return column, [(f"{head}. It was held in between, which loses no more than its last digit.", False)]
    cost = f"about {error:.2g}, or {error / np.nanstd(column):.1%} of its standard deviation"
    done = "interpolated" if lines else "held"
    return column, [(f"{head}. It was {done} in between, so compression may have cost moves of {cost}.", True)]
