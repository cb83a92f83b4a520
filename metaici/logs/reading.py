"""`read_log`: from a log file to episodes."""

import warnings
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from closedloop_envs.checks import choice, positive
from closedloop_envs.system import Controller
from metaici.data.episode import Episode
from metaici.logs import clock
from metaici.logs.formats import Source
from metaici.logs.selection import about, select
from metaici.logs.table import Column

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
    controller: Controller | Callable[[float], Controller] | None = None,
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
    controller: the one that ran, or a function that makes it from the sample time.
    disturbance: measured signals that act on the plant.
    manual, auto: a column that is true in that mode, or holds words such as AUTO and MAN; or (column, the value
        that means that mode). Manual stretches become open-loop episodes.
    u_shift: how many rows late u is logged.
    time_unit: "s", "ms", "us", "ns", "min", "h" or "d", where the log does not say. Episodes count in seconds.
    resample: a new sample time. y and disturbances are interpolated, and the other signals held.
    decimal, sheet, encoding: needed only where a message asks for them.

    The result's `notes` say what was done or assumed. Whatever loses data, or changes them unasked, also gives a
    `LogWarning`.
    """
    if manual is not None and auto is not None:
        raise ValueError("Give the mode column as `manual` or as `auto`, and not as both.")
    if not isinstance(u_shift, Integral):
        raise ValueError(f"u_shift must be a whole number of rows; got {u_shift!r}.")
    unit = None if time_unit is None else choice("time_unit", time_unit, *clock.UNITS)
    step, resample = (None if v is None else positive(name, v) for name, v in (("dt", dt), ("resample", resample)))
    if y is None:
        raise ValueError("y must name the column of the plant's output; got None.")
    given = {"y": y, "u": u, "setpoint": setpoint, "r": r, "disturbance": disturbance, "time": time}
    with about(path) as name:
        rows = select(path, given | {"manual": manual, "auto": auto}, decimal=decimal, sheet=sheet, encoding=encoding)
        rows.set_clock(unit, step, None if resample else getattr(controller, "dt", None))
        rows.drop_frozen()
        if resample is None:
            rows.note_oversampling()
        pieces, period = rows.pieces(resample, int(u_shift))
        law = controller(period) if callable(controller) and not isinstance(controller, Controller) else controller
        log = Log(episode for piece in pieces for episode in _episodes(piece, period, law, rows.names))
    log.notes = tuple(note for note, _ in rows.notes)
    for note, serious in rows.notes:
        if serious:
            warnings.warn(f"{name}: {note}", LogWarning, stacklevel=2)
    return log


def _episodes(piece: dict[str, np.ndarray], dt: float, controller: Any, names: dict[str, list[str]]) -> list[Episode]:
    signals = {role: values for role, values in piece.items() if role != "manual"}
    episode = Episode(**signals, dt=dt, controller=controller, names=names)
    return episode.split(piece["manual"][:, 0]) if "manual" in piece else [episode]
