"""Regular swings of a loop's error, and loops that swing together."""

from collections.abc import Mapping

import numpy as np
import scipy.fft

from metaici._util.wording import duration, plain
from metaici.diagnosis.findings import Finding
from metaici.diagnosis.signals import LoopSignals, Stretch

# The autocorrelation must swing by this much to either side.
LEAST_SWING = 0.4
# A random drift often looks regular over fewer cycles than this.
FEWEST_CYCLES = 6
# Periods within this share of each other are taken as one.
SAME_PERIOD = 0.07


def oscillation(loop: LoopSignals) -> Finding | None:
    """Return a finding if the error swings regularly in the longest stretch in automatic, and the setpoint does not."""
    if not loop.stretches:
        return None
    stretch = max(loop.stretches, key=lambda each: len(each.y))
    # The answers to steps of the setpoint are no oscillation, so the largest errors are clipped.
    error = stretch.error.clip(*np.quantile(stretch.error, [0.1, 0.9]))
    period = _switching_period(stretch.u) if loop.is_on_off else regular_period(error)
    if period is None or _setpoint_explains(stretch, period):
        return None
    amplitude = float(np.ptp(error)) / 2 / np.sin(0.4 * np.pi)  # That of a sine with these deciles.
    sentence = f"{loop.y_name} swings by about {plain(amplitude, 2)} to either side, every "
    sentence += f"{duration(period * loop.stretch_dt)}."
    if loop.is_on_off:
        sentence += " On/off control always does that. A narrower switching band, or PID control, would lessen it."
    return Finding("oscillation", period * loop.stretch_dt, sentence)


def regular_period(signal: np.ndarray) -> float | None:
    """Return the period of a signal in rows, or None if it has no regular one.

    This is Thornhill's test: the zeros of the autocorrelation must be evenly spaced. The autocorrelation hides the
    noise, and keeps the period.
    """
    if not np.ptp(signal):
        return None
    size = scipy.fft.next_fast_len(2 * len(signal), real=True)
    power = np.abs(scipy.fft.rfft(signal - signal.mean(), size)) ** 2
    power[: 3 * size // len(signal)] = 0  # Fewer than three cycles are a drift.
    correlation = scipy.fft.irfft(power, size)[: len(signal) // 2]
    # White noise adds to lag 0 alone, so lag 1 gives the scale.
    correlation = correlation[1:] / max(correlation[1], 0.3 * correlation[0], 1e-300)
    zeros = np.flatnonzero(np.diff(correlation > 0))[:7]
    if len(zeros) < 5:
        return None
    trough, peak = correlation[zeros[0] : zeros[1] + 1].min(), correlation[zeros[1] : zeros[2] + 1].max()
    half_periods = np.diff(zeros + correlation[zeros] / (correlation[zeros] - correlation[zeros + 1]))
    is_regular = 3 * half_periods.std() <= half_periods.mean() and min(peak, -trough) >= LEAST_SWING
    period = float(2 * half_periods.mean())
    return period if is_regular and len(signal) >= FEWEST_CYCLES * period else None


def _switching_period(u: np.ndarray) -> float | None:
    """Return the median number of rows from one switching on to the next, or None if there are under three cycles."""
    cycles = np.diff(np.flatnonzero(np.diff(u == u.max(), prepend=True) & (u == u.max())))
    return float(np.median(cycles)) if len(cycles) >= 3 else None


def _setpoint_explains(stretch: Stretch, period: float) -> bool:
    """Return whether the setpoint repeats with about this period, or steps too often to leave room for two cycles."""
    setpoint = stretch.setpoint
    if not len(changes := np.flatnonzero(np.diff(setpoint))):
        return False
    power = np.abs(np.fft.rfft(setpoint - setpoint.mean())) ** 2
    cycles = len(setpoint) / period
    near = np.abs(np.arange(len(power)) - cycles) <= 1 + 0.15 * cycles
    error_power = np.abs(np.fft.rfft(stretch.error)[near]) ** 2
    repeats = power[near].sum() > 0.1 * max(power.sum(), error_power.sum())
    return bool(repeats or 2 * period > np.diff(changes, prepend=0, append=len(setpoint)).max() > 10)


def group_by_period(periods: Mapping[str, float]) -> list[list[str]]:
    """Return the groups of two or more names whose periods agree, from the shortest period to the longest."""
    groups: list[list[str]] = []
    for name in sorted(periods, key=periods.__getitem__):
        if groups and periods[name] <= (1 + SAME_PERIOD) * np.mean([periods[member] for member in groups[-1]]):
            groups[-1].append(name)
        else:
            groups.append([name])
    return [group for group in groups if len(group) > 1]
