"""One task as a least-squares problem: the closed-loop simulation error e in y and u over windows.

    cost(theta, x0) = sum over windows, time and channels of gain^2 huber(e) + |x0 / spread|^2

Each window of a plant has a free first state x0. A loop operator starts from its own `init` instead.
At most one batch of windows at a time has its Jacobian formed, so that takes no more memory with more data.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import numpy as np

from metaici._util.threads import spread
from metaici.data.episode import Episode
from metaici.estimation.sensitivities import sensitivities
from metaici.estimation.windows import Table, Windows
from metaici.kernels import residuals
from metaici.kernels.loop import Target
from metaici.kernels.plant import CompiledPlant, dense
from metaici.operators.contract import Weights
from metaici.operators.state_space import StateSpace
from metaici.systems.loops import Trajectory, run

T = TypeVar("T")

KEPT_ROWS = 30_000


class Normal(NamedTuple):
    """Gauss-Newton's J'J and J'e of one task, with its first states eliminated (a Schur complement)."""

    matrix: np.ndarray  # (P, P)
    gradient: np.ndarray  # (P,)
    solved: np.ndarray  # (N, n, 1 + P)
    saving: float  # what moving the first states alone would take off the cost

    def start_step(self, theta_step: np.ndarray, share: float = 1.0) -> np.ndarray:
        """The move of the first states that goes with a move of theta, and `share` of their own best move."""
        return -share * self.solved[..., 0] - self.solved[..., 1:] @ theta_step

    def gain(self, theta_step: np.ndarray, share: float) -> float:
        """The fall in cost that those moves promise."""
        return self.saving * share * (2 - share) - float(theta_step @ (2 * self.gradient + self.matrix @ theta_step))


