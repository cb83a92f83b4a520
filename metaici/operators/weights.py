"""An operator with values for its weights, and the systems that they make."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypedDict

import numpy as np

from closedloop_envs.arrays import Array
from closedloop_envs.delay import Delayed
from closedloop_envs.system import System
from closedloop_envs.tracing import Symbols
from metaici.data.episode import Episode
from metaici.operators.contract import Arrays, Operator, on_numpy, tensors
from metaici.systems.compiled import Compiled, Equations
from metaici.systems.disturbance import NoiseModel
from metaici.systems.loops import OwnKernel, split_delay

Layout = list[tuple[str, slice, tuple[int, ...]]]


class Learned(TypedDict, total=False):
    """What the built-in learners keep besides the P parameters. A user's own learner may add any other arrays."""

    # Of a model or a prior of `Context`.
    noise: np.ndarray  # (ny + nu,): the variance of each channel's error, or 0 for one that was not scored
    memory: np.ndarray  # how many samples count as one
    # The `NoiseModel`, if it was fitted by prediction error. A prior has that of a typical source.
    channels: np.ndarray
    decay: np.ndarray
    gain: np.ndarray
    # Of a model.
    posterior: np.ndarray  # (P, k): the L with L L' the covariance of theta
    root: np.ndarray  # the same for its prior
    # Of a prior: theta = mean + basis z.
    basis: np.ndarray  # (P, d)
    scale: np.ndarray  # the standard deviation of a new plant's z
    sources: np.ndarray  # (tasks, d): each source's z
    dead_times: np.ndarray  # (tasks, nu): and its dead times
    error: np.ndarray  # see `cross_validation.family_error`
    release: np.ndarray  # (P,): how far each parameter may go for a plant outside the family
    adaptable: np.ndarray  # the indices of those that differ between plants
    first_outputs: np.ndarray
    y_range: np.ndarray
    u_mean: np.ndarray
    # Of a prior of `EmpiricalBayes`, whose covariance is root root'. Its models and priors also hold `Noise.arrays`.
    explained: np.ndarray  # whether the form leaves nothing but sensor noise, so that no other need be tried
    searched_dead_times: np.ndarray  # whether a new plant's dead times may differ from the sources'
    searched_terms: np.ndarray  # whether a new plant may have further terms. Older files lack it.
    # Of a model or a prior of `BoxJenkins`.
    filter_noise: np.ndarray  # a `FilterNoise` for each output
    findings: np.ndarray  # see `findings.as_array`
    # Of `HybridMAML`.
    rates: np.ndarray  # (P,): each parameter's step size in the inner loop
    steps: np.ndarray
    # Of a model or a prior of `Minibatch`.
    doubt: np.ndarray  # (ny, ny): I less the gain of its filter, in scaled units
    variance: np.ndarray  # (horizon, ny): of the error of each step of a forecast, on the data of training
    context_precision: np.ndarray
    head_precision: np.ndarray  # of each row of the last matrix, in units of its output's variance


