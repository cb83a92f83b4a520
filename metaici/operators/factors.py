"""The factors of which the terms of a `Sparse` plant are products, and the notation for both.

A variable is an output "y0", its rate "v0", a hidden state "h0", an input "u0", or that input some samples earlier,
"u0@3". A factor is a variable, a function of one such as "sin(y0)", or a unit. A term is "1" or a product such as
"sin(y0)*u1".

A unit is a curve with fitted weights w and b. Its number tells units of the same kind and variables apart.

    tanh2(y0,u0) = tanh(w0 y0 + w1 u0 + b)    a saturation, a step or a bend
    clip0(h0)    = clip(w h0 + b, -1, 1)       a hard saturation; taken from h0, a dead zone
    hill0(y0)    = 1 / (1 + exp(b) y0^w)      Hill's law; times y0, with w = 1, that of Monod or of Michaelis and Menten
"""

import re
from collections.abc import Mapping
from functools import cache, reduce
from operator import mul

import numpy as np

from closedloop_envs.arrays import Array, namespace
from metaici.operators.contract import Arrays

FUNCTIONS = ("sin", "cos", "abs", "sqrt", "inverse")
# Where the first tanh units of one variable start, as (weight, bias): a step, a saturation, and a bend to either side.
UNIT_STARTS = ((15.0, 0.0), (1.0, 0.0), (1.5, -1.5), (1.5, 1.5))
# Where the other kinds of unit start. A Hill unit has a power of 2, and half its height at the output's mean.
OTHER_STARTS = {"clip": (1.0, 0.0), "hill": (2.0, 0.0)}
# A signal is centred on its mean if that lies this many standard deviations from zero.
FAR_FROM_ZERO = 10

_VARIABLE = r"(?:u\d+@[1-9]\d*|[yvuh]\d+)"
_FACTOR = re.compile(
    rf"({_VARIABLE})|({'|'.join(FUNCTIONS)}|clip\d+)\(({_VARIABLE})\)|(hill\d+)\((y\d+)\)"
    rf"|(tanh\d+)\(({_VARIABLE}(?:,{_VARIABLE})*)\)"
)


@cache
def parse(factor: str) -> tuple[str, tuple[str, ...]]:
    """Return a factor's function, which is "" for a plain variable, and its variables."""
    if not (match := _FACTOR.fullmatch(factor)):
        raise ValueError(
            f"A factor must be a variable such as 'y0', one of {FUNCTIONS} of it, or a numbered unit such as "
            f"'tanh0(v0)', 'clip0(u0)' or 'hill0(y0)'; got {factor!r}."
        )
    *function, variables = filter(None, match.groups())
    return "".join(function), tuple(variables.split(","))


def channel(variable: str) -> int:
    """Return the number of a variable among those of its kind."""
    return int(variable[1:].partition("@")[0])


def factors_of(term: str) -> list[str]:
    """Split a term into its factors. "1" has none."""
    return [] if term == "1" else term.split("*")


def product(*factors: str) -> str:
    """Write a product of factors in its one canonical order."""
    return "*".join(sorted(factors)) or "1"


def is_unit(factor: str) -> bool:
    """Say whether a factor is a unit, which has weights of its own."""
    return factor.startswith(("tanh", *OTHER_STARTS))


def kind_of(unit: str) -> str:
    """Return a unit's function without its number: "tanh", "clip" or "hill"."""
    return parse(unit)[0].rstrip("0123456789")


@cache
def unit_weights(unit: str) -> dict[str, float]:
    """Return the names of a unit's weights and bias, with their first values. A tanh unit's number picks those."""
    function, variables = parse(unit)
    if kind_of(unit) in OTHER_STARTS:
        values = np.array(OTHER_STARTS[kind_of(unit)])
    elif (number := int(function[4:])) < len(UNIT_STARTS) and len(variables) == 1:
        values = np.array(UNIT_STARTS[number])
    else:
        values = np.random.default_rng(number).normal(size=len(variables) + 1)
        values[:-1] /= np.linalg.norm(values[:-1])
    return {f"{unit}:{name}": value for name, value in zip((*variables, "1"), values.tolist(), strict=True)}


def scales(variable: str, constants: Arrays) -> Array:
    """Return a variable's centre and size, and the limits at which products stop following it."""
    return (0.0, 1.0, -20.0, 20.0) if variable[0] == "h" else constants[f"{variable[0]}_factors"][:, channel(variable)]


def factor_scales(rows: np.ndarray) -> np.ndarray:
    """Return the (4, channels) `scales` for these (rows, channels) data.

    Physical laws have few terms about zero, so that is the centre unless the data lie far from it.
    """
    (low, high), mean = (rows.min(axis=0), rows.max(axis=0)), rows.mean(axis=0)
    centre = np.where(np.abs(mean) > FAR_FROM_ZERO * rows.std(axis=0), mean, 0.0)
    size = np.sqrt(np.mean((rows - centre) ** 2, axis=0))
    reach = np.maximum(high - low, size)
    return np.array([centre, np.where(size > 0, size, 1.0), low - reach, high + reach])


class Terms:
    """The values of terms at some values of the variables, which are (..., 1) columns in the user's units.

    Each factor is scaled to about unit size. High powers run away outside the data, so a variable is clipped at its
    limits in every term but its own linear one.
    """

    def __init__(self, variables: Mapping[str, Array], params: Mapping[str, Array], constants: Arrays) -> None:
        self.variables, self.params, self.constants = variables, params, constants
        self._factors: dict[str, Array] = {}

    def __getitem__(self, term: str) -> Array:
        if term in self.variables:
            centre, size, _, _ = scales(term, self.constants)
            return (self.variables[term] - centre) * (1 / size)
        return reduce(mul, map(self.factor, factors_of(term))) if term != "1" else 1.0

    def factor(self, factor: str) -> Array:
        """Return one factor of a product."""
        if factor not in self._factors:
            self._factors[factor] = self._compute(factor)
        return self._factors[factor]

    def _compute(self, factor: str) -> Array:
        function, names = parse(factor)
        value, (centre, size, low, high) = self.variables[names[0]], scales(names[0], self.constants)
        xp = namespace(value)
        if not function:
            return (value.clip(low, high) - centre) * (1 / size)
        if is_unit(factor):
            return self._unit(factor)
        if function == "abs":
            return abs(self.factor(names[0]))
        if function in ("sin", "cos"):
            return xp.sin(value) * (1 / sine_size(size)) if function == "sin" else xp.cos(value)
        typical, least = self.constants["y_offset"][int(names[0][1:])], self.constants["y_least"][int(names[0][1:])]
        if function == "sqrt":
            return xp.sqrt((value * (1 / typical)).clip(1e-9, high / typical))
        return typical / value.clip(least / 2, high)

    def _unit(self, unit: str) -> Array:
        *weights, bias = (self.params.get(name, first) for name, first in unit_weights(unit).items())
        names, xp = parse(unit)[1], namespace(self.variables[parse(unit)[1][0]])
        if kind_of(unit) == "hill":
            # Written with tanh, neither the value nor its slopes can overflow.
            share = self.variables[names[0]] * (1 / self.constants["y_offset"][channel(names[0])])
            return 0.5 - 0.5 * xp.tanh(0.5 * (weights[0] * xp.log(share.clip(1e-6)) + bias))
        total = sum((weight * self[name] for weight, name in zip(weights, names, strict=True)), bias)
        return total.clip(-1.0, 1.0) if kind_of(unit) == "clip" else xp.tanh(total)


def sine_size(size: Array) -> Array:
    """Return about the size of the sine of an angle of this size."""
    return size / (1 + size * size) ** 0.5
