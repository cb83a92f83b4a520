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
def _advance(net: Network, x: np.ndarray, z: np.ndarray, tanh: np.ndarray, k: np.ndarray) -> None:
    """One Runge-Kutta step of the values x[:, 0], under the u in z[0, n:]. Keeps each stage's (x, u) and tanh."""
    n, nu, q = net.n, net.nu, net.q
    for i in range(n):
        z[0, i] = x[i, 0]
    for s in range(len(net.tableau)):
        if s:
            for i in range(n + nu):
                z[s, i] = z[0, i] + net.tableau[s, 0] * k[i] if i < n else z[0, i]
        layer = tanh[s]
        if q:
            for j in range(q):
                layer[j] = net.bias[j]
            for p in range(net.m):
                coordinate = z[s, p]
                for j in range(q):
                    layer[j] += net.w[p, j] * coordinate
            tanh_in_place(layer)
        for i in range(n):
            value = net.linear[i, n + nu]
            for p in range(n + nu):
                value += net.linear[i, p] * z[s, p]
            for j in range(q):
                value += net.v[i, j] * layer[j]
            k[i] = value
            x[i, 0] += net.tableau[s, 1] * value


@inner
def _differentiate(
    net: Network, z: np.ndarray, tanh: np.ndarray, old: np.ndarray, x: np.ndarray, small: np.ndarray, wide: np.ndarray
) -> None:
    """The derivatives x[:, 1:] after the step of `_advance`, from those of (x, u) before it, which are `old`.

    Each new state is differentiated backwards through the stages, so that the long rows of derivatives are
    multiplied once for each step and not for each stage. `small` and `wide` are spare rows of n + nu and q.
    """
    n, nu, q, m, width = net.n, net.nu, net.q, net.m, x.shape[1]
    by_slope, by_stage, by_start, by_layer = small[0], small[1], small[2], wide[m]
    for i in range(n):
        value, row = x[i, 0], x[i, 1 + n :]
        of_v, of_w = row[n * (n + nu) :], row[n * (n + nu + q) :]
        of_bias, node = of_w[q * m :], 0.0
        clear(x, i)
        for p in range(m):
            clear(wide, p)
        for p in range(n + nu):
            by_stage[p], by_start[p] = 0.0, 1.0 if p == i else 0.0
        for s in range(len(net.tableau) - 1, -1, -1):
            for j in range(n):
                by_slope[j] = node * by_stage[j] + (net.tableau[s, 1] if j == i else 0.0)
            node = net.tableau[s, 0]
            clear(small, 1)
            clear(wide, m)
            for j in range(n):
                factor = by_slope[j]
                if factor == 0.0:
                    continue
                for p in range(n + nu):
                    by_stage[p] += factor * net.linear[j, p]
                add_scaled(wide, m, factor, net.v, j)
                if width > 1 + n:  # The weights lie in the order A, B, V, W, b, c.
                    for p in range(n):
                        row[j * n + p] += factor * z[s, p]
                    for p in range(nu):
                        row[n * n + j * nu + p] += factor * z[s, n + p]
                    of_row = of_v[j * q :]
                    for p in range(q):
                        of_row[p] += factor * tanh[s, p]
                    of_bias[q + j] += factor
            if q:
                for j in range(q):
                    by_layer[j] *= 1 - tanh[s, j] * tanh[s, j]
                for p in range(m):
                    total, coordinate = 0.0, z[s, p]
                    for j in range(q):
                        total += by_layer[j] * net.w[p, j]
                        wide[p, j] += by_layer[j] * coordinate
                    by_stage[p] += total
                if width > 1 + n:
                    for j in range(q):
                        of_bias[j] += by_layer[j]
            for p in range(n + nu):
                by_start[p] += by_stage[p]
        if width > 1 + n:
            for j in range(q):
                for p in range(m):
                    of_w[np.uint64(j * m + p)] = wide[p, j]
        for p in range(n + nu):
            add_scaled(x, i, by_start[p], old, p)
        x[i, 0] = value


@jit
def step(net: Network, state: np.ndarray, u: np.ndarray) -> np.ndarray:
    """The next (batch, n + delay nu) state, in the user's units."""
    n, nu, stages = net.n, net.nu, len(net.tableau)
    x, z, tanh, k = np.empty((n, 1)), np.empty((stages, n + nu)), np.empty((stages, net.q)), np.empty(n)
    result = np.empty(state.shape)
    for row in range(len(state)):
        for i in range(n):
            x[i, 0] = (state[row, i] - net.offset[i]) / net.scale[i]
        for i in range(nu):
            acting = state[row, n + i] if net.delay else u[row, i]
            z[0, n + i] = (acting - net.offset[n + i]) / net.scale[n + i]
        _advance(net, x, z, tanh, k)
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
    x, old, y = np.empty((n, width)), np.empty((n + nu, width)), np.empty((ny, width))
    z, tanh, k = np.empty((len(net.tableau), n + nu)), np.empty((len(net.tableau), net.q)), np.empty(n)
    small, wide = np.empty((3, n + nu)), np.empty((net.m + 1, net.q))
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
                    old[n + i, p] = ring[oldest + i, p] / net.scale[n + i]
                z[0, n + i] = (ring[oldest + i, 0] - net.offset[n + i]) / net.scale[n + i]
            _advance(net, x, z, tanh, k)
            if width > 1:
                for i in range(n):
                    for p in range(width):
                        old[i, p] = x[i, p]
                _differentiate(net, z, tanh, old, x, small, wide)