@dataclass(frozen=True, eq=False)
class Weights:
    """An operator with NumPy values for its parameters and constants, and whatever its learner keeps.

    alternatives: other structures that explain the data about as well, each with its posterior probability.
    traced: the equations that have been compiled. Weights may share them as long as they share their scales.
    """

    operator: Operator
    params: Arrays
    constants: Arrays
    learned: Learned = field(default_factory=Learned)
    alternatives: tuple[tuple[float, "Weights"], ...] = ()
    traced: dict[Any, Equations] = field(default_factory=dict)

    @classmethod
    def first(cls, operator: Operator, tasks: list[list[Episode]], seed: int) -> "Weights":
        """Return the operator's initial weights for these plants' episodes."""
        params, constants = operator.setup(tasks, seed)
        params = {name: np.array(value, dtype=float) for name, value in params.items()}
        return cls(operator, params, {name: np.array(value) for name, value in constants.items()})

    def economise(self) -> "Weights":
        """Return the weights from which `Context` starts, in which a large operator has fixed some parameters."""
        return Weights(self.operator, *self.operator.economise(self.params, self.constants))

    @cached_property
    def core(self) -> System:
        """The system without its dead time, on NumPy arrays."""
        if not getattr(self.operator, "traced", True):
            return on_numpy(self.operator, self.params, self.constants)
        system = Compiled(self._equations(None), self.theta)
        return system.source if self.operator.kind == "loop" and isinstance(system.source, OwnKernel) else system

    @cached_property
    def system(self) -> System:
        """The whole system with its dead time, on NumPy arrays."""
        return self._delay(self.core)

    @cached_property
    def loaded_system(self) -> System:
        """The system with the noise model's loads as further states, which come before any delayed inputs."""
        if (noise := self.noise_model) is None or not noise.channels.loads:
            return self.system
        # A fitted load may grow a little over a record, but it is not meant to do so for ever.
        theta = np.append(self.theta, noise.decay.clip(-1, 1))
        return self._delay(Compiled(self._equations(noise.channels.disturb), theta))

    def on_device(self, device: str, loaded: bool = False) -> System:
        """Return the system on torch tensors, with its loads if `loaded`. With dead time it has no `init`."""
        import torch

        core, dead_times = split_delay(self.loaded_system if loaded else self.system)
        if isinstance(core, Compiled):
            core = core.equations.build(torch.tensor(core.theta, device=device))
        else:
            core = self.operator.build(tensors(self.params, device), tensors(self.constants, device))
        return replace(self.system, system=core) if dead_times.any() else core  # type: ignore[type-var]

    def _delay(self, inner: System) -> System:
        samples = self.operator.dead_times(np.size(self.constants.get("v_scale", 1)))
        if not samples.any():
            return inner
        whole = on_numpy(self.operator, self.params, self.constants)
        entries = (
            samples.tolist() if (taps := self.operator.taps) == 1 else map(tuple, samples.reshape(-1, taps).tolist())
        )
        return _Queued(inner, tuple(entries), len(samples) // taps, whole.init)

    def predictor(self, noise: NoiseModel) -> Compiled:
        """Return the one-step predictor of the system without its dead time.

        Its weights are theta, then the noise's.
        """
        return Compiled(self._equations(noise.channels.predict, False), np.append(self.theta, noise.parameters))

    @property
    def noise_model(self) -> NoiseModel | None:
        """The noise model that was fitted with these weights, or None."""
        return NoiseModel.of(self.learned) if "channels" in self.learned else None

    def _equations(self, wrap: Any, of_input: bool = True) -> Equations:
        key = self._structure, wrap and (wrap.__name__, wrap.__self__)
        if key not in self.traced:
            self.traced[key] = Equations(_Builder(self._undelayed, self._layout, self.constants, wrap), of_input)
        return self.traced[key]

    @cached_property
    def _undelayed(self) -> Operator:
        return self.operator.with_dead_times(np.zeros(1, int))

    @cached_property
    def _structure(self) -> str:
        return f"{self._undelayed!r} {self._layout}"

    @cached_property
    def theta(self) -> np.ndarray:
        """All the parameters as one flat vector, in the order of their names."""
        return self.flatten(self.params)

    def flatten(self, values: Arrays) -> np.ndarray:
        """Return a vector laid out like `theta`, from a value for each parameter that is broadcast to its shape."""
        return np.concatenate([np.full(shape, values[name]) for name, _, shape in self._layout], axis=None)

    def unflatten(self, theta: Array) -> Arrays:
        """Split a flat NumPy or torch vector, laid out like `theta`, into the named parameters."""
        return _unflatten(self._layout, theta)

    @cached_property
    def _layout(self) -> Layout:
        layout, start = [], 0
        for name, p in sorted(self.params.items()):
            layout.append((name, slice(start, start := start + p.size), p.shape))
        return layout

    @cached_property
    def start_precision(self) -> Array:
        """The prior precision of each state at the start of a record, which is 1 / `state_spread`^2."""
        return self.operator.state_spread(self.params, self.constants) ** -2.0

    def at(self, theta: np.ndarray) -> "Weights":
        """Return these weights with another parameter vector."""
        moved = Weights(self.operator, self.unflatten(theta), self.constants, self.learned, (), self.traced)
        moved.__dict__.update(
            theta=theta,
            _layout=self._layout,
            _undelayed=self._undelayed,
            _structure=self._structure,
            start_precision=self.start_precision,
        )
        return moved

    def with_noise_model(self, noise: NoiseModel | None) -> "Weights":
        """Return these weights with another noise model, or with none."""
        kept: Any = {name: value for name, value in self.learned.items() if name not in NoiseModel._fields}
        own = {} if noise is None else {name: np.array(value) for name, value in noise._asdict().items()}
        return replace(self, learned=kept | own)

    def with_dead_times(self, samples: np.ndarray) -> "Weights":
        """Return these weights under other dead times."""
        return replace(self, operator=self.operator.with_dead_times(samples))

    @cached_property
    def adaptable(self) -> np.ndarray:
        """A mask over `theta` of the parameters that may differ between the plants of a family."""
        names = self.operator.adaptable or tuple(self.params)
        return self.flatten({name: name in names for name in self.params}) & ~self.fixed

    @cached_property
    def fixed(self) -> np.ndarray:
        """A mask over `theta` of the entries that belong to the structure, and are not fitted."""
        return self.flatten(dict.fromkeys(self.params, False) | self.operator.fixed(self.params, self.constants))

    @cached_property
    def restraint(self) -> tuple[float, np.ndarray | None]:
        """The operator's penalty residual at these weights, and its gradient by `theta` unless it is zero."""
        error, slopes = self.operator.restraint(self.params, self.constants)
        return error, self.flatten(dict.fromkeys(self.params, 0.0) | slopes) if error else None

    @cached_property
    def gauge(self) -> np.ndarray:
        """A mask over `theta` of the redundant entries, which can be held fixed at no loss."""
        return self.flatten(dict.fromkeys(self.params, False) | self.operator.gauge(self.params, self.constants))


def _unflatten(layout: Layout, theta: Array) -> Arrays:
    return {name: theta[part].reshape(shape) for name, part, shape in layout}


@dataclass(frozen=True, eq=False)
class _Builder:
    """A function from flat weights theta to the operator's system. Any further entries of theta go to `wrap`."""

    operator: Operator
    layout: Layout
    constants: Arrays
    wrap: Callable[[System, Array], System] | None

    def __call__(self, theta: Array) -> System:
        params = _unflatten(self.layout, theta)
        if isinstance(theta, Symbols):
            numbers = {name: Symbols.of(a, theta.tape) for name, a in self.constants.items() if a.dtype.kind == "f"}
            system = self.operator.build(params, self.constants | numbers)
        elif isinstance(theta, np.ndarray):
            system = on_numpy(self.operator, params, self.constants)
        else:
            system = self.operator.build(params, tensors(self.constants, theta.device))
        return system if self.wrap is None else self.wrap(system, theta[self.layout[-1][1].stop :])


class _Queued(Delayed):
    """A `Delayed` system whose queue of inputs is filled by the operator's own `init`, given as `rest_input`."""

    def init(self, y0: np.ndarray) -> np.ndarray:
        return np.concatenate([self.system.init(y0), self.split(self.rest_input(y0))[1]], axis=-1)
