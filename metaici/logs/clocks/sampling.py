"""From time stamps to a sample time and the places where the record breaks."""

from typing import NamedTuple

import numpy as np

# A sample time that the user states is kept if the stamps agree with it to within this share.
AGREEMENT = 0.02
# The signals that come from sensors. The others are set, and hold their value until the next row.
MEASURED = ("y", "disturbance")


class Sampling(NamedTuple):
    """The sample time of a log and its breaks. breaks[k] is True if row k + 1 is not the sample after row k."""

    dt: float
    breaks: np.ndarray
    regular: bool = True  # If not, the rows have to be resampled.
    note: str = ""
    rounded: bool = False  # If so, a long step does not say how many rows were lost.
    tick: float | None = None  # The sample time if the stamps are not rounded after all, and each long step lost a row.


def find_sampling(t: np.ndarray, stated: float | None = None) -> Sampling:
    """Find the sample time and the breaks from time stamps that may be rounded, jitter, skip or start again.

    `stated` is a sample time that the user gave, which settles what the stamps leave open.
    """
    steps = np.diff(t)
    usual = float(np.quantile(steps[steps > 0], 0.5, method="lower"))
    if rounded := _coarse_sampling(steps, usual, stated):
        return rounded
    if stated and np.isclose(usual, 2 * stated, rtol=1e-3) and np.mean(np.isclose(steps, stated, rtol=1e-3)) > 0.2:
        usual = stated  # So many rows were lost that the double step is the commoner one.

    dt = float(steps[np.abs(steps - usual) < 0.75 * usual].mean())
    breaks = np.abs(steps - dt) > 0.5 * dt
    # A late stamp is followed by an early one, while a lost row delays all that come after it.
    odd, phase = np.flatnonzero(breaks), t - dt * np.arange(len(t))
    before, after = (np.clip(odd[:, None] + reach, 0, len(t) - 1) for reach in (np.arange(-4, 1), np.arange(1, 6)))
    lasting = np.abs(np.median(phase[after], axis=1) - np.median(phase[before], axis=1)) > 0.6 * dt
    breaks[odd] = lasting | (steps[odd] > 2.5 * dt) | (steps[odd] < -0.5 * dt)
    if breaks.sum() > max(0.1 * len(steps), 10) or breaks.all():
        longest = 5 * np.quantile(steps, 0.9)
        return Sampling(float(f"{usual:.2g}"), (steps < 0) | (steps > longest), regular=False)
    kept = steps[~breaks]
    jitter = kept.std() / kept.mean()
    note = f"The time stamps jitter by {jitter:.0%} of a step; the rows are taken as evenly spaced."
    return Sampling(_simplest(kept.mean(), kept), breaks, note=note if jitter > 0.05 else "")


def _coarse_sampling(steps: np.ndarray, usual: float, stated: float | None) -> Sampling | None:
    """Return the sampling if the stamps are rounded to a coarser clock, and else None.

    Rounding gives steps of two neighbouring sizes, of which the rarer recurs at even intervals.

    Lost rows also give steps of one and two ticks, but at random places.
    """
    ticks = np.round(steps / usual, 3)
    for other in (0.0, 0.5, 2.0):
        at, common = np.flatnonzero(ticks == other), np.flatnonzero(ticks == 1)
        rare = min(at, common, key=len)
        if len(rare) < 5 or len(at) + len(common) < 0.9 * len(steps):
            continue
        low, middle, high = np.quantile(np.diff(rare), [0.15, 0.5, 0.85])
        even = high - low <= max(1, 0.5 * middle) and len(rare) * middle > 0.6 * len(steps)
        ticking = stated is not None and abs(stated / (usual * min(other, 1.0) or usual) - 1) < 1e-3
        if even and not ticking:
            breaks = (ticks != other) & (ticks != 1)
            # Only whole cycles, from one rare step to another within a stretch, have the true mean.
            whole = np.diff(np.cumsum(breaks)[rare]) == 0
            if not whole.any():
                continue
            mean = np.diff(np.cumsum(steps)[rare])[whole].sum() / np.diff(rare)[whole].sum()
            dt, tick = _simplest(mean, steps[~breaks]), usual * abs(1 - other)
            note = f"The time stamps are rounded to {tick:.3g} s; the rows are taken as evenly spaced, {dt:g} s apart."
            return Sampling(dt, breaks, note=note, rounded=True, tick=float(f"{tick:.6g}") if other else None)
    return None


def evidence_of_lost_rows(t: np.ndarray, y: np.ndarray) -> float:
    """Return a z-score of how much further the (row, channel) outputs move over long steps than over short ones.

    Each row is compared with the straight line through its neighbours, once with the rows at their stamps and once
    evenly spaced. The score is positive if the stamps give the smaller errors, so that the long steps are real. It is
    negative if they are only rounding. The errors are scaled so that white noise favours neither.
    """
    before, after = np.diff(t)[:-1], np.diff(t)[1:]
    rows = np.flatnonzero(np.isclose(before, 2 * after, rtol=0.1) | np.isclose(after, 2 * before, rtol=0.1))
    rows = rows[before[rows] > 0]

    def squared_error(share: np.ndarray | float) -> np.ndarray:
        line = (1 - share) * y[rows] + share * y[rows + 2]
        return (y[rows + 1] - line) ** 2 / (1 + share**2 + (1 - share) ** 2)

    gains = np.nan_to_num(squared_error(0.5) - squared_error((before[rows] / (before + after)[rows])[:, None]))
    # Signed ranks, so that neither a failed read nor the units of a channel can settle the matter.
    ranks = np.sign(gains) * (np.abs(gains).argsort(axis=0).argsort(axis=0) + 1.0) ** 2
    return float(ranks.sum() / max(np.sqrt(np.sum(ranks**2)), 1.0))


def _simplest(mean: float, steps: np.ndarray) -> float:
    """Return the mean step, rounded to the fewest digits (of the step or of its rate) that the stamps support."""
    doubt = np.clip(2 * steps.std() / np.sqrt(len(steps)), 1e-6 * mean, 0.005 * mean)
    rounded = (dt for n in range(1, 17) for dt in (float(f"{mean:.{n}g}"), 1 / float(f"{1 / mean:.{n}g}")))
    return next(dt for dt in rounded if abs(dt - mean) <= doubt)


def resample(t: np.ndarray, signals: dict[str, np.ndarray], dt: float, alike: bool = False) -> dict[str, np.ndarray]:
    """Return the signals on an even grid of step `dt`. Measurements are interpolated, and the other signals held.

    alike: the grid has the rows' own rate, and all but the mode is interpolated. That gives the mean of a held signal
        over a step of the grid, and keeps a linear control law between the signals.
    """
    grid = t[0] + dt * np.arange(int((t[-1] - t[0]) / dt + 1e-6) + 1)
    latest = np.searchsorted(t, grid + 1e-6 * dt, side="right") - 1
    return {
        role: np.column_stack([np.interp(grid, t, channel) for channel in values.T])
        if role in MEASURED or (alike and role != "manual")
        else values[latest]
        for role, values in signals.items()
    }
