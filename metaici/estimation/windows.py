"""Cutting a task's episodes into batches of windows. No window crosses from one episode to the next."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from metaici._util.differences import variation
from metaici.data.episode import Episode, same_controller
from metaici.systems.loops import Drive

# Where a batch's Jacobian is formed whole, these two bound the memory in use.
LONGEST_WINDOW = 20_000
BATCH_ROWS = 2048
# Every fourth of this many stretches of a task is held out, so that each part of a log has a say.
BLOCKS = 16


class Windows(NamedTuple):
    """N windows of at most T steps under one controller."""

    drive: Drive
    first: np.ndarray  # (N,): the row of the task's table at which each starts
    logged: np.ndarray  # (N, T + 1, ny + nu): y, then u
    role: np.ndarray  # like `logged`: 0 where there is nothing to match, 1 in training, 2 if held out
    past: np.ndarray  # (N, delay nu): the inputs that have yet to act at the start

    @property
    def rows(self) -> np.ndarray:
        """Where each sample lies in the task's table, (N, T + 1)."""
        return _rows(self.first, self.drive.steps)

    @property
    def scored(self) -> np.ndarray:
        """Which entries of `logged` a simulation should match."""
        return self.role > 0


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

    @cached_property
    def variation(self) -> np.ndarray:
        """The spread of each channel of (y, u)."""
        return np.concatenate([variation(self.y), variation(self.u)])

    @cached_property
    def _by_controller(self) -> list[tuple[Any, np.ndarray, np.ndarray]]:
        """Each controller, the indices of its episodes, and its state in every row of theirs, end to end."""
        groups: list[tuple[Any, list[int]]] = []
        for i, episode in enumerate(self.episodes):
            controller = None if self.as_loop else episode.controller
            same = (members for known, members in reversed(groups) if same_controller(known, controller))
            if (members := next(same, None)) is None:
                groups.append((controller, members := []))
            members.append(i)
        found = []
        for controller, members in groups:
            own = [self.episodes[i] for i in members]
            states = [e.y[:, :0] if controller is None else e.replayed.xc[: len(e.y)] for e in own]
            found.append((controller, np.array(members), np.concatenate(states)))
        return found

    def cut(self, length: int, delay: int = 0) -> list[Windows]:
        """Windows of up to `length` steps. An episode's first `delay` rows only fill the input's queue."""
        batches, sizes = [], np.diff(self.first, append=len(self.y))
        for controller, members, states in self._by_controller:
            span = np.maximum(sizes[members] - 1 - delay, 0)
            counts, owner, offset, steps = even_pieces(span, min(length, LONGEST_WINDOW))
            begin = delay + offset
            starts = self.first[members][owner] + begin
            xc0 = states[(np.cumsum(sizes[members]) - sizes[members])[owner] + begin]
            # Only windows of like length share a batch, so padding stays under half.
            octave = np.frexp(span[owner] // counts[owner])[1]
            for alike in (np.flatnonzero(octave == value) for value in np.unique(octave)):
                parts = min(len(alike), -(-len(alike) * int(steps[alike].max()) // BATCH_ROWS))
                for part in np.array_split(alike, parts):
                    batches.append(self._batch(controller, xc0[part], starts[part], steps[part], delay))
        return batches

    def _batch(self, controller: Any, xc0: np.ndarray, starts: np.ndarray, steps: np.ndarray, delay: int) -> Windows:
        rows, ny = _rows(starts, steps), self.y.shape[1]
        time, acting = np.arange(rows.shape[1]), rows[:, :-1]
        drive = Drive(
            controller, xc0, self.r[acting], self.setpoint[acting], self.u[acting], self.closed[acting], steps
        )
        logged = np.concatenate([self.y[rows], self.u[rows]], axis=-1)
        role, kind = np.zeros(logged.shape, dtype=np.int8), 1 + self.held[rows]
        role[..., :ny] = (kind * (time <= steps[:, None]))[..., None]
        # A measured disturbance is an input that no controller moves, so it has no error.
        driven = logged.shape[2] - self.episodes[0].disturbances
        role[..., ny:driven] = (kind * ((time < steps[:, None]) & self.closed[rows]))[..., None]
        past = self.u[starts[:, None] + np.arange(-delay, 0)].reshape(len(starts), -1)
        return Windows(drive, starts, logged, role, past)


def even_pieces(lengths: np.ndarray, longest: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Each length cut into the fewest like pieces of up to `longest`.

    Returns the number of pieces of each length, and then each piece's owner, start within it, and size.
    """
    counts = -(-lengths // longest)
    owner = np.repeat(np.arange(len(lengths)), counts)
    place = np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]
    begin, end = ((place + side) * lengths[owner] // counts[owner] for side in (0, 1))
    return counts, owner, begin, end - begin


def _rows(starts: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Padding repeats a window's last row."""
    return starts[:, None] + np.minimum(np.arange(steps.max() + 1), steps[:, None])
