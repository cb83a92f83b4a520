"""Finite-horizon optimal control of any `System`: random plans find the local minima, and iLQR refines them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from metaici.codegen.jit import dense
from metaici.control.mpc import riccati
from metaici.control.mpc.dynamics import NO_FEEDBACK, Dynamics, Rollouts
from metaici.control.mpc.quadratic_cost import Stencil

# The step sizes of the line search, which are tried as one batch. Size 0 keeps the old plan, under the new feedback.
STRIDES = np.array([0.0, 1.0, 0.5, 0.2, 0.05])
# Refinement ends once an iteration gains less than this share of the cost.
TOLERANCE = 1e-3
# How many of the sampled plans are refined.
REFINED_SAMPLES = 3
# Sampled plans are ranked over this many horizons, so that reaching the goal late beats coming near it early.
RANKING_HORIZONS = 10


@dataclass(frozen=True, eq=False)
class Planner:
    """An iLQR planner, which minimises sum_k cost(y[k+1], u[k]) + sum_j move_j (u_j[k] - u_j[k-1])^2 within limits.

    A trajectory holds z = (x, the last u) at each step.
    """

    dynamics: Dynamics
    cost: Callable[[np.ndarray, np.ndarray], np.ndarray]  # (..., H, ny), (..., H, nu) -> (..., H)
    start: np.ndarray  # (n + nu,): the present z
    move: np.ndarray  # (nu,)
    limits: np.ndarray  # (H, 3, nu): at each step the lowest u, the highest, and its largest change
    stencil: Stencil  # for the cost's arguments (y, u)

    def best(self, z: np.ndarray, iterations: int) -> np.ndarray | None:
        """Refine each of the (N, H + 1, n + nu) trajectories z by iLQR, and return the best, or None if
        all overflow.

        They need neither begin at `start` nor obey the plant. They are compared as if each stayed where it ends
        for one more horizon.
        """
        firsts = np.arange(len(z)) * len(STRIDES)
        for _ in range(iterations):
            trials = self.dynamics.roll_out(self.start, z, self._laws(z), STRIDES, self.limits)
            stages = self.stage_costs(trials)
            costs = stages.sum(axis=1)
            chosen = firsts + costs.reshape(len(z), -1).argmin(axis=1)
            z, cost = trials.z[chosen], costs[chosen]
            if all(a - b <= TOLERANCE * abs(b) for a, b in zip(costs[firsts].tolist(), cost.tolist(), strict=True)):
                break
        if len(z) == 1:
            return z[0] if np.isfinite(cost[0]) else None
        extended_cost = cost + len(self.limits) * stages[chosen, -self._dwell_steps :].mean(axis=1)
        # Among near equals the first stays, so that the plan does not flicker between them.
        extended_cost[0] -= TOLERANCE * np.abs(np.nan_to_num(extended_cost[0]))
        return z[extended_cost.argmin()] if np.isfinite(cost).any() else None

    @property
    def _dwell_steps(self) -> int:
        """The number of steps over which the cost of staying in one place is averaged."""
        return max(len(self.limits) // 10, 1)

    def explore(self, rng: np.random.Generator, samples: int) -> np.ndarray:
        """Simulate `samples` random bang-bang inputs, and return the most promising trajectories as starts for iLQR.

        An open-loop input cannot hold an unstable goal. So a trajectory is judged as if it could stay at the best
        place that it reaches, and is returned stopped there; `best` then finds the feedback that catches it.
        """
        horizon, (low, high) = len(self.limits), self.limits[0, :2]
        switches = rng.random((samples, horizon + 1, 1)) < rng.uniform(1, 6, (samples, 1, 1)) / horizon
        levels = rng.uniform(-3, 3, (samples, horizon + 2, len(low))).clip(-1, 1)
        u = np.take_along_axis(levels, switches.cumsum(axis=1), axis=1)
        tried = self.follow((high + low + (high - low) * u[:, 1:]) / 2)
        cumulative_cost, dwell = self.stage_costs(tried).cumsum(axis=1), self._dwell_steps
        recent_cost = (cumulative_cost - np.pad(cumulative_cost, ((0, 0), (dwell, 0)))[:, :horizon]) / dwell
        optimistic_cost = np.nan_to_num(
            cumulative_cost + recent_cost * (RANKING_HORIZONS * horizon - np.arange(horizon)), nan=np.inf
        )[:, dwell - 1 :]
        chosen = optimistic_cost.min(axis=1).argsort()[:REFINED_SAMPLES]
        stop = optimistic_cost[chosen].argmin(axis=1) + dwell - dwell // 2
        return tried.z[chosen[:, None], np.minimum(np.arange(horizon + 1), stop[:, None])]

    def follow(self, inputs: np.ndarray) -> Rollouts:
        """Simulate the (N, H, nu) inputs in open loop, clipped to the limits, and return the trajectories."""
        z = np.zeros((len(inputs), len(self.limits) + 1, len(self.start)))
        z[:, 1:, -len(self.move) :] = inputs
        return self.dynamics.roll_out(self.start, z, NO_FEEDBACK, STRIDES[:1], self.limits)

    def stage_costs(self, rollouts: Rollouts) -> np.ndarray:
        """Return the (N, H) cost of each step. A plan that diverges costs infinity, and so never wins."""
        u = rollouts.z[..., -len(self.move) :]
        costs = self.cost(rollouts.y, u[:, 1:]) + (u[:, 1:] - u[:, :-1]) ** 2 @ self.move
        return np.where(np.isfinite(costs), costs, np.inf)

    def _laws(self, z: np.ndarray) -> np.ndarray:
        """Return the feedback laws of the Gauss-Newton model: a linear plant, and a quadratic cost."""
        (y, of_step, of_output), n = self.dynamics.linearise(z), self.dynamics.n
        signals, ny = np.concatenate([y, z[:, 1:, n:]], axis=-1), y.shape[-1]
        forms, size = self.stencil.convex_forms(lambda v: self.cost(v[..., :ny], v[..., ny:]), signals)
        # The ridge settles inputs that the cost does not see, such as the last ones under dead time.
        ridge = (1e-12 * size + 1e-100) / self.dynamics.scale[n:] ** 2
        return riccati.backward(dense(z), of_step, of_output, forms, 2 * self.move, ridge, self.limits)
