"""Deciding whether the data need a `Network`, by linear regressions that run before anything is fitted."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from metaici._util.differences import variation
from metaici.data.episode import Episode
from metaici.operators.angles import find_circles, find_turns, find_wraps

# From this many outputs on, the search for a nonlinear `StateSpace` takes minutes.
LARGE = 8
# With fewer steps than this, a network has too little to learn from.
FEWEST_STEPS = 400
# A plant is nonlinear if random features take this share off a linear model's error on held-out steps,
NONLINEAR = 0.02
# or if contacts leave that error with a mean size under this share of its rms. Gaussian noise has 0.8.
SPIKY = 0.72
FEATURES, ROWS, SPAN = 200, 12_000, 6


def needs_network(tasks: Sequence[list[Episode]]) -> bool:
    """Return whether the plant is large and nonlinear, or has angles and enough other outputs to be their rates.

    A network has no hidden states. So one large plant, which `StateSpace` can fit in a while, must also show rates.
    """
    episodes = [episode for task in tasks for episode in task]
    ny, steps = episodes[0].ny, sum(episode.steps for episode in episodes)
    if ny >= LARGE and 4 * steps >= FEWEST_STEPS and (len(tasks) > 1 or has_rates(episodes)) and is_nonlinear(tasks):
        return True
    if ny < 2 or steps < FEWEST_STEPS:
        return False
    groups = [*find_circles(episodes), *([i] for i in find_wraps(episodes))]
    return bool(groups) and ny >= len(groups) + sum(map(len, groups))


def has_rates(episodes: list[Episode]) -> bool:
    """Return whether at least two outputs are integrals of other outputs, as positions are of velocities."""
    span = min(SPAN, max(episode.steps for episode in episodes))
    runs = np.concatenate(
        [sliding_window_view(e.y_filled, span + 1, axis=0)[::span] for e in episodes if e.steps >= span]
    )
    moves, sums = (
        (a - a.mean(axis=0)) / variation(a)
        for a in (runs[..., -1] - runs[..., 0], (runs[..., 1:] + runs[..., :-1]).sum(-1))
    )
    return int(np.sum((moves.T @ sums).max(axis=1) > 0.9 * len(runs))) >= 2


def may_need_network(tasks: Sequence[list[Episode]]) -> bool:
    """Return whether a `Network` is worth trying on a small family: nonlinear, with long enough episodes."""
    if tasks[0][0].ny < 2 or any(max(episode.steps for episode in task) < 100 for task in tasks):
        return False
    return is_nonlinear(tasks) or bool(find_turns([episode for task in tasks for episode in task]))


def is_nonlinear(tasks: Sequence[list[Episode]]) -> bool:
    """Return whether linear one-step models leave spiky errors, or errors that random tanh features can explain.

    Both are fitted by least squares, and scored on every fourth stretch of 25 steps, which they did not see.
    """
    tables = [
        np.concatenate([np.hstack([e.y_filled[:-1], e.u[: e.steps], e.y_filled[1:]]) for e in task])
        for task in tasks[:: -(-len(tasks) // 24)]
    ]
    everything, ny, rng = np.concatenate(tables), tasks[0][0].ny, np.random.default_rng(0)
    n = everything.shape[1] - ny
    if min(map(len, tables)) < max(100, 4 * n):  # Too few for a linear model of each.
        tables = [everything]
    # Each feature sees a few signals, as most physics does.
    directions = rng.normal(size=(n, FEATURES)) * (rng.random((n, FEATURES)).argsort(axis=0) < 3)
    offsets, left, held_out = rng.normal(size=FEATURES), [], []
    for table in tables:
        scaled = ((table - everything.mean(axis=0)) / variation(everything))[: ROWS // len(tables)]
        linear, test = np.column_stack([scaled[:, :n], np.ones(len(scaled))]), np.arange(len(scaled)) // 25 % 4 == 3
        rest = np.hstack([np.tanh(scaled[:, :n] @ directions / 2 + offsets), scaled[:, n:]])
        left.append(rest - linear @ _ridge(linear[~test], rest[~test], 1e-6))
        held_out.append(test)
    (features, error), test = np.hsplit(np.concatenate(left), [FEATURES]), np.concatenate(held_out)
    moving = np.abs(error[test]).sum(axis=0) > 1e-4 * test.sum()
    if not moving.any():
        return False
    error = error[:, moving]
    misses = [error[test] - features[test] @ _ridge(features[~test], error[~test], r) for r in (1e-5, 1e-3, 1e-1)]
    ratios = np.min([np.abs(miss).mean(axis=0) for miss in misses], axis=0) / np.abs(error[test]).mean(axis=0)
    shape = np.abs(error).mean(axis=0) / np.sqrt(np.mean(error**2, axis=0))
    return bool(ratios.mean() < 1 - NONLINEAR or np.median(shape) < SPIKY)


def _ridge(terms: np.ndarray, wanted: np.ndarray, penalty: float) -> np.ndarray:
    return np.linalg.solve(terms.T @ terms + penalty * len(terms) * np.eye(terms.shape[1]), terms.T @ wanted)
