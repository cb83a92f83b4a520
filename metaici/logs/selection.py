"""Selecting the columns that the user named, and putting them on common rows."""

from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

from metaici.logs.cells import as_text
from metaici.logs.channels import find_channels
from metaici.logs.clocks.joining import Stream, join
from metaici.logs.clocks.seconds import UNITS
from metaici.logs.clocks.streams import read_streams
from metaici.logs.files import Files, Sources
from metaici.logs.names import Wanted, terms
from metaici.logs.places import PER_FILE
from metaici.logs.rows import Rows

# The roles that loggers often write only when they change, and the share of empty cells that shows a column to be so.
_STEADY, _SPARSE = ("setpoint", "manual"), 0.45


def select(
    source: Sources,
    given: dict[str, Any],
    *,
    dt: float | None = None,
    time_unit: str | None = None,
    decimal: str | None = None,
    **options: Any,
) -> Rows:
    """Read a log, and return its rows. `given` holds the columns of each role, as `read_log` takes them."""
    given = {role: value for role, value in given.items() if value is not None}
    mode_role, mode_value = "auto" if "auto" in given else "manual", None
    if mode_role in given:
        mode = given.pop(mode_role)
        given["manual"], mode_value = mode if isinstance(mode, tuple | list) and len(mode) == 2 else (mode, None)
    asked = {role: _as_list(role, columns) for role, columns in given.items()}
    time = asked.pop("time", [])
    columns = [item for items in asked.values() for item in items if not isinstance(item, float)]
    parts = [term for column in columns for _, term in terms(column) if not isinstance(term, float)]
    files = Files(source, Wanted(list(dict.fromkeys(columns + parts)), time), options)
    channels = find_channels(files, asked)

    roles = {n: role for role in reversed(channels) for channel in channels[role] for n in channel.signs}
    # In "sp - error" the setpoint is still one that is set.
    roles |= {
        n: role for role in ("setpoint", "r") for c in channels.get(role, []) if len(c.signs) == 1 for n in c.signs
    }
    if not roles:
        raise ValueError("Name at least one column.")
    mode = (next(iter(channels["manual"][0].signs)), mode_role, mode_value) if "manual" in channels else None
    streams, clock, time_names, episodes = read_streams(files.tables, files.columns, time, mode, decimal)
    notes = [note for table in files.tables for note in table.notes]
    # Dates, durations and a flight log's stamps have been turned into seconds already.
    if clock is not None and time_unit and not (clock.stamped and clock.unit):
        clock = clock._replace(unit=time_unit)

    own_roles, filled = [roles[n] for n in range(len(streams))], False
    for n, role in enumerate(own_roles):
        if role in ("y", "u") and all(files.tables[k].polled for k in files.columns[n]):
            streams[n] = streams[n]._replace(polled=True)
    stored = _streams_to_join(files, streams, own_roles, clock is not None)
    if stored is None:
        t, places = max(streams, key=lambda stream: len(stream.t))[1::2]
        values = np.column_stack([np.pad(s.values, (0, len(t) - len(s.t)), constant_values=np.nan) for s in streams])
        _require_values(files, streams, own_roles, values)
        void = np.isnan(values).all(axis=1)
        for n, role in enumerate(own_roles):
            if role in _STEADY and np.isnan(values[:, n]).sum() > _SPARSE * len(values):
                values[:, n] = pd.Series(values[:, n]).ffill()
                notes.append((f"The {role} column is mostly empty, so each value is held until the next.", True))
    else:
        scan = dt and dt / UNITS[(clock and clock.unit) or "s"]
        t, values, places, more, filled = join(stored, own_roles, scan)
        notes, episodes, void = notes + more, None, np.isnan(values).all(axis=1)
    signals = {role: np.column_stack([channel.evaluate(values) for channel in own]) for role, own in channels.items()}
    names = {role: [channel.name for channel in own] for role, own in channels.items()}
    rows = Rows(names | ({"time": time_names} if clock else {}), signals, places, files.places, notes)
    rows.sums = {role for role, own in channels.items() if any(len(channel.signs) > 1 for channel in own)}
    rows.filled = filled
    rows.find_samples(clock and clock._replace(values=t), void, episodes)
    return rows


