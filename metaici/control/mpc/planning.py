"""Finite-horizon optimal control of any `System`: sampling finds the basins, and iterative LQR descends them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from metaici.codegen.jit import dense
from metaici.control.mpc import riccati
from metaici.control.mpc.dynamics import NO_FEEDBACK, Dynamics, Rollouts
from metaici.control.mpc.quadratic_cost import Stencil

# The line search tries all these at once. With 0, the old plan competes too, under the new feedback.
STRIDES = np.array([0.0, 1.0, 0.5, 0.2, 0.05])
# Refinement ends once an iteration gains less than this share of the cost.
TOLERANCE = 1e-3
# How many of the sampled plans are refined.
CHALLENGERS = 3
# They are ranked over this many horizons, so that reaching the goal late beats coming near it early.
PATIENCE = 10


@dataclass(frozen=True, eq=False)
class Planner:
    """Minimises the sum over k of cost(y[k+1], u[k]) + sum_j move_j (u_j[k] - u_j[k-1])^2, within the limits.

    A trajectory holds z = (x, the last u) at each step.
    """

    dynamics: Dynamics
    cost: Callable[[np.ndarray, np.ndarray], np.ndarray]  # (..., H, ny), (..., H, nu) -> (..., H)
    start: np.ndarray  # (n + nu,): the present z
    move: np.ndarray  # (nu,)
    limits: np.ndarray  # (H, 3, nu): at each step the lowest u, the highest, and its largest change
    stencil: Stencil  # for the cost's arguments (y, u)

    def best(self, z: np.ndarray, iterations: int) -> np.ndarray | None:
        """Descend from each of the (N, H + 1, n + nu) trajectories, and return the best, or None if all overflow.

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
        outlook = cost + len(self.limits) * stages[chosen, -self._stay :].mean(axis=1)
        # Among near equals the first stays, so that the plan does not flicker between them.
        outlook[0] -= TOLERANCE * np.abs(np.nan_to_num(outlook[0]))
        return z[outlook.argmin()] if np.isfinite(cost).any() else None

    @property
    def _stay(self) -> int:
        """Over how many steps a trajectory's cost at one place is averaged."""
        return max(len(self.limits) // 10, 1)

    def explore(self, rng: np.random.Generator, samples: int) -> np.ndarray:
        """The most promising of `samples` trajectories under inputs that switch a few times, mostly to a limit.

        An open-loop input cannot hold an unstable goal. So a trajectory is judged as if it could stay at the best
        place that it reaches, and is returned stopped there; `best` then finds the feedback that catches it.
        """
        horizon, (low, high) = len(self.limits), self.limits[0, :2]
        switches = rng.random((samples, horizon + 1, 1)) < rng.uniform(1, 6, (samples, 1, 1)) / horizon
        levels = rng.uniform(-3, 3, (samples, horizon + 2, len(low))).clip(-1, 1)
        u = np.take_along_axis(levels, switches.cumsum(axis=1), axis=1)
        tried = self.follow((high + low + (high - low) * u[:, 1:]) / 2)
        spent, stay = self.stage_costs(tried).cumsum(axis=1), self._stay
        lately = (spent - np.pad(spent, ((0, 0), (stay, 0)))[:, :horizon]) / stay
        hoped = np.nan_to_num(spent + lately * (PATIENCE * horizon - np.arange(horizon)), nan=np.inf)[:, stay - 1 :]
        chosen = hoped.min(axis=1).argsort()[:CHALLENGERS]
        stop = hoped[chosen].argmin(axis=1) + stay - stay // 2
        return tried.z[chosen[:, None], np.minimum(np.arange(horizon + 1), stop[:, None])]

    def follow(self, inputs: np.ndarray) -> Rollouts:
        """Return the trajectories under the (N, H, nu) inputs, as far as the limits allow those."""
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
