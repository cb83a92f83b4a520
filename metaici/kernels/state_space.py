"""Compiled twin of the `StateSpace` plant's step, and its derivatives.

A row of derivatives has n columns for the first state and one that is left free. Any further ones are for the
weights, in the order that lets whole lanes be written: see `columns`.
"""

from typing import NamedTuple

import numpy as np

from metaici.codegen.jit import few, inner, jit, part
from metaici.kernels.rows import combine, dot, padded
from metaici.operators.lanes import WIDTH, load, store, tanh, zeros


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


class Stepper(NamedTuple):
    """A network laid out for lanes: dx/dt = slope phi, with phi = (tanh, 1, x, u) and tanh padded to `q`."""

    slope: np.ndarray  # [V c A B]
    layer: np.ndarray  # [b W], transposed
    phi: np.ndarray  # at each stage of the last step
    x: np.ndarray  # scaled
    q: int


class Adjoint(NamedTuple):
    """How the new state i depends on stage s, in row i stages + s; and on the old (x, u), in row i."""

    by_slope: np.ndarray
    by_phi: np.ndarray  # its tanh part is with respect to the argument
    by_start: np.ndarray


@part
def stepper(net: Network) -> Stepper:
    """The work space of `advance`."""
    n, q, free = net.n, padded(net.q), net.n + net.nu
    slope, layer = np.zeros((n, padded(q + 1 + free))), np.zeros((1 + net.m, q))
    phi = np.zeros((len(net.tableau), slope.shape[1]))
    for s in range(few(len(phi))):
        phi[s, q] = 1.0
    for i in range(n):
        for p in range(1 + free):
            slope[i, q + p] = net.linear[i, p - 1]
    for j in range(net.q):
        for i in range(n):
            slope[i, j] = net.v[i, j]
        for p in range(1 + net.m):
            layer[p, j] = net.w[p - 1, j] if p else net.bias[j]
    return Stepper(slope, layer, phi, np.zeros(n), q)


@inner
def apply(net: Network, work: Stepper, i: int, u: float) -> None:
    """Set input i for the next step, in the user's units."""
    scaled = (u - net.offset[net.n + i]) / net.scale[net.n + i]
    for s in range(len(work.phi)):
        work.phi[s, work.q + 1 + net.n + i] = scaled


@inner
def advance(net: Network, work: Stepper) -> None:
    """One Runge-Kutta step of x."""
    phi, q, stages = work.phi, work.q, len(work.phi)
    for i in range(few(net.n)):
        phi[0, np.uint64(q + 1 + i)] = work.x[i]
    for s in range(stages):
        combine(phi, (s, 0), phi, (s, q), work.layer, (0, 1 + net.m), q, False)
        for p in range(0, q, WIDTH):
            store(phi, (s, p), tanh(load(phi, (s, p))))
        for i in range(net.n):
            value, at = dot(work.slope, i, phi, s, phi.shape[1]), np.uint64(q + 1 + i)
            work.x[i] += net.tableau[s, 1] * value
            if s + 1 < stages:
                phi[s + 1, at] = phi[0, at] + net.tableau[s + 1, 0] * value


@inner
def look_back(net: Network, work: Stepper, adjoint: Adjoint) -> None:
    """Differentiate the last step backwards through its stages, so that long rows are multiplied only once."""
    (by_slope, by_phi, by_start), n, q, stages = adjoint, net.n, work.q, len(work.phi)
    for i in range(few(n)):
        for p in range(n + net.nu):
            by_start[i, p] = p == i
            by_slope[i * stages + stages - 1, p] = net.tableau[stages - 1, 1] * (p == i)
    for s in range(stages - 1, -1, -1):
        for i in range(n):
            row = i * stages + s
            combine(by_phi, (row, 0), by_slope, (row, 0), work.slope, (0, n), by_phi.shape[1], False)
            for p in range(0, q, WIDTH):
                feature = load(work.phi, (s, p))
                store(by_phi, (row, p), load(by_phi, (row, p)) * (1.0 - feature * feature))
            for p in range(n + net.nu):
                value = by_phi[np.uint64(row), np.uint64(q + 1 + p)]
                if p < net.m and q:
                    value += dot(by_phi, row, work.layer, 1 + p, q)
                by_start[i, p] += value
                if s:
                    by_slope[np.uint64(row - 1), p] = net.tableau[s, 0] * value + net.tableau[s - 1, 1] * (p == i)


@inner
def direct_effect(net: Network, work: Stepper, adjoint: Adjoint, i: int, target: np.ndarray, row: int) -> None:
    """target[row] = the derivative of the new state i with respect to the weights, the old (x, u) being held.

    Each part overruns into the next with zeros, so they are written in order.
    """
    q, stages, at = work.q, len(work.phi), net.n + 1
    for p in range(0, at, WIDTH):
        store(target, (row, p), zeros(target))
    for j in range(few(net.n)):
        combine(target, (row, at), adjoint.by_slope.T, (j, i * stages), work.phi, (0, stages), work.phi.shape[1], False)
        at += q + 1 + net.n + net.nu
    for p in range(1 + net.m):
        combine(target, (row, at), work.phi.T, (q + p, 0), adjoint.by_phi, (i * stages, stages), q, False)
        at += q


def columns(n: int, nu: int, q: int, m: int) -> np.ndarray:
    """Where a row of derivatives holds the free column and then each weight, in the order A, B, V, W, b, c."""
    lanes = padded(q)
    slope = n + 1 + np.arange(n * (lanes + 1 + n + nu)).reshape(n, -1)
    layer = slope.max() + 1 + np.arange((1 + m) * lanes).reshape(1 + m, lanes)[:, :q]
    v, c, a, b = np.split(slope, [lanes, lanes + 1, lanes + 1 + n], axis=1)
    return np.concatenate([np.ravel(part) for part in (n, a, b, v[:, :q], layer[1:].T, layer[0], c)])


@jit
def step(net: Network, state: np.ndarray, u: np.ndarray) -> np.ndarray:
    """The next (batch, n + delay nu) state, in the user's units."""
    n, nu, work, result = net.n, net.nu, stepper(net), np.empty(state.shape)
    for row in range(len(state)):
        for i in range(few(n)):
            work.x[i] = (state[row, i] - net.offset[i]) / net.scale[i]
        for i in range(nu):
            apply(net, work, i, state[row, n + i] if net.delay else u[row, i])
        advance(net, work)
        for i in range(n):
            result[row, i] = net.offset[i] + net.scale[i] * work.x[i]
        for i in range(n, state.shape[1]):
            late = i + nu - state.shape[1]
            result[row, i] = state[row, i + nu] if late < 0 else u[row, late]
    return result
