"""From the columns of one or several files to streams: the values of each signal, with their times."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from metaici.logs import cells
from metaici.logs.clocks.joining import Stream
from metaici.logs.clocks.seconds import UNITS, Clock, is_stamped, read_counts, read_stamps
from metaici.logs.names import TIME_WORDS, Column, episode_column, matches, own_time, positions
from metaici.logs.places import PER_FILE
from metaici.logs.table import Table, require_size


class Streams(NamedTuple):
    """The streams of a log, with the unit of their times (`clock`) and the episode of each row of the first stream."""

    streams: list[Stream]
    clock: Clock | None
    time_names: list[str]
    episodes: np.ndarray | None


def read_streams(
    tables: list[Table],
    columns: list[dict[int, int]],
    time: Sequence[Column],
    mode: tuple[int, str, Any] | None,
    decimal: str | None,
) -> Streams:
    """Read one stream for each entry of `columns`, which maps a table's index to the signal's position in it.

    mode: the index of the stream that is the mode column, and the role and the value that `cells.modes` takes.
    """
    values: dict[tuple[int, int], np.ndarray] = {}
    choices: dict[tuple[int, int], list[tuple[int, ...]]] = {}
    for k, table in enumerate(tables):
        own = {n: at[k] for n, at in enumerate(columns) if k in at}
        choices |= {(k, i): _time_columns(table, i, time, set(own.values())) for i in own.values()}
        counts = {at[0] for i in own.values() for at in choices[k, i][-1:] if not _is_stamped(table, at)}
        numeric = {i for n, i in own.items() if not mode or n != mode[0]} | counts
        values |= {(k, i): column for i, column in cells.numbers(table, sorted(numeric), decimal).items()}
        if mode and mode[0] in own:
            values[k, own[mode[0]]] = cells.modes(table, own[mode[0]], *mode[1:])

    clocks = _read_clocks(tables, {(k, at) for (k, _), options in choices.items() for at in options}, values, decimal)
    chosen = {
        (k, i): next((at for at in options if (k, at) in clocks and _is_monotonic(clocks[k, at].values)), options[-1])
        for (k, i), options in choices.items()
        if options
    }
    if chosen and len(chosen) < len(choices):
        raise ValueError("Only some of the files have a time of their own. Name the `time` column of the others.")
    times, clock = _on_one_scale({(k, at): clocks[k, at] for (k, _), at in chosen.items()})

    streams = []
    for at in columns:
        parts = []
        for k, i in at.items():
            column, own_clock = tables[k].cells[i], chosen.get((k, i))
            t = _at_rows(times[k, own_clock], tables[k], own_clock[0], i) if own_clock else np.zeros(len(column))
            parts.append(Stream(tables[k].names[i], t, values[k, i], k * PER_FILE + column.index.to_numpy()))
        streams.append(_concatenate(parts, clock is not None))
    first = next(iter(choices))
    names = [tables[first[0]].names[i] for i in chosen.get(first, ())]
    return Streams(streams, clock, names, _episodes(tables, streams[0].places, set(choices), clock is not None))


def _time_columns(table: Table, signal: int, time: Sequence[Column], signals: set[int]) -> list[tuple[int, ...]]:
    """Return the candidate time columns of a signal: first any that seem to be its own, and last the named ones."""
    whole = next((i for i, elements in table.elements.items() if signal in elements), signal)
    if whole in table.clocks:
        return [(table.clocks[whole],)]
    own: list[tuple[int, ...]] = [] if table.time is None else [(table.time,)]
    if not own and episode_column(table.names) is not None:
        own = [(i,) for i in matches(table.names, "timestamp")[:1]]
    if own and (not time or (not table.has(time[0]) and str(time[0]).casefold() in ("t", "time", "timestamp"))):
        return own
    header = table.searched(0)
    if not time:
        for name in TIME_WORDS:
            # T1 and T2 are as likely to be temperatures, so the name alone is not enough.
            alike = {own_time(header, i, name) for i in signals if i < len(header)} - signals
            if sum(i in table.cells and _rises(table, i) for i in alike if i is not None) > 1:
                raise ValueError("It has a time column for each signal. Name one of them as `time`.")
        return []

    named = tuple(dict.fromkeys(i for column in time for i in matches(table.searched(column), column)[:1]))
    if twice := set(named) & signals:
        raise ValueError(f"The column {table.names[min(twice)]!r} is given twice. Each signal needs its own.")
    found = dict.fromkeys(own_time(header, whole, column) for column in time) if whole < len(header) else named
    paired = tuple(i for i in found if i is not None and i in table.cells and i not in signals)
    if not paired and len(named) < len(time):
        for column in time:
            positions(table.searched(column), column)
    if len(time) > 1 and len(paired) == 1 and len(named) > 1:  # Each tag's time was named, and its name tells whose.
        return [paired]
    if len(named) > 2 or (len(named) == 2 and any(min(named) < i < max(named) for i in signals)):
        return [(max((i for i in named if i < whole), default=min(named)),)]
    beside = (whole - 1,) if paired == named and whole - 1 not in signals and _end_together(table, whole, named) else ()
    return [at for at in dict.fromkeys((beside, paired, named if len(named) == len(time) else ())) if at]


def _rises(table: Table, i: int) -> bool:
    """Return whether a column could be a clock: it holds dates, clock times, or numbers that nearly
    always move one way.
    """
    with suppress(ValueError):
        return is_stamped(table.cells[i]) or _is_monotonic(cells.numbers(table, [i])[i])
    return True  # Its notation is unclear, and so is whether it is a clock.


def _end_together(table: Table, signal: int, named: tuple[int, ...]) -> bool:
    """Return whether a signal ends in the same row as the column before it, and the named time column in another."""
    if len(named) != 1 or signal - 1 not in table.cells or table.ragged:
        return False
    own, before, clock = (table.cells[i] for i in (signal, signal - 1, *named))
    if not len(own) == len(before) == len(clock) or all(cells.as_text(pd.concat([own.tail(1), clock.tail(1)])) != ""):
        return False
    filled, beside, timed = ((cells.as_text(column) != "").to_numpy() for column in (own, before, clock))
    return bool(np.array_equal(filled, beside) and filled[: filled.sum()].all() and abs(filled.sum() - timed.sum()) > 1)


def _is_stamped(table: Table, at: tuple[int, ...]) -> bool:
    return len(at) > 1 or is_stamped(table.cells[at[0]])


def _read_clocks(
    tables: list[Table], keys: set[tuple[int, tuple[int, ...]]], values: dict[tuple[int, int], np.ndarray], decimal: Any
) -> dict[tuple[int, tuple[int, ...]], Clock]:
    """Read the candidate time columns.

    Those of one type are read together, as one may show whether 01/02 is January.
    """
    clocks: dict[tuple[int, tuple[int, ...]], Clock] = {}
    groups: dict[tuple[str, ...], list[tuple[int, tuple[int, ...]]]] = {}
    for k, at in sorted(keys):
        if _is_stamped(tables[k], at):
            groups.setdefault(tuple(str(tables[k].cells[i].dtype) for i in at), []).append((k, at))
            continue
        with suppress(ValueError):  # A column that is only named like a time may hold anything.
            counts = values[k, at[0]] if (k, at[0]) in values else cells.numbers(tables[k], at, decimal)[at[0]]
            clocks[k, at] = read_counts(tables[k], at[0], counts)
    for types, group in groups.items():
        parts = [[tables[k].cells[at[j]] for k, at in group] for j in range(len(types))]
        clock = read_stamps([pd.concat(part, ignore_index=True) for part in parts])
        pieces = np.split(clock.values, np.cumsum([len(column) for column in parts[0]])[:-1])
        clocks |= {key: clock._replace(values=piece) for key, piece in zip(group, pieces, strict=True)}
    return clocks


def _is_monotonic(t: np.ndarray) -> bool:
    steps = np.diff(t[np.isfinite(t)])
    rises, falls = np.sum(steps > 0), np.sum(steps < 0)
    return bool(min(rises, falls) < 0.1 * max(rises, falls) or np.isfinite(t).sum() == 1)


def _on_one_scale(clocks: dict[Any, Clock]) -> tuple[dict[Any, np.ndarray], Clock | None]:
    """Return the times of all the clocks from a common origin, in seconds if their units differ, and that unit."""
    if not clocks:
        return {}, None
    known = next((clock for clock in clocks.values() if clock.unit), None)

    def seconds(clock: Clock) -> float:
        if clock.unit or known is None:
            return UNITS[clock.unit or "s"]
        # The others count seconds or the same unit, whichever gives a like length.
        own, other = (
            np.ptp(np.nan_to_num(c.values, nan=c.values[np.isfinite(c.values).argmax()])) for c in (clock, known)
        )
        size = UNITS[known.unit or "s"]
        return min(size, 1.0, key=lambda unit: abs(np.log((own * unit + 1e-12) / (other * size + 1e-12))))

    # With one clock, `time_unit` may still overrule its name.
    single = len({clock.unit for clock in clocks.values()}) == 1
    times = {key: clock.values * (1 if single else seconds(clock)) for key, clock in clocks.items()}
    unit = known and (known.unit if single else "s")
    origin = min((t[np.isfinite(t).argmax()] for t in times.values() if np.isfinite(t).any()), default=0)
    stamped = any(clock.stamped for clock in clocks.values())
    # Seconds since 1970 hold whole microseconds, and the rest is rounding.
    times = {key: np.round(t - origin, 6) if stamped and origin > 1e8 else t - origin for key, t in times.items()}
    return times, Clock(np.zeros(0), unit, stamped)


def _at_rows(t: np.ndarray, table: Table, clock: int, signal: int) -> np.ndarray:
    """Return the times of a signal's own rows, which may be only some of the rows of its time column."""
    rows, own = table.cells[clock].index, table.cells[signal].index
    if len(rows) == len(own):
        return t
    if not table.ragged and abs(len(rows) - len(own)) > 1:
        lengths = {table.names[i]: len(table.cells[i]) for i in (clock, signal)}
        raise ValueError(f"The signals must have the same number of rows; got {lengths}.")
    return np.append(t, np.nan)[np.searchsorted(rows, own)]


