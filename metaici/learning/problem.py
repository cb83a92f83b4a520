"""One task as a least-squares problem: the closed-loop simulation error in y and u over windows.

    cost(theta, x0) = sum over windows and time of |gain ((y, u) simulated from x0 - (y, u) logged)|^2 + |x0 / spread|^2

Each window of a plant has a free first state x0. A loop operator starts from its own `init` instead.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from metaici.data.episode import Episode
from metaici.learning.sensitivities import sensitivities
from metaici.learning.windows import Table, Windows
from metaici.loops import Trajectory, run
from metaici.operators.contract import Weights


class Normal(NamedTuple):
    """Gauss-Newton's J'J and J'e of one task, in blocks for the parameters (t) and the first states (x)."""

    tt: np.ndarray  # (P, P)
    t: np.ndarray  # (P,)
    xt: np.ndarray  # (N, n, P)
    xx: np.ndarray  # (N, n, n)
    x: np.ndarray  # (N, n)

    def eliminate(self, damping: float) -> "Reduced":
        """Remove the first states by a Schur complement."""
        diagonal = np.einsum("wii->wi", self.xx)
        damped = self.xx + ((damping + 1e-11) * diagonal + 1e-200)[..., None] * np.eye(self.x.shape[1])
        solved = np.linalg.solve(damped, np.concatenate([self.x[..., None], self.xt], axis=-1))
        rows = self.x.size
        removed = self.xt.reshape(rows, len(self.t)).T @ solved.reshape(rows, 1 + len(self.t))
        return Reduced(self.tt - removed[:, 1:], self.t - removed[:, 0], solved)


class Reduced(NamedTuple):
    """A task's normal equations in the parameters alone."""

    matrix: np.ndarray
    gradient: np.ndarray
    solved: np.ndarray

    def start_step(self, theta_step: np.ndarray) -> np.ndarray:
        """The move of the first states that goes with a move of the parameters."""
        return -self.solved[..., 0] - self.solved[..., 1:] @ theta_step


