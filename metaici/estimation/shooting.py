"""Multiple shooting: one plant's data as a least-squares problem in the weights and in each window's initial state.

    cost(theta, x0) = sum over windows, time and channels of gain^2 huber(e) + |x0 / spread|^2

Here e is the closed-loop simulation error in y and u. The noise in the log never reaches the model's input, so
feedback does not bias the fit. A loop operator has no free x0, and starts from its own `init`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Self, TypeVar

import numpy as np

from closedloop_envs.system import System
from metaici._util.threads import spread
from metaici.data.alignment import Alignment
from metaici.estimation.levenberg_marquardt import Normal
from metaici.estimation.residuals import LAGS, huber, moments
from metaici.estimation.windows import Table, Windows
from metaici.operators.weights import Weights
from metaici.systems.compiled import Compiled
from metaici.systems.loops import Trajectory, run
from metaici.systems.sensitivities import sensitivities

T = TypeVar("T")
Runs = list[tuple[Trajectory, np.ndarray]]

# The last simulation of a task of up to this many rows is kept, since its cost and derivatives are wanted in turn.
KEPT_ROWS = 30_000


@dataclass(frozen=True, eq=False)
class MultipleShooting:
    """One plant's windows under its own dead times, with the current estimate of their (N, n) initial states.

    A `weighting` is (2, ny + nu): each channel's gain, and the error beyond which its loss is linear.
    """

    table: Table
    length: int
    dead_times: np.ndarray
    batches: list[Windows]
    starts: np.ndarray
    _last_run: list[tuple[Weights, Runs]] = field(default_factory=list, init=False, repr=False)

    @classmethod
    def of(cls, weights: Weights, table: Table, length: int) -> "MultipleShooting":
        """Cut the data under the operator's alignment and dead times, and start each window at its logged y."""
        table, dead_times = table.aligned(weights.operator.alignment), weights.operator.dead_times(table.u.shape[1])
        batches = require_windows(table.cut(length, dead_times), dead_times)
        y0 = table.y[first_rows(batches)]
        x0 = y0[:, :0] if table.as_loop else weights.operator.first_states(weights.core, y0)
        return cls(table, length, dead_times, batches, x0)

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays that a checkpoint must keep."""
        return {"length": np.array(self.length), "dead_times": self.dead_times, "starts": self.starts}

    @classmethod
    def from_arrays(cls, table: Table, arrays: dict[str, np.ndarray]) -> "MultipleShooting":
        """Rebuild a problem from its `arrays`."""
        length, dead_times = int(arrays["length"]), arrays["dead_times"]
        return cls(table, length, dead_times, table.cut(length, dead_times), arrays["starts"])

    def recut(self, weights: Weights, length: int | None = None, dead_times: np.ndarray | None = None) -> Self:
        """Cut windows of another length or under other dead times, and start each on the present trajectories."""
        length, dead_times = length or self.length, self.dead_times if dead_times is None else dead_times
        batches = require_windows(self._cut(length, dead_times), dead_times)
        starts = self.states(weights)[rows := first_rows(batches), : self.order]
        if (lost := ~np.isfinite(starts).all(axis=1)).any():
            guess = weights.operator.first_states(weights.core, self.table.y[rows[lost]])
            starts[lost] = np.pad(guess, ((0, 0), (0, self.order - guess.shape[1])))
        return replace(self, length=length, dead_times=dead_times, batches=batches, starts=starts)

    def aligned(self, alignment: Alignment) -> Self:
        """Return the same windows of the log under another alignment."""
        moved = replace(self, table=self.table.aligned(alignment))
        return replace(moved, batches=moved._cut(self.length, self.dead_times))

    def transform(self, matrix: np.ndarray, shift: np.ndarray) -> Self:
        """Return the problem of the same plant in the states `matrix` x + `shift`, of which there may be more."""
        return replace(self, starts=self.starts @ matrix.T + shift)

    def move(self, start_step: np.ndarray, own_step: np.ndarray) -> Self:
        """Add these steps to the initial states and to the parameters of any noise model."""
        return replace(self, starts=self.starts + start_step)

    def result(self, weights: Weights) -> Weights:
        """Return the weights with this problem's dead times and noise model."""
        return weights.with_dead_times(self.dead_times).with_noise_model(None)

    @property
    def order(self) -> int:
        """The number of free coordinates in each initial state."""
        return self.starts.shape[1]

    @property
    def plant_order(self) -> int:
        """The number of those that belong to the plant, and not to a noise model."""
        return self.order

    @property
    def own_unknowns(self) -> int:
        """The number of the noise model's parameters, which follow theta in the normal equations."""
        return 0

    @property
    def own_freedom(self) -> int:
        """The number of the noise model's parameters that are free."""
        return 0

    def start_cost(self, weights: Weights) -> float:
        """Return the part of the cost that pays for fitting the initial states, if the criterion has one."""
        return 0.0

    def states(self, weights: Weights) -> np.ndarray:
        """Return the state at each row of the table, and NaN in rows that no window covers."""
        return self._by_row([simulated.states for simulated, _ in self._runs(weights)])

    def errors(self, weights: Weights) -> np.ndarray:
        """Return the error in y at each row of the table, and NaN where there is none."""
        found = self._by_row([errors[..., : self.table.y.shape[1]] for _, errors in self._runs(weights)])
        return np.where(self.table.seen, found, np.nan)

    def moments(self, weights: Weights) -> np.ndarray:
        """Return the `residuals.moments` of the errors in (y, u)."""
        total = np.zeros((2 + LAGS, len(self.table.variation)))
        for batch, (_, errors) in zip(self.batches, self._runs(weights), strict=True):
            sums = moments(errors[..., : self._matched], batch.scored[..., : self._matched])
            total[: len(sums), : sums.shape[1]] += sums
        return total

    def first_losses(self, weights: Weights, rows: int, knee: np.ndarray) -> np.ndarray:
        """Return the count and the sum of huber(e) for each channel of (y, u), in each episode's first `rows` rows."""
        total = np.zeros((2, len(knee)))
        if rows > self.dead_times.max():
            for batch, (_, errors) in zip(self.batches, self._runs(weights), strict=True):
                early = self.table.age[batch.rows] < rows
                scored, found = (array[early][:, : self._matched] for array in (batch.scored, errors))
                total[:, : found.shape[1]] += scored.sum(axis=0), huber(found, knee[: found.shape[1]]).sum(axis=0)
        return total

    def cost(self, weights: Weights, weighting: np.ndarray) -> float:
        """Return the cost of all the windows, which is infinite if the simulation diverges."""
        return float(self.costs(weights, weighting).sum() + weights.restraint[0] ** 2)

    def costs(self, weights: Weights, weighting: np.ndarray) -> np.ndarray:
        """Return each window's share of the cost."""
        parts = []
        with np.errstate(all="ignore"):
            for batch, (_, errors) in zip(self.batches, self._runs(weights), strict=True):
                gain, knee = self._weighting(batch, weighting)
                parts.append(huber(_channels_first(errors), knee[:, None, None]).sum(axis=2).T @ gain**2)
            costs = np.concatenate(parts) + self.starts**2 @ self._precision(weights)
        return np.where(np.isnan(costs), np.inf, costs)

    def normal(self, weights: Weights, weighting: np.ndarray, of_weights: bool = True) -> Normal:
        """Return the normal equations at these weights. Without `of_weights`, they are in the initial states alone."""
        n, precision = self.order, self._precision(weights)

        def sums(index: int) -> tuple[np.ndarray, np.ndarray]:
            gram, own = 0.0, 0.0
            with np.errstate(all="ignore"):  # Overflow is an answer here, not a fault.
                for _, rows in self.jacobians(weights, weighting, index, of_weights):
                    flat, by_window = rows.reshape(-1, rows.shape[3]), rows.reshape(len(rows), -1, rows.shape[3])
                    gram, own = gram + flat.T @ flat, own + by_window[..., :n].mT @ by_window
            return np.asarray(gram), np.asarray(own)

        if len(self.table.y) <= KEPT_ROWS:
            self._runs(weights)  # Once, before the threads ask for it.
        grams, owns = zip(*self._each(sums), strict=True)
        gram, own = sum(grams[1:], grams[0]), np.concatenate(owns)
        own[..., :n] += np.diag(precision)
        own[..., -1] += precision * self.starts
        # The errors come last in the rows, and first in `Normal`.
        columns = np.array([*range(n), len(gram) - 1, *range(n, len(gram) - 1)])
        gram = gram[columns[n:]][:, columns[n:]]
        if of_weights:
            rows = self._penalty_rows(weights)
            gram += rows.T @ rows
        return Normal.of(gram, own[..., columns])

    def jacobians(
        self, weights: Weights, weighting: np.ndarray, index: int, of_weights: bool = True
    ) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield each stretch of a batch's time, with the weighted (N, rows, channels, [de/dx0, de/dtheta, e])."""
        batch, system = self.batches[index], self._system(weights)
        simulated, errors = self._runs(weights)[index] if len(self.table.y) <= KEPT_ROWS else self._run(weights, index)
        gain, knee = self._weighting(batch, weighting)
        # Under this weight, the square of an error has the slope of its Huber loss.
        share = np.sqrt(np.minimum(1.0, knee[:, None, None] / (np.abs(_channels_first(errors)) + 1e-300)))
        weight = batch.scored * (gain[:, None, None] * share).transpose(1, 2, 0)
        y0 = self.table.y[batch.rows[:, 0]] if self.table.as_loop else None
        if isinstance(system, Compiled):
            parts = sensitivities(system, batch.drive, simulated, weight, of_weights, y0)
        else:
            slopes = system.sensitivities(y0, batch.drive.forced)  # type: ignore[attr-defined]
            weighted = np.where(batch.scored[..., None], slopes * weight[..., None], 0.0)
            parts = iter([(slice(None), np.concatenate([weighted, weight[..., None]], axis=-1))])
        for rows, part in parts:
            part[..., -1] = weight[:, rows] * errors[:, rows]
            yield rows, part

    def reduced_jacobian(
        self, weights: Weights, weighting: np.ndarray, index: int, root: np.ndarray | None = None
    ) -> np.ndarray:
        """Return a batch's weighted (N, T + 1, channels, [e, de/dtheta root]), less what initial states explain."""
        n, parts = self.order, []
        for _, p in self.jacobians(weights, weighting, index):
            parts.append(
                np.concatenate([p[..., :n], p[..., -1:], p[..., n:-1] if root is None else p[..., n:-1] @ root], -1)
            )
        rows = np.concatenate(parts, axis=1)
        flat = rows.reshape(len(rows), -1, rows.shape[3])
        own = flat[..., :n].mT @ flat
        own[..., :n] += np.diag(self._precision(weights))
        left = flat[..., n:] - flat[..., :n] @ Normal.of(np.zeros((rows.shape[3] - n,) * 2), own).solved
        return left.reshape(*rows.shape[:3], -1)

    def with_best_starts(self, weights: Weights, weighting: np.ndarray, iterations: int = 3) -> Self:
        """Fit the initial states alone. Windows are independent, so each keeps its own best step."""
        if not self.order:
            return self
        problem, costs = self, self.costs(weights, weighting)
        stride = np.ones((len(costs), 1))
        for _ in range(iterations):
            normal, usable = problem.normal(weights, weighting, of_weights=False), np.isfinite(costs)
            if normal.saving < 0.01 * costs[usable].sum():
                break
            starts = problem.starts - stride * normal.solved[..., 0]
            trial = (moved := replace(problem, starts=starts)).costs(weights, weighting)
            better = (trial < costs)[:, None]
            problem = moved if better.all() else replace(problem, starts=np.where(better, starts, problem.starts))
            costs, stride = np.minimum(trial, costs), np.where(better, 1.0, stride / 4)
        return problem

    # `PredictionError` overrides the six methods below.

    def _system(self, weights: Weights) -> System:
        return weights.core

    def _cut(self, length: int, dead_times: np.ndarray) -> list[Windows]:
        return self.table.cut(length, dead_times)

    @property
    def _matched(self) -> int | None:
        """The number of a batch's first channels that are logged signals, or None if all are."""
        return None

    def _weighting(self, batch: Windows, weighting: np.ndarray) -> np.ndarray:
        return weighting[:, : batch.logged.shape[2]]

    def _precision(self, weights: Weights) -> np.ndarray:
        return weights.start_precision * np.ones(self.order)

    def _penalty_rows(self, weights: Weights) -> np.ndarray:
        """Return the errors that are no data, in standard deviations, each in a row with its derivatives."""
        error, slopes = weights.restraint
        return np.zeros((0, 1 + len(weights.theta))) if slopes is None else np.append(error, slopes)[None]

    @cached_property
    def _first_states(self) -> list[np.ndarray]:
        ends = accumulate(len(batch.rows) for batch in self.batches)
        return [self.starts[end - len(batch.rows) : end] for batch, end in zip(self.batches, ends, strict=True)]

    def _each(self, function: Callable[[int], T]) -> list[T]:
        return spread(function, range(len(self.batches)))

    def _run(self, weights: Weights, index: int) -> tuple[Trajectory, np.ndarray]:
        """Return a batch's simulation and its errors, which are zero where nothing is scored."""
        batch, system = self.batches[index], self._system(weights)
        with np.errstate(all="ignore"):
            x0 = system.init(self.table.y[batch.rows[:, 0]]) if self.table.as_loop else self._first_states[index]
            simulated, errors = run(system, x0, batch.drive), -batch.logged
            outputs = simulated.y.shape[2]
            errors[..., :outputs] += simulated.y
            errors[:, :-1, outputs:] += simulated.u[..., : errors.shape[2] - outputs]
        return simulated, np.where(batch.scored, errors, 0.0)

    def _runs(self, weights: Weights) -> Runs:
        """Return each batch's `_run`, from memory if these are the weights of the last call."""
        for known, runs in self._last_run:
            if known.operator is weights.operator and np.array_equal(known.theta, weights.theta):
                return runs
        runs = self._each(lambda index: self._run(weights, index))
        if len(self.table.y) <= KEPT_ROWS:
            self._last_run[:] = [(weights, runs)]
        return runs

    def _by_row(self, arrays: list[np.ndarray]) -> np.ndarray:
        found = np.full((len(self.table.y), arrays[0].shape[2]), np.nan)
        for batch, array in zip(self.batches, arrays, strict=True):
            real = np.arange(batch.rows.shape[1]) <= batch.drive.steps[:, None]
            found[batch.rows[real]] = array[real]
        return found


def _channels_first(errors: np.ndarray) -> np.ndarray:
    """Move the channels to the first axis, as NumPy broadcasts slowly over a short last one."""
    return np.ascontiguousarray(errors.transpose(2, 0, 1))


def first_rows(batches: list[Windows]) -> np.ndarray:
    """Return the row of the table at which each window starts."""
    return np.concatenate([batch.rows[:, 0] for batch in batches])


def require_windows(batches: list[Windows], dead_times: np.ndarray) -> list[Windows]:
    """Return the batches, or raise `ValueError` if the dead time has left none."""
    if not batches:
        raise ValueError(f"A dead time of {dead_times.max()} samples needs an episode longer than that. Record more.")
    return batches
