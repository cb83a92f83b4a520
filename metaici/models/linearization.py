"""A model's linear plant at an operating point, with its dead times kept apart."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from closedloop_envs.checks import finite
from metaici.models.base import LearnedPlant
from metaici.systems.equilibria import holding_input, linear_part
from metaici.systems.loops import split_delay


class LinearPlant(NamedTuple):
    """dx+ = a dx + b du[k - dead_times],  dy = c dx,  about the state x under the input u."""

    a: np.ndarray
    b: np.ndarray
    c: np.ndarray
    dead_times: np.ndarray
    x: np.ndarray
    u: np.ndarray

    def response(self, angles: np.ndarray) -> np.ndarray:
        """G(z) = c (z - a)^-1 b z^-dead_times at z = exp(j angles), as (len(angles), ny, nu)."""
        states = np.linalg.solve(np.exp(1j * angles)[:, None, None] * np.eye(len(self.a)) - self.a, self.b)
        return self.c @ states * np.exp(-1j * angles[:, None, None] * self.dead_times)

    def lowest_angle(self, rows: int) -> float:
        """Half a cycle in a record of this many rows, and well below any lag from the dead time."""
        return float(min(np.pi / rows, 0.01, 0.1 / (1 + self.dead_times.max())))

    def phase_crossover(self, rows: int) -> float:
        """The angle, at most 1, of 180 degrees of lag from the first input to the first output. No loop acts beyond."""
        angles = np.geomspace(self.lowest_angle(rows), 1, 200)
        phase = np.unwrap(np.angle(self.response(angles)[:, 0, 0]))
        # Whatever the gain's sign, a lag then starts near 0 degrees and an integrator near -90.
        phase -= np.pi * np.ceil(phase[0] / np.pi - 0.25)
        return float(angles[phase < -np.pi].min(initial=1.0))


def linear_plant(model: LearnedPlant, y: ArrayLike | None = None, near: LinearPlant | None = None) -> LinearPlant:
    """At rest with output y, which is the data's mean by default. Its cost does not grow with the dead time.

    near: that of a model from which this one was drawn. Its point then serves, which saves the search for rest.
    """
    (core, dead_times), profile = split_delay(model.sliding.plant), model.profile
    n = len(profile.state_scale) - dead_times.max(initial=0) * model.nu
    if near is not None and (len(near.x) == n or model.operator.linear):
        x, u = np.resize(near.x, n), near.u
    else:
        point = profile.y_mean if y is None else np.atleast_1d(finite("y", y))
        if point.shape != (model.ny,):
            raise ValueError(f"y must be one point, with a value for each of {model.ny} outputs; got {y!r}.")
        u = holding_input(core, (x := core.init(point))[None], profile)[0]
    scale = np.append(profile.state_scale[:n], np.ptp(profile.u_range, axis=0))
    a, b, c = linear_part(core, x, u, scale)
    return LinearPlant(a, b, c, np.resize(dead_times, model.nu), x, u)


def mean_linear_plant(model: LearnedPlant) -> LinearPlant:
    """With its Jacobians averaged over states of the data. Under friction, that says more than a point of rest."""
    (core, dead_times), profile = split_delay(model.sliding.plant), model.profile
    n = len(profile.state_scale) - dead_times.max(initial=0) * model.nu
    x, u, scale = profile.states[::4, :n], profile.inputs[::4], np.ptp(profile.u_range, axis=0)
    a, b, c = (part.mean(axis=0) for part in linear_part(core, x, u, np.append(profile.state_scale[:n], scale)))
    return LinearPlant(a, b, c, np.resize(dead_times, model.nu), x.mean(axis=0), u.mean(axis=0))


def frequency_response(
    model: LearnedPlant, angles: ArrayLike, y: ArrayLike | None = None, near: LinearPlant | None = None
) -> np.ndarray:
    """That of `linear_plant`, as (len(angles), ny, nu). The angles are in radians per sample."""
    return linear_plant(model, y, near).response(np.ravel(finite("angles", angles)))
