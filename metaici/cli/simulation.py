"""`metaici simulate`: a model driven by constants or by the columns of a file."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from closedloop_envs.checks import count
from metaici.cli.controllers import stated
from metaici.cli.output import Output
from metaici.data.arrays import hold_gaps
from metaici.logs.cleaning import cut_at_missing
from metaici.logs.files import about
from metaici.logs.selection import select
from metaici.logs.timing import set_clock


def simulated(model: Any, options: Namespace, out: Output) -> tuple[pd.DataFrame, dict[str, np.ndarray]]:
    """Return a simulation as a table, and as the arrays "time", "y" and "u"."""
    from metaici.models.description import channel_names

    given = {role: value for role in ("u", "setpoint", "r", "disturbance") if (value := getattr(options, role))}
    if ("u" in given) == ("setpoint" in given or "r" in given):
        raise ValueError("Give either --u, for the open loop, or --setpoint or --r, for the closed loop.")
    if options.steps is not None:
        count("--steps", options.steps)
    signals = _constants(given, options.steps) if options.logs is None else _columns(given, model.dt, options, out)
    steps, extra = len(next(iter(signals.values()))), model.disturbances
    measured = signals.get("disturbance", np.zeros((steps, 0)))
    if measured.shape[1] != extra:
        raise ValueError(f"The model has {extra} disturbances, and --disturbance gives {measured.shape[1]}.")
    if "u" in given:
        u = np.hstack([signals["u"], measured])
        y = model.simulate(u, y0=options.y0)
    else:
        (make,) = stated(options, [options.logs or Path("simulation")])
        r = None
        if "r" in signals or extra:
            usual = np.tile(model.profile.r_rest[: model.nu - extra], (steps, 1))
            r = np.hstack([signals.get("r", usual), measured])
        y, u = model.simulate_loop(
            r=r, setpoint=signals.get("setpoint"), controller=make and make(model.dt), y0=options.y0
        )
    if model.profile.escaped(y[None])[0]:
        out.warn("The run leaves the range of the model's data by far. It may be diverging.")

    time = model.dt * np.arange(steps + 1)
    # A spreadsheet would run a name such as "=A1" as a formula.
    names = [f"'{name}" if name[:1] in "=+-@\t\r" else name for group in channel_names(model) for name in group]
    rows = np.column_stack([time, y, np.vstack([u, np.full((1, model.nu), np.nan)])])
    return pd.DataFrame(rows, columns=["time", *names]), {"time": time, "y": y, "u": u}


def _constants(given: dict[str, list[Any]], steps: int | None) -> dict[str, np.ndarray]:
    if steps is None or any(isinstance(value, str) for values in given.values() for value in values):
        raise ValueError("Without a LOG, give numbers for the signals, and --steps.")
    return {role: np.tile(np.array(values, dtype=float), (steps, 1)) for role, values in given.items()}


def _columns(given: dict[str, list[Any]], dt: float, options: Namespace, out: Output) -> dict[str, np.ndarray]:
    with about(options.logs):
        reading = {name: getattr(options, name) for name in ("time_unit", "decimal", "sheet", "encoding")}
        step = options.dt or (None if options.resample else dt)
        rows = select(options.logs, given | {"time": options.time}, dt=step, **reading)
        set_clock(rows, step, None)
        cut_at_missing(rows)
        pieces, period = rows.pieces(options.resample, 0)
        if len(pieces) > 1 or abs(period / dt - 1) > 1e-3:
            notes = " ".join(note for note, _ in rows.notes)
            raise ValueError(f"A run needs one unbroken record at the model's sample time of {dt:g} s. {notes}")
    for note, serious in rows.notes:
        if serious:
            out.warn(note)
    return {role: hold_gaps(values)[: options.steps] for role, values in pieces[0].items()}
