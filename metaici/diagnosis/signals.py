"""The signals of one measurement and one actuator, with the mode that the loop was in at each row."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from metaici.data.checks import stack
from metaici.data.episode import Episode
from metaici.data.repeats import is_switched, update_period

# A stretch in automatic needs this many rows to show any dynamics.
FEWEST_ROWS = 40
# Without a mode column, u must rest for this many rows before the loop is taken to be in manual.
SHORTEST_REST = 30


class Stretch(NamedTuple):
    """Unbroken rows in automatic, each field of shape (rows,). `feedback` is u without any excitation r."""

    y: np.ndarray
    u: np.ndarray
    setpoint: np.ndarray
    feedback: np.ndarray

    @property
    def error(self) -> np.ndarray:
        return self.setpoint - self.y

    def rows(self, kept: slice) -> "Stretch":
        """Return these rows of every signal."""
        return Stretch(*(signal[kept] for signal in self))


@dataclass(frozen=True, eq=False)
class LoopSignals:
    """One output and one input of some episodes. Every array has one entry for each row of the episodes, end to end."""

    episodes: list[Episode]
    output: int = 0
    input: int = 0

    @classmethod
    def pairs(cls, episodes: list[Episode]) -> list["LoopSignals"]:
        """Pair each output with the input of the same number. Those left over share the other side's last channel."""
        ny, nu = episodes[0].ny, episodes[0].nu - episodes[0].disturbances
        if not nu:
            raise ValueError("These episodes have no input u, so there is no loop to diagnose.")
        return [cls(episodes, min(i, ny - 1), min(i, nu - 1)) for i in range(max(ny, nu))]

    @property
    def dt(self) -> float:
        return self.episodes[0].dt

    @property
    def y_name(self) -> str:
        return self._name("y", self.output, self.episodes[0].ny)

    @property
    def u_name(self) -> str:
        return self._name("u", self.input, self.episodes[0].nu - self.episodes[0].disturbances)

    def _name(self, symbol: str, channel: int, count: int) -> str:
        names = self.episodes[0].names.get(symbol)
        return names[channel] if names else symbol if count == 1 else f"{symbol}[{channel}]"

    @cached_property
    def y(self) -> np.ndarray:
        return np.concatenate([episode.y_filled[: len(episode), self.output] for episode in self.episodes])

    @cached_property
    def u(self) -> np.ndarray:
        return stack(self.episodes, "u")[:, self.input]

    @property
    def has_setpoint(self) -> bool:
        return any(episode.referenced for episode in self.episodes)

    @cached_property
    def setpoint(self) -> np.ndarray:
        """The logged setpoint. Without one, the mean of y stands in for it."""
        if self.has_setpoint:
            return stack(self.episodes, "setpoint")[:, self.output]
        return np.full(len(self.y), self.y.mean())

    @cached_property
    def starts(self) -> np.ndarray:
        """The first row of each episode."""
        return np.cumsum([0, *map(len, self.episodes[:-1])])

    @cached_property
    def limits(self) -> np.ndarray:
        """The lowest and the highest u that a known controller gives. They are infinite where they are not known."""
        for episode in self.episodes[::-1]:
            if hasattr(episode.own_controller, "bounds"):
                return episode.own_controller.bounds(episode.ny)[:, self.input]
        return np.array([-np.inf, np.inf])

    @cached_property
    def span(self) -> float:
        """The full scale of u: that between its limits, or else the next power of ten, such as 100 for percent."""
        if np.isfinite(self.limits).all():
            return float(np.ptp(self.limits))
        return float(10 ** np.ceil(np.log10(0.9 * np.abs(self.u).max() or 1)))

    @cached_property
    def is_on_off(self) -> bool:
        """Whether u only switches between fixed values, as under a thermostat."""
        return is_switched(self.u[:, None]) and int(np.count_nonzero(np.diff(self.u))) > 2

    @cached_property
    def switched_off(self) -> np.ndarray:
        """The rows in which both the setpoint and u are 0 while y stays above 0, as in the log of an idle heater."""
        idle = (self.setpoint == 0) & (self.u == 0)
        return idle & (self.u.min() == 0 and self.setpoint.min() == 0 and bool(np.all(self.y[idle] > 0)))

    @cached_property
    def marked_manual(self) -> np.ndarray:
        """The rows that the log's mode column marks as manual."""
        return np.repeat([episode.manual for episode in self.episodes], list(map(len, self.episodes)))

    @cached_property
    def at_limit(self) -> np.ndarray:
        """The rows in automatic in which u is at a limit.

        A limit is one of the known controller, or an end of u's range to which u keeps coming back, although it moves
        freely elsewhere.
        """
        u, running = self.u, ~self.marked_manual & ~self.switched_off
        found = np.zeros(len(u), dtype=bool)
        if self.is_on_off or not running.any():
            return found
        for end in (u[running].min(), u[running].max()):
            there = running & (u == end)
            known = np.isclose(self.limits, end, rtol=1e-3).any()
            if known or self._looks_like_limit(there, running):
                # Noise lifts a controller in velocity form off its limit for a row or two.
                found |= running & _bridged(there, 3)
        return found

    def _looks_like_limit(self, there: np.ndarray, running: np.ndarray) -> bool:
        """Return whether u rests in these rows because it can go no further."""
        end, elsewhere = self.u[there][0], self.u[running & ~there]
        if end in (0, self.span) and self.has_setpoint and self.u.min() >= 0:
            return there.mean() > 0.02
        moves_freely = len(np.unique(elsewhere)) > 20
        return there.mean() > 0.02 and moves_freely and len(runs_of(there)) > 1

    @cached_property
    def manual(self) -> np.ndarray:
        """The rows in manual: those that are marked so, or else those in which u ignores the error for long."""
        found = self.marked_manual.copy()
        if found.any() or not self.has_setpoint or self.is_on_off:
            return found
        moves = np.diff(self.u, prepend=np.nan) != 0
        rests = runs_of(~moves & ~self.at_limit & ~self.switched_off)
        usual_rest = len(self.u) / moves.sum() if moves.sum() > 10 else 0
        error = np.abs(self.setpoint - self.y)
        # Within a dead band u rests too, but only while the error is smaller than those that move it.
        moving_error = np.median(error[1:][moves[1:]]) if moves[1:].any() else 0
        for rows in rests:
            if rows.stop - rows.start >= max(SHORTEST_REST, 10 * usual_rest):
                found[rows] = np.quantile(error[rows], 0.9) > moving_error and np.ptp(self.y[rows]) > 0
        return found

    @cached_property
    def automatic(self) -> np.ndarray:
        """The rows in which the controller was at work."""
        return ~self.manual & ~self.switched_off

    @cached_property
    def stride(self) -> int:
        """The number of rows for each update of the controller. It is above 1 where the logger is the faster."""
        return update_period([self.u[self.automatic, None]]) if self.automatic.any() else 1

    @cached_property
    def stretches(self) -> list[Stretch]:
        """The stretches in automatic that are long enough to analyse, with one row for each `stride`."""
        feedback = self.u - stack(self.episodes, "r")[:, self.input]
        whole, found = Stretch(self.y, self.u, self.setpoint, feedback), []
        for start, stop in pairwise([*self.starts, len(self.u)]):
            for rows in runs_of(self.automatic[start:stop]):
                stretch = whole.rows(slice(start + rows.start, start + rows.stop))
                first_update = (np.argmax(np.diff(stretch.u, append=np.inf) != 0) + 1) % self.stride
                found.append(stretch.rows(slice(first_update, None, self.stride)))
        return [stretch for stretch in found if len(stretch.y) >= FEWEST_ROWS]

    @property
    def stretch_dt(self) -> float:
        """The time between the rows of the `stretches`."""
        return self.stride * self.dt


def runs_of(mask: np.ndarray) -> list[slice]:
    """Return each unbroken run of true entries."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    return [slice(start, stop) for start, stop in edges.reshape(-1, 2).tolist()]


def _bridged(mask: np.ndarray, longest: int) -> np.ndarray:
    """Return the mask with the gaps of up to `longest` entries between its true entries filled."""
    filled = mask.copy()
    for gap in runs_of(~mask):
        filled[gap] = gap.stop - gap.start <= longest and gap.start > 0 and gap.stop < len(mask)
    return filled
