"""What a network's data show of where they lay and how noisy they were."""

import numpy as np

from metaici._util.differences import variation
from metaici.data.episode import Episode
from metaici.data.excerpts import excerpt
from metaici.estimation.profiling import KEPT_STATES, data_fields
from metaici.estimation.windows import Table
from metaici.learners.network.adaptation import CONTEXT_STEPS, errors_of, filtered
from metaici.learners.network.forecasts import EpisodeRows
from metaici.operators.network import NetworkPlant
from metaici.operators.weights import Weights
from metaici.systems.profile import Profile, data_range

WARMUP = 10


def network_profile(weights: Weights, task: list[Episode]) -> tuple[Profile, np.ndarray]:
    """Return the profile, and each output's rms error at the end of a forecast as a share of its spread."""
    table, plant = Table.of(task), NetworkPlant(weights.params, weights.constants)
    rows = EpisodeRows.of(excerpt(task, CONTEXT_STEPS), weights.constants)
    states, (errors, counts) = plant.on_circles(filtered(weights, rows)), errors_of(weights, rows)
    kept, scale = np.linspace(0, len(states) - 1, KEPT_STATES).astype(int), weights.constants["scale"][: task[0].ny]
    # Whatever uses a range divides by its width.
    y_range = data_range(table.y) + np.outer([-1, 1], scale * (np.ptp(table.y, axis=0) == 0))
    profile = Profile(
        **data_fields(table) | {"y_range": y_range, "y_mean": plant.on_circles(table.y.mean(axis=0))},
        warmup=np.array(WARMUP),
        states=states[kept],
        inputs=rows.u[kept],
        state_scale=scale,
        **filter_variances(weights),
    )
    error = np.sqrt((errors**2).sum(axis=0) / np.maximum(counts.sum(axis=0), 1)).max(axis=0)
    return profile, error / np.maximum(variation(table.y), scale / 2)


def filter_variances(weights: Weights) -> dict[str, np.ndarray]:
    """Return the fields of a profile that belong to its Kalman filter.

    They are those for which the learned gain G is the steady one: with S the variance of the innovations,
    R = (I - G) S for the sensors and Q = G S G' for the process.
    """
    innovation, doubt = weights.learned["variance"][0], np.diag(weights.learned["doubt"]).clip(1e-4, 0.95)
    return {
        "sensor_variance": doubt * innovation,
        "process_variance": (1 - doubt) ** 2 * innovation,
        "start_covariance": np.diag(doubt * innovation),
    }
