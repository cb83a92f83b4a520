"""Compiled twin of the `StateSpace` plant: its step, its closed loop and their sensitivities.

Every signal is a row of dual numbers: column 0 is the value, the next n columns are derivatives with
respect to the first state, and any further ones with respect to the weights.
"""

from typing import NamedTuple

import numpy as np

from closedloop_envs.law import Law
from metaici.kernels.jit import inner, jit
from metaici.kernels.law import add_scaled, clear, law_apply, law_feedback
from metaici.kernels.tanh import tanh_in_place


class Network(NamedTuple):
    """dx/dt = A x + B u + c + V tanh(W z + b) in scaled units, z being the first `m` entries of (x, u)."""

    linear: np.ndarray  # [A B c]
    v: np.ndarray
    w: np.ndarray  # transposed, (m, q)
    bias: np.ndarray
    offset: np.ndarray  # (n + nu,): (x, u) in the user's units is offset + scale (scaled x, u)
    scale: np.ndarray
    tableau: np.ndarray  # (stages, 2): node and weight, times the step length
    n: int
    ny: int
    nu: int
    q: int
    m: int
    delay: int


@inner
def _slope(net: Network, z: np.ndarray, k: np.ndarray, work: np.ndarray) -> None:
    """k = dx/dt at z = (x, u). `work` has two spare rows of q numbers."""
    n, nu, q, m, width = net.n, net.nu, net.q, net.m, k.shape[1]
    tanh, through = work[0], work[1]
    for j in range(q):
        tanh[j] = net.bias[j]
    for p in range(m):
        coordinate = z[p, 0]
        for j in range(q):
            tanh[j] += net.w[p, j] * coordinate
    tanh_in_place(tanh)
    for i in range(n):
        value = net.linear[i, n + nu]
        for p in range(n + nu):
            value += net.linear[i, p] * z[p, 0]
        for j in range(q):
            value += net.v[i, j] * tanh[j]
        if width > 1:
            for j in range(q):
                through[j] = net.v[i, j] * (1 - tanh[j] * tanh[j])
            clear(k, i)
            for p in range(n + nu):
                partial = net.linear[i, p]
                if p < m:
                    for j in range(q):
                        partial += through[j] * net.w[p, j]
                add_scaled(k, i, partial, z, p)
        if width > 1 + n:  # The weights' own terms, in the order A, B, V, W, b, c.
            row = k[i, 1 + n :]
            for p in range(n):
                row[i * n + p] += z[p, 0]
            for p in range(nu):
                row[n * n + i * nu + p] += z[n + p, 0]
            of_v, of_w = row[n * (n + nu) + i * q :], row[n * (n + nu + q) :]
            of_bias = of_w[q * m :]
            for j in range(q):
                of_v[j] += tanh[j]
                of_bias[j] += through[j]
            for p in range(m):
                of_column, coordinate = of_w[p:], z[p, 0]
                for j in range(q):
                    of_column[np.uint64(j * m)] += through[j] * coordinate
            of_bias[q + i] += 1.0
        k[i, 0] = value


@inner
def _advance(net: Network, x: np.ndarray, z: np.ndarray, k: np.ndarray, old: np.ndarray, work: np.ndarray) -> None:
    """One Runge-Kutta step of x in place, under the u held in the last rows of z."""
    for i in range(net.n):
        for p in range(x.shape[1]):
            z[i, p] = old[i, p] = x[i, p]
    for stage in range(len(net.tableau)):
        node, weight = net.tableau[stage, 0], net.tableau[stage, 1]
        if stage:
            for i in range(net.n):
                for p in range(x.shape[1]):
                    z[i, p] = old[i, p] + node * k[i, p]
        _slope(net, z, k, work)
        for i in range(net.n):
            add_scaled(x, i, weight, k, i)


