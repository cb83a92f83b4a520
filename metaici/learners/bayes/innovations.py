"""One plant's data through an extended Kalman filter: the likelihood of its parameters, and the derivatives of that.

    -2 log likelihood = sum over rows and outputs of log S + e^2 / S

The innovations e have the variances S, and are independent of the past. So feedback does not bias the fit, the
controller need not be known, and the plant may be unstable.

The plant is linearised along the states of the filter's previous pass, for all the rows at once. A pass is then a
linear filter, and repeating it converges to the extended one. Another noise model needs no evaluation of the plant.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, cast

import numpy as np

from metaici.codegen.jit import dense
from metaici.estimation.residuals import KNEE, huber
from metaici.estimation.windows import Table
from metaici.learners.bayes import kernels
from metaici.learners.bayes.noise import Noise
from metaici.operators.weights import Weights
from metaici.systems.compiled import Compiled

# Derivatives are formed for a stretch of rows with about this many entries, so memory does not grow with the data.
ENTRIES = 1_000_000
# Passes are repeated until one changes the cost by less than about this. Only a plant with corners needs many.
SETTLED, MOST_PASSES = 0.5, 7


@dataclass(frozen=True, eq=False)
class DelayedData:
    """One plant's episodes, with each input as it reaches the plant after its dead time."""

    table: Table
    dead_times: np.ndarray

    @cached_property
    def u(self) -> np.ndarray:
        """The (T, nu) delayed inputs. An episode's first input stands in for those before its start."""
        rows = np.arange(len(self.table.u))[:, None] - np.minimum(self.dead_times, self.table.age[:, None])
        return np.take_along_axis(self.table.u, rows, axis=0)

    @cached_property
    def unlogged_variance(self) -> np.ndarray:
        """The (T, nu) variance of `u`: zero where it was logged, and else that of its change over a dead time.

        The filter takes this error for white though it lasts for a dead time, so it counts that many times.
        """
        change = np.mean((self.u - self.table.u) ** 2, axis=0)
        return (self.table.age[:, None] < self.dead_times) * change * self.dead_times


