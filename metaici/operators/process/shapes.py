"""The dynamics from one input to one output: a few lags or an integrator, and perhaps a zero.

    y = (lead s + 1) / ((second s^2 + s + rate) (third s + 1)) w,    with time in samples.

`rate` is 1 over the sum of the lags, and 0 for an integrator. `second` is about the shorter of two lags. This form
passes smoothly from two lags to a swinging pair and to an integrator, where time constants would not be real.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import scipy.linalg

from closedloop_envs.arrays import Array

# The trapezoidal rule rings on a lag of less than half a sample.
SHORTEST_LAG = 0.5


class Shape(NamedTuple):
    """Which parameters a transfer function has. The signs of `second` and `third` are ignored.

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
        return self.equal_lags - 1 + ("third" in self.parameters)

    @property
    def order(self) -> int:
        """The number of states: the leading lags, then the slope of a second-order section, and last its level."""
        return self.leading_lags + ("second" in self.parameters) + 1


SHAPES = {
    "lag": Shape(("rate",)),
    "two lags": Shape(("rate", "second")),
    "two lags and a zero": Shape(("rate", "second", "lead")),
    "three lags": Shape(("rate", "second", "third")),
    "three lags and a zero": Shape(("rate", "second", "third", "lead")),
    "three equal lags": Shape(("rate",), 3),
    "four equal lags": Shape(("rate",), 4),
    "integrator": Shape(()),
    "integrator and lag": Shape(("second",)),
    "integrator, lag and zero": Shape(("second", "lead")),
}


def next_states(shape: Shape, values: Mapping[str, Array], states: list[Array], w: Array) -> list[Array]:
    """Return the states one sample later, by the trapezoidal rule under the held input w."""
    rate, n, moved = values.get("rate", 0.0), shape.equal_lags, []
    for state in states[: shape.leading_lags]:
        share = n * rate / (1 + n * rate / 2) if n > 1 else 1 / (abs(values["third"]) + 0.5)
        moved.append(state + share * (w - state))
        w = (state + moved[-1]) / 2
    level = states[-1]
    if "second" not in shape.parameters:
        return [*moved, level + n * (w - rate * level) / (1 + n * rate / 2)]
    second, slope = abs(values["second"]), states[-2]
    mean_slope = (2 * second * slope + w - rate * level) / (2 * second + 1 + rate / 2)
    return [*moved, 2 * mean_slope - slope, level + mean_slope]


def output_of(shape: Shape, values: Mapping[str, Array], states: list[Array]) -> Array:
    """Return y for these states."""
    return states[-1] + values["lead"] * states[-2] if "lead" in shape.parameters else states[-1]


def matrices_of(shape: Shape, values: Mapping[str, Array]) -> tuple[np.ndarray, ...]:
    """Return f, g and h of x+ = f x + g w,  y = h x. The step is linear, so each unit vector gives a column."""
    *states, w = np.eye(shape.order + 1)
    step = np.array(next_states(shape, values, states, w))
    return step[:, :-1].copy(), step[:, -1].copy(), output_of(shape, values, states)[:-1].copy()


def peak_gain(shape: Shape, values: Mapping[str, Array]) -> float:
    """Return a bound on the ratio of the largest |y| to the largest |w|. It is infinite unless the shape is stable.

    That ratio is the sum of |h_k| over the impulse response. For any r between the spectral radius squared and 1, the
    Cauchy-Schwarz inequality bounds the sum by the root of sum(h_k^2 / r^k) / (1 - r). For one lag the bound is exact.
    """
    f, g, h = matrices_of(shape, values)
    if not (radius := np.abs(np.linalg.eigvals(f)).max()) < 1 - 1e-9:
        return np.inf
    r = max(radius, 0.01)
    return float(np.sqrt(h @ scipy.linalg.solve_discrete_lyapunov(f / np.sqrt(r), np.outer(g, g)) @ h / (1 - r)))
