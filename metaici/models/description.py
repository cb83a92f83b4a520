"""A model's equations as text, in the names and units of its data."""

from collections import Counter
from typing import cast

import numpy as np

from metaici.models.base import LearnedPlant
from metaici.models.transfer_functions import process_lines
from metaici.operators.equations import Equations
from metaici.operators.factors import channel, factors_of, is_unit, kind_of, parse, scales, sine_size, unit_weights
from metaici.operators.process.operator import Process
from metaici.operators.sparse import KINETIC, Sparse, SparsePlant, coefficient
from metaici.operators.state_space import StateSpace

Monomial = tuple[float, str]
"""A coefficient, and the text that it multiplies, which is empty for a constant."""


def channel_names(model: LearnedPlant) -> tuple[list[str], list[str]]:
    """Return the names of the outputs, and of the inputs with the disturbances last."""
    sizes = {"y": model.ny, "u": model.nu - model.disturbances, "disturbance": model.disturbances}
    y, u, extra = (model.names.get(role) or [f"{role}[{i}]" for i in range(size)] for role, size in sizes.items())
    return y, [*u, *extra]


def equations(model: LearnedPlant) -> str:
    """Return the model's equations as text, in the names and units of its data."""
    operator, (outputs, inputs) = model.operator, channel_names(model)
    if isinstance(operator, Process):
        return "\n".join(process_lines(model, outputs, inputs))
    if isinstance(operator, Sparse):
        lines = _SparseText(model, outputs, inputs).lines()
    elif isinstance(operator, StateSpace):
        lines = _state_space_lines(model, outputs, inputs)
    elif operator.has_named_parameters:
        function = getattr(operator.dynamics, "__name__", "dynamics") if isinstance(operator, Equations) else operator
        values = operator.values(model.weights.params)
        lines = [f"The equations are those of {function}, with:"]
        lines += [f"{name} = {', '.join(map(_number, np.ravel(v)))}" for name, v in values.items()]
    else:
        lines = [f"{operator} is a black box of {model.weights.theta.size} weights, with no equations to read."]
    delays = zip(inputs, operator.dead_times(model.nu).tolist(), strict=True)
    return "\n".join([*lines, *(f"{name} acts after a dead time of {n * model.dt:.4g}." for name, n in delays if n)])


def _number(value: float) -> str:
    return f"{value:.4g}"


def _sum(monomials: list[Monomial]) -> str:
    """Write a sum such as "2 x - 0.5 x y + 1"."""
    text = " ".join(f"{'-' if value < 0 else '+'} {_number(abs(value))} {term}".strip() for value, term in monomials)
    return "-" + text[2:] if text.startswith("-") else text[2:] or "0"


