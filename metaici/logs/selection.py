"""From what the user names to the signals in a log."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

from metaici.logs import cells, clock
from metaici.logs.formats import Source, open_table
from metaici.logs.rows import Rows
from metaici.logs.table import Table, positions


@contextmanager
def about(source: Source) -> Iterator[str]:
    """Yields the log's name, and puts it before every refusal."""
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else f"The {type(source).__name__}"
    try:
        yield name
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from error


def select(source: Source, given: dict[str, Any], *, decimal: str | None = None, **options: Any) -> Rows:
    """The rows of a log. `given` holds the columns of each role, as `read_log` takes them."""
    given = {role: value for role, value in given.items() if value is not None}
    role, value = "auto" if "auto" in given else "manual", None
    if role in given:
        column = given.pop(role)
        given["manual"], value = column if isinstance(column, tuple | list) and len(column) == 2 else (column, None)
    if isinstance(source, pd.DataFrame) and source.index.dtype.kind in "mM":
        given.setdefault("time", str(source.index.name or "index"))
    asked = {name: _listed(name, columns) for name, columns in given.items()}
    table = open_table(source, [c for items in asked.values() for c in items if not isinstance(c, float)], **options)
    return _read(table, _located(table, asked), decimal, (role, value))


def _listed(role: str, value: Any) -> list[Any]:
    """A role's columns and constants, as plain str, int and float."""
    items = list(value) if isinstance(value, list | tuple | range | np.ndarray | pd.Index) else [value]
    kinds = (str, Real) if role in ("setpoint", "r") else (str, Integral)
    most = {"time": 2, "manual": 1}.get(role, np.inf)
    if not 0 < len(items) <= most or any(isinstance(item, bool) or not isinstance(item, kinds) for item in items):
        raise ValueError(
            f"{role} must be a column's name or position{', or a list of them' * (most > 1)}; got {value!r}."
        )
    return [
        str(item) if isinstance(item, str) else int(item) if isinstance(item, Integral) else float(item)
        for item in items
    ]


def _located(table: Table, asked: dict[str, list[Any]]) -> dict[str, list[Any]]:
    """Each role's channels, as positions (int) and constants (float)."""
    where: dict[str, list[Any]] = {role: [] for role in asked}
    named = any(isinstance(items[0], str) for role, items in asked.items() if role not in ("setpoint", "r"))
    for role, item in ((role, item) for role, items in asked.items() for item in items):
        # Among names, a whole number may well be meant as a value.
        if role in ("setpoint", "r") and isinstance(item, int) and named:
            if -len(table.names) <= item < len(table.names):
                raise ValueError(
                    f"{role}={item} may be a constant or the column at that position. Write {float(item)} for the "
                    f"constant, or {table.names[item]!r} for the column."
                )
            item = float(item)
        where[role] += [item] if isinstance(item, float) else positions(table.names, item)
    used = [i for role in ("y", "u", "disturbance", "time") for i in where.get(role, [])]
    if twice := [i for i in used if used.count(i) > 1]:
        raise ValueError(f"The column {table.names[twice[0]]!r} is given twice. Each signal needs its own.")
    return where


def _read(table: Table, where: dict[str, list[Any]], decimal: str | None, mode: tuple[str, Any]) -> Rows:
    time, size = where.get("time", []), len(next(iter(table.cells.values())))
    stamped = bool(time) and (len(time) > 1 or clock.is_stamped(table.cells[time[0]]))
    numeric = {role: at for role, at in where.items() if role != "manual" and not (role == "time" and stamped)}
    values = cells.numbers(table, sorted({i for at in numeric.values() for i in at if isinstance(i, int)}), decimal)
    signals = {
        role: np.column_stack([values[i] if isinstance(i, int) else np.full(size, i) for i in at])
        for role, at in numeric.items()
        if role != "time"
    }
    if "manual" in where:
        signals["manual"] = cells.modes(table, where["manual"][0], *mode)[:, None]
    if not time:
        return Rows(table, where, signals, None)
    ticks = clock.stamped(table, time) if stamped else clock.counted(table, time[0], values[time[0]])
    return Rows(table, where, signals, ticks)
