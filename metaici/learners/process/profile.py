"""What a `Process` model remembers of its data, and the variances of its Kalman filter."""

from dataclasses import replace

import numpy as np

from metaici._util.differences import jacobian, variation
from metaici.data.episode import Episode
from metaici.estimation.profiling import KEPT_STATES, data_fields, settling_rows
from metaici.estimation.windows import Table
from metaici.learners.process.weights import FilterNoise
from metaici.operators.weights import Weights
from metaici.systems.loops import split_delay
from metaici.systems.profile import Profile

# This share of each plant state's variance is added in each row. It lets the filter follow a plant that has changed.
PROCESS_NOISE = 1e-10


def process_profile(weights: Weights, task: list[Episode]) -> Profile:
    """Return the profile of a model. Its kept states are those at rest with outputs from across the data."""
    table = Table.of(task)
    kept = np.linspace(0, len(table.y) - 1, KEPT_STATES).astype(int)
    dead_time = split_delay(weights.system)[1].max(initial=0)
    scale = state_scale(weights, variation(table.y), variation(table.u))
    return Profile(
        **data_fields(table),
        warmup=np.array(settling_rows(task) + dead_time),
        states=weights.system.init(table.y[kept]),
        inputs=table.u[kept],
        state_scale=np.append(scale, np.tile(variation(table.u), dead_time)),
        **filter_variances(weights, scale),
    )


def state_scale(weights: Weights, y_spread: np.ndarray, u_spread: np.ndarray) -> np.ndarray:
    """Return the typical variation of each state behind the dead time, given that of y and u.

    It is the larger of the state's change with the output at rest, and its move in a few rows after a step of u.
    """
    core = replace(weights, params=weights.operator.sliding(weights.params)).core
    y, u = weights.constants["y_offset"], weights.constants["v_offset"]
    rest = core.init(y)
    x = np.tile(rest, (len(u), 1))
    for _ in range(8):
        x = core.step(x, u + np.diag(u_spread))
    return np.abs(np.vstack([core.init(y + np.diag(y_spread)), x]) - rest).max(axis=0) + 1e-9


def filter_variances(weights: Weights, scale: np.ndarray) -> dict[str, np.ndarray]:
    """Return the fields of a profile that belong to its Kalman filter, given the plant states' typical variation."""
    noise = FilterNoise(*weights.learned["filter_noise"].T)
    before = np.diag(np.concatenate([scale**2, noise.load_spread**2, noise.colour / (1 - noise.decay**2)]))
    # The filter starts at the rest state of its first y, so that y has been measured already.
    h = jacobian(split_delay(weights.loaded_system)[0].output, np.zeros(len(before)), np.ones(len(before)))
    gain = np.linalg.solve(h @ before @ h.T + np.diag(noise.sensor), h @ before).T
    left = np.eye(len(before)) - gain @ h
    return {
        "sensor_variance": noise.sensor,
        "process_variance": np.concatenate([PROCESS_NOISE * scale**2, noise.load, noise.colour]),
        "start_covariance": left @ before @ left.T + gain * noise.sensor @ gain.T,
    }
