"""The excitation that teaches most about a new member of a family.

    maximise over r:  the mean over source plants of log det(I + S' S / noise),  S = dy/dz along the loop's run,

with the unknown first state eliminated, |r| <= limit, and y within its limits for every one of those plants.
"""

from dataclasses import dataclass

import numpy as np

from closedloop_envs.system import Controller, System
from metaici.learners.context.adaptation import far_apart
from metaici.operators.weights import Weights
from metaici.systems.equilibria import engaged
from metaici.systems.loops import Drive, run

PLANTS, CANDIDATES, ROUNDS = 8, 64, 40
NUDGE = 1e-4


@dataclass(frozen=True, eq=False)
class Scenario:
    """One plant and start: the plant, and copies of it nudged along each direction of z."""

    plants: list[System]
    x0: np.ndarray  # (1 + free first states, n): the start, then nudged copies
    xc0: np.ndarray
    controller: Controller
    setpoint: np.ndarray

    def outputs(self, plant: System, x0: np.ndarray, r: np.ndarray) -> np.ndarray:
        x, xc, setpoint = (np.tile(a, (len(r), 1)) for a in (x0, self.xc0, self.setpoint))
        drive = Drive.under(self.controller, xc, r, np.repeat(setpoint[:, None], r.shape[1], axis=1))
        return run(plant, x, drive).y

    def judge(self, r: np.ndarray, deviation: np.ndarray, y_limits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each of the (N, T, nu) signals, the information and how far y passes its limits."""
        y = self.outputs(self.plants[0], self.x0[0], r)
        nudged = [self.outputs(self.plants[0], x0, r) for x0 in self.x0[1:]]
        nudged += [self.outputs(plant, self.x0[0], r) for plant in self.plants[1:]]
        slopes = ((np.stack(nudged, axis=-1) - y[..., None]) / (NUDGE * deviation[:, None])).reshape(
            len(r), -1, len(nudged)
        )
        gram, free = np.eye(len(nudged)) + slopes.mT @ slopes, len(self.x0) - 1
        information = np.linalg.slogdet(gram)[1] - np.linalg.slogdet(gram[:, :free, :free])[1]
        excess = np.maximum(np.maximum(y_limits[0] - y, y - y_limits[1]) / deviation, 0).max(axis=(1, 2))
        return np.nan_to_num(information, nan=0.0, posinf=0.0), np.nan_to_num(excess, nan=np.inf, posinf=np.inf)


def scenarios(prior: Weights, controller: Controller, setpoint: np.ndarray, y0: np.ndarray | None) -> list[Scenario]:
    """Sources from the middle and the edges of the family, each from y0 or else from one of the sources' starts."""
    learned, nu, found = prior.learned, len(prior.learned["u_mean"]), []
    directions = learned["basis"] * learned["scale"]
    points = far_apart(learned["sources"], PLANTS)
    starts = learned["first_outputs"] if y0 is None else y0[None]
    for i in range(PLANTS):
        theta, start = prior.theta + learned["basis"] @ points[i % len(points)], starts[i % len(starts)]
        plants = [prior.at(theta + NUDGE * direction).system for direction in [0.0, *directions.T]]
        x0 = plants[0].init(start)
        free = len(x0) - int(prior.operator.dead_times(nu).max()) * nu
        size = np.append(np.ptp(learned["y_range"], axis=0), np.ones(len(x0)))[: len(x0)]
        xc0 = engaged(controller, start, setpoint, learned["u_mean"])
        found.append(Scenario(plants, np.vstack([x0, x0 + NUDGE * np.diag(size)[:free]]), xc0, controller, setpoint))
    return found


def design(
    cases: list[Scenario], steps: int, limit: np.ndarray, deviation: np.ndarray, y_limits: np.ndarray, seed: int
) -> np.ndarray:
    """A (steps, nu) signal, by an evolutionary search from square waves. The optimum has jumps, and many rivals."""
    rng, shape = np.random.default_rng(seed), (CANDIDATES, steps, len(limit))

    def judge(r: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        with np.errstate(all="ignore"):
            information, excess = np.array([case.judge(r * limit, deviation, y_limits) for case in cases]).swapaxes(
                0, 1
            )
        return information.mean(axis=0), excess.max(axis=0)

    best = np.zeros(shape[1:])
    (value,), (excess,) = judge(best[None])
    if excess > 0:
        raise ValueError(
            "Even with r = 0, y leaves its limits for some plant of the family. Check the controller, the setpoint "
            "and y0, or widen y_limits."
        )
    time = np.arange(steps)[:, None]
    for round_ in range(ROUNDS):
        draws = (CANDIDATES, 1, len(limit))
        length = np.exp(rng.uniform(0, np.log(steps + 1), draws))
        height = np.where(rng.random(draws) < 0.6, 1.0, rng.random(draws) ** 2)
        trials = height * np.sign(np.sin(np.pi * (time / length + 2 * rng.random(draws))))
        if round_ >= 3:  # Only a stretch of the best so far is replaced.
            middle, reach = rng.uniform(0, steps, draws), np.exp(rng.uniform(-0.7, np.log(steps / 2 + 0.5), draws))
            trials = np.where(np.abs(time - middle) <= reach, trials, best)
        values, excesses = judge(trials)
        values[excesses > 0] = -np.inf
        if values.max() > value:
            best, value = trials[values.argmax()], values.max()
    return best * limit
