"""Loads that nobody measures, as further states of a plant, and the predictor that estimates them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from closedloop_envs.arrays import Array, join, like
from closedloop_envs.system import System


@dataclass(frozen=True, eq=False)
class Offset:
    """A plant with constant offsets: x+ = step(x, u + on_input),  y = output(x) + on_output."""

    plant: System
    on_input: Array
    on_output: Array

    def init(self, y0: Array) -> Array:
        return self.plant.init(y0 - self.on_output)

    def output(self, x: Array) -> Array:
        return self.plant.output(x) + self.on_output

    def step(self, x: Array, v: Array) -> Array:
        return self.plant.step(x, v + self.on_input)


@dataclass(frozen=True, eq=False)
class Disturbed:
    """A plant with unmeasured loads d as extra states, so that its state is (x, d).

    x+ = step(x, u + to_input d),  y = output(x) + to_output d,  d+ = decay d
    """

    plant: System
    to_input: np.ndarray  # (nu, nd)
    to_output: np.ndarray  # (ny, nd)
    decay: Array = 1.0

    def split(self, state: Array) -> tuple[Offset, Array]:
        """Split a state (x, d), and return the plant with the loads d as fixed offsets, and x."""
        n = state.shape[-1] - self.to_input.shape[1]
        d = state[..., n:]
        return Offset(self.plant, d @ like(self.to_input, d).T, d @ like(self.to_output, d).T), state[..., :n]

    def init(self, y0: Array) -> Array:
        return join(self.plant.init(y0), y0 @ like(0 * self.to_output, y0))

    def output(self, x: Array) -> Array:
        plant, own = self.split(x)
        return plant.output(own)

    def step(self, x: Array, v: Array) -> Array:
        plant, own = self.split(x)
        return join(plant.step(own, v), self.decay * x[..., own.shape[-1] :])


@dataclass(frozen=True, eq=False)
class Predictor:
    """The one-step predictor of a plant with loads: z+ = step(z + gain e, u), with e = y - output(z) and z = (x, d).

    Its input is (u, y, seen), where `seen` is 0 for a missing y and else 1. Its output is the predicted y, and then d.
    """

    plant: Disturbed
    gain: Array  # (n + nd, ny)

    def init(self, y0: Array) -> Array:
        return self.plant.init(y0)

    def output(self, x: Array) -> Array:
        return join(self.plant.output(x), x[..., x.shape[-1] - self.plant.to_input.shape[1] :])

    def step(self, x: Array, v: Array) -> Array:
        nu, ny = len(self.plant.to_input), self.gain.shape[1]
        innovation = v[..., nu + ny :] * (v[..., nu : nu + ny] - self.plant.output(x))
        return self.plant.step(x + innovation @ self.gain.T, v[..., :nu])


class Channels(NamedTuple):
    """Where a plant's `loads` act: the first `on_inputs` on its first inputs, and the others on its last outputs."""

    nu: int
    ny: int
    loads: int
    on_inputs: int

    @property
    def to_output(self) -> np.ndarray:
        """The (ny, loads) effect of each load on the outputs."""
        return np.eye(self.ny, self.loads, self.loads - self.ny) * (np.arange(self.loads) >= self.on_inputs)

    def disturb(self, plant: System, decay: Array) -> Any:
        """Return the plant with these loads added as states, each decaying by its factor `decay` in a sample.

        A plant with an actuator adds them itself, by its method `with_loads`, since they act behind the actuator.
        """
        if hasattr(plant, "with_loads"):
            return plant.with_loads(decay)
        to_input = np.eye(self.nu, self.loads) * (np.arange(self.loads) < self.on_inputs)
        return Disturbed(plant, to_input, self.to_output, decay)

    def predict(self, plant: System, parameters: Array) -> Predictor:
        """Return the plant's one-step predictor, for the decays and gain in the vector `NoiseModel.parameters`."""
        return Predictor(self.disturb(plant, parameters[: self.loads]), parameters[self.loads :].reshape(-1, self.ny))


class NoiseModel(NamedTuple):
    """A model of unmeasured loads and coloured noise: where the loads act, their decay, and the innovation gain.

    There are either no loads or one for each output.

    With a load on each input, as far as they go, the model holds a load at any point of a linear plant.
    """

    channels: Channels
    decay: np.ndarray  # (loads,)
    gain: np.ndarray  # (n + loads, ny)

    @classmethod
    def of(cls, arrays: Any) -> "NoiseModel":
        """Build a noise model from a mapping with the arrays "channels", "decay" and "gain"."""
        return cls(Channels(*arrays["channels"].tolist()), arrays["decay"], arrays["gain"])

    @property
    def parameters(self) -> np.ndarray:
        """The decays and then the gain, as one vector."""
        return np.append(self.decay, self.gain)

    def at(self, parameters: np.ndarray) -> "NoiseModel":
        """Return this noise model with its decays and gain taken from the vector `parameters`."""
        loads = self.channels.loads
        return NoiseModel(self.channels, parameters[:loads], parameters[loads:].reshape(self.gain.shape))
