"""Offsets and scales that bring a user's signals near zero mean and unit size."""

import numpy as np

from metaici._util.differences import variation
from metaici.data.checks import stack
from metaici.data.episode import Episode
from metaici.operators.contract import Arrays


def standard_units(tasks: list[list[Episode]], input_name: str = "u") -> Arrays:
    """Return the means and standard deviations of y and of the input v (u or r), as `y_offset`, `y_scale` and so on."""
    episodes = [episode for task in tasks for episode in task]
    units = {}
    for symbol, rows in (("y", stack(episodes, "y_filled")), ("v", stack(episodes, input_name))):
        units[f"{symbol}_offset"], units[f"{symbol}_scale"] = rows.mean(axis=0), variation(rows)
    return units


def plain_units(tasks: list[list[Episode]], input_name: str) -> Arrays:
    """Return `standard_units`, but leave unscaled any signal that already has about zero mean and unit size.

    The published recipes set their learning rates for such signals unscaled.
    """
    units = standard_units(tasks, input_name)
    for symbol in "yv":
        offset, scale = units[f"{symbol}_offset"], units[f"{symbol}_scale"]
        units[f"{symbol}_offset"] = np.where(np.abs(offset) < scale / 2, 0.0, offset)
        units[f"{symbol}_scale"] = np.where((scale > 0.25) & (scale < 4), 1.0, scale)
    return units


def pace(tasks: list[list[Episode]]) -> float:
    """Return how far the fastest output moves in one sample, in standard deviations. It sets the scaled time step.

    It is read at the longest lag over which y is still correlated, where noise matters least.
    """
    scales = [variation(stack(task, "y_filled")) for task in tasks]
    outputs = [episode.y_filled / scale for task, scale in zip(tasks, scales, strict=True) for episode in task]
    lag, rate = 1, 1.0
    while moves := [y[lag:] - y[:-lag] for y in outputs if len(y) > lag]:
        distance = float(np.sqrt(np.mean(np.concatenate(moves) ** 2, axis=0)).max())
        if lag > 1 and distance > 0.8:
            break
        rate, lag = distance / lag, 2 * lag
    return float(np.clip(rate, 1e-5, 1.0))
