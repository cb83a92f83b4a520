"""The prediction-error criterion: multiple shooting on the plant's one-step predictor.

    z+ = f(z + K e, u[k - dead times]),    e = y - h(z),    z = (x, d),    d+ = decay d

The gain K and the loads' decay are the plant's own unknowns. With an adequate noise model the innovations e are white
and independent of the past, so feedback does not bias the fit, and the controller need not be known.
"""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Self

import numpy as np
import scipy.linalg

from metaici._util.differences import variation
from metaici.estimation.shooting import MultipleShooting, first_rows, require_windows
from metaici.estimation.windows import LONGEST_WINDOW, Table, Windows
from metaici.operators.weights import Weights
from metaici.systems.compiled import Compiled
from metaici.systems.disturbance import Channels, NoiseModel
from metaici.systems.kalman import fading_gain
from metaici.systems.loops import Drive

# On shorter episodes, a free initial state leaves nothing for a noise model to explain.
SHORTEST = 24
# The prior standard deviation of the gain, with states, loads and outputs of unit size.
GAIN_STD = 100.0
# That of a decay that is held at 1, which makes the load a random walk.
HELD = 1e-9


def can_predict(table: Table) -> bool:
    """Return whether the episodes are long enough for a noise model, and are those of a plant and not a loop."""
    return not table.as_loop and np.average(table.steps, weights=table.steps) >= SHORTEST


