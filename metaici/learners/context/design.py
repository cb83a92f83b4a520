"""The excitation that teaches most about a new member of a family, or about a plant that has been fitted.

    maximise over r:  the mean over likely plants of log det(I + S' S / noise),  S = dy/dz along the loop's run,

where z has unit variance under the prior or the posterior, with the unknown first state eliminated, |r| <= limit,
and y within its limits for every one of those plants.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from closedloop_envs.checks import channel_limits, count
from closedloop_envs.system import Controller, System
from metaici.data.checks import Signature
from metaici.data.disturbances import feedforward, widened
from metaici.data.episode import check_controller
from metaici.learners.context.adaptation import far_apart
from metaici.operators.weights import Weights
from metaici.systems.equilibria import engaged
from metaici.systems.loops import Drive, run
from metaici.systems.profile import Profile

PLANTS, CANDIDATES, ROUNDS = 8, 64, 40
NUDGE = 1e-4
# Of a posterior, only this many of the widest directions count.
DIRECTIONS = 12


@dataclass(frozen=True, eq=False)
class Scenario:
    """One plant and start: the plant, and copies of it nudged along each direction of z."""

    plants: list[System]
    x0: np.ndarray  # (1 + free first states, n): the start, then nudged copies
    xc0: np.ndarray
    controller: Controller
    setpoint: np.ndarray
    rest: np.ndarray  # what r is without the excitation, with any measured disturbances last

    def outputs(self, plant: System, x0: np.ndarray, r: np.ndarray) -> np.ndarray:
        x, xc, setpoint = (np.tile(a, (len(r), 1)) for a in (x0, self.xc0, self.setpoint))
        r = self.rest + np.pad(r, ((0, 0), (0, 0), (0, len(self.rest) - r.shape[2])))
        drive = Drive.under(self.controller, xc, r, np.repeat(setpoint[:, None], r.shape[1], axis=1))
        return run(plant, x, drive).y

    def judge(self, r: np.ndarray, deviation: np.ndarray, y_limits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the information in each of the (N, T, nu) signals r, and how far it takes y past its limits."""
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


@dataclass(frozen=True, eq=False)
class Knowledge:
    """What is known before the experiment: likely plants, the directions in which they are uncertain, and the data."""

    plants: list[tuple[Weights, np.ndarray]]  # each with its (directions, parameters) of one standard deviation
    first_outputs: np.ndarray
    y_range: np.ndarray
    u_mean: np.ndarray
    bias: np.ndarray  # of r
    deviation: np.ndarray  # of the noise in y

    @classmethod
    def of_family(cls, prior: Weights) -> "Knowledge":
        """Return what a prior knows, with sources from the middle and the edges of the family as likely plants."""
        learned, ny = prior.learned, prior.learned["y_range"].shape[1]
        directions, points = (learned["basis"] * learned["scale"]).T, far_apart(learned["sources"], PLANTS)
        plants = [(prior.at(prior.theta + learned["basis"] @ point), directions) for point in points]
        data = learned["first_outputs"], learned["y_range"], learned["u_mean"], 0 * learned["u_mean"]
        return cls(plants, *data, learned["noise"][:ny] ** 0.5)

    @classmethod
    def of_plant(cls, draws: list[Weights], profile: Profile, setpoint: np.ndarray) -> "Knowledge":
        """Return what a model knows, with draws from its posterior as likely plants, at rest at the setpoint."""
        plants = []
        for draw in draws:
            axes, sizes, _ = np.linalg.svd(draw.learned["posterior"], full_matrices=False)
            plants.append((draw, (axes * sizes).T[:DIRECTIONS]))
        data = setpoint[None], profile.y_range, profile.u_mean, profile.r_rest
        return cls(plants, *data, draws[0].learned["noise"][: len(setpoint)] ** 0.5)

    def scenarios(self, controller: Any, nu: int, setpoint: np.ndarray, y0: np.ndarray | None) -> list[Scenario]:
        """Return each likely plant under a controller of the first `nu` inputs. Other inputs stay at their mean."""
        starts, measured, found = self.first_outputs if y0 is None else y0[None], self.u_mean[nu:], []
        whole = widened(controller, len(setpoint), nu, len(measured)) if len(measured) else controller
        holding = np.ravel(self.u_mean[:nu] - self.bias[:nu] - feedforward(controller, measured[None], nu))
        for i in range(PLANTS):
            (weights, directions), start = self.plants[i % len(self.plants)], starts[i % len(starts)]
            plants = [weights.at(weights.theta + NUDGE * direction).system for direction in [0.0, *directions]]
            x0 = plants[0].init(start)
            free = len(x0) - int(weights.operator.dead_times(len(self.u_mean)).max()) * len(self.u_mean)
            size = np.append(np.ptp(self.y_range, axis=0), np.ones(len(x0)))[: len(x0)]
            x0, xc0 = np.vstack([x0, x0 + NUDGE * np.diag(size)[:free]]), engaged(controller, start, setpoint, holding)
            found.append(Scenario(plants, x0, xc0, whole, setpoint, np.append(self.bias[:nu], measured)))
        return found


def design_excitation(
    known: Knowledge,
    signature: Signature,
    controller: Controller,
    steps: int,
    limit: ArrayLike,
    y_limits: ArrayLike | None,
    setpoint: ArrayLike,
    y0: ArrayLike | None,
    seed: int,
) -> np.ndarray:
    """Return the excitation that is most informative about a plant. The signature counts only the driven inputs."""
    ny, nu, dt = signature
    check_controller(controller, ny, nu, dt)
    allowed = channel_limits("y_limits", known.y_range if y_limits is None else y_limits, ny)
    amplitude = each("limit", limit, nu)
    if not np.all((amplitude > 0) & np.isfinite(amplitude)):
        raise ValueError(f"limit must be positive and finite; got {limit!r}.")
    cases = known.scenarios(controller, nu, each("setpoint", setpoint, ny), None if y0 is None else each("y0", y0, ny))
    return _search(cases, count("steps", steps), amplitude, known.deviation, allowed, seed)


def each(name: str, value: Any, channels: int) -> np.ndarray:
    """Return a setting that is a number, or one for each channel, as a (channels,) array."""
    array = np.asarray(value, dtype=float)
    if array.shape not in ((), (channels,)) or np.isnan(array).any():
        raise ValueError(f"{name} must be a number, or one for each of {channels} channels; got {value!r}.")
    return array * np.ones(channels)


def _search(
    cases: list[Scenario], steps: int, limit: np.ndarray, deviation: np.ndarray, y_limits: np.ndarray, seed: int
) -> np.ndarray:
    """Return a (steps, nu) signal by an evolutionary search from square waves, as there are many local optima."""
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
            "Even with r = 0, y leaves its limits for some likely plant. Check the controller, the setpoint "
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
