"""`read_log`: from a log file to episodes."""

import warnings
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from closedloop_envs.checks import choice, positive
from closedloop_envs.system import Controller
from metaici.data.arrays import hold_gaps
from metaici.data.dropouts import drop_failed_reads
from metaici.data.episode import Episode
from metaici.logs import cleaning
from metaici.logs.clocks.seconds import UNITS, UnitAssumption
from metaici.logs.files import Sources, about
from metaici.logs.names import Column
from metaici.logs.selection import select
from metaici.logs.timing import set_clock

Columns = Column | Sequence[Column]
Signal = Column | float | Sequence[Column | float]
Mode = Column | tuple[Column, Any]


class LogWarning(UserWarning):
    """Issued when rows of a log were dropped or resampled, or something about the log had to be assumed."""


class Log(list[Episode]):
    """The list of episodes that `read_log` returns. Its `notes` say what was changed or assumed in reading them.

    `unit_assumption` is None unless the time column states no unit and was taken as seconds.
    """

    notes: tuple[str, ...] = ()
    unit_assumption: UnitAssumption | None = None


def read_log(
    path: Sources,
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
    period: float | Sequence[float | None] | None = None,
    u_shift: int = 0,
    time_unit: str | None = None,
    resample: float | None = None,
    decimal: str | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
) -> Log:
    """Read a log file, and return its episodes as a list with `notes`.

        log = metaici.read_log("oven.csv", time="t", y="temp", u="pwm", setpoint="target")

    path: a text, XLSX, MAT, Parquet, NPZ or ULog file or a DataFrame, or a list of them from one run.
    y, u, setpoint, r: the columns of the outputs, the inputs, the setpoints and any excitation added to u.

    A column is a name, in any letter case and with or without its unit, or a position from 0. A name may also be a
    historian's tag, "vector[2]", "section.key", "topic.field", or a sum such as "P + I + D" or "setpoint - error".
    A list gives several channels. For `setpoint` and `r`, a float is a constant.

    Signals that have their own clocks are joined on that of y. A short run of empty, garbled or impossible cells of
    y becomes NaN, and a long one or a gap starts a new episode.

    time: numbers, clock times or dates; or a date column and a time column. Without it, the rows are `dt` apart,
        or the controller's dt.
    controller: the one that ran, or a function that makes it from the sample time.
    disturbance: measured signals that act on the plant.
    manual, auto: a column that is true in that mode, or holds words such as AUTO and MAN; or (column, the value
        that means that mode). Manual stretches become open-loop episodes.
    period: the value at which y and the setpoint wrap, such as 360; or one for each output, None where it does not.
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
    unit = None if time_unit is None else choice("time_unit", time_unit, *UNITS)
    step, resample = (None if v is None else positive(name, v) for name, v in (("dt", dt), ("resample", resample)))
    if y is None:
        raise ValueError("y must name the column of the plant's output; got None.")
    given = {"y": y, "u": u, "setpoint": setpoint, "r": r, "disturbance": disturbance, "time": time}
    with about(path) as name:
        stated = None if resample else getattr(controller, "dt", None)
        reading = {"time_unit": unit, "decimal": decimal, "sheet": sheet, "encoding": encoding}
        rows = select(path, given | {"manual": manual, "auto": auto}, dt=step or stated, **reading)
        set_clock(rows, step, stated)
        cleaning.clean_outputs(rows, _periods(period, len(rows.names["y"])))
        cleaning.clean_disturbances(rows)
        cleaning.cut_at_missing(rows)
        cleaning.drop_frozen(rows)
        if resample is None:
            cleaning.note_oversampling(rows)
        pieces, step = rows.pieces(resample, int(u_shift))
        law = controller(step) if callable(controller) and not isinstance(controller, Controller) else controller
        if "u" in rows.sums and (limits := getattr(law, "limits", None)) is not None:
            # The terms are logged before their sum is limited.
            pieces = [piece | {"u": np.clip(piece["u"], *limits)} for piece in pieces]
        episodes, failures = drop_failed_reads([e for piece in pieces for e in _episodes(piece, step, law, rows.names)])
    log, notes = Log(episodes), rows.notes + [(note, True) for note in failures]
    log.notes, log.unit_assumption = tuple(note for note, _ in notes), rows.assumption
    for note, serious in notes:
        if serious:
            warnings.warn(f"{name}: {note}", LogWarning, stacklevel=2)
    return log


def _periods(period: float | Sequence[float | None] | None, outputs: int) -> np.ndarray | None:
    """Return the wrapping period of each output, with infinity for an output that does not wrap."""
    if period is None:
        return None
    listed: list[Any] = list(period) if isinstance(period, list | tuple | np.ndarray) else [period]
    if len(listed) not in (1, outputs):
        raise ValueError(f"period must be one number, or one for each of the {outputs} outputs; got {period!r}.")
    return np.resize([np.inf if one in (None, np.inf) else positive("period", one) for one in listed], outputs)


def _episodes(piece: dict[str, np.ndarray], dt: float, controller: Any, names: dict[str, list[str]]) -> list[Episode]:
    signals = {role: values for role, values in piece.items() if role != "manual"}
    episode = Episode(**signals, dt=dt, controller=controller, names=names)
    return episode.split(hold_gaps(piece["manual"])[:, 0]) if "manual" in piece else [episode]
