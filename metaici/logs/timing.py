"""Putting the rows of a log in the order of time, and finding its sample time and the places where it breaks."""

from itertools import pairwise

import numpy as np
import pandas as pd

from metaici.data.episode import same_period
from metaici.logs.clocks.sampling import AGREEMENT, Sampling, evidence_of_lost_rows, find_sampling
from metaici.logs.clocks.seconds import UNITS, UnitAssumption
from metaici.logs.places import PER_FILE, count_rows
from metaici.logs.rows import Rows

# The longest run of lost rows within an episode. Their inputs have to be made up.
LONGEST_LOST = 2
# A sample time below this, in seconds, is more likely a count of hours or days whose unit was not stated.
SHORTEST_UNQUESTIONED = 1e-3
# The z-score from which y shows whether long steps are lost rows or rounded stamps.
CLEAR = 2.0


def set_clock(rows: Rows, dt: float | None, controller_dt: float | None) -> None:
    """Find the sample time and the gaps. A stated sample time has to agree with the stamps."""
    stated = dt or controller_dt
    if rows.clock is None:
        if stated is None:
            raise ValueError("The sample time is unknown. Name the `time` column, or give `dt`.")
        rows.dt, rows.breaks = stated, np.diff(rows.episodes) != 0
        return
    _chain_episodes(rows)
    _drop_overlaps(rows)
    _sort(rows)
    if not np.any(np.diff(rows.t) > 0):
        raise ValueError(f"{rows.time_name!r} never rises. Name the column that holds the time, or give only `dt`.")
    everything = np.column_stack([rows.t, *rows.signals.values()])
    copies = np.r_[False, (everything[1:] == everything[:-1]).all(axis=1)]
    if np.mean(np.diff(rows.t) == 0) < 0.05 or copies.sum() == np.sum(np.diff(rows.t) == 0):
        rows.note("Dropped {rows} that stood twice: {where}.", copies)
        rows.keep(~copies)

    rows.t = (rows.t - rows.t[0]) * UNITS[rows.clock.unit or _guess_unit(rows, stated)]
    rows.dt, rows.breaks, rows.regular, note, rounded, _ = _sampling(rows, stated)
    if note:
        rows.note(note, serious=False)
    if stated is not None:
        if rows.regular and abs(stated / rows.dt - 1) > AGREEMENT:
            raise ValueError(
                f"The rows are {rows.dt:g} s apart, but {'dt' if dt else 'the controller has dt'}={stated:g}. "
                f"Correct that or `time_unit`, or give resample={stated:g} to change the sample time."
            )
        if rows.regular and not same_period(stated, rows.dt):
            rows.note(f"The rows are {rows.dt:g} s apart, and are taken as the stated {stated:g} s.", serious=False)
        rows.dt = stated
    if rows.regular and not rounded:
        _restore_lost_rows(rows)
    starts = np.diff(rows.episodes) != 0
    rows.note("Split at a gap or a restart of the clock before {where}.", np.r_[False, rows.breaks & ~starts])
    rows.note("Split where a new episode starts, before {where}.", np.r_[False, starts], serious=False)
    rows.breaks |= starts


def _sampling(rows: Rows, stated: float | None) -> Sampling:
    """Find the sampling. Rows that are lost at even intervals look like rounded stamps, so y has to tell them apart."""
    found = find_sampling(rows.t, stated)
    if found.tick is None or stated is not None or "y" not in rows.signals:
        return found
    evidence = evidence_of_lost_rows(rows.t, rows.signals["y"])
    if evidence > CLEAR:
        return find_sampling(rows.t, found.tick)._replace(dt=found.tick)
    if evidence > -CLEAR:
        rows.note(f"{found.note} If instead they are {found.tick:g} s apart and some were lost, give that as `dt`.")
        return found._replace(note="")
    return found


def _chain_episodes(rows: Rows) -> None:
    """Shift the times of numbered episodes so that they follow one another, since each may have its own clock."""
    if np.ptp(rows.episodes):
        rows.keep(np.argsort(rows.episodes, kind="stable"))
        groups = pd.Series(rows.t).groupby(rows.episodes)
        first, last = groups.min(), groups.max()
        step = np.median(((last - first) / (groups.size() - 1)).dropna().tolist() or [0])
        shift = (last - first + step).cumsum() - last
        rows.t = rows.t + shift[rows.episodes].to_numpy()


