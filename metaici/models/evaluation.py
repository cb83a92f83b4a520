"""Scoring a model by free runs against recorded episodes."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from closedloop_envs.system import System
from metaici.data.episode import Episode, same_controller
from metaici.data.laws import check_law
from metaici.systems.loops import Drive, run
from metaici.systems.profile import Profile

# FIT means little on fewer samples than this, so shorter episodes are scored together.
SHORTEST = 10
# The posterior draws behind a prediction band.
DRAWS = 100


def fit_percent(true: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """FIT = 100 (1 - |true - predicted| / |true - its mean|), for each channel of (..., time, channel).

    100 is exact, and 0 no better than the mean. It is -inf for a run that overflowed, and NaN where `true`
    is constant.
    """
    with np.errstate(all="ignore"):
        miss = np.nan_to_num(np.linalg.norm(true - predicted, axis=-2), nan=np.inf, posinf=np.inf)
        spread = np.linalg.norm(true - true.mean(axis=-2, keepdims=True), axis=-2)
        return np.where(np.ptp(true, axis=-2) > 0, 100 * (1 - miss / spread), np.nan)


def band(runs: list[np.ndarray], level: float) -> tuple[np.ndarray, np.ndarray]:
    """The range in which one more of these runs would lie with chance `level`. An overflow widens it."""
    tail, huge = (1 - level) / 2, np.finfo(float).max / 4
    low, high = (
        np.quantile(np.nan_to_num(runs, nan=side * huge, posinf=huge, neginf=-huge), q, axis=0, method="weibull")
        for side, q in ((-1, tail), (1, 1 - tail))
    )
    return low, high


class Run(NamedTuple):
    """An episode from row `warmup` on, as the model simulates it."""

    episode: Episode
    warmup: int
    y: np.ndarray  # in closed loop
    u: np.ndarray
    y_open_loop: np.ndarray  # under the logged u
    diverged: bool  # whether the open-loop run did


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """The median FIT over episodes, for each channel.

    fit_y, fit_u: of the run with the episode's controller in the loop. `fit_u` is None for open-loop data.
    fit_open_loop: of y under the logged u. It is None if that run diverges in half the episodes or more.
    """

    fit_y: np.ndarray
    fit_u: np.ndarray | None
    fit_open_loop: np.ndarray | None
    runs: list[Run]
    law: str = ""  # what is amiss between the logged u and the controller
    drawn: Callable[[], list[Any]] | None = None  # models from the posterior

    def __repr__(self) -> str:
        closed = {"closed loop, y": self.fit_y, "closed loop, u": self.fit_u} if self.fit_u is not None else {}
        rows = {**closed, "open loop, y": self.fit_open_loop}
        channels = max(len(self.fit_y), 0 if self.fit_u is None else len(self.fit_u))
        lines = [f"{'Median FIT, %':<16}" + "".join(f"{f'[{i}]':>10}" for i in range(channels))]
        for name, values in rows.items():
            cells = ["diverges"] if values is None else [f"{v:.1f}" if abs(v) < 1e5 else f"{v:.1e}" for v in values]
            lines.append(f"{name:<16}" + "".join(f"{cell:>10}" for cell in cells))
        count, warmup = len(self.runs), max(r.warmup for r in self.runs)
        lines.append(f"{count} episode{'s' * (count > 1)}, after a warm-up of {warmup} samples.")
        if diverged := sum(r.diverged for r in self.runs):
            lines.append(
                f"The open-loop run diverged in {diverged}. For an unstable plant it does so even with a good "
                "model: judge by the closed loop."
            )
        if any(r.episode.u_assumed for r in self.runs):
            lines.append("u was not logged: the controller's law was assumed, and u computed from it.")
        return "\n".join([*lines, self.law]).strip()

    def plot(self, episode: int = 0) -> Any:
        """A matplotlib figure of one episode's data against its simulations, with a 90% band if there is one."""
        import matplotlib.pyplot as plt

        record, start, y, u, y_open_loop, diverged = self.runs[episode]
        figure, axes = plt.subplots(
            record.ny + record.nu, sharex=True, layout="constrained", figsize=(8, 1 + 1.8 * (record.ny + record.nu))
        )
        time, closed = record.dt * np.arange(len(record.y) + 1), record.controller is not None
        for symbol, logged, simulated, panels in (("y", record.y, y, axes), ("u", record.u, u, axes[record.ny :])):
            for i, (column, panel) in enumerate(zip(logged.T, panels, strict=False)):
                panel.plot(time[: len(column)], column, color="0.6", label="data")
                if closed:
                    panel.plot(
                        time[start : start + len(simulated)], simulated[:, i], "C0", lw=1, label="model, closed loop"
                    )
                if symbol == "y" and not diverged:
                    panel.plot(time[start : start + len(y)], y_open_loop[:, i], "C1--", lw=1, label="model, open loop")
                panel.set_ylabel(f"{symbol}[{i}]")
        if self.drawn is not None:
            others = [free_runs(model.plant, model.profile, [record], start)[0] for model in self.drawn()]
            low, high = band([other.y if diverged else other.y_open_loop for other in others], 0.9)
            for i, panel in enumerate(axes[: record.ny]):
                panel.set_ylim(panel.get_ylim())
                style = {"color": "C0" if diverged else "C1", "alpha": 0.25, "lw": 0, "label": "90% band"}
                panel.fill_between(time[start : start + len(y)], low[:, i], high[:, i], **style)
        axes[-1].set_xlabel("time")
        figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
        return figure


