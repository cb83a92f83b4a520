"""Dead time at the inputs of any system."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from closedloop_envs.arrays import Array, join
from closedloop_envs.checks import count
from closedloop_envs.system import System


@dataclass(frozen=True, eq=False)
class Delayed:
    """x[k+1] = system.step(x[k], v[k - samples]), where `samples` is one number, or one for each input.

    The state is the inner state followed by a queue of the last max(samples) inputs, oldest first, `nu` numbers
    each. `init` fills it with `rest_input(x)`, (..., nu), where x is the inner state.
    """

    system: System
    samples: int | tuple[int, ...]
    nu: int
    rest_input: Callable[[Array], Array]

    def __post_init__(self) -> None:
        if count("nu", self.nu) != len(self.dead_times):
            raise ValueError(f"samples must be a number, or one for each of {self.nu} inputs; got {self.samples!r}.")

    @cached_property
    def dead_times(self) -> tuple[int, ...]:
        """That of each input, in samples."""
        given = self.samples if isinstance(self.samples, tuple) else (self.samples,) * self.nu
        return tuple(count("samples", samples, least=0) for samples in given)

    @property
    def pure(self) -> bool:
        """Whether the inner system is, as in `ContinuousPlant`."""
        return getattr(self.system, "pure", False)

    def init(self, y0: Array) -> Array:
        inner = self.system.init(y0)
        return join(inner, *[self.rest_input(inner)] * max(self.dead_times))

    def output(self, x: Array) -> Array:
        return self.system.output(self.split(x)[0])

    def step(self, x: Array, v: Array) -> Array:
        inner, waiting = self.split(x)
        queue, longest = join(waiting, v), max(self.dead_times)
        acting = [(longest - samples) * self.nu + i for i, samples in enumerate(self.dead_times)]
        return join(self.system.step(inner, queue[..., acting]), queue[..., self.nu :])

    def split(self, x: Array) -> tuple[Array, Array]:
        """The inner state, and the queue."""
        order = x.shape[-1] - max(self.dead_times) * self.nu
        return x[..., :order], x[..., order:]