def _as_list(role: str, value: Any) -> list[Any]:
    """Return a role's columns and constants as a list of plain str, int and float."""
    items = list(value) if isinstance(value, list | tuple | range | np.ndarray | pd.Index) else [value]
    kinds = (str, Real) if role in ("setpoint", "r") else (str, Integral)
    many = role != "manual"
    if not 0 < len(items) <= (np.inf if many else 1) or any(
        isinstance(i, bool) or not isinstance(i, kinds) for i in items
    ):
        raise ValueError(f"{role} must be a column's name or position{', or a list of them' * many}; got {value!r}.")
    return [
        str(item) if isinstance(item, str) else int(item) if isinstance(item, Integral) else float(item)
        for item in items
    ]


def _streams_to_join(files: Files, streams: list[Stream], roles: list[str], timed: bool) -> list[Stream] | None:
    """Return the streams without their empty cells if they must be joined on time, or None if they share their rows."""
    first, lengths = streams[0], {stream.name: len(stream.t) for stream in streams}
    if not timed:
        if len({tuple(at) for at in files.columns}) > 1 or any(s.places[:1] != first.places[:1] for s in streams):
            raise ValueError("The signals stand in different rows, and are joined on time. Name the `time` column.")
        if max(lengths.values()) - min(lengths.values()) > 1:
            raise ValueError(f"The signals must have the same number of rows; got {lengths}.")
        return None
    shortest = min(lengths.values())
    if max(lengths.values()) - shortest > 1 or not all(
        np.array_equal(stream.t[:shortest], first.t[:shortest], equal_nan=True) for stream in streams
    ):
        return streams
    used = ~np.all([np.isnan(stream.values[:shortest]) for stream in streams], axis=0)
    empty = [_is_empty(files, n, stream) for n, stream in enumerate(streams)]
    shares = [np.mean(cells[:shortest][used]) if used.any() else 0 for cells in empty]
    moving = max((share for share, role in zip(shares, roles, strict=True) if role not in _STEADY), default=0)
    # An export has a row for each time at which any tag was stored, and leaves the cells of the others empty.
    if max(shares) < _SPARSE or max(shares) == 1 or moving < 0.02:
        return None
    return [stream.take(~cells) for stream, cells in zip(streams, empty, strict=True)]


def _is_empty(files: Files, n: int, stream: Stream) -> np.ndarray:
    """Return a mask of a stream's cells that hold nothing at all, as opposed to a value that cannot be read."""
    empty = np.isnan(stream.values)
    for k, i in files.columns[n].items():
        if (own := empty & (stream.places // PER_FILE == k)).any():
            text = as_text(files.tables[k].cells[i].loc[stream.places[own] % PER_FILE])
            empty[own] = text.str.casefold().isin(["", "null", "nan", "none"]).to_numpy()
    return empty


def _require_values(files: Files, streams: list[Stream], roles: list[str], values: np.ndarray) -> None:
    """Refuse a column that has no value in most rows. A setpoint or a mode may be written only when it changes."""
    used = ~np.isnan(values).all(axis=1)
    for n, (stream, role) in enumerate(zip(streams, roles, strict=True)):
        missing = np.flatnonzero(np.isnan(values[: len(stream.t), n]) & (used[: len(stream.t)] | ~used.any()))
        if len(missing) and len(missing) >= used.sum() * (1 if role in _STEADY else 0.5001):
            k, row = divmod(int(stream.places[missing[len(missing) // 2]]), PER_FILE)
            table, i = files.tables[k], files.columns[n][k]
            raise ValueError(
                f"{stream.name!r} has no value in {len(missing)} of {used.sum() or len(used)} rows, such as "
                f"{table.quote(i, table.cells[i].index.get_loc(row))}. Every signal needs a number in most rows."
            )
