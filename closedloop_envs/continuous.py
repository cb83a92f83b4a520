"""A plant that is given by a differential equation, and sampled with a zero-order hold."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import partial

from closedloop_envs.arrays import Array, join, namespace
from closedloop_envs.checks import count, positive
from closedloop_envs.system import runge_kutta


@dataclass(frozen=True, eq=False)
class ContinuousPlant:
    """A `System` from the equation dx/dt = dynamics(x, u, **parameters), whose output is its first `ny` states.

    `dynamics` maps x (..., order) and u (..., nu) to (..., order). A step holds u for `dt` and integrates by
    RK4 in `substeps` equal parts. `rest(y0, **parameters)` gives the state at rest with output y0; without
    it the hidden states start at zero. The plant runs on NumPy and torch if these functions do.

    `pure` promises that `dynamics` depends on nothing but its arguments: no variable that changes and no random
    numbers. An env then unrolls it, and steps it several times faster.
    """

    dynamics: Callable[..., Array]
    _: KW_ONLY
    dt: float
    order: int
    ny: int
    parameters: Mapping[str, float] = field(default_factory=dict)
    substeps: int = 1
    rest: Callable[..., Array] | None = None
    pure: bool = False

    def __post_init__(self) -> None:
        positive("dt", self.dt)
        count("order", self.order, least=count("ny", self.ny))
        count("substeps", self.substeps)

    def init(self, y0: Array) -> Array:
        if self.rest is not None:
            return self.rest(y0, **self.parameters)
        zero = namespace(y0).zeros_like(y0[..., :1])
        return join(y0, *[zero] * (self.order - self.ny))

    def output(self, x: Array) -> Array:
        return x[..., : self.ny]

    def step(self, x: Array, v: Array) -> Array:
        f = partial(self.dynamics, **self.parameters)
        for _ in range(self.substeps):
            x = runge_kutta(f, x, v, self.dt / self.substeps)
        return x


def channels(x: Array) -> list[Array]:
    """Split x into its (..., 1) columns, which `join` puts together again."""
    return [x[..., i : i + 1] for i in range(x.shape[-1])]