def _concatenate(parts: list[Stream], timed: bool) -> Stream:
    """Join the parts of one signal from several files, in the order of time if they have times."""
    if len(parts) == 1:
        return parts[0]
    if timed:
        parts.sort(key=lambda part: np.min(part.t, where=np.isfinite(part.t), initial=np.inf))
    require_size(sum(len(part.t) for part in parts), "rows")
    t, values, places = (np.concatenate([part[i] for part in parts]) for i in (1, 2, 3))  # type: ignore[misc]
    return Stream(parts[0].name, t, values, places)


def _episodes(tables: list[Table], places: np.ndarray, used: set[tuple[int, int]], timed: bool) -> np.ndarray | None:
    """Return the episode number of each row, or None if there is only one. Each file without times is an episode."""
    files = places // PER_FILE
    numbers, found = files * float(PER_FILE), len(tables) > 1 and not timed
    for k, table in enumerate(tables):
        i = episode_column(table.names)
        if i is not None and i in table.cells and (k, i) not in used:
            labels = table.cells[i].mask(table.cells[i] == "").ffill()
            codes = pd.Series(pd.factorize(labels)[0], labels.index)
            numbers[files == k] += codes.reindex(places[files == k] % PER_FILE, fill_value=0).to_numpy()
            found = True
    return numbers if found else None
