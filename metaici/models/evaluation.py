"""Scoring a model by free runs against recorded episodes."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from metaici.data.episode import Episode, same_controller
from metaici.models.base import LearnedPlant
from metaici.recovery.laws import check_law
from metaici.systems.loops import Drive, run

# The posterior draws behind a prediction band.
DRAWS = 100
# For forecasts, the filter goes through stretches of about this many rows side by side.
STRETCH = 2000


def fit_percent(true: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Return FIT = 100 (1 - |true - predicted| / |true - mean of true|) for each channel, in percent.

    Both arrays are (..., time, channel), and the result is (..., channel).

    100 is exact, and 0 no better than the mean. It is -inf for a run that overflowed, and NaN where `true`
    is constant. Samples of `true` that are NaN do not count.
    """
    with np.errstate(all="ignore"):
        seen = ~np.isnan(true)
        mean = np.nansum(true, axis=-2, keepdims=True) / seen.sum(axis=-2, keepdims=True)
        miss, spread = (np.linalg.norm(np.where(seen, true - other, 0.0), axis=-2) for other in (predicted, mean))
        varies = np.fmax.reduce(true, axis=-2) > np.fmin.reduce(true, axis=-2)
        return np.where(varies, 100 * (1 - np.nan_to_num(miss, nan=np.inf, posinf=np.inf) / spread), np.nan)


