"""The figures by which loops are compared, and the findings that follow from the time spent in each mode."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from metaici._util.wording import plain
from metaici.diagnosis.findings import Finding
from metaici.diagnosis.signals import LoopSignals

# The shares of the time at a limit, and in manual, from which they are reported.
SATURATED, MANUAL = 0.1, 0.25
# The Harris index predicts the error from this many of its past values.
HARRIS_ORDER = 20


def harris_index(loop: LoopSignals, dead_time: float) -> float:
    """Return the least mean square error that any controller could reach, divided by the present one.

    No controller can remove the part of the error e[k + d] that cannot be predicted at row k, where d is the dead time
    in rows and at least 1. That part is the residual of a regression of e[k + d] on e[k], e[k - 1], ...
    The index is 1 for minimum-variance control, and near 0 where nearly all of the error is predictable. It is NaN if
    the loop was in automatic too briefly.
    """
    width = HARRIS_ORDER + max(round(dead_time / loop.stretch_dt), 1)
    windows = [sliding_window_view(each.error, width) for each in loop.stretches if len(each.y) > width]
    if sum(map(len, windows)) < 5 * HARRIS_ORDER:
        return np.nan
    past = np.concatenate([window[:, :HARRIS_ORDER] for window in windows])
    future = np.concatenate([window[:, -1] for window in windows])
    if not future.any():
        return np.nan
    residual = future - past @ np.linalg.lstsq(past, future)[0]
    return min(float(residual @ residual / (future @ future)) * len(future) / (len(future) - HARRIS_ORDER), 1.0)


def rms_error(loop: LoopSignals) -> float:
    """Return the root mean square of setpoint - y in automatic, or NaN if the loop never was."""
    error = (loop.setpoint - loop.y)[loop.automatic]
    return float(np.sqrt(np.mean(error**2))) if len(error) else np.nan


def travel_per_hour(loop: LoopSignals) -> float:
    """Return the sum of |u[k] - u[k - 1]| within the episodes, for each hour of the log."""
    moves = np.delete(np.abs(np.diff(loop.u)), loop.starts[1:] - 1)
    return float(moves.mean() * 3600 / loop.dt) if len(moves) else np.nan


def saturation(loop: LoopSignals) -> Finding | None:
    """Return a finding if u is at a limit for much of the time."""
    if not (share := float(loop.at_limit.mean())) > SATURATED:
        return None
    limited = loop.u[loop.at_limit]
    ends = [plain(end, 4) for end in np.unique([limited.min(), limited.max()]) if np.mean(limited == end) > 0.1]
    sentence = f"{loop.u_name} is at its limit, {' or '.join(ends)}, for {share:.0%} of the time."
    return Finding("saturation", share, f"{sentence} Retuning does nothing there.")


def manual_mode(loop: LoopSignals) -> Finding | None:
    """Return a finding if the loop is in manual for much of the time."""
    if not (share := float(loop.manual.mean())) > MANUAL:
        return None
    if loop.marked_manual.any():
        return Finding("manual", share, f"The loop is in manual for {share:.0%} of the time.")
    sentence = (
        f"{loop.u_name} does not answer the error for {share:.0%} of the time, so the loop seems to be in manual."
    )
    return Finding("manual", share, sentence)
