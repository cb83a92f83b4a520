"""`read_log`: from a log file to episodes."""

import os
import warnings
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

from closedloop_envs.checks import choice, positive
from closedloop_envs.system import Controller
from metaici.data.episode import Episode
from metaici.logs import cells, clock
from metaici.logs.formats import Source, open_table
from metaici.logs.rows import Rows
from metaici.logs.table import Column, Table, positions

Columns = Column | Sequence[Column]
Signal = Column | float | Sequence[Column | float]
Mode = Column | tuple[Column, Any]


class LogWarning(UserWarning):
    """Rows of a log were dropped or resampled, or something about it had to be assumed."""


class Log(list[Episode]):
    """The episodes of one log. `notes` says what was done to it, or assumed."""

    notes: tuple[str, ...] = ()


def read_log(
    path: Source,
    *,
    y: Columns,
    u: Columns | None = None,
    setpoint: Signal | None = None,
    r: Signal | None = None,
    time: Columns | None = None,
    dt: float | None = None,
    controller: Controller | None = None,
    disturbance: Columns | None = None,
    manual: Mode | None = None,
    auto: Mode | None = None,
    u_shift: int = 0,
    time_unit: str | None = None,
    resample: float | None = None,
    decimal: str | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
) -> Log:
    """The episodes in a CSV, TSV, TXT, XLSX, MAT, Parquet or NPZ file, or in a DataFrame, split at gaps.

    A column is a name, in any letter case and with or without its unit, or a position from 0. A list gives
    several channels. For `setpoint` and `r`, a float is a constant.

    time: numbers, clock times or dates; or a date column and a time column. Without it, the rows are `dt` apart,
        or the controller's dt.
    disturbance: measured signals that act on the plant.
    manual, auto: a column that is true in that mode, or holds words such as AUTO and MAN; or (column, the value
        that means that mode). Manual stretches become open-loop episodes.
    u_shift: how many rows late u is logged.
    time_unit: "s", "ms", "us", "ns", "min", "h" or "d", where the log does not say. Episodes count in seconds.
    resample: a new sample time. y and disturbances are interpolated, and the other signals held.
    decimal, sheet, encoding: needed only where a message asks for them.

    Whatever is dropped, resampled or assumed gives a `LogWarning`, and stands in the result's `notes`.
    """
    if manual is not None and auto is not None:
        raise ValueError("Give the mode column as `manual` or as `auto`, and not as both.")
    if not isinstance(u_shift, Integral):
        raise ValueError(f"u_shift must be a whole number of rows; got {u_shift!r}.")
    unit = None if time_unit is None else choice("time_unit", time_unit, *clock.UNITS)
    step, resample = (None if v is None else positive(name, v) for name, v in (("dt", dt), ("resample", resample)))
    mode_role, mode = ("auto", auto) if manual is None else ("manual", manual)
    mode, mode_value = mode if isinstance(mode, tuple | list) else (mode, None)
    if time is None and isinstance(path, pd.DataFrame) and path.index.dtype.kind in "mM":
        time = str(path.index.name or "index")
    given = {"y": y, "u": u, "setpoint": setpoint, "r": r, "disturbance": disturbance, "time": time, "manual": mode}
    asked = {role: _listed(role, value) for role, value in given.items() if value is not None or role == "y"}

    name = (
        "The DataFrame"
        if isinstance(path, pd.DataFrame)
        else os.fspath(path)
        if isinstance(path, os.PathLike)
        else path
    )
    try:
        table = open_table(
            path, [c for listed in asked.values() for c in listed if not isinstance(c, float)], sheet, encoding
        )
        where = _located(table, asked)
        rows = _read(table, where, decimal, mode_role, mode_value)
        rows.set_clock(unit, step, None if resample else getattr(controller, "dt", None))
        rows.drop_frozen()
        names = {role: [table.names[i] if isinstance(i, int) else str(i) for i in at] for role, at in where.items()}
        pieces, period = rows.pieces(resample, int(u_shift))
        log = Log(episode for piece in pieces for episode in _episodes(piece, period, controller, names))
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from error
    log.notes = tuple(note for note, _ in rows.notes)
    for note, serious in rows.notes:
        if serious:
            warnings.warn(f"{name}: {note}", LogWarning, stacklevel=2)
    return log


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
    for role, item in ((role, item) for role, items in asked.items() for item in items):
        # Among names, a whole number may well be meant as a value.
        if role in ("setpoint", "r") and isinstance(item, int) and isinstance(asked["y"][0], str):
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


def _read(table: Table, where: dict[str, list[Any]], decimal: str | None, mode_role: str, mode_value: Any) -> Rows:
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
        signals["manual"] = cells.modes(table, where["manual"][0], mode_role, mode_value)[:, None]
    ticks = (
        None if not time else clock.stamped(table, time) if stamped else clock.counted(table, time[0], values[time[0]])
    )
    return Rows(table, where, signals, ticks)


def _episodes(piece: dict[str, np.ndarray], dt: float, controller: Any, names: dict[str, list[str]]) -> list[Episode]:
    signals = {role: values for role, values in piece.items() if role != "manual"}
    episode = Episode(**signals, dt=dt, controller=controller, names=names)
    return episode.split(piece["manual"][:, 0]) if "manual" in piece else [episode]
