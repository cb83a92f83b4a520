"""Constant disturbances as further states of the estimator, which is what frees MPC of steady-state offset.

With one disturbance for each output, the estimated output settles on the measured one whatever the true cause
of the mismatch is (Pannocchia and Rawlings, 2003).
"""

from dataclasses import replace
from typing import cast

import numpy as np
import scipy.linalg

from metaici.systems.disturbance import Disturbed
from metaici.systems.equilibria import linear_part
from metaici.systems.kalman import KalmanFilter


def with_disturbances(
    estimator: KalmanFilter, x: np.ndarray, u: np.ndarray, u_scale: np.ndarray, samples: float | None
) -> KalmanFilter:
    """Return the estimator with constant disturbances added as states, which it learns in about `samples` steps.

    Their directions are designed at the operating point (x, u).

    With `samples=None`, no disturbance is added.
    """
    directions = np.zeros((len(u) + len(estimator.sensor_variance), 0))
    if samples is not None:
        directions = _directions(estimator, x, u, u_scale, samples) / samples
    return _augmented(estimator, Disturbed(estimator.plant, *np.split(directions, [len(u)])), samples)


def with_same_disturbances(estimator: KalmanFilter, earlier: KalmanFilter, samples: float | None) -> KalmanFilter:
    """Return the estimator with the same disturbances as an `earlier` result of `with_disturbances`."""
    return _augmented(estimator, replace(cast(Disturbed, earlier.plant), plant=estimator.plant), samples)


def _augmented(estimator: KalmanFilter, plant: Disturbed, samples: float | None) -> KalmanFilter:
    ones = np.ones(plant.to_input.shape[1])
    return estimator.with_states(plant, ones, (samples or 0) * ones, 1e3 * ones)  # It starts as it would settle.


def _directions(
    estimator: KalmanFilter, x: np.ndarray, u: np.ndarray, u_scale: np.ndarray, samples: float
) -> np.ndarray:
    """Return (nu + ny, nd) offsets, each of which moves the settled filter's innovation by one standard deviation.

    That filter forgets in about `samples` steps. Under a model without process noise it would otherwise never forget,
    and the least offset would add up to a large innovation. The disturbances would then be far too small and slow.

    Inputs come first: an offset on the output of an integrating or unstable plant cannot stand in for a load.
    """
    plant, scale, n = estimator.plant, estimator.state_scale, len(x)
    y_scale, (a, b, c) = estimator.sensor_variance**0.5, linear_part(plant, x, u, np.append(scale, u_scale))
    a, b, c = a * scale / scale[:, None], b * u_scale / scale[:, None], c * scale / y_scale[:, None]
    ny, covariance = len(c), estimator.start_covariance / np.outer(scale, scale) + np.eye(n)
    fading = np.exp(1 / max(samples, 10))  # Any faster, and the variance of a hidden mode would grow past precision.
    # The error and the innovation that a constant (input, output) offset leaves. Unlike the algebraic Riccati
    # equation, this recursion also has an answer when the plant has a mode that no output shows.
    error, direct = np.zeros((n, len(u) + ny)), np.eye(ny, len(u) + ny, len(u))
    for _ in range(200):
        spread, innovation = c @ covariance @ c.T + np.eye(ny), c @ error + direct
        gain = a @ np.linalg.solve(spread, c @ covariance).T
        error = a @ error - gain @ innovation + np.pad(b, ((0, 0), (0, ny)))
        kept = a - gain @ c
        covariance = kept @ covariance @ kept.T + gain @ gain.T
        covariance = fading * covariance + np.diag(estimator.process_variance / scale**2)
    of_input, of_output = np.split(np.linalg.solve(np.linalg.cholesky(spread), innovation), [len(u)], axis=1)
    left, sizes, right = np.linalg.svd(of_input)
    rank = int(np.sum(sizes > 1e-6 * sizes[0]))
    inputs, outputs = right[:rank].T / sizes[:rank], np.linalg.pinv(left[:, rank:].T @ of_output, rcond=1e-6)
    return scipy.linalg.block_diag(u_scale[:, None] * inputs, y_scale[:, None] * outputs)
