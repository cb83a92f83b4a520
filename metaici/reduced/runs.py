"""Recorded runs: checking what users pass, and cutting it up."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from metaici.data.arrays import numbers


class Run(NamedTuple):
    """A recorded run: the (T + 1, r) reduced states x, the (T, nu) held inputs u, and the (p,) parameters mu."""

    x: np.ndarray
    u: np.ndarray
    mu: np.ndarray

    def cut(self, start: int, stop: int) -> "Run":
        """Return the part of the run from step `start` to step `stop`."""
        return Run(self.x[start : stop + 1], self.u[start:stop], self.mu)


def records(name: str, value: Any) -> list[np.ndarray]:
    """Return a list of (time, channel) arrays, from a list of runs, a (runs, time, channel) array or a single run."""
    if isinstance(value, Iterable) and not hasattr(value, "shape"):
        listed = list(value)
    else:
        listed = list(value) if np.ndim(value) == 3 else [value]
    if not listed:
        raise ValueError(f"{name} is empty. Pass a list with one (time, channel) array for each run.")
    arrays = []
    for i, item in enumerate(listed):
        array = numbers(f"{name}[{i}]", item)
        if array.ndim not in (1, 2) or not array.size:
            raise ValueError(
                f"{name}[{i}] must have shape (time, channel); got {array.shape}. "
                "Pass a list with one array for each run, and flatten a field to one row per time."
            )
        arrays.append(array.reshape(len(array), -1))
        if arrays[i].shape[1] != arrays[0].shape[1]:
            raise ValueError(
                f"{name}[{i}] has shape {arrays[i].shape}, but {name}[0] has {arrays[0].shape}. "
                "Arrays are (time, channel), with the same channels in every run."
            )
    return arrays


def alongside(name: str, value: Any, states: list[np.ndarray], missing: tuple[int, ...]) -> list[np.ndarray]:
    """Return the checked runs of a signal that goes with `states`. Each may have any of `missing` rows fewer."""
    arrays = records(name, value)
    if len(arrays) != len(states):
        raise ValueError(f"{name} must hold one array for each of the {len(states)} runs; got {len(arrays)}.")
    for i, (array, x) in enumerate(zip(arrays, states, strict=True)):
        if len(x) - len(array) not in missing:
            rows = " or ".join(str(len(x) - fewer) for fewer in missing)
            raise ValueError(
                f"{name}[{i}] must have {rows} rows, as states[{i}] has shape {x.shape}; got {array.shape}. "
                "Arrays are (time, channel)."
            )
    return arrays


def parameter_rows(parameters: Any, runs: int) -> np.ndarray:
    """Return the parameters as a (runs, p) array, from a number or a vector for each run. None gives p = 0."""
    rows = np.zeros((runs, 0)) if parameters is None else numbers("parameters", parameters)
    if rows.ndim not in (1, 2) or len(rows) != runs:
        raise ValueError(f"parameters must hold a number or a vector for each of the {runs} runs; got {rows.shape}.")
    return rows[:, None] if rows.ndim == 1 else rows


def windows(runs: list[Run], length: int, count: int | None = None) -> list[Run]:
    """Cut the runs into windows of `length` steps that cover them, or into at most `count` evenly spread windows."""
    each = -(-count // len(runs)) if count else 0
    pieces = []
    for run in runs:
        spare = max(len(run.u) - length, 0)
        starts = np.linspace(0, spare, min(each or -(-spare // length) + 1, spare + 1)).astype(int)
        pieces += [run.cut(k, k + length) for k in starts]
    picks = np.linspace(0, len(pieces) - 1, min(len(pieces), count or len(pieces))).round().astype(int)
    return [pieces[i] for i in picks]


def batches(runs: list[Run]) -> list[Run]:
    """Group the runs by length and parameters, and stack each group along a new first axis of x and u."""
    groups: dict[tuple[int, bytes], list[Run]] = {}
    for run in runs:
        groups.setdefault((len(run.u), run.mu.tobytes()), []).append(run)
    return [Run(np.stack([r.x for r in g]), np.stack([r.u for r in g]), g[0].mu) for g in groups.values()]