def band(runs: list[np.ndarray], level: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and upper bounds within which a further run would lie with probability `level`.

    A run that overflowed widens the band.
    """
    tail, huge = (1 - level) / 2, np.finfo(float).max / 4
    low, high = (
        np.quantile(np.nan_to_num(runs, nan=side * huge, posinf=huge, neginf=-huge), q, axis=0, method="weibull")
        for side, q in ((-1, tail), (1, 1 - tail))
    )
    return low, high


class Run(NamedTuple):
    """One episode with the model's closed-loop and open-loop simulations of it, from row `warmup` on."""

    episode: Episode
    warmup: int
    y: np.ndarray  # in closed loop
    u: np.ndarray
    y_open_loop: np.ndarray  # under the logged u
    diverged: bool  # whether the open-loop run did


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """How well a model reproduces some episodes, as the FIT in percent of each channel. Print it, or call `plot`.

    fit_y, fit_u: of a free run with the episode's controller in the loop. `fit_u` is None for open-loop data.
    fit_open_loop: of y under the logged u. It is None if that run diverges.
    """

    fit_y: np.ndarray
    fit_u: np.ndarray | None
    fit_open_loop: np.ndarray | None
    runs: list[Run]
    law: str = ""  # what is amiss between the logged u and the controller
    model: LearnedPlant | None = None

    @cached_property
    def fit_with_load(self) -> np.ndarray:
        """The FIT of y when the state and any unmeasured load are estimated anew every `horizon` samples.

        A load that changes spoils the free run of even a perfect model, and has far less effect on this figure.
        """
        assert self.model is not None
        pairs = [pair for r in self.runs for pair in forecasts(self.model, r.episode, r.warmup, self.horizon)]
        return _pooled(pairs) if pairs else self.fit_y

    @property
    def horizon(self) -> int:
        """The forecast length of `fit_with_load`, in samples: about the time in which the loop responds."""
        assert self.model is not None
        return int(self.model.profile.warmup)

    def __repr__(self) -> str:
        closed = {"closed loop, y": self.fit_y, "closed loop, u": self.fit_u} if self.fit_u is not None else {}
        rows = {**closed, "open loop, y": self.fit_open_loop, "with load, y": self.fit_with_load}
        channels = max(len(self.fit_y), 0 if self.fit_u is None else len(self.fit_u))
        lines = [f"{'FIT, %':<16}" + "".join(f"{f'[{i}]':>10}" for i in range(channels))]
        for name, values in rows.items():
            cells = ["diverges"] if values is None else [f"{v:.1f}" if abs(v) < 1e5 else f"{v:.1e}" for v in values]
            lines.append(f"{name:<16}" + "".join(f"{cell:>10}" for cell in cells))
        count, warmup = len(self.runs), max(r.warmup for r in self.runs)
        lines.append(f"{count} episode{'s' * (count > 1)}, after a warm-up of {warmup} samples.")
        lines.append(f"With load, the state and any load are estimated afresh every {self.horizon} samples.")
        if diverged := sum(r.diverged for r in self.runs):
            lines.append(
                f"The open-loop run diverged in {diverged}. For an unstable plant it does so even with a good "
                "model: judge by the closed loop."
            )
        if any(r.episode.u_assumed for r in self.runs):
            lines.append("u was not logged: the controller's law was assumed, and u computed from it.")
        return "\n".join([*lines, self.law]).strip()

    def plot(self, episode: int = 0) -> Any:
        """Return a matplotlib figure of one episode's data and simulations, with a 90% band if the
        model has a posterior.
        """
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
        if self.model is not None and self.model.has_posterior:
            others = [free_runs(model, [record], start)[0] for model in self.model.sample(DRAWS)]
            low, high = band([other.y if diverged else other.y_open_loop for other in others], 0.9)
            for i, panel in enumerate(axes[: record.ny]):
                panel.set_ylim(panel.get_ylim())
                style = {"color": "C0" if diverged else "C1", "alpha": 0.25, "lw": 0, "label": "90% band"}
                panel.fill_between(time[start : start + len(y)], low[:, i], high[:, i], **style)
        axes[-1].set_xlabel("time")
        figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
        return figure


def evaluate(model: LearnedPlant, episodes: list[Episode], warmup: int | None) -> Evaluation:
    """Score a model on episodes, by estimating the state from the first `warmup` samples and simulating the rest."""
    for i, episode in enumerate(episodes):
        if warmup is not None and warmup > episode.steps:
            raise ValueError(f"warmup={warmup} leaves nothing to score in episodes[{i}], of {len(episode.y)} samples.")
    found: dict[int, Run] = {}
    episodes = [model.operator.alignment(episode) for episode in episodes]
    for group in _batches(episodes):
        found.update(zip(group, free_runs(model, [episodes[i] for i in group], warmup), strict=True))
    runs = [found[i] for i in range(len(episodes))]
    closed = [r for r in runs if r.episode.controller is not None and len(r.u)]
    fit_open_loop = _pooled([(r.episode.y[r.warmup :], r.y_open_loop) for r in runs])
    law, driven = check_law(episodes), episodes[0].nu - episodes[0].disturbances
    inputs = [(r.episode.u[r.warmup : r.episode.steps, :driven], r.u[:, :driven]) for r in closed]
    return Evaluation(
        _pooled([(r.episode.y[r.warmup :], r.y) for r in runs]),
        _pooled(inputs) if inputs else None,
        None if any(r.diverged for r in runs) else fit_open_loop,
        runs,
        str(law) if law.explanation or not law.agrees else "",
        model,
    )


def _batches(episodes: list[Episode]) -> list[list[int]]:
    """Group the episodes' indices by length and controller, so that each group can be simulated as one batch."""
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


def free_runs(model: LearnedPlant, episodes: list[Episode], warmup: int | None) -> list[Run]:
    """Simulate episodes that share a length and a controller, both in closed loop and under their logged u."""
    steps, estimator, profile = episodes[0].steps, model.estimator, model.profile
    start = max(1, min(int(profile.warmup), steps // 5)) if warmup is None else warmup
    y, filled = (np.stack([getattr(e, name) for e in episodes]) for name in ("y", "y_filled"))
    u = np.stack([e.u[:steps] for e in episodes])
    x = estimator.follow(y[:, : max(start, 1)], u[:, :start], filled)
    closed = run(estimator.plant, x, Drive.logged(episodes, start, steps))
    free = run(estimator.plant, x, Drive.open(u[:, start:], model.ny)).y
    # Test data may range further than the training data did.
    reach = 10 * np.maximum(np.ptp(profile.y_range, axis=0), np.ptp(filled, axis=1, keepdims=True))
    diverged = ~(np.abs(free - filled[:, start:]) < reach).all(axis=(1, 2))
    return [Run(e, start, closed.y[i], closed.u[i], free[i], bool(diverged[i])) for i, e in enumerate(episodes)]


def forecasts(model: LearnedPlant, episode: Episode, warmup: int, horizon: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return pairs of the logged y and its forecast over each `horizon` samples, given all the earlier data."""
    length = min(episode.steps, warmup + horizon * max(1, STRETCH // horizon))
    if length <= warmup:
        return []
    firsts = np.unique(np.minimum(np.arange(0, episode.steps - warmup, length - warmup), episode.steps - length))
    pieces, origins = [episode[first : first + length + 1] for first in firsts], range(warmup, length, horizon)
    found: list[tuple[np.ndarray, np.ndarray]] = []
    y, u, filled = (np.stack([getattr(p, name)[: length + 1] for p in pieces]) for name in ("y", "u", "y_filled"))
    for origin, x in zip(origins, model.estimator.states(y, u, filled, origins), strict=True):
        end = min(origin + horizon, length)
        forecast = run(model.estimator.plant, x, Drive.logged(pieces, origin, end)).y
        found += zip(y[:, origin + 1 : end + 1], forecast[:, 1:], strict=True)
    return found


def _pooled(pairs: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    return fit_percent(*map(np.concatenate, zip(*pairs, strict=True)))
