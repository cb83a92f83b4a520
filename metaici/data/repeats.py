"""Rows that repeat: a logger that froze, or one that runs faster than the signals are updated."""

import numpy as np

# Fewer equal rows than this are no freeze.
FROZEN_ROWS = 20


def _runs(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first row and the length of each run of equal rows."""
    starts = np.flatnonzero(np.r_[True, (rows[1:] != rows[:-1]).any(axis=1)])
    return starts, np.diff(starts, append=len(rows))


def oversampling(rows: np.ndarray) -> int:
    """How many times nearly every row of a (time, channel) array stands in a row; 1 if rows differ as a rule."""
    lengths = _runs(rows)[1][1:-1]
    if len(lengths) < 10:
        return 1
    usual = int(np.median(lengths))
    # Two updates in a row may give the same value.
    whole = np.abs(lengths - usual * np.round(lengths / usual)) <= usual // 4
    return usual if np.mean(whole & (lengths > 1)) > 0.9 else 1


def first_update(rows: np.ndarray, times: int) -> int:
    """Of the first `times` rows, the one at which an oversampled signal takes its new values."""
    return int(np.bincount(_runs(rows)[0] % times).argmax())


def frozen(rows: np.ndarray) -> np.ndarray:
    """Which rows repeat the one before, in a long run that interrupts a lively signal. y is the first channel.

    A signal may stand still because it starts at rest, settles, sits at its highest or lowest value, or sticks at
    one of its sensor's levels. So a freeze has to stop several moving channels at once, or to end in a jump.
    """
    starts, lengths = _runs(rows)
    mask = np.zeros(len(rows), dtype=bool)
    inside = (rows[:, 0] > np.nanmin(rows[:, 0])) & (rows[:, 0] < np.nanmax(rows[:, 0]))
    for i in np.flatnonzero(lengths >= FROZEN_ROWS):
        if i < 10 or not inside[starts[i]] or lengths[i - 10 : i].mean() * 15 > lengths[i]:
            continue
        steps = np.abs(np.diff(rows[starts[i - 10 : i + 12]], axis=0))
        sudden = lengths[i - 3 : i].max() <= np.median(lengths[i - 10 : i])
        together = sudden and np.sum(np.count_nonzero(steps[5:10], axis=0) >= 4) > 1
        jumps = len(steps) > 12 and steps[10, 0] > 2 * np.delete(steps[:, 0], [9, 10]).max()
        mask[starts[i] + 1 : starts[i] + lengths[i]] = together or jumps
    return mask
