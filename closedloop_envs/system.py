"""The `System` and `Controller` interfaces on which everything else is built, and a Runge-Kutta step.

Both contracts are pure: the state is one (..., n) array that is passed in and out. Leading axes are a batch.
"""

from collections.abc import Callable
from typing import Protocol, runtime_checkable

from closedloop_envs.arrays import Array


@runtime_checkable
class System(Protocol):
    """The interface of a discrete-time dynamical system: x[k+1] = step(x[k], v[k]),  y[k] = output(x[k]).

    A true plant, a learned plant (v is u) and a learned loop (v is r) are all systems.
    `output` takes no input, so every system is strictly causal.
    """

    def init(self, y0: Array) -> Array:
        """Return the (..., n) state whose output is the (..., ny) y0. States that are not measured are at rest."""
        ...

    def output(self, x: Array) -> Array:
        """Return the (..., ny) output at the (..., n) state x."""
        ...

    def step(self, x: Array, v: Array) -> Array:
        """Return the next state, after the (..., nu) input v has been held for one sample."""
        ...


@runtime_checkable
class Controller(Protocol):
    """The interface of a feedback law: u[k] = clip(r[k] + C(setpoint, y)[k], limits), with C the negative feedback."""

    def init(self, y0: Array, setpoint0: Array, u0: Array | None = None) -> Array:
        """Return the (..., nc) state before the first sample, where nc may be 0. If it can, C starts at `u0`."""
        ...

    def step(self, xc: Array, y: Array, setpoint: Array, r: Array) -> tuple[Array, Array]:
        """Return the controller's next state and the (..., nu) input u that it applies now."""
        ...


# Explicit Runge-Kutta methods in which a stage uses only the one before it, as (node, weight) per stage.
TABLEAUS = {
    "euler": ((0.0, 1.0),),
    "rk4": ((0.0, 1 / 6), (0.5, 1 / 3), (0.5, 1 / 3), (1.0, 1 / 6)),
}


def runge_kutta(f: Callable[[Array, Array], Array], x: Array, u: Array, h: float, method: str = "rk4") -> Array:
    """Take one Runge-Kutta step of size h on dx/dt = f(x, u), with u held, and return the new state."""
    (_, weight), *later = TABLEAUS[method]
    k = f(x, u)
    slope = weight * k
    for node, weight in later:
        k = f(x + (h * node) * k, u)
        slope = slope + weight * k
    return x + h * slope
