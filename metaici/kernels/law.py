"""Compiled twin of `closedloop_envs.law.Law`, with its sensitivities."""

import numpy as np

from closedloop_envs.law import Law
from metaici.kernels.jit import inner, jit


@inner
def add_scaled(target: np.ndarray, i: int, factor: float, source: np.ndarray, j: int) -> None:
    """target[i] += factor source[j]."""
    if factor != 0.0:
        for p in range(target.shape[1]):
            target[i, p] += factor * source[j, p]


@inner
def clear(target: np.ndarray, i: int) -> None:
    """target[i] = 0."""
    for p in range(target.shape[1]):
        target[i, p] = 0.0


@inner
def _limit(rows: np.ndarray, i: int, limits: np.ndarray) -> None:
    if rows[i, 0] < limits[0, i] or rows[i, 0] > limits[1, i]:
        bound = limits[0, i] if rows[i, 0] < limits[0, i] else limits[1, i]
        clear(rows, i)
        rows[i, 0] = bound


@inner
def law_feedback(law: Law, xc: np.ndarray, y: np.ndarray, setpoint: np.ndarray, s: np.ndarray, c: np.ndarray) -> None:
    """Write s and C. Each row of xc, y, s and c is a dual number: its value, then its derivatives."""
    nc, ny, nu = len(xc), len(y), len(c)
    for i in range(nc):
        clear(s, i)
        for j in range(nc):
            add_scaled(s, i, law.a[i, j], xc, j)
        for j in range(ny):
            s[i, 0] += law.b[i, j] * setpoint[j]
            add_scaled(s, i, law.b[i, ny + j], y, j)
        _limit(s, i, law.state_limits)
    for i in range(nu):
        clear(c, i)
        for j in range(ny):
            c[i, 0] += law.d[i, j] * setpoint[j]
            add_scaled(c, i, law.d[i, ny + j], y, j)
        for j in range(nc):
            add_scaled(c, i, law.c[i, j], xc, j)
            add_scaled(c, i, law.c_new[i, j], s, j)
        _limit(c, i, law.feedback_limits)


@inner
def law_apply(law: Law, xc: np.ndarray, s: np.ndarray, c: np.ndarray, r: np.ndarray, u: np.ndarray) -> None:
    """Write u and advance xc, from the s and C of `law_feedback`. `c` becomes r + C."""
    for i in range(len(c)):
        c[i, 0] += r[i]
        clear(u, i)
        add_scaled(u, i, 1.0, c, i)
        _limit(u, i, law.limits)
    for i in range(len(xc)):
        excess = 0.0
        for j in range(len(c)):
            excess += law.freeze[i, j] * (c[j, 0] - u[j, 0])
        if not excess * (s[i, 0] - xc[i, 0]) > 0.0:
            clear(xc, i)
            add_scaled(xc, i, 1.0, s, i)
            for j in range(len(c)):
                add_scaled(xc, i, law.tracking[i, j], u, j)
                add_scaled(xc, i, -law.tracking[i, j], c, j)


@jit
def replay_law(
    law: Law, xc0: np.ndarray, y: np.ndarray, setpoint: np.ndarray, given: np.ndarray, given_is_u: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """(xc, r, u) along recorded y. `given` is r or, with `given_is_u`, the u from which r = u - C."""
    (steps, nu), nc, ny = given.shape, len(xc0), y.shape[1]
    states, r, u = np.empty((steps + 1, nc)), np.empty((steps, nu)), np.empty((steps, nu))
    xc, s, now = np.empty((nc, 1)), np.empty((nc, 1)), np.empty((ny, 1))
    c, applied = np.empty((nu, 1)), np.empty((nu, 1))
    for i in range(nc):
        xc[i, 0] = states[0, i] = xc0[i]
    for k in range(steps):
        for i in range(ny):
            now[i, 0] = y[k, i]
        law_feedback(law, xc, now, setpoint[k], s, c)
        for i in range(nu):
            r[k, i] = given[k, i] - c[i, 0] if given_is_u else given[k, i]
        law_apply(law, xc, s, c, r[k], applied)
        for i in range(nu):
            u[k, i] = applied[i, 0]
        for i in range(nc):
            states[k + 1, i] = xc[i, 0]
    return states, r, u
