"""The pattern that a sticking actuator leaves in a log, found without a model of the plant.

While the actuator sticks, u travels and the plant's input stays flat. When it slips, that input jumps in the direction
of u's travel, and in proportion to it. For a plant that is roughly one lag T, the input is proportional to

    w = y + T dy/dt.

So w is formed for several T, and its jumps are counted. A step of load also makes w jump, but then w answers u between
the jumps, and their sizes have nothing to do with u's travel. No rule for when the actuator slips is assumed, so the
pattern also shows where friction varies from one slip to the next.
"""

from itertools import product
from typing import NamedTuple

import numpy as np
import scipy.signal

from metaici.diagnosis.signals import LoopSignals, Stretch

# The lags T that are tried, in rows. The last stands for an integrator, such as a level.
LAGS = (0, 2, 4, 7, 12, 20, 35, 1000)
# The numbers of rows over which w is averaged on each side of a jump.
WINDOWS = (2, 4, 8, 16)
# A jump is this many standard deviations of the other changes of w, and this many of the sensor's last digits.
JUMP_OVER_NOISE, JUMP_OVER_RESOLUTION = 3.5, 2.5
# A slip follows a travel of at least this share of u's span. Healthy valves stick by less.
LEAST_TRAVEL = 0.002
# The slips must outnumber the other jumps by this many, and by this factor.
LEAST_EXCESS, LEAST_RATIO = 4, 2.0


class Slips(NamedTuple):
    """How many jumps were slips, how many contradict a sticking actuator, and u's median travel before a slip."""

    number: int = 0
    contradictions: int = 0
    travel: float = 0.0

    @property
    def excess(self) -> int:
        return self.number - self.contradictions

    @property
    def is_convincing(self) -> bool:
        return self.excess >= LEAST_EXCESS and self.number >= LEAST_RATIO * self.contradictions


def find_slips(loop: LoopSignals) -> Slips:
    """Return the clearest pattern of slips over all lags, windows and both signs of the plant's gain."""
    found = [Slips()]
    for lag, window in product(LAGS, WINDOWS):
        jumps = [jump for stretch in loop.stretches for jump in _jumps(stretch, lag, window)]
        if len(jumps) >= LEAST_EXCESS:
            found += [_count_slips(jumps, sign, LEAST_TRAVEL * loop.span) for sign in (1, -1)]
    return max(found, key=lambda slips: (slips.is_convincing, slips.excess))


class _Jump(NamedTuple):
    """A jump of w, and what happened since the jump before it."""

    size: float
    travel: float  # of u, from the start of the last jump to the start of this one
    push: float  # the lesser of the parts of that travel in the second and the last third of the pause
    has_pause: bool  # whether that pause is long enough to judge
    is_step: bool  # whether w is flat in the pause, and the jump is sudden and lasts


def _jumps(stretch: Stretch, lag: float, window: int) -> list[_Jump]:
    """Return the large jumps of w = y + lag dy/dt, but for the first."""
    w, u = stretch.y[1:] + lag * np.diff(stretch.y), stretch.u[1:]
    level = np.convolve(w, np.ones(window) / window, "valid")
    width = window + window // 2  # From the window before a jump to that after it.
    change = level[width:] - level[:-width]
    if len(change) < 2 * width or not np.ptp(stretch.y):
        return []
    noise = np.quantile(np.abs(change), 0.4) / 0.524  # Jumps may fill half of the rows, so the median would not do.
    resolution = np.diff(np.unique(stretch.y)).min() * (1 + lag / window)
    height = max(JUMP_OVER_NOISE * noise, JUMP_OVER_RESOLUTION * resolution)
    starts = scipy.signal.find_peaks(np.abs(change), height=height, distance=width)[0]
    if len(starts) < 2:
        return []
    starts = starts[np.abs(change[starts]) > 0.35 * np.quantile(np.abs(change[starts]), 0.75)]
    pauses = [
        level[start + width : max(stop, start + width) + 1]
        for start, stop in zip(starts, [*starts[1:], len(level)], strict=True)
    ]
    command, found = u[window // 2 :], []  # u in the middle of each window.
    for last, start, before, after in zip(starts, starts[1:], pauses, pauses[1:], strict=False):
        size = change[start]
        is_flat = abs(before[-1] - before[0]) < 0.4 * abs(size) and np.ptp(before) < abs(size)
        is_sudden = 0.5 < (after.mean() - before.mean()) / size < 1.3
        thirds = np.diff(command[np.linspace(last + width, start, 4).astype(int)])
        travel = command[start] - command[last]
        push = np.min(thirds[1:] * np.sign(travel))
        found.append(_Jump(size, travel, push, len(before) > 1.5 * width, is_flat and is_sudden))
    return found


def _count_slips(jumps: list[_Jump], sign: int, least_travel: float) -> Slips:
    """Count the jumps that look like slips, for a plant whose gain has this sign."""
    size, travel, push, has_pause, is_step = map(np.array, zip(*jumps, strict=True))
    travel = sign * np.sign(size) * travel
    # After a step of the load or the setpoint, a controller soon comes to rest. Against friction it pushes on.
    is_slip = has_pause & is_step & (travel > least_travel) & (push > 0.1 * travel)
    if not is_slip.any():
        return Slips()
    ratio = travel / np.abs(size)
    ratio /= np.median(ratio[is_slip])
    in_proportion = (ratio > 0.5) & (ratio < 2)
    contradicts = ~in_proportion | (has_pause & ~is_slip)
    return Slips(int(np.sum(is_slip & in_proportion)), int(contradicts.sum()), float(np.median(travel[is_slip])))
