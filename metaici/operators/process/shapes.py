"""The dynamics from one input to one output: a few lags or an integrator, and perhaps a zero.

    y = (lead s + 1) / ((second s^2 + s + rate) (third s + 1)) w,    with time in samples.

`rate` is 1 over the sum of the lags, and 0 for an integrator. `second` is about the shorter of two lags. This form
passes smoothly from two lags to a swinging pair and to an integrator, where time constants would not be real.
"""

from collections.abc import Mapping
from typing import NamedTuple

from closedloop_envs.arrays import Array, namespace


class Shape(NamedTuple):
    """Which parameters a transfer function has. `second` and `third` are kept as logarithms, so they stay positive.

    equal_lags: if above 1, the denominator is rate (s / (n rate) + 1)^n instead, with n equal lags.
    """

    parameters: tuple[str, ...]
    equal_lags: int = 1

    @property
    def integrates(self) -> bool:
        """Whether a constant input makes the output ramp."""
        return "rate" not in self.parameters

    @property
    def leading_lags(self) -> int:
        """The number of first-order lags ahead of the last section."""
        return self.equal_lags - 1 + ("log_third" in self.parameters)

    @property
    def order(self) -> int:
        """The number of states: the leading lags, then the slope of a second-order section, and last its level."""
        return self.leading_lags + ("log_second" in self.parameters) + 1


SHAPES = {
    "lag": Shape(("rate",)),
    "two lags": Shape(("rate", "log_second")),
    "two lags and a zero": Shape(("rate", "log_second", "lead")),
    "three lags": Shape(("rate", "log_second", "log_third")),
    "three equal lags": Shape(("rate",), 3),
    "four equal lags": Shape(("rate",), 4),
    "integrator": Shape(()),
    "integrator and lag": Shape(("log_second",)),
    "integrator, lag and zero": Shape(("log_second", "lead")),
}


def next_states(shape: Shape, values: Mapping[str, Array], states: list[Array], w: Array) -> list[Array]:
    """Return the states one sample later, by the trapezoidal rule under the held input w."""
    rate, n, moved = values.get("rate", 0.0), shape.equal_lags, []
    for state in states[: shape.leading_lags]:
        speed = n * rate if n > 1 else _exp(-values["log_third"])
        moved.append(state + (w - state) * speed / (1 + speed / 2))
        w = (state + moved[-1]) / 2
    level = states[-1]
    if "log_second" not in shape.parameters:
        return [*moved, level + n * (w - rate * level) / (1 + n * rate / 2)]
    second, slope = _exp(values["log_second"]), states[-2]
    mean_slope = (2 * second * slope + w - rate * level) / (2 * second + 1 + rate / 2)
    return [*moved, 2 * mean_slope - slope, level + mean_slope]


def output_of(shape: Shape, values: Mapping[str, Array], states: list[Array]) -> Array:
    """Return y for these states."""
    return states[-1] + values["lead"] * states[-2] if "lead" in shape.parameters else states[-1]


def _exp(value: Array) -> Array:
    return namespace(value).exp(value)
