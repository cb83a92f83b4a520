"""The paths and valves of a `Process` model, in the names and units of its data."""

import numpy as np

from metaici.models.base import LearnedPlant
from metaici.operators.process.actuator import Valve
from metaici.operators.process.operator import PathForm, Process
from metaici.operators.process.shapes import SHAPES
from metaici.operators.weights import Weights


def valves(weights: Weights) -> dict[int, Valve]:
    """Return the valve of each input that sticks or has play, in that input's units."""
    paths = (weights.operator.paths or ()) if isinstance(weights.operator, Process) else ()
    found: dict[int, Valve] = {}
    for path in (path for path in paths if path.has_valve):
        (band, slip, slides), scale = weights.params[path.key("valve")], weights.constants["v_scale"][path.input]
        found.setdefault(path.input, Valve(float(band * scale), float(slip * scale), bool(slides)))
    return found


def process_lines(model: LearnedPlant, outputs: list[str], inputs: list[str]) -> list[str]:
    """Write each output as a sum of transfer functions, followed by any static curves and valves."""
    assert isinstance(model.operator, Process)
    paths, units, lines = model.operator.paths or (), model.weights.constants, []
    for i, output in enumerate(outputs):
        own = [path for path in paths if path.output == i]
        signals = [f"curve({inputs[path.input]})" if path.degree > 1 else inputs[path.input] for path in own]
        terms = [f"{_transfer_function(model, path)} {signal}" for path, signal in zip(own, signals, strict=True)]
        lines.append(f"{output} = " + " + ".join(terms).replace("+ -", "- "))
    for path in (path for path in paths if path.degree > 1):
        gains, centre = model.weights.params[path.key("gain")], units["v_offset"][path.input]
        powers = (gains / gains[0] / units["v_scale"][path.input] ** np.arange(path.degree))[1:]
        text = "".join(f" {'-' if c < 0 else '+'} {abs(c):.4g} d^{k}" for k, c in enumerate(powers, 2))
        centred = f"{inputs[path.input]} {'+' if centre < 0 else '-'} {abs(centre):.6g}"
        lines.append(f"On {outputs[path.output]}, curve = d{text}, where d = {centred}.")
    lines.append("Signals are changes from an operating point, and s is per second.")
    return lines + [f"{inputs[channel]}: {valve}" for channel, valve in valves(model.weights).items()]


def _transfer_function(model: LearnedPlant, path: PathForm) -> str:
    """Write a path such as "1.5 exp(-10 s) / ((80 s + 1) (12 s + 1))"."""
    params, units, dt, shape = model.weights.params, model.weights.constants, model.dt, SHAPES[path.shape]
    values = {name: float(value) for name, value in path.values(params).items()}
    rate, second = values.get("rate", 0.0), abs(values.get("second", 0.0))
    gain = params[path.key("gain")][0] * units["y_scale"][path.output] / units["v_scale"][path.input] / (rate or dt)
    if shape.equal_lags > 1:
        factors = [f"{_lag(dt / rate / shape.equal_lags)}^{shape.equal_lags}"]
    elif 4 * rate * second > 1:
        factors = [f"({second / rate * dt**2:.4g} s^2 + {dt / rate:.4g} s + 1)"]
    else:
        root = (1 + np.sqrt(1 - 4 * rate * second)) / 2
        factors = [_lag(dt * root / rate) if rate else "s", *[_lag(dt * second / root)] * bool(second)]
    factors += [_lag(dt * abs(values["third"]))] if "third" in values else []
    zero = f" {_lag(dt * values['lead'])}" if "lead" in values else ""
    delay = max(path.delay + float(params[path.key("late")]), 0.0) * dt
    denominator = factors[0] if len(factors) == 1 else f"({' '.join(factors)})"
    return f"{gain:.4g}{zero}{f' exp(-{delay:.4g} s)' * (delay > 0.005 * dt)} / {denominator}"


def _lag(time: float) -> str:
    return f"({time:.4g} s + 1)"
