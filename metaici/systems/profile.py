"""What a model remembers of its data: where they lay, and how noisy they were."""

from dataclasses import dataclass, field, replace

import numpy as np

from closedloop_envs.system import Controller, System
from metaici._util.differences import variation
from metaici.data.checks import stack
from metaici.data.episode import Episode, same_controller
from metaici.systems.kalman import KalmanFilter
from metaici.systems.loops import split_delay

# The edges of the bands of `move_energy`, in radians per sample.
OCTAVES = np.pi * 2.0 ** np.arange(-16, 1)


@dataclass(frozen=True, eq=False)
class Profile:
    """A summary of a model's training data: their ranges, operating point and noise, and a sample of their states.

    Every field is an array in the user's units, so that the profile can be saved as it is.
    """

    y_range: np.ndarray  # (2, ny): lowest and highest
    u_range: np.ndarray
    y_mean: np.ndarray
    u_mean: np.ndarray
    r_mean: np.ndarray  # under the model's controller
    r_rest: np.ndarray  # r where it is a constant bias or a measured disturbance, and else 0
    setpoint: np.ndarray  # the median under the model's controller
    longest: np.ndarray  # steps of the longest episode
    warmup: np.ndarray  # samples that the estimator needs to settle
    states: np.ndarray  # (KEPT_STATES, n): plant states from across the data
    inputs: np.ndarray  # the u at those states
    state_scale: np.ndarray
    # For the filter, whose states are the plant's and any loads. It needs none for the queue of past inputs.
    sensor_variance: np.ndarray
    process_variance: np.ndarray
    start_covariance: np.ndarray
    excitation: np.ndarray = field(default_factory=lambda: np.zeros(()))  # the `move_energy`; 0 in older files

    def extend(self, episodes: list[Episode], controller: Controller | None) -> "Profile":
        """Return the profile with its ranges widened to further episodes, and the operating point of their last
        controller.

        `controller` is the one that the model has had so far.
        """
        y, u = np.vstack([self.y_range, stack(episodes, "y_filled")]), np.vstack([self.u_range, stack(episodes, "u")])
        wider = replace(self, y_range=data_range(y), u_range=data_range(u))
        wider = replace(wider, excitation=self.excitation + move_energy(episodes))
        last = leading(episodes)
        if last.controller is None:
            return wider
        if same_controller(last.controller, controller):
            return replace(wider, setpoint=np.median(last.setpoint, axis=0))
        return replace(wider, **operating_point(under_leading(episodes)))

    def filter(self, plant: System, gain: np.ndarray | None = None) -> KalmanFilter:
        """Return the Kalman filter for this plant, including any load states. `gain` is the gain of its noise model."""
        size = len(self.start_covariance)
        # A load is as large as it was in the data; the scale only sets the step of a difference.
        own = len(self.state_scale) - split_delay(plant)[1].max(initial=0) * len(self.u_mean)
        loads = np.sqrt(np.diag(self.start_covariance))[own:] + 1e-9
        scale = self.state_scale[:size] if gain is None else np.append(self.state_scale[:own], loads)
        return KalmanFilter(plant, self.sensor_variance, self.process_variance, self.start_covariance, scale, gain)

    def with_longer_queue(self, samples: int) -> "Profile":
        """Return the profile of the same plant under a longest dead time that is this many samples longer."""
        width = len(self.state_scale) + samples * len(self.u_mean)
        states = np.hstack([self.states, np.tile(self.inputs, max(samples, 0))])[:, :width]
        scale = np.append(self.state_scale, np.tile(variation(self.inputs), max(samples, 0)))[:width]
        return replace(self, states=states, state_scale=scale)

    def escaped(self, y: np.ndarray) -> np.ndarray:
        """Return which of the (N, T, ny) runs diverge, by leaving the data's range by more than ten times its width."""
        low, high = self.y_range
        return ~((y > low - 10 * (high - low)) & (y < high + 10 * (high - low))).all(axis=(1, 2))


def data_range(rows: np.ndarray) -> np.ndarray:
    """Return the minimum and the maximum of each column, as a (2, columns) array."""
    return np.stack([rows.min(axis=0), rows.max(axis=0)])


def move_energy(episodes: list[Episode]) -> np.ndarray:
    """Return the spectrum of the input's changes, as the mean |DFT of u[k] - u[k-1]|^2 in each of the `OCTAVES`.

    The result is (bands, nu). A step of size s adds s^2 to every band.
    """
    energy = np.zeros((len(OCTAVES) - 1, episodes[0].nu))
    for episode in episodes:
        size = 2 ** (len(episode).bit_length() + 1)
        total = np.cumsum(np.abs(np.fft.rfft(np.diff(episode.u, axis=0, prepend=episode.u[:1]), size, axis=0)) ** 2, 0)
        edges = OCTAVES * size / (2 * np.pi)
        energy += np.transpose([np.diff(np.interp(edges, np.arange(len(c)), c)) / np.diff(edges) for c in total.T])
    return energy


def leading(episodes: list[Episode]) -> Episode:
    """Return the last episode that has a controller, or else the last one.

    The model takes that episode's controller.
    """
    return next((episode for episode in reversed(episodes) if episode.controller is not None), episodes[-1])


def under_leading(episodes: list[Episode]) -> list[Episode]:
    """Return the episodes that ran under the same controller as the last closed-loop episode."""
    controller = leading(episodes).controller
    return [episode for episode in episodes if same_controller(episode.controller, controller)]


def operating_point(episodes: list[Episode]) -> dict[str, np.ndarray]:
    """Return the profile's fields `r_mean`, `r_rest` and `setpoint`, for episodes under one controller."""
    r, driven = stack(episodes, "r"), episodes[0].nu - episodes[0].disturbances
    stays = (np.ptp(r, axis=0) == 0) | (np.arange(r.shape[1]) >= driven)
    setpoint = np.median(stack(episodes, "setpoint"), axis=0)
    return {"r_mean": r.mean(axis=0), "r_rest": r.mean(axis=0) * stays, "setpoint": setpoint}
