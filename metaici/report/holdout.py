"""Judging a way of fitting when there is only one log: fit on its beginning, and predict its end."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from metaici._util.differences import variation
from metaici.data.checks import stack
from metaici.data.episode import Episode
from metaici.models.model import Model

FEWEST_ROWS = 80


class Holdout(NamedTuple):
    """FITs on the last `share` of the data, by a model that saw only the rest; `failure` if there was none.

    Errors are measured against the spread of all the data, since the end alone may hardly move.
    """

    share: float
    fit_y: np.ndarray | None = None
    fit_u: np.ndarray | None = None
    fit_open_loop: np.ndarray | None = None
    failure: str = ""


def _active_share(signal: np.ndarray) -> float:
    """Return the share of the rows in which a signal does 70% of its moving, noise aside."""
    levels = np.array([block.mean(axis=0) for block in np.array_split(signal / variation(signal), 40)])
    movement = np.cumsum(np.abs(np.diff(levels, axis=0)).sum(axis=1))
    return int(np.searchsorted(movement, 0.7 * movement[-1])) / 40


def _excitation(episodes: list[Episode]) -> float:
    """Return how far the setpoint and r move within the episodes; or u, where there is no setpoint."""
    signals = [np.hstack([e.setpoint, e.r]) if e.referenced and not e.manual else e.u for e in episodes]
    return max((float(np.ptp(signal, axis=0).max()) for signal in signals), default=0.0)


def holdout(learn: Callable[[list[Episode]], Model], task: list[Episode]) -> Holdout | None:
    """Hold back the last 30% of what happens in the data, but 20% to 50% of their rows.

    Returns None if they are too few, or if the first part would lack the excitation of the whole.
    """
    y = np.concatenate([episode.y_filled[: len(episode)] for episode in task])
    if len(y) < FEWEST_ROWS:
        return None
    kept = float(np.clip(min(_active_share(y), _active_share(stack(task, "u"))), 0.5, 0.8))

    seen, unseen, left = [], [], round(kept * len(y))
    for episode in task:
        cut = min(max(left, 0), len(episode))
        cut = 0 if cut < min(10, len(episode)) else len(episode) if len(episode) - cut < 10 else cut
        seen += [episode[:cut]] if cut else []
        unseen += [episode[cut:]] if cut < len(episode) else []
        left -= len(episode)
    if _excitation(seen) < 0.3 * _excitation(task):
        return None
    try:
        scores = learn(seen).evaluate(unseen)
    except ValueError as error:
        return Holdout(1 - kept, failure=str(error))

    def fit(name: str, errors: list[np.ndarray]) -> np.ndarray:
        with np.errstate(all="ignore"):
            miss = np.nan_to_num(np.sqrt(np.mean(np.concatenate(errors) ** 2, axis=0)), nan=np.inf, posinf=np.inf)
        return 100 * (1 - miss / variation(stack(task, name))[: len(miss)])

    runs, closed = scores.runs, [run for run in scores.runs if run.episode.controller is not None and len(run.u)]
    driven = task[0].nu - task[0].disturbances
    inputs = [(run.episode.u[run.warmup : run.episode.steps] - run.u)[:, :driven] for run in closed]
    # A u that rests at its limit is predicted by any model.
    moves = any(np.ptp(run.episode.u[run.warmup :, :driven]) for run in closed)
    diverged = any(run.diverged for run in runs)
    return Holdout(
        1 - kept,
        fit("y_filled", [run.episode.y_filled[run.warmup :] - run.y for run in runs]),
        fit("u", inputs) if moves else None,
        None if diverged else fit("y_filled", [run.episode.y_filled[run.warmup :] - run.y_open_loop for run in runs]),
    )
