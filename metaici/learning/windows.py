"""Cutting a task's episodes into batches of windows. No window crosses from one episode to the next."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from metaici.data.episode import Episode
from metaici.loops import Drive

# A batch's Jacobian is formed whole, so these two bound the memory in use.
LONGEST_WINDOW = 20_000
BATCH_ROWS = 4096
# Every fourth of this many stretches of a task is held out, so that each part of a log has a say.
BLOCKS = 16


class Windows(NamedTuple):
    """N windows of at most T steps under one controller."""

    drive: Drive
    rows: np.ndarray  # (N, T + 1): where each sample lies in the task's table
    logged: np.ndarray  # (N, T + 1, ny + nu): y, then u
    scored: np.ndarray  # like `logged`: which entries a simulation should match
    held: np.ndarray  # like `logged`: which of those are kept out of training
    past: np.ndarray  # (N, delay nu): the inputs that have yet to act at the start


@dataclass(frozen=True, eq=False)
class Table:
    """A task's episodes end to end, one row for each y. With `as_loop`, as open-loop data from r to y."""

    episodes: list[Episode]
    as_loop: bool
    first: np.ndarray  # the row at which each episode starts
    y: np.ndarray
    u: np.ndarray
    r: np.ndarray
    setpoint: np.ndarray
    closed: np.ndarray
    held: np.ndarray

    @classmethod
    def of(cls, episodes: list[Episode], as_loop: bool = False) -> "Table":
        def column(name: str) -> np.ndarray:
            arrays = ((getattr(e, name), len(e.y)) for e in episodes)
            return np.concatenate([part for a, rows in arrays for part in (a, a[-1:][: rows - len(a)])])

        sizes = np.array([len(e.y) for e in episodes])
        first = np.cumsum(sizes) - sizes
        age = np.arange(sizes.sum()) - np.repeat(first, sizes)
        # An episode's opening stays in training, since its first state has to come from somewhere.
        opening = np.repeat(np.clip(sizes // 8, 1, 50), sizes)
        held = (np.arange(len(age)) * BLOCKS // len(age) % 4 == 2) & (age >= opening)
        u, closed = column("r" if as_loop else "u"), column("closed") & (not as_loop)
        return cls(episodes, as_loop, first, column("y"), u, column("r"), column("setpoint"), closed, held)

    def cut(self, length: int, delay: int = 0) -> list[Windows]:
        """Windows of up to `length` steps. An episode's first `delay` rows only fill the input's queue."""
        controllers: list[Any] = []
        groups: dict[tuple[int, int], list[tuple[int, np.ndarray, np.ndarray]]] = {}
        for i, episode in enumerate(self.episodes):
            span = episode.steps - delay
            if span < 1:
                continue
            controller = None if self.as_loop else episode.controller
            if controller not in controllers:
                controllers.append(controller)
            count = -(-span // min(length, LONGEST_WINDOW))
            edges = delay + np.arange(count + 1) * span // count
            # Only windows of like length share a batch, so padding stays under half.
            key = (controllers.index(controller), (span // count).bit_length())
            groups.setdefault(key, []).append((i, edges[:-1], np.diff(edges)))
        batches = []
        for (index, _), members in groups.items():
            controller = controllers[index]
            starts = np.concatenate([self.first[i] + at for i, at, _ in members])
            steps = np.concatenate([count for _, _, count in members])
            xc0 = np.zeros((len(starts), 0))
            if controller is not None:
                xc0 = np.concatenate([self.episodes[i].replayed.xc[at] for i, at, _ in members])
            size = max(1, BATCH_ROWS // int(steps.max()))
            for part in (slice(k, k + size) for k in range(0, len(starts), size)):
                batches.append(self._batch(controller, xc0[part], starts[part], steps[part], delay))
        return batches

    def _batch(self, controller: Any, xc0: np.ndarray, starts: np.ndarray, steps: np.ndarray, delay: int) -> Windows:
        time = np.arange(steps.max() + 1)
        rows = starts[:, None] + np.minimum(time, steps[:, None])
        acting = rows[:, :-1]
        drive = Drive(
            controller, xc0, self.r[acting], self.setpoint[acting], self.u[acting], self.closed[acting], steps
        )
        has_y, has_u = time <= steps[:, None], (time < steps[:, None]) & self.closed[rows]
        scored = np.stack([has_y] * self.y.shape[1] + [has_u] * self.u.shape[1], axis=-1)
        logged = np.concatenate([self.y[rows], self.u[rows]], axis=-1)
        past = self.u[starts[:, None] + np.arange(-delay, 0)].reshape(len(starts), -1)
        return Windows(drive, rows, logged, scored, scored & self.held[rows][..., None], past)


def excerpt(task: list[Episode], rows: int) -> list[Episode]:
    """About `rows` steps, spread evenly over the task, in whole episodes or long stretches."""
    if sum(episode.steps for episode in task) <= rows:
        return task
    longest = rows // 4
    pieces = []
    for episode in task:
        edges = np.linspace(0, len(episode), -(-len(episode) // longest) + 1).astype(int)
        pieces += [episode[a:b] for a, b in pairwise(edges)] if len(edges) > 2 else [episode]
    ends = np.cumsum([piece.steps for piece in pieces])
    picks = max(1, rows * len(pieces) // ends[-1])
    return [pieces[i] for i in np.unique(np.searchsorted(ends, (np.arange(picks) + 0.5) / picks * ends[-1]))]