@dataclass(frozen=True, eq=False)
class Linearisation:
    """A plant linearised along a reference: (T, n) states and (T, nu) loads. `starts` guesses each first state."""

    weights: Weights
    record: DelayedData
    states: np.ndarray
    loads: np.ndarray
    starts: np.ndarray

    @classmethod
    def first(cls, weights: Weights, table: Table) -> "Linearisation":
        """Linearise along the logged outputs, with the operator's first guess of the hidden states."""
        record = DelayedData(table, weights.operator.dead_times(table.u.shape[1]))
        with np.errstate(all="ignore"):
            states = np.nan_to_num(weights.operator.first_states(weights.core, table.y), posinf=0.0, neginf=0.0)
        return cls(weights, record, states, 0 * table.u, dense(states[table.first]))

    def with_dead_times(self, samples: np.ndarray) -> "Linearisation":
        """Return the same plant and reference under other dead times."""
        return replace(self, record=DelayedData(self.record.table, samples))

    def jacobian(self, rows: slice = slice(None), of_weights: bool = False) -> np.ndarray:
        """Return d step / d (x, u) along the reference, followed by d step / d theta if that is asked for."""
        plant = cast(Compiled, self.weights.core)
        with np.errstate(all="ignore"):
            return plant.jacobian("step", self.states[rows], self.inputs[rows], of_weights=of_weights)

    @cached_property
    def inputs(self) -> np.ndarray:
        """The (T, nu) inputs of the reference, loads included."""
        return self.record.u + self.loads

    @cached_property
    def next_states(self) -> np.ndarray:
        """The (T, n) states one step on from the reference."""
        with np.errstate(all="ignore"):
            return self.weights.core.step(self.states, self.inputs)

    @cached_property
    def affine_model(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The slopes and offsets of x+ = slopes (x, load) + offset, and the variance that unlogged inputs add."""
        slopes, n = self.jacobian(), self.states.shape[1]
        with np.errstate(all="ignore"):
            offsets = self.next_states - np.einsum("kij,kj->ki", slopes, np.hstack([self.states, self.loads]))
            return slopes, offsets, np.einsum("kij,kj->ki", slopes[..., n:] ** 2, self.record.unlogged_variance)


class Quadratic(NamedTuple):
    """A cost near theta: its change by a step d is 2 gradient' d + d' information d."""

    theta: np.ndarray
    information: np.ndarray
    gradient: np.ndarray

    def gradient_at(self, theta: np.ndarray) -> np.ndarray:
        """Return the `gradient` of the same cost about another point."""
        return self.gradient + (self.information @ (theta - self.theta)[..., None])[..., 0]


class Innovations:
    """One pass of the filter over a linearised plant.

    errors, variances: of the innovations, (T, ny). A missing sample has no error and an infinite variance.
    expected_variances: as `variances`, but a missing sample has the variance that its innovation would have had.
    states: the filtered states and then the disturbances, (T, N).
    cost: -2 log likelihood, with Huber's loss on outliers. It is infinite if the filter broke down.
    """

    def __init__(self, plant: Linearisation, noise: Noise) -> None:
        self.plant, self.noise, self.table = plant, noise, plant.record.table
        (_, offsets, further), (rows, ny), size = plant.affine_model, self.table.y.shape, len(noise.start_variance)
        self.errors, self.expected_variances = np.empty((2, rows, ny))
        self.gains, self.states = np.empty((rows, ny, size)), np.empty((rows, size))
        kernels.run_filter(
            self._model(slice(None)),
            (noise.variance("sensor"), noise.process_variance, dense(further), noise.start_variance),
            (dense(self.table.y), self.table.seen, dense(offsets), self.table.age, plant.starts),
            np.empty((3, size, size)),
            (self.errors, self.expected_variances, self.gains, self.states),
        )
        self.variances = np.where(self.table.seen, self.expected_variances, np.inf)
        with np.errstate(all="ignore"):
            self.standardised = self.errors / np.sqrt(self.variances)
            self.log_variances = np.where(self.table.seen, np.log(self.variances), 0.0)
            cost = float(self.log_variances.sum() + huber(self.standardised, np.array(KNEE)).sum())
        self.cost = cost if np.isfinite(cost) else np.inf

    def _model(self, rows: slice) -> tuple[np.ndarray, int, np.ndarray, np.ndarray]:
        slopes = self.plant.affine_model[0][rows]
        return slopes, slopes.shape[1] + self.noise.loads, self.noise.decay, self.noise.output_matrix

    @cached_property
    def weights(self) -> np.ndarray:
        """The (T, ny) weights under which the square of an innovation has the slope of its Huber loss."""
        return np.sqrt(KNEE / np.maximum(np.abs(self.standardised), KNEE) / self.variances)

    def stretches(self, columns: int) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield stretches of rows that suit this many columns, with the memory that `responses` carries across them."""
        size = self.states.shape[1]
        length, work = max(1, ENTRIES // (size * columns)), np.zeros((2, size, columns))
        return ((slice(row, row + length), work) for row in range(0, len(self.states), length))

    def responses(
        self, rows: slice, work: np.ndarray, directions: np.ndarray, forces: np.ndarray, start: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the (rows x ny, columns) change of the weighted predictions of y. See `kernels.respond`."""
        found = np.empty((len(forces), self.errors.shape[1], forces.shape[2]))
        filtered = self.gains[rows], self.weights[rows], self.table.age[rows]
        start = np.zeros(work.shape[1:]) if start is None else start
        kernels.respond(self._model(rows), filtered, dense(directions), dense(forces), start, work, found)
        return found.reshape(-1, forces.shape[2])

    def sensitivities(self, rows: slice, work: np.ndarray) -> np.ndarray:
        """Return the `responses` to each of the parameters theta."""
        n, first = self.plant.states.shape[1], self.plant.affine_model[0].shape[2]
        slopes = self.plant.jacobian(rows, of_weights=True)[..., first:]
        forces = slopes if slopes.size else np.zeros((len(slopes), n, work.shape[2]))  # No parameter has any effect.
        return self.responses(rows, work, np.broadcast_to(np.eye(n), (len(forces), n, n)), forces)

    @cached_property
    def quarters(self) -> Quadratic:
        """The Gauss-Newton approximation in theta of the cost of each quarter of the rows, with a leading axis."""
        theta, weighted = self.plant.weights.theta, (self.errors * self.weights).ravel()
        information, gradient = np.zeros((4, len(theta), len(theta))), np.zeros((4, len(theta)))
        edges, first = np.linspace(0, len(self.errors), 5).round().astype(int) * self.errors.shape[1], 0
        with np.errstate(all="ignore"):
            for rows, work in self.stretches(len(theta)):
                slopes = self.sensitivities(rows, work)
                for quarter, (start, stop) in enumerate(pairwise(edges.clip(first, first + len(slopes)))):
                    own = slopes[start - first : stop - first]
                    information[quarter] += own.T @ own
                    gradient[quarter] -= weighted[start:stop] @ own
                first += len(slopes)
        usable = np.isfinite(information.sum() + gradient.sum())
        return Quadratic(theta, *((information, gradient) if usable else map(np.zeros_like, (information, gradient))))

    @property
    def quadratic(self) -> Quadratic:
        """The Gauss-Newton approximation of the whole cost in theta."""
        theta, information, gradient = self.quarters
        return Quadratic(theta, information.sum(axis=0), gradient.sum(axis=0))

    def relinearised(self, smooth_starts: bool = False) -> "Innovations":
        """Pass again, each time along the states of the last pass, until the cost has settled.

        smooth_starts: first move the guess of each episode's first state to its estimate from the whole episode.
            A filter cannot know hidden states in its first rows, and would linearise the plant at the wrong point.
        """
        last, n = self, self.plant.states.shape[1]
        starts = self._smoothed_starts() if smooth_starts and self.cost < np.inf else self.plant.starts
        for _ in range(MOST_PASSES):
            if last.cost == np.inf:
                break
            states, loads = last.states[:, :n].copy(), np.zeros_like(self.table.u)
            states[self.table.first], loads[:, : self.noise.loads] = starts, last.states[:, n : n + self.noise.loads]
            before, last = last, Innovations(replace(self.plant, states=states, loads=loads, starts=starts), self.noise)
            if abs(last.cost - before.cost) < SETTLED * (1 + len(states) / 200):
                break
        return last

    def _smoothed_starts(self) -> np.ndarray:
        """Return each guess + P0 sum of (d prediction / d x0)' e / S, the fixed-point smoother's estimate of x0."""
        (rows, ny), n, size = self.errors.shape, self.plant.states.shape[1], self.states.shape[1]
        none = np.zeros((rows, n, 0)), np.zeros((rows, 0, n))
        slopes = self.responses(slice(None), np.zeros((2, size, n)), *none, np.eye(size, n)).reshape(rows, ny, n)
        pull = np.add.reduceat(np.einsum("kij,ki->kj", slopes, self.errors * self.weights), self.table.first)
        spread = self.noise.state_spread
        return self.plant.starts + np.nan_to_num(spread**2 * pull).clip(-3 * spread, 3 * spread)
