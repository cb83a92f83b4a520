"""Signals that wrap, such as an angle that goes from 359 to 0."""

import numpy as np

from metaici.data.arrays import hold_gaps

# Radians, degrees, tenths and hundredths of a degree, and the counts of an encoder or a timer.
_USUAL_PERIODS = sorted([2 * np.pi, 360.0, 3600.0, 36000.0, *(2.0**bits for bits in (*range(8, 25), 32))])


def unwrap(y: np.ndarray, periods: np.ndarray, breaks: np.ndarray) -> np.ndarray:
    """Add whole periods to the (time, channel) signal y to make it continuous, starting anew after each break."""
    turns = np.nan_to_num(np.round(np.diff(hold_gaps(y), axis=0) / periods))
    total = np.vstack([np.zeros(len(periods)), np.cumsum(turns, axis=0)])
    starts = np.maximum.accumulate(np.where(np.r_[True, breaks], np.arange(len(y)), 0))
    return y - (total - total[starts]) * np.where(np.isfinite(periods), periods, 0)


def nearest_turn(setpoint: np.ndarray, y: np.ndarray, periods: np.ndarray) -> np.ndarray:
    """Return the setpoint shifted by whole periods to within half a period of y: the shorter way round."""
    turns = np.nan_to_num(np.round((hold_gaps(y) - setpoint) / periods))
    return setpoint + turns * np.where(np.isfinite(periods), periods, 0)


def find_period(signal: np.ndarray) -> tuple[float, bool] | None:
    """Return the period at which a signal seems to wrap and whether that is certain, or None if it does not wrap.

    It wraps if its jumps from one end of its range to the other are ordinary steps, once a period is taken off.
    """
    values = signal[np.isfinite(signal)]
    if len(values) < 10:
        return None
    low, high, steps = values.min(), values.max(), np.diff(values)
    jumps = np.abs(steps) > 0.7 * (high - low)
    if not 0 < jumps.mean() < 0.5:
        return None
    # A relay, or a sensor that drops to 0, has only one value at that end.
    ends = np.sort([values[:-1][jumps], values[1:][jumps]], axis=0)
    near = 0.15 * (high - low)
    if min(len(np.unique(values[values < low + near])), len(np.unique(values[values > high - near]))) < 3:
        return None
    ordinary, size = 2 * np.quantile(np.abs(steps[~jumps]), 0.99), np.median(ends[1] - ends[0])
    for period in _USUAL_PERIODS:
        slack = 1e-3 * period
        inside = (low >= -slack and high <= period + slack) or max(-low, high) <= period / 2 + slack
        if inside and period - size <= min(ordinary, 0.3 * period):
            return period, True
    # At any other period it has to pass through the range, and go on in the same direction after each jump.
    at = np.flatnonzero(jumps[1:-1]) + 1
    onward = (steps[at] * steps[at - 1] < 0) & (steps[at] * steps[at + 1] < 0)
    sweeps = np.mean(np.abs(values - (low + high) / 2) < (high - low) / 4) > 0.2
    return (
        (high - low, False) if sweeps and len(at) > 1 and onward.mean() > 0.8 and high - low - size < ordinary else None
    )
