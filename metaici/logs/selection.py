"""From what the user names to the rows of a log."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import product
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from metaici.logs.cells import as_text
from metaici.logs.clock import UNITS
from metaici.logs.formats import Source, open_table
from metaici.logs.joining import Stream, join
from metaici.logs.names import Column, MissingColumn, Wanted, listing, matches, positions, terms
from metaici.logs.places import PER_FILE, Places
from metaici.logs.rows import Rows
from metaici.logs.streams import read_streams
from metaici.logs.table import require_size
from metaici.logs.tags import value_columns

Sources: TypeAlias = Source | Sequence[Source]


class Channel(NamedTuple):
    """offset + the sum of sign x stream. Most are one stream, or a constant."""

    name: str
    signs: dict[int, float]
    offset: float = 0.0


def name_of(source: Sources) -> str:
    """What messages call a log."""
    if isinstance(source, list | tuple) and source:
        return ", ".join(map(name_of, source[:3])) + f" and {len(source) - 3} more" * (len(source) > 3)
    return os.fspath(source) if isinstance(source, str | os.PathLike) else f"The {type(source).__name__}"


@contextmanager
def about(source: Sources) -> Iterator[str]:
    """Yields the log's name, and puts it before every refusal."""
    try:
        yield name_of(source)
    except ValueError as error:
        kind = MissingColumn if isinstance(error, MissingColumn) else ValueError
        raise kind(f"{name_of(source)}: {error}") from error


def select(
    source: Sources,
    given: dict[str, Any],
    *,
    dt: float | None = None,
    time_unit: str | None = None,
    decimal: str | None = None,
    **options: Any,
) -> Rows:
    """The rows of a log. `given` holds the columns of each role, as `read_log` takes them."""
    given = {role: value for role, value in given.items() if value is not None}
    mode_role, mode_value = "auto" if "auto" in given else "manual", None
    if mode_role in given:
        mode = given.pop(mode_role)
        given["manual"], mode_value = mode if isinstance(mode, tuple | list) and len(mode) == 2 else (mode, None)
    asked = {role: _as_list(role, columns) for role, columns in given.items()}
    time = asked.pop("time", [])
    columns = [item for items in asked.values() for item in items if not isinstance(item, float)]
    parts = [term for column in columns for _, term in terms(column) if not isinstance(term, float)]
    files = _Files(source, Wanted(list(dict.fromkeys(columns + parts)), time), options)
    channels = _channels(files, asked)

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
    if clock is not None and time_unit:
        clock = clock._replace(unit=time_unit)

    own_roles, filled = [roles[n] for n in range(len(streams))], False
    stored = _stored(files, streams, own_roles, clock is not None)
    if stored is None:
        t, places = max(streams, key=lambda stream: len(stream.t))[1::2]
        values = np.column_stack([np.pad(s.values, (0, len(t) - len(s.t)), constant_values=np.nan) for s in streams])
        _require_values(files, streams, own_roles, values)
    else:
        scan = dt and dt / UNITS[(clock and clock.unit) or "s"]
        t, values, places, more, filled = join(stored, own_roles, scan)
        notes, episodes = notes + more, None
    signals = {role: np.column_stack([_add_up(channel, values) for channel in own]) for role, own in channels.items()}
    names = {role: [channel.name for channel in own] for role, own in channels.items()}
    rows = Rows(names | ({"time": time_names} if clock else {}), signals, places, files.places, notes)
    rows.sums = {role for role, own in channels.items() if any(len(channel.signs) > 1 for channel in own)}
    rows.filled = filled
    rows.find_samples(clock and clock._replace(values=t), np.isnan(values).all(axis=1), episodes)
    return rows


def _add_up(channel: Channel, values: np.ndarray) -> np.ndarray:
    return sum((sign * values[:, n] for n, sign in channel.signs.items()), np.full(len(values), channel.offset))


