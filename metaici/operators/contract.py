"""The interface that every model structure implements."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, TypeAlias

import numpy as np

from closedloop_envs.arrays import Array
from closedloop_envs.checks import count
from closedloop_envs.system import System
from metaici.data.alignment import Alignment
from metaici.data.episode import Episode
from metaici.systems.certificate import Claim

Arrays: TypeAlias = dict[str, Array]


class Operator(ABC):
    """The base class of model structures: a parametric family of systems. It holds settings, and no weights.

    Subclass it, write `setup` and `build`, and try the result with `metaici.check_operator`.
    """

    kind: ClassVar[Literal["plant", "loop"]] = "plant"
    """Whether the system's input is u (a plant) or r (a closed loop, from which the plant is rebuilt)."""

    adaptable: ClassVar[tuple[str, ...]] = ()
    """The parameters that `Context` may vary between plants. Empty is all of them."""

    widening: ClassVar[tuple[str, ...]] = ()
    """The parameters whose `belief` may widen if the data ask for it."""

    curved: ClassVar[bool] = False
    """Whether it bends so much in its parameters that `Context` cannot rely on a family's linearised covariance."""

    learners: ClassVar[tuple[str, ...]] = ("Context", "MAML")
    """The learners that can train it, the usual one first."""

    @abstractmethod
    def setup(self, tasks: list[list[Episode]], seed: int) -> tuple[Arrays, Arrays]:
        """Return the initial parameters and any constants, such as scales, as two dicts of NumPy arrays.

        `tasks` holds a list of episodes for each plant.
        """

    @abstractmethod
    def build(self, params: Arrays, constants: Arrays) -> System:
        """Return the `System` at these torch tensors, in the user's units. It must be pure and twice differentiable."""

    def penalty(self, params: Arrays, constants: Arrays, y: Array) -> Array:
        """Return a term that gradient learners add to their loss on the (..., ny) outputs y."""
        return 0.0

    def belief(self, params: Arrays, constants: Arrays) -> dict[str, tuple[Array, Array]]:
        """Return the prior mean and standard deviation of each parameter, which `Context` uses."""
        return {name: (p, 10 * max(1.0, np.abs(p).max(initial=0.0))) for name, p in params.items()}

    def state_spread(self, params: Arrays, constants: Arrays) -> Array:
        """Return the prior standard deviation, about zero, of each state at the start of a record."""
        return np.inf

    def disturbed_states(self, ny: int) -> np.ndarray:
        """Return the initial share of process noise on each of the first states, which `EmpiricalBayes` uses."""
        return np.ones(getattr(self, "order", ny))

    def fixed(self, params: Arrays, constants: Arrays) -> Arrays:
        """Return masks of the parameter entries that belong to the structure, and that `Context` must not change."""
        return {}

    def economise(self, params: Arrays, constants: Arrays) -> tuple[Arrays, Arrays]:
        """Return the parameters and constants from which `Context` starts. A large operator may fix some parameters."""
        return params, constants

    def gauge(self, params: Arrays, constants: Arrays) -> Arrays:
        """Return masks of the redundant parameter entries, which can be held fixed because others make up for them.

        No data limit such a trade, so a posterior must leave it out.
        """
        return {}

    def restraint(self, params: Arrays, constants: Arrays) -> tuple[float, Arrays]:
        """Return a penalty residual, in standard deviations, that `Context` adds to the data's, and its gradient."""
        return 0.0, {}

    def first_states(self, system: System, y0: np.ndarray) -> np.ndarray:
        """Return a first guess of the (N, n) states of the system without its dead time, from the (N, ny) outputs."""
        return system.init(y0)

    def dead_times(self, nu: int) -> np.ndarray:
        """Return each input's dead time in samples.

        The state then ends with a queue of past inputs, as in `Delayed`.
        """
        return np.zeros(nu, int)

    @property
    def taps(self) -> int:
        """How many dead times each input has. `dead_times` lists them input by input."""
        return 1

    def normalised(self, params: Arrays) -> tuple["Operator", Arrays]:
        """Return the same plant with any whole samples of dead time moved from its parameters into the operator."""
        return self, params

    def with_dead_times(self, samples: np.ndarray) -> "Operator":
        """Return the same operator with other dead times, if it has any."""
        return self

    @property
    def searches_dead_times(self) -> bool:
        """Whether the dead times are left to the learner, which then tries them through `with_dead_times`."""
        return False

    @property
    def has_named_parameters(self) -> bool:
        """Whether the parameters mean something to the user. The built-in black boxes' weights do not."""
        return not type(self).__module__.startswith("metaici.")

    def values(self, params: Arrays) -> Arrays:
        """Return the parameters as the user reads them. Each must depend on its own entry alone, and monotonically."""
        return params

    @property
    def alignment(self) -> Alignment:
        """How the rows of a log line up with the system's clock."""
        return Alignment()

    @property
    def linear(self) -> bool:
        """Whether the system is known to be affine, so that one linearisation serves everywhere."""
        return False

    def sliding(self, params: Arrays) -> Arrays:
        """Return the parameters without dry friction, since a plant that sticks has no useful linearisation."""
        return params

    def certificate(self, params: Arrays, constants: Arrays) -> list[Claim]:
        """Return the stability claims that this structure proves at these NumPy weights."""
        return []

    def compile(self, params: Arrays, constants: Arrays) -> System:
        """Return the same system as `build`, on NumPy arrays. It is used wherever the compiler cannot trace `build`."""
        return _OnNumPy(self, params, constants)


def shared_dead_time(delay: Any) -> int | tuple[int, ...] | None:
    """Check a `delay` setting, and return it as one number if all the inputs share it."""
    if delay is None:
        return None
    given = delay if isinstance(delay, tuple | list | np.ndarray) else [delay]
    samples = tuple(count("delay", each, least=0) for each in given)
    return max(samples, default=0) if len(set(samples)) < 2 else samples


def each_dead_time(delay: int | tuple[int, ...] | None, nu: int) -> np.ndarray:
    """Return the dead time of each input from a `delay` setting."""
    if isinstance(delay, tuple) and len(delay) != nu:
        raise ValueError(f"delay must be a number, or one for each of {nu} inputs; got {delay}.")
    return np.full(nu, delay or 0)


def on_numpy(operator: Operator, params: Arrays, constants: Arrays) -> System:
    """Return the operator's system on NumPy arrays, by its `compile` unless a subclass has since changed `build`."""
    owner = next(kind for kind in type(operator).__mro__ if {"build", "compile"} & vars(kind).keys())
    return (owner if "compile" in vars(owner) else Operator).compile(operator, params, constants)  # type: ignore[attr-defined]


def tensors(arrays: Arrays, device: str = "cpu") -> Arrays:
    """Return torch copies of NumPy arrays."""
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
