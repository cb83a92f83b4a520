"""Constant disturbances as further states of the estimator, which is what frees MPC of steady-state offset.

With one disturbance for each output, the estimated output settles on the measured one whatever the true cause
of the mismatch is (Pannocchia and Rawlings, 2003).
"""

from dataclasses import dataclass, replace

import numpy as np
import scipy.linalg

from closedloop_envs.system import System
from metaici.models.operating import linear_part
from metaici.systems.kalman import Estimator


@dataclass(frozen=True, eq=False)
class Offset:
    """x+ = step(x, u + on_input),  y = output(x) + on_output."""

    plant: System
    on_input: np.ndarray
    on_output: np.ndarray

    def init(self, y0: np.ndarray) -> np.ndarray:
        return self.plant.init(y0 - self.on_output)

    def output(self, x: np.ndarray) -> np.ndarray:
        return self.plant.output(x) + self.on_output

    def step(self, x: np.ndarray, v: np.ndarray) -> np.ndarray:
        return self.plant.step(x, v + self.on_input)


@dataclass(frozen=True, eq=False)
class Disturbed:
    """The plant with the state (x, d), in which d is constant and offsets u and y by these matrices."""

    plant: System
    to_input: np.ndarray  # (nu, nd)
    to_output: np.ndarray  # (ny, nd)

    def split(self, state: np.ndarray) -> tuple[Offset, np.ndarray]:
        """The plant under this d, and x."""
        n = state.shape[-1] - self.to_input.shape[1]
        d = state[..., n:]
        return Offset(self.plant, d @ self.to_input.T, d @ self.to_output.T), state[..., :n]

    def init(self, y0: np.ndarray) -> np.ndarray:
        return np.concatenate([self.plant.init(y0), np.zeros((*y0.shape[:-1], self.to_input.shape[1]))], axis=-1)

    def output(self, x: np.ndarray) -> np.ndarray:
        plant, own = self.split(x)
        return plant.output(own)

    def step(self, x: np.ndarray, v: np.ndarray) -> np.ndarray:
        plant, own = self.split(x)
        return np.concatenate([plant.step(own, v), x[..., own.shape[-1] :]], axis=-1)


def with_disturbances(
    estimator: Estimator, x: np.ndarray, u: np.ndarray, u_scale: np.ndarray, samples: float | None
) -> Estimator:
    """The estimator of a `Disturbed` plant, designed at (x, u), that learns a disturbance in about `samples` steps.

    None is no disturbance at all.
    """
    directions = np.zeros((len(u) + len(estimator.sensor_variance), 0))
    if samples is not None:
        directions = _directions(estimator, x, u, u_scale) / samples
    ones = np.ones(directions.shape[1])
    return replace(
        estimator,
        plant=Disturbed(estimator.plant, *np.split(directions, [len(u)])),
        process_variance=np.concatenate([estimator.process_variance, ones]),
        # The variance at which it would settle.
        start_covariance=scipy.linalg.block_diag(estimator.start_covariance, np.diag((samples or 0) * ones)),
        state_scale=np.concatenate([estimator.state_scale, 1e3 * ones]),
    )


def _directions(estimator: Estimator, x: np.ndarray, u: np.ndarray, u_scale: np.ndarray) -> np.ndarray:
    """(nu + ny, nd) offsets, each of which moves the settled filter's innovation by one standard deviation.

    Inputs come first: an offset on the output of an integrating or unstable plant cannot stand in for a load.
    """
    plant, scale, n = estimator.plant, estimator.state_scale, len(x)
    y_scale, (a, b, c) = estimator.sensor_variance**0.5, linear_part(plant, x, u, np.append(scale, u_scale))
    a, b, c = a * scale / scale[:, None], b * u_scale / scale[:, None], c * scale / y_scale[:, None]
    ny, covariance = len(c), estimator.start_covariance / np.outer(scale, scale)
    # The error and the innovation that a constant (input, output) offset leaves. Unlike the algebraic Riccati
    # equation, this recursion also has an answer when the plant has a mode that no output shows.
    error, direct = np.zeros((n, len(u) + ny)), np.eye(ny, len(u) + ny, len(u))
    for _ in range(200):
        spread, innovation = c @ covariance @ c.T + np.eye(ny), c @ error + direct
        gain = a @ np.linalg.solve(spread, c @ covariance).T
        error = a @ error - gain @ innovation + np.pad(b, ((0, 0), (0, ny)))
        kept = a - gain @ c
        covariance = kept @ covariance @ kept.T + gain @ gain.T + np.diag(estimator.process_variance / scale**2)
    of_input, of_output = np.split(np.linalg.solve(np.linalg.cholesky(spread), innovation), [len(u)], axis=1)
    left, sizes, right = np.linalg.svd(of_input)
    rank = int(np.sum(sizes > 1e-6 * sizes[0]))
    inputs, outputs = right[:rank].T / sizes[:rank], np.linalg.pinv(left[:, rank:].T @ of_output, rcond=1e-6)
    return scipy.linalg.block_diag(u_scale[:, None] * inputs, y_scale[:, None] * outputs)
