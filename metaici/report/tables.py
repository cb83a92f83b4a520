"""The process models and the table of gains, as text for the terminal and the page alike."""

from contextlib import suppress
from itertools import product
from typing import Any

import numpy as np

from metaici._util.wording import plain
from metaici.models.description import channel_names
from metaici.models.model import Model
from metaici.models.process import ProcessModel
from metaici.tuning.forms import Units, forms
from metaici.tuning.proposal import Proposal
from metaici.tuning.sections import number

# At most this many pairs of an output and an input are shown.
PAIRS = 9
ASSUMED = "These times assume that the log counts seconds, since its time column names no unit."


def shown_pairs(model: Model) -> list[tuple[int, int]]:
    """Return the (output, input) pairs to show: those nearest the diagonal."""
    return sorted(sorted(product(range(model.ny), range(model.nu)), key=lambda pair: abs(pair[0] - pair[1]))[:PAIRS])


def process_models(model: Model, proposal: Proposal | None = None) -> list[tuple[str, str, ProcessModel]]:
    """Return the output's name, the input's and their process model, for the `shown_pairs` that have one."""
    (outputs, inputs), found = channel_names(model), []
    for i, j in shown_pairs(model):
        with suppress(ValueError):
            known = proposal.processes.get((i, j)) if proposal else None
            found.append((outputs[i], inputs[j], known or model.process_model(output=i, input=j)))
    return found


def gain_remark(proposal: Proposal | None) -> str:
    """Return a warning that one gain does not describe the plant, or nothing if it does."""
    if proposal is None or (curve := proposal.gain_curve) is None or not curve.matters:
        return ""
    (y, *_), _ = channel_names(proposal.model)
    first, last = (f"{plain(curve.gains[0, i])} at {y} = {plain(curve.y[i])}" for i in (0, -1))
    return f"That gain holds only in the middle of the data. It changes from {first} to {last}."


def comparison(proposal: Proposal, units: Units) -> list[list[str]]:
    """Return a row of headings, and one for each gain and each figure, with a column for each controller."""
    time = units.time
    words = {"ki": f"ki, per {time}", "kd": f"kd, {time}", "kc": "Kc", "ti": f"Ti, {time}", "td": f"Td, {time}"}
    words |= {"band": "Proportional band, %", "derivative_filter": f"Derivative filter, {time}"}
    gains, rows = [forms(each, units) for each in proposal.controllers.values()], []
    for name in dict.fromkeys(name for own in gains for name in own):
        values: list[Any] = [own.get(name) for own in gains]
        if any(value is not None and np.any(value) and np.isfinite(value).all() for value in values):
            loop, _, own = name.rpartition(".")
            rows.append([f"{loop} {words.get(own, own)}".strip(), *(_cell(value, "none") for value in values)])
    scale = units.seconds
    figures = {
        "ms": ("Peak sensitivity, Ms", 1, "unstable"),
        "ms_posterior": ("Ms on 95% of the possible models", 1, "unstable"),
        "gain_margin": ("Gain margin", 1, "no limit"),
        "phase_margin": ("Phase margin, degrees", 1, "no limit"),
        "overshoot": ("Setpoint: overshoot, %", 1, ""),
        "settling_time": (f"Setpoint: settling to 5%, {time}", scale, "longer"),
        "travel": ("Setpoint: actuator travel", 1, ""),
        "load_peak": ("Load: largest error", 1, ""),
        "load_error": (f"Load: summed error, times {time}", scale, ""),
        "noise": ("Noise in the controller's output, rms", 1, ""),
    }
    for name, (label, unit, infinite) in figures.items():
        values = [getattr(each, name) / unit for each in proposal.performance.values()]
        if not np.isnan(values).all():
            rows.append(
                [label, *(_cell(np.round(value) if name == "overshoot" else value, infinite) for value in values)]
            )
    return [["", *proposal.controllers], *rows]


def _cell(value: Any, infinite: str) -> str:
    """Return a value as text, with these words for infinity."""
    return infinite if value is not None and np.isinf(value).all() else number(value)


def step_sizes(proposal: Proposal) -> str:
    """Return a sentence that gives the steps behind the figures of `comparison`."""
    scenarios = proposal.tuner.scenarios
    (outputs, inputs), i = channel_names(scenarios.model), scenarios.tracked[0]
    step, load = scenarios.setpoint[0, -1, i] - scenarios.setpoint[-1, -1, i], scenarios.loads[scenarios.changes, 0]
    return (
        f"These figures are of the model, for a step of {plain(step)} in the setpoint of {outputs[i]} and a load of "
        f"{plain(load)} on {inputs[0]}. Gains are in units of u per unit of y."
    )
