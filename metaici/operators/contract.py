"""The contract of an operator."""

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
    """A parametric family of systems. It is configuration only: it holds no weights and no controller.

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

    def disturbed_states(self, ny: int) -> np.ndarray:
        """For `EmpiricalBayes`: the share of process noise with which each of the first states starts."""
        return np.ones(getattr(self, "order", ny))

    def fixed(self, params: Arrays, constants: Arrays) -> Arrays:
        """Masks of entries that belong to the structure, and that `Context` leaves as they start."""
        return {}

    def economise(self, params: Arrays, constants: Arrays) -> tuple[Arrays, Arrays]:
        """The start of `Context`, whose time grows with the square of the parameters. Some may become constants."""
        return params, constants

    def gauge(self, params: Arrays, constants: Arrays) -> Arrays:
        """Masks of entries that can be held still at no loss, because others can make up for them.

        No data limit such a trade, so a posterior must leave it out.
        """
        return {}

    def restraint(self, params: Arrays, constants: Arrays) -> tuple[float, Arrays]:
        """An error in standard deviations that `Context` adds to the data's, and its gradient unless it is zero."""
        return 0.0, {}

    def first_states(self, system: System, y0: np.ndarray) -> np.ndarray:
        """A first guess of the (N, n) states of the system without its dead time, from their outputs."""
        return system.init(y0)

    def dead_times(self, nu: int) -> np.ndarray:
        """How many samples late each input acts. A queue of past inputs then ends the state, as in `Delayed`."""
        return np.zeros(nu, int)

    @property
    def taps(self) -> int:
        """How many dead times each input has. `dead_times` lists them input by input."""
        return 1

    def normalised(self, params: Arrays) -> tuple["Operator", Arrays]:
        """Return the same plant with any whole samples of dead time moved from its parameters into the operator."""
        return self, params

    def with_dead_times(self, samples: np.ndarray) -> "Operator":
        """The same operator with other dead times, if it has any."""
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
        """The parameters without dry friction. A plant that sticks has no linearisation at rest that is of any use."""
        return params

    def certificate(self, params: Arrays, constants: Arrays) -> list[Claim]:
        """What the structure and these NumPy weights prove."""
        return []

    def compile(self, params: Arrays, constants: Arrays) -> System:
        """The same system as `build`, from and on NumPy arrays. It runs whatever the compiler cannot trace."""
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
    """The operator's `compile`, unless a subclass has changed `build` since that was written."""
    owner = next(kind for kind in type(operator).__mro__ if {"build", "compile"} & vars(kind).keys())
    return (owner if "compile" in vars(owner) else Operator).compile(operator, params, constants)  # type: ignore[attr-defined]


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
