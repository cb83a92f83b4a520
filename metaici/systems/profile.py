"""What a model remembers of its data: where they lay, and how noisy they were."""

from dataclasses import dataclass, replace

import numpy as np

from closedloop_envs.system import Controller, System
from metaici._util.differences import variation
from metaici.data.checks import stack
from metaici.data.episode import Episode, same_controller
from metaici.estimation.levenberg_marquardt import Fit
from metaici.estimation.residuals import FLOOR
from metaici.operators.scaling import pace
from metaici.systems.kalman import Estimator
from metaici.systems.loops import Drive, run

KEPT_STATES = 64
# The estimator's process noise, as a share of the variance of each state's step. The first is the default.
PROCESS_NOISE = np.array([1e-2, 1e-6, 1e-4, 1.0, 1e2])


@dataclass(frozen=True, eq=False)
class Profile:
    """All in the user's units, and all arrays, so that it saves as it is."""

    y_range: np.ndarray  # (2, ny): lowest and highest
    u_range: np.ndarray
    y_mean: np.ndarray
    u_mean: np.ndarray
    r_mean: np.ndarray  # under the model's controller
    r_rest: np.ndarray  # r where it is a constant bias or a measured disturbance, and else 0
    setpoint: np.ndarray  # the median under the model's controller
    longest: np.ndarray  # steps of the longest episode
    warmup: np.ndarray  # samples that the estimator needs to settle
    states: np.ndarray  # (KEPT_STATES, n): plant states from across the data
    inputs: np.ndarray  # the u at those states
    state_scale: np.ndarray
    sensor_variance: np.ndarray
    process_variance: np.ndarray
    start_covariance: np.ndarray

    @classmethod
    def of(cls, plant: System, fit: Fit, tuned: bool = True) -> "Profile":
        """From a fit on whole episodes, and the plant that it stands for. `tuned` is for the estimator."""
        problem, weights, table = fit.problems[0], fit.weights[0], fit.problems[0].table
        episodes, x = table.episodes, problem.states(weights)
        if table.as_loop:
            x = np.hstack([x, np.concatenate([e.replayed.xc[: len(e.y)] for e in episodes])])
        u = np.concatenate([np.vstack([e.u, e.u[-1:]])[: len(e.y)] for e in episodes])
        known = np.flatnonzero(np.isfinite(x).all(axis=1))
        kept = known[np.linspace(0, len(known) - 1, KEPT_STATES).astype(int)]
        pairs = known[:-1][(np.diff(known) == 1) & ~np.isin(known[1:], table.first)]

        y_scale, error = variation(table.y), plant.output(x) - table.y
        # Half the variance of the error's steps is that of its white part, which is the sensor's.
        sensor = np.mean((error[pairs + 1] - error[pairs]) ** 2, axis=0) / 2 + (FLOOR * y_scale) ** 2
        moves = np.mean((x[pairs + 1] - x[pairs]) ** 2, axis=0)
        offsets = x[kept] - plant.init(table.y[kept]) if tuned else 0 * x[kept]
        covariance = offsets.T @ offsets / len(kept)
        own = _under_leading(episodes)
        profile = cls(
            y_range=_range(table.y),
            u_range=_range(u),
            y_mean=table.y.mean(axis=0),
            u_mean=u.mean(axis=0),
            **_operating_point(own),
            longest=np.array(max(e.steps for e in episodes)),
            warmup=np.array(np.clip(round(2 / pace([episodes])), 10, 100)),
            states=x[kept],
            inputs=u[kept],
            state_scale=variation(x[known]),
            sensor_variance=sensor,
            process_variance=moves,
            start_covariance=covariance + 0.1 * np.diag(np.diag(covariance)),
        )
        share = _best_share(profile, plant, own, fit.residuals.weighting[0]) if tuned else PROCESS_NOISE[0]
        return replace(profile, process_variance=moves * share)

    def extended(self, episodes: list[Episode], controller: Controller | None) -> "Profile":
        """With the ranges widened to further data, and the operating point of their last controller.

        `controller` is the one that the model has had so far.
        """
        y, u = np.vstack([self.y_range, stack(episodes, "y")]), np.vstack([self.u_range, stack(episodes, "u")])
        wider = replace(self, y_range=_range(y), u_range=_range(u))
        last = leading(episodes)
        if last.controller is None:
            return wider
        if same_controller(last.controller, controller):
            return replace(wider, setpoint=np.median(last.setpoint, axis=0))
        return replace(wider, **_operating_point(_under_leading(episodes)))

    def estimator(self, plant: System) -> Estimator:
        """The state estimator for this plant."""
        return Estimator(plant, self.sensor_variance, self.process_variance, self.start_covariance, self.state_scale)

    def escaped(self, y: np.ndarray) -> np.ndarray:
        """Which runs of y, (N, T, ny), diverge: they leave the data's range by ten times its width."""
        low, high = self.y_range
        return ~((y > low - 10 * (high - low)) & (y < high + 10 * (high - low))).all(axis=(1, 2))


def _range(rows: np.ndarray) -> np.ndarray:
    return np.stack([rows.min(axis=0), rows.max(axis=0)])


def leading(episodes: list[Episode]) -> Episode:
    """The last episode that has a controller, which becomes the model's; or else the last."""
    return next((episode for episode in reversed(episodes) if episode.controller is not None), episodes[-1])


def _under_leading(episodes: list[Episode]) -> list[Episode]:
    controller = leading(episodes).controller
    return [episode for episode in episodes if same_controller(episode.controller, controller)]


def _operating_point(episodes: list[Episode]) -> dict[str, np.ndarray]:
    """The fields of a profile that belong to one controller."""
    r, driven = stack(episodes, "r"), episodes[0].nu - episodes[0].disturbances
    stays = (np.ptp(r, axis=0) == 0) | (np.arange(r.shape[1]) >= driven)
    setpoint = np.median(stack(episodes, "setpoint"), axis=0)
    return {"r_mean": r.mean(axis=0), "r_rest": r.mean(axis=0) * stays, "setpoint": setpoint}


def _best_share(profile: Profile, plant: System, episodes: list[Episode], gain: np.ndarray) -> float:
    """The process noise with which free runs from the estimated state follow the data best."""
    warmup = min(int(profile.warmup), max(e.steps for e in episodes) // 4)
    places = [(e, k) for e in episodes for k in range(0, e.steps - 3 * warmup, max(warmup, 1))]
    if warmup < 3 or not places:
        return float(PROCESS_NOISE[0])
    picks = np.unique(np.linspace(0, len(places) - 1, 16).astype(int))
    pieces = [e[k : k + 3 * warmup] for e, k in (places[i] for i in picks)] * len(PROCESS_NOISE)
    trials = replace(profile, process_variance=np.outer(np.repeat(PROCESS_NOISE, len(picks)), profile.process_variance))
    y, u = (np.stack([getattr(piece, name)[: 3 * warmup] for piece in pieces]) for name in "yu")
    x = trials.estimator(plant).follow(y[:, :warmup], u[:, :warmup])
    with np.errstate(all="ignore"):
        simulated = run(plant, x, Drive.logged(pieces, warmup, 3 * warmup)).signals[:, :-1]
        error = (simulated - np.concatenate([y, u], axis=-1)[:, warmup:]) * gain
        costs = np.nan_to_num((error**2).reshape(len(PROCESS_NOISE), -1).sum(axis=1), nan=np.inf, posinf=np.inf)
    return float(PROCESS_NOISE[costs.argmin() if costs.min() < 0.95 * costs[0] else 0])
