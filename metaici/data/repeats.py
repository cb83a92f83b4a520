"""Rows that repeat: a logger that froze, or one that runs faster than the signals are updated."""

import numpy as np

# A logger counts as frozen only after this many equal rows.
FROZEN_ROWS = 20


def _runs(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first row and the length of each run of equal rows."""
    starts = np.flatnonzero(np.r_[True, (rows[1:] != rows[:-1]).any(axis=1)])
    return starts, np.diff(starts, append=len(rows))


def oversampling(rows: np.ndarray) -> int:
    """Return how many times nearly every row of a (time, channel) array is repeated, or 1 if rows usually differ."""
    return 1 if is_switched(rows) else _usual_length(_runs(rows)[1][1:-1])


def is_switched(rows: np.ndarray) -> bool:
    """Return whether a signal takes three values at most, as a relay's does. It then holds them by its own law."""
    return len(np.unique(rows[_runs(rows)[0][:1000]], axis=0)) <= 3


def _usual_length(lengths: np.ndarray) -> int:
    if len(lengths) < 10:
        return 1
    usual = int(np.median(lengths))
    # Two updates in a row may give the same value.
    whole = np.abs(lengths - usual * np.round(lengths / usual)) <= usual // 4
    return usual if np.mean(whole & (lengths > 1)) > 0.9 else 1


def update_period(pieces: list[np.ndarray]) -> int:
    """Return every how many rows a signal is updated, from (time, channel) pieces of it. Updates may repeat a value."""
    if is_switched(np.concatenate(pieces)):
        return 1
    lengths = np.concatenate([_runs(rows)[1][1:-1] for rows in pieces])
    exact = int(np.gcd.reduce(lengths)) if len(lengths) >= 10 else 1
    return exact if exact > 1 else _usual_length(lengths)


def update_rows(rows: np.ndarray, period: int) -> np.ndarray:
    """Return the rows in which a signal that is updated about every `period` rows was updated."""
    starts, lengths = _runs(rows)
    counts = np.maximum(np.round(lengths / period), 1).astype(int)
    updates = [start + np.arange(n) * period for start, n in zip(starts[1:], counts[1:], strict=True)]
    # The log may begin between two updates, so the first ones are counted back from the first change.
    return np.concatenate([np.arange(lengths[0] % period, lengths[0], period), *updates])


def first_update(rows: np.ndarray, times: int) -> int:
    """Return the index, below `times`, of the first row at which an oversampled signal takes a new value."""
    return int(np.bincount(_runs(rows)[0] % times).argmax())


def frozen(rows: np.ndarray) -> np.ndarray:
    """Return a mask of the rows in which the logger froze and repeated its last values. y is the first channel.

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
