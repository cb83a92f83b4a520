"""What moves a plant and its sensors besides the inputs, as the variances of a Kalman filter."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy.special

from metaici.estimation.residuals import FLOOR
from metaici.operators.weights import Weights
from metaici.systems.disturbance import Channels, NoiseModel

# Every noise model has a "sensor" part. These are the others, each with the sentence that describes it to the user.
OPTIONAL_PARTS = {
    "process": "White noise acts on the states.",
    "load": "An unmeasured load adds to the inputs.",
    "colour": "The sensors' noise is coloured, or an unmeasured load adds to the outputs.",
}
# Where a new part starts: its standard deviation as a share of its channel's scale, and any decay in a sample.
FIRST_GUESSES = {"process": (0.01,), "load": (0.01, 0.98), "colour": (0.003, 0.85)}
# The bounds on the log of a variance, in units of its channel's scale, and on the logit of a decay.
LEAST_LOG_VARIANCE, MOST_LOG_VARIANCE, LOGIT_REACH = -28.0, 14.0, 9.0


@dataclass(frozen=True, eq=False)
class Noise:
    """The noise model of the Kalman filter: loads, process noise, coloured noise and sensor noise.

    x+ = step(x, u + load) + process,  y = output(x) + colour + sensor.

    `sensor` and `process` are white. `load` and `colour` each obey d+ = decay d + white noise.

    parts: for each part that is present, a row with the log variance of each channel's white noise, in units of its
        scale. The two parts with a decay have its logit as a second row.
    scales: for every part, the typical size of each of its channels.
    state_spread: the standard deviation of an episode's first state about its guess.
    """

    parts: dict[str, np.ndarray]
    scales: dict[str, np.ndarray]
    state_spread: np.ndarray

    def with_part(self, name: str) -> "Noise":
        """Return this noise model with one more part, at its first guess."""
        size, *decay = FIRST_GUESSES[name]
        rows = np.array([2 * np.log(size), *scipy.special.logit(decay)])
        return self._with(name, np.outer(rows, np.ones(len(self.scales[name]))))

    def with_much_process_noise(self, pace: float) -> "Noise":
        """Return this noise model with process noise of a third of what a state moves in a sample, which is `pace`."""
        return self._with("process", np.full((1, len(self.scales["process"])), 2 * np.log(pace / 3)))

    def _with(self, name: str, rows: np.ndarray) -> "Noise":
        """Set one part. The parts keep one order, so a fit that is resumed from a file rounds as it did before."""
        parts = self.parts | {name: rows}
        return replace(self, parts={each: parts[each] for each in ("sensor", *OPTIONAL_PARTS) if each in parts})

    def without_part(self, name: str) -> "Noise":
        """Return this noise model without one of its parts."""
        return replace(self, parts={other: rows for other, rows in self.parts.items() if other != name})

    @property
    def vector(self) -> np.ndarray:
        """All the unknowns of the noise model, as one flat vector."""
        return np.concatenate(list(self.parts.values()), axis=None)

    @property
    def is_variance(self) -> np.ndarray:
        """Which entries of `vector` are log variances, and not logits of a decay."""
        return np.concatenate([np.indices(rows.shape)[0] == 0 for rows in self.parts.values()], axis=None)

    def at(self, vector: np.ndarray) -> "Noise":
        """Return the same parts with another `vector`, which is kept within its bounds."""
        parts, start = {}, 0
        for name, rows in self.parts.items():
            new = vector[start : (start := start + rows.size)].reshape(rows.shape)
            least = 2 * np.log(FLOOR) if name == "sensor" else LEAST_LOG_VARIANCE
            parts[name] = np.vstack([new[:1].clip(least, MOST_LOG_VARIANCE), new[1:].clip(-LOGIT_REACH, LOGIT_REACH)])
        return replace(self, parts=parts)

    def variance(self, name: str) -> np.ndarray:
        """Return the variance of a part's white noise, in the user's units. It is empty if the part is absent."""
        return np.exp(self.parts[name][0]) * self.scales[name] ** 2 if name in self.parts else np.zeros(0)

    @cached_property
    def loads(self) -> int:
        """The number of disturbances that act on inputs."""
        return len(self.variance("load"))

    @cached_property
    def decay(self) -> np.ndarray:
        """The decay of each disturbance: the loads, and then the colours."""
        rows = [self.parts[name][1] for name in ("load", "colour") if name in self.parts]
        return scipy.special.expit(np.concatenate([np.zeros(0), *rows]))

    @cached_property
    def process_variance(self) -> np.ndarray:
        """The variance of the white noise on each plant state and each disturbance."""
        on_states = self.variance("process")
        padding = np.zeros(len(self.state_spread) - len(on_states))
        return np.concatenate([on_states, padding, self.variance("load"), self.variance("colour")])

    @cached_property
    def start_variance(self) -> np.ndarray:
        """The variance of an episode's first states, and of its first disturbances, which are stationary."""
        stationary = self.process_variance[len(self.state_spread) :] / (1 - self.decay**2)
        return np.append(self.state_spread**2, stationary)

    def channels(self, nu: int) -> Channels:
        """Say where the disturbances act on a plant with nu inputs."""
        return Channels(nu, len(self.scales["sensor"]), len(self.decay), self.loads)

    @cached_property
    def output_matrix(self) -> np.ndarray:
        """The H of y = H (x, disturbances)."""
        on_states = np.eye(len(self.scales["sensor"]), len(self.state_spread))
        return np.hstack([on_states, self.channels(self.loads).to_output])

    def arrays(self, nu: int) -> dict[str, np.ndarray]:
        """Return what a model or a prior keeps of the noise. That includes any disturbances as a `NoiseModel`."""
        kept = {f"noise_parts/{name}": rows for name, rows in self.parts.items()}
        kept |= {f"noise_scales/{name}": scale for name, scale in self.scales.items()}
        if len(self.decay):
            # The filter computes its own gain from the variances, so no fitted gain is added to it.
            model = NoiseModel(self.channels(nu), self.decay, 0 * self.output_matrix.T)
            kept |= {name: np.array(value) for name, value in model._asdict().items()}
        return kept | {"state_spread": self.state_spread}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> "Noise":
        """Read back the result of `arrays`."""
        names = ("sensor", *OPTIONAL_PARTS)
        parts = {name: arrays[key] for name in names if (key := f"noise_parts/{name}") in arrays}
        return cls(parts, {name: arrays[f"noise_scales/{name}"] for name in names}, arrays["state_spread"])


def has_noise_variances(weights: Weights) -> bool:
    """Say whether these weights hold a `Noise`, as those of `EmpiricalBayes` do."""
    return "noise_parts/sensor" in weights.learned