def evaluate(plant: System, profile: Profile, episodes: list[Episode], warmup: int | None) -> Evaluation:
    """Estimate each state from the first `warmup` samples, and run free from there."""
    for i, episode in enumerate(episodes):
        if warmup is not None and warmup > episode.steps:
            raise ValueError(f"warmup={warmup} leaves nothing to score in episodes[{i}], of {len(episode.y)} samples.")
    found: dict[int, Run] = {}
    for group in _batches(episodes):
        found.update(zip(group, free_runs(plant, profile, [episodes[i] for i in group], warmup), strict=True))
    runs = [found[i] for i in range(len(episodes))]
    closed = [r for r in runs if r.episode.controller is not None and len(r.u)]
    fit_open_loop = _median([(r.episode.y[r.warmup :], r.y_open_loop + (np.inf if r.diverged else 0)) for r in runs])
    law, driven = check_law(episodes), episodes[0].nu - episodes[0].disturbances
    inputs = [(r.episode.u[r.warmup : r.episode.steps, :driven], r.u[:, :driven]) for r in closed]
    return Evaluation(
        _median([(r.episode.y[r.warmup :], r.y) for r in runs]),
        _median(inputs) if inputs else None,
        None if np.isneginf(fit_open_loop).any() else fit_open_loop,
        runs,
        str(law) if law.explanation or not law.agrees else "",
    )


def _batches(episodes: list[Episode]) -> list[list[int]]:
    """The indices of episodes that share a length and a controller."""
    groups: list[list[int]] = []
    for i, episode in enumerate(episodes):
        for group in groups:
            first = episodes[group[0]]
            if first.steps == episode.steps and same_controller(first.controller, episode.controller):
                group.append(i)
                break
        else:
            groups.append([i])
    return groups


def free_runs(plant: System, profile: Profile, episodes: list[Episode], warmup: int | None) -> list[Run]:
    """The runs of episodes that share a length and a controller."""
    steps, ny = episodes[0].steps, episodes[0].ny
    start = max(1, min(int(profile.warmup), steps // 5)) if warmup is None else warmup
    y, u = np.stack([e.y for e in episodes]), np.stack([e.u[:steps] for e in episodes])
    x = profile.estimator(plant).follow(y[:, : max(start, 1)], u[:, :start])
    closed = run(plant, x, Drive.logged(episodes, start, steps)).signals
    free = run(plant, x, Drive.open(u[:, start:], ny)).signals[..., :ny]
    # Test data may range further than the training data did.
    reach = 10 * np.maximum(np.ptp(profile.y_range, axis=0), np.ptp(y, axis=1, keepdims=True))
    diverged = ~(np.abs(free - y[:, start:]) < reach).all(axis=(1, 2))
    return [
        Run(episode, start, closed[i, :, :ny], closed[i, :-1, ny:], free[i], bool(diverged[i]))
        for i, episode in enumerate(episodes)
    ]


def _median(pairs: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    short = [pair for pair in pairs if len(pair[0]) < SHORTEST]
    scores = [fit_percent(*pair) for pair in pairs if len(pair[0]) >= SHORTEST]
    if short:
        scores.append(fit_percent(*map(np.concatenate, zip(*short, strict=True))))
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # A channel may be constant in all.
        return np.nanmedian(scores, axis=0)