def _as_list(role: str, value: Any) -> list[Any]:
    """A role's columns and constants, as plain str, int and float."""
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


class _Files:
    """The tables of one run. `columns` grows by the position, in each table that has it, of each stream asked for."""

    def __init__(self, source: Sources, wanted: Wanted, options: dict[str, Any]) -> None:
        sources = list(source) if isinstance(source, list | tuple) else [source]
        if not sources:
            raise ValueError("It holds no file.")
        paths = [Path(one) if isinstance(one, str | os.PathLike) else None for one in sources]
        require_size(sum(path.stat().st_size for path in paths if path), "bytes")
        self.wanted, self.tables, several = wanted, [], len(sources) > 1
        self.columns: list[dict[int, int]] = []
        self.stems = [path.stem if path and several else "" for path in paths]
        for one in sources:
            with about(one) if several else nullcontext():
                self.tables.append(open_table(one, wanted, **options))  # type: ignore[arg-type]
        names = [path.name if path else f"table {k}" for k, path in enumerate(paths)]
        self.places = Places([table.row_word for table in self.tables], names if several else [])

    def _find_in(self, k: int, column: Column) -> list[int]:
        """A column of one file may also be called "file.column", and its only value "file"."""
        table, stem = self.tables[k], self.stems[k]
        if table.has(column):
            return table.find(column)
        if not stem or not isinstance(column, str):
            return []
        if matches([stem], column):
            time = {i for name in self.wanted.time for i in matches(table.names, name)} | {table.time}
            found, settled = value_columns(table, time)
            return table.elements.get(found[0], found[:1]) if settled else []
        found = matches([f"{stem}.{name}" for name in table.names], column)
        return table.find(table.names[found[0]].removesuffix("[0]" * (len(found) > 1))) if found else []

    def has(self, column: Column) -> bool:
        return any(self._find_in(k, column) for k in range(len(self.tables)))

    def find(self, column: Column) -> list[tuple[int, str]]:
        """The number and the name of each stream that a column stands for."""
        found = {k: at for k in range(len(self.tables)) if (at := self._find_in(k, column))}
        if not found:
            positions(list(dict.fromkeys(name for t in self.tables for name in t.searched(column))), column)
        if len({len(at) for at in found.values()}) != 1:
            raise ValueError(f"{column!r} must have the same number of channels in every file.")
        streams, (k, first) = [], next(iter(found.items()))
        for j, i in enumerate(first):
            if (own := {k: at[j] for k, at in found.items()}) not in self.columns:
                self.columns.append(own)
            name = self.tables[k].names[i] if self.tables[k].has(column) else f"{column}{f'[{j}]' * (len(first) > 1)}"
            streams.append((self.columns.index(own), name))
        return streams

    def require_consistent(self) -> None:
        """Files hold the same signals, and follow one another, or they hold different ones."""
        for a, b in product(self.columns, repeat=2):
            if (both := set(a) & set(b)) and (lacking := set(a) - set(b)):
                k, files = min(both), self.places.files
                name = self.tables[k].names[b[k]]
                raise ValueError(
                    f"{files[min(lacking)]} has no column {name!r}, yet shares another with {files[k]}. If they hold "
                    f"different signals, name each with its file, as in '{self.stems[k]}.{name}'."
                )
        if unused := set(range(len(self.tables))) - {k for at in self.columns for k in at}:
            table = self.tables[min(unused)]
            raise ValueError(
                f"{self.places.files[min(unused)]} holds none of the signals, only {listing(table.names)}."
            )


