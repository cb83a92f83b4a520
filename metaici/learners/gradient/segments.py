"""Stretches of a loop's r and y, padded into the rectangular batches that gradient learners take."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from metaici.data.episode import Episode


class Segments(NamedTuple):
    """A padded batch of N segments of at most T steps for each task. The padding holds harmless finite values."""

    y: np.ndarray  # (tasks, N, T + 1, ny)
    r: np.ndarray  # (tasks, N, T, nu)
    real: np.ndarray  # (tasks, N, T + 1) of bool: which rows of y are not padding

    @classmethod
    def whole(cls, tasks: list[list[Episode]]) -> "Segments":
        """Return a batch in which each episode of each task is one segment."""
        first, shape = tasks[0][0], (len(tasks), max(map(len, tasks)), 1 + max(e.steps for t in tasks for e in t))
        y, r = np.tile(first.y_filled[0], (*shape, 1)), np.tile(first.r[0], (*shape, 1))
        real = np.zeros(shape, dtype=bool)
        for i, task in enumerate(tasks):
            for j, e in enumerate(task):
                y[i, j, : len(e.y)], r[i, j, : len(e.r)], real[i, j, : len(e.y)] = e.y_filled, e.r, True
        return cls(y, r[:, :, :-1], real)

    @classmethod
    def join(cls, parts: list["Segments"]) -> "Segments":
        """Concatenate batches of the same shape along their task axis."""
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


@dataclass(frozen=True, eq=False)
class Pool:
    """The concatenated episodes of one task, from which segments are drawn that never cross into the next episode."""

    y: np.ndarray
    r: np.ndarray
    first: np.ndarray  # the row at which each episode starts
    steps: np.ndarray

    @classmethod
    def of(cls, episodes: list[Episode]) -> "Pool":
        """Concatenate the episodes of one task into a pool."""
        steps = np.array([e.steps for e in episodes])
        r = np.concatenate([part for e in episodes for part in (e.r[: e.steps], e.r[-1:])])
        return cls(np.concatenate([e.y_filled for e in episodes]), r, np.cumsum(steps + 1) - steps - 1, steps)

    def draw(self, size: int | None, length: int, rng: np.random.Generator | None = None) -> Segments:
        """Draw `size` random segments of `length` steps, or return all of them. A shorter episode is padded."""
        counts = np.maximum(self.steps - length, 0) + 1
        ends = np.cumsum(counts)
        picks = np.arange(ends[-1]) if size is None or rng is None else rng.choice(ends[-1], size, size > ends[-1])
        owner = np.searchsorted(ends, picks, side="right")
        time = (picks - ends[owner] + counts[owner])[None, :, None] + np.arange(length + 1)
        last = self.steps[owner, None]
        rows = self.first[owner, None] + np.minimum(time, last)
        return Segments(self.y[rows], self.r[rows[..., :-1]], time <= last)