@dataclass(frozen=True, eq=False)
class Problem:
    """A task's windows, with the current estimate of their (N, n) first states."""

    table: Table
    batches: list[Windows]
    starts: np.ndarray
    hold_out: bool

    @classmethod
    def of(cls, weights: Weights, task: list[Episode] | Table, length: int, hold_out: bool = False) -> "Problem":
        """Windows that start at the logged y, with hidden states as in the plant's rest state at its mean."""
        table = task if isinstance(task, Table) else Table.of(task, weights.operator.kind == "loop")
        delay, ny = weights.operator.dead_time(), table.y.shape[1]
        batches = table.cut(length, delay)
        if not batches:
            raise ValueError(f"A dead time of {delay} samples needs an episode longer than that.")
        y0 = table.y[_first_rows(batches)]
        if table.as_loop:
            return cls(table, batches, y0[:, :0], hold_out)
        if hasattr(weights.system, "network"):  # y leads its state, and a search for rest would be wasted.
            return cls(table, batches, np.pad(y0, ((0, 0), (0, weights.system.network.n - ny))), hold_out)
        x0 = weights.system.init(y0)
        return cls(table, batches, x0[:, : x0.shape[1] - delay * table.u.shape[1]], hold_out)

    def recut(self, weights: Weights, length: int) -> "Problem":
        """Windows of another length, each starting on the present windows' trajectories."""
        batches = self.table.cut(length, weights.operator.dead_time())
        return replace(self, batches=batches, starts=self.states(weights)[_first_rows(batches), : self.order])

    @property
    def order(self) -> int:
        """The number of free coordinates in each first state."""
        return self.starts.shape[1]

    def runs(self, weights: Weights) -> Iterator[tuple[Windows, Trajectory]]:
        """The simulation of each batch."""
        for batch, x0 in self._first_states():
            yield batch, run(weights.system, weights.system.init(x0) if self.table.as_loop else x0, batch.drive)

    def states(self, weights: Weights) -> np.ndarray:
        """The simulated state at each row of the table; NaN in rows that no window covers."""
        states = None
        for batch, trajectory in self.runs(weights):
            if states is None:
                states = np.full((len(self.table.y), trajectory.states.shape[2]), np.nan)
            real = batch.scored[..., 0]
            states[batch.rows[real]] = trajectory.states[real]
        assert states is not None
        return states

    def errors(self, weights: Weights) -> Iterator[tuple[Windows, np.ndarray]]:
        """Simulated minus logged (y, u) of each batch; zero where there is nothing to compare."""
        for batch, trajectory in self.runs(weights):
            yield batch, np.where(batch.scored, trajectory.signals - batch.logged, 0.0)

    def trained(self, batch: Windows) -> np.ndarray:
        """The entries that enter the cost."""
        return batch.scored & ~batch.held if self.hold_out else batch.scored

    def costs(self, weights: Weights, gain: np.ndarray) -> np.ndarray:
        """The cost of each window; infinite where the simulation diverges."""
        with np.errstate(all="ignore"):
            fits = [((error * self.trained(batch)) ** 2 @ gain**2).sum(axis=1) for batch, error in self.errors(weights)]
            total = np.concatenate(fits) + self.starts**2 @ self._start_precision(weights)
        return np.where(np.isnan(total), np.inf, total)

    def linearize(self, weights: Weights, gain: np.ndarray, of_weights: bool = True) -> Normal:
        """The normal equations at these weights. Without `of_weights`, only those of the first states."""
        n, size, system = self.order, of_weights * len(weights.theta), weights.system
        compiled: Any = system
        tt, t, x_rows, x = np.zeros((size, size)), np.zeros(size), [], []
        for batch, x0 in self._first_states():
            weight = self.trained(batch) * gain
            if hasattr(system, "compiles") and compiled.compiles(batch.drive):
                signals, slopes = compiled.sensitivities(x0, batch.drive, weight, of_weights)
            else:
                signals, slopes = sensitivities(weights, x0, batch.drive, weight, of_weights)
            error = (weight * (signals - batch.logged)).reshape(len(x0), 1, -1)
            slopes = slopes.reshape(len(x0), error.shape[2], n + size)
            gradient = (error @ slopes)[:, 0]
            x_rows.append(slopes[..., :n].mT @ slopes)
            x.append(gradient[:, :n])
            if of_weights:
                flat = slopes.reshape(-1, n + size)
                tt += (flat.T @ flat)[n:, n:]
                t += gradient[:, n:].sum(axis=0)
        rows, precision = np.concatenate(x_rows), self._start_precision(weights)
        xx = rows[..., :n] + np.diag(precision)
        return Normal(tt, t, rows[..., n:], xx, np.concatenate(x) + precision * self.starts)

    def settle(self, weights: Weights, gain: np.ndarray, iterations: int = 3) -> "Problem":
        """Fit the first states alone. Windows are independent, so each keeps its own best step."""
        if not self.order:
            return self
        problem, costs = self, self.costs(weights, gain)
        stride = np.ones(len(costs))
        for _ in range(iterations):
            with np.errstate(all="ignore"):
                normal = problem.linearize(weights, gain, of_weights=False)
                usable = np.isfinite(normal.xx).all(axis=(1, 2)) & np.isfinite(costs)
                normal = normal._replace(xx=np.where(usable[:, None, None], normal.xx, np.eye(self.order)))
                starts = problem.starts + stride[:, None] * normal.eliminate(1e-9).start_step(np.zeros(0))
            trial = replace(problem, starts=starts).costs(weights, gain)
            better, before = trial < costs, costs[usable].sum()
            problem = replace(problem, starts=np.where(better[:, None], starts, problem.starts))
            costs, stride = np.minimum(trial, costs), np.where(better, 1.0, stride / 4)
            if costs[usable].sum() > 0.99 * before and trial[usable].sum() < 1.01 * before:
                break
        return problem

    def _first_states(self) -> Iterator[tuple[Windows, np.ndarray]]:
        """Each batch with its x0, or for a loop with the y from which `init` makes it."""
        at = 0
        for batch in self.batches:
            starts, at = self.starts[at : at + len(batch.rows)], at + len(batch.rows)
            yield batch, self.table.y[batch.rows[:, 0]] if self.table.as_loop else np.hstack([starts, batch.past])

    def _start_precision(self, weights: Weights) -> np.ndarray:
        return np.ones(self.order) / weights.operator.state_spread(weights.params, weights.constants) ** 2


def _first_rows(batches: list[Windows]) -> np.ndarray:
    return np.concatenate([batch.rows[:, 0] for batch in batches])
