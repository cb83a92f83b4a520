"""Cutting a task's episodes into batches of windows. No window crosses from one episode to the next."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from metaici._util.differences import variation
from metaici.codegen.llvm import LANES
from metaici.data.alignment import Alignment
from metaici.data.episode import Episode, same_controller
from metaici.data.excerpts import even_pieces
from metaici.systems.loops import Drive

# Several windows run side by side and on several cores, so a long episode is cut though it need not be.
LONGEST_WINDOW = 5000
BATCH_ROWS = 8192


class Windows(NamedTuple):
    """N windows of at most T steps under one controller."""

    drive: Drive
    rows: np.ndarray  # (N, T + 1): where each sample lies in the task's table. Padding repeats the last
    logged: np.ndarray  # (N, T + 1, channels): y, and then any u that a controller drives
    scored: np.ndarray  # like `logged`: which entries a simulation should match


@dataclass(frozen=True, eq=False)
class Table:
    """A task's episodes end to end, one row for each y. With `as_loop`, as open-loop data from r to y."""

    episodes: list[Episode]
    as_loop: bool
    first: np.ndarray  # the row at which each episode starts
    age: np.ndarray  # how many rows of its episode lie before each
    y: np.ndarray  # with its gaps bridged
    seen: np.ndarray  # where y is not missing
    u: np.ndarray
    r: np.ndarray
    setpoint: np.ndarray
    closed: np.ndarray
    alignment: Alignment = field(default_factory=Alignment)
    logged: "Table | None" = None  # before that alignment
    _aligned: dict[Alignment, "Table"] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def of(cls, episodes: list[Episode], as_loop: bool = False) -> "Table":
        """Join the episodes. An input that has one row fewer than y repeats its last row."""

        def column(name: str) -> np.ndarray:
            arrays = ((getattr(e, name), len(e.y)) for e in episodes)
            return np.concatenate([part for a, rows in arrays for part in (a, a[-1:][: rows - len(a)])])

        sizes = np.array([len(e.y) for e in episodes])
        first = np.cumsum(sizes) - sizes
        age, seen = np.arange(sizes.sum()) - np.repeat(first, sizes), ~np.isnan(column("y"))
        inputs = column("r" if as_loop else "u"), column("r"), column("setpoint"), column("closed") & (not as_loop)
        return cls(episodes, as_loop, first, age, column("y_filled"), seen, *inputs)

    def aligned(self, alignment: Alignment) -> "Table":
        """Return the table of the logged episodes under this alignment."""
        if alignment == self.alignment:
            return self
        if self.logged:
            return self.logged.aligned(alignment)
        if alignment not in self._aligned:
            table = Table.of([alignment(episode) for episode in self.episodes], self.as_loop)
            self._aligned[alignment] = replace(table, alignment=alignment, logged=self)
        return self._aligned[alignment]

    @property
    def driven(self) -> int:
        """The number of inputs that can be driven. Any measured disturbances follow them."""
        return self.u.shape[1] - self.episodes[0].disturbances

    @cached_property
    def steps(self) -> np.ndarray:
        """The number of steps in each episode."""
        return np.diff(self.first, append=len(self.y)) - 1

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

    def cut(self, length: int, dead_times: np.ndarray | None = None, closed: bool = True) -> list[Windows]:
        """Return batches of windows of up to `length` steps, under their controllers if `closed`.

        An episode's first rows only fill the queue of inputs that `dead_times` need.
        """
        batches, skipped = [], 0 if dead_times is None else int(dead_times.max(initial=0))
        everything = [(None, np.arange(len(self.first)), self.y[:, :0])]
        for controller, members, states in self._by_controller if closed else everything:
            sizes = self.steps[members] + 1
            span = np.maximum(sizes - 1 - skipped, 0)
            counts, owner, offset, steps = even_pieces(span, min(length, LONGEST_WINDOW + 2 * skipped))
            starts = self.first[members][owner] + skipped + offset
            xc0 = states[(np.cumsum(sizes) - sizes)[owner] + skipped + offset]
            # Only windows of like length share a batch, so padding stays under half.
            octave = np.frexp(span[owner] // counts[owner])[1]
            for alike in (np.flatnonzero(octave == value) for value in np.unique(octave)):
                size = LANES * max(1, BATCH_ROWS // (LANES * int(steps[alike].max())))
                for part in np.split(alike, range(size, len(alike), size)):
                    batches.append(self._batch(controller, xc0[part], starts[part], steps[part], dead_times))
        return batches

    def _batch(
        self, controller: Any, xc0: np.ndarray, starts: np.ndarray, steps: np.ndarray, dead_times: np.ndarray | None
    ) -> Windows:
        time = np.arange(steps.max() + 1)
        rows = starts[:, None] + np.minimum(time, steps[:, None])
        signals = (signal[rows[:, :-1]] for signal in (self.r, self.setpoint, self.u, self.closed))
        drive = Drive(controller, xc0, *signals, steps)  # type: ignore[call-arg]
        if dead_times is not None and dead_times.any():
            drive = drive._replace(
                dead_times=dead_times, past=self.u[starts[:, None] + np.arange(-dead_times.max(initial=0), 0)]
            )
        logged, scored = self.y[rows], self.seen[rows] & (time <= steps[:, None])[..., None]
        if controller is not None:
            acts = ((time < steps[:, None]) & self.closed[rows])[..., None]
            logged = np.concatenate([logged, self.u[rows, : self.driven]], axis=-1)
            scored = np.concatenate([scored, acts.repeat(self.driven, axis=-1)], axis=-1)
        return Windows(drive, rows, logged, scored)