@dataclass(frozen=True, eq=False)
class MultipleShooting:
    """A task's windows, with the current estimate of their (N, n) first states.

    A `weighting` is (2, ny + nu): each channel's gain, and the error beyond which its loss is linear.
    """

    table: Table
    batches: list[Windows]
    starts: np.ndarray
    hold_out: bool
    device: str = "cpu"

    @classmethod
    def of(
        cls, weights: Weights, task: list[Episode] | Table, length: int, hold_out: bool = False, device: str = "cpu"
    ) -> "MultipleShooting":
        """Windows that start at the logged y."""
        table = task if isinstance(task, Table) else Table.of(task, weights.operator.kind == "loop")
        delay = weights.operator.dead_time()
        batches = table.cut(length, delay)
        if not batches:
            raise ValueError(f"A dead time of {delay} samples needs an episode longer than that.")
        x0 = y0 = table.y[_first_rows(batches)]
        if table.as_loop:
            x0 = y0[:, :0]
        elif isinstance(weights.operator, StateSpace):
            # Its hidden states are centred, so no search for rest is needed.
            x0 = np.hstack([y0, np.zeros((len(y0), len(weights.params["A"]) - y0.shape[1]))])
        else:
            x0 = weights.system.init(y0)
            x0 = x0[:, : x0.shape[1] - delay * table.u.shape[1]]
        return cls(table, batches, x0, hold_out, device)

    def recut(self, weights: Weights, length: int) -> "MultipleShooting":
        """Windows of another length, each starting on the present windows' trajectories."""
        batches = self.table.cut(length, weights.operator.dead_time())
        return replace(self, batches=batches, starts=self.states(weights)[_first_rows(batches), : self.order])

    def starting_at(self, starts: np.ndarray) -> "MultipleShooting":
        return MultipleShooting(self.table, self.batches, starts, self.hold_out, self.device)

    @property
    def order(self) -> int:
        """The number of free coordinates in each first state."""
        return self.starts.shape[1]

    def states(self, weights: Weights) -> np.ndarray:
        """The simulated state at each row of the table; NaN in rows that no window covers."""
        runs = self._runs(weights)
        states = np.full((len(self.table.y), runs[0].states.shape[2]), np.nan)
        for batch, simulated in zip(self.batches, runs, strict=True):
            real = batch.role[..., 0] > 0
            states[batch.rows[real]] = simulated.states[real]
        return states

    def moments(self, weights: Weights) -> np.ndarray:
        """The sums of `kernels.residuals.moments`."""
        pairs = zip(self._runs(weights), self.batches, strict=True)
        return sum((residuals.moments(r.signals, b.logged, b.role, self._top) for r, b in pairs), np.zeros(1))

    def costs(self, weights: Weights, weighting: np.ndarray) -> np.ndarray:
        """The cost of each window; infinite where the simulation diverges."""
        precision = self._precision(weights)
        return np.concatenate(
            [
                residuals.costs(simulated.signals, batch.logged, batch.role, self._top, weighting, starts, precision)
                for simulated, (batch, starts) in zip(self._runs(weights), self._parts, strict=True)
            ]
        )

    def linearized(
        self, weights: Weights, weighting: np.ndarray, use: Callable[..., T], of_weights: bool = True
    ) -> list[T]:
        """use(batch, *the result of `kernels.residuals.eliminated`) for each batch."""
        system: Any = weights.system
        compiled = self._compiled(system)

        def of(batch: Windows, starts: np.ndarray) -> T:
            arguments = (self._x0(batch, starts), batch.drive, batch.scored.astype(float), of_weights)
            with np.errstate(all="ignore"):  # Overflow is an answer here, not a fault.
                if compiled:
                    signals, slopes = system.sensitivities(*arguments)
                else:
                    signals, slopes = sensitivities(weights, *arguments, self.device)
                data = (batch.logged, batch.role, self._top, weighting, starts, self._precision(weights))
                return use(batch, *residuals.eliminated(dense(signals), dense(slopes), *data))

        return self._each(weights, of)

    def normal(self, weights: Weights, weighting: np.ndarray, of_weights: bool = True) -> Normal:
        """The normal equations at these weights. Without `of_weights`, only those of the first states."""
        system: Any = weights.system

        def gram(batch: Windows, rows: np.ndarray, solved: np.ndarray, saving: float) -> tuple[Any, ...]:
            flat = rows.reshape(-1, rows.shape[2])
            return flat.T @ flat, solved, saving

        def streamed(batch: Windows, starts: np.ndarray) -> tuple[Any, ...]:
            target = Target(batch.logged, batch.role, self._top, weighting, self._precision(weights))
            return system.normal(self._x0(batch, starts), batch.drive, target, of_weights)

        streams = isinstance(system, CompiledPlant) and self._compiled(system)
        parts = self._each(weights, streamed) if streams else self.linearized(weights, weighting, gram, of_weights)
        grams, solved, savings = zip(*parts, strict=True)
        total = sum(grams[1:], grams[0])
        if of_weights and (slope := weights.restraint[1]) is not None:
            row = np.append(weights.restraint[0], slope)
            total = total + np.outer(row, row)
        return Normal(total[1:, 1:], total[0, 1:], np.concatenate(solved), sum(savings))

    def settle(self, weights: Weights, weighting: np.ndarray, iterations: int = 3) -> "MultipleShooting":
        """Fit the first states alone. Windows are independent, so each keeps its own best step."""
        if not self.order:
            return self
        problem, costs = self, self.costs(weights, weighting)
        stride = np.ones((len(costs), 1))
        for _ in range(iterations):
            normal, usable = problem.normal(weights, weighting, of_weights=False), np.isfinite(costs)
            if normal.saving < 0.01 * costs[usable].sum():
                break
            starts = problem.starts - stride * normal.solved[..., 0]
            trial = (moved := problem.starting_at(starts)).costs(weights, weighting)
            better = (trial < costs)[:, None]
            problem = moved if better.all() else problem.starting_at(np.where(better, starts, problem.starts))
            costs, stride = np.minimum(trial, costs), np.where(better, 1.0, stride / 4)
        return problem

    @property
    def _top(self) -> int:
        return 1 if self.hold_out else 2

    @cached_property
    def _parts(self) -> list[tuple[Windows, np.ndarray]]:
        """Each batch with its first states."""
        starts, ends = dense(self.starts), accumulate(len(batch.first) for batch in self.batches)
        return [(batch, starts[end - len(batch.first) : end]) for batch, end in zip(self.batches, ends, strict=True)]

    def _each(self, weights: Weights, function: Callable[[Windows, np.ndarray], T]) -> list[T]:
        return spread(lambda part: function(*part), self._parts, hasattr(weights.system, "compiles"))

    def _compiled(self, system: Any) -> bool:
        known = hasattr(system, "compiles") and all(system.compiles(batch.drive) for batch in self.batches)
        return known and self.device == "cpu"

    def _precision(self, weights: Weights) -> np.ndarray:
        precision = weights.start_precision
        return precision if np.shape(precision) == (self.order,) else np.full(self.order, precision)

    def _x0(self, batch: Windows, starts: np.ndarray) -> np.ndarray:
        """A plant's first states or, for a loop, the y from which `init` makes them."""
        if self.table.as_loop:
            return self.table.y[batch.first]
        return np.hstack([starts, batch.past]) if batch.past.size else starts

    def _runs(self, weights: Weights) -> list[Trajectory]:
        """Each batch's simulation. Its cost, moments and states are often wanted in turn, so a short one is kept."""

        def of(batch: Windows, starts: np.ndarray) -> Trajectory:
            x0 = self._x0(batch, starts)
            with np.errstate(all="ignore"):
                x0 = weights.system.init(x0) if self.table.as_loop else x0
                signals, states = run(weights.system, x0, batch.drive)
            return Trajectory(dense(signals), states)

        known, runs = self.__dict__.get("_last", (None, []))
        if known is not weights:
            runs = self._each(weights, of)
            if len(self.table.y) <= KEPT_ROWS:
                self.__dict__["_last"] = weights, runs
        return runs


def _first_rows(batches: list[Windows]) -> np.ndarray:
    return np.concatenate([batch.first for batch in batches])
