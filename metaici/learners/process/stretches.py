"""The choice of data: the stretches of a log in which the plant was running, and was told to move."""

from typing import NamedTuple

import numpy as np
import scipy.ndimage

from metaici._util.differences import variation
from metaici.data.checks import stack
from metaici.data.episode import Episode
from metaici.systems.equilibria import integrates

# A long log is ranked in cells, and this many of them are kept.
CELLS = 16
# A cell is worth its own moves, and these shares of those of the next cell and of the two before.
NEIGHBOURS = (0.4, 1.0, 0.6, 0.3)
# A cell with less than this share of the best one's worth shows only the loads.
IDLE = 1e-3
# y has left normal operation if it lies this many times the setpoints' range outside that range.
FAR = 3.0
# In a step test, this share of the rows holds nearly all the bends of the signals that were set from outside.
FEW_MOVES = 0.025
SHORTEST_TEST, FEWEST_ROWS = 150, 20


class Stretch(NamedTuple):
    """The rows from `start` up to `stop` of one episode."""

    episode: int
    start: int
    stop: int


def shutdowns(task: list[Episode]) -> list[Stretch]:
    """Return the spells in which y was far from all its setpoints, as in a shutdown or a trip.

    The plant is then another one. Such a spell would also outweigh the rest of the log, since its moves are so large.
    It is only left out of a log that has other moves to learn from: two changes of the setpoint, or more.
    """
    setpoint, y = stack(task, "setpoint"), np.vstack([episode.y_filled[: len(episode)] for episode in task])
    is_judged = np.count_nonzero(np.diff(setpoint, axis=0), axis=0) >= 2
    low, high = setpoint.min(axis=0), setpoint.max(axis=0)
    width = np.maximum(high - low, 4 * np.median(np.abs(y - setpoint), axis=0))
    found = []
    for i, episode in enumerate(task):
        y = episode.y_filled[: len(episode)]
        distance = np.max(np.maximum(low - y, y - high)[:, is_judged] / width[is_judged], axis=1, initial=0.0)
        spells, _ = scipy.ndimage.label(distance > 0.25)
        for (rows,) in scipy.ndimage.find_objects(spells):
            if distance[rows].max() > FAR:
                # Its cause came before y left the range, and its effects last after y is back.
                length = rows.stop - rows.start
                found.append(Stretch(i, max(rows.start - length // 20, 0), min(rows.stop + length // 3, len(episode))))
    return found if sum(stop - start for _, start, stop in found) < len(setpoint) / 2 else []


def informative(task: list[Episode], rows: int, left_out: list[Stretch]) -> list[Stretch]:
    """Return about this many rows of a task, outside `left_out`: those around the largest moves from outside the loop.

    Most of a long log is at rest. Going by the moves of y would pick the disturbances.
    """
    usable = [np.ones(len(episode), bool) for episode in task]
    for i, start, stop in left_out:
        usable[i][start:stop] = False
    if sum(mask.sum() for mask in usable) > 1.3 * rows:
        length, scales = rows // CELLS, _scales(task)
        worths = []
        for episode, mask in zip(task, usable, strict=True):
            moves = np.add.reduceat(_moves(episode, scales) * mask, np.arange(0, len(mask), length))
            worths.append(np.convolve(moves, NEIGHBOURS)[1 : len(moves) + 1])
        sizes = np.concatenate([np.diff(np.arange(0, len(mask), length), append=len(mask)) for mask in usable])
        worth, chosen = np.concatenate(worths), np.zeros(len(sizes), bool)
        ranked = np.argsort(-worth, kind="stable")
        chosen[ranked[np.cumsum(sizes[ranked]) <= rows]] = True
        chosen &= worth >= IDLE * worth.max()
        for mask, cells in zip(usable, np.split(chosen, np.cumsum([len(each) for each in worths])), strict=False):
            mask &= np.repeat(cells, length)[: len(mask)]
    runs = (
        (i, run) for i, mask in enumerate(usable) for (run,) in scipy.ndimage.find_objects(scipy.ndimage.label(mask)[0])
    )
    return [
        Stretch(i, run.start, run.stop) for i, run in runs if run.stop - run.start >= min(FEWEST_ROWS, len(task[i]))
    ]


def is_step_test(task: list[Episode]) -> bool:
    """Return whether a process was moved from outside only now and then, by steps or ramps, or not at all.

    Each episode's start is a move too, so short episodes are no such test. Nor is a log under a controller without
    integral action. That is mostly a servo, whose friction a valve and a load could imitate.
    """
    laws = [episode.controller for episode in task if episode.controller is not None and episode.closed.any()]
    if np.median([len(episode) for episode in task]) < SHORTEST_TEST or (laws and not integrates(laws[0], task[0].ny)):
        return False
    scales = _scales(task)
    bends = np.sort(np.concatenate([_moves(episode, scales, order=2) for episode in task]))[::-1]
    return bool(bends[int(FEW_MOVES * len(bends)) :].sum() <= 0.1 * bends.sum() + IDLE**2 * len(bends))


def _scales(task: list[Episode]) -> np.ndarray:
    """Return the typical variation of each setpoint, and then of each input."""
    return variation(np.hstack([stack(task, "setpoint"), stack(task, "u")]))


def _moves(episode: Episode, scales: np.ndarray, order: int = 1) -> np.ndarray:
    """Return the squared differences of what was set from outside in each row: the setpoint, r, and u in manual."""
    has_feedback = episode.closed if episode.controller is not None else np.full(len(episode), episode.referenced)
    pushed = np.where(has_feedback[:, None], episode.r, episode.u)
    signals = np.hstack([episode.setpoint, pushed]) / scales
    moves = np.sum(np.diff(signals, order, axis=0, prepend=signals[[0] * order]) ** 2, axis=1)
    switches = np.diff(has_feedback, prepend=has_feedback[:1])
    return np.where(switches | np.roll(switches, order - 1), 0.0, moves)


def cut(task: list[Episode], stretches: list[Stretch]) -> list[Episode]:
    """Return the stretches as episodes."""
    return [task[i] if stop - start == len(task[i]) else task[i][start:stop] for i, start, stop in stretches]
