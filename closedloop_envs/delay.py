"""Dead time at the input of any system."""

from collections.abc import Callable
from dataclasses import dataclass

from closedloop_envs.arrays import Array, join
from closedloop_envs.checks import count
from closedloop_envs.system import System


@dataclass(frozen=True, eq=False)
class Delayed:
    """x[k+1] = system.step(x[k], v[k - samples]).

    The state is the inner state followed by the last `samples` inputs, oldest first, `nu` numbers each.
    `init` fills that buffer with `rest_input(x)`, (..., nu), where x is the inner state.
    """

    system: System
    samples: int
    nu: int
    rest_input: Callable[[Array], Array]

    def __post_init__(self) -> None:
        count("samples", self.samples, least=0)
        count("nu", self.nu)

    @property
    def pure(self) -> bool:
        return getattr(self.system, "pure", False)

    def init(self, y0: Array) -> Array:
        inner = self.system.init(y0)
        return join(inner, *[self.rest_input(inner)] * self.samples)

    def output(self, x: Array) -> Array:
        return self.system.output(self._split(x)[0])

    def step(self, x: Array, v: Array) -> Array:
        inner, waiting = self._split(x)
        queue = join(waiting, v)
        return join(self.system.step(inner, queue[..., : self.nu]), queue[..., self.nu :])

    def _split(self, x: Array) -> tuple[Array, Array]:
        order = x.shape[-1] - self.samples * self.nu
        return x[..., :order], x[..., order:]