@jit
def step(net: Network, state: np.ndarray, u: np.ndarray) -> np.ndarray:
    """The next (batch, n + delay nu) state, in the user's units."""
    n, nu = net.n, net.nu
    x, z, k, old = np.empty((n, 1)), np.empty((n + nu, 1)), np.empty((n, 1)), np.empty((n, 1))
    work, result = np.empty((2, net.q)), np.empty(state.shape)
    for row in range(len(state)):
        for i in range(n):
            x[i, 0] = (state[row, i] - net.offset[i]) / net.scale[i]
        for i in range(nu):
            acting = state[row, n + i] if net.delay else u[row, i]
            z[n + i, 0] = (acting - net.offset[n + i]) / net.scale[n + i]
        _advance(net, x, z, k, old, work)
        for i in range(n):
            result[row, i] = net.offset[i] + net.scale[i] * x[i, 0]
        for i in range(n, state.shape[1]):
            late = i + nu - state.shape[1]
            result[row, i] = state[row, i + nu] if late < 0 else u[row, late]
    return result


@jit
def run(
    net: Network,
    law: Law,
    x0: np.ndarray,
    xc0: np.ndarray,
    r: np.ndarray,
    setpoint: np.ndarray,
    forced: np.ndarray,
    closed: np.ndarray,
    steps: np.ndarray,
    signals: np.ndarray,
    states: np.ndarray,
    weight: np.ndarray,
    jacobian: np.ndarray,
) -> None:
    """Simulate a batch of loops, writing (y, u) to `signals`. Shapes are those of `loops.Drive`.

    `states` and `jacobian`, the derivatives of weight times signals, are written unless they are empty.
    """
    n, ny, nu, nc, slots = net.n, net.ny, net.nu, xc0.shape[1], net.delay + 1
    width = 1 + jacobian.shape[3]
    x, z, k = np.empty((n, width)), np.empty((n + nu, width)), np.empty((n, width))
    old, work, y = np.empty((n, width)), np.empty((2, net.q)), np.empty((ny, width))
    xc, s, c, u = np.empty((nc, width)), np.empty((nc, width)), np.empty((nu, width)), np.empty((nu, width))
    ring = np.empty((slots * nu, width))  # The inputs that have yet to act.
    for w in range(len(x0)):
        for i in range(n):
            clear(x, i)
            x[i, 0] = (x0[w, i] - net.offset[i]) / net.scale[i]
            if width > 1:
                x[i, 1 + i] = 1.0 / net.scale[i]
        for i in range(nc):
            clear(xc, i)
            xc[i, 0] = xc0[w, i]
        for i in range(net.delay * nu):
            clear(ring, i)
            ring[i, 0] = x0[w, n + i]
        for t in range(steps[w] + 1):
            if states.size:
                for i in range(n):
                    states[w, t, i] = net.offset[i] + net.scale[i] * x[i, 0]
                for i in range(net.delay * nu):
                    states[w, t, n + i] = ring[(t * nu + i) % (slots * nu), 0]
            for i in range(ny):
                for p in range(width):
                    y[i, p] = net.scale[i] * x[i, p]
                y[i, 0] += net.offset[i]
                signals[w, t, i] = y[i, 0]
                for p in range(width - 1):
                    jacobian[w, t, i, p] = weight[w, t, i] * y[i, 1 + p]
            if t == steps[w]:
                break
            law_feedback(law, xc, y, setpoint[w, t], s, c)
            law_apply(law, xc, s, c, r[w, t], u)
            newest, oldest = (t + net.delay) % slots * nu, t % slots * nu
            for i in range(nu):
                if not closed[w, t]:
                    clear(u, i)
                    u[i, 0] = forced[w, t, i]
                signals[w, t, ny + i] = u[i, 0]
                for p in range(width - 1):
                    jacobian[w, t, ny + i, p] = weight[w, t, ny + i] * u[i, 1 + p]
                for p in range(width):
                    ring[newest + i, p] = u[i, p]
                for p in range(width):
                    z[n + i, p] = ring[oldest + i, p] / net.scale[n + i]
                z[n + i, 0] = (ring[oldest + i, 0] - net.offset[n + i]) / net.scale[n + i]
            _advance(net, x, z, k, old, work)
