"""The one state estimator: an extended Kalman filter around any `System`."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from closedloop_envs.system import System
from metaici._util.differences import jacobian
from metaici.kernels.plant import CompiledPlant


class Estimate(NamedTuple):
    """A batch of states (N, n) and their covariances (N, n, n)."""

    x: np.ndarray
    covariance: np.ndarray


@dataclass(frozen=True, eq=False)
class Estimator:
    """x+ = step(x, u) + w,  y = output(x) + v, with diagonal covariances for w and v.

    It is driven by the logged u, and its correction keeps it stable when the plant is not.
    """

    plant: System
    sensor_variance: np.ndarray  # (ny,)
    process_variance: np.ndarray  # (n,) or (N, n)
    start_covariance: np.ndarray  # (n, n): how far a state lies from the rest state with its output
    state_scale: np.ndarray  # (n,)

    def start(self, y: np.ndarray) -> Estimate:
        """From a first (N, ny) measurement alone."""
        return Estimate(self.plant.init(y), np.tile(self.start_covariance, (len(y), 1, 1)))

    def predict(self, estimate: Estimate, u: np.ndarray) -> Estimate:
        """One sample later, under the (N, nu) input."""
        f = jacobian(lambda x: self.plant.step(x, np.broadcast_to(u, (len(x), *u.shape))), estimate.x, self.state_scale)
        noise = self.process_variance[..., None] * np.eye(f.shape[-1])
        return Estimate(self.plant.step(estimate.x, u), f @ estimate.covariance @ f.mT + noise)

    def correct(self, estimate: Estimate, y: np.ndarray) -> Estimate:
        """Given the (N, ny) measurement. Joseph's form keeps the covariance positive with near-exact sensors."""
        x, p = estimate
        h, noise = jacobian(self.plant.output, x, self.state_scale), np.diag(self.sensor_variance)
        gain = np.linalg.solve(h @ p @ h.mT + noise, h @ p).mT
        kept = np.eye(x.shape[-1]) - gain @ h
        x = x + (gain @ (y - self.plant.output(x))[..., None])[..., 0]
        return Estimate(x, kept @ p @ kept.mT + gain @ noise @ gain.mT)

    def follow(self, y: np.ndarray, u: np.ndarray) -> np.ndarray:
        """The state after the inputs u, (N, T, nu), given y, which has T rows or T + 1."""
        with np.errstate(all="ignore"):
            estimate = self.start(y[:, 0])
            if isinstance(self.plant, CompiledPlant):
                noises = self.sensor_variance, np.broadcast_to(self.process_variance, estimate.x.shape)
                return self.plant.follow(estimate.x, self.start_covariance, y, u, *noises, self.state_scale)
            for k in range(u.shape[1]):
                estimate = self.predict(estimate, u[:, k])
                if k + 1 < y.shape[1]:
                    estimate = self.correct(estimate, y[:, k + 1])
        return estimate.x