class _SparseText:
    """Takes each term of a `Sparse` plant from its scaled factors back to the user's units."""

    def __init__(self, model: LearnedPlant, outputs: list[str], inputs: list[str]) -> None:
        self.operator, self.params = cast(Sparse, model.operator), model.weights.params
        self.plant, self.units = (
            SparsePlant(self.operator, self.params, model.weights.constants),
            model.weights.constants,
        )
        self.outputs, self.inputs = outputs, inputs
        self.names = {f"y{i}": name for i, name in enumerate(outputs)} | {
            f"v{i}": f"{name}'" for i, name in enumerate(outputs)
        }
        self.names |= {f"u{i}": f"lagged_{name}" if self.operator.lag else name for i, name in enumerate(inputs)}
        waits = {name: int(name.partition("@")[2]) * model.dt for name in self.plant.waiting}
        self.names |= {name: f"{inputs[channel(name)]}(t - {wait:.4g})" for name, wait in waits.items()}
        self.names |= {f"h{j}": f"hidden[{j}]" for j in range(len(self.operator.hidden))}

    def lines(self) -> list[str]:
        operator, ny = self.operator, len(self.outputs)
        sides = [name + "'" * (1 + operator.rates) for name in self.outputs]
        sides += [f"hidden[{j}]'" for j in range(len(operator.hidden))]
        factors, lines = self.plant.equation_scales(), []
        if operator.kinetic:
            rates = 1 / (self.units["y_scale"] * self.plant.frequency)
            # Where the first input drives the first joint, its unit is the unit of force.
            drive = self.equation(0, 1 / self.units["y_scale"][0])
            energy = 1 / next((value for value, term in drive if term == self.names.get("u0")), rates[0] ** 2)
            first = 0.5 * energy * rates[0] ** 2, f"{self.names['v0']}^2"
            kinetic = [self.term((KINETIC, term), energy, rates) for term in operator.kinetic]
            lines.append(f"T = {_sum([first, *kinetic])}")
            sides[:ny] = [f"d/dt dT/d({name}') - dT/d({name})" for name in self.outputs]
            factors[:ny] = energy / self.units["y_scale"]
        lines += [f"{side} = {_sum(self.equation(i, factors[i]))}" for i, side in enumerate(sides)]
        for i, name in enumerate(self.inputs * operator.lag):
            lines.append(f"lagged_{name}' = ({name} - lagged_{name}) / {_number(1 / self.plant.lag_rate(i))}")
        return lines

    def equation(self, number: int, factor: float) -> list[Monomial]:
        fed = [
            (factor * self.plant.hidden_gain(number), f"hidden[{j}]")
            for j, fed in enumerate(self.operator.hidden)
            if fed == number
        ]
        return [self.term(term, factor) for term in self.operator.all_terms if term[0] == number] + fed

    def term(self, term: tuple[int, str], value: float, rates: np.ndarray | None = None) -> Monomial:
        """Return a term times `value`. In the kinetic energy, `rates` scales the rates."""
        value, texts = value * float(self.params[coefficient(term)]), []
        for factor in factors_of(term[1]):
            scale, text = self.factor(factor)
            value *= rates[int(factor[1:])] if rates is not None and factor[0] == "v" else scale
            texts.append(text)
        return value, " ".join(text + f"^{power}" * (power > 1) for text, power in Counter(texts).items())

    def factor(self, factor: str) -> Monomial:
        function, variables = parse(factor)
        name, (centre, size, _, _) = self.names[variables[0]], scales(variables[0], self.units)
        if is_unit(factor) and kind_of(factor) == "hill":
            power, bias = (float(self.params[key]) for key in unit_weights(factor))
            half = self.units["y_offset"][channel(variables[0])] * np.exp(-np.divide(bias, power))
            return 1.0, f"(1 / (1 + ({name} / {_number(half)})^{_number(power)}))"
        if is_unit(factor):
            *weights, bias = (float(self.params[key]) for key in unit_weights(factor))
            inner = [(w * scale, text) for w, (scale, text) in zip(weights, map(self.factor, variables), strict=True)]
            limits = ", -1, 1" * (kind_of(factor) == "clip")
            return 1.0, f"{kind_of(factor)}({_sum([*inner, (bias, '')])}{limits})"
        if function in ("sqrt", "inverse"):
            typical = self.units["y_offset"][int(variables[0][1:])]
            return (typical**-0.5, f"sqrt({name})") if function == "sqrt" else (typical, f"(1 / {name})")
        if function in ("sin", "cos"):
            return 1 / sine_size(size) if function == "sin" else 1.0, f"{function}({name})"
        centred = f"({name} {'-' if centre > 0 else '+'} {abs(centre):.6g})" if centre else name
        return 1 / size, f"|{centred}|" if function else centred


def _state_space_lines(model: LearnedPlant, outputs: list[str], inputs: list[str]) -> list[str]:
    """Write the linear part in full, and name the nonlinear parts, whose weights mean little one by one."""
    operator, params, units = cast(StateSpace, model.operator), model.weights.params, model.weights.constants
    hidden = len(params["A"]) - model.ny
    states = [*outputs, *(f"hidden[{j}]" for j in range(hidden))]
    scale = np.concatenate([units["y_scale"], np.ones(hidden), units["v_scale"]])
    offset = np.concatenate([units["y_offset"], np.zeros(hidden), units["v_offset"]])
    rows = scale[: len(states), None] * units["h"] / model.dt
    slopes = rows * np.hstack([params["A"], params["B"]]) / scale
    constants = rows[:, 0] * params["c"] - slopes @ offset
    parts = [*[f"a layer of {params['V'].shape[1]} tanh features"] * bool(params["V"].size), *(operator.terms or ())]
    lines = []
    for name, row, constant in zip(states, slopes, constants, strict=True):
        side = f"({name}[k+1] - {name}[k]) / {model.dt:.6g}" if operator.method == "euler" else f"{name}'"
        monomials = [*zip(row, [*states, *inputs], strict=True), (constant, "")]
        lines.append(f"{side} = {_sum([each for each in monomials if each[0]])}" + " + ..." * bool(parts))
    return lines + [f"The dots stand for the nonlinear parts: {', '.join(parts)}."] * bool(parts)
