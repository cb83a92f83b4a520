"""Dead time at the inputs of any system."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

from closedloop_envs.arrays import Array, join
from closedloop_envs.checks import count
from closedloop_envs.system import System

DeadTimes: TypeAlias = int | tuple[int | tuple[int, ...], ...]
"""In samples: one for all the inputs, or an entry for each input, which is one dead time or a tuple of them."""


@dataclass(frozen=True, eq=False)
class Delayed:
    """A `System` with dead time at its inputs: x[k+1] = system.step(x[k], v[k - samples]).

    `samples` is one number of samples for all the inputs, or has an entry for each input.

    An entry may be a tuple of dead times, and the system then gets a channel for each of them. With ((1, 7), 3)
    it gets three: the first input 1 sample late, the first input 7 samples late, and the second 3 samples late.

    The state is the inner state followed by a queue of the last max(samples) inputs, oldest first, `nu` numbers
    each. `init` fills it with `rest_input(x)`, (..., nu), where x is the inner state. `dead_times` lists those of
    the inner system's channels.
    """

    system: System
    samples: DeadTimes
    nu: int
    rest_input: Callable[[Array], Array]
    dead_times: tuple[int, ...] = field(init=False, repr=False)
    _inputs: list[int] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        entries = self.samples if isinstance(self.samples, tuple | list) else (self.samples,) * count("nu", self.nu)
        listed = [entry if isinstance(entry, tuple | list) else (entry,) for entry in entries]
        if len(listed) != self.nu or not all(listed):
            raise ValueError(f"samples must be a number, or one for each of {self.nu} inputs; got {self.samples!r}.")
        object.__setattr__(self, "dead_times", tuple(count("samples", n, least=0) for entry in listed for n in entry))
        object.__setattr__(self, "_inputs", [i for i, entry in enumerate(listed) for _ in entry])

    @cached_property
    def taps(self) -> list[int]:
        """Where each of the inner system's channels lies in the queue, once the newest input is appended to it."""
        longest = max(self.dead_times)
        return [(longest - samples) * self.nu + i for i, samples in zip(self._inputs, self.dead_times, strict=True)]

    @property
    def queue_length(self) -> int:
        """The number of entries at the end of the state that hold delayed inputs."""
        return max(self.dead_times) * self.nu

    @property
    def pure(self) -> bool:
        """Whether the inner system promises to depend on nothing but its arguments."""
        return getattr(self.system, "pure", False)

    def init(self, y0: Array) -> Array:
        inner = self.system.init(y0)
        return join(inner, *[self.rest_input(inner)] * max(self.dead_times))

    def output(self, x: Array) -> Array:
        return self.system.output(self.split(x)[0])

    def step(self, x: Array, v: Array) -> Array:
        inner, waiting = self.split(x)
        queue = join(waiting, v)
        return join(self.system.step(inner, queue[..., self.taps]), queue[..., self.nu :])

    def split(self, x: Array) -> tuple[Array, Array]:
        """Split a state, and return the inner system's state and the queue of delayed inputs."""
        order = x.shape[-1] - self.queue_length
        return x[..., :order], x[..., order:]


def undelayed(plant: System) -> System:
    """Return the system behind the dead time of a `Delayed` plant, and any other plant as it is."""
    return plant.system if type(plant) is Delayed else plant
