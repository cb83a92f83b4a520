"""A linear loop's robustness, from frequency responses alone. So its cost does not grow with the dead time."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from closedloop_envs.controllers import BuiltinController, Cascade
from metaici.models.linearization import LinearPlant

# In radians per sample.
ANGLES = np.pi * np.concatenate([np.geomspace(1e-7, 1e-4, 24, endpoint=False), np.geomspace(1e-4, 1, 280)])
# A dead time that turns the phase by more than this between two angles is taken to have any phase.
STRIDE = 0.4


class Responses(NamedTuple):
    """The frequency responses of N plants, at the same angles."""

    angles: np.ndarray
    gains: np.ndarray  # (N, angles, outputs, inputs)
    lag: np.ndarray  # (N, angles): the phase of det(I - a / z), which holds the poles
    blurred: np.ndarray  # as `gains`: where a dead time turns the phase faster than the angles follow

    @classmethod
    def of(cls, plants: list[LinearPlant], inputs: int) -> "Responses":
        """Return the responses to the first `inputs` inputs. Angles are added at the first plant's narrow peaks."""
        poles = np.linalg.eigvals(plants[0].a)
        poles = poles[(poles.imag > 0) & (abs(1 - abs(poles)) < 0.2 * np.angle(poles))]
        near = np.angle(poles)[:, None] + abs(1 - abs(poles))[:, None] * np.linspace(-2, 2, 8)
        angles = np.union1d(ANGLES, near.clip(ANGLES[0], np.pi))
        dead_times = np.array([plant.pair_dead_times[:, :inputs] for plant in plants])
        return cls(
            angles,
            np.array([plant.response(angles)[..., :inputs] for plant in plants]),
            np.array([_lag(plant.a, angles) for plant in plants]),
            dead_times[:, None] * np.diff(angles, prepend=0)[:, None, None] > STRIDE,
        )

    def take(self, rows: slice | np.ndarray) -> "Responses":
        """Return the responses of some of the plants."""
        return Responses(self.angles, self.gains[rows], self.lag[rows], self.blurred[rows])


def _lag(a: np.ndarray, angles: np.ndarray) -> np.ndarray:
    return np.angle(1 - np.linalg.eigvals(a)[:, None] * np.exp(-1j * angles)).sum(axis=0)


@dataclass(frozen=True, eq=False)
class LinearLoop:
    """The linear loops u = w - K y around a batch of plants G.

    With several inputs, Ms takes u in units of `u_scale`.
    """

    plants: Responses
    controller: BuiltinController
    u_scale: np.ndarray

    @cached_property
    def _law(self) -> tuple[np.ndarray, np.ndarray]:
        (a, b, c, d), angles = self.controller.linear(self.plants.gains.shape[2]), self.plants.angles
        law = LinearPlant(a, b, c, np.zeros(b.shape[1]), a[0:0], a[0:0])
        return law.response(angles) + d, _lag(a, angles)

    @property
    def law(self) -> np.ndarray:
        """The controller's response K, as (angles, nu, ny)."""
        return self._law[0]

    @cached_property
    def gain(self) -> np.ndarray:
        """The loop gain L = K G of each plant, as (N, angles, nu, nu)."""
        return self._scaled(self.law, self.plants.gains)

    def _scaled(self, law: np.ndarray, gains: np.ndarray) -> np.ndarray:
        return np.einsum("wiy,nwyj->nwij", law, gains) * self.u_scale / self.u_scale[:, None]

    @cached_property
    def _inner_gains(self) -> list[np.ndarray]:
        """The (N, angles) loop gains of a cascade with only its innermost loop closed, then two, and so on."""
        controller, outputs, found = self.controller, list(range(self.law.shape[2])), [0.0]
        while isinstance(controller, Cascade):
            i = outputs.pop(controller.inner_output)
            found.append(found[-1] + self.law[:, 0, i] * self.plants.gains[:, :, i, 0])
            controller = controller.outer
        return found[1:]  # type: ignore[return-value]

    @cached_property
    def distance(self) -> np.ndarray:
        """The (N, angles) values of 1 / |(I + L)^-1|, which for one input is the distance of L from -1.

        A cascade's outer loop has the sensitivity (1 + L_inner) / (1 + L), and the worse of the two counts. At the
        plant's input alone, a fast inner loop would hide an outer one that rings.
        """
        gains, blurred, identity = self.plants.gains, self.plants.blurred, np.eye(len(self.u_scale))
        near = _singular_values(identity + self._scaled(self.law, gains * ~blurred))[..., -1]
        if blurred.any():
            near -= _singular_values(self._scaled(abs(self.law), abs(gains) * blurred))[..., 0]
        return near / np.max([np.ones_like(near), *(abs(1 + inner) for inner in self._inner_gains)], axis=0)

    @cached_property
    def margin(self) -> np.ndarray:
        """The (N,) stability margins 1 / Ms, which are negative for an unstable loop.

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
        """The (N,) peak sensitivities Ms, the largest gain of (I + L)^-1. They are infinite for an unstable loop."""
        return np.divide(1, self.margin, out=np.full(len(self.margin), np.inf), where=self.margin > 0)

    @cached_property
    def effort(self) -> np.ndarray:
        """The (angles, nu, ny) gains |(I + K G)^-1 K| by which an error in y moves u, for the first plant."""
        law = self._law[0]
        return abs(np.linalg.solve(np.eye(len(self.u_scale)) + law @ self.plants.gains[0], law))

    def loss(self, radius: np.ndarray) -> np.ndarray:
        """Return the (angles,) share of the first plant's `distance` that an (angles, ny, nu) error can take away."""
        return np.sum(self.effort * radius.mT, axis=2).max(axis=1)

    def noise(self, variance: np.ndarray) -> np.ndarray:
        """Return the (nu,) standard deviation of u under white noise of this (ny,) variance on the sensors."""
        return np.sqrt(np.trapezoid(self.effort**2, self.plants.angles, axis=0) @ variance / np.pi)

    def classical_margins(self) -> tuple[float, float]:
        """Return the least factor, up or down, and the least phase in degrees, that take a single loop through -1.

        Those of a cascade are of its outer loop.
        """
        inner = self._inner_gains[-1] if self._inner_gains else 0
        gain = ((self.gain[..., 0, 0] - inner) / (1 + inner))[0, ~self.plants.blurred[0].any(axis=(1, 2))]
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
    """Return y interpolated between rows i and i + 1, where x has fallen by `offset`."""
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
