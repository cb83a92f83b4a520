"""Tuning rules of the textbooks, for comparison and for a first guess. They promise no margin."""

import numpy as np

from metaici.models.process import ProcessModel


def simc(process: ProcessModel, dt: float, derivative: bool = False) -> tuple[float, float, float]:
    """Return kp, ki and kd by Skogestad's rule, with a closed-loop time equal to the effective dead time."""
    slope, lag, second, dead_time = _first_order(process, dt, derivative)
    kc, ti = 1 / (slope * 2 * dead_time), min(lag, 8 * dead_time)
    return kc * (1 + second / ti), kc / ti, kc * second


def lambda_rule(process: ProcessModel, dt: float) -> tuple[float, float, float]:
    """Return the PI of lambda tuning, with lambda at three dead times, or at the lag if that is finite and longer."""
    slope, lag, _, dead_time = _first_order(process, dt, False)
    if process.integrating:
        kc, ti = 7 / (16 * slope * dead_time), 7 * dead_time
    else:
        kc, ti = 1 / (slope * (max(lag, 3 * dead_time) + dead_time)), lag
    return kc, kc / ti, 0.0


def applies(process: ProcessModel) -> bool:
    """Return whether the plant is of the kind that the rules were made for: it neither swings nor runs away."""
    return process.damping > 0.6 and bool(np.all(process.time_constants >= 0))


def _first_order(process: ProcessModel, dt: float, derivative: bool) -> tuple[float, float, float, float]:
    """Return gain / lag, the lag, a second lag for the derivative to cancel, and the dead time, by the half rule."""
    lag, second = [*[np.inf] * process.integrating, *np.abs(process.time_constants), 0.0][:2]
    dead_time = process.dead_time + dt / 2 + max(-process.lead, 0)
    second = max(second - max(process.lead, 0), 0)
    if not derivative:
        lag, second, dead_time = lag + second / 2, 0.0, dead_time + second / 2
    lag = max(lag, dt / 2)
    return process.gain / (1 if process.integrating else lag), lag, second, dead_time
