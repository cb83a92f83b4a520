"""The contract of an operator, and an operator with its weights."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Literal, TypeAlias

import numpy as np

from closedloop_envs.arrays import Array
from closedloop_envs.system import System
from metaici.data.episode import Episode
from metaici.systems.certificate import Claim

Arrays: TypeAlias = dict[str, Array]


class Operator(ABC):
    """A parametric family of systems. It is configuration only: it holds no weights and no controller.

    Subclass it, write `setup` and `build`, and try the result with `metaici.check_operator`.
    """

    kind: ClassVar[Literal["plant", "loop"]] = "plant"
    """Whether the system's input is u (a plant) or r (a closed loop, from which the plant is rebuilt)."""

    adaptable: ClassVar[tuple[str, ...]] = ()
    """The parameters that `Context` may vary between plants. Empty is all of them."""

    widening: ClassVar[tuple[str, ...]] = ()
    """The parameters whose `belief` may widen if the data ask for it."""

    learners: ClassVar[tuple[str, ...]] = ("Context", "MAML")
    """The learners that can train it, the usual one first."""

    @abstractmethod
    def setup(self, tasks: list[list[Episode]], seed: int) -> tuple[Arrays, Arrays]:
        """The first parameters, and the constants (scales, a basis), as NumPy arrays."""

    @abstractmethod
    def build(self, params: Arrays, constants: Arrays) -> System:
        """The system, in the user's units, from torch tensors. Pure, and twice differentiable in `params`."""

    def penalty(self, params: Arrays, constants: Arrays, y: Array) -> Array:
        """A term that gradient learners add to their loss on the (..., ny) outputs y."""
        return 0.0

    def belief(self, params: Arrays, constants: Arrays) -> dict[str, tuple[Array, Array]]:
        """The mean and standard deviation of each parameter before any data, for `Context`."""
        return {name: (p, 10 * max(1.0, np.abs(p).max(initial=0.0))) for name, p in params.items()}

    def state_spread(self, params: Arrays, constants: Arrays) -> Array:
        """The standard deviation about zero of each state at the start of a record, before any data."""
        return np.inf

    def fixed(self, params: Arrays, constants: Arrays) -> Arrays:
        """Masks of entries that belong to the structure, and that `Context` leaves as they start."""
        return {}

    def gauge(self, params: Arrays, constants: Arrays) -> Arrays:
        """Masks of entries that can be held still at no loss, because others can make up for them.

        No data limit such a trade, so a posterior must leave it out.
        """
        return {}

    def restraint(self, params: Arrays, constants: Arrays) -> tuple[float, Arrays]:
        """An error in standard deviations that `Context` adds to the data's, and its gradient unless it is zero."""
        return 0.0, {}

    def dead_time(self) -> int:
        """How many past inputs end the system's state. The log supplies those, so they are not estimated."""
        return 0

    def certificate(self, params: Arrays, constants: Arrays) -> list[Claim]:
        """What the structure and these NumPy weights prove."""
        return []

    def compile(self, params: Arrays, constants: Arrays) -> System:
        """The same system as `build`, from and on NumPy arrays. Override it with something faster."""
        return _OnNumPy(self, params, constants)


def tensors(arrays: Arrays, device: str = "cpu") -> Arrays:
    """Torch copies of NumPy arrays."""
    import torch

    return {name: torch.tensor(np.array(value), device=device) for name, value in arrays.items()}


@dataclass(frozen=True)
class _OnNumPy:
    operator: Operator
    params: Arrays
    constants: Arrays

    @cached_property
    def _system(self) -> System:
        return self.operator.build(tensors(self.params), tensors(self.constants))

    def __reduce__(self) -> tuple[Any, ...]:
        # A built system may hold closures, which do not pickle.
        return _OnNumPy, (self.operator, self.params, self.constants)

    def _call(self, method: str, *arrays: np.ndarray) -> np.ndarray:
        import torch

        inputs = (torch.from_numpy(np.array(a, dtype=float)) for a in arrays)
        return getattr(self._system, method)(*inputs).detach().numpy()

    def init(self, y0: np.ndarray) -> np.ndarray:
        return self._call("init", y0)

    def output(self, x: np.ndarray) -> np.ndarray:
        return self._call("output", x)

    def step(self, x: np.ndarray, v: np.ndarray) -> np.ndarray:
        return self._call("step", x, v)


@dataclass(frozen=True, eq=False)
class Weights:
    """An operator with NumPy values for its parameters and constants, and whatever its learner keeps."""

    operator: Operator
    params: Arrays
    constants: Arrays
    learned: Arrays = field(default_factory=dict)

    @classmethod
    def first(cls, operator: Operator, tasks: list[list[Episode]], seed: int) -> "Weights":
        """The operator's starting point for these data."""
        params, constants = operator.setup(tasks, seed)
        params = {name: np.array(value, dtype=float) for name, value in params.items()}
        return cls(operator, params, {name: np.array(value) for name, value in constants.items()})

    @cached_property
    def system(self) -> System:
        """The system, on NumPy arrays."""
        return self.operator.compile(self.params, self.constants)

    @cached_property
    def theta(self) -> np.ndarray:
        """All the parameters as one vector."""
        return self.flatten(self.params)

    def flatten(self, values: Arrays) -> np.ndarray:
        """One value for each parameter, broadcast to its shape, as a vector in the order of their names."""
        return np.concatenate([np.full(shape, values[name]) for name, _, shape in self._layout], axis=None)

    def unflatten(self, theta: Array) -> Arrays:
        """The inverse of `flatten`, for NumPy or torch."""
        return {name: theta[part].reshape(shape) for name, part, shape in self._layout}

    @cached_property
    def _layout(self) -> list[tuple[str, slice, tuple[int, ...]]]:
        layout, start = [], 0
        for name, p in sorted(self.params.items()):
            layout.append((name, slice(start, start := start + p.size), p.shape))
        return layout

    @cached_property
    def start_precision(self) -> Array:
        """1 / the operator's `state_spread` squared."""
        return self.operator.state_spread(self.params, self.constants) ** -2.0

    def at(self, theta: np.ndarray) -> "Weights":
        """These weights with another parameter vector."""
        moved = Weights(self.operator, self.unflatten(theta), self.constants, self.learned)
        moved.__dict__.update(theta=theta, _layout=self._layout, start_precision=self.start_precision)
        return moved

    @cached_property
    def adaptable(self) -> np.ndarray:
        """The operator's `adaptable`, less what it has `fixed`, as a mask over `theta`."""
        names = self.operator.adaptable or tuple(self.params)
        return self.flatten({name: name in names for name in self.params}) & ~self.fixed

    @cached_property
    def fixed(self) -> np.ndarray:
        """The operator's `fixed`, as a mask over `theta`."""
        return self.flatten(dict.fromkeys(self.params, False) | self.operator.fixed(self.params, self.constants))

    @cached_property
    def restraint(self) -> tuple[float, np.ndarray | None]:
        """The operator's `restraint`, with its gradient in `theta`."""
        error, slopes = self.operator.restraint(self.params, self.constants)
        return error, self.flatten(dict.fromkeys(self.params, 0.0) | slopes) if error else None

    @cached_property
    def gauge(self) -> np.ndarray:
        """The operator's `gauge`, as a mask over `theta`."""
        return self.flatten(dict.fromkeys(self.params, False) | self.operator.gauge(self.params, self.constants))
