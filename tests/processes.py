"""Logs of process loops with a known truth."""

import numpy as np
import scipy.signal

import metaici

PI = metaici.PID(0.5, 0.015, dt=1.0)


def loop(rows=900, gain=1.5, lag=30.0, delay=8, load=0.0, offset=0.0, noise=0.05, actuator=None, seed=0, setpoint=None):
    """A lag with dead time under `PI`, at rest at 50. `load` adds to the plant's input, and `offset` to its output."""
    setpoint = 50.0 + np.repeat([0, 6, -5, 4, -3], -(-rows // 5))[:rows] if setpoint is None else setpoint
    load, sensor = load + np.zeros(rows), offset + np.random.default_rng(seed).normal(0, noise, rows)
    y, u, flows, x, integral = [], [], [0.0] * delay, 0.0, 50.0
    for k in range(rows):
        y.append(50 + x + sensor[k])
        integral += 0.015 * (setpoint[k] - y[k])
        u.append(0.5 * (setpoint[k] - y[k]) + integral)
        flows.append(u[k] - 50 if actuator is None else actuator(u[k] - 50))
        x += (1 - np.exp(-1 / lag)) * (gain * (flows[k] + load[k]) - x)
    return metaici.Episode(y, u, setpoint=setpoint, dt=1.0, controller=PI)


def sticking(band):
    """An actuator that holds until u is `band` away, and then jumps to u."""
    stem = 0.0

    def move(u):
        nonlocal stem
        stem = u if abs(u - stem) >= band else stem
        return stem

    return move


GAINS, LAGS, DELAYS = np.array([[2.0, -0.8], [0.7, 1.5]]), np.array([[12, 20], [15, 10]]), np.array([[2, 11], [7, 3]])


def two_by_two(u):
    """The noise-free response of two outputs to (rows, 2) inputs, from rest at 0. Each pair has its own dead time."""
    y = np.zeros(u.shape)
    for i, j in np.ndindex(2, 2):
        pole = np.exp(-1 / LAGS[i, j])
        y[:, i] += scipy.signal.lfilter([*[0] * (DELAYS[i, j] + 1), GAINS[i, j] * (1 - pole)], [1, -pole], u[:, j])
    return y


def bump_tests(seed=0):
    """Steps of each input of `two_by_two` in turn, in manual."""
    u = np.repeat([[0.0, 0], [2, 0], [2, 3], [-1, 3], [-1, -2], [0, 0]], 100, axis=0)
    return metaici.Episode(two_by_two(u) + np.random.default_rng(seed).normal(0, 0.02, u.shape), u, dt=1.0)