def _channels(files: _Files, asked: dict[str, list[Any]]) -> dict[str, list[Channel]]:
    channels: dict[str, list[Channel]] = {role: [] for role in asked}
    named = any(isinstance(items[0], str) for role, items in asked.items() if role not in ("setpoint", "r"))
    for role, item in ((role, item) for role, items in asked.items() for item in items):
        # Among names, a whole number may well be meant as a value.
        if role in ("setpoint", "r") and isinstance(item, int) and named:
            if files.has(item):
                raise ValueError(
                    f"{role}={item} may be a constant or the column at that position. Write {float(item)} for the "
                    f"constant, or {files.tables[0].searched(item)[item]!r} for the column."
                )
            item = float(item)
        if isinstance(item, float):
            channels[role].append(Channel(str(item), {}, item))
        elif files.has(item) or len(terms(item)) == 1 or role == "manual":
            channels[role] += [Channel(name, {n: 1.0}) for n, name in files.find(item)]
        else:
            channels[role] += _sums(files, item)
    plain = [c for role in ("y", "u", "disturbance") for c in channels.get(role, [])]
    if twice := [c.name for c in plain if sum(c[1:] == other[1:] for other in plain) > 1]:
        raise ValueError(f"The column {twice[0]!r} is given twice. Each signal needs its own.")
    files.require_consistent()
    return channels


def _sums(files: _Files, text: str) -> list[Channel]:
    """The channels of a sum such as "P + I + D"."""
    offset = sum(sign * term for sign, term in terms(text) if isinstance(term, float))
    found = [(sign, files.find(term)) for sign, term in terms(text) if not isinstance(term, float)]
    if len({len(streams) for _, streams in found}) != 1:
        raise ValueError(f"The terms of {text!r} must be columns with the same number of channels.")
    channels = []
    for j in range(len(found[0][1])):
        signs: dict[int, float] = {}
        for sign, streams in found:
            signs[streams[j][0]] = signs.get(streams[j][0], 0.0) + sign
        name = " ".join(f"{'+' if sign > 0 else '-'} {streams[j][1]}" for sign, streams in found)
        channels.append(Channel((f"{offset} {name}" if offset else name).removeprefix("+ "), signs, offset))
    return channels


def _stored(files: _Files, streams: list[Stream], roles: list[str], timed: bool) -> list[Stream] | None:
    """The streams that have to be joined on time, without their empty cells. None if they share their rows."""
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
    moving = max(
        (share for share, role in zip(shares, roles, strict=True) if role not in ("setpoint", "manual")), default=0
    )
    # An export has a row for each time at which any tag was stored, and leaves the cells of the others empty.
    if max(shares) < 0.45 or max(shares) == 1 or moving < 0.02:
        return None
    return [stream.take(~cells) for stream, cells in zip(streams, empty, strict=True)]


def _is_empty(files: _Files, n: int, stream: Stream) -> np.ndarray:
    """Which cells hold nothing at all, as opposed to a value that cannot be read."""
    empty = np.isnan(stream.values)
    for k, i in files.columns[n].items():
        if (own := empty & (stream.places // PER_FILE == k)).any():
            text = as_text(files.tables[k].cells[i].loc[stream.places[own] % PER_FILE])
            empty[own] = text.str.casefold().isin(["", "null", "nan", "none"]).to_numpy()
    return empty


def _require_values(files: _Files, streams: list[Stream], roles: list[str], values: np.ndarray) -> None:
    """Refuse a column that has no value in most rows. A setpoint or a mode may be written only when it changes."""
    used = ~np.isnan(values).all(axis=1)
    for n, (stream, role) in enumerate(zip(streams, roles, strict=True)):
        missing = np.flatnonzero(np.isnan(values[: len(stream.t), n]) & (used[: len(stream.t)] | ~used.any()))
        if len(missing) and len(missing) >= used.sum() * (1 if role in ("setpoint", "manual") else 0.5001):
            k, row = divmod(int(stream.places[missing[len(missing) // 2]]), PER_FILE)
            table, i = files.tables[k], files.columns[n][k]
            raise ValueError(
                f"{stream.name!r} has no value in {len(missing)} of {used.sum() or len(used)} rows, such as "
                f"{table.quote(i, table.cells[i].index.get_loc(row))}. Every signal needs a number in most rows."
            )
