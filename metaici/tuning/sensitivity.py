"""A linear loop's robustness, from frequency responses alone. So its cost does not grow with the dead time."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from closedloop_envs.controllers import BuiltinController
from metaici.models.linearization import LinearPlant

# In radians per sample.
ANGLES = np.pi * np.concatenate([np.geomspace(1e-7, 1e-4, 24, endpoint=False), np.geomspace(1e-4, 1, 280)])
# A dead time that turns the phase by more than this between two angles is taken to have any phase.
STRIDE = 0.4


class Responses(NamedTuple):
    """Of N systems, at the same angles."""

    angles: np.ndarray
    gains: np.ndarray  # (N, angles, outputs, inputs)
    lag: np.ndarray  # (N, angles): the phase of det(I - a / z), which holds the poles
    blurred: np.ndarray  # (N, angles): where the dead time turns the phase faster than the angles follow

    @classmethod
    def of(cls, plants: list[LinearPlant], inputs: int) -> "Responses":
        """From the first `inputs` inputs. The first plant's own angles are added, so that no narrow peak is missed."""
        poles = np.linalg.eigvals(plants[0].a)
        poles = poles[(poles.imag > 0) & (abs(1 - abs(poles)) < 0.2 * np.angle(poles))]
        near = np.angle(poles)[:, None] + abs(1 - abs(poles))[:, None] * np.linspace(-2, 2, 8)
        angles = np.union1d(ANGLES, near.clip(ANGLES[0], np.pi))
        return cls(
            angles,
            np.array([plant.response(angles)[..., :inputs] for plant in plants]),
            np.array([_lag(plant.a, angles) for plant in plants]),
            np.outer(
                [plant.dead_times[plant.wiring[:, :inputs].any(axis=1)].max() for plant in plants],
                np.diff(angles, prepend=0),
            )
            > STRIDE,
        )

    def take(self, rows: slice | np.ndarray) -> "Responses":
        """Those of some of the systems."""
        return Responses(self.angles, self.gains[rows], self.lag[rows], self.blurred[rows])


def _lag(a: np.ndarray, angles: np.ndarray) -> np.ndarray:
    return np.angle(1 - np.linalg.eigvals(a)[:, None] * np.exp(-1j * angles)).sum(axis=0)


@dataclass(frozen=True, eq=False)
class LinearLoop:
    """u = w - K y around each of the plants G. With several inputs, Ms is taken with u in units of `u_scale`."""

    plants: Responses
    controller: BuiltinController
    u_scale: np.ndarray

    @cached_property
    def _law(self) -> tuple[np.ndarray, np.ndarray]:
        (a, b, c, d), angles = self.controller.linear(self.plants.gains.shape[2]), self.plants.angles
        law = LinearPlant(a, b, c, np.zeros(b.shape[1]), a[0:0], a[0:0])
        return law.response(angles) + d, _lag(a, angles)

    @cached_property
    def gain(self) -> np.ndarray:
        """L = K G, as (N, angles, nu, nu)."""
        return np.einsum("wiy,nwyj->nwij", self._law[0], self.plants.gains) * self.u_scale / self.u_scale[:, None]

    @cached_property
    def distance(self) -> np.ndarray:
        """(N, angles): 1 / |(I + L)^-1|, which for one input is the distance of L from -1."""
        near = _singular_values(np.eye(len(self.u_scale)) + self.gain)[..., -1]
        near[self.plants.blurred] = 1 - _singular_values(self.gain[self.plants.blurred])[..., 0]
        return near

    @cached_property
    def margin(self) -> np.ndarray:
        """(N,): 1 / Ms, and negative for an unstable loop.

        By Nyquist's criterion, the loop is stable if its characteristic polynomial in 1 / z, which is det(I + L) times
        those of the plant and the controller, does not wind around 0.
        """
        difference = np.eye(len(self.u_scale)) + self.gain
        determinant = difference[..., 0, 0] if len(self.u_scale) == 1 else np.linalg.det(difference)
        steps = np.diff(np.angle(determinant) + self.plants.lag + self._law[1])
        turn = np.sum(steps - 2 * np.pi * np.round(steps / (2 * np.pi)), axis=1)
        least = np.nan_to_num(self.distance.min(axis=1), nan=-1.0)
        return np.where(abs(turn) < 0.75 * np.pi, least, -abs(least))

    @property
    def peak(self) -> np.ndarray:
        """(N,): Ms, the largest gain of the sensitivity (I + L)^-1; infinite for an unstable loop."""
        return np.divide(1, self.margin, out=np.full(len(self.margin), np.inf), where=self.margin > 0)

    @cached_property
    def effort(self) -> np.ndarray:
        """(angles, nu, ny): |(I + K G)^-1 K| for the first plant, by which an error in y moves u."""
        law = self._law[0]
        return abs(np.linalg.solve(np.eye(len(self.u_scale)) + law @ self.plants.gains[0], law))

    def loss(self, radius: np.ndarray) -> np.ndarray:
        """(angles,): the share of the first plant's `distance` that an error of (angles, ny, nu) in one loop takes."""
        return np.sum(self.effort * radius.mT, axis=2).max(axis=1)

    def noise(self, variance: np.ndarray) -> np.ndarray:
        """(nu,): the standard deviation of u under white noise of this (ny,) variance on the sensors."""
        return np.sqrt(np.trapezoid(self.effort**2, self.plants.angles, axis=0) @ variance / np.pi)

    def classical_margins(self) -> tuple[float, float]:
        """The least factor, up or down, and the least phase in degrees, that take a single loop through -1."""
        gain = self.gain[0, ~self.plants.blurred[0], 0, 0]
        size, phase = np.log(abs(gain) + 1e-300), np.unwrap(np.angle(-gain))
        turns = np.floor(phase / (2 * np.pi))
        crossings = np.flatnonzero(np.diff(turns) != 0)
        sizes = _at_zero(
            phase[crossings] - 2 * np.pi * np.maximum(turns[:-1], turns[1:])[crossings], phase, size, crossings
        )
        # At the highest angle L is real, so it ends on the axis without crossing it.
        sizes = np.append(sizes, size[-1:][gain[-1:].real < 0])
        crossings = np.flatnonzero(np.diff(size > 0))
        phases = np.angle(np.exp(1j * _at_zero(size[crossings], size, phase, crossings)), deg=True)
        return float(np.exp(abs(sizes).min(initial=np.inf))), float(abs(phases).min(initial=np.inf))


def _at_zero(offset: np.ndarray, x: np.ndarray, y: np.ndarray, i: np.ndarray) -> np.ndarray:
    """y between rows i and i + 1, where x has fallen by `offset`."""
    return y[i] - offset * np.diff(y)[i] / np.diff(x)[i]


def _singular_values(matrices: np.ndarray) -> np.ndarray:
    if matrices.shape[-1] == 1:
        return abs(matrices[..., 0])
    if matrices.shape[-1] > 2:
        return np.linalg.svd(matrices, compute_uv=False)
    # LAPACK takes a hundred times as long for so small a matrix.
    power = np.sum(abs(matrices) ** 2, axis=(-2, -1))
    area = abs(matrices[..., 0, 0] * matrices[..., 1, 1] - matrices[..., 0, 1] * matrices[..., 1, 0])
    largest = np.sqrt((power + np.sqrt(np.maximum(power**2 - 4 * area**2, 0))) / 2)
    return np.stack([largest, area / (largest + 1e-300)], axis=-1)