def _drop_overlaps(rows: Rows) -> None:
    """Drop the rows at the start of a file that repeat the end of the file before."""
    edges = [*(np.flatnonzero(np.diff(rows.index // PER_FILE)) + 1), len(rows.t)]
    if len(edges) == 1:
        return
    table, again = np.column_stack([rows.t, *rows.signals.values()]), np.zeros(len(rows.t), dtype=bool)
    for start, stop in pairwise(edges):
        size = min(np.sum(rows.t[start:stop] <= rows.t[start - 1]), start)
        again[start : start + size] = np.array_equal(table[start - size : start], table[start : start + size], True)
    rows.note("Dropped {rows} that two files share: {where}.", again, serious=False)
    rows.keep(~again)


def _restore_lost_rows(rows: Rows) -> None:
    """Put empty rows where the clock shows that a few were lost, so that the episode goes on."""
    steps = np.diff(rows.t) / rows.dt
    lost = np.round(steps).astype(int) - 1
    lost[~rows.breaks | (lost > LONGEST_LOST) | (lost < 1) | (np.abs(steps - lost - 1) > 0.3)] = 0
    if not lost.any():
        return
    rows.note(
        f"Kept the place of {count_rows(lost.sum())} that the clock shows lost, before {{where}}.",
        np.r_[0, lost] > 0,
    )
    at, kept = np.repeat(np.arange(1, len(rows.t)), lost), np.r_[0, np.cumsum(lost + 1)]
    rows.signals = {role: np.insert(values, at, np.nan, axis=0) for role, values in rows.signals.items()}
    rows.t = np.interp(np.arange(kept[-1] + 1), kept, rows.t)
    rows.breaks = np.insert(rows.breaks & (lost == 0), at, False)
    rows.index, rows.episodes = (np.insert(values, at, values[at]) for values in (rows.index, rows.episodes))
    rows.good = np.insert(rows.good, at, True)


def _sort(rows: Rows) -> None:
    """Put rows that are reversed or shuffled in the order of time. Rows after a restart of the clock stay in place."""
    steps = np.diff(rows.t)
    if np.sum(steps < 0) > 3 * np.sum(steps > 0):
        rows.keep(np.arange(len(rows.t))[::-1])
        rows.note("The newest row comes first, so the log is read from the bottom.", serious=False)
        return
    mixed = np.mean(steps < 0) > 0.1 or 0 < -steps.min() < 3 * np.median(steps)
    if mixed and len(np.unique(rows.t)) == len(rows.t):
        rows.note("Sorted by time, as {rows} stood out of order: {where}.", np.r_[False, steps < 0])
        rows.keep(np.argsort(rows.t))


def _guess_unit(rows: Rows, stated: float | None) -> str:
    """Return the time unit under which the stamps match the stated sample time, or else seconds."""
    found = find_sampling(rows.t)
    if stated is not None:
        steps = [step for step in (found.dt, found.tick) if step]
        fitting = (unit for step in steps for unit, size in UNITS.items() if abs(step * size / stated - 1) < AGREEMENT)
        if (unit := next(fitting, "s")) != "s":
            rows.note(f"{rows.time_name!r} is taken to count {unit}, which matches the sample time.", serious=False)
        return unit
    too_fast = found.dt < (1 - AGREEMENT) * SHORTEST_UNQUESTIONED
    # Large whole numbers may be milliseconds, and the stamp 12:34 may be hours and minutes.
    whole = found.dt > 1.5 and np.allclose(rows.t, np.round(rows.t), rtol=0)
    stamped = bool(rows.clock and rows.clock.stamped)
    example = "min" if stamped else "ms" if whole else "h"
    text = (
        f"{rows.time_name!r} names no unit and rises by {found.dt:g}, which is taken as seconds. If it counts "
        f"something else, say what, as in time_unit='{example}'."
    )
    rows.note(text, serious=too_fast or whole or stamped)
    rows.assumption = UnitAssumption(text, too_fast)
    return "s"
