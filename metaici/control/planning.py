"""Finite-horizon optimal control of any `System`: sampling finds the basins, and iterative LQR descends them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from closedloop_envs.system import System
from metaici._util.differences import jacobian
from metaici.control import riccati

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
    Derivatives are differences, each from one batched call, so the plant and the cost need only run on NumPy.
    """

    plant: System
    cost: Callable[[np.ndarray, np.ndarray], np.ndarray]  # (..., H, ny), (..., H, nu) -> (..., H)
    start: np.ndarray  # (n + nu,): the present z
    move: np.ndarray  # (nu,)
    limits: np.ndarray  # (H, 3, nu): at each step the lowest u, the highest, and its largest change
    scale: np.ndarray  # (n + nu,): the typical variation of z
    y_scale: np.ndarray

    def best(self, z: np.ndarray, iterations: int) -> np.ndarray | None:
        """Descend from each of the (N, H + 1, n + nu) trajectories, and return the best, or None if all overflow.

        They need neither begin at `start` nor obey the plant. They are compared as if each stayed where it ends
        for one more horizon.
        """
        for _ in range(iterations):
            trials = self._rollouts(z, self._laws(z), STRIDES)
            stages = self._stage_costs(trials)
            costs = stages.sum(axis=-1)
            chosen = np.arange(len(z)), costs.argmin(axis=1)
            z, cost = trials[chosen], costs[chosen]
            if np.all(np.isfinite(cost) & (costs[:, 0] - cost <= TOLERANCE * np.abs(cost))):
                break
        outlook = cost + len(self.limits) * stages[chosen][:, -self._stay :].mean(axis=1)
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
        z = np.zeros((samples, horizon + 1, len(self.start)))
        u = np.take_along_axis(levels, switches.cumsum(axis=1), axis=1)
        z[..., -len(low) :] = (high + low + (high - low) * u) / 2
        z = self._rollouts(z, np.zeros((samples, horizon, len(low), len(self.start) + 1)), STRIDES[:1])[:, 0]
        spent, stay = self._stage_costs(z).cumsum(axis=1), self._stay
        lately = (spent - np.pad(spent, ((0, 0), (stay, 0)))[:, :horizon]) / stay
        hoped = np.nan_to_num(spent + lately * (PATIENCE * horizon - np.arange(horizon)), nan=np.inf)[:, stay - 1 :]
        chosen = hoped.min(axis=1).argsort()[:CHALLENGERS]
        stop = hoped[chosen].argmin(axis=1) + stay - stay // 2
        return z[chosen[:, None], np.minimum(np.arange(horizon + 1), stop[:, None])]

    def _rollouts(self, old: np.ndarray, laws: np.ndarray, strides: np.ndarray) -> np.ndarray:
        """(N, strides, H + 1, n + nu)."""
        n, z = len(self.start) - len(self.move), np.empty((old.shape[1], len(old), len(strides), len(self.start)))
        z[0], x, u = self.start, z[..., :n], z[..., n:]
        for t in range(len(z) - 1):
            riccati.steer(z, t, old, laws, strides, self.limits)
            x[t + 1] = self.plant.step(x[t], u[t + 1])
        return np.moveaxis(z, 0, 2)

    def _stage_costs(self, z: np.ndarray) -> np.ndarray:
        x, u = np.split(z, [-len(self.move)], axis=-1)
        costs = self.cost(self.plant.output(x[..., 1:, :]), u[..., 1:, :]) + np.diff(u, axis=-2) ** 2 @ self.move
        return np.where(np.isfinite(costs), costs, np.inf)  # A plan that diverges never wins.

    def _laws(self, z: np.ndarray) -> np.ndarray:
        """The plant is linearised and the cost made quadratic: the Gauss-Newton model."""
        nu, ny, m = len(self.move), len(self.y_scale), len(self.start)
        n, x, u = m - nu, z[..., :-nu], z[:, 1:, -nu:]
        acting = np.concatenate([x[:, :-1], u], axis=-1)
        slopes = jacobian(lambda v: self.plant.step(v[..., :n], v[..., n:]), acting, self.scale)
        signals = np.concatenate([self.plant.output(x[:, 1:]), u], axis=-1)
        scale = np.concatenate([self.y_scale, self.scale[n:]])
        forms = _convex_model(lambda v: self.cost(v[..., :ny], v[..., ny:]), signals, scale)
        chain = np.zeros((*u.shape[:2], ny + nu + 1, m + 1))
        chain[..., :ny, :n] = jacobian(self.plant.output, x[:, 1:], self.scale[:n])
        chain[..., ny:, n:] = np.eye(nu + 1)
        # The ridge settles inputs that the cost does not see, such as the last ones under dead time.
        size = np.abs(forms[..., :-1, :] * np.outer(scale, [*scale, 1])).max()
        ridge = (1e-12 * size + 1e-100) / self.scale[n:] ** 2
        slopes = np.ascontiguousarray(np.nan_to_num(slopes, posinf=0, neginf=0))
        return riccati.backward(z, slopes, chain.mT @ forms @ chain, 2 * self.move, ridge, self.limits)


def _convex_model(f: Callable[[np.ndarray], np.ndarray], v: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """[[|Hessian|, gradient], [gradient', 0]] of f at each of the (..., m) points v; |.| flips negative curvature."""
    m, centre = len(scale), f(v)
    h = 1e-4 * scale * np.sqrt(1 + np.arange(m) / m)  # Unequal, so that cross terms do not cancel in `together`.

    def rises(shifts: np.ndarray) -> np.ndarray:
        values = f(v + (h * shifts).reshape(-1, *[1] * (v.ndim - 1), m)) - centre
        return np.moveaxis(np.nan_to_num(values, posinf=0, neginf=0), 0, -1)

    up, down, together = np.split(rises(np.vstack([np.eye(m), -np.eye(m), np.ones(m)])), [m, 2 * m], axis=-1)
    bends = np.abs(up + down)
    hessian = bends[..., None] * np.eye(m)
    # Most costs are sums over the channels, which saves m^2 / 2 evaluations.
    if np.any(np.abs(together[..., 0] - up.sum(axis=-1)) > 1e-3 * bends.sum(axis=-1) + 1e-14 * m * np.abs(centre)):
        i, j = np.triu_indices(m, 1)
        hessian = (up + down)[..., None] * np.eye(m)
        hessian[..., i, j] = hessian[..., j, i] = rises(np.eye(m)[i] + np.eye(m)[j]) - up[..., i] - up[..., j]
        curvature, axes = np.linalg.eigh(hessian)
        hessian = (axes * np.abs(curvature)[..., None, :]) @ axes.mT
    form = np.zeros((*v.shape[:-1], m + 1, m + 1))
    form[..., :m, :m] = hessian / np.outer(h, h)
    form[..., m, :m] = form[..., :m, m] = (up - down) / (2 * h)
    return form