@dataclass(frozen=True, eq=False, kw_only=True)
class PredictionError(MultipleShooting):
    """One plant's data as a least-squares problem in its innovations. Each initial state ends with the loads.

    load_size: the rms of each load. Each window's loads count as one draw of that size about zero, which makes the
        plant that at the mean load. Nothing else tells a lasting load from an offset of the plant.
    prior: the mean and the standard deviation of the noise model's parameters.
    """

    noise: NoiseModel
    load_size: np.ndarray
    prior: tuple[np.ndarray, np.ndarray]

    @classmethod
    def start(cls, weights: Weights, table: Table, noise: NoiseModel | tuple[float, bool]) -> "PredictionError":
        """Set the problem up from a noise model, or from the pair (predictor's slowest pole, whether it has loads)."""
        table = table.aligned(weights.operator.alignment)
        (ny, nu), dead_times = (table.y.shape[1], table.u.shape[1]), weights.operator.dead_times(table.u.shape[1])
        channels = noise[0] if isinstance(noise, NoiseModel) else Channels(nu, ny, ny * noise[1], min(table.driven, ny))
        batches = require_windows(_windows(table, LONGEST_WINDOW, dead_times, channels.loads), dead_times)
        picks = np.linspace(0, len(table.y) - 1, 16).astype(int)
        x = weights.operator.first_states(weights.core, table.y[np.append(picks, first_rows(batches))])
        z, y_size = np.pad(x, ((0, 0), (0, channels.loads))), table.variation[:ny]
        load_size = np.append(table.variation[ny:][: channels.on_inputs], y_size[channels.on_inputs :])[
            : channels.loads
        ]
        size = np.append(variation(x), load_size)
        if not isinstance(noise, NoiseModel):
            pole, noise = noise[0], NoiseModel(channels, np.ones(channels.loads), np.zeros((len(size), ny)))
            blind = weights.predictor(noise)
            f = blind.jacobian("step", z[:16], _inputs(table, picks)).mean(axis=0) * size / size[:, None]
            h = blind.jacobian("output", z[:16]).mean(axis=0)[:ny] * size / y_size[:, None]
            noise = noise._replace(gain=fading_gain(f, h, pole) * size[:, None] / y_size)
        std = np.append(np.where(noise.decay == 1, HELD, 1.0), GAIN_STD * size[:, None] / y_size)
        own = {"noise": noise, "load_size": load_size, "prior": (noise.parameters, std)}
        return cls(table, LONGEST_WINDOW, dead_times, batches, z[16:], **own)  # type: ignore[arg-type]

    def arrays(self) -> dict[str, np.ndarray]:
        own = {name: np.array(value) for name, value in self.noise._asdict().items()}
        return super().arrays() | own | {"load_size": self.load_size, "prior": np.array(self.prior)}

    @classmethod
    def from_arrays(cls, table: Table, arrays: dict[str, np.ndarray]) -> "PredictionError":
        noise, length, dead_times = NoiseModel.of(arrays), int(arrays["length"]), arrays["dead_times"]
        batches = _windows(table, length, dead_times, noise.channels.loads)
        own = {"noise": noise, "load_size": arrays["load_size"], "prior": tuple(arrays["prior"])}
        return cls(table, length, dead_times, batches, arrays["starts"], **own)  # type: ignore[arg-type]

    def transform(self, matrix: np.ndarray, shift: np.ndarray) -> Self:
        loads, y_size = self.noise.channels.loads, self.table.variation[: self.table.y.shape[1]]
        whole = scipy.linalg.block_diag(matrix, np.eye(loads))
        noise, size = self.noise._replace(gain=whole @ self.noise.gain), np.ones(len(matrix))
        size[: len(y_size)] = y_size
        std = np.append(self.prior[1][:loads], GAIN_STD * np.append(size, self.load_size)[:, None] / y_size)
        starts = self.starts @ whole.T + np.append(shift, np.zeros(loads))
        return replace(self, starts=starts, noise=noise, prior=(noise.parameters, std))

    def move(self, start_step: np.ndarray, own_step: np.ndarray) -> Self:
        free = self.prior[1] > HELD
        return replace(
            self, starts=self.starts + start_step, noise=self.noise.at(self.noise.parameters + free * own_step)
        )

    def with_fading_loads(self) -> Self:
        """Return the problem with the loads' decay free to differ from 1."""
        mean, std = self.prior
        return replace(self, prior=(mean, np.where(std > HELD, std, 1.0)))

    def with_found_loads(self, weights: Weights) -> Self:
        """Return the problem with `load_size` as the data show it, and not as large as it might be."""
        loads = self.states(weights)[:, self.plant_order :]
        return replace(self, load_size=np.hypot(np.sqrt(np.nanmean(loads**2, axis=0)), 1e-3 * self.load_size))

    def result(self, weights: Weights) -> Weights:
        return weights.with_dead_times(self.dead_times).with_noise_model(self.noise)

    @property
    def plant_order(self) -> int:
        return self.order - self.noise.channels.loads

    @property
    def own_unknowns(self) -> int:
        return len(self.prior[0])

    @property
    def own_freedom(self) -> int:
        return int(np.sum(self.prior[1] > HELD))

    def cost(self, weights: Weights, weighting: np.ndarray) -> float:
        cost, (mean, std) = super().cost(weights, weighting), self.prior
        if not np.isfinite(cost):
            return np.inf
        return cost + self.start_cost(weights) + float(np.sum(((self.noise.parameters - mean) / std) ** 2))

    def _system(self, weights: Weights) -> Compiled:
        return weights.predictor(self.noise)

    def _cut(self, length: int, dead_times: np.ndarray) -> list[Windows]:
        return _windows(self.table, length, dead_times, self.noise.channels.loads)

    @property
    def _matched(self) -> int:
        return self.table.y.shape[1]

    def _weighting(self, batch: Windows, weighting: np.ndarray) -> np.ndarray:
        of_loads = [1 / (self.load_size * batch.rows.shape[1] ** 0.5), np.inf + self.load_size]
        return np.concatenate([weighting[:, : self._matched], of_loads], axis=1)

    def _precision(self, weights: Weights) -> np.ndarray:
        return np.append(weights.start_precision * np.ones(self.plant_order), np.zeros(self.noise.channels.loads))

    def _penalty_rows(self, weights: Weights) -> np.ndarray:
        (mean, std), size = self.prior, len(weights.theta)
        restraint, (errors, slopes) = super()._penalty_rows(weights), self._start_terms(weights, True)
        rows = np.zeros((len(mean) + len(restraint), 1 + size + len(mean)))
        rows[: len(mean), 0], rows[: len(mean), 1 + size :] = (self.noise.parameters - mean) / std, np.diag(1 / std)
        rows[len(mean) :, : 1 + size] = restraint
        return np.concatenate([rows, np.column_stack([errors, slopes])])

    def start_cost(self, weights: Weights) -> float:
        """Return what the exact -2 log likelihood adds for unknown initial states, in windows of T steps:

            log det (the information about an initial state) = sum over k from 1 to T of (trace F^k)^2 / k,

        F being the predictor's mean Jacobian. Without it, a slow or unstable predictor could use a finely set initial
        state to foresee the noise. The sum is taken at four k in each octave. At the powers of 2 alone, three unstable
        poles can cancel each other's traces, and a fit with several outputs finds them.
        """
        with np.errstate(all="ignore"):
            return float(np.nan_to_num(np.sum(self._start_terms(weights)[0] ** 2), nan=np.inf, posinf=np.inf))

    def _start_terms(self, weights: Weights, with_slopes: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Return the terms whose squares make up `start_cost`, and their derivatives in theta and the noise model."""
        system, drive = self._system(weights), self.batches[0].drive
        times = np.arange(4) * drive.steps[0] // 4
        z, inputs = self._runs(weights)[0][0].states[0, times], drive.forced[0, times]
        inputs[:, -self._matched :] = 1.0
        n, steps = z.shape[1], int(drive.steps[0])
        strides = [system.jacobian("step", z, inputs).sum(axis=0) / len(z)]
        for _ in range(steps.bit_length() - 3):
            strides.append(strides[-1] @ strides[-1])
        # k = m 2^j, and each k stands for 2^j of them.
        powers = np.empty((8, len(strides), n, n))
        powers[0], powers[1] = np.eye(n), strides
        for i in range(2, 8):
            powers[i] = powers[i - 1] @ powers[1]
        m, j = np.ogrid[1:8, : len(strides)]
        kept = ((m > 3) | (j == 0)) & (m << j <= steps)
        scale = np.sqrt(len(self.starts) / m * kept)[kept]
        errors = scale * np.trace(powers[1:], axis1=2, axis2=3)[kept]
        if not with_slopes:
            return errors, errors[:0]
        # d trace F^k = k trace(F^(k-1) dF), and column j of dF is the change of the weights' Jacobian along state j.
        below = (powers[:-1] @ np.array([*accumulate(strides[:-1], np.matmul, initial=np.eye(n))]))[kept]
        nudge = 1e-5 * np.append(self.table.variation[: self._matched], np.ones(n))[:n] + 1e-7 * np.abs(z).max(axis=0)
        shifted = z + np.eye(n + 1, n, -1)[:, None] * nudge
        slopes = system.jacobian("step", shifted, inputs + 0 * shifted[..., :1], of_weights=True)[..., n:].sum(axis=1)
        change = (slopes[1:] - slopes[0]) / (len(z) * nudge[:, None, None])
        return errors, (scale * (m << j)[kept])[:, None] * below.reshape(len(below), -1) @ change.reshape(n * n, -1)


def _inputs(table: Table, rows: np.ndarray) -> np.ndarray:
    return np.concatenate([table.u[rows], table.y[rows], np.ones_like(table.y[rows])], axis=-1)


def _windows(table: Table, length: int, dead_times: np.ndarray, loads: int) -> list[Windows]:
    """Cut windows for a predictor, which the log alone drives. Its outputs are matched to y, and its loads to zero."""
    batches = []
    for drive, rows, y, seen in table.cut(length, dead_times, closed=False):
        inputs = np.concatenate([drive.acting(drive.forced), y[:, :-1], seen[:, :-1]], axis=-1)
        real = np.repeat((np.arange(rows.shape[1]) <= drive.steps[:, None])[..., None], loads, axis=-1)
        logged, scored = np.concatenate([y, 0.0 * real], axis=-1), np.concatenate([seen, real], axis=-1)
        batches.append(Windows(Drive.open(inputs, 0)._replace(steps=drive.steps), rows, logged, scored))
    return batches
