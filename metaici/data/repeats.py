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
    """Which rows repeat the one before, in a long run that interrupts a lively signal.

    A signal that settles repeats more and more often before it stands still, and one that starts at rest, or
    sits at its highest or lowest value, has a reason to. None of those is frozen.
    """
    starts, lengths = _runs(rows)
    mask, inside = np.zeros(len(rows), dtype=bool), (rows > np.nanmin(rows, axis=0)) & (rows < np.nanmax(rows, axis=0))
    for i in np.flatnonzero(lengths >= FROZEN_ROWS):
        around = np.r_[lengths[max(i - 10, 0) : i], lengths[i + 1 : i + 11]]
        if i >= 10 and around.mean() * 10 < lengths[i] and lengths[i - 3 : i].max() <= np.median(around):
            mask[starts[i] + 1 : starts[i] + lengths[i]] = inside[starts[i], 0]
    return mask
