"""A model's linear plant at an operating point, with its dead times kept out of the state."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from closedloop_envs.checks import finite
from closedloop_envs.delay import Delayed
from closedloop_envs.system import System
from metaici.models.base import LearnedPlant
from metaici.systems.equilibria import holding_input, linear_part


class LinearPlant(NamedTuple):
    """A plant's linearisation with its dead times.

    dx[k+1] = a dx[k] + sum_t b[:, t] du[k - dead_times[t], tapped[t]],  dy = c dx,  about the state x and input u.

    Each column of b is a tap: one input behind one dead time, in samples. `tapped` is None if each input has one tap.
    """

    a: np.ndarray
    b: np.ndarray
    c: np.ndarray
    dead_times: np.ndarray
    x: np.ndarray
    u: np.ndarray
    tapped: np.ndarray | None = None

    @property
    def wiring(self) -> np.ndarray:
        """The (taps, nu) matrix that has a 1 where a tap reads an input."""
        return np.eye(self.b.shape[1]) if self.tapped is None else np.eye(self.tapped.max() + 1)[self.tapped]

    @property
    def input_dead_times(self) -> np.ndarray:
        """The (nu,) shortest dead time of each input."""
        return np.array([self.dead_times[taps > 0].min() for taps in self.wiring.T], dtype=self.dead_times.dtype)

    @property
    def pair_dead_times(self) -> np.ndarray:
        """The (ny, nu) longest dead time by which each input reaches each output."""
        return np.max(self._reach() * self.dead_times[:, None], axis=1)

    def _reach(self) -> np.ndarray:
        """Return, as (ny, taps, nu), whether a tap carries an input to an output."""
        effects = abs(self.c @ np.linalg.solve(np.exp(0.01j) * np.eye(len(self.a)) - self.a, self.b))
        effects = effects[..., None] * self.wiring
        return (effects >= 1e-9 * effects.max(axis=1, keepdims=True)) & (self.wiring > 0)

    def response(self, angles: np.ndarray) -> np.ndarray:
        """Return the frequency response G(z) at z = exp(j angles), as (len(angles), ny, nu)."""
        states = np.linalg.solve(np.exp(1j * angles)[:, None, None] * np.eye(len(self.a)) - self.a, self.b)
        of_taps = self.c @ states * np.exp(-1j * angles[:, None, None] * self.dead_times)
        return of_taps if self.tapped is None else of_taps @ self.wiring

    def path(self, output: int, input: int) -> "LinearPlant":
        """Return the plant from one input to one output, with only those taps of the input that reach the output."""
        taps = np.flatnonzero(self._reach()[output, :, input])
        return self._replace(b=self.b[:, taps], c=self.c[[output]], dead_times=self.dead_times[taps], tapped=0 * taps)

    def lowest_angle(self, rows: int) -> float:
        """Return the angle of half a cycle in a record of this many rows, or a lower one under a long dead time."""
        return float(min(np.pi / rows, 0.01, 0.1 / (1 + self.dead_times.max())))

    def phase_crossover(self, rows: int) -> float:
        """Return the angle, at most 1, at which the first output lags the first input by 180 degrees."""
        angles = np.geomspace(self.lowest_angle(rows), 1, 200)
        phase = np.unwrap(np.angle(self.response(angles)[:, 0, 0]))
        # Whatever the gain's sign, a lag then starts near 0 degrees and an integrator near -90.
        phase -= np.pi * np.ceil(phase[0] / np.pi - 0.25)
        return float(angles[phase < -np.pi].min(initial=1.0))


@dataclass(frozen=True, eq=False)
class UndelayedPlant:
    """A model's plant without its dead times and dry friction. It has the same rest points, and no queue of inputs.

    core: the system behind the dead times, which has an input for each tap.
    tapped, dead_times: the (taps,) input that each tap reads, and its dead time in samples.
    state_scale, input_scale: the typical variation of the core's state, and of the model's inputs.
    """

    core: System
    tapped: np.ndarray
    dead_times: np.ndarray
    state_scale: np.ndarray
    input_scale: np.ndarray

    @classmethod
    def of(cls, model: LearnedPlant) -> "UndelayedPlant":
        """Return the model's plant with its dead times taken out."""
        plant, scale, inputs = model.sliding.plant, model.profile.state_scale, np.ptp(model.profile.u_range, axis=0)
        if not isinstance(plant, Delayed):
            return cls(plant, np.arange(model.nu), np.zeros(model.nu, int), scale, inputs)
        tapped, states = np.array(plant.taps) % plant.nu, len(scale) - plant.queue_length
        return cls(plant.system, tapped, np.array(plant.dead_times), scale[:states], inputs)

    def init(self, y0: np.ndarray) -> np.ndarray:
        return self.core.init(y0)

    def output(self, x: np.ndarray) -> np.ndarray:
        return self.core.output(x)

    def step(self, x: np.ndarray, v: np.ndarray) -> np.ndarray:
        return self.core.step(x, v[..., self.tapped])

    def linearized(self, x: np.ndarray, u: np.ndarray) -> LinearPlant:
        """Return the linear plant about the (n,) state x and input u, or the mean over (N, n) states and inputs."""
        scale = np.append(self.state_scale, self.input_scale[self.tapped])
        parts = [*linear_part(self.core, x, u[..., self.tapped], scale), x, u]
        a, b, c, x, u = (part.mean(axis=0) for part in parts) if x.ndim > 1 else parts
        return LinearPlant(a, b, c, self.dead_times, x, u, self.tapped if len(self.tapped) > len(u) else None)


def linear_plant(model: LearnedPlant, y: ArrayLike | None = None, near: LinearPlant | None = None) -> LinearPlant:
    """Return the model linearised at rest with output y, which is the data's mean by default.

    near: the linear plant of a model from which this one was drawn. Its operating point is then reused, which saves
        the search for rest.
    """
    plant, profile = UndelayedPlant.of(model), model.profile
    states = len(plant.state_scale)
    if near is not None and (len(near.x) == states or model.operator.linear):
        return plant.linearized(np.resize(near.x, states), near.u)
    point = profile.y_mean if y is None else np.atleast_1d(finite("y", y))
    if point.shape != (model.ny,):
        raise ValueError(f"y must be one point, with a value for each of {model.ny} outputs; got {y!r}.")
    x = plant.init(point)
    return plant.linearized(x, holding_input(plant, x[None], profile)[0])


def mean_linear_plant(model: LearnedPlant) -> LinearPlant:
    """Return the model's Jacobians averaged over states of the data, which under friction say more than one point."""
    plant, profile = UndelayedPlant.of(model), model.profile
    return plant.linearized(profile.states[::4, : len(plant.state_scale)], profile.inputs[::4])


def frequency_response(
    model: LearnedPlant, angles: ArrayLike, y: ArrayLike | None = None, near: LinearPlant | None = None
) -> np.ndarray:
    """Return the response of `linear_plant`, as (len(angles), ny, nu). The angles are in radians per sample."""
    return linear_plant(model, y, near).response(np.ravel(finite("angles", angles)))
