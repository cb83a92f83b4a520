"""Compiled twin of `closedloop_envs.law.Law`, with its sensitivities.

Each row of a signal is a dual number of `width` entries: its value, then any derivatives.
"""

from typing import NamedTuple

import numpy as np

from closedloop_envs.law import Law
from metaici.codegen.jit import few, inner, jit, part


class Signals(NamedTuple):
    """Those of a law, as dual numbers."""

    xc: np.ndarray
    y: np.ndarray
    s: np.ndarray
    c: np.ndarray
    u: np.ndarray


@part
def law_signals(nc: int, ny: int, nu: int, width: int) -> Signals:
    """All zero."""
    rows = np.zeros((2 * nc + ny + 2 * nu, width))
    return Signals(rows[:nc], rows[nc : nc + ny], rows[nc + ny : -2 * nu], rows[-2 * nu : -nu], rows[-nu:])


@inner
def _add(target: np.ndarray, i: int, factor: float, source: np.ndarray, j: int, width: int) -> None:
    if factor != 0.0:
        for p in range(few(width)):
            target[i, p] += factor * source[j, p]


@inner
def _set(target: np.ndarray, i: int, value: float, width: int) -> None:
    for p in range(few(width)):
        target[i, p] = 0.0 if p else value


@inner
def _limit(rows: np.ndarray, i: int, limits: np.ndarray, width: int) -> bool:
    active = rows[i, 0] < limits[0, i] or rows[i, 0] > limits[1, i]
    if active:
        _set(rows, i, limits[0, i] if rows[i, 0] < limits[0, i] else limits[1, i], width)
    return active


@inner
def law_feedback(law: Law, now: Signals, setpoint: np.ndarray, width: int) -> int:
    """Write s and C. Returns a code for the limits that are active."""
    (xc, y, s, c, _), code = now, 0
    nc, ny = len(xc), len(y)
    for i in range(few(nc)):
        _set(s, i, 0.0, width)
        for j in range(nc):
            _add(s, i, law.a[i, j], xc, j, width)
        for j in range(ny):
            s[i, 0] += law.b[i, j] * setpoint[j]
            _add(s, i, law.b[i, ny + j], y, j, width)
        code = 3 * code + _limit(s, i, law.state_limits, width)
    for i in range(len(c)):
        _set(c, i, 0.0, width)
        for j in range(ny):
            c[i, 0] += law.d[i, j] * setpoint[j]
            _add(c, i, law.d[i, ny + j], y, j, width)
        for j in range(nc):
            _add(c, i, law.c[i, j], xc, j, width)
            _add(c, i, law.c_new[i, j], s, j, width)
        code = 3 * code + _limit(c, i, law.feedback_limits, width)
    return code


@inner
def law_apply(law: Law, now: Signals, r: np.ndarray, width: int, code: int) -> int:
    """Write u and advance xc, after `law_feedback`, whose code it completes. `c` becomes r + C."""
    xc, _, s, c, u = now
    for i in range(few(len(c))):
        c[i, 0] += r[i]
        _set(u, i, 0.0, width)
        _add(u, i, 1.0, c, i, width)
        code = 3 * code + _limit(u, i, law.limits, width)
    for i in range(len(xc)):
        excess = 0.0
        for j in range(len(c)):
            excess += law.freeze[i, j] * (c[j, 0] - u[j, 0])
        frozen = excess * (s[i, 0] - xc[i, 0]) > 0.0
        code = 3 * code + frozen
        if not frozen:
            _set(xc, i, 0.0, width)
            _add(xc, i, 1.0, s, i, width)
            for j in range(len(c)):
                _add(xc, i, law.tracking[i, j], u, j, width)
                _add(xc, i, -law.tracking[i, j], c, j, width)
    return code


@inner
def law_slopes(law: Law, dual: Signals, setpoint: np.ndarray, r: np.ndarray, y_scale: np.ndarray) -> None:
    """From the values of xc and y, write the derivatives of xc+ and u in (xc, y / y_scale).

    The law is piecewise linear, so they hold for as long as its code stays the same.
    """
    nc, width = len(dual.xc), dual.y.shape[1]
    for i in range(few(nc)):
        _set(dual.xc, i, dual.xc[i, 0], width)
        dual.xc[i, 1 + i] = 1.0
    for i in range(len(dual.y)):
        dual.y[i, 1 + nc + i] = y_scale[i]
    law_apply(law, dual, r, width, law_feedback(law, dual, setpoint, width))


@jit
def replay_law(
    law: Law, xc0: np.ndarray, y: np.ndarray, setpoint: np.ndarray, given: np.ndarray, given_is_u: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """(xc, r, u) along recorded y. `given` is r or, with `given_is_u`, the u from which r = u - C."""
    (steps, nu), nc, ny = given.shape, len(xc0), y.shape[1]
    states, r, u = np.empty((steps + 1, nc)), np.empty((steps, nu)), np.empty((steps, nu))
    now = law_signals(nc, ny, nu, 1)
    for i in range(few(nc)):
        now.xc[i, 0] = states[0, i] = xc0[i]
    for k in range(steps):
        for i in range(ny):
            now.y[i, 0] = y[k, i]
        law_feedback(law, now, setpoint[k], 1)
        for i in range(nu):
            r[k, i] = given[k, i] - now.c[i, 0] if given_is_u else given[k, i]
        law_apply(law, now, r[k], 1, 0)
        for i in range(nu):
            u[k, i] = now.u[i, 0]
        for i in range(nc):
            states[k + 1, i] = now.xc[i, 0]
    return states, r, u
